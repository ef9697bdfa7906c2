"""Let threads reach TMEM through registers: loads before a task that reads it, and a store after one that writes it."""

from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import ONE, ZERO, Call, Expr, Load, call, const
from tilesched.ir.program import Alloc, Axis, Buffer, Statement, transform
from tilesched.ir.rewrite import replaced
from tilesched.ir.task import IfAny, Task
from tilesched.ir.text import unique
from tilesched.lower.selection import select_instructions
from tilesched.lower.unit import Unit

_PIECE = 32
"""The columns that pass through registers at a time."""


def stage_tmem(unit: Unit) -> Unit:
    if not any(unit.storage.memory(name) == "tmem" for name in unit.storage.shapes):
        return unit
    staging = _Staging(unit := select_instructions(unit))
    body = transform(unit.body, staging.rewritten)
    return select_instructions(replace(unit, body=body, storage=staging.storage))


class _Staging:
    def __init__(self, unit: Unit) -> None:
        self.storage = unit.storage.copy()

    def in_tmem(self, task: Task) -> list[Load]:
        return [x for x in (*task.reads, task.target) if self.storage.memory(x.buffer) == "tmem"]

    def rewritten(self, task: Statement) -> list[Statement] | None:
        if not isinstance(task, Task) or instruction_of(task).issuer != "each" or not self.in_tmem(task):
            return None
        task = replace(task, instruction=None)
        if task.combiner and task.target in self.in_tmem(task):
            raise ScheduleError(f"build: only tensor cores reduce into TMEM. Use tensorize on {task.name}.")
        if task.name in self.storage.scales:
            raise ScheduleError(f"build: block scales reach TMEM only by a copy. Use tensorize on {task.name}.")
        if not all(task.sizes):
            raise ScheduleError(f"build: {task.name} uses TMEM, so its tile needs a constant size. Split its axes.")
        across = next((i.variables for i in reversed(self.in_tmem(task)[0].indices) if i.variables), frozenset())
        columns = next((n for n, axis in enumerate(task.axes) if axis.var in across), len(task.axes) - 1)
        match task.value:
            case Call("mul", (task.target, factor)) if (
                task.axes[columns].var not in factor.variables and factor.variables
            ):
                return self.scaling(task, factor, columns)
        return self.in_pieces(task, columns)

    def scaling(self, task: Task, factor: Expr, columns: int) -> list[Statement]:
        """Rows that are scaled where they lie need no trip through the registers if their factors are all 1."""
        factors, held = self.held(task, f"{task.name}_factor", factor)
        flags, changes = self.held(task, f"{task.name}_changes", call("ne", held, const(1, held.dtype)))
        body = self.in_pieces(replace(task, value=task.target * held), columns)
        return [*factors, *flags, IfAny(tuple(body), changes.buffer)]

    def in_pieces(self, task: Task, columns: int) -> list[Statement]:
        size, memory = task.sizes[columns], self.storage.memory(task.name)
        if task.combiner or memory == "register" or size <= _PIECE * (1 + (memory == "shared")):
            return self.staged(task)
        pieces = (task.narrowed(columns, first, min(size - first, _PIECE)) for first in range(0, size, _PIECE))
        return [node for piece in pieces for node in self.staged(piece)]

    def staged(self, task: Task) -> list[Statement]:
        before: list[Statement] = []
        for access in (x for x in task.reads if self.storage.memory(x.buffer) == "tmem"):
            load, held = self.held(task, f"{access.buffer}_rows", access)
            before, task = before + load, replace(task, value=replaced(task.value, {access: held}))
        if self.storage.memory(task.name) != "tmem":
            return [*before, task]
        alloc, result = self.new(f"{task.name}_rows", task.axes, task.target.dtype, task)
        store = Task(
            task.name, tuple(replace(a, limits=()) for a in task.axes), result, role=task.role, target=task.target
        )
        return [*before, alloc, replace(task, name=result.buffer, target=result), store]

    def held(self, task: Task, name: str, value: Expr) -> tuple[list[Statement], Load]:
        """The statements that put `value` into registers, over those axes of `task` that it depends on."""
        used = (axis for axis in task.axes if axis.size is not ONE and axis.var in value.variables)
        axes = tuple(replace(axis, limits=(), reduced=False) for axis in used)
        alloc, target = self.new(name, axes, value.dtype, task)
        return [alloc, Task(target.buffer, axes, value, role=task.role, target=target)], target

    def new(self, name: str, axes: tuple[Axis, ...], dtype: str, task: Task) -> tuple[Alloc, Load]:
        name, shape = unique(name, self.storage.buffers), tuple(axis.size for axis in axes)
        self.storage.buffers[name] = Buffer(name, shape, dtype, "register")
        self.storage.shapes[name] = tuple(extent.high for extent in shape)
        return Alloc(name, (ZERO,) * len(axes), shape), Load(name, tuple(map(task.index, axes)), dtype)
