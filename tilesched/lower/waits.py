"""Wait for queued instructions as late and as loosely as their dependences allow, and fence their registers."""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from tilesched.arch.catalogue import instruction_of
from tilesched.ir.program import Body, For, Nest, Statement
from tilesched.ir.sync import Advance, Arrive, Complete, Drain, Fence, Release, Sync
from tilesched.ir.task import Task
from tilesched.lower.unit import Unit

_MOST_PENDING = 7  # counts stop growing here, so that the analysis of a loop ends


class _Use(NamedTuple):
    queue: str
    buffer: str
    writes: bool
    age: int
    """How far the buffer's read cursor has moved on since."""


_Pending = dict[_Use, int]
"""For each use that may be in flight, the fewest groups that have been committed to its queue after it."""


def insert_waits(unit: Unit) -> Unit:
    streams = {}
    for role, stream in unit.streams.items():
        analysis = _Analysis(unit, role)
        body, pending = analysis.body(stream, {})
        streams[role] = (*body, *analysis.drain(pending, lambda _: True))
    return replace(unit, streams=streams)


def _join(a: _Pending, b: _Pending) -> _Pending:
    return {use: min(a.get(use, _MOST_PENDING), b.get(use, _MOST_PENDING)) for use in (*a, *b)}


class _Analysis:
    def __init__(self, unit: Unit, role: str) -> None:
        self.registers, self.role = unit.storage.registers, role

    def body(self, body: Body, pending: _Pending) -> tuple[Body, _Pending]:
        pending = dict(pending)
        result: list[Statement] = []
        for node in body:
            if isinstance(node, Nest):
                inner, after = self.body(node.body, entry := dict(pending))
                while isinstance(node, For) and _join(entry, after) != entry:
                    inner, after = self.body(node.body, entry := _join(entry, after))
                runs = isinstance(node, For) and (node.stop - node.start).low > 0
                pending = after if runs else _join(pending, after)
                result.append(replace(node, body=inner))
            else:
                result += self.statement(node, pending)
        return tuple(result), pending

    def statement(self, node: Statement, pending: _Pending) -> list[Statement]:
        match node:
            case Task():
                return self.task(node, pending)
            case Complete(_, channel, age):
                return self.drain(pending, lambda use: use.buffer in channel.buffers and use.age >= age)
            case Release(role, channel, age, gathers, lanes, when):
                drains = self.statement(Complete(role, channel, age), pending)
                return [
                    *drains,
                    *[Sync(role, "warp")] * gathers,
                    Arrive(role, channel, "empty", when=when, lanes=lanes),
                ]
            case Advance(_, channel, "read"):
                moved = {use: pending.pop(use) for use in list(pending) if use.buffer in channel.buffers}
                for use, later in moved.items():
                    older = use._replace(age=min(use.age + 1, channel.stages + 1))
                    pending[older] = min(later, pending.get(older, later))
        return [node]

    def task(self, task: Task, pending: _Pending) -> list[Statement]:
        queue = instruction_of(task).queue

        def conflicts(use: _Use) -> bool:
            if use.buffer not in self.registers or (
                queue and use.queue == queue.name and use.writes and use.buffer == task.name
            ):
                return False
            return use.buffer == task.name or (use.writes and use.buffer in task.sources)

        result = self.drain(pending, conflicts)
        if queue:
            if queue.fence:
                result.append(
                    Fence(self.role, queue.name, tuple(x for x in (task.name, *task.sources) if x in self.registers))
                )
            for use in pending:
                pending[use] = min(pending[use] + (use.queue == queue.name), _MOST_PENDING)
            pending.update({_Use(queue.name, name, name == task.name, 0): 0 for name in (task.name, *task.sources)})
        return [*result, task]

    def drain(self, pending: _Pending, matters: Callable[[_Use], bool]) -> list[Statement]:
        drains: list[Statement] = []
        for queue in dict.fromkeys(use.queue for use in pending if matters(use)):
            allowed = min(later for use, later in pending.items() if use.queue == queue and matters(use))
            done = [use for use, later in pending.items() if use.queue == queue and later >= allowed]
            for use in done:
                del pending[use]
            freed = {use.buffer for use in done if use.buffer in self.registers} - {use.buffer for use in pending}
            drains.append(Drain(self.role, queue, allowed, tuple(sorted(freed))))
        return drains
