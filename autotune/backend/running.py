"""The two ways to run an operator on PyTorch's tensors: by its kernel, or by interpreting its schedule."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from tilesched.autotune.backend.executor import Function
from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import numpy_type
from tilesched.runtime.kernel import Kernel
from tilesched.schedule.interpret import interpret
from tilesched.schedule.schedule import Schedule
from tilesched.torch.shapes import dtype_name, torch_dtype

_ALIGNMENT = 16  # bytes


def launching(kernel: Kernel) -> Function:
    signature = kernel.plan.signature

    def launch(device: torch.device, inputs: Sequence[Any], scalars: Mapping[str, Any]) -> Any:
        if not inputs:
            values = signature.named(scalars)
            out = [
                torch.empty(x.shape_at(values), dtype=torch_dtype(x.dtype), device=device) for x in signature.outputs
            ]
            return kernel(out=out, **scalars)
        try:
            return kernel(*inputs, **scalars)
        except ArgumentError:
            if all(map(_is_aligned, inputs)):
                raise
        copies = [x if _is_aligned(x) else x.clone(memory_format=torch.contiguous_format) for x in inputs]
        return _updating(signature, inputs, kernel(*copies, **scalars))

    return launch


def _is_aligned(x: torch.Tensor) -> bool:
    return bool(x.is_contiguous()) and x.data_ptr() % _ALIGNMENT == 0


def _updating(signature: Any, inputs: Sequence[Any], results: Any) -> tuple[Any, ...]:
    """The results, of which those that update an input are copied there."""
    given, updates = {t.name: x for t, x in zip(signature.inputs, inputs, strict=True)}, dict(signature.updates)
    pairs = zip(signature.outputs, results if isinstance(results, tuple) else (results,), strict=True)
    return tuple(given[updates[t.name]].copy_(x) if t.name in updates else x for t, x in pairs)


def schedule_of(operator: Operator, kernel: Kernel) -> Schedule:
    return Schedule(operator, kernel.plan.target).replay(json.loads(kernel.plan.variants[0].trace))


def interpreting(what: Operator | Schedule) -> Function:
    signature = what.program.signature

    def run(device: torch.device, inputs: Sequence[Any], scalars: Mapping[str, Any]) -> Any:
        found = interpret(what, *map(to_numpy, inputs), **scalars)
        return _updating(
            signature, inputs, tuple(from_numpy(x, device) for x in (found if isinstance(found, tuple) else [found]))
        )

    return run


def to_numpy(x: torch.Tensor) -> Any:
    flat = x.detach().cpu().reshape(-1).clone(memory_format=torch.contiguous_format)
    return flat.view(torch.uint8).numpy().view(numpy_type(dtype_name(x.dtype))).reshape(x.shape)


def from_numpy(x: Any, device: torch.device) -> torch.Tensor:
    flat = torch.from_numpy(x.flatten().view("uint8")) if x.size else torch.empty(0, dtype=torch.uint8)
    return flat.view(getattr(torch, x.dtype.name)).reshape(x.shape).to(device, copy=True)
