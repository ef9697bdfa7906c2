"""How near the tuner comes to the best of a sweep, on workloads that the shipped measurements lack. Needs the GPU."""

import argparse
import statistics

import numpy as np

import tilesched as ts
from benchmarks.tuner import SWEEPS, WORKLOADS
from benchmarks.tuner.kernels import Part, parts_of, written_again
from tilesched.autotune.api.predict import predict
from tilesched.autotune.cost_model.dataset import Measurement, read_table
from tilesched.autotune.measure.runner import Runner
from tilesched.autotune.workloads import read_workloads
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.targets import resolve_target

RIVALS = 8
_ROUNDS, _ROUND_SECONDS = 31, 0.01


def rivals_of(part: Part, sweep: list[Measurement]) -> list[Schedule]:
    """The sweep's fastest schedules."""
    space, fastest = part.space(), sorted((row for row in sweep if row.seconds), key=lambda x: x.seconds or 0)[:RIVALS]
    rivals = [candidate.schedule for row in fastest if (candidate := written_again(row, space))]
    if not rivals or len(rivals) < len(fastest):
        raise SystemExit(f"The rules no longer write the sweep's best of {part.name}. Collect it again.")
    return rivals


def judge(part: Part, sweep: list[Measurement], trials: int, runner: Runner) -> list[float]:
    """The times of the untuned schedule, the tuned one and the sweep's best, from rounds that have chosen nothing."""
    operator, target = part.problem.operator, resolve_target(part.problem.target)
    untuned = predict(operator, target, None, {})[0].schedule
    tuned = ts.tune(operator, target, trials, None, runner=runner, inputs=part.problem.inputs or None).schedule
    if heats := runner.compare(part.problem, rivals := rivals_of(part, sweep)):
        three = untuned, tuned, rivals[int(np.argmin(heats))]
        plans = {str(schedule.trace.choices): runner.build(schedule) for schedule in three}
        if times := runner.time(part.problem, [*plans.values()], _ROUNDS, _ROUND_SECONDS):
            return [times[[*plans].index(str(schedule.trace.choices))] for schedule in three]
    raise SystemExit(f"The schedules of {part.name} could not be timed.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help="only these workloads")
    parser.add_argument("--trials", type=int, default=16, help="for each distinct kernel")
    options, target, rows = parser.parse_args(), resolve_target(None), []
    chosen = [w for w in read_workloads(WORKLOADS) if w.suite == "held-out" and w.name in (options.names or [w.name])]
    parts = {workload.name: parts_of(workload, target) for workload in chosen}
    table = [row for row in read_table(SWEEPS) if row.target == target.name]
    sweeps = {x.name: [row for row in table if row.workload == x.name] for own in parts.values() for x in own}
    if not sweeps or not all(sweeps.values()):
        raise SystemExit("Some sweeps are missing. Run: python -m benchmarks.collect --suite held-out")
    print(f"| Workload | Kernels | No trials | {options.trials} trials | Tuned time over untuned |")
    with Runner() as runner:
        for name, own in parts.items():
            times = [judge(part, sweeps[part.name], options.trials, runner) for part in own]
            untuned, tuned, best = np.array([part.count for part in own]) @ np.array(times)
            rows.append(row := (best / untuned, best / tuned, tuned / untuned))
            print("| {} | {} | {:.3f} | {:.3f} | {:.3f} |".format(name, len(own), *row), flush=True)
    means = map(statistics.geometric_mean, zip(*rows, strict=True))
    print("| Geometric mean | | {:.3f} | {:.3f} | {:.3f} |".format(*means))
