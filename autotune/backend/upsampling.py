"""Nearest upsampling by whole factors as a repetition, whose gradient is a sum.

PyTorch makes it a gather before autograd, and so its gradient a scatter, which takes atomics or a sort.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch._prims_common import suggest_memory_format

_OPERATORS = [getattr(torch.ops.aten, f"upsample_nearest{rank}d").vec for rank in (1, 2, 3)]
_KEYS = (torch._C.DispatchKey.Autograd, torch._C.DispatchKey.CompositeImplicitAutograd)
_EXACT_FACTORS = range(1, 9)  # PyTorch multiplies by the rounded reciprocal, which for these is not too small
_FEWEST_CHANNELS_LAST = 4  # with fewer channels, PyTorch's image on a GPU is contiguous


def _nearest(gather: Callable[..., Any], x: Any, size: Sequence[Any] | None, scales: Sequence[Any] | None) -> Any:
    image, factors = x.shape[2:], scales
    if size is not None and all(isinstance(n, int) and n for n in (*size, *image)):
        factors = [new / old for new, old in zip(size, image, strict=True)]
    if not factors or not all(isinstance(n, int | float) and n in _EXACT_FACTORS for n in factors):
        return gather(x, size, scales)
    pairs = [(extent, int(factor)) for extent, factor in zip(image, factors, strict=True)]
    pixels = x.view(*x.shape[:2], *(n for extent, _ in pairs for n in (extent, 1)))
    repeated = pixels.expand(*x.shape[:2], *(n for pair in pairs for n in pair))
    is_thin = x.is_cuda and x.dim() == 4 and x.shape[1] < _FEWEST_CHANNELS_LAST
    layout = torch.contiguous_format if is_thin else suggest_memory_format(x)
    return repeated.reshape(*x.shape[:2], *(extent * factor for extent, factor in pairs)).clone(memory_format=layout)


@contextmanager
def upsampling_by_repetition() -> Iterator[None]:
    """While a graph is traced. Eager calls are unaffected."""
    before = {op: dict(op.py_kernels) for op in _OPERATORS}
    for op, kernels in before.items():
        op.py_kernels.update({key: partial(_nearest, kernels[key]) for key in _KEYS})
        op._dispatch_cache.clear()
    try:
        yield
    finally:
        for op, kernels in before.items():
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
