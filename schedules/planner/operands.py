"""How operands reach the tensor cores: which is the first, the mainloop, and the copies into shared memory."""

from contextlib import suppress
from dataclasses import replace

from tilesched.arch.sm90.views import is_one_box
from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import gathers_rows, stored_bytes
from tilesched.ir.dtypes import BITS, is_packed
from tilesched.ir.expr import ONE, Expr, as_int, divides, linear
from tilesched.ir.matmul.windows import is_unfolded
from tilesched.ir.regions import has_scattered_rows
from tilesched.ir.rewrite import loads
from tilesched.schedule.handles import Loop, Stage
from tilesched.schedule.plain import is_view
from tilesched.schedule.schedule import Schedule, StageLike
from tilesched.schedules.planner.emit import Nest, cut
from tilesched.schedules.planner.groups import GATHERED_COLUMNS, segment_groups
from tilesched.schedules.planner.kernel import WIDEST_ROW, Kernel, Mma, label_variable
from tilesched.schedules.planner.matmuls import MMA_DEPTH, computed_operands

MOST_HELD_BYTES, MOST_STREAMED_BYTES = 16 * 1024, 64 * 1024
MOST_VECTOR_BYTES = 1024
_SPARE_BYTES = 4096  # for barriers and alignment
_ALIGNED_BITS = 128
_MOST_GROWTH = 8
_WORDS = ("int32", "uint32")
_MOST_UNROLLED_STEPS = 6
_NARROW_COLUMNS, _INTERLEAVED_COLUMNS = 64, 16


def oriented(s: Schedule, kernel: Kernel, least_rows: int) -> Kernel:
    """The instruction's rows come in multiples of `least_rows`, so a result with fewer may give it its columns.

    Only its first operand can be computed in the kernel. That is done anew for each tile of columns.
    """
    m, n, first = kernel.size(kernel.rows), kernel.size(kernel.columns), kernel.mmas[0]
    a, b = (_can_fuse(s, kernel, operand.buffer) for operand in kernel.operands(first))
    kind = first.instruction.kind
    if kind is None or kind.sparse or kind.lookup or kind.sign_magnitude:
        return kernel
    can_swap = not (kernel.reductions or kernel.blocks or kernel.short or kernel.scales(first) or kernel.coarse)
    can_swap &= not any(is_packed(kernel.program.by_name[name].dtype) for name in kernel.results)
    ways = [(False, False)]
    if a:
        ways.append((False, True))
    if b and can_swap:
        ways.append((True, True))
    if can_swap and m < n and m < WIDEST_ROW and m % least_rows:
        ways.append((True, False))
    # A fused operand that is computed only once saves its way through memory.
    ways.sort(key=lambda way: not (way[1] and (m if way[0] else n) <= WIDEST_ROW))
    if ways[0] == (False, True) and _are_many_windows(s, kernel.operands(first)[0].buffer):
        ways.remove((False, False))
    swapped, fused = s.choose("swapped and fused", ways) if ways[1:] else ways[0]
    if swapped:
        grid = (*kernel.grid[:-2], kernel.columns, kernel.rows)
        kernel = replace(kernel, grid=grid, mmas=tuple(x.with_operands_swapped() for x in kernel.mmas))
    return replace(kernel, fused=kernel.operands(kernel.mmas[0])[0].buffer if fused else None)


def _are_many_windows(s: Schedule, operand: str) -> bool:
    """Whether an operand would be stored element by element, at many times the size of the thin image behind it."""
    reads = [x for x in s.program.operations[operand].reads if has_scattered_rows(x)]
    return any(stored_bytes(s.program, operand) > _MOST_GROWTH * stored_bytes(s.program, x.buffer) for x in reads)


