"""Time kernels as a model runs them: with another kernel between the calls.

Back to back, programmatic dependent launch hides a call's prologue in the tail of its own previous call, and a
schedule that leaves SMs or shared memory free gains most from that. After a kernel of another library it does not.
"""

from collections.abc import Sequence
from functools import cache

from tilesched.runtime import driver
from tilesched.runtime.timing import Stopwatch, Work

# The driver compiles it, so it runs on every GPU, whatever the timed kernel's target, and needs no NVRTC.
_PTX = b".version 7.0\n.target sm_80\n.address_size 64\n.visible .entry spacer()\n{\nret;\n}\n\0"
_THREADS = 128
_ALONE = 9, 0.004  # the rounds in which the spacer is timed, and the seconds of each
_LEAST_SHARE = 0.05  # of a call with its spacer, so that noise cannot leave the shortest kernels without a time


@cache
def _on(device: int) -> tuple[Stopwatch, Work, float]:
    """A stopwatch, the spacer, and the spacer's time in a graph of itself."""
    module = driver.call("cuModuleLoadData", _PTX)
    stopwatch, function = Stopwatch(), driver.call("cuModuleGetFunction", module, b"spacer")

    def spacer(number: int, stream: int) -> None:
        driver.call("cuLaunchKernel", function, 1, 1, 1, _THREADS, 1, 1, 0, stream, 0, 0)

    return stopwatch, spacer, stopwatch.compare([spacer], *_ALONE)[0]


def spaced_times(works: Sequence[Work], device: int, rounds: int, seconds: float) -> list[float]:
    """As `Stopwatch.compare`, with an empty kernel after each call, whose own time is subtracted."""

    def spaced(work: Work) -> Work:
        def enqueue(number: int, stream: int) -> None:
            work(number, stream)
            spacer(number, stream)

        return enqueue

    with driver.using(device):
        stopwatch, spacer, alone = _on(device)
        times = stopwatch.compare([*map(spaced, works)], rounds, seconds)
    return [max(time - alone, time * _LEAST_SHARE) for time in times]
