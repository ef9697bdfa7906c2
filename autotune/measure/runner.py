"""Check and time candidates on one GPU, in a process that may be killed."""

from collections.abc import Callable, Generator, Sequence
from concurrent.futures import Future, as_completed
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeVar

from numpy.typing import NDArray

from tilesched.autotune.measure.build_pool import Builders
from tilesched.autotune.measure.fork_server import DEADLINE
from tilesched.autotune.measure.worker import Worker, WorkerLost
from tilesched.autotune.validate.harness import Harness
from tilesched.autotune.validate.helpers import Helpers, baseline_plan, comparer_plans
from tilesched.autotune.validate.reference import roundoff
from tilesched.errors import DeviceError, TileschedError, TuningError
from tilesched.frontend.operator import Operator
from tilesched.ir.signature import Values
from tilesched.runtime import driver
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.plan import Plan
from tilesched.schedule.schedule import Schedule

T = TypeVar("T")
# Rounds, and the seconds of each. A comparison brings the GPU to its power limit, where other schedules win.
_TRIAL, _COMPARISON = (3, 0.004), (11, 0.01)


@dataclass(frozen=True)
class Outcome:
    status: str
    """One of "ok", "invalid" (it did not build), "wrong", "timeout" and "crashed"."""
    seconds: float | None = None
    error: str | None = None
    flaws: tuple[bool, int] = (False, 0)
    """As `Variant.flaws`."""


@dataclass(frozen=True, eq=False)
class Problem:
    """An operator with constant extents, values for its scalars, and any inputs that must not be random."""

    operator: Operator
    target: str
    scalars: dict[str, Any]
    inputs: tuple[NDArray[Any] | None, ...] = ()
    checked_inputs: tuple[NDArray[Any] | None, ...] = ()
    """Those to check with, if they differ from the ones to time with."""

    @property
    def values(self) -> Values:
        return self.operator.signature.named(self.scalars)


class RunnerLost(Exception):
    """A GPU, or the connection to it, is gone. Another runner can take over its trials."""


class RunnerLike(Protocol):
    """Checks and times candidates: a `Runner`, or a `RemoteRunner` on another host."""

    @property
    def device(self) -> driver.Device: ...

    def run(self, problem: Problem, schedules: Sequence[Schedule]) -> Generator[tuple[int, Outcome], None, None]: ...

    def compare(self, problem: Problem, schedules: Sequence[Schedule]) -> list[float] | None: ...


