"""Race whole graphs against PyTorch: the named suite, and random compositions untuned. Stop it at will: it resumes."""

import argparse
import json
import os
import sys
from collections.abc import Sequence
from pathlib import Path

import torch

import tilesched as ts
from benchmarks.export import BUILDERS
from benchmarks.graphs.building import Built, build_all, reason, tune
from benchmarks.graphs.cases import Case, add_selection, selected
from benchmarks.graphs.measure import measure
from benchmarks.graphs.table import Row, line, table
from benchmarks.race import ROUNDS
from benchmarks.run import peer_versions
from benchmarks.support.faults import has_crashed
from tilesched.autotune.log import now, versions
from tilesched.runtime import driver
from tilesched.runtime.atomic import write_atomically
from tilesched.schedule.targets import resolve_target

HERE = Path(__file__).parent


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.graphs", description=__doc__, allow_abbrev=False)
    add_selection(parser)
    add = parser.add_argument
    add("--build-only", action="store_true", help="fill the compile cache and describe the kernels; needs no GPU")
    add("--target", help="by default the current GPU's")
    add("--bundle", type=Path, help="with --build-only, write the kernels here; without, race these and build nothing")
    add("--small", action="store_true", help="at the sizes of the tests")
    add("--jobs", type=int, default=BUILDERS, help="the processes that build")
    add("--results", type=Path, default=HERE / "results.jsonl", help="rows already here are kept, failures too")
    add("--again", action="store_true", help="race again the rows that the results have")
    add("--again-failed", action="store_true", help="race again those that failed")
    add("--trials", type=int, default=0, help="tune the named graphs, up to so many trials each")
    add("--log", type=Path, default=HERE / "tuning.jsonl", help="of --trials")
    add("--rounds", type=int, default=ROUNDS, help="fewer are quicker and noisier")
    add("--no-compile", action="store_true", help="leave out torch.compile, which takes seconds for each graph")
    return parser


def _description(case: Case, small: bool, built: Built) -> Row:
    """The fields of a row that need no GPU."""
    row: Row = {"suite": case.suite, "name": case.name, "description": case.graph(small).description}
    if built.kernel:
        report = built.kernel.report()
        row |= {"launches": len(report.launches), "workspace_bytes": report.workspace_bytes}
        row |= {"warnings": list(report.warnings), "origin": built.kernel.origin}
    return row | {"failure": built.failure}


def _build_only(cases: Sequence[Case], options: argparse.Namespace) -> int:
    kernels, target = {}, resolve_target(options.target).name
    log = options.log if options.trials else None
    for case, built in zip(cases, build_all(cases, options.small, target, log, options.jobs), strict=True):
        row = _description(case, options.small, built)
        if built.kernel:
            kernels[case.name] = built.kernel
            size = f"{row['launches']} launches, {row['workspace_bytes'] / 2**20:.1f} MiB of workspace"
            print(f"{case.name}: {size}, built in {built.seconds:.1f} s")
        else:
            print(f"{case.name} failed: {built.failure}")
        print(f"  {row['description']}", *(f"  warning: {x}" for x in row.get("warnings", ())), sep="\n", flush=True)
    if options.bundle and kernels:
        ts.export(kernels, options.bundle)
    print(f"{len(kernels)} of {len(cases)} graphs were built for {target}.")
    return int(len(kernels) < len(cases))


def _kernels(cases: Sequence[Case], options: argparse.Namespace) -> dict[Case, Built]:
    if options.bundle:
        bundle = ts.load(options.bundle)
        missing = Built(None, f"{options.bundle} has no kernel for it")
        return {case: Built(bundle[case.name]) if case.name in bundle else missing for case in cases}
    named = [case for case in cases if case.suite == "named" and options.trials]
    failures = tune(named, options.small, options.trials, options.log) if named else {}
    ready, target = [case for case in cases if case not in failures], resolve_target(options.target).name
    built = build_all(ready, options.small, target, options.log if named else None, options.jobs)
    return dict(zip(ready, built, strict=True)) | {case: Built(None, why) for case, why in failures.items()}


def _race(cases: Sequence[Case], options: argparse.Namespace, arguments: Sequence[str]) -> int:
    device, path = driver.current_device().name, options.results
    lines = path.read_text("utf-8-sig").split("\n") if path.exists() else []
    rows = {(row["device"], row["small"], row["name"]): row for row in map(json.loads, filter(str.strip, lines))}
    keys = {case: (device, options.small, case.name) for case in cases}

    def trials(case: Case) -> int:
        return int(options.trials) if case.suite == "named" else 0

    def is_done(case: Case) -> bool:
        row = rows.get(keys[case])
        if row is None or options.again or (options.again_failed and row["failure"]):
            return False
        return bool(row["trials"] == trials(case) and row["description"] == case.graph(options.small).description)

    def record(case: Case, row: Row) -> None:
        rows[keys[case]] = row
        write_atomically(path, "".join(json.dumps(row) + "\n" for row in rows.values()).encode())

    left = [case for case in cases if not is_done(case)]
    kernels = _kernels(left, options) if left else {}
    for case in left:
        rows.pop(keys[case], None)
    for case in left:
        row = _description(case, options.small, built := kernels.pop(case))
        row |= {"device": device, "small": options.small, "trials": trials(case), "time": now()}
        row["versions"] = versions() | peer_versions()
        if built.kernel:
            record(case, row | {"failure": "its race did not end"})  # so that the next run gets past a hang
            try:
                row |= measure(case, case.graph(options.small), built.kernel, options.rounds, not options.no_compile)
            except Exception as error:  # one graph must not end the run
                row["failure"] = reason(error)
        record(case, row)
        print(line(row), file=sys.stderr, flush=True)
        if has_crashed():
            print("The GPU's context is lost. A new process takes the remaining graphs.", file=sys.stderr, flush=True)
            kept = [word for word in arguments if word not in ("--again", "--again-failed")]
            os.execv(sys.executable, [sys.executable, "-m", "benchmarks.graphs", *kept])
        torch.cuda.empty_cache()  # PyTorch cannot lend its cached memory to the next kernel's own allocations
    print(table([rows[key] for key in keys.values()]))
    return int(any(rows[key]["failure"] for key in keys.values()))


def main(arguments: Sequence[str]) -> int:
    options = (parser := _parser()).parse_intermixed_args(arguments)
    if options.trials and options.bundle and not options.build_only:
        parser.error("--bundle races kernels that are already built, so it takes no --trials.")
    if options.rounds < 1 or options.jobs < 1 or options.trials < 0:
        parser.error("--rounds and --jobs must be at least 1, and --trials at least 0.")
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", "1")  # its pool takes longer to start than to build
    cases = selected(options)
    return _build_only(cases, options) if options.build_only else _race(cases, options, arguments)
