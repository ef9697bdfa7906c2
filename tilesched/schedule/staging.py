"""Primitives that pass data through on-chip memory, and say how it lies there."""

from dataclasses import replace
from typing import Any

from tilesched.arch.target import Target
from tilesched.frontend.stages import whole_axis
from tilesched.ir.contraction import contraction, kind_of
from tilesched.ir.expr import ZERO, Load, as_int, counter
from tilesched.ir.layout import SWIZZLES, SharedLayout
from tilesched.ir.program import Body, Buffer, For, Operation, Program, assign, common_path
from tilesched.ir.regions import written_exactly
from tilesched.ir.rewrite import rewrite_loads
from tilesched.ir.storage import allocation
from tilesched.ir.text import listing, unique
from tilesched.schedule.handles import Loop, Refusal, Stage, check_count
from tilesched.schedule.placement import insert_for, scope_of

MOST_STAGES = 32


def _staging_buffer(program: Program, like: Buffer, memory: Any) -> Buffer:
    if program.is_running(like.name) or program.is_padded(like.name):
        raise Refusal(f"{like.name} is read while it runs, or beyond its edge. Stage it before the loop is rewritten.")
    memory = {"registers": "register", "local": "register"}.get(str(memory), memory)
    if memory not in ("shared", "register"):
        raise Refusal(f"the memory must be 'shared' or 'register', not {memory!r}.")
    return Buffer(unique(f"{like.name}_{memory}", program.by_name), like.shape, like.dtype, memory)


def _axis_names(source: Buffer, reader: Operation) -> list[str]:
    """A copy's axes are called after the reader's that index them."""
    access = next(load for load in reader.reads if load.buffer == source.name)
    names: list[str] = []
    for d, index in enumerate(access.indices):
        used = [axis.var.name for axis in reader.axes if axis.var in index.variables]
        names.append(unique(used[0] if len(used) == 1 else f"i{d}", names))
    return names


def _redirected(op: Operation, source: str, copy: str) -> Operation:
    """The two operands of a matrix product are different tiles even of one tensor, so a copy serves only the first."""
    product = contraction(op) if kind_of(op) == "mma" else None
    spared = product.b if product and product.a.buffer == source else None

    def redirect(load: Load) -> Load | None:
        return Load(copy, load.indices, load.dtype) if load.buffer == source and load is not spared else None

    return replace(op, value=rewrite_loads(op.value, redirect))


def cache_read(
    program: Program, stage: Stage, memory: str, readers: list[Stage] | None, at: Loop | None
) -> tuple[Program, Stage]:
    source = stage.buffer(program)
    buffer = _staging_buffer(program, source, memory)
    ops = [reader.operation(program) for reader in dict.fromkeys(readers)] if readers else program.readers(source.name)
    if not ops:
        raise Refusal(f"nothing reads {source.name}.")
    if strangers := [op.name for op in ops if source.name not in op.sources]:
        raise Refusal(f"{listing(strangers)} does not read {source.name}.")
    names = [op.name for op in ops]
    scope = scope_of(program, at, source.name, names) if at else common_path(program.paths[name] for name in names)
    axes = tuple(
        whole_axis(name, ZERO, extent) for name, extent in zip(_axis_names(source, ops[0]), source.shape, strict=True)
    )
    copy = Operation(buffer.name, axes, Load(source.name, tuple(axis.var for axis in axes), source.dtype))

    for op in ops:
        program = program.replaced(op, _redirected(op, source.name, buffer.name))
    if not program.readers(buffer.name):
        raise Refusal(f"{source.name} only gives extents, which are read where they are needed.")
    return insert_for(program, copy, buffer, names, scope), Stage(buffer.name)


def cache_write(program: Program, stage: Stage, memory: str) -> tuple[Program, Stage]:
    op, result = stage.operation(program), stage.buffer(program)
    buffer, path = _staging_buffer(program, result, memory), program.paths[op.name]
    depth = next((d for d, loop in enumerate(path) if op.is_carried_by(loop)), len(path))
    loops, axes = written_exactly(op, path[depth:])
    value = Load(buffer.name, tuple(axis.var for axis in axes), buffer.dtype)
    copy: Body = (Operation(op.name, axes, value, role=op.role),)
    names = set(program.loops)
    for loop in reversed(loops):
        names.add(name := unique(loop.var.name, names))
        var = counter(name, "loop", loop.stop)
        copy = (For(assign(copy, {loop.var: var}), var, loop.stop),)
    program = program.with_buffer(buffer).replaced(op, producer := replace(op, name=buffer.name))
    last = program.loops[path[depth].var.name] if path[depth:] else producer
    return program.replaced(last, last, *copy), Stage(buffer.name)


def _shared(program: Program, stage: Stage) -> Buffer:
    if (buffer := stage.buffer(program)).memory != "shared":
        raise Refusal(
            f"{buffer.name} is in {buffer.memory} memory, not shared. "
            "Give the stage that cache_read or cache_write returned."
        )
    return buffer


def swizzle(program: Program, stages: list[Stage], width: int | None) -> tuple[Program, None]:
    if (width or 0) not in SWIZZLES or isinstance(width, bool | float):
        raise Refusal(f"a swizzle is None, 32, 64 or 128 bytes, not {width!r}.")
    for stage in stages:
        program = program.with_buffer(replace(_shared(program, stage), swizzle=width or 0))
    return program, None


def shared_bytes(program: Program, name: str) -> int:
    """Of all stages of a shared buffer; 0 while its size is not constant."""
    buffer, shape = program.by_name[name], [as_int(extent) or 0 for extent in allocation(program, name)[1].shape]
    return SharedLayout.of(buffer, shape).bytes * buffer.stages


def pipeline(program: Program, target: Target, stages: list[Stage], depth: int) -> tuple[Program, None]:
    if check_count("the number of stages", depth) > MOST_STAGES:
        raise Refusal(f"a pipeline has at most {MOST_STAGES} stages, not {depth}.")
    for stage in stages:
        program = program.with_buffer(replace(_shared(program, stage), stages=depth))
    names = list(dict.fromkeys(stage.name for stage in stages))
    launches = {loop.var for name in names for loop in program.paths[name][:1]}
    beside = [b.name for b in program.buffers if b.memory == "shared" and b.name not in names]
    others = sum(
        shared_bytes(program, name) for name in beside if any(loop.var in launches for loop in program.paths[name])
    )
    needed = sum(shared_bytes(program, name) for name in names)
    if needed + others > target.shared_bytes:
        fitting = (target.shared_bytes - others) * depth // max(needed, 1)
        raise Refusal(
            f"{depth} stages of {listing(names)} need {needed:,} bytes of shared memory; {target} has "
            f"{target.shared_bytes:,}{f', of which other buffers take {others:,}' * bool(others)}. "
            f"Use {f'{fitting} stages, or ' * (fitting > 0)}a smaller tile; cache_read stages what one "
            "iteration of its readers' innermost loop reads, so split their axes first."
        )
    return program, None
