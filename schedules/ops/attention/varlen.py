"""Attention over packed sequences of different lengths (`cu_seqlens`), as ordinary TE declarations."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

from tvm import te

from tilesched.frontend.operator import Operator
from tilesched.schedules.ops.attention.common import (
    check_flags,
    check_window,
    element_type,
    key_head,
    laid_out,
    masked,
    same,
    scaling,
)
from tilesched.schedules.ops.attention.decode import _Cache
from tilesched.schedules.ops.common import Extent, extents, f32


def varlen_attention(
    batch: Extent,
    heads: Extent,
    total: Extent,
    dim: Extent,
    *,
    kv_heads: Extent = None,
    kv_total: Extent = None,
    value_dim: Extent = None,
    dtype: object = "bfloat16",
    scale: Any = None,
    causal: bool = False,
    window: Extent = None,
    softcap: float | None = None,
    lse: bool = False,
) -> Operator:
    """`attention` within each of `batch` sequences that lie end to end, as in `flash_attn_varlen_func`.

    The inputs are `Q[total, heads, dim]`, K, V and the int32 `cu_seqlens[batch + 1]`: sequence `b` has the rows from
    `cu_seqlens[b]` to below `cu_seqlens[b + 1]`. With `kv_total`, K and V have so many rows, and a last input,
    `cu_seqlens_k`, divides them. `causal` and `window` align a sequence's last query with its last key.

    The outputs are O and, with `lse`, `lse[heads, total]`. A row in no sequence, or without keys, gives zeros.
    """
    dtype, is_self_attention = element_type(dtype), kv_total is None
    check_flags(causal=causal, lse=lse)
    batch, heads, total, dim, kv_heads, kv_total, value_dim, window_size = extents(
        batch=batch,
        heads=heads,
        total=total,
        dim=dim,
        kv_heads=heads if kv_heads is None else kv_heads,
        kv_total=total if kv_total is None else kv_total,
        value_dim=dim if value_dim is None else value_dim,
        window=1 if window is None else window,
    )
    check_window(window_size)
    kv_head, scaled = key_head(heads, kv_heads), scaling(scale, dim, softcap)
    Q = te.placeholder((total, heads, dim), dtype, "Q")
    K = te.placeholder((kv_total, kv_heads, dim), dtype, "K")
    V = te.placeholder((kv_total, kv_heads, value_dim), dtype, "V")
    names = ["cu_seqlens"] if is_self_attention else ["cu_seqlens", "cu_seqlens_k"]
    offsets = [te.placeholder((batch + 1,), "int32", name) for name in names]
    begun = _begun(offsets[0], total, "begun")
    keys_begun = begun if is_self_attention else _begun(offsets[1], kv_total, "keys_begun")

    def is_own(i: Any, j: Any) -> Any:
        return te.all(begun[i].equal(keys_begun[j]), begun[i] > 0, begun[i] <= batch)

    def logit(h: Any, i: Any, j: Any) -> Any:
        age = i - j if is_self_attention else offsets[1][begun[i]].astype("int64") - offsets[0][begun[i]] + i - j
        near = [] if window is None else [age < window_size, *([] if causal else [-age < window_size])]
        # `is_own` here too, so that the sums for dQ and dK keep to their sequence.
        return masked(scaled(S[h, i, j]), [is_own(i, j), *([age >= 0] if causal else []), *near])

    def over_keys(reducer: Callable[..., Any], i: Any, term: Callable[[Any], Any]) -> Any:
        j = te.reduce_axis((0, kv_total), "j")
        return reducer(term(j), axis=j, where=is_own(i, j))

    pairs, d = (heads, total, kv_total), te.reduce_axis((0, dim), "d")
    S = te.compute(pairs, lambda h, i, j: te.sum(f32(Q[i, h, d]) * f32(K[j, kv_head(h), d]), axis=d), "S")
    X = te.compute(pairs, logit, "X")
    outputs = _packed_values(
        X, over_keys, lambda h, i, j, e: V[j, kv_head(h), e], (total, heads, value_dim), dtype, lse
    )
    return Operator([Q, K, V, *offsets], outputs, "varlen_attention")


def varlen_decode(
    batch: Extent,
    heads: Extent,
    total: Extent,
    length: Extent,
    dim: Extent,
    *,
    kv_heads: Extent = None,
    page: int | None = None,
    pages: Extent = None,
    value_dim: Extent = None,
    dtype: object = "bfloat16",
    layout: str = "bhld",
    scale: Any = None,
    window: Extent = None,
    softcap: float | None = None,
    lse: bool = False,
) -> Operator:
    """`decode` with any number of new tokens in each sequence, packed end to end: prefill and decoding in one call.

    The inputs are `Q[total, heads, dim]`, K and V as for `decode`, and the int32 `cu_seqlens[batch + 1]`,
    `lengths[batch]` and, with `page`, `table[batch, slots]`. The outputs are those of `varlen_attention`.
    """
    dtype, laid = element_type(dtype), laid_out(layout)
    check_flags(lse=lse)
    batch, heads, total, length, dim, kv_heads, value_dim, window_size, count = extents(
        batch=batch,
        heads=heads,
        total=total,
        length=length,
        dim=dim,
        kv_heads=heads if kv_heads is None else kv_heads,
        value_dim=dim if value_dim is None else value_dim,
        window=1 if window is None else window,
        pages="pages" if pages is None else pages,
    )
    check_window(window_size)
    key_head(heads, kv_heads)  # checks that they divide
    cache = _Cache(batch, length, page, count, pages is not None)
    Q = te.placeholder((total, heads, dim), dtype, "Q")
    K = te.placeholder(laid(cache.entries, kv_heads, cache.rows, dim), dtype, "K")
    V = te.placeholder(laid(cache.entries, kv_heads, cache.rows, value_dim), dtype, "V")
    offsets, scaled = te.placeholder((batch + 1,), "int32", "cu_seqlens"), scaling(scale, dim, softcap)
    d = te.reduce_axis((0, dim), "d")

    def first_row(sequence: Any) -> Any:
        return offsets[sequence].astype("int64") * group

    # The query heads that share a KV head are packed into rows, so that a tile reads each key once for all of them.
    group = 1 if same(heads, kv_heads) else heads // kv_heads
    begun = _begun(offsets, total * group, "begun", group)

    def keys(i: Any) -> Any:
        return cache.used(begun[i] - 1)  # a row in no sequence reads outside `lengths`, which gives 0

    def over_keys(reducer: Callable[..., Any], i: Any, term: Callable[[Any], Any]) -> Any:
        j = te.reduce_axis((0, keys(i)), "j")
        return reducer(term(j), axis=j)

    def element_of(tensor: Any, h: Any, i: Any, j: Any, channel: Any) -> Any:
        sequence = te.min(te.max(begun[i], 1), batch) - 1
        return tensor[laid(cache.entry(sequence, j), h, cache.row(j), channel)]

    def logit(h: Any, i: Any, j: Any) -> Any:
        age = (keys(i).astype("int64") - j) * group - first_row(begun[i]) + i
        return masked(scaled(S[h, i, j]), [age >= 0, *([] if window is None else [age < window_size * group])])

    def qk(h: Any, i: Any, j: Any) -> Any:
        return te.sum(f32(Q[i // group, h * group + i % group, d]) * f32(element_of(K, h, i, j, d)), axis=d)

    S = te.compute((kv_heads, total * group, cache.capacity), qk, "S")
    X = te.compute(S.shape, logit, "X")
    outputs = _packed_values(X, over_keys, partial(element_of, V), (total, heads, value_dim), dtype, lse, group)
    indices = [x for x in (offsets, cache.lengths, cache.table) if x is not None]
    return Operator([Q, K, V, *indices], outputs, "varlen_decode")


def _begun(offsets: Any, rows: Any, name: str, group: Any = 1) -> Any:
    """How many offsets each row has reached, with `group` rows for a token: in a sequence, its number plus one."""
    b = te.reduce_axis((0, offsets.shape[0]), "b")
    return te.compute(
        (rows,), lambda i: te.sum((offsets[b].astype("int64") * group <= i).astype("int32"), axis=b), name
    )


def _packed_values(
    X: Any,
    over_keys: Callable[..., Any],
    value: Callable[..., Any],
    shape: tuple[Any, ...],
    dtype: str,
    lse: bool,
    group: Any = 1,
) -> list[Any]:
    """O and maybe the log-sum-exp, from the logits `X[h, i, j]` and `value(h, i, j, e)` of row `i`'s keys."""
    rows, minus_infinity = tuple(X.shape)[:2], te.const(-math.inf, "float32")

    def weighted(h: Any, i: Any, e: Any) -> Any:
        return over_keys(te.sum, i, lambda j: f32(E[h, i, j].astype(dtype)) * f32(value(h, i, j, e)))

    def normalised(i: Any, h: Any, e: Any) -> Any:
        h, i = h // group, i * group + h % group
        return te.if_then_else(peak[h, i].equal(minus_infinity), 0.0, T[h, i, e] / row_sum[h, i]).astype(dtype)

    def log_sum_exp(h: Any, i: Any) -> Any:
        h, i = h // group, i * group + h % group
        return te.if_then_else(peak[h, i].equal(minus_infinity), minus_infinity, peak[h, i] + te.log(row_sum[h, i]))

    peak = te.compute(rows, lambda h, i: over_keys(te.max, i, lambda j: X[h, i, j]), "peak")
    E = te.compute(X.shape, lambda h, i, j: te.exp(X[h, i, j] - peak[h, i]), "E")
    row_sum = te.compute(rows, lambda h, i: over_keys(te.sum, i, lambda j: E[h, i, j]), "row_sum")
    T = te.compute((*rows, shape[2]), weighted, "T")
    output = te.compute(shape, normalised, "O")
    return [output, te.compute((shape[1], shape[0]), log_sum_exp, "lse")] if lse else [output]
