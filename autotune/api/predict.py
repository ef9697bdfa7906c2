"""Choose a schedule by the cost model alone, among the rule's and those logged for similar workloads."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from tilesched.arch.target import Target
from tilesched.autotune.cost_model.boosted import CostModel, Sample, prior_of
from tilesched.autotune.cost_model.candidate import Candidate, Choices
from tilesched.autotune.log.query import Point, Trial, best_first, neighbours
from tilesched.autotune.search.evolution import FIRST_EFFORT, LEADING_CHOICES, Search
from tilesched.autotune.search.space import Rule, Space, open_choices
from tilesched.codegen.build import make_plan
from tilesched.errors import ScheduleError, TuningError
from tilesched.frontend.operator import Operator
from tilesched.schedule.schedule import Schedule

_ATTEMPTS, _RESERVE = 32, 8  # the reserve is for when all of the best candidates spill registers
_NEIGHBOURS, _EACH = 3, 3
_TRANSFER_MARGIN = 1.05  # a schedule that has won a measurement is taken even if it looks this much slower
_RULE_MARGIN = 1.25  # without matmuls the model errs by so much, and the rule's own choices are the safer

Ranked = list[tuple[Candidate, float]]
"""Candidates with their predicted seconds, the best first."""


def shortlist(
    operator: Operator,
    target: Target,
    rule: Rule | None,
    point: Point,
    seed: int = 0,
    history: Sequence[Sample] = (),
) -> Ranked:
    """The candidates that the cost model ranks first. It builds nothing."""
    search = Search(Space(operator, target, rule, point), seed, CostModel(prior_of(target), history, seed))
    if not (candidates := search.propose(_ATTEMPTS, FIRST_EFFORT)):
        raise TuningError(f"No schedule of {operator.name} builds. The first refusal: {search.space.refusal}")
    times = dict(zip(candidates, search.model.predict(candidates), strict=True))
    candidates = sorted(times, key=times.__getitem__) + search.other_families()[:_RESERVE]  # a batch is not in order
    own = next(iter(search.known.values()))  # the rule's first choices
    ranked = list(zip([*candidates, own], search.model.predict([*candidates, own]), strict=True))
    has_matmul = any(profile.products for profile in own.profiles)
    return [ranked[-1], *ranked[:-1]] if not has_matmul and ranked[-1][1] < _RULE_MARGIN * ranked[0][1] else ranked[:-1]


def predict(
    operator: Operator,
    target: Target,
    rule: Rule | None,
    point: Point,
    seed: int = 0,
    history: Sequence[Sample] = (),
    shared: bool = False,
) -> tuple[Candidate, float]:
    """With `shared`, it builds candidates as a graph's kernels are built, so that the graph finds them in the cache."""
    return _first_to_build(shortlist(operator, target, rule, point, seed, history), shared)


def transfer_or_predict(
    operator: Operator,
    target: Target,
    rule: Rule | None,
    point: Point,
    records: Sequence[Trial],
    history: list[Sample],
    shared: bool = False,
) -> tuple[Schedule, str]:
    """A schedule and its origin, "transferred" or "predicted". `records` are the log's for the target."""
    adapted = list(_adapted(Space(operator, target, rule, point), records))
    times = CostModel(prior_of(target), history).predict(adapted) if adapted else []
    transferred = sorted(zip(adapted, times, strict=True), key=lambda pair: pair[1])
    own = shortlist(operator, target, rule, point, 0, history)
    ranking = [pair for pair in transferred if pair[1] <= _TRANSFER_MARGIN * own[0][1]] + own
    chosen = _first_to_build(ranking, shared)[0]
    return chosen.schedule, "transferred" if chosen in adapted else "predicted"


def _adapted(space: Space, records: Sequence[Trial]) -> Iterator[Candidate]:
    """Similar workloads' best schedules: the rule's with the same choices, or else the logged trace replayed."""
    for group in neighbours(space.operator, space.sizes, records)[:_NEIGHBOURS]:
        for record in islice(best_first(group), _EACH):
            candidate = space.realise(specs := record.choices)
            if candidate and candidate.choices and open_choices(candidate).keys() <= specs.keys():
                yield candidate
            else:
                with suppress(ScheduleError):
                    yield Candidate.of(Schedule(space.operator, space.target).replay(record.trace), space.sizes)


def _first_to_build(ranking: Ranked, shared: bool) -> tuple[Candidate, float]:
    """The first candidate that builds without a register spill or ptxas warning, or else the one with the least."""
    refusal, spills, spilling = None, Counter[Choices](), list[tuple[tuple[bool, int], Candidate, float]]()
    for candidate, seconds in ranking:
        if spills[family := candidate.choices[:LEADING_CHOICES]] > 1:  # this family keeps spilling
            continue
        try:
            variant = make_plan(candidate.schedule, fallback=False, shared=shared).variants[0]
        except ScheduleError as error:
            refusal = refusal or error
            continue
        serialised = any(warning.startswith("ptxas") for warning in variant.warnings)
        if not any(faults := (serialised, sum(launch.spilled_bytes for launch in variant.launches))):
            return candidate, seconds
        spilling.append((faults, candidate, seconds))
        spills[family] += 1
    if spilling:
        return min(spilling, key=lambda x: x[0])[1:]
    raise TuningError(f"No schedule of {ranking[0][0].schedule.operator.name} builds. The first refusal: {refusal}")
