"""The layers that a kernel can replace. A layer's name says all that its kernel computes."""

import re
from dataclasses import dataclass
from typing import Any

import torch

from tilesched.autotune.models.calls import AttentionCall, Call, GatedCall, LinearCall
from tilesched.torch.shapes import dtype_name

_SCALE_TOLERANCE = 1e-7  # relative; a kernel holds its scale in float32
_MATMUL_NAME = re.compile(r"(linear|gated)_(bfloat16|float16)_n(\d+)_k(\d+)(?:_(\w+))?")
_ATTENTION_NAME = re.compile(
    r"attention_(bfloat16|float16)_h(\d+)_kv(\d+)_d(\d+)(?:_v(\d+))?(_causal)?(_cross|_decode)?"
    r"(?:_scale(\d[\d.]*(?:e[-+]\d+)?))?"
)


@dataclass(frozen=True)
class Linear:
    dtype: torch.dtype
    n: int
    k: int
    bias: bool

    operator = "gemm"

    @property
    def name(self) -> str:
        return f"linear_{dtype_name(self.dtype)}_n{self.n}_k{self.k}" + ("_bias" if self.bias else "")

    @property
    def parameters(self) -> dict[str, Any]:
        epilogue = {"epilogue": "bias"} if self.bias else {}
        return {"m": "m", "n": self.n, "k": self.k, "dtype": dtype_name(self.dtype), **epilogue}

    @property
    def tensors(self) -> list[str]:
        """The kernel's inputs and then its output, as a signature prints them."""
        t, n, k = dtype_name(self.dtype), self.n, self.k
        bias = [f"bias: {t}[{n}]"] if self.bias else []
        return [f"A: {t}[m, {k}]", f"B: {t}[{n}, {k}]", *bias, f"C: {t}[m, {n}]"]


@dataclass(frozen=True)
class Gated:
    """`activation(gate(x)) * up(x)`, of two linear layers."""

    dtype: torch.dtype
    n: int
    k: int
    activation: str

    operator = "gated_gemm"

    @property
    def name(self) -> str:
        return f"gated_{dtype_name(self.dtype)}_n{self.n}_k{self.k}_{self.activation}"

    @property
    def parameters(self) -> dict[str, Any]:
        return {"m": "m", "n": self.n, "k": self.k, "dtype": dtype_name(self.dtype), "activation": self.activation}

    @property
    def tensors(self) -> list[str]:
        t, n, k = dtype_name(self.dtype), self.n, self.k
        return [f"A: {t}[m, {k}]", f"gate: {t}[{n}, {k}]", f"up: {t}[{n}, {k}]", f"C: {t}[m, {n}]"]


@dataclass(frozen=True)
class Attention:
    dtype: torch.dtype
    heads: int
    kv_heads: int
    dim: int
    value_dim: int
    causal: bool
    cross: bool
    """Whether there may be more or fewer keys than queries."""
    scale: float | None
    """The softmax scale, or None for the default of 1/sqrt(dim)."""
    decode: bool = False
    """Whether there is one query, which sees every key. It implies `cross`."""

    operator = "attention"

    @staticmethod
    def of(call: AttentionCall) -> "Attention":
        (_, heads, length, dim), (_, kv_heads, kv_length, value_dim) = call.query.shape, call.value.shape
        scale = None if call.scale is None or _close(call.scale, dim**-0.5) else float(call.scale)
        decode = length == 1 and not call.is_causal
        cross = decode or length != kv_length
        return Attention(call.query.dtype, heads, kv_heads, dim, value_dim, call.is_causal, cross, scale, decode)

    @staticmethod
    def named(name: str) -> "Attention | None":
        if not (match := _ATTENTION_NAME.fullmatch(name)):
            return None
        dtype, heads, kv_heads, dim, value_dim, causal, cross, scale = match.groups()
        sizes = int(heads), int(kv_heads), int(dim), int(value_dim or dim)
        factor = float(scale) if scale else None
        return Attention(getattr(torch, dtype), *sizes, bool(causal), bool(cross), factor, cross == "_decode")

    @property
    def name(self) -> str:
        return (
            f"attention_{dtype_name(self.dtype)}_h{self.heads}_kv{self.kv_heads}_d{self.dim}"
            + (f"_v{self.value_dim}" if self.value_dim != self.dim else "")
            + ("_causal" if self.causal else "")
            + ("_decode" if self.decode else "_cross" if self.cross else "")
            + (f"_scale{self.scale}" if self.scale is not None else "")
        )

    @property
    def parameters(self) -> dict[str, Any]:
        options = {
            "batch": "batch",
            "heads": self.heads,
            "length": 1 if self.decode else "length",
            "dim": self.dim,
            "kv_heads": self.kv_heads,
            "kv_length": "kv_length" if self.cross else None,
            "value_dim": None if self.value_dim == self.dim else self.value_dim,
            "dtype": dtype_name(self.dtype),
            "causal": "top_left" if self.causal else None,
            "scale": self.scale,
        }
        return {name: value for name, value in options.items() if value is not None}

    @property
    def tensors(self) -> list[str]:
        queries = f"{dtype_name(self.dtype)}[batch, {self.heads}, {1 if self.decode else 'length'}"
        keys = f"{dtype_name(self.dtype)}[batch, {self.kv_heads}, {'kv_length' if self.cross else 'length'}"
        d, e = self.dim, self.value_dim
        return [f"Q: {queries}, {d}]", f"K: {keys}, {d}]", f"V: {keys}, {e}]", f"O: {queries}, {e}]"]

    def point(self, call: AttentionCall) -> dict[str, int]:
        """The values of the kernel's symbolic extents in a call that it serves."""
        sizes = {"batch": call.query.shape[0], "length": call.query.shape[2], "kv_length": call.key.shape[2]}
        return {name: size for name, size in sizes.items() if self.parameters.get(name) == name}

    def serves(self, call: AttentionCall) -> bool:
        """Whether this layer matches a call that has no obstacle. The call's sizes may be symbolic."""
        (_, heads, length, dim), (_, kv_heads, kv_length, value_dim) = call.query.shape, call.value.shape
        usual = self.dim**-0.5
        return bool(
            call.query.dtype == self.dtype
            and (heads, kv_heads, dim, value_dim) == (self.heads, self.kv_heads, self.dim, self.value_dim)
            and call.is_causal == self.causal
            and (self.cross or length == kv_length)
            and (not self.decode or length == 1)
            and _close(call.scale or usual, self.scale or usual)
        )


Layer = Linear | Gated | Attention


def layer_of(call: Call) -> Layer:
    """The most specialised layer for a call that has no obstacle."""
    match call:
        case LinearCall(_, weight, bias):
            return Linear(weight.dtype, weight.shape[0], weight.shape[1], bias is not None)
        case GatedCall(_, gate, _, activation):
            return Gated(gate.dtype, gate.shape[0], gate.shape[1], activation)
    return Attention.of(call)


def layer_named(name: str) -> Layer | None:
    if not (match := _MATMUL_NAME.fullmatch(name)):
        return Attention.named(name)
    kind, dtype, n, k, suffix = match.groups()
    sizes = getattr(torch, dtype), int(n), int(k)
    layer = Linear(*sizes, suffix == "bias") if kind == "linear" else Gated(*sizes, suffix)
    return layer if layer.name == name else None


def _close(a: float, b: float) -> bool:
    return abs(a - b) <= _SCALE_TOLERANCE * b
