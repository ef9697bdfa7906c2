"""Matmuls."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from tilesched.autotune.backend.aten.table import Context, lowers, number
from tilesched.autotune.backend.graph.builder import Builder, Stage
from tilesched.autotune.backend.graph.indices import axis
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, indices_of
from tilesched.ir.dtypes import arithmetic_type, is_float, is_narrow
from tilesched.ir.expr import ONE, Expr

_WIDEST_HEAD = 576


def matmul(
    c: Context, a: Value, b: Value, tf32: bool, finish: Callable[[Expr, list[Expr]], Expr] = lambda x, _: x
) -> Value:
    """`a @ b`, with at most one batch dimension. `finish` gets each sum and its indices, before it is rounded."""
    builder, (*batch, rows, depth), columns = c.builder, a.shape, b.shape[-1]
    if not is_float(a.dtype) and a.dtype != "int8":
        raise Unsupported(f"it multiplies matrices of {a.dtype}")
    if depth is ONE:
        a, b = builder.before_broadcast(a), builder.before_broadcast(b)
        return compute((*batch, rows, columns), c.dtype, lambda i: finish(a.broadcast_at(i) * b.broadcast_at(i), i))
    a, b = builder.operand(a, (-2, -1)), builder.operand(b, (-2, -1))
    if ONE in (rows, columns) and is_float(a.dtype) and not batch:
        return _matrix_by_vector(c, a, b, finish)
    *outer, i, j = axes = [axis(extent) for extent in (*batch, rows, columns)]
    with builder.anchoring(tf32 and a.dtype == "float32"):
        k = axis(depth)
        total = builder.rigid(axes, a.at([*outer, i, k]) * b.at([*outer, k, j]), c.dtype, "add", [k])
    stage = builder.stages[builder.sources(total.expr)[0]]
    stage.flexible = frozenset(outer)
    if builder.sizes.hint(columns) <= _WIDEST_HEAD:
        _chain(builder, stage, *(builder.sources(x.expr)[0] for x in (a, b)))
    return rounded_result(builder, replace(total, expr=finish(total.expr, indices_of(axes))))


def _matrix_by_vector(c: Context, a: Value, b: Value, finish: Callable[[Expr, list[Expr]], Expr]) -> Value:
    """No element of the matrix is used twice, so this is a reduction for threads, and not for tensor cores."""
    builder, shape = c.builder, (*a.shape, b.shape[1])
    terms = compute(shape, c.dtype, lambda i: a.at(i[:2]) * b.at(i[1:]))
    with builder.anchoring():
        total = builder.reduce(terms, [1], "add", arithmetic_type(c.dtype), shared=False).reshaped(shape[::2])
    return rounded_result(builder, Value(total.axes, finish(total.expr, indices_of(total.axes)), c.dtype))


def rounded_result(builder: Builder, total: Value) -> Value:
    """Store a sum in its declared type, so that no later level reads the accumulator."""
    if not is_narrow(total.dtype):
        return total
    stored = builder.store(total)
    builder.stages[builder.sources(stored.expr)[0]].rounds = True
    return stored


def _chain(builder: Builder, stage: Stage, a: str, b: str) -> None:
    """Keep a matmul at the level of its first operand, if that is a function of scores: attention, written out."""
    level, waiting, seen = builder.level_of(a), [a], dict[str, Stage]()
    while waiting:
        source = builder.stages.get(waiting.pop())
        if source and source.level == level and source.name not in seen:
            seen[source.name] = source
            waiting += [] if source.anchors else builder.sources(source.value)
    anchors = [x for x in seen.values() if x.anchors]
    are_scores = all(
        x.combiner
        and not x.chained
        and len(x.axes) == len(stage.axes)
        and builder.sizes.hint(x.axes[-1].size) <= _WIDEST_HEAD
        for x in anchors
    )
    is_attention = stage.flexible or any(x.combiner == "max" for x in seen.values())
    if anchors and are_scores and is_attention and builder.level_of(b) < level >= builder.lowest_level:
        stage.level, stage.chained = level, True


@lowers("mm", "bmm", "_int_mm")
def _mm(c: Context, a: Value, b: Value) -> Value:
    return matmul(c, a, b, c.switches.matmul_tf32)


@lowers("addmm", "baddbmm")
def _addmm(c: Context, bias: Value, a: Value, b: Value, beta: Any, alpha: Any) -> Value:
    bias = c.builder.before_broadcast(bias) if bias.shape != c.shape else bias

    def finish(total: Expr, indices: list[Expr]) -> Expr:
        total = total * number(alpha, c.dtype)
        return total if beta == 0 else total + bias.broadcast_at(indices) * number(beta, c.dtype)

    return matmul(c, a, b, c.switches.matmul_tf32, finish)
