"""Immutable scalar expressions that simplify as they are built.

Equal expressions are the same object, so `==` and hashing cost nothing. Every integer expression knows
its range, and integer arithmetic is kept as a canonical sum of terms, so `(i + 4) - i` *is* the constant 4.
"""

from __future__ import annotations

import math
import struct
import weakref
import zlib
from collections.abc import Container, Iterable
from dataclasses import dataclass, fields
from functools import cached_property, lru_cache, reduce
from typing import Any

from tilesched.ir.dtypes import INDEX, fields_of, integer_range, is_float, is_integer, is_narrow, tuple_type

_INTERNED: weakref.WeakValueDictionary[Any, Any] = weakref.WeakValueDictionary()


class _Interning(type):
    def __call__(cls, *args: Any) -> Any:
        # By repr, 0.0 differs from -0.0 and NaN equals itself.
        key = (cls, repr(args[0]), args[1]) if cls is Const else (cls, *args)
        node = _INTERNED.get(key)
        return _INTERNED.setdefault(key, super().__call__(*args)) if node is None else node


class Expr(metaclass=_Interning):
    dtype: str

    @property
    def children(self) -> tuple[Expr, ...]:
        return ()

    @cached_property
    def bounds(self) -> tuple[int, int]:
        """The least and greatest value of an integer or boolean expression."""
        return _bounds(self)

    @property
    def low(self) -> int:
        return self.bounds[0]

    @property
    def high(self) -> int:
        return self.bounds[1]

    @cached_property
    def variables(self) -> frozenset[Var]:
        if isinstance(self, Var):
            return frozenset([self])
        return frozenset().union(*(child.variables for child in self.children))

    @cached_property
    def digest(self) -> int:
        """A hash that is stable across processes, used to order the terms of a sum."""
        own: object = [factor for _, factor in self.terms] + [self.offset] if isinstance(self, Sum) else None
        own = own or self.__reduce__()[1][0]
        return zlib.crc32(repr((own, [child.digest for child in self.children])).encode())

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return type(self), tuple(getattr(self, field.name) for field in fields(self))  # type: ignore[arg-type]

    def __add__(self, other: Value) -> Expr:
        return call("add", self, wrap(other, self))

    def __radd__(self, other: Value) -> Expr:
        return wrap(other, self) + self

    def __sub__(self, other: Value) -> Expr:
        return call("sub", self, wrap(other, self))

    def __rsub__(self, other: Value) -> Expr:
        return wrap(other, self) - self

    def __mul__(self, other: Value) -> Expr:
        return call("mul", self, wrap(other, self))

    def __rmul__(self, other: Value) -> Expr:
        return wrap(other, self) * self

    def __truediv__(self, other: Value) -> Expr:
        return call("div", self, wrap(other, self))

    def __floordiv__(self, other: Value) -> Expr:
        return call("floordiv", self, wrap(other, self))

    def __mod__(self, other: Value) -> Expr:
        return call("mod", self, wrap(other, self))

    def __neg__(self) -> Expr:
        return self * -1


Value = Expr | int | float


@dataclass(frozen=True, eq=False)
class Const(Expr):
    value: Any
    dtype: str


@dataclass(frozen=True, eq=False)
class Var(Expr):
    """A variable with a known range. `kind` is its namespace, so that user and compiler names cannot collide."""

    name: str
    kind: str
    dtype: str
    least: int
    greatest: int


@dataclass(frozen=True, eq=False)
class Sum(Expr):
    """An integer `offset + sum(term * factor)`; build it with `+` and `*`."""

    terms: tuple[tuple[Expr, int], ...]
    offset: int
    dtype = INDEX

    @property
    def children(self) -> tuple[Expr, ...]:
        return tuple(term for term, _ in self.terms)


@dataclass(frozen=True, eq=False)
class Call(Expr):
    """An operator or function; build it with `call` or `cast`. `select` reads only the side it takes."""

    op: str
    args: tuple[Expr, ...]
    dtype: str

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.args


@dataclass(frozen=True, eq=False)
class Load(Expr):
    buffer: str
    indices: tuple[Expr, ...]
    dtype: str

    @property
    def children(self) -> tuple[Expr, ...]:
        return self.indices


