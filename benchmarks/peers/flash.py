"""FlashAttention-4 as a peer. It is imported in a peer's first call, so the race skips it where it is missing.

On Hopper it has neither fp8 nor split-KV.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from itertools import accumulate
from typing import Any

import numpy as np
import torch

from benchmarks.peers.decode import sequences, unpaged
from benchmarks.peers.formulas import heads_first
from benchmarks.race import Peer
from benchmarks.support.data import document_ids, fixed_inputs, is_uneven, positions
from tilesched.autotune.workloads import Workload

NAME = "FlashAttention-4"
Prepare = Callable[[Sequence[Any]], Sequence[Any]]


@cache
def _alibi(heads: int, shift: int) -> Any:
    """A `score_mod` with the slopes of `fixed_inputs`. The library passes most of its arguments by name."""
    from cutlass import Float32, cute

    def score_mod(x: Any, b: Any, h: Any, q_idx: Any, kv_idx: Any, seqlen_info: Any, aux_tensors: Any) -> Any:
        return x + cute.math.exp2((h + 1).to(Float32) * (-8 / heads)) * (kv_idx - q_idx - shift).to(Float32)

    return cute.jit(score_mod)


def _options(p: dict[str, Any]) -> dict[str, Any]:
    """A window's sides do not count the query's own key."""
    reach = p["window"] - 1 if p.get("window") else None
    return {
        "softmax_scale": p.get("scale"),
        "causal": bool(p.get("causal")),
        "window_size": (reach, None if p.get("causal") else reach),
        "softcap": float(p.get("softcap") or 0),
    }


def _packings(p: dict[str, Any]) -> dict[str, bool | None]:
    """By default it packs the query heads of a GQA group into one tile. Decoding always gains by that."""
    is_optional = (p.get("kv_heads") or p["heads"]) != p["heads"] and not p.get("decoding")
    return {NAME: None, f"{NAME}, heads not packed": False} if is_optional else {NAME: None}


def _batched(p: dict[str, Any], operands: Prepare) -> dict[str, Peer]:
    """`operands` gives Q, K and V with their heads first. They race as views, and in the library's own layout."""

    def call(qkv: Sequence[Any], out: Any, pack_gqa: bool | None) -> Any:
        from flash_attn.cute import flash_attn_func

        score_mod = _alibi(p["heads"], positions(p)[2]) if p.get("alibi") else None
        o, _ = flash_attn_func(*qkv, pack_gqa=pack_gqa, score_mod=score_mod, **_options(p))
        return heads_first(p, o.transpose(1, 2))

    layouts: dict[str, Prepare] = {
        "": lambda inputs: [x.transpose(1, 2).contiguous() for x in operands(inputs)],
        ", heads first": lambda inputs: [x.contiguous().transpose(1, 2) for x in operands(inputs)],
    }
    return {
        name + layout: Peer(partial(call, pack_gqa=packed), prepare)
        for name, packed in _packings(p).items()
        for layout, prepare in layouts.items()
    }


def _packed(p: dict[str, Any], operands: Prepare, queries: Any, keys: Any) -> dict[str, Peer]:
    """`operands` gives Q, K and V as `[total, heads, dim]`, of sequences with so many `queries` and `keys`."""

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        offsets = [torch.tensor([0, *accumulate(map(int, x))], dtype=torch.int32) for x in (queries, keys)]
        return [x.to(inputs[0].device).contiguous() for x in (*operands(inputs), *offsets)]

    longest = {"max_seqlen_q": int(max(queries)), "max_seqlen_k": int(max(keys))}

    def call(x: Sequence[Any], out: Any, pack_gqa: bool | None) -> Any:
        from flash_attn.cute import flash_attn_varlen_func

        o, _ = flash_attn_varlen_func(
            *x[:3], cu_seqlens_q=x[3], cu_seqlens_k=x[4], pack_gqa=pack_gqa, **longest, **_options(p)
        )
        return o if out.ndim == 3 else heads_first(p, o.unflatten(0, (len(out), -1)).transpose(1, 2))

    return {name: Peer(partial(call, pack_gqa=packed), prepare) for name, packed in _packings(p).items()}


def attention(workload: Workload) -> dict[str, Peer]:
    """Documents race as packed sequences."""
    p = workload.parameters
    if p.get("causal") == "top_left" and positions(p)[0] != positions(p)[1]:
        return {}
    if p.get("alibi") and (p.get("softcap") or p.get("documents")):
        return {}
    if not p.get("documents"):
        return _batched(p, lambda inputs: [heads_first(p, x) for x in inputs[:3]])
    sizes = np.concatenate([np.bincount(ids) for ids in document_ids(p)])
    return _packed(p, lambda qkv: [heads_first(p, x).transpose(1, 2).flatten(0, 1) for x in qkv[:3]], sizes, sizes)


def varlen_attention(workload: Workload) -> dict[str, Peer]:
    sizes = [np.diff(offsets) for offsets in fixed_inputs(workload).values()]
    return _packed(workload.parameters, lambda inputs: inputs[:3], sizes[0], sizes[-1])


def decode(workload: Workload) -> dict[str, Peer]:
    """It gets the cache without pages, and uneven sequences end to end."""
    p = workload.parameters
    p = p | {"decoding": True, "causal": p.get("tokens", 1) > 1 or bool(p.get("window"))}

    def end_to_end(inputs: Sequence[Any]) -> list[Any]:
        return [torch.cat(parts, 1).transpose(0, 1) for parts in zip(*sequences(workload, inputs), strict=True)]

    if is_uneven(workload):
        peers = _packed(p, end_to_end, [p.get("tokens", 1)] * p["batch"], fixed_inputs(workload)["lengths"])
    else:
        peers = _batched(p, partial(unpaged, workload))
    return {f"{name}, unpaged" if p.get("page") else name: peer for name, peer in peers.items()}
