"""Ping-pong across tiles: with a two-stage register accumulator, two copies of the consumer role alternate tiles.

One copy's epilogue then overlaps the other's mainloop. Both read the same pipelines, so each advances its cursors past
the other's tiles. An mbarrier shows only its phase parity, so neither may wait on a pipeline until the other has
finished its waits for the previous tile.
"""

from dataclasses import replace

from tilesched.arch.target import BLOCK_WARPS
from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Load, Var, equal
from tilesched.ir.lowered.sync import Advance, Arrive, Channel, Complete, Handover, Signal, Sync, Wait
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Body, For, If, Let, Nest, Statement, descend, transform
from tilesched.ir.text import listing, unique
from tilesched.lower.roles import share_of
from tilesched.lower.unit import Unit, role_of

TURN = Var("turn", "turn", INDEX, 0, 1)
"""Which of the two copies has this tile."""


def ping_pong_tiles(unit: Unit) -> Unit:
    staged = [t for t in unit.tasks if t.name in unit.storage.registers and unit.storage.buffers[t.name].stages > 1]
    if not staged:
        return unit
    *before, tiles = unit.body
    if len(roles := list(dict.fromkeys(map(role_of, staged)))) > 1:
        raise ScheduleError(f"build: only one role can have two stages of its registers, not {listing(roles)}.")
    is_dynamic = unit.steals or unit.counter
    if not isinstance(tiles, For) or tiles.kind != "block" or is_dynamic or any(x.ping_pong for x in unit.tasks):
        raise ScheduleError(
            f"build: the two stages of {staged[0].name} alternate tiles (ping-pong), so they need persist, "
            "and cannot go with dynamic=True or take_turns."
        )
    if unit.warps + unit.roles[roles[0]].warps > BLOCK_WARPS:
        raise ScheduleError(f"build: with {roles[0]} twice, the roles have more than a block's {BLOCK_WARPS} warps.")
    twin, own = _Twin(unit, roles[0]), tuple(n for n in share_of(unit, tiles.body, roles[0]) if not isinstance(n, Let))
    copies = {roles[0]: own, twin.role: transform(own, twin.statement)}
    order_barriers = [Channel((), 1, unit.roles[roles[0]].warps, label=f"{role}_turn") for role in copies]

    body = [*transform(tiles.body, lambda node: [] if getattr(node, "role", None) == roles[0] else None)]
    body.append(Let(TURN, tiles.var // tiles.step % 2))
    for number, (role, work) in enumerate(copies.items()):
        last = max((n + 1 for n, node in enumerate(work) if _waits_at(node, twin.common)), default=0)
        passed = Sync(role, "warp"), Arrive(role, order_barriers[number], "full")
        taken = Wait(role, order_barriers[1 - number], "full"), Advance(role, order_barriers[1 - number], "read")
        body.append(If((*work[:last], *passed, *work[last:]), equal(TURN, number)))
        body.append(If((*_skipping(work, twin.common), *taken), equal(TURN, 1 - number)))
    return replace(
        unit,
        body=(*before, replace(tiles, body=tuple(body))),
        storage=twin.storage,
        roles={
            name: replace(role, name=name)
            for role in unit.roles.values()
            for name in (copies if role.name in copies else [role.name])
        },
        channels=(*unit.channels, *twin.channels.values(), *order_barriers),
    )


class _Twin:
    """The second copy of a role. It duplicates the shared buffers that no other role uses."""

    def __init__(self, unit: Unit, role: str) -> None:
        self.role = unique(role, unit.roles)
        others = [task for task in unit.tasks if task.role != role]
        self.common = {channel for channel in unit.channels if any(task.touches(channel.buffers) for task in others)}
        self.storage = unit.storage.copy()
        self.names: dict[str, str] = {}
        self.channels: dict[Channel, Channel] = {}
        for channel in (channel for channel in unit.channels if channel not in self.common):
            for old in channel.buffers:
                self.names[old] = new = unique(old, self.storage.buffers)
                self.storage.buffers[new] = replace(self.storage.buffers[old], name=new)
                self.storage.shapes[new] = self.storage.shapes[old]
            self.channels[channel] = replace(channel, buffers=tuple(self.names[old] for old in channel.buffers))

    def statement(self, node: Statement) -> list[Statement] | None:
        if isinstance(node, Task):
            task = node.redirected(lambda x: Load(self.names.get(x.buffer, x.buffer), x.indices, x.dtype))
            return [replace(task, role=self.role)]
        if isinstance(node, Handover):
            arrival = replace(node.arrival, role=self.role, channel=self.channels.get(node.channel, node.channel))
            node = replace(node, arrival=arrival)
        elif isinstance(node, Wait | Arrive | Advance | Complete):
            node = replace(node, channel=self.channels.get(node.channel, node.channel))
        return [replace(node, role=self.role)] if isinstance(node, Signal) else None


def _waits_at(node: Statement, channels: set[Channel]) -> bool:
    return any(isinstance(inner, Wait) and inner.channel in channels for inner, _ in descend([node]))


def _skipping(work: Body, channels: set[Channel]) -> Body:
    """`work` reduced to its cursor advances in `channels`, for skipping the other copy's tile."""

    def skip(node: Statement) -> list[Statement] | None:
        if isinstance(node, Handover) and node.channel in channels:
            return [Advance(node.role, node.channel, node.arrival.cursor)]
        return None if isinstance(node, Nest | Let) or (isinstance(node, Advance) and node.channel in channels) else []

    return transform(work, skip)
