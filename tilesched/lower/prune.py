"""Drop the tiles that nothing reads or writes.

Unrolling can decide a `select`, and so remove a tile's only reader. It can also leave a piece of a nested split wholly
beyond its tensor, whose writer then gets no registers.
"""

from dataclasses import replace

from tilesched.ir.expr import Expr, Load, wrap
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Alloc, Body, Nest, Statement, transform, transform_bodies
from tilesched.ir.ranges import certain_reads
from tilesched.ir.rewrite import rewrite_loads
from tilesched.lower.unit import Unit, end_of_tile, tasks_in


def prune_tiles(unit: Unit) -> Unit:
    body = transform_bodies(unit.body, _prune)
    return unit if body == unit.body else prune_tiles(replace(unit, body=body))


def _prune(body: Body, _: Nest | None) -> Body:
    for start, alloc in reversed(list(enumerate(body))):
        if isinstance(alloc, Alloc):
            live = body[start + 1 : end_of_tile(body, start)]
            if not any(alloc.name in task.sources for task in tasks_in(live)):
                body = (*body[:start], *_without_writes(live, alloc.name), *body[start + 1 + len(live) :])
    return body


def _without_writes(body: Body, name: str) -> Body:
    return transform(body, lambda node: [] if isinstance(node, Task) and node.name == name else None)


def prune_unwritten(unit: Unit) -> Unit:
    def prune(body: Body, _: Nest | None) -> Body:
        for start, alloc in reversed(list(enumerate(body))):
            if isinstance(alloc, Alloc) and unit.storage.memory(alloc.name) == "shared":
                live = body[start + 1 : end_of_tile(body, start)]
                if not any(task.name == alloc.name for task in tasks_in(live)):
                    body = (*body[:start], *_without_reads(live, alloc.name), *body[start + 1 + len(live) :])
                elif not any(alloc.name in task.sources for task in tasks_in(live)):  # its last reader was dropped
                    body = (*body[:start], *_without_writes(live, alloc.name), *body[start + 1 + len(live) :])
        return body

    body = transform_bodies(unit.body, prune)
    return unit if body == unit.body else prune_unwritten(replace(unit, body=body))


def _without_reads(body: Body, name: str) -> Body:
    """No element of the tile is valid, so neither is any of a task that always reads it."""

    def zero(x: Load) -> Expr | None:
        return wrap(0, x) if x.buffer == name else None

    def change(node: Statement) -> list[Statement] | None:
        if not isinstance(node, Task) or name not in node.sources:
            return None
        is_void = any(x.buffer == name for x in certain_reads(node.value))
        return [] if is_void else [node.changed(lambda e: rewrite_loads(e, zero))]

    return transform(body, change)
