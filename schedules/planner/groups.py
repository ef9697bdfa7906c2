"""Grouped GEMM: a matmul in which each run of rows looks up an operand of its own.

It is tiled like any other matmul. `segment_groups` then moves the tiles so that none straddles two runs.
"""

import math

from tilesched.ir.dataflow import gathers_rows, is_unscheduled
from tilesched.ir.expr import as_int
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.program import Operation, Program
from tilesched.ir.ranges import has_ragged_k
from tilesched.ir.rewrite import loads
from tilesched.ir.runs import group_cuts, grouped_axis, within_a_group
from tilesched.schedule.handles import Loop, Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.segments import run_count

_MOST_RUNS_IN_A_BLOCK = 130
"""Listing the runs is quadratic in their number. With more, a launch for each step is faster than one for all."""
_FEW_RUNS = 16
_LINES = 16  # of the table, for each block. With many runs, each line gets a warp
GATHERED_COLUMNS = 1024  # with more, loads by threads slow a matmul by more than a copy of its rows takes


def is_grouped(op: Operation, program: Program) -> bool:
    """Whether a matmul's rows, or its K, come in runs."""
    return has_ragged_k(op) or grouped_axis(op, program) is not None


def is_packed(chained: Operation, program: Program) -> bool:
    """Whether a chain's rows look up the range of its stream, as packed sequences do."""
    return bool(grouped_axis(chained, program) and loads(chained.reduced[-1].size))


def unshare_gathers(s: Schedule) -> None:
    """Let an expert's matmuls each gather their rows for themselves, where their loads can, in place of one copy."""

    def gathers_cheaply(op: Operation, source: str) -> bool:
        matmul = contraction(within_a_group(op, s.program))
        other = matmul and (matmul.n if matmul.a.buffer == source else matmul.m)
        return bool(other) and math.prod(axis.size.high for axis in other or ()) <= GATHERED_COLUMNS

    for name, op in s.program.operations.items():
        readers = s.program.readers(name)
        is_free = gathers_rows(op) and is_unscheduled(s.program, op) and not s.program.is_output(name)
        if is_free and all(gathers_cheaply(x, name) for x in readers) and any(map(has_ragged_k, readers)):
            s.compute_inline(name)


def segment_groups(s: Schedule, matmul: Stage) -> None:
    """Call it when `matmul` is in its tile's loop, before its operands are staged. An ordinary one stays as it is."""
    if axis := grouped_axis(matmul.operation(s.program), s.program):
        outermost = next(loop for loop in s.program.paths[matmul.name] if loop.var in axis.start.variables)
        loop = Loop(outermost.var.name)
        fuse_table(s, s.segment(loop, staged=_fits_a_block(trial := s.copy(), trial.segment(loop))))


def segment_sequences(s: Schedule, chained: Stage) -> bool:
    """The same for a chain over packed sequences. Returns whether it is one."""
    if found := is_packed(chained.operation(s.program), s.program):
        segment_groups(s, chained)
    return found


def _fits_a_block(s: Schedule, table: Stage) -> bool:
    return (as_int(run_count(s.program, table.name)) or math.inf) <= _MOST_RUNS_IN_A_BLOCK


def fuse_table(s: Schedule, table: Stage) -> None:
    """Fill the table of `segment` in one launch, each of whose blocks works out all the runs for itself."""
    if not _fits_a_block(s, table):
        return
    s.bind(lines := s.split(s.axes(table)[0], _LINES)[0])
    fused, tile = [table.name], table.operation(s.program).axes[0].var
    for name, op in reversed(s.program.operations.items()):
        readers = s.program.readers(name)
        size = math.prod(axis.size.high for axis in op.spatial if axis.var is not tile)
        is_private = readers and all(reader.name in fused for reader in readers) and not s.program.is_output(name)
        if is_private and not s.program.paths[name] and size <= _MOST_RUNS_IN_A_BLOCK >= _longest_sum(op):
            s.compute_at(name, lines)
            s.set_memory(name, "shared")
            fused.append(name)
    for name in dict.fromkeys(x for stage in fused for x in s.program.operations[stage].sources):
        bounds = s.program.by_name[name]
        if name not in fused and len(bounds.shape) == 1 and bounds.shape[0].high <= _MOST_RUNS_IN_A_BLOCK:
            own = [op.name for op in s.program.readers(name) if op.name in fused]
            fused.append(s.cache_read(name, "shared", own, at=lines).name)
    s.specialize(fused, "table", 4 if run_count(s.program, table.name).high < _FEW_RUNS else _LINES)


def _longest_sum(op: Operation) -> int:
    return math.prod(axis.size.high for axis in op.reduced)


def spare_tiles(s: Schedule, matmul: Stage) -> int:
    """How many more tiles its rows typically take than an ordinary matmul's: a group's last one is half empty."""
    cuts = group_cuts(matmul.operation(s.program), s.program)
    return max(((as_int(cut.axis.size) or _FEW_RUNS) // 2 for cut in cuts if cut.axis), default=0)
