"""Primitives that pass data through a copy."""

from dataclasses import replace

from tilesched.arch.target import Target
from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import is_packed, size_of
from tilesched.ir.expr import ZERO, Load, at_most, ceildiv, counter
from tilesched.ir.matmul.contraction import contraction, kind_of
from tilesched.ir.program import Body, Buffer, For, Memory, Operation, Program, assign, common_path, operations
from tilesched.ir.regions import written_exactly
from tilesched.ir.rewrite import loads, rewrite_loads
from tilesched.ir.text import listing, unique
from tilesched.schedule.handles import Loop, Refusal, Stage
from tilesched.schedule.memories import on_chip
from tilesched.schedule.placement import insert_for, scope_of

_ROW_ALIGNMENT = 128  # bytes: a line of the cache


def _staging_buffer(program: Program, like: Buffer, memory: Memory, readers: list[Operation]) -> Buffer:
    if program.is_running(like.name, readers) or program.is_padded(like.name):
        raise Refusal(f"{like.name} is read mid-reduction, or beyond its edge. Stage it before the loop is rewritten.")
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
    """`op` reading `copy` for `source`. If `source` is both operands of a matmul, only A is redirected."""
    matmul = contraction(op) if kind_of(op) == "mma" else None
    spared = matmul.b if matmul and matmul.a.buffer == source else None

    def redirect(load: Load) -> Load | None:
        return Load(copy, load.indices, load.dtype) if load.buffer == source and load is not spared else None

    return replace(
        op, value=rewrite_loads(op.value, redirect), rescale=op.rescale and rewrite_loads(op.rescale, redirect)
    )


def _readers(program: Program, source: Buffer, chosen: list[Stage] | None) -> list[Operation]:
    return [reader.operation(program) for reader in dict.fromkeys(chosen)] if chosen else program.readers(source.name)


def cache_read(
    program: Program, target: Target, stage: Stage, memory: str, readers: list[Stage] | None, at: Loop | None
) -> tuple[Program, Stage]:
    source = stage.buffer(program)
    ops = _readers(program, source, readers)
    buffer = _staging_buffer(program, source, on_chip(target, memory), ops)
    if not ops:
        raise Refusal(f"nothing reads {source.name}. To stage a result, use cache_write.")
    if non_readers := [op.name for op in ops if source.name not in op.sources]:
        actual = [op.name for op in program.readers(source.name)]
        raise Refusal(
            f"{listing(non_readers)} does not read {source.name}. Its readers are: {', '.join(actual) or 'none'}."
        )
    names = [op.name for op in ops]
    scope = scope_of(program, at, source.name, names) if at else common_path(program.paths[name] for name in names)
    if any(op.rescale and source.name in (x.buffer for x in loads(op.rescale)) for op in ops):
        scope = scope[: len(program.paths[source.name])]  # the rescale runs once, where its factor is computed
    axes = tuple(
        whole_axis(name, ZERO, extent) for name, extent in zip(_axis_names(source, ops[0]), source.shape, strict=True)
    )
    copy = Operation(buffer.name, axes, Load(source.name, tuple(axis.var for axis in axes), source.dtype))

    for op in ops:
        program = program.replaced(op, _redirected(op, source.name, buffer.name))
    if not program.readers(buffer.name):
        raise Refusal(f"{source.name} only gives extents, which are read where they are needed.")
    program = insert_for(program, copy, buffer, names, scope)
    if (source.memory, buffer.memory) == ("register", "shared"):
        program = _after_its_source(program, buffer.name)
    return program, Stage(buffer.name)


def _after_its_source(program: Program, name: str) -> Program:
    """Move a register-to-shared copy right after its source, so that its consumer role can start early."""
    copy, path = program.operations[name], program.paths[name]
    body = path[-1].body if path else program.body
    earlier = [n for n in body[: body.index(copy)] if any(op.name in copy.sources for op, _ in operations([n]))]
    return program.replaced(copy).replaced(earlier[-1], earlier[-1], copy) if earlier else program


