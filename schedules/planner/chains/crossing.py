"""A matmul that sums over the rows of a chain, and so over its blocks, as attention's dQ does beside dK and dV.

It needs atomics. Without them the scores are computed again, in a kernel that streams the other way.
"""

from dataclasses import replace

from tilesched.schedule.handles import Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.kernel import Kernel


def with_atomic_sums(s: Schedule, kernel: Kernel, rows: int) -> Kernel:
    """Let each tile of `rows` sum its own share of the crossed matmul, and add that to the result."""
    crossed = []
    for x in kernel.crossed:
        own, within = kernel.spatial(x.name), -1 - x.k
        share = s.rfactor(kernel.axis(x.name, x.k), rows).name
        s.scatter(x.name)
        kernel = kernel.with_stage(s.program, share, (x.k, *own, within)).with_stage(s.program, x.name, (x.k, *own))
        kernel = replace(kernel, extents=kernel.extents | {within: kernel.op(share).axes[-1].size})
        crossed.append(replace(x, name=share, k=within, total=x.name))
    return replace(kernel, crossed=tuple(crossed))


def stage_crossed(s: Schedule, kernel: Kernel) -> list[Stage]:
    """Pass the scores through shared memory, where all warpgroups find all rows. Returns what takes room there.

    The matmul is issued before the last of the others, which then runs while its result is added to memory.
    """
    staged = []
    for x in kernel.crossed:
        assert x.total
        staged.append(scores := s.cache_read(kernel.operands(x)[0].buffer, "shared", x.name))
        s.pipeline(scores, s.choose("stages of the scores", [2, 1]))
        last = max((y.name for y in kernel.chained), key=s.program.positions.__getitem__)
        if s.program.positions[last] < s.program.positions[x.name]:
            s.compute_before(x.name, last)
        else:
            s.compute_before(last, x.total)
        if s.choose("add by TMA", [True, False]):
            staged.append(s.cache_write(x.total, "shared"))
            s.tensorize(x.total, "tma")
    return staged
