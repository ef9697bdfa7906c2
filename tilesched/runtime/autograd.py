"""Guards for PyTorch's autograd, tracers and transforms, none of which can see a direct launch.

PyTorch is taken from `sys.modules`: whoever has one of its tensors has imported it.
"""

import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import is_float
from tilesched.ir.signature import Signature


def observer() -> str | None:
    """The name of whatever is tracing, transforming or intercepting PyTorch's operators on this thread."""
    torch = sys.modules["torch"]
    core = torch._C
    if core._is_tracing():
        return "torch.jit.trace"
    if core._are_functorch_transforms_active():
        return "a torch.func transform, such as vmap, grad or jvp"
    if depth := core._len_torch_dispatch_stack():
        return f"the dispatch mode {type(core._get_dispatch_stack_at(depth - 1)).__name__}"
    if core._dispatch_tls_is_dispatch_key_included(core.DispatchKey.PreDispatch):
        return "torch.export or make_fx"
    return None


def has_tangent(tensors: Sequence[Any]) -> bool:
    """Whether any of `tensors` carries a forward-mode AD tangent, which `torch.no_grad()` does not disable."""
    forward_ad = sys.modules["torch"].autograd.forward_ad
    return forward_ad._current_level >= 0 and any(forward_ad.unpack_dual(x).tangent is not None for x in tensors)


def check_call(name: str, signature: Signature, inputs: Sequence[Any], outputs: Sequence[Any] | None) -> bool:
    """Refuse a call that PyTorch would silently get wrong. True if it must go through `without_gradient`.

    `outputs` are the arrays that the call overwrites, if any, with None for each output that it allocates.
    """
    if not (torch := sys.modules.get("torch")):
        return False
    if not (tensors := [x for x in (*inputs, *(outputs or ())) if isinstance(x, torch.Tensor)]):
        return False
    if watching := observer():
        raise ArgumentError(
            f"{name} was called directly under {watching}, which cannot see its launch. "
            "Call tilesched.torch.custom_op(kernel) in its place."
        )
    for tensor, array in zip(signature.outputs, outputs or (), strict=False):
        if isinstance(array, torch.Tensor) and array.is_inference() and not torch.is_inference_mode_enabled():
            raise ArgumentError(
                f"The array given for {tensor.name} is an inference tensor, which cannot be written outside "
                f"torch.inference_mode(). Give {'the kernel' if signature.updates else 'out='} a clone of it."
            )
    needs_tangent = has_tangent(tensors)
    needs_gradient = torch.is_grad_enabled() and any(x.requires_grad for x in tensors)
    if not (needs_tangent or needs_gradient) or not any(is_float(tensor.dtype) for tensor in signature.outputs):
        return False
    if needs_tangent:
        raise ArgumentError(f"{name} has no gradient, so forward-mode AD would lose a tangent. Detach its arguments.")
    if outputs is not None or not isinstance(inputs[0], torch.Tensor):
        where = "with out=" if outputs else "that returns another library's arrays"
        where = "that updates an input" if signature.updates else where
        raise ArgumentError(
            f"Autograd cannot follow a call of {name} {where}, but one of its arguments requires a gradient. "
            "Call it under torch.no_grad() or torch.inference_mode()."
        )
    return True


def mark_written(outputs: Sequence[Any]) -> None:
    """Bump the version counters of the PyTorch tensors among `outputs`, as an in-place operator does."""
    if torch := sys.modules.get("torch"):
        torch.autograd.graph.increment_version([x for x in outputs if isinstance(x, torch.Tensor)])


def without_gradient(name: str, call: Callable[..., Any], inputs: Sequence[Any]) -> Any:
    """`call(*inputs)`, as a node of the autograd graph that raises if a backward pass reaches it."""
    return _node().apply(name, call, *inputs)


@cache
def _node() -> Any:
    def forward(context: Any, name: str, call: Callable[..., Any], *inputs: Any) -> Any:
        context.kernel_name = name
        return call(*inputs)

    def backward(context: Any, *gradients: Any) -> Any:
        raise ArgumentError(
            f"{context.kernel_name} has no gradient, but the backward pass reached its result. "
            "If none should flow through it, detach its inputs or call it under torch.no_grad()."
        )

    methods = {"forward": staticmethod(forward), "backward": staticmethod(backward)}
    return type("TileschedKernel", (sys.modules["torch"].autograd.Function,), methods)
