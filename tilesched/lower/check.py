"""Run the derived synchronisation on small trip counts, to find deadlocks and unordered accesses.

Two blocks stand for a cluster, and two warps for a role. Every access has a bit, and every warp a set of
the accesses that it *knows* to be complete; barriers pass such sets on. An access is in order only if the
warp knows of all that conflict with it, so the verdict does not depend on how the warps interleave here.
"""

from __future__ import annotations

import math
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from fractions import Fraction

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import TRUE, Var
from tilesched.ir.program import Alloc, Body, For, If, Let, descend
from tilesched.ir.sync import Advance, Arrive, Channel, Drain, Fence, Sync, Turn, Wait
from tilesched.ir.task import Task
from tilesched.lower.unit import Unit

_TILES = 3


def check_synchronisation(unit: Unit) -> Unit:
    if unit.channels:
        many = max(channel.stages for channel in unit.channels) + 2
        counts = [
            n.var
            for body in unit.streams.values()
            for n, _ in descend(body)
            if isinstance(n, Let) and n.var.kind == "trips"
        ]
        for trips in (many, 1, 0) if any(var.low < var.high for var in counts) else (many,):
            _Machine(unit, trips, many).run()
    return unit


def _fault(text: str) -> ScheduleError:
    return ScheduleError(f"build: the schedule cannot be synchronised: {text}.")


@dataclass(frozen=True)
class _Access:
    bit: int
    fenced: int
    """The bit that says that the asynchronous proxy sees it too."""
    task: Task
    writes: bool
    generation: int
    instance: tuple[int, str, int]
    band: int | None


@dataclass
class _Barrier:
    expected: int
    arrived: int = 0
    bytes: Fraction = Fraction(0)
    known: int = 0
    phases: list[int] = field(default_factory=list)

    def signal(self, known: int, arrivals: int = 0, transferred: Fraction | int = 0) -> None:
        self.known, self.arrived, self.bytes = self.known | known, self.arrived + arrivals, self.bytes + transferred
        if self.arrived > self.expected:
            raise _fault("a barrier gets more arrivals than it counts")
        if self.arrived == self.expected and not self.bytes:
            self.phases.append(self.known)
            self.arrived = 0


class _Machine:
    def __init__(self, unit: Unit, trips: int, many: int) -> None:
        self.unit, self.trips, self.many, self.bits = unit, trips, many, 0
        self.blocks = math.prod(unit.cluster.values()) if any(channel.clustered for channel in unit.channels) else 1
        self.channels = {name: channel for channel in unit.channels for name in channel.buffers}
        self.barriers: dict[object, _Barrier] = {}
        self.accesses: dict[tuple[int, str, int], list[_Access]] = defaultdict(list)
        self.turns: dict[tuple[int, str], int] = {}
        self.ranks = range(min(self.blocks, 2))
        self.made = [(self.bit(), self.bit()) for _ in self.ranks]  # each block's barriers: initialised, and fenced
        self.remote: list[int] = [0 for _ in self.ranks]  # the signals that each block has got from its peer
        self.warps = [
            _Warp(self, rank, role.name, number, weight)
            for rank in self.ranks
            for role in unit.roles.values()
            for number, weight in enumerate([1] if unit.runs_alone(role.name) else [1, role.warps - 1])
            if weight
        ]

    def bit(self) -> int:
        self.bits += 1
        return 1 << self.bits

    def barrier(self, key: object, expected: int) -> _Barrier:
        return self.barriers.setdefault(key, _Barrier(expected))

    def run(self) -> None:
        running = {warp: warp.run() for warp in self.warps}
        while running:
            before = sum(warp.steps for warp in self.warps)
            waiting = {warp: next(steps, None) for warp, steps in running.items()}
            running = {warp: steps for warp, steps in running.items() if waiting[warp]}
            if running and len(running) == len(waiting) and before == sum(warp.steps for warp in self.warps):
                stuck = dict.fromkeys(f"{warp.role} cannot get past '{waiting[warp]}'" for warp in running)
                raise _fault(f"it would deadlock, since {', and '.join(stuck)}. More pipeline stages may help")
        for warp in self.warps:
            if self.remote[warp.rank] & ~warp.known:
                raise _fault("a block may leave while its peer still signals it")


