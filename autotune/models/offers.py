"""The Dynamo backend of `find` and `swap`. Its graphs run in PyTorch, but offer each recognised call to a listener.

The listener is looked up when a graph runs, so one capture serves `find` and every later `swap`.
"""

import threading
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch._dynamo.exc import SkipFrame
from torch.fx import GraphModule, Node
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from tilesched.autotune.models.calls import PLAIN, Call, GatedCall, LinearCall
from tilesched.autotune.models.patterns import Match, matches, operations

_MULTI_HEAD = (
    torch.nn.functional.multi_head_attention_forward,
    torch._native_multi_head_attention,
    torch._transformer_encoder_layer_fwd,
)
"""The functions that run `torch.nn.MultiheadAttention`. Each is one node."""


class Listener(Protocol):
    def serve(self, call: Call) -> torch.Tensor | None:
        """The call's result, or None to leave it to PyTorch."""

    def miss(self, reason: str) -> None:
        """Note that something ran whose calls could not be offered."""


class _Thread(threading.local):
    listener: Any = None


THREAD = _Thread()
"""Holds the listener while a captured module runs on this thread."""


def offer(listener: Listener, call: Call) -> torch.Tensor:
    """The call's result, from the listener or else from PyTorch. A gated MLP that it declines is offered in parts."""
    if (result := listener.serve(call)) is not None:
        return result
    if isinstance(call, GatedCall):
        gate, up = (offer(listener, LinearCall(call.input, weight)) for weight in (call.gate, call.up))
        return call.function(gate) * up
    return call.in_pytorch()


def offering(module: GraphModule, example_inputs: Any) -> Any:
    for x in example_inputs:
        if isinstance(x, torch.Tensor) and type(x) not in PLAIN and not is_traceable_wrapper_subclass(x):
            raise SkipFrame(f"Dynamo may not follow the __torch_function__ of {type(x).__name__}.")
    for part in module.modules():  # higher-order operators, such as checkpoints, have graphs of their own
        if not isinstance(part, GraphModule):
            continue
        nodes, erased = operations(part.graph), set[Node]()
        for match in matches(nodes):
            if match.node not in erased:
                _offer_at(match)
                erased.update(match.inner)
                for node in reversed(match.inner):
                    part.graph.erase_node(node)
        for node in nodes:
            if node.target in _MULTI_HEAD:
                node.target = _noting(node.target)
        part.recompile()
    return module.forward


def _offer_at(match: Match) -> None:
    call = match.call
    kind: Callable[..., Call] = type(call)
    arguments, constants = (call[:3], call[3:]) if isinstance(call, GatedCall) else (call[:], ())

    def offered(*values: Any) -> torch.Tensor:
        return offer(THREAD.listener, kind(*values, *constants))

    match.replace(offered, arguments)


def _noting(function: Callable[..., Any]) -> Callable[..., Any]:
    def noted(*args: Any, **kwargs: Any) -> Any:
        THREAD.listener.miss("MultiheadAttention: its inner layers cannot be intercepted")
        return function(*args, **kwargs)

    return noted
