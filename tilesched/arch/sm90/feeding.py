"""Which matrix products TMA can feed to `wgmma`, judged before any tiling."""

from collections.abc import Container

from tilesched.arch.instruction import Unfit
from tilesched.arch.sm90 import tma, wgmma
from tilesched.ir.contraction import contraction
from tilesched.ir.dtypes import size_of
from tilesched.ir.expr import Load, divides
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads
from tilesched.ir.text import show


def matrix_axes(op: Operation, program: Program, on_chip: Container[str] = ()) -> tuple[Axis, Axis, Axis]:
    """The axes to tile as M, N and K; all others must be split by 1. Raises `Unfit`."""
    product = contraction(op)
    if product is None or not product.m or not product.n:
        raise Unfit(
            "its terms are not plain products of two tensors' elements. Compute each operand in a stage of its own."
        )
    wgmma.check_types(product.a, product.b)
    operands = (product.a, product.b)

    def longest(axes: tuple[Axis, ...]) -> Axis:
        contiguous = [axis for axis in axes if any(axis.var in x.indices[-1].variables for x in operands)]
        return max(reversed(contiguous or axes), key=lambda axis: axis.size.high)

    m, n, k = longest(product.m), longest(product.n), longest(product.k)
    for axis in product.k:
        if (
            loads(axis.start, axis.size)
            or any(v.kind == "axis" for v in axis.start.variables | axis.size.variables)
            or axis.start.low < 0
        ):
            raise Unfit(f"the range of {axis.var.name} varies from one element to the next, or starts below 0.")
    for operand, outer in zip(operands, (m, n), strict=True):
        if program.by_name[operand.buffer].memory == "global" and operand.buffer not in on_chip:
            tma.check_addressable(program.by_name[operand.buffer])
        _check_matrix(operand, outer, k)
    return m, n, k


def _check_matrix(operand: Load, outer: Axis, k: Axis) -> None:
    tiled = {outer.var, k.var}
    used = [(index, axis) for index in operand.indices for axis in (outer, k) if axis.var in index.variables]
    if (
        len(used) != 2
        or used[0][1] is used[1][1]
        or any((index - axis.var).variables & tiled for index, axis in used)
        or used[1][0] is not operand.indices[-1]
    ):
        raise Unfit(f"{show(operand)} is not a matrix whose rows or columns are contiguous.")
    index, axis = used[1]
    if not divides(tma.ALIGNMENT, (index - axis.var + axis.start) * size_of(operand.dtype)):
        raise Unfit(f"{show(operand)} does not start at a multiple of {tma.ALIGNMENT} bytes in its rows.")
