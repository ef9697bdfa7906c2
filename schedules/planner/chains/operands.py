"""The operands of a chain of matmuls: those that a tile holds, and those that stream past it."""

from contextlib import suppress

from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import BITS, is_float
from tilesched.ir.program import For, operations
from tilesched.ir.ranges import has_ragged_k
from tilesched.ir.rewrite import loads, substitute
from tilesched.schedule.handles import Loop, Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.chains.conversion import quantized_source
from tilesched.schedules.planner.emit import Nest
from tilesched.schedules.planner.kernel import Kernel, Mma, label_variable
from tilesched.schedules.planner.labels import Label
from tilesched.schedules.planner.operands import copied, pad_depth, tiles_of

_MOST_PADDED_BYTES = 8192  # of a vector, until it is told to have no swizzle


def shared_with(kernel: Kernel, chained: Mma) -> Mma | None:
    """The earlier matmul whose streamed rows start with the second operand of `chained`, as when V is K."""
    values = kernel.in_labels(chained.name, kernel.operands(chained)[1])
    for x in kernel.mmas:
        keys = kernel.in_labels(x.name, kernel.operands(x)[1])
        if substitute(keys, {label_variable(x.k): label_variable(chained.n)}) is values:
            return x
    return None


def _crossing_with(kernel: Kernel, scores: Mma) -> list[Mma]:
    """The crossed matmuls whose second operand is in the tensor of the first of `scores`."""
    return [x for x in kernel.crossed if kernel.operands(x)[1].buffer == kernel.operands(scores)[0].buffer]


def stage_chain_operands(s: Schedule, nest: Nest, copier: str, shared: list[Mma]) -> tuple[list[Stage], list[Stage]]:
    """The copies of a chain's operands that are made once for a tile, and those that stream.

    The chained matmuls in `shared` read the copy that an earlier matmul has. For an operand that is dequantized, the
    copies are of what it is computed from.
    """
    kernel = nest.kernel
    for x in kernel.mmas:
        pad_depth(s, kernel, x)

    def copy(readers: list[Mma], side: int, loop: Loop | None) -> Stage:
        return s.cache_read(kernel.operands(readers[0])[side].buffer, "shared", [x.name for x in readers], at=loop)

    firsts = [[*own, *_crossing_with(kernel, own[0])] for own in tiles_of(kernel, kernel.mmas, 0).values()]
    held = [copy(readers, 0, nest.tile) for readers in firsts]
    held += [copy([x], 1, nest.tile) for x in kernel.crossed if not any(x in readers for readers in firsts)]
    groups = [
        [*own, *(x for x in shared if shared_with(kernel, x) in own)]
        for own in tiles_of(kernel, kernel.mmas, 1).values()
    ]
    groups += tiles_of(kernel, tuple(x for x in kernel.chained if x not in shared), 1).values()
    streams = []
    for readers in groups:
        if (name := kernel.operands(readers[0])[1].buffer) in kernel.converted:
            streams.append(_stage_quantized(s, nest, readers[0]))
        else:
            streams.append(copy(readers, 1, nest.stream))
    for stage in (*held, *streams, *map(Stage, kernel.converted)):
        # Only the widest swizzle lets a copy start or stop at any row.
        op = stage.operation(s.program)
        is_narrow = op.axes[-1].size.high * BITS[op.value.dtype] <= 8 * 64 and not kernel.is_ragged
        s.swizzle(stage, 64 if is_narrow else 128)
    for name in kernel.gathered:
        with suppress(ScheduleError):  # no copy can gather it on the way, and it gets a launch of its own
            (trial := s.copy()).compute_inline(name)
            trial.copy().tensorize([*held, *streams], copier)
            s.restore(trial)
    s.tensorize([*held, *streams], copier)
    return held, streams


def _stage_quantized(s: Schedule, nest: Nest, mma: Mma) -> Stage:
    """Compute a second operand into shared memory at each step, and return the copy there of its quantized elements.

    Threads copy the scales of the step's keys there too, so that the conversion waits for no global load.
    """
    kernel, operand = nest.kernel, nest.kernel.operands(mma)[1]
    name, along = operand.buffer, label_variable(kernel.chained[0].k)
    source, op = quantized_source(s.program, name), s.program.operations[name]
    assert source
    keys = {x.var for x, i in zip(op.axes, kernel.in_labels(mma.name, operand).children, strict=True) if i is along}
    scales = [x for x in op.reads if is_float(x.dtype) and keys & x.variables and op.axes[-1].var not in x.variables]
    gathered = [s.gather(x.buffer, name) for x in scales if [y.buffer for y in op.reads].count(x.buffer) == 1]
    s.compute_at(name, nest.innermost)
    s.set_memory(name, "shared")
    for stage in gathered:
        s.compute_at(stage, nest.innermost)
        s.set_memory(stage, "shared")
    return s.cache_read(source.buffer, "shared", name, at=nest.stream)


def scale_copies(s: Schedule, name: str) -> list[str]:
    """The stages in shared memory that threads fill for the dequantized operand `name`."""
    sources = (s.program.operations.get(x) for x in s.program.operations[name].sources)
    return [op.name for op in sources if op and not op.instruction and s.program.by_name[op.name].memory == "shared"]


def chain_vectors(kernel: Kernel) -> dict[str, set[Label]]:
    """The floats in memory of which a chain's steps read one for each row or each column, each with that label."""
    found: dict[str, set[Label]] = {}
    matmuls, sides = [y for x in kernel.matmuls for y in (x.name, x.result)], (kernel.rows, kernel.chained[0].k)
    for name in (name for name, labels in kernel.labels.items() if kernel.stream in labels and name not in matmuls):
        for x in (x for x in kernel.op(name).reads if x.buffer not in kernel.labels and is_float(x.dtype)):
            used = kernel.in_labels(name, x).variables
            own = {label for label in sides if label_variable(label) in used} if not loads(*x.indices) else set(sides)
            found.setdefault(x.buffer, set()).update(own)
    is_staged = not kernel.is_ragged or has_ragged_k(kernel.op(kernel.chained[0].name))
    return {name: labels for name, labels in found.items() if len(labels) <= 1 and is_staged}


def stage_chain_vectors(s: Schedule, nest: Nest, copier: str) -> list[Stage]:
    """Keep the rows' vectors in registers. Those of the columns stream with the operands; returns their copies."""
    copies: list[Stage | None] = []
    for name, labels in chain_vectors(nest.kernel).items():
        readers = [op.name for op in s.program.readers(name) if nest.stream in s.loops(op.name)]
        if nest.kernel.stream in labels and nest.kernel.is_ragged:  # TMA cannot start at any element, so threads copy
            copies.append(s.cache_read(name, "shared", readers, at=nest.innermost))
        elif nest.kernel.stream in labels:
            copies.append(copied(s, name, readers, nest.innermost, copier, _MOST_PADDED_BYTES, True))
        else:
            with suppress(ScheduleError):
                s.cache_read(name, "register", readers, at=nest.tile)
    if streamed := [copy for copy in copies if copy]:
        s.swizzle(streamed, None)
        s.pipeline(streamed, 2)
        node = next(x for x in nest.innermost.find(s.program).body if any(op.combiner for op, _ in operations([x])))
        first = Loop(node.var.name) if isinstance(node, For) else next(operations([node]))[0].name
        for copy in streamed:  # beside the first operand's copy, whose barriers it can then share
            s.compute_before(copy, first)
    return streamed