def _can_fuse(s: Schedule, kernel: Kernel, operand: str) -> bool:
    first = kernel.mmas[0]
    op = next((op for op in computed_operands(s, first.name) if op.name == operand), None)
    if op is None or BITS[op.value.dtype] != 16 or first.total or is_unfolded(op, s.program.by_name):
        return False
    if is_view(op) or gathers_rows(op):
        return False
    readers = s.program.readers(op.name)
    if not {reader.name for reader in readers} <= {x.name for x in kernel.mmas}:
        return False
    accesses = {kernel.in_labels(x.name, load) for x in readers for load in x.reads if load.buffer == op.name}
    return len(accesses) == 1 and all(_is_plain(kernel, index) for load in accesses for index in load.children)


def _is_plain(kernel: Kernel, index: Expr) -> bool:
    """Whether an operand's index is one axis, or K within a split of split-K."""
    (terms, offset), first = linear(index), kernel.mmas[0]
    splits = {label_variable(x) for x in kernel.grid if x not in (first.m, first.n)}
    is_split = terms.pop(label_variable(first.k), 0) == 1 and not offset and terms.keys() <= splits
    return is_split or index in index.variables


def gathers_elements(s: Schedule, kernel: Kernel) -> bool:
    """Whether the consumers load the fused operand one element at a time, as with the windows of a thin image."""
    return kernel.fused is not None and any(map(has_scattered_rows, s.program.operations[kernel.fused].reads))


def tiles_of(kernel: Kernel, mmas: tuple[Mma, ...], side: int) -> dict[Expr, list[Mma]]:
    """The different tiles that some matmuls read as their first or second operands, each with its readers."""
    found: dict[Expr, list[Mma]] = {}
    for x in mmas:
        found.setdefault(kernel.in_labels(x.name, kernel.operands(x)[side]), []).append(x)
    return found


