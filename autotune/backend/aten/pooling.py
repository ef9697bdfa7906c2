"""Max and average pooling of images, and their gradients."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from tilesched.autotune.backend.aten.convolution import each, padded
from tilesched.autotune.backend.aten.matmul import rounded_result
from tilesched.autotune.backend.aten.table import Context, lowers, number
from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.gradients import Differentiated
from tilesched.autotune.backend.graph.indices import Shape, axis, ravel, volume
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute
from tilesched.ir.dtypes import is_float
from tilesched.ir.expr import Const, Expr, all_of, call, const, equal, inside, less, maximum, minimum, select, wrap

_RANK = 2
_MOST_UNROLLED = 16


@dataclass(frozen=True)
class _Windows:
    sizes: list[int]
    strides: list[int]
    padding: list[int]
    gaps: list[int]

    @classmethod
    def of(
        cls, sizes: Sequence[int], strides: Sequence[int], padding: Sequence[int], gaps: Sequence[int]
    ) -> "_Windows":
        return cls(*(each(x, _RANK) for x in (sizes, strides or sizes, padding, gaps)))

    def reduce(
        self,
        builder: Builder,
        x: Value,
        shape: Shape,
        fill: float,
        combiner: str,
        dtype: str,
        term: Callable[[Expr, list[Expr], list[Expr]], Expr] = lambda element, *_: element,
    ) -> Value:
        """`term` gets an element, the result's indices and the element's pixel."""
        layout = list(zip(self.sizes, self.strides, self.gaps, strict=True))
        reach = tuple((n - 1) * s + (k - 1) * gap + 1 for n, (k, s, gap) in zip(shape[-_RANK:], layout, strict=True))
        image, axes, taps = (
            padded(builder, x, reach, self.padding, fill),
            list(map(axis, shape)),
            [axis(const(k)) for k in self.sizes],
        )
        slid = [i * s + r * gap for i, r, (_, s, gap) in zip(axes[-_RANK:], taps, layout, strict=True)]
        pixel = [at - p for at, p in zip(slid, self.padding, strict=True)]
        value = term(image.at([*axes[:-_RANK], *slid]), [*axes], pixel)
        return replace(
            builder.rigid([axes[d] for d in builder.order_of(x)], value, dtype, combiner, taps), axes=tuple(axes)
        )


def _image(c: Context, x: Value) -> Value:
    if not is_float(x.dtype):
        raise Unsupported("it pools integers")
    return c.builder.operand(x, range(x.rank))


@lowers("max_pool2d_with_indices")
def _max_pool(c: Context, x: Value, *options: Any) -> tuple[Value, Value | None]:
    builder, windows, x, first = c.builder, _Windows.of(*options[:4]), _image(c, x), None

    def position(element: Expr, at: list[Expr], pixel: list[Expr]) -> Expr:
        is_best = call("or", call("eq", element, best.at(at)), call("isnan", element))
        size = x.shape[-_RANK:]
        return select(call("and", is_best, inside(pixel, size)), ravel(pixel, size), volume(size))

    with builder.anchoring():
        best = windows.reduce(builder, x, c.shape, -math.inf, "max", x.dtype)
        if c.is_used(1):
            first = replace(windows.reduce(builder, x, c.shape, -math.inf, "min", "int32", position), dtype="int64")
    return rounded_result(builder, best), first


@lowers("max_pool2d_with_indices_backward")
def _max_pool_backward(c: Context, seed: Value, _: Any, *options: Any) -> Value:
    builder, windows = c.builder, _Windows.of(*options[:4])
    seed, winners = (builder.operand(x, range(x.rank)) for x in (seed, options[5]))
    counts = [(k - 1) * gap // s + 1 for k, s, gap in zip(windows.sizes, windows.strides, windows.gaps, strict=True)]

    def share(i: Sequence[Expr], back: Sequence[Any]) -> Expr:
        pixel = i[-_RANK:]
        window = [(y + p) // s - r for y, p, s, r in zip(pixel, windows.padding, windows.strides, back, strict=True)]
        at = [*i[:-_RANK], *window]
        won = select(equal(winners.at(at), ravel(pixel, c.shape[-_RANK:])), seed.at(at), zero := number(0, seed.dtype))
        return select(inside(window, seed.shape[-_RANK:]), won, zero)

    with builder.anchoring():
        axes = [axis(n) for n in c.shape]
        laid = [axes[d] for d in builder.order_of(seed)]
        if math.prod(counts) <= _MOST_UNROLLED:
            first, *others = (share(axes, back) for back in itertools.product(*map(range, counts)))
            total = builder.rigid(laid, sum(others, first), c.dtype)
        else:
            total = builder.rigid(laid, share(axes, back := [axis(const(n)) for n in counts]), c.dtype, "add", back)
    return replace(total, axes=tuple(axes))


def _averaged(builder: Builder, total: Value, like: Value, count: Callable[[Sequence[Expr]], Expr]) -> list[Value]:
    mean = total.expr / number(count(total.axes[-_RANK:]), total.dtype)
    return [replace(builder.rigid([total.axes[d] for d in builder.order_of(like)], mean, total.dtype), axes=total.axes)]


def _average_pool(builder: Builder, shape: Shape, options: Sequence[Any], x: Value) -> list[Value]:
    windows, (counts_padding, divisor) = _Windows.of(options[0], options[1], options[2], [1]), options[4:]

    def count(pixel: Sequence[Expr]) -> Expr:
        lengths = []
        for i, n, k, s, p in zip(pixel, x.shape[-_RANK:], windows.sizes, windows.strides, windows.padding, strict=True):
            margin = p if counts_padding else 0
            lengths.append(minimum(i * s - p + k, n + margin) - maximum(i * s - p, -margin))
        return wrap(divisor) if divisor else lengths[0] * lengths[1]

    return _averaged(builder, windows.reduce(builder, x, shape, 0, "add", x.dtype), x, count)


def _adaptive_pool(builder: Builder, shape: Shape, _: Any, x: Value) -> list[Value]:
    pairs = list(zip(x.shape[-_RANK:], shape[-_RANK:], strict=True))
    if not all(isinstance(extent, Const) for pair in pairs for extent in pair):
        raise Unsupported("its image has a symbolic size")
    if all(n.high % m.high == 0 for n, m in pairs):
        return _average_pool(builder, shape, [[n.high // m.high for n, m in pairs], [], [0], False, True, None], x)

    def spans(pixel: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        return [(i * n // m, ((i + 1) * n + m - 1) // m) for i, (n, m) in zip(pixel, pairs, strict=True)]

    axes, taps = [axis(n) for n in shape], [axis(minimum(n // m + 2, n)) for n, m in pairs]
    at = [first + r for (first, _), r in zip(spans(axes[-_RANK:]), taps, strict=True)]
    within = all_of(less(index, stop) for index, (_, stop) in zip(at, spans(axes[-_RANK:]), strict=True))
    term = select(within, x.at([*axes[:-_RANK], *at]), number(0, x.dtype))
    total = replace(builder.rigid([axes[d] for d in builder.order_of(x)], term, x.dtype, "add", taps), axes=tuple(axes))
    return _averaged(builder, total, x, lambda pixel: volume(stop - first for first, stop in spans(pixel)))


def _forward(pool: Callable[..., list[Value]], c: Context, x: Value, *options: Any) -> Value:
    x = _image(c, x)
    with c.builder.anchoring():
        return pool(c.builder, c.shape, options, x)[0]


def _backward(pool: Callable[..., list[Value]], c: Context, seed: Value, x: Value, *options: Any) -> Value:
    builder, seed = c.builder, _image(c, seed)
    zeros = compute(x.shape, x.dtype, lambda _: number(0, x.dtype))
    passes = Differentiated(
        builder, partial(pool, builder, seed.shape, options), [zeros], [builder.order_of(seed)], [0]
    )
    with builder.anchoring():
        return passes.backward([seed])[0]


for _name, _pool in {"avg_pool2d": _average_pool, "_adaptive_avg_pool2d": _adaptive_pool}.items():
    lowers(_name)(partial(_forward, _pool))
    lowers(f"{_name}_backward")(partial(_backward, _pool))
