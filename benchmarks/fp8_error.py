"""The error of fp8 attention against float32 attention of the inputs before they were quantized."""

from collections.abc import Callable
from typing import Any

import torch

from benchmarks.peers.formulas import attend_batch, dequantized, heads_first, scaled_attention
from tilesched.autotune.workloads import Workload


def quantized(x: Any, dtype: Any, by: str | int) -> tuple[Any, Any]:
    """`x[batch, heads, tokens, dim]` in `dtype`, and the scales that take each part's largest element to its limit."""
    largest, limit = x.abs().amax(-1), torch.finfo(dtype).max
    if by in ("tensor", "head"):
        largest = largest.amax((0, 2)) if by == "head" else largest.amax()[None]
    elif by != "token":
        largest = torch.nn.functional.max_pool1d(largest, by, ceil_mode=True)
    scale = (largest / limit).contiguous()
    return dequantized(x, 1 / scale, by).clamp(-limit, limit).to(dtype), scale


def fp8_errors(workload: Workload, kernel: Callable[..., Any], device: str) -> dict[str, float]:
    """Relative errors in norm on seeded normal inputs: the kernel's, and what quantizing the inputs alone makes."""
    p, generator = workload.parameters, torch.Generator(device).manual_seed(0)
    tensors = workload.declare().signature.inputs[:3]
    exact = [heads_first(p, torch.randn(t.shape_at({}), device=device, generator=generator)) for t in tensors]
    stored, scales = zip(*(quantized(x, getattr(torch, tensors[0].dtype), p["scales"]) for x in exact), strict=True)
    inputs, right = [*(heads_first(p, x).contiguous() for x in stored), *scales], attend_batch(p, exact)
    results = {"error": kernel(*inputs), "input_error": scaled_attention(workload)(inputs)}
    return {name: float((o.float() - right).norm() / right.norm()) for name, o in results.items()}
