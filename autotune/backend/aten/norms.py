"""Batch norm for inference, as one multiply-add. The other norms are PyTorch's decompositions into reductions."""

from dataclasses import replace
from typing import Any

from tilesched.autotune.backend.aten.table import Context, lowers, number
from tilesched.autotune.backend.graph.values import Value
from tilesched.ir.dtypes import arithmetic_type
from tilesched.ir.expr import Expr, call, cast


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(c: Context, x: Value, weight: Value | None, bias: Value | None, *rest: Any) -> list[Value | None]:
    (mean, variance, _, eps), wide = rest, arithmetic_type(x.dtype)

    def channel(vector: Value | None, default: float = 0) -> Expr:
        return cast(wide, vector.at(mean.axes)) if vector else number(default, wide)

    inverse = call("rsqrt", channel(variance) + number(eps, wide))
    scales = c.builder.store(replace(mean, expr=channel(weight, 1) * inverse, dtype=wide))
    shifts = c.builder.store(replace(scales, expr=channel(bias) - channel(mean) * scales.expr))
    return [c.compute(lambda i: x.at(i) * scales.at(i[1:2]) + shifts.at(i[1:2])), None, None]
