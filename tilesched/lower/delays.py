"""Software-pipeline each loop with a delayed MMA into a first iteration, a steady state and a drain."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from itertools import takewhile

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import ONE, TRUE, ZERO, Expr, less
from tilesched.ir.lowered.sync import Advance, Handover, Wait
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Body, For, If, Nest, Statement, assign, transform_bodies
from tilesched.lower.unit import Unit, tasks_in


def expand_delays(unit: Unit) -> Unit:
    def expand(body: Body, owner: Nest | None) -> list[Statement]:
        result: list[Statement] = []
        drain: list[Statement] = []
        for node in body:
            if not isinstance(node, Advance | Handover) or _uses(drain, node):
                result, drain = result + drain, []  # release what only the loop read before the drain
            if isinstance(node, For) and node.kind == "serial" and any(map(_is_delayed, node.body)):
                rotated, drain = _rotated(unit, node)
                result += rotated
            else:
                result.append(node)
        if (task := next(filter(_is_delayed, result), None)) and not (
            isinstance(owner, For) and owner.kind == "serial"
        ):
            raise ScheduleError(f"build: {tasks_in([task])[0].name} is delayed, but its loop is unrolled.")
        return result + drain

    return replace(unit, streams={role: transform_bodies(body, expand) for role, body in unit.streams.items()})


def _is_delayed(node: Statement) -> bool:
    return isinstance(node, Task) and node.delayed_after is not None


def _is_in_place(task: Task) -> bool:
    return not task.combiner and task.name in task.sources


def _uses(body: Sequence[Statement], signal: Statement) -> bool:
    return isinstance(signal, Wait | Advance | Handover) and any(
        t.touches(signal.channel.buffers) for t in tasks_in(body)
    )


def _with_signals(body: Body, task: Task) -> list[Statement]:
    """`task`, the waits that it is the first to need, and the handovers of what it is the last to use."""

    def beside(nodes: Iterable[Statement]) -> list[Statement]:
        near = takewhile(lambda node: not isinstance(node, Task | Nest), nodes)
        return [node for node in near if _uses([task], node)]

    at = body.index(task)
    waits = [node for node in beside(reversed(body[:at])) if isinstance(node, Wait)]
    return [*reversed(waits), task, *(node for node in beside(body[at + 1 :]) if not isinstance(node, Wait))]


def _rotated(unit: Unit, loop: For) -> tuple[list[Statement], list[Statement]]:
    task, *more = (node for node in loop.body if isinstance(node, Task) and _is_delayed(node))
    late = _with_signals(loop.body, task)
    rest = [node for node in loop.body if not any(node is other for other in late)]
    # A softmax may change its scores in place, long after they were made.
    makes = [any(t.name == task.delayed_after and not _is_in_place(t) for t in tasks_in([node])) for node in rest]
    cut = max((n + 1 for n, is_maker in enumerate(makes) if is_maker), default=0)
    while cut < len(rest) and isinstance(rest[cut], Advance | Handover):
        cut += 1
    if more or not cut:
        raise ScheduleError(
            f"build: a loop can delay one operation of a role, after another of that role; see {task.name}."
        )
    crossed = tasks_in([*loop.body[loop.body.index(task) + 1 :], *rest[:cut]])
    staged = [name for name in task.sources if unit.storage.memory(name) in ("shared", "tmem")]
    for other in tasks_in(rest):
        # tcgen05 instructions run in order, so they may share a stage unless the delay swaps them.
        in_order = instruction_of(task).commits and instruction_of(other).commits and other not in crossed
        shares_a_stage = other.touches(staged) and not in_order
        depends = other.name in (task.name, *task.sources) or task.name in other.sources
        if shares_a_stage or (depends and other in crossed):
            raise ScheduleError(
                f"build: {task.name} cannot be delayed past {other.name}, since they use the same buffer. "
                "Its shared operands need a producer role, and no other reader."
            )
    delayed = tuple(replace(task, delayed_after=None) if node is task else node for node in late)
    steady = (*rest[:cut], *assign(delayed, {loop.var: loop.var - 1}), *rest[cut:])
    is_first, is_later = less(loop.var, ONE), less(ZERO, loop.var)

    def if_any(*body: Statement) -> list[Statement]:
        runs: Expr = less(0, loop.stop)
        return [*body] if runs is TRUE else [If(body, runs)]

    first = assign(_given(rest, is_first, is_later), {loop.var: ZERO})
    others = replace(loop, body=_given(steady, is_later, is_first), start=ONE)
    return if_any(*first, others), if_any(*assign(delayed, {loop.var: loop.stop - 1}))


def _given(body: Sequence[Statement], true: Expr, false: Expr) -> Body:
    """`body` without its tests of two conditions."""
    kept = (node for node in body if not (isinstance(node, If) and node.condition is false))
    return tuple(x for node in kept for x in (node.body if isinstance(node, If) and node.condition is true else [node]))
