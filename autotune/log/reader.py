"""Parse a tuning log's lines into records and uses, or into index entries, which leave the traces on disk."""

import json
import re
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from operator import attrgetter, itemgetter
from pathlib import Path
from typing import Any, NamedTuple, TextIO, TypeVar

from tilesched.autotune.files import PathLike, accessing
from tilesched.autotune.log.declarations import FORMAT, MALFORMED, declaration_of, parse_operator
from tilesched.autotune.log.record import LARGEST, Record, record_fields, scalar_fields
from tilesched.autotune.log.uses import Use, use_fields
from tilesched.errors import LogError, TileschedWarning
from tilesched.frontend.operator import Operator

_T = TypeVar("_T")
WHAT = "tuning log"
_LINE_START = '{"format":'
_BEFORE_LINE = re.compile(r'(?=\{"format":\d)')  # in a JSON string, the quotes would be escaped
_MOST_GLUED = 100
_BLANK = " \t\r\n\0\x1a\ufeff"  # a power cut leaves zeros; `copy` and `cat` leave end marks and byte-order marks
_LINES_SHOWN = 10
_ranking_fields = attrgetter("target", "status", "device", "seconds", "final", "time")


@dataclass(slots=True, eq=False)  # not frozen, which is several times slower to construct
class IndexEntry:
    """The fields of a record that ranking needs, and where its line is."""

    operator: Operator
    target: str
    status: str
    device: str | None
    seconds: float | None
    final: str | None
    time: str
    _file: Path = field(repr=False)
    _number: int = field(repr=False)
    _offset: int = field(repr=False)

    def record(self) -> Record | None:
        """Read the whole record. None, with a warning, if it is malformed or the log has been rewritten since."""
        digest = declaration_of(self.operator).digest
        with accessing(self._file, WHAT, "read") as file, open_text(file) as stream, suppress(*MALFORMED):
            stream.seek(self._offset)
            for data in _values(stream.readline().strip(_BLANK)):
                with suppress(*MALFORMED):
                    record, own = Record(self.operator, **record_fields(data)), data["operator"]
                    own = declaration_of(parse_operator(own)).digest if data["format"] == 1 else own
                    if own == digest and _ranking_fields(record) == _ranking_fields(self):
                        return record
        warnings.warn(_skipped(self._file, [self._number]), TileschedWarning, stacklevel=2)
        return None


class Line(NamedTuple):
    """The JSON of a record or a use, with the digest of its operator and its place in the file."""

    data: dict[str, Any]
    digest: str
    number: int
    offset: int

    @property
    def is_record(self) -> bool:
        return "trace" in self.data

    def fields(self) -> dict[str, Any]:
        """Raises one of `MALFORMED` unless they are valid."""
        return record_fields(self.data) if self.is_record else use_fields(self.data)


def open_text(file: Path) -> TextIO:
    return file.open(encoding="utf-8", newline="")  # untranslated, so that lines keep their size in bytes


def whole(line: Line, operator: Operator) -> Record | Use:
    return (Record if line.is_record else Use)(operator, **line.fields())


def index_entry(file: Path, line: Line, operator: Operator) -> IndexEntry | None:
    """None for a use. Traces are not validated, so a malformed one shows only in `IndexEntry.record`."""
    if not line.is_record:
        line.fields()
        return None
    fields = scalar_fields(line.data)
    del fields["predicted_seconds"], fields["error"], fields["versions"]
    return IndexEntry(operator, **fields, _file=file, _number=line.number, _offset=line.offset)


