"""Derive a channel for every shared buffer, and mark where each stage is taken, filled, read and handed back."""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass, replace

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import TRUE, ZERO, as_int, divides
from tilesched.ir.layout import ATOM_ROWS, LANE, WARP_SIZE
from tilesched.ir.program import Alloc, Body, Nest, Statement, descend, transform_bodies
from tilesched.ir.rewrite import substitute
from tilesched.ir.sync import Advance, Arrive, Channel, Complete, Fence, Release, Scope, Sync, Wait
from tilesched.ir.task import Bands, Task
from tilesched.lower.unit import Unit, blaming, end_of_tile, role_of, tasks_in


@dataclass(frozen=True)
class _Use:
    """The first and last statement of a body in which one role writes, or reads, some buffers."""

    role: str
    first: int
    last: int
    tasks: tuple[Task, ...]


@dataclass(frozen=True)
class _Lifetime:
    buffers: tuple[str, ...]
    stages: int
    writer: _Use
    readers: tuple[_Use, ...]

    @property
    def is_transfer(self) -> bool:
        """Whether the writes report to a barrier by themselves."""
        return instruction_of(self.writer.tasks[0]).completion == "barrier"


def derive_channels(unit: Unit) -> Unit:
    channels: dict[Channel, None] = {}

    def mark(body: Body, _: Nest | None) -> list[Statement]:
        marks = _Marks(unit, body)
        for lifetime in _merged(_lifetimes(unit, body)):
            crosses = lifetime.is_transfer or any(use.role != lifetime.writer.role for use in lifetime.readers)
            channels[marks.between_roles(lifetime) if crosses else marks.within_role(lifetime)] = None
        return marks.statements()

    marked = transform_bodies(unit.body, mark)
    for name, count in Counter(name for channel in channels for name in channel.buffers).items():
        if count > 1:
            raise ScheduleError(
                f"build: {name} has different readers from one unrolled iteration to the next, so they cannot share "
                "its barriers. Give each reader a copy of its own with cache_read."
            )
    return replace(unit, body=marked, channels=tuple(channels))


def _lifetimes(unit: Unit, body: Body) -> list[_Lifetime]:
    tasks = [tasks_in([node]) for node in body]

    def uses(found: list[tuple[int, Task]]) -> tuple[_Use, ...]:
        by_role = defaultdict(list)
        for position, task in found:
            by_role[role_of(task)].append((position, task))
        return tuple(_Use(role, at[0][0], at[-1][0], tuple(task for _, task in at)) for role, at in by_role.items())

    lifetimes = []
    for start, alloc in enumerate(body):
        if isinstance(alloc, Alloc) and unit.storage.memory(name := alloc.name) == "shared":
            live = [(n, task) for n in range(start, end_of_tile(body, start)) for task in tasks[n]]
            (writer,) = uses([(n, task) for n, task in live if task.name == name])
            readers = uses([(n, task) for n, task in live if name in task.sources])
            if any(reader.first <= writer.last for reader in readers):
                raise ScheduleError(f"build: {name} is read while it is still being written; keep it in registers.")
            lifetimes.append(_Lifetime((name,), unit.storage.buffers[name].stages, writer, readers))
    return lifetimes


def _merged(lifetimes: list[_Lifetime]) -> list[_Lifetime]:
    """Transfers that the same statements read share their barriers."""
    groups: dict[object, _Lifetime] = {}
    for new in lifetimes:
        key = (
            (new.stages, new.writer.role, *((use.role, use.first, use.last) for use in new.readers))
            if new.is_transfer
            else new
        )
        if old := groups.get(key):
            writer = _Use(old.writer.role, old.writer.first, new.writer.last, old.writer.tasks + new.writer.tasks)
            readers = tuple(replace(a, tasks=a.tasks + b.tasks) for a, b in zip(old.readers, new.readers, strict=True))
            new = _Lifetime(old.buffers + new.buffers, old.stages, writer, readers)
        groups[key] = new
    return list(groups.values())


