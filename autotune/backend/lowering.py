"""Take each node of an ATen graph through the table, or leave it to PyTorch."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.node import map_arg

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.aten import TABLE
from tilesched.autotune.backend.aten.table import COMPUTED, READ, Context, Switches, memory_order
from tilesched.autotune.backend.graph.builder import Builder, only_load, widened
from tilesched.autotune.backend.graph.indices import dense_strides, ravel, volume
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, indices_of
from tilesched.autotune.backend.graph.views import View
from tilesched.autotune.backend.program import Eager, Expose, Fallback, Size, Step
from tilesched.ir.dtypes import INDEX, arithmetic_type, integer_range, is_float
from tilesched.ir.expr import ONE, ZERO, Expr, Var, call, cast, const
from tilesched.ir.rewrite import depth, walk
from tilesched.torch.shapes import dtype_name

_COPY_BACK = torch.ops.aten.copy_.default
_DEEPEST, _LARGEST, _LARGEST_SHARED = 40, 256, 64  # in nodes of an expression


class Lowering:
    """`refused` has the reasons for which nodes, by position, must stay with PyTorch."""

    def __init__(self, module: GraphModule, switches: Switches, refused: Mapping[int, str]) -> None:
        self.module, self.switches, self.builder = module, switches, Builder()
        self.device = nodes.main_device(module.graph)
        self.positions = {node: n for n, node in enumerate(module.graph.nodes)}
        self.steps: dict[str, Step] = {}
        """By the name of their node."""
        self.levels = self.builder.levels
        self.ordered: list[Eager] = []
        """The steps that keep their order, since they have effects."""
        self.updates: dict[Node, str] = {}
        """For each copy into an input of the graph, the stage that could overwrite it."""
        self.fallbacks: list[Fallback] = []
        self._values: dict[Node, Any] = {}
        self._scalars: dict[Node, Expr] = {}
        self._exposed: set[str] = set()
        for node, position in self.positions.items():
            self.builder.title, self.builder.position = nodes.title(self._origin(node)), position
            self._visit(node, refused.get(position))

    @staticmethod
    def _origin(node: Node) -> Node:
        return Lowering._origin(node.args[0]) if node.target is operator.getitem else node

    def _visit(self, node: Node, refusal: str | None) -> None:
        if node.op == "output":
            map_arg(node.args, self.need)
        elif node.op != "call_function" or (node.target is operator.getitem and node.args[0] not in self._values):
            self.need(node)
        elif nodes.is_query(node) or (node.target is _COPY_BACK and not refusal and self._update(node)):
            pass
        elif isinstance(nodes.example(node), nodes.SYMBOLIC) and not any(map(nodes.tensors_of, node.all_input_nodes)):
            pass  # arithmetic on sizes is done where it is needed
        else:
            try:
                if refusal and not nodes.is_view(node):
                    raise Unsupported(refusal)
                self._values[node] = self._settled(node, self._lowered(node))
            except Unsupported as reason:
                origin, is_copy = self._origin(node), node.target is _COPY_BACK
                if not (nodes.is_view(node) or is_copy) and any(map(nodes.tensors_of, (node, *node.all_input_nodes))):
                    self.fallbacks.append(Fallback(str(origin.target), str(reason)))
                self._run_eagerly(node)

    def _lowered(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]
        if node.target not in TABLE:
            raise Unsupported("it draws random numbers" if nodes.is_random(node) else "the table has no entry for it")
        for n, result in enumerate(nodes.tensors_of(node)):
            if not n or result.numel() != 0:
                self._check(result, READ if nodes.is_view(node) else COMPUTED)
        return self._entry(node, self._value)

    def _entry(self, node: Node, value_of: Any) -> Any:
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

    def _check(self, tensor: Any, dtypes: Sequence[str]) -> None:
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            raise Unsupported("a tensor is sparse, nested or lazily negated")
        if dtype_name(tensor.dtype) not in dtypes:
            raise Unsupported(f"a tensor is {dtype_name(tensor.dtype)}")
        if tensor.device != self.device:
            raise Unsupported(f"a tensor is on {tensor.device}")
        if ZERO in self.builder.sizes.shape(tensor.shape):
            raise Unsupported("a tensor is empty")

    def _value(self, node: Node) -> Any:
        """A node as the argument of a table entry."""
        example, sizes = nodes.example(node), self.builder.sizes
        if node in self._values:
            return self._values[node]
        if node.op == "get_attr" and isinstance(module := operator.attrgetter(node.target)(self.module), GraphModule):
            return module
        if isinstance(example, torch.SymInt | int) and not isinstance(example, bool):
            try:
                return sizes.integer(example)
            except Unsupported:
                return self._scalar(node, "int64")
        if isinstance(example, torch.SymFloat | float | torch.SymBool | bool):
            return self._scalar(node, "float64" if isinstance(example, torch.SymFloat | float) else "bool")
        if not isinstance(example, torch.Tensor):
            raise Unsupported(f"an argument is a {type(example).__name__}")
        dtype = dtype_name(example.dtype)
        if example.device.type == "cpu" != self.device.type and not example.dim() and dtype in COMPUTED:
            return Value((), cast(arithmetic_type(dtype), self._scalar(node, dtype)), dtype)
        if self.builder.title == "cat" and ZERO in sizes.shape(example.shape):
            return None
        self._check(example, READ)
        shape, strides = sizes.shape(example.shape), sizes.shape(example.stride())
        order = [d for d in memory_order(example) if shape[d] is not ONE and strides[d] is not ZERO]
        step = self.steps[node.name]
        assert isinstance(step, Eager)
        step.strides = strides
        load = self.builder.views.load
        return compute(
            shape, dtype, lambda i: widened(load(node.name, [(i[d], shape[d], strides[d]) for d in order], dtype))
        )

    def _scalar(self, node: Node, dtype: str) -> Expr:
        """A number on the host, which kernels get at each call."""
        if node not in self._scalars:
            if is_float(dtype):
                var = Var(node.name, "scalar", "float64" if dtype == "float64" else "float32", 0, 0)
            else:
                var = Var(node.name, "scalar", INDEX, *integer_range(dtype))
            self._scalars[node] = call("ne", var, const(0)) if dtype == "bool" else var
            step = self.steps.get(node.name) or self._run_eagerly(node)
            if not isinstance(step, Eager):
                raise Unsupported("a number comes from a formula")
            self._bind(step, var, None)
        return self._scalars[node]

    def _bind(self, step: Eager, var: Var, dimension: int | None) -> None:
        step.binds.append((var, dimension))
        self.builder.lowest_level = max(self.builder.lowest_level, self.levels[step.name])

    def _settled(self, node: Node, value: Any) -> Any:
        """Store a value that PyTorch will see, that several nodes read, or that has grown large."""
        if not isinstance(value, Value) or nodes.is_view(node):
            return value
        for user in (x for x in node.users if x.target is _COPY_BACK and x.args[1] is node):
            if stored := self._over_input(user, value):
                return stored
        if any(x.target not in TABLE and x.target is not _COPY_BACK for x in nodes.viewers(node)):
            return self._laid_out(value, nodes.example(node), claims=False)
        size = sum(1 for _ in walk(value.expr))
        is_shared = nodes.is_shared(node) and not (self.builder.is_free(value) and size <= _LARGEST_SHARED)
        return self.builder.store(value) if is_shared or size > _LARGEST or depth(value.expr) > _DEEPEST else value

    def _over_input(self, copy: Node, value: Value) -> Value | None:
        target = nodes.example(copy.args[0])
        sizes, order = self.builder.sizes, memory_order(target)
        try:
            self._check(target, COMPUTED)
            shape, strides = sizes.shape(target.shape), sizes.shape(target.stride())
        except Unsupported:
            return None
        view = View("", tuple(shape[d] for d in order), tuple(strides[d] for d in order))
        if (
            copy.args[0].op != "placeholder"
            or not view.is_dense
            or (value.shape, value.dtype) != (shape, dtype_name(target.dtype))
        ):
            return None
        self._value(copy.args[0])
        stored = self.builder.store(value, order, shared=False)
        self.updates[copy] = self.builder.sources(stored.expr)[0]
        self._exposed.add(self.updates[copy])
        return stored

    def _update(self, copy: Node) -> bool:
        value = self._values.get(copy.args[1])
        return copy in self.updates or (isinstance(value, Value) and self._over_input(copy, value) is not None)

    def _laid_out(self, value: Value, example: Any, claims: bool) -> Value:
        """`value` as all of a stage, in the order of `example`. Two tensors never share one."""
        builder, order = self.builder, memory_order(example)
        load, laid = only_load(value.expr), value.permuted(order)
        if load and load.dtype == value.dtype:
            view = builder.views[load]
            stage, flat = builder.stages.get(view.buffer), ravel(indices_of(laid.axes), laid.shape)
            address = builder.views.address(load, value.axes)
            is_whole = stage and volume(stage.shape) is volume(laid.shape)
            if is_whole and address is flat and view.buffer not in self._exposed:
                self._exposed.update([view.buffer] if claims else ())
                return value
        stored = builder.store(value, order, shared=False)
        self._exposed.update(builder.sources(stored.expr) if claims else ())
        return stored

    def need(self, node: Node) -> None:
        """Have a step give the value of `node`, as PyTorch would."""
        if node.name in self.steps or node in self.updates:
            return
        example, sizes = nodes.example(node), self.builder.sizes
        if node in self._values and not nodes.is_view(node):
            self.builder.title, self.builder.position = nodes.title(self._origin(node)), self.positions[node]
            if self._values[node] is None:  # a result that its call was told not to compute
                self.steps[node.name], self.levels[node.name] = Size(node.name, [], ZERO), 0
                return
            value, order = self._laid_out(self._values[node], example, claims=True), memory_order(example)
            (stage,), strides = self.builder.sources(value.expr), dense_strides(value.permuted(order).shape)
            view = View(stage, value.shape, tuple(strides[order.index(d)] for d in range(value.rank)))
            try:
                view = View(stage, value.shape, sizes.shape(example.stride())) if _is_dense(example) else view
            except Unsupported:
                pass
            self.steps[node.name], self.levels[node.name] = (
                Expose(node.name, [stage], view),
                self.builder.level_of(stage) + 1,
            )
            return
        if node.op == "call_function" and isinstance(example, torch.SymInt):
            try:
                self.steps[node.name] = Size(node.name, [], sizes.integer(example))
                self.levels[node.name] = self.builder.lowest_level
                return
            except Unsupported:
                pass
        self._run_eagerly(node)

    def _run_eagerly(self, node: Node) -> Eager:
        for source in node.all_input_nodes:
            self.need(source)
        reads = [x.name for x in node.all_input_nodes]
        self.steps[node.name] = step = Eager(node.name, reads, node)
        is_ordered = node.op == "call_function" and (node.is_impure() or nodes.is_random(node))
        earlier = [self.ordered[-1].name] if is_ordered and self.ordered else []
        floor = self.builder.lowest_level if node.op == "call_function" else 0
        self.levels[node.name] = max([floor, *(self.levels.get(name, 0) for name in (*reads, *earlier))])
        if is_ordered:
            self.ordered.append(step)
        example = nodes.example(node)
        found = enumerate(example.shape) if isinstance(example, torch.Tensor) else [(None, example)]
        for dimension, size in found:
            if var := self.builder.sizes.bind(size):
                self._bind(step, var, dimension)
        return step


def _is_dense(example: Any) -> bool:
    return bool(torch._prims_common.is_non_overlapping_and_dense_or_false(example))
