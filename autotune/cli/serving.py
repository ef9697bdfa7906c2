"""`inspect`, `verify` and `doctor`: the commands of a serving install, which has neither TVM nor rich."""

import sys
from argparse import Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING

import tilesched
from tilesched.autotune.cli.doctor import examine
from tilesched.autotune.terminal import columns, plain
from tilesched.errors import CheckError

if TYPE_CHECKING:  # doctor must run without NumPy
    from tilesched.runtime.bundle import Entry


def kernel_table(entries: Sequence["Entry"]) -> str:
    from tilesched.runtime.bundle import STANDBY

    rows = [
        [entry.name, entry.target, sizes or "-", origin, entry.evidence or "not checked"]
        for entry in entries
        for sizes, origin in entry.variants
        if origin != STANDBY
    ]
    return columns([["kernel", "target", "sizes", "origin", "evidence for its instructions"], *rows])


def inspect(args: Namespace) -> None:
    bundle = tilesched.load(args.bundle)
    print(kernel_table(bundle.entries), end="\n\n")
    print(columns(list({entry.name: (entry.name, entry.signature) for entry in bundle.entries}.values())))


def verify(args: Namespace) -> None:
    from tilesched.autotune.validate.bundle import verify

    failed = []
    for finding in verify(bundle := tilesched.load(args.bundle)):
        print(plain(finding), flush=True)
        if finding.status == "FAILED":
            failed.append(finding.name)
    if failed:
        raise CheckError(f"{len(set(failed))} of {len(bundle)} kernels failed. The first: {failed[0]}")


def doctor(_: Namespace) -> None:
    notes = examine()
    print(columns([[note.subject, note.status, note.text] for note in notes]))
    if any(note.status == "FAULT" for note in notes):
        sys.exit(1)
