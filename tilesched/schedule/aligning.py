"""Primitives that let a stage share a kernel with a producer that it reads through a reshape or a gather."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import arithmetic_type, is_float
from tilesched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Load,
    Var,
    all_of,
    as_int,
    cast,
    const,
    divides,
    equal,
    product,
    select,
)
from tilesched.ir.indexing import Inverse, invert, local_block, recombined
from tilesched.ir.program import Axis, Buffer, Operation, Program, Store
from tilesched.ir.ranges import certain_reads
from tilesched.ir.rewrite import loads, replaced, rewrite_loads, substitute
from tilesched.ir.scans.folds import scan_of
from tilesched.ir.text import show, unique
from tilesched.schedule.handles import Refusal, Stage, StageAxis, check_count
from tilesched.schedule.reindexing import T, unplaced


def align(program: Program, stage: Stage, source: Stage) -> tuple[Program, None]:
    op, shape = unplaced(program, stage.operation(program)), source.buffer(program).shape
    if op.combiner or (op.store and not op.is_partial):
        raise Refusal(f"{op.name} is a reduction, or is stored through an index already.")
    accesses = [x for x in dict.fromkeys((*certain_reads(op.value), *op.reads)) if x.buffer == source.name]
    if not accesses:
        raise Refusal(f"{op.name} does not read {source.name}.")
    writer = program.operations.get(source.name)
    names = (
        [x.var.name for x in writer.spatial] if writer and not writer.store else [f"i{d}" for d in range(len(shape))]
    )
    dimensions = list(zip(names, shape, strict=True))
    inverses = (invert({axis.var: axis.size for axis in op.axes}, access, dimensions) for access in accesses)
    options = [_in_new_axes(program, op, source.name, inverse) for inverse in inverses if inverse]
    if not options:
        raise Refusal(f"{op.name} reads {show(accesses[0])}, which is no reshape, slice or transpose of its axes.")
    return program.replaced(op, min(options, key=lambda option: option[1])[0]), None


def _in_new_axes(program: Program, op: Operation, source: str, inverse: Inverse) -> tuple[Operation, int]:
    """The operation, and how many of its indices into other stages are neither an axis nor a local permutation."""
    value, strays = recombined(substitute(op.value, inverse.values)), 0

    def within_blocks(access: Load) -> Load | None:
        """Show `compute_at` that the tile holds the element. A guard that ensures it would not."""
        nonlocal strays
        indices = list(access.indices)
        for d, index in enumerate(indices if access.buffer in program.operations else ()):
            extent = program.by_name[access.buffer].shape[d]
            var = next((x for x in index.variables if inverse.extents.get(x) is extent), None)
            if extent is ONE and index is ZERO and access.buffer == source:  # the stages then share that axis too
                indices[d] = inverse.dimensions[d]
            elif index is not var and var and (n := local_block(value, access, d, var, extent, inverse.condition)):
                indices[d] = var // n * n + index % n if n > 1 else var
            else:
                strays += index is not var
        return Load(access.buffer, tuple(indices), access.dtype)

    axes = tuple(whole_axis(var.name, ZERO, extent) for var, extent in inverse.extents.items())
    store = Store(tuple(inverse.values[axis.var] for axis in op.axes), inverse.condition, tuple(x.size for x in axes))
    if op.store:
        own = op.store.changed(lambda e: recombined(substitute(e, inverse.values)))
        store = replace(own, when=all_of([store.when, own.when]), extents=store.extents)
    is_direct = store == Store(tuple(axis.var for axis in axes), TRUE, program.by_name[op.name].shape)
    return replace(op, axes=axes, value=rewrite_loads(value, within_blocks), store=None if is_direct else store), strays


def unflatten(program: Program, handle: StageAxis, factor: int) -> tuple[Program, Stage]:
    op, d = unplaced(program, handle.stage.operation(program)), handle.position
    if d >= len(op.spatial) or op.store:
        raise Refusal(f"{handle.name} is no dimension of {op.name}.")
    if not divides(check_count("the factor", factor), (axis := op.axes[d]).size):
        raise Refusal(f"{factor} does not divide the {show(axis.size)} of {handle.name}.")
    outer = whole_axis(unique(f"{handle.name}_outer", [x.var.name for x in op.axes]), ZERO, axis.size // factor)
    inner = whole_axis(handle.name, ZERO, const(factor))
    new = op.changed(lambda e: substitute(e, {axis.var: outer.var * factor + inner.var}))
    new = replace(new, axes=(*new.axes[:d], outer, inner, *new.axes[d + 1 :]))
    return reshaped(
        program, op, new, "unflattened", lambda at: (*at[:d], at[d] // factor, at[d] % factor, *at[d + 1 :])
    )


def flatten(program: Program, handles: list[StageAxis]) -> tuple[Program, Stage]:
    positions = [handle.position for handle in handles]
    if len({handle.stage for handle in handles}) != 1 or not 1 < len(set(positions)) == len(positions):
        raise Refusal("give two or more different axes of one stage.")
    op = unplaced(program, handles[0].stage.operation(program))
    axes = [op.axes[n] for n in positions]
    if op.store or len({axis.reduced for axis in axes}) > 1:
        raise Refusal(f"the axes must all be dimensions of {op.name}, or all be reduced.")
    ranges = [e for axis in op.axes for e in (axis.start, axis.size)]
    is_fixed = all(
        x.start is ZERO and not loads(x.size) and x.size.variables <= set(program.signature.variables) for x in axes
    )
    if not (is_fixed and all(as_int(x.size) for x in axes[1:])) or any(
        x.var in e.variables for x in axes for e in ranges
    ):
        raise Refusal("the axes must start at 0 and bound no others, and all but the first need a constant extent.")
    steps = [product(axis.size for axis in axes[n + 1 :]) for n in range(len(axes))]
    name = unique("_".join(axis.var.name for axis in axes), [axis.var.name for axis in op.axes])
    joined = whole_axis(name, ZERO, axes[0].size * steps[0], reduced=axes[0].reduced)
    digits: dict[Var, Expr] = {axes[0].var: joined.var}
    for axis in reversed(axes[1:]):
        rest = digits[axes[0].var]
        digits |= {axis.var: rest % axis.size, axes[0].var: rest // axis.size}
    new = op.changed(lambda e: recombined(substitute(e, digits)))

    def rearranged(items: Sequence[T], item: T) -> tuple[T, ...]:
        return tuple(
            item if n == min(positions) else x for n, x in enumerate(items) if n == min(positions) or n not in positions
        )

    new = replace(new, axes=rearranged(new.axes, joined))
    if joined.reduced:
        return program.replaced(op, new), Stage(op.name)

    def place(at: tuple[Expr, ...]) -> tuple[Expr, ...]:
        return rearranged(
            at, recombined(sum((at[n] * step for n, step in zip(positions, steps, strict=True)), ZERO + 0))
        )

    for reader in program.readers(op.name):
        for x in (x for x in reader.reads if x.buffer == op.name and any(loads(x.indices[n]) for n in positions)):
            raise Refusal(f"{reader.name} reads {show(x)}, whose index from a tensor could reach into the next row.")
    return reshaped(program, op, new, "flattened", place)


def permute(program: Program, stage: Stage, order: Sequence[int]) -> tuple[Program, Stage]:
    op = unplaced(program, stage.operation(program))
    rank = len(op.spatial)
    if not isinstance(order, list | tuple) or sorted(map(repr, order)) != sorted(map(repr, range(rank))):
        raise Refusal(f"the order must list each of the {rank} dimensions of {op.name} once, from 0; got {order!r}.")
    if op.store or scan_of(op):
        raise Refusal(f"{op.name} is a scan, or is stored through an index.")
    new = replace(op, axes=(*(op.spatial[d] for d in order), *op.reduced))
    return reshaped(program, op, new, "permuted", lambda at: tuple(at[d] for d in order))


def reshaped(
    program: Program, op: Operation, new: Operation, suffix: str, place: Callable[[tuple[Expr, ...]], tuple[Expr, ...]]
) -> tuple[Program, Stage]:
    """Replace a stage by one with other dimensions, in which `place` finds each element."""
    buffer = program.by_name[op.name]
    name = unique(f"{op.name}_{suffix}", program.by_name) if program.is_output(op.name) else op.name

    def element(x: Load) -> Load | None:
        return Load(name, place(x.indices), x.dtype) if x.buffer == op.name else None

    for reader in program.readers(op.name):
        reader = unplaced(program, reader)
        program = program.replaced(reader, reader.changed(lambda e: rewrite_loads(e, element)))
    own = element(Load(op.name, tuple(x.var for x in op.spatial), buffer.dtype))
    copies = [Operation(op.name, op.spatial, own)] if own and name != op.name else []
    program = program.with_buffer(replace(buffer, name=name, shape=tuple(x.size for x in new.spatial)))
    return program.replaced(op, replace(new, name=name), *copies), Stage(name)


def mask_gather(program: Program, stage: Stage, reader: Stage) -> tuple[Program, Stage]:
    source, op = stage.buffer(program), unplaced(program, reader.operation(program))
    access = next((x for x in loads(op.value) if x.buffer == source.name and loads(*x.indices)), None)
    looked_up = [d for d, index in enumerate(access.indices) if loads(index)] if access else []
    if access is None or len(looked_up) > 1 or not is_float(source.dtype):
        raise Refusal(f"{op.name} must read a float from {source.name} with one index that comes from a tensor.")
    (d,), used = looked_up, [axis for axis in op.axes if axis.var in access.variables]
    if any(axis.start is not ZERO or loads(axis.size) for axis in used):
        raise Refusal(f"the axes with which {op.name} reads {show(access)} must have fixed ranges from 0.")
    axes = [whole_axis(axis.var.name, ZERO, axis.size) for axis in used]
    along = whole_axis(unique("candidate", [axis.var.name for axis in axes]), ZERO, source.shape[d], reduced=True)
    renamed: dict[Var, Expr] = {old.var: new.var for old, new in zip(used, axes, strict=True)}
    indices = [substitute(index, renamed) for index in access.indices]
    dtype = arithmetic_type(source.dtype)
    term = cast(dtype, Load(source.name, (*indices[:d], along.var, *indices[d + 1 :]), source.dtype))
    buffer = Buffer(unique(f"{source.name}_picked", program.by_name), tuple(axis.size for axis in axes), dtype)
    total = Operation(buffer.name, (*axes, along), select(equal(along.var, indices[d]), term, const(0, dtype)), "add")
    picked = cast(source.dtype, Load(buffer.name, tuple(axis.var for axis in used), dtype))
    new = op.changed(lambda e: rewrite_loads(e, lambda x: picked if x is access else None))
    return program.with_buffer(buffer).replaced(op, total, new), Stage(buffer.name)


def recompute(program: Program, stage: Stage, reader: Stage) -> tuple[Program, tuple[Stage, ...]]:
    source, op = (unplaced(program, x.operation(program)) for x in (stage, reader))
    accesses, certain = [x for x in op.reads if x.buffer == source.name], set(certain_reads(op.value))
    if not accesses or source.store:
        raise Refusal(f"{op.name} does not read {source.name}, or that is stored through an index.")
    copies: dict[Load, Load] = {}
    for access in accesses:
        used = [axis for index in access.indices for axis in op.axes if axis.var in index.variables]
        used = list(dict.fromkeys(used))
        if access not in certain or loads(*access.indices) or any(x.start is not ZERO or loads(x.size) for x in used):
            raise Refusal(f"{op.name} must read {show(access)} unconditionally, over fixed ranges from 0.")
        taken = [axis.var.name for axis in source.reduced]
        axes: list[Axis] = []
        for axis in used:
            axes.append(whole_axis(unique(axis.var.name, [*taken, *(x.var.name for x in axes)]), ZERO, axis.size))
        renamed: dict[Var, Expr] = {old.var: new.var for old, new in zip(used, axes, strict=True)}
        at = {axis.var: substitute(index, renamed) for axis, index in zip(source.spatial, access.indices, strict=True)}
        copy = source.changed(partial(substitute, values=at))
        copy = replace(copy, name=unique(source.name, program.by_name), axes=(*axes, *copy.reduced))
        buffer = replace(program.by_name[source.name], name=copy.name, shape=tuple(x.size for x in axes), why=None)
        program = program.with_buffer(buffer).replaced(op, copy, op)
        copies[access] = Load(copy.name, tuple(axis.var for axis in used), access.dtype)
    program = program.replaced(op, op.changed(lambda e: replaced(e, dict(copies.items()))))
    if not (program.readers(source.name) or program.is_output(source.name)):
        buffers = tuple(buffer for buffer in program.buffers if buffer.name != source.name)
        program = replace(program.replaced(source), buffers=buffers)
    return program, tuple(Stage(copy.buffer) for copy in copies.values())
