"""Hopper: TMA and `wgmma`.

A producer warpgroup loads operand tiles into a ring of stages. Up to three consumer warpgroups multiply them into
registers, apply the epilogue there, and hand the result to TMA a few columns at a time. Blocks are persistent, so the
producer fills the ring for the next tile during the epilogue of this one.
"""

import math
from dataclasses import replace
from typing import Any

from tilesched.arch.sm90.wgmma import M
from tilesched.errors import ScheduleError
from tilesched.schedule.handles import Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner import operands
from tilesched.schedules.planner.chains.crossing import stage_crossed
from tilesched.schedules.planner.chains.operands import stage_chain_operands, stage_chain_vectors
from tilesched.schedules.planner.chains.packing import FEW_ROWS
from tilesched.schedules.planner.emit import Nest
from tilesched.schedules.planner.kernel import WIDEST_ROW, Kernel
from tilesched.schedules.planner.stores import BARRIER_ROOM, stage_results
from tilesched.schedules.policies import menus
from tilesched.schedules.policies.menus import MOST_STAGES, ROW_VALUES, Footprint, padded

PRODUCER_REGISTERS = {1: None, 2: 40, 3: 32}
MATH_REGISTERS = {1: None, 2: 232, 3: 160}
"""By the number of consumer warpgroups. With one, all threads have the most registers anyway."""
PING_PONG_REGISTERS, _GATHERING_REGISTERS = (24, 240), (56, 224)
LARGEST_ACCUMULATOR = {1: 208, 2: 200, 3: 128}
WIDEST_INSTRUCTION = {1: 256, 2: 256, 3: 192}
COMPUTING_REGISTERS = 56
"""For a step of a fused operand and for working it out, or for a piece of a short matmul."""
_LOADING_REGISTERS = 64  # for the loads in flight of an epilogue that reads several tiles, as a gate's gradient does
_SHORT_PIECE = 64
_PERMUTED_STAGES = 4
_UNPACKED_AHEAD = 1024
"""The K that a ring of packed weights holds. Stages that are asked for together arrive at about the same time, so
a longer ring leaves more to unpack after the last byte has arrived."""

# By the number of a chain's consumer warpgroups: the registers of the producer, and of each of them.
_CHAIN_REGISTERS = {1: (None, None), 2: (24, 240), 3: (32, 160)}
_STEPS = (128, 176, 160, 192, 144, 112, 96, 80, 64, 256, 48, 32, 16)
_LOOKING_UP = (40, 232)
"""For two consumer warpgroups: a producer that reads tables needs more."""
_CONVERTING = {1: (40, 232, 120, 2), 2: (40, 200, 72, 1)}
"""The same where operands are dequantized; then the registers of a warpgroup that does that, and how many may."""
_WIDE_ROWS, _WIDE_REGISTERS = 64, (40, 136, 168)


