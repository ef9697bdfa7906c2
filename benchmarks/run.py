"""Tune what the log lacks, check each kernel, and time it against its peer. Stop it at will: it resumes."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import tilesched as ts
from benchmarks.counts import is_memory_bound, operations_of, traffic_of
from benchmarks.data import fixed_inputs
from benchmarks.kernels import checked_kernels, tune
from tilesched.autotune.log import now, versions
from tilesched.autotune.trials import Runner
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.runtime import driver

HERE = Path(__file__).parent


def measure(workload: Workload, kernel: ts.Kernel, evidence: str, triton: bool = False) -> dict[str, Any]:
    from benchmarks.peers import formula_of, peers_of  # with PyTorch, which the building processes do without
    from benchmarks.race import race

    times = race(kernel, peers := peers_of(workload, triton), fixed_inputs(workload), formula_of(workload))
    peer = min((name for name in times.peers if not peers[name].second), key=times.peers.__getitem__)
    return {
        "suite": workload.suite,
        "name": workload.name,
        "parameters": workload.parameters,
        "seconds": times.ours,
        "peer": peer,
        "peer_seconds": times.peers[peer],
        "ratio": times.peers[peer] / times.ours,
        "baseline": peers[peer].baseline,
        "second_ratios": {name: time / times.ours for name, time in times.peers.items() if peers[name].second},
        "settings": times.peers,
        "skipped": times.skipped,
        "tflops": operations_of(workload) / times.ours / 1e12,
        "terabytes_a_second": traffic_of(workload) / times.ours / 1e12,
        "memory_bound": is_memory_bound(workload),
        "origin": kernel.origin,
        "choices": kernel.schedule.trace.choices,
        "evidence": evidence,
        "device": driver.current_device().name,
        "versions": versions() | _peer_versions(),
        "time": now(),
    }


def _peer_versions() -> dict[str, str]:
    wanted = ("torch", "triton", "nvidia-cublas", "nvidia-cudnn", "nvidia-cusparselt")
    return {
        d.name: d.version
        for d in sorted(metadata.distributions(), key=lambda d: d.name)
        if d.name.split("-cu1")[0] in wanted
    }


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Workload | Ours, us | TFLOP/s | Peer, us | Peer over ours | Peer |", "|---|--:|--:|--:|--:|---|"]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        own = [row for row in rows if row["suite"] == suite]
        for r in own:
            name = r["name"] if _is_tuned(r) else f"{r['name']} (not tuned)"
            in_bytes = r.get("memory_bound") or not r["tflops"]
            rate = f"{r['terabytes_a_second']:.2f} TB/s" if in_bytes else f"{r['tflops']:.0f}"
            cells = f"{r['seconds'] * 1e6:.1f} | {rate} | {r['peer_seconds'] * 1e6:.1f} | {r['ratio']:.3f}"
            seconds = "".join(f"; {peer}: {ratio:.3f}" for peer, ratio in r.get("second_ratios", {}).items())
            lines.append(f"| {name} | {cells} | {r['peer']}{', as a baseline' * bool(r.get('baseline'))}{seconds} |")
        mean = statistics.geometric_mean(r["ratio"] for r in own)
        lines.append(f"| **{suite}**, geometric mean | | | | **{mean:.3f}** | |")
    return "\n".join(lines)


def _is_tuned(row: dict[str, Any]) -> bool:
    return bool(row.get("origin", "measured") == "measured")


def _has_crashed() -> bool:
    """After a fault in a kernel, every later call in this process fails."""
    try:
        driver.synchronize(driver.current_device().ordinal)
    except ts.DeviceError:
        return True
    return False


def _report(workload: Workload, error: Exception) -> None:
    print(f"{workload.name} failed: {type(error).__name__}: {error}", file=sys.stderr)


def _tuned(workloads: Sequence[Workload], options: argparse.Namespace) -> list[Workload]:
    """Those that the log then has."""
    done = []
    with Runner() as runner:
        for workload in workloads:
            try:
                tune(workload, runner, options.log, options.trials, options.tune_more)
                done.append(workload)
            except ts.TileschedError as error:
                _report(workload, error)
    return done


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads.csv")
    parser.add_argument("--suite", action="append", help="only this suite, or this workload; may be repeated")
    parser.add_argument("--log", type=Path, default=HERE / "tuning.jsonl")
    parser.add_argument("--results", type=Path, default=HERE / "results.jsonl", help="rows already here are kept")
    parser.add_argument("--again", action="store_true", help="time rows again that the results already have")
    parser.add_argument("--trials", type=int, default=64, help="with 0, what the log lacks is predicted, not tuned")
    parser.add_argument("--tune-more", action="store_true", help="tune up to --trials even where the log has a winner")
    parser.add_argument("--triton", nargs="+", default=[], metavar="SUITE", help="race Triton too; it tunes each row")
    options = parser.parse_args()
    if not options.triton:  # its pool takes longer to start than a few kernels to build
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    workloads = [
        w for w in read_workloads(options.workloads) if not options.suite or {w.suite, w.name} & {*options.suite}
    ]
    if not workloads:
        raise ts.ArgumentError(f"{options.workloads} has no workload or suite called {', '.join(options.suite or ())}.")
    lines = options.results.read_text("utf-8-sig").split("\n") if options.results.exists() else []
    rows = {(row["device"], row["suite"], row["name"]): row for row in map(json.loads, filter(str.strip, lines))}
    device = driver.current_device().name

    def key(workload: Workload) -> tuple[str, str, str]:
        return device, workload.suite, workload.name

    def is_done(workload: Workload) -> bool:
        row = rows.get(key(workload))
        return row is not None and row["parameters"] == workload.parameters and (_is_tuned(row) or not options.trials)

    left = [workload for workload in workloads if options.again or not is_done(workload)]
    ready = _tuned(left, options) if left and options.trials else left
    failures = len(left) - len(ready)
    for workload, checked in zip(ready, checked_kernels(ready, options.log), strict=True):
        try:
            row = rows[key(workload)] = measure(workload, *checked(), workload.suite in options.triton)
        except Exception as error:  # one workload must not end the run
            failures += 1
            _report(workload, error)
            if _has_crashed():
                print("The GPU's context is lost. Run the remaining workloads with --suite.", file=sys.stderr)
                break
            continue
        print(f"{workload.name}: {row['ratio']:.3f} {row['peer']} {list(row['choices'].values())}", file=sys.stderr)
        for peer, why in row["skipped"].items():
            print(f"  skipped {peer}: {why}", file=sys.stderr)
        draft = options.results.with_suffix(".draft")
        draft.write_text("".join(json.dumps(r) + "\n" for r in rows.values()))
        draft.replace(options.results)
    print(table([rows[key(workload)] for workload in workloads if key(workload) in rows]))
    return min(failures, 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ts.TileschedError as failure:
        sys.exit(f"error: {failure}")
