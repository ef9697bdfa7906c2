"""The `export` command. Converting a bundle to C works in a serving install, so the compiler is imported on use."""

from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

import tilesched
from tilesched.autotune.cli.install import require_full_install
from tilesched.autotune.cli.serving import kernel_table
from tilesched.autotune.terminal import plain
from tilesched.errors import ArgumentError, BundleError
from tilesched.runtime.c_export.export import SUFFIXES, destination, export_c
from tilesched.runtime.container import MAGIC


def export(args: Namespace) -> None:
    targets = [name for entry in args.target or () for name in entry.split(",") if name.strip()]
    as_c = args.form == "c" or (args.form is None and args.output.suffix in SUFFIXES)
    if args.prefix is not None and not as_c:
        raise ArgumentError("--prefix names the functions of a C export. Give --as c too.")
    if bundle := next(filter(_is_bundle, args.logs), None):
        if not as_c:
            raise ArgumentError(f"{bundle} is already a bundle. To convert it, give --as c -o {bundle.stem}.c.")
        if len(args.logs) > 1 or args.workloads or args.size or args.rule:
            raise ArgumentError(
                f"{bundle} is a bundle, and is converted alone: no other input, --workloads, --size or --rule."
            )
        return _write_c(bundle, args, targets)

    require_full_install()
    from tilesched.autotune.cli.commands import build_bundle
    from tilesched.autotune.cli.console import complain

    if as_c:
        destination(args.output, args.prefix)  # before anything is built
        with TemporaryDirectory() as folder:
            written, failures = build_bundle(args, bundle := Path(folder, "kernels.tsk"), targets)
            if written:
                _write_c(bundle, args)
    else:
        written, failures = build_bundle(args, args.output, targets)
        if written:
            print(kernel_table(tilesched.load(args.output).entries), plain(f"bundle: {args.output}"), sep="\n")
    for failure in failures:
        complain(f"failed: {failure}")
    if failures:
        outcome = "lacks what failed" if written else "was not written"
        raise BundleError(f"{args.output} {outcome}. The first of {len(failures)}: {failures[0]}")


def _is_bundle(file: Path) -> bool:
    """A damaged one goes by its name, to be reported as a bundle."""
    if not (file := file.expanduser()).is_file():
        return file.suffix == ".tsk"
    with file.open("rb") as stream:
        start = stream.read(len(MAGIC))
    return start == MAGIC or (file.suffix == ".tsk" and not start.startswith(b"{"))


def _write_c(bundle: Path, args: Namespace, targets: Sequence[str] = ()) -> None:
    print(kernel_table(export_c(bundle, args.output, prefix=args.prefix, targets=targets)))
    print(plain(f"source: {args.output}\nheader: {args.output.with_suffix('.h')}"))
