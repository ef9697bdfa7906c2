"""Elementwise stages and reductions, which wait only for memory, on any architecture.

A block reads its tile of each input into registers, all at once, and computes every stage there. Rows too long for
that stream through in steps, in a pass for each round of reductions. An input whose rows cross the result's is
transposed in shared memory.
"""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass

from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import dependents
from tilesched.ir.dtypes import size_of
from tilesched.ir.expr import Expr, Var, as_int, divides
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.regions import is_gathered
from tilesched.ir.rewrite import loads
from tilesched.lower.peeling import SHORTEST_ODD_ROW
from tilesched.schedule.handles import Loop
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.emit import Nest, Tiling, cut, emit_loops, on_chip
from tilesched.schedules.planner.kernel import Kernel
from tilesched.schedules.planner.labels import Label

_VECTOR, _LINE = 16, 128  # bytes
_WARPS, _MOST_WARPS = 4, 16
_HELD = 64  # the registers that a thread gives to its tiles, of the 128 that it has in the largest block
_BLOCKS_EACH = 4  # for each SM, below which smaller tiles come first
_NARROWEST = 256  # of the tiles that cut a row
_PADDING = 1.07  # what a wider tile may waste at the end of a row
_UNKNOWN_ROW = 2048
_TRANSPOSED_BYTES = 2**15
_PREFETCHED_STAGES = 3
_MOST_CARRIED = 1024  # results of a streamed reduction in one block

Inputs = dict[str, list[Label]]
"""The tensors that stages read element for element, each with the labels of its dimensions."""


@dataclass(frozen=True)
class _Tile:
    sizes: dict[Label, int]
    """A label outside the grid is here only if it is streamed."""
    warps: int
    transposed: tuple[str, ...] = ()
    parts: int | None = None
    """The blocks that share the kernel's stream."""


def schedule(s: Schedule, kernel: Kernel) -> Nest:
    inputs = _inputs(kernel)
    tile = _choose_tile(s, kernel, inputs) if kernel.stream is None else _row_by_row(s, kernel, kernel.stream)
    streamed = [label for label in tile.sizes if label not in (*kernel.grid, kernel.stream)]
    if streamed:  # each pass works out again what it needs
        for name in reversed(kernel.labels):
            if name not in kernel.reductions and s.program.readers(name):
                s.compute_inline(name)
        kernel = kernel.within(s.program)
        inputs = _inputs(kernel)
    staged = _as_tiles(s, kernel, inputs, tile)

    # What a result's readers or a reduction's steps need stays in registers, and a copy stores it.
    def needs_registers(name: str) -> bool:
        has_operand = any(x.buffer in (*staged, *kernel.labels) for x in kernel.spanning(name))
        return bool(s.program.readers(name)) or name in kernel.reductions or not (has_operand or streamed)

    kernel = kernel.within(s.program)
    nest = emit_loops(
        s, on_chip(s, kernel, filter(needs_registers, kernel.results)), Tiling(tile.sizes, parts=tile.parts)
    )
    kernel = nest.kernel
    for stages in _passes(s, kernel, tile, streamed) if streamed else [list(kernel.labels)]:
        readers = {x: [name for name in stages if x in s.program.operations[name].sources] for x in staged}
        for source, own in readers.items():
            if own:
                s.cache_read(source, "shared" if staged[source] in tile.transposed else "register", own)
        if streamed and stages[0] in kernel.results and not any(readers.values()):
            for name in stages:
                s.cache_write(name, "register")
    for name in (name for name in staged if name not in inputs):
        s.compute_inline(name)
    if not (streamed or nest.stream) and kernel.reductions:
        _transpose_results(s, kernel, inputs)
    if nest.stream:
        _prefetch(s, nest.stream, list(inputs))
    own = [name for name in s.program.operations if not nest.is_split or nest.tile in s.loops(name)]
    s.specialize(own, "sweep", tile.warps)
    return nest


