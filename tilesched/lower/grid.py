"""Replace the block and cluster loops by each block's position, and find the copies to multicast."""

import math
from dataclasses import replace
from functools import cache, partial

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.look_back import publishes
from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import (
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Sum,
    Var,
    at_most,
    const,
    divides,
    equal,
    minimum,
    product,
    select,
)
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import BLOCK, BLOCKS, TICKET
from tilesched.ir.program import Body, For, Let, Statement, descend, transform
from tilesched.ir.rewrite import loads, rewrite, with_children
from tilesched.lower.unit import Unit, tasks_in
from tilesched.schedule.grid import MOST_TILES, max_trip_count


def map_to_grid(unit: Unit) -> Unit:
    body, bound = unit.body, []
    while len(body) == 1 and isinstance(loop := body[0], For) and loop.kind in ("block", "cluster"):
        bound.append(loop)
        body = loop.body
    for node, _ in descend(body):
        if isinstance(node, For) and node.kind in ("block", "cluster"):
            raise ScheduleError(
                f"build: {node.var.name} is a {node.kind} loop, but a serial loop or an on-chip buffer encloses it. "
                "Block and cluster loops must be outermost, with every on-chip stage computed inside all of them."
            )
    blocks = [loop for loop in bound if loop.kind == "block"]
    ranks = sorted((loop for loop in bound if loop.kind == "cluster"), key=lambda loop: loop.paired)
    cluster = {loop.var: loop.stop.high for loop in ranks}
    size, tiles = math.prod(cluster.values()), product(map(max_trip_count, blocks))
    if tiles.low > MOST_TILES:
        raise ScheduleError(
            f"build: the grid has {tiles.low:,} tiles, and the limit is {MOST_TILES:,}. Use larger tiles."
        )
    tile = Var("tile", "grid", INDEX, 0, max(min(tiles.high, MOST_TILES) - 1, 0))
    body = _read_once(unit, _multicast(body, cluster) if unit.target.supports("multicast") else body, blocks)
    body = transform(body, partial(_look_up_once, unit, frozenset(loop.var for loop in bound)))
    counts = {x.var: Var(f"{x.var.name}#count", "grid", INDEX, *x.stop.bounds) for x in blocks if loads(x.stop)}
    counted = [replace(loop, stop=counts.get(loop.var, loop.stop)) for loop in blocks]
    body = (*position(counted, tile), *body)
    persistent = any(loop.persistent for loop in blocks)
    tickets = next((task.name for task in unit.tasks if publishes(task)), None)
    if tickets and (persistent or counts or cluster or any(loop.band for loop in blocks)):
        raise ScheduleError(
            f"build: tiles wait for the earlier ones' {tickets}, so blocks must take one each, in order. "
            "Leave out persist, cluster, rasterize and segment."
        )
    body = (
        (For(body, tile, product(loop.stop for loop in counted), BLOCK // size, BLOCKS // size, "block"),)
        if persistent or counts  # the grid is as large as a count can be, so some blocks may have no tile
        else (Let(tile, TICKET if tickets else BLOCK // size), *body)
    )
    extents = list(cluster.values())
    lets = [Let(var, BLOCK // math.prod(extents[n + 1 :]) % extents[n]) for n, var in enumerate(cluster)]
    lets += [Let(counts[loop.var], loop.stop) for loop in blocks if loop.var in counts]
    if unit.counter and size > 1:
        raise ScheduleError(
            f"build: on {unit.target}, only single blocks take tiles dynamically. Leave out cluster or dynamic=True."
        )
    steals = any(loop.dynamic for loop in blocks) and not unit.counter
    unit = replace(unit, persistent=persistent and not steals, steals=steals, tickets=tickets)
    return replace(unit, body=(*lets, *body), cluster=cluster, clusters=tiles)


def position(loops: list[For], tile: Expr) -> list[Let]:
    """The loops' variables for one tile, the last loop counting fastest."""
    lets: list[Let] = []

    def named(name: str, value: Expr, least: int = 0) -> Expr:
        if isinstance(value, Const):
            return value
        lets.append(
            Let(Var(f"{name}#{len(lets)}", "grid", INDEX, least, max(min(value.high, MOST_TILES), least)), value)
        )
        return lets[-1].var

    loops = list(loops)
    while loops:
        inner = loops.pop()
        columns = named("columns", inner.stop, 1)
        if not (loops and loops[-1].band):
            lets.append(Let(inner.var, tile % columns if loops else tile))
            tile = named("rest", tile // columns)
            continue
        outer = loops.pop()
        rows = named("rows", outer.stop, 1)
        area, strip = named("area", rows * columns, 1), named("strip", minimum(outer.band, rows) * columns, 1)
        # Where an extent is read from a tensor, each division that is spared shortens the start of every tile.
        within = named("within", tile % area if loops else tile)
        is_one_band, is_even = rows.high <= outer.band, divides(outer.band, rows)
        band, step = (ZERO, within) if is_one_band else (named("band", within // strip), named("step", within % strip))
        height = const(outer.band) if is_even else named("height", minimum(outer.band, rows - band * outer.band), 1)
        # Odd bands run backwards, and so start on the operand tiles that the band before left in the cache.
        column = select(equal(band % 2, 0), step // height, columns - 1 - step // height)
        lets += [Let(outer.var, band * outer.band + step % height), Let(inner.var, column)]
        tile = named("rest", tile // area)
    return lets


def _read_once(unit: Unit, body: Body, blocks: list[For]) -> Body:
    """Hoist per-tile table lookups to the start of the tile, out of its mainloop."""
    listed: dict[Expr, Expr] = {loop.var: max_trip_count(loop) for loop in blocks if loads(loop.stop)}
    if not listed and loads(*(limit for task in tasks_in(body) for axis in task.reduced for limit in axis.limits)):
        listed = {loop.var: loop.stop for loop in blocks}
    names: dict[Expr, Var] = {}

    def is_there(load: Load) -> bool:
        buffer = unit.storage.buffers[load.buffer]
        ends = (listed.get(index, index + 1) for index in load.indices)
        return buffer.memory == "global" and all(
            index.low >= 0 and at_most(end, extent)
            for index, end, extent in zip(load.indices, ends, buffer.shape, strict=True)
        )

    @cache
    def named(e: Expr) -> Expr:
        if e.variables.isdisjoint(listed) or not loads(e):
            return e
        if (
            e.dtype == INDEX
            and not isinstance(e, Sum)
            and e.variables <= listed.keys()
            and all(map(is_there, loads(e)))
        ):
            return names.setdefault(e, Var(f"entry#{len(names)}", "grid", INDEX, *e.bounds))
        return with_children(e, [named(child) for child in e.children])

    body = tuple(node.changed(named) for node in body) if listed else body
    return (*(Let(var, e) for e, var in names.items()), *body)


def _look_up_once(unit: Unit, bound: frozenset[Var], loop: Statement) -> list[Statement] | None:
    """Hoist a tile's lookups out of its mainloop, where `balance` has given each block a loop over a run of tiles."""
    if not isinstance(loop, For) or not loop.typical:
        return None
    names: dict[Expr, Var] = {}
    known = {*bound, loop.var}

    def named(e: Expr) -> Expr | None:
        match e:
            case Call("cast", (Load() as x,)) if e.dtype == INDEX and unit.storage.memory(x.buffer) == "global":
                if all(var in known or var.kind == "size" for var in x.variables):
                    known.add(names.setdefault(e, Var(f"entry#{len(names)}", "grid", INDEX, *e.bounds)))
                    return names[e]
        return None

    body = tuple(node.changed(lambda e: rewrite(e, named)) for node in loop.body)
    return [replace(loop, body=(*(Let(var, e) for e, var in names.items()), *body))]


def _multicast(body: Body, cluster: dict[Var, int]) -> Body:
    # Blocks that share a pipeline must agree on its number of steps.
    diverging = {v for node, _ in descend(body) if isinstance(node, For) for v in node.stop.variables}

    def share(task: Statement) -> list[Statement] | None:
        if not isinstance(task, Task) or not instruction_of(task).multicasts or diverging & cluster.keys():
            return None
        used = task.value.variables | task.target.variables
        return [
            replace(task, multicast=tuple(var for var, extent in cluster.items() if extent > 1 and var not in used))
        ]

    return transform(body, share)