def main_loop(s: Schedule, nest: Nest, depth: int, piece: tuple[int, int] | None = None) -> list[Stage]:
    """Sum in steps of `depth`, and return the copies in shared memory of the operands that are not fused.

    A sum that is promoted makes its runs, and adds them up, a `piece` of so many rows and columns at a time.
    """
    kernel, first = nest.kernel, nest.kernel.mmas[0]
    for x in kernel.mmas:
        for label in (label for label in kernel.reduced(x.result) if label != x.k):
            s.split(kernel.axis(x.result, label), 1)
    step = cut(s, kernel, [x.result for x in kernel.mmas], first.k, depth // run_length(kernel))
    for x in (x for x in kernel.mmas if x.total):
        for label, size in [(x.k, 1), *zip((x.m, x.n), piece or (), strict=False)]:
            axis = kernel.axis(x.result, label)
            if size < s.program.operations[x.result].axes[axis.position].size.high:
                s.unroll(s.split(axis, size)[0])
        s.compute_at(x.name, s.loops(x.result)[-1])
        for term in kernel.reduced(x.name)[:-1]:
            s.unroll(s.split(kernel.axis(x.name, term), 1)[0])
    segment_groups(s, Stage(first.name))
    if kernel.fused:
        s.compute_at(kernel.fused, step)
        if gathers_elements(s, kernel) and step.find(s.program).stop.high <= _MOST_UNROLLED_STEPS:
            s.unroll(step)  # the divisions of K into taps and channels are then the same for every tile
    tiles = [
        (kernel.operands(x[0])[side].buffer, x) for side in (0, 1) for x in tiles_of(kernel, kernel.mmas, side).values()
    ]
    return [
        s.cache_read(operand, "shared", [x.name for x in readers], at=step)
        for operand, readers in sorted(tiles, key=lambda tile: -len(tile[1]))
        if operand != kernel.fused
    ]


def overlap_prologue(s: Schedule, kernel: Kernel, depth: int, columns: int) -> None:
    """Compute a step of a fused operand in pieces along K, each while asynchronous MMAs multiply those before it.

    Beside a narrow accumulator every piece has registers of its own, so that none waits for an MMA.
    """
    is_narrow = columns <= _NARROW_COLUMNS
    pieces = [piece for piece in ((64, 128, 32) if is_narrow else (64, 32)) if piece < depth and depth % piece == 0]
    if not (kernel.fused and pieces) or gathers_elements(s, kernel):
        return
    if (piece := s.choose("prologue depth", [*pieces, depth])) < depth:
        s.compute_at(kernel.fused, loop := cut(s, kernel, [x.name for x in kernel.mmas], kernel.mmas[0].k, piece))
        s.unroll(loop)
        s.pipeline(kernel.fused, depth // piece if is_narrow else 2)


def streams_weights(kernel: Kernel, columns: int) -> bool:
    """Whether the fused operand is a matrix of weights for so few rows that reading it takes most of the time."""
    return bool(kernel.fused) and kernel.mmas[0].swapped and columns <= _NARROW_COLUMNS


def interleave_words(s: Schedule, kernel: Kernel, other: Stage, columns: int) -> list[Stage]:
    """If a word of the fused operand's source has eight terms in a row, let one thread unpack them all.

    The tile `other` then needs its terms in the same order. Returns the copy that does that, which must be small.
    """
    if not kernel.fused or len(kernel.mmas) > 1 or columns > _INTERLEAVED_COLUMNS:
        return []
    op, name = s.program.operations[kernel.fused], kernel.mmas[0].name
    k = op.axes[-1].var
    in_words = any(x.dtype in _WORDS and k // 8 in x.indices for x in op.reads)
    in_nibbles = any(BITS[x.dtype] == 4 and k in x.indices[-1:] for x in op.reads)
    if not (in_words or in_nibbles) or other.operation(s.program).instruction != "tma load":
        return []

    def interleaved(s: Schedule) -> Stage:
        copy = s.cache_read(other, "shared", name, at=s.loops(other)[-1])
        s.interleave(name)
        return copy

    try:
        interleaved(s.copy())
    except ScheduleError:
        return []
    return [interleaved(s)] if s.choose("interleave", [True, False]) else []


def tensorize_loads(s: Schedule, kernel: Kernel, copies: list[Stage], copier: str, gathers: bool = True) -> None:
    """Give a mainloop's copies to `copier`. A reshape, or rows that an index picks, may need no launch of their own."""
    for copy in copies:
        source, trial = loads(copy.operation(s.program).value)[-1].buffer, s.copy()
        if (windows := s.program.operations.get(source)) and is_unfolded(windows, s.program.by_name):
            _load_windows(s, copy, source, list(dict.fromkeys([copier, "cp.async"] if gathers else [copier])))
        elif source in kernel.gathered and len(s.program.readers(source)) == 1 and not s.program.is_output(source):
            with suppress(ScheduleError):
                trial.compute_inline(source)
                is_box = is_one_box(copy.operation(trial.program), trial.program)
                trial.copy().tensorize(copy, way := copier if is_box else "cp.async")
                across = kernel.rows if kernel.gathers_second else kernel.columns
                is_cheap = gathers and kernel.size(across) <= GATHERED_COLUMNS
                if is_box or s.choose("gather in the loads", [True, False] if is_cheap else [False]):
                    s.compute_inline(source)
                    s.tensorize(copy, way)
    if left := [copy for copy in copies if not copy.operation(s.program).instruction]:
        s.tensorize(left, copier)


def _load_windows(s: Schedule, copy: Stage, windows: str, copiers: list[str]) -> None:
    """Fetch a convolution's windows straight from the image, by the first copier that can."""
    for copier in copiers if len(s.program.readers(windows)) == 1 and not s.program.is_output(windows) else ():
        with suppress(ScheduleError):
            (trial := s.copy()).compute_inline(windows)
            trial.tensorize(copy, copier)
            op = copy.operation(trial.program)
            if op.instruction != "tma load" or is_one_box(op, trial.program):  # not a box for every pixel
                s.restore(trial)
                return


def run_length(kernel: Kernel) -> int:
    """The terms that the tensor cores sum before each promotion, or 1 without any."""
    return kernel.op(kernel.mmas[0].name).axes[-1].size.high if kernel.mmas[0].total else 1


def pad_depth(s: Schedule, kernel: Kernel, mma: Mma) -> None:
    """Give a matmul with a resident K whole instructions. Its copies pad with zeros."""
    if (depth := kernel.size(mma.k)) % (step := MMA_DEPTH * max(16 // kernel.bits(mma), 1)):
        s.unroll(s.split(kernel.axis(mma.name, mma.k), depth + -depth % step)[0])


def stage_short_operands(s: Schedule, nest: Nest, copier: str) -> list[Stage]:
    """Copy the operands of the matmuls that have no mainloop into shared memory, once for a tile."""
    copies = []
    for x in nest.kernel.short:
        pad_depth(s, nest.kernel, x)
        copies += [s.cache_read(y.buffer, "shared", x.name, at=nest.tile) for y in nest.kernel.operands(x)]
    if copies:
        s.tensorize(copies, copier)
    return copies


def stage_inputs(s: Schedule, nest: Nest, copier: str) -> tuple[list[Stage], list[Stage]]:
    """Copy into shared memory what a fused operand is computed from, and the scales of a promoted sum.

    Returns the copies that stream with the operands, and those that are made once for a tile because a step needs
    too little of them. Threads read the rest where it is.
    """
    streamed: list[Stage] = []
    held: list[Stage] = []
    tile = nest.innermost
    for reader in map(Stage, filter(None, (nest.kernel.fused, *(x.total for x in nest.kernel.mmas)))):
        loops = s.loops(reader)
        step = loops[loops.index(tile) + 1]
        for source in _stageable(s, reader.name):
            for copies, loop, most in ((streamed, step, MOST_STREAMED_BYTES), (held, tile, MOST_HELD_BYTES)):
                if copy := copied(s, source, reader, loop, copier, min(most, _room(s, tile)), loop is step):
                    copies.append(copy)
                    break
    if held:
        s.pipeline(held, 2)  # so that the producer can go on to the next tile
    return streamed, held


def _stageable(s: Schedule, reader: str) -> list[str]:
    """A stage's sources in global memory, without 6-bit floats, which threads read only there."""
    sources = (s.program.by_name[name] for name in s.program.operations[reader].sources)
    return [x.name for x in sources if x.memory == "global" and BITS[x.dtype] != 6]


def stage_leftovers(s: Schedule, nest: Nest) -> list[Stage]:
    """Have threads copy, once for a tile, the small inputs of a fused operand that no asynchronous copy could take.

    Those are scales in unaligned rows, for which the mainloop would otherwise wait at every few steps.
    """
    fused, tile, copies = nest.kernel.fused, nest.innermost, list[Stage]()
    if not fused or gathers_elements(s, nest.kernel):
        return copies
    for source in _stageable(s, fused):
        with suppress(ScheduleError):
            copy = (trial := s.copy()).cache_read(source, "shared", fused, at=tile)
            is_constant = all(as_int(axis.size) for axis in copy.operation(trial.program).axes)
            if is_constant and trial.shared_bytes(copy) <= min(2 * MOST_HELD_BYTES, _room(s, tile)):
                s.restore(trial)
                copies.append(copy)
    return copies


def stage_vectors(s: Schedule, nest: Nest, copier: str) -> list[Stage]:
    """Copy into shared memory the little that an epilogue reads for its rows or columns, such as a bias.

    Otherwise it would wait for global memory at each piece of the result, while the tensor cores stand still.
    """
    tile = nest.innermost
    results = [Stage(name) for name in nest.kernel.results if tile in s.loops(name)]
    sources = [(x, result) for result in results for x in result.operation(s.program).sources]
    sources = [(x, result) for x, result in sources if s.program.by_name[x].memory == "global"]

    def staged(s: Schedule) -> list[Stage]:
        return [copy for x, at in sources if (copy := copied(s, x, at, tile, copier, MOST_VECTOR_BYTES, False))]

    if not staged(s.copy()) or not s.choose("vectors in shared memory", [True, False]):
        return []
    s.pipeline(copies := staged(s), 2)
    return copies


def hold_tiles(s: Schedule, nest: Nest, room: int) -> None:
    """Load the epilogue's 16-bit tiles, such as a residual, ahead of the mainloop, if there is `room` for all.

    They wait in registers. Otherwise each piece of the result would wait for memory, with the tensor cores idle.
    """
    kernel, tile, readers = nest.kernel, nest.innermost, dict[str, list[str]]()
    for name in (name for name in kernel.results if tile in s.loops(name)):
        own = (x for x in s.program.operations[name].sources if x in kernel.op(name).sources)
        for source in (x for x in own if s.program.by_name[x].memory == "global"):
            readers.setdefault(source, []).append(name)
    tiles = [source for source, own in readers.items() if _is_tile(kernel, source, own)]
    if 0 < len(tiles) <= room and s.choose("epilogue reads ahead", [True, False]):
        loops = s.loops(kernel.mmas[0].name)
        for source in tiles:
            s.compute_before(s.cache_read(source, "register", readers[source], at=tile), loops[loops.index(tile) + 1])


def epilogue_tiles(kernel: Kernel) -> int:
    """How many matrices the epilogue reads element for element."""
    readers: dict[str, list[str]] = {}
    for name in (name for name in kernel.results if not kernel.op(name).combiner):
        for source in (x for x in kernel.op(name).sources if x not in kernel.labels):
            readers.setdefault(source, []).append(name)
    return sum(_is_tile(kernel, source, own) for source, own in readers.items())


def _is_tile(kernel: Kernel, source: str, readers: list[str]) -> bool:
    """Whether stages read a 16-bit element for each of theirs from a matrix."""
    reads = {kernel.in_labels(name, x) for name in readers for x in kernel.op(name).reads if x.buffer == source}
    x, rows, column = next(iter(reads)), label_variable(kernel.rows), label_variable(kernel.columns)
    *outer, last = x.children or [ONE]
    is_matrix = [index for index in outer if not {rows, column}.isdisjoint(index.variables)] == [rows]
    return len(reads) == 1 and BITS[x.dtype] == 16 and is_matrix and not loads(*x.children) and last is column


def _room(s: Schedule, tile: Loop) -> int:
    """What one more copy may take, if all are to have two stages."""
    copies = [x for x in s.program.operations if s.program.by_name[x].memory == "shared" and tile in s.loops(x)]
    return (s.target.shared_bytes - _SPARE_BYTES) // 2 - s.shared_bytes(copies)


def copied(
    s: Schedule, source: str, reader: StageLike, loop: Loop, copier: str, most: int, streams: bool
) -> Stage | None:
    """A copy in shared memory of what `reader` needs of `source` in `loop`, if that is aligned and `most` bytes."""
    trial = s.copy()
    try:
        trial.tensorize(copy := trial.cache_read(source, "shared", reader, at=loop), copier)
    except ScheduleError:
        return None
    op, size = copy.operation(trial.program), trial.shared_bytes(copy)
    last, element = op.axes[-1], BITS[op.value.dtype]
    aligned = all(divides(_ALIGNED_BITS, amount * element) for amount in (last.start, last.size))
    moves = not streams or any(loop.find(s.program).var in axis.start.variables for axis in op.axes)
    is_matrix = sum(axis.size is not ONE for axis in op.axes) <= 2
    if not (aligned and moves and is_matrix and all(as_int(axis.size) for axis in op.axes) and size <= most):
        return None
    s.restore(trial)
    return copy
