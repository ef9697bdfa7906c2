"""When a float32 value may be rounded to a narrower float that its declaration does not name.

Float32 data may not. A value may if the narrow type holds it exactly; if it is a softmax weight, which lies in [0, 1]
beside a largest of 1; or, for bfloat16 with its float32 range, if it is only promoted from data of 16 bits or fewer.
"""

import math
from functools import cache

import numpy as np

from tilesched.ir.dtypes import BITS, INDEX, MANTISSA_BITS, SATURATES_AT, is_float, is_narrow
from tilesched.ir.evaluate import convert
from tilesched.ir.expr import Call, Const, Expr, Load, Var
from tilesched.ir.predicates import conjuncts
from tilesched.ir.program import Program
from tilesched.ir.rewrite import substitute, walk
from tilesched.ir.scans.cycles import is_in_cycle
from tilesched.schedule.placement import expanded

LARGEST = SATURATES_AT | {"float16": 65504.0}
"""The largest finite value of each float type whose range is narrower than float32's."""
_SMALL_FLOATS = ("float4_e2m1fn", "float8_e4m3fn", "float8_e5m2")  # both 16-bit types hold all their values
_LARGEST_WEIGHT_FACTOR = 16  # such as dropout's
_REDUCED = "reduced axis"


class Narrowing:
    """Range and exactness analysis of one program's expressions, looking through its elementwise stages."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.is_exact, self.is_weight = cache(self._is_exact), cache(self._is_weight)
        self.magnitude, self._is_promoted = cache(self._magnitude), cache(self._is_from_narrow_data)

    def permits(self, e: Expr, dtype: str) -> bool:
        return (
            self.is_exact(e, dtype)
            or (BITS[dtype] == 16 and self.is_weight(e))
            or (dtype == "bfloat16" and self._is_promoted(e))
        )

    def _defined(self, e: Expr) -> Expr:
        """The definition of an elementwise stage that `e` reads, or else `e`."""
        op = self.program.operations.get(e.buffer) if isinstance(e, Load) else None
        if op is None or op.combiner or op.store or is_in_cycle(self.program, op.name):
            return e
        return substitute(op.value, {axis.var: index for axis, index in zip(op.axes, e.children, strict=True)})

    def _declared(self, e: Expr) -> str:
        return (self.program.by_name[e.buffer].declared if isinstance(e, Load) else None) or e.dtype

    def _is_exact(self, e: Expr, dtype: str) -> bool:
        """Whether `dtype` holds every value of `e`, or is the type that the declaration gives it."""
        if (declared := self._declared(e)) == dtype or (declared in _SMALL_FLOATS and BITS[dtype] == 16):
            return True
        if not is_float(e.dtype):
            return max(e.high, -e.low) <= 2 << MANTISSA_BITS[dtype]
        match e:
            case Const(value):
                with np.errstate(over="ignore"):
                    return bool(convert(value, dtype) == value)
            case Call("cast" | "abs" | "max" | "min", args) if not is_narrow(e.dtype):
                return all(self.is_exact(x, dtype) for x in args)
            case Call("select", (_, a, b)):
                return self.is_exact(a, dtype) and self.is_exact(b, dtype)
            case Call("mul", (a, b)):
                return any(self._is_sign(x) and self.is_exact(y, dtype) for x, y in ((a, b), (b, a)))
        return (inner := self._defined(e)) is not e and self.is_exact(inner, dtype)

    def _is_sign(self, e: Expr) -> bool:
        """Whether `e` is always -1, 0 or 1, as a mask is."""
        match self._bare(e):
            case Const(value):
                return value in (-1, 0, 1)
            case Call("select", (_, a, b)):
                return self._is_sign(a) and self._is_sign(b)
            case Call("cast", (inner,)):
                return inner.low >= -1 and inner.high <= 1
        return False

    def _is_from_narrow_data(self, e: Expr) -> bool:
        if is_narrow(self._declared(e)) or isinstance(e, Const | Var) or self.is_weight(e):
            return True
        if not is_float(e.dtype):
            return max(e.high, -e.low) < 2**16
        if isinstance(e, Load):
            return (inner := self._defined(e)) is not e and self._is_promoted(inner)
        return all(map(self._is_promoted, e.children))

    def _is_weight(self, e: Expr) -> bool:
        """Whether `e` is a softmax weight: `exp(x - max(x))`, perhaps masked, or divided by a sum of such terms."""
        match e:
            case Call("cast", (inner,)):
                return self.is_weight(inner)
            case Call("exp" | "exp2", (power,)):
                return self._is_below_maximum(power)
            case Call("select", (_, inner, Const(0.0)) | (_, Const(0.0), inner)):
                return self.is_weight(inner)
            case Call("mul", (inner, Const(factor)) | (Const(factor), inner)):
                return 1 / _LARGEST_WEIGHT_FACTOR <= factor <= _LARGEST_WEIGHT_FACTOR and self.is_weight(inner)
            case Call("mul", (a, b)):
                return any(self._is_sign(x) and self.is_weight(y) for x, y in ((a, b), (b, a)))
            case Call("div", (inner, total)):
                return self.is_weight(inner) and (term := self._term(total, "add")) is not None and self.is_weight(term)
        return (inner := self._defined(e)) is not e and self.is_weight(inner)

    def _bare(self, e: Expr) -> Expr:
        """`e` without the casts between floats and the stages around it."""
        while True:
            is_cast = isinstance(e, Call) and e.op == "cast" and is_float(e.args[0].dtype)
            if (inner := e.children[0] if is_cast else self._defined(e)) is e:
                return e
            e = inner

    def _term(self, e: Expr, combiner: str) -> Expr | None:
        """What is reduced, if `e` reads a reduction with `combiner`. It keeps that stage's reduced axes."""
        e = self._bare(e)
        op = self.program.operations.get(e.buffer) if isinstance(e, Load) else None
        if op is None or op.combiner != combiner or len(op.reduced) != 1:
            return None
        own = {axis.var: _renamed(axis.var) for axis in op.reduced}
        return substitute(op.value, own | {axis.var: index for axis, index in zip(op.spatial, e.children, strict=True)})

    def _is_below_maximum(self, power: Expr) -> bool:
        """Whether `power` is a positive multiple of `x - m`, where `m` is the maximum of `x` along an axis."""
        match self._bare(power):
            case Call("mul" | "div", (inner, Const(factor))) | Call("mul", (Const(factor), inner)) if factor > 0:
                return self._is_below_maximum(inner)
            case Call("sub", (Call("mul", (x, Const(a))), Call("mul", (m, Const(b))))) if a == b > 0:
                return self._bounds(m, x)
            case Call("sub", (x, m)):
                return self._bounds(m, x)
        return False

    def _bounds(self, m: Expr, x: Expr) -> bool:
        match self._bare(m):
            case Call("select", (_, Const(), inner) | (_, inner, Const())):  # a finite stand-in for an empty row's
                return self._bounds(inner, x)
            case Call("max", args):
                return any(self._bounds(side, x) for side in args)
        if (term := self._term(m, "max")) is None:
            return False
        term, x = (self._bare(expanded(self.program, e, self.program.operations)) for e in (term, x))
        match term:
            case Call("select", (outer, Call("select", (inner, _, least)) as kept, other)) if other is least:
                term = kept if set(conjuncts(outer)) <= set(conjuncts(inner)) else term  # it is masked twice
        reduced = [var for var in term.variables if var.kind == _REDUCED]
        positions = [e for e in walk(x) if e.dtype == INDEX]
        return term is x or any(substitute(term, dict.fromkeys(reduced, position)) is x for position in positions)

    def _magnitude(self, e: Expr) -> float:
        """A bound on the absolute value of `e`, where that is finite."""
        if not is_float(e.dtype):
            return max(e.high, -e.low)
        match e:
            case Const(value):
                return float(abs(value))
            case Call("cast", (inner,)):
                return self.magnitude(inner)
            case Call("exp" | "exp2") if self.is_weight(e):
                return 1
            case Call("tanh" | "erf" | "sin" | "cos"):
                return 1
            case Call("select", (_, a, b)):
                return max(self.magnitude(a), self.magnitude(b))
            case Call("min", (Call("max", (_, Const(least))), Const(greatest))):
                return float(max(abs(least), abs(greatest)))
            case Call("mul", (a, b)):
                return self.magnitude(a) * self.magnitude(b)
            case Call("div", (a, Const(divisor))) if divisor:
                return self.magnitude(a) / float(abs(divisor))
        return LARGEST.get(e.dtype, math.inf) if (inner := self._defined(e)) is e else self.magnitude(inner)


def _renamed(var: Var) -> Var:
    """A distinct variable for a reduced axis, which may share its name with an axis of the reader."""
    return Var(var.name, _REDUCED, var.dtype, var.least, var.greatest)
