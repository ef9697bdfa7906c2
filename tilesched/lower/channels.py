"""Derive a pipeline (channel) for each tile of shared memory or TMEM, and insert its waits and arrivals."""

import math
from collections import Counter, defaultdict
from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import TRUE, as_int
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.lowered.sync import (
    Advance,
    Arrive,
    Channel,
    Complete,
    CompleteAndSync,
    Fence,
    Handover,
    Reach,
    Scope,
    Side,
    Sync,
    Wait,
)
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Body, Nest, Statement, descend, transform_bodies
from tilesched.lower.bands import find_bands
from tilesched.lower.lifetimes import Lifetime, Use, lifetimes
from tilesched.lower.unit import Unit, blaming, role_of, tasks_in


def derive_channels(unit: Unit) -> Unit:
    channels: dict[Channel, None] = {}
    stored = {task.name for task in unit.tasks if unit.storage.memory(task.name) == "global"}

    def mark(body: Body, _: Nest | None) -> list[Statement]:
        marks = _Marks(unit, body, lifetimes(unit, body))
        for life in marks.lives:
            derive = marks.lend if life.lent else marks.between_roles if life.crosses else marks.within_role
            channels[derive(life)] = None
        for n, node in enumerate(body):
            if isinstance(node, Task) and (
                (node.fresh is not TRUE and unit.storage.memory(node.name) in ("global", "shared"))
                or not stored.isdisjoint(node.sources)
            ):
                marks.before[n].append(Sync(role_of(node), "role"))  # other threads may have written what it reads
            if isinstance(node, Task) and _loads_twice(unit, node):
                marks.after[n].append(Sync(role_of(node), "role"))
        return marks.statements()

    marked = transform_bodies(unit.body, mark)
    for name, count in Counter(name for channel in channels for name in channel.buffers).items():
        if count > 1:
            raise ScheduleError(
                f"build: {name} has different readers from one unrolled iteration to the next, so they cannot share "
                "its barriers. Give each reader a copy of its own with cache_read."
            )
    return replace(unit, body=marked, channels=tuple(channels))


def _loads_twice(unit: Unit, task: Task) -> bool:
    """Whether several threads of a task may load one element of an input that the launch then overwrites."""
    buffers = unit.storage.buffers
    if not any(buffers[name].overwritten for name in task.sources) or buffers[task.name].memory == "global":
        return False
    if task.layout is None:
        return bool(task.combiner)
    return task.layout.first_holder(range(len(task.layout.positions))) is not TRUE


