"""Tune what the log lacks, check each kernel, and time it against its peer. Stop it at will: it resumes."""

import argparse
import json
import statistics
import sys
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

import tilesched as ts
from benchmarks.peers import Peer, fixed_inputs, operations_of, peers_of
from tilesched.autotune.harness import copies_to_rotate
from tilesched.autotune.log import now, open_log, versions
from tilesched.autotune.trials import Runner
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.runtime import driver
from tilesched.runtime.timing import Stopwatch, Work

HERE = Path(__file__).parent
ROUNDS, ROUND_SECONDS = 31, 0.015
_AGREEMENT = 0.02  # in norm; ts.check has already compared with float64, so this shows that the peer does the same job


def _tensors(tensors: Sequence[Any], fixed: dict[str, Any]) -> list[Any]:
    return [
        fixed[t.name] if t.name in fixed else torch.randn(t.shape_at({}), device="cuda", dtype=getattr(torch, t.dtype))
        for t in tensors
    ]


def race(kernel: ts.Kernel, peers: dict[str, Peer], fixed: dict[str, Any] | None = None) -> dict[str, float]:
    """Seconds a call of the kernel ("tilesched") and of each peer, on the same rotating sets of normal data.

    The inputs that `fixed` names are the same in every set.
    """
    signature = kernel.plan.signature

    def new_set() -> tuple[list[Any], Any]:
        return _tensors(signature.inputs, fixed or {}), _tensors(signature.outputs, {})[0]

    sets = [new_set()]
    count = copies_to_rotate(sum(tensor.nbytes for tensor in (*sets[0][0], sets[0][1])))
    sets += [new_set() for _ in range(count - 1)]
    ours = kernel(*sets[0][0]).float()
    for name, peer in peers.items():
        try:
            theirs = peer(*sets[0]).float()
        except RuntimeError as error:  # a peer that refuses one workload must not end the run
            raise ts.TileschedError(f"{name} cannot run it: {error}") from error
        if not (gap := float((theirs - ours).norm() / ours.norm())) < _AGREEMENT:
            raise ts.CheckError(f"{kernel.name} and {name} differ by {gap:.3g} in norm.")

    def work(peer: Peer) -> Work:
        def enqueue(number: int, stream: int) -> None:
            with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
                peer(*sets[number % count])

        return enqueue

    entrants: dict[str, Peer] = {"tilesched": lambda inputs, out: kernel(*inputs, out=out), **peers}
    times = Stopwatch().compare([work(entrant) for entrant in entrants.values()], ROUNDS, ROUND_SECONDS)
    return dict(zip(entrants, times, strict=True))


def measure(workload: Workload, log: Path, trials: int, more: bool, runner: Runner) -> dict[str, Any]:
    operator, peers = workload.declare(), peers_of(workload)
    logged = [r for r in open_log(log) if r.operator.key == operator.key and r.device == runner.device.name]
    if more or not any(record.final for record in logged):
        ts.tune(operator, trials=trials, log=log, runner=runner)
    kernel = ts.compile(operator, log=log)
    verdict = ts.check(kernel)
    times = race(kernel, peers, fixed_inputs(workload))
    ours, peer = times.pop("tilesched"), min(times, key=times.__getitem__)
    return {
        "suite": workload.suite,
        "name": workload.name,
        "parameters": workload.parameters,
        "seconds": ours,
        "peer": peer,
        "peer_seconds": times[peer],
        "ratio": times[peer] / ours,
        "tflops": operations_of(workload) / ours / 1e12,
        "choices": kernel.schedule.trace.choices,
        "evidence": verdict.evidence,
        "device": runner.device.name,
        "versions": versions() | _peer_versions(),
        "time": now(),
    }


def _peer_versions() -> dict[str, str]:
    wanted = ("torch", "triton", "nvidia-cublas", "nvidia-cudnn")
    return {
        d.name: d.version
        for d in sorted(metadata.distributions(), key=lambda d: d.name)
        if d.name.split("-cu1")[0] in wanted
    }


def table(rows: list[dict[str, Any]]) -> str:
    lines = ["| Workload | Ours, us | TFLOP/s | Peer, us | Peer over ours |", "|---|--:|--:|--:|--:|"]
    for suite in dict.fromkeys(row["suite"] for row in rows):
        own = [row for row in rows if row["suite"] == suite]
        for r in own:
            cells = f"{r['seconds'] * 1e6:.1f} | {r['tflops']:.0f} | {r['peer_seconds'] * 1e6:.1f} | {r['ratio']:.3f}"
            lines.append(f"| {r['name']} | {cells} |")
        lines.append(
            f"| **{suite}**, geometric mean | | | | **{statistics.geometric_mean(r['ratio'] for r in own):.3f}** |"
        )
    return "\n".join(lines)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", type=Path, default=HERE / "workloads.csv")
    parser.add_argument("--suite", action="append", help="only this suite, or this workload; may be repeated")
    parser.add_argument("--log", type=Path, default=HERE / "tuning.jsonl")
    parser.add_argument("--results", type=Path, default=HERE / "results.jsonl", help="rows already here are kept")
    parser.add_argument("--again", action="store_true", help="time rows again that the results already have")
    parser.add_argument("--trials", type=int, default=64)
    parser.add_argument("--tune-more", action="store_true", help="tune up to --trials even where the log has a winner")
    options = parser.parse_args()

    workloads = [
        w for w in read_workloads(options.workloads) if not options.suite or {w.suite, w.name} & {*options.suite}
    ]
    if not workloads:
        raise ts.ArgumentError(f"{options.workloads} has no workload or suite called {', '.join(options.suite or ())}.")
    lines = options.results.read_text("utf-8-sig").split("\n") if options.results.exists() else []
    rows = {(row["device"], row["suite"], row["name"]): row for row in map(json.loads, filter(str.strip, lines))}
    keys, failures = [(driver.current_device().name, w.suite, w.name) for w in workloads], 0
    with Runner() as runner:
        for key, workload in zip(keys, workloads, strict=True):
            if key in rows and rows[key]["parameters"] == workload.parameters and not options.again:
                continue
            try:
                rows[key] = measure(workload, options.log, options.trials, options.tune_more, runner)
            except ts.TileschedError as error:
                failures += 1
                print(f"{workload.name} failed: {error}", file=sys.stderr)
                continue
            print(f"{workload.name}: {rows[key]['ratio']:.3f} {list(rows[key]['choices'].values())}", file=sys.stderr)
            (draft := options.results.with_suffix(".draft")).write_text(
                "".join(json.dumps(r) + "\n" for r in rows.values())
            )
            draft.replace(options.results)
    print(table([rows[key] for key in keys if key in rows]))
    return min(failures, 1)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except ts.TileschedError as failure:
        sys.exit(f"error: {failure}")
