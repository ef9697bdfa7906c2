"""The run-off that keeps noise from replacing the untuned schedule by a slower one."""

from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.measure.runner import RunnerLike
from tilesched.autotune.search.task import TuningTask

_BEYOND_NOISE = 1.08  # at the power limit, the times of one kernel differ by up to about 3%
_COPIES = 3  # of two equal kernels, one has all the fastest copies in one run-off out of 20


def without_lucky_leaders(
    times: dict[Candidate, float], task: TuningTask, runner: RunnerLike
) -> dict[Candidate, float]:
    """The finalists' times, less those ahead of the untuned schedule if a narrow lead fails when timed again."""
    leader, untuned = min(times, key=times.__getitem__), next(filter(task.is_untuned, times), None)
    if untuned is None or untuned is leader or times[untuned] > times[leader] * _BEYOND_NOISE:
        return times
    again = runner.compare(task.problem, [leader.schedule, untuned.schedule] * _COPIES)
    if again and max(again[::2]) < min(again[1::2]):
        return times
    return {x: seconds for x, seconds in times.items() if x is untuned or seconds > times[untuned]}
