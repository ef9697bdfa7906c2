"""A process that loads the compiler once, and forks workers that start with it loaded."""

import gc
import os
import pickle
import signal
import socket
import subprocess
import threading
import traceback
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import IO, Any

from tilesched.autotune.measure.worker import Process, WorkerLost, serve, spawn

DEADLINE = 600  # seconds, for calls that run no candidate kernel
_LONGEST_MESSAGE = 4096
_ENVIRONMENT = {
    "OMP_NUM_THREADS": "1",  # a thread pool does not survive a fork
    "OPENBLAS_NUM_THREADS": "1",
    "MALLOC_TOP_PAD_": str(64 << 20),  # or glibc returns NVRTC's memory after each build, to fault it in again
}


class _Server:
    """One life of the server. Only it signals and reaps its children, so no process ID is used after it is freed."""

    def __init__(self, preload: Callable[[], object]) -> None:
        self._channel, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        with theirs:
            self._process: subprocess.Popen[bytes] | None = spawn(serve_forks, theirs.fileno(), 2, **_ENVIRONMENT)
        self._asking = threading.Lock()
        self._channel.settimeout(DEADLINE)
        self._channel.send(pickle.dumps(preload))

    @property
    def is_running(self) -> bool:
        return self._process is not None

    def ask(self, function: Callable[..., int], *arguments: Any, descriptors: Sequence[int] = ()) -> int | None:
        """The result of `function` in the server, which also gets copies of `descriptors`. None if it is gone."""
        with self._asking:
            try:
                socket.send_fds(self._channel, [pickle.dumps((function, arguments))], descriptors)
                return int(pickle.loads(self._channel.recv(_LONGEST_MESSAGE)))
            except (EOFError, OSError):
                self.stop()
                return None

    def stop(self) -> None:
        """Kill the server and all its children."""
        if process := self._process:
            self._process = None
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            self._channel.close()


class _Child:
    def __init__(self, server: _Server, pid: int, calls: int, answers: int) -> None:
        self._server, self._pid, self._ending = server, pid, threading.Lock()
        self._status: list[int | None] = []
        self.stdin: IO[bytes] | None = os.fdopen(calls, "wb")
        self.stdout: IO[bytes] | None = os.fdopen(answers, "rb")

    def kill(self) -> None:
        with self._ending:
            self._status = self._status or [self._server.ask(_end, self._pid)]

    def wait(self) -> int | None:
        self.kill()
        return self._status[0]


class ForkServer:
    """Runs `preload` at once, in a new process. If that process dies, the next `fork` starts another."""

    def __init__(self, preload: Callable[[], object]) -> None:
        self._preload, self._replacing, self._closed = preload, threading.Lock(), False
        self._server = _Server(preload)

    def fork(self) -> Process:
        """A `Worker`'s `start`. It waits for `preload`."""
        for _ in range(2):
            with self._replacing:
                if not (self._server.is_running or self._closed):
                    self._server = _Server(self._preload)
                server = self._server
            (stdin, calls), (answers, stdout) = os.pipe(), os.pipe()
            pid = server.ask(_fork, descriptors=(stdin, stdout))
            for descriptor in (stdin, stdout) if pid else (stdin, stdout, calls, answers):
                os.close(descriptor)
            if pid:
                return _Child(server, pid, calls, answers)
        raise WorkerLost("the process that loads the compiler died", False)

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._server.stop()


# What the server runs. It starts no thread and no CUDA context, since neither survives a fork.


def serve_forks() -> None:
    channel = socket.socket(fileno=0)
    warnings.simplefilter("ignore")
    with suppress(Exception):  # a worker meets the same error in its first call, and reports it
        pickle.loads(channel.recv(_LONGEST_MESSAGE))()
    gc.freeze()  # or a collection in each child would copy every page of objects
    with suppress(EOFError, ConnectionError):
        while True:
            request, descriptors, *_ = socket.recv_fds(channel, _LONGEST_MESSAGE, 2)
            function, arguments = pickle.loads(request)
            channel.send(pickle.dumps(function(*arguments, *descriptors)))
    os.killpg(0, signal.SIGKILL)  # the parent is gone


def _fork(stdin: int, stdout: int) -> int:
    if not (pid := os.fork()):
        os.dup2(stdin, 0)
        os.dup2(stdout, 1)
    os.close(stdin)
    os.close(stdout)
    if pid:
        return pid
    try:
        serve()
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(0)


def _end(pid: int) -> int:
    os.kill(pid, signal.SIGKILL)
    return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
