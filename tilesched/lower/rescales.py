"""Let a warp skip the rescale of its rows when all their factors are 1.

In TMEM that saves a trip through the registers. In registers the test pays only if the factors are mostly 1.
"""

import math
from dataclasses import replace

from tilesched.arch.site import Storage
from tilesched.ir.expr import Call, Const, Expr, Load, call, const
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.program import Statement, transform
from tilesched.ir.rewrite import rewrite
from tilesched.lower.temporaries import held
from tilesched.lower.unit import Unit


def cancel_rescales(unit: Unit) -> Unit:
    """Drop the last rescale factor from a quotient of two online sums, such as attention's result."""

    def cancelled(e: Expr) -> Expr | None:
        match e:
            case Call("div", (Call("mul", (a, Load(name) as factor)), Call("mul", (b, other)))) if factor is other:
                return a / b if unit.storage.buffers[name].cancels and unit.storage.memory(name) == "register" else None
        return None

    def change(task: Statement) -> list[Statement] | None:
        return [replace(task, value=rewrite(task.value, cancelled))] if isinstance(task, Task) else None

    return replace(unit, body=transform(unit.body, change))


def is_only_a_shift(storage: Storage, maximum: str, tasks: list[Task]) -> bool:
    """Whether `tasks` read a maximum only to tell an empty row, and in a log-sum-exp with the last rescale factor."""
    readers = [x for x in tasks if x.name != maximum]
    lags = {x.name: x.value for x in readers if maximum in x.sources and storage.buffers[x.name].cancels}

    def is_lagging(total: Expr, row: tuple[Expr, ...], rate: Expr) -> bool:
        match total:
            case Call("mul", (inner, Const())):
                return is_lagging(inner, row, rate)
            case Call("mul", (Load(name), Load(lag, at))) if at == row and lag in lags and name not in (*lags, maximum):
                return rate in lags[lag].children[0].children[-1:]
        return False

    def depends(e: Expr) -> bool:
        match e:
            case Call("eq", (Load(name) | Call("mul", (Load(name), Const())), Const(least))) if name == maximum:
                return bool(least != -math.inf)
            case Call("add", (Call("mul", (Load(name, row), rate)), Call("log", (total,)))) if name == maximum:
                return not is_lagging(total, row, rate)
            case Load(name) if name == maximum or name in lags:
                return True
        return any(map(depends, e.children))

    return not any(depends(x.value) for x in readers if x.name not in lags and x.touches([maximum, *lags]))


def skip_rescales(unit: Unit) -> Unit:
    storage = unit.storage.copy()

    def tested(task: Statement) -> list[Statement] | None:
        if not isinstance(task, Task) or task.combiner or not all(task.sizes):
            return None
        memory = storage.memory(task.name)
        if not (memory == "tmem" or (memory == "register" and task.lazy)):
            return None
        columns = next((index.variables for index in reversed(task.target.indices) if index.variables), frozenset())
        match task.value:
            case Call("mul", (task.target, factor)) if factor.variables and columns.isdisjoint(factor.variables):
                factors, own = held(storage, task, f"{task.name}_factor", factor)
                flags, changes = held(storage, task, f"{task.name}_changes", call("ne", own, const(1, own.dtype)))
                return [*factors, *flags, IfAny((replace(task, value=task.target * own),), changes.buffer)]
        return None

    return replace(unit, body=transform(unit.body, tested), storage=storage)
