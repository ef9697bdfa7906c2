"""Tune what the log lacks, check each kernel, and time it against its peer. Stop it at will: it resumes."""

import argparse
import json
import os
import statistics
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import import_module, metadata
from pathlib import Path
from typing import Any

import tilesched as ts
from benchmarks.export import add_selection, selected
from benchmarks.support.counts import is_memory_bound, operations_of, traffic_of
from benchmarks.support.data import fixed_inputs, is_scaled_attention
from benchmarks.support.faults import PeerFault, has_crashed
from benchmarks.support.kernels import checked_kernels, compiled, tune
from tilesched.autotune.log import now, versions
from tilesched.autotune.measure.runner import Runner
from tilesched.autotune.workloads import Workload
from tilesched.runtime import driver
from tilesched.runtime.atomic import write_atomically
from tilesched.runtime.bundle import Bundle

HERE = Path(__file__).parent


def measure(
    workload: Workload, kernel: ts.Kernel, evidence: str, options: argparse.Namespace, against: Bundle | None
) -> dict[str, Any]:
    from benchmarks.fp8_error import fp8_errors  # with PyTorch, which the builders do without
    from benchmarks.peers import bundled_peer, formula_of, peers_of, tolerance_of
    from benchmarks.race import race

    triton, tune_quack = workload.suite in options.triton, workload.suite in options.tune_quack
    peers = {} if options.only_against else peers_of(workload, triton, tune_quack, partial(compiled, log=options.log))
    if against is not None:
        peers |= bundled_peer(workload, against, second=not options.only_against)
    left_out = {name: "left out by --without" for name in peers if name.startswith(tuple(options.without))}
    peers = {name: peer for name, peer in peers.items() if name not in left_out}
    times = race(kernel, peers, fixed_inputs(workload), formula_of(workload), tolerance_of(workload))
    peer = min((name for name in times.peers if not peers[name].second), key=times.peers.__getitem__)
    return {
        "suite": workload.suite,
        "name": workload.name,
        "parameters": workload.parameters,
        "seconds": times.ours,
        "spacer_seconds": times.spacer,
        "peer": peer,
        "peer_seconds": times.peers[peer],
        "ratio": times.peers[peer] / times.ours,
        "baseline": peers[peer].baseline,
        "second_ratios": {name: time / times.ours for name, time in times.peers.items() if peers[name].second},
        "settings": times.peers,
        "skipped": times.skipped | left_out,
        "tflops": operations_of(workload) / times.ours / 1e12,
        "terabytes_a_second": traffic_of(workload) / times.ours / 1e12,
        "memory_bound": is_memory_bound(workload),
        **(fp8_errors(workload, kernel, "cuda") if is_scaled_attention(workload) else {}),
        "origin": kernel.origin,
        "choices": kernel.schedule.trace.choices,
        "evidence": evidence,
        "device": driver.current_device().name,
        "versions": versions() | peer_versions(),
        "time": now(),
    }


@cache
def peer_versions() -> dict[str, str]:
    wanted = ("torch", "triton", "nvidia-cublas", "nvidia-cudnn", "nvidia-cusparselt", "flash-attn-4", "quack-kernels")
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
            peer = f"{r['peer']}, as a baseline" if r.get("baseline") else r["peer"]
            lines.append(f"| {name} | {cells} | {peer}{_second_ratios(r)}{_errors(r)} |")
        mean = statistics.geometric_mean(r["ratio"] for r in own)
        lines.append(f"| **{suite}**, geometric mean | | | | **{mean:.3f}** |{_second_means(own)} |")
    return "\n".join(lines)


def _second_ratios(row: dict[str, Any]) -> str:
    return "".join(f"; {peer}: {ratio:.3f}" for peer, ratio in row.get("second_ratios", {}).items())


def _errors(row: dict[str, Any]) -> str:
    return f"; error {row['error']:.4f}, of the inputs alone {row['input_error']:.4f}" if "error" in row else ""


def _second_means(rows: list[dict[str, Any]]) -> str:
    """The geometric mean of each second peer, which says so if the peer missed some of the rows."""
    ratios: dict[str, list[float]] = {}
    for row in rows:
        for peer, ratio in row.get("second_ratios", {}).items():
            ratios.setdefault(peer, []).append(ratio)
    return ";".join(
        f" {peer}: **{statistics.geometric_mean(own):.3f}**"
        + (f" ({len(own)} of {len(rows)} rows)" if len(own) < len(rows) else "")
        for peer, own in ratios.items()
    )


