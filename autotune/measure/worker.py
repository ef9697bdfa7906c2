"""Worker processes, which can be killed when a call overruns and are replaced when they die."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
import warnings
from collections.abc import Callable
from typing import IO, Any, Protocol, TypeVar

T = TypeVar("T")


class WorkerLost(Exception):
    """The process died, or was killed because it ran past its deadline."""

    def __init__(self, message: str, timed_out: bool) -> None:
        super().__init__(message)
        self.timed_out = timed_out


class Process(Protocol):
    """A process that runs `serve`, as `subprocess.Popen` shows one."""

    stdin: IO[bytes] | None
    stdout: IO[bytes] | None

    def kill(self) -> None: ...

    def wait(self) -> int | None: ...


def spawn(main: Callable[[], None], stdin: int, stdout: int, **environment: str) -> subprocess.Popen[bytes]:
    """Start an interpreter that calls `main`, in a process group of its own."""
    return subprocess.Popen(
        [sys.executable, "-P", "-c", f"from {main.__module__} import {main.__name__} as main; main()"],
        stdin=stdin,
        stdout=stdout,
        env=os.environ | environment | {"PYTHONPATH": os.pathsep.join(os.path.abspath(path) for path in sys.path)},
        start_new_session=True,  # Ctrl-C is for the parent, which then stops its workers
    )


def _new_interpreter() -> Process:
    return spawn(serve, subprocess.PIPE, subprocess.PIPE)


class Worker:
    """Runs module-level functions, one at a time, in a process that `start` makes.

    Unlike `multiprocessing`, it never imports the user's script, which therefore needs no main guard.
    """

    def __init__(self, start: Callable[[], Process] = _new_interpreter) -> None:
        self._start, self._closed = start, False
        self._process: Process | None = None

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def call(self, deadline: float, function: Callable[..., T], *arguments: Any) -> T:
        if self._closed:
            raise WorkerLost("the worker was closed", False)
        self._process = process = self._process or self._start()
        overran = threading.Event()
        assert process.stdin and process.stdout

        def kill() -> None:
            overran.set()
            process.kill()

        timer = threading.Timer(deadline, kill)
        timer.daemon = True
        timer.start()
        try:
            process.stdin.write(pickle.dumps((function, arguments)))
            process.stdin.flush()
            failed, result = pickle.load(process.stdout)
        except (EOFError, OSError, ValueError, pickle.UnpicklingError):
            self.stop()
            reason = f"no answer in {deadline:g} s" if overran.is_set() else f"the worker died ({process.wait()})"
            raise WorkerLost(reason, overran.is_set()) from None
        except BaseException:  # such as Ctrl-C; the answer that is still to come must not pass for the next one
            self.stop()
            raise
        finally:
            timer.cancel()
        if failed:
            raise result
        return result  # type: ignore[no-any-return]

    def close(self) -> None:
        """Stop the worker for good, so that no other thread's `call` restarts it."""
        self._closed = True
        self.stop()

    def stop(self) -> None:
        if process := self._process:
            self._process = None
            process.kill()
            process.wait()
            for pipe in filter(None, (process.stdin, process.stdout)):
                with contextlib.suppress(OSError):
                    pipe.close()


def serve() -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a library prints must not end up among the answers
    warnings.simplefilter("ignore")
    parent = os.getppid()

    def leave_with_parent() -> None:
        """Exit when the parent does, even while the main thread waits for a hung kernel."""
        while os.getppid() == parent:
            threading.Event().wait(1)
        os._exit(1)

    threading.Thread(target=leave_with_parent, daemon=True).start()
    with contextlib.suppress(EOFError, BrokenPipeError):
        while True:
            function, arguments = pickle.load(sys.stdin.buffer)
            try:
                answer = False, function(*arguments)
            except Exception as error:
                answer = True, error
            answers.write(pickle.dumps(answer))
            answers.flush()
