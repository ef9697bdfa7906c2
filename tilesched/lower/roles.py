"""Split the program into one stream of statements for each role."""

from dataclasses import replace

from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Var, maximum
from tilesched.ir.program import Alloc, Body, For, Let, Nest, Statement, transform_bodies
from tilesched.ir.sync import Fence, Signal, Sync
from tilesched.ir.task import Task
from tilesched.lower.unit import Unit


def split_roles(unit: Unit) -> Unit:
    body = transform_bodies(unit.body, _name_trips)
    owners = {task.name: task.role for task in unit.tasks if task.name in unit.storage.registers}

    def stream(role: str) -> Body:
        def is_own(node: Statement) -> bool:
            if isinstance(node, Nest):
                return any(isinstance(inner, Nest | Task | Signal) for inner in node.body)
            if isinstance(node, Alloc):
                return owners.get(node.name) == role
            return node.role == role if isinstance(node, Task | Signal) else True

        return transform_bodies(body, lambda statements, _: filter(is_own, statements))

    prologue: Body = ()
    epilogue: Body = ()
    if any(channel.clustered for channel in unit.channels):
        # No block may signal a peer that has not yet made its barriers, or has left.
        prologue, epilogue = (Fence("", "init"), Sync("", "cluster")), (Sync("", "cluster"),)
    elif any(channel.full_arrivals for channel in unit.channels):
        prologue = (Fence("", "init"), Sync("", "block"))
    return replace(
        unit, body=(), prologue=prologue, streams={role: stream(role) for role in unit.roles}, epilogue=epilogue
    )


def _name_trips(body: Body, _: Nest | None) -> list[Statement]:
    """With trip counts in variables, the checker can try small ones in all roles alike."""
    result: list[Statement] = []
    for node in body:
        if isinstance(node, For) and node.kind == "serial":
            count = maximum(node.stop, 0)
            trips = Var(f"{node.var.name}_trips", "trips", INDEX, *count.bounds)
            result.append(Let(trips, count))
            node = replace(node, stop=trips)
        result.append(node)
    return result