def _transpose_results(s: Schedule, kernel: Kernel, inputs: Inputs) -> None:
    """A result whose rows cross those of the input goes through shared memory, so that it is stored in vectors."""
    read = max(inputs.values(), key=lambda labels: kernel.size(*labels), default=[])
    for name in kernel.results:
        own, trial = kernel.in_memory_order(name), s.copy()
        if read[1:] and set(own) == set(read) and own[-1] != read[-1]:
            with suppress(ScheduleError):  # it does not fit
                trial.pipeline(trial.cache_write(name, "shared"), 1)
                s.restore(trial)


def _row_by_row(s: Schedule, kernel: Kernel, rows: Label) -> _Tile:
    """Each block of one wave takes a share of the rows, and keeps its partial sums of the columns in registers."""
    length = max(kernel.size(*(x for x in kernel.inner(name) if x != rows)) for name in kernel.labels)
    options = dict.fromkeys(min(-(-length // (share * WARP_SIZE)), _MOST_WARPS) for share in (16, 8, 32))
    warps = s.choose("warps", list(options))
    each = (max(count, 1) for count in (round(16 / warps), 24 // warps, 32 // warps))  # by an SM's resident warps
    blocks = (count * s.target.device.sms // kernel.size(*kernel.grid) for count in each)
    parts = s.choose("parts", list(dict.fromkeys(max(min(count, kernel.size(rows) // 2), 1) for count in blocks)))
    return _Tile({rows: 1}, warps, parts=parts)


def _prefetch(s: Schedule, loop: Loop, inputs: list[str]) -> None:
    """Let `cp.async` fetch the next rows while this one is reduced."""
    with suppress(ScheduleError):  # they are not aligned, or too long
        trial, inside = s.copy(), {x: [y.name for y in s.program.readers(x) if loop in s.loops(y.name)] for x in inputs}
        readers = {x: own for x, own in inside.items() if own and s.program.operations[own[0]].axes[-1].size.high > 1}
        trial.tensorize(copies := [trial.cache_read(x, "shared", own) for x, own in readers.items()], "cp.async")
        if _PREFETCHED_STAGES * trial.shared_bytes(copies) <= s.target.shared_bytes // 2:
            trial.pipeline(copies, _PREFETCHED_STAGES)
            s.restore(trial)


def _inputs(kernel: Kernel) -> Inputs:
    found: Inputs = {}
    accesses: dict[str, set[object]] = {}
    for name in reversed(kernel.labels):
        found |= {x.buffer: labels for x, labels in kernel.spanning(name).items() if labels and x.buffer not in found}
        for x in kernel.op(name).reads:
            accesses.setdefault(x.buffer, set()).add(kernel.in_labels(name, x))
    return {name: labels for name, labels in found.items() if name not in kernel.labels and len(accesses[name]) == 1}


def _as_tiles(s: Schedule, kernel: Kernel, inputs: Inputs, tile: _Tile) -> dict[str, str]:
    """The tensors to copy tiles of, each with the input that it stands for.

    One that is read through a reshape or a table gets a stage with the kernel's axes. So does an operand of each
    reduction that has no other, since that is what spreads its terms over threads.
    """
    staged: dict[str, str] = {}
    for name, labels in kernel.labels.items():
        op, spanning = kernel.op(name), kernel.spanning(name)
        wide = {
            x.var for x, label in zip(op.axes, labels, strict=True) if tile.sizes.get(label, kernel.size(label)) > 1
        }
        for x in (x for x in op.reads if x.buffer in inputs):
            is_box = not is_gathered(x) and all(_is_run(index, wide) for index in x.indices)
            staged[x.buffer if is_box else s.gather(x.buffer, name).name] = x.buffer
        if op.combiner and not any(x.buffer in (*inputs, *kernel.labels) for x in spanning):
            x = next(iter(spanning))
            place = [y for y in loads(op.value) if y.buffer == x.buffer].index(x)
            staged[s.gather(x.buffer, name, place).name] = x.buffer
    return staged


def _is_run(index: Expr, wide: set[Var]) -> bool:
    """Whether an index is the same for a whole tile, or steps by 1 along one of its axes."""
    return wide.isdisjoint(index.variables) or any(wide.isdisjoint((index - var).variables) for var in wide)


def _passes(s: Schedule, kernel: Kernel, tile: _Tile, streamed: list[Label]) -> list[list[str]]:
    """Put the stages into loops over the streamed labels. Those that need the same reductions share one."""
    passes: dict[object, list[str]] = {}
    for name, labels in kernel.labels.items():
        needed = frozenset(x for x in kernel.reductions if name in dependents(s.program, [x]))
        if stepped := tuple(label for label in labels if label in streamed):
            passes.setdefault((stepped, needed, name in kernel.results), []).append(name)
    for stages in passes.values():
        for label in (label for label in kernel.labels[stages[0]] if label in streamed):
            cut(s, kernel, stages, label, tile.sizes[label])
    return [*passes.values(), *([name] for name in kernel.reductions if not any(name in x for x in passes.values()))]


def _choose_tile(s: Schedule, kernel: Kernel, inputs: Inputs) -> _Tile:
    grid, length = kernel.wide(kernel.grid), max(kernel.size(*kernel.inner(name)) for name in kernel.labels)
    largest = max(kernel.size(*labels) for labels in kernel.labels.values())
    tensors = {name: kernel.in_memory_order(name) for name in reversed(kernel.results)} | inputs
    tensors |= {x.buffer: own for name in kernel.reductions for x, own in kernel.spanning(name).items() if not inputs}
    main = {name: labels for name, labels in tensors.items() if kernel.size(*labels) == largest} or tensors
    widths = [max(size_of(s.program.by_name[name].dtype), 1) for name in main]
    ends = {name: labels[-1] for name, labels in main.items() if labels}
    end = next(iter(ends.values()), None)
    transposed = tuple(name for name in inputs if ends.get(name, end) != end)
    if transposed and end is not None and length == 1 and len({ends[name] for name in transposed}) == 1:
        side = s.choose("side", [_LINE, 64] if max(widths) == 1 else [64, 32])
        if len(transposed) * side * side * max(widths) <= _TRANSPOSED_BYTES:
            sizes = dict.fromkeys(grid, 1)
            for labels in (next(own for name, own in main.items() if ends.get(name) == end), main[transposed[0]]):
                sizes |= {x: n for x, n in _run_of(kernel, labels, side).items() if n > sizes.get(x, n)}
            return _Tile(sizes, s.choose("warps", [_WARPS, 2 * _WARPS]), transposed)

    run = max(_VECTOR // max(widths), 1)
    # Long rows of odd or symbolic length move in vectors too, each from its first aligned element on.
    is_odd = end is not None and as_int(kernel.extents[end]) is not None and not divides(2, kernel.extents[end])
    is_aligned = end is not None and not (is_odd and kernel.size(end) < SHORTEST_ODD_ROW)
    most = 1 << max(_HELD // _words(s, kernel, inputs, length, is_aligned), 1).bit_length() - 1
    threads, across = _WARPS * WARP_SIZE, kernel.across
    grid.sort(key=lambda label: label == end)
    needed, is_deep = length * across, across > 1
    padding = 2 if any(len(kernel.inner(name)) > 1 for name in kernel.labels) else 1  # threads fit each axis apart
    is_symbolic = any(as_int(kernel.extents[x]) is None for name in kernel.labels for x in kernel.inner(name))
    if is_symbolic or needed * padding > most * _MOST_WARPS * WARP_SIZE:
        return _in_steps(s, kernel, grid, across, min((4 if is_aligned else 2) * run, most) // padding or 1)

    # A thread's share is four vectors. It is less if blocks would be few, and more if that saves combining.
    vectors = max(min(length, 8), 2) if is_deep else 2 if len(main) > 2 and length == 1 else 4
    only_reads = kernel.reductions and not any(kernel.inner(x) for x in kernel.results if x not in kernel.reductions)
    blocks = s.target.device.sms * (1 if only_reads else _BLOCKS_EACH)
    while not is_deep and vectors > 1 and largest < vectors * run * threads * blocks:
        vectors //= 2
    share = s.choose("elements a thread", list(dict.fromkeys(min(n * run, most) for n in (vectors, 4, 2, 1))))
    if needed > share * threads:
        warps = -(-needed // (share * WARP_SIZE))
        return _Tile(_shared_out(kernel, grid, across), min(warps, _MOST_WARPS))
    warps = s.choose("warps", [_WARPS, 2 * _WARPS])
    rows = 1 << (share * warps * WARP_SIZE // length).bit_length() - 1
    sizes = _shared_out(kernel, grid, max(rows, across))
    return _Tile(sizes, min(warps, -(-math.prod(sizes.values()) * length // WARP_SIZE)))


def _run_of(kernel: Kernel, labels: list[Label], room: int) -> dict[Label, int]:
    """A tile of up to `room` neighbouring elements of a tensor, which takes several rows if they are short."""
    sizes = {}
    for label in reversed(labels):
        sizes[label] = max(min(room, kernel.size(label)), 1)
        room = 1 << max(room // sizes[label], 1).bit_length() - 1
    return sizes


def _words(s: Schedule, kernel: Kernel, inputs: Inputs, length: int, is_aligned: bool) -> int:
    """The registers that a point of the tile takes, in all inputs or in all stages."""
    staged = [name for name in kernel.labels if name not in kernel.reductions and s.program.readers(name)]
    widest = [name for name in staged if kernel.size(*kernel.inner(name)) == length]
    largest = max((kernel.size(*labels) for labels in inputs.values()), default=0)
    read = [name for name, labels in inputs.items() if kernel.size(*labels) == largest]
    sizes = [sum(size_of(s.program.by_name[name].dtype) for name in names) for names in (read, widest)]
    alone = 0 if is_aligned else len(read)  # an element that is loaded by itself takes a whole register
    return max(-(-max(sizes) // 4), alone, 1)


def _in_steps(s: Schedule, kernel: Kernel, grid: list[Label], across: int, share: int) -> _Tile:
    kept = {label for name in kernel.reductions for label in kernel.wide(kernel.spatial(name)) if label not in grid}
    if kernel.size(*kept) * across > _MOST_CARRIED:
        raise ScheduleError("a block would have to carry more results of a reduction than its registers hold.")
    across, sizes = across * kernel.size(*kept), _shared_out(kernel, grid, across)
    order = max(_inputs(kernel).values(), key=len, default=[])  # so that all passes take the same steps
    inner = [[x for x in kernel.inner(name) if x not in kept] for name in kernel.labels]
    inner = [sorted(labels, key=order.index) if set(labels) <= set(order) else labels for labels in inner]
    is_known = all(as_int(kernel.extents[label]) for labels in inner for label in labels)
    warps = s.choose("warps", [_MOST_WARPS, 8, _WARPS] if is_known else [_WARPS, 8, _MOST_WARPS])
    step = share * warps * WARP_SIZE if is_known else _UNKNOWN_ROW * warps // _WARPS
    for labels in inner:
        for label, size in _shared_out(kernel, labels, max(step // across, 1)).items():
            sizes[label] = min(size, sizes.get(label, size))
    return _Tile(sizes, warps)


def _shared_out(kernel: Kernel, labels: Sequence[Label], room: int) -> dict[Label, int]:
    """A tile of at most `room` points, as wide as can be without much padding."""
    sizes = {}
    for label in reversed(labels):
        extent, size = kernel.size(label), 1 << room.bit_length() - 1
        if as_int(kernel.extents[label]) is None:
            size = size if label == labels[0] else min(size, _UNKNOWN_ROW)
        elif extent <= room:
            size = extent
        else:
            narrowest = _NARROWEST if extent % 2 == 0 else SHORTEST_ODD_ROW
            while label != labels[0] and size > narrowest and -(-extent // size) * size > extent * _PADDING:
                size //= 2
        sizes[label], room = size, room // size
    return sizes
