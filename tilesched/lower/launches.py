"""Cut a program into launches, and give every operation a role."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import groupby
from typing import TypeVar

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.look_back import LOOK_BACK, publishes
from tilesched.arch.formats import formats_of
from tilesched.arch.signals import NAMED_BARRIERS
from tilesched.arch.site import Storage
from tilesched.arch.target import BLOCK_WARPS, WARPGROUP, Target
from tilesched.errors import ScheduleError
from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import is_tuple
from tilesched.ir.expr import ONE, ZERO, Expr, Var, cast, const
from tilesched.ir.program import (
    Alloc,
    Body,
    Buffer,
    For,
    Operation,
    Program,
    Role,
    Statement,
    descend,
    identity,
    operations,
    transform,
)
from tilesched.ir.reducer import Combiner
from tilesched.ir.storage import place
from tilesched.ir.text import listing, unique
from tilesched.lower.horizontal import fuse_horizontally
from tilesched.lower.scan_loops import scan_unit
from tilesched.lower.unit import Unit, blaming
from tilesched.schedule.grid import bind
from tilesched.schedule.handles import Stage, StageAxis
from tilesched.schedule.loops import split

T = TypeVar("T")
_FILLED = 2048  # elements for each block
_COUNTS_TILES = "it counts the tiles that blocks have taken"


def split_launches(program: Program, target: Target, name: str) -> list[Unit]:
    """Each top-level statement is a launch, together with those that it shares on-chip buffers with."""
    for buffer in (buffer for buffer in program.in_tmem if is_tuple(buffer.dtype)):
        raise ScheduleError(f"build: {buffer.name} holds tuples, which TMEM cannot. Use registers or shared memory.")
    for op in program.operations.values():
        with blaming(op):
            instruction_of(op).accepts(op, program)
    bodies = launch_bodies(program, place(program))
    units: list[Unit] = []
    for body in bodies:
        if isinstance(loop := body[0], For) and loop.kind == "launch":
            inner = [x for x in loop.body if not (isinstance(x, Alloc) and program.by_name[x.name].memory == "global")]
            units += _fills(program, target, name, body, True)
            repeated = (
                unit for own in launch_bodies(program, inner) for unit in _units(program, target, name, own, True)
            )
            units += [replace(unit, chunk=loop.var) for unit in repeated]
        elif isinstance(loop, For) and loop.kind == "scan":
            units.append(scan_unit(program, target, f"{name}_{loop.var.name}", loop))
        else:
            units += _units(program, target, name, body, len(bodies) > 1)
    return fuse_horizontally(units, program.signature)


def in_launch_order(units: list[Unit], parts: list[T], bind: Callable[[T, dict[Var, Expr]], T]) -> list[T]:
    """`parts`, one for each unit, with those of a loop of launches repeated. `bind` gives one its chunk's number."""
    found: list[T] = []
    for number, pairs in groupby(zip(units, parts, strict=True), lambda pair: pair[0].chunk):
        own = [part for _, part in pairs]
        found += [bind(x, {number: const(n)}) for n in range(number.high + 1) for x in own] if number else own
    return found


def launch_bodies(program: Program, statements: Iterable[Statement]) -> list[list[Statement]]:
    """Top-level statements, with their allocations placed, in runs that share on-chip buffers."""
    bodies: list[list[Statement]] = []
    waiting: set[str] = set()
    for node in statements:
        if not waiting:
            bodies.append([])
        bodies[-1].append(node)
        if isinstance(node, Alloc):
            waiting |= {reader.name for reader in program.readers(node.name)}
        waiting -= {op.name for op, _ in operations([node])}
    return bodies


def _units(program: Program, target: Target, name: str, body: list[Statement], is_one_of_several: bool) -> list[Unit]:
    units = _fills(program, target, name, body, False)
    unit = _unit(program, target, tuple(body), name, is_one_of_several)
    dynamic = next((node for node, _ in descend(body) if isinstance(node, For) and node.dynamic), None)
    if dynamic is None or target.supports("launch control"):
        return [*units, unit]
    counter = Buffer(unique(f"{dynamic.var.name}_taken", program.by_name), (ONE,), "int32", why=_COUNTS_TILES)
    fill = _filled(program, counter, "add")
    storage = replace(unit.storage, buffers=unit.storage.buffers | {counter.name: counter})
    zeroing = _unit(fill, target, fill.body, f"{name}_fill", True)
    return [*units, zeroing, replace(unit, storage=storage, counter=counter.name)]


