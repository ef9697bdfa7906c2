"""What a swapped model runs: a kernel where one fits the call, and PyTorch elsewhere."""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import wraps
from types import MethodType
from typing import Any

import torch

from tilesched.autotune.models.gating import call_obstacle, follow, only_input, state_obstacle
from tilesched.autotune.models.layers import (
    Attention,
    AttentionCall,
    Gated,
    Linear,
    attention_obstacle,
    linear_obstacle,
)
from tilesched.autotune.models.tracing import Trace
from tilesched.runtime.architecture import architecture
from tilesched.runtime.kernel import Kernel
from tilesched.torch.operators import refuse_gradients, register

_WRONG_DEVICE = "its tensors are not on a GPU of the kernel's target"


def devices_of(kernel: Kernel) -> tuple[torch.device, ...]:
    target, gpus = architecture(kernel.plan.target), range(torch.cuda.device_count())
    return tuple(torch.device("cuda", n) for n in gpus if target.runs_on(torch.cuda.get_device_capability(n)))


def linear_forward(layer: Linear, kernel: Kernel, served: Counter[str], missed: Counter[str]) -> Callable[..., Any]:
    """A `forward` for `torch.nn.Linear`. It reads the module's parameters at each call."""
    name, operator, devices = layer.name, register(kernel), devices_of(kernel)

    def multiply(call: Callable[..., Any], x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> Any:
        a = x.reshape(-1, layer.k)
        return (call(a, weight) if bias is None else call(a, weight, bias)).view(*x.shape[:-1], layer.n)

    def obstacle(x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None) -> str | None:
        return linear_obstacle(layer, x, weight, bias) or (None if x.device in devices else _WRONG_DEVICE)

    def forward(self: torch.nn.Linear, input: torch.Tensor) -> Any:
        weight, bias = self.weight, self.bias
        if torch.compiler.is_compiling():
            if obstacle(input, weight, bias) is None:
                return multiply(operator, input, weight, bias)
        else:
            with torch._C.DisableTorchFunction():  # or Attending would see every access to a tensor
                if (reason := obstacle(input, weight, bias)) is None:
                    refuse_gradients(name, input, weight, weight if bias is None else bias)
                    served[name] += 1
                    return multiply(kernel, input, weight, bias)
            missed[f"{name}: {reason}"] += 1
        return torch.nn.functional.linear(input, weight, bias)

    return forward


def gated_forward(
    module: torch.nn.Module, traced: Trace, layer: Gated, kernel: Kernel, served: Counter[str], missed: Counter[str]
) -> Callable[..., Any]:
    """A `forward` for a gated MLP. It runs the module's own whenever the trace or the kernel does not fit."""
    name, operator, devices, own = layer.name, register(kernel), devices_of(kernel), type(module).forward

    def obstacle(self: torch.nn.Module, x: Any) -> str | None:
        return (
            state_obstacle(self, traced)
            or call_obstacle(layer, x, getattr(self, traced.gate), getattr(self, traced.up))
            or (None if x.device in devices else _WRONG_DEVICE)
        )

    def multiply(self: torch.nn.Module, x: Any) -> Any:
        gate, up = getattr(self, traced.gate).weight, getattr(self, traced.up).weight
        call = operator
        if not torch.compiler.is_compiling():
            refuse_gradients(name, x, gate, up)
            served[name] += 1
            call = kernel
        return call(x.reshape(-1, layer.k), gate, up).view(*x.shape[:-1], layer.n)

    @wraps(own)
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        x = only_input(args, kwargs)
        if torch.compiler.is_compiling():
            result = None if obstacle(self, x) else multiply(self, x)
        else:
            with torch._C.DisableTorchFunction():
                result = None if (reason := obstacle(self, x)) else multiply(self, x)
            if reason:
                missed[f"{name}: {reason}"] += 1
        if result is None:
            return own(self, *args, **kwargs)
        for path in traced.tail:
            result = follow(self, path)(result)
        return result

    return forward


class Attending(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
    """While it is entered, kernels serve this thread's calls of `scaled_dot_product_attention`."""

    def __init__(self, kernels: Sequence[tuple[Attention, Kernel]], served: Counter[str], missed: Counter[str]) -> None:
        super().__init__()
        self.served, self.missed = served, missed
        self.choices = [
            (layer, layer.name, kernel, register(kernel, _like_query), devices_of(kernel))
            for layer, kernel in sorted(kernels, key=lambda pair: pair[0].cross)
        ]

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.nn.functional.scaled_dot_product_attention:
            result = self._attend(AttentionCall(*args, **(kwargs or {})))
            if result is not None:
                return result
        elif function is torch.Tensor.unflatten:  # torch.compile cannot trace this method from within a mode
            function = torch.unflatten
        return function(*args, **(kwargs or {}))

    def _attend(self, call: AttentionCall) -> torch.Tensor | None:
        reason = attention_obstacle(call)
        for layer, name, kernel, operator, devices in () if reason else self.choices:
            if not layer.serves(call):
                continue
            if call.query.device not in devices:
                reason = _WRONG_DEVICE
                continue
            q, k, v = call.query, call.key, call.value
            if torch.compiler.is_compiling():
                return operator(q, k, v)
            refuse_gradients(name, q, k, v)
            self.served[name] += 1
            return kernel(q, k, v, out=_like_query(q, k, v))
        if not torch.compiler.is_compiling():
            self.missed[f"attention: {reason or f'there is no kernel {Attention.of(call).name}'}"] += 1
        return None


def attending_forward(module: torch.nn.Module, mode: Attending) -> Callable[..., Any]:
    """A `forward` that runs the module's present one in `mode`. It keeps the signature, which callers inspect."""
    present = module.forward
    is_method = isinstance(present, MethodType) and present.__self__ is module
    function = present.__func__ if is_method else lambda _, *args, **kwargs: present(*args, **kwargs)

    @wraps(function if is_method else type(module).forward)
    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        with mode:
            return function(self, *args, **kwargs)

    return forward


def _like_query(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """Heads lie inside positions if the query's do, which makes a model's `transpose(1, 2).contiguous()` free."""
    batch, heads, length, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty((batch, length, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, length, v.shape[3]))
