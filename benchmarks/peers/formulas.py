"""Attention in float32 PyTorch, a KV head at a time, since all the scores of a long sequence are large."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilesched.autotune.workloads import Workload

Formula = Callable[[Sequence[Any]], Any]


def heads_first(p: dict[str, Any], x: Any) -> Any:
    return x.transpose(1, 2) if p.get("layout") == "blhd" else x


def dequantized(x: Any, scale: Any, by: str | int) -> Any:
    """`x[entries, heads, tokens, dim]` in float32, times its scales of the granularity `by`."""
    if by in ("tensor", "head"):
        return x.float() * scale[:, None, None]
    return x.float() * scale.repeat_interleave(1 if by == "token" else by, -1)[..., : x.shape[2], None]


def attend(p: dict[str, Any], q: Any, k: Any, v: Any) -> Any:
    """O of one sequence, whose operands are `[heads, tokens, dim]`. A query without keys gives zeros."""
    (_, queries, dim), (kv_heads, keys, _) = q.shape, k.shape
    shift, reach = 0 if p.get("causal") == "top_left" else keys - queries, p.get("window") or queries + keys
    behind = torch.arange(queries, device=q.device)[:, None] + shift - torch.arange(keys, device=q.device)
    masked = (behind.abs() >= reach) | ((behind < 0) & bool(p.get("causal")))

    def group(q: Any, k: Any, v: Any) -> Any:
        x = q.float() @ k.float().mT * (dim**-0.5 if p.get("scale") is None else p["scale"])
        if cap := p.get("softcap"):
            x = torch.tanh(x / cap) * cap
        return (x.masked_fill_(masked, -torch.inf).softmax(-1) @ v.float()).masked_fill_(masked.all(-1, True), 0)

    return torch.cat([*map(group, q.chunk(kv_heads), k, v)])


def attend_batch(p: dict[str, Any], operands: Sequence[Any]) -> Any:
    """O in the workload's layout, from Q, K and V with their heads first."""
    return heads_first(p, torch.stack([attend(p, *sequence) for sequence in zip(*operands, strict=True)]))


def scaled_attention(workload: Workload) -> Formula:
    """Of Q, K, V and their scales."""
    p = workload.parameters

    def formula(inputs: Sequence[Any]) -> Any:
        pairs = zip(inputs[:3], inputs[-3:], strict=True)
        return attend_batch(p, [dequantized(heads_first(p, x), scale, p["scales"]) for x, scale in pairs])

    return formula


def each_sequence(function: Callable[..., Any], inputs: Sequence[Any], offsets: Sequence[Sequence[int]]) -> Any:
    """`function` of each packed sequence's `[heads, tokens, dim]`. The last `offsets` are those of the keys."""
    bounds = offsets[0], offsets[-1], offsets[-1]
    parts = [x.transpose(0, 1).tensor_split(list(cuts[1:-1]), 1) for x, cuts in zip(inputs, bounds, strict=False)]
    return torch.cat([o.transpose(0, 1) for o in map(function, *parts)])


def varlen_attention(workload: Workload) -> Formula:
    p = workload.parameters
    return lambda inputs: each_sequence(lambda *qkv: attend(p, *qkv), inputs, [x.tolist() for x in inputs[3:]])
