"""The seeded structure of a workload's inputs: documents, lengths, group sizes, sparsity, pages and scales."""

from functools import lru_cache
from itertools import combinations
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.workloads import Workload
from tilesched.schedules.ops.sparse_gemm import compress_2to4

CACHED = ("decode", "mla_decode")
_EVENNESS = 4.0  # the concentration of the Dirichlet distribution from which the groups get their shares
_SHORTEST = 100  # keys, of uneven sequences
_INT8_DEVIATION = 74  # of uniform bytes


def positions(p: dict[str, Any]) -> tuple[int, int, int]:
    """The numbers of queries and of keys, and the key at which the first query stands."""
    queries, keys = p["length"], p.get("kv_length") or p["length"]
    return queries, keys, 0 if p.get("causal") == "top_left" else keys - queries


def document_ids(p: dict[str, Any]) -> NDArray[Any]:
    """Each sequence is cut into `documents` pieces at seeded places."""
    rng, places = np.random.default_rng(0), np.arange(p["length"])
    cuts = [np.sort(rng.choice(places[1:], p["documents"] - 1, replace=False)) for _ in range(p["batch"])]
    return np.stack([np.searchsorted(starts, places, "right") for starts in cuts]).astype("int32")


def _shares(total: int, count: int) -> NDArray[Any]:
    rng = np.random.default_rng(0)
    return rng.multinomial(total, rng.dirichlet([_EVENNESS] * count)).astype("int32")


def group_sizes(p: dict[str, Any]) -> NDArray[Any]:
    """Uneven group sizes that sum to M."""
    return _shares(p["m"], p["groups"])


def packed_offsets(p: dict[str, Any]) -> dict[str, NDArray[Any]]:
    """The `cu_seqlens` of uneven sequences that take up all the rows. None is empty."""
    totals = {"cu_seqlens": p["total"], "cu_seqlens_k": p.get("kv_total")}
    sizes = {name: 1 + _shares(total - p["batch"], p["batch"]) for name, total in totals.items() if total}
    return {name: np.cumsum([0, *own], dtype="int32") for name, own in sizes.items()}


@lru_cache(1)
def kept_of_sparse(m: int, k: int) -> NDArray[np.bool_]:
    """A seeded 2:4 sparsity mask."""
    patterns = np.array([[column in pair for column in range(4)] for pair in combinations(range(4), 2)])
    return patterns[np.random.default_rng(0).integers(len(patterns), size=(m, k // 4))].reshape(m, k)


def cache_room(p: dict[str, Any]) -> int:
    """The tokens that a sequence's part of the cache can hold: `length`, rounded up to whole pages."""
    page = p.get("page") or 1
    return int(-(-p["length"] // page) * page)


def is_uneven(workload: Workload) -> bool:
    """Lengths are data and not an option of the declaration, so the suite's name asks for uneven ones."""
    return workload.operator in CACHED and workload.suite == "uneven"


def has_4_bit_weights(workload: Workload) -> bool:
    p = workload.parameters
    is_16_bit = p.get("dtype", "bfloat16") in ("bfloat16", "float16")
    return workload.operator == "int4_gemm" or (is_16_bit and p.get("b_dtype") == "mxfp4")


def is_scaled_attention(workload: Workload) -> bool:
    return workload.operator == "attention" and bool(workload.parameters.get("scales"))


def cache_lengths(workload: Workload) -> NDArray[Any]:
    """Full lengths, or uneven ones: a shuffled geometric sequence from 100 keys to `length`."""
    p = workload.parameters
    if not is_uneven(workload):
        return np.full(p["batch"], cache_room(p), "int32")
    lengths = np.geomspace(min(_SHORTEST, p["length"]), p["length"], p["batch"])
    return np.random.default_rng(0).permutation(lengths).round().astype("int32")


def cache_indices(p: dict[str, Any], lengths: NDArray[Any]) -> dict[str, NDArray[Any]]:
    """Sequences of these lengths in shuffled pages, which they share only if there are too few."""
    batch, arrays = p["batch"], {"lengths": lengths}
    if p.get("page"):
        used = np.arange(0, cache_room(p), p["page"]) < lengths[:, None]
        arrays["table"] = np.zeros(used.shape, "int32")
        arrays["table"][used] = np.resize(np.random.default_rng(0).permutation(p.get("pages") or used.size), used.sum())
    if p.get("query_lengths"):
        arrays["query_lengths"] = np.full(batch, p.get("tokens", 1), "int32")
    return arrays


def _scales(workload: Workload) -> dict[str, NDArray[Any]]:
    """Positive scales, as float32, under which the values are about as large as normal ones."""
    rng, arrays = np.random.default_rng(0), {}
    typical = 1 / _INT8_DEVIATION if workload.parameters.get("cache_dtype") == "int8" else 1
    for tensor in workload.declare().signature.inputs:
        if tensor.dtype == "float8_e8m0fnu":
            arrays[tensor.name] = np.exp2(rng.integers(-2, 1, tensor.shape_at({}))).astype("float32")
        elif tensor.name.endswith(("_scale", "scales")):
            arrays[tensor.name] = (typical * rng.uniform(0.5, 1.5, tensor.shape_at({}))).astype("float32")
    return arrays


def fixed_inputs(workload: Workload) -> dict[str, NDArray[Any]]:
    """By name, the inputs for which random data would make no sense."""
    p, arrays = workload.parameters, dict[str, NDArray[Any]]()
    if p.get("alibi"):  # the geometric sequence of the ALiBi paper
        arrays["slopes"] = np.exp2(-8 * np.arange(1, p["heads"] + 1) / p["heads"]).astype("float32")
    if p.get("documents"):
        arrays["documents"] = document_ids(p)
    if workload.operator in CACHED:
        arrays |= cache_indices(p, cache_lengths(workload))
    if workload.operator == "varlen_attention":
        arrays |= packed_offsets(p)
    if has_4_bit_weights(workload) or (p.get("scales") and workload.operator in ("attention", "decode")):
        arrays |= _scales(workload)
    if workload.operator == "grouped_gemm":
        arrays["sizes"] = group_sizes(p)
    if workload.operator == "sparse_gemm":
        arrays["metadata"] = compress_2to4(kept_of_sparse(p["m"], p["k"]).view("uint8"))[1]
    return arrays
