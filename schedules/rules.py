"""The default rule: each structure that a rule recognises gets that rule, and the rest the plain schedule."""

from tilesched.schedule.plain import tile_remaining
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.hopper_matmul import schedule_matmul
from tilesched.schedules.structure import expose_products, find_matmul, inline_elementwise


def default_rule(s: Schedule) -> None:
    products = expose_products(s)
    inline_elementwise(s, keep={source for name in products for source in s.program.operations[name].sources})
    for name in reversed(products):
        schedule_matmul(s, find_matmul(s, name))
    tile_remaining(s)
