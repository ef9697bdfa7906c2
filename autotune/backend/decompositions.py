"""How operators that the table lacks are written with those that it has. Most decompositions are PyTorch's own."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilesched.autotune.backend.aten import TABLE

aten = torch.ops.aten
Decomposition = Callable[..., Any]
"""It may return NotImplemented, which keeps the call."""

_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _softmax _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d addmv batch_norm_backward dist grid_sampler_2d linalg_vector_norm
    narrow_copy native_batch_norm native_group_norm native_layer_norm permute_copy
    unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d view_copy
"""
_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac lerp
    log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc zero
"""
_RANGES = (aten.linspace, aten.logspace)
_LOSE_THEIR_LAYOUT = (aten.max_unpool2d, aten.max_unpool3d)  # their decompositions ignore channels last
_FOR_ONE_TENSOR: dict[str, Decomposition] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _take(x: Any, index: Any) -> Any:
    """PyTorch's reads an index of no dimensions on the host."""
    return aten.index.Tensor(x.reshape(-1), [index])


def _index_fill(x: Any, d: int, index: Any, value: Any) -> Any:
    """PyTorch's own mutates a tensor if `x` has gaps, which a functional graph must not."""
    if not x.dim():
        return _index_fill(x[None], 0, index, value)[0].clone()
    value = value.to(x.device, x.dtype) if torch.is_tensor(value) else x.new_full((), value)
    return aten.index_put(x, [*[None] * (d % x.dim()), index.reshape(-1)], value)


def _unique(x: Any, is_sorted: bool = True, return_inverse: bool = False) -> Any:
    """PyTorch traces this form by running it on zeros, and so promises one element."""
    return aten._unique2(x, is_sorted, return_inverse)[:2]


def _masked_scatter(x: Any, mask: Any, source: Any) -> Any:
    """Multimodal models put image features among the tokens with it."""
    if not statically_known_true(source.numel() > 0):
        return NotImplemented
    x, mask = torch.broadcast_tensors(x, mask)
    positions = (mask.reshape(-1).cumsum(0) - 1).view(x.shape)
    return torch.where(mask, _take(source, positions), x).contiguous()


def _replication_pad_backward(seed: Any, x: Any, padding: list[Any]) -> Any:
    if not all(isinstance(n, int) and n >= 0 for n in padding):
        return NotImplemented
    for n, (before, after) in enumerate(zip(padding[::2], padding[1::2], strict=True)):
        d, extent = -1 - n, x.shape[-1 - n]
        front, seed, back = seed.split([before, extent, after], d)
        positions = torch.arange(extent, device=x.device).view(-1, *[1] * n)
        for margin, edge, width in ((front, 0, before), (back, extent - 1, after)):
            seed = seed + torch.where(positions == edge, margin.sum(d, keepdim=True), 0) if width else seed
    return seed


def _for_floats(decomposition: Decomposition, *arguments: Any, **keywords: Any) -> Any:
    """PyTorch's decomposition of an evenly spaced range rounds to other integers than its kernel."""
    dtype = keywords.get("dtype") or torch.get_default_dtype()
    return decomposition(*arguments, **keywords) if dtype.is_floating_point else NotImplemented


def _for_each(function: Decomposition, *arguments: Any, **keywords: Any) -> list[Any]:
    count = max(len(x) for x in arguments if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]


def _foreach_decompositions() -> Iterator[tuple[Any, Decomposition]]:
    """Optimizers call these on lists of tensors. Tensor by tensor, a whole step fuses."""
    for name in _FOREACH.split():
        packet, function = getattr(aten, f"_foreach_{name}"), _FOR_ONE_TENSOR.get(name)
        for overload in packet.overloads():
            has_vector_of_scalars = name.startswith("addc") and overload == "Tensor"
            if not overload.endswith("out") and not has_vector_of_scalars:
                yield getattr(packet, overload), partial(_for_each, function or getattr(torch, name))


def _is_kept(op: Any) -> bool:
    """Decomposed, a random operator would draw other numbers than in eager PyTorch."""
    return op in TABLE or torch.Tag.nondeterministic_seeded in op.tags or op.overloadpacket in _LOSE_THEIR_LAYOUT


@cache
def decompositions() -> dict[Any, Decomposition]:
    found = _core_aten_decompositions_post_autograd()
    found |= get_decompositions([getattr(aten, name) for name in _BEYOND_CORE.split()])
    found |= dict(_foreach_decompositions())
    found |= {op: partial(_for_floats, x) for op, x in found.items() if op.overloadpacket in _RANGES}
    found |= {aten.take.default: _take, aten._unique.default: _unique, aten.masked_scatter.default: _masked_scatter}
    found |= dict.fromkeys((aten.index_fill.int_Scalar, aten.index_fill.int_Tensor), _index_fill)
    found |= {getattr(aten, f"replication_pad{n}d_backward").default: _replication_pad_backward for n in (1, 2, 3)}
    return {op: x for op, x in found.items() if not _is_kept(op)}
