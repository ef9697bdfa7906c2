"""A contraction, row reductions and a second contraction in one kernel, on Hopper.

A block takes some rows of the result and walks along the axis that the second product sums over. At each step
the first product lands in registers, whatever the declaration does to it happens there, and it goes straight
back into the tensor cores as the second product's operand. Sums that need a row's maximum run online.
"""

from contextlib import suppress

from tilesched.errors import ScheduleError
from tilesched.ir.contraction import contraction
from tilesched.ir.expr import Call
from tilesched.ir.rewrite import walk
from tilesched.schedule.handles import Axis, Loop, Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.chain import Chain
from tilesched.schedules.hopper import BARRIER_ROOM, stage_result
from tilesched.schedules.structure import extent

WIDEST = 256
# By the number of math warpgroups: the registers of the loader, of each of them, and of those what is left for tiles.
REGISTERS = {1: (None, None, 208), 2: (24, 240, 200), 3: (32, 160, 128)}


def _padded(width: int) -> int:
    """The bytes of a row of 16-bit elements in whole swizzles."""
    return 64 if width <= 32 else -(-width // 64) * 128


def fuse_chain(s: Schedule, chain: Chain) -> tuple[list[Loop], Loop]:
    """Tile the rows, and put all stages into one loop over the summed axis. Returns the tiles' loops and that."""
    second = chain.second
    m, n, length, depth = (extent(s, axis) for axis in (second.m, second.n, second.k, chain.depth))
    if not (0 < n <= WIDEST and 0 < depth <= WIDEST and n % 8 == 0):
        raise ScheduleError(f"A block holds at most {WIDEST} columns of either product's other operand.")

    def steps_for(rows: int, warpgroups: int) -> list[int]:
        """A thread holds half a register of each product for each column, and a quarter of the rounded operand."""
        return [
            step
            for step in (128, 176, 160, 192, 144, 112, 96, 80, 64, 256, 32, 16)
            if n // 2 + step * 3 // 4 <= REGISTERS[warpgroups][2]
            and (warpgroups < 3 or n <= 192)
            and rows * _padded(depth) + 2 * step * (_padded(depth) + _padded(n)) + BARRIER_ROOM <= s.target.shared_bytes
            and (step - 16 < max(length, 1) and (step >= 64 or length < 64))
        ]

    shapes = [shape for shape in ((128, 2), (192, 3), (64, 1)) if shape[0] - 64 < max(m, 1) and steps_for(*shape)]
    rows, warpgroups = s.choose("rows and warpgroups", shapes)
    step = s.choose("step", steps_for(rows, warpgroups))

    # Two neighbouring blocks can share what they stream, unless a mask gives them different steps.
    values = [s.program.operations[name].value for name in chain.between]
    masked = any(isinstance(e, Call) and e.op == "select" for e in walk(*values))
    blocks = s.choose("cluster", [1] if masked or m <= rows else [2, 1])

    # Row results, such as a log-sum-exp, are tiled alike and join the same loops.
    row_axes = _row_axes(s, chain)
    cuts = [(d, rows * blocks if axis == second.m else 1) for d, axis in enumerate(row_axes)]
    cuts += [(row_axes.index(second.m), rows)] * (blocks > 1)
    tiles = [s.split(row_axes[d], size)[0] for d, size in cuts]
    for axes in chain.row_results.values():
        for tile, (d, size) in zip(tiles, cuts, strict=True):
            s.merge_loops(tile, s.split(axes[d], size)[0])
    for name in reversed(chain.between):
        s.compute_at(name, tiles[-1])

    reductions = [name for name in chain.between[1:] if s.program.operations[name].combiner]
    leader, *followers = sorted(reductions, key=lambda name: s.program.operations[name].combiner != "max")
    loop, _ = s.split(s.axes(leader)[-1], step)
    if s.program.operations[leader].combiner == "max":
        s.online_reduce(followers, loop)
    else:
        for name in followers:
            loop = s.merge_loops(loop, s.split(s.axes(name)[-1], step)[0])
    for name in reversed(chain.between):
        if loop not in s.loops(name):
            s.compute_at(name, loop)
    with suppress(ScheduleError):  # there is no mask
        s.partition_loop(loop)
    return tiles, loop


def _row_axes(s: Schedule, chain: Chain) -> list[Axis]:
    """The tail's axes but its columns, in the order of the second product's."""
    second, tail = chain.second, chain.second.tail.operation(s.program)
    access = next(load for load in tail.reads if load.buffer == second.product.name)
    axes = sorted(s.axes(second.tail), key=lambda axis: access.indices.index(tail.axes[axis.position].var))
    return [axis for axis in axes if axis != second.n]


def schedule_chain(s: Schedule, chain: Chain, tiles: list[Loop], loop: Loop) -> None:
    first, second = chain.first, chain.second
    warpgroups, columns, depth = extent(s, second.m) // 64, extent(s, second.n), extent(s, chain.depth)

    # The first product's rows are loaded once for a tile; the other two operands stream.
    if depth % 16:
        s.unroll(s.split(chain.depth, depth + -depth % 16)[0])  # TMA pads with zeros
    product = contraction(first.operation(s.program))
    assert product
    stepping = {axis.var for axis in product.m + product.n if loop.find(s.program).var in axis.start.variables}
    if product.a.variables & stepping:
        raise ScheduleError(f"The rows of {first.name} must be those of {second.product.name}.")
    held = s.cache_read(product.a.buffer, "shared", first, at=tiles[-1])
    streams = [
        s.cache_read(product.b.buffer, "shared", first, at=loop),
        s.cache_read(second.operands[1], "shared", second.product, at=loop),
    ]
    for stage in (held, *streams):
        s.swizzle(stage, min(_padded(extent(s, s.axes(stage)[-1])), 128))
    s.tensorize([held, *streams], "tma")
    s.tensorize([first, second.product], "wgmma")
    s.pipeline(streams, 2)

    def room(*more: Stage) -> int:
        return s.target.shared_bytes - BARRIER_ROOM - s.shared_bytes([held, *streams, *more])

    staged = stage_result(s, second, columns, room())
    if room(*staged) >= s.shared_bytes(held):
        s.pipeline(held, 2)  # so that the next tile's rows arrive early
    s.pipeline(streams, min(2 + room(*staged) * 2 // s.shared_bytes(streams), 4))

    loader, math, _ = REGISTERS[warpgroups]
    s.specialize([held, *streams], "loader", 4, loader)
    s.specialize([first, *staged, second.tail], "math", 4 * warpgroups, math)
    delayed, in_turns = s.choose(
        "delay and turns", [(a, b) for a in (True, False) for b in (True, False)[warpgroups == 1 :]]
    )
    if delayed:
        s.delay(second.product, after=first)
    if in_turns:
        s.take_turns([first, second.product])

    _spread(s, tiles, loop, paired=len(tiles) == len(s.axes(second.tail)))


def _spread(s: Schedule, tiles: list[Loop], loop: Loop, paired: bool) -> None:
    """Hand the tiles to persistent blocks.

    Where a mask makes them unequal, bands of the other axes walk from short tiles to long ones and back, so that
    each block gets a like share of both.
    """
    if paired:
        s.cluster(tiles[-1])
    *others, last = tiles[:-1] if paired else tiles
    uneven = last.find(s.program).var in loop.find(s.program).stop.variables
    while len(others) > 1:
        others[:2] = [s.fuse(others[0], others[1])]
    s.bind([*others, last])
    s.persist(last)
    if uneven and others:
        count = others[0].find(s.program).stop.high
        s.rasterize(others[0], last, s.choose("band", [b for b in (8, 4, 16, 2, 32, 64, 128, 1) if b <= max(count, 1)]))
