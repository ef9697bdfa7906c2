"""Reductions across blocks. Where a kernel's grid is too small for the GPU, several blocks share each reduction.

Each stores its partial result, and a later kernel combines those in a fixed order, so the bits never vary. That one
mechanism is split-K, split-KV, a column sum and a sum to one number. The planner fuses the merge like any reduction.
"""

import math

from tilesched.ir.dataflow import dependents
from tilesched.ir.expr import as_int
from tilesched.ir.program import For
from tilesched.ir.rewrite import loads
from tilesched.schedule.balancing import TILE_STEPS
from tilesched.schedule.handles import Loop
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.split_kv import ACROSS_BLOCKS
from tilesched.schedules.planner.kernel import Kernel

GRANULE = 256
"""A matmul's splits are multiples of this, so that any step of its mainloop divides them."""
_LARGE_TILE, _MOST_GEMM_WAVES = 128 * 256, 4
_GEMM_COUNTS = (2, 3, 4, 5, 6, 8, 11, 16, 22, 32, 44, 64)

_STREAM_COUNTS = (2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128)
_MOST_WAVES = 8
_TERMS_A_ROW = 4  # that take as long as storing and merging a row of a split
_UNKNOWN_STEPS = 64
_BALANCED_BYTES = 2**22  # of a cache's capacity for each SM
_BALANCED_STEPS, _MOST_BALANCED_ROWS = 16, 256
_SMALL_BLOCKS = 2  # on each SM, where a block is only a few warps

_TILES = (16384, 8192, 4096, 2048)  # elements that a block without matmuls reduces at once


def is_splittable(kernel: Kernel) -> bool:
    """Whether several blocks can share each of the kernel's reductions."""
    if kernel.stream is not None:
        return True
    if kernel.matmuls:
        (mma, *others) = kernel.matmuls
        is_plain = kernel.reduced(mma.name)[-1] == mma.k and not (others or kernel.scales(mma) or kernel.blocks)
        return is_plain and not kernel.reductions
    if kernel.is_ragged:
        return False
    reduced = {frozenset(kernel.wide(kernel.reduced(name))) for name in kernel.reductions}
    later = {*dependents(kernel.program, kernel.reductions), *(x for x in kernel.results if x not in kernel.reductions)}
    is_one_pass = not any(map(kernel.inner, later))
    return len(reduced) == 1 and is_one_pass


def split_reduction(s: Schedule, kernel: Kernel) -> bool:
    """Before tiling, for a kernel without a stream. Returns whether it has split, and must be planned again."""
    is_partial = any(kernel.program.by_name[name].why == ACROSS_BLOCKS for name in kernel.results)
    if kernel.stream is not None or is_partial or not is_splittable(kernel):
        return False
    stages = [x.name for x in kernel.matmuls] or kernel.reductions
    label, lengths = _split_k(s, kernel) if kernel.matmuls else _split_terms(s, kernel)
    if list(lengths) in ([], [1]) or (count := s.choose("parts", list(lengths))) == 1:
        return False
    for name in reversed(kernel.labels) if not kernel.matmuls else ():
        if name not in kernel.reductions and kernel.inner(name):
            s.compute_inline(name)
    for name in stages:
        s.rfactor(kernel.axis(name, label), lengths[count])
    return True