def mainloop(s: Schedule, kernel: Kernel) -> Nest:
    """Two consumers can also take whole tiles alternately (ping-pong), so that one's epilogue overlaps the other's."""
    kernel = operands.oriented(s, kernel, M)
    m, n, first = kernel.size(kernel.rows), kernel.size(kernel.columns), kernel.mmas[0]
    menus.check_fragments(kernel)

    # The tile. Each warpgroup takes 64 rows at a time, and all the columns that its registers can hold.
    shapes: list[Any] = [(128, 2), (64, 1), (128, 1), (192, 3), (256, 2), (384, 3), (192, 1), (384, 2)]
    is_busy = bool(kernel.fused or kernel.short)
    shapes = [(rows, groups) for rows, groups in shapes if rows - M < max(m, 1) and (rows == groups * M or not is_busy)]
    several = kernel.size(*kernel.spatial(first.result)) / (128 * s.target.device.sms)  # tiles for each block
    if operands.gathers_elements(s, kernel):  # only other warpgroups hide a step's wait for its loads
        shapes.sort(key=lambda shape: -shape[1])
    elif kernel.stream is None:
        shapes += [(rows, 1, "alternate") for rows, groups in shapes if groups == 1 and rows < several]
    rows, warpgroups, *alternate = s.choose("rows and warpgroups", shapes)
    copies = 1 + len(alternate)
    teams = warpgroups * copies
    free = LARGEST_ACCUMULATOR[teams] - (COMPUTING_REGISTERS if is_busy else 0)
    free -= _LOADING_REGISTERS if operands.epilogue_tiles(kernel) > 1 and not is_busy else 0
    # Each reduction down the columns keeps a register for each column that a thread has, in every step.
    whole = [*kernel.mmas, *(x for x in kernel.short if len(s.program.readers(x.name)) > 1)]
    held_rows = len(whole) * rows + (len(kernel.reductions) * 32 * warpgroups if kernel.sums_columns else 0)

    def piece_for(columns: int) -> int | None:
        """The columns of one instruction. A run of a sum needs registers of its own, so it may take half a tile."""
        left = free - held_rows * columns // (128 * warpgroups)
        pieces = [c for c in (columns, columns // 2) if c % 8 == 0 and (c // 2 if first.total else 0) <= left]
        return pieces[0] if pieces and pieces[0] <= WIDEST_INSTRUCTION[teams] else None

    widths = [c for c in (*range(256, 16, -16), 16, 8) if piece_for(c) and (max(c - 16, 8) < n or c == 8)]
    columns = s.choose("columns", menus.best_fit_first(s, kernel, rows, menus.widths(kernel, widths)))
    options = menus.depths(kernel, (256, 512, 128, 64) if kernel.fused else (128, 256, 64, 32))
    step_bytes = menus.step_bytes(kernel, 0 if kernel.fused else rows, columns)
    depth = s.choose("depth", [d for d in options if 2 * d * step_bytes < s.target.shared_bytes] or options[-1:])

    # The blocks of a cluster fetch what they both need only once.
    clusters = menus.clusters(s, kernel, rows, columns, [(2, 1), (1, 1), (1, 2), (2, 2), (4, 1), (1, 4)])
    nest = menus.tile_mainloop(s, kernel, rows, columns, s.choose("cluster", clusters))
    kernel, names = nest.kernel, [x.name for x in kernel.mmas]
    loads = operands.main_loop(s, nest, depth, (M * warpgroups, piece_for(columns) or columns))
    s.swizzle(loads, s.choose("swizzle", menus.swizzles(kernel, depth)))
    operands.tensorize_loads(s, kernel, loads, "tma")
    streamed, held = operands.stage_inputs(s, nest, "tma")
    leftovers = operands.stage_leftovers(s, nest)
    held += operands.stage_vectors(s, nest, "tma")
    if not (
        alternate or first.swapped or first.total or is_busy or kernel.reductions or kernel.blocks or kernel.coarse
    ):
        operands.hold_tiles(s, nest, 2 * (free * 128 * warpgroups - held_rows * columns) // (rows * columns))
    operands.overlap_prologue(s, kernel, depth, columns)
    permuted = operands.interleave_words(s, kernel, loads[0], columns) if teams == 2 and not alternate else []
    s.tensorize(names, "wgmma", first.swapped)

    ring = [*loads, *streamed]
    room = (
        s.target.shared_bytes - BARRIER_ROOM - s.shared_bytes(held + leftovers) - menus.scratch_bytes(kernel, columns)
    )
    if permuted:
        s.pipeline(permuted, _PERMUTED_STAGES)
        room -= s.shared_bytes(permuted)
    room -= sum(padded(kernel.size(x.k)) * (rows + columns) for x in kernel.short)
    staged = stage_results(s, nest, (room - 2 * s.shared_bytes(ring)) // copies, _SHORT_PIECE if kernel.short else None)
    room -= s.shared_bytes(staged) * copies
    held += _short_in_pieces(s, nest)
    most = min(MOST_STAGES, _UNPACKED_AHEAD // depth) if operands.streams_weights(kernel, columns) else MOST_STAGES
    s.pipeline(ring, max(min(room // s.shared_bytes(ring), most), 2))
    if alternate:
        s.pipeline(first.result, 2)
    loader, math_registers = PING_PONG_REGISTERS if alternate else (PRODUCER_REGISTERS[teams], MATH_REGISTERS[teams])
    if teams == 2 and any(x.operation(s.program).instruction == "cp.async" for x in loads):
        loader, math_registers = _GATHERING_REGISTERS
    if permuted:
        loader, math_registers, converting, _ = _CONVERTING[teams]
        s.specialize(permuted, "converter", 4, converting)
    s.specialize([*ring, *held], "loader", 4, loader)
    s.specialize([*names, *leftovers, *staged, *kernel.results], "math", 4 * warpgroups, math_registers)
    return nest


def _short_in_pieces(s: Schedule, nest: Nest) -> list[Stage]:
    """Do a short matmul for each piece of the result as it leaves, so that it needs no accumulator of a tile's size."""
    for x in nest.kernel.short:
        reader, *others = s.program.readers(x.name)
        if not others and reader.axes[-1].size.high > _SHORT_PIECE and reader.name in nest.kernel.labels:
            s.split(s.axes(reader.name)[-1], math.gcd(reader.axes[-1].size.high, _SHORT_PIECE))
        if not others:
            s.compute_at(x.name, s.loops(reader.name)[-1])
    copies = operands.stage_short_operands(s, nest, "tma")
    for x, copy in zip(nest.kernel.short, copies[1::2], strict=True):
        columns = s.program.operations[x.name].axes[nest.kernel.axis(x.name, x.n).position]
        if columns.var in nest.kernel.operands(x)[1].indices[-1].variables:
            s.swizzle(copy, math.gcd(2 * columns.size.high, 128) if columns.size.high % 16 == 0 else None)
        s.tensorize(x.name, "wgmma")
    return copies


def chain(s: Schedule, kernel: Kernel) -> Nest:
    """At each step the scores land in registers, and after any work on them go straight back into the tensor cores."""
    if kernel.size(kernel.columns) > WIDEST_ROW:
        return _wide_chain(s, kernel)
    footprint = Footprint.of(kernel, WIDEST_ROW, 8)
    m, is_single = footprint.extents[0], len(kernel.chained + kernel.crossed) == 1
    # A delay would hold a stage that two matmuls read for two steps, and takes one instruction and not a loop of them.
    delays = [True, False] if is_single and not (footprint.shared or footprint.has_terms) else [False]
    if _promotes(kernel):  # the threads wait for each run of such a sum
        delays = [False]
    if len(kernel.mmas) > 1 and not footprint.has_terms:  # it also takes room, which long steps use better
        delays = [delays[0] and max(_steps(s, footprint, 2 * M, 2), default=0) >= min(M, footprint.extents[2])]
        footprint = replace(footprint, in_order=not delays[0])
    shapes = [(128, 2), (64, 1)] if kernel.converted else [(128, 2), (192, 3), (64, 1)]
    shapes = [x for x in shapes if x[0] - M < max(m, 1) and _steps(s, footprint, *x)]
    rows, warpgroups = s.choose("rows and warpgroups", shapes[:1] if footprint.in_order else shapes)
    nest = _tile_chain(s, footprint, rows, s.choose("step", _steps(s, footprint, rows, warpgroups)))
    kernel = nest.kernel
    held, streams = _feed_chain(s, nest, footprint)
    streams += stage_chain_vectors(s, nest, "tma")
    passed = stage_crossed(s, kernel)
    converted = menus.with_scale_copies(s, kernel, menus.SCALE_STAGES)

    def room(*more: Stage) -> int:
        return s.target.shared_bytes - BARRIER_ROOM - s.shared_bytes([*held, *streams, *converted, *passed, *more])

    staged = [] if m <= FEW_ROWS else stage_results(s, nest, room())
    if room(*staged) >= s.shared_bytes(held):
        s.pipeline(held, 2)  # so that the next tile's rows arrive early
    s.pipeline(streams, footprint.most_stages(s, streams, room(*staged)))

    loader, registers = _LOOKING_UP if warpgroups == 2 and kernel.is_ragged else _CHAIN_REGISTERS[warpgroups]
    if warpgroups == 2 and footprint.copies_vectors:
        loader, registers = _GATHERING_REGISTERS
    if kernel.converted:
        loader, registers, converting, teams = _CONVERTING[warpgroups]
        menus.specialize_converters(s, kernel, teams, converting, loader)
    names = [x.name for x in kernel.matmuls]
    # Issuing a TMA reduce stalls its warp for longer than the matmul beside it runs, so the producer gives up a warp.
    adds = [x.total for x in kernel.crossed if x.total and s.program.operations[x.total].instruction == "tma reduce"]
    s.specialize([*held, *streams], "loader", 1 if adds or len(converted) > len(kernel.converted) else 4, loader)
    s.specialize([*names[: len(kernel.mmas)], *passed, *staged, *kernel.results], "math", 4 * warpgroups, registers)
    for name in adds:
        s.specialize(name, "adder", 1, loader)
    turns = [True, False] if delays[0] or (len(names) == 2 and not _promotes(kernel)) else [False, True]
    turns = [False] if warpgroups == 1 or kernel.crossed or (footprint.has_terms and len(names) > 2) else turns
    delayed, ping_pong = s.choose("delay and turns", [(a, b) for a in delays for b in turns])
    if delayed:
        s.delay(names[-1], after=max(names[:-1], key=s.program.positions.__getitem__))
    if ping_pong:
        s.take_turns(names)
    return nest


def _promotes(kernel: Kernel) -> bool:
    kind = kernel.chained[0].instruction.kind
    return bool(kind and kind.longest_sum)


def _steps(s: Schedule, footprint: Footprint, rows: int, warpgroups: int) -> list[int]:
    """The steps of a chain's stream for which registers and shared memory have room."""
    kernel, (m, n, length, _) = footprint.kernel, footprint.extents
    held, streamed = rows * footprint.row_bytes() + BARRIER_ROOM, footprint.key_bytes() + footprint.vector_bytes
    largest = LARGEST_ACCUMULATOR[warpgroups] + 8 * footprint.in_order
    if warpgroups == 2 and kernel.is_ragged:  # the producer takes some of the consumers' registers
        largest -= 8 * (footprint.in_order + footprint.copies_vectors)
    if kernel.converted:  # the converters take some of the consumers' registers
        largest -= _CONVERTING[1][1] - _CONVERTING[warpgroups][1]
    if _promotes(kernel) and warpgroups > 2 and n <= 128:  # the operand and the run take the scores' registers
        largest += 16
    largest += 8 if footprint.is_fp8 and warpgroups < 3 else 0  # so that a head size of 256 has steps of 128
    # Short steps in many stages suit a memory-bound chain, and powers of two never straddle a page.
    options: tuple[int, ...] = (128, 64, 256, 32, 16) if m <= FEW_ROWS or kernel.gathered else _STEPS
    if footprint.is_fp8:  # whole swizzles of V's rows
        options = (128, 256, 64) if length > 64 else (64,)
    steps = [
        step
        for step in options
        if footprint.registers(step) <= largest
        and (warpgroups < 3 or (n <= 192 and (not kernel.is_ragged or footprint.is_packed)))
        and held + 2 * step * streamed <= s.target.shared_bytes
        and footprint.is_worthwhile(step)
        and (not kernel.crossed or _can_cross(s, footprint, rows, step))
    ]
    # Scores with fewer columns wait for shared memory, from which their first operands come at every step.
    return [step for step in steps if len(kernel.mmas) == 1 or step >= min(M, length, max(steps))]


def _can_cross(s: Schedule, footprint: Footprint, rows: int, step: int) -> bool:
    """Two warpgroups divide a crossed matmul's result, by rows or by columns. It and its operand take shared memory."""
    columns, kernel = footprint.columns, footprint.kernel
    is_whole = all(kernel.size(x.n) == kernel.size(kernel.columns) <= columns for x in kernel.crossed)
    needed = rows * footprint.row_bytes() + 2 * step * (
        footprint.key_bytes() + footprint.vector_bytes + 2 * rows + 2 * columns
    )
    is_divided = rows == 2 * M and (step == 2 * M or (step == M and columns % (2 * M) == 0))
    return is_whole and is_divided and needed + BARRIER_ROOM <= s.target.shared_bytes


def _tile_chain(s: Schedule, footprint: Footprint, rows: int, step: int) -> Nest:
    """Two blocks of a cluster may share what they stream."""
    kernel = footprint.kernel
    is_alone = menus.masks(kernel) or footprint.extents[0] <= rows or footprint.is_packed
    blocks = s.choose("cluster", [1] if is_alone else [2, 1])
    nest = footprint.tile(s, rows, step, blocks)
    if footprint.is_fp8:
        s.interleave(kernel.chained[0].name)
    if menus.is_online(s, kernel) and s.choose("relaxed", [True, False]):
        menus.relax(s, kernel)
    return nest


def _feed_chain(s: Schedule, nest: Nest, footprint: Footprint) -> tuple[list[Stage], list[Stage]]:
    held, streams = stage_chain_operands(s, nest, "tma", footprint.shared)
    for x in nest.kernel.matmuls:
        s.tensorize(x.name, "wgmma", x.swapped)
    s.pipeline([*streams, *nest.kernel.converted], 2)
    return held, streams


def _wide_chain(s: Schedule, kernel: Kernel) -> Nest:
    """The result does not fit one warpgroup's registers, so two stand side by side, each with half of its columns.

    A third makes the scores and the row reductions a step ahead, and passes them on through shared memory.
    """
    footprint = Footprint.of(kernel, 2 * WIDEST_ROW, 128)
    footprint = Footprint(kernel, footprint.columns + -footprint.columns % 128)
    if len(kernel.chained + kernel.crossed) > 1:
        raise ScheduleError("two results of this width do not fit a block's registers.")

    def fits(step: int) -> bool:
        held = _WIDE_ROWS * (footprint.row_bytes() + padded(step) + ROW_VALUES)
        return held + 2 * step * footprint.key_bytes() + BARRIER_ROOM <= s.target.shared_bytes

    steps = [step for step in (64, 32, 16) if fits(step) and footprint.is_worthwhile(step)]
    nest = _tile_chain(s, footprint, _WIDE_ROWS, s.choose("step", steps[:2]))
    kernel = nest.kernel
    s.set_memory(weights := kernel.operands(kernel.chained[0])[0].buffer, "shared")
    held, streams = _feed_chain(s, nest, footprint)
    passed = menus.passed_on(s, kernel)
    room = s.target.shared_bytes - BARRIER_ROOM - s.shared_bytes([*held, weights, *streams, *passed])
    s.pipeline(streams, footprint.most_stages(s, streams, room))

    loader, rows, columns = _WIDE_REGISTERS
    s.specialize([*held, *streams], "loader", 4, loader)
    s.specialize([x.name for x in kernel.mmas], "rows", 4, rows)
    s.specialize([kernel.chained[0].name, *menus.epilogue_of(s, kernel)], "columns", 8, columns)
    return nest