@lru_cache(1 << 12)
def _index(value: int) -> Const:
    return Const(value, INDEX)


def const(value: float, dtype: str = INDEX) -> Const:
    if dtype == INDEX:
        return _index(int(value))
    if dtype == "float32" and math.isfinite(value):
        overflows = abs(value) >= 2.0**128 - 2.0**103
        value = math.copysign(math.inf, value) if overflows else struct.unpack("f", struct.pack("f", value))[0]
    return Const(float(value) if is_float(dtype) else bool(value) if dtype == "bool" else int(value), dtype)


def wrap(value: Value, like: Expr | None = None) -> Expr:
    return value if isinstance(value, Expr) else const(value, like.dtype if like else INDEX)


def counter(name: str, kind: str, extent: Value) -> Var:
    """A variable that counts from 0 to below `extent`."""
    return Var(name, kind, INDEX, 0, max(wrap(extent).high - 1, 0))


def as_int(e: Expr) -> int | None:
    return int(e.value) if isinstance(e, Const) and not is_float(e.dtype) else None


def linear(e: Expr) -> tuple[dict[Expr, int], int]:
    """The terms and the offset of an integer expression."""
    if isinstance(e, Sum):
        return dict(e.terms), e.offset
    return ({}, e.value) if isinstance(e, Const) else ({e: 1}, 0)


def from_linear(terms: dict[Expr, int], offset: int = 0) -> Expr:
    kept = sorted(((t, f) for t, f in terms.items() if f), key=lambda tf: (-abs(tf[1]), tf[0].digest))
    if not kept:
        return const(offset)
    return kept[0][0] if len(kept) == 1 and kept[0][1] == 1 and not offset else Sum(tuple(kept), offset)


def weighted_sum(parts: Iterable[tuple[Expr, int]], offset: int = 0) -> Expr:
    terms: dict[Expr, int] = {}
    for part, weight in parts:
        inner, constant = linear(part)
        offset += constant * weight
        for term, factor in inner.items():
            terms[term] = terms.get(term, 0) + factor * weight
    return from_linear(terms, offset)


def divides(divisor: int, e: Expr) -> bool:
    """Whether `e` is certain to be a multiple of `divisor`."""
    terms, offset = linear(e)
    return offset % divisor == 0 and all(f % divisor == 0 or t.bounds == (0, 0) for t, f in terms.items())


@lru_cache(1 << 15)  # a search builds the same few expressions for thousands of candidates
def call(op: str, *args: Expr) -> Expr:
    if op in ("tuple", "field"):
        return tuple_of(args) if op == "tuple" else field_of(args[0], args[1].low)
    from_rules = _logic(op, args) or (_integer(op, *args) if args[0].dtype == INDEX else _float(op, args))
    dtype = "bool" if op in _PREDICATES else args[-1].dtype
    return from_rules or Call(op, args, dtype)


def tuple_of(values: Iterable[Expr]) -> Expr:
    """The values have the types in which they are stored, so an integer is cast to its width."""
    args = tuple(values)
    return Call("tuple", args, tuple_type(x.dtype for x in args))


def field_of(e: Expr, number: int) -> Expr:
    dtype = fields_of(e.dtype)[number]
    match e:
        case Call("tuple", args):
            return args[number]
        case Call("select", (condition, then, otherwise)):
            return select(condition, field_of(then, number), field_of(otherwise, number))
        case Const(value):  # the zero that is read outside a buffer
            return const(value, dtype)
    return Call("field", (e, const(number)), dtype)


def fields_in(e: Expr) -> tuple[Expr, ...]:
    return tuple(field_of(e, number) for number in range(len(fields_of(e.dtype))))


def cast(dtype: str, e: Expr) -> Expr:
    if e.dtype == dtype:
        return e
    folds = dtype in (INDEX, "float32", "float64") and not is_narrow(e.dtype)
    if isinstance(e, Const) and folds and (is_float(dtype) or math.isfinite(e.value)):
        return const(e.value, dtype)
    if isinstance(e, Call) and e.op == "cast":
        source = e.args[0]
        if e.dtype == INDEX and is_integer(source.dtype) and is_integer(dtype):
            return cast(dtype, source)
        if e.dtype == "float32" and source.dtype == dtype and is_narrow(dtype):
            return source
        if dtype == INDEX and is_integer(source.dtype) and is_integer(e.dtype) and e.bounds == source.bounds:
            return cast(INDEX, source)
    return Call("cast", (e,), dtype)


