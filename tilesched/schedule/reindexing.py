"""Primitives that change a matmul's axes before tiling: `gather` (paged KV) and `pack` (GQA head packing)."""

from dataclasses import replace
from typing import TypeVar

from tilesched.frontend.stages import whole_axis
from tilesched.ir import program as ir
from tilesched.ir.expr import ONE, ZERO, Expr, Load, Var, as_int, const, divides
from tilesched.ir.program import Buffer, Operation, Program
from tilesched.ir.regions import launch_extent
from tilesched.ir.rewrite import loads, rewrite_loads, substitute
from tilesched.ir.scans.folds import scan_of
from tilesched.ir.text import show, unique
from tilesched.schedule.handles import Refusal, Stage, StageAxis, check_count
from tilesched.schedule.segments import by_group

T = TypeVar("T")


def unplaced(program: Program, op: Operation) -> Operation:
    if program.paths[op.name] or program.by_name[op.name].memory != "global":
        raise Refusal(f"{op.name} is already in a loop or on chip. Change its axes before placing it.")
    return op


def gather(program: Program, stage: Stage, reader: Stage, place: int | None = None) -> tuple[Program, Stage]:
    source, op = stage.buffer(program), unplaced(program, reader.operation(program))
    accesses = [x for x in loads(op.value) if x.buffer == source.name]
    if len(accesses) != 1 if place is None else place not in range(len(accesses)):
        raise Refusal(
            f"{op.name} must read {source.name} in one place, and does in {len(accesses)}. Say which, from 0."
        )
    read = accesses[place or 0]
    access, groups = by_group(program, op, read)

    def dimensions(axis: ir.Axis) -> list[int]:
        return [d for d, index in enumerate(access.indices) if axis.var in index.variables]

    used = sorted(filter(dimensions, (*groups, *op.axes)), key=lambda axis: dimensions(axis)[-1])
    axes, fixed = [], {axis.var for axis in op.axes if as_int(axis.size)}
    for axis in used:
        d, *more = dimensions(axis)
        extent = source.shape[d] if access.indices[d] is axis.var and not more else launch_extent(program, op, axis)
        if extent is None and loads(axis.start):  # a run of a table's entries
            extent = next((program.by_name[x.buffer].shape[0] for x in loads(access) if x.indices == (axis.var,)), None)
        if extent is None and axis.start is ZERO and not loads(axis.size) and axis.size.variables <= fixed:
            extent = const(axis.size.high)
        if extent is None and axis.reduced and (scan := scan_of(op)):
            extent = scan.count
        if extent is None:
            raise Refusal(f"no bound on {axis.var.name} is known at the launch.")
        axes.append(whole_axis(axis.var.name, ZERO, extent))
    value = substitute(access, {old.var: new.var for old, new in zip(used, axes, strict=True)})
    copy = Operation(unique(f"{source.name}_gathered", program.by_name), tuple(axes), value)
    earlier = program.body[: program.body.index(op)]
    if known := next((node for node in earlier if isinstance(node, Operation) and is_alike(node, copy)), None):
        copy = known
    else:
        buffer = Buffer(copy.name, tuple(axis.size for axis in axes), source.dtype)
        program = program.with_buffer(buffer).replaced(op, copy, op)
    gathered = Load(copy.name, tuple(groups.get(axis, axis.var) for axis in used), source.dtype)
    value = rewrite_loads(op.value, lambda x: gathered if x is read else None)
    return program.replaced(op, replace(op, value=value)), Stage(copy.name)


def is_alike(op: Operation, copy: Operation) -> bool:
    """Whether `op` computes the same as `copy`, up to the names of their axes."""
    ours, theirs = ((x.combiner, [(axis.start, axis.size, axis.reduced) for axis in x.axes]) for x in (op, copy))
    if ours != theirs or op.store != copy.store:
        return False
    return substitute(op.value, {a.var: b.var for a, b in zip(op.axes, copy.axes, strict=True)}) is copy.value


Dimensions = tuple[int, int | None]
"""A packed stage's dimensions: the one cut into groups, and the one their members join (None for a new one)."""


