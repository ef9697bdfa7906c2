"""The parent's handle on a process that runs `child.py`."""

import contextlib
import os
import signal
import time
from importlib import import_module
from pathlib import Path
from typing import Any

from benchmarks.models.sides import use_caches
from tilesched.autotune.measure.worker import Worker, WorkerLost

_REASON_LENGTH = 600


class SideFailed(Exception):
    """The process raised an error, died or passed its deadline, and has been stopped."""


def _perform(method: str, *arguments: Any) -> Any:
    return import_module("benchmarks.models.child").perform(method, *arguments)  # only the child imports PyTorch


class Process:
    """A process with its caches under `caches`, whose calls may take `deadline` seconds in all."""

    def __init__(self, caches: Path, deadline: float) -> None:
        self._worker, self._caches, self._group = Worker(), caches, 0
        self.allow(deadline)

    def allow(self, seconds: float) -> None:
        self._deadline = self._left = seconds

    def call(self, method: str, *arguments: Any) -> Any:
        start = time.monotonic()
        try:
            self._group = self._group or self._worker.call(self._left, use_caches, self._caches)
            return self._worker.call(self._left - (time.monotonic() - start), _perform, method, *arguments)
        except (WorkerLost, RuntimeError, ImportError) as error:
            self.close()
            timed_out = isinstance(error, WorkerLost) and error.timed_out
            why = f"passed the deadline of {self._deadline:g} s" if timed_out else " ".join(str(error).split())
            raise SideFailed(f"{method}: {why[:_REASON_LENGTH]}") from None
        finally:
            self._left -= time.monotonic() - start

    def restart(self) -> None:
        """End the process and the compile workers that it started. The next call starts another."""
        if self._group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
        self._group = 0
        self._worker.stop()

    def close(self) -> None:
        self.restart()
        self._worker.close()
