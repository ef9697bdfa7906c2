"""A plan's expressions as C functions, which give what the unbounded integers of Python do, or report an overflow."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tilesched.errors import BundleError
from tilesched.ir.dtypes import INDEX, is_float, is_integer
from tilesched.ir.expr import Call, Const, Expr, Sum, Var
from tilesched.ir.text import show
from tilesched.runtime.c_export.syntax import integer, lines

_NARROW, _WIDE = 2**63, 2**127
_PREDICATES = {
    "lt": "{0} < {1}",
    "le": "{0} <= {1}",
    "eq": "{0} == {1}",
    "ne": "{0} != {1}",
    "and": "{0} && {1}",
    "or": "{0} || {1}",
    "not": "!{0}",
}
_NO_LARGER = {
    "floordiv": "floordiv({0}, {1})",
    "mod": "floormod({0}, {1})",
    "min": "{0} < {1} ? {0} : {1}",
    "max": "{0} < {1} ? {1} : {0}",
    "select": "{0} ? {1} : {2}",
}
"""The operations whose result is no larger in magnitude than their operands."""
_ON_64_BITS = {
    "bitand": "{0} & {1}",
    "bitor": "{0} | {1}",
    "bitxor": "{0} ^ {1}",
    "shl": "{1} < 0 || {1} > 63 ? 0 : (int64_t)((uint64_t){0} << {1})",
    "shr": "{0} >> ({1} < 0 || {1} > 63 ? 63 : {1})",
}


class _Value(NamedTuple):
    code: str
    magnitude: int
    """A bound on its absolute value."""


def function(expressions: Sequence[Expr], slots: Mapping[Var, int]) -> str:
    """The parameters and body of a `Formulas` function. `slots` are the variables' places among the call's values."""
    body = _Body(slots)
    results = [f"out[{n}] = {body.result(e)};" for n, e in enumerate(expressions)]
    statements = ["(void)v, (void)out, (void)overflow;", *body.statements, *results]
    return f"(const int64_t *v, int64_t *out, bool *overflow) {lines(statements)}"


class _Body:
    def __init__(self, slots: Mapping[Var, int]) -> None:
        self.statements: list[str] = []
        self._slots, self._known = slots, dict[Expr, _Value]()

    def result(self, e: Expr) -> str:
        """A float is passed on as its bits."""
        match e:
            case Var() if e in self._slots:
                return f"v[{self._slots[e]}]"
            case Const(value, "float32" | "float64" as dtype):
                return integer(int.from_bytes(np.array(value, dtype).tobytes(), "little", signed=True))
            case Const(value) if not is_float(e.dtype) and abs(value) < _NARROW:
                return integer(int(value))
        return f"fit({self._visit(e).code}, overflow)"

    def _let(self, code: str, magnitude: int) -> _Value:
        self.statements.append(f"const wide {(name := f'x{len(self.statements)}')} = {code};")
        return _Value(name, magnitude)

    def _narrow(self, x: _Value) -> _Value:
        return x if x.magnitude <= _NARROW else self._let(f"fit({x.code}, overflow)", _NARROW)

    def _visit(self, e: Expr) -> _Value:
        if e not in self._known:
            value = None if is_float(e.dtype) else self._compute(e)
            if value is None or value.magnitude >= _WIDE:
                raise BundleError(f"its launches need {show(e):.200}, which the generated C cannot compute on the host")
            self._known[e] = self._let(*value)
        return self._known[e]

    def _compute(self, e: Expr) -> _Value | None:
        match e:
            case Const(value):
                return _Value(integer(int(value)), abs(int(value)))
            case Var() if e in self._slots:
                return _Value(f"v[{self._slots[e]}]", _NARROW)
            case Sum(terms, offset):
                parts = [(self._visit(term), factor) for term, factor in terms]
                if abs(offset) + sum(x.magnitude * abs(factor) for x, factor in parts) >= _WIDE:
                    parts = [(self._narrow(x), factor) for x, factor in parts]
                codes = [x.code if factor == 1 else f"{x.code} * {integer(factor)}" for x, factor in parts]
                total = " + ".join([*codes, integer(offset)] if offset else codes)
                return _Value(total, abs(offset) + sum(x.magnitude * abs(factor) for x, factor in parts))
            case Call("mul", args):
                a, b = map(self._visit, args)
                if a.magnitude * b.magnitude >= _WIDE:
                    a, b = self._narrow(a), self._narrow(b)
                return _Value(f"{a.code} * {b.code}", a.magnitude * b.magnitude)
            case Call("cast", (source,), dtype) if dtype == INDEX:
                return self._visit(source)
            case Call("cast", (source,), "bool"):
                return _Value(f"{self._visit(source).code} != 0", 1)
            case Call("cast", (source,), dtype) if is_integer(dtype):
                return _Value(f"({np.dtype(dtype).name}_t){self._visit(source).code}", _NARROW)
            case Call(op, args) if op in _PREDICATES:
                return _Value(_PREDICATES[op].format(*(self._visit(x).code for x in args)), 1)
            case Call(op, args) if op in _NO_LARGER:
                operands = [*map(self._visit, args)]
                return _Value(_NO_LARGER[op].format(*(x.code for x in operands)), max(x.magnitude for x in operands))
            case Call(op, args) if op in _ON_64_BITS:
                narrowed = (self._let(f"fit({self._visit(x).code}, overflow)", _NARROW).code for x in args)
                return _Value(_ON_64_BITS[op].format(*narrowed), _NARROW)
        return None
