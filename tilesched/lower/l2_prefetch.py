"""L2 prefetch: with dependent launch, a block prefetches its first tiles while it waits for the previous kernel.

L2 is coherent, so results do not change if that kernel then writes the same addresses.
"""

import math
from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.site import Arguments, Site
from tilesched.ir.dtypes import is_packed, size_of
from tilesched.ir.expr import ZERO, Expr, Load, call, cast, const, divides, equal, inside, less, minimum
from tilesched.ir.lowered.layout import LANE, WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import BLOCK, ELECTED, Code, u32
from tilesched.ir.program import Body, For, If, Let, Statement, descend, transform
from tilesched.ir.rewrite import loads, substitute
from tilesched.lower.unit import Unit, tasks_in

EARLY_BYTES = 64 * 1024
"""The prefetch budget of a block. More would delay its real loads, unless those must come from DRAM anyway.

After another library's kernel there is hardly a wait to fill, so an operator of one launch prefetches one step.
"""
_VECTOR, _SHORTEST_ROW = 16, 512  # bytes
_REDUCTION = 64  # elements read for each one written
_EARLY_BLOCKS = 16  # for each SM; later ones start too late to have a wait to fill


def prefetch_to_l2(unit: Unit, code: Code, arguments: Arguments, warp: Expr) -> None:
    site, first = Site(code, unit.target, unit.storage, arguments, 1, True, unit.cluster, 0, unit.paired), 0

    def emit(body: Body) -> None:
        for node in body:
            if isinstance(node, Task) and (l2_prefetch := instruction_of(node).l2_prefetch):
                l2_prefetch(node, site)
            elif isinstance(node, For):
                with code.inside(replace(node, body=())):
                    emit(node.body)
            else:
                code.add(node)

    for role in unit.roles.values():
        if copies := _first_copies(unit, role.name):
            with code.when(equal(warp, first)), code.when(ELECTED):
                emit(copies)
        first += role.warps
    _prefetch_rows(unit, site, warp * WARP_SIZE + LANE)


def _prefetch_rows(unit: Unit, site: Site, thread: Expr) -> None:
    """Where threads reduce a matrix to a vector, each prefetches a row of the block's tile of it."""
    tasks, buffers, code = unit.tasks, unit.storage.buffers, site.code
    if len(unit.roles) > 1 or unit.tickets or any(instruction_of(task).issuer != "each" for task in tasks):
        return
    written = sum(_points(task) for task in tasks if buffers[task.name].memory == "global")
    with code.block() as statements:
        found = False
        for node in next(iter(unit.streams.values())):
            if isinstance(node, Let) and not loads(node.value):
                code.add(node)
            elif isinstance(node, Let):
                return
            elif isinstance(node, Task) and _copies_rows(unit, node) and _points(node) >= _REDUCTION * written:
                _prefetch_row(node, site, thread)
                found = True
    if found:
        code.add(If(tuple(statements), less(BLOCK, _EARLY_BLOCKS * unit.target.device.sms)))


def _points(task: Task) -> int:
    return math.prod(axis.size.high for axis in task.axes)


def _copies_rows(unit: Unit, task: Task) -> bool:
    source = task.value
    if not isinstance(source, Load) or not task.axes or loads(*source.indices) or is_packed(source.dtype):
        return False
    tensor, along = unit.storage.buffers[source.buffer], task.axes[-1]
    start = source.indices[-1] - along.var
    is_row = along.var not in start.variables.union(*(index.variables for index in source.indices[:-1]))
    is_aligned = all(divides(_VECTOR, e * size_of(source.dtype)) for e in (start, along.size, tensor.shape[-1]))
    return (
        tensor.memory == "global" and is_row and is_aligned and along.size.high * size_of(source.dtype) >= _SHORTEST_ROW
    )


def _prefetch_row(task: Task, site: Site, thread: Expr) -> None:
    *outer, along = task.axes
    at, rest = {along.var: const(0)}, thread
    for axis in reversed(outer):
        at[axis.var], rest = rest % axis.size.high, rest // axis.size.high  # type: ignore[assignment]
    first = substitute(task.value, at)
    assert isinstance(first, Load)
    tensor = site.storage.buffers[first.buffer]
    site.arguments.require_aligned_rows(tensor, _VECTOR)
    size = minimum(along.size.high, tensor.shape[-1] - first.indices[-1]) * size_of(first.dtype)
    with site.code.when(call("and", equal(rest, 0), inside(first.indices, tensor.shape))):
        site.code.ptx("cp.async.bulk.prefetch.L2.global", cast("uint64", site.global_address(first, True)), u32(size))


def _first_copies(unit: Unit, role: str) -> Body:
    """The first loads of a producer role, without synchronisation; empty if their addresses depend on memory."""
    stream = unit.streams[role]
    tasks = tasks_in(stream)
    if (
        unit.tickets
        or not tasks
        or not all(instruction_of(task).l2_prefetch and len(task.reads) == 1 for task in tasks)
    ):
        return ()
    for node, _ in descend(stream):
        computed = node.value if isinstance(node, Let) else node.stop if isinstance(node, For) else ZERO
        if isinstance(node, If) or loads(computed):
            return ()
    budget = EARLY_BYTES * (2 if any(task.once for task in tasks) else 1)
    steps = max(budget // sum(unit.storage.shared(task.name).bytes for task in tasks), 1) if unit.is_chained else 1

    def start(node: Statement) -> list[Statement]:
        if not isinstance(node, For):
            return [node] if isinstance(node, Let | Task) else []
        stop = minimum(node.stop, node.start + (1 if node.kind == "block" else steps))
        return [replace(node, body=body, stop=stop)] if tasks_in(body := transform(node.body, start)) else []

    return transform(stream, start)
