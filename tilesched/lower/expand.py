"""Emit the roles' streams as the program of one thread."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.lanes import any_lane, assign_uniform
from tilesched.arch.common.look_back import take_ticket
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.frame import TmemUse, emit_block_signal
from tilesched.arch.signals import Signals
from tilesched.arch.site import Arguments, Site
from tilesched.arch.sm90 import start
from tilesched.arch.sm90.tile_counter import counted_tiles
from tilesched.arch.sm100.launch_control import stolen_tiles
from tilesched.arch.target import WARPGROUP, launch_registers
from tilesched.ir.dtypes import INDEX, is_tuple
from tilesched.ir.expr import TRUE, Expr, Var, call, cast, equal, less, wrap
from tilesched.ir.lowered.layout import LANE, WARP_SIZE
from tilesched.ir.lowered.sync import Signal
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.lowered.thread import (
    BLOCK,
    ELECTED,
    SHARED,
    THREAD,
    TICKET,
    Branch,
    Code,
    ThreadProgram,
    u32,
    variables_of,
)
from tilesched.ir.program import Alloc, Body, Buffer, For, If, Let, Program, Role, descend
from tilesched.ir.rewrite import substitute
from tilesched.lower.budgets import resident_blocks
from tilesched.lower.early_loads import AwaitPreviousKernel, with_early_loads
from tilesched.lower.l2_prefetch import prefetch_to_l2
from tilesched.lower.tuples import split_tuples
from tilesched.lower.unit import Unit, blaming, role_of
from tilesched.runtime.plan import Scalar, TensorMap
from tilesched.schedule.grid import MOST_TILES


@dataclass(frozen=True)
class Lowered:
    unit: Unit
    program: ThreadProgram
    arguments: dict[Var, Scalar | TensorMap]
    """For each parameter, how the host makes it."""
    guards: dict[Expr, str]

    def bound(self, values: dict[Var, Expr]) -> "Lowered":
        """This launch with some of its scalars given."""
        arguments = {var: with_values(recipe, values) for var, recipe in self.arguments.items()}
        return replace(self, arguments=arguments, guards={substitute(x, values): y for x, y in self.guards.items()})


def global_buffers(program: Program, launches: Sequence[Lowered]) -> list[Buffer]:
    """The tensors in global memory: those of `program`, and the counters that lowering has added to its `launches`."""
    counters = (x.unit.storage.buffers[x.unit.counter] for x in launches if x.unit.counter)
    return [*(buffer for buffer in program.buffers if buffer.memory == "global"), *dict.fromkeys(counters)]


def with_values(recipe: Scalar | TensorMap, values: dict[Var, Expr]) -> Scalar | TensorMap:
    if isinstance(recipe, Scalar):
        return Scalar(substitute(recipe.value, values), recipe.dtype)
    extents, strides = (tuple(substitute(e, values) for e in own) for own in (recipe.extents, recipe.strides))
    return replace(recipe, extents=extents, strides=strides)


def expand(unit: Unit) -> Lowered:
    code, arguments = Code(unit.storage.buffers, unit.target.features), Arguments()
    code.add(Let(LANE, THREAD % WARP_SIZE))
    _block(unit, code, arguments)
    return _lowered(unit, code, arguments, resident_blocks(unit))


def expand_side_by_side(units: Sequence[Unit]) -> Lowered:
    """One launch, in which each unit has a range of the blocks. Warps that it does not need leave at once."""
    buffers = {name: buffer for unit in units for name, buffer in unit.storage.buffers.items()}
    code, arguments, arms, blocks = Code(buffers, units[0].target.features), Arguments(), [], wrap(0)
    code.add(Let(LANE, THREAD % WARP_SIZE))
    for unit in units:
        own = partial(substitute, values={BLOCK: BLOCK - blocks})
        streams = {role: tuple(node.changed(own) for node in stream) for role, stream in unit.streams.items()}
        with code.block() as arm, code.when(less(THREAD, unit.warps * WARP_SIZE)):
            _block(replace(unit, streams=streams), code, arguments)
        blocks += unit.clusters
        arms.append((less(BLOCK, blocks), tuple(arm)))
    code.add(Branch(tuple(arms)))
    whole = replace(
        max(units, key=lambda unit: unit.warps),
        storage=replace(units[0].storage, buffers=buffers),
        clusters=blocks,
        shared_bytes=max(unit.shared_bytes for unit in units),
        streams={f"{role} {n}": stream for n, unit in enumerate(units) for role, stream in unit.streams.items()},
    )
    return _lowered(whole, code, arguments, 1)


def _block(unit: Unit, code: Code, arguments: Arguments) -> None:
    assign_uniform(code, shuffled := code.register("warp", "uint32"), u32(THREAD // WARP_SIZE))
    warp = code.let("warp", cast(INDEX, shuffled), (0, unit.warps - 1))
    overlaps = unit.target.supports("dependent launch")
    early = with_early_loads(unit) if overlaps else None
    unit = replace(unit, streams=dict.fromkeys(unit.streams, early)) if early else unit
    with code.block() as roles:
        _roles(unit, code, arguments, warp)
    with code.when(equal(THREAD, (unit.warps - 1) * WARP_SIZE)):
        start.prefetch_maps(code, arguments.tensor_maps.values())
    _block_signals(unit, code, unit.prologue)
    if overlaps:
        start.release_next_kernel(code)
    if overlaps and not early:
        prefetch_to_l2(unit, code, arguments, warp)
        start.await_previous_kernel(code)
    if unit.tickets:
        code.add(
            Let(TICKET, take_ticket(code, unit.storage.buffers[unit.tickets], SHARED + unit.offsets[unit.tickets]))
        )
    code.statements += roles
    _block_signals(unit, code, unit.epilogue)


def _lowered(unit: Unit, code: Code, arguments: Arguments, resident: int) -> Lowered:
    if any(is_tuple(x.dtype) for task in unit.tasks for x in (task.target, *task.reads)):
        code.statements = list(split_tuples(tuple(code.statements)))

    arguments.require(less(unit.clusters, MOST_TILES + 1), f"the grid has at most {MOST_TILES:,} tiles")
    made: dict[Var, Scalar | TensorMap] = {var: recipe for recipe, var in arguments.tensor_maps.items()}
    for var in variables_of(tuple(code.statements)):
        if var.kind in ("size", "scalar", "address", "stride"):
            made[var] = Scalar(
                var, var.dtype if var.dtype != INDEX else "int32" if max(var.high, ~var.low) < 2**31 else "int64"
            )
    program = ThreadProgram(
        unit.name,
        tuple(made),
        unit.warps * WARP_SIZE,
        unit.cluster_size,
        unit.shared_bytes,
        bool(unit.budgets),
        tuple(code.statements),
        resident,
    )
    return Lowered(unit, program, made, arguments.guards)


def _block_signals(unit: Unit, code: Code, body: Body) -> None:
    for node in body:
        assert isinstance(node, Signal)
        emit_block_signal(code, node, unit.offsets, TmemUse(unit.tmem_columns, unit.shared_bytes, unit.paired))


def _roles(unit: Unit, code: Code, arguments: Arguments, warp: Expr) -> None:
    """Branch on the role. `setmaxnreg` is warpgroup-wide, so roles that share a warpgroup diverge only after it."""
    whole = [[role] for role in unit.roles.values() if role.warps % WARPGROUP == 0]
    small = [role for role in unit.roles.values() if role.warps % WARPGROUP]
    arms, first, registers = [], 0, launch_registers(unit.warps)
    for group in [*whole, small] if small else whole:
        with code.block() as together:
            if budget := unit.budgets.get(group[0].name):
                start.set_max_registers(code, registers, budget)
            members = []
            for role in group:
                alone = unit.is_single_thread(role.name)
                site = Site(
                    code, unit.target, unit.storage, arguments, role.warps, alone, unit.cluster, registers, unit.paired
                )
                with code.block() as body:
                    code.add(Let(site.warp, warp - first))
                    with code.when(equal(BLOCK % 2, 0) if unit.leads(role.name) else TRUE):
                        _role(unit, role, site, list(unit.roles).index(role.name) + 1)
                first += role.warps
                members.append((less(warp, first), tuple(body)))
            code.add(Branch(tuple(members)))
        arms.append((less(warp, first), tuple(together)))
    code.add(Branch(tuple(arms)))


def _role(unit: Unit, role: Role, site: Site, number: int) -> None:
    code, stream = site.code, unit.streams[role.name]
    signals = Signals(site, unit.channels, unit.offsets, unit.columns, number)
    with code.when(equal(site.warp, 0) if site.alone else TRUE), code.when(ELECTED if site.alone else TRUE):
        for node, _ in descend(stream):
            if isinstance(node, Signal):
                signals.declare(node)
            elif isinstance(node, Alloc) and node.name in unit.storage.packed and node.name not in site.arrays:
                site.declare(node.name)  # tensor cores may still read it when its loop's iteration has ended
        if not (unit.responses and (loops := [x for x in stream if isinstance(x, For) and x.kind == "block"])):
            _statements(stream, site, signals)
            return
        (loop,) = loops
        _statements(stream[: stream.index(loop)], site, signals)
        bounds = replace(loop, body=()).changed(Scalars(site).value)
        tiles = partial(counted_tiles, counter=unit.counter) if unit.counter else stolen_tiles
        with tiles(signals, unit.responses, bounds, role.name == _asking_role(unit)):
            _statements(loop.body, site, signals)
        _statements(stream[stream.index(loop) + 1 :], site, signals)


def _asking_role(unit: Unit) -> str:
    """The role that asks for tiles: one that every block runs, and that is ahead of the others if any is."""
    tasks = [task for task in unit.tasks if not unit.leads(role_of(task))]
    return role_of(max(tasks, key=lambda task: instruction_of(task).completion == "barrier"))


def _statements(body: Body, site: Site, signals: Signals) -> None:
    accumulators: set[str] = set()  # reused, or ptxas would start an unrolled MMA before the last one is read
    for node in body:
        match node:
            case Alloc(name) if name not in site.storage.packed and name not in accumulators:
                site.declare(name)
            case Let():
                site.code.add(node.changed(Scalars(site).value))
            case For() | If():
                with site.code.inside(replace(node, body=()).changed(Scalars(site).value)):
                    _statements(node.body, site, signals)
            case IfAny(inner, flags):
                own: list[Expr] = [site.register(flags, n) for n in range(site.arrays[flags].count)]
                with site.code.when(any_lane(site.code, reduce(partial(call, "or"), own))):
                    _statements(inner, site, signals)
            case Task():
                accumulators |= {node.name} if instruction_of(node).kind else set()
                signals.aim(node)
                with blaming(node):
                    instruction_of(node).emit(node, site)
            case Signal():
                signals.emit(node)
            case AwaitPreviousKernel():
                start.await_previous_kernel(site.code)
