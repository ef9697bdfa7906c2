"""Gathers and scatters. A gather out of range gives NaN, or 0 for integers, and a scatter out of range is dropped."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilesched.autotune.backend.aten.reductions import combiner_for, reduced
from tilesched.autotune.backend.aten.table import Context, converted, dimension, lowers, number, rounded
from tilesched.autotune.backend.graph.builder import only_load
from tilesched.autotune.backend.graph.indices import (
    Shape,
    axis,
    extent_of,
    is_below,
    ravel,
    shape_of,
    substituted,
    unravel,
    volume,
)
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, indices_of, with_index
from tilesched.ir.dtypes import is_float, is_integer
from tilesched.ir.expr import ONE, ZERO, Expr, Var, all_of, call, equal, inside, less, select
from tilesched.ir.program import identity
from tilesched.ir.rewrite import loads

Coordinates = Callable[[list[Expr]], Sequence[Expr]]
"""From the indices of the gathered or scattered elements to their places in the indexed tensor."""
_MOST_COMPARED = 2**24  # pairs of a place and a term
_COMBINERS = {"add": "add", "sum": "add", "mean": "add", "multiply": "mul", "prod": "mul", "amax": "max", "amin": "min"}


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


class _Scatter:
    """Each element of `x` reduces the terms whose place it is. The planner makes that linear in the terms."""

    def __init__(self, c: Context, x: Value, shape: Shape, coordinates: Coordinates) -> None:
        self.c, self.x = c, compute(x.shape, x.dtype, x.at)
        sources = [axis(n) for n in shape]
        places, own = coordinates(indices_of(sources))[: x.rank], indices_of(self.x.axes)
        shared: dict[Var, Expr] = {}
        for place, index, extent in zip(places, own, x.shape, strict=True):
            if isinstance(place, Var) and place in sources and place not in shared and extent_of(place) is extent:
                shared[place] = index
        self.terms = [var for var in sources if var not in shared and extent_of(var) is not ONE]
        if not loads(*places) and c.builder.points([*self.x.axes, *self.terms]) > _MOST_COMPARED:
            stored = (c.builder.store(Value(tuple(sources), e, "int64")).expr if e.children else e for e in places)
            places = list(stored)  # the planner scatters only by indices in memory
        self.is_hit = substituted(all_of(map(equal, places, own)), shared)
        self.source_indices = [substituted(index, shared) for index in indices_of(sources)]

    def _term(self, source: Value) -> Expr:
        return converted(source, self.x.dtype).broadcast_at(self.source_indices)

    def _reduced(self, axes: Sequence[Var], term: Expr, combiner: str, dtype: str) -> Expr:
        neutral = identity(combiner_for(combiner, dtype), dtype)
        hits = Value((*axes, *self.terms), select(self.is_hit, term, neutral), dtype)
        return reduced(self.c, hits, range(len(axes), hits.rank), combiner).expr if self.terms else hits.expr

    def _per_place(self, term: Expr, combiner: str, dtype: str) -> Expr:
        """Of a term that reads no source. It is the same along the dimensions that the indices do not choose."""
        return self._reduced([var for var in self.x.axes if var in self.is_hit.variables], term, combiner, dtype)

    def assigned(self, source: Value) -> Value:
        """The last term for a place wins."""
        is_hit, term = self.is_hit, self._term(source)
        if self.terms:
            extents = shape_of(self.terms)
            dtype = "int32" if volume(extents).high < 2**31 else "int64"
            last = self.c.builder.for_one_reader(self._per_place(ravel(self.terms, extents), "max", dtype))
            is_hit, term = less(-1, last), substituted(term, dict(zip(self.terms, unravel(last, extents), strict=True)))
        return replace(self.x, expr=select(is_hit, term, self.x.at(indices_of(self.x.axes))))

    def combined(self, source: Value, reduction: str, includes_old: bool = True) -> Value:
        dtype, old = self.x.dtype, self.x.at(indices_of(self.x.axes))
        combiner = combiner_for(_COMBINERS[reduction], dtype)
        total = self._reduced(self.x.axes, self._term(source), _COMBINERS[reduction], dtype)
        if includes_old and old is not identity(combiner, dtype):
            total = call(combiner, old, total)
        total = rounded(dtype, total) if is_integer(dtype) else total
        if reduction == "mean" or not includes_old:
            count = self._per_place(ONE, "add", "int32") + int(includes_old)
            if reduction == "mean" and dtype != "bool":
                total = total / number(count, dtype) if is_float(dtype) else total // count
            total = select(less(0, count), total, old)
        return replace(self.x, expr=total)


def _as_value(source: Any, dtype: str) -> Value:
    return source if isinstance(source, Value) else Value((), rounded(dtype, number(source, dtype)), dtype)


@lowers("index_put", "_unsafe_index_put")
def _index_put(c: Context, x: Value, indices: Sequence[Value | None], source: Value, accumulate: bool) -> Value:
    *others, mask = indices
    if mask and mask.dtype == "bool" and not any(others) and volume(source.shape) is ONE and not accumulate:
        value, first = converted(source, x.dtype).reshaped(()).expr, len(others)
        return c.compute(lambda i: select(mask.at(i[first : first + mask.rank]), value, x.at(i)))
    shape, coordinates = _advanced(x.shape, indices)
    scatter = _Scatter(c, x, shape, coordinates)
    source = source.reshaped(source.shape[max(source.rank - len(shape), 0) :])
    return scatter.combined(source, "add") if accumulate else scatter.assigned(source)


@lowers("scatter.src", "scatter.value", "scatter.reduce", "scatter.value_reduce", "scatter_reduce.two")
def _scatter(
    c: Context, x: Value, d: int, index: Value, source: Any, reduction: str | None = None, includes_old: bool = True
) -> Value:
    source = _as_value(source, x.dtype)
    source = source.reshaped(source.shape[: index.rank]) if source.rank > index.rank else source
    scatter = _Scatter(c, x, index.shape, lambda i: with_index(i, dimension(d, x.rank), index.at(i)))
    return scatter.combined(source, reduction, includes_old) if reduction else scatter.assigned(source)


@lowers("scatter_add")
def _scatter_add(c: Context, x: Value, d: int, index: Value, source: Value) -> Value:
    return _scatter(c, x, d, index, source, "add")


@lowers("index_reduce")
def _index_reduce(c: Context, x: Value, d: int, index: Value, source: Value, reduction: str, includes: bool) -> Value:
    d = dimension(d, x.rank)
    scatter = _Scatter(c, x, source.shape, lambda i: with_index(i, d, index.broadcast_at(i[d : d + 1] or [ZERO])))
    return scatter.combined(source, reduction, includes)


@lowers("embedding_dense_backward")
def _embedding_backward(c: Context, seed: Value, index: Value, _: Any, padding: Any, by_frequency: bool) -> Value:
    if by_frequency:
        raise Unsupported("it scales gradients by frequency")
    rows, zero = volume(index.shape), number(0, c.dtype)
    seed, index = seed.reshaped((rows, seed.shape[-1])), index.reshaped((rows,))
    scatter = _Scatter(c, c.compute(lambda _: zero), seed.shape, lambda i: [index.at(i[:1]), i[1]])
    total = scatter.combined(c.builder.operand(seed, (0, 1)), "add")
    return c.compute(lambda i: select(equal(i[0], padding), zero, total.at(i)))
