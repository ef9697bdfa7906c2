"""Compile in worker processes, one for each spare core."""

import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from queue import LifoQueue
from typing import Any, TypeVar

from tilesched.autotune.measure.fork_server import DEADLINE, ForkServer
from tilesched.autotune.measure.warm_up import warm_up
from tilesched.autotune.measure.worker import Worker, WorkerLost
from tilesched.codegen.build import make_plan
from tilesched.frontend.operator import Operator
from tilesched.runtime.plan import Plan
from tilesched.schedule.schedule import Schedule

T = TypeVar("T")
_MOST = 64
_FORKS = sys.platform == "linux"
_early: list[ForkServer] = []


def load_compiler_early() -> None:
    """Start the process that the next `Builders()` forks from, so that it loads TVM while this one does."""
    if _FORKS and not _early:
        _early.append(ForkServer(warm_up))


def spare_cores() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores - 1, _MOST)


class Builders:
    """A pool of build workers. On Linux they are forked from one process, which starts at once to load the compiler.

    With a `target` it loads that target's cost model too, for workers that choose schedules.
    """

    def __init__(self, target: str | None = None) -> None:
        self._server = None
        if _FORKS:
            self._server = _early.pop() if _early and not target else ForkServer(partial(warm_up, target))
        self._workers = [Worker(self._server.fork) if self._server else Worker() for _ in range(max(spare_cores(), 1))]
        self._idle: LifoQueue[Worker] = LifoQueue()
        for worker in self._workers:
            self._idle.put(worker)
        self.threads = ThreadPoolExecutor(len(self._workers))

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        if self._server:
            self._server.close()
        for worker in self._workers:
            worker.close()

    def call(self, deadline: float, function: Callable[..., T], *arguments: Any) -> T:
        """A worker that dies may have been killed from outside, so its call is retried once."""
        worker = self._idle.get()
        try:
            return worker.call(deadline, function, *arguments)
        except WorkerLost as lost:
            if lost.timed_out:
                raise
            return worker.call(deadline, function, *arguments)
        finally:
            self._idle.put(worker)

    def begin(self, deadline: float, function: Callable[..., T], *arguments: Any) -> Future[T]:
        return self.threads.submit(lambda: self.call(deadline, function, *arguments))

    def build(self, schedule: Schedule) -> Plan:
        return self.call(DEADLINE, _build, schedule.operator, schedule.target.name, schedule.trace.to_json())

    def submit(self, schedule: Schedule) -> Future[Plan]:
        return self.threads.submit(self.build, schedule)


def _build(operator: Operator, target: str, steps: list[Any]) -> Plan:
    return make_plan(Schedule(operator, target).replay(steps), fallback=False)
