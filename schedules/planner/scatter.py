"""Find the reductions that are scatters, and schedule those for which a pass over the terms beats the dense form."""

import math
from contextlib import suppress

from tilesched.arch.common.threads import reduces_across_lanes
from tilesched.errors import ScheduleError
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.matmul.sequences import within_sequence
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import loads
from tilesched.ir.runs import grouped_axis
from tilesched.schedule.plain import elements_per_block, is_worth_inlining, tile_plainly
from tilesched.schedule.scattering import Scatter, compares_with_axis, find_scatter, is_atomic, is_indexed_scatter
from tilesched.schedule.schedule import Schedule

# Costs, in terms of the dense reduction: of the extra launches, of scattering one term, and of sorting one index.
_ATOMIC_LAUNCHES, _SORTING_LAUNCHES = 2**20, 2**25
_TERM, _SORTED_INDEX = 8, 2048
_SEGMENTS = 1024  # for each block; most are short


def rewrite_scatters(s: Schedule) -> None:
    """Each scatter becomes launches of its own, whose result is in global memory. Other stages stay unscheduled."""
    _restrict_to_sequences(s)
    for name in [name for name, op in s.program.operations.items() if is_indexed_scatter(s.program, op)]:
        _restrict(s, name)  # first, since a scatter's own schedule hides how its result is defined
    for name in list(s.program.operations):
        op = s.program.operations.get(name)
        if op is None or not op.combiner or s.program.paths[name]:
            continue
        _inline_comparisons(trial := s.copy(), name)
        found = find_scatter(trial.program, op := trial.program.operations[name])
        if found and loads(*found.keys.values()) and _pays(trial.program, op, found):
            _schedule(trial, name)
            s.restore(trial)


def _restrict_to_sequences(s: Schedule) -> None:
    """Only beside a matmul that needs it: the reductions of one kernel must have the same range."""
    masked = [op for op in s.program.operations.values() if within_sequence(s.program, op)]
    for op in masked if any(map(is_matmul, masked)) else ():
        with suppress(ScheduleError):
            s.restrict(op.name)


def _restrict(s: Schedule, name: str) -> None:
    """A run of terms is taken only by a matmul, since each element of another reduction would walk it alone."""
    with suppress(ScheduleError):  # nothing is known of its indices
        (trial := s.copy()).restrict(name)
        if is_matmul(op := trial.program.operations[name]) or not loads(*(axis.size for axis in op.reduced)):
            s.restore(trial)


def _inline_comparisons(s: Schedule, name: str) -> None:
    """Look through a one-hot tensor, or a masked one."""
    for source in s.program.operations[name].sources:
        if (op := s.program.operations.get(source)) and compares_with_axis(s.program, op, 2):
            with suppress(ScheduleError):
                s.compute_inline(source)
                _inline_comparisons(s, name)
                return


def _pays(program: Program, op: Operation, found: Scatter) -> bool:
    """A symbolic extent counts as large."""
    used = frozenset().union(*(key.variables for key in found.keys.values()))
    dense = math.prod(axis.size.high for axis in op.axes)
    terms = math.prod(axis.size.high for axis in op.axes if axis.var not in found.keys)
    if is_atomic(program, op):
        return dense > _ATOMIC_LAUNCHES + _TERM * terms
    indices = math.prod(axis.size.high for axis in op.axes if axis.reduced or axis.var in used)
    return dense > _SORTING_LAUNCHES + _TERM * terms + _SORTED_INDEX * indices


def _schedule(s: Schedule, name: str) -> None:
    while source := next((x for x in s.program.operations[name].sources if _is_prologue(s.program, x, name)), None):
        s.compute_inline(source)
    known = set(s.program.operations)
    last = s.scatter(name).name
    for op in list(s.program.operations.values()):
        if op.name == last or op.name not in known:
            is_wide = op.name == last and not reduces_across_lanes(op)
            tile_plainly(s, op, _SEGMENTS if is_wide else elements_per_block(op))


def _is_prologue(program: Program, source: str, name: str) -> bool:
    op = program.operations.get(source)
    is_private = [reader.name for reader in program.readers(source)] == [name]
    if op is None or any(grouped_axis(program.operations[x], program) for x in op.sources if x in program.operations):
        return False  # it is the epilogue of a grouped GEMM
    return is_private and is_worth_inlining(program, op)
