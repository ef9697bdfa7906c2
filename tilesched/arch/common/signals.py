"""The instructions behind waits, arrivals and fences, and the cursors that a role keeps for its channels."""

import math
from collections.abc import Mapping
from contextlib import nullcontext

from tilesched.arch.catalogue import QUEUES
from tilesched.arch.common.numbers import FULL_WARP
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.site import Site
from tilesched.arch.target import WARPGROUP
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import ZERO, Expr, Load, call, cast, const, equal, less
from tilesched.ir.layout import LANE, WARP_SIZE
from tilesched.ir.sync import Advance, Arrive, Channel, Cursor, Drain, Fence, Side, Signal, Sync, Turn, Wait
from tilesched.ir.task import Task
from tilesched.ir.thread import SHARED, THREAD, Code, Pin, While, u32

BARRIER_BYTES = 8
NAMED_BARRIERS = 16
Offsets = Mapping[str | Channel, int]


def barrier_address(offsets: Offsets, channel: Channel, side: Side, stage: Expr) -> Expr:
    return SHARED + offsets[channel] + (stage + channel.stages * (side == "empty")) * BARRIER_BYTES


def emit_block_signal(code: Code, node: Signal, offsets: Offsets) -> None:
    """What all threads of a block do before and after their roles."""
    match node:
        case Fence(_, "init"):
            with code.when(equal(THREAD, 0)):
                for channel in (key for key in offsets if isinstance(key, Channel)):
                    for stage in map(const, range(channel.stages)):
                        code.ptx(
                            "mbarrier.init.shared.b64",
                            u32(barrier_address(offsets, channel, "full", stage)),
                            u32(channel.full_arrivals),
                        )
                        code.ptx(
                            "mbarrier.init.shared.b64",
                            u32(barrier_address(offsets, channel, "empty", stage)),
                            u32(channel.empty_arrivals),
                        )
                code.ptx("fence.mbarrier_init.release.cluster")
        case Sync(_, "block"):
            code.ptx("bar.sync", u32(0))
        case Sync(_, "cluster"):  # orders no data: the fence above is all that the peers need
            code.ptx("barrier.cluster.arrive.relaxed")
            code.ptx("barrier.cluster.wait")


