"""The cost model: an analytic estimate, whose errors XGBoost learns in two layers.

The first layer is trained on the measurements that ship for the target. The second learns what remains from the user's
logs and from the trials so far. Both see only features of the scheduled program, so they carry over to other operators.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.arch.target import DeviceSpec, Target
from tilesched.autotune.cost_model.analytic import analyse, estimates, stacked
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import Measurement, shipped
from tilesched.autotune.cost_model.features import Profile
from tilesched.autotune.cost_model.loss import Errors, nearness

_FEWEST = 8
_SHIPPED_TREES, _OWN_TREES = 150, 60
# Chosen by cross-validation over the training workloads. Few columns for each split keep a tree from naming a workload.
_SHIPPED = {"max_depth": 6, "eta": 0.15, "min_child_weight": 5, "lambda": 20, "colsample_bynode": 0.15, "max_bin": 64}
# Exact splits lie halfway between two trials. Histogram splits lie at a trial, which biases the untried values beyond.
_OWN = {"max_depth": 3, "eta": 0.15, "lambda": 2, "colsample_bylevel": 0.5, "tree_method": "exact"}
_PRIOR = 0.05  # the weight of the belief that times are proportional to the first layer's
_OTHER_WORKLOAD_WEIGHT = 0.3  # the weight of a measurement of another workload
# These grow with the problem, so the trees get them only as rates.
_AMOUNTS = (
    "requests",
    "coalesced_bytes",
    "functions",
    "atomic_bytes",
    "looped_accesses",
    "multiply_adds",
)
_ESTIMATED = (
    "tiles",
    "operand_bytes",
    "loaded_bytes",
    "fetched_bytes",
    "memory_bytes",
    "stored_bytes",
    "scalar_operations",
    "looped_operations",
    "thread_accesses",
)


@dataclass(frozen=True)
class Sample:
    """A measured schedule."""

    workload: object
    profiles: list[Profile]
    seconds: float


def _features(launches: Sequence[Profile], device: DeviceSpec) -> NDArray[Any]:
    """A row for each launch: its shape, the components of its estimate, and ratios."""
    seconds, components = analyse(p := stacked(launches), device)
    quotients = [
        (p.fetched_bytes, p.requests),
        (p.fetched_bytes, p.loaded_bytes),
        (p.coalesced_bytes, p.loaded_bytes),
        (p.stages * p.loaded_bytes, p.steps),
        (p.rows * p.columns, p.rows + p.columns),
        (p.stored_bytes, p.stores),
        *((p.tiles * getattr(p, name), seconds * device.clock) for name in _AMOUNTS),
    ]
    shape = (column for name, column in vars(p).items() if name not in (*_AMOUNTS, *_ESTIMATED))
    ratios = (a / np.maximum(b, 1) for a, b in quotients)
    return np.column_stack([*shape, seconds, *components, *ratios, p.registers * p.warps, p.tiles * p.warps])


def _longest(programs: Sequence[list[Profile]], device: DeviceSpec) -> tuple[list[Profile], NDArray[Any], NDArray[Any]]:
    """For each program: the launch that takes longest, its estimate, and that of the others."""
    seconds = estimates([p for profiles in programs for p in profiles], device)
    each = np.split(seconds, np.cumsum([len(profiles) for profiles in programs]))[:-1]
    own = np.array([x.max(initial=0) for x in each])
    launches = [profiles[x.argmax()] if profiles else Profile() for profiles, x in zip(programs, each, strict=True)]
    return launches, own, np.array([x.sum() for x in each]) - own


class Prior:
    """The analytic estimate, whose longest launch is corrected from `rows`, for the kinds that they cover."""

    def __init__(self, device: DeviceSpec, rows: Sequence[Measurement] = ()) -> None:
        self.device, self.rows, self._booster = device, rows, None
        launches = [row.profile for row in rows if row.profile]
        self._kinds = set(map(self._kind, launches))
        if rows:
            import xgboost

            errors, seconds = Errors(rows), estimates(launches, device)

            def objective(corrections: NDArray[Any], _: object) -> tuple[NDArray[Any], NDArray[Any]]:
                corrected = seconds * np.exp(corrections)
                weights = errors.weights * corrected / (corrected + errors.beside)
                return weights * errors.slopes(corrected), weights

            table = xgboost.DMatrix(_features(launches, device), nthread=1)
            settings = _SHIPPED | {"base_score": 0, "nthread": 1}
            self._booster = xgboost.train(settings, table, _SHIPPED_TREES, obj=objective)

    @staticmethod
    def _kind(p: Profile) -> tuple[bool, bool]:
        return bool(p.products), bool(p.asynchronous)

    def has_seen(self, profiles: list[Profile]) -> bool:
        return all(self._kind(p) in self._kinds for p in profiles)

    def predict(self, programs: Sequence[list[Profile]]) -> NDArray[Any]:
        launches, seconds, beside = _longest(programs, self.device)
        if self._booster is not None and launches:
            corrections = self._booster.inplace_predict(_features(launches, self.device))
            seconds *= np.exp(corrections * [self._kind(p) in self._kinds for p in launches])
        return np.asarray(seconds + beside)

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

    def _table(self, programs: Sequence[list[Profile]], guesses: NDArray[Any]) -> NDArray[Any]:
        """The features of each program's longest launch, and the first layer's prediction."""
        device = self.prior.device
        return np.column_stack([_features(_longest(programs, device)[0], device), guesses])

    def fit(self, measured: dict[Candidate, float]) -> None:
        samples = [*self._history, *(Sample(None, c.profiles, seconds) for c, seconds in measured.items())]
        if len(samples) < _FEWEST:
            return
        import xgboost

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
        weights = np.where(own, 1, _OTHER_WORKLOAD_WEIGHT * nearness(groups, seconds))
        table = xgboost.DMatrix(self._table([x.profiles for x in samples], guesses), errors, weight=weights, nthread=1)
        settings = _OWN | {"seed": self._seed, "base_score": float(np.median(errors)), "nthread": 1}
        self._booster = xgboost.train(settings, table, _OWN_TREES)

    def predict(self, candidates: Sequence[Candidate]) -> list[float]:
        """Each candidate's predicted time in seconds."""
        guesses = np.log(self.prior.predict([candidate.profiles for candidate in candidates]))
        if self._booster is not None and candidates:
            features = self._table([candidate.profiles for candidate in candidates], guesses)
            guesses = self._trust * guesses + self._offset + self._booster.inplace_predict(features)
        return [float(x) for x in np.exp(guesses)]
