"""Keep a tile in shared memory where stepping through its registers would unroll into too much code.

Registers have no addresses, so every loop that moves over them is written out, and each copy of a task may have to
convert the whole tile's layout. The time that NVRTC takes grows faster than the code.
"""

import math
from collections import Counter
from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import Var
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import For, descend
from tilesched.lower.layouts import conversions
from tilesched.lower.unit import Unit, role_of
from tilesched.lower.unroll import unroll_loops

_TASK_COST, _BUDGET = 8, 2048  # a task costs 8, plus 1 for each register of the tiles that it steps through
_CONVERSION_BUDGET = 256  # lower, since each conversion has barriers, and keeps its whole tile live


def spill_tiles(unit: Unit) -> Unit:
    if any(instruction_of(task).kind for task in unit.tasks):  # tensor cores dictate what is in registers
        return unit
    steps = _stepping_loops(unit)
    if not steps:
        return unit
    if _unrolled_cost(unit, steps) > _BUDGET:
        name = max(steps, key=lambda name: math.prod(var.high + 1 for var in steps[name]))
    else:
        costs = _repeated_conversions(unit)
        if costs.total() <= _CONVERSION_BUDGET:
            return unit
        ((name, _),) = costs.most_common(1)
    storage = unit.storage.copy()
    storage.buffers[name] = replace(storage.buffers[name], memory="shared")
    shared = (x for x in storage.shapes if storage.memory(x) == "shared")
    if sum(storage.shared(x).bytes * storage.buffers[x].stages for x in shared) > unit.target.shared_bytes // 2:
        return unit  # the rest may be needed for layout conversions
    return spill_tiles(replace(unit, storage=storage))


def _stepping_loops(unit: Unit) -> dict[str, set[Var]]:
    """For each register tile that serial loops move over, their variables."""
    serial = {node.var for node, _ in descend(unit.body) if isinstance(node, For) and node.kind == "serial"}
    steps: dict[str, set[Var]] = {}
    for access in (x for task in unit.tasks for x in (task.target, *task.reads)):
        if unit.storage.memory(access.buffer) == "register" and access.variables & serial:
            steps.setdefault(access.buffer, set()).update(access.variables & serial)
    return steps


def _unrolled_cost(unit: Unit, steps: dict[str, set[Var]]) -> int:
    unrolled, total = set[Var]().union(*steps.values()), 0
    for task, path in descend(unit.body):
        if isinstance(task, Task):
            copies = math.prod(loop.stop.high for loop in path if loop.var in unrolled or loop.kind == "unroll")
            elements = sum(math.prod(unit.storage.shapes[name]) for name in steps if task.touches([name]))
            total += copies * (_TASK_COST + elements // (unit.roles[role_of(task)].warps * WARP_SIZE))
    return total


def _repeated_conversions(unit: Unit) -> Counter[str]:
    """For each register tile, the cost of copying it to shared memory again and again once the loops are unrolled."""
    try:
        copies = conversions(unroll_loops(unit))
    except ScheduleError:  # the passes themselves report it
        return Counter()
    return Counter({name: (count - 1) * (_TASK_COST + words) for name, (count, words) in copies.items()})
