"""Race the passes of a list of workloads against their fastest peers. It resumes."""

import argparse
import json
import statistics
import sys
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import tilesched as ts
from benchmarks.backward.measure import measure
from benchmarks.export import BUILDERS, add_selection, bundle_name, selected
from benchmarks.race import ROUNDS
from benchmarks.run import peer_versions
from tilesched.autodiff.vjp import is_differentiable
from tilesched.autotune.log import now, versions
from tilesched.autotune.workloads import Workload
from tilesched.runtime import driver
from tilesched.runtime.atomic import write_atomically

Row = dict[str, Any]


@dataclass(frozen=True)
class Benchmark:
    folder: Path
    """It has the workloads, and gets the results."""
    gradients_wanted: Callable[[Workload], list[str]]
    """The inputs to differentiate by. Without any, only the operator itself is built."""
    measure: Callable[[Workload, Sequence[ts.Kernel], int], Row]


def _float_inputs(workload: Workload) -> list[str]:
    """Attention's slopes are constants, as its peers have them."""
    inputs = [x.name for x in workload.declare().signature.inputs if is_differentiable(x)]
    return ["Q", "K", "V"] if workload.operator == "attention" else inputs


BACKWARD = Benchmark(Path(__file__).parent, _float_inputs, measure)


def build(workload: Workload, benchmark: Benchmark, log: Path) -> list[ts.Kernel]:
    operator, wrt = workload.declare(), benchmark.gradients_wanted(workload)
    return [ts.compile(x, None, log if log.exists() else None) for x in (ts.vjp(operator, wrt) if wrt else [operator])]


def row_of(workload: Workload, benchmark: Benchmark, kernels: Sequence[ts.Kernel]) -> Row:
    row = {"suite": workload.suite, "name": workload.name, "parameters": workload.parameters}
    row |= benchmark.measure(workload, kernels, ROUNDS)
    return row | {"device": driver.current_device().name, "versions": versions() | peer_versions(), "time": now()}


def table(rows: Sequence[Row]) -> str:
    lines = ["| Workload | Ours, us | TFLOP/s | Ratio | Peer | Other peers |", "|---|--:|--:|--:|---|---|"]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        ratios = []
        for row in (row for row in rows if row["suite"] == suite):
            peers = {name: time / row["seconds"] for name, time in row["peers"].items()}
            ratios.append(peers.pop(row["peer"]))
            rate = f"{row['tflops']:.0f}" if row["tflops"] else ""
            others = "; ".join(f"{name}: {ratio:.3f}" for name, ratio in peers.items())
            cells = row["name"], f"{row['seconds'] * 1e6:.1f}", rate, f"{ratios[-1]:.3f}", row["peer"], others
            lines.append(f"| {' | '.join(cells)} |")
        lines.append(f"| **{suite}**, geometric mean | | | **{statistics.geometric_mean(ratios):.3f}** | | |")
    return "\n".join(lines)


def main(arguments: Sequence[str], benchmark: Benchmark = BACKWARD) -> int:
    folder = benchmark.folder
    parser = argparse.ArgumentParser(f"python -m benchmarks.{folder.name}", description=__doc__)
    add_selection(parser)
    parser.set_defaults(workloads=folder / "workloads.csv", log=folder / "tuning.jsonl")
    parser.add_argument("--results", type=Path, default=folder / "results.jsonl", help="rows already here are kept")
    parser.add_argument("--again", action="store_true", help="race again the rows that the results have")
    options = parser.parse_args(arguments)
    workloads, device = selected(options), driver.current_device().name
    lines = options.results.read_text("utf-8-sig").split("\n") if options.results.exists() else []
    rows = {(x["device"], f"{x['suite']}/{x['name']}"): x for x in map(json.loads, filter(str.strip, lines))}
    left = [x for x in workloads if options.again or (device, bundle_name(x)) not in rows]
    with ProcessPoolExecutor(BUILDERS, get_context("spawn")) as pool:
        built = list(pool.map(partial(build, benchmark=benchmark, log=options.log), left))
    failed = []
    for workload, kernels in zip(left, built, strict=True):
        try:
            row = rows[device, bundle_name(workload)] = row_of(workload, benchmark, kernels)
        except ts.TileschedError as error:  # one workload must not end the run
            print(f"{bundle_name(workload)} failed: {error}", file=sys.stderr)
            failed.append(workload)
            continue
        for peer, why in row["skipped"].items():
            print(f"{workload.name}: skipped {peer}: {why}", file=sys.stderr)
        write_atomically(options.results, "".join(json.dumps(x) + "\n" for x in rows.values()).encode())
    print(table([rows[device, bundle_name(x)] for x in workloads if x not in failed]))
    return int(bool(failed))
