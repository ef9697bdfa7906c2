"""Read a TE graph into a program with one whole-tensor operation for each stage."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tvm import te

from tilesched.errors import DeclarationError
from tilesched.frontend.expressions import ExpressionReader, dtype_of, rounded_to, stored_as
from tilesched.frontend.reducers import named_combiner, read_reducer
from tilesched.frontend.scans import with_folds
from tilesched.frontend.stages import Definition, assemble, check_storable, whole_axis
from tilesched.ir.dtypes import BITS, INDEX, arithmetic_type, integer_range, is_float, is_integer, is_narrow
from tilesched.ir.expr import TRUE, ZERO, Expr, Load, Var, call, cast, field_of, less, select, tuple_of
from tilesched.ir.program import Axis, Program, identity
from tilesched.ir.rewrite import DEEPEST, depth
from tilesched.ir.signature import Tensor
from tilesched.ir.text import unique

MOST_STAGES = 1000
# Leaves room for a tile beyond the edge, so that tile arithmetic on a 32-bit extent stays in 32 bits.
_LARGEST_EXTENT = {"int32": 2**31 - 2**16, "int64": 2**48}
_OPAQUE = {"topk": "topk or largest", "cumsum": "cumsum or cumulative"}

Key = tuple[int, int]


def read_graph(
    inputs: Sequence[Any],
    outputs: Sequence[Any],
    tf32: bool = False,
    deterministic: bool = True,
    updates: Mapping[Any, Any] | None = None,
) -> tuple[Program, dict[Any, str]]:
    """The program, and the name that each TE tensor has in it."""
    for kind, tensors in (("inputs", inputs), ("outputs", outputs)):
        if not isinstance(tensors, list | tuple) or not all(isinstance(t, te.Tensor) for t in tensors):
            raise DeclarationError(f"Operator: the {kind} must be a list of tvm.te tensors.")
    if not outputs:
        raise DeclarationError("Operator: there must be at least one output.")
    if len({_key(tensor) for tensor in inputs}) < len(inputs):
        raise DeclarationError("Operator: a tensor is listed twice among the inputs.")
    try:
        graph = _Graph(
            inputs, outputs, tf32, deterministic, _positions({} if updates is None else updates, inputs, outputs)
        )
    except RecursionError:  # in an extent; a stage's value is refused by name
        raise _too_deep("an expression") from None
    return graph.program, graph.tensors


def _positions(updates: Mapping[Any, Any], inputs: Sequence[Any], outputs: Sequence[Any]) -> dict[int, int]:
    """For the position of each output in `updates`, that of its input."""
    if not isinstance(updates, Mapping) or not all(isinstance(t, te.Tensor) for pair in updates.items() for t in pair):
        raise DeclarationError("Operator: updates must be a dict of tvm.te tensors, as in {output: input}.")
    given, results = ([_key(tensor) for tensor in side] for side in (inputs, outputs))
    for output, source in updates.items():
        if _key(output) not in results or _key(source) not in given:
            raise DeclarationError(
                f"Operator: updates must map an output to an input, and maps {output.op.name} to {source.op.name}."
            )
    return {results.index(_key(output)): given.index(_key(source)) for output, source in updates.items()}


def _too_deep(what: str) -> DeclarationError:
    return DeclarationError(
        f"Operator: {what} is nested too deeply; the limit is {DEEPEST} levels. "
        "Split it into stages, or write a long sum as a reduction."
    )


def _key(tensor: Any) -> Key:
    return hash(tensor.op), tensor.value_index


def _producers_first(outputs: Sequence[Any], given: set[Key]) -> tuple[list[Any], dict[Key, Any]]:
    """The computed tensors, and for the placeholder of each scan's state, the result that it stands for."""
    order: dict[Key, Any] = {}
    states: dict[Key, Any] = {}
    placeholders = []
    stack = [(tensor, False) for tensor in reversed(outputs)]
    while stack:
        tensor, ready = stack.pop()
        if _key(tensor) in given or _key(tensor) in order:
            continue
        if isinstance(op := tensor.op, te.PlaceholderOp):
            placeholders.append(tensor)
        elif not isinstance(op, te.ComputeOp | te.ScanOp):
            kind = type(op).__name__.removesuffix("Op").lower()
            instead = next((f" Use tilesched.schedules.{y}." for x, y in _OPAQUE.items() if x in op.name), "")
            raise DeclarationError(f"{op.name} is a te.{kind} stage; tilesched reads te.compute and te.scan.{instead}")
        elif ready:
            order[_key(tensor)] = tensor
            if len(order) > MOST_STAGES:
                raise DeclarationError(f"Operator: the graph has more than {MOST_STAGES} stages. Declare it in parts.")
        else:
            results = [op.output(n) for n in range(op.num_outputs)] if isinstance(op, te.ScanOp) else [tensor]
            states |= dict(zip(map(_key, getattr(op, "state_placeholder", ())), results, strict=False))
            stack += [*((x, True) for x in reversed(results)), *((x, False) for x in reversed(op.input_tensors))]
    for tensor in (x for x in placeholders if _key(x) not in states):
        raise DeclarationError(f"The graph reads {tensor.op.name}, which is not among the inputs.")
    return list(order.values()), states