def unwrapped(e: Expr, dtypes: Container[str]) -> Expr:
    """The integer that `e` wraps to one of `dtypes`, or else `e`."""
    match e:
        case Call("cast", (Call("cast", (source,), dtype),)) if e.dtype == source.dtype == INDEX and dtype in dtypes:
            return source
    return e


def minimum(*values: Value) -> Expr:
    return reduce(lambda a, b: call("min", a, b), map(wrap, values))


def maximum(*values: Value) -> Expr:
    return reduce(lambda a, b: call("max", a, b), map(wrap, values))


def ceildiv(a: Value, b: Value) -> Expr:
    return (wrap(a) + b - 1) // b


def product(values: Iterable[Value]) -> Expr:
    return reduce(lambda a, b: a * b, values, wrap(1))


def less(a: Value, b: Value) -> Expr:
    return call("lt", wrap(a), wrap(b))


def equal(a: Value, b: Value) -> Expr:
    return call("eq", wrap(a), wrap(b))


def select(condition: Expr, then: Expr, otherwise: Expr) -> Expr:
    return call("select", condition, then, otherwise)


def all_of(conditions: Iterable[Expr]) -> Expr:
    return reduce(lambda a, b: call("and", a, b), dict.fromkeys(conditions), wrap(TRUE))


def inside(indices: Iterable[Expr], shape: Iterable[Value]) -> Expr:
    """The condition that each index is from 0 to below its extent."""
    pairs = zip(indices, shape, strict=True)
    return all_of(test for index, extent in pairs for test in (less(-1, index), less(index, extent)))


def at_most(a: Value, b: Value) -> bool:
    """Whether `a <= b` is certain."""
    return (wrap(b) - a).low >= 0


_PREDICATES = {"lt", "le", "eq", "ne", "and", "or", "not", "isnan"}


def _logic(op: str, args: tuple[Expr, ...]) -> Expr | None:
    match op, args:
        case "select", (condition, then, otherwise):
            if isinstance(condition, Const) or then is otherwise:
                return otherwise if condition is FALSE else then
        case "and" | "or", (a, b):
            decisive = FALSE if op == "and" else TRUE
            if decisive in args:
                return decisive
            if isinstance(a, Const) or isinstance(b, Const) or a is b:
                return b if isinstance(a, Const) else a
        case "not", (Const(value),):
            return const(not value, "bool")
        case "not", (Call("not", (inner,)),):
            return inner
        case "not", (Call("lt", (a, b)),) if a.dtype == INDEX:
            return less(b, a + 1)
    return None


def _float(op: str, args: tuple[Expr, ...]) -> Expr | None:
    """Simplify a float operation, using only bit-exact rewrites."""
    match op, args:
        case ("mul" | "div", (x, Const(1.0))) | ("mul", (Const(1.0), x)):
            return x
        case "mul", (Const(a), Const(b, dtype)):
            return const(a * b, dtype)
    return None


def _integer(op: str, a: Expr, b: Expr | None = None) -> Expr | None:
    if b is None:
        return None
    left, right = as_int(a), as_int(b)
    match op:
        case "add" | "sub":
            return weighted_sum([(a, 1), (b, 1 if op == "add" else -1)])
        case "mul" if left is not None:
            return weighted_sum([(b, left)])
        case "mul" if right is not None:
            return weighted_sum([(a, right)])
        case "mul":
            return Call(op, tuple(sorted((a, b), key=lambda e: e.digest)), INDEX)
        case "floordiv" | "mod" if right is not None and right > 0:
            return _divide(a, right)[op == "mod"]
        case "floordiv" | "mod" if left == 0:
            return a
        case "min" | "max" if at_most(a, b) or at_most(b, a):
            return a if at_most(a, b) == (op == "min") else b
        case "le":
            return less(a, b + 1)
        case "lt":
            return _negative(a - b)
        case "ne":
            return call("not", equal(a, b))
        case "eq" if (a - b).bounds == (0, 0) or at_most(a + 1, b) or at_most(b + 1, a):
            return const((a - b).bounds == (0, 0), "bool")
        case "shl" | "shr" if right is not None and 0 <= right < 63:
            return a * (1 << right) if op == "shl" else a // (1 << right)
        case "bitxor" | "bitor" if left == 0 or right == 0:
            return b if left == 0 else a
        case "bitxor" if left is not None and right is not None:
            return const(left ^ right)
    return None


