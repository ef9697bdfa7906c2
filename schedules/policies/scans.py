"""Scans, on any architecture.

Cumulative sums stay in the registers of a warp, and blocks share long rows by look-back. Matmuls around a carried state
accumulate in the registers of one warpgroup, by `wgmma` where there is one and otherwise by `mma.sync`. What passes
between them goes through shared memory, unless it is already the first operand's fragments.
"""

import math
from contextlib import suppress
from functools import reduce

from tilesched.arch.common.fragments import WARP_ROWS
from tilesched.arch.target import WARPGROUP
from tilesched.errors import ScheduleError
from tilesched.frontend.stages import whole_axis
from tilesched.ir.dataflow import typical
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import ONE, ZERO, Load, as_int
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.matmul.contraction import Contraction, contraction
from tilesched.ir.matmul.windows import zero_padded
from tilesched.ir.program import Operation
from tilesched.ir.regions import is_gathered, read_window
from tilesched.ir.scans.independence import Slicing
from tilesched.ir.storage import allocation
from tilesched.schedule.handles import Loop, Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.cost import scan_seconds
from tilesched.schedules.planner.operands import copied
from tilesched.schedules.planner.scans import ScanKernel
from tilesched.schedules.planner.stores import BARRIER_ROOM

_TILE_REGISTERS = 208
_RESIDENT_WARPS = 24
_MOST_STAGES = 4
_LARGEST_INPUT = 2**15  # bytes, of what threads read from a tensor in one step
_ALIGNMENT_ROOM = 4096
_LOOK_BACK_WARPS = {32: (4, 8), 16: (4, 8)}  # by the chunks in a tile
_MOST_TILES = 2**13  # of a row, since each reads the totals of all before it
_LOOK_BACK_SECONDS = 4e-6  # the launch that zeroes the flags, and one tile's waiting

Tiles = list[tuple[Slicing, int]]
"""The axes of the grid, each with its tile size."""


