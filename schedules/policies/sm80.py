"""`mma.sync`, for the targets and types that have nothing faster.

Each warp multiplies its own rows into its registers. With `cp.async`, all warps also copy operand tiles a few steps
ahead. With TMA, as on sm_120, a producer warpgroup does that.
"""

from collections.abc import Callable

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.fragments import WARP_ROWS
from tilesched.arch.sm80 import cp_async
from tilesched.arch.target import WARPGROUP
from tilesched.errors import ScheduleError
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.ranges import has_ragged_k
from tilesched.schedule.handles import Stage
from tilesched.schedule.schedule import Schedule, StageLike
from tilesched.schedules.planner import operands
from tilesched.schedules.planner.chains.operands import stage_chain_operands
from tilesched.schedules.planner.emit import Nest
from tilesched.schedules.planner.kernel import WIDEST_ROW, Kernel
from tilesched.schedules.planner.scales import stage_scales
from tilesched.schedules.planner.stores import BARRIER_ROOM, stage_results
from tilesched.schedules.policies import menus

LARGEST_ACCUMULATOR, CHAIN_REGISTERS = 128, 184
"""The registers of a thread that tiles may take."""
_COPIED_BYTES = 16  # by one instruction, from aligned rows
_REGISTERS, _GATHERING_REGISTERS = (40, 232), (56, 224)  # of a producer warpgroup, and of each of two consumers


def rows_and_warps(s: Schedule, m: int) -> tuple[int, int]:
    shapes = [(128, 4), (256, 8), (256, 4), (128, 8), (64, 4), (64, 2), (32, 2), (16, 1)]
    return s.choose("rows and warps", [shape for shape in shapes if shape[0] // 2 < m] or shapes[-1:])


def mainloop(s: Schedule, kernel: Kernel) -> Nest:
    kernel = operands.oriented(s, kernel, WARP_ROWS)
    n, first = kernel.size(kernel.columns), kernel.mmas[0]
    menus.check_fragments(kernel)
    rows, warps = rows_and_warps(s, kernel.size(kernel.rows))
    accumulators = len(kernel.matmuls) + bool(first.total) + bool(kernel.fused) + kernel.sums_columns
    widest = LARGEST_ACCUMULATOR * WARP_SIZE * warps // rows // accumulators
    widths = [c for c in (128, 256, 192, 96, 64, 48, 32, 16, 8) if c <= widest and (c // 2 < n or c == 8)]
    columns = s.choose("columns", menus.widths(kernel, widths))
    step_bytes = menus.step_bytes(kernel, rows, columns)
    options = menus.depths(kernel, (128, 64, 256, 32))
    if kernel.scales(first):  # a step takes whole words of scales
        options = list(dict.fromkeys(max(depth, 4 * 32) for depth in options))
    depth = s.choose("depth", [d for d in options if 2 * d * step_bytes <= s.target.shared_bytes])

    loads = operands.main_loop(s, nest := menus.tile_mainloop(s, kernel, rows, columns), depth)
    copier = _copier(s, warps, lambda trial: operands.tensorize_loads(trial, kernel, loads, "tma"))
    if copier == "tma" and has_ragged_k(kernel.op(first.name)):
        s.swizzle(loads, menus.swizzles(kernel, depth)[0])
    operands.tensorize_loads(s, kernel, loads, copier)
    streamed, held = operands.stage_inputs(s, nest, copier)
    held += operands.stage_short_operands(s, nest, copier)
    loads += streamed + stage_scales(s, kernel, copier)
    s.tensorize(names := [x.name for x in kernel.matmuls], "mma.sync", first.swapped)
    room = s.target.shared_bytes - s.shared_bytes(held) - menus.scratch_bytes(kernel, columns)
    if copier == "tma":
        staged = stage_results(s, nest, (room := room - 2 * BARRIER_ROOM) - 2 * s.shared_bytes(loads))
        s.pipeline(loads, max(min((room - s.shared_bytes(staged)) // s.shared_bytes(loads), menus.MOST_STAGES), 2))
        _specialize(s, [*loads, *held], [*names, *staged, *nest.kernel.results], warps)
        return nest
    stage_results(s, nest, 0)
    # Fewer stages leave room for a second block on the SM.
    s.pipeline(loads, s.choose("stages", [n for n in (3, 4, 5, 2) if n * s.shared_bytes(loads) <= room]))
    s.specialize([*loads, *held, *names], "math", warps)
    return nest


def _copier(s: Schedule, warps: int, load_by_tma: Callable[[Schedule], object]) -> str:
    """TMA takes a producer warpgroup, which must be able to give its registers to whole consumer warpgroups."""
    if not s.target.supports("setmaxnreg") or warps % WARPGROUP:
        return "cp.async"
    try:
        load_by_tma(s.copy())
    except ScheduleError:  # the rows are not aligned
        return "cp.async"
    return s.choose("copies", ["tma", "cp.async"])


def _specialize(s: Schedule, loads: list[Stage], others: list[StageLike], warps: int) -> None:
    is_gathering = any(instruction_of(x.operation(s.program)).feature != "tma" for x in loads)
    loader, math = (None, None) if warps == WARPGROUP else _GATHERING_REGISTERS if is_gathering else _REGISTERS
    s.specialize(loads, "loader", WARPGROUP, loader)
    s.specialize(others, "math", warps, math)


def chain(s: Schedule, kernel: Kernel) -> Nest:
    footprint = menus.Footprint.of(kernel, WIDEST_ROW, 8)
    m, row_bytes, key_bytes = footprint.extents[0], footprint.row_bytes(), footprint.key_bytes()

    def steps_for(rows: int, warps: int) -> list[int]:
        fitting = [
            step
            for step in (128, 96, 64, 48, 32, 16)
            if rows // (WARP_ROWS * warps) * footprint.registers(step) <= CHAIN_REGISTERS
            and rows * row_bytes + 2 * step * key_bytes <= s.target.shared_bytes
            and step * key_bytes <= warps * WARP_SIZE * cp_async.MOST_COPIES * _COPIED_BYTES
            and footprint.is_worthwhile(step, is_crowded=True)
        ]
        return fitting[:3]

    shapes = [(128, 8), (128, 4), (64, 4), (32, 2), (16, 1)]
    shapes = [shape for shape in shapes if (shape[0] // 2 < m or shape is shapes[-1]) and steps_for(*shape)]
    rows, warps = s.choose("rows and warps", shapes[:3])
    nest = footprint.tile(s, rows, s.choose("step", steps_for(rows, warps)))

    copier = _copier(s, warps, lambda trial: stage_chain_operands(trial, nest, "tma", footprint.shared))
    held, streams = stage_chain_operands(s, nest, copier, footprint.shared)
    for x in kernel.matmuls:
        s.tensorize(x.name, "mma.sync", x.swapped)
    s.pipeline(streams, 2)
    converted = menus.with_scale_copies(s, kernel)
    if copier == "tma":
        room = s.target.shared_bytes - BARRIER_ROOM - s.shared_bytes([*held, *streams, *converted])
        s.pipeline(streams, footprint.most_stages(s, streams, room))
        _specialize(s, [*held, *streams], [*converted, *(x.name for x in kernel.mmas)], warps)
    else:
        s.specialize([*held, *streams, *converted, *(x.name for x in kernel.mmas)], "math", warps)
    return nest
