"""Operators that only move elements: views, copies, concatenation and padding."""

from collections.abc import Sequence
from typing import Any

import torch

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.aten.table import Context, converted, dimension, lowers, number, rounded
from tilesched.autotune.backend.graph.indices import divide
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, with_index
from tilesched.ir.dtypes import BITS, SATURATES_AT, is_narrow
from tilesched.ir.expr import ONE, ZERO, Expr, all_of, equal, less, maximum, minimum, select, wrap

Integer = int | Expr


@lowers("alias", "clone", "lift_fresh_copy")
def _same(c: Context, x: Value, *_: Any) -> Value:
    return x


@lowers("view", "_unsafe_view", "unsqueeze", "squeeze", "squeeze.dim", "squeeze.dims")
def _reshape(c: Context, x: Value, *_: Any) -> Value:
    return x.reshaped(c.shape)


@lowers("permute")
def _permute(c: Context, x: Value, order: Sequence[int]) -> Value:
    return x.permuted(order[: x.rank])


@lowers("t", "transpose.int")
def _transpose(c: Context, x: Value, a: int = 0, b: int = -1) -> Value:
    a, b = dimension(a, x.rank), dimension(b, x.rank)
    return x.permuted([{a: b, b: a}.get(d, d) for d in range(x.rank)])


@lowers("expand")
def _expand(c: Context, x: Value, *_: Any) -> Value:
    return (x if x.shape == c.shape else c.builder.before_broadcast(x)).expanded(c.shape)


def _is_clamped(node: Any, limit: float) -> bool:
    if node.target is not torch.ops.aten.clamp.default:
        return False
    return all(isinstance(bound, int | float) and abs(bound) <= limit for bound in nodes.arguments_of(node)[1:])


@lowers("_to_copy", "prims::convert_element_type")
def _convert(c: Context, x: Value, *_: Any) -> Value:
    if c.dtype in SATURATES_AT and not _is_clamped(c.node.args[0], SATURATES_AT[c.dtype]):
        raise Unsupported("it converts to float8 without a clamp before, and a kernel would saturate")
    if is_narrow(x.dtype) and BITS[c.dtype] > BITS[x.dtype] and nodes.is_shared(c.node) and not c.builder.is_free(x):
        x = c.builder.store(x)  # in half the bytes
    return converted(x, c.dtype)


@lowers("copy")
def _copy(c: Context, _: Any, source: Value, *__: Any) -> Value:
    return converted(source, c.dtype).expanded(c.shape)


def _from_the_end(position: Integer, extent: Expr) -> Expr:
    return select(less(position, 0), extent + position, wrap(position))


def _bound(position: Integer | None, extent: Expr, default: Expr) -> Expr:
    return default if position is None else maximum(_from_the_end(position, extent), 0)


@lowers("slice.Tensor")
def _slice(c: Context, x: Value, d: int, start: Integer | None, _: Any, step: Integer) -> Value:
    first = _bound(start, x.shape[d := dimension(d, x.rank)], ZERO)
    return c.compute(lambda i: x.at(with_index(i, d, first + i[d] * step)))


@lowers("select.int")
def _select(c: Context, x: Value, d: int, position: Integer) -> Value:
    d = dimension(d, x.rank)
    return c.compute(lambda i: x.at([*i[:d], _from_the_end(position, x.shape[d]), *i[d:]]))


@lowers("split_with_sizes")
def _split(c: Context, x: Value, sizes: Sequence[Integer], d: int) -> list[Value]:
    d = dimension(d, x.rank)

    def part(n: int) -> Value:
        shape, first = c.builder.sizes.shape(c.example(n).shape), sum(sizes[:n], ZERO)
        return compute(shape, x.dtype, lambda i: x.at(with_index(i, d, i[d] + first)))

    return [part(n) for n in range(len(sizes))]


@lowers("diagonal")
def _diagonal(c: Context, x: Value, offset: int, a: int, b: int) -> Value:
    def element(i: list[Expr]) -> Expr:
        others, own = iter(i), {a % x.rank: i[-1] + max(-offset, 0), b % x.rank: i[-1] + max(offset, 0)}
        return x.at([own[d] if d in own else next(others) for d in range(x.rank)])

    return c.compute(element)


