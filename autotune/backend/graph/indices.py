"""Index arithmetic for reshapes, over extents that are products of a constant and symbolic sizes."""

import itertools
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache, reduce
from weakref import WeakKeyDictionary

from tilesched.ir.expr import (
    ONE,
    ZERO,
    Call,
    Const,
    Expr,
    Sum,
    Var,
    at_most,
    const,
    counter,
    linear,
    weighted_sum,
    wrap,
)
from tilesched.ir.rewrite import with_children

Shape = tuple[Expr, ...]
Polynomial = dict[tuple[Expr, ...], int]
"""The coefficient of each product of factors."""

_EXTENTS = WeakKeyDictionary[Var, Expr]()
_NUMBERS = itertools.count()


def axis(extent: Expr) -> Var:
    """A new variable that counts to below `extent`."""
    _EXTENTS[var := counter(f"i{next(_NUMBERS)}", "axis", extent)] = extent
    return var


def extent_of(var: Var) -> Expr:
    return _EXTENTS[var]


def shape_of(axes: Iterable[Var]) -> Shape:
    return tuple(map(extent_of, axes))


def is_size(e: Expr) -> bool:
    """Whether `e` is a positive constant times any number of symbolic sizes."""
    terms = polynomial(e)
    return len(terms) == 1 and all(n > 0 and all(map(_is_symbol, factors)) for factors, n in terms.items())


def _is_symbol(e: Expr) -> bool:
    return isinstance(e, Var) and e.kind == "size"


@lru_cache(1 << 14)
def polynomial(e: Expr) -> Polynomial:
    terms, offset = linear(e)
    found = Counter[tuple[Expr, ...]]({(): offset})
    for term, factor in terms.items():
        is_product = isinstance(term, Call) and term.op == "mul"
        for factors, n in (_multiplied(*term.children) if is_product else {(term,): 1}).items():
            found[factors] += n * factor
    return {factors: n for factors, n in found.items() if n}


def _multiplied(a: Expr, b: Expr) -> Polynomial:
    found = Counter[tuple[Expr, ...]]()
    for (left, m), (right, n) in itertools.product(polynomial(a).items(), polynomial(b).items()):
        found[tuple(sorted(left + right, key=lambda x: (not _is_symbol(x), x.digest)))] += m * n
    return found


def _expression(terms: Polynomial) -> Expr:
    return weighted_sum((reduce(lambda a, b: a * b, factors, wrap(1)), n) for factors, n in terms.items())


def times(a: Expr, b: Expr) -> Expr:
    return a * b if isinstance(a, Const) or isinstance(b, Const) else _expression(_multiplied(a, b))


def volume(shape: Iterable[Expr]) -> Expr:
    return reduce(times, shape, wrap(1))


def dense_strides(shape: Sequence[Expr]) -> Shape:
    return tuple(volume(shape[d + 1 :]) for d in range(len(shape)))


def _apart(e: Expr, unit: Expr) -> tuple[Expr, Expr]:
    """The terms of `e` that the size `unit` divides, divided by it, and the other terms."""
    ((symbols, size),) = polynomial(unit).items()
    whole, rest = Polynomial(), Polynomial()
    for factors, n in polynomial(e).items():
        if not factors and not symbols:
            whole[()], rest[()] = divmod(n, size)
        elif n % size == 0 and Counter(symbols) <= Counter(factors):
            whole[tuple((Counter(factors) - Counter(symbols)).elements())] = n // size
        else:
            rest[factors] = n
    return _expression(whole), _expression(rest)


def quotient(e: Expr, unit: Expr) -> Expr | None:
    """`e / unit`, if that is certain to be whole."""
    whole, rest = _apart(e, unit)
    return whole if rest is ZERO else None


def _greatest(e: Expr) -> Expr:
    """An upper bound of an expression that is not negative, in terms of sizes."""
    match e:
        case Var():
            return _EXTENTS[e] - 1 if e in _EXTENTS else e
        case Sum(terms, offset):
            return weighted_sum(((_greatest(x) if n > 0 else const(x.low), n) for x, n in terms), offset)
        case Call("mul", (a, b)) if a.low >= 0 and b.low >= 0:
            return times(_greatest(a), _greatest(b))
        case Call("mod", (_, unit)) if is_size(unit):
            return unit - 1
        case Call("floordiv", (a, unit)) if is_size(unit) and (count := quotient(_greatest(a) + 1, unit)):
            return count - 1
    return const(e.high)


