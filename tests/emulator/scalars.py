"""Expressions as closures over a warp's values.

A value is a scalar where all lanes agree, and else an array of 32, which is never changed in place.
Integers of every type are Python's or int64.
"""

from functools import lru_cache

import numpy as np

from tilesched.ir.dtypes import BITS, INDEX, is_float
from tilesched.ir.evaluate import FUNCTIONS, OPERATORS
from tilesched.ir.expr import Call, Const, Expr, Load, Sum, Var, linear

LANES = np.arange(32)
ALL = np.ones(32, bool)
DEPENDENTS = object()
"""In a warp's values, the key of the remembered expressions that read each variable."""


def is_vector(value):
    return type(value) is np.ndarray and value.ndim > 0


def lanes(value):
    return value if is_vector(value) else np.full(32, value)


def gathered(readers, values, dtype):
    """A row of 32 lanes for each reader."""
    rows = np.empty((len(readers), 32), dtype)
    for n, get in enumerate(readers):
        rows[n] = get(values)
    return rows


def uniform(value, mask):
    """The one value that the active lanes have."""
    if not is_vector(value):
        return int(value)
    active = value[mask]
    assert (active == active[0]).all(), "the lanes disagree on an operand that must be uniform"
    return int(active[0])


def wrapped(value, dtype):
    bits = BITS.get(dtype, 64)
    if bits == 64:
        return _low_bits(value) if type(value) is int else value
    lowest = 0 if dtype.startswith("u") else -(1 << bits - 1)
    return (value - lowest & (1 << bits) - 1) + lowest if lowest else value & (1 << bits) - 1


def as_integer(value):
    return np.asarray(value).astype("int64")[()]


class RegisterArray(list):
    """`mask` holds the lanes that declared it; what the others have there does not matter."""

    __slots__ = ("mask",)

    def put(self, index, value, mask):
        self[index] = value if mask is self.mask else np.where(mask, value, self[index])


def poison(dtype):
    return np.dtype(dtype).type("nan") if is_float(dtype) else dtype == "bool" or wrapped(-1, dtype)


def writer(register):
    name, index = register.buffer, register.indices[0].value
    return lambda values, value, mask: values[name].put(index, value, mask)


def define(values, var, value):
    """Set a variable, and forget what was computed from its last value."""
    values[var] = value
    for e in values[DEPENDENTS].pop(var, ()):
        values.pop(e, None)


@lru_cache(1 << 16)
def reader(e):
    """What reads no register is computed once, until one of its variables changes."""
    compute = _reader(e)
    if not isinstance(e, Sum | Call) or _reads_registers(e):
        return compute

    def remembered(values):
        if (value := values.get(e)) is None:
            value = values[e] = compute(values)
            for var in e.variables:
                values[DEPENDENTS][var].append(e)
        return value

    return remembered


@lru_cache(1 << 16)
def _reads_registers(e):
    return isinstance(e, Load) or any(map(_reads_registers, e.children))


def _reader(e):
    match e:
        case Const(value, dtype):
            constant = np.dtype(dtype).type(value) if is_float(dtype) else value
            return lambda values: constant
        case Var():
            return lambda values: values[e]
        case Load(name, (Const(index),)):
            return lambda values: values[name][index]
        case Sum(terms, offset) if offset and len(terms) > 1:  # a thread's elements often differ only in the offset
            return _sum([(reader(Sum(terms, 0)), 1)], offset)
        case Sum(terms, offset):
            return _sum([(reader(term), factor) for term, factor in terms], offset)
        case Call("lt" | "eq" | "min" | "max" | "floordiv" | "mod", args) if any(map(_exceeds_int64, args)):
            return _unbounded(_function(e), args, "bool" if e.dtype == "bool" else "int64")
        case Call(_, args):
            return _apply(_function(e), *map(reader, args))
    assert not isinstance(e, Expr), e
    return lambda values: e


def _exceeds_int64(e):
    return isinstance(e, Sum) and not -(2**63) <= e.low <= e.high < 2**63


def _low_bits(integer):
    return (integer + 2**63) % 2**64 - 2**63


def _unbounded(function, args, dtype):
    """In Python's integers, where an operand's low 64 bits would not do."""
    sums = [([(reader(term), factor) for term, factor in linear(x)[0].items()], linear(x)[1]) for x in args]

    def result(values):
        exact = [
            sum((lanes(term(values)).astype(object) * factor for term, factor in terms), np.full(32, offset, object))
            for terms, offset in sums
        ]
        return _low_bits(function(*exact).astype(object)).astype(dtype)

    return result


def _sum(terms, offset):
    terms, offset = [(term, _low_bits(factor)) for term, factor in terms], _low_bits(offset)

    def total(values):
        result = offset
        for term, factor in terms:
            value = term(values) if factor == 1 else term(values) * factor
            try:
                result = result + value
            except OverflowError:  # as on a GPU: the address of a load that its guard skips may be anything
                result = np.add(*((x + 2**63) % 2**64 - 2**63 if type(x) is int else x for x in (result, value)))
        return result

    return total


def _apply(function, a, b=None, c=None):
    if b is None:
        return lambda values: function(a(values))
    if c is None:
        return lambda values: function(a(values), b(values))
    return lambda values: function(a(values), b(values), c(values))


def _function(e):
    source, dtype = e.args[0].dtype, e.dtype
    match e.op:
        case "select":
            return lambda taken, a, b: np.where(taken, a, b) if is_vector(taken) else a if taken else b
        case "cast" if dtype == "bool":
            return lambda x: x != 0
        case "cast" if is_float(dtype):
            return lambda x: np.asarray(x).astype(dtype)[()]
        case "cast" if is_float(source) or source == "bool":
            return lambda x: wrapped(as_integer(x), dtype)
        case "cast":
            return lambda x: wrapped(x, dtype)
        case "reinterpret" if is_float(dtype):
            return lambda x: np.asarray(x).astype(f"uint{BITS[dtype]}").view(dtype)[()]
        case "reinterpret" if is_float(source):
            return lambda x: wrapped(as_integer(np.asarray(x, source).view(f"int{BITS[source]}")), dtype)
        case "reinterpret":
            return lambda x: wrapped(x, dtype)
        case "fma":  # in a type that holds the product exactly, or for float64 nearly so
            wide = np.float64 if dtype == "float32" else np.longdouble
            return lambda a, b, c: (wide(a) * wide(b) + wide(c)).astype(dtype)[()]
        case "pack":
            return lambda low, high: low | wrapped(high, "int32") << 32
        case "floordiv" | "mod" if source == INDEX and e.args[1].low > 0:
            return (lambda a, b: a // b) if e.op == "floordiv" else (lambda a, b: a % b)
    return OPERATORS.get(e.op) or FUNCTIONS[e.op]