def _negative(e: Expr) -> Expr:
    """`e < 0` as `terms < constant` in lowest terms, so that equivalent conditions are one object."""
    if e.high < 0 or e.low >= 0:
        return const(e.high < 0, "bool")
    terms, offset = linear(e)
    common = math.gcd(*terms.values())
    return Call("lt", (from_linear({t: f // common for t, f in terms.items()}), const(-(offset // common))), "bool")


def _divide(e: Expr, divisor: int) -> tuple[Expr, Expr]:
    """The floored quotient and the remainder, with as much as possible left outside the division."""
    terms, offset = linear(e)
    whole = from_linear({t: f // divisor for t, f in terms.items() if f % divisor == 0}, offset // divisor)
    terms = {t: f for t, f in terms.items() if f % divisor}
    rest = from_linear(terms, offset % divisor)
    if (period := rest.low // divisor) == rest.high // divisor:
        return whole + period, rest - period * divisor
    for unit in sorted({math.gcd(f, divisor) for f in terms.values()} - {1}, reverse=True):
        fine = from_linear({t: f for t, f in terms.items() if f % unit}, offset % unit)
        if fine.low >= 0 and fine.high < unit:
            coarse = from_linear({t: f // unit for t, f in linear(rest - fine)[0].items()}, offset % divisor // unit)
            quotient, remainder = _divide(coarse, divisor // unit)
            return whole + quotient, remainder * unit + fine
    pair = (rest, const(divisor))
    return whole + Call("floordiv", pair, INDEX), Call("mod", pair, INDEX)


def _bounds(e: Expr) -> tuple[int, int]:
    match e:
        case Const(value):
            return int(value), int(value)
        case Var(least=least, greatest=greatest):
            return least, greatest
        case Sum(terms, offset):
            ends = [sorted((term.low * factor, term.high * factor)) for term, factor in terms]
            return offset + sum(end[0] for end in ends), offset + sum(end[1] for end in ends)
        case Call("cast", (x,)) if not is_float(x.dtype):
            least, greatest = integer_range(e.dtype)
            return x.bounds if least <= x.low and x.high <= greatest else (least, greatest)
        case Call("mul", (a, b)):
            corners = [x * y for x in a.bounds for y in b.bounds]
            return min(corners), max(corners)
        case Call("floordiv", (a, b)) if b.low >= 0:
            corners = [x // y if y else 0 for x in a.bounds for y in (b.low, max(b.low, 1), b.high)]
            return min(corners), max(corners)
        case Call("mod", (a, b)) if b.low >= 0:
            return 0, max(min(b.high - 1, a.high) if a.low >= 0 else b.high - 1, 0)
        case Call("min", (a, b)):
            return min(a.low, b.low), min(a.high, b.high)
        case Call("max", (a, b)):
            return max(a.low, b.low), max(a.high, b.high)
        case Call("select", (_, a, b)):
            return min(a.low, b.low), max(a.high, b.high)
        case Call("bitand" | "bitor" | "bitxor", (a, b)) if a.low >= 0 and b.low >= 0:
            return 0, 2 ** max(a.high, b.high).bit_length() - 1
        case Call("bitand", (a, b)) if a.low >= 0 or b.low >= 0:
            return 0, a.high if a.low >= 0 else b.high
        case Call("bitand" | "bitor" | "bitxor", (a, b)):
            bits = max(a.high, b.high, ~a.low, ~b.low).bit_length()
            return -(2**bits), 2**bits - 1
        case Call("mod", (_, b)):
            return min(b.low + 1, 0), max(b.high - 1, 0)
        case Call("shr", (a, _)):
            return min(a.low, 0), max(a.high, 0)
    return integer_range(e.dtype)


TRUE, FALSE, ZERO, ONE = const(True, "bool"), const(False, "bool"), const(0), const(1)
