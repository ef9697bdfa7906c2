"""Replay measurements as searches, to see what each part of the cost model adds. Needs no GPU."""

import random
import statistics
from collections.abc import Callable, Sequence
from itertools import groupby

import numpy as np

from benchmarks.tuner import SWEEPS, WORKLOADS
from benchmarks.tuner.kernels import parts_of, workload_of, written_again
from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.boosted import CostModel, Prior, prior_of
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import Measurement, read_table, shipped
from tilesched.autotune.workloads import Workload, read_workloads

TARGET = find_target("sm_90a")
TRIALS, BATCH, SHUFFLES = (1, 2, 4, 8, 16, 32, 64), 16, 200
FOLDS, FEWEST_KERNELS = 5, 6
Sweep = dict[Candidate, float]


def sweeps_of(workload: Workload) -> list[Sweep]:
    """For each of its kernels that has been swept, the measured time of each candidate. A failure gets 1e9 seconds."""
    rows, sweeps = [row for row in read_table(SWEEPS) if workload_of(row) == workload.name], []
    for part in parts_of(workload, TARGET) if rows else ():
        space, own = part.space(), (row for row in rows if row.workload == part.name)
        sweeps.append({candidate: row.seconds or 1e9 for row in own if (candidate := written_again(row, space))})
    return [sweep for sweep in sweeps if sweep]


def at_random(sweep: Sweep) -> list[list[Candidate]]:
    return [random.Random(seed).sample(list(sweep), len(sweep)) for seed in range(SHUFFLES)]


def by_estimate(sweep: Sweep) -> list[list[Candidate]]:
    return [sorted(sweep, key=lambda candidate: candidate.estimate)]


def by_model(sweep: Sweep) -> list[list[Candidate]]:
    """The cost model's order. The model is refitted after each batch, as in tuning."""
    model, order = CostModel(prior_of(next(iter(sweep)).schedule.target)), list[Candidate]()
    while len(order) < min(max(TRIALS), len(sweep)):
        model.fit({candidate: sweep[candidate] for candidate in order if sweep[candidate] < 1e9})
        left = [candidate for candidate in sweep if candidate not in order]
        predicted = dict(zip(left, model.predict(left), strict=True))
        order += sorted(left, key=predicted.__getitem__)[:BATCH]
    return [order]


def curve(sweeps: list[Sweep], search: Callable[[Sweep], list[list[Candidate]]]) -> list[float]:
    """For each number of trials: the sweep's best time over the best so far, as a geometric mean."""
    runs = [[sweep[c] / min(sweep.values()) for c in order] for sweep in sweeps for order in search(sweep)]
    return [statistics.geometric_mean(1 / min(run[:count]) for run in runs) for count in TRIALS]


def first_choices(prior: Prior, rows: Sequence[Measurement]) -> list[float]:
    """For each kernel of `rows`: its best time over that of the row which `prior` ranks first, if both are sound."""
    shares = []
    for _, group in groupby((row for row in rows if not row.flawed), lambda row: row.workload):
        own = list(group)
        predicted = prior.predict([[row.profile] for row in own if row.profile]) + [row.beside for row in own]
        times = [row.seconds or 1e9 for row in own]
        shares.append(min(times) / times[int(np.argmin(predicted))])
    return shares


def unseen_shapes(rows: Sequence[Measurement]) -> tuple[list[float], list[float]]:
    """The first choices of the estimate and of trees that have not seen the workload, by cross-validation."""
    folds = {name: n % FOLDS for n, name in enumerate(dict.fromkeys(map(workload_of, rows)))}
    shares = list[float]()
    for fold in range(FOLDS):
        own, others = ([row for row in rows if (folds[workload_of(row)] == fold) is x] for x in (True, False))
        shares += first_choices(Prior(TARGET.device, others), own)
    return first_choices(Prior(TARGET.device), rows), shares


def _print_shares(title: str, shares: Sequence[list[float]]) -> None:
    cells = (f"{statistics.geometric_mean(x):.3f} | {min(x):.3f}" for x in shares)
    print(f"| {title} | {len(shares[0])} |", " | ".join(cells), "|")


def print_unseen_kinds(workloads: list[Workload]) -> None:
    """Train without each operator that has several kernels, and choose among its measurements."""
    kinds = {w.name: " ".join([w.operator.rpartition(":")[2], w.parameters.get("of", "")]).strip() for w in workloads}
    rows = shipped(TARGET.name)
    print("| Left out | Kernels | Analytic estimate | Its worst | With XGBoost | Its worst |")
    _print_shares("A fifth of the workloads", unseen_shapes(rows))
    for kind in dict.fromkeys(kinds.values()):
        own, others = ([row for row in rows if (kinds[workload_of(row)] == kind) is x] for x in (True, False))
        if len({row.workload for row in own}) >= FEWEST_KERNELS:
            _print_shares(kind, [first_choices(Prior(TARGET.device, known), own) for known in ((), others)])


def main() -> None:
    workloads = read_workloads(WORKLOADS)
    if sweeps := [sweep for workload in workloads if workload.suite == "held-out" for sweep in sweeps_of(workload)]:
        print("| Trials |", " | ".join(map(str, TRIALS)), "|")
        for title, way in {"Random": at_random, "Analytic estimate": by_estimate, "With XGBoost": by_model}.items():
            print(f"| {title} |", " | ".join(f"{ratio:.3f}" for ratio in curve(sweeps, way)), "|")
    print_unseen_kinds(workloads)


if __name__ == "__main__":
    main()
