"""Matmuls of float8, with a scale for each tensor, or for each row and each column."""

from collections.abc import Sequence
from typing import Any

from tilesched.autotune.backend.aten.matmul import matmul
from tilesched.autotune.backend.aten.table import Context, lowers
from tilesched.autotune.backend.graph.indices import volume
from tilesched.autotune.backend.graph.values import Unsupported, Value
from tilesched.ir.expr import ONE, Expr


def _scale(given: Value, shape: tuple[Expr, Expr]) -> Value:
    if given.dtype != "float32" or not (volume(given.shape) is ONE or given.shape == shape):
        raise Unsupported("it has a scale for each block")
    return given.reshaped(()) if volume(given.shape) is ONE else given


@lowers("_scaled_mm")
def _scaled_mm(c: Context, a: Value, b: Value, a_scale: Value, b_scale: Value, bias: Value | None, *_: Any) -> Value:
    """The result's scale applies only to a result in float8, which stays with PyTorch."""
    rows, columns = c.shape
    scales = [c.builder.before_broadcast(x) for x in (_scale(a_scale, (rows, ONE)), _scale(b_scale, (ONE, columns)))]

    def finish(total: Expr, i: list[Expr]) -> Expr:
        total = total * scales[0].broadcast_at(i) * scales[1].broadcast_at(i)
        return total + bias.reshaped((columns,)).at(i[1:]) if bias else total

    return matmul(c, a, b, False, finish)


@lowers("_scaled_mm_v2")
def _scaled_mm_v2(c: Context, a: Value, b: Value, a_scales: Sequence[Value], *rest: Any) -> Value:
    _, _, b_scales, _, _, bias, _, contracted, _ = rest
    if len(a_scales) != 1 or len(b_scales) != 1 or contracted:
        raise Unsupported("it has two levels of scales, or names the contracted dimensions")
    return _scaled_mm(c, a, b, a_scales[0], b_scales[0], bias)
