"""How operators that the table lacks are written with those that it has. Most decompositions are PyTorch's own."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tilesched.autotune.backend.aten import TABLE

Decomposition = Callable[..., Any]
"""It may return NotImplemented, which keeps the call."""

_BEYOND_CORE = """
    _addmm_activation _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _softmax _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d addmv batch_norm_backward dist erfc fmax fmin grid_sampler_2d linalg_vector_norm
    masked_scatter_backward narrow_copy native_batch_norm native_group_norm native_layer_norm permute_copy signbit
    unbind_copy upsample_bicubic2d upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d
    upsample_trilinear3d view_copy
"""
_FOREACH = """
    abs acos add addcdiv addcmul asin atan ceil clamp_max clamp_min copy cos cosh div erf erfc exp expm1 floor frac lerp
    log log10 log1p log2 max maximum minimum mul neg norm pow reciprocal round rsqrt sigmoid sign sin sinh sqrt sub tan
    tanh trunc zero
"""
_FOR_ONE_TENSOR: dict[str, Decomposition] = {
    "addcdiv": lambda x, a, b, value=1: torch.addcdiv(x, a, b, value=value),
    "addcmul": lambda x, a, b, value=1: torch.addcmul(x, a, b, value=value),
    "copy": torch.ops.aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "zero": torch.zeros_like,
}


def _for_each(function: Decomposition, *arguments: Any, **keywords: Any) -> list[Any]:
    count = max(len(x) for x in arguments if isinstance(x, list | tuple))
    columns = [x if isinstance(x, list | tuple) else [x] * count for x in arguments]
    return [function(*row, **keywords) for row in zip(*columns, strict=True)]


def _foreach_decompositions() -> Iterator[tuple[Any, Decomposition]]:
    """Optimizers call these on lists of tensors. Tensor by tensor, a whole step fuses."""
    for name in _FOREACH.split():
        packet, function = getattr(torch.ops.aten, f"_foreach_{name}"), _FOR_ONE_TENSOR.get(name)
        for overload in packet.overloads():
            has_vector_of_scalars = name.startswith("addc") and overload == "Tensor"
            if not overload.endswith("out") and not has_vector_of_scalars:
                yield getattr(packet, overload), partial(_for_each, function or getattr(torch, name))


@cache
def decompositions() -> dict[Any, Decomposition]:
    """Those of random operators are left out, since they would draw other numbers than eager PyTorch."""
    found = _core_aten_decompositions_post_autograd()
    found |= get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    found |= dict(_foreach_decompositions())
    return {op: x for op, x in found.items() if op not in TABLE and torch.Tag.nondeterministic_seeded not in op.tags}
