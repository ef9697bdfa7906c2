"""A matrix product with an elementwise tail, on Hopper.

One warpgroup loads operand tiles into a ring of stages. Up to three others multiply them into registers,
apply the tail there, and hand the result to TMA a few columns at a time. Blocks are persistent, so the
loader fills the ring for the next tile during the tail of this one.
"""

from tilesched.schedule.schedule import Schedule
from tilesched.schedules.hopper import BARRIER_ROOM, stage_result
from tilesched.schedules.structure import Matmul, extent

LOADER_REGISTERS = {1: None, 2: 40, 3: 32}
MATH_REGISTERS = {1: None, 2: 232, 3: 160}
"""By the number of math warpgroups. With one, all threads have the most registers anyway."""
LARGEST_ACCUMULATOR = {1: 208, 2: 200, 3: 128}
WIDEST_INSTRUCTION = {1: 256, 2: 256, 3: 192}
MOST_STAGES = 12


def schedule_matmul(s: Schedule, matmul: Matmul) -> None:
    product, tail = matmul.product, matmul.tail
    m, n, k = (extent(s, axis) for axis in (matmul.m, matmul.n, matmul.k))

    # The tile. Each warpgroup takes 64 rows at a time, and all the columns that its registers can hold.
    shapes = [(128, 2), (64, 1), (128, 1), (192, 3), (256, 2), (384, 3), (192, 1), (384, 2)]
    rows, warpgroups = s.choose("rows and warpgroups", [shape for shape in shapes if shape[0] - 64 < max(m, 1)])
    widest = min(LARGEST_ACCUMULATOR[warpgroups] * 128 * warpgroups // rows, WIDEST_INSTRUCTION[warpgroups])
    columns = s.choose("columns", [c for c in (*range(256, 16, -16), 16, 8) if c <= widest and (c - 16 < n or c == 8)])
    depth = s.choose("depth", [d for d in (64, 128, 32, 16) if d < 2 * k and (d > 16 or k < 32)] or [16])

    # The grid. The blocks of a cluster are neighbours, and fetch what they both need only once.
    clusters = [(2, 1), (1, 1), (1, 2), (2, 2), (4, 1), (1, 4)]
    across_m, across_n = s.choose(
        "cluster", [(x, y) for x, y in clusters if (x - 1) * rows < max(m, 1) and (y - 1) * columns < max(n, 1)]
    )
    batches = [s.split(axis, 1)[0] for axis in s.axes(tail) if axis not in (matmul.m, matmul.n)]
    tiles = [s.split(matmul.m, rows * across_m)[0], s.split(matmul.n, columns * across_n)[0]]
    ranks = [
        s.split(axis, size)[0]
        for axis, size, count in ((matmul.m, rows, across_m), (matmul.n, columns, across_n))
        if count > 1
    ]
    counts = {"m": -(-m // (rows * across_m)), "n": -(-n // (columns * across_n))}
    bands = [(axis, band) for band in (8, 4, 16, 2, 32) for axis in counts if band < 2 * counts[axis]]
    one_wave = not batches and counts["m"] * counts["n"] * across_m * across_n <= s.target.device.multiprocessors
    banded, band = s.choose("band", bands[: 1 if one_wave else None] or [("m", 1)])
    if banded == "n":
        s.reorder(tiles := tiles[::-1])
    s.bind([*batches, *tiles])
    s.rasterize(tiles[0], tiles[1], band)
    s.persist(tiles[0])
    for rank in ranks:
        s.cluster(rank)

    # The main loop.
    s.compute_at(product, (ranks or tiles)[-1])
    for axis in s.axes(product)[len(s.axes(tail)) :]:
        if axis != matmul.k:
            s.split(axis, 1)
    s.split(matmul.k, depth)
    loads = [s.cache_read(operand, "shared", product) for operand in matmul.operands]
    s.swizzle(loads, s.choose("swizzle", [width for width in (128, 64, 32) if width <= 2 * depth]))
    s.tensorize(loads, "tma")
    s.tensorize(product, "wgmma")

    staged = stage_result(s, matmul, columns, s.target.shared_bytes)
    room = s.target.shared_bytes - BARRIER_ROOM - s.shared_bytes(staged)
    s.pipeline(loads, max(min(room // s.shared_bytes(loads), MOST_STAGES), 2))
    s.specialize(loads, "loader", 4, LOADER_REGISTERS[warpgroups])
    s.specialize([product, *staged, tail], "math", 4 * warpgroups, MATH_REGISTERS[warpgroups])
