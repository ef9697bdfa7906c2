"""Choose and build the schedules that `benchmarks.collect` measures. Build workers run these functions."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.tuner.kernels import Part, written_again
from tilesched.autotune.cost_model.analytic import estimate
from tilesched.autotune.cost_model.boosted import CostModel, Prior
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import Measurement
from tilesched.autotune.search.evolution import FIRST_EFFORT, Search
from tilesched.autotune.validate.reference import roundoff
from tilesched.codegen.build import make_plan
from tilesched.runtime.plan import Plan
from tilesched.schedule.schedule import Schedule

_PARENTS = 6


@dataclass(frozen=True)
class Batch:
    """How many schedules to take from each source."""

    by_model: int
    by_estimate: int
    mutants: int
    """Of the fastest measured or, in a first batch, of those that are predicted to be."""
    drawn: int


def counted(row: Measurement, candidate: Candidate) -> Measurement:
    """`row` with the choices and the features of `candidate`."""
    main = max(candidate.profiles, key=lambda profile: estimate(profile, candidate.schedule.target.device))
    beside = candidate.estimate - estimate(main, candidate.schedule.target.device)
    return replace(row, choices=json.dumps(dict(candidate.choices), separators=(",", ":")), profile=main, beside=beside)


def chosen(part: Part, batch: Batch, measured: Sequence[Measurement]) -> list[tuple[Measurement, list[Any]]]:
    """Schedules that `measured` lacks, each as a row without a time and as a trace."""
    search, times = Search(part.space(), len(measured)), dict[Candidate, float]()
    for row in measured:
        if candidate := search.admit(written_again(row, search.space)):
            search.taken.add(candidate.choices)
            times |= {candidate: row.seconds} if row.seconds else {}
    search.learn(times)
    found = search.propose(batch.by_model, FIRST_EFFORT)
    if (default := search.admit(search.space.realise({}))) and default.choices not in search.taken:
        search.taken.add(default.choices)
        found.append(default)
    parents = sorted(times, key=times.__getitem__)[:_PARENTS] or found
    search.model = CostModel(Prior(search.space.target.device))
    search.learn({})
    found += search.propose(batch.by_estimate, FIRST_EFFORT // 4) if batch.by_estimate else []
    found += search.mutants(parents, batch.mutants) + search.draw(batch.drawn)
    row = Measurement(part.name, part.problem.target, "", "", None)
    return [(counted(row, candidate), candidate.schedule.trace.to_json()) for candidate in found]


def built(part: Part, trace: list[Any]) -> tuple[Plan, float]:
    """A trace's plan, and the roundoff to check it with."""
    schedule = Schedule(part.problem.operator, part.problem.target).replay(trace)
    return make_plan(schedule, fallback=False), roundoff(part.problem.operator.program, schedule.program)
