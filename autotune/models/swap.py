"""`swap`: put kernels in place of a model's layers, and take them out again."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch

from tilesched.autotune.models import nested
from tilesched.autotune.models.calls import AttentionCall, Call, GatedCall, weight_obstacle
from tilesched.autotune.models.capture import MARK, capture, is_plain_linear
from tilesched.autotune.models.forwards import Route, Routes
from tilesched.autotune.models.layers import Attention, Layer, Linear, layer_named
from tilesched.errors import ArgumentError, TileschedWarning
from tilesched.runtime.autograd import has_tangent, observer
from tilesched.runtime.kernel import Kernel


class Swap:
    """The record of what `swap` replaced. As a context manager, it is undone at the end."""

    def __init__(self) -> None:
        self.linear: dict[str, str] = {}
        """The kernel's name for each swapped linear layer's path."""
        self.gated: dict[str, str] = {}
        """The kernel's name for each gated MLP's path, from its first call outside `torch.compile`."""
        self.attention: list[str] = []
        """The kernels that can serve `scaled_dot_product_attention`."""
        self.left: dict[str, str] = {}
        """Why a module or a kernel was left out."""
        self.served: Counter[str] = Counter()
        """Calls of each kernel, outside `torch.compile`."""
        self.missed: Counter[str] = Counter()
        """Calls that went to PyTorch, by reason, outside `torch.compile`."""
        self._undo = ExitStack()

    def undo(self) -> None:
        self._undo.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.undo()

    def __str__(self) -> str:
        lines = [
            f"{name} in {count} modules"
            for name, count in Counter([*self.linear.values(), *self.gated.values()]).items()
        ]
        lines += [f"{name} for attention" for name in self.attention]
        lines += [f"left {what}: {reason}" for what, reason in self.left.items()]
        lines += [f"{count} calls went to PyTorch, {reason}" for reason, count in self.missed.items()]
        return "\n".join(lines) or "Nothing was swapped."


class _Server:
    """Launches the kernels for a swapped model's calls, and keeps the record."""

    def __init__(self, routes: Routes, done: Swap, paths: dict[int, str]) -> None:
        self._routes, self._done = routes, done
        self._paths = paths
        """By the `id` of its weight, the path of each linear layer that has not yet run as part of a gated MLP."""
        self._launchers: dict[object, tuple[str, Callable[..., Any] | None]] = {}

    def serve(self, call: Call) -> torch.Tensor | None:
        tensors = call.tensors
        # Decoding is host-bound, so a layer skips the checks while only its tensors' addresses change.
        is_quiet = not torch.is_grad_enabled() and not torch._C._is_any_autocast_enabled()
        key = (id(call[1]), call[3:]) if is_quiet and _is_layer(call) else None
        name, launcher = self._launchers.get(key, ("", None))
        if launcher is None or (result := launcher(*tensors)) is None:
            if (route := self._choose(call)) is None:
                return None
            name, result = route.name, route.launch(*tensors)
            if key:
                self._launchers[key] = name, route.launcher(*tensors, result=result)
            if isinstance(call, GatedCall) and id(call.gate) in self._paths:
                gate, up = (self._paths.pop(id(weight), "") for weight in (call.gate, call.up))
                self._done.gated[gate.rpartition(".")[0]] = name
                self._done.left = {what: why for what, why in self._done.left.items() if what not in (gate, up)}
        self._done.served[name] += 1
        return result

    def _choose(self, call: Call) -> Route | None:
        if watching := observer():  # which would not see a launch
            self.miss(f"it was called under {watching}")
        elif isinstance(route := self._routes.choose(call), str):
            self.miss(route)
        elif route and has_tangent(call.tensors):
            self.miss(f"{route.name}: a tensor has a tangent")
        else:
            return route
        return None

    def miss(self, reason: str) -> None:
        self._done.missed[reason] += 1


def _is_layer(call: Call) -> bool:
    """Whether the call is a matmul with a parameter. There are only so many of those, unlike computed weights."""
    return not isinstance(call, AttentionCall) and type(call[1]) is torch.nn.Parameter


def swap(model: torch.nn.Module, kernels: Mapping[str, Kernel]) -> Swap:
    """Run the model's linear layers, gated MLPs and attention on `kernels`, named as `find` names them, for inference.

    Only `forward` methods change. A call that no kernel fits goes to PyTorch.
    """
    if not isinstance(model, torch.nn.Module) or not isinstance(kernels, Mapping):
        raise ArgumentError("swap takes a torch.nn.Module, and kernels by name, such as ts.load returns.")
    if any(hasattr(vars(module).get("forward"), MARK) for module in model.modules()):
        raise ArgumentError("The model is swapped already. Call undo() on the result of the earlier swap.")
    done, paths, fitting = Swap(), {}, {}
    for path, module in model.named_modules():
        if not isinstance(module, torch.nn.Linear):
            continue
        paths[id(module.weight)] = path
        if isinstance(linear := _linear_layer(module, kernels), str):
            done.left[path] = linear
        else:
            done.linear[path] = linear.name
    for layer in filter(None, map(layer_named, kernels)):
        if reason := _mismatch(layer, kernels):
            done.left[layer.name] = reason
        else:
            fitting[layer] = kernels[layer.name]
    done.attention = [layer.name for layer in fitting if isinstance(layer, Attention)]
    weights = {(x.dtype, *x.shape) for x in model.parameters() if not weight_obstacle(x)}
    if not done.linear and not any(isinstance(x, Attention) or (x.dtype, x.n, x.k) in weights for x in fitting):
        reason = next(iter(done.left.values()), "it has no linear layer")
        warnings.warn(f"No kernel fits the model: {reason}.", TileschedWarning, stacklevel=2)
        return done
    routes = Routes(fitting)
    nested.CHOOSERS[routes.key] = routes.traceable
    done._undo = capture(model, _Server(routes, done, paths), routes.key)
    return done


def _linear_layer(module: torch.nn.Linear, kernels: Mapping[str, Kernel]) -> Linear | str:
    """The module's layer, or why `kernels` cannot serve it."""
    if not is_plain_linear(module):
        return "it has a forward of its own"
    if reason := weight_obstacle(weight := module.weight):
        return reason
    layer = Linear(weight.dtype, weight.shape[0], weight.shape[1], module.bias is not None)
    return _mismatch(layer, kernels) or layer


def _mismatch(layer: Layer, kernels: Mapping[str, Kernel]) -> str | None:
    """Why `kernels` cannot serve the layer: none has its name, or that kernel's signature differs."""
    if layer.name not in kernels:
        return f"there is no kernel {layer.name}"
    signature = kernels[layer.name].plan.signature
    tensors = [str(tensor) for tensor in (*signature.inputs, *signature.outputs)]
    if tensors != layer.tensors:
        return f"the kernel {layer.name} has {', '.join(tensors)}, and not {', '.join(layer.tensors)}"
    if scalars := [variable.name for variable in signature.variables if variable.kind == "scalar"]:
        return f"the kernel {layer.name} takes the scalar {scalars[0]}"
    return None
