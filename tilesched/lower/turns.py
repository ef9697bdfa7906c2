"""Let a role's warpgroups issue their tensor-core work in turn, so that one's arithmetic overlaps another's."""

from dataclasses import replace

from tilesched.arch.target import WARPGROUP
from tilesched.errors import ScheduleError
from tilesched.ir.program import Body, Nest, Statement, transform_bodies
from tilesched.ir.sync import Turn
from tilesched.ir.task import Task
from tilesched.ir.text import listing
from tilesched.lower.unit import Unit, role_of


def insert_turns(unit: Unit) -> Unit:
    roles = list(dict.fromkeys(role_of(task) for task in unit.tasks if task.in_turns))
    if not roles:
        return unit
    if len(roles) > 1 or unit.roles[roles[0]].warps < 2 * WARPGROUP:
        raise ScheduleError(f"build: take_turns needs one role of several warpgroups, not {listing(roles)} as it is.")
    (role,) = roles

    def mark(body: Body, _: Nest | None) -> list[Statement]:
        """A turn covers the marked tasks that follow one another."""
        work = [n for n, node in enumerate(body) if isinstance(node, Task | Nest)]
        marked = [False, *(isinstance(node := body[n], Task) and node.in_turns for n in work), False]
        result = list(body)
        for k, n in reversed(list(enumerate(work, 1))):
            if marked[k]:
                result[n : n + 1] = [
                    *[Turn(role, "take")] * (not marked[k - 1]),
                    body[n],
                    *[Turn(role, "pass")] * (not marked[k + 1]),
                ]
        return result

    stream = (Turn(role, "open"), *transform_bodies(unit.streams[role], mark), Turn(role, "close"))
    return replace(unit, streams=unit.streams | {role: stream})
