"""A declaration as a list of stages, and the program that it starts as."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from tilesched.errors import DeclarationError
from tilesched.ir.dtypes import INDEX, INPUT_ONLY, is_packed, packed_group, packing
from tilesched.ir.expr import FALSE, TRUE, ZERO, Call, Const, Expr, Load, Sum, Var, all_of, call, equal, less
from tilesched.ir.program import Axis, Buffer, Operation, Program, Store, operations
from tilesched.ir.ranges import certain_reads
from tilesched.ir.reducer import Combiner, Reducer
from tilesched.ir.regions import cover, spans_of
from tilesched.ir.rewrite import loads, rewrite_loads, substitute, walk
from tilesched.ir.scans.cycles import declared_operations, in_running_order, reachable
from tilesched.ir.scans.folds import scan_of
from tilesched.ir.signature import Signature, Tensor
from tilesched.ir.text import show


@dataclass(frozen=True)
class Definition:
    tensor: Tensor
    axes: tuple[Axis, ...]
    value: Expr
    combiner: Combiner | None = None
    declared: str | None = None
    """See `Buffer.declared`."""
    store: Store | None = None
    """Only in a kernel that is cut out of a graph, for an update that stores just its changes."""


def whole_axis(name: str, start: Expr, size: Expr, reduced: bool = False) -> Axis:
    var = Var(name, "axis", INDEX, start.low, max((start + size).high - 1, start.low))
    return Axis(var, start, size, (start + size,), reduced)


def check_storable(tensor: Tensor) -> None:
    if tensor.dtype in INPUT_ONLY:
        raise DeclarationError(
            f"{tensor.name} would be computed as {tensor.dtype}, which only inputs can have. "
            'Give it a wider type, with .astype("float32") for example.'
        )


def assemble(
    inputs: Sequence[Tensor],
    outputs: Sequence[Tensor],
    stages: Sequence[Definition],
    tf32: bool = False,
    deterministic: bool = True,
    updates: Sequence[tuple[str, str]] = (),
    fast_accum: bool = False,
) -> Program:
    """The unscheduled program for `stages`, without those that no output needs. See `Signature.updates`."""
    whole = {x.tensor.name: Operation(x.tensor.name, x.axes, x.value, x.combiner, store=x.store) for x in stages}
    needed = reachable([tensor.name for tensor in outputs], {name: op.sources for name, op in whole.items()})
    statements = in_running_order([op for name, op in whole.items() if name in needed])
    body, own = [whole[op.name] for op, _ in operations(statements)], {x.tensor.name: x.tensor for x in stages}
    tensors = {t.name: t for t in (*inputs, *(own[op.name] for op in body))}
    expressions = [extent for tensor in tensors.values() for extent in tensor.shape]
    expressions += [
        e for op in body for e in (*(axis.limits[0] for axis in op.axes), *(a.start for a in op.axes), op.value)
    ]
    expressions += [v for op in body if isinstance(op.combiner, Reducer) for v in op.combiner.parameters]
    expressions += [e for op in body if op.store for e in op.store.expressions]
    variables = [v for v in walk(*expressions) if isinstance(v, Var) and v.kind not in ("axis", "state")]
    requirements = dict(_whole_bytes(tensors.values())) | dict(
        pair for op in body if not op.store for pair in _requirements(op, tensors)
    )
    signature = Signature(
        tuple(inputs), tuple(outputs), tuple(dict.fromkeys(variables)), tuple(requirements.items()), tf32, deterministic
    )
    signature = replace(signature, updates=_checked_updates(signature, updates), fast_accum=fast_accum)
    declared = {stage.tensor.name: stage.declared for stage in stages}
    buffers = tuple(Buffer(t.name, t.shape, t.dtype, declared=declared.get(t.name)) for t in tensors.values())
    return Program(signature, buffers, statements)


def _checked_updates(signature: Signature, updates: Sequence[tuple[str, str]]) -> tuple[tuple[str, str], ...]:
    """`updates` in the order of the outputs, so that the order in which they are given changes no key."""
    inputs, outputs = ({tensor.name: tensor for tensor in side} for side in (signature.inputs, signature.outputs))
    for output, source in updates:
        if output not in outputs or source not in inputs:
            raise DeclarationError(f"updates must map an output to an input, and maps {output} to {source}.")
        if replace(outputs[output], name=source) != inputs[source]:
            raise DeclarationError(
                f"{outputs[output]} cannot update {inputs[source]}. They must have the same shape and dtype."
            )
    names = [name for pair in updates for name in pair]
    if repeated := [name for name in names if names.count(name) > 1]:
        raise DeclarationError(f"updates names {repeated[0]} twice. An input's memory holds one output.")
    sources = dict(updates)
    return tuple((name, sources[name]) for name in outputs if name in sources)


def rebuild(program: Program, values: Mapping[Var, Expr], anonymous: bool = False) -> Program:
    """An unscheduled program with `values` for some variables, and optionally with numbers for names."""
    names = {b.name: f"t{n}" if anonymous else b.name for n, b in enumerate(program.buffers)}

    def tensor(old: Tensor) -> Tensor:
        return Tensor(names[old.name], tuple(substitute(extent, values) for extent in old.shape), old.dtype)

    def changer(known: Mapping[Var, Expr]) -> Callable[[Expr], Expr]:
        return lambda e: rewrite_loads(substitute(e, known), lambda x: Load(names[x.buffer], x.indices, x.dtype))

    stages = []
    for op in declared_operations(program):
        known, axes = dict(values), []
        for n, axis in enumerate(op.axes):
            axis = axis.changed(changer(known))
            axes.append(whole_axis(f"i{n}" if anonymous else axis.var.name, axis.start, axis.size, axis.reduced))
            known[axis.var] = axes[-1].var
        buffer = program.by_name[op.name]
        combiner = Reducer(substitute(op.combiner.result, values)) if isinstance(op.combiner, Reducer) else op.combiner
        store = op.store and replace(op.store.changed(changer(known)), extents=tuple(axis.size for axis in axes))
        stages.append(
            Definition(tensor(buffer), tuple(axes), changer(known)(op.value), combiner, buffer.declared, store)
        )
    signature = program.signature
    return assemble(
        [*map(tensor, signature.inputs)],
        [*map(tensor, signature.outputs)],
        stages,
        signature.tf32,
        signature.deterministic,
        [(names[output], names[source]) for output, source in signature.updates],
        signature.fast_accum,
    )


def _whole_bytes(tensors: Iterable[Tensor]) -> Iterator[tuple[Expr, str]]:
    """Conditions under which the rows of packed tensors end on a byte boundary."""
    for tensor in (tensor for tensor in tensors if is_packed(tensor.dtype)):
        even = equal(tensor.shape[-1] % packed_group(tensor.dtype), 0) if tensor.shape else FALSE
        fault = f"{tensor} is packed {packing(tensor.dtype)}"
        if even is FALSE:
            raise DeclarationError(f"{fault}. Pad it with a zero.")
        if even is not TRUE:
            yield even, fault


def _requirements(op: Operation, tensors: Mapping[str, Tensor]) -> Iterator[tuple[Expr, str]]:
    """Conditions under which the reads that always happen stay inside their tensors."""
    if scan := scan_of(op):
        op = replace(op, axes=(*scan.others, Axis(scan.number, ZERO, scan.count, (scan.count,), True)))
    spans = spans_of(op, ())
    if any(not (axis.start.variables | axis.size.variables).isdisjoint(spans) for axis in op.axes):
        return
    is_empty = call("not", all_of(less(0, axis.size) for axis in op.axes))
    for load in certain_reads(op.value):
        tensor = tensors[load.buffer]
        for index, extent in zip(load.indices, tensor.shape, strict=True):
            if not _fills_its_span(index) or (span := cover(index, spans)) is None:
                continue
            safe = call("or", is_empty, all_of([less(-1, span.start), less(span.start + span.size - 1, extent)]))
            fault = f"{op.name} reads {show(load)} outside {tensor}"
            if safe is FALSE:
                raise DeclarationError(
                    f"{fault}: {show(index)} runs from {show(span.start)} to {show(span.start + span.size - 1)}."
                )
            if safe is not TRUE and not loads(safe):
                yield safe, fault


def _fills_its_span(index: Expr) -> bool:
    """Whether `index` certainly reaches both ends of the span that covers it."""
    match index:
        case Sum(terms):
            distinct = sum(len(term.variables) for term, _ in terms) == len(index.variables)
            return distinct and all(_fills_its_span(term) for term, _ in terms)
        case Call("floordiv", (inner, Const())):
            return _fills_its_span(inner)
    return isinstance(index, Var | Const)
