"""The tuning log: JSON Lines, with a record for each trial. `docs/formats.md` has the format."""

import hashlib
import json
import tempfile
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial

from tilesched.autotune.files import PathLike, accessing
from tilesched.autotune.log import reader, writer
from tilesched.autotune.log.declarations import FORMAT, Declaration, declaration_of, line_of
from tilesched.autotune.log.ranking import grouped, of_workload, ranked
from tilesched.autotune.log.reader import WHAT, IndexEntry, Line, Reader
from tilesched.autotune.log.record import Record, now, versions
from tilesched.autotune.log.uses import Use, current

__all__ = [
    "FORMAT",
    "IndexEntry",
    "Record",
    "Use",
    "append",
    "append_uses",
    "best_of",
    "current",
    "merge",
    "now",
    "of_workload",
    "open_log",
    "ranked",
    "read_all",
    "read_log",
    "read_uses",
    "scan_log",
    "versions",
]


def read_log(path: PathLike) -> list[Record]:
    """Malformed lines, such as one torn by a crash, are skipped with a warning. Other kinds of file are refused."""
    return [item for item in read_all(path, stacklevel=3) if isinstance(item, Record)]


def read_all(path: PathLike, stacklevel: int = 2) -> list[Record | Use]:
    """Like `read_log`, with the uses too."""
    with accessing(path, WHAT, "read") as file, reader.open_text(file) as stream:
        items = (log := Reader(path)).read(stream, reader.whole)
    log.complain(stacklevel)
    return items


def scan_log(path: PathLike) -> list[IndexEntry]:
    """Like `read_log`, but it leaves the traces in the file until `IndexEntry.record` asks for one."""
    with accessing(path, WHAT, "read") as file, reader.open_text(file) as stream:
        if not stream.seekable():
            raise OSError("it is a pipe. Save it to a file first")
        entries = (log := Reader(file)).read(stream, partial(reader.index_entry, file.absolute()))
    log.complain()
    return entries


def read_uses(path: PathLike) -> list[Use]:
    """The uses of a log that has been scanned. It parses no records, and repeats no warnings."""
    with accessing(path, WHAT, "read") as file, reader.open_text(file) as stream:
        items = Reader(path).read((text for text in stream if '"count"' in text or '"digest"' in text), reader.whole)
    return [item for item in items if isinstance(item, Use)]


def open_log(path: PathLike) -> list[Record]:
    """Like `read_log`, for a log about to be appended to. It is created if need be."""
    append(path, [])
    return read_log(path)


def append(path: PathLike, items: Iterable[Record | Use]) -> None:
    """Several processes may append at once. One that is killed loses only the line that it was writing."""
    items = list(items)
    declarations, lines = [declaration_of(item.operator) for item in items], [item.to_line() for item in items]
    with writer.locked(path) as stream:
        stream.readline()  # raises unless the log is UTF-8
        writer.write(stream, declarations, lines)


def append_uses(path: PathLike, uses: Sequence[Use]) -> None:
    """Append `uses`, unless the log says the same already."""

    def meaning(uses: list[Use]) -> set[str]:
        return {replace(use, time="").to_line() for use in current(uses)}

    logged = read_uses(path)
    if meaning([*logged, *uses]) != meaning(logged):
        append(path, uses)


def best_of(paths: Iterable[PathLike]) -> list[Record]:
    """The best record for each workload, target and device; the next best, where that is malformed."""
    groups = grouped([entry for path in paths for entry in scan_log(path)])
    return [best for group in groups if (best := next(filter(None, map(IndexEntry.record, ranked(group))), None))]


def merge(paths: Iterable[PathLike], output: PathLike) -> tuple[int, int]:
    """Append to `output` the lines that it lacks, with any fields that this version does not know.

    That includes records whose operator is missing. Returns how many of the inputs' records were added, and how many
    were left out as duplicates.
    """
    # The lines wait in a file, so that nothing is written until every input has been accepted.
    with accessing(output, WHAT, "written"), tempfile.TemporaryFile("w+", encoding="ascii", newline="") as waiting:
        keys: dict[bytes, bool] = {}  # whether each waiting line is a record
        declarations: list[Declaration] = []
        total = 0

        def hold(line: Line, *_: object) -> bool:
            if (key := _fingerprint(line)) not in keys:
                waiting.write(line_of(line.data, line.digest))
                keys[key] = line.is_record
            return line.is_record

        for path in paths:
            with accessing(path, WHAT, "read") as file, reader.open_text(file) as stream:
                total += sum((log := Reader(path)).read(stream, hold)) + sum(map(hold, log.orphans))
            log.complain()
            declarations += map(declaration_of, log.operators.values())
        waiting.seek(0)
        with writer.locked(output) as stream:
            present = {*(log := Reader(output)).read(stream, _fingerprint), *map(_fingerprint, log.orphans)}
            log.complain()
            lacking = (line for key, line in zip(keys, waiting, strict=True) if key not in present)
            writer.write(stream, declarations, lacking)
    added = sum(keys[key] for key in keys.keys() - present)
    return added, total - added


def _fingerprint(line: Line, *_: object) -> bytes:
    """A line's fingerprint, which ignores its format, its JSON formatting and optional fields."""
    fields = line.fields() | {"operator": line.digest, "profiles": None, "first_choice": None}
    return hashlib.sha256(json.dumps(fields, sort_keys=True).encode()).digest()
