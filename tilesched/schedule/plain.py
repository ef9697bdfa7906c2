"""The plain (fallback) schedule: correct for every graph and every stride, and coalesced where it can be."""

import math
from contextlib import suppress

from tilesched.arch.common.threads import has_a_warp_for_each, reduces_across_lanes
from tilesched.arch.target import WARPGROUP
from tilesched.errors import ScheduleError
from tilesched.ir.expr import ONE, Call, as_int
from tilesched.ir.matmul.windows import is_unfolded, zero_padded
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import DEEPEST, depth, loads, walk
from tilesched.ir.scans.folds import scan_of
from tilesched.schedule.grid import MOST_TILES
from tilesched.schedule.scattering import is_indexed_scatter
from tilesched.schedule.schedule import Schedule

# For a block of 4 warps: a few elements a thread, one reduction a thread, or a few reductions a warp.
_ELEMENTS, _REDUCTIONS, _SHARED_REDUCTIONS = 1024, 128, 16
_SMALL_TABLE = 2048  # entries, for each of which a GPU has a warp to spare
_DEEPEST_INLINED = 40


def is_view(op: Operation) -> bool:
    """Whether a stage only moves or converts elements."""
    arithmetic = [n for n in walk(op.value) if isinstance(n, Call) and n.op != "cast" and loads(n)]
    return op.combiner is None and not arithmetic


def is_worth_inlining(program: Program, op: Operation) -> bool:
    if op.combiner or op.store or program.is_output(op.name) or program.paths[op.name]:
        return False
    if depth(op.value) > _DEEPEST_INLINED:
        return False
    if program.by_name[op.name].why:
        return False
    readers = program.readers(op.name)
    if any(depth(reader.value) + depth(op.value) > DEEPEST for reader in readers):
        return False
    if any(is_unfolded(reader, program.by_name) for reader in readers) and not _keeps_the_layout(program, op):
        return False  # a convolution's loads take the image only as it is stored
    uses = [load for reader in readers for load in reader.reads if load.buffer == op.name]
    return len(uses) == 1 or is_view(op)


def _keeps_the_layout(program: Program, op: Operation) -> bool:
    """Whether a stage only pads a tensor with zeros, or views it with the same rows."""
    if zero_padded(op, program.by_name) not in (None, op.value):
        return True
    rows = (op.axes[-1].var,), program.by_name[op.name].shape[-1:]
    return is_view(op) and all((x.indices[-1:], program.by_name[x.buffer].shape[-1:]) == rows for x in op.reads)


def elements_per_block(op: Operation) -> int:
    if has_a_warp_for_each(op, _SMALL_TABLE):
        return WARPGROUP
    return _ELEMENTS if not op.combiner else _SHARED_REDUCTIONS if reduces_across_lanes(op) else _REDUCTIONS


def tile_remaining(s: Schedule) -> None:
    """Make a launch of each stage that is in no loop and touches only global memory."""
    for op in s.program.body:
        if isinstance(op, Operation) and all(s.program.by_name[x].memory == "global" for x in (op.name, *op.sources)):
            tile_plainly(s, op, elements_per_block(op))


def _tile(sizes: list[int | None], elements: int) -> list[int]:
    factors = []
    for size in reversed(sizes):
        factors.append(max(min(size or elements, elements), 1))
        elements //= factors[-1]
    return factors[::-1]


def _blocks(sizes: list[int | None], elements: int) -> int:
    return math.prod(-(-(size or 1) // factor) for size, factor in zip(sizes, _tile(sizes, elements), strict=True))


def tile_plainly(s: Schedule, op: Operation, elements: int) -> None:
    """Give each block so many neighbouring `elements` of a stage, or more if a grid could not hold the blocks."""
    time = scan.time if (scan := scan_of(op)) else None  # one thread takes all the steps
    sizes = [1 if axis is time else as_int(axis.size) for axis in op.spatial]
    while all(sizes) and _blocks(sizes, elements) > MOST_TILES:
        elements *= 2
    tiled = zip(s.axes(op.name), op.spatial, _tile(sizes, elements), strict=False)
    if loops := [
        s.split(handle, factor)[0] for handle, axis, factor in tiled if axis.size is not ONE and axis is not time
    ]:
        s.bind(loops)


def schedule_plainly(s: Schedule) -> None:
    """Inline the elementwise stages that are read once, and make a launch of each stage that remains."""
    for name in [name for name, op in s.program.operations.items() if is_indexed_scatter(s.program, op)]:
        with suppress(ScheduleError):  # nothing is known of its indices
            s.restrict(name)
    for name in list(s.program.operations):
        if is_worth_inlining(s.program, s.program.operations[name]):
            s.compute_inline(name)
    tile_remaining(s)
