"""Build candidates in parallel, then check and time each in a process that may be killed."""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from queue import SimpleQueue
from typing import Any, Self, TypeVar

from tilesched.autotune.harness import Harness
from tilesched.autotune.reference import roundoff
from tilesched.autotune.workers import Worker, WorkerLost
from tilesched.codegen.build import make_plan
from tilesched.errors import DeviceError, TileschedError, TuningError
from tilesched.frontend.operator import Operator
from tilesched.runtime import driver
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.plan import Plan
from tilesched.schedule.schedule import Schedule

T = TypeVar("T")
_SLOW_DEADLINE = 600  # seconds, for what runs no candidate's code
_MOST_BUILDERS = 16


@dataclass(frozen=True)
class Outcome:
    status: str
    """One of "ok", "invalid" (it did not build), "wrong", "timeout" and "crashed"."""
    seconds: float | None = None
    error: str | None = None


@dataclass(frozen=True)
class Problem:
    """An operator with constant extents, and values for its scalars."""

    operator: Operator
    target: str
    scalars: dict[str, Any]


class Runner:
    """Owns the worker processes, which are worth keeping from one workload to the next."""

    def __init__(self, deadline: float = 20) -> None:
        self.deadline, self.device = deadline, driver.current_device()
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._builders = [Worker() for _ in range(min(max(cores - 1, 1), _MOST_BUILDERS))]
        self._idle: SimpleQueue[Worker] = SimpleQueue()
        for builder in self._builders:
            self._idle.put(builder)
        self._threads = ThreadPoolExecutor(len(self._builders))
        self._measurer = Worker()
        self._prepared: Problem | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for worker in (*self._builders, self._measurer):
            worker.stop()

    def build(self, schedule: Schedule) -> Plan:
        builder = self._idle.get()
        try:
            return builder.call(
                _SLOW_DEADLINE, _build, schedule.operator, schedule.target.name, schedule.trace.to_json()
            )
        finally:
            self._idle.put(builder)

    def run(self, problem: Problem, schedules: Sequence[Schedule]) -> Iterator[tuple[int, Outcome]]:
        """Each schedule's number and outcome, as they come."""
        builds = {self._threads.submit(self.build, schedule): n for n, schedule in enumerate(schedules)}
        self._prepare(problem)
        for future in as_completed(builds):
            n = builds[future]
            try:
                plan = future.result()
            except (TileschedError, WorkerLost) as error:
                yield n, Outcome("invalid", error=str(error))
            else:
                yield n, self.trial(problem, plan, roundoff(problem.operator.program, schedules[n].program))

    def trial(self, problem: Problem, plan: Plan, inner_roundoff: float) -> Outcome:
        return self._on_device(problem, self.deadline, _trial, plan, inner_roundoff)

    def compare(self, problem: Problem, schedules: Sequence[Schedule]) -> list[float] | None:
        """Time schedules that have passed their trials against each other, interleaved."""
        plans = list(self._threads.map(self.build, schedules))
        result = self._on_device(problem, self.deadline * 4 * len(plans), _compare, plans)
        return None if isinstance(result, Outcome) else result

    def _prepare(self, problem: Problem) -> None:
        if self._prepared is not problem or not self._measurer.is_running:
            try:
                self._measurer.call(_SLOW_DEADLINE, _prepare, problem, self.device.ordinal)
            except WorkerLost as error:
                raise TuningError(
                    f"The reference result of {problem.operator.name} could not be computed: {error}."
                ) from None
            self._prepared = problem

    def _on_device(self, problem: Problem, deadline: float, function: Callable[..., T], *arguments: Any) -> T | Outcome:
        self._prepare(problem)
        try:
            return self._measurer.call(deadline, function, *arguments)
        except WorkerLost as error:
            return Outcome("timeout" if error.timed_out else "crashed", error=str(error))
        except DeviceError as error:
            self._measurer.stop()  # a fault leaves its context unusable
            return Outcome("crashed", error=str(error))


# What the workers run

_harness: list[Harness] = []


def _build(operator: Operator, target: str, steps: list[Any]) -> Plan:
    return make_plan(Schedule(operator, target).replay(steps), fallback=False)


def _prepare(problem: Problem, device: int) -> None:
    driver.make_current(device)
    _harness[:] = [Harness(problem.operator, problem.target, problem.operator.signature.named(problem.scalars))]
    _harness[0].prepare()


def _trial(plan: Plan, inner_roundoff: float) -> Outcome:
    kernel = Kernel(plan)
    if mismatch := _harness[0].verify(kernel, inner_roundoff):
        return Outcome("wrong", error=str(mismatch))
    return Outcome("ok", _harness[0].time([kernel], rounds=3, seconds=0.004)[0])


def _compare(plans: list[Plan]) -> list[float]:
    """Long enough for the GPU to reach its power limit, under which other schedules win than in a burst."""
    return _harness[0].time([Kernel(plan) for plan in plans], rounds=15, seconds=0.01)
