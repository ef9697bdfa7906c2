"""The loss by which the analytic estimate and the shipped trees are fitted to measurements."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.cost_model.dataset import Measurement

_FLAWED_WEIGHT = 0.3  # the features do not show a spill
_OUTLIER = 0.1  # beyond about this error, the loss grows linearly
# An error common to a workload's schedules does not affect their ranking. It counts by this share, up to this size.
_COMMON_SHARE, _MOST_COMMON = 0.2, 0.5


def _numbered(groups: Sequence[object]) -> NDArray[np.int64]:
    numbers: dict[object, int] = {}
    return np.array([numbers.setdefault(group, len(numbers)) for group in groups])


def nearness(groups: Sequence[object], seconds: NDArray[Any]) -> NDArray[Any]:
    """Sample weights that fall with the distance from a workload's best, since only the fastest need telling apart."""
    numbers, best = _numbered(groups), np.full(len(groups), np.inf)
    np.minimum.at(best, numbers, seconds)
    return np.asarray((best[numbers] / seconds) ** 2)


class Errors:
    """Compares predictions with `rows`, all of which have a time."""

    def __init__(self, rows: Sequence[Measurement]) -> None:
        self._groups, self._seconds = _numbered([x.workload for x in rows]), np.array([x.seconds for x in rows])
        self.beside = np.array([row.beside for row in rows])
        self.weights = nearness([*self._groups], self._seconds) * [_FLAWED_WEIGHT**row.flawed for row in rows]

    def of(self, seconds: NDArray[Any]) -> NDArray[Any]:
        """The logarithmic errors, given a prediction for each row's longest launch."""
        errors = np.log((seconds + self.beside) / self._seconds)
        sums, totals = (np.bincount(self._groups, x) for x in (self.weights * errors, self.weights))
        common = (sums / totals)[self._groups]
        return np.asarray(errors - common + _COMMON_SHARE * common / np.hypot(1, common / _MOST_COMMON))

    def slopes(self, seconds: NDArray[Any]) -> NDArray[Any]:
        """The derivatives of the pseudo-Huber loss by the errors."""
        return np.asarray((errors := self.of(seconds)) / np.hypot(1, errors / _OUTLIER))
