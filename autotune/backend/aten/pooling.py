"""Max and average pooling of images and volumes, and their gradients. PyTorch pools a sequence as an image."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tilesched.autotune.backend.aten.matmul import rounded_result
from tilesched.autotune.backend.aten.table import Context, lowers, number
from tilesched.autotune.backend.aten.windows import Sliding, Windows, adaptive
from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.gradients import Differentiated
from tilesched.autotune.backend.graph.indices import Shape, axis, ravel, volume
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute
from tilesched.ir.dtypes import is_float
from tilesched.ir.expr import Expr, call, const, equal, inside, select

Placement = Callable[[Shape, Shape, Sequence[Any]], Windows]
"""A call's windows, from the image's extents, the result's, and the call's options."""
_MOST_UNROLLED = 16


def _image(c: Context, x: Value) -> Value:
    if not is_float(x.dtype):
        raise Unsupported("it pools integers")
    return c.builder.operand(x, range(x.rank))


def _max_pool(place: Placement, rank: int, c: Context, x: Value, *options: Any) -> tuple[Value, Value | None]:
    """The maximum, and the first pixel that has it."""
    builder, size = c.builder, x.shape[-rank:]
    windows, x, first = place(size, c.shape[-rank:], options), _image(c, x), None

    def position(element: Expr, at: list[Expr], pixel: list[Expr]) -> Expr:
        is_best = call("or", call("eq", element, best.at(at)), call("isnan", element))
        return select(call("and", is_best, inside(pixel, size)), ravel(pixel, size), volume(size))

    with builder.anchoring():
        best = windows.reduce(builder, x, c.shape, -math.inf, "max", x.dtype)
        if c.is_used(1):
            first = replace(windows.reduce(builder, x, c.shape, -math.inf, "min", "int32", position), dtype="int64")
    return rounded_result(builder, best), first


def _max_pool_backward(place: Placement, rank: int, c: Context, seed: Value, _: Any, *options: Any) -> Value:
    """Each pixel asks the windows that have it whether it won."""
    builder, size, places = c.builder, c.shape[-rank:], seed.shape[-rank:]
    windows, zero = place(size, places, options), number(0, seed.dtype)
    seed, winners = (builder.operand(x, range(x.rank)) for x in (seed, options[-1]))
    axes = [axis(n) for n in c.shape]

    def share(back: Sequence[Any]) -> Expr:
        window = [last - n for last, n in zip(windows.last_with(axes[-rank:]), back, strict=True)]
        at = [*axes[:-rank], *window]
        won = select(equal(winners.at(at), ravel(axes[-rank:], size)), seed.at(at), zero)
        return select(inside(window, places), won, zero)

    with builder.anchoring():
        laid = [axes[d] for d in builder.order_of(seed)]
        if math.prod(windows.overlaps) <= _MOST_UNROLLED:
            first, *others = map(share, itertools.product(*map(range, windows.overlaps)))
            total = builder.rigid(laid, sum(others, first), c.dtype)
        else:
            back = [axis(const(n)) for n in windows.overlaps]
            total = builder.rigid(laid, share(back), c.dtype, "add", back)
    return replace(total, axes=tuple(axes))


def _averaged(builder: Builder, windows: Windows, shape: Shape, x: Value) -> list[Value]:
    total = windows.reduce(builder, x, shape, 0, "add", x.dtype)
    mean = total.expr / number(windows.count(total.axes[-len(windows.image) :]), total.dtype)
    return [replace(builder.rigid([total.axes[d] for d in builder.order_of(x)], mean, total.dtype), axes=total.axes)]


def _average_pool(place: Placement, rank: int, c: Context, x: Value, *options: Any) -> Value:
    windows, x = place(x.shape[-rank:], c.shape[-rank:], options), _image(c, x)
    with c.builder.anchoring():
        return _averaged(c.builder, windows, c.shape, x)[0]


def _average_pool_backward(place: Placement, rank: int, c: Context, seed: Value, x: Value, *options: Any) -> Value:
    builder, windows, seed = c.builder, place(x.shape[-rank:], seed.shape[-rank:], options), _image(c, seed)
    zeros = compute(x.shape, x.dtype, lambda _: number(0, x.dtype))
    forward = partial(_averaged, builder, windows, seed.shape)
    passes = Differentiated(builder, forward, [zeros], [builder.order_of(seed)], [0])
    with builder.anchoring():
        return passes.backward([seed])[0]


def _for_maximum(image: Shape, _: Shape, options: Sequence[Any]) -> Windows:
    return Sliding.of(image, *options[:4])


def _for_average(image: Shape, _: Shape, options: Sequence[Any]) -> Windows:
    sizes, strides, padding, _, counts_padding, divisor = options
    return replace(Sliding.of(image, sizes, strides, padding), counts_padding=counts_padding, divisor=divisor)


def _adaptively(image: Shape, places: Shape, _: Sequence[Any]) -> Windows:
    return adaptive(image, places)


for _rank in (2, 3):
    for _name, _place, _forward, _backward in (
        (f"max_pool{_rank}d_with_indices", _for_maximum, _max_pool, _max_pool_backward),
        (f"adaptive_max_pool{_rank}d", _adaptively, _max_pool, _max_pool_backward),
        (f"avg_pool{_rank}d", _for_average, _average_pool, _average_pool_backward),
        (f"_adaptive_avg_pool{_rank}d", _adaptively, _average_pool, _average_pool_backward),
    ):
        lowers(_name)(partial(_forward, _place, _rank))
        lowers(f"{_name}_backward")(partial(_backward, _place, _rank))