class _Protocol:
    """The barriers of a channel between roles, and how each side signals them."""

    def __init__(self, unit: Unit, life: Lifetime, has_empty_barrier: bool = True) -> None:
        self.unit, self.life = unit, life
        self.led = any(unit.leads(use.role) for use in life.readers)
        blocks = unit.cluster_size if any(task.multicast for task in life.writer.tasks) else 0
        self.release_masks = tuple(map(self.release_mask, range(blocks)))
        full = 1 if life.is_transfer else self.arrivals(life.writer, "full")
        empty = sum(self.arrivals(use, "empty") for use in life.readers) if has_empty_barrier else 0
        self.channel = Channel(life.buffers, life.stages, full, empty, self.release_masks, self.led, life.lent)

    def release_mask(self, rank: int) -> int:
        """The mask of CTAs whose multicasts fill the stages that CTA `rank` releases: its own, or its pair's."""
        readers = (rank // 2 * 2, rank // 2 * 2 + 1) if self.led else (rank,)
        tasks = self.life.writer.tasks
        return sum({1 << peer for reader in readers for t in tasks for peer in self.unit.peers(reader, t.multicast)})

    def reach(self, use: Use, side: Side) -> Reach:
        if self.release_masks:
            return "cluster"
        if self.unit.leads(use.role):
            return "pair"
        return "leader" if (self.led if side == "full" else self.unit.leads(self.life.writer.role)) else "block"

    def lanes(self, use: Use, side: Side) -> int:
        separately = any(entry.issuer == "each" for entry in use.entries)
        return WARP_SIZE if separately and self.reach(use, side) == "block" else 1

    def arrivals(self, use: Use, side: Side) -> int:
        """How many arrivals `use` makes at one barrier in each phase."""
        senders = {"cluster": sum(release_mask & 1 for release_mask in self.release_masks), "leader": 2}
        blocks = senders.get(self.reach(use, side), 1)
        if use.commits:
            return max(blocks // 2 if self.unit.paired else blocks, 1)
        warps = 1 if self.unit.is_single_thread(use.role) else self.unit.roles[use.role].warps
        return warps * self.lanes(use, side) * blocks

    def wait(self, use: Use, side: Side) -> Wait:
        alone = (use.commits and self.unit.roles[use.role].warps > 1) or (side == "empty" and self.life.is_transfer)
        return Wait(use.role, self.channel, side, alone=alone)

    def handover(self, use: Use, side: Side) -> list[Statement]:
        advance = Advance(use.role, self.channel, "write" if side == "full" else "read")
        if side == "empty" and not self.channel.empty_arrivals:
            return [advance]
        arrival = Arrive(use.role, self.channel, side, lanes=self.lanes(use, side), reach=self.reach(use, side))
        if use.commits:
            return [advance, Handover(use.role, replace(arrival, commits=True), 0)]
        fences = ["before sync"] if any(entry.fenced for entry in use.entries) else []
        refilled = self.life.is_transfer and not all(entry.is_asynchronous for entry in use.entries)
        if _needs_proxy_fence(self.unit, self.life) if side == "full" else refilled:
            fences.append("proxy")
        gathers = any(entry.issuer != "warpgroup" for entry in use.entries) and not self.unit.is_single_thread(use.role)
        age = int(any(entry.queue and entry.queue.counted for entry in use.entries))
        return [advance, Handover(use.role, arrival, age, tuple(fences), gathers)]


def _needs_proxy_fence(unit: Unit, life: Lifetime) -> bool:
    asynchronous = any(entry.is_asynchronous for use in life.readers for entry in use.entries)
    return asynchronous and unit.storage.memory(life.buffers[0]) == "shared"


class _Marks:
    def __init__(self, unit: Unit, body: Body, lives: list[Lifetime]) -> None:
        self.unit, self.body, self.lives = unit, list(body), lives
        self.before: dict[int, list[Statement]] = defaultdict(list)
        self.after: dict[int, list[Statement]] = defaultdict(list)

    def statements(self) -> list[Statement]:
        return [marked for n, node in enumerate(self.body) for marked in (*self.before[n], node, *self.after[n])]

    def between_roles(self, life: Lifetime) -> Channel:
        protocol, writer = _Protocol(self.unit, life, not self.is_aliased(life)), life.writer
        channel = protocol.channel
        if channel.empty_arrivals:
            self.before[writer.first].append(protocol.wait(writer, "empty"))
        if life.is_transfer:
            expected_bytes = self.transferred(life) * (2 if channel.led else 1)
            self.before[writer.first].append(Arrive(writer.role, channel, "full", expected_bytes))
            self.after[writer.last].append(Advance(writer.role, channel, "write"))
        else:
            # Order these writes after the async proxy's reads of the stage's previous contents.
            if _needs_proxy_fence(self.unit, life):
                self.before[writer.first].append(Fence(writer.role, "proxy"))
            self.after[writer.last] += protocol.handover(writer, "full")
        for use in life.readers:
            self.before[use.first].append(protocol.wait(use, "full"))
            self.after[use.last] += protocol.handover(use, "empty")
        return channel

    def is_aliased(self, life: Lifetime) -> bool:
        """Whether the tile shares TMEM with another. Each one's full barrier then acts as the other's empty barrier."""
        place_of = self.unit.storage.place_of
        name = life.buffers[0]
        names = {x for x in self.unit.storage.shapes if place_of(x) == place_of(name)}
        if len(names) == 1:
            return False
        found = [other for other in self.lives if other.buffers[0] in names]
        if len(names) == len(found) == 2 and not any(other.lent for other in found):
            host, guest = sorted(found, key=lambda other: other.buffers[0] != place_of(name))
            agents = [[use.agent for use in other.readers] for other in (guest, host)]
            if agents == [[host.writer.agent], [guest.writer.agent]] and host.readers[0].last < guest.writer.first:
                return True
        guest_name = min(names - {place_of(name)})
        raise ScheduleError(
            f"build: {guest_name} can take the place of {place_of(name)} only in the same loop, if the role that "
            f"has read all of {place_of(name)} then writes it, for the role that wrote {place_of(name)}."
        )

    def within_role(self, life: Lifetime) -> Channel:
        channel, writer, (reader,) = Channel(life.buffers, life.stages), life.writer, life.readers
        role, proxy, written = writer.role, _needs_proxy_fence(self.unit, life), Advance(writer.role, channel, "write")
        if self.unit.storage.memory(life.buffers[0]) == "tmem":  # MMAs run in order; threads keep to their rows
            self.is_aliased(life)
            self.after[writer.last].append(written)
        elif life.is_queued:
            self.before[writer.first].append(CompleteAndSync(role, channel, life.stages))
            self.after[writer.last].append(written)
            self.before[reader.first].append(CompleteAndSync(role, channel, 1, True, proxy))
        else:
            scope = self.scope(life)
            if life.stages > 1 and all(entry.kind for entry in reader.entries):  # one barrier also frees the next stage
                self.after[writer.last].append(Complete(role, channel, life.stages - 1))
            else:
                self.before[writer.first] += [Complete(role, channel, life.stages), Sync(role, scope)]
            if proxy:
                self.after[writer.last].append(Fence(role, "proxy"))
            self.after[writer.last] += [Sync(role, scope), written]
        self.after[reader.last].append(Advance(role, channel, "read"))
        return channel

    def scope(self, life: Lifetime) -> Scope:
        writer, (reader,) = life.writer, life.readers
        source, sink = self.body[writer.last], self.body[reader.last]
        if (
            len(writer.tasks) == len(reader.tasks) == 1
            and isinstance(source, Task)
            and isinstance(sink, Task)
            and (bands := find_bands(source, sink, self.unit.storage.shapes[source.name]))
        ):
            self.body[writer.last], self.body[reader.last] = replace(source, bands=bands), replace(sink, bands=bands)
            return "warp"
        return "role"

    def lend(self, life: Lifetime) -> Channel:
        """Alternate a TMEM accumulator between the threads that fill or rescale it (holder) and the MMAs (borrower)."""
        protocol, holder, (borrower,) = _Protocol(self.unit, life), life.writer, life.readers
        self.is_aliased(life)

        def mark(marks: _Marks, positions: range) -> None:
            held = None
            for n in positions:
                node = marks.body[n]
                users = {instruction_of(task).commits for task in tasks_in([node]) if task.touches(life.buffers)}
                if users == {False}:
                    if held is None:
                        marks.before[n].append(protocol.wait(holder, "empty"))
                    held = n
                elif users == {True}:
                    if held is None:
                        marks.before[n] += [protocol.wait(holder, "empty"), *protocol.handover(holder, "full")]
                    else:
                        marks.after[held] += protocol.handover(holder, "full")
                    marks.before[n].append(protocol.wait(borrower, "full"))
                    marks.after[n] += protocol.handover(borrower, "empty")
                    held = None
                elif users:
                    assert isinstance(node, Nest)
                    mark(inner := _Marks(self.unit, node.body, []), range(len(node.body)))
                    marks.body[n], held = replace(node, body=tuple(inner.statements())), None

        mark(self, range(holder.first, holder.last + 1))
        return protocol.channel

    def transferred(self, life: Lifetime) -> int:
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
