"""Names, text and numbers in C. Nothing that a user wrote reaches the output but through these functions."""

import re
import zlib
from collections.abc import Iterable, Sequence

from tilesched.ir.text import unique

_LONGEST_NAME = 64
_LONGEST_TEXT = 300  # characters, so that even their escapes are within the 4,095 that C promises for a string


def stems(names: Sequence[str]) -> list[str]:
    """Distinct endings for identifiers. Behind a prefix, they can be no keyword.

    A name that had to change, and then clashes, gains a digest. So it never takes the place of another name.
    """
    plain = [re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST_NAME].strip("_") for name in names]
    taken: list[str] = []
    for name, stem in zip(names, plain, strict=True):
        if not stem or (stem != name and plain.count(stem) > 1):
            digest = zlib.crc32(name.encode(errors="backslashreplace"))
            stem = unique(f"{stem}_{digest:08x}".lstrip("_"), plain)
        taken.append(unique(stem, taken))
    return taken


def _shortened(text: str) -> str:
    return text if len(text) <= _LONGEST_TEXT else text[:_LONGEST_TEXT] + "..."


def string(text: str) -> str:
    """A literal of `text` in UTF-8. A `?` is escaped because of trigraphs."""
    data = _shortened(text).replace("\0", "\\0").encode(errors="backslashreplace")
    return '"' + "".join(chr(x) if 32 <= x < 127 and x not in b'"\\?' else f"\\{x:03o}" for x in data) + '"'


def comment(text: str) -> str:
    """A comment of one line in ASCII, which `text` cannot end."""
    return "/* " + re.sub(r"(?<=\*)(?=/)|(?<=/)(?=\*)|(?<=\?)(?=\?)", " ", ascii(_shortened(text))[1:-1]) + " */"


def integer(value: int) -> str:
    """A constant of up to 127 bits."""
    if value == -(2**63):
        return "INT64_MIN"
    if abs(value) < 2**63:
        return f"{value:d}"
    high, low = divmod(value, 2**62)
    return f"((wide){integer(high)} * {2**62} + {low})"


def braces(*fields: int | str) -> str:
    """An initializer. A field that is text is already C."""
    return "{" + ", ".join(map(_field, fields)) + "}"


def _field(value: int | str) -> str:
    if isinstance(value, bool):
        return "true" if value else "false"
    return value if isinstance(value, str) else integer(value)


def lines(rows: Iterable[str]) -> str:
    return "{\n" + "".join(f"    {row}\n" for row in rows) + "}"
