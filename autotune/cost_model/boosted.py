"""The cost model: an analytic estimate, whose errors XGBoost learns in two layers.

The first layer is trained on the measurements that ship for the target. The second learns what remains from the user's
logs and from the trials so far. Both see only features of the scheduled program, so they carry over to other operators.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.arch.target import DeviceSpec, Target
from tilesched.autotune.cost_model.analytic import estimate, prologue_seconds, terms
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import Measurement, shipped
from tilesched.autotune.cost_model.features import Profile

_FEWEST = 8
_SHIPPED_TREES, _OWN_TREES = 200, 60
# Deeper trees rank no better on average, and their ranking swings with small changes in the table.
_SHIPPED = {"max_depth": 4, "eta": 0.1, "min_child_weight": 3, "lambda": 3, "colsample_bynode": 0.4, "max_bin": 64}
# Exact splits lie halfway between two trials. Histogram splits lie at a trial, which biases the untried values beyond.
_OWN = {"max_depth": 3, "eta": 0.15, "lambda": 2, "colsample_bylevel": 0.5, "tree_method": "exact"}
# The shipped measurements are of calls back to back, which say less of a short launch after another kernel.
_SHORT_SECONDS, _SHORT_TRUST = 10e-6, 0.3
_PRIOR = 0.05  # the weight of the belief that times are proportional to the first layer's
_OTHER_WORKLOAD_WEIGHT = 0.3  # the weight of a measurement of another workload


@dataclass(frozen=True)
class Sample:
    """A measured schedule."""

    workload: object
    profiles: list[Profile]
    seconds: float


def _features(p: Profile, device: DeviceSpec) -> list[float]:
    return [*map(float, vars(p).values()), *terms(p, device)]


def _is_chain(p: Profile) -> bool:
    """Whether there is other work between the matmuls of a step, as in attention."""
    return p.products > 1 and p.looped_operations > 0


def _train(
    features: NDArray[Any], labels: NDArray[Any], weights: NDArray[Any], settings: dict[str, Any], trees: int
) -> Any:
    import xgboost

    settings = settings | {"base_score": float(np.median(labels)), "nthread": 1}
    return xgboost.train(settings, xgboost.DMatrix(features, labels, weight=weights, nthread=1), trees)


def _nearness(groups: Sequence[object], seconds: NDArray[Any]) -> NDArray[Any]:
    """Sample weights that fall with the distance from a workload's best, since only the fastest need telling apart."""
    best: dict[object, float] = {}
    for group, time in zip(groups, seconds, strict=True):
        best[group] = min(best.get(group, math.inf), time)
    return np.array([(best[group] / time) ** 3 for group, time in zip(groups, seconds, strict=True)])


