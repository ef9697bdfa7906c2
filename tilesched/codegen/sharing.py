"""Launches without their names, so that those of equal structure share one compilation and one cache entry."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import fields, is_dataclass, replace
from functools import cache
from typing import Any, TypeVar

from tilesched.arch.catalogue import instruction_of
from tilesched.codegen.names import Names
from tilesched.ir.expr import Expr, Load, Var
from tilesched.ir.program import For, descend, operations
from tilesched.ir.rewrite import loads, walk, with_children
from tilesched.ir.serialize import encode
from tilesched.lower.unit import Unit
from tilesched.runtime.plan import Variant

T = TypeVar("T")
_PLACEHOLDER = re.compile(r"anon(\d+)z")  # lowering adds suffixes to names, so the number needs an end
_IDENTIFIER = re.compile(r"\b[A-Za-z_]\w*")
_NAME_FIELDS = {"name": "tensor", "tensor": "tensor", "host": "tensor", "near": "tensor", "delayed_after": "tensor"}
_NAME_FIELDS |= {"role": "role"}
"""The fields of records that hold a name, each with the name's kind."""


class Anonymous:
    """A `unit` with placeholders for its names, numbered in order of use, and only the buffers that it touches."""

    def __init__(self, unit: Unit) -> None:
        self._numbers: dict[tuple[str, str], int] = {}
        self._texts: list[str] = []
        ops, buffers = [op for op, _ in operations(unit.body)], unit.storage.buffers
        loops = [node for node, _ in descend(unit.body) if isinstance(node, For)]
        read = [x.buffer for x in loads(*(e for loop in loops for e in (loop.start, loop.stop)))]
        read += [unit.counter] if unit.counter else []
        written = dict.fromkeys(op.name for op in ops)
        touched = dict.fromkeys([*written, *(source for op in ops for source in op.sources), *read])
        # The order of a sum's terms depends on their names, so variables are numbered where they are declared.
        extents = walk(*(extent for name in touched for extent in buffers[name].shape))
        for e in (*(loop.var for loop in loops), *(axis.var for op in ops for axis in op.axes), *extents):
            if isinstance(e, Var):
                self._placeholder(e.kind, e.name)

        rename, own = _renamer(self._placeholder), {}
        for name in touched:
            why = self._placeholder("why", name, buffers[name].why or "")
            buffer = rename(
                replace(buffers[name], why=why, declared=buffers[name].declared if name in written else None)
            )
            own[buffer.name] = buffer
        formats = {
            self._placeholder("tensor", x): unit.storage.formats[x] for x in touched if x in unit.storage.formats
        }
        roles = [replace(role, name=self._placeholder("role", role.name)) for role in unit.roles.values()]
        storage = replace(unit.storage, buffers=own, formats=formats)
        unit = replace(unit, name="", storage=storage, roles={x.name: x for x in roles}, body=rename(unit.body))
        unit = replace(unit, counter=unit.counter and self._placeholder("tensor", unit.counter))

        self.digest = hashlib.sha256(json.dumps(encode(_structure(unit))).encode()).hexdigest()
        is_matmul, is_reduction = any(instruction_of(op).kind for op in ops), any(op.combiner for op in ops)
        kind = "matmul" if is_matmul else "reduce" if is_reduction else "map"
        self.unit = replace(unit, name=f"{kind}_{self.digest[:8]}")
        self._stage = ops[-1].name

    def _placeholder(self, kind: str, name: str, text: str | None = None) -> str:
        if (kind, name) not in self._numbers:
            self._numbers[kind, name] = len(self._texts)
            self._texts.append(name if text is None else text)
        return f"anon{self._numbers[kind, name]}z"

    def _restored(self, text: str) -> str:
        return _PLACEHOLDER.sub(lambda found: self._texts[int(found[1])], text)

    def named(self, part: Variant) -> Variant:
        """The compiled `unit`, with the original names in its arguments, messages and source."""
        part = _renamer(lambda _, name: self._restored(name))(part)
        return replace(
            part,
            guards=tuple((guard, self._restored(words)) for guard, words in part.guards),
            launches=tuple(replace(x, source=self._source(x.source), stage=self._stage) for x in part.launches),
            cuts=tuple((tensor, self._restored(why)) for tensor, why in part.cuts),
        )

    def _source(self, source: str) -> str:
        """The same CUDA, with valid and distinct identifiers after the original names."""
        used = dict.fromkeys(_IDENTIFIER.findall(source))
        names = Names(set(used))
        new = {old: names.new(self._restored(old)) for old in used if _PLACEHOLDER.search(old)}
        return _IDENTIFIER.sub(lambda found: new.get(found[0], found[0]), source)


def _renamer(new: Callable[[str, str], str]) -> Callable[[T], T]:
    """A function that renames within records, tuples and expressions. `new` takes a name's kind, and the name."""

    @cache
    def expression(e: Expr) -> Expr:
        if isinstance(e, Var) and e.kind not in ("operand", "state"):  # those of reducers and folds are fixed
            return Var(new(e.kind, e.name), e.kind, e.dtype, e.least, e.greatest)
        children = tuple(map(expression, e.children))
        return Load(new("tensor", e.buffer), children, e.dtype) if isinstance(e, Load) else with_children(e, children)

    def visit(item: Any, field: str = "") -> Any:
        if isinstance(item, Expr):
            return expression(item)
        if isinstance(item, str):
            return new(_NAME_FIELDS[field], item) if field in _NAME_FIELDS else item
        if is_dataclass(item) and not isinstance(item, type):
            return replace(item, **{f.name: visit(getattr(item, f.name), f.name) for f in fields(item)})
        return tuple(map(visit, item)) if isinstance(item, tuple) else item

    return visit


def _structure(unit: Unit) -> tuple[Any, ...]:
    """Every field of a unit, in the types that `encode` takes."""

    def plain(value: Any) -> Any:
        if isinstance(value, dict):
            return tuple(value.items())
        return tuple(sorted(value)) if isinstance(value, frozenset) else value

    own = (getattr(unit, f.name) for f in fields(unit) if f.name not in ("target", "storage"))
    stored = (getattr(unit.storage, f.name) for f in fields(unit.storage))
    return unit.target.name, *map(plain, own), *map(plain, stored)
