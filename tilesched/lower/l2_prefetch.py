"""L2 prefetch: with dependent launch, a block prefetches its first tiles while it waits for the previous kernel.

L2 is coherent, so results do not change if that kernel then writes the same addresses.
"""

from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.site import Arguments, Site
from tilesched.ir.expr import ZERO, Expr, equal, minimum
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import ELECTED, Code
from tilesched.ir.program import Body, For, If, Let, Statement, descend, transform
from tilesched.ir.rewrite import loads
from tilesched.lower.unit import Unit, tasks_in

EARLY_BYTES = 64 * 1024
"""The prefetch budget of a block. More would delay its real loads, unless those must come from DRAM anyway.

After another library's kernel there is hardly a wait to fill, so an operator of one launch prefetches one step.
"""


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
    if _is_unpacked(unit, tasks):  # that hardly keeps up with memory, and never makes up for a late first step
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


def _is_unpacked(unit: Unit, copies: list[Task]) -> bool:
    """Whether threads compute an MMA's operand from the largest of the copies, as from quantized weights."""
    storage = unit.storage
    largest = max(copies, key=lambda task: (task.once, storage.shared(task.name).bytes))
    readers = [task for task in unit.tasks if largest.name in task.sources and task.name in storage.packed]
    return any(storage.registers.keys().isdisjoint(task.sources) for task in readers)
