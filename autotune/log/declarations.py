"""An operator as a log declares it, and the digest by which the log's other lines refer to it."""

import hashlib
import json
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from tilesched.errors import DeclarationError
from tilesched.frontend.operator import Operator

FORMAT = 2
MALFORMED = (ValueError, LookupError, TypeError, RecursionError)
"""The exceptions that parsing a malformed line can raise."""

_FEW_EXPRESSIONS = 200  # so few cannot nest beyond the recursion limit
_DIGITS = 20


class Declaration(NamedTuple):
    digest: str
    line: str


_DECLARATIONS: WeakKeyDictionary[Operator, Declaration] = WeakKeyDictionary()


def declaration_of(operator: Operator) -> Declaration:
    """An operator that was read from a log keeps the JSON that it had there, and so its digest."""
    if operator not in _DECLARATIONS:
        _DECLARATIONS[operator] = _declaration(_canonical(operator.to_json()))
    return _DECLARATIONS[operator]


def line_of(fields: dict[str, Any], digest: str) -> str:
    """A line that refers to an operator. `format` comes first, which is how a reader finds it after a torn line."""
    data = {"format": FORMAT} | {name: value for name, value in fields.items() if name not in ("format", "operator")}
    return json.dumps(data | {"operator": digest}, separators=(",", ":")) + "\n"


def parse_operator(data: Any) -> Operator:
    """Raises ValueError unless `data` is an operator's JSON. Equal JSON gives the same object."""
    return _cached_operator(_canonical(data))


@lru_cache(1024)
def _cached_operator(text: str) -> Operator:
    try:
        operator = Operator.from_json(data := json.loads(text))
        # Printing, ranking and `key` would fail on these later, when the line is no longer known.
        repr(operator)
        if any(extent.high < 0 for buffer in operator.program.buffers for extent in buffer.shape):
            raise ValueError("a negative extent")
        if any(row[0] == "load" and row[2] not in operator.program.by_name for row in data["expressions"]):
            raise ValueError("an unknown tensor")
        if len(data["expressions"]) > _FEW_EXPRESSIONS:
            operator.key  # noqa: B018
    except (*MALFORMED, DeclarationError, ArithmeticError, AssertionError, AttributeError) as error:
        raise ValueError("not an operator") from error
    _DECLARATIONS[operator] = _declaration(text)
    return operator


def _canonical(data: Any) -> str:
    return json.dumps(data, separators=(",", ":"), sort_keys=True)


def _declaration(text: str) -> Declaration:
    digest = hashlib.sha256(text.encode()).hexdigest()[:_DIGITS]
    return Declaration(digest, f'{{"format":{FORMAT},"digest":"{digest}","operator":{text}}}\n')
