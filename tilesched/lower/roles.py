"""Split the program into one stream of statements for each role."""

from dataclasses import replace

from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Var, const, counter, maximum
from tilesched.ir.lowered.sync import Advance, Fence, Handover, Scope, Signal, Sync, Tmem, Wait
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Alloc, Body, For, Let, Nest, Statement, descend, transform_bodies
from tilesched.lower.unit import Unit


def split_roles(unit: Unit) -> Unit:
    body = transform_bodies(unit.body, _name_trips)
    streams = {role: share_of(unit, body, role) + _last_waits(body, role) for role in unit.roles}
    prologue, epilogue = _prologue_and_epilogue(unit)
    return replace(unit, body=(), prologue=prologue, streams=streams, epilogue=epilogue)


def share_of(unit: Unit, body: Body, role: str) -> Body:
    """The statements of one role, in their loops."""
    registers = {task.name for task in unit.tasks if task.role == role and task.name in unit.storage.registers}

    def is_own(node: Statement) -> bool:
        if isinstance(node, Nest):
            return any(isinstance(inner, Nest | Task | Signal) for inner in node.body)
        if isinstance(node, Alloc):
            return node.name in registers
        return node.role == role if isinstance(node, Task | Signal) else True

    return transform_bodies(body, lambda statements, _: filter(is_own, statements))


def _prologue_and_epilogue(unit: Unit) -> tuple[Body, Body]:
    """The kernel's setup and teardown. No block may signal uninitialised barriers, or free TMEM its pair uses."""
    scope: Scope = "cluster" if unit.signals_peers else "block"
    has_barriers = unit.responses or any(x.full_arrivals for x in unit.channels)
    prologue: Body = (Fence("", "init"), Sync("", scope)) if has_barriers else ()
    if not unit.tmem_columns:  # the first block gets the last releases of cluster launch control
        return prologue, (Sync("", "warp"), Sync("", scope)) if unit.steals and scope == "cluster" else ()
    before, after = Fence("", "before sync"), Fence("", "after sync")
    # A pair reserves together, so both of its blocks must have started.
    start = prologue if scope == "cluster" else prologue[:1]
    return (
        (*start, Tmem("", "reserve"), before, Sync("", "block"), after, Tmem("", "locate")),
        (Sync("", "warp"), before, Sync("", scope), after, Tmem("", "free")),
    )


def _last_waits(body: Body, role: str) -> Body:
    """The producer's final waits, which keep its barriers alive until late commits and remote releases arrive."""
    nodes = [node for node, _ in descend(body)]
    releases = [n.arrival for n in nodes if isinstance(n, Handover) and n.arrival.side == "empty"]
    late = {arrival.channel for arrival in releases if arrival.commits or arrival.reach == "cluster"}
    waits = dict.fromkeys(n for n in nodes if isinstance(n, Wait) and (n.role, n.side) == (role, "empty"))
    return tuple(
        For(
            (wait, Advance(role, wait.channel, "write")), counter("stage", "loop", stages), const(stages), kind="unroll"
        )
        for wait in waits
        if wait.channel in late and (stages := wait.channel.stages)
    )


def _name_trips(body: Body, _: Nest | None) -> list[Statement]:
    """Put trip counts in variables, so that the checker can substitute small ones in all roles alike."""
    result: list[Statement] = []
    for node in body:
        if isinstance(node, For) and node.kind == "serial":
            count = maximum(node.stop, 0)
            trips = Var(f"{node.var.name}_trips", "trips", INDEX, *count.bounds)
            result.append(Let(trips, count))
            node = replace(node, stop=trips)
        result.append(node)
    return result
