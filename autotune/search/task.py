"""The tuning of one operator at one size: what has been tried, and what to try next."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.boosted import CostModel, Sample, prior_of
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.history import logged_features
from tilesched.autotune.log import Record, now, ranked
from tilesched.autotune.measure.runner import Outcome, Problem
from tilesched.autotune.search.evolution import FIRST_EFFORT, Search
from tilesched.autotune.search.space import Rule, Space
from tilesched.errors import ScheduleError, TuningError
from tilesched.schedule.schedule import Schedule

_LEADERS, _FINALISTS, _WARM_SAMPLES = 4, 8, 24
_LATER_EFFORT = 1500
_GAIN = 0.005  # less than this is no progress


@dataclass(frozen=True)
class Budget:
    trials: int | None
    """The trials for each workload, including those in the log."""
    seconds: float | None
    """The time limit for all workloads together."""
    patience: int | None
    """A workload stops after so many trials in a row without progress."""


class TuningTask:
    """`known` are the log's records of this problem on the device, and `weight` says how often it is called."""

    def __init__(self, problem: Problem, rule: Rule | None, seed: int, known: list[Record], weight: float = 1) -> None:
        self.problem, self.rule, self.seed, self.known, self.weight = problem, rule, seed, known, weight
        self.history: Sequence[Sample] = ()
        self.times: dict[Candidate, float] = {}
        self.records: dict[Candidate, Record] = {}
        self.trial_times: list[float] = []
        """The time of each trial in order; infinite for a failure."""
        self.running, self.queued = 0, list[Candidate]()
        """The number of trials in flight, and the candidates queued to run next, such as a lost runner's."""
        self.logged_best: list[Candidate] = []
        self.first_choice: Candidate | None = None
        """The cost model's favourite in the first batch. None if the log already had trials."""
        self.is_exhausted = self.is_done = self.has_new_trials = False
        self.failure: Exception | None = None

    @cached_property
    def search(self) -> Search:
        target = find_target(self.problem.target)
        own = {(record.operator, record.device) for record in self.known}
        model = CostModel(
            prior_of(target), [sample for sample in self.history if sample.workload not in own], self.seed
        )
        search = Search(Space(self.problem.operator, target, self.rule, self.problem.scalars), self.seed, model)
        self._resume(search)
        return search

    def _resume(self, search: Search) -> None:
        """Learn from the log. Trials that this rule would make count as made."""
        space = search.space
        for record in [*ranked(self.known)[:1], *(record for record in self.known if not record.final)]:
            candidate = space.realise(record.choices)
            if candidate and candidate.schedule.trace.to_json() == record.trace:
                candidate = search.admit(candidate) or candidate
                search.taken.add(candidate.choices)
                if not record.final:
                    self.trial_times.append(record.seconds or math.inf)
            elif record.status == "ok":
                candidate = None
                with suppress(ScheduleError):
                    candidate = Candidate.of(Schedule(space.operator, space.target).replay(record.trace), space.sizes)
            if candidate and record.status == "ok":
                self.logged_best = self.logged_best or [candidate]
                self.times[candidate], self.records[candidate] = record.seconds or 0, record
        for best in self.logged_best:  # if the rule has changed since, what it now makes of those choices comes first
            if (updated := search.admit(space.realise(dict(best.choices)))) and updated.choices not in search.taken:
                search.taken.add(updated.choices)
                self.queued.append(updated)
        self.has_new_trials = bool(self.known) and not self.known[-1].final

    def fastest(self, count: int) -> list[Candidate]:
        return sorted(self.times, key=self.times.__getitem__)[:count]

    @property
    def stale(self) -> int:
        """The trials since the last that made progress."""
        best, last = math.inf, 0
        for n, seconds in enumerate(self.trial_times, 1):
            if seconds < best * (1 - _GAIN):
                best, last = seconds, n
        return len(self.trial_times) - last

    def wanted(self, budget: Budget) -> float:
        """How many more trials the task could use."""
        taken = len(self.search.taken)
        if self.is_exhausted or (budget.patience is not None and self.stale >= budget.patience):
            return len(self.queued)
        return len(self.queued) + (math.inf if budget.trials is None else max(budget.trials - taken, 0))

    @property
    def expected_gain(self) -> float:
        """The gain to expect from one more trial: the task's weighted best time, over the trials already spent."""
        seconds = min(self.times.values(), default=0)
        return self.weight * seconds / (1 + len(self.trial_times) + self.running + self.stale)

    @property
    def _is_cold_start(self) -> bool:
        """Whether the cost model has too few measurements of this kind of kernel to rank it reliably."""
        typical = self.search.space.realise({})
        return len(self.times) < _WARM_SAMPLES and not (typical and self.search.model.prior.has_seen(typical.profiles))

    def next_batch(self, size: int) -> list[tuple[Candidate, float]]:
        """Candidates, each with its predicted time."""
        batch, self.queued = self.queued[:size], self.queued[size:]
        if not batch:
            self.search.learn(self.times)
            effort = _LATER_EFFORT if self.search.has_begun else FIRST_EFFORT
            batch = self.search.propose(
                math.ceil(size / 2) if self._is_cold_start else size, effort, self.fastest(_LEADERS)
            )
            batch += self.search.draw(size - len(batch)) if self._is_cold_start else []
            self.is_exhausted = not batch
        self.running += len(batch)
        predicted = dict(zip(batch, self.search.model.predict(batch), strict=True))
        if not (self.first_choice or self.known):
            self.first_choice = min(predicted, key=predicted.__getitem__, default=None)
        return list(predicted.items())

    def record(
        self, candidate: Candidate, predicted: float, outcome: Outcome, device: str, versions: dict[str, str]
    ) -> Record:
        return Record(
            self.problem.operator,
            self.problem.target,
            candidate.schedule.trace.to_json(),
            outcome.status,
            device,
            outcome.seconds,
            predicted,
            outcome.error,
            versions=versions,
            profiles=logged_features(candidate),
            first_choice=candidate is self.first_choice,
        )

    def note(self, candidate: Candidate, record: Record) -> None:
        self.records[candidate], self.running, self.has_new_trials = record, self.running - 1, True
        self.trial_times.append(record.seconds or math.inf)
        if record.seconds:
            self.times[candidate] = record.seconds

    def finalists(self) -> list[Candidate]:
        """The candidates to time against each other, so that noise does not pick the winner. Empty if none is new."""
        if not self.times:
            errors = (f"{r.status}: {r.error}" for r in (*self.records.values(), *self.known) if r.error)
            failure = next(errors, self.search.space.refusal)
            raise TuningError(f"No schedule of {self.problem.operator.name} worked. The first failure: {failure}")
        return list(dict.fromkeys([*self.logged_best, *self.fastest(_FINALISTS)])) if self.has_new_trials else []

    def final_records(self, finalists: list[Candidate], times: list[float]) -> list[Record]:
        final = now()
        return [
            replace(self.records[c], seconds=t, final=final, time=final) for c, t in zip(finalists, times, strict=True)
        ]

    def close(self) -> None:
        """End the task and free its candidates, which a long run cannot keep for every workload."""
        self.is_done, self.times, self.records, self.logged_best = True, {}, {}, []
        self.first_choice = None
        vars(self).pop("search", None)
