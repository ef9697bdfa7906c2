"""Attention of new tokens to a cache whose lengths are on the device, as ordinary TE declarations."""

from collections.abc import Callable
from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import canonical
from tilesched.schedules.ops.attention.common import (
    Laid,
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

_QUANTIZED = ("float8_e4m3fn", "float8_e5m2", "int8")
Element = Callable[[Any, Any, Any, Any], Any]
"""Reads K or V, given a sequence, a query head, a key position and a channel."""


def decode(
    batch: Extent,
    heads: Extent,
    length: Extent,
    dim: Extent,
    *,
    kv_heads: Extent = None,
    tokens: Extent = 1,
    page: int | None = None,
    pages: Extent = None,
    query_lengths: bool = False,
    value_dim: Extent = None,
    dtype: object = "bfloat16",
    layout: str = "bhld",
    scale: Any = None,
    window: Extent = None,
    softcap: float | None = None,
    lse: bool = False,
    cache_dtype: object = None,
    scales: str | int | None = None,
) -> Operator:
    """Causal attention of each sequence's last `tokens` tokens to a cache with room for `length`, which includes them.

    The inputs are Q, K, V, the int32 `lengths[batch]` and then, as asked for, the int32 `table[batch, slots]` and
    `query_lengths[batch]`. Nothing beyond a sequence's length counts, in the cache or in the table. A query that
    has no key gives zeros.

    With `page`, K and V have `pages` entries of `page` tokens instead of `batch` entries of `length`, and
    the table lists each sequence's pages. A symbolic `length` then counts its slots.

    With `query_lengths`, only so many of a sequence's queries are tokens, and the rest give zeros: chunked prefill.

    `cache_dtype` is that of K and V, if it is an 8-bit float or int8. With `scales`, the last inputs are their float32
    factors: `[1]` for "tensor", `[kv_heads]` for "head", and `[entries, kv_heads, blocks]` for "token" or a number of
    tokens, which divide each entry into blocks. An element times such a block's scale is rounded to `dtype`.
    """
    stored, by = _cache_type(dtype if cache_dtype is None else cache_dtype, element_type(dtype)), granularity(scales)
    dtype, laid = element_type(dtype), laid_out(layout)
    check_flags(query_lengths=query_lengths, lse=lse)
    batch, heads, length, dim, kv_heads, tokens, value_dim, window_size, count = extents(
        batch=batch,
        heads=heads,
        length=length,
        dim=dim,
        kv_heads=heads if kv_heads is None else kv_heads,
        tokens=tokens,
        value_dim=dim if value_dim is None else value_dim,
        window=1 if window is None else window,
        pages="pages" if pages is None else pages,
    )
    check_window(window_size)
    cache, kv_head = _Cache(batch, length, page, count, pages is not None), key_head(heads, kv_heads)
    Q = te.placeholder(laid(batch, heads, tokens, dim), dtype, "Q")
    K = te.placeholder(laid(cache.entries, kv_heads, cache.rows, dim), stored, "K")
    V = te.placeholder(laid(cache.entries, kv_heads, cache.rows, value_dim), stored, "V")

    def element_of(tensor: Any) -> Element:
        return lambda b, h, j, d: tensor[laid(cache.entry(b, j), kv_head(h), cache.row(j), d)]

    def dequantized(tensor: Any, factor: Scale) -> Any:
        def element(*index: Any) -> Any:
            return (f32(tensor[index]) * factor.at(*laid(*index)[:3])).astype(dtype)

        return te.compute(tensor.shape, element, f"{tensor.name}_dequantized", varargs_names=list(laid(*"phjd")))

    factors = [Scale.of(name, by, cache.entries, kv_heads, cache.rows) for name in "KV"] if by else []
    keys, values = map(dequantized, (K, V), factors) if isinstance(by, int) else (K, V)
    whole, softmax_scale = factors if isinstance(by, str) else [], scaling(scale, dim, softcap)

    def scaled(x: Any, h: Any) -> Any:
        return softmax_scale(x * whole[0].at(0, kv_head(h), 0) if whole else x)

    X, indices = _logits(
        Q, element_of(keys), cache, laid, scaled, query_lengths, None if window is None else window_size
    )
    options = whole[1].of_values(kv_head) if whole else {}
    outputs = weighted_values(X, cache.used, element_of(values), value_dim, laid, dtype, lse, **options)
    return Operator([Q, K, V, *indices, *(x.tensor for x in factors)], outputs, "decode")


def _cache_type(name: object, dtype: str) -> str:
    if (stored := canonical(name)) not in (dtype, *_QUANTIZED):
        raise ArgumentError(f"cache_dtype must be {', '.join(_QUANTIZED)} or the queries' {dtype}, not {stored}.")
    return stored


def mla_decode(
    batch: Extent,
    heads: Extent,
    length: Extent,
    dim: int = 576,
    value_dim: int = 512,
    *,
    tokens: Extent = 1,
    page: int | None = None,
    pages: Extent = None,
    query_lengths: bool = False,
    dtype: object = "bfloat16",
    layout: str = "bhld",
    scale: Any = None,
    lse: bool = False,
) -> Operator:
    """Multi-head latent attention, as DeepSeek-V3 decodes it: `decode` with one cache for all heads, keys and values.

    A key is a whole row of `KV[batch, length, dim]`, or of `KV[pages, page, dim]`, and its value is the first
    `value_dim` elements. The inputs are Q, KV and the rest of `decode`'s.
    """
    dtype, laid = element_type(dtype), laid_out(layout)
    check_flags(query_lengths=query_lengths, lse=lse)
    batch, heads, length, dim, value_dim, tokens, count = extents(
        batch=batch,
        heads=heads,
        length=length,
        dim=dim,
        value_dim=value_dim,
        tokens=tokens,
        pages="pages" if pages is None else pages,
    )
    if not (isinstance(dim, int) and isinstance(value_dim, int) and value_dim <= dim):
        raise ArgumentError(f"A value is the start of its key, so value_dim must be a number up to dim = {dim}.")
    cache = _Cache(batch, length, page, count, pages is not None)
    Q = te.placeholder(laid(batch, heads, tokens, dim), dtype, "Q")
    KV = te.placeholder((cache.entries, cache.rows, dim), dtype, "KV")

    def latent(b: Any, h: Any, j: Any, d: Any) -> Any:
        return KV[cache.entry(b, j), cache.row(j), d]

    scaled = scaling(scale, dim)
    X, indices = _logits(Q, latent, cache, laid, lambda x, h: scaled(x), query_lengths)
    outputs = weighted_values(X, cache.used, latent, value_dim, laid, dtype, lse)
    return Operator([Q, KV, *indices], outputs, "mla_decode")


class _Cache:
    """Where a sequence's tokens are: in an entry of its own, or in the pages that the table lists."""

    def __init__(self, batch: Any, length: Any, page: int | None, pages: Any, has_pages: bool) -> None:
        self.lengths, self.table = te.placeholder((batch,), "int32", "lengths"), None
        self.entries, self.rows, self.capacity = batch, length, length
        if page is None:
            if has_pages:
                raise ArgumentError("pages counts the pages of a paged cache. Give page too, the tokens in each.")
            return
        (self.rows,) = extents(page=page)
        if not isinstance(self.rows, int) or not self.rows:
            raise ArgumentError(
                f"page must be a number of tokens, such as 16 or 64, or None for no pages; got {page!r}."
            )
        slots = -(-length // self.rows) if isinstance(length, int) else length
        is_known = isinstance(batch, int) and isinstance(slots, int)
        self.entries, self.capacity = batch * slots if is_known and not has_pages else pages, slots * self.rows
        self.table = te.placeholder((batch, slots), "int32", "table")

    def used(self, b: Any) -> Any:
        return te.min(te.max(self.lengths[b], 0), self.capacity)

    def entry(self, b: Any, j: Any) -> Any:
        return b if self.table is None else self.table[b, j // self.rows]

    def row(self, j: Any) -> Any:
        return j if self.table is None else j % self.rows


def _logits(
    Q: Any,
    key: Element,
    cache: _Cache,
    laid: Laid,
    scaled: Callable[[Any, Any], Any],
    counted: bool,
    window: Any = None,
) -> tuple[Any, list[Any]]:
    """The logits of all slots, and the integer inputs. The reductions over them stop at each sequence's length."""
    batch, heads, tokens, dim = laid(*Q.shape)
    counts = te.placeholder((batch,), "int32", "query_lengths") if counted else None

    def qk(b: Any, h: Any, i: Any, j: Any) -> Any:
        d = te.reduce_axis((0, dim), "d")
        return te.sum(f32(Q[laid(b, h, i, d)]) * f32(key(b, h, j, d)), axis=d)

    def logit(b: Any, h: Any, i: Any, j: Any) -> Any:
        new = tokens if counts is None else te.min(te.max(counts[b], 0), tokens)
        position, kept = cache.used(b) - new + i, [] if counts is None else [i < new]
        if not same(getattr(tokens, "value", tokens), 1):  # the last token sees all
            kept.append(j <= position)
        if window is not None:
            kept.append(j > position - window)
        return masked(scaled(S[b, h, i, j], h), kept)

    S = te.compute((batch, heads, tokens, cache.capacity), qk, "S")
    return te.compute(S.shape, logit, "X"), [x for x in (cache.lengths, cache.table, counts) if x is not None]
