"""Grouped matmuls, as a mixture of experts has them: runs of rows with weights of their own, or runs of K."""

from typing import Any

from tilesched.autotune.backend.aten.matmul import rounded_result
from tilesched.autotune.backend.aten.table import Context, lowers, number
from tilesched.autotune.backend.graph.builder import Builder, whole
from tilesched.autotune.backend.graph.indices import axis
from tilesched.autotune.backend.graph.values import Unsupported, Value
from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import INDEX, is_narrow
from tilesched.ir.expr import cast, less, maximum, minimum, select, wrap


@lowers("_grouped_mm")
def _grouped_mm(c: Context, a: Value, b: Value, ends: Value | None, bias: Value | None, _: Any) -> Value:
    if not (ends and a.rank == 2 and is_narrow(a.dtype) and c.dtype == a.dtype) or bias:
        raise Unsupported("only a matrix of 16-bit floats, in groups of rows or of columns, is in the table")
    builder = c.builder
    a, b, ends = (builder.operand(x, range(x.rank)) for x in (a, b, ends))
    with builder.anchoring():
        total = _by_rows(builder, a, b, ends) if b.rank == 3 else _by_depth(builder, a, b, ends)
    return rounded_result(builder, total)


def _by_rows(builder: Builder, a: Value, b: Value, ends: Value) -> Value:
    """The rows beyond the last group, which PyTorch leaves unwritten, are zero."""
    g, i, j, k = map(axis, (b.shape[0], a.shape[0], b.shape[2], a.shape[1]))
    group = builder.rigid([i], cast(INDEX, less(ends.at([g]), i + 1)), "int32", "add", [g]).expr
    weight = b.at([minimum(group, b.shape[0] - 1), k, j])
    total = builder.rigid([i, j], a.at([i, k]) * weight, a.dtype, "add", [k])
    return Value((i, j), select(less(group, b.shape[0]), total.expr, number(0, a.dtype)), a.dtype)


def _by_depth(builder: Builder, a: Value, b: Value, ends: Value) -> Value:
    g, i, j = axes = tuple(map(axis, (ends.shape[0], a.shape[0], b.shape[1])))
    first = select(less(0, g), ends.at([maximum(g - 1, 0)]), wrap(0))
    k = whole_axis("k", first, ends.at([g]) - first, reduced=True)
    term = a.at([i, k.var]) * b.at([k.var, j])
    stage = builder.add([*map(whole, axes), k], term, "float32", "add", declared=a.dtype)
    return Value(axes, builder.element(stage, axes), a.dtype)
