"""The peers of attention."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from benchmarks.peers.formulas import each_sequence, heads_first
from benchmarks.race import Peer
from benchmarks.support.data import fixed_inputs, positions
from tilesched import TileschedError
from tilesched.autotune.workloads import Workload


def _cudnn(workload: Workload) -> Callable[..., Any]:
    p = workload.parameters

    def attend(q: Any, k: Any, v: Any) -> Any:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return torch.nn.functional.scaled_dot_product_attention(
                q, k, v, is_causal=bool(p.get("causal")), scale=p.get("scale"), enable_gqa=q.shape[1] != k.shape[1]
            )

    return attend


def _flex(workload: Workload) -> Callable[..., Any]:
    """Compiled FlexAttention. The block mask is built here, once, and so is not timed."""
    p, fixed = workload.parameters, {name: torch.from_numpy(a).cuda() for name, a in fixed_inputs(workload).items()}
    queries, keys, shift = positions(p)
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


def attention(workload: Workload) -> dict[str, Peer]:
    """cuDNN where `scaled_dot_product_attention` can express the variant, and FlexAttention elsewhere."""
    p = workload.parameters
    for option in ("bias", "sinks", "lse"):
        if p.get(option):
            raise TileschedError(f"the benchmark has no peer for attention with {option}.")
    is_variant = any(p.get(option) for option in ("window", "softcap", "alibi", "documents"))
    is_shifted = p.get("causal") and positions(p)[2]  # is_causal aligns at the top left
    name, attend = ("FlexAttention", _flex(workload)) if is_variant or is_shifted else ("cuDNN", _cudnn(workload))

    return {name: Peer(lambda inputs, out: heads_first(p, attend(*(heads_first(p, x) for x in inputs[:3]))))}


def varlen_attention(workload: Workload) -> dict[str, Peer]:
    """A last resort: `scaled_dot_product_attention` for each sequence, with the lengths known on the host."""
    p, offsets = workload.parameters, [x.tolist() for x in fixed_inputs(workload).values()]
    if any(p.get(option) for option in ("kv_total", "window", "softcap")):
        return {}

    def attend(q: Any, k: Any, v: Any) -> Any:
        return torch.nn.functional.scaled_dot_product_attention(
            q[None], k[None], v[None], is_causal=bool(p.get("causal")), scale=p.get("scale"), enable_gqa=len(q) > len(k)
        )[0]

    return {"PyTorch for each sequence": Peer(lambda x, out: each_sequence(attend, x, offsets), baseline=True)}
