"""Keep a swapped model's kernels under the user's own `torch.compile`, whose backend knows nothing of them.

When Dynamo has traced a module, the calls among its nodes become custom operators. Other nodes are left alone.
"""

import operator
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

from torch._dynamo.comptime import comptime
from torch.fx import Graph, map_arg
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

from tilesched.autotune.models.calls import Call
from tilesched.autotune.models.patterns import matches, operations

Choose = Callable[[Call], Callable[..., Any] | None]
"""Given a call on fake tensors, a traceable function of those tensors that computes it, if there is one."""

CHOOSERS: dict[str, Choose] = {}
"""By a key that names the operators. Dynamo guards the key, so other kernels get another graph."""

_STARTS: WeakKeyDictionary[Graph, list[int]] = WeakKeyDictionary()
"""For each module that is being traced, the number of operations before it."""


def enter() -> None:
    comptime(_enter)


def leave(key: str) -> None:
    comptime(_leave)


def _enter(context: Any) -> None:
    _STARTS.setdefault(context.graph(), []).append(len(operations(context.graph())))


def _leave(context: Any) -> None:
    choose, graph = CHOOSERS[context.get_local("key").as_python_constant()], context.graph()
    start = starts.pop() if (starts := _STARTS.get(graph)) else 0  # after a graph break, the graph starts in the module
    for match in matches(operations(graph)[start:]):
        if match.node.target is operator.imul:  # code that is not traced yet may read what it overwrites
            continue
        fakes: list[Any] = map_arg(list(match.call), lambda node: node.meta["example_value"])
        call = type(match.call)(*fakes)
        is_converted = match.node.meta["example_value"].dtype != call.tensors[0].dtype  # by the module's own autocast
        with suppress(GuardOnDataDependentSymNode):  # a size or a scale that only the data will tell
            if not is_converted and (function := choose(call)):
                match.replace(function, match.call.tensors)  # the backend drops the parts that are now unused
