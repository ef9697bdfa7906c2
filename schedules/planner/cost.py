"""A roofline estimate of a kernel before it has tiles, good enough to say whether fusing pays."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import replace

from tilesched.arch.devices import DeviceSpec
from tilesched.ir.dataflow import stored_bytes, typical
from tilesched.ir.dtypes import BITS, is_float
from tilesched.ir.evaluate import FUNCTIONS
from tilesched.ir.expr import Call, Expr
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import walk
from tilesched.ir.scans.folds import scan_of
from tilesched.schedules.planner.combine import is_splittable
from tilesched.schedules.planner.kernel import WIDEST_ROW, Kernel
from tilesched.schedules.planner.operands import epilogue_tiles

_UNSHARED = 1.2  # accumulators side by side that share no operand load half as much again for each multiply
# A block that sums down the columns keeps the sums in registers through its mainloop, and cannot use ping-pong. So it
# loses this much for each sum, and again for each matrix that its epilogue loads.
_COLUMN_SUM = 0.35
LAUNCH_SECONDS = 2e-6
_LANES = 128  # float32 operations of an SM in a cycle
_FUNCTION_COST = 8
_SATURATING_SHARE = 0.3  # of the SMs, which can use all the memory's bandwidth
_UNHIDDEN = 0.3  # the share of the shorter of memory and compute time that does not overlap the longer
_ROWS, _FULL_RATE_COLUMNS = 64, 128
_STEP_SECONDS = 0.7e-6  # that a step of a scan waits, for memory or between its matmuls
_TILE_ELEMENTS = 2048  # of a kernel without matmuls, at the least
_ROUND_ELEMENTS, _ROUND_SECONDS = 2**14, 2e-6  # such a block loads so many at once, and waits so long for them


def _points(op: Operation, e: Expr | None = None) -> int:
    if scan := scan_of(op):  # it takes each step once
        op = replace(op, axes=(*scan.others, replace(op.reduced[0], size=scan.count)))
    return math.prod(typical(axis.size) for axis in op.axes if e is None or axis.var in e.variables)


def _traffic(program: Program, ops: list[Operation]) -> float:
    """The bytes that some stages read from memory and write to it, each once."""
    own, read = {op.name for op in ops}, dict[str, float]()
    for op in ops:
        for x in (x for x in op.reads if x.buffer not in own):
            read[x.buffer] = read.get(x.buffer, 0) + _points(op, x) * BITS[x.dtype] / 8
    written = sum(stored_bytes(program, name) for name in own if program.is_output(name))
    return written + sum(min(amount, stored_bytes(program, name)) for name, amount in read.items())


def _arithmetic(op: Operation, shared: bool = True) -> int:
    """With `shared`, what depends on only some axes is computed once for the others."""
    calls = (e for e in walk(op.value) if isinstance(e, Call) and is_float(e.dtype) and e.op not in ("cast", "select"))
    work = sum((_FUNCTION_COST if e.op in FUNCTIONS else 1) * _points(op, e if shared else None) for e in calls)
    return work + _points(op) * (1 if shared else len(op.reads))


def plain_seconds(program: Program, device: DeviceSpec) -> float:
    """Of stages that get the plain schedule."""
    ops = list(program.operations.values())
    work = sum(_arithmetic(op, shared=False) for op in ops) / (_LANES * device.sms * device.clock)
    return LAUNCH_SECONDS + max(_traffic(program, ops) / device.memory_bandwidth, work)


def scan_seconds(
    program: Program, device: DeviceSpec, repeats: Mapping[str, int], blocks: int, steps: int, warps: int, resident: int
) -> float:
    """Of a kernel whose `blocks` each take `steps` in order, `resident` of them on each SM."""
    cycles, ops = 0.0, list(program.operations.values())
    for op in ops:
        work = _points(op) / device.tensor_rate if is_matmul(op) else _arithmetic(op) / _LANES
        cycles += work * repeats[op.name]
    step = cycles / max(blocks * steps, 1) * max(_LANES / (32 * warps), 1) / device.clock + _STEP_SECONDS
    in_order = math.ceil(blocks / (device.sms * resident)) * steps * step
    compute = cycles / (device.sms * device.clock)
    return LAUNCH_SECONDS + max(_traffic(program, ops) / device.memory_bandwidth, compute, in_order)


def seconds(kernel: Kernel, device: DeviceSpec) -> float:
    def size(labels: Iterable[int]) -> int:
        return math.prod(typical(kernel.extents[label]) for label in labels)

    def repeats(name: str) -> float:
        """How often the kernel computes each point of a stage."""
        if (store := kernel.op(name).store) and not (store.chunk or store.partial):  # tiles outside a slice skip it
            return math.prod(map(typical, kernel.program.by_name[name].shape)) / max(_points(kernel.op(name)), 1)
        lacking = size(label for label in kernel.grid if label not in kernel.labels[name])
        return math.ceil(lacking / (2 * WIDEST_ROW if kernel.matmuls else _LANES))

    sums = {x.name for x in kernel.matmuls}
    scalar = sum(_arithmetic(kernel.op(x)) * repeats(x) for x in kernel.labels if x not in sums) / _LANES
    tensor = 0.0
    for x in kernel.matmuls:
        narrow = math.sqrt(_FULL_RATE_COLUMNS / min(max(size([x.n]), 1), _FULL_RATE_COLUMNS))
        tensor += _points(kernel.op(x.name)) * repeats(x.name) * narrow / device.tensor_rate
    tensor *= _mainloop_factor(kernel)
    traffic = _traffic(kernel.program, [kernel.op(name) for name in kernel.labels])

    def with_blocks(blocks: float) -> float:
        share = min(max(blocks, 1) / device.sms, 1)
        memory = traffic / (device.memory_bandwidth * min(share / _SATURATING_SHARE, 1))
        compute = (tensor + scalar) / (device.sms * share * device.clock)
        return LAUNCH_SECONDS + max(memory, compute) + _UNHIDDEN * min(memory, compute)

    split = LAUNCH_SECONDS + with_blocks(math.inf) if is_splittable(kernel) else math.inf
    passes = [] if kernel.matmuls else [size(kernel.inner(x)) for x in {*kernel.reductions, *kernel.results}]
    rounds = sum(max(length * kernel.across // _ROUND_ELEMENTS - 1, 0) for length in passes)  # after the first
    return min(max(with_blocks(_most_blocks(kernel, size(kernel.grid))), rounds * _ROUND_SECONDS), split)


def _mainloop_factor(kernel: Kernel) -> float:
    """What a mainloop loses where its tiles must be narrower, or fewer, than those of a plain GEMM."""
    if kernel.chained or not kernel.mmas:
        return 1
    siblings = kernel.mmas if len(kernel.mmas) > 1 else ()
    tiles = {kernel.in_labels(x.name, operand) for x in siblings for operand in kernel.operands(x)}
    shares_nothing = len(tiles) == 2 * len(kernel.mmas)
    held = len(kernel.reductions) + epilogue_tiles(kernel) if kernel.sums_columns else 0
    return (_UNSHARED if shares_nothing else 1) * (1 + _COLUMN_SUM * held)


def _most_blocks(kernel: Kernel, grid: int) -> float:
    """How many blocks the kernel's grid can keep busy."""
    if not kernel.matmuls:
        tile = max(kernel.size(*kernel.inner(x)) for x in kernel.labels) * kernel.across
        return grid / kernel.across * max(min(tile / _TILE_ELEMENTS, 1), 0.25)
    for label, least in ((kernel.rows, _ROWS), (kernel.columns, max(kernel.blocks.get(kernel.columns, 1), _ROWS // 2))):
        if label in kernel.grid and (extent := typical(kernel.extents[label])):
            grid = grid // extent * math.ceil(extent / (extent if kernel.chained and label != kernel.rows else least))
    return grid
