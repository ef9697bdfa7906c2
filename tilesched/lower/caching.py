"""Tell the L2 cache what is coming, and what will not be needed again. Neither can change a result."""

import math
from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.ir.dtypes import byte_count
from tilesched.ir.expr import ZERO, Call, minimum
from tilesched.ir.program import Body, For, If, Let, Statement, descend, transform
from tilesched.ir.rewrite import loads, walk
from tilesched.ir.task import Task
from tilesched.lower.unit import Unit, tasks_in

EARLY_BYTES = 64 * 1024
"""For each block. More would hold up its real copies, unless those have to come from device memory anyway."""
_LARGE_SHARE = 4  # a tensor that fills one part in so many of the cache pushes out much else


def mark_single_reads(unit: Unit) -> Unit:
    """A copy that moves with every block loop fetches what no other cluster wants."""
    loops = [node for node, _ in descend(unit.body) if isinstance(node, For) and node.kind in ("block", "cluster")]
    grid = {loop.var for loop in loops if loop.kind == "block" and loop.stop.high > 1}
    blocks = {loop.var for loop in loops}

    def mark(task: Statement) -> list[Statement] | None:
        if not (isinstance(task, Task) and instruction_of(task).announce and grid <= task.value.variables):
            return None
        tensor = unit.storage.buffers[loads(task.value)[-1].buffer]
        size = byte_count(math.prod(extent.low for extent in tensor.shape), tensor.dtype)
        lookups = ({v for v in e.variables if v.kind != "size"} for e in walk(task.value) if isinstance(e, Call))
        shared = any(used & grid and used <= blocks for used in lookups)  # as in h // 4
        return [replace(task, once=not shared and size * _LARGE_SHARE > unit.target.device.cache_bytes)]

    return replace(unit, body=transform(unit.body, mark))


def first_copies(unit: Unit, role: str) -> Body:
    """The start of a loader's stream, without its signals. None, if it takes a tensor to say where that is.

    A block may announce these to the cache while it still waits for the kernel before it. If that one then writes
    there, the cache holds what it wrote.
    """
    stream = unit.streams[role]
    tasks = tasks_in(stream)
    if not tasks or not all(instruction_of(task).announce and len(task.reads) == 1 for task in tasks):
        return ()
    for node, _ in descend(stream):
        computed = node.value if isinstance(node, Let) else node.stop if isinstance(node, For) else ZERO
        if isinstance(node, If) or loads(computed):
            return ()
    room = EARLY_BYTES * (1 + any(task.once for task in tasks))
    steps = max(room // sum(unit.storage.shared(task.name).bytes for task in tasks), 1)

    def start(node: Statement) -> list[Statement]:
        if not isinstance(node, For):
            return [node] if isinstance(node, Let | Task) else []
        stop = minimum(node.stop, node.start + (1 if node.kind == "block" else steps))
        return [replace(node, body=body, stop=stop)] if tasks_in(body := transform(node.body, start)) else []

    return transform(stream, start)