class Signals:
    """Emits the signals of one role, which meets at the named barrier `number`."""

    def __init__(self, site: Site, channels: tuple[Channel, ...], offsets: Offsets, number: int) -> None:
        self.site, self.code, self.offsets, self.number = site, site.code, offsets, number
        self.channels = {name: channel for channel in channels for name in channel.buffers}
        self.cursors: dict[tuple[Channel, Cursor], tuple[Load, Load]] = {}

    def declare(self, node: Signal) -> None:
        if isinstance(node, Advance) or (isinstance(node, Arrive) and node.side == "empty"):
            cursor: Cursor = node.cursor if isinstance(node, Advance) else "release"
            if (node.channel, cursor) not in self.cursors:
                name = f"{node.channel.name}_{cursor}"
                # A writer starts in the phase before the first, in which every stage counts as empty.
                stage, phase = (
                    self.code.register(f"{name}_stage", "int32", ZERO),
                    self.code.register(f"{name}_phase", "uint32", u32(int(cursor == "write"))),
                )
                self.cursors[node.channel, cursor] = stage, phase

    def stage(self, channel: Channel, cursor: Cursor) -> Expr:
        if channel.stages == 1:
            return ZERO
        return self.code.let("stage", cast(INDEX, self.cursors[channel, cursor][0]), (0, channel.stages - 1))

    def barrier(self, channel: Channel, side: Side, cursor: Cursor) -> Expr:
        address = barrier_address(self.offsets, channel, side, self.stage(channel, cursor))
        return self.code.let(f"{channel.name}_{side}", address)

    def aim(self, task: Task) -> None:
        """Point the site at the stages that `task` uses."""
        for name in (task.name, *task.sources):
            if channel := self.channels.get(name):
                stage = self.stage(channel, "write" if name == task.name else "read")
                address = SHARED + self.offsets[name] + stage * self.site.storage.shared(name).bytes
                (self.site.written_at if name == task.name else self.site.read_at)[name] = address
                if name == task.name and channel.full_arrivals:
                    self.site.full_barrier[name] = barrier_address(self.offsets, channel, "full", stage)

    def emit(self, node: Signal) -> None:
        code, site = self.code, self.site
        match node:
            case Wait(_, channel, side, alone):
                with site.one_thread() if alone else nullcontext():
                    self.wait(channel, side, "read" if side == "full" else "write")
            case Arrive(_, channel, "full", expected) if expected:
                with site.one_thread():
                    code.ptx(
                        "mbarrier.arrive.expect_tx.shared.b64",
                        u32(self.barrier(channel, "full", "write")),
                        u32(expected),
                    )
            case Arrive(_, channel, "full"):
                code.ptx("mbarrier.arrive.shared.b64", u32(self.barrier(channel, "full", "write")))
            case Arrive(_, channel, when=when):
                with code.when(Scalars(site).value(when)):
                    self.release(channel, node.lanes)
            case Advance(_, channel, cursor):
                self.advance(channel, cursor)
            case Drain(_, queue, pending, registers):
                code.ptx(QUEUES[queue].wait, pending)
                self.pin(registers)
            case Fence(_, "proxy"):
                code.ptx("fence.proxy.async.shared::cta")
            case Fence(_, queue, registers):
                self.pin(registers)
                code.ptx(QUEUES[queue].fence or "")
            case Turn(_, action):
                self.turn(action)
            case Sync(_, "role") if site.warps > 1:
                code.ptx("bar.sync", u32(self.number), u32(site.warps * WARP_SIZE))
            case Sync():
                code.ptx("bar.warp.sync", u32(FULL_WARP))

    def turn(self, action: str) -> None:
        """Each warpgroup waits at a named barrier of its own, at which the one before it arrives."""
        groups = self.site.warps // WARPGROUP
        own, both = self.site.warp // WARPGROUP, u32(2 * WARPGROUP * WARP_SIZE)
        with self.code.when(equal(own, {"open": groups - 1, "close": 0}.get(action, own))):
            if action in ("take", "close"):
                self.code.ptx("bar.sync", u32(NAMED_BARRIERS - 1 - own), both)
            else:
                self.code.ptx("bar.arrive", u32(NAMED_BARRIERS - 1 - (own + 1) % groups), both)

    def wait(self, channel: Channel, side: Side, cursor: Cursor) -> None:
        address, done = self.barrier(channel, side, cursor), self.code.register("done", "uint32", u32(0))
        with self.code.inside(While((), equal(cast(INDEX, done), 0))):
            self.code.ptx(
                "mbarrier.try_wait.parity.shared::cta.b64", done, u32(address), self.cursors[channel, cursor][1]
            )

    def release(self, channel: Channel, lanes: int) -> None:
        code, address = self.code, u32(self.barrier(channel, "empty", "release"))
        blocks = math.prod(self.site.cluster.values())
        if not channel.clustered:
            with code.when(less(ZERO if self.site.alone else LANE, lanes)):
                code.ptx("mbarrier.arrive.shared.b64", address)
        for rank in () if not channel.clustered else map(const, range(blocks)) if self.site.alone else [LANE]:
            with code.when(less(rank, blocks)):
                code.ptx("mapa.shared::cluster.u32", remote := code.register("remote", "uint32"), address, u32(rank))
                code.ptx("mbarrier.arrive.shared::cluster.b64", remote)
        self.advance(channel, "release")

    def advance(self, channel: Channel, cursor: Cursor) -> None:
        stage, phase = self.cursors[channel, cursor]
        following = self.code.let("next", self.stage(channel, cursor) + 1)
        self.code.assign(stage, following)
        with self.code.when(equal(following, channel.stages)):
            self.code.assign(stage, ZERO)
            self.code.assign(phase, call("bitxor", cast(INDEX, phase), const(1)))

    def pin(self, registers: tuple[str, ...]) -> None:
        for name in registers:
            self.code.add(Pin(self.site.arrays[name]))
