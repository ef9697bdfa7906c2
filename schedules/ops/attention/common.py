"""What the declarations of attention share: their options, and the softmax with the PV matmul after it."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import BITS, canonical, is_float
from tilesched.schedules.ops.common import f32

LAYOUTS = ("bhld", "blhd")
_FP8_WEIGHT = 256  # of a row's largest score. With 1, an 8-bit float would round weights under 2^-10 to zero
_FAST_FP8_WEIGHT = 64  # leaves the weights room to grow, so that most steps need no maximum
Laid = Callable[[Any, Any, Any, Any], tuple[Any, ...]]


def element_type(dtype: object) -> str:
    if not is_float(name := canonical(dtype)):
        raise ArgumentError(f"attention multiplies floats, not {name}.")
    return name


def laid_out(layout: str) -> Laid:
    """A function that puts (batch, head, position, channel) in the layout's order, and is its own inverse."""
    if (layout := str(layout).lower()) not in LAYOUTS:
        raise ArgumentError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    return lambda b, h, position, d: (b, h, position, d) if layout == "bhld" else (b, position, h, d)


def check_flags(**flags: object) -> None:
    for name, flag in flags.items():
        if not isinstance(flag, numbers.Integral | None) or flag not in (True, False, None):
            raise ArgumentError(f"{name} must be True or False, not {flag!r}. Tensors are passed at the call.")


def check_window(window_size: Any) -> None:
    if same(window_size, 0):
        raise ArgumentError("window=0 keeps no key. Use 1 or more, or None for no window.")


def same(a: Any, b: Any) -> bool:
    """Whether two extents are certain to be equal."""
    return a == b if isinstance(a, int) and isinstance(b, int) else a is b


def key_head(heads: Any, kv_heads: Any) -> Callable[[Any], Any]:
    """The map from a query head to its KV head (GQA)."""
    if same(heads, kv_heads):
        return lambda h: h
    if same(kv_heads, 1):
        return lambda h: 0
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        raise ArgumentError("To group heads, give heads and kv_heads as numbers, so that one can divide the other.")
    if not 0 < kv_heads < heads or heads % kv_heads:
        raise ArgumentError(
            f"{heads} query heads cannot share {kv_heads} key heads evenly. Make heads a multiple of kv_heads."
        )
    return lambda h: h // (heads // kv_heads)


def scaling(scale: Any, dim: Any, softcap: float | None = None) -> Callable[[Any], Any]:
    """The function applied first to each QK score: the softmax scale, then the soft cap."""
    factor = _factor(scale, dim)
    if softcap is None:
        return lambda x: x * factor
    if not (_is_number(softcap) and softcap > 0):
        raise ArgumentError(f"softcap must be a positive number, or None for no cap; got {softcap!r}.")
    return lambda x: te.tanh(x * (factor / float(softcap))) * float(softcap)


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _factor(scale: Any, dim: Any) -> Any:
    if scale is None:
        return max(dim, 1) ** -0.5 if isinstance(dim, int) else te.rsqrt(f32(te.max(dim, 1)))
    if _is_number(scale):
        return float(scale)
    if isinstance(scale, str) and scale.isidentifier():
        return te.var(scale, "float32")
    if not hasattr(scale, "ty"):
        raise ArgumentError(f"scale must be a finite number, or a name for a scalar of the call; got {scale!r}.")
    return f32(scale)


def masked(x: Any, kept: list[Any]) -> Any:
    return te.if_then_else(te.all(*kept), x, te.const(-math.inf, "float32")) if kept else x


def weighted_values(
    X: Any,
    keys: Callable[[Any], Any],
    value: Callable[[Any, Any, Any, Any], Any],
    value_dim: Any,
    laid: Laid,
    dtype: str,
    lse: bool,
    sinks: Any = None,
    *,
    out_dtype: str | None = None,
    fast_accum: bool = False,
    head_scale: Callable[[Any, Any], Any] | None = None,
    key_scale: Callable[[Any, Any, Any], Any] | None = None,
) -> list[Any]:
    """O and maybe the log-sum-exp, from the logits `X[b, h, i, j]` of the first `keys(b)` and `value(b, h, j, e)`.

    The weights are rounded to `dtype`. Each value is multiplied by `head_scale(b, h)`, and by `key_scale(b, h, j)`,
    which must lie in [-1, 1].
    """
    top = (_FAST_FP8_WEIGHT if fast_accum else _FP8_WEIGHT) if BITS[dtype] == 8 else 1
    rows, minus_infinity = tuple(X.shape)[:3], te.const(-math.inf, "float32")

    def over_keys(reducer: Callable[..., Any], b: Any, element: Callable[[Any], Any]) -> Any:
        j = te.reduce_axis((0, keys(b)), "j")
        return reducer(element(j), axis=j)

    def weighted(b: Any, h: Any, i: Any, e: Any) -> Any:
        def weight(j: Any) -> Any:
            return E[b, h, i, j] * te.min(te.max(key_scale(b, h, j), -1.0), 1.0) if key_scale else E[b, h, i, j]

        return over_keys(te.sum, b, lambda j: f32(weight(j).astype(dtype)) * f32(value(b, h, j, e)))

    def term(x: Any) -> Any:
        return te.exp(x) * float(top) if top > 1 else te.exp(x)

    def normalised(*index: Any) -> Any:
        b, h, i, e = laid(*index)
        divisor = total[b, h, i] if sinks is None else total[b, h, i] + term(sinks[h] - peak[b, h, i])
        x = T[b, h, i, e] / divisor * head_scale(b, h) if head_scale else T[b, h, i, e] / divisor
        return te.if_then_else(peak[b, h, i].equal(minus_infinity), 0.0, x).astype(out_dtype or dtype)

    def log_sum_exp(b: Any, h: Any, i: Any) -> Any:
        x, empty = peak[b, h, i] + te.log(total[b, h, i] * (1 / top) if top > 1 else total[b, h, i]), minus_infinity
        if sinks is not None:
            empty = sink = sinks[h]
            larger = te.max(x, sink)  # a sink far above the scores must not overflow
            x = larger + te.log(te.exp(x - larger) + te.exp(sink - larger))
        return te.if_then_else(peak[b, h, i].equal(minus_infinity), empty, x)

    peak = te.compute(rows, lambda b, h, i: over_keys(te.max, b, lambda j: X[b, h, i, j]), "peak")
    E = te.compute(X.shape, lambda b, h, i, j: term(X[b, h, i, j] - peak[b, h, i]), "E")
    total = te.compute(rows, lambda b, h, i: over_keys(te.sum, b, lambda j: E[b, h, i, j]), "total")
    T = te.compute((*rows, value_dim), weighted, "T")
    output = te.compute(laid(rows[0], rows[1], rows[2], value_dim), normalised, "O", varargs_names=list(laid(*"bhie")))
    return [output, te.compute(rows, log_sum_exp, "lse")] if lse else [output]
