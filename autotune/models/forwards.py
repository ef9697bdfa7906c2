"""What a swapped model runs: the kernel that fits a call, launched directly or as a custom operator."""

from collections.abc import Callable, Mapping
from typing import Any

import torch

from tilesched.autotune.models.calls import AttentionCall, Call, weight_obstacle
from tilesched.autotune.models.layers import Attention, Layer, layer_of
from tilesched.runtime.architecture import architecture, shared_limit
from tilesched.runtime.kernel import Kernel
from tilesched.torch.operators import refuse_gradients, register


def devices_of(kernel: Kernel) -> tuple[torch.device, ...]:
    """The GPUs that run the kernel's target, and have the shared memory that it needs."""
    plan, gpus = kernel.plan, map(torch.cuda.get_device_capability, range(torch.cuda.device_count()))
    return tuple(
        torch.device("cuda", n)
        for n, capability in enumerate(gpus)
        if architecture(plan.target).runs_on(capability) and plan.shared_bytes <= shared_limit(capability)
    )


class Route:
    """A layer's kernel."""

    def __init__(self, layer: Layer, kernel: Kernel) -> None:
        self.layer, self.name, self.kernel, self.devices = layer, layer.name, kernel, devices_of(kernel)
        self.operator = register(kernel, _like_query) if isinstance(layer, Attention) else register(kernel)

    def launch(self, *tensors: torch.Tensor) -> Any:
        refuse_gradients(self.name, *tensors)
        if isinstance(self.layer, Attention):
            return self.kernel(*tensors, out=_like_query(*tensors))
        return _on_rows(self.kernel, *tensors)

    def launcher(self, x: torch.Tensor, *parameters: torch.Tensor, result: torch.Tensor) -> Callable[..., Any] | None:
        """A matmul's fast path, for tensors with the layout of these, which `launch` has just been given."""
        rows = x.reshape(-1, x.shape[-1])
        return self.kernel.fast_path.launcher((rows, *parameters), (x, *parameters), result)

    def traceable(self) -> Callable[..., Any]:
        def matmul(*tensors: torch.Tensor) -> Any:
            return _on_rows(self.operator, *tensors)

        return self.operator if isinstance(self.layer, Attention) else matmul


class Routes:
    """Chooses the most specialised kernel that fits each call."""

    def __init__(self, kernels: Mapping[Layer, Kernel]) -> None:
        self._routes = {layer: Route(layer, kernel) for layer, kernel in kernels.items()}
        attention = [layer for layer in kernels if isinstance(layer, Attention)]
        self._attention = sorted(attention, key=lambda layer: (not layer.decode, layer.cross))
        self.key = " ".join(sorted(f"{route.name}={route.operator}" for route in self._routes.values()))

    def choose(self, call: Call) -> Route | str | None:
        """The route, or why the call goes to PyTorch. None if it was not meant to be served."""
        if isinstance(call, AttentionCall):
            if not self._attention:
                return None
            if reason := call.obstacle():
                return f"attention: {reason}"
            if not (routes := [self._routes[layer] for layer in self._attention if layer.serves(call)]):
                return f"attention: there is no kernel {layer_of(call).name}" if _is_concrete(call) else None
        elif weight_obstacle(call[1]) or not (route := self._routes.get(layer_of(call))):
            return None
        elif reason := call.obstacle():
            return f"{route.name}: {reason}"
        else:
            routes = [route]
        for route in routes:
            if call[0].device in route.devices:
                return route
        return f"{routes[0].name}: its tensors are not on a GPU that can run the kernel"

    def traceable(self, call: Call) -> Callable[..., Any] | None:
        return route.traceable() if isinstance(route := self.choose(call), Route) else None


def _is_concrete(call: AttentionCall) -> bool:
    """False on fake tensors, where naming the layer would fix symbolic sizes."""
    return torch._guards.TracingContext.try_get() is None


def _on_rows(matmul: Callable[..., Any], x: torch.Tensor, *parameters: torch.Tensor) -> Any:
    n, k = parameters[0].shape
    return matmul(x.reshape(-1, k), *parameters).view(*x.shape[:-1], n)


def _like_query(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    """An empty output in the query's layout (BSHD or BHSD), so a model's `transpose(1, 2).contiguous()` is free."""
    batch, heads, length, _ = q.shape
    if q.stride(1) < q.stride(2):
        return q.new_empty((batch, length, heads, v.shape[3])).transpose(1, 2)
    return q.new_empty((batch, heads, length, v.shape[3]))
