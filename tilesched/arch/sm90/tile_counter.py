"""A dynamic tile scheduler for GPUs without cluster launch control: blocks take their tiles from an atomic counter.

A block starts on the tile of its own number, and the counter numbers those after the first wave. One thread adds to it
as a tile begins, and passes the answer on as the tile ends, through a ring in shared memory that every role reads.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from tilesched.arch.common import lanes
from tilesched.arch.signals import Signals
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import TRUE, Expr, cast, equal, less
from tilesched.ir.lowered.layout import LANE
from tilesched.ir.lowered.sync import Advance, Channel, Cursor
from tilesched.ir.lowered.thread import SHARED, While, u32
from tilesched.ir.program import For, Let
from tilesched.runtime.plan import address_of

_NUMBER_BYTES = 4


@contextmanager
def counted_tiles(signals: Signals, ring: Channel, loop: For, asks: bool, counter: str) -> Iterator[None]:
    """A role's loop over tiles. With `asks`, the role also takes each next one from the tensor `counter`."""
    site, code = signals.site, signals.code
    cursors: tuple[Cursor, ...] = ("read", "write") if asks else ("read",)
    for cursor in cursors:
        signals.declare(Advance("", ring, cursor))
    tile = code.register("tile", "int32", loop.start)
    with code.inside(While((), less(cast(INDEX, tile), loop.stop))):
        if asks:
            taken = code.register("taken", "uint32", u32(0))
            with code.when(first := TRUE if site.alone else equal(site.thread, 0)):
                code.ptx("atom.relaxed.gpu.global.add.u32", taken, cast("uint64", address_of(counter)), u32(1))
        code.add(Let(loop.var, cast(INDEX, tile)))
        yield
        if asks:
            with code.when(first):
                signals.wait(ring, "empty", "write")
                code.ptx("st.shared.b32", _slot(signals, ring, "write"), u32(cast(INDEX, taken) + loop.step))
                code.ptx("mbarrier.arrive.shared.b64", u32(signals.barrier(ring, "full", "write")))
            signals.advance(ring, "write")
        code.assign(tile, _next_tile(signals, ring))


def _slot(signals: Signals, ring: Channel, cursor: Cursor) -> Expr:
    return u32(SHARED + signals.offsets[ring.name] + signals.stage(ring, cursor) * _NUMBER_BYTES)


def _next_tile(signals: Signals, ring: Channel) -> Expr:
    """Each warp reads the next tile's number, and releases its stage."""
    site, code = signals.site, signals.code
    signals.wait(ring, "full", "read")
    code.ptx("ld.shared.b32", number := code.register("number", "uint32"), _slot(signals, ring, "read"))
    if not site.alone:
        lanes.assign_uniform(code, number, number)
        lanes.sync_warp(code)
    with code.when(TRUE if site.alone else equal(LANE, 0)):
        code.ptx("mbarrier.arrive.shared.b64", u32(signals.barrier(ring, "empty", "read")))
    signals.advance(ring, "read")
    return cast(INDEX, number)
