"""Let a tensor-core instruction's first step overwrite its accumulator, in place of a fill."""

from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.ir.expr import FALSE, equal
from tilesched.ir.program import Body, For, Nest, Statement, transform_bodies
from tilesched.ir.task import Task
from tilesched.lower.unit import Unit, tasks_in


def fold_fills(unit: Unit) -> Unit:
    def fold(body: Body, _: Nest | None) -> list[Statement]:
        result: list[Statement] = []
        for node in body:
            if isinstance(node, For) and node.stop.low > 0:  # without an iteration, the fill is the result
                for task in node.body:
                    if isinstance(task, Task) and _can_start(task, node):
                        fill = next((n for n in reversed(result) if isinstance(n, Task) and n.name == task.name), None)
                        if fill and fill.sizes == task.sizes[: len(fill.axes)]:
                            result.remove(fill)
                            started = replace(task, fresh=equal(node.var, node.start))
                            node = replace(node, body=tuple(started if n is task else n for n in node.body))
            result.append(node)
        return result

    return replace(unit, body=transform_bodies(unit.body, fold))


def _can_start(task: Task, loop: For) -> bool:
    others = [other for other in tasks_in(loop.body) if other is not task and task.name in (other.name, *other.sources)]
    return (
        instruction_of(task).issuer == "warpgroup" and task.fresh is FALSE and task.is_carried_by(loop) and not others
    )
