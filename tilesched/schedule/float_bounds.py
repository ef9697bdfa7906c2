"""Interval analysis of floats. Rounding is monotonic, so the same operations on the ends bound the results."""

import math
from collections.abc import Callable

import numpy as np

from tilesched.ir.dtypes import is_float
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Call, Const, Expr, Load, Var, call, cast, const, maximum, minimum
from tilesched.ir.predicates import Interval
from tilesched.ir.rewrite import loads


def within(magnitude: float | Expr) -> Interval:
    high = magnitude if isinstance(magnitude, Expr) else const(magnitude, "float32")
    return high * -1, high


UNBOUNDED = within(math.inf)


def folded(e: Expr) -> Expr:
    """`e` as a constant, if it has no variable and no load."""
    if e.variables or loads(e):
        return e
    with np.errstate(all="ignore"):
        return const(np.asarray(evaluate(e, {})).item(), e.dtype)


def float_bounds(root: Expr, leaf: Callable[[Load | Var], Interval]) -> Interval:
    """Bounds in float32, given those of the float loads and scalars. A bound that is NaN passes no comparison."""
    done: dict[Expr, Interval] = {}

    def of(e: Expr) -> Interval:
        if e not in done:
            low, high = bounds(e)
            done[e] = folded(low), folded(high)
        return done[e]

    def bounds(e: Expr) -> Interval:
        if not is_float(e.dtype):
            return const(e.low, "float32"), const(e.high, "float32")
        match e:
            case _ if e.dtype == "float64":
                return UNBOUNDED
            case Const(value):
                return const(value, "float32"), const(value, "float32")
            case Load() | Var():
                return leaf(e)
            case Call("cast", (x,), "float32" | "float16" | "bfloat16"):
                low, high = (cast("float32", cast(e.dtype, end)) for end in of(x))
                return low, high
            case Call("add" | "min" | "max" as op, (a, b)):
                return call(op, of(a)[0], of(b)[0]), call(op, of(a)[1], of(b)[1])
            case Call("sub", (a, b)):
                return of(a)[0] - of(b)[1], of(a)[1] - of(b)[0]
            case Call("mul", (a, b)) if all(of(x) == within(of(x)[1]) for x in (a, b)):
                return within(of(a)[1] * of(b)[1])
            case Call("mul", (a, b)):
                return _hull(*(x * y for x in of(a) for y in of(b)))
            case Call("div", (a, Const(divisor) as b)) if divisor:
                return _hull(*(x / of(b)[0] for x in of(a)))
            case Call("select", (_, a, b)):
                return call("min", of(a)[0], of(b)[0]), call("max", of(a)[1], of(b)[1])
            case Call("tanh" | "sin" | "cos" | "erf"):
                return within(1)
        return UNBOUNDED

    return of(root)


def _hull(*ends: Expr) -> Interval:
    values = dict.fromkeys(ends)
    return minimum(*values), maximum(*values)
