"""From a lowered graph to a program: declare its regions, order all steps, and choose which inputs to overwrite."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import pairwise
from typing import Any

from torch.fx import GraphModule

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.boundary import Boundary
from tilesched.autotune.backend.graph.declare import declare
from tilesched.autotune.backend.graph.regions import Region, in_order, reaches, regions_of
from tilesched.autotune.backend.graph.views import View
from tilesched.autotune.backend.lowering import Lowering, reported
from tilesched.autotune.backend.program import CopyBack, Eager, Expose, Launch, Program, Size, Step
from tilesched.ir.expr import Expr


def program_of(module: GraphModule, switches: Switches, refused: Mapping[int, str]) -> Program:
    """`refused` has the reasons for which nodes, by position, must stay with PyTorch."""
    lowering = Lowering(module, switches, refused)
    steps: list[Step] = []
    for step in _in_running_order(lowering):
        try:
            steps.append(_launch(lowering, step) if isinstance(step, Region) else step)
        except Exception as error:
            reason = reported(", ".join(dict.fromkeys(x.title for x in step.stages)), error)
            more = {x.position for x in step.stages} - refused.keys() or range(len(module.graph.nodes))
            return program_of(module, switches, {**dict.fromkeys(more, reason), **refused})
    updated = {stage for step in steps if isinstance(step, Launch) for stage in step.updated}
    for copy, stage in lowering.updates.items():
        target = copy.args[0].name
        steps.append(Expose(copy.name, [target], None) if stage in updated else CopyBack(copy.name, [target, stage]))
    inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
    outputs = list(module.graph.output_node().args[0])
    steps = [_in_symbols(step, lowering.builder.sizes.formula) for step in steps]
    return Program(module, lowering.boundary.device, inputs, steps, outputs, lowering.fallbacks)


def _in_running_order(lowering: Lowering) -> list[Any]:
    """The regions and PyTorch's steps."""
    steps = lowering.boundary.steps
    wanted = [*(step.reads[0] for step in steps.values() if isinstance(step, Expose)), *lowering.updates.values()]
    regions = regions_of(lowering.builder, dict.fromkeys(wanted))
    givers: dict[str, Any] = {name: region for region in regions for name in region.outputs} | steps
    before = _dependencies(lowering.boundary, regions, givers)
    for copy, stage in lowering.updates.items():
        _overwrite(copy.args[0].name, stage, givers[stage], before)
    named = {node.name: position for node, position in lowering.boundary.positions.items()}
    return in_order(before, {x: x.position if isinstance(x, Region) else named[x.name] for x in before})


def _dependencies(boundary: Boundary, regions: list[Region], givers: Mapping[str, Any]) -> dict[Any, set[Any]]:
    """What each step or region must follow: what it reads, and the steps that give the variables it may use."""
    levels = boundary.builder.levels
    before: dict[Any, set[Any]] = {}
    binders: list[Step] = []
    for step in boundary.steps.values():
        before[step] = {givers[name] for name in step.reads}
        before[step] |= {x for x in binders if levels[x.name] <= levels[step.name]}
        if isinstance(step, Eager) and step.binds:
            binders.append(step)
    for region in regions:
        before[region] = {givers[name] for name in region.sources}
        before[region] |= {x for x in binders if levels[x.name] <= region.stages[0].level}
    for earlier, later in pairwise(boundary.ordered):
        before[later].add(earlier)
    for step in boundary.ordered:
        if nodes.is_mutation(step.node):  # an input changes only after all that reads its old value
            before[step] |= {x for x in regions if not reaches(x, step, before)}
    return before


def _overwrite(buffer: str, stage: str, region: Region, before: dict[Any, set[Any]]) -> None:
    """Let a stage overwrite an input, if all the input's other readers are regions that can run before it."""
    if any(isinstance(x, Step) and buffer in x.reads for x in before):
        return
    readers = {x for x in before if isinstance(x, Region) and x is not region and buffer in x.sources}
    if not any(reaches(reader, region, before) for reader in readers):
        before[region] |= readers
        region.updates[stage] = buffer


def _launch(lowering: Lowering, region: Region) -> Launch:
    builder = lowering.builder
    declared = declare(builder, region.stages, region.outputs, lowering.switches.deterministic, region.updates)
    variables = {var.name: value for var, value in declared.variables.items()}
    hints = {var.name: builder.sizes.hint(value) for var, value in declared.variables.items() if var.kind == "size"}
    reads, origins = [x.buffer for x in declared.inputs], frozenset(x.position for x in region.stages)
    operands = declared.inputs, declared.outputs, declared.updated
    return Launch("", reads, declared.operator, *operands, variables, hints, origins)


def _in_symbols(step: Step, formula: Callable[[Expr], Expr]) -> Step:
    def each(expressions: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return tuple(map(formula, expressions))

    def viewed(view: View) -> View:
        return View(view.buffer, each(view.shape), each(view.strides))

    match step:
        case Launch():
            variables = {name: formula(value) for name, value in step.variables.items()}
            return replace(step, inputs=tuple(map(viewed, step.inputs)), variables=variables)
        case Expose(view=View() as view):
            return replace(step, view=viewed(view))
        case Eager(strides=tuple() as strides):
            return replace(step, strides=each(strides), shape=step.shape and each(step.shape))
        case Size():
            return replace(step, value=formula(step.value))
    return step
