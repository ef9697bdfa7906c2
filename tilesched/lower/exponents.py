"""Fold a softmax's scale and shift into one fused multiply-add before each `exp2`."""

import math
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from tilesched.arch.common.functions import LOG2_E, fma
from tilesched.ir.expr import Call, Const, Expr, Load, call, const, less, select
from tilesched.ir.program import Operation, Statement, operations, transform
from tilesched.ir.rewrite import loads, rewrite
from tilesched.lower.unit import Unit

_LARGEST_INEXACT_SHIFT = 2.0**22  # its rounding error is at most 1/8, and so is that of a score as large


class Folded(NamedTuple):
    """What `fold_exponents` makes: `(score - shift) * scale`, for a shift whose size is below `bound`."""

    power: Expr
    score: Expr
    shift: Expr
    scale: Const
    bound: Const


def folded_parts(e: Expr) -> Folded | None:
    match e:
        case Call(
            "fma",
            (
                score,
                Call("select", (Call("lt", (_, Const() as bound)), Const() as scale, _)),
                Call("mul", (Call("mul", (shift, _)), _)),
            ),
        ):
            return Folded(e, score, shift, scale, bound)
    return None


def fold_exponents(unit: Unit) -> Unit:
    """`exp(x * c - m * c)`, where a row shares `m`, becomes `exp2(fma(x, s, -m * s))`."""
    is_lazy = any(op.lazy for op, _ in operations(unit.body))
    roles = {op.name: op.role for op, _ in operations(unit.body) if unit.storage.memory(op.name) == "register"}

    def estimate(shift: Expr, reader: Operation) -> Expr:
        """The running maximum behind `shift`, if local. It is ready sooner, keeping `s` off the critical path."""
        if isinstance(shift, Load) and (near := unit.storage.buffers[shift.buffer].near):
            return Load(near, shift.indices, shift.dtype) if roles.get(near) == reader.role else shift
        return shift

    def folded(reader: Operation, e: Expr) -> Expr | None:
        match e:
            case Call("exp", (Call("sub", (Call("mul", (x, Const() as a)), Call("mul", (m, b)))),), "float32") if (
                a is b and m.variables < e.variables and loads(x) and loads(m)
            ):
                scale = _exponent_scale(estimate(m, reader), a.value)
                return call("exp2", fma(x, scale, -m * scale))
            case Call("mul", (Call("exp2", (power,)), Const(factor))) if not is_lazy and (fold := folded_parts(power)):
                return _with_factor(fold, float(factor))
        return None

    def fold(op: Statement) -> list[Statement] | None:
        return [replace(op, value=rewrite(op.value, partial(folded, op)))] if isinstance(op, Operation) else None

    return replace(unit, body=transform(unit.body, fold))


def exponent_of(factor: float) -> int:
    """The base-2 logarithm of a power of two above 1, and 0 for any other number."""
    mantissa, exponent = math.frexp(factor)
    return max(exponent - 1, 0) if mantissa == 0.5 else 0


def _with_factor(fold: Folded, factor: float) -> Expr | None:
    """Add a power of two to the row's shift, as for weights that are scaled up to fill the range of an 8-bit float.

    A shift so large that the sum would be rounded goes without it, which moves its scores by under their last place.
    """
    if not (offset := exponent_of(factor)):
        return None
    score, scale, shift = fold.power.children
    fits = less(call("abs", shift), const(2.0**23 * (offset & -offset), "float32"))
    return call("exp2", fma(score, scale, select(fits, shift + float(offset), shift)))


def _exponent_scale(maximum: Expr, scale: float) -> Expr:
    """The `s` for which `exp2(fma(x, s, -(maximum * s)))` is `exp(x * scale - maximum * scale)`.

    The fused product is exact and the shift is rounded, so the maximum's own exponent is that rounding error. A large
    one would overflow. Such a row takes the nearest power of two for `s`, whose products are all exact: that moves its
    scores by about their own last place, and costs nothing for each element.
    """
    usual = scale * LOG2_E
    if not 0 < abs(usual) < math.inf:
        return const(usual, "float32")
    exact = 2.0 ** round(math.log2(abs(usual)))
    exact /= 2 if exact > max(abs(scale), 1) else 1  # or a product could overflow where the declared one does not
    is_small = less(call("abs", maximum), const(_LARGEST_INEXACT_SHIFT / abs(usual), "float32"))
    return select(is_small, const(usual, "float32"), const(math.copysign(exact, usual), "float32"))
