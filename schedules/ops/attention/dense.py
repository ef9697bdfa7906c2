"""Attention's forward pass, as an ordinary TE declaration."""

import numbers
from collections.abc import Callable
from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import BITS
from tilesched.schedules.ops.attention.common import (
    check_flags,
    check_window,
    element_type,
    key_head,
    laid_out,
    masked,
    same,
    scaling,
    weighted_values,
)
from tilesched.schedules.ops.attention.scales import Scale, granularity
from tilesched.schedules.ops.common import Extent, extents, f32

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
    documents: bool | int = False,
    score: Callable[..., Any] | None = None,
    mask: Callable[..., Any] | None = None,
    lse: bool = False,
    deterministic: bool = True,
    scales: str | int | None = None,
    out_dtype: object = None,
    fast_accum: bool = False,
) -> Operator:
    """`O = softmax(Q @ K.T * scale) @ V` for each head, with zeros in a row whose keys are all masked.

    `causal=True` means "bottom_right": the last query aligns with the last key. With "top_left", PyTorch's
    `is_causal`, the first aligns with the first. `window` and `alibi` measure distances from that diagonal.

    A score is scaled, capped, given its ALiBi term and its bias, and passed through `score(x, b, h, i, j)`, in that
    order. It counts where `causal`, `window`, `documents` and `mask(b, h, i, j)` all keep it.

    The inputs are Q, K, V and then, as asked for, `slopes[heads]`, `bias[batch, heads, length, kv_length]`,
    `sinks[heads]` and `documents[batch, length]`. The outputs are O and, with `lse`, `lse[batch, heads, length]`.
    `deterministic=False` lets the backward pass add up dQ with atomics, which saves two matmuls of seven.

    With `scales`, the last inputs are float32 factors of Q, K and V: `[1]` for "tensor", `[heads]` for "head", and
    `[batch, heads, blocks]` for the number of tokens in a block. `out_dtype` is then bfloat16 by default, and otherwise
    `dtype`. `fast_accum` lets tensor cores add up 8-bit floats without promotion to float32.
    """
    dtype, laid, alignment = element_type(dtype), laid_out(layout), _alignment(causal)
    check_flags(alibi=alibi, bias=bias, sinks=sinks, lse=lse, deterministic=deterministic, fast_accum=fast_accum)
    by = granularity(scales)
    out_dtype = element_type(out_dtype or ("bfloat16" if by and BITS[dtype] == 8 else dtype))
    if not isinstance(documents, numbers.Integral):  # a workload list may say how many there are
        check_flags(documents=documents)
    for name, function in {"score(x, b, h, i, j)": score, "mask(b, h, i, j)": mask}.items():
        if function is not None and not callable(function):
            raise ArgumentError(f"{name} must be a function of TE expressions, not {type(function).__name__}.")
    batch, heads, length, dim, kv_heads, kv_length, value_dim, window_size = extents(
        batch=batch,
        heads=heads,
        length=length,
        dim=dim,
        kv_heads=heads if kv_heads is None else kv_heads,
        kv_length=length if kv_length is None else kv_length,
        value_dim=dim if value_dim is None else value_dim,
        window=1 if window is None else window,
    )
    check_window(window_size)
    if documents and not same(length, kv_length):
        raise ArgumentError("documents gives one id to a query and its key, so kv_length must be the same as length.")
    kv_head, scaled = key_head(heads, kv_heads), scaling(scale, dim, softcap)
    shift = 0 if alignment == "top_left" or same(length, kv_length) else kv_length - length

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
    sides = ("Q", heads, length), ("K", kv_heads, kv_length), ("V", kv_heads, kv_length)
    factors = [Scale.of(name, by, batch, count, tokens) for name, count, tokens in sides] if by else []

    def qk(b: Any, h: Any, i: Any, j: Any) -> Any:
        d = te.reduce_axis((0, dim), "d")
        return te.sum(f32(Q[laid(b, h, i, d)]) * f32(K[laid(b, kv_head(h), j, d)]), axis=d)

    def conditions(b: Any, h: Any, i: Any, j: Any) -> list[Any]:
        kept = [j <= i + shift] if alignment else []
        if window is not None:
            kept += (
                [j > i + shift - window_size]
                if alignment
                else [j > i + shift - window_size, j < i + shift + window_size]
            )
        if documents:
            kept.append(extras["documents"][b, i].equal(extras["documents"][b, j]))
        if mask:
            kept.append(_returned("mask", mask(b, h, i, j), "bool"))
        return kept

    def logit(b: Any, h: Any, i: Any, j: Any) -> Any:
        x = S[b, h, i, j]
        x = scaled(x * (factors[0].at(b, h, i) * factors[1].at(b, kv_head(h), j)) if factors else x)
        if alibi:
            x = x + extras["slopes"][h] * f32(j - i - shift)
        if bias:
            x = x + f32(extras["bias"][b, h, i, j])
        if score:
            x = _returned("score", score(x, b, h, i, j), "float32")
        return masked(x, conditions(b, h, i, j))

    def value(b: Any, h: Any, j: Any, e: Any) -> Any:
        return V[laid(b, kv_head(h), j, e)]

    S = te.compute(pairs, qk, "S")
    X = te.compute(pairs, logit, "X")
    options: dict[str, Any] = {"out_dtype": out_dtype, "fast_accum": bool(fast_accum)}
    options |= factors[2].of_values(kv_head) if factors else {}
    outputs = weighted_values(
        X, lambda b: kv_length, value, value_dim, laid, dtype, lse, extras.get("sinks"), **options
    )
    inputs = [Q, K, V, *extras.values(), *(x.tensor for x in factors)]
    return Operator(inputs, outputs, "attention", deterministic=deterministic, fast_accum=bool(fast_accum))


def _alignment(causal: object) -> str | None:
    if causal in (True, False, None):
        return "bottom_right" if causal else None
    if (name := str(causal).lower().replace("-", "_")) not in ALIGNMENTS:
        raise ArgumentError(f"causal must be True, False, {' or '.join(map(repr, ALIGNMENTS))}; got {causal!r}.")
    return name


def _returned(name: str, value: Any, dtype: str) -> Any:
    """What a user's function returned, as an expression of `dtype`."""
    if isinstance(value, bool | int | float):
        value = te.const(value, "bool" if isinstance(value, bool) else "float32")
    if not hasattr(value, "astype"):
        raise ArgumentError(f"{name} must return a TE expression, not {type(value).__name__}.")
    return value.astype(dtype)
