"""Expand the roles' streams into the program of one thread."""

import math
from dataclasses import dataclass, replace

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.numbers import FULL_WARP
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.common.signals import Signals, emit_block_signal
from tilesched.arch.site import Arguments, Site
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import TRUE, Expr, Var, cast, equal, less
from tilesched.ir.layout import LANE, WARP_SIZE
from tilesched.ir.program import Alloc, Body, For, If, Let, Role, descend
from tilesched.ir.sync import Signal
from tilesched.ir.task import Task
from tilesched.ir.thread import ELECTED, THREAD, Branch, Code, ThreadProgram, u32, variables_of
from tilesched.lower.allocate import launch_registers
from tilesched.lower.grid import MOST_TILES
from tilesched.lower.unit import Unit, blaming
from tilesched.runtime.plan import Scalar, TensorMap


@dataclass(frozen=True)
class Lowered:
    unit: Unit
    program: ThreadProgram
    arguments: dict[Var, Scalar | TensorMap]
    """For each parameter, how the host makes it."""
    guards: dict[Expr, str]


def expand(unit: Unit) -> Lowered:
    code, arguments = Code(unit.storage.buffers), Arguments()
    code.add(Let(LANE, THREAD % WARP_SIZE))
    # The shuffle tells ptxas that the value is the same in all lanes.
    code.ptx(
        "shfl_sync.idx.b32",
        shuffled := code.register("warp", "uint32"),
        u32(THREAD // WARP_SIZE),
        u32(0),
        u32(31),
        u32(FULL_WARP),
    )
    warp = code.let("warp", cast(INDEX, shuffled), (0, unit.warps - 1))
    arms, first, registers = [], 0, launch_registers(unit.warps)
    for number, role in enumerate(unit.roles.values(), 1):
        site = Site(code, unit.storage, arguments, role.warps, unit.runs_alone(role.name), unit.cluster, registers)
        with code.block() as body:
            code.add(Let(site.warp, warp - first))
            _role(unit, role, site, number)
        first += role.warps
        arms.append((less(warp, first), tuple(body)))
    with code.when(equal(THREAD, (unit.warps - 1) * WARP_SIZE)):
        for tensor_map in arguments.tensor_maps.values():
            code.ptx("prefetch.tensormap", tensor_map)
    _block_signals(unit, code, unit.prologue)
    if unit.target.supports("dependent launch"):
        # All before this overlaps the stream's previous kernel, and the next one may start on its own prologue.
        code.ptx("griddepcontrol.wait")
        code.ptx("griddepcontrol.launch_dependents")
    code.add(Branch(tuple(arms)))
    _block_signals(unit, code, unit.epilogue)

    arguments.require(less(unit.clusters, MOST_TILES + 1), f"the grid has at most {MOST_TILES:,} tiles")
    made: dict[Var, Scalar | TensorMap] = {var: recipe for recipe, var in arguments.tensor_maps.items()}
    for var in variables_of(tuple(code.statements)):
        if var.kind in ("size", "scalar", "address", "stride"):
            made[var] = Scalar(
                var, var.dtype if var.dtype != INDEX else "int32" if max(var.high, ~var.low) < 2**31 else "int64"
            )
    cluster = math.prod(unit.cluster.values())
    program = ThreadProgram(
        unit.name,
        tuple(made),
        unit.warps * WARP_SIZE,
        cluster,
        unit.shared_bytes,
        bool(unit.budgets),
        tuple(code.statements),
    )
    return Lowered(unit, program, made, arguments.guards)


def _block_signals(unit: Unit, code: Code, body: Body) -> None:
    for node in body:
        assert isinstance(node, Signal)
        emit_block_signal(code, node, unit.offsets)


def _role(unit: Unit, role: Role, site: Site, number: int) -> None:
    code, stream = site.code, unit.streams[role.name]
    if budget := unit.budgets.get(role.name):
        code.ptx(f"setmaxnreg.{'inc' if budget > site.launch_registers else 'dec'}.sync.aligned.u32", budget)
    signals = Signals(site, unit.channels, unit.offsets, number)
    with code.when(equal(site.warp, 0) if site.alone else TRUE), code.when(ELECTED if site.alone else TRUE):
        for node, _ in descend(stream):
            if isinstance(node, Signal):
                signals.declare(node)
            elif isinstance(node, Alloc) and node.name in unit.storage.packed and node.name not in site.arrays:
                site.declare(node.name)  # tensor cores may still read it when its loop's iteration has ended
        _statements(stream, site, signals)


def _statements(body: Body, site: Site, signals: Signals) -> None:
    for node in body:
        match node:
            case Alloc(name) if name not in site.storage.packed:
                site.declare(name)
            case Let():
                site.code.add(node.changed(Scalars(site).value))
            case For() | If():
                with site.code.inside(replace(node, body=()).changed(Scalars(site).value)):
                    _statements(node.body, site, signals)
            case Task():
                signals.aim(node)
                with blaming(node):
                    instruction_of(node).emit(node, site)
            case Signal():
                signals.emit(node)
