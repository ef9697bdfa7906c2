"""Primitives that set an on-chip buffer's memory, swizzle and pipeline depth."""

from collections.abc import Callable
from dataclasses import replace

from tilesched.arch.formats import format_of
from tilesched.arch.target import Target
from tilesched.ir.expr import as_int
from tilesched.ir.lowered.layout import SWIZZLES
from tilesched.ir.lowered.tmem import TmemLayout, shared_layout
from tilesched.ir.matmul.contraction import kind_of, scaled_contraction
from tilesched.ir.program import Buffer, Memory, Program
from tilesched.ir.storage import allocation
from tilesched.ir.text import listing
from tilesched.schedule.handles import Refusal, Stage, check_count

MOST_STAGES = 32
_MEMORIES: dict[str, Memory] = {"shared": "shared", "tmem": "tmem"}
_MEMORIES |= dict.fromkeys(("register", "registers", "local"), "register")


def on_chip(target: Target, name: object) -> Memory:
    if (memory := _MEMORIES.get(str(name))) is None:
        raise Refusal(f"the memory must be 'shared', 'register' or 'tmem', not {name!r}.")
    if memory == "tmem" and not target.supports("tcgen05"):
        raise Refusal(f"{target} has no TMEM. Use 'register' or 'shared'.")
    return memory


def set_memory(program: Program, target: Target, stages: list[Stage], memory: str) -> tuple[Program, None]:
    for stage in stages:
        buffer, new = stage.buffer(program), on_chip(target, memory)
        if buffer.memory == "global":
            raise Refusal(f"{buffer.name} is a whole tensor. Make tiles of it with compute_at or cache_read first.")
        if buffer.host or any(other.host == buffer.name for other in program.buffers):
            raise Refusal(f"{buffer.name} shares its TMEM with another buffer. Call set_memory before store_in.")
        if new != buffer.memory:
            program = program.with_buffer(Buffer(buffer.name, buffer.shape, buffer.dtype, new))
    return program, None


def store_in(program: Program, stage: Stage, host: Stage) -> tuple[Program, None]:
    guest, owner = (_in(program, x, "tmem") for x in (stage, host))
    if guest is owner or owner.host or any(other.host in (guest.name, owner.name) for other in program.buffers):
        raise Refusal(f"at most two different buffers share TMEM columns, so {guest.name} cannot reuse {owner.name}'s.")
    order = list(program.operations)
    if late := [op.name for op in program.readers(owner.name) if order.index(op.name) >= order.index(guest.name)]:
        raise Refusal(
            f"{listing(late)} still reads {owner.name} when {guest.name} is written. "
            f"Read it first, with cache_read({owner.name!r}, 'register')."
        )
    needed, there = (_in_tmem(program, buffer.name) for buffer in (guest, owner))
    if needed.rows != there.rows or needed.words > there.words:
        raise Refusal(
            f"{guest.name} has {needed.rows} rows of {needed.words} columns, "
            f"and {owner.name} {there.rows} of {there.words}."
        )
    return program.with_buffer(replace(guest, host=owner.name, stages=1)), None


def _in(program: Program, stage: Stage, *memories: Memory) -> Buffer:
    if (buffer := stage.buffer(program)).memory not in memories:
        raise Refusal(
            f"{buffer.name} is in {buffer.memory} memory, not {' or '.join(memories)}. "
            "Give the stage that cache_read or cache_write returned, or use set_memory."
        )
    return buffer


def swizzle(program: Program, stages: list[Stage], width: int | None) -> tuple[Program, None]:
    if (width or 0) not in SWIZZLES or isinstance(width, bool | float):
        raise Refusal(f"a swizzle is None, 32, 64 or 128 bytes, not {width!r}.")
    for stage in stages:
        program = program.with_buffer(replace(_in(program, stage, "shared"), swizzle=width or 0))
    return program, None


def _tile(program: Program, name: str) -> list[int]:
    """The shape of a buffer's tile, with 0 for an extent that is not yet constant."""
    return [as_int(extent) or 0 for extent in allocation(program, name)[1].shape]


def _in_tmem(program: Program, name: str) -> TmemLayout:
    order = -1 if program.operations[name].swapped else 1
    return TmemLayout.of(program.by_name[name], _tile(program, name)[::order], format_of(program, name))


def shared_bytes(program: Program, name: str) -> int:
    """The bytes that all pipeline stages of a shared buffer take in one block."""
    buffer, shape = program.by_name[name], _tile(program, name)
    paired = any(loop.paired for loop in program.paths[name])
    for matmul in map(scaled_contraction, program.readers(name)) if paired else ():
        if matmul and matmul.b.buffer == name:  # each block of a pair holds half
            along = {axis.var for axis in matmul.n}
            shape = [
                n // 2 if n > 1 and i.variables & along else n for n, i in zip(shape, matmul.b.indices, strict=True)
            ]
    return shared_layout(buffer, shape, format_of(program, name)).bytes * buffer.stages


def tmem_columns(program: Program, name: str) -> int:
    """The TMEM columns that all pipeline stages of a buffer take; 0 if it reuses another's."""
    buffer = program.by_name[name]
    return 0 if buffer.host else _in_tmem(program, name).columns * buffer.stages


def _is_held_operand(program: Program, buffer: Buffer) -> bool:
    return buffer.memory == "register" and {kind_of(op) for op in program.readers(buffer.name)} == {"mma"}


def pipeline(program: Program, target: Target, stages: list[Stage], depth: int) -> tuple[Program, None]:
    if check_count("the number of stages", depth) > MOST_STAGES:
        raise Refusal(f"a pipeline has at most {MOST_STAGES} stages, not {depth}.")
    for stage in stages:
        if (buffer := stage.buffer(program)).memory == "register" and stage.operation(program).combiner:
            if depth > 2:
                raise Refusal(f"{buffer.name} is in registers, where an accumulator has 1 or 2 stages, not {depth}.")
        elif not _is_held_operand(program, buffer) and _in(program, stage, "shared", "tmem").host:
            raise Refusal(f"{buffer.name} has the stages of {buffer.host}, whose TMEM it reuses.")
        program = program.with_buffer(replace(buffer, stages=depth))
    names = list(dict.fromkeys(stage.name for stage in stages))
    launches = {loop.var for name in names for loop in program.paths[name][:1]}

    def check(memory: Memory, size: Callable[[Program, str], int], unit: str, capacity: int) -> None:
        here = [b.name for b in program.buffers if b.memory == memory]
        own = [name for name in names if name in here]
        beside = [x for x in here if own and x not in own and any(loop.var in launches for loop in program.paths[x])]
        needed, others = (sum(size(program, name) for name in group) for group in (own, beside))
        if needed + others > capacity:
            fitting = (capacity - others) * depth // max(needed, 1)
            taken = f", of which other buffers take {others:,}" if others else ""
            fewer = f"{fitting} stages, or " if fitting > 0 else ""
            raise Refusal(
                f"{depth} stages of {listing(own)} need {needed:,} {unit}; {target} has {capacity:,}{taken}. "
                f"Use {fewer}a smaller tile; cache_read stages what one "
                "iteration of its readers' innermost loop reads, so split their axes first."
            )

    check("shared", shared_bytes, "bytes of shared memory", target.most_shared_bytes)
    check("tmem", tmem_columns, "columns of TMEM", target.tmem_columns)
    return program, None
