"""The default rule: each structure that a rule recognises gets that rule, and the rest the plain schedule."""

from tilesched.errors import ScheduleError
from tilesched.schedule.plain import tile_remaining
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.chain import check_aligned, find_chain, product_pairs
from tilesched.schedules.hopper_chain import fuse_chain, schedule_chain
from tilesched.schedules.hopper_matmul import schedule_matmul
from tilesched.schedules.structure import expose_products, find_matmul, inline_elementwise


def default_rule(s: Schedule) -> None:
    for first, second in product_pairs(s):
        if (first, second) in product_pairs(s):  # an earlier pair may have taken one of them
            _try_chain(s, first, second)
    products = expose_products(s)
    read_by_tma = [op for op in s.program.operations.values() if op.name in products or op.instruction]
    inline_elementwise(s, keep={source for op in read_by_tma for source in op.sources})
    for name in reversed(products):
        schedule_matmul(s, find_matmul(s, name))
    tile_remaining(s)


def _try_chain(s: Schedule, first: str, second: str) -> None:
    """Products that do not fuse are left as they were, for a launch each."""
    trial = s.copy()
    try:
        chain = find_chain(trial, first, second)
        tiles, loop = fuse_chain(trial, chain)
        check_aligned(trial, chain)
        schedule_chain(trial, chain, tiles, loop)
    except ScheduleError:
        return
    s.restore(trial)
