"""The `tilesched` command line. A command's module is imported on use, since a serving install lacks most packages."""

import argparse
import sys
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

import tilesched
from tilesched.autotune.cli.install import require_full_install
from tilesched.autotune.terminal import as_command

_OPERATOR_HELP = (
    "OPERATOR is one of the library's, such as gemm or attention, or my_ops.py:my_function. "
    "Other options, and all after --, go to it, as in --m 4096; with --help, they are listed."
)


def _count(text: str) -> int:
    if not text.isdecimal():
        raise argparse.ArgumentTypeError(f"expected a whole number from 0 up, not {text!r}")
    return int(text)


def _parser() -> argparse.ArgumentParser:
    def command(group: Any, name: str, module: str, about: str, operator: bool = False, epilog: str = "") -> Any:
        """Declare the command that the function `name` of `module` runs. Returns its `add_argument`."""
        own = group.add_parser(
            name, help=about, description=about, epilog=epilog, allow_abbrev=False, add_help=not operator
        )
        own.set_defaults(parser=own, module=module, function=name, takes_operator=operator)
        if operator:
            own.usage, own.epilog = "%(prog)s OPERATOR [options]", _OPERATOR_HELP
            own.add_argument("-h", "--help", action="store_true", help="show this help, and the operator's options")
            own.add_argument("--target", help="such as sm_90a or h100; by default, the current GPU")
        if module in ("commands", "export"):
            own.add_argument("--rule", help="my_ops.py:my_rule; by default, the library's rules")
            own.add_argument("--size", action="append", help="typical values of a symbolic extent, as in m=16,4096")
        if module == "log_commands":
            own.add_argument("logs", nargs="+", type=Path, metavar="LOG", help="tuning logs")
        return own.add_argument

    about = "Schedule, tune and inspect tensor-core kernels."
    parser = argparse.ArgumentParser("tilesched", description=about, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=tilesched.__version__)
    parser.set_defaults(parser=parser, module=None, takes_operator=False)
    commands = parser.add_subparsers(title="commands", metavar="COMMAND", prog="tilesched")

    about = "Find the fastest schedule of an operator, or of each in a list. Without a GPU, predict it."
    add = command(commands, "tune", "commands", about, operator=True)
    add("--workloads", type=Path, help="a CSV list of operators, in place of OPERATOR")
    add("--trials", type=_count, help="for each workload, counting those in the log; by default 64, or any with --time")
    add("--time", help="for all workloads together, such as 90s, 15m or 1h30m")
    add("--patience", type=_count, help="stop a workload after so many trials without progress (64); 0 for never")
    add("--log", type=Path, default=Path("tuning.jsonl"), help="the tuning log to append to; by default %(default)s")
    add("--input", action="append", help="an array in place of a random one, as in A=a.npy")
    add("--devices", help="all, or such as 0,1; by default, the current GPU")
    add("--scheduler", help="a Dask scheduler's address, to use its workers' GPUs")
    add("--backward", action="store_true", help="tune the forward and the backward pass that vjp derives")
    add("--seed", type=int, default=0, help="seeds the search; by default 0")

    about = "Write an operator's schedule, its program after each compiler pass, or its code. Needs no GPU."
    add = command(commands, "emit", "commands", about, operator=True)
    forms = ["ptx", "cuda", "schedule", "report", "passes", "cubin"]
    add("--as", dest="form", choices=forms, default="ptx", help="default: ptx")
    add("--log", type=Path, help="take the schedule from this log, not from the cost model")
    add("-o", "--output", type=Path, help="a file, in place of standard output")

    about = "Build the logs' best schedules into a bundle or into C, and predict those that they lack. Needs no GPU."
    epilog = "Each kernel takes only the shapes that were tuned. For symbolic extents, give --workloads."
    add = command(commands, "export", "export", about, epilog=epilog)
    add("logs", nargs="+", type=Path, metavar="LOG", help="tuning logs; or one bundle, to convert to C")
    add(
        "-o", "--output", type=Path, required=True, help="the bundle to write; or the C source, with a header beside it"
    )
    add("--as", dest="form", choices=["bundle", "c"], help="by default, c if the output ends in .c, .cc or .cpp")
    add("--prefix", help="what the C names start with; by default, the output's stem")
    add("--target", action="append", help="such as h100,b200,b300; by default, those in the logs")
    add("--workloads", type=Path, help="a CSV list of operators, with their names; by default, all in the logs")

    add = command(commands, "report", "log_commands", "Write what tuning logs hold as one self-contained HTML page.")
    add("-o", "--output", type=Path, default=Path("report.html"), help="the page to write; by default %(default)s")

    log = commands.add_parser("log", help="Look into tuning logs, and merge them.")
    log.set_defaults(parser=log)
    log_commands = log.add_subparsers(title="commands", metavar="COMMAND")
    add = command(log_commands, "best", "log_commands", "Show the best record for each workload, target and device.")
    add("-o", "--output", type=Path, help="append these records to this log")
    add = command(log_commands, "merge", "log_commands", "Append to one log the records of others that it lacks.")
    add("-o", "--output", type=Path, required=True, help="the log to append to")

    about = "Show the targets, the instructions that each has, and how far those have been checked."
    command(commands, "targets", "targets", about)("target", nargs="?", help="list only what this one has")

    about = "List a bundle's kernels, with their targets, sizes, origins and evidence."
    command(commands, "inspect", "serving", about)("bundle", help="a file from tilesched export")
    about = "Check a bundle's kernels on this GPU, against their declarations in float64."
    command(commands, "verify", "serving", about)("bundle", help="a file from tilesched export")
    command(commands, "doctor", "serving", "Check the driver, GPU, compiler and cache, and say how to fix any fault.")
    return parser


def _load_compiler(args: argparse.Namespace) -> None:
    from tilesched.autotune.measure.build_pool import load_compiler_early
    from tilesched.autotune.measure.warm_up import import_tvm_without_torch
    from tilesched.runtime import driver

    if args.function == "tune" and args.trials != 0 and args.scheduler is None and driver.has_gpu():
        load_compiler_early()
    import_tvm_without_torch()


def _run(words: list[str]) -> None:
    args, rest = _parser().parse_known_args(words)
    if args.takes_operator:
        args.operator_words = [word for word in rest if word != "--"]
    elif "logs" in args and not any(word.startswith("-") for word in rest):
        args.logs += map(Path, rest)  # logs that follow an option
    elif rest:
        args.parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if args.module is None:
        args.parser.exit(2, args.parser.format_help())
    if args.takes_operator and args.help:
        args.parser.print_help()
        if not args.operator_words or args.operator_words[0].startswith("-"):
            return
        args.function = "describe"
    if args.module not in ("serving", "export"):
        require_full_install()
    if args.module == "commands":
        _load_compiler(args)
    getattr(import_module(f"tilesched.autotune.cli.{args.module}"), args.function)(args)


def main() -> NoReturn:
    with as_command():
        _run(sys.argv[1:])
    sys.exit(0)
