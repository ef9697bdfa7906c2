"""Insert `wait_group`s as late, and with counts as high, as dependences allow, and fence register operands."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import NamedTuple

from tilesched.arch.catalogue import QUEUES, instruction_of
from tilesched.ir.lowered.sync import Advance, Complete, CompleteAndSync, Fence, Handover, Sync, WaitGroup
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.program import Body, For, Nest, Statement
from tilesched.lower.unit import Unit, tasks_in

_MOST_PENDING = 7  # counts stop growing here, so that the analysis of a loop ends


class _Use(NamedTuple):
    queue: str
    buffer: str
    writes: bool
    age: int
    """How far the buffer's write or read cursor has moved on since."""
    by_each_warp: bool
    """Groups count for the thread that commits them. That is one of each warp, or else the same for the whole role."""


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
        self.storage, self.registers, self.role = unit.storage, unit.storage.registers, role

    def body(self, body: Body, pending: _Pending) -> tuple[Body, _Pending]:
        pending = dict(pending)
        result: list[Statement] = []
        for n, node in enumerate(body):
            if isinstance(node, IfAny):  # a wait is for whole warpgroups, of which some warps may skip this
                result += [x for task in tasks_in([node]) for x in self.drain(pending, partial(self.conflicts, task))]
            if isinstance(node, Nest):
                inner, after = self.nest(node, pending)
                runs = isinstance(node, For) and (node.stop - node.start).low > 0
                pending = after if runs else _join(pending, after)
                result.append(replace(node, body=inner))
            else:
                result += self.statement(node, pending)
            if isinstance(node, CompleteAndSync) and not any(
                isinstance(following, CompleteAndSync) for following in body[n + 1 : n + 2]
            ):
                run = takewhile(lambda other: isinstance(other, CompleteAndSync), body[n::-1])
                if any(isinstance(other, CompleteAndSync) and other.proxy for other in run):
                    result.append(Fence(self.role, "proxy"))
                result.append(Sync(self.role, "role"))
        return tuple(result), pending

    def nest(self, node: Nest, pending: _Pending) -> tuple[Body, _Pending]:
        inner, after = self.body(node.body, entry := dict(pending))
        if isinstance(node, For) and (rewritten := self.rewritten_first(node.body, after)):
            # ptxas serialises the tensor cores if the wait for such operands is left to the next iteration.
            drains = self.drain(settled := dict(after), lambda use: use.buffer in rewritten)
            if _join(entry, settled) == entry:
                return (*inner, *drains), settled
        while isinstance(node, For) and _join(entry, after) != entry:
            inner, after = self.body(node.body, entry := _join(entry, after))
        return inner, after

    def rewritten_first(self, body: Body, pending: _Pending) -> set[str]:
        """The registers that the last group still reads, and that `body` writes before it queues anything."""
        first = takewhile(lambda task: not instruction_of(task).queue, tasks_in(body))
        being_read = {use.buffer for use, later in pending.items() if not (use.writes or later)}
        return {task.name for task in first} & being_read & self.registers.keys()

    def statement(self, node: Statement, pending: _Pending) -> list[Statement]:
        match node:
            case Task():
                return self.task(node, pending)
            case Complete(_, channel, age, writes):
                return self.drain(
                    pending, lambda u: u.buffer in channel.buffers and u.writes == writes and u.age >= age
                )
            case Handover(role, arrival, age, fences, gathers):
                sides = (arrival.side == "full",) if age else (False, True)
                drains = [
                    x for writes in sides for x in self.statement(Complete(role, node.channel, age, writes), pending)
                ]
                syncs = [Sync(role, "warp")] if gathers else []
                return [*drains, *(Fence(role, kind) for kind in fences), *syncs, arrival]
            case Advance(_, channel, cursor):
                own = [use for use in pending if use.buffer in channel.buffers and use.writes == (cursor == "write")]
                moved = {use: pending.pop(use) for use in own}
                for use, later in moved.items():
                    older = use._replace(age=min(use.age + 1, channel.stages + 1))
                    pending[older] = min(later, pending.get(older, later))
        return [node]

    def conflicts(self, task: Task, use: _Use) -> bool:
        queue = instruction_of(task).queue
        if self.storage.memory(use.buffer) == "tmem":
            others = task.sources if use.writes else [task.name]
            return self.storage.place_of(use.buffer) in map(self.storage.place_of, others)
        if use.buffer not in self.registers or (
            queue and use.queue == queue.name and use.writes and use.buffer == task.name
        ):
            return False
        return use.buffer == task.name or (use.writes and use.buffer in task.sources)

    def task(self, task: Task, pending: _Pending) -> list[Statement]:
        queue, result = instruction_of(task).queue, self.drain(pending, partial(self.conflicts, task))
        if queue:
            if queue.fence:
                result.append(
                    Fence(self.role, queue.name, tuple(x for x in (task.name, *task.sources) if x in self.registers))
                )
            by_each_warp = task.bands is not None
            for use in pending:
                is_later = (use.queue, use.by_each_warp) == (queue.name, by_each_warp)
                pending[use] = min(pending[use] + is_later, _MOST_PENDING)
            held = [x for x in (task.name, *task.sources) if queue.holds_registers or x not in self.registers]
            pending.update({_Use(queue.name, name, name == task.name, 0, by_each_warp): 0 for name in held})
        return [*result, task]

    def drain(self, pending: _Pending, matters: Callable[[_Use], bool]) -> list[Statement]:
        drains: list[Statement] = []
        for queue in dict.fromkeys(use.queue for use in pending if matters(use)):
            allowed = min(later for use, later in pending.items() if use.queue == queue and matters(use))
            allowed = allowed if QUEUES[queue].counted else 0
            done = [use for use, later in pending.items() if use.queue == queue and later >= allowed]
            for use in done:
                del pending[use]
            freed = {use.buffer for use in done if use.buffer in self.registers} - {use.buffer for use in pending}
            drains.append(WaitGroup(self.role, queue, allowed, tuple(sorted(freed))))
        return drains