def is_below(index: Expr, extent: Expr) -> bool:
    """Whether `0 <= index < extent` is certain."""
    return index.low >= 0 and at_most(_greatest(index) + 1, extent)


def split(index: Expr, unit: Expr) -> tuple[Expr, Expr] | None:
    """The quotient and the remainder by the size `unit`, if they need no division."""
    whole, rest = _apart(index, unit)
    return (whole, rest) if is_below(rest, unit) else None


def divide(index: Expr, unit: Expr) -> tuple[Expr, Expr]:
    if isinstance(unit, Const):
        return index // unit, index % unit
    whole, rest = _apart(index, unit)
    return (whole, rest) if is_below(rest, unit) else (whole + rest // unit, rest % unit)


def joined(e: Expr) -> Expr:
    """`e` with each `x // n * n + x % n` as `x`."""
    terms = polynomial(e)
    for factors, n in terms.items():
        for part in factors:
            if isinstance(part, Call) and part.op == "mod" and is_size(unit := part.args[1]):
                x, scale = part.args[0], _expression({tuple(y for y in factors if y is not part): n})
                high = times(x // unit, times(unit, scale))
                if polynomial(high).items() <= terms.items():
                    return joined(e - high - times(part, scale) + times(x, scale))
    return e


def substituted(e: Expr, values: Mapping[Var, Expr], done: dict[Expr, Expr] | None = None) -> Expr:
    """Like `substitute`, and cancels the divisions that this makes needless."""
    if isinstance(e, Var):
        return values.get(e, e)
    if e.variables.isdisjoint(values):
        return e
    done = {} if done is None else done
    if e not in done:
        match e, [substituted(child, values, done) for child in e.children]:
            case Call("floordiv" | "mod" as op), [a, b] if is_size(b):
                done[e] = divide(a, b)[op == "mod"]
            case Call("mul", _, "index"), [a, b] if is_size(a) or is_size(b):
                done[e] = times(a, b)
            case _, children:
                done[e] = joined(new) if isinstance(new := with_children(e, children), Sum) else new
    return done[e]


def ravel(indices: Sequence[Expr], shape: Sequence[Expr]) -> Expr:
    return reduce(lambda high, x: joined(times(high, x[1]) + x[0]), zip(indices, shape, strict=True), wrap(0))


def unravel(index: Expr, shape: Sequence[Expr]) -> list[Expr]:
    digits = list[Expr]()
    for extent in reversed(shape[1:]):
        index, digit = divide(index, extent)
        digits.insert(0, digit)
    return [index, *digits][: len(shape)]


def reshaped(indices: Sequence[Expr], shape: Sequence[Expr], other: Sequence[Expr]) -> list[Expr]:
    """The indices in `other` of the element at `indices` in `shape`. Dimensions that the two share are left apart."""
    left, right = ([d for d, extent in enumerate(x) if extent is not ONE] for x in (shape, other))
    found: list[Expr] = [ZERO] * len(other)
    while left and right:
        products = ((m, n) for m in range(1, len(left) + 1) for n in range(1, len(right) + 1))
        alike = (
            (m, n) for m, n in products if volume(shape[d] for d in left[:m]) is volume(other[d] for d in right[:n])
        )
        m, n = next(alike, (len(left), len(right)))
        flat = ravel([indices[d] for d in left[:m]], [shape[d] for d in left[:m]])
        for d, digit in zip(right[:n], unravel(flat, [other[d] for d in right[:n]]), strict=True):
            found[d] = digit
        left, right = left[m:], right[n:]
    return found


def units_of(index: Expr) -> list[Expr]:
    """The sizes by which a sum of several variables' terms multiplies them, the largest first."""
    terms = [(factors, n) for factors, n in polynomial(index).items() if not all(map(_is_symbol, factors))]
    units = {_expression({tuple(filter(_is_symbol, factors)): abs(n)}) for factors, n in terms} - {ONE}
    return sorted(units, key=lambda x: (-x.high, x.digest)) if len(terms) > 1 else []
