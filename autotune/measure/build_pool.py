"""Build candidates in worker processes, one for each core."""

import os
from concurrent.futures import Future, ThreadPoolExecutor
from queue import LifoQueue
from typing import Any

from tilesched.autotune.measure.warm_up import warm_up
from tilesched.autotune.measure.worker import Worker, WorkerLost
from tilesched.codegen.build import make_plan
from tilesched.frontend.operator import Operator
from tilesched.runtime.plan import Plan
from tilesched.schedule.schedule import Schedule

DEADLINE = 600  # seconds, for calls that run no candidate kernel
_MOST = 64


class Builders:
    """A pool of build workers. They start at once, since each takes seconds to import TVM."""

    def __init__(self) -> None:
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        self._workers = [Worker() for _ in range(min(max(cores - 1, 1), _MOST))]
        self._idle: LifoQueue[Worker] = LifoQueue()
        self.threads = ThreadPoolExecutor(len(self._workers))
        for worker in self._workers:
            self.threads.submit(self._start, worker)

    def _start(self, worker: Worker) -> None:
        try:
            worker.call(DEADLINE, warm_up)
        finally:
            self._idle.put(worker)

    def close(self) -> None:
        self.threads.shutdown(wait=False, cancel_futures=True)
        for worker in self._workers:
            worker.close()

    def build(self, schedule: Schedule) -> Plan:
        """A worker that dies may have been killed from outside, so its candidate is retried once."""
        worker, request = self._idle.get(), (schedule.operator, schedule.target.name, schedule.trace.to_json())
        try:
            return worker.call(DEADLINE, _build, *request)
        except WorkerLost as lost:
            if lost.timed_out:
                raise
            return worker.call(DEADLINE, _build, *request)
        finally:
            self._idle.put(worker)

    def submit(self, schedule: Schedule) -> Future[Plan]:
        return self.threads.submit(self.build, schedule)


def _build(operator: Operator, target: str, steps: list[Any]) -> Plan:
    return make_plan(Schedule(operator, target).replay(steps), fallback=False)