class Runner:
    """Owns the worker processes, which are worth keeping from one workload to the next.

    `device` is a GPU's ordinal, by default the current one's. The runners of one host can share their `builders`.
    Runners on one GPU must share a lock, `gpu`, which each holds while it runs kernels.
    """

    def __init__(
        self,
        deadline: float = 20,
        device: int | None = None,
        builders: Builders | None = None,
        gpu: AbstractContextManager[object] | None = None,
    ) -> None:
        self.deadline, self.device = deadline, driver.current_device() if device is None else driver.device(device)
        self.builders, self._owns_builders = builders or Builders(), builders is None
        self._measurer, self._gpu = Worker(), gpu or nullcontext()
        self._prepared: Problem | None = None
        self._helping: tuple[Problem, Future[Plan | None], Future[dict[str, Plan]]] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_builders:
            self.builders.close()
        self._measurer.close()

    def build(self, schedule: Schedule) -> Plan:
        return self.builders.build(schedule)

    def _helpers(self, problem: Problem) -> Callable[[], Helpers]:
        """Start to build the kernels that checks need, unless that has been done. The result waits for them."""
        if not self._helping or self._helping[0] is not problem:
            baseline = self.builders.begin(DEADLINE, baseline_plan, problem.operator, problem.target, problem.values)
            comparers = self.builders.begin(DEADLINE, comparer_plans, problem.operator, problem.target)
            self._helping = problem, baseline, comparers
        _, baseline, comparers = self._helping
        return lambda: Helpers(baseline.result(), comparers.result())

    def run(self, problem: Problem, schedules: Sequence[Schedule]) -> Generator[tuple[int, Outcome], None, None]:
        """Yield each schedule's index and outcome, in order of completion."""
        self._helpers(problem)  # ahead of the candidates, since the first trial waits for them
        builds = {self.builders.threads.submit(self.build, schedule): n for n, schedule in enumerate(schedules)}
        try:
            self._prepare(problem)
            for future in as_completed(builds):
                n = builds[future]
                try:
                    plan = future.result()
                except (TileschedError, WorkerLost) as error:
                    yield n, Outcome("invalid", error=str(error))
                else:
                    outcome = self.trial(problem, plan, roundoff(problem.operator.program, schedules[n].program))
                    yield n, replace(outcome, flaws=plan.variants[0].flaws)
        finally:
            for future in builds:
                future.cancel()

    def check(self, problem: Problem, plan: Plan, inner_roundoff: float) -> Outcome:
        """A trial without the timing."""
        return self._on_device(problem, self.deadline, _check, plan, inner_roundoff)

    def trial(self, problem: Problem, plan: Plan, inner_roundoff: float) -> Outcome:
        return self._on_device(problem, self.deadline, _trial, plan, inner_roundoff)

    def compare(self, problem: Problem, schedules: Sequence[Schedule]) -> list[float] | None:
        """Time schedules that have passed their trials against each other, interleaved."""
        return self.time(problem, list(self.builders.threads.map(self.build, schedules)), *_COMPARISON)

    def time(self, problem: Problem, plans: list[Plan], rounds: int, seconds: float) -> list[float] | None:
        """As `Harness.time`. None if a kernel crashes or hangs."""
        result = self._on_device(problem, self.deadline * 4 * len(plans), _time, plans, rounds, seconds)
        return None if isinstance(result, Outcome) else result

    def _prepare(self, problem: Problem) -> None:
        for is_last in (False, True):
            if self._prepared is problem and self._measurer.is_running:
                return
            self._prepared, helpers = None, self._helpers(problem)
            try:
                self._measurer.call(DEADLINE, _prepare, problem, self.device.ordinal)
                built = helpers()
                with self._gpu:
                    self._measurer.call(DEADLINE, _equip, built)
                self._prepared = problem
            except (WorkerLost, DeviceError) as error:
                self._measurer.stop()
                if is_last and not self._responds():
                    raise RunnerLost(f"GPU {self.device.ordinal} does not respond: {error}") from None
                if is_last:
                    name = problem.operator.name
                    raise TuningError(f"The reference result of {name} could not be computed: {error}") from None

    def _responds(self) -> bool:
        try:
            self._measurer.call(DEADLINE, driver.make_current, self.device.ordinal)
        except (WorkerLost, DeviceError):
            self._measurer.stop()
            return False
        return True

    def _on_device(self, problem: Problem, deadline: float, function: Callable[..., T], *arguments: Any) -> T | Outcome:
        """A worker that dies may have been killed from outside, so only a second death counts against a candidate."""
        for _ in range(2):
            self._prepare(problem)
            try:
                with self._gpu:
                    return self._measurer.call(deadline, function, *arguments)
            except WorkerLost as error:
                lost = error
                if error.timed_out:
                    return Outcome("timeout", error=str(error))
            except DeviceError as error:
                self._measurer.stop()  # a fault leaves its context unusable
                return Outcome("crashed", error=str(error))
        return Outcome("crashed", error=str(lost))


# What the measuring worker runs. It compiles no operator, so it never loads TVM.

_harness: list[Harness] = []


def _prepare(problem: Problem, device: int) -> None:
    driver.make_current(device)
    _harness.clear()  # before the next one takes its memory
    _harness.append(Harness(problem.operator, problem.values, problem.inputs, problem.checked_inputs))
    _harness[0].prepare()


def _equip(helpers: Helpers) -> None:
    _harness[0].equip(helpers)


def _check(plan: Plan, inner_roundoff: float) -> Outcome:
    return _verdict(Kernel(plan), inner_roundoff)


def _verdict(kernel: Kernel, inner_roundoff: float) -> Outcome:
    mismatch = _harness[0].verify(kernel, inner_roundoff)
    return Outcome("wrong", error=str(mismatch)) if mismatch else Outcome("ok")


def _trial(plan: Plan, inner_roundoff: float) -> Outcome:
    outcome = _verdict(kernel := Kernel(plan), inner_roundoff)
    return outcome if outcome.error else Outcome("ok", _harness[0].time([kernel], *_TRIAL)[0])


def _time(plans: list[Plan], rounds: int, seconds: float) -> list[float]:
    return _harness[0].time([Kernel(plan) for plan in plans], rounds, seconds)
