"""Convolutions in one to three dimensions, and their gradients."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilesched.autotune.backend.aten.matmul import matmul, rounded_result
from tilesched.autotune.backend.aten.reductions import reduced
from tilesched.autotune.backend.aten.table import Context, lowers
from tilesched.autotune.backend.aten.windows import each, padded
from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.gradients import Differentiated
from tilesched.autotune.backend.graph.indices import Shape, axis, ravel, unravel, volume
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, indices_of
from tilesched.ir.dtypes import is_float
from tilesched.ir.expr import ONE, Const, Expr, wrap


def channels_last(rank: int) -> list[int]:
    return [0, *range(2, rank), 1]


@dataclass(frozen=True)
class _Convolution:
    builder: Builder
    shape: Shape
    order: Sequence[int]
    """Of the result's dimensions in memory."""
    strides: list[int]
    padding: list[int]
    gaps: list[int]
    transposed: bool
    groups: int

    def __call__(self, x: Value, w: Value) -> Value:
        """A transposed convolution slides one step at a time, over an image with zeros between its pixels."""
        builder, ones, (_, filters, *places) = self.builder, [1] * len(self.gaps), self.shape
        spans = [(n.high - 1) * gap for n, gap in zip(w.shape[2:], self.gaps, strict=True)]
        apart, steps = (self.strides, ones) if self.transposed else (ones, self.strides)
        before = [span - p for span, p in zip(spans, self.padding, strict=True)] if self.transposed else self.padding
        reach = tuple((n - 1) * step + span + 1 for n, step, span in zip(places, steps, spans, strict=True))
        image = padded(builder, x, reach, before, 0, apart)
        n, f, *pixel = axes = [axis(extent) for extent in self.shape]
        k, *window = summed = [axis(extent) for extent in (x.shape[1] // self.groups, *w.shape[2:])]
        channel = k if self.groups == 1 else f // (filters // self.groups) * (x.shape[1] // self.groups) + k
        slid = (i * step + r * gap for i, step, r, gap in zip(pixel, steps, window, self.gaps, strict=True))
        flipped = (size - 1 - r for size, r in zip(w.shape[2:], window, strict=True))
        weight = w.at([channel, f % (filters // self.groups), *flipped] if self.transposed else [f, *summed])
        summed = [*window, k] if builder.order_of(x)[-1] == 1 else summed
        total = builder.rigid(
            [axes[d] for d in self.order], image.at([n, channel, *slid]) * weight, x.dtype, "add", summed
        )
        return replace(total, axes=tuple(axes))


def _is_depthwise(w: Value, groups: int) -> bool:
    return w.shape[1] is ONE and groups != 1


def _operands(c: Context, x: Value, w: Value, groups: int) -> tuple[Value, Value]:
    if not is_float(x.dtype) or not all(isinstance(n, Const) for n in (*w.shape, wrap(groups))):
        raise Unsupported("it convolves integers, or its weights have a symbolic shape")
    last = channels_last(x.rank)
    image = c.builder.operand(x, range(x.rank), None if _is_depthwise(w, groups) else last)
    return image, c.builder.operand(w, range(w.rank), last)


def _as_matmul(c: Context, x: Value, w: Value, bias: Value | None) -> Value:
    """Windows that do not overlap are the rows of a matrix."""
    (batch, filters, *places), order = c.shape, [d for d in c.builder.order_of(w) if d]
    depth, pixels = [w.shape[d] for d in order], (batch, *places)

    def patch(i: list[Expr]) -> Expr:
        (n, *pixel), own = unravel(i[0], pixels), dict(zip(order, unravel(i[1], depth), strict=True))
        return x.at([n, own[1], *(at * w.shape[d] + own[d] for d, at in enumerate(pixel, 2))])

    rows = compute((volume(pixels), volume(depth)), x.dtype, patch)
    columns = w.permuted([*order, 0]).reshaped((volume(depth), filters))
    rows = c.builder.operand(rows, (0, 1), (0, 1))
    y = matmul(c, rows, columns, c.switches.convolution_tf32, lambda y, i: y + bias.at(i[1:]) if bias else y)
    return c.compute(lambda i: y.at([ravel([i[0], *i[2:]], pixels), i[1]]))


@lowers("convolution")
def _convolution(c: Context, x: Value, w: Value, bias: Value | None, *options: Any) -> Value:
    builder, (transposed, _, groups) = c.builder, options[3:]
    strides, padding, gaps = (each(option, x.rank - 2) for option in options[:3])
    is_plain = groups == 1 and not (transposed or any(padding)) and set(gaps) == {1} and is_float(x.dtype)
    has_patches = is_plain and w.shape[2:] == tuple(map(wrap, strides))
    if has_patches and (c.order[-1] == 1 or not c.is_exposed):
        return _as_matmul(c, x, w, bias)
    x, w = _operands(c, x, w, groups)
    order = builder.order_of(x) if _is_depthwise(w, groups) else channels_last(x.rank)
    order = c.order if c.is_exposed else order
    with builder.anchoring(c.switches.convolution_tf32 and x.dtype == "float32"):
        total = _Convolution(builder, c.shape, order, strides, padding, gaps, transposed, groups)(x, w)
    if bias:
        total = replace(total, expr=total.expr + bias.at(indices_of(total.axes)[1:2]))
    return rounded_result(builder, total)


@lowers("convolution_backward")
def _convolution_backward(c: Context, seed: Value, x: Value, w: Value, _: Any, *options: Any) -> list[Value | None]:
    builder, (transposed, _, groups, wanted) = c.builder, options[3:]
    strides, padding, gaps = (each(option, x.rank - 2) for option in options[:3])
    x, w = _operands(c, x, w, groups)
    seed = builder.operand(seed, range(x.rank), builder.order_of(x))
    convolution = _Convolution(builder, seed.shape, builder.order_of(seed), strides, padding, gaps, transposed, groups)

    def forward(x: Value, w: Value) -> list[Value]:
        total = convolution(x, w)
        axes = [total.axes[d] for d in convolution.order]
        return [replace(builder.rigid(axes, total.expr, x.dtype), axes=total.axes)]

    found: list[Value | None] = [None, None, None]
    for n in (n for n in (0, 1) if wanted[n]):
        passes = Differentiated(builder, forward, [x, w], [builder.order_of(x), builder.order_of(w)], [n])
        with builder.anchoring(c.switches.convolution_tf32 and x.dtype == "float32"):
            (found[n],) = passes.backward([seed])
    if wanted[2]:
        found[2] = reduced(c, seed, [0, *range(2, x.rank)], "add").reshaped(seed.shape[1:2])
    return found
