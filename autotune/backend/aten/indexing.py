"""Gathers and scatters. A gather out of range gives NaN, or 0 for integers, and a scatter out of range is dropped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilesched.autotune.backend.aten.reductions import reduced
from tilesched.autotune.backend.aten.table import Context, converted, dimension, lowers, number, rounded
from tilesched.autotune.backend.graph.builder import only_load
from tilesched.autotune.backend.graph.indices import (
    Shape,
    axis,
    extent_of,
    is_below,
    ravel,
    substituted,
    unravel,
    volume,
)
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, indices_of, with_index
from tilesched.ir.dtypes import is_float, is_integer
from tilesched.ir.expr import ONE, ZERO, Expr, Var, all_of, call, const, equal, inside, less, select
from tilesched.ir.rewrite import loads

Coordinates = Callable[[list[Expr]], Sequence[Expr]]
"""From the indices of the gathered or scattered elements to their places in the indexed tensor."""


def _gathered(c: Context, x: Value, coordinates: Coordinates) -> Value:
    def element(i: list[Expr]) -> Expr:
        at = coordinates(i)[: x.rank]
        unsure = [d for d, index in enumerate(at) if not is_below(index, x.shape[d]) and loads(index)]
        source = c.builder.operand(x, unsure) if unsure and loads(x.expr) and only_load(x.expr) else x
        if unsure and c.builder.points(x.axes) <= math.prod(map(c.builder.sizes.hint, c.shape)):
            source = c.builder.before_broadcast(source)
        within = inside([at[d] for d in unsure], [x.shape[d] for d in unsure])
        return select(within, source.broadcast_at(at), number(math.nan if is_float(x.dtype) else 0, x.dtype))

    return c.compute(element)


@lowers("embedding")
def _embedding(c: Context, table: Value, index: Value, *_: Any) -> Value:
    index = c.builder.before_broadcast(index)
    return _gathered(c, table, lambda i: [index.at(i[:-1]), i[-1]])


@lowers("index_select")
def _index_select(c: Context, x: Value, d: int, index: Value) -> Value:
    d = dimension(d, x.rank)
    return _gathered(c, x, lambda i: with_index(i, d, index.broadcast_at(i[d : d + 1] or [ZERO])))


@lowers("gather")
def _gather(c: Context, x: Value, d: int, index: Value, _: Any) -> Value:
    return _gathered(c, x, lambda i: with_index(i, dimension(d, x.rank), index.at(i)))


def _advanced(shape: Shape, given: Sequence[Value | None]) -> tuple[Shape, Coordinates]:
    """The shape of `x[given]`, and where its elements are in `x`."""
    indices = {d: index for d, index in enumerate(given) if index}
    if not all(is_integer(x.dtype) and x.dtype != "uint8" for x in indices.values()):
        raise Unsupported("it is indexed by a boolean mask")
    rank, others = max(x.rank for x in indices.values()), [d for d in range(len(shape)) if d not in indices]
    columns = zip(*([ONE] * (rank - x.rank) + list(x.shape) for x in indices.values()), strict=True)
    common = [next((n for n in column if n is not ONE), ONE) for column in columns]
    first = min(indices) if max(indices) - min(indices) < len(indices) else 0

    def coordinates(i: list[Expr]) -> list[Expr]:
        found = dict(zip(others, [*i[:first], *i[first + rank :]], strict=True))
        for d, index in indices.items():
            at = index.broadcast_at(i[first : first + rank])
            found[d] = select(less(at, 0), at + shape[d], at)
        return [found[d] for d in range(len(shape))]

    kept = [shape[d] for d in others]
    return (*kept[:first], *common, *kept[first:]), coordinates


@lowers("index.Tensor", "_unsafe_index.Tensor")
def _index(c: Context, x: Value, indices: Sequence[Value | None]) -> Value:
    return _gathered(c, x, _advanced(x.shape, indices)[1])


def _scattered(c: Context, x: Value, source: Value, coordinates: Coordinates, combiner: str | None) -> Value:
    """`x` with the elements of `source` combined into their places. Without a combiner, the last one wins."""
    source, axes = converted(source, x.dtype), tuple(map(axis, x.shape))
    places, own = coordinates(indices_of(source.axes))[: x.rank], indices_of(axes)
    shared: dict[Var, Expr] = {}
    for place, index, extent in zip(places, own, x.shape, strict=True):
        if isinstance(place, Var) and place not in shared and extent_of(place) is extent:
            shared[place] = index
    named = substituted(all_of(equal(place, index) for place, index in zip(places, own, strict=True)), shared)
    terms = [var for var in source.axes if var not in shared and extent_of(var) is not ONE]
    value, old, along = substituted(source.expr, shared), x.at(own), range(x.rank, x.rank + len(terms))
    if combiner:
        neutral = number({"add": 0, "mul": 1}[combiner], x.dtype)
        total = (
            reduced(c, Value((*axes, *terms), select(named, value, neutral), x.dtype), along, combiner)
            if terms
            else None
        )
        value = total.expr if total else select(named, value, neutral)
        result = call({"add": "or", "mul": "and"}[combiner] if x.dtype == "bool" else combiner, old, value)
        result = value if old is neutral else result
        return Value(axes, rounded(x.dtype, result) if is_integer(x.dtype) else result, x.dtype)
    if terms:
        used, extents = [var for var in axes if var in named.variables], [extent_of(var) for var in terms]
        dtype = "int32" if volume(extents).high < 2**31 else "int64"
        lowest = const(-(2**31) if dtype == "int32" else -(2**63))
        positions = Value((*used, *terms), select(named, ravel(terms, extents), lowest), dtype)
        last = reduced(c, positions, range(len(used), positions.rank), "max").expr
        named, value = less(-1, last), substituted(value, dict(zip(terms, unravel(last, extents), strict=True)))
    return Value(axes, select(named, value, old), x.dtype)


def _spread(c: Context, source: Any, shape: Shape, dtype: str) -> Value:
    if isinstance(source, Value):
        return compute(shape, source.dtype, source.broadcast_at)
    return compute(shape, dtype, lambda _: rounded(dtype, number(source, dtype)))


@lowers("index_put", "_unsafe_index_put")
def _index_put(c: Context, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool) -> Value:
    mask = indices[-1]
    if mask and mask.dtype == "bool" and not any(indices[:-1]) and volume(source.shape) is ONE:
        value = converted(source, x.dtype).reshaped(()).expr
        if not accumulate:
            first = len(indices) - 1
            return c.compute(lambda i: select(mask.at(i[first : first + mask.rank]), value, x.at(i)))
    shape, coordinates = _advanced(x.shape, indices)
    source = source.reshaped(source.shape[max(source.rank - len(shape), 0) :])
    return _scattered(c, x, _spread(c, source, shape, x.dtype), coordinates, "add" if accumulate else None)


def _scatter(combiner: str | None, c: Context, x: Value, d: int, index: Value, source: Any) -> Value:
    if isinstance(source, Value):
        source = replace(source.reshaped(source.shape[: index.rank] or (ONE,) * index.rank))
        source = compute(index.shape, source.dtype, source.at)
    else:
        source = _spread(c, source, index.shape, x.dtype)
    return _scattered(c, x, source, lambda i: with_index(i, dimension(d, x.rank), index.at(i)), combiner)


lowers("scatter.src", "scatter.value")(partial(_scatter, None))
lowers("scatter_add")(partial(_scatter, "add"))


@lowers("embedding_dense_backward")
def _embedding_backward(c: Context, seed: Value, index: Value, _: Any, padding: Any, by_frequency: bool) -> Value:
    if by_frequency:
        raise Unsupported("it scales gradients by frequency")
    rows = (volume(index.shape),)
    seed, index = seed.reshaped((*rows, seed.shape[-1])), index.reshaped(rows)
    zeros = _spread(c, 0, c.shape, c.dtype)
    total = _scattered(c, zeros, c.builder.operand(seed, (0, 1)), lambda i: [index.at(i[:1]), i[1]], "add")
    return c.compute(lambda i: select(equal(i[0], padding), number(0, c.dtype), total.at(i)))
