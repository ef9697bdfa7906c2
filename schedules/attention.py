"""Attention's forward pass, as an ordinary TE declaration."""

import math
import numbers
from collections.abc import Callable
from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import canonical, is_float
from tilesched.schedules.declaring import Extent, extents, f32

LAYOUTS = ("bhld", "blhd")
ALIGNMENTS = ("bottom_right", "top_left")


def attention(
    batch: Extent,
    heads: Extent,
    length: Extent,
    dim: Extent,
    *,
    kv_heads: Extent = None,
    kv_length: Extent = None,
    value_dim: Extent = None,
    dtype: object = "bfloat16",
    layout: str = "bhld",
    scale: Any = None,
    causal: bool | str = False,
    window: Extent = None,
    softcap: float | None = None,
    alibi: bool = False,
    bias: bool = False,
    sinks: bool = False,
    documents: object = False,
    score: Callable[..., Any] | None = None,
    mask: Callable[..., Any] | None = None,
    lse: bool = False,
) -> Operator:
    """`O = softmax(Q @ K.T * scale) @ V` for each head, with zeros in a row whose keys are all masked.

    `causal=True` means "bottom_right": the last query stands at the last key. With "top_left", PyTorch's
    `is_causal`, the first stands at the first. `window` and `alibi` measure distances from there.

    A score is scaled, capped, given its ALiBi term and its bias, and passed through `score(x, b, h, i, j)`, in that
    order. It counts where `causal`, `window`, `documents` and `mask(b, h, i, j)` all keep it.

    The inputs are Q, K, V and then, as asked for, `slopes[heads]`, `bias[batch, heads, length, kv_length]`,
    `sinks[heads]` and `documents[batch, length]`. The outputs are O and, with `lse`, `lse[batch, heads, length]`.
    """
    dtype, layout, alignment = canonical(dtype), str(layout).lower(), _alignment(causal)
    if layout not in LAYOUTS:
        raise ArgumentError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if not is_float(dtype):
        raise ArgumentError(f"attention multiplies floats, not {dtype}.")
    if softcap is not None and not (_is_number(softcap) and softcap > 0):
        raise ArgumentError(f"softcap must be a positive number, or None for no cap; got {softcap!r}.")
    for name, flag in {"alibi": alibi, "bias": bias, "sinks": sinks, "lse": lse}.items():
        if not isinstance(flag, numbers.Integral | None) or flag not in (True, False, None):
            raise ArgumentError(f"{name} must be True or False, not {flag!r}. Tensors are passed at the call.")
    for name, function in {"score(x, b, h, i, j)": score, "mask(b, h, i, j)": mask}.items():
        if function is not None and not callable(function):
            raise ArgumentError(f"{name} must be a function of TE expressions, not {type(function).__name__}.")
    batch, heads, length, dim, kv_heads, kv_length, value_dim, reach = extents(
        batch=batch,
        heads=heads,
        length=length,
        dim=dim,
        kv_heads=heads if kv_heads is None else kv_heads,
        kv_length=length if kv_length is None else kv_length,
        value_dim=dim if value_dim is None else value_dim,
        window=1 if window is None else window,
    )
    if _same(reach, 0):
        raise ArgumentError("window=0 keeps no key. Use 1 or more, or None for no window.")
    if documents and not _same(length, kv_length):
        raise ArgumentError("documents gives one id to a query and its key, so kv_length must be the same as length.")
    kv_head, scale = _kv_head(heads, kv_heads), _scale(scale, dim)
    shift = 0 if alignment == "top_left" or _same(length, kv_length) else kv_length - length

    def laid(b: Any, h: Any, position: Any, d: Any) -> tuple[Any, ...]:
        """Its own inverse."""
        return (b, h, position, d) if layout == "bhld" else (b, position, h, d)

    rows, pairs = (batch, heads, length), (batch, heads, length, kv_length)
    Q = te.placeholder(laid(*rows, dim), dtype, "Q")
    K = te.placeholder(laid(batch, kv_heads, kv_length, dim), dtype, "K")
    V = te.placeholder(laid(batch, kv_heads, kv_length, value_dim), dtype, "V")
    offered = [
        (alibi, "slopes", (heads,), "float32"),
        (bias, "bias", pairs, dtype),
        (sinks, "sinks", (heads,), "float32"),
        (documents, "documents", (batch, length), "int32"),
    ]
    extras = {name: te.placeholder(shape, element, name) for wanted, name, shape, element in offered if wanted}
    minus_infinity = te.const(-math.inf, "float32")

    def product(b: Any, h: Any, i: Any, j: Any) -> Any:
        d = te.reduce_axis((0, dim), "d")
        return te.sum(f32(Q[laid(b, h, i, d)]) * f32(K[laid(b, kv_head(h), j, d)]), axis=d)

    def conditions(b: Any, h: Any, i: Any, j: Any) -> list[Any]:
        kept = [j <= i + shift] if alignment else []
        if window is not None:
            kept += [j > i + shift - reach] if alignment else [j > i + shift - reach, j < i + shift + reach]
        if documents:
            kept.append(extras["documents"][b, i].equal(extras["documents"][b, j]))
        if mask:
            kept.append(_returned("mask", mask(b, h, i, j), "bool"))
        return kept

    def logit(b: Any, h: Any, i: Any, j: Any) -> Any:
        x = S[b, h, i, j]
        x = x * scale if softcap is None else te.tanh(x * (scale / float(softcap))) * float(softcap)
        if alibi:
            x = x + extras["slopes"][h] * f32(j - i - shift)
        if bias:
            x = x + f32(extras["bias"][b, h, i, j])
        if score:
            x = _returned("score", score(x, b, h, i, j), "float32")
        kept = conditions(b, h, i, j)
        return te.if_then_else(te.all(*kept), x, minus_infinity) if kept else x

    def over_keys(reducer: Callable[..., Any], term: Callable[[Any], Any]) -> Any:
        j = te.reduce_axis((0, kv_length), "j")
        return reducer(term(j), axis=j)

    def weighted(b: Any, h: Any, i: Any, e: Any) -> Any:
        return over_keys(te.sum, lambda j: f32(E[b, h, i, j].astype(dtype)) * f32(V[laid(b, kv_head(h), j, e)]))

    def normalised(*index: Any) -> Any:
        b, h, i, e = laid(*index)
        divisor = total[b, h, i] + te.exp(extras["sinks"][h] - peak[b, h, i]) if sinks else total[b, h, i]
        return te.if_then_else(peak[b, h, i].equal(minus_infinity), 0.0, T[b, h, i, e] / divisor).astype(dtype)

    def log_sum_exp(b: Any, h: Any, i: Any) -> Any:
        x, empty = peak[b, h, i] + te.log(total[b, h, i]), minus_infinity
        if sinks:
            empty = sink = extras["sinks"][h]
            top = te.max(x, sink)  # a sink far above the scores must not overflow
            x = top + te.log(te.exp(x - top) + te.exp(sink - top))
        return te.if_then_else(peak[b, h, i].equal(minus_infinity), empty, x)

    S = te.compute(pairs, product, "S")
    X = te.compute(pairs, logit, "X")
    peak = te.compute(rows, lambda b, h, i: over_keys(te.max, lambda j: X[b, h, i, j]), "peak")
    E = te.compute(pairs, lambda b, h, i, j: te.exp(X[b, h, i, j] - peak[b, h, i]), "E")
    total = te.compute(rows, lambda b, h, i: over_keys(te.sum, lambda j: E[b, h, i, j]), "total")
    T = te.compute((*rows, value_dim), weighted, "T")
    outputs = [te.compute(laid(*rows, value_dim), normalised, "O", varargs_names=list(laid(*"bhie")))]
    if lse:
        outputs.append(te.compute(rows, log_sum_exp, "lse"))
    return Operator([Q, K, V, *extras.values()], outputs, "attention")


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool) and math.isfinite(value)


