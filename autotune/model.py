"""The cost model: XGBoost learns from measurements how the analytic estimate errs."""

import math
from collections.abc import Sequence
from dataclasses import astuple
from typing import Any

import numpy as np

from tilesched.autotune.estimate import estimate, resident_blocks
from tilesched.autotune.space import Candidate

_FEWEST_MEASUREMENTS = 8
_TREES = 60
_PRIOR = 0.05  # the weight of the belief that times are proportional to estimates
_SETTINGS = {"max_depth": 3, "eta": 0.15, "min_child_weight": 1, "lambda": 2, "colsample_bynode": 0.5, "nthread": 1}


def _features(candidate: Candidate) -> list[float]:
    """Of the launch that takes longest."""
    device = candidate.schedule.target.device
    p = max(candidate.profiles, key=lambda profile: estimate(profile, device))
    waves = p.tiles / resident_blocks(p, device)
    derived = [waves / max(math.ceil(waves), 1), p.tiles * p.multiply_adds, p.tiles * p.fetched_bytes]
    return [*map(float, astuple(p)), *derived, candidate.estimate]


class CostModel:
    def __init__(self, seed: int = 0) -> None:
        self._seed = seed
        self._booster: Any = None
        self._trust = 1.0

    def fit(self, measured: dict[Candidate, float]) -> None:
        if len(measured) < _FEWEST_MEASUREMENTS:
            return
        import xgboost

        estimates, times = np.log([[candidate.estimate, seconds] for candidate, seconds in measured.items()]).T
        # Trees cannot extrapolate, so first learn how far to believe the estimate's differences at all.
        spread = estimates - estimates.mean()
        self._trust = float(np.clip((spread @ times + _PRIOR) / (spread @ spread + _PRIOR), 0, 1))
        errors = times - self._trust * estimates
        settings = _SETTINGS | {"base_score": float(np.median(errors)), "seed": self._seed}
        data = xgboost.DMatrix(np.array([*map(_features, measured)]), errors, nthread=1)
        self._booster = xgboost.train(settings, data, _TREES)

    def predict(self, candidates: Sequence[Candidate]) -> list[float]:
        """Seconds."""
        if self._booster is None or not candidates:
            return [candidate.estimate for candidate in candidates]
        errors = self._booster.inplace_predict(np.array([*map(_features, candidates)]))
        return [c.estimate**self._trust * math.exp(error) for c, error in zip(candidates, errors, strict=True)]