@lowers("unfold")
def _unfold(c: Context, x: Value, d: int, _: Any, step: Integer) -> Value:
    d = dimension(d, x.rank)
    return c.compute(lambda i: x.at(with_index(i[:-1], d, i[d] * step + i[-1])[: x.rank]))


@lowers("flip", "prims::rev")
def _flip(c: Context, x: Value, dimensions: Sequence[int]) -> Value:
    own = {dimension(d, x.rank) for d in dimensions}
    return c.compute(lambda i: x.at([x.shape[d] - 1 - index if d in own else index for d, index in enumerate(i)]))


@lowers("repeat")
def _repeat(c: Context, x: Value, _: Any) -> Value:
    def element(i: list[Expr]) -> Expr:
        return x.at([divide(index, n)[1] for index, n in zip(i[len(i) - x.rank :], x.shape, strict=True)])

    return c.compute(element)


@lowers("cat")
def _cat(c: Context, given: Sequence[Value | None], d: int) -> Value:
    parts, d = [converted(x, c.dtype) for x in given if x], dimension(d, len(c.shape))

    def joined(i: list[Expr], own: Sequence[Value]) -> Expr:
        if len(own) == 1:
            return own[0].broadcast_at(i)
        first, rest = own[: len(own) // 2], own[len(own) // 2 :]
        size = sum((x.shape[d] for x in first), ZERO)
        return select(less(i[d], size), joined(i, first), joined(with_index(i, d, i[d] - size), rest))

    return c.compute(lambda i: joined(i, parts))


def _within(index: Expr, extent: Expr, before: Integer, after: Integer) -> Expr:
    tests = [(before, less(-1, index)), (after, less(index, extent))]
    return all_of(test for padding, test in tests if wrap(padding).high > 0)


@lowers("constant_pad_nd")
def _pad(c: Context, x: Value, padding: Sequence[Integer], fill: Any) -> Value:
    pairs = [*zip(padding[::2], padding[1::2], strict=True), *[(0, 0)] * (x.rank - len(padding) // 2)][::-1]

    def element(i: list[Expr]) -> Expr:
        at = [index - before for index, (before, _) in zip(i, pairs, strict=True)]
        inside = all_of(_within(index, n, *pair) for index, n, pair in zip(at, x.shape, pairs, strict=True))
        return select(inside, x.broadcast_at(at), rounded(x.dtype, number(fill, x.dtype)))

    return c.compute(element)


@lowers("slice_scatter")
def _slice_scatter(c: Context, x: Value, source: Value, d: int, start: Any, stop: Any, step: Integer) -> Value:
    extent, source = x.shape[d := dimension(d, x.rank)], converted(source, x.dtype)
    first, last = _bound(start, extent, ZERO), minimum(_bound(stop, extent, extent), extent)
    if source.shape == x.shape:
        return source

    def element(i: list[Expr]) -> Expr:
        position, rest = divide(i[d] - first, wrap(step))
        inside = all_of([less(first - 1, i[d]), less(i[d], last), equal(rest, 0)])
        return select(inside, source.broadcast_at(with_index(i, d, position)), x.at(i))

    return c.compute(element)


@lowers("diagonal_scatter")
def _diagonal_scatter(c: Context, x: Value, source: Value, offset: int, a: int, b: int) -> Value:
    a, b, source = a % x.rank, b % x.rank, converted(source, x.dtype)

    def element(i: list[Expr]) -> Expr:
        at = [*(index for d, index in enumerate(i) if d not in (a, b)), i[a if offset >= 0 else b]]
        return select(equal(i[a] + offset, i[b]), source.broadcast_at(at), x.at(i))

    return c.compute(element)


@lowers("select_scatter")
def _select_scatter(c: Context, x: Value, source: Value, d: int, position: Integer) -> Value:
    extent, source = x.shape[d := dimension(d, x.rank)], converted(source, x.dtype)
    if source.rank != x.rank - 1:
        raise Unsupported("its source has the wrong rank")
    at = ZERO if extent is ONE else _from_the_end(position, extent)
    return c.compute(lambda i: select(equal(i[d], at), source.at([*i[:d], *i[d + 1 :]]), x.at(i)))
