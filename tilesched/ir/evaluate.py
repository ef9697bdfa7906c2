"""The value of an expression, over Python numbers or broadcast NumPy arrays."""

import math
import operator
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from tilesched.ir.dtypes import INDEX, SATURATES_AT, fields_of, is_float, is_narrow, is_tuple, numpy_type
from tilesched.ir.expr import Call, Const, Expr, Load, Sum, Var
from tilesched.ir.wide import to_int64, within_64_bits


def _erf(x: Any) -> Any:
    return np.vectorize(math.erf, otypes=[np.asarray(x).dtype])(x)


def _nonzero(divisor: Any) -> Any:
    return divisor + (divisor == 0)


def _shifted(shift: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """In NumPy's int64, a count outside 0 to 63 shifts all bits out. Python's integers would grow, or raise."""
    return lambda a, b: shift(np.asarray(a, "int64"), np.asarray(b, "int64"))


FUNCTIONS: dict[str, Callable[..., Any]] = {
    **{name: getattr(np, name) for name in "exp exp2 log log2 log10 log1p sqrt abs floor ceil trunc".split()},
    **{name: getattr(np, name) for name in "sin cos tan sinh cosh tanh fmod hypot copysign".split()},
    **{name: getattr(np, "arc" + name[1:]) for name in "asin acos atan atan2 asinh acosh atanh".split()},
    "erf": _erf,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "round": np.rint,
    "pow": np.power,
}
"""Functions of floats. Each has the name of its C counterpart, except `abs` and `round` (ties to even)."""

OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul lt le eq ne".split()},
    "div": np.divide,
    "floordiv": lambda a, b: a // _nonzero(b) * (b != 0),  # a division by zero gives 0, as in NumPy
    "mod": lambda a, b: a % _nonzero(b),
    "min": np.minimum,
    "max": np.maximum,
    "and": np.logical_and,
    "or": np.logical_or,
    "not": np.logical_not,
    "isnan": np.isnan,
    "select": np.where,
    "bitand": operator.and_,
    "bitor": operator.or_,
    "bitxor": operator.xor,
    "shl": _shifted(np.left_shift),
    "shr": _shifted(np.right_shift),
}

Reader = Callable[[Load, list[Any]], Any]


def held_as(dtype: str, exact: bool = False) -> np.dtype[Any]:
    """The NumPy type in which values of `dtype` are computed. A tuple is a record."""
    if is_tuple(dtype):
        return np.dtype([(f"f{n}", held_as(field, exact)) for n, field in enumerate(fields_of(dtype))])
    if is_float(dtype):
        return np.dtype("float64" if exact or dtype == "float64" else "float32")
    return np.dtype("bool" if dtype == "bool" else "int64")


def convert(value: Any, dtype: str, exact: bool = False) -> Any:
    """Round or wrap `value` to `dtype`. With `exact`, floats stay unrounded in float64.

    The exception is e8m0: what is divided by a power of two depends on which one, as it would on a `floor`.
    """
    value = np.asarray(to_int64(value) if type(value) is int else value)
    if (is_narrow(dtype) and not exact) or dtype == "float8_e8m0fnu":
        if limit := SATURATES_AT.get(dtype):
            value = np.clip(value, -limit, limit)
        if dtype == "float4_e2m1fn":  # it has no NaN
            value = np.where(np.isnan(value), limit, value)
        elif dtype == "float8_e8m0fnu":  # it has no sign and no zero
            size = np.abs(value.astype("float32"))
            value = np.where(size <= 2.0**-127, 2.0**-127, np.maximum(size, 2.0**-126))
        value = value.astype("float32").astype(numpy_type(dtype))
    elif not is_float(dtype) and not is_tuple(dtype):
        value = value.astype(numpy_type(dtype))
    return value.astype(held_as(dtype, exact), copy=False)


def _record(fields: list[Any], dtype: np.dtype[Any]) -> Any:
    record = np.empty(np.broadcast_shapes(*map(np.shape, fields)), dtype)
    for n, field in enumerate(fields):
        record[f"f{n}"] = field
    return record


def evaluate(e: Expr, values: Mapping[Var, Any], read: Reader | None = None, exact: bool = False) -> Any:
    return _Evaluation(values, read, exact).visit(e)


class _Evaluation:
    """Not closures: recursive ones are a reference cycle, which keeps every intermediate array until the GC runs."""

    def __init__(self, values: Mapping[Var, Any], read: Reader | None, exact: bool) -> None:
        self._values, self._read, self._exact = values, read, exact
        self._done: dict[Expr, Any] = {}

    def visit(self, node: Expr) -> Any:
        if node not in self._done:
            self._done[node] = self._compute(node)
        return self._done[node]

    def _compute(self, node: Expr) -> Any:
        visit, values, read, exact = self.visit, self._values, self._read, self._exact
        match node:
            case Const(_, dtype) if is_tuple(dtype):
                return np.zeros((), held_as(dtype, exact))
            case Const(value, dtype):
                return held_as(dtype, exact).type(value) if is_float(dtype) else value
            case Var(dtype=dtype):
                return convert(values[node], dtype, exact) if is_float(dtype) else values[node]
            case Sum(terms, offset):
                return sum((visit(term) * to_int64(factor) for term, factor in terms), to_int64(offset))
            case Call() if (exactly := within_64_bits(node)) is not node:
                return visit(exactly)
            case Call("cast", (source,), dtype):
                same = dtype == INDEX and source.dtype != "bool" and not is_float(source.dtype)
                return visit(source) if same else convert(visit(source), dtype, exact)
            case Call("tuple", args, dtype):
                return _record([visit(arg) for arg in args], held_as(dtype, exact))
            case Call("field", (source, number)):
                return visit(source)[f"f{number.low}"]
            case Call(op, args):
                return (OPERATORS.get(op) or FUNCTIONS[op])(*map(visit, args))
        assert isinstance(node, Load) and read is not None
        return read(node, [visit(index) for index in node.indices])
