"""What each workload is timed against, through PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from tilesched import TileschedError
from tilesched.autotune.workloads import Workload

Peer = Callable[[Sequence[Any], Any], Any]
"""Takes the operator's inputs and an output that it may fill, and returns the result."""


def _gemm(workload: Workload) -> dict[str, Peer]:
    """Both of PyTorch's routes into the vendor's library; the faster one counts."""
    if workload.parameters.get("epilogue"):
        raise TileschedError("the benchmark has no peer for a GEMM with an epilogue.")
    layout = workload.parameters.get("layout", "nt")

    def through(library: str) -> Peer:
        def multiply(inputs: Sequence[Any], out: Any) -> Any:
            torch.backends.cuda.preferred_blas_library(library)
            a, b = (x.mT if letter == "t" else x for x, letter in zip(inputs, layout, strict=True))
            return torch.matmul(a, b, out=out)

        return multiply

    return {"cuBLAS": through("cublas"), "cuBLASLt": through("cublaslt")}


def _positions(p: dict[str, Any]) -> tuple[int, int, int]:
    """The numbers of queries and of keys, and the key at which the first query stands."""
    queries, keys = p["length"], p.get("kv_length") or p["length"]
    return queries, keys, 0 if p.get("causal") == "top_left" else keys - queries


def _document_ids(p: dict[str, Any]) -> NDArray[Any]:
    """Each sequence is cut into `documents` pieces at seeded places."""
    rng, positions = np.random.default_rng(0), np.arange(p["length"])
    cuts = [np.sort(rng.choice(positions[1:], p["documents"] - 1, replace=False)) for _ in range(p["batch"])]
    return np.stack([np.searchsorted(starts, positions, "right") for starts in cuts]).astype("int32")


def fixed_inputs(workload: Workload) -> dict[str, Any]:
    """By name, the inputs for which normal data would make no sense."""
    p, arrays = workload.parameters, {}
    if p.get("alibi"):  # the geometric sequence of the ALiBi paper
        arrays["slopes"] = np.exp2(-8 * np.arange(1, p["heads"] + 1) / p["heads"]).astype("float32")
    if p.get("documents"):
        arrays["documents"] = _document_ids(p)
    return {name: torch.from_numpy(array).cuda() for name, array in arrays.items()}


def _cudnn(workload: Workload) -> Callable[..., Any]:
    p = workload.parameters

    def attend(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=bool(p.get("causal")), scale=p.get("scale"), enable_gqa=q.shape[1] != k.shape[1]
            )

    return attend


def _flex(workload: Workload) -> Callable[..., Any]:
    """The block mask is built here, once, and so is not timed."""
    p, fixed = workload.parameters, fixed_inputs(workload)
    queries, keys, shift = _positions(p)
    causal, window, cap = bool(p.get("causal")), p.get("window"), p.get("softcap")
    slopes, ids = fixed.get("slopes"), fixed.get("documents")

    def score(x: Any, b: Any, h: Any, i: Any, j: Any) -> Any:
        if cap is not None:
            x = torch.tanh(x * (1 / cap)) * cap
        if slopes is not None:
            x = x + slopes[h] * (j - i - shift)
        return x

    def mask(b: Any, h: Any, i: Any, j: Any) -> Any:
        kept = j <= i + shift if causal else j >= 0
        if window is not None:
            kept = kept & (j > i + (shift - window))
            if not causal:
                kept = kept & (j < i + (shift + window))
        if ids is not None:
            kept = kept & (ids[b, i] == ids[b, j])
        return kept

    blocks = None
    if causal or window is not None or ids is not None:
        blocks = create_block_mask(mask, None if ids is None else p["batch"], None, queries, keys, device="cuda")
    score_mod = None if cap is None and slopes is None else score
    torch.compiler.reset()  # past its limit of recompilations, PyTorch would run the unfused version
    compiled = torch.compile(flex_attention, dynamic=False)

    def attend(q: Any, k: Any, v: Any) -> Any:
        grouped = q.shape[1] != k.shape[1]
        return compiled(q, k, v, score_mod=score_mod, block_mask=blocks, scale=p.get("scale"), enable_gqa=grouped)

    return attend


def _attention(workload: Workload) -> dict[str, Peer]:
    """cuDNN where PyTorch's own attention can say it, and FlexAttention elsewhere."""
    p = workload.parameters
    for option in ("bias", "sinks", "lse"):
        if p.get(option):
            raise TileschedError(f"the benchmark has no peer for attention with {option}.")
    is_variant = any(p.get(option) for option in ("window", "softcap", "alibi", "documents"))
    is_shifted = p.get("causal") and _positions(p)[2]  # is_causal aligns at the top left
    name, attend = ("FlexAttention", _flex(workload)) if is_variant or is_shifted else ("cuDNN", _cudnn(workload))

    def heads_first(x: Any) -> Any:
        return x.transpose(1, 2) if p.get("layout") == "blhd" else x

    return {name: lambda inputs, out: heads_first(attend(*map(heads_first, inputs[:3])))}


def peers_of(workload: Workload) -> dict[str, Peer]:
    makers = {"attention": _attention, "gemm": _gemm}
    if workload.operator not in makers:
        raise TileschedError(f"the benchmark has no peer for {workload.operator}.")
    return makers[workload.operator](workload)


def _unmasked_pairs(p: dict[str, Any]) -> int:
    """Of a query and a key, in one head over the whole batch. Each query keeps the keys `first` to `last`."""
    queries, keys, shift = _positions(p)
    at, reach = np.tile(np.arange(queries) + shift, (p["batch"], 1)), p.get("window") or queries + keys
    first, last = np.maximum(at - reach + 1, 0), np.minimum(at if p.get("causal") else at + reach - 1, keys - 1)
    if p.get("documents"):
        ids = _document_ids(p)
        first = np.maximum(first, [np.searchsorted(row, row, "left") for row in ids])
        last = np.minimum(last, [np.searchsorted(row, row, "right") - 1 for row in ids])
    return int(np.maximum(last - first + 1, 0).sum())


def operations_of(workload: Workload) -> float:
    """Floating-point operations, by the usual count. For attention, that leaves out the masked pairs."""
    p = workload.parameters
    if workload.operator == "attention":
        return float(2 * p["heads"] * _unmasked_pairs(p) * (p["dim"] + (p.get("value_dim") or p["dim"])))
    return float(2 * p.get("batch", 1) * p["m"] * p["n"] * p["k"])
