"""`tune` and `tune_all`: find the fastest schedules of one operator, or of a whole model's."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, replace

from tilesched.arch.target import Target
from tilesched.autotune.api.compile import built, dispatching, distinct, from_records, joined
from tilesched.autotune.api.graph import Graph, point_of
from tilesched.autotune.api.predict import transfer_or_predict
from tilesched.autotune.api.session import TuningSession, budget_of, open_entries
from tilesched.autotune.api.task_specs import TaskSpec, task_specs
from tilesched.autotune.files import PathLike
from tilesched.autotune.log import Record, ranked
from tilesched.autotune.log.query import Point, Trial, best_first, extents_at, full_record, records_at
from tilesched.autotune.measure.devices import Devices, open_runners
from tilesched.autotune.measure.runner import RunnerLike
from tilesched.autotune.search.space import Rule
from tilesched.autotune.search.task import Budget, TuningTask
from tilesched.autotune.validate.inputs import Sizes, check_sizes, size_points, sizes_for
from tilesched.autotune.workloads import Workload
from tilesched.errors import TileschedError
from tilesched.frontend.operator import Operator
from tilesched.runtime.kernel import Kernel
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.targets import resolve_target

PATIENCE = 64
Observer = Callable[[Record], object]
Runners = RunnerLike | Sequence[RunnerLike] | None


@dataclass(frozen=True)
class Row:
    """The outcome of tuning one workload at one size."""

    name: str
    best: Record | None
    trials: int = 0
    """The trials that this call made."""
    failures: int = 0
    error: str | None = None
    basis: str = ""
    kernels: tuple["Row", ...] = ()
    """For an operator that is tuned kernel by kernel, a row for each distinct kernel."""


@dataclass(frozen=True)
class Result:
    kernel: Kernel
    best: Record
    """The best record at the largest size. Its `seconds` is None if nothing was measured; for `kernels`, their sum."""
    records: list[Record]
    """The records that this call added to the log."""
    basis: str = ""
    """What the cost model's predictions rest on."""
    kernels: tuple[Row, ...] = ()
    """For an operator that is tuned kernel by kernel, a row for each distinct kernel at the largest size."""

    @property
    def schedule(self) -> Schedule:
        schedule: Schedule = self.kernel.schedule
        return schedule


@dataclass(frozen=True)
class _Job:
    """One workload at one size, with its one task or, for a `graph`, those of its distinct kernels."""

    graph: Graph | None
    point: Point
    tasks: dict[Operator, TuningTask]


def tune(
    operator: Operator,
    target: str | Target | None = None,
    trials: int | None = 64,
    log: PathLike | None = "tuning.jsonl",
    rule: Rule | None = None,
    *,
    sizes: Sizes | None = None,
    seed: int = 0,
    observe: Observer = lambda _: None,
    runner: Runners = None,
    seconds: float | None = None,
    patience: int | None = PATIENCE,
    inputs: object = None,
    devices: Devices = None,
    scheduler: object = None,
) -> Result:
    """Measure up to `trials` of the schedules that `rule` can write, at each of `sizes`, and build the fastest.

    It stops sooner after `seconds`, or after `patience` trials without progress. Every trial is appended to `log` and
    passed to `observe`. Trials that the log already has count, so the same call resumes. `inputs` are NumPy arrays,
    by name or in order, to use in place of random ones. `devices` are local GPUs, and `scheduler` is Dask's.
    Without a GPU of the target, the cost model's choice is built and logged as predicted.
    Without `rule`, each distinct kernel of an operator is a workload of its own, with up to `trials` trials.
    """
    Schedule(operator, target or "sm_90a")  # refuses anything but an operator
    budget, points = budget_of(trials, seconds, patience), size_points(operator.signature, sizes)
    with _opened(target, budget, log, seed, observe, runner, devices, scheduler) as session:
        jobs = _added(session, operator, points, rule, inputs)
        if jobs[0].graph and not session.has_named(session.kernel_tasks):  # a workload list knows the counts better
            session.name(_calls((_at(operator.name, job, jobs), 1, job) for job in jobs))
        session.tune(budget)
    for task in (task for job in jobs for task in job.tasks.values()):
        if task.failure:
            raise task.failure
    ordered = [jobs[points.index(dict(point))] for point in distinct(operator, points)]
    kernels, winners = [], []
    for job in ordered:
        if job.graph:
            schedule, origin, best = _composed(session, job.graph, job)
            kernel = built(schedule, origin)
        else:
            kernel, best = _winner(session, operator, job)
        kernels.append((job.point, kernel))
        winners.append(best)
    return Result(dispatching(kernels), winners[0], session.added, session.basis, _kernel_rows(session, ordered[0]))


