"""`vjp`: an operator's forward and backward passes, as two operators."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilesched.autodiff.adjoints import Adjoints
from tilesched.autodiff.graph import Graph, definitions, element, elementwise, operation, widened
from tilesched.autodiff.precision import with_rounded_operands
from tilesched.autodiff.recompute import with_private_scores
from tilesched.autodiff.recurrences import Scans
from tilesched.autodiff.routing import routing_stages
from tilesched.autodiff.saving import saved_stages
from tilesched.autodiff.shifts import Shifts
from tilesched.errors import ArgumentError, DeclarationError
from tilesched.frontend.expressions import stored_as
from tilesched.frontend.operator import Operator
from tilesched.frontend.stages import Definition, assemble
from tilesched.ir.dtypes import MICROSCALING, is_float
from tilesched.ir.program import Program
from tilesched.ir.ranges import clip_ranges
from tilesched.ir.rewrite import DEEPEST, depth
from tilesched.ir.scans.cycles import reachable
from tilesched.ir.signature import Signature, Tensor
from tilesched.ir.text import listing
from tilesched.schedule.arguments import as_operator


def vjp(operator: Operator, wrt: Sequence[str | int] | str | int | None = None) -> tuple[Operator, Operator]:
    """The forward and the backward pass of `operator`, by the inputs that `wrt` gives by name or by position.

    The forward pass returns the operator's outputs, and then what it saves. The backward pass takes the inputs, all
    those results, and a gradient for each output. It returns the gradients of `wrt`, by default of every float input.
    """
    program = clip_ranges((operator := as_operator(operator)).program)
    signature, names = program.signature, set(program.by_name)
    chosen = _chosen(signature, wrt)
    forward, rules = Graph(names, definitions(operator.program)), Graph(names, with_rounded_operands(program))
    seeds = {t.name: replace(t, name=rules.name(f"d{t.name}")) for t in signature.outputs}
    results = [replace(t, name=rules.name(f"d{t.name}")) for t in chosen]
    shifts = Shifts(forward, rules, signature)
    scans = Scans(rules, rules.program(shifts.signature))
    adjoints = Adjoints(scans, rules.program(shifts.signature), [t.name for t in chosen], shifts.constants)
    adjoints.sweep(seeds)
    for tensor, result in zip(chosen, results, strict=True):
        value = stored_as(tensor.dtype, adjoints.total((tensor.name, None), tensor.dtype))
        adjoints.graph.put(Definition(result, adjoints.axes_of(tensor.name), value))

    def assembled(inputs: Sequence[Tensor], outputs: Sequence[Tensor], stages: Sequence[Definition]) -> Program:
        return assemble(inputs, outputs, stages, signature.tf32, signature.deterministic, (), signature.fast_accum)

    for graph in (rules, adjoints.graph):
        graph.stages = {x: replace(y, value=shifts.with_saved_totals(y.value)) for x, y in graph.stages.items()}
    needed = _needed(adjoints.graph.stages.values(), results)
    offered = forward.stages.keys() - routing_stages(program)
    saved = saved_stages(rules.program(shifts.signature), needed, offered, shifts.constants)
    outputs = [*signature.outputs, *(_save(name, forward, rules) for name in saved)]
    stages = [
        *(stage for stage in rules.stages.values() if stage.tensor not in outputs),
        *adjoints.graph.stages.values(),
    ]
    needed = _needed(stages, results)
    outputs += [tensor for tensor in shifts.signature.inputs[len(signature.inputs) :] if tensor.name in needed]
    inputs = [*signature.inputs, *outputs, *seeds.values()]
    backward = assembled(inputs, results, stages)
    if deep := [op.name for op in backward.operations.values() if depth(op.value) > DEEPEST]:
        raise DeclarationError(f"vjp: {deep[0]} would be over {DEEPEST} levels deep. Cut its stage into several.")
    return (
        Operator._of(assembled(signature.inputs, outputs, [*forward.stages.values()]), f"{operator.name}_forward"),
        Operator._of(assembled(inputs, results, with_private_scores(backward, names)), f"{operator.name}_backward"),
    )


def is_differentiable(tensor: Tensor) -> bool:
    return is_float(tensor.dtype) and tensor.dtype not in MICROSCALING


def _chosen(signature: Signature, wrt: Sequence[str | int] | str | int | None) -> list[Tensor]:
    inputs, known = signature.inputs, listing([tensor.name for tensor in signature.inputs])
    by_key: dict[object, Tensor] = {key: t for n, t in enumerate(inputs) for key in (t.name, n, n - len(inputs))}
    keys = (
        [wrt]
        if isinstance(wrt, str | int)
        else [t.name for t in inputs if is_differentiable(t)]
        if wrt is None
        else wrt
    )
    chosen = []
    for key in keys:
        if isinstance(key, bool) or key not in by_key:
            raise ArgumentError(f"vjp: wrt takes the names or positions of inputs ({known}), not {key!r}.")
        if not is_differentiable(tensor := by_key[key]):
            raise ArgumentError(
                f"vjp: {tensor} has no gradient, since no stage can be computed in its type as a float."
            )
        if tensor in chosen:
            raise ArgumentError(f"vjp: wrt has {tensor.name} twice.")
        chosen.append(tensor)
    if not chosen:
        raise ArgumentError(f"vjp: there is no float input to differentiate by. The inputs are {known or 'none'}.")
    return chosen


def _needed(stages: Iterable[Definition], results: Sequence[Tensor]) -> set[str]:
    return reachable([x.name for x in results], {stage.tensor.name: operation(stage).sources for stage in stages})


def _save(name: str, forward: Graph, rules: Graph) -> Tensor:
    """The output of the forward pass that holds a stage. A sum is saved in its declared type, and widened again."""
    if not (stage := forward.stages[name]).declared or stage.combiner in ("max", "min"):
        return stage.tensor
    narrow = elementwise(stage, forward.name(f"{name}_saved"), widened(element(stage)), stage.declared)
    rules.put(elementwise(stage, name, widened(forward.put(narrow))))
    return narrow.tensor