def _split_k(s: Schedule, kernel: Kernel) -> tuple[int, dict[int, int]]:
    """The label to split, and for each number of splits that may pay, the terms in one."""
    (mma,) = kernel.mmas
    if (k := as_int(kernel.op(mma.name).reduced[-1].size)) is None:
        return mma.k, {}
    elements = kernel.size(*kernel.spatial(mma.name))
    waves = elements / _LARGE_TILE / s.target.device.sms
    (m, n), batches = (kernel.size(x) or 1 for x in (mma.m, mma.n)), elements // (kernel.size(mma.m, mma.n) or 1) or 1
    one_wave = (s.target.device.sms // (batches * -(-m // 128) * -(-n // width)) for width in (256, 128))
    counts = sorted({*_GEMM_COUNTS, *(count for count in one_wave if 1 < count < _GEMM_COUNTS[-1])})
    lengths = {count: -(-k // (count * GRANULE)) * GRANULE for count in counts}
    # The partial results must be few beside the operands, or their way through memory costs more than idle SMs.
    most = min(_MOST_GEMM_WAVES / (waves or 1), k * (m + n) // 2 / (elements or 1))
    return mma.k, {1: k} | {c: x for c, x in lengths.items() if c <= most and x >= 2 * GRANULE and -(-k // x) == c}


def _split_terms(s: Schedule, kernel: Kernel) -> tuple[int, dict[int, int]]:
    """The same for reductions by threads, the likeliest first. A symbolic length counts as long if the rows are few."""
    name, sms = kernel.reductions[0], s.target.device.sms
    reduced, rows = kernel.wide(kernel.reduced(name)), kernel.size(*kernel.grid)
    order = next(iter(kernel.spanning(name).values()))
    across = kernel.across
    total, blocks = kernel.size(*reduced), -(-rows // across)
    enough = sms // 2 if total >= 2**31 - 2**16 else 2 * sms
    if not reduced or blocks >= enough or total * across <= 2 * _TILES[0]:
        return 0, {}
    reduced.sort(key=order.index)
    label = next((x for x in reduced if total // kernel.size(x) * across <= _TILES[0]), max(reduced, key=kernel.size))
    extent, rest = kernel.size(label), total // kernel.size(label) * across
    lengths = {-(-extent // n): n for n in (max(tile // rest, 1) for tile in _TILES)}
    counts = sorted(lengths, key=lambda count: max(3 * sms // 2 - count * blocks, 0))
    return label, {count: lengths[count] for count in (*counts, 1) if count in lengths} | {1: extent}


def balancing_blocks(s: Schedule, kernel: Kernel, tiles: list[Loop], loop: Loop) -> int | None:
    """The clusters among which to share out a stream whose length varies by sequence, if it is long enough for that.

    This is no choice of the tuner's, which times only full caches. Short streams do not repay the tables' launches.
    """
    loops, steps = [tile.find(s.program) for tile in tiles], loop.find(s.program).stop
    if not (kernel.chained and kernel.is_ragged and loads(steps)) or kernel.size(kernel.rows) > _MOST_BALANCED_ROWS:
        return None
    sequences = math.prod(x.stop.high for x in loops if x.var in steps.variables)
    streamed = {kernel.operands(x)[1].buffer for x in kernel.matmuls}
    capacity = sum(kernel.elements(name) * (1 if name in kernel.converted else 2) for name in streamed)
    if sequences < 2 or capacity < _BALANCED_BYTES * s.target.device.sms or steps.high < _BALANCED_STEPS:
        return None
    resident = 1 if kernel.mmas[0].instruction.feature != "mma.sync" else _SMALL_BLOCKS
    return resident * s.target.device.sms // math.prod(x.stop.high for x in loops if x.kind == "cluster")


def stream_parts(s: Schedule, kernel: Kernel, tiles: list[Loop], loop: Loop, sizes: dict[int, int]) -> int:
    """After tiling, the number of blocks that share the steps of a stream of matmuls."""
    assert kernel.stream is not None
    loops, rows, step = [tile.find(s.program) for tile in tiles], sizes[kernel.rows], sizes[kernel.stream]
    counts = _stream_counts(s, kernel, loops, loop.find(s.program), rows, step)
    return s.choose("parts", counts) if counts[1:] else 1


def _stream_counts(s: Schedule, kernel: Kernel, tiles: list[For], loop: For, rows: int, step: int) -> list[int]:
    """The numbers of splits that may pay, the likeliest first. Symbolic extents leave few tiles, unless of the rows."""
    m, blocks = kernel.size(kernel.columns if kernel.sums_columns else kernel.rows), s.target.device.sms
    count = math.prod(as_int(tile.stop) or 1 for tile in tiles)
    if (kernel.chained and m > 2**30) or count > (2 if kernel.chained else _MOST_WAVES) * blocks:
        return [1]
    steps = loop.stop.high if loop.stop.high < 2**16 else _UNKNOWN_STEPS
    # Without a chained matmul, a step is a whole mainloop, and a split stores only a number for each row.
    storing, overhead = (_TERMS_A_ROW * min(m, rows) / step, TILE_STEPS) if kernel.chained else (0, 0.05)
    most = min(steps / max(storing, 2 if kernel.chained else 1), _MOST_WAVES * blocks / count)

    def cost(parts: int) -> tuple[float, int]:
        waves = -(-parts * count // blocks)
        return waves * (-(-steps // parts) + overhead + storing * (parts > 1)), parts

    options = (*_STREAM_COUNTS, blocks // count, *(() if kernel.chained else [steps]))
    return sorted({1, *(parts for parts in options if 1 < parts <= most)}, key=cost)