def schedule(s: Schedule, kernel: ScanKernel) -> float:
    """Returns an estimate of the kernel's seconds."""
    if seconds := _in_one_pass(s, kernel):
        return seconds
    tiles, warps = _with_matmuls(s, kernel) if kernel.matmuls else _on_threads(s, kernel)
    counts = [(axis, -(-typical(kernel.extent(axis)) // size)) for axis, size in tiles]
    repeats = {name: math.prod(n for axis, n in counts if name not in axis) for name in kernel.program.operations}
    steps = typical(kernel.extent(kernel.stream)) if kernel.stream else 1
    blocks, resident = math.prod(n for _, n in counts), 1 if kernel.matmuls else _RESIDENT_WARPS // warps
    return scan_seconds(kernel.program, s.target.device, repeats, blocks, steps, warps, resident)


def _in_one_pass(s: Schedule, kernel: ScanKernel) -> float | None:
    """Share long rows among blocks by look-back, if that beats a warp for each row. Returns the seconds if so."""
    if kernel.matmuls or not kernel.stream or not (chunks := as_int(kernel.extent(kernel.stream))):
        return None
    rows, once = math.prod(typical(kernel.extent(x)) for x in kernel.grid), dict.fromkeys(kernel.program.operations, 1)
    carried, shared = (
        scan_seconds(kernel.program, s.target.device, once, blocks, steps, 1, _RESIDENT_WARPS)
        for blocks, steps in ((rows, chunks), (rows * chunks, 0))
    )
    sizes = [n for n in _LOOK_BACK_WARPS if n < chunks <= n * _MOST_TILES]
    if not sizes or (seconds := shared + _LOOK_BACK_SECONDS) >= carried:
        return None
    try:
        _with_look_back(s.copy(), kernel, sizes[0], WARPGROUP)
    except ScheduleError:
        return None
    size = s.choose("chunks a tile", sizes)
    _with_look_back(s, kernel, size, s.choose("warps", _LOOK_BACK_WARPS[size]))
    return seconds


def _with_look_back(s: Schedule, kernel: ScanKernel, chunks: int, warps: int) -> None:
    """A block loads its chunks once, for their totals and their scans. Its warps exchange the totals."""
    assert kernel.state
    if any(scan.position != len(scan.op.spatial) - 1 for scan in kernel.prefixes):
        raise ScheduleError("the steps are not contiguous.")
    totals = [x for x in kernel.program.operations[kernel.state].sources if x in kernel.program.operations]
    prefixes, copies = [scan.op.name for scan in kernel.prefixes], dict[Stage, None]()
    for name in (*totals, *prefixes):
        op = s.program.operations[name]
        for x in (x for x in _terms(s, op) if x.buffer not in kernel.program.operations) if op.combiner else ():
            copies[s.gather(x.buffer, name, 0)] = None
    grid, stream, _ = _emit_loops(s, kernel, [(axis, 1) for axis in kernel.grid], chunks)
    assert stream
    for copy in copies:
        s.compute_at(copy, stream)
    s.set_memory(totals, "shared")
    s.tensorize(prefixes, "warp scan")
    s.specialize(list(s.program.operations), "scan", warps)
    s.bind([*grid, stream])


def _emit_loops(
    s: Schedule, kernel: ScanKernel, tiles: Tiles, shared: int = 0
) -> tuple[list[Loop], Loop | None, dict[str, str]]:
    """Returns the loops of the grid, that of the stream, and the new names of stages that stand in no loop.

    If blocks share the stream by look-back, each takes `shared` steps.
    """

    def cut(axis: Slicing, size: int) -> Loop:
        first, *others = (s.split(s.axes(name)[axis[name]], size)[0] for name in kernel.results if name in axis)
        return reduce(s.merge_loops, others, first)

    grid = [cut(axis, size) for axis, size in tiles]
    stream, renamed = kernel.stream and cut(kernel.stream, shared or 1), {}
    for name in reversed([name for name in kernel.program.operations if name not in kernel.results]):
        if stream and name == kernel.state and shared:
            s.look_back(name, stream)
        elif stream and name == kernel.state:
            # Its update follows its last reader, so those that need nothing else come first.
            _issue_early(s, stream, [Stage(x.name) for x in s.program.readers(name) if x.sources == (name,)])
            s.carry(name, stream)
        elif name not in s.program.operations:  # it has become the state's update
            continue
        elif stream and kernel.stream and name in kernel.stream:
            s.compute_at(name, stream)
        elif grid:
            s.compute_at(name, grid[-1])
        elif s.program.by_name[name].memory == "global":
            renamed[name] = s.cache_write(name, "register").name
            s.compute_inline(name)
    return grid, stream or None, renamed


def _elements(s: Schedule, name: str) -> int:
    shape = [as_int(extent) for extent in allocation(s.program, name)[1].shape]
    if None in shape:
        raise ScheduleError(f"a tile of {name} would have no constant size.")
    return math.prod(filter(None, shape))


def _check_registers(s: Schedule, names: list[str], threads: int) -> None:
    """`threads` are those that hold a part of the tiles."""
    words = sum(_elements(s, name) * -(-BITS[s.program.by_name[name].dtype] // 32) for name in names)
    if words > _TILE_REGISTERS * threads:
        raise ScheduleError(f"the tiles of {', '.join(names)} do not fit a block's registers.")


def _on_threads(s: Schedule, kernel: ScanKernel) -> tuple[Tiles, int]:
    first = kernel.prefixes[0]
    name, wide = first.op.name, [n for n, axis in enumerate(first.op.spatial) if axis.size is not ONE]
    rows = max((x for x in kernel.grid if x.get(name) in wide), key=lambda x: x[name], default=None)
    warps = s.choose("warps", [WARPGROUP, 2, 8]) if rows else 1
    extent = kernel.extent(rows).high if rows else 1
    if wide[-1:] == [first.position]:
        size = (warps := min(warps, extent)) * max(WARP_SIZE // (1 << (first.time.size.high - 1).bit_length()), 1)
        threads = min(warps * WARP_SIZE, min(size, extent) * first.time.size.high)
    else:
        size = (warps := min(warps, -(-extent // WARP_SIZE))) * WARP_SIZE
        threads = min(size, extent)
    tiles = [(axis, min(size, extent) if axis is rows else 1) for axis in kernel.grid]
    grid, _, renamed = _emit_loops(s, kernel, tiles)
    prefixes = [renamed.get(x.op.name, x.op.name) for x in kernel.prefixes]
    for op in s.program.operations.values():
        if math.prod(axis.size.high for axis in op.spatial) > _elements(s, prefixes[0]):
            raise ScheduleError(f"{op.name} has larger tiles than the cumulative sum {name}.")
    sums = [op for op in s.program.operations.values() if op.combiner]
    for source in dict.fromkeys(x.buffer for op in sums if op.name == kernel.state for x in _terms(s, op)):
        s.cache_read(source, "register", [op.name for op in sums if source in op.sources])
    s.tensorize(prefixes, "warp scan")
    _check_registers(s, [x for x in s.program.operations if s.program.by_name[x].memory == "register"], threads)
    s.specialize(list(s.program.operations), "scan", warps)
    s.bind(grid)
    return tiles, warps


def _terms(s: Schedule, op: Operation) -> list[Load]:
    """The elements in memory of which a reduction reads one for each term. In registers, threads share those out."""
    found = [
        x for x in op.reads if op.reduced[-1].var in x.variables and s.program.by_name[x.buffer].memory == "global"
    ]
    if any(map(is_gathered, found)):
        raise ScheduleError(f"{op.name} gathers its terms.")
    return found


def _matmul(s: Schedule, name: str) -> Contraction:
    matmul = contraction(s.program.operations[name])
    assert matmul
    return matmul


def _with_matmuls(s: Schedule, kernel: ScanKernel) -> tuple[Tiles, int]:
    """Blocks share out the batches and the state's columns. Each has all its rows, and repeats what lacks columns."""
    ops = {name: kernel.program.operations[name] for name in kernel.matmuls}
    sides = {name: (x.m[-1], x.n[-1]) for name in ops if (x := _matmul(s, name)).m and x.n}

    def is_side(axis: Slicing, side: int) -> bool:
        return any(name in axis and ops[name].axes[axis[name]] is own[side] for name, own in sides.items())

    grid = [axis for axis in kernel.grid if not is_side(axis, 0)]
    columns = next((axis for axis in reversed(grid) if is_side(axis, 1)), None)
    warps = math.gcd(WARPGROUP * WARP_ROWS, *(own[0].size.high for own in sides.values())) // WARP_ROWS
    width = as_int(kernel.extent(columns)) if columns else None

    def registers(size: int) -> int:
        widths = ((m, size if columns and name in columns else n.size.high) for name, (m, n) in sides.items())
        return sum(m.size.high * n for m, n in widths) // (max(warps, 1) * WARP_SIZE)

    options = [n for n in (64, 128, 32, 16) if n // 2 < max(width or 0, 9) and registers(n) <= _TILE_REGISTERS]
    if not (warps and options and len(sides) == len(ops)):
        raise ScheduleError("the state and the chunk's matmuls do not fit a block's registers in whole instructions.")
    size = s.choose("columns", options)
    tiles = [(axis, size if axis is columns else 1) for axis in sorted(grid, key=lambda axis: axis is columns)]
    loops, stream, renamed = _emit_loops(s, kernel, tiles)
    assert stream
    products = {kernel.state, *(renamed.get(name, name) for name in kernel.matmuls)}
    matmuls = [name for name, op in s.program.operations.items() if name in products and contraction(op)]
    for name in kernel.serial:
        s.set_memory(name, "shared")
    sums = [name for name, op in s.program.operations.items() if op.combiner and name not in kernel.serial]
    _check_registers(s, sums, warps * WARP_SIZE)
    copier = "tma" if s.target.supports("setmaxnreg") and warps == WARPGROUP else "cp.async"
    ring = _stage_operands(s, matmuls, stream, copier)
    s.tensorize(matmuls, "wgmma" if s.target.supports("wgmma") and warps == WARPGROUP else "mma.sync")
    # Copies that stand side by side share barriers, and a matmul of those alone overlaps the threads' work.
    loaded = [x for x in matmuls if x != kernel.state and set(map(Stage, s.program.operations[x].sources)) <= set(ring)]
    _issue_early(s, stream, [*ring, *map(Stage, loaded)])
    for name in (name for name in kernel.results if stream in s.loops(name) and copier == "tma"):
        with suppress(ScheduleError):  # its rows are not aligned
            staged = (trial := s.copy()).cache_write(name, "shared")
            trial.tensorize(name, "tma")
            trial.pipeline(staged, 2)
            s.restore(trial)
    shared = [name for name in s.program.operations if s.program.by_name[name].memory == "shared"]
    room = s.target.shared_bytes - BARRIER_ROOM - _ALIGNMENT_ROOM - s.shared_bytes(shared)
    if room < (step := s.shared_bytes(ring)):
        raise ScheduleError("two steps' operands do not fit a block's shared memory.")
    s.pipeline(ring, min(1 + room // max(step, 1), _MOST_STAGES))
    if copier == "tma":
        s.specialize(ring, "loader", WARPGROUP)
    s.specialize([name for name, op in s.program.operations.items() if not op.role], "math", warps)
    s.bind(loops)
    return tiles, warps


def _stage_operands(s: Schedule, matmuls: list[str], stream: Loop, copier: str) -> list[Stage]:
    """Put the matmuls' operands where tensor cores read them. Returns the copies from memory, which threads share."""
    ring: list[Stage] = []
    for name in dict.fromkeys(x.buffer for y in matmuls for x in (_matmul(s, y).a, _matmul(s, y).b)):
        if (op := s.program.operations.get(name)) is None or _stays_in_registers(s, op, matmuls):
            continue
        s.set_memory(name, "shared")
        if (element := zero_padded(op, s.program.by_name)) and s.program.by_name[element.buffer].memory == "global":
            with suppress(ScheduleError):  # threads copy it
                s.tensorize(name, copier)
                ring.append(Stage(name))
    for name in matmuls:
        while source := _next_from_memory(s, s.program.operations[name]):
            inside = [op for op in s.program.readers(source) if stream in s.loops(op.name) and not op.instruction]
            tile = _tile_of(s, s.program.operations[name], source)
            ring.append(
                s.cache_read(source, "shared", [x.name for x in inside if _tile_of(s, x, source) == tile], stream)
            )
            s.tensorize(ring[-1], copier)
    for source in (x.name for x in s.program.signature.inputs):
        readers = [op.name for op in s.program.readers(source) if stream in s.loops(op.name) and not op.instruction]
        if readers and (copy := copied(s, source, readers, stream, copier, _LARGEST_INPUT, True)):
            if sum(axis.size is not ONE for axis in copy.operation(s.program).axes) == 1:
                s.swizzle(copy, None)
            ring.append(copy)
    return ring


def _stays_in_registers(s: Schedule, op: Operation, matmuls: list[str]) -> bool:
    """Whether a stage is made from an accumulator, and read only as a first operand, along its rows."""
    readers = s.program.readers(op.name)
    return any(s.program.by_name[x].memory == "register" for x in op.sources) and all(
        reader.name in matmuls and (x := _matmul(s, reader.name)).b.buffer != op.name and x.a.indices[-1] in x.summed
        for reader in readers
    )


def _next_from_memory(s: Schedule, op: Operation) -> str | None:
    matmul = _matmul(s, op.name)
    return next((x.buffer for x in (matmul.a, matmul.b) if s.program.by_name[x.buffer].memory == "global"), None)


def _tile_of(s: Schedule, op: Operation, source: str) -> list[object]:
    """The part of a tensor that `cache_read` would stage for a reader."""
    matmul, buffer = contraction(op), s.program.by_name[source]
    own = Operation(op.name, op.axes, matmul.a) if matmul and matmul.a.buffer == source else op
    axes = [whole_axis("", ZERO, extent) for extent in buffer.shape]
    return [(x.start, x.size, x.limits) for x in read_window(axes, buffer, [(own, ())])]


def _issue_early(s: Schedule, stream: Loop, stages: list[Stage]) -> None:
    """Move those of the stages that are in the loop to its start."""
    for n, stage in enumerate(stage for stage in stages if stream in s.loops(stage)):
        with suppress(ScheduleError):  # it is there already
            s.compute_before(stage, next(x.name for x in stream.find(s.program).body[n:] if isinstance(x, Operation)))
