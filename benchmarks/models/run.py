"""Time whole models under torch.compile, each side of each model in a process of its own."""

import argparse
import compileall
import json
import sys
import tempfile
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.models.measure import compile_cold, measure
from benchmarks.models.sides import EAGER, GIB, OURS, PEERS
from benchmarks.models.table import lines, table
from tilesched.autotune.log import now, versions

_REFERENCE_SIDES = 3  # the float32 reference, which ends before the sides run, takes about the memory of so many
_PACKAGES = ("torch", "triton", "transformers", "timm")


def _path(text: str) -> Path:
    return Path(text).absolute()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__, allow_abbrev=False)
    add, sides = parser.add_argument, (*PEERS, *OURS)
    add("names", nargs="*", help=f"by default all: {', '.join(GIB)}")
    add("--sides", nargs="+", choices=sides, default=["inductor", "ours"], help="eager always runs too")
    add("--results", type=_path, default=Path(__file__).parent / "results.jsonl", help="rows are appended")
    add("--jobs", type=int, default=4, help="the sides that compile at the same time, whose autotuners share the GPU")
    add("--caches", type=_path, help="keep the compile caches here, and reuse those already here")
    add("--cold", nargs="+", choices=sides, default=[], help="empty these sides' caches first")
    add("--deadline", type=float, default=600, help="the seconds in which a side must start and compile")
    add("--memory", type=float, default=72, help="GiB; models are loaded together while their sides should fit")
    add("--rounds", type=int, default=15, help="of about 0.1 s for each side")
    add("--trials", type=int, default=0, help="of the side `tuned`")
    add("--log", type=_path, help="of the side `tuned`")
    add("--profile", nargs="?", type=_path, const=True, metavar="DIR", help="by default, beside the results")
    add("--tiny", action="store_true", help="at the sizes of the tests")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="on the CPU, our kernels are interpreted")
    add("--target", help="by default the current GPU's")
    return parser


def waves(names: Sequence[str], sides: int, memory: float) -> list[list[str]]:
    """`names` in order, in groups whose processes should fit in `memory` GiB together."""
    groups: list[list[str]] = []
    for name in names:
        if not groups or max(sides, _REFERENCE_SIDES) * sum(GIB[x] for x in (*groups[-1], name)) > memory:
            groups.append([])
        groups[-1].append(name)
    return groups


def main(arguments: Sequence[str]) -> int:
    options = (parser := _parser()).parse_args(arguments)
    if unknown := [name for name in options.names if name not in GIB]:
        parser.error(f"There is no model {unknown[0]}. Choose from {', '.join(GIB)}.")
    if options.rounds < 1 or options.jobs < 1 or options.deadline <= 0 or options.trials < 0:
        parser.error("--rounds, --jobs and --deadline must be positive, and --trials at least 0.")
    if "tuned" in options.sides and not options.log:
        parser.error("The side `tuned` needs --log, and --trials unless the log is already filled.")
    options.sides = list(dict.fromkeys([EAGER, *options.sides]))
    options.profile = options.results.parent if options.profile is True else options.profile
    for folder in filter(None, (options.results.parent, options.profile)):
        folder.mkdir(parents=True, exist_ok=True)
    for package in ("tilesched", "autotune", "schedules"):  # as installing does, since compile times include imports
        compileall.compile_dir(Path(__file__).parents[2] / package, quiet=2)
    installed = versions() | {x.name: x.version for x in metadata.distributions() if x.name in _PACKAGES}
    rows = []
    names = list(dict.fromkeys(options.names or GIB))
    with (
        options.results.open("a", encoding="utf-8") as results,
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
    ):
        options.caches = options.caches or Path(scratch)
        cold = compile_cold(names, options)
        for wave in waves(names, len(options.sides), options.memory):
            for row in measure(wave, cold, options, Path(scratch)):
                print(json.dumps(row | {"time": now(), "versions": installed}), file=results, flush=True)
                print(*lines(row), sep="\n", file=sys.stderr, flush=True)
                rows.append(row)
    print(table(rows))
    return int(any(row["reference_failure"] or any(x["failure"] for x in row["sides"].values()) for row in rows))
