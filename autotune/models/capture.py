"""Replace the `forward` methods of a model's modules with ones that Dynamo captures."""

import sys
from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from types import CodeType, FunctionType, MethodType
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch._dynamo
from torch.compiler import is_dynamo_compiling
from torch.nn.modules import module as _hooks

from tilesched.autotune.models import nested
from tilesched.autotune.models.calls import PLAIN, LinearCall
from tilesched.autotune.models.offers import THREAD, Listener, offer, offering
from tilesched.runtime.autograd import observer

MARK = "_tilesched_captured"
"""An attribute of every `forward` that `capture` puts in."""

RECOMPILE_LIMIT = 32
"""For each module. Each of these doubles its graphs: decoding, a batch, a cache, a mask and inference mode."""

_configure = torch._dynamo.config._make_closure_patcher(  # `patch` would add 20 microseconds to each call
    recompile_limit=RECOMPILE_LIMIT,
    specialize_float=True,  # an activation's constants must be in the graph
    skip_nnmodule_hook_guards=False,  # or a hook that is added later would not run
    suppress_errors=True,  # a frame that Dynamo fails on runs in PyTorch, which raises the model's own errors
    allow_empty_graphs=True,  # or one call that computes nothing would end a module's capture for good
)

# Dynamo keeps its graphs, and counts recompilations, by code object. So each module has its own, which outlive a swap.
_ENTRIES: WeakKeyDictionary[torch.nn.Module, Callable[..., Any]] = WeakKeyDictionary()
_CODES: WeakKeyDictionary[torch.nn.Module, CodeType] = WeakKeyDictionary()


def capture(model: torch.nn.Module, listener: Listener, key: str | None = None) -> ExitStack:
    """Offer the model's calls to `listener`, until the result is closed.

    Under the user's own `torch.compile`, the kernels that `nested` knows by `key` serve instead.
    """
    forwards = [(module, _forward(module, listener, key)) for module in model.modules() if _is_captured(module)]
    undo = ExitStack()
    for module, forward in forwards:
        undo.callback(_restore, module, vars(module).get("forward"))
        module.forward = MethodType(forward, module)  # deepcopy binds a method to the copy
    return undo


def is_plain_linear(module: torch.nn.Module) -> bool:
    return type(module).forward is torch.nn.Linear.forward and "forward" not in vars(module)


def _restore(module: torch.nn.Module, own: Any) -> None:
    del module.forward
    if own is not None:
        module.forward = own


def _is_captured(module: torch.nn.Module) -> bool:
    if isinstance(module, torch.jit.ScriptModule) or type(module).forward is torch.nn.Module.forward:
        return False
    if type(module).__module__.startswith("torch.nn.") and not module._modules:
        return isinstance(module, torch.nn.Linear)
    # A model of `transformers` builds an attention mask whenever it is traced, so only its parts are captured.
    transformers = sys.modules.get("transformers.modeling_utils")
    return not (transformers and any(isinstance(part, transformers.PreTrainedModel) for part in module.modules()))


def _forward(module: torch.nn.Module, listener: Listener, key: str | None) -> Callable[..., Any]:
    present = module.forward
    is_method = isinstance(present, MethodType) and present.__self__ is module
    own = present.__func__ if is_method else lambda _, /, *args, **kwargs: present(*args, **kwargs)

    def linear(self: torch.nn.Module, input: torch.Tensor) -> Any:
        """A linear layer that is called from Python is one call, and needs no graph."""
        return offer(listener, LinearCall(input, self.weight, self.bias))

    def captured(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if reason := _obstacle((*args, *kwargs.values())):
            listener.miss(f"{type(self).__name__}: {reason}")
            return own(self, *args, **kwargs)
        outer, THREAD.listener, restore = THREAD.listener, listener, _configure()
        try:
            return _entry(self)(own, self, args, kwargs)
        finally:
            restore()
            THREAD.listener = outer

    run = torch.compiler.disable(linear if is_plain_linear(module) else captured)

    def forward(self: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            if _is_our_capture():
                return own(self, *args, **kwargs)
            if key is not None:
                nested.enter()
                result = own(self, *args, **kwargs)
                nested.leave(key)
                return result
        return run(self, *args, **kwargs)

    forward.__code__ = _CODES.setdefault(module, forward.__code__.replace())
    setattr(forward, MARK, True)
    return wraps(own if is_method else type(module).forward)(forward)  # callers inspect the signature


def _obstacle(arguments: tuple[Any, ...]) -> str | None:
    """Why a call must run the module's own code: something that a graph would bypass has a say in it."""
    if any(isinstance(x, torch.Tensor) and type(x) not in PLAIN for x in arguments):
        return "an argument is a tensor subclass"
    if torch.autograd.forward_ad._current_level >= 0:
        return "it was called under forward-mode AD"
    if torch.fx._symbolic_trace.is_fx_symbolic_tracing():
        return "it was called under torch.fx.symbolic_trace"
    if _hooks._global_forward_hooks or _hooks._global_forward_pre_hooks:  # Dynamo does not guard these
        return "there is a global hook"
    return f"it was called under {watching}" if (watching := observer()) else None


def _entry(module: torch.nn.Module) -> Callable[..., Any]:
    if module not in _ENTRIES:
        function = FunctionType(_enter.__code__.replace(), globals())
        _ENTRIES[module] = torch.compile(function, backend=offering, dynamic=True)
    return _ENTRIES[module]


def _enter(own: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    return own(module, *args, **kwargs) if is_dynamo_compiling() else _uncaptured(own, module, args, kwargs)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _uncaptured(own: Callable[..., Any], module: torch.nn.Module, args: Any, kwargs: Any) -> Any:
    THREAD.listener.miss(f"{type(module).__name__}: Dynamo failed on it, is disabled, or reached its recompile limit")
    try:
        return own(module, *args, **kwargs)
    except Exception:  # Dynamo gives up for good on a frame that raises, but the fault was in these arguments
        _ENTRIES.pop(module, None)
        raise


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_our_capture() -> bool:
    """This needs no guard, since Dynamo keeps each backend's graphs apart."""
    return THREAD.listener is not None