class Reader:
    """One pass over a log. A declaration serves the lines before it as well as those after it."""

    def __init__(self, path: PathLike) -> None:
        self.path = path
        self.operators: dict[str, Operator] = {}
        """By digest."""
        self.orphans: list[Line] = []
        """The valid lines whose operator the log does not declare."""
        self._skipped: set[int] = set()
        self._has_other_text = False
        self._inline: dict[str, tuple[Any, Operator]] = {}  # by signature: comparing JSON is faster than hashing it

    def read(self, texts: Iterable[str], convert: Callable[[Line, Operator], _T | None]) -> list[_T]:
        """What `convert` makes of each record and use, in the file's order. It raises on one that is malformed."""
        items, early = list[tuple[int, _T]](), list[Line]()

        def take(line: Line) -> None:
            try:
                if (operator := self.operators.get(line.digest)) is None:
                    line.fields()
                    self.orphans.append(line)
                elif (item := convert(line, operator)) is not None:
                    items.append((line.number, item))
            except MALFORMED:
                self._skipped.add(line.number)

        for line in self._lines(texts):
            (take if line.digest in self.operators else early.append)(line)
        for line in early:
            take(line)
        return [item for _, item in sorted(items, key=itemgetter(0))]

    def complain(self, stacklevel: int = 2) -> None:
        """Warn of the lines that were left out, and refuse a file that is no log."""
        if self._skipped:
            warnings.warn(_skipped(self.path, sorted(self._skipped)), TileschedWarning, stacklevel=stacklevel + 1)
        if self.orphans:
            message = (
                f"{self.path} lacks the operator of line {_listed([line.number for line in self.orphans])}, so what is "
                "there cannot be used yet. To restore it, merge this log with the one that those lines came from "
                "(tilesched log merge), or tune the same workload into it."
            )
            warnings.warn(message, TileschedWarning, stacklevel=stacklevel + 1)
        if self._has_other_text and not (self.operators or self.orphans):
            raise LogError(
                f"{self.path} holds something other than a tuning log, which has a UTF-8 JSON record on each line."
            )

    def _lines(self, texts: Iterable[str]) -> Iterator[Line]:
        end = 0
        for number, text in enumerate(texts, 1):
            offset, end = end, end + len(text.encode())
            for data in _values(text := text.strip(_BLANK)):
                try:
                    if digest := self._digest(data, number):
                        yield Line(data, digest, number, offset)
                except MALFORMED:
                    self._skipped.add(number)
                    is_torn = _LINE_START.startswith(text) or (text.startswith("{") and '"format"' in text)
                    self._has_other_text |= not is_torn

    def _digest(self, data: Any, number: int) -> str | None:
        """The digest of a line's operator, or None if the line only declares it."""
        if FORMAT < data["format"] < LARGEST:
            raise LogError(
                f"{self.path}, line {number}, has format {data['format']}; this version reads up to {FORMAT}. "
                "Upgrade tilesched."
            )
        match data:
            case {"format": 2, "operator": str(digest)} if digest:
                return digest
            case {"format": 2, "digest": digest, "operator": declared}:
                if declaration_of(operator := parse_operator(declared)).digest != digest:
                    raise ValueError("the operator has changed since it was written")
                self.operators.setdefault(digest, operator)
                return None
            case {"format": 1, "trace": _, "operator": declared}:  # each record holds its operator
                signature = str(data.get("workload"))
                if signature not in self._inline or self._inline[signature][0] != declared:
                    self._inline[signature] = declared, parse_operator(declared)
                operator = self._inline[signature][1]
                self.operators.setdefault(own := declaration_of(operator).digest, operator)
                return own
        raise ValueError("no line of a log")


def _values(text: str) -> list[Any]:
    """The JSON on a line, or None for what is not JSON. `cat` glues a log's first line to a torn one before it."""
    if (value := _loaded(text)) is not None:
        return [value]
    pieces = (piece.strip(_BLANK) for piece in _BEFORE_LINE.split(text, _MOST_GLUED))
    return [_loaded(piece) for piece in pieces if piece]


def _loaded(text: str) -> Any:
    try:
        return json.loads(text)
    except MALFORMED:
        return None


def _listed(numbers: list[int]) -> str:
    more = f" and {len(numbers) - _LINES_SHOWN} more" if len(numbers) > _LINES_SHOWN else ""
    return ", ".join(map(str, numbers[:_LINES_SHOWN])) + more


def _skipped(path: PathLike, numbers: list[int]) -> str:
    return f"{path}: skipped what is not a valid tuning record, at line {_listed(numbers)}."
