"""The work in a workload: operations on the tensor cores, and bytes to and from memory."""

import inspect
from collections.abc import Iterable
from typing import Any

import numpy as np

from benchmarks.support.data import CACHED, cache_lengths, document_ids, has_4_bit_weights, packed_offsets, positions
from tilesched.autotune.workloads import Workload
from tilesched.ir.dtypes import byte_count
from tilesched.ir.signature import Signature
from tilesched.schedules import OPERATORS
from tilesched.schedules.ops.attention.scales import granularity

MEMORY_BOUND = ("gated_activation", "rms_norm", "softmax")
_MOST_STREAMED_ROWS = 64  # with more queries to a key, the matmuls take about as long as reading the cache
_TMA_BYTES = 16  # the alignment of a row for TMA


def _unmasked_pairs(p: dict[str, Any]) -> int:
    """The unmasked query-key pairs of one head over the batch. Each query keeps the keys `first` to `last`."""
    queries, keys, shift = positions(p)
    at, reach = np.tile(np.arange(queries) + shift, (p["batch"], 1)), p.get("window") or queries + keys
    first, last = np.maximum(at - reach + 1, 0), np.minimum(at if p.get("causal") else at + reach - 1, keys - 1)
    if p.get("documents"):
        ids = document_ids(p)
        first = np.maximum(first, [np.searchsorted(row, row, "left") for row in ids])
        last = np.minimum(last, [np.searchsorted(row, row, "right") - 1 for row in ids])
    return int(np.maximum(last - first + 1, 0).sum())


def _pairs_of_sequences(p: dict[str, Any], queries: Iterable[int], keys: Iterable[int]) -> int:
    sizes = zip(queries, keys, strict=True)
    return sum(_unmasked_pairs(p | {"batch": 1, "length": rows, "kv_length": columns}) for rows, columns in sizes)


def _options(workload: Workload) -> dict[str, Any]:
    """The workload's parameters, with the declaration's defaults filled in."""
    (bound := inspect.signature(OPERATORS[workload.operator]).bind(**workload.parameters)).apply_defaults()
    return bound.arguments


def cache_dims(workload: Workload) -> tuple[int, int]:
    """The head dimensions of a key and of a value."""
    p = _options(workload)
    return p["dim"], p["value_dim"] or p["dim"]


def _key_heads(workload: Workload) -> int:
    p = workload.parameters
    return 1 if workload.operator == "mla_decode" else int(p.get("kv_heads") or p["heads"])


def is_unaligned(workload: Workload) -> bool:
    """Whether the rows of a GEMM's operands or result are no multiple of 16 bytes."""
    signature = workload.declare().signature
    rows = (byte_count(t.shape_at({})[-1], t.dtype) for t in (*signature.inputs[:2], *signature.outputs))
    return any(size % _TMA_BYTES for size in rows)


def is_memory_bound(workload: Workload) -> bool:
    if has_4_bit_weights(workload):
        return bool(workload.parameters["m"] <= _MOST_STREAMED_ROWS)
    if workload.operator not in CACHED:
        return workload.operator in MEMORY_BOUND
    p = _options(workload)
    return bool(p["heads"] // _key_heads(workload) * p["tokens"] <= _MOST_STREAMED_ROWS)


def operations_of(workload: Workload) -> float:
    """The matmul FLOPs, by the usual count: without masked pairs, but with the zeros of a sparse matrix."""
    p = workload.parameters
    if workload.operator in MEMORY_BOUND:
        return 0.0
    if workload.operator == "attention":
        return float(2 * p["heads"] * _unmasked_pairs(p) * (p["dim"] + (p.get("value_dim") or p["dim"])))
    if workload.operator in CACHED:
        pairs = _pairs_of_sequences(p | {"causal": True}, [p.get("tokens", 1)] * p["batch"], cache_lengths(workload))
        return float(2 * p["heads"] * pairs * sum(cache_dims(workload)))
    if workload.operator == "varlen_attention":
        sizes = [np.diff(offsets) for offsets in packed_offsets(p).values()]
        return float(2 * p["heads"] * _pairs_of_sequences(p, sizes[0], sizes[-1]) * sum(cache_dims(workload)))
    matmuls = 2 if workload.operator == "gated_gemm" else p.get("batch", 1)
    return float(2 * matmuls * p["m"] * p["n"] * p["k"])


def bytes_of(signature: Signature) -> int:
    """The bytes moved if each input is read once, and each output written once."""
    return sum(t.bytes_at({}) for t in (*signature.inputs, *signature.outputs))


def traffic_of(workload: Workload) -> int:
    """As `bytes_of`, but of a cache only what a query sees counts: once each key, value and scale, as stored."""
    signature = workload.declare().signature
    if workload.operator not in CACHED:
        return bytes_of(signature)
    p, (dim, value_dim), queries = _options(workload), cache_dims(workload), signature.inputs[0]
    lengths, by, heads = cache_lengths(workload).astype("int64"), granularity(p.get("scales")), _key_heads(workload)
    keys = np.minimum(lengths, p["window"] + p["tokens"] - 1) if p.get("window") else lengths
    width = dim if workload.operator == "mla_decode" else dim + value_dim
    cache = byte_count(int(keys.sum()) * heads * width, signature.inputs[1].dtype)
    if isinstance(by, int):
        cache += byte_count(2 * heads * int((-(-keys // by)).sum()), "float32")
    whole = signature.inputs[-2:] if isinstance(by, str) else ()
    return int(cache + sum(t.bytes_at({}) for t in (queries, *whole, *signature.outputs)))
