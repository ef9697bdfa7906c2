"""`rfactor` of a loop: split-KV. Each split takes a share of the steps with its own running state; a merge follows.

A split's online sums are relative to its own maximum. The merge rescales them to the maximum over all splits.
"""

from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import arithmetic_type
from tilesched.ir.expr import ONE, ZERO, Expr, Load, cast, ceildiv, const, counter, minimum
from tilesched.ir.program import Axis, Buffer, For, Operation, Program, Statement, assign, operations, transform
from tilesched.ir.rewrite import loads, rewrite_loads
from tilesched.ir.text import listing, unique
from tilesched.schedule.handles import Loop, Refusal, check_count
from tilesched.schedule.online import finite_value, own_element, running_state

ACROSS_BLOCKS = "a reduction is split across blocks, and a later launch combines their results"


def split_steps(program: Program, handle: Loop, count: int) -> tuple[Program, Loop]:
    loop = handle.find(program)
    path = program.path_to(loop)
    inside = [op for op, _ in operations(loop.body)]
    in_nest = [op for op, _ in operations(path[:1])]
    later = in_nest[in_nest.index(inside[-1]) + 1 :]
    check_count("the number of splits", count)
    results = merged_reductions(program, loop, inside, later)
    if count > loop.stop.high:
        raise Refusal(f"{handle.name} has only {loop.stop.high} steps for {count} splits.")

    names = {axis.var.name for op in in_nest for axis in op.axes}
    splits = whole_axis(unique("part", names), ZERO, const(count))
    split = counter(unique(f"{handle.name}_part", program.loops), "loop", count)
    strided, window = _round_robin(loop, split, count), replace(splits, start=split, size=ONE)
    merging = Merging(program, splits)
    copies = [merging.add(op, window) for op in results]
    epilogue = [merging.untiled(op) for op in later]

    program, stateful = merging.program, _stateful(loop, inside)
    for name in stateful:
        buffer = program.by_name[name]
        program = program.with_buffer(replace(buffer, shape=(splits.size, *buffer.shape)))

    def of_split(x: Load) -> Load | None:
        return Load(x.buffer, (splits.var, *x.indices), x.dtype) if x.buffer in stateful else None

    def with_split(node: Statement) -> list[Statement] | None:
        if not isinstance(node, Operation) or node.name not in stateful:
            return None
        return [replace(node.changed(lambda e: rewrite_loads(e, of_split)), axes=(window, *node.axes))]

    around = path[-2].body if path[1:] else (loop,)
    before = around[: around.index(loop)]
    nest: Statement = For((*before, *transform((strided,), with_split), *copies), split, splits.size)
    for outer, inner in reversed(list(zip(path, path[1:], strict=False))):
        nest = replace(outer, body=(*(() if inner is loop else outer.body[: outer.body.index(inner)]), nest))
    return program.replaced(path[0], nest, *merging.stages, *epilogue), Loop(split.name)


def merged_reductions(program: Program, loop: For, inside: list[Operation], later: list[Operation]) -> list[Operation]:
    """The reductions of `loop` that are needed after it. That includes the maximum of any online sum."""
    name, carried = loop.var.name, [op for op in inside if op.is_carried_by(loop)]
    if not carried or loop.kind != "serial":
        raise Refusal(f"{name} is no serial loop over the steps of a reduction.")
    for op in carried:
        steps = [x for x in program.paths[op.name] if op.is_carried_by(x)]
        if program.by_name[op.name].memory == "global" or steps != [loop] or program.paths[op.name][-1] is not loop:
            raise Refusal(f"{op.name} must be on chip, and step through its reduction directly in {name} alone.")
        if program.is_running(op.name) and not running_state(program, op):
            raise Refusal(
                f"{op.name} is read mid-reduction. Call rfactor after online_reduce and before relax_maximum."
            )
    nest = [op for op, _ in operations(program.path_to(loop)[:1]) if op not in later and op not in carried]
    stored = [op for op in nest if program.by_name[op.name].memory == "global" and not _moves_with(op, loop)]
    if kept := [op.name for op in nest if op in stored or _is_read(op, later)]:
        raise Refusal(f"{listing(kept)} is needed after {name}, where only its reductions can be merged.")
    return [op for op in carried if _is_read(op, later) or program.is_running(op.name)]


def _moves_with(op: Operation, loop: For) -> bool:
    """Whether each step writes another piece of the stage, so that it does not matter which block takes the step."""
    return any(loop.var in axis.start.variables for axis in op.spatial)


def _is_read(op: Operation, readers: list[Operation]) -> bool:
    return any(op.name in reader.sources for reader in readers)