class _Marks:
    def __init__(self, unit: Unit, body: Body) -> None:
        self.unit, self.body = unit, list(body)
        self.before: dict[int, list[Statement]] = defaultdict(list)
        self.after: dict[int, list[Statement]] = defaultdict(list)

    def statements(self) -> list[Statement]:
        for n, node in enumerate(self.body):
            if isinstance(node, Task) and node.fresh is not TRUE and self.unit.storage.memory(node.name) != "register":
                self.before[n].append(Sync(role_of(node), "role"))  # other threads may have written the running value
        return [marked for n, node in enumerate(self.body) for marked in (*self.before[n], node, *self.after[n])]

    def arrivals(self, role: str) -> int:
        return 1 if self.unit.runs_alone(role) else self.unit.roles[role].warps

    def publication(self, life: _Lifetime, scope: Scope) -> list[Statement]:
        """What makes ordinary writes visible to the buffer's readers."""
        asynchronous = any(instruction_of(task).is_asynchronous for use in life.readers for task in use.tasks)
        return [*[Fence(life.writer.role, "proxy")] * asynchronous, Sync(life.writer.role, scope)]

    def between_roles(self, life: _Lifetime) -> Channel:
        writer, role = life.writer, life.writer.role
        clustered = any(task.multicast for task in writer.tasks)
        lanes = {
            use.role: WARP_SIZE if not clustered and any(instruction_of(t).issuer == "each" for t in use.tasks) else 1
            for use in life.readers
        }
        blocks = math.prod(self.unit.cluster.values()) if clustered else 1
        readers = sum(self.arrivals(reader) * count for reader, count in lanes.items()) * blocks
        writers = 1 if life.is_transfer else self.arrivals(role) * WARP_SIZE
        channel = Channel(life.buffers, life.stages, writers, readers, clustered)
        self.before[writer.first].append(Wait(role, channel, "empty", alone=life.is_transfer))
        if life.is_transfer:
            self.before[writer.first].append(Arrive(role, channel, "full", self.transferred(life)))
        else:
            self.after[writer.last] += [*self.publication(life, "warp"), Arrive(role, channel, "full", lanes=WARP_SIZE)]
        self.after[writer.last].append(Advance(role, channel, "write"))
        for use in life.readers:
            entries = [instruction_of(task) for task in use.tasks]
            gathers = any(entry.issuer != "warpgroup" for entry in entries) and not self.unit.runs_alone(use.role)
            release = Release(use.role, channel, int(any(entry.queue for entry in entries)), gathers, lanes[use.role])
            self.before[use.first].append(Wait(use.role, channel, "full"))
            self.after[use.last] += [Advance(use.role, channel, "read"), release]
        return channel

    def within_role(self, life: _Lifetime) -> Channel:
        channel, writer, (reader,) = Channel(life.buffers, life.stages), life.writer, life.readers
        scope: Scope = "role"
        source, sink = self.body[writer.last], self.body[reader.last]
        if (
            len(writer.tasks) == len(reader.tasks) == 1
            and isinstance(source, Task)
            and isinstance(sink, Task)
            and (bands := _bands(source, sink, self.unit.storage.shapes[source.name]))
        ):
            scope = "warp"
            self.body[writer.last], self.body[reader.last] = replace(source, bands=bands), replace(sink, bands=bands)
        self.before[writer.first] += [Complete(writer.role, channel, life.stages), Sync(writer.role, scope)]
        self.after[writer.last] += [*self.publication(life, scope), Advance(writer.role, channel, "write")]
        self.after[reader.last].append(Advance(writer.role, channel, "read"))
        return channel

    def transferred(self, life: _Lifetime) -> int:
        total = 0
        for task, loops in descend(self.body[life.writer.first : life.writer.last + 1]):
            if isinstance(task, Task) and task.name in life.buffers:
                trips, measure = [as_int(loop.stop) or 0 for loop in loops], instruction_of(task).transferred
                if not all(trips):
                    raise ScheduleError(
                        f"build: the number of copies into {task.name} must be constant. Split by factors that divide."
                    )
                assert measure
                with blaming(task):
                    total += measure(task, self.unit.storage) * math.prod(trips)
        return total


def _bands(writer: Task, reader: Task, shape: tuple[int, ...]) -> Bands | None:
    """If each warp writes whole rows that one thread is to copy away, it can copy its own, and wait for no other."""
    wide = [d for d, extent in enumerate(shape) if extent > 1]
    if writer.layout is None or writer.combiner or instruction_of(reader).issuer != "thread" or len(wide) != 2:
        return None
    identical = tuple((d if d in wide else None, 0) for d in range(len(shape)))
    for task, access in ((writer, writer.target), (reader, reader.reads[0])):
        if task.sizes != list(shape) or task.placement(access) != identical:
            return None
    layout, (row, column) = writer.layout, wide
    first = substitute(layout.thread[row], {LANE: ZERO})
    owned = sorted({at + offset[row] for at in layout.positions[row, 0].tolist() for offset in layout.registers})
    starts = [r for r in owned if r - 1 not in owned]
    height = len(owned) // len(starts)
    regular = (
        owned == [start + r for start in starts for r in range(height)] and len(owned) * layout.warps == shape[row]
    )
    aligned = all(divides(ATOM_ROWS, first + amount) for amount in (height, *starts))
    same_columns = (layout.positions[column] == layout.positions[column, :1]).all()
    return (
        Bands(first, tuple(starts), height)
        if regular and aligned and same_columns and owned[-1] + first.high < shape[row]
        else None
    )
