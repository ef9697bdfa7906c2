"""The commands that build kernels: `tune`, `emit` and `export`."""

import base64
import math
import re
import sys
from argparse import Namespace
from collections.abc import Container
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import tilesched
from tilesched.autotune.api.export import export_logs
from tilesched.autotune.cli.console import complain, say
from tilesched.autotune.cli.options import parse_duration, read_inputs
from tilesched.autotune.cli.progress import showing_progress
from tilesched.autotune.cli.summary import show_result, show_rows
from tilesched.autotune.workloads import read_workloads, registry
from tilesched.errors import ArgumentError, TuningError
from tilesched.frontend.operator import Operator
from tilesched.lower.passes import lower
from tilesched.runtime.kernel import Kernel

_TRIALS = 64


def describe(args: Namespace) -> None:
    """The operator's part of `--help`."""
    say(f"\n{registry.describe_operator(args.operator_words[0])}")


def _declare_operator(args: Namespace, sizes: Container[str]) -> Operator:
    operator, *flags = args.operator_words
    if operator.startswith("-"):
        raise ArgumentError(f"Name the operator before {operator}, as in: {args.parser.prog} gemm --m 4096 ...")
    if operator.endswith(".csv"):
        raise ArgumentError(f"{operator} is not an operator. To tune a list: tilesched tune --workloads {operator}")
    if operator.endswith(".jsonl"):
        raise ArgumentError(f"{operator} is not an operator. Name the operator, and then give --log {operator}.")
    if ":" not in operator:  # a wrong name is the first mistake, whatever follows it
        registry.find_operator(operator)
        for name, value in registry.parse_flags(flags).items():
            flag = "--" + name.replace("_", "-")
            if re.fullmatch(r"\d+(,\d+)+", str(value)):
                raise ArgumentError(f"{flag} takes one number. For several sizes: {flag} {name} --size {name}={value}")
            if name in sizes and type(value) is int:
                raise ArgumentError(f"{flag} {value} fixes {name}. For --size, make it symbolic: {flag} {name}")
    own = [flag[2:] for action in args.parser._actions for flag in action.option_strings if flag.startswith("--")]
    return registry.make_operator(operator, registry.parse_flags(flags), own)


def _rule_and_sizes(args: Namespace) -> dict[str, Any]:
    rule = registry.load_object(args.rule) if args.rule else None
    return {"rule": rule, "sizes": registry.parse_sizes(args.size or ())}


def tune(args: Namespace) -> None:
    if not args.workloads and not args.operator_words:
        raise ArgumentError("Name an operator, as in: tilesched tune gemm --m 4096 ..., or give --workloads model.csv.")
    if args.workloads and (stray := " ".join(args.operator_words)):
        raise ArgumentError(f"With --workloads, operators and their options come from the list. Remove: {stray}")
    if args.workloads and args.input:
        raise ArgumentError("--input is for one operator. Tune that one without --workloads, into the same log.")
    if args.workloads and args.backward:
        raise ArgumentError("--backward is for one operator. Tune each without --workloads, into the same log.")
    if args.devices is not None and args.scheduler is not None:
        raise ArgumentError("Give --devices or --scheduler, not both. A Dask worker uses the GPU that it sees.")
    options = {name: getattr(args, name) for name in ("target", "log", "seed", "devices", "scheduler")}
    options["seconds"] = None if args.time is None else parse_duration(args.time)
    options["trials"] = _TRIALS if args.trials is None and args.time is None else args.trials
    if args.patience is not None:
        options["patience"] = args.patience or None
    try:
        (_tune_list if args.workloads else _tune_one)(args, options | _rule_and_sizes(args))
    except KeyboardInterrupt:
        complain(f"Interrupted. The finished trials are kept in {args.log}, and the same command resumes.")
        raise


def _progress(workloads: int, options: dict[str, Any]) -> Any:
    points = workloads * math.prod(map(len, options["sizes"].values()))
    return showing_progress(options["trials"], options["seconds"], points)


def _tune_one(args: Namespace, options: dict[str, Any]) -> None:
    operator = _declare_operator(args, options["sizes"])
    arrays = read_inputs(args.input or [], operator.signature)
    for own in tilesched.vjp(operator) if args.backward else [operator]:
        with _progress(1, options) as observe:
            result = tilesched.tune(own, inputs=arrays, observe=observe, **options)
        show_result(result)
    say(f"log: {args.log}")


def _tune_list(args: Namespace, options: dict[str, Any]) -> None:
    workloads = read_workloads(args.workloads)
    with _progress(len(workloads), options) as observe:
        rows = tilesched.tune_all(workloads, observe=observe, **options)
    show_rows(rows)
    say(f"log: {args.log}")
    if failed := [row for row in rows if row.error]:
        first = failed[0]
        raise TuningError(f"{len(failed)} of {len(rows)} workloads failed. The first, {first.name}: {first.error}")


def emit(args: Namespace) -> None:
    if not args.operator_words:
        raise ArgumentError("Name an operator, as in: tilesched emit gemm --m 4096 ...")
    with redirect_stdout(sys.stderr):  # what a user's file prints must not end up in the code
        options = _rule_and_sizes(args)
        operator = _declare_operator(args, options["sizes"])
        data = _emitted(tilesched.compile(operator, args.target, args.log, **options), args.form)
    if args.output:
        args.output.write_bytes(data)
    elif args.form == "cubin" and sys.stdout.isatty():
        raise ArgumentError("A cubin is binary. Give --output, or redirect it.")
    else:
        sys.stdout.buffer.write(data)


def _emitted(kernel: Kernel, form: str) -> bytes:
    schedule, launches = kernel.schedule, kernel.plan.variants[0].launches
    if form == "cubin" and len(launches) > 1:
        raise ArgumentError(f"{kernel.name} has {len(launches)} launches, each with its own cubin. Emit ptx or cuda.")
    if form == "cubin":
        return base64.b64decode(launches[0].cubin)
    if form != "passes":
        texts = {"ptx": kernel.ptx, "cuda": kernel.source, "schedule": schedule.trace, "report": kernel.report()}
        return f"{texts[form]}\n".encode()
    parts = [f"== declared\n{schedule.operator}", f"== scheduled\n{schedule}"]
    lower(schedule.program, schedule.target, kernel.name, lambda step, x: parts.append(f"== {step}: {x.name}\n{x}"))
    return ("\n\n".join(parts) + "\n").encode()


def build_bundle(args: Namespace, output: Path, targets: list[str]) -> tuple[int, list[str]]:
    """The part of `export` that compiles. Returns how many kernels were written, and why each other was not."""
    if stray := next((file for file in args.logs if ".py:" in file.name and not file.exists()), None):
        raise ArgumentError(f"export takes tuning logs, not operators. This writes one: tilesched tune {stray}")
    return export_logs(args.logs, output, targets, args.workloads, **_rule_and_sizes(args))
