"""Recognise linear layers, gated MLPs and attention in a graph that Dynamo captured."""

import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node
from torch.nn import functional

from tilesched.autotune.models.calls import DTYPES, LINEAR, SDPA, AttentionCall, Call, GatedCall, LinearCall

ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "relu": functional.relu,
}
"""The activations that `gated_gemm` supports."""
_TOLERANCE = 1e-8  # the two forms of GELU differ by 5e-4
_METHODS = ("mul", "add", "sub", "div", "neg", "pow", "erf", "tanh", "sigmoid", "relu")
_ELEMENTWISE = {
    *_METHODS,
    *(getattr(torch, name) for name in _METHODS),
    *(getattr(operator, name) for name in ("mul", "imul", "add", "sub", "truediv", "neg", "pow")),
    *(getattr(functional, name) for name in ("silu", "gelu", "relu", "sigmoid", "tanh")),
}
_PRODUCTS = ("mul", torch.mul, operator.mul, operator.imul)
_REPLACED = "tilesched_replaced"
"""The key in a replaced node's `meta` of its `Match`."""


@dataclass(frozen=True)
class Match:
    """`node` computes `call`, which has nodes in place of tensors."""

    node: Node
    call: Call
    inner: tuple[Node, ...] = ()
    """The nodes that compute only a part of the call, in the graph's order."""

    def replace(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        """Change the node in place, since Dynamo holds on to it while it is tracing."""
        node = self.node
        node.op, node.target, node.args, node.kwargs = "call_function", function, tuple(arguments), {}
        node.meta[_REPLACED] = self


def matches(nodes: Sequence[Node]) -> Iterator[Match]:
    """The calls among consecutive nodes. A gated MLP comes before its projections, which are listed too."""
    for node in reversed(nodes):
        if _REPLACED in node.meta:
            continue
        if node.target is SDPA:
            yield Match(node, AttentionCall(*node.args, **node.kwargs))
        elif linear := _linear(node):
            yield Match(node, linear)
        elif node.target in _PRODUCTS and len(node.args) == len(node.all_input_nodes) == 2:
            a, b = node.all_input_nodes
            if (gated := _gated(node, a, b) or _gated(node, b, a)) and gated.inner[0] in nodes:
                yield gated


def operations(graph: Graph) -> list[Node]:
    return [node for node in graph.nodes if node.op in ("call_function", "call_method", "call_module")]


def _linear(node: Node) -> LinearCall | None:
    if (match := node.meta.get(_REPLACED)) and isinstance(match.call, LinearCall):
        return match.call
    return LinearCall(*node.args, **node.kwargs) if node.target is LINEAR else None


def _gated(product: Node, activated: Node, plain: Node) -> Match | None:
    """The match if `plain` is a projection, and `activated` an activation of another projection of the same input."""
    if not (up := _linear(plain)) or up.bias is not None or len(plain.users) > 1:
        return None
    # Nothing else may run from the first projection on: it could change the input, or use a part of the result.
    inner, wanted, node = list[Node](), {activated, plain}, product.prev
    while wanted:
        if node in wanted:
            wanted.remove(node)
            inner.insert(0, node)
            if node.target in _ELEMENTWISE:
                wanted.update(node.all_input_nodes)
            elif not _linear(node):
                return None
        elif node.op != "get_attr":
            return None
        node = node.prev
    first, *steps = (node for node in inner if node is not plain)
    if not (gate := _linear(first)) or gate.bias is not None or any(map(_linear, steps)):
        return None
    if gate.input is not up.input or gate.weight is up.weight:
        return None
    if any(user is not product and user not in inner for node in inner for user in node.users):
        return None
    function, numbers = _as_function(first, steps), _every_16_bit_float()
    results = function(numbers.clone())
    for name, activation in ACTIVATIONS.items():
        if torch.allclose(results, activation(numbers), rtol=_TOLERANCE, atol=_TOLERANCE):
            return Match(product, GatedCall(up.input, gate.weight, up.weight, name, function), tuple(inner))
    return None


def _as_function(argument: Node, steps: Sequence[Node]) -> Any:
    graph = Graph()
    copies = {argument: (result := graph.placeholder("x"))}
    for step in steps:
        copies[step] = result = graph.node_copy(step, copies.__getitem__)
    graph.output(result)
    return GraphModule({}, graph).forward


@cache
def _every_16_bit_float() -> torch.Tensor:
    """Every finite 16-bit float. Comparing activations on these leaves no input out."""
    bits = torch.arange(-(2**15), 2**15, device="cpu").short()
    numbers = torch.cat([bits.view(dtype).double() for dtype in DTYPES])
    return numbers[numbers.isfinite()]
