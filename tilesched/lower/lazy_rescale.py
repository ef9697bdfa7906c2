"""Lazy rescale: update the softmax's reference maximum in a branch that a warp takes only when a row outgrows it.

In the other steps a thread compares its partial maximum of each row with a limit, and goes straight on to the
exponentials: no shuffles, and a shift that is already in a register. Rows whose scores are too large for the fused
multiply-add of `fold_exponents` take the branch in every step, and subtract their shift there. The exponent's scale is
then a constant, and a multiply-add with two register operands is faster than one with three.
"""

import math
from dataclasses import replace

from tilesched.arch.site import Storage
from tilesched.ir.expr import FALSE, Call, Const, Expr, Load, call, const, less, select
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.program import Alloc, Body, For, Nest, Statement, transform_bodies
from tilesched.ir.rewrite import loads, rewrite, rewrite_loads, walk
from tilesched.ir.text import unique
from tilesched.lower.exponents import Folded, exponent_of, folded_parts
from tilesched.lower.shuffles import joined
from tilesched.lower.unit import Unit, tasks_in


def rescale_lazily(unit: Unit) -> Unit:
    storage = unit.storage.copy()

    def change(body: Body, _: Nest | None) -> list[Statement]:
        return [x for node in body for x in _with_branch(storage, node) or [node]]

    return replace(unit, body=transform_bodies(unit.body, change), storage=storage)


def _with_branch(storage: Storage, loop: Statement) -> list[Statement] | None:
    if not (isinstance(loop, For) and loop.kind == "serial"):
        return None
    for n in range(len(loop.body)):
        match loop.body[n : n + 6]:
            case [
                Task(combiner="max") as maximum,
                Task(lazy=True, value=Call("select", (Call("lt", (limit, Load() as row)), *_))) as reference,
                Alloc() as alloc,
                Task() as finite,
                Alloc() as rescale_alloc,
                Task() as rescale,
            ] if row.buffer == maximum.name and _are_rows(storage, maximum, reference, finite, rescale):
                early, late = loop.body[:n], loop.body[n + 6 :]
                break
    else:
        return None
    readers = [task for task in tasks_in(late) if maximum.name in task.sources]
    weights, fold = (
        (readers[0], _only_fold(storage, readers, maximum, finite, early, late)) if readers else (None, None)
    )
    if (readers and not fold) or any(maximum.name in task.sources for task in tasks_in(early)):
        return None

    def row_task(suffix: str, value: Expr) -> Task:
        name = unique(f"{reference.name}_{suffix}", storage.buffers)
        storage.buffers[name] = replace(storage.buffers[finite.name], name=name, dtype=value.dtype)
        storage.shapes[name], storage.registers[name] = storage.shapes[finite.name], storage.registers[finite.name]
        return replace(finite, name=name, value=value, target=Load(name, finite.target.indices, value.dtype))

    limit, zero = rewrite_loads(limit, lambda _: reference.target), const(0, finite.target.dtype)
    carried, subtract = [finite], []
    if weights and fold:
        is_small = less(call("abs", finite.target), fold.bound)
        value, offset = _without_factor(weights.value, fold)
        scaled = select(is_small, finite.target, zero) * -fold.scale.value
        carried.append(shift := row_task("shift", scaled + float(offset) if offset else scaled))
        limit = select(is_small, limit, const(-math.inf, limit.dtype))
        rest = select(less(call("abs", fold.shift), fold.bound), zero, fold.shift)
        assert isinstance(fold.score, Load) and isinstance(fold.shift, Load)
        subtract.append(replace(weights, name=fold.score.buffer, target=fold.score, value=fold.score - rest))
        power = call("fma", fold.score, fold.scale, Load(shift.name, fold.shift.indices, fold.shift.dtype))
        value = rewrite(value, lambda e: power if e is fold.power else None)
        late = tuple(replace(weights, value=value) if node is weights else node for node in late)
    carried.append(limits := row_task("limit", limit))
    outgrown = row_task("outgrown", less(limits.target, row))
    assert maximum.layout
    join = [joined(maximum)] if maximum.layout.butterfly(range(len(maximum.spatial), len(maximum.axes))) else []
    body = (
        *early,
        replace(maximum, lanes="apart") if join else maximum,
        rescale_alloc,
        replace(rescale, value=const(1, rescale.target.dtype)),
        replace(alloc, name=outgrown.name),
        outgrown,
        IfAny((*join, reference, *carried, rescale, *subtract), outgrown.name),
        *late,
    )
    start = [x for task in carried for x in (replace(alloc, name=task.name), task)]
    return [*start, replace(loop, body=body), *join]


def _without_factor(weight: Expr, fold: Folded) -> tuple[Expr, int]:
    """A power of two that scales the weights up, as for an 8-bit float, becomes an offset of their exponent."""
    match weight:
        case Call("mul", (Call("exp2", (fold.power,)) as plain, Const(factor))) if exponent_of(float(factor)):
            return plain, exponent_of(float(factor))
    return weight, 0


def _are_rows(storage: Storage, maximum: Task, reference: Task, finite: Task, rescale: Task) -> bool:
    """Whether these row vectors share one register layout, so that each warp can branch independently."""
    tasks = (maximum, reference, finite, rescale)
    layouts = [storage.registers.get(name) for name in (*(task.name for task in tasks), *rescale.sources)]
    return (
        all(layout is not None and layout == layouts[0] for layout in layouts)
        and maximum.fresh is reference.fresh is FALSE
        and all(task.target.indices == finite.target.indices for task in tasks)
        and tuple(finite.sizes) == storage.shapes[finite.name]
        and list(finite.sources) == [reference.name]
        and finite.name in rescale.sources
    )


def _only_fold(
    storage: Storage, readers: list[Task], maximum: Task, finite: Task, early: Body, late: Body
) -> Folded | None:
    """The folded exponent of the maximum's one reader, if nothing else would see its scores changed in place."""
    weights, *others = readers
    folds = [fold for e in walk(weights.value) if (fold := folded_parts(e))]
    if others or len(folds) != 1 or weights.combiner or not any(node is weights for node in late):
        return None
    (fold,) = folds
    rest = loads(rewrite(weights.value, lambda e: Const(0.0, e.dtype) if e is fold.power else None))
    read = {x.buffer for x in rest} | {x for task in tasks_in(late) if task is not weights for x in task.sources}
    fresh = {node.name for node in early if isinstance(node, Alloc)} & set(maximum.sources) & set(storage.registers)
    match fold.score, fold.shift:
        case Load(scores) as score, Load(finite.name) if scores in fresh and not {scores, maximum.name} & read:
            return fold if score.variables >= weights.target.variables and weights.placement(score) else None
    return None