def _stateful(loop: For, inside: list[Operation]) -> list[str]:
    """The reductions of `loop`, and what follows from them in it. Each split has its own copy."""
    found = [op.name for op in inside if op.is_carried_by(loop)]
    for name in found:
        found += [op.name for op in inside if name in op.sources and op.name not in found]
    return found


def _round_robin(loop: For, split: Expr, count: int) -> For:
    """The loop over one split's steps. Round-robin keeps the splits balanced at any runtime length."""
    trips = ceildiv(loop.stop - split, count)
    var = counter(loop.var.name, "loop", trips)
    step = minimum(var * count + split, max(loop.var.high, 1))  # the clamp proves that tiles are in bounds
    return For(assign(loop.body, {loop.var: step}), var, trips)


class Merging:
    """Builds the whole-tensor stages that merge the splits."""

    def __init__(self, program: Program, splits: Axis) -> None:
        self.program, self.splits = program, splits
        self.stages: list[Operation] = []
        self.stored: dict[str, str] = {}
        self.merged: dict[str, str] = {}
        self.weights: dict[str, str] = {}

    def buffer(self, choice: str, like: str, *outer: Expr, why: str | None = None) -> str:
        old = self.program.by_name[like]
        new = Buffer(unique(choice, self.program.by_name), (*outer, *old.shape), old.dtype, why=why)
        self.program = self.program.with_buffer(new)
        return new.name

    def whole(self, op: Operation) -> tuple[Axis, ...]:
        extents = zip(op.spatial, self.program.extents(op.name), strict=True)
        return tuple(Axis(axis.var, ZERO, extent, (extent,)) for axis, extent in extents)

    def of_split(self, name: str, x: Load) -> Load:
        return Load(name, (self.splits.var, *x.indices), x.dtype)

    def add(self, op: Operation, window: Axis) -> Operation:
        """Add the stage that merges the splits of `op`. Returns the copy that stores one split's partial result."""
        own = own_element(op, self.program, op.name)
        stored = self.stored[op.name] = self.buffer(f"{op.name}_parts", op.name, self.splits.size, why=ACROSS_BLOCKS)
        term = cast(arithmetic_type(own.dtype), self.of_split(stored, own))
        if op.rescale:
            (factor,) = loads(op.rescale)
            term *= self.of_split(self.weight(factor.buffer), factor)
        merged = self.merged[op.name] = self.buffer(f"{op.name}_merged", op.name)
        self.stages.append(Operation(merged, (*self.whole(op), replace(self.splits, reduced=True)), term, op.combiner))
        return Operation(stored, (window, *op.spatial), self.of_split(op.name, own))

    def rescale_to_merged(self, rescale: str) -> tuple[Operation, Expr]:
        """The maximum behind a rescale factor, and along its axes, the factor from a split's to the overall one."""
        states = (running_state(self.program, self.program.operations[name]) for name in self.merged)
        state = next((state for state in states if state and state.rescale.name == rescale), None)
        if state is None:
            raise Refusal(
                f"the sums of this loop must use its maximum with one exponent scale, which {rescale} does not."
            )
        maximum = state.maximum
        old = self.of_split(self.stored[maximum.name], own_element(maximum, self.program, maximum.name))
        new = finite_value(replace(maximum, name=self.merged[maximum.name]), self.program)
        return maximum, rewrite_loads(state.rescale.value, lambda x: old if x.buffer == state.before.name else new)

    def weight(self, rescale: str) -> str:
        """The stage that holds that factor for each split."""
        if rescale not in self.weights:
            maximum, value = self.rescale_to_merged(rescale)
            self.weights[rescale] = self.buffer(f"{maximum.name}_weight", maximum.name, self.splits.size)
            self.stages.append(Operation(self.weights[rescale], (self.splits, *self.whole(maximum)), value))
        return self.weights[rescale]

    def untiled(self, op: Operation) -> Operation:
        bounds = [e for axis in op.reduced for e in (axis.start, axis.size, *axis.limits)]
        if any(var.kind == "loop" for e in (op.value, *bounds) for var in e.variables):
            raise Refusal(f"{op.name} will follow the merge in a launch of its own, but is tied to its loops.")
        old = self.program.by_name[op.name]
        self.program = self.program.with_buffer(Buffer(old.name, old.shape, old.dtype, why=old.why))
        value = rewrite_loads(op.value, lambda x: Load(self.merged.get(x.buffer, x.buffer), x.indices, x.dtype))
        return Operation(op.name, (*self.whole(op), *op.reduced), value, op.combiner, store=op.store)
