"""Take each node of an ATen graph through the table, or leave it to PyTorch."""

import operator
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.aten import TABLE
from tilesched.autotune.backend.aten.table import Context, Switches
from tilesched.autotune.backend.boundary import COMPUTED, READ, Boundary
from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.values import Unsupported, Value
from tilesched.autotune.backend.graph.views import View
from tilesched.autotune.backend.program import Fallback
from tilesched.errors import TileschedWarning
from tilesched.ir.rewrite import depth, walk
from tilesched.torch.shapes import dtype_name

_DEEPEST, _LARGEST, _LARGEST_SHARED = 40, 256, 64  # in nodes of an expression
_GIVE_FLOAT8 = ("to_copy", "convert_element_type", "clone")


def reported(what: str, error: Exception) -> str:
    """Warn of a fault in the backend, which must not cost the user the whole model. Returns it as a reason."""
    reason = f"the backend failed with {type(error).__name__}: {error}"
    warnings.warn(f"PyTorch runs {what}, since {reason}", TileschedWarning, stacklevel=2)
    return reason


class Lowering:
    """`refused` has the reasons for which nodes, by position, must stay with PyTorch."""

    def __init__(self, module: GraphModule, switches: Switches, refused: Mapping[int, str]) -> None:
        self.switches, self.builder = switches, Builder()
        self.boundary = Boundary(module, self.builder)
        self.updates: dict[Node, str] = {}
        """For each copy into an input of the graph, the stage that could overwrite it."""
        self.fallbacks: list[Fallback] = []
        self._values, self._refused = self.boundary.values, refused
        self._addressed = nodes.addressed_with_gaps(module.graph)
        for node in module.graph.nodes:
            self.boundary.turn_to(node)
            self._visit(node)

    def _visit(self, node: Node) -> None:
        if node.op == "output":
            for result in node.all_input_nodes:
                if result not in self.updates:
                    self.boundary.need(result)
        elif node.op != "call_function" or (node.target is operator.getitem and node.args[0] not in self._values):
            self.boundary.need(node)
        elif nodes.is_query(node) or nodes.is_arithmetic(node):
            if isinstance(size := nodes.example(node), torch.SymInt) and not self.builder.sizes.knows(size):
                self.boundary.need(node)  # later sizes are formulas in it; the rest is done where it is needed
        elif node.target is nodes.COPY_BACK:
            if node not in self.updates and not self._over_input(node, self._values.get(node.args[1])):
                self.boundary.run_eagerly(node)
        else:
            try:
                self._values[node] = self._settled(node, self._lowered(node))
            except Unsupported as reason:
                self._fall_back(node, str(reason))
            except Exception as error:
                self._fall_back(node, reported(str(node.target), error))

    def _fall_back(self, node: Node, reason: str) -> None:
        if not nodes.is_view(node) and any(map(nodes.tensors_of, (node, *node.all_input_nodes))):
            self.fallbacks.append(Fallback(str(node.target), reason))
        self.boundary.run_eagerly(node)

    def _refusal(self, node: Node) -> str | None:
        """Why it, or the storing of one of its results, failed before."""
        own = [node, *(x for x in node.users if x.target is operator.getitem)]
        return next(filter(None, (self._refused.get(self.boundary.positions[x]) for x in own)), None)

    def _lowered(self, node: Node) -> Any:
        if nodes.is_view(node) and isinstance(nodes.example(node), torch.Tensor):
            self.boundary.check(nodes.example(node), READ)
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]
        if node.target not in TABLE:
            raise Unsupported("it draws random numbers" if nodes.is_random(node) else "the table has no entry for it")
        if nodes.is_view(node):
            return self._entry(node, self.boundary.argument)
        if refusal := self._refusal(node):
            raise Unsupported(refusal)
        for n, result in enumerate(nodes.tensors_of(node)):
            if not n or nodes.is_used(node, n):
                self._check_result(node, result)
        return self._entry(node, self._part if nodes.title(node) == "cat" else self.boundary.argument)

    def _check_result(self, node: Node, result: Any) -> None:
        """A scatter into a slice, say, is promised to lie in its storage as the slice does. A kernel's is dense."""
        self.boundary.check(result, READ if nodes.title(node) in _GIVE_FLOAT8 else COMPUTED)
        if node in self._addressed:
            raise Unsupported("its result has gaps or an offset, on which as_strided may rely")
        if not nodes.is_dense(result) and any(x.op == "output" for x in nodes.viewers(node)):
            raise Unsupported("its result has gaps or overlaps")

    def _part(self, node: Node) -> Any:
        """An argument of a concatenation, or None if it is empty."""
        example = nodes.example(node)
        is_empty = isinstance(example, torch.Tensor) and self.boundary.is_empty(example)
        return None if is_empty else self.boundary.argument(node)

    def _entry(self, node: Node, value_of: Callable[[Node], Any]) -> Any:
        is_exposed = any(x.target not in TABLE for x in nodes.viewers(node))
        context = Context(self.builder, node, self.switches, is_exposed, self._inline)
        return TABLE[node.target](context, *map_arg(nodes.arguments_of(node), value_of))

    def _inline(self, module: GraphModule, arguments: Sequence[Any]) -> Any:
        """Lower a score or mask function."""
        values, given = dict[Node, Any](), iter(arguments)
        for node in module.graph.nodes:
            if node.op == "placeholder":
                values[node] = next(given)
            elif node.op == "output":
                result = map_arg(node.args[0], values.__getitem__)
            elif node.target in TABLE:
                values[node] = self._entry(node, values.__getitem__)
            elif isinstance(nodes.example(node), torch.SymInt):
                values[node] = self.builder.sizes.integer(nodes.example(node))
            elif not nodes.is_query(node):
                raise Unsupported(f"its score or mask function uses {node.target}, for which the table has no entry")
        return result[0] if isinstance(result, list | tuple) else result

    def _settled(self, node: Node, value: Any) -> Any:
        """Store a value that PyTorch will see, that several nodes read, or that has grown large."""
        if not isinstance(value, Value) or nodes.is_view(node):
            return value
        for user in node.users:
            if user.target is nodes.COPY_BACK and user.args[1] is node and (stored := self._over_input(user, value)):
                return stored
        if any(x.target not in TABLE and x.target is not nodes.COPY_BACK for x in nodes.viewers(node)):
            return self.boundary.laid_out(value, nodes.example(node))
        size = sum(1 for _ in walk(value.expr))
        is_shared = nodes.is_shared(node) and not (self.builder.is_free(value) and size <= _LARGEST_SHARED)
        return self.builder.store(value) if is_shared or size > _LARGEST or depth(value.expr) > _DEEPEST else value

    def _over_input(self, copy: Node, value: Value | None) -> Value | None:
        """Store what `copy` writes into a dense input of the graph, in that input's layout."""
        target, sizes = copy.args[0], self.builder.sizes
        is_read_later = any(x.op != "output" for x in copy.users)
        if value is None or target.op != "placeholder" or is_read_later or self._refusal(copy):
            return None
        example = nodes.example(target)
        try:
            self.boundary.check(example, COMPUTED)
            old, strides = self.boundary.argument(target), sizes.shape(example.stride())
        except Unsupported:
            return None
        order = nodes.memory_order(example)
        view = View(target.name, old.permuted(order).shape, tuple(strides[d] for d in order))
        if not view.is_dense or (value.shape, value.dtype) != (old.shape, dtype_name(example.dtype)):
            return None
        stored = self.builder.store(value, order, shared=False)
        (self.updates[copy],) = self.builder.sources(stored.expr)
        self.boundary.claimed.add(self.updates[copy])
        return stored
