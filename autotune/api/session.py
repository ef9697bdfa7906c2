"""One call of the tuner: its log, its runners, and the tasks that it tunes on them."""

import math
import numbers
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from tilesched.arch.target import Target
from tilesched.autotune.api.compile import built
from tilesched.autotune.api.graph import Graph, point_of
from tilesched.autotune.api.predict import predict
from tilesched.autotune.cost_model.boosted import prior_of
from tilesched.autotune.cost_model.history import samples_from
from tilesched.autotune.files import PathLike
from tilesched.autotune.log import IndexEntry, Record, Use, append, append_uses, now, of_workload, read_uses, scan_log
from tilesched.autotune.log.query import Trial, extents_at, full_record
from tilesched.autotune.measure.runner import Problem, RunnerLike
from tilesched.autotune.search.scheduler import TaskScheduler
from tilesched.autotune.search.space import Rule
from tilesched.autotune.search.task import Budget, TuningTask
from tilesched.autotune.validate.check import check
from tilesched.autotune.validate.inputs import given_inputs
from tilesched.autotune.validate.intermediates import kernel_inputs
from tilesched.errors import ArgumentError, TileschedWarning
from tilesched.frontend.operator import Operator


def budget_of(trials: object, seconds: object, patience: object) -> Budget:
    def count(name: str, value: object, least: int) -> int | None:
        if value is not None and (
            isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least
        ):
            raise ArgumentError(
                f"{name} must be a whole number that is {'positive' if least else 'not negative'}, not {value!r}."
            )
        return None if value is None else int(value)

    if seconds is not None and (
        isinstance(seconds, bool) or not (isinstance(seconds, int | float) and 0 < seconds < math.inf)
    ):
        raise ArgumentError(f"seconds must be a positive number, not {seconds!r}.")
    return Budget(count("trials", trials, 0), seconds, count("patience", patience, 1))


def open_entries(log: PathLike | None) -> list[IndexEntry]:
    """Scan a log that is about to be appended to. It is created if need be."""
    if log is None:
        return []
    append(log, [])
    return scan_log(log)


class TuningSession:
    """Tunes tasks on `runners`. Without runners, it predicts their schedules."""

    def __init__(
        self,
        target: Target,
        runners: list[RunnerLike],
        log: PathLike | None,
        earlier: list[IndexEntry],
        seed: int,
        observe: Callable[[Record], object],
    ) -> None:
        self.target, self.runners, self.log, self.seed, self.observe = target, runners, log, seed, observe
        self.earlier = [entry for entry in earlier if entry.target == target.name]
        self.history = samples_from(self.earlier, target.name)
        self.added: list[Record] = []
        self.tasks: dict[object, TuningTask] = {}
        self.kernel_tasks: set[TuningTask] = set()
        """The tasks that are kernels of a graph."""

    @property
    def basis(self) -> str:
        """What the cost model's predictions rest on."""
        prior = prior_of(self.target)
        return f"{prior}; and {len(self.history):,} trials in the log" if self.history else str(prior)

    @property
    def device(self) -> str | None:
        return self.runners[0].device.name if self.runners else None

    def keep(self, *records: Record) -> None:
        self.added.extend(records)
        if self.log is not None:
            append(self.log, records)
        for record in records:
            self.observe(record)

    def name(self, counts: Mapping[tuple[TuningTask, str], float], graph: str | None = None) -> None:
        """Log the names of tasks, each with how often the model calls it."""
        if self.log is not None:
            target, time = self.target.name, now()
            uses = [Use(x.problem.operator, name, float(n), target, time, graph) for (x, name), n in counts.items()]
            append_uses(self.log, uses)

    def has_named(self, tasks: Iterable[TuningTask]) -> bool:
        """Whether the log has a name for any of `tasks`."""
        uses = [] if self.log is None else read_uses(self.log)
        named = {use.operator.workload_key for use in uses if use.target == self.target.name}
        return any(task.problem.operator.workload_key in named for task in tasks)

    def records_of(self, task: TuningTask) -> list[Trial]:
        """The task's working records on the runners' GPU model, or else all of its records."""
        trials: list[Trial] = of_workload([*self.earlier, *self.added], task.problem.operator)
        return (self.device and [t for t in trials if t.device == self.device and t.status == "ok"]) or trials

    def add(
        self,
        operator: Operator,
        point: Mapping[str, Any],
        rule: Rule | None,
        inputs: object = None,
        weight: float = 1,
        checked_inputs: object = None,
    ) -> TuningTask:
        """Add a task for the operator at one size. Identical workloads share a task."""
        fixed = operator.at(extents := extents_at(operator, point))
        scalars = {name: value for name, value in point.items() if name not in extents}
        values = fixed.signature.named(scalars)
        given = given_inputs(fixed.signature, inputs, values)
        checked = given_inputs(fixed.signature, checked_inputs, values) if checked_inputs else ()
        if (key := (fixed.key, id(rule), *scalars.values())) in self.tasks:
            self.tasks[key].weight += weight
        else:
            known = filter(None, (e.record() for e in of_workload(self.earlier, fixed) if e.device == self.device))
            self.tasks[key] = TuningTask(
                Problem(fixed, self.target.name, scalars, given, checked), rule, self.seed, list(known), weight
            )
        return self.tasks[key]

    def add_kernels(
        self, graph: Graph, point: Mapping[str, Any], inputs: object = None, weight: float = 1
    ) -> dict[Operator, TuningTask]:
        """Add a task for each distinct kernel of a graph at one size, weighted by how often it occurs."""
        signature, program, tasks = graph.operator.signature, graph.start.program, {}
        given = given_inputs(signature, inputs, values := signature.named(point))
        for kernel, count in graph.counts.items():
            timed, checked = (kernel_inputs(program, kernel.signature, values, given, x) for x in (False, True))
            tasks[kernel] = self.add(kernel, point_of(kernel, point), None, timed, weight * count, checked)
        self.kernel_tasks.update(tasks.values())
        return tasks

    def tune(self, budget: Budget) -> None:
        """Tune every task. One that gets no trial, for lack of a GPU or of time, gets a prediction."""
        if self.runners and self.tasks:
            TaskScheduler(list(self.tasks.values()), budget, self.history[:], self.keep).run(self.runners)
        for task in self.tasks.values():
            if not task.failure and not (self.runners and any(r.status == "ok" for r in self.records_of(task))):
                try:
                    record = self._predict(task)
                except Exception as error:
                    task.failure, record = error, None
                if record:
                    self.keep(record)

    def _predict(self, task: TuningTask) -> Record | None:
        """A record of the cost model's choice, or None if the log already has that schedule."""
        problem, shared = task.problem, task in self.kernel_tasks
        operator, scalars = problem.operator, problem.scalars
        candidate, seconds = predict(operator, self.target, task.rule, scalars, self.seed, self.history, shared)
        trace = candidate.schedule.trace.to_json()
        if any(record.trace == trace for record in filter(None, map(full_record, self.records_of(task)))):
            return None
        with warnings.catch_warnings(action="ignore", category=TileschedWarning):  # the final build repeats them
            check(built(candidate.schedule, "predicted", shared), *problem.checked_inputs, sizes=scalars)
        return Record(operator, self.target.name, trace, "ok", predicted_seconds=seconds)