def _same(a: Any, b: Any) -> bool:
    """Whether two extents are certain to be equal."""
    return a == b if isinstance(a, int) and isinstance(b, int) else a is b


def _alignment(causal: object) -> str | None:
    if causal in (True, False, None):
        return "bottom_right" if causal else None
    if (name := str(causal).lower().replace("-", "_")) not in ALIGNMENTS:
        raise ArgumentError(f"causal must be True, False, {' or '.join(map(repr, ALIGNMENTS))}; got {causal!r}.")
    return name


def _kv_head(heads: Any, kv_heads: Any) -> Callable[[Any], Any]:
    """The key head that serves each query head."""
    if _same(heads, kv_heads):
        return lambda h: h
    if _same(kv_heads, 1):
        return lambda h: 0
    if not (isinstance(heads, int) and isinstance(kv_heads, int)):
        raise ArgumentError("To group heads, give heads and kv_heads as numbers, so that one can divide the other.")
    if not 0 < kv_heads < heads or heads % kv_heads:
        raise ArgumentError(
            f"{heads} query heads cannot share {kv_heads} key heads evenly. Make heads a multiple of kv_heads."
        )
    return lambda h: h // (heads // kv_heads)


def _scale(scale: Any, dim: Any) -> Any:
    if scale is None:
        return max(dim, 1) ** -0.5 if isinstance(dim, int) else te.rsqrt(f32(te.max(dim, 1)))
    if _is_number(scale):
        return float(scale)
    if isinstance(scale, str) and scale.isidentifier():
        return te.var(scale, "float32")
    if not hasattr(scale, "ty"):
        raise ArgumentError(f"scale must be a finite number, or a name for a scalar of the call; got {scale!r}.")
    return f32(scale)


def _returned(name: str, value: Any, dtype: str) -> Any:
    """What a user's function returned, as an expression of `dtype`."""
    if isinstance(value, bool | int | float):
        value = te.const(value, "bool" if isinstance(value, bool) else "float32")
    if not hasattr(value, "astype"):
        raise ArgumentError(f"{name} must return a TE expression, not {type(value).__name__}.")
    return value.astype(dtype)