def repack(
    program: Program, stage: Stage, readers: list[Stage] | None, order: tuple[int, ...] | None
) -> tuple[Program, Stage]:
    source = stage.buffer(program)
    ops = _readers(program, source, readers)
    dimensions = tuple(range(len(source.shape)))
    if source.memory != "global" or not source.shape or is_packed(source.dtype):
        raise Refusal(f"only a whole tensor of whole bytes can be repacked, and {source} is none.")
    order = dimensions if order is None else order
    if not isinstance(order, tuple) or sorted(map(repr, order)) != sorted(map(repr, dimensions)):
        raise Refusal(f"the order must name each of the {len(dimensions)} dimensions of {source.name} once, from 0.")
    if not ops or any(source.name not in (x.buffer for x in loads(op.value)) or program.paths[op.name] for op in ops):
        raise Refusal(f"the readers must read {source.name}, and be in no loop yet.")

    *outer, last = (source.shape[d] for d in order)
    step = _ROW_ALIGNMENT // size_of(source.dtype)
    name = unique(f"{source.name}_packed", program.by_name)
    why = f"the tensor cores cannot be fed from {source.name} as it lies in memory"
    buffer = Buffer(name, (*outer, ceildiv(last, step) * step), source.dtype, why=why)
    first = next(node for node in program.body if node in ops)
    earlier = (op for op in program.body[: program.body.index(first)] if isinstance(op, Operation))
    if known := next((op for op in earlier if _is_copy(program, op, source, order, buffer)), None):
        buffer = program.by_name[known.name]
    else:
        copy = _copy_in_order(source, _axis_names(source, ops[0]), order, buffer)
        program = program.with_buffer(buffer).replaced(first, copy, first)

    def redirect(x: Load) -> Load | None:
        return Load(buffer.name, tuple(x.indices[d] for d in order), x.dtype) if x.buffer == source.name else None

    for op in ops:
        program = program.replaced(op, replace(op, value=rewrite_loads(op.value, redirect)))
    return program, Stage(buffer.name)


def _copy_in_order(source: Buffer, names: list[str], order: tuple[int, ...], buffer: Buffer) -> Operation:
    axes = [whole_axis(name, ZERO, extent) for name, extent in zip(names, source.shape, strict=True)]
    *outer, last = (axes[d] for d in order)
    if not at_most(last.size, buffer.shape[-1]):  # always true, but not provable for a symbolic row length
        last = replace(last, limits=(*last.limits, buffer.shape[-1]))
    return Operation(buffer.name, (*outer, last), Load(source.name, tuple(axis.var for axis in axes), source.dtype))


def _is_copy(program: Program, op: Operation, source: Buffer, order: tuple[int, ...], like: Buffer) -> bool:
    """Whether `op` has all of `source` in `order` already, in a buffer such as `like`."""
    if op.combiner or op.store or not isinstance(op.value, Load) or op.value.buffer != source.name:
        return False
    wanted = [(op.value.indices[d], source.shape[d]) for d in order]
    return (
        replace(program.by_name[op.name], why=like.why) == replace(like, name=op.name)
        and [(x.var, x.size) for x in op.axes] == wanted
    )


def cache_write(program: Program, target: Target, stage: Stage, memory: str) -> tuple[Program, Stage]:
    op, result = stage.operation(program), stage.buffer(program)
    buffer = _staging_buffer(program, result, on_chip(target, memory), program.readers(op.name))
    buffer = replace(buffer, shape=program.extents(op.name))
    path = program.paths[op.name]
    depth = next((d for d, loop in enumerate(path) if op.is_carried_by(loop)), len(path))
    loops, axes = written_exactly(op, path[depth:])
    value = Load(buffer.name, tuple(axis.var for axis in axes), buffer.dtype)
    copy: Body = (Operation(op.name, axes, value, role=op.role, store=op.store),)
    names = set(program.loops)
    for loop in reversed(loops):
        names.add(name := unique(loop.var.name, names))
        var = counter(name, "loop", loop.stop)
        copy = (For(assign(copy, {loop.var: var}), var, loop.stop),)
    program = program.with_buffer(buffer).replaced(op, producer := replace(op, name=buffer.name, store=None))
    last = program.loops[path[depth].var.name] if path[depth:] else producer
    return program.replaced(last, last, *copy), Stage(buffer.name)