def tune_all(
    workloads: PathLike | Sequence[Workload] | Mapping[str, Operator],
    target: str | Target | None = None,
    trials: int | None = 64,
    log: PathLike | None = "tuning.jsonl",
    rule: Rule | None = None,
    *,
    sizes: Sizes | None = None,
    seed: int = 0,
    observe: Observer = lambda _: None,
    runner: Runners = None,
    seconds: float | None = None,
    patience: int | None = PATIENCE,
    devices: Devices = None,
    scheduler: object = None,
) -> list[Row]:
    """Like `tune`, for a workload list or for operators by name. `seconds` is for all, and `trials` for each.

    A workload that fails has the reason in its row, and does not stop the others.
    """
    budget, specs = budget_of(trials, seconds, patience), task_specs(workloads, rule)
    return tune_specs(specs, target, budget, log, observe, sizes, seed, runner, devices, scheduler)


def tune_specs(
    specs: Sequence[TaskSpec],
    target: str | Target | None,
    budget: Budget,
    log: PathLike | None,
    observe: Observer,
    sizes: Sizes | None = None,
    seed: int = 0,
    runner: Runners = None,
    devices: Devices = None,
    scheduler: object = None,
    graph: str | None = None,
) -> list[Row]:
    """`graph` identifies a part of a model, whose counts add to those of its other parts."""
    check_sizes(sizes)
    with _opened(target, budget, log, seed, observe, runner, devices, scheduler) as session:
        planned: list[tuple[str, float, _Job | str]] = []
        for name, weight, declare in specs:
            try:
                operator, own_rule = declare()
                points = size_points(operator.signature, sizes_for(operator.signature, sizes))
                jobs = _added(session, operator, points, own_rule, weight=weight)
                planned += ((_at(name, job, jobs), weight, job) for job in jobs)
            except TileschedError as error:
                planned.append((name, weight, str(error)))
        session.name(_calls((name, weight, job) for name, weight, job in planned if isinstance(job, _Job)), graph)
        session.tune(budget)
    return [
        Row(name, None, error=job) if isinstance(job, str) else _job_row(session, name, job) for name, _, job in planned
    ]


@contextmanager
def _opened(
    target: str | Target | None,
    budget: Budget,
    log: PathLike | None,
    seed: int,
    observe: Observer,
    runner: Runners,
    devices: Devices,
    scheduler: object,
) -> Iterator[TuningSession]:
    earlier = open_entries(log)
    opened: AbstractContextManager[tuple[Target, list[RunnerLike]]] = (
        nullcontext((resolve_target(target), []))
        if budget.trials == 0
        else open_runners(target, runner, devices, scheduler)
    )
    with opened as (chosen, runners):
        yield TuningSession(chosen, runners, log, earlier, seed, observe)


def _added(
    session: TuningSession,
    operator: Operator,
    points: Sequence[Point],
    rule: Rule | None,
    inputs: object = None,
    weight: float = 1,
) -> list[_Job]:
    if graph := Graph.of(operator, session.target, rule):
        return [_Job(graph, point, session.add_kernels(graph, point, inputs, weight)) for point in points]
    return [_Job(None, point, {operator: session.add(operator, point, rule, inputs, weight)}) for point in points]