class _Graph:
    def __init__(
        self, inputs: Sequence[Any], outputs: Sequence[Any], tf32: bool, deterministic: bool, updates: Mapping[int, int]
    ) -> None:
        self.names: set[str] = set()
        self.variables: dict[int, Var] = {}
        self.held: dict[Key, tuple[Tensor, str]] = {}  # where a tensor's values are, and its declared dtype
        self.stages: list[Definition] = []
        self.tensors: dict[Any, str] = {}
        self.tuples: dict[int, Expr] = {}  # for each TE stage with a custom reducer, all its results
        computed, states = _producers_first(outputs, {_key(tensor) for tensor in inputs})
        # Shapes first: a variable that is an extent anywhere is an extent everywhere.
        declared = {_key(t): self.declare(t) for t in (*inputs, *outputs, *computed) if _key(t) not in self.held}
        for tensor in (*computed, *outputs):
            check_storable(declared[_key(tensor)])
        first_steps = dict(
            self.hold_state(key, result, declared[_key(result)], outputs) for key, result in states.items()
        )
        for tensor in computed:
            try:
                self.compute(tensor, declared[_key(tensor)], any(_key(tensor) == _key(output) for output in outputs))
            except RecursionError:
                raise _too_deep(declared[_key(tensor)].name) from None
            if any(depth(stage.value) > DEEPEST for stage in self.stages[-2:]):
                raise _too_deep(declared[_key(tensor)].name)
        results: list[Tensor] = []
        for tensor in outputs:
            results.append(
                self.result(tensor, declared[_key(tensor)], [*results, *(declared[_key(t)] for t in inputs)])
            )
        stages = with_folds(self.stages, first_steps) if states else self.stages
        given = [declared[_key(t)] for t in inputs]
        pairs = [(results[output].name, given[source].name) for output, source in updates.items()]
        self.program = assemble(given, results, stages, tf32, deterministic, pairs)

    def name(self, choice: str) -> str:
        self.names.add(name := unique(choice, self.names))
        return name

    def declare(self, tensor: Any) -> Tensor:
        name = self.name(str(tensor.op.name))

        def refuse(*_: object) -> Expr:
            raise DeclarationError(f"The shape of {name} reads a tensor. Extents are integers or te.var.")

        reader = ExpressionReader(name, lambda v: self.variable(v, "size"), refuse)
        declared = Tensor(name, tuple(map(reader.index, tensor.shape)), dtype_of(tensor.dtype, name))
        if any(extent.dtype != INDEX or extent.high < 0 for extent in declared.shape):
            raise DeclarationError(f"The extents of {declared} must be integers, and not negative.")
        self.held[_key(tensor)], self.tensors[tensor] = (declared, declared.dtype), name
        return declared

    def variable(self, node: Any, kind: str) -> Var:
        if hash(node) not in self.variables:
            name, dtype = str(node.name), dtype_of(node.ty, f"The variable {node.name}")
            if name in ("out", "stream"):
                raise DeclarationError(f"A te.var cannot be called {name!r}: a kernel's call has that keyword.")
            name = unique(name, {variable.name for variable in self.variables.values()})
            if is_float(dtype):
                variable = Var(name, "scalar", arithmetic_type(dtype), 0, 0)
            elif dtype == "bool":
                raise DeclarationError(f"The variable {name} is a bool. Declare an int32, and compare it with 0.")
            else:
                span = (
                    (0, _LARGEST_EXTENT.get(dtype, integer_range(dtype)[1])) if kind == "size" else integer_range(dtype)
                )
                variable = Var(name, kind, INDEX, *span)
            self.variables[hash(node)] = variable
        return self.variables[hash(node)]

    def load(self, tensor: Any, indices: list[Expr]) -> Expr:
        held, declared = self.held[_key(tensor)]
        if any(index.dtype != INDEX for index in indices):
            raise DeclarationError(f"An index of {held.name} is not an integer.")
        value = cast(arithmetic_type(held.dtype), Load(held.name, tuple(indices), held.dtype))
        return rounded_to(declared, value) if is_integer(declared) else value

    def hold_state(self, placeholder: Key, result: Any, declared: Tensor, outputs: Sequence[Any]) -> tuple[str, Expr]:
        """Give a scan's state its buffer, before the stages that read it. Returns that and its first step."""
        if is_narrow(declared.dtype):
            is_output = any(_key(result) == _key(output) for output in outputs)
            name = self.name(f"{declared.name}_accumulator") if is_output else declared.name
            self.held[_key(result)] = Tensor(name, declared.shape, "float32"), declared.dtype
        self.held[placeholder] = self.held[_key(result)]
        return self.held[placeholder][0].name, self.held[_key(result.op.init[result.value_index])][0].shape[0]

    def state(self, tensor: Any) -> None:
        (held, dtype), op = self.held[_key(tensor)], tensor.op
        initial, update = op.init[tensor.value_index], op.update[tensor.value_index]
        axes: list[Axis] = []
        for d, extent in enumerate(held.shape):
            name = str(update.op.axis[d].var.name) if isinstance(update.op, te.ComputeOp) else f"i{d}"
            axes.append(whole_axis(unique(name, [axis.var.name for axis in axes]), ZERO, extent))
        at: list[Expr] = [axis.var for axis in axes]
        is_initial = less(at[0], self.held[_key(initial)][0].shape[0])
        value = stored_as(held.dtype, select(is_initial, self.load(initial, at), self.load(update, at)))
        self.stages.append(Definition(held, tuple(axes), value, declared=dtype if is_narrow(dtype) else None))

    def compute(self, tensor: Any, declared: Tensor, is_output: bool) -> None:
        if isinstance(tensor.op, te.ScanOp):
            self.state(tensor)
            return
        axes: dict[int, Axis] = {}

        def variable(node: Any) -> Expr:
            return axes[hash(node)].var if hash(node) in axes else self.variable(node, "scalar")

        def add_axis(node: Any, start: Expr, size: Expr, reduced: bool) -> None:
            name = unique(str(node.var.name), {axis.var.name for axis in axes.values()})
            axes[hash(node.var)] = whole_axis(name, start, size, reduced)

        reader = ExpressionReader(declared.name, variable, self.load)
        for node, extent in zip(tensor.op.axis, declared.shape, strict=True):
            add_axis(node, ZERO, extent, False)
        body = tensor.op.body[tensor.value_index]
        if not isinstance(body, te.Reduce):
            self.stages.append(Definition(declared, tuple(axes.values()), stored_as(declared.dtype, reader.read(body))))
            return
        for node in body.axis:
            add_axis(node, reader.index(node.dom.min), reader.index(node.dom.extent), True)
        if (combiner := named_combiner(body, declared)) is None:
            if hash(tensor.op) not in self.tuples:
                self.tuples[hash(tensor.op)] = self.reduce_tuples(body, declared, axes, reader)
            value = field_of(self.tuples[hash(tensor.op)], tensor.value_index)
            spatial = tuple(axis for axis in axes.values() if not axis.reduced)
            self.stages.append(Definition(declared, spatial, stored_as(declared.dtype, value)))
            return
        dtype = _accumulator_type(declared.dtype, combiner)
        name = self.name(f"{declared.name}_accumulator") if is_output and dtype != declared.dtype else declared.name
        value, condition = reader.read(body.source[body.value_index]), reader.read(body.condition)
        if condition is not TRUE:
            value = select(condition, value, identity(combiner, dtype))
        accumulator = Tensor(name, declared.shape, dtype)
        self.held[_key(tensor)] = accumulator, declared.dtype
        spatial, neutral = tuple(axis for axis in axes.values() if not axis.reduced), identity(combiner, dtype)
        start = reader.read(body.init[body.value_index]) if len(body.init) else neutral
        narrow = declared.dtype if is_narrow(declared.dtype) else None
        if len(body.axis) and start is neutral:
            self.stages.append(Definition(accumulator, tuple(axes.values()), value, combiner, narrow))
            return
        if len(body.axis):  # the initial value joins the result in a stage of its own
            terms = replace(accumulator, name=self.name(f"{declared.name}_terms"))
            self.stages.append(Definition(terms, tuple(axes.values()), value, combiner, narrow))
            value = cast(arithmetic_type(dtype), Load(terms.name, tuple(axis.var for axis in spatial), dtype))
        value = value if start is neutral else call(combiner, start, value)
        self.stages.append(Definition(accumulator, spatial, stored_as(dtype, value), declared=narrow))

    def reduce_tuples(self, body: Any, declared: Tensor, axes: dict[int, Axis], reader: ExpressionReader) -> Expr:
        """Add the one stage of a custom reducer. Returns its results, once the initial values have joined them."""

        def scalar(node: Any) -> Expr:
            if hash(node) in axes:
                raise DeclarationError(
                    f"The reducer of {declared.name} uses the axis {node.name}. Pass that to it as one more value."
                )
            return self.variable(node, "scalar")

        reducer, counts_identity = read_reducer(body, declared.name, scalar)

        def as_tuple(nodes: Sequence[Any]) -> Expr:
            fields = (stored_as(dtype, reader.read(x)) for dtype, x in zip(reducer.fields, nodes, strict=True))
            return tuple_of([*fields, TRUE])

        total = select(reader.read(body.condition), as_tuple(body.source), reducer.identity)
        if len(body.axis):
            tuples = Tensor(self.name(f"{declared.name}_tuple"), declared.shape, total.dtype)
            self.stages.append(Definition(tuples, tuple(axes.values()), total, reducer))
            total = Load(tuples.name, tuple(axis.var for axis in axes.values() if not axis.reduced), total.dtype)
        start = as_tuple(body.init if len(body.init) else body.combiner.identity_element)
        if len(body.init) or counts_identity:
            return reducer(start, total)
        is_never_empty = reader.read(body.condition) is TRUE and all(x.size.low > 0 for x in axes.values() if x.reduced)
        return total if is_never_empty else select(field_of(total, len(reducer.fields)), total, start)

    def result(self, tensor: Any, declared: Tensor, taken: list[Tensor]) -> Tensor:
        """The output for `tensor`, with a stage of its own if its values are held in some other buffer."""
        if declared in taken:
            declared = Tensor(self.name(declared.name), declared.shape, declared.dtype)
        if self.held[_key(tensor)][0] != declared:
            source = next((stage for stage in self.stages if stage.tensor == self.held[_key(tensor)][0]), None)
            names = [a.var.name for a in source.axes] if source else [f"i{d}" for d in range(len(declared.shape))]
            axes = tuple(whole_axis(name, ZERO, n) for name, n in zip(names, declared.shape, strict=False))
            value = self.load(tensor, [axis.var for axis in axes])
            self.stages.append(Definition(declared, axes, stored_as(declared.dtype, value)))
        return declared


def _accumulator_type(dtype: str, combiner: str) -> str:
    if is_narrow(dtype):
        return "float32"
    return "int32" if is_integer(dtype) and BITS[dtype] < 32 and combiner in ("add", "mul") else dtype
