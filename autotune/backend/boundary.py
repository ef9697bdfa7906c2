"""What passes between PyTorch and the kernels, in either direction, and the steps that this takes."""

import operator
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.graph.builder import Builder, only_load, widened
from tilesched.autotune.backend.graph.indices import Shape, dense_strides, ravel, volume
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute, indices_of
from tilesched.autotune.backend.graph.views import View
from tilesched.autotune.backend.program import Eager, Expose, Size, Step
from tilesched.ir.dtypes import INDEX, arithmetic_type, integer_range, is_float
from tilesched.ir.expr import ONE, ZERO, Expr, Var, call, cast, const
from tilesched.torch.shapes import dtype_name

COMPUTED = ("bool", "uint8", "int8", "int16", "int32", "int64", "float16", "bfloat16", "float32", "float64")
READ = (*COMPUTED, "float8_e4m3fn", "float8_e5m2")


class Boundary:
    def __init__(self, module: GraphModule, builder: Builder) -> None:
        self.module, self.builder, self.device = module, builder, nodes.main_device(module.graph)
        self.positions = {node: n for n, node in enumerate(module.graph.nodes)}
        self.values: dict[Node, Any] = {}
        """What the table made of the nodes that it took."""
        self.steps: dict[str, Step] = {}
        """By the name of their node."""
        self.ordered: list[Eager] = []
        """The steps that keep their order, since they may have effects."""
        self.claimed: set[str] = set()
        """The stages whose memory is some tensor's. Two tensors never share one."""
        self._scalars: dict[Node, Expr] = {}

    def turn_to(self, node: Node) -> None:
        """New stages come from `node`."""
        self.builder.title, self.builder.position = nodes.title(nodes.origin(node)), self.positions[node]

    def is_empty(self, tensor: Any) -> bool:
        return ZERO in self.builder.sizes.shape(tensor.shape)

    def check(self, tensor: Any, dtypes: tuple[str, ...]) -> None:
        """Raise Unsupported unless a kernel can take or give `tensor`."""
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_conj() or tensor.is_neg():
            raise Unsupported("a tensor is sparse, nested or lazily negated")
        if dtype_name(tensor.dtype) not in dtypes:
            raise Unsupported(f"a tensor is {dtype_name(tensor.dtype)}")
        if tensor.device != self.device:
            raise Unsupported(f"a tensor is on {tensor.device}")
        if self.is_empty(tensor):
            raise Unsupported("a tensor is empty")

    def argument(self, node: Node) -> Any:
        """A node's result as the argument of a table entry."""
        if node in self.values:
            return self.values[node]
        if node.op == "get_attr" and isinstance(module := operator.attrgetter(node.target)(self.module), GraphModule):
            return module
        match example := nodes.example(node):
            case torch.SymBool() | bool():
                return self._scalar(node, "bool")
            case torch.SymFloat() | float():
                return self._scalar(node, "float64")
            case torch.SymInt() | int():
                return self.builder.sizes.integer(example)
            case torch.Tensor():
                return self._tensor(node, example)
        raise Unsupported(f"an argument is a {type(example).__name__}")

    def _tensor(self, node: Node, example: Any) -> Value:
        dtype, sizes = dtype_name(example.dtype), self.builder.sizes
        if example.device.type == "cpu" != self.device.type and not example.dim() and dtype in COMPUTED:
            return Value((), cast(arithmetic_type(dtype), self._scalar(node, dtype)), dtype)
        self.check(example, READ)
        shape, strides = sizes.shape(example.shape), sizes.shape(example.stride())
        order = [d for d in nodes.memory_order(example) if shape[d] is not ONE and strides[d] is not ZERO]
        step = self._eager(node)
        step.shape, step.strides = shape, strides

        def element(i: list[Expr]) -> Expr:
            return widened(self.builder.views.load(node.name, [(i[d], shape[d], strides[d]) for d in order], dtype))

        return compute(shape, dtype, element)

    def _scalar(self, node: Node, dtype: str) -> Expr:
        """A number on the host, which kernels get at each call."""
        if node not in self._scalars:
            if is_float(dtype):
                var = Var(node.name, "scalar", arithmetic_type(dtype), 0, 0)
            else:
                var = Var(node.name, "scalar", INDEX, *integer_range(dtype))
            self._bind(self._eager(node), var, None)
            self._scalars[node] = call("ne", var, const(0)) if dtype == "bool" else var
        return self._scalars[node]

    def _eager(self, node: Node) -> Eager:
        step = self.steps.get(node.name) or self.run_eagerly(node)
        assert isinstance(step, Eager)
        return step

    def _bind(self, step: Eager, var: Var, dimension: int | None) -> None:
        step.binds.append((var, dimension))
        self.builder.lowest_level = max(self.builder.lowest_level, self.builder.levels[step.name])

    def laid_out(self, value: Value, example: Any) -> Value:
        """`value` as all of a stage that nothing has claimed, in the memory order of `example`."""
        builder, order = self.builder, nodes.memory_order(example)
        load, laid = only_load(value.expr), value.permuted(order)
        if load and load.dtype == value.dtype and (stage := builder.stages.get(builder.views[load].buffer)):
            is_in_order = builder.views.address(load, value.axes) is ravel(indices_of(laid.axes), laid.shape)
            if is_in_order and volume(stage.shape) is volume(laid.shape) and stage.name not in self.claimed:
                return value
        return builder.store(value, order, shared=False)

    def need(self, node: Node) -> None:
        """Have a step give the result of `node`, as PyTorch would."""
        if node.name in self.steps:
            return
        example, sizes = nodes.example(node), self.builder.sizes
        if node in self.values and not nodes.is_view(node):
            self._expose(node)
        elif node.op == "call_function" and isinstance(example, torch.SymInt) and sizes.knows(example):
            self._add(Size(node.name, [], sizes.integer(example)), self.builder.lowest_level)
        else:
            self.run_eagerly(node)

    def _add(self, step: Step, level: int) -> None:
        self.steps[step.name], self.builder.levels[step.name] = step, level

    def _expose(self, node: Node) -> None:
        self.turn_to(node)
        example = nodes.example(node)
        value = self.laid_out(self.values[node], example)
        (stage,) = self.builder.sources(value.expr)
        self.claimed.add(stage)
        view = View(stage, value.shape, self._strides(value.shape, example))
        self._add(Expose(node.name, [stage], view), self.builder.level_of(stage) + 1)

    def _strides(self, shape: Shape, example: Any) -> Shape:
        """Dense ones. Those of extents of 1 are the example's, since PyTorch infers memory formats from them."""
        order = nodes.memory_order(example)
        strides = dict(zip(order, dense_strides([shape[d] for d in order]), strict=True))
        with suppress(Unsupported):
            strides |= {d: self.builder.sizes.extent(example.stride(d)) for d in order if shape[d] is ONE}
        return tuple(strides[d] for d in range(len(shape)))

    def run_eagerly(self, node: Node) -> Eager:
        for source in node.all_input_nodes:
            self.need(source)
        step, builder = Eager(node.name, [x.name for x in node.all_input_nodes], node), self.builder
        if nodes.is_view(node) and node.target is not operator.getitem:
            self._keep_strides(node.args[0])
        earlier = list(step.reads)
        if nodes.may_have_effects(node):
            earlier += [x.name for x in self.ordered[-1:]]
            self.ordered.append(step)
        floor = builder.lowest_level if node.op == "call_function" else 0
        self._add(step, max([floor, *(builder.levels[name] for name in earlier)]))
        example = nodes.example(node)
        is_plain_tensor = isinstance(example, torch.Tensor) and not example.is_nested
        for dimension, size in enumerate(example.shape) if is_plain_tensor else [(None, example)]:
            if var := builder.sizes.bind(size):
                self._bind(step, var, dimension)
        return step

    def _keep_strides(self, node: Node) -> None:
        """A view was traced for its base's promised strides, and may fail or mean something else with others."""
        step, example = self.steps[node.name], nodes.example(node)
        if isinstance(step, Eager) and example.layout == torch.strided and not nodes.is_view(node):
            with suppress(Unsupported):
                step.strides = self.builder.sizes.shape(example.stride())
