"""Choose a schedule by the cost model alone, among the rule's and those logged for similar workloads."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice

from tilesched.arch.target import Target
from tilesched.autotune.cost_model.boosted import CostModel, Sample, prior_of
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.log.query import Point, Trial, best_first, neighbours
from tilesched.autotune.search.evolution import Search
from tilesched.autotune.search.space import Rule, Space, open_choices
from tilesched.autotune.search.untuned import Flaws, Ranked, first_sound, ranking_of
from tilesched.codegen.build import make_plan
from tilesched.errors import ScheduleError, TuningError
from tilesched.frontend.operator import Operator
from tilesched.schedule.schedule import Schedule

_NEIGHBOURS, _EACH = 3, 3
_TRANSFER_MARGIN = 1.05  # a schedule that has won a measurement is taken even if it looks this much slower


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
    if not (ranking := ranking_of(search)):
        raise TuningError(f"No schedule of {operator.name} builds. The first refusal: {search.space.refusal}")
    return ranking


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
    refusals = []

    def flaws_of(candidate: Candidate) -> Flaws | None:
        try:
            return make_plan(candidate.schedule, fallback=False, shared=shared).variants[0].flaws
        except ScheduleError as error:
            refusals.append(error)
            return None

    if found := first_sound(ranking, flaws_of):
        return found
    name = ranking[0][0].schedule.operator.name
    raise TuningError(f"No schedule of {name} builds. The first refusal: {refusals[0]}")
