"""Keep a tile in shared memory where stepping through its registers would unroll into too much code.

Registers have no addresses, so every loop that moves over them is written out, and each copy of a task may have to
convert the whole tile's layout or shuffle all its rows. The time that NVRTC takes grows faster than the code. What a
task emits depends on layouts, so the thread program is measured, and the launch is lowered again if it is too large.
"""

import math
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import Expr, Var
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import Assign, Branch, Ptx
from tilesched.ir.program import Body, For, If, Let, descend
from tilesched.ir.rewrite import walk
from tilesched.lower.expand import Lowered
from tilesched.lower.unit import Unit, role_of

_TASK_COST, _MOST_UNROLLED = 8, 2048  # a task costs 8, plus 1 for each register of the tiles that it steps through
_BUDGET = 16_000  # in the units of `code_size`; about 250 kB of CUDA


def spill_tiles(unit: Unit) -> Unit:
    """Spill where the unrolled program would be too large even to lower, and shared memory clearly has room."""
    while (stepped := _stepped_tiles(unit)) and _unrolled_cost(unit) > _MOST_UNROLLED:
        storage = (spilled := _spilled(unit, stepped[0])).storage
        shared = (x for x in storage.shapes if storage.memory(x) == "shared")
        if sum(storage.shared(x).bytes * storage.buffers[x].stages for x in shared) > unit.target.shared_bytes // 2:
            break  # the rest may be needed for layout conversions, which only lowering can tell
        unit = spilled
    return unit


def within_budget(unit: Unit, finish: Callable[[Unit], Lowered]) -> Lowered:
    """`finish(unit)`, or if its code is over the budget, a smaller result with more tiles spilled.

    A spill that the passes refuse, as when shared memory runs out, is left out: large code is better than none.
    """
    if not (stepped := _stepped_tiles(unit)):
        return finish(unit)
    if _unrolled_cost(unit) > _MOST_UNROLLED:
        with suppress(ScheduleError):
            return within_budget(_spilled(unit, stepped[0]), finish)
    lowered = finish(unit)
    if (size := code_size(lowered.program.body)) > _BUDGET:
        for name in dict.fromkeys([*_reconverted_tiles(unit, lowered.unit), *stepped]):
            with suppress(ScheduleError):
                other = within_budget(_spilled(unit, name), finish)
                return other if code_size(other.program.body) < size else lowered
    return lowered


def code_size(body: Body) -> int:
    """The statements of a thread program, plus the distinct subexpressions of each."""
    size = 0
    for node, _ in descend(body):
        size += 1
        match node:
            case Let(value=value) | Assign(value=value) | If(condition=value) | For(stop=value):
                size += len(list(walk(value)))
            case Ptx(_, operands):
                size += len(list(walk(*(x for x in operands if isinstance(x, Expr)))))
            case Branch(arms):
                size += sum(code_size(arm) for _, arm in arms)
    return size


def _spilled(unit: Unit, name: str) -> Unit:
    storage = unit.storage.copy()
    storage.buffers[name] = replace(storage.buffers[name], memory="shared")
    return replace(unit, storage=storage)


def _stepping_loops(unit: Unit) -> dict[str, set[Var]]:
    """For each register tile that serial loops move over, their variables."""
    serial = {node.var for node, _ in descend(unit.body) if isinstance(node, For) and node.kind == "serial"}
    steps: dict[str, set[Var]] = {}
    for access in (x for task in unit.tasks for x in (task.target, *task.reads)):
        if unit.storage.memory(access.buffer) == "register" and access.variables & serial:
            steps.setdefault(access.buffer, set()).update(access.variables & serial)
    return steps


def _stepped_tiles(unit: Unit) -> list[str]:
    """The register tiles that serial loops move over and that may be spilled, with those of the most steps first."""
    if any(instruction_of(task).kind for task in unit.tasks):  # tensor cores dictate what is in registers
        return []
    steps = _stepping_loops(unit)
    return sorted(steps, key=lambda name: -math.prod(var.high + 1 for var in steps[name]))


def _unrolled_cost(unit: Unit) -> int:
    steps = _stepping_loops(unit)
    unrolled, total = set[Var]().union(*steps.values()), 0
    for task, path in descend(unit.body):
        if isinstance(task, Task):
            copies = math.prod(loop.stop.high for loop in path if loop.var in unrolled or loop.kind == "unroll")
            elements = sum(math.prod(unit.storage.shapes[name]) for name in steps if task.touches([name]))
            total += copies * (_TASK_COST + elements // (unit.roles[role_of(task)].warps * WARP_SIZE))
    return total


def _reconverted_tiles(unit: Unit, lowered: Unit) -> list[str]:
    """The register tiles that lowering copies to buffers of its own more than once, the most often copied first."""
    copies = (task for task in lowered.tasks if task.name not in unit.storage.buffers and not task.combiner)
    counts = Counter(name for task in copies for name in task.sources if name in unit.storage.buffers)
    return [name for name, count in counts.most_common() if count > 1 and unit.storage.memory(name) == "register"]
