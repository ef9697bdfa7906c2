"""From a lowered graph to a program: declare its regions, order all steps, and choose which inputs to overwrite."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch.fx import GraphModule

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.graph.declare import declare
from tilesched.autotune.backend.graph.regions import Region, in_order, reaches, regions_of
from tilesched.autotune.backend.graph.views import View
from tilesched.autotune.backend.lowering import Lowering
from tilesched.autotune.backend.program import CopyBack, Eager, Expose, Launch, Program, Size, Step
from tilesched.ir.expr import Expr


def program_of(module: GraphModule, switches: Switches, refused: Mapping[int, str]) -> Program:
    lowering = Lowering(module, switches, refused)
    builder, steps = lowering.builder, lowering.steps
    wanted = [*(step.reads[0] for step in steps.values() if isinstance(step, Expose)), *lowering.updates.values()]
    regions = regions_of(builder, dict.fromkeys(wanted))
    givers: dict[str, Any] = {name: region for region in regions for name in region.outputs} | steps
    before = _dependencies(lowering, regions, givers)
    for copy, stage in lowering.updates.items():
        _overwrite(copy.args[0].name, stage, givers[stage], before)
    named = {node.name: position for node, position in lowering.positions.items()}
    positions = {step: step.position if isinstance(step, Region) else named[step.name] for step in before}
    ordered = [_launch(lowering, x) if isinstance(x, Region) else x for x in in_order(before, positions)]
    updated = {stage for step in ordered if isinstance(step, Launch) for stage in step.updated}
    copies = [
        Expose(copy.name, [copy.args[0].name], None)
        if stage in updated
        else CopyBack(copy.name, [copy.args[0].name, stage])
        for copy, stage in lowering.updates.items()
    ]
    inputs = [node.name for node in module.graph.find_nodes(op="placeholder")]
    outputs = list(module.graph.output_node().args[0])
    in_symbols = [_in_symbols(step, builder.sizes.formula) for step in (*ordered, *copies)]
    return Program(module, lowering.device, inputs, in_symbols, outputs, lowering.fallbacks)


def _dependencies(lowering: Lowering, regions: list[Region], givers: Mapping[str, Any]) -> dict[Any, set[Any]]:
    steps, levels = lowering.steps.values(), lowering.levels
    binders = [step for step in steps if isinstance(step, Eager) and step.binds]
    before: dict[Any, set[Any]] = {}
    for region in regions:
        level = region.stages[0].level
        before[region] = {*map(givers.__getitem__, region.sources), *(x for x in binders if levels[x.name] <= level)}
    seen: list[Step] = []
    for step in steps:
        before[step] = {
            *(givers[name] for name in step.reads if name in givers),
            *(x for x in seen if levels[x.name] <= levels[step.name]),
        }
        seen += [step] if step in binders else []
    for earlier, later in zip(lowering.ordered, lowering.ordered[1:], strict=False):
        before[later].add(earlier)
    mutations = [step for step in lowering.ordered if nodes.is_mutation(step.node)]
    for step in mutations:  # an input changes only after all that reads its old value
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
    return Launch(
        "", reads, declared.operator, declared.inputs, declared.outputs, declared.updated, variables, hints, origins
    )


def _in_symbols(step: Step, formula: Any) -> Step:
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
            return replace(step, strides=each(strides))
        case Size():
            return replace(step, value=formula(step.value))
    return step
