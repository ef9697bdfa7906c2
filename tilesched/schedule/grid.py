"""Primitives that map loops to the grid of blocks and clusters."""

import math
from dataclasses import replace

from tilesched.arch.target import Target
from tilesched.ir.expr import Call, Expr, as_int
from tilesched.ir.program import For, Program, descend, operations
from tilesched.ir.rewrite import loads
from tilesched.ir.text import show
from tilesched.schedule.handles import Loop, Refusal, check_count
from tilesched.schedule.loops import chain_of

MOST_TILES = 2**30
"""Of a grid. It keeps the arithmetic on tile numbers in 32 bits."""


def max_trip_count(loop: For) -> Expr:
    """A loop's trip count or, if that is read from a tensor and clamped, its upper bound."""
    match loop.stop:
        case Call("min", (read, bound)) if loads(read):
            return bound
    return loop.stop


def _parallel(program: Program, handle: Loop) -> For:
    loop = handle.find(program)
    if loop.kind != "serial":
        raise Refusal(f"{handle.name} is already a {loop.kind} loop. For another loop, split its axis again.")
    for op, _ in operations(loop.body):
        if op.is_carried_by(loop):
            raise Refusal(
                f"{handle.name} steps through the reduction of {op.name}, so its iterations are not independent. "
                "To share a reduction among blocks, use rfactor."
            )
    if loads(max_trip_count(loop)) or any(var.kind == "loop" for var in loop.stop.variables):
        raise Refusal(f"the extent of {handle.name}, {show(loop.stop)}, is not known at the launch.")
    return loop


def _bound(program: Program, handle: Loop) -> For:
    if (loop := handle.find(program)).kind != "block":
        raise Refusal(f"{handle.name} is not bound to blocks. Call bind({handle.name}, 'block') first.")
    return loop


def bind(program: Program, loops: list[Loop], level: str) -> tuple[Program, None]:
    if isinstance(level, Loop):
        raise Refusal("give several loops as one list, as in s.bind([rows, columns], 'block').")
    if level != "block" and not str(level).startswith("blockIdx"):
        raise Refusal(
            f"loops bind to 'block', not {level!r}. Threads follow from the layouts, and warps from specialize."
        )
    for handle in loops:
        loop = _parallel(program, handle)
        program = program.replaced(loop, replace(loop, kind="block"))
    return program, None


def cluster(program: Program, target: Target, handle: Loop, pair: bool | None = None) -> tuple[Program, None]:
    loop = _parallel(program, handle)
    if not target.supports("cluster"):
        raise Refusal(f"{target} has no clusters. Bind {handle.name} to blocks instead.")
    others = [n for n, _ in descend(program.path_to(loop)[:1]) if isinstance(n, For) and n.kind == "cluster"]
    blocks = (as_int(loop.stop) or 0) * math.prod(other.stop.high for other in others)
    if not 0 < blocks <= target.largest_cluster:
        raise Refusal(
            f"a cluster has a constant number of blocks, at most {target.largest_cluster}; with {handle.name} "
            f"it would have {blocks or show(loop.stop)}. Split the axis twice, and give the inner loop."
        )
    if pair and not target.supports("block pair"):
        raise Refusal(f"{target} has no 2-CTA MMA, so its blocks do not work in pairs. Leave out pair=True.")
    if pair and (loop.stop.high != 2 or any(other.paired for other in others)):
        raise Refusal(f"one loop of 2 iterations pairs a cluster's blocks, and {handle.name} cannot be that.")
    return program.replaced(loop, replace(loop, kind="cluster", paired=bool(pair))), None


def persist(program: Program, target: Target, handle: Loop, dynamic: bool | None = None) -> tuple[Program, None]:
    loop = _bound(program, handle)
    if dynamic and not target.supports("suspended wait"):
        raise Refusal(f"{target} has no dynamic tile scheduler. Leave out dynamic=True.")
    return program.replaced(loop, replace(loop, persistent=True, dynamic=bool(dynamic))), None


def rasterize(program: Program, outer: Loop, inner: Loop, band: int) -> tuple[Program, None]:
    first, second = _bound(program, outer), _bound(program, inner)
    chain = [loop for loop in chain_of(program, [outer, inner]) if loop.kind != "cluster"]
    if [loop.var for loop in chain] != [first.var, second.var]:
        raise Refusal(f"{inner.name} must be the next block loop inside {outer.name}. Use reorder.")
    return program.replaced(first, replace(first, band=check_count("the band", band))), None