class _Warp:
    def __init__(self, machine: _Machine, rank: int, role: str, number: int, weight: int) -> None:
        self.machine, self.rank, self.role, self.number, self.weight = machine, rank, role, number, weight
        self.alone, self.steps, self.tasks = machine.unit.runs_alone(role), 0, 0
        self.makes_barriers = number == 0 and role == next(iter(machine.unit.roles))
        self.known = machine.made[rank][0] if self.makes_barriers else 0
        self.lanes_know = 0  # what single lanes have done or seen, until the warp next meets
        self.unfenced: list[_Access] = []
        self.cursors: Counter[object] = Counter()
        self.queues: dict[str, list[tuple[int, Task]]] = defaultdict(list)
        self.touched: set[str] = set()  # registers that ordinary instructions have used since their last fence

    def run(self) -> Iterator[str]:
        unit = self.machine.unit
        yield from self.execute((*unit.prologue, *unit.streams[self.role], *unit.epilogue), {})
        for queue, groups in self.queues.items():
            if groups:
                raise _fault(f"{self.role} ends while {groups[0][1].name} is still in the {queue} queue")

    def execute(self, body: Body, values: dict[Var, int]) -> Iterator[str]:
        """Yields what it is waiting for, as long as it must."""
        for node in body:
            self.steps += 1
            match node:
                case Let(var) if var.kind == "trips":
                    wanted = self.machine.trips if var.low < var.high else var.low
                    values[var] = min(max(wanted, var.low), var.high, self.machine.many)
                case For(inner, var, stop, start, _, kind):
                    for i in (
                        range(_TILES) if kind == "block" else range(evaluate(start, values), evaluate(stop, values))
                    ):
                        yield from self.execute(inner, {**values, var: i})
                case If(inner, condition) if evaluate(condition, values):
                    yield from self.execute(inner, values)
                case Alloc(name):
                    self.touched.add(name)
                case Task():
                    self.perform(node)
                case Wait() if not (node.alone and self.number):
                    yield from self.wait(node)
                case Arrive() if evaluate(node.when, values) and not (node.bytes and self.number):
                    self.arrive(node)
                case Advance(_, channel, cursor):
                    self.cursors[channel, cursor] += 1
                case Drain(_, queue, pending):
                    self.drain(queue, pending)
                case Fence(_, kind, registers):
                    self.fence(kind, registers)
                case Turn():
                    yield from self.turn(node)
                case Sync():
                    yield from self.meet(node)

    def mbarrier(self, rank: int, channel: Channel, side: str, generation: int) -> _Barrier:
        if sum(self.machine.made[rank]) & ~self.known:
            raise _fault(f"{self.role} uses a barrier of {channel.name} that may not be initialised yet")
        expected = channel.full_arrivals if side == "full" else channel.empty_arrivals
        return self.machine.barrier((rank, channel, side, generation % channel.stages), expected)

    def wait(self, node: Wait) -> Iterator[str]:
        generation = self.cursors[node.channel, "read" if node.side == "full" else "write"]
        barrier = self.mbarrier(self.rank, node.channel, node.side, generation)
        phases = generation // node.channel.stages + (node.side == "full")
        while len(barrier.phases) < phases:
            yield str(node)
        if len(barrier.phases) > phases:
            raise _fault(f"{self.role} may miss a phase of the barrier at '{node}'")
        self.known |= barrier.phases[-1] if phases else 0

    def arrive(self, node: Arrive) -> None:
        channel, machine = node.channel, self.machine
        if node.side == "full":
            barrier = self.mbarrier(self.rank, channel, "full", self.cursors[channel, "write"])
            barrier.signal(self.known, 1 if node.bytes else self.weight * node.lanes, -node.bytes)
            return
        blocks = machine.blocks - 1 if channel.clustered and self.rank else 1
        for rank in machine.ranks if channel.clustered else [self.rank]:
            if rank != self.rank:
                machine.remote[rank] |= (bit := machine.bit())
                self.known |= bit
            self.mbarrier(rank, channel, "empty", self.cursors[channel, "release"]).signal(
                self.known, self.weight * node.lanes * blocks
            )
        self.cursors[channel, "release"] += 1

    def meet(self, node: Sync) -> Iterator[str]:
        self.known, self.lanes_know = self.known | self.lanes_know, 0
        if node.scope == "warp":
            return
        key = {"role": (self.rank, self.role), "block": (self.rank,), "cluster": ()}[node.scope]
        barrier = self.machine.barrier(
            key, sum((warp.rank, warp.role)[: len(key)] == key for warp in self.machine.warps)
        )
        phase = len(barrier.phases)
        barrier.signal(self.known, 1)
        while len(barrier.phases) == phase:
            yield str(node)
        self.known |= barrier.phases[phase]

    def turn(self, node: Turn) -> Iterator[str]:
        """The role's two warps stand for its first warpgroup and its last."""
        holders, role = self.machine.turns, (self.rank, self.role)
        if node.action == "take" or (node.action == "close" and not self.number):
            while holders.get(role) != self.number:
                yield str(node)
            del holders[role]
        elif node.action == "pass" or (node.action == "open" and self.number):
            holders[role] = 1 - self.number

    def fence(self, kind: str, registers: tuple[str, ...]) -> None:
        if kind == "init":
            self.known |= self.machine.made[self.rank][1] if self.makes_barriers else 0
        elif kind == "proxy":
            self.lanes_know |= sum(access.fenced for access in self.unfenced)
            self.unfenced = []
        self.touched -= set(registers)

    def drain(self, queue: str, pending: int) -> None:
        groups = self.queues[queue]
        while len(groups) > pending:
            bits, task = groups.pop(0)
            if self.alone or instruction_of(task).issuer == "warpgroup":
                self.known |= bits
            else:
                self.lanes_know |= bits

    def perform(self, task: Task) -> None:
        entry, machine = instruction_of(task), self.machine
        self.tasks += 1
        if entry.issuer == "thread" and self.number and not task.bands:
            return
        self.use_registers(task)
        bits = sum(self.access(task, self.rank, name, False) for name in task.sources if name in machine.channels)
        if task.name in machine.channels and entry.transferred:
            channel = machine.channels[task.name]
            share = Fraction(machine.blocks - 1 if self.rank else 1, machine.blocks) if task.multicast else 1
            for rank in machine.ranks if task.multicast else [self.rank]:
                barrier = self.mbarrier(rank, channel, "full", self.cursors[channel, "write"])
                barrier.signal(
                    self.access(task, rank, task.name, True), 0, share * entry.transferred(task, machine.unit.storage)
                )
        elif task.name in machine.channels:
            bits |= self.access(task, self.rank, task.name, True)
        if entry.queue:
            self.queues[entry.queue.name].append((bits, task))
        else:
            self.lanes_know |= bits

    def use_registers(self, task: Task) -> None:
        queue = instruction_of(task).queue
        used = {name for name in (task.name, *task.sources) if name in self.machine.unit.storage.registers}
        for _, other in (group for groups in self.queues.values() for group in groups):
            continues = queue and queue == instruction_of(other).queue and other.name == task.name
            if not continues and (other.name in used or task.name in used.intersection(other.sources)):
                raise _fault(f"{task.name} uses registers that {other.name} may still have in flight")
        if queue and queue.fence and used & self.touched:
            raise _fault(f"{task.name} takes the registers of {min(used & self.touched)} without a fence")
        self.touched |= set() if queue else used

    def access(self, task: Task, rank: int, name: str, writes: bool) -> int:
        machine, channel = self.machine, self.machine.channels[name]
        generation = self.cursors[channel, "write" if name == task.name else "read"]
        earlier = machine.accesses[rank, name, generation % channel.stages]
        asynchronous, bit = instruction_of(task).is_asynchronous, machine.bit()
        band = self.number if task.bands and writes != asynchronous else None
        new = _Access(
            bit,
            machine.bit() if writes and not asynchronous else 0,
            task,
            writes,
            generation,
            (self.rank, self.role, self.tasks),
            band,
        )
        overlapping = [old for old in earlier if None in (band, old.band) or band == old.band]
        if not writes and not any(old.writes and old.generation == generation for old in overlapping):
            raise _fault(f"{task.name} may read {name} before it is written")
        for old in overlapping:
            pieces = (
                writes
                and old.writes
                and old.generation == generation
                and (task.fresh is TRUE or old.instance == new.instance)
            )
            if pieces or not (writes or old.writes):
                continue
            if not old.bit & self.known or old.generation > generation:
                verb = "overwrite" if writes else "read"
                raise _fault(f"{task.name} may {verb} {name} before {old.task.name} has finished with it")
            if asynchronous and not writes and old.generation == generation and old.fenced & ~self.known:
                raise _fault(f"{task.name} reads {name} without a proxy fence after its writes")
        if writes:
            earlier[:] = [old for old in earlier if old.generation >= generation - channel.stages]
            self.unfenced.append(new)
        earlier.append(new)
        return bit
