"""Measure the cost model's training data, and the sweeps on which it is judged.

Stop it at will: it resumes with the batches that it has not finished.
"""

import argparse
import statistics
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from queue import Queue

from benchmarks.tuner import SWEEPS, WORKLOADS
from benchmarks.tuner.batches import Batch, built, chosen, counted
from benchmarks.tuner.kernels import Part, parts_of, workload_of, written_again
from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.dataset import SHIPPED, Measurement, read_table, write_table
from tilesched.autotune.measure.build_pool import Builders
from tilesched.autotune.measure.fork_server import DEADLINE
from tilesched.autotune.measure.runner import Runner
from tilesched.autotune.search.space import Space
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.errors import TileschedError
from tilesched.runtime.plan import Plan
from tilesched.schedule.targets import resolve_target

PLANS = {
    "training": (Batch(12, 8, 10, 4),),
    "held-out": (Batch(40, 36, 24, 40), Batch(20, 0, 10, 0), Batch(20, 0, 10, 0)),
}
_ANCHORS = 3
_ROUNDS, _ROUND_SECONDS = 5, 0.0025
_FEWEST_REPLAYS = 160  # with fewer, the clock's drop to the power limit may fall among the medians
_RUNNERS = 4  # one has the GPU, while the others compute their references


def measure(
    part: Part, batch: Batch, earlier: Sequence[Measurement], builders: Builders, idle: Queue[Runner]
) -> list[Measurement]:
    """Check a batch of schedules, and time them interleaved.

    The fastest of `earlier` are timed with them. That puts all of a kernel's rows on one scale, whatever the clocks.
    """
    proposed = builders.begin(DEADLINE, chosen, part, batch, earlier).result()
    fastest, space = sorted((x for x in earlier if x.seconds), key=lambda x: x.seconds or 0)[:_ANCHORS], part.space()
    anchors = [(row, x.schedule.trace.to_json()) for row in fastest if proposed and (x := written_again(row, space))]
    builds = [(row, builders.begin(DEADLINE, built, part, trace)) for row, trace in anchors + proposed]
    failures = [future.exception() for _, future in builds]
    rows, passed, runner = list[Measurement](), list[tuple[Measurement, Plan]](), idle.get()
    try:
        for (row, future), failure in zip(builds, failures, strict=True):
            if error := failure or runner.check(part.problem, *future.result()).error:
                print(f"{part.name} {row.choices}: {error}"[:400], file=sys.stderr)
                rows += [] if row.seconds else [row]
            else:
                passed.append((row, future.result()[0]))
        rounds = max(_ROUNDS, _FEWEST_REPLAYS // max(len(passed), 1))
        times = runner.time(part.problem, [plan for _, plan in passed], rounds, _ROUND_SECONDS) if passed else []
    finally:
        idle.put(runner)
    if times is None:
        raise TileschedError("its schedules could not be timed")
    timed = list(zip(passed, times, strict=True))
    scale = statistics.median([row.seconds / seconds for (row, _), seconds in timed if row.seconds] or [1])
    for (row, plan), seconds in timed:
        if not row.seconds:
            rows.append(replace(row, seconds=seconds * scale, flawed=any(plan.variants[0].flaws)))
    return [replace(row, device=runner.device.name) for row in rows]


def collect(workloads: Sequence[Workload], batches: int | None) -> None:
    target, tables = resolve_target(None), {path: read_table(path) for path in (SHIPPED, SWEEPS)}
    builders, idle = Builders(target.name), Queue[Runner]()
    gpu, writing = threading.Lock(), threading.Lock()

    def finish(workload: Workload, part: Part) -> None:
        path = SHIPPED if workload.suite == "training" else SWEEPS
        own = [row for row in tables[path] if (row.workload, row.target) == (part.name, target.name)]
        for number in range(max((row.batch + 1 for row in own), default=0), len(PLANS[workload.suite][:batches])):
            start = time.monotonic()
            rows = [replace(x, batch=number) for x in measure(part, PLANS[workload.suite][number], own, builders, idle)]
            with writing:
                own, tables[path] = own + rows, sorted(tables[path] + rows, key=lambda row: (row.target, row.workload))
                write_table(path, tables[path], with_profiles=path is SHIPPED)
            if not rows:
                return
            print(f"{part.name}: {len(rows)} schedules in {time.monotonic() - start:.0f} s", flush=True)

    with ExitStack() as stack:
        stack.callback(builders.close)
        for _ in range(_RUNNERS):
            idle.put(stack.enter_context(Runner(builders=builders, gpu=gpu)))
        stack.callback((threads := ThreadPoolExecutor(2 * _RUNNERS)).shutdown, wait=False, cancel_futures=True)
        begun = [(x.name, threads.submit(finish, w, x)) for w in workloads for x in parts_of(w, target)]
        if failures := [f"{name}: {error!r}" for name, future in begun if (error := future.exception())]:
            raise SystemExit("\n".join(failures))


def recounted(rows: list[Measurement], workloads: list[Workload]) -> Iterator[Measurement]:
    spaces: dict[tuple[str, str], Space] = {}
    declared = {workload.name: workload for workload in workloads}
    for row in rows:
        if (key := (row.workload, row.target)) not in spaces:
            parts = parts_of(declared[workload_of(row)], find_target(row.target))
            spaces = {(part.name, row.target): part.space() for part in parts}
        if key in spaces and (candidate := written_again(row, spaces[key])):
            yield counted(row, candidate)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these workloads")
    parser.add_argument("--suite", choices=PLANS, action="append")
    parser.add_argument("--batches", type=int, help="stop each kernel's sweep after so many")
    parser.add_argument(
        "--recount", action="store_true", help="only count the shipped rows' features again; needs no GPU"
    )
    options, workloads = parser.parse_args(), read_workloads(WORKLOADS)
    if options.recount:
        write_table(SHIPPED, list(recounted(read_table(SHIPPED), workloads)), with_profiles=True)
    else:
        suites, names = options.suite or PLANS, options.names
        collect([w for w in workloads if w.suite in suites and w.name in (names or [w.name])], options.batches)


if __name__ == "__main__":
    main()
