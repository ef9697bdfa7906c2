"""Reductions and scans."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from tilesched.autotune.backend.aten.pointwise import divided
from tilesched.autotune.backend.aten.table import Context, converted, dimension, exact, lowers, number
from tilesched.autotune.backend.graph.builder import whole
from tilesched.autotune.backend.graph.indices import extent_of, ravel, volume
from tilesched.autotune.backend.graph.values import Value, indices_of, with_index
from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import is_float, is_narrow
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import ONE, ZERO, Const, Expr, call, select
from tilesched.ir.rewrite import loads

Dimensions = Sequence[int] | int | None
_ON_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
_MOST_EVALUATED = 2**20


def _listed(dimensions: Dimensions, rank: int) -> list[int]:
    given = [dimensions] if isinstance(dimensions, int) else dimensions or range(rank)
    return sorted(dimension(d, rank) for d in given)[:rank]


def _held(dtype: str) -> str:
    return "float32" if is_narrow(dtype) else dtype


def combiner_for(combiner: str, dtype: str) -> str:
    return _ON_BOOLEANS[combiner] if dtype == "bool" else combiner


def reduced(c: Context, x: Value, dimensions: Dimensions, combiner: str) -> Value:
    """The reduced dimensions keep an extent of 1."""
    total = c.builder.reduce(x, _listed(dimensions, x.rank), combiner_for(combiner, x.dtype), _held(x.dtype))
    return replace(total, dtype=x.dtype)


def _reduction(combiner: str, c: Context, x: Value, dimensions: Dimensions = None, *_: Any) -> Value:
    return reduced(c, converted(x, c.dtype), dimensions, combiner).reshaped(c.shape)


lowers("sum.dim_IntList", "prims::sum")(partial(_reduction, "add"))
lowers("prod.dim_int")(partial(_reduction, "mul"))
lowers("prod")(lambda c, x, _: _reduction("mul", c, x))
lowers("amax", "max")(partial(_reduction, "max"))
lowers("amin", "min")(partial(_reduction, "min"))


@lowers("any", "any.dim", "any.dims")
def _any(c: Context, x: Value, dimensions: Dimensions = None, *_: Any) -> Value:
    x = converted(x, "bool")
    return converted(x if dimensions == [] else reduced(c, x, dimensions, "max").reshaped(c.shape), c.dtype)


def _count(x: Value, dimensions: Dimensions) -> Expr:
    return number(volume(x.shape[d] for d in _listed(dimensions, x.rank)), x.dtype)


def _mean(c: Context, x: Value, dimensions: Dimensions) -> Value:
    total = reduced(c, x, dimensions, "add")
    return replace(total, expr=divided(total.expr, _count(x, dimensions)))


lowers("mean")(lambda c, x, _: _mean(c, converted(x, c.dtype), None).reshaped(c.shape))
lowers("mean.dim")(lambda c, x, dimensions, *_: _mean(c, converted(x, c.dtype), dimensions).reshaped(c.shape))


@lowers("var_mean.correction")
def _var_mean(c: Context, x: Value, dimensions: Dimensions, correction: Any = 1, *_: Any) -> tuple[Value, Value]:
    x = x if c.builder.is_free(x) else c.builder.store(x)
    mean = _mean(c, x, dimensions)
    centred = x.expr - mean.broadcast_at(indices_of(x.axes))
    squares = reduced(c, replace(x, expr=centred * centred), dimensions, "add")
    count, less = _count(x, dimensions), number(1 if correction is None else correction, x.dtype)
    if isinstance(count, Const) and isinstance(less, Const):
        divisor: Expr = number(max(count.value - less.value, 0), x.dtype)
    else:
        divisor = call("max", count - less, number(0, x.dtype))
    return replace(squares, expr=divided(squares.expr, divisor)).reshaped(c.shape), mean.reshaped(c.shape)


lowers("var.correction", "prims::var")(lambda *arguments: _var_mean(*arguments)[0])


def _extremum(combiner: str, c: Context, x: Value, d: int | None, *_: Any) -> tuple[Value, Value]:
    """The extreme value, and the first position that has it. NaN is extreme."""
    x = exact(x if c.builder.is_free(x) else c.builder.store(x))
    best, indices, along = reduced(c, x, d, combiner), indices_of(x.axes), _listed(d, x.rank)
    found = call("eq", x.expr, best.broadcast_at(indices))
    found = call("or", found, call("isnan", x.expr)) if is_float(x.dtype) else found
    shape = [x.shape[n] for n in along]
    position = select(found, ravel([indices[n] for n in along], shape), volume(shape))
    first = reduced(c, Value(x.axes, position, "int32" if position.high < 2**31 else "int64"), d, "min")
    return best.reshaped(c.shape), replace(first, dtype="int64").reshaped(c.shape)


for _combiner in ("max", "min"):
    lowers(f"{_combiner}.dim")(partial(_extremum, _combiner))
    lowers(f"arg{_combiner}")(partial(lambda *arguments: _extremum(*arguments)[1], _combiner))


def _is_zero(x: Value) -> bool:
    """Whether a function of positions alone is 0 everywhere, as a test for gaps in `arange` is."""
    axes = list(x.expr.variables)
    if loads(x.expr) or any(var not in x.axes or extent_of(var).variables for var in axes):
        return False
    extents = [extent_of(var).high for var in axes]
    points = dict(zip(axes, np.indices(extents, sparse=True), strict=True))
    return math.prod(extents) <= _MOST_EVALUATED and not np.any(evaluate(x.expr, points))


def _scan(combiner: str, c: Context, x: Value, d: int, *_: Any) -> Value:
    x, builder = converted(x, c.dtype), c.builder
    if not x.rank or x.shape[d := dimension(d, x.rank)] is ONE:
        return x
    if _is_zero(x):
        return replace(x, expr=number(0, x.dtype))
    axes = builder.memory_order(x.expr, [var for var in x.axes if extent_of(var) is not ONE])
    steps = whole_axis("step", ZERO, x.axes[d] + 1, reduced=True)
    term = builder.views.simplified(x.at(with_index(indices_of(x.axes), d, steps.var)))
    combiner, declared = combiner_for(combiner, x.dtype), x.dtype if is_narrow(x.dtype) else None
    stage = builder.add([*map(whole, axes), steps], term, _held(x.dtype), combiner, declared=declared)
    return replace(x, expr=builder.element(stage, axes))


lowers("cumsum")(partial(_scan, "add"))
lowers("cumprod")(partial(_scan, "mul"))
