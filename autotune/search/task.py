"""The tuning of one operator at one size: what has been tried, and what to try next."""

import math
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.boosted import CostModel, Sample, prior_of
from tilesched.autotune.cost_model.candidate import Candidate, Choices
from tilesched.autotune.cost_model.history import logged_features
from tilesched.autotune.log import Record, now, ranked
from tilesched.autotune.measure.runner import Outcome, Problem
from tilesched.autotune.search.evolution import FIRST_EFFORT, Search
from tilesched.autotune.search.space import Rule, Space
from tilesched.autotune.search.untuned import Flaws, Ranked, first_sound, ranking_of
from tilesched.codegen.collection import rare_collections
from tilesched.errors import ScheduleError, TuningError
from tilesched.schedule.schedule import Schedule

_LEADERS, _WARM_SAMPLES = 4, 24
_FINALISTS = 12  # trials differ by a tenth with the clock alone, which falls as the GPU reaches its power limit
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
        self.is_opening = False
        """Whether the only trial that has been handed out is the rule's default."""
        self._default: Candidate | None = None
        self._ranking_ahead: Future[tuple[Search, Ranked]] | None = None
        self._ranking: Ranked | None = [] if any(record.first_choice for record in known) else None
        """What `compile` chooses from without a log. It is not needed once the log has a trial of that choice."""
        self._flaws: dict[Choices, Flaws | None] = {}
        self._logged_untuned: Candidate | None = None
        self.is_exhausted = self.is_done = self.has_new_trials = False
        self.failure: Exception | None = None

    def _new_space(self) -> Space:
        return Space(self.problem.operator, find_target(self.problem.target), self.rule, self.problem.scalars)

    @cached_property
    def search(self) -> Search:
        if self._ranking_ahead:
            self._ranking_ahead.result()  # it trains the prior
        space, own = self._new_space(), {(record.operator, record.device) for record in self.known}
        history = [sample for sample in self.history if sample.workload not in own]
        search = Search(space, self.seed, CostModel(prior_of(space.target), history, self.seed))
        search.taken.update([self._default.choices] if self._default else [])
        self._resume(search)
        return search

    def opening(self, budget: Budget) -> list[tuple[Candidate, float]]:
        """The rule's default with its analytic estimate, to measure while the cost model is trained and searches.

        It is empty if the log has trials, or if the budget has room only for the cost model's choice.
        """
        if self.known or budget.trials == 1 or not (default := self._new_space().realise({})):
            return []
        self._default, self.is_opening, self.running = default, True, 1
        self._ranking_ahead = (thread := ThreadPoolExecutor(1)).submit(self._rank)
        thread.shutdown(wait=False)
        return [(default, default.estimate)]

    def _rank(self) -> tuple[Search, Ranked]:
        with rare_collections():
            return (search := Search(self._new_space())), ranking_of(search)

    @property
    def untuned(self) -> Candidate | None:
        """What `compile` builds without a log, assuming that the candidates not yet built have no flaws."""
        found = first_sound(self._ranking or [], lambda candidate: self._flaws.get(candidate.choices, (False, 0)))
        return found[0] if found else self._logged_untuned

    def is_untuned(self, candidate: Candidate) -> bool:
        if (untuned := self.untuned) is None or untuned.choices != candidate.choices:
            return False
        return untuned.schedule.trace.to_json() == candidate.schedule.trace.to_json()  # a logged one may differ

    def _resume(self, search: Search) -> None:
        """Learn from the log. Trials that this rule would make count as made."""
        space, untuned = search.space, [record.trace for record in self.known if record.first_choice]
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
                self._logged_untuned = candidate if record.trace in untuned else self._logged_untuned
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
            with rare_collections():
                batch = self._proposed(size)
            self.is_exhausted = not batch
        self.running += len(batch)
        return list(zip(batch, self.search.model.predict(batch), strict=True))

    def _proposed(self, size: int) -> list[Candidate]:
        """New candidates. The search goes on from `compile`'s, whose choice comes first."""
        search, self.is_opening = self.search, False
        effort = _LATER_EFFORT if search.has_begun else FIRST_EFFORT
        if self._ranking is None:
            first, self._ranking = self._ranking_ahead.result() if self._ranking_ahead else self._rank()
            search.continue_from(first)
            effort = _LATER_EFFORT if self.history or self.known else 0  # or else the model has nothing new to say
        search.learn(self.times)
        batch = [x for x in [self.untuned] if x and self._ranking and x.choices not in search.taken]
        search.taken.update(candidate.choices for candidate in batch)
        drawn = size // 2 if self._is_cold_start else 0
        batch += search.propose(size - drawn - len(batch), effort, self.fastest(_LEADERS))
        return batch + search.draw(size - len(batch) if drawn else 0)

    def record(
        self, candidate: Candidate, predicted: float, outcome: Outcome, device: str, versions: dict[str, str]
    ) -> Record:
        self._flaws[candidate.choices] = None if outcome.status == "invalid" else outcome.flaws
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
            first_choice=self.is_untuned(candidate),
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
        found = [*self.logged_best, *self.fastest(_FINALISTS), *filter(self.is_untuned, self.times)]
        return list(dict.fromkeys(found)) if self.has_new_trials else []

    def final_records(self, times: dict[Candidate, float]) -> list[Record]:
        final = now()
        return [
            replace(self.records[c], seconds=t, final=final, time=final, first_choice=self.is_untuned(c))
            for c, t in times.items()
        ]

    def close(self) -> None:
        """End the task and free its candidates, which a long run cannot keep for every workload."""
        self.is_done, self.times, self.records, self.logged_best = True, {}, {}, []
        self._ranking, self._ranking_ahead, self._default, self._logged_untuned = [], None, None, None
        vars(self).pop("search", None)
