"""Index maps of reshapes, slices and transposes: simplifying them, inverting them, and bounding how far they reach."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import numpy as np

from tilesched.ir.dtypes import INDEX
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Sum,
    Var,
    all_of,
    as_int,
    at_most,
    ceildiv,
    const,
    counter,
    divides,
    inside,
    less,
    linear,
)
from tilesched.ir.program import Operation
from tilesched.ir.rewrite import loads, rewrite, substitute, walk
from tilesched.ir.text import unique

WIDEST_BLOCK = 256
"""The widest block within which an index counts as a local permutation, as RoPE's rotation of a head is."""
_LONGEST_SCANNED = 2**20


def recombined(e: Expr) -> Expr:
    """`e` with each `x // c * c + x % c` replaced by `x`, as a reshape and its inverse leave it."""

    def join(node: Expr) -> Expr | None:
        for term, factor in node.terms if isinstance(node, Sum) else ():
            match term:
                case Call("mod", (x, Const(c) as divisor)):
                    quotient = Call("floordiv", (x, divisor), INDEX)
                    if linear(node)[0].get(quotient) == factor * c:
                        joined = node + (x - term - quotient * c) * factor
                        return join(joined) or joined
        return None

    return rewrite(e, join)


@dataclass(frozen=True)
class Inverse:
    """The old axes of an operation in terms of new ones, which index a tensor's dimensions directly."""

    extents: dict[Var, Expr]
    """The new axes: first those that the access does not use, then one for each dimension."""
    values: dict[Var, Expr]
    condition: Expr
    """Where the new axes correspond to a point of the old ones."""
    dimensions: tuple[Var, ...]
    """The new axis of each dimension."""


def invert(extents: dict[Var, Expr], access: Load, dimensions: Sequence[tuple[str, Expr]]) -> Inverse | None:
    """None unless `access` is a reshape, slice or transpose of the axes in `extents`. Each dimension has a name."""
    if loads(*access.indices):
        return None
    whole, shifted = _uncropped(extents, access)
    digits, cut = digits_of(whole, substitute(access, shifted))
    values = {var: substitute(shifted.get(var, var), cut) for var in extents}
    indices = [substitute(index, values) for index in access.indices]
    unused = {var: size for var, size in digits.items() if not any(var in index.variables for index in indices)}
    new: dict[Var, Expr] = {}
    solved: dict[Var, Expr] = {}
    conditions = []
    for index, (name, extent) in zip(indices, dimensions, strict=True):
        if (radix := _radix(index, digits, unused)) is None or not solved.keys().isdisjoint(radix[0]):
            return None
        order, offset = radix
        var = counter(name, "axis", extent)
        new[var], rest, span = extent, var - offset, ONE + 0
        for digit in order:
            solved[digit] = rest if digit is order[-1] else rest % digits[digit]
            rest, span = rest if digit is order[-1] else rest // digits[digit], span * digits[digit]
        if offset.low < 0 or not at_most(offset + span, extent):  # some points would be lost, as in a concatenation
            return None
        conditions += [less(offset - 1, var), TRUE if offset + span is extent else less(var, offset + span)]
    kept: dict[Var, Var] = {}
    for var in (var for var, size in unused.items() if size is not ONE):
        taken = [x.name for x in (*new, *kept.values())]
        kept[var] = counter(unique(var.name.replace("#", "_"), taken), "axis", unused[var])
    solved |= dict.fromkeys(unused, ZERO) | kept
    values = {var: recombined(substitute(value, solved)) for var, value in values.items()}
    conditions += [inside([values[var]], [extents[var]]) for var in shifted]
    # An axis that the access lacks comes first, unless neighbours along it are neighbours in the reader's rows.
    steps = linear(list(values.values())[-1])[0] if values else {}
    first = {kept[var]: unused[var] for var in kept if steps.get(kept[var]) != 1}
    return Inverse(first | new | {kept[var]: unused[var] for var in kept}, values, all_of(conditions), tuple(new))


def _uncropped(extents: dict[Var, Expr], access: Load) -> tuple[dict[Var, Expr], dict[Var, Expr]]:
    """Extend the axes that are slices of a reshape to whole runs. Returns the extents, and those axes in the new."""
    whole, shifted, parts = dict(extents), dict[Var, Expr](), set(walk(access))
    for var, extent in extents.items():
        for e in (e for e in walk(access) if isinstance(e, Call) and e.op == "mod" and e.variables == {var}):
            inner, run = e.args
            if (shift := as_int(inner - var)) is None or shift < 0 or not isinstance(run, Const) or var in shifted:
                continue
            if extent.high and (shift or not divides(run.high, extent)) and inner // run in parts:
                length = ceildiv(extent + shift, run) * run
                del whole[var]
                whole[new := counter(f"{var.name}#whole", "axis", length)] = length
                shifted[var] = new - inner + var
    return whole, shifted