def _at(name: str, job: _Job, jobs: list[_Job]) -> str:
    """A workload's name, with the job's sizes if it has several."""
    return name + "".join(f" {key}={value}" for key, value in job.point.items() if len(jobs) > 1)


def _calls(workloads: Iterable[tuple[str, float, _Job]]) -> dict[tuple[TuningTask, str], float]:
    """How often each task is called under each name. A graph's kernels are named like `layer[q]`."""
    calls = defaultdict[tuple[TuningTask, str], float](float)
    for name, count, job in workloads:
        for kernel, task in job.tasks.items():
            if graph := job.graph:
                calls[task, name + kernel.name.removeprefix(graph.operator.name)] += count * graph.counts[kernel]
            else:
                calls[task, name] += count
    return calls


def _winner(session: TuningSession, operator: Operator, job: _Job) -> tuple[Kernel, Record]:
    """Build the best schedule of one of the job's tasks."""
    task, target, shared = job.tasks[operator], session.target, job.graph is not None
    records = session.records_of(task)
    if found := from_records(operator, target, records, session.device, stacklevel=4, shared=shared):
        return found
    # The tuned schedules need constant extents, so the rule applies their choices to the symbolic operator.
    point = point_of(operator, job.point)
    schedule, origin = transfer_or_predict(operator, target, task.rule, point, records, session.history, shared)
    return built(schedule, origin, shared), next(iter(best_first(records, session.device)))


def _composed(session: TuningSession, graph: Graph, job: _Job) -> tuple[Schedule, str, Record]:
    """The graph's best schedule, with its origin and its record.

    One that is composed of its kernels' is logged, so that the log knows the operator and its sizes. It was never timed
    as a whole, so there it is a prediction.
    """
    operator, records = graph.operator, list[Trial]((*session.earlier, *session.added))
    whole = graph.winning_whole(job.point, records, session.device)
    if found := from_records(operator, session.target, whole, session.device, stacklevel=4, shared=True):
        return found[0].schedule, found[0].origin, found[1]
    winners = {kernel: _winner(session, kernel, job) for kernel in job.tasks}
    schedule, origin = joined(graph, {x: kernel for x, (kernel, _) in winners.items()})
    fixed, trace = operator.at(extents_at(operator, job.point)), schedule.trace.to_json()
    best = graph.total({x: record for x, (_, record) in winners.items()}, fixed, trace)
    latest = next(best_first([r for r in records_at(operator, job.point, records) if not r.device]), None)
    if latest is None or latest.trace != trace:
        session.keep(replace(best, device=None, seconds=None, predicted_seconds=best.seconds or best.predicted_seconds))
    return schedule, origin, best


def _kernel_rows(session: TuningSession, job: _Job) -> tuple[Row, ...]:
    return tuple(_row(session, kernel.name, task) for kernel, task in job.tasks.items()) if job.graph else ()


def _job_row(session: TuningSession, name: str, job: _Job) -> Row:
    if job.graph is None:
        return _row(session, name, *job.tasks.values())
    rows, best = _kernel_rows(session, job), None
    if not (error := next((f"{row.name}: {row.error}" for row in rows if row.error), None)):
        try:
            best = _composed(session, job.graph, job)[2]
        except TileschedError as failure:
            error = str(failure)
    trials, failures = sum(row.trials for row in rows), sum(row.failures for row in rows)
    return Row(name, best, trials, failures, error, session.basis, rows)


def _row(session: TuningSession, name: str, task: TuningTask) -> Row:
    best = next(filter(None, map(full_record, ranked(session.records_of(task), session.device))), None)
    made = [r for r in session.added if r.operator is task.problem.operator and r.device and not r.final]
    error = task.failure and (str(task.failure) if isinstance(task.failure, TileschedError) else repr(task.failure))
    return Row(name, best, len(made), sum(record.status != "ok" for record in made), error or None, session.basis)
