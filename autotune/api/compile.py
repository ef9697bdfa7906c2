"""`compile`: a kernel from the best logged schedules, or else from the cost model's choice."""

import math
import warnings
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace

from tilesched.arch.evidence import weakest
from tilesched.arch.target import Target
from tilesched.autotune.api.graph import Graph, point_of
from tilesched.autotune.api.predict import transfer_or_predict
from tilesched.autotune.cost_model.history import samples_from
from tilesched.autotune.files import PathLike
from tilesched.autotune.log import IndexEntry, Record, scan_log
from tilesched.autotune.log.query import (
    Point,
    Trial,
    best_first,
    extents_at,
    logged_points,
    miss_message,
    records_at,
    shapes_at,
)
from tilesched.autotune.search.space import Rule
from tilesched.autotune.validate.inputs import Sizes, size_points
from tilesched.codegen import nvrtc
from tilesched.codegen.build import build, completed, make_plan
from tilesched.codegen.collection import rare_collections
from tilesched.errors import ArgumentError, LogError, ScheduleError, TileschedWarning
from tilesched.frontend.operator import Operator
from tilesched.ir.text import listing
from tilesched.runtime.kernel import Kernel
from tilesched.schedule.arguments import as_operator
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.targets import resolve_target

_TYPICAL_EXTENT = 2048
_ORIGINS = ("predicted", "transferred", "measured")


def compile(
    operator: Operator,
    target: str | Target | None = None,
    log: PathLike | None = None,
    *,
    sizes: Sizes | None = None,
    rule: Rule | None = None,
    strict: bool = False,
) -> Kernel:
    """Build the best schedule that `log` has for `operator`. Nothing runs on a GPU.

    If it has none, the cost model chooses among the nearest workloads' schedules and those of `rule`; with `strict`,
    anything but a measured schedule is an error. With symbolic extents the kernel takes any size, and has a schedule
    for each of `sizes`, by default those in the log. Without `rule`, an operator of several kernels gets all this for
    each distinct kernel.
    """
    operator, target = as_operator(operator), resolve_target(target)
    nvrtc.require(target)
    if strict and log is None:
        raise ArgumentError("strict=True takes only measured schedules, so it needs a log.")
    with rare_collections():
        return compile_from([] if log is None else scan_log(log), operator, target, sizes, rule, log, strict)


def compile_from(
    entries: Sequence[IndexEntry],
    operator: Operator,
    target: Target,
    sizes: Sizes | None,
    rule: Rule | None,
    log: PathLike | None = None,
    strict: bool = False,
    fallback: bool = True,
) -> Kernel:
    """`compile` from a scanned log. It warns of a miss only if `log` gives that log's name.

    Without `fallback`, the kernel lacks the plain schedule, and equal launches of other operators share its code.
    """
    records = [entry for entry in entries if entry.target == target.name]
    points: Sequence[Point] = size_points(operator.signature, sizes, _TYPICAL_EXTENT)
    if not sizes and extents_at(operator, points[0]):
        points = logged_points(operator, records) or points
    graph, kernels = Graph.of(operator, target, rule), []
    chosen: dict[object, Kernel] = {}  # a kernel of the graph may be the same at several sizes
    for point in distinct(operator, points):
        whole = graph.winning_whole(point, records) if graph else records_at(operator, point, records)
        found = {operator: from_records(operator, target, whole, stacklevel=4, shared=not fallback)}
        if graph and not found[operator]:
            found = {}
            for x in graph.counts:
                found[x] = from_records(x, target, records_at(x, point, records), stacklevel=4, shared=True)
        if missing := [x for x, pair in found.items() if not pair]:
            if len(missing) < len(found):
                lack = f"has no working schedule for {target} of the kernels {listing([x.name for x in missing])}."
            else:
                lack = miss_message(operator, target, entries, point)
            if strict:
                raise LogError(f"{log} {lack} Tune it, or leave out strict.")
            if log is not None:
                warnings.warn(f"{log} {lack} The cost model chooses instead.", TileschedWarning, stacklevel=3)
        for _, record in filter(None, found.values()):
            if strict and not record.device:
                raise LogError(f"{log} has only a prediction for {record.operator!r} on {target}. Tune it on a GPU.")
        parts = {x: pair[0] for x, pair in found.items() if pair}
        history, is_whole = samples_from(records, target.name) if missing else [], operator in found
        shared = not (is_whole and fallback)
        for x in missing:
            at = point_of(x, point)
            if (key := (x, *at.values())) not in chosen:
                chosen[key] = built(*transfer_or_predict(x, target, rule, at, records, history, shared), shared)
            parts[x] = chosen[key]
        kernels.append(
            (point, built(*joined(graph, parts), not fallback) if graph and not is_whole else parts[operator])
        )
    return dispatching(kernels)


def built(schedule: Schedule, origin: str, shared: bool = False) -> Kernel:
    """With `shared`, it is a kernel of a graph, whose own build adds the plain schedule and gives the warnings."""
    if shared:
        return Kernel(make_plan(schedule := completed(schedule), fallback=False, shared=True), schedule, origin)
    kernel = build(schedule)
    kernel.origin = origin
    return kernel


def joined(graph: Graph, kernels: Mapping[Operator, Kernel]) -> tuple[Schedule, str]:
    """The graph's schedule and its origin, from each of its distinct kernels."""
    return graph.composed({x: kernel.schedule for x, kernel in kernels.items()}), _least_certain(kernels.values())


def _least_certain(kernels: Iterable[Kernel]) -> str:
    return min((kernel.origin for kernel in kernels), key=_ORIGINS.index)


def distinct(operator: Operator, points: Sequence[Point]) -> list[Point]:
    """One size point for each set of extents, the largest first."""
    by_extents = {tuple(sorted(extents_at(operator, point).items())): point for point in points}
    return sorted(by_extents.values(), key=lambda point: -sum(map(math.prod, shapes_at(operator, point))))


def from_records(
    operator: Operator,
    target: Target,
    records: Sequence[Trial],
    device: str | None = None,
    stacklevel: int = 3,
    shared: bool = False,
) -> tuple[Kernel, Record] | None:
    """Build the best of `records` that replays. They are records of `operator` at one size."""
    for record in best_first(records, device):
        try:
            return built(Schedule(operator, target).replay(record.trace), record.origin, shared), record
        except ScheduleError as error:
            message = f"A logged schedule of {record.operator!r} does not apply: {error}"
            warnings.warn(message, TileschedWarning, stacklevel=stacklevel)
    return None


def dispatching(kernels: Sequence[tuple[Point, Kernel]]) -> Kernel:
    """Combine kernels into one that dispatches each call to the nearest size. It has their weakest origin."""
    first = kernels[0][1]
    if len(kernels) == 1:
        return first
    operator, plan = first.schedule.operator, first.plan
    variants = [
        replace(kernel.plan.variants[0], sizes=tuple(extents_at(operator, point).items()), origin=kernel.origin)
        for point, kernel in kernels
    ]
    evidence = weakest([name for v in variants for launch in v.launches for name in launch.instructions], plan.target)
    plain = max((kernel.plan.variants[1:] for _, kernel in kernels), key=len)
    origin = _least_certain(kernel for _, kernel in kernels)
    return Kernel(replace(plan, variants=(*variants, *plain), evidence=evidence), first.schedule, origin)