def pack(program: Program, handle: StageAxis, group: int, into: StageAxis | None = None) -> tuple[Program, None]:
    first = unplaced(program, handle.stage.operation(program))
    for axis in (handle, into) if into else (handle,):
        if axis.stage != handle.stage or axis.position >= len(first.spatial) or handle == into:
            raise Refusal(f"give different axes of one stage's result; {axis.name} of {axis.stage.name} is not one.")
    if not divides(check_count("the group", group), size := first.axes[handle.position].size):
        raise Refusal(f"groups of {group} do not divide the {show(size)} of {handle.name}.")
    packing = _Packing(program, group)
    for op in program.operations.values():
        if op is first:
            packing.change(op, (handle.position, into.position if into else None))
        elif not packing.dimensions.keys().isdisjoint(op.sources):
            packing.change(unplaced(program, op), packing.followed(op))
    program = packing.program
    last = [op for op in packing.copies if not program.readers(op.name)]  # so that the packed stages can share loops
    return replace(program, body=(*(node for node in program.body if node not in last), *last)), None


class _Packing:
    def __init__(self, program: Program, group: int) -> None:
        self.program, self.original, self.group = program, program, group
        self.dimensions: dict[str, Dimensions] = {}
        self.copies: list[Operation] = []

    def followed(self, op: Operation) -> Dimensions | None:
        """The dimensions of `op` that go with the packed ones of all that it reads, if any do."""
        if op.store:
            return None
        positions: dict[Expr, int] = {axis.var: n for n, axis in enumerate(op.spatial)}
        found = set()
        for x in (x for x in op.reads if x.buffer in self.dimensions):
            shape, theirs = self.original.by_name[x.buffer].shape, self.dimensions[x.buffer]
            own = [positions.get(x.indices[d]) for d in theirs if d is not None]
            if len(set(own)) < len(own) or any(
                n is None or op.axes[n].size is not shape[d or 0] for n, d in zip(own, theirs, strict=False)
            ):
                return None
            found.add((own[0] or 0, own[1] if own[1:] else None))
        return found.pop() if len(found) == 1 else None

    def element(self, x: Load, dimensions: Dimensions, known: tuple[Var, Var] | None = None) -> Load:
        """Where the element `x` is, once its stage is packed."""
        grouped, joined = dimensions
        member, row = x.indices[grouped], ZERO if joined is None else x.indices[joined]
        new = known or (member // self.group, row * self.group + member % self.group)
        return Load(x.buffer, _rearranged(x.indices, dimensions, *new), x.dtype)

    def change(self, op: Operation, dimensions: Dimensions | None) -> None:
        def reading(known: tuple[Var, Var] | None) -> Operation:
            def redirect(x: Load) -> Load | None:
                return self.element(x, self.dimensions[x.buffer], known) if x.buffer in self.dimensions else None

            return op.changed(lambda e: rewrite_loads(e, redirect))

        if dimensions is None:
            self.program = self.program.replaced(op, reading(None))
            return
        grouped, joined = (None if d is None else op.axes[d] for d in dimensions)
        assert grouped
        names = [axis.var.name for axis in op.axes]
        groups = whole_axis(unique(f"{grouped.var.name}_group", names), ZERO, grouped.size // self.group)
        rows = whole_axis(unique("row", names), ZERO, (joined.size if joined else ONE) * self.group)
        values = {grouped.var: groups.var * self.group + rows.var % self.group}
        values |= {joined.var: rows.var // self.group} if joined else {}
        new = reading((groups.var, rows.var)).changed(lambda e: substitute(e, values))
        new = replace(new, axes=_rearranged(new.axes, dimensions, groups, rows))
        buffer, stages = self.program.by_name[op.name], list[Operation]()
        if self.program.is_output(op.name):
            new = replace(new, name=unique(f"{op.name}_packed", self.program.by_name))
            own = Load(new.name, tuple(axis.var for axis in op.spatial), buffer.dtype)
            self.copies += (stages := [Operation(op.name, op.spatial, self.element(own, dimensions))])
        else:
            self.dimensions[op.name] = dimensions
        buffer = replace(buffer, name=new.name, shape=tuple(axis.size for axis in new.spatial))
        self.program = self.program.with_buffer(buffer).replaced(op, new, *stages)


def _rearranged(items: tuple[T, ...], dimensions: Dimensions, group: T, row: T) -> tuple[T, ...]:
    grouped, joined = dimensions
    result = [group if d == grouped else row if d == joined else item for d, item in enumerate(items)]
    if joined is None:
        result.insert(grouped + 1, row)
    return tuple(result)
