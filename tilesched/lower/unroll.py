"""Write out the loops that the schedule unrolls, and those that step through registers."""

from dataclasses import replace

from tilesched.errors import ScheduleError
from tilesched.ir.expr import const
from tilesched.ir.program import For, Statement, assign, transform
from tilesched.lower.unit import Unit, tasks_in
from tilesched.schedule.handles import Refusal
from tilesched.schedule.loops import check_unrollable

MOST_TASKS = 1024


def unroll_loops(unit: Unit) -> Unit:
    def expand(loop: Statement) -> list[Statement] | None:
        if not isinstance(loop, For) or loop.kind not in ("serial", "unroll"):
            return None
        accesses = (x for task in tasks_in(loop.body) for x in (task.target, *task.reads) if loop.var in x.variables)
        stepped = next((x.buffer for x in accesses if unit.storage.memory(x.buffer) == "register"), None)
        if loop.kind == "serial" and stepped is None:
            return None
        try:
            check_unrollable(loop)
        except Refusal as refusal:
            raise ScheduleError(f"build: a loop steps through the registers of {stepped}, but {refusal}") from None
        copies = [
            node for i in range(loop.stop.high) for node in transform(assign(loop.body, {loop.var: const(i)}), expand)
        ]
        if len(tasks_in(copies)) > MOST_TASKS:
            raise ScheduleError(
                f"build: unrolling {loop.var.name} gives more than {MOST_TASKS} operations. Use larger tiles."
            )
        return copies

    return replace(unit, body=transform(unit.body, expand))
