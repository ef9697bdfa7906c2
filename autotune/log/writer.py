"""Append lines to a tuning log, after the declarations that it lacks."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from itertools import chain
from typing import BinaryIO, TextIO

import filelock

from tilesched.autotune.files import PathLike, accessing
from tilesched.autotune.log.declarations import Declaration
from tilesched.autotune.log.reader import WHAT

_OFFSETS: dict[str, int] = {}
"""Where each digest's declaration was last seen. It is only a hint, since a log may be truncated or replaced."""


@contextmanager
def locked(path: PathLike) -> Iterator[TextIO]:
    """Open the log at its start, for reading and appending, and lock other writers out."""
    with accessing(path, WHAT, "written") as file, ExitStack() as stack:
        file.parent.mkdir(parents=True, exist_ok=True)
        stream = stack.enter_context(file.open("a+", buffering=1, encoding="utf-8", newline=""))
        with suppress(OSError):  # some network file systems have no locks; line buffering then keeps lines whole
            filelock.lock_descriptor(stream.fileno())
            stack.callback(filelock.unlock_descriptor, stream.fileno())
        stream.seek(0)
        yield stream


def write(stream: TextIO, declarations: Iterable[Declaration], lines: Iterable[str]) -> None:
    missing = _missing(stream.buffer, declarations)
    stream.buffer.seek(max(stream.seek(0, os.SEEK_END) - 1, 0))
    separator = "" if stream.buffer.read(1) in (b"", b"\n") else "\n"  # ends a line that a killed writer tore
    for line in chain(missing, lines):
        stream.write(separator + line)
        separator = ""


def _missing(log: BinaryIO, declarations: Iterable[Declaration]) -> list[str]:
    """The lines of the declarations that the log does not hold whole at this moment."""
    sought: dict[bytes, Declaration] = {}
    for declaration in dict.fromkeys(declarations):
        log.seek(_OFFSETS.get(declaration.digest, 0))
        if log.readline().rstrip(b"\r\n") != (text := declaration.line.rstrip().encode()):
            sought[text] = declaration
    offset = log.seek(0)
    while sought and (line := log.readline()):
        if found := sought.pop(line.rstrip(b"\r\n"), None):
            _OFFSETS[found.digest] = offset
        offset += len(line)
    return [declaration.line for declaration in sought.values()]