def digits_of(extents: dict[Var, Expr], access: Expr) -> tuple[dict[Var, Expr], dict[Var, Expr]]:
    """Cut the axes wherever `access` divides them. Returns the digits' extents, and each axis in its digits."""
    digits = dict(extents)
    values: dict[Var, Expr] = {var: var for var in extents}
    while cut := _next_cut(substitute(access, values), digits):
        var, factor = cut
        size = digits.pop(var)
        high, low = counter(f"{var.name}#1", "axis", size // factor), counter(f"{var.name}#0", "axis", factor)
        digits |= {high: size // factor, low: const(factor)}
        values = {old: substitute(value, {var: high * factor + low}) for old, value in values.items()}
    return digits, values


def _next_cut(access: Expr, digits: dict[Var, Expr]) -> tuple[Var, int] | None:
    for e in walk(access):
        match e:
            case Call("floordiv" | "mod", (inner, Const(divisor))):
                for var, stride in linear(inner)[0].items():
                    is_digit = isinstance(var, Var) and var in digits and 0 < stride < divisor and divisor % stride == 0
                    if isinstance(var, Var) and is_digit and _cuts(divisor // stride, digits[var]):
                        return var, divisor // stride
    return None


def _cuts(factor: int, extent: Expr) -> bool:
    return factor < extent.high and divides(factor, extent)


def _radix(index: Expr, digits: dict[Var, Expr], unused: dict[Var, Expr]) -> tuple[list[Var], Expr] | None:
    """The digits that `index` counts through, the fastest first, and where it starts. `unused` ones fill its gaps."""
    strides = {var: n for var, n in linear(index)[0].items() if isinstance(var, Var) and var in digits}
    offset = index - sum((var * stride for var, stride in strides.items()), ZERO + 0)
    if not offset.variables.isdisjoint(digits):
        return None
    order, expected = [], ONE + 0
    unused |= {var: ONE for var in strides if digits[var] is ONE and len(strides) > 1}
    for var in sorted(strides.keys() - unused.keys(), key=strides.__getitem__):
        step, stride = as_int(expected), strides[var]
        if step is None or stride < step or stride % step:
            return None
        if stride > step:
            gap = next((x for x in reversed(unused) if unused[x] is const(stride // step)), None)
            if gap is None:
                return None
            del unused[gap]
            order.append(gap)
            offset -= offset // step % (stride // step) * step
        order.append(var)
        expected = digits[var] * stride
    return order, offset


def local_block(value: Expr, access: Load, dimension: int, var: Var, extent: Expr, where: Expr) -> int | None:
    """The smallest aligned block along `var` that an index of `access` never leaves, wherever `value` reads it."""
    index, size = access.indices[dimension], as_int(extent)
    if index.variables != {var} or loads(index) or size is None or size > _LONGEST_SCANNED:
        return None
    points = np.arange(size)
    needed = _reached(value, access, var, points) & _holds(where, var, points, True)
    found = evaluate(index, {var: points})
    blocks = (n for n in range(1, WIDEST_BLOCK + 1) if size % n == 0)
    return next((n for n in blocks if (found // n == points // n)[needed].all()), None)


def _holds(condition: Expr, var: Var, points: Any, otherwise: bool) -> Any:
    """`otherwise` for a condition that depends on more than `var`."""
    known = condition.variables <= {var} and not loads(condition)
    return np.broadcast_to(evaluate(condition, {var: points}) if known else otherwise, points.shape)


def _reached(value: Expr, access: Load, var: Var, points: Any) -> Any:
    """For each of `points`, whether the selects in `value` may lead to `access`."""
    reached: dict[Expr, Any] = {}
    for e in walk(value):
        if isinstance(e, Call) and e.op == "select":
            test, then, otherwise = e.args
            reached[e] = reached[test] | reached[then] & _holds(test, var, points, True)
            reached[e] |= reached[otherwise] & ~_holds(test, var, points, False)
        else:
            reached[e] = np.any([np.full(points.shape, e is access), *(reached[x] for x in e.children)], axis=0)
    return reached[value]


def block_of(index: Expr, var: Var, extent: Expr) -> int | None:
    """The `n` of an index that is written as `var // n * n + x % n`, or that stays within an extent of `n`."""
    divisors = (e.args[1] for e in walk(index) if isinstance(e, Call) and e.op == "floordiv")
    for n in sorted({as_int(x) or 0 for x in (*divisors, extent)} & {*range(2, WIDEST_BLOCK + 1)}):
        within = index - var // n * n
        if index.variables == {var} and not loads(index) and within.low >= 0 and within.high < n:
            return n
    return None


def divisors_of(op: Operation, index: Expr) -> list[int]:
    """Each `n` by which `op` divides an expression in the variable `index`."""
    quotients = (e for e in walk(op.value) if isinstance(e, Call) and e.op == "floordiv" and index in e.variables)
    return [e.args[1].value for e in quotients if isinstance(e.args[1], Const)]


def overlaps(op: Operation, index: Expr) -> bool:
    """Whether different points of two axes give the same index."""
    sizes: dict[Expr, int] = {axis.var: axis.size.high for axis in op.axes if axis.size is not ONE}
    steps = sorted((abs(stride), sizes[term]) for term, stride in linear(index)[0].items() if term in sizes)
    return any(stride * size > coarser for (stride, size), (coarser, _) in pairwise(steps))
