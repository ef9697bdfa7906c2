"""Seeing a reduction as a matrix product."""

from dataclasses import dataclass

from tilesched.ir.dtypes import arithmetic_type
from tilesched.ir.expr import Call, Expr, Load
from tilesched.ir.program import Axis, Operation


@dataclass(frozen=True)
class Contraction:
    """`sum over k of a[batch, m, k] * b[batch, n, k]`. `a` is the operand that the result's rows index."""

    a: Load
    b: Load
    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]


def unwidened(e: Expr) -> Expr:
    """`e` without the cast that brought a stored element into arithmetic."""
    if isinstance(e, Call) and e.op == "cast" and e.dtype == arithmetic_type(e.args[0].dtype):
        return e.args[0]
    return e


def contraction(op: Operation) -> Contraction | None:
    value = op.value
    if op.combiner != "add" or not isinstance(value, Call) or value.op != "mul":
        return None
    a, b = map(unwidened, value.args)
    if not isinstance(a, Load) or not isinstance(b, Load):
        return None

    def only(operand: Load, other: Load) -> tuple[Axis, ...]:
        return tuple(axis for axis in op.spatial if axis.var in operand.variables - other.variables)

    m, n = only(a, b), only(b, a)
    if m and n and op.axes.index(m[-1]) > op.axes.index(n[-1]):
        a, b, m, n = b, a, n, m
    return Contraction(a, b, tuple(axis for axis in op.spatial if axis not in m + n), m, n, op.reduced)


def kind_of(op: Operation) -> str:
    """One of "copy", "map", "reduce" and "mma"."""
    if op.combiner is None:
        return "copy" if isinstance(op.value, Load) else "map"
    product = contraction(op)
    return "mma" if product and product.m and product.n else "reduce"


def is_matrix_product(op: Operation) -> bool:
    """Whether a sum reuses its operands as a matrix product does, even if it computes them on the way."""
    summed, spatial = ({axis.var for axis in axes} for axes in (op.reduced, op.spatial))
    spans = [load.variables & spatial for load in op.reads if load.variables & summed]
    return op.combiner == "add" and any(a - b and b - a for a in spans for b in spans)
