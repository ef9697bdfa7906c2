"""Training samples for the cost model, from a user's log."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import fields

import numpy as np

from tilesched.arch.target import DeviceSpec, find_target
from tilesched.autotune.cost_model.analytic import analyse, estimate, stacked
from tilesched.autotune.cost_model.boosted import Sample
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.features import Profile
from tilesched.autotune.log import IndexEntry, Record
from tilesched.errors import TileschedError
from tilesched.schedule.schedule import Schedule

MOST_SAMPLES = 1000
_MOST_REPLAYS = 24  # of records whose features are missing or from another version, at some milliseconds each
_LARGEST = 1e18  # the bound on any feature, and on what the model derives from features
_FARTHEST = 1000  # the factor by which a time may differ from its estimate
_COUNTS = {entry.name for entry in fields(Profile)}


def logged_features(candidate: Candidate) -> list[dict[str, float]]:
    """The candidate's features, as `Record.profiles` stores them."""
    return [{name: float(f"{float(x):.6g}") for name, x in vars(profile).items()} for profile in candidate.profiles]


def samples_from(entries: Sequence[IndexEntry], target: str) -> list[Sample]:
    """The latest single trials on the target, oldest first."""
    trials = [e for e in entries if e.target == target and e.device and e.status == "ok" and not e.final]
    samples, replays, device = [], 0, find_target(target).device
    for record in filter(None, map(IndexEntry.record, reversed(trials[-MOST_SAMPLES:]))):
        profiles = _logged(record, device)
        if not profiles and (replays := replays + 1) <= _MOST_REPLAYS:
            with suppress(TileschedError):
                profiles = Candidate.of(Schedule(record.operator, target).replay(record.trace)).profiles
        guess = sum(estimate(profile, device) for profile in profiles)
        if record.seconds and guess / _FARTHEST < record.seconds < guess * _FARTHEST:
            samples.append(Sample((record.operator, record.device), profiles, record.seconds))
    return samples[::-1]


def _logged(record: Record, device: DeviceSpec) -> list[Profile]:
    """The record's logged profiles, or none if they are implausible, since a log may hold anything."""
    found = [Profile(**counts) for counts in record.profiles or () if counts.keys() == _COUNTS]
    divisors = (x for p in found for x in (p.cluster, p.steps, p.stages, p.warps, p.warpgroups, p.imbalance))
    plausible = all(0 <= x < _LARGEST for p in found for x in vars(p).values()) and all(x > 1e-3 for x in divisors)
    if plausible and all(p.cluster <= 32 for p in found):
        with suppress(FloatingPointError), np.errstate(all="raise", under="ignore"):
            seconds, components = analyse(stacked(found), device)
            return found if np.all(np.abs([seconds, *components]) < _LARGEST) else []
    return []
