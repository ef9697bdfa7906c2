"""A model's calls that kernels can replace, and the reasons why one may have to stay with PyTorch."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch._subclasses.fake_tensor import FakeTensor

from tilesched.torch.shapes import dtype_name

DTYPES = (torch.bfloat16, torch.float16)
LINEAR, SDPA = torch._C._nn.linear, torch._C._nn.scaled_dot_product_attention
"""PyTorch's own functions, whatever `torch.nn.functional` holds under those names."""
PLAIN = (torch.Tensor, torch.nn.Parameter)


class LinearCall(NamedTuple):
    """The arguments of `linear`."""

    input: torch.Tensor
    weight: torch.Tensor
    bias: torch.Tensor | None = None

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self[:2] if self.bias is None else self[:]

    def obstacle(self) -> str | None:
        if reason := _matmul_obstacle(*self.tensors):
            return reason
        return None if self.bias is None or self.bias.shape == self.weight.shape[:1] else "its bias is broadcast"

    def in_pytorch(self) -> torch.Tensor:
        return LINEAR(*self)


class GatedCall(NamedTuple):
    """`function(linear(input, gate)) * linear(input, up)`, where `function` computes the named activation."""

    input: torch.Tensor
    gate: torch.Tensor
    up: torch.Tensor
    activation: str
    function: Callable[[torch.Tensor], torch.Tensor]

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self[:3]

    def obstacle(self) -> str | None:
        if reason := _matmul_obstacle(*self.tensors):
            return reason
        return None if self.gate.shape == self.up.shape else "its projections differ in shape"

    def in_pytorch(self) -> torch.Tensor:
        return self.function(LINEAR(self.input, self.gate)) * LINEAR(self.input, self.up)


class AttentionCall(NamedTuple):
    """The arguments of `scaled_dot_product_attention`."""

    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    attn_mask: torch.Tensor | None = None
    dropout_p: float = 0.0
    is_causal: bool = False
    scale: float | None = None
    enable_gqa: bool = False

    @property
    def tensors(self) -> tuple[torch.Tensor, ...]:
        return self[:3]

    def obstacle(self) -> str | None:
        q, k, v = self.tensors
        if self.attn_mask is not None:
            return "it has an attn_mask"
        if self.dropout_p != 0:
            return "it has dropout"
        if self.scale is not None and not self.scale > 0:
            return "its scale is not positive"
        if reason := _tensor_obstacle(q, k, v):
            return reason
        if not q.dim() == k.dim() == v.dim() == 4:
            return "its tensors do not have 4 dimensions"
        grouped = q.shape[1] == k.shape[1] or (self.enable_gqa and q.shape[1] % k.shape[1] == 0)
        if not grouped or q.shape[0] != k.shape[0] or q.shape[3] != k.shape[3] or k.shape[:3] != v.shape[:3]:
            return "its tensors' shapes differ"
        return None

    def in_pytorch(self) -> torch.Tensor:
        return SDPA(*self[:6], scale=self.scale, enable_gqa=self.enable_gqa)


Call = LinearCall | GatedCall | AttentionCall


def weight_obstacle(weight: Any) -> str | None:
    """Why no kernel can multiply by this weight."""
    if not _is_plain(weight):
        return f"its weight is a {type(weight).__name__}"
    if weight.dtype not in DTYPES:
        return f"its weight is {dtype_name(weight.dtype)}, not bfloat16 or float16"
    is_fixed = all(type(size) is int for size in weight.shape)
    return None if weight.dim() == 2 and is_fixed else "its weight is not a matrix of fixed size"


def _matmul_obstacle(x: torch.Tensor, weight: torch.Tensor, *others: torch.Tensor) -> str | None:
    if reason := weight_obstacle(weight) or _tensor_obstacle(x, weight, *others):
        return reason
    return None if x.shape[-1:] == weight.shape[1:] else "its input has another width"


def _is_plain(tensor: Any) -> bool:
    """While `torch.compile` traces, a fake tensor stands for a plain one."""
    return type(tensor) in PLAIN or (type(tensor) is FakeTensor and bool(torch._guards.TracingContext.try_get()))


def _tensor_obstacle(*tensors: torch.Tensor) -> str | None:
    for tensor in tensors:
        if not _is_plain(tensor) or tensor.is_nested or tensor.layout != torch.strided:
            return "a tensor is nested, sparse or of a subclass"
    dtype, device = tensors[0].dtype, tensors[0].device
    for tensor in tensors:
        if tensor.dtype != dtype or dtype not in DTYPES:
            return "its tensors are not all bfloat16 or all float16"
        if tensor.device != device:
            return "its tensors are on several devices"
        if tensor.numel() == 0:
            return "a tensor is empty"
    kind = "cpu" if tensors[0].is_cpu else "cuda"
    if torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) != dtype:
        return "autocast asks for another dtype"
    return None
