"""PyTorch's peers of decode attention, and its reference."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from benchmarks.peers.formulas import Formula, attend, dequantized, heads_first
from benchmarks.race import Peer
from benchmarks.support.counts import cache_dims
from tilesched import TileschedError
from tilesched.autotune.workloads import Workload


def sequences(workload: Workload, inputs: Sequence[Any]) -> Iterator[tuple[Any, Any, Any]]:
    """Each sequence's Q, K and V as `[heads, tokens, dim]`: without pages, dequantized, and cut to its length."""
    p, is_latent, value_dim = workload.parameters, workload.operator == "mla_decode", cache_dims(workload)[1]
    caches = [inputs[1][:, None]] if is_latent else [heads_first(p, x) for x in inputs[1:3]]
    lengths, *others = inputs[len(caches) + 1 :]

    def tokens(n: int, entries: Any, length: int) -> Any:
        x = caches[n].view(torch.uint8)[entries].view(caches[n].dtype)  # not every PyTorch indexes 8-bit floats
        if by := p.get("scales"):
            scale = others[n - len(caches)]
            x = dequantized(x, scale if scale.ndim == 1 else scale[entries], by)
        return x.transpose(0, 1).flatten(1, 2)[:, :length]

    for b, (q, length) in enumerate(zip(heads_first(p, inputs[0]), lengths.tolist(), strict=True)):
        entries = others[0][b, : -(-length // p["page"])].long() if p.get("page") else slice(b, b + 1)
        own = [tokens(n, entries, length) for n in range(len(caches))]
        yield q, own[0], own[-1][..., :value_dim]


def unpaged(workload: Workload, inputs: Sequence[Any]) -> list[Any]:
    """Q, K and V as `[batch, heads, tokens, dim]`, if the lengths are equal."""
    return [*map(torch.stack, zip(*sequences(workload, inputs), strict=True))]


def formula(workload: Workload) -> Formula:
    """O in float32, a sequence at a time, since a whole cache in float32 is large."""
    p = workload.parameters | {"causal": True}
    return lambda inputs: heads_first(p, torch.stack([attend(p, *x) for x in sequences(workload, inputs)]))


def decode(workload: Workload) -> dict[str, Peer]:
    """`scaled_dot_product_attention`, as is and with each GQA group's heads packed as one head's queries."""
    p = workload.parameters
    if p.get("tokens", 1) != 1 or any(p.get(option) for option in ("window", "softcap", "lse")):
        raise TileschedError("the benchmark has a peer for decode only with one token, and no window, softcap or lse.")

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        return unpaged(workload, inputs)

    def through(backend: SDPBackend, folded: bool) -> Peer:
        def call(operands: Sequence[Any], out: Any) -> Any:
            q, k, v = operands
            batch, heads, _, dim = q.shape
            q = q.view(batch, k.shape[1], -1, dim) if folded else q
            with sdpa_kernel(backend):
                o = torch.nn.functional.scaled_dot_product_attention(
                    q, k, v, scale=p.get("scale"), enable_gqa=q.shape[1] != k.shape[1]
                )
            return heads_first(p, o.reshape(batch, heads, 1, -1))

        return Peer(call, prepare, baseline=backend != SDPBackend.CUDNN_ATTENTION)

    data = ", unpaged" if p.get("page") else ""
    peers = {f"cuDNN{data}": through(SDPBackend.CUDNN_ATTENTION, False)}
    if (p.get("kv_heads") or p["heads"]) != p["heads"]:
        peers[f"cuDNN (heads as queries){data}"] = through(SDPBackend.CUDNN_ATTENTION, True)
    return peers | {f"PyTorch's FlashAttention{data}": through(SDPBackend.FLASH_ATTENTION, False)}
