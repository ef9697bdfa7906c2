"""The default rule: cut a graph into kernels, and schedule each."""

from dataclasses import replace
from itertools import permutations

from tilesched.codegen.collection import rare_collections
from tilesched.ir.dataflow import is_any_matmul, is_unscheduled
from tilesched.schedule.memo import memoised
from tilesched.schedule.plain import tile_remaining
from tilesched.schedule.reusing import twin_order
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.canonicalize import canonicalize, inline_elementwise
from tilesched.schedules.planner.chunks import chunk_largest
from tilesched.schedules.planner.groups import unshare_gathers
from tilesched.schedules.planner.labels import Unfusable
from tilesched.schedules.planner.matmuls import computed_operands
from tilesched.schedules.planner.partition import Group, partition
from tilesched.schedules.planner.prepare import prepare
from tilesched.schedules.planner.scans import chunk_scans, describe_scan
from tilesched.schedules.planner.scatter import rewrite_scatters
from tilesched.schedules.planner.updates import store_only_changes
from tilesched.schedules.policies import scans
from tilesched.schedules.policies.select import schedule_kernel


@rare_collections()
def default_rule(s: Schedule) -> None:
    """Schedule all the stages that are in no loop yet."""
    kernels = cut(s)
    for stages, recomputed in kernels if len(kernels) > 1 else ():
        s.begin_kernel(stages, recomputed)
        default_rule(s)
        s.end_kernel()
    _schedule_remaining(s)
    tile_remaining(s)


@memoised
def cut(s: Schedule) -> list[tuple[list[str], list[str]]]:
    """Canonicalize a graph and cut it, which takes no choices. Returns the arguments of each `begin_kernel`."""
    chunk_scans(s)
    store_only_changes(s)
    rewrite_scatters(s)
    if not s.program.signature.deterministic:
        _share_scores(s)
    canonicalize(s)
    unshare_gathers(s)
    if chunk_largest(s, partition(s.program, s.target)):
        canonicalize(s)
    found, kernels = partition(s.program, s.target), []
    for group in found.groups:
        stages = list(group.stages)
        for name in group.stages if len(found.groups) > 1 else ():
            if name in found.reasons and any(op.name not in group.stages for op in s.program.readers(name)):
                stages.append(s.materialize(name, found.reasons[name], rounded=not group.estimate.plain).name)
        kernels.append((list(dict.fromkeys(stages)), list(group.recomputed)))
    return kernels


def _share_scores(s: Schedule) -> None:
    """Let matmuls share an operand that each computes for itself, if with atomics it still stays on chip."""
    program, trials = s.program, []
    matmuls = [name for name, op in program.operations.items() if is_any_matmul(program, op)]
    for op, twin in permutations({op.name: op for x in matmuls for op in computed_operands(s, x)}.values(), 2):
        if twin_order(program, op, twin):
            (trial := s.copy()).reuse(op.name, twin.name)
            trials.append((trial, program.by_name[twin.name].shape))
    if trials:
        trial, shape = min(trials, key=lambda x: len(x[0].program.operations))
        canonicalize(planned := trial.copy())
        groups, readers = partition(planned.program, s.target).groups, planned.program.readers
        cuts = [x for own in groups for x in own.stages if any(y.name not in own.stages for y in readers(x))]
        if all(planned.program.by_name[x].shape != shape for x in cuts):
            s.restore(trial)
            _share_scores(s)


def _schedule_remaining(s: Schedule) -> None:
    if not any(is_unscheduled(s.program, op) for op in s.program.operations.values()):
        return
    for group in partition(s.program, s.target).groups:
        if len(group.stages) == len(s.program.operations):
            _schedule_group(s, group)
        else:
            s.begin_kernel(list(group.stages), list(group.recomputed))
            _schedule_group(s, group)
            s.end_kernel()


def _schedule_group(s: Schedule, group: Group) -> None:
    """A kernel may leave stages over: copies of its operands, or the merge of a reduction that it has split."""
    if group.estimate.plain:
        inline_elementwise(s)
        tile_remaining(s)
    elif group.estimate.has_scan:
        scans.schedule(s, describe_scan(s))
    else:
        try:
            kernel = prepare(trial := s.copy(), group.estimate.packed)
        except Unfusable:  # looking through its operands has spoilt a matmul that takes them as stored
            if not group.operands:
                raise
            s.begin_kernel([name for name in s.program.operations if name not in group.operands])
            _schedule_group(s, replace(group, operands=frozenset()))
            s.end_kernel()
        else:
            s.restore(trial)
            schedule_kernel(s, kernel)
        _schedule_remaining(s)