def _fills(program: Program, target: Target, name: str, body: list[Statement], across_chunks: bool) -> list[Unit]:
    scatters = (op for op, _ in operations(body) if op.store and op.is_atomic and bool(op.store.chunk) == across_chunks)
    entries = (op for op, _ in operations(body) if publishes(op) and not across_chunks)
    fills = (_initial_fill(program, op) for op in (*scatters, *entries) if not op.is_remote)
    return [_unit(fill, target, fill.body, f"{name}_fill", True) for fill in fills]


def _initial_fill(program: Program, op: Operation) -> Program:
    """The launch before a scatter, which sets its result to the combiner's identity, or that which zeroes flags."""
    return _filled(program, program.by_name[op.name], (op.store and op.store.combiner) or "add")


def _filled(program: Program, buffer: Buffer, combiner: Combiner) -> Program:
    name = buffer.name
    axes = tuple(whole_axis(f"i{d}", ZERO, extent) for d, extent in enumerate(buffer.shape))
    value = cast(buffer.dtype, identity(combiner, buffer.dtype))
    return spread_over_blocks(Program(program.signature, (buffer,), (Operation(name, axes, value),)), name)


def spread_over_blocks(program: Program, name: str) -> Program:
    """Tile a fill or a copy that the compiler has added."""
    factors, room, fallback = [], _FILLED, program.fallback
    for extent in reversed(program.by_name[name].shape):
        factors.append(max(min(extent.high, room), 1))
        room //= factors[-1]
    for d, factor in enumerate(reversed(factors)):
        program, (loop, _) = split(program, StageAxis(Stage(name), d, f"i{d}"), factor)
        program, _ = bind(program, [loop], "block")
    return replace(program, fallback=fallback)


def _unit(program: Program, target: Target, body: Body, name: str, is_one_of_several: bool) -> Unit:
    ops = {op.name: program.operations[op.name] for op, _ in operations(body)}
    for op in ops.values():
        stored = (source for source in op.sources if source in ops and program.by_name[source].memory == "global")
        if through := [source for source in stored if instruction_of(op) is not LOOK_BACK]:
            raise ScheduleError(
                f"build: {op.name} reads {listing(through)} from global memory in the launch that writes it. "
                "Use compute_at."
            )
    names = _assign_roles(program, ops)
    known = {role.name: role for role in program.roles}
    roles = [known.get(role, Role(role, WARPGROUP)) for role in dict.fromkeys(names.values())]
    if (warps := sum(role.warps * role.replicas for role in roles)) > BLOCK_WARPS:
        raise ScheduleError(
            f"build: the roles {listing([r.name for r in roles])} have {warps} warps; "
            f"a block has at most {BLOCK_WARPS}."
        )
    ping_pong_barriers = BLOCK_WARPS // WARPGROUP if any(op.ping_pong for op in ops.values()) else 0
    if sum(role.replicas for role in roles) + ping_pong_barriers >= NAMED_BARRIERS:
        raise ScheduleError(f"build: {len(roles)} roles need more than a block's {NAMED_BARRIERS} named barriers.")
    roles.sort(key=lambda role: role.warps % WARPGROUP != 0)  # a warpgroup starts at a multiple of four warps

    def assign(op: Statement) -> list[Statement] | None:
        if not isinstance(op, Operation):
            return None
        return [replace(op, role=names[op.name if op.instruction else _initialiser(program, ops[op.name]).name])]

    body = transform(body, assign)
    title = f"{name}_{list(ops)[-1]}" if is_one_of_several else name
    return Unit(
        title,
        target,
        Storage(dict(program.by_name), formats=formats_of(program)),
        {role.name: role for role in roles},
        body,
    )


def _initialiser(program: Program, op: Operation) -> Operation:
    """The operation whose role fills and rescales `op`'s result: for tcgen05 its first reader, else `op` itself."""
    return program.readers(op.name)[0] if instruction_of(op).commits else op


def _assign_roles(program: Program, ops: dict[str, Operation]) -> dict[str, str]:
    """Operations that share registers share a role. Those that no role reaches get a warpgroup together."""
    pairs = [
        (source, _initialiser(program, op).name if op.rescale else op.name)
        for op in ops.values()
        for source in op.sources
        if program.by_name[source].memory == "register"
    ]
    roles = {name: op.role for name, op in ops.items() if op.role}
    for _ in ops:
        for a, b in pairs:
            role = roles.get(a) or roles.get(b)
            if role and roles.setdefault(a, role) != roles.setdefault(b, role):
                raise ScheduleError(
                    f"build: {a} is in the registers of the role {roles[a]}, where {b} of the role {roles[b]} "
                    f"cannot read it. Pass it through shared memory with cache_read({a!r}, 'shared')."
                )
    default = unique("main", {role.name for role in program.roles})
    return {name: roles.get(name, default) for name in ops}