def _is_tuned(row: dict[str, Any]) -> bool:
    return bool(row.get("origin", "measured") == "measured")


def _restart_without(peer: str) -> None:
    """Resume in a new process, since this one has lost the GPU's context."""
    print(f"A new process goes on without {peer}.", file=sys.stderr, flush=True)
    os.execv(sys.executable, [sys.executable, "-m", "benchmarks.run", *sys.argv[1:], "--without", peer])


def _results_of(workloads: Path) -> Path:
    return HERE / ("results.jsonl" if workloads.stem == "workloads" else f"{workloads.stem}.jsonl")


def _report(workload: Workload, error: Exception) -> None:
    print(f"{workload.name} failed: {type(error).__name__}: {error}", file=sys.stderr)


def _tuned(workloads: Sequence[Workload], options: argparse.Namespace) -> list[Workload]:
    """Tune the workloads that the log lacks. Returns those that did not fail."""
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
    add_selection(parser)
    parser.add_argument(
        "--results", type=Path, help="by default results.jsonl, or X.jsonl for X.csv; its rows are kept"
    )
    parser.add_argument("--again", action="store_true", help="time rows again that the results already have")
    parser.add_argument("--trials", type=int, default=64, help="with 0, what the log lacks is predicted, not tuned")
    parser.add_argument("--tune-more", action="store_true", help="tune up to --trials even where the log has a winner")
    parser.add_argument("--triton", nargs="+", default=[], metavar="SUITE", help="race Triton too; it tunes each row")
    parser.add_argument("--tune-quack", nargs="+", default=[], metavar="SUITE", help="let QuACK tune its matmuls")
    parser.add_argument(
        "--without", action="append", default=[], metavar="PEER", help="skip peers whose names so start"
    )
    parser.add_argument("--no-check", action="store_true", help="skip ts.check; the race still compares the results")
    parser.add_argument("--against", type=Path, metavar="BUNDLE", help="race the kernels of benchmarks.export too")
    parser.add_argument(
        "--only-against",
        action="store_true",
        help="race that bundle alone, without ts.check, and write no results unless --results is given",
    )
    options = parser.parse_args()
    if options.only_against and (options.triton or not options.against):
        parser.error("--only-against needs --against BUNDLE, and races no other peer.")
    if not options.triton:  # its pool takes longer to start than a few kernels to build
        os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")

    workloads, against = selected(options), ts.load(options.against) if options.against else None
    results = options.results or (None if options.only_against else _results_of(options.workloads))
    lines = results.read_text("utf-8-sig").split("\n") if results and results.exists() else []
    rows = {(row["device"], row["suite"], row["name"]): row for row in map(json.loads, filter(str.strip, lines))}
    device = driver.current_device().name

    def key(workload: Workload) -> tuple[str, str, str]:
        return device, workload.suite, workload.name

    def is_done(workload: Workload) -> bool:
        row = rows.get(key(workload))
        if row is None or (options.against and options.against.name not in row["settings"]):
            return False
        return row["parameters"] == workload.parameters and (_is_tuned(row) or not options.trials)

    left = [workload for workload in workloads if options.again or not is_done(workload)]
    ready = _tuned(left, options) if left and options.trials else left
    failures = len(left) - len(ready)
    check = not (options.only_against or options.no_check)
    kernels = checked_kernels(ready, options.log, check, partial(import_module, "benchmarks.peers"))
    for workload, checked in zip(ready, kernels, strict=True):
        try:
            row = rows[key(workload)] = measure(workload, *checked(), options, against)
        except Exception as error:  # one workload must not end the run
            failures += 1
            _report(workload, error)
            if isinstance(error, PeerFault):
                _restart_without(error.peer)
            if has_crashed():
                print("The GPU's context is lost. Run the remaining workloads with --suite.", file=sys.stderr)
                break
            continue
        choices = list(row["choices"].values())
        print(
            f"{workload.name}: {row['ratio']:.3f} {row['peer']}{_second_ratios(row)}{_errors(row)} {choices}",
            file=sys.stderr,
        )
        for peer, why in row["skipped"].items():
            print(f"  skipped {peer}: {why}", file=sys.stderr)
        if results:
            write_atomically(results, "".join(json.dumps(r) + "\n" for r in rows.values()).encode())
    print(table([rows[key(workload)] for workload in workloads if key(workload) in rows]))
    return min(failures, 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ts.TileschedError as failure:
        sys.exit(f"error: {failure}")
