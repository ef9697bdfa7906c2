"""Measure the cost model's training data, and the sweeps on which it is judged.

Stop it at will: it resumes with the first kernel that it has not finished.
"""

import argparse
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from benchmarks.tuner import SWEEPS, WORKLOADS
from benchmarks.tuner.kernels import Part, parts_of, workload_of, written_again
from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.analytic import estimate
from tilesched.autotune.cost_model.boosted import CostModel, Prior
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import SHIPPED, Measurement, read_table, write_table
from tilesched.autotune.measure.runner import Runner
from tilesched.autotune.search.evolution import Search
from tilesched.autotune.search.space import Space
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.schedule.targets import resolve_target

# By suite: the candidates that the model picks, those drawn at random, and batches around the best measured.
PLANS = {"training": (44, 16, 0), "validation": (88, 64, 2), "held-out": (88, 64, 2)}
_BATCH, _EFFORT = 30, 5000


def first_candidates(part: Part, suite: str, rows: list[Measurement], runner: Runner) -> tuple[Search, list[Candidate]]:
    """The first batch. For a training workload the model learns from earlier rows; for a sweep it does not."""
    space, (picked, drawn, _) = part.space(), PLANS[suite]
    prior = Prior(space.target.device, [row for row in rows if row.target == space.target.name and suite == "training"])
    search = Search(space, model=CostModel(prior))
    candidates = search.propose(picked, _EFFORT) + search.draw(drawn)
    for candidate in candidates:
        runner.builders.submit(candidate.schedule)  # into the cache, while the GPU is busy with the kernel before
    return search, candidates


def measure(part: Part, suite: str, search: Search, batch: list[Candidate], runner: Runner) -> Iterator[Measurement]:
    times: dict[Candidate, float] = {}
    for number in range(PLANS[suite][2] + 1):
        if number:
            search.learn(times)
            batch = search.propose(_BATCH, _EFFORT // 2, sorted(times, key=times.__getitem__)[:4])
        for n, outcome in runner.run(part.problem, [candidate.schedule for candidate in batch]):
            if outcome.seconds:
                times[batch[n]] = outcome.seconds
            else:
                print(f"{part.name}: {outcome.status}: {outcome.error}"[:200], file=sys.stderr)
            row = Measurement(part.name, part.problem.target, runner.device.name, "", outcome.seconds, spaced=True)
            yield _counted(row, batch[n])


def _counted(row: Measurement, candidate: Candidate) -> Measurement:
    main = max(candidate.profiles, key=lambda profile: estimate(profile, candidate.schedule.target.device))
    beside = candidate.estimate - estimate(main, candidate.schedule.target.device)
    return replace(row, choices=json.dumps(dict(candidate.choices), separators=(",", ":")), profile=main, beside=beside)


def recounted(rows: list[Measurement], workloads: list[Workload]) -> Iterator[Measurement]:
    spaces: dict[tuple[str, str], Space] = {}
    declared = {workload.name: workload for workload in workloads}
    for row in rows:
        if (key := (row.workload, row.target)) not in spaces:
            parts = parts_of(declared[workload_of(row)], find_target(row.target))
            spaces = {(part.name, row.target): part.space() for part in parts}
        if key in spaces and (candidate := written_again(row, spaces[key])):
            yield _counted(row, candidate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these workloads")
    parser.add_argument("--suite", choices=PLANS, action="append")
    parser.add_argument(
        "--recount", action="store_true", help="only count the shipped rows' features again; needs no GPU"
    )
    options, workloads = parser.parse_args(), read_workloads(WORKLOADS)
    if options.recount:
        write_table(SHIPPED, list(recounted(read_table(SHIPPED), workloads)), with_profiles=True)
        return
    target, tables = resolve_target(None), {path: read_table(path) for path in (SHIPPED, SWEEPS)}
    done = {row.workload for rows in tables.values() for row in rows if row.target == target.name}
    chosen = (w for w in workloads if w.suite in (options.suite or PLANS) and w.name in (options.names or [w.name]))
    left = ((part, w.suite) for w in chosen if w.name not in done for part in parts_of(w, target))
    left = ((part, suite) for part, suite in left if part.name not in done)
    with Runner() as runner, ThreadPoolExecutor(1) as ahead:

        def begin_next() -> tuple[Part, str, Search, list[Candidate]] | None:
            return (found := next(left, None)) and (*found, *first_candidates(*found, tables[SHIPPED][:], runner))

        coming = ahead.submit(begin_next)
        while begun := coming.result():
            start, coming, (part, suite, *_) = time.monotonic(), ahead.submit(begin_next), begun
            path = SHIPPED if suite == "training" else SWEEPS
            tables[path] += (rows := list(measure(*begun, runner)))
            write_table(path, tables[path], with_profiles=path is SHIPPED)
            print(f"{part.name}: {len(rows)} schedules in {time.monotonic() - start:.0f} s", flush=True)


if __name__ == "__main__":
    main()