class Prior:
    """The analytic estimate, corrected from `rows` for the kinds of launch that they cover."""

    def __init__(self, device: DeviceSpec, rows: Sequence[Measurement] = ()) -> None:
        self.device, self.rows, self._booster = device, rows, None
        known = [(row.profile, row.seconds) for row in rows if row.profile and row.seconds]
        beside = np.array([x.beside for x in rows if x.profile and x.seconds])
        self._kinds = {self._kind(profile) for profile, _ in known}
        chains: dict[str, float] = {}
        for row in (row for row in rows if row.profile and row.seconds and _is_chain(row.profile)):
            chains[row.workload] = min(chains.get(row.workload, math.inf), row.seconds or 0)
        self._longest_chain = max(chains.values(), default=math.inf)
        if known:
            seconds = np.array([time for _, time in known])
            errors = np.log(seconds / (beside + [estimate(profile, device) for profile, _ in known]))
            features = np.array([_features(profile, device) for profile, _ in known])
            weights = _nearness([row.workload for row in rows if row.profile and row.seconds], seconds)
            self._booster = _train(features, errors, weights, _SHIPPED, _SHIPPED_TREES)

    @staticmethod
    def _kind(p: Profile) -> tuple[bool, bool]:
        return bool(p.products), bool(p.asynchronous)

    def has_seen(self, profiles: list[Profile]) -> bool:
        return all(self._kind(p) in self._kinds for p in profiles)

    def predict(self, programs: Sequence[list[Profile]]) -> NDArray[Any]:
        launches = [p for profiles in programs for p in profiles]
        seconds = np.array([estimate(p, self.device) for p in launches])
        if self._booster is not None and launches:
            errors = self._booster.inplace_predict(np.array([_features(p, self.device) for p in launches]))
            trust = np.where(seconds < _SHORT_SECONDS, _SHORT_TRUST, 1)
            # Beyond the chains that were measured, the trees would apply what they have learned from long GEMMs.
            chains = np.where([*map(_is_chain, launches)], seconds / self._longest_chain, 0)
            trust *= np.clip(2 - chains, 0, 1)
            seconds *= np.exp(errors * trust * [self._kind(p) in self._kinds for p in launches])
        seconds += [prologue_seconds(p) for p in launches]
        owners = np.repeat(np.arange(len(programs)), [len(profiles) for profiles in programs])
        return np.bincount(owners, seconds, len(programs))

    def __str__(self) -> str:
        if not self.rows:
            return f"the analytic estimate alone, from these figures for the {self.device.name}: {self.device.source}"
        devices = " and ".join(dict.fromkeys(row.device for row in self.rows))
        return f"the analytic estimate, corrected from {len(self.rows):,} measurements on the {devices}"


@cache
def prior_of(target: Target) -> Prior:
    return Prior(target.device, shipped(target.name))


class CostModel:
    """`history` holds measurements of other workloads, from the user's logs."""

    def __init__(self, prior: Prior, history: Sequence[Sample] = (), seed: int = 0) -> None:
        self.prior, self._history, self._seed = prior, history, seed
        self._booster: Any = None
        self._trust, self._offset = 1.0, 0.0
        self.fit({})

    def _main(self, profiles: list[Profile], guess: float) -> list[float]:
        """The features of the launch that takes longest."""
        device = self.prior.device
        return [*_features(max(profiles, key=lambda p: estimate(p, device)), device), guess]

    def fit(self, measured: dict[Candidate, float]) -> None:
        samples = [*self._history, *(Sample(None, c.profiles, seconds) for c, seconds in measured.items())]
        if len(samples) < _FEWEST:
            return
        guesses = np.log(self.prior.predict([sample.profiles for sample in samples]))
        seconds, groups = np.array([sample.seconds for sample in samples]), [sample.workload for sample in samples]
        own, times = np.array([group is None for group in groups]), np.log(seconds)
        if own.sum() >= _FEWEST:
            # Trees cannot extrapolate, so first learn how far to believe the first layer's differences at all.
            spread = guesses[own] - guesses[own].mean()
            self._trust = float(np.clip((spread @ times[own] + _PRIOR) / (spread @ spread + _PRIOR), 0, 1))
        errors = times - np.where(own, self._trust, 1) * guesses
        self._offset = float(np.median(errors[own] if own.any() else errors))
        for group in set(groups):  # an error common to all of a workload's schedules does not affect their ranking
            members = np.array([other == group for other in groups])
            errors[members] -= np.median(errors[members])
        features = np.array(
            [self._main(sample.profiles, guess) for sample, guess in zip(samples, guesses, strict=True)]
        )
        weights = np.where(own, 1, _OTHER_WORKLOAD_WEIGHT * _nearness(groups, seconds))
        self._booster = _train(features, errors, weights, _OWN | {"seed": self._seed}, _OWN_TREES)

    def predict(self, candidates: Sequence[Candidate]) -> list[float]:
        """Each candidate's predicted time in seconds."""
        guesses = np.log(self.prior.predict([candidate.profiles for candidate in candidates]))
        if self._booster is not None and candidates:
            features = np.array([self._main(c.profiles, guess) for c, guess in zip(candidates, guesses, strict=True)])
            guesses = self._trust * guesses + self._offset + self._booster.inplace_predict(features)
        return [float(x) for x in np.exp(guesses)]
