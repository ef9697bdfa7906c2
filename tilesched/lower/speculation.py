"""Speculative online sums: take a step's exponentials first, and its row maxima only if they turn out too large.

No weight exceeds a sum of weights, which the loop needs anyway. So a step whose sums stay below the factor of
`relax_maximum` needs no maximum. Any other step takes the branch of `rescale_lazily`, and computes its weights again.
The maximum then covers only such steps, so no result may depend on it but as a shift.
"""

import math
from dataclasses import dataclass, replace
from typing import Literal

from tilesched.arch.common.functions import fma
from tilesched.arch.common.threads import versions
from tilesched.arch.site import Storage
from tilesched.arch.target import WARPGROUP, WORKING_REGISTERS, launch_registers
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import FALSE, ONE, TRUE, ZERO, Call, Const, Expr, Load, call, const, equal, less, select
from tilesched.ir.lowered.task import IfAny, Task
from tilesched.ir.program import Alloc, Body, For, If, Nest, Statement, transform_bodies
from tilesched.ir.text import unique
from tilesched.lower.rescales import is_only_a_shift
from tilesched.lower.unit import Unit, role_of, tasks_in

_PIECE = 16  # columns, whose weights are computed, summed and rounded together
_HEADROOM = 1.5  # for a sum of equal weights, which must pass the test
_LONG_ROW = 128 * 16  # bits of V, from which its MMA takes as long as the exponentials
_MASK_REGISTERS = 20  # with fewer to spare, ptxas spills in a masked loop
_LEAST_FLOAT = 2.0**-149


@dataclass(frozen=True)
class _OnlineSum:
    """The body of a loop after `rescale_lazily`, with `weights = exp2(fma(score, scale, shift))`."""

    early: Body
    maximum: Task
    no_rescale: Body
    """Sets the rescale factor to 1."""
    flags: Alloc
    outgrown: Task
    """`limit < maximum`"""
    branch: IfAny
    tile: Alloc
    weights: Task
    rescale: Task
    total: Task
    operand: Alloc
    rounding: Task
    late: Body


def speculate_weights(unit: Unit) -> Unit:
    unit, packed = replace(unit, storage=unit.storage.copy()), set(unit.storage.packed)

    def speculating(node: Statement) -> Body | None:
        if not (isinstance(node, For) and node.start is ZERO and (online := _online_sum_in(node))):
            return None
        buffering = _is_valid(unit, node, online) and _buffering(unit, online)
        return _speculating(unit.storage, node, online, packed if buffering == 2 else None) if buffering else None

    def change(body: Body, _: Nest | None) -> list[Statement]:
        return [x for node in body for x in speculating(node) or [node]]

    body = transform_bodies(unit.body, change)
    return replace(unit, body=body, storage=replace(unit.storage, packed=frozenset(packed)))


def _online_sum_in(loop: For) -> _OnlineSum | None:
    for n in range(len(loop.body)):
        match loop.body[n : n + 12]:
            case [
                Task(combiner="max", lanes="apart", extremum=None) as maximum,
                Alloc(),
                Task(),
                Alloc() as flags,
                Task(value=Call("lt", (Load(), Load(row)))) as outgrown,
                IfAny((_, Task(lazy=True), *_)) as branch,
                Alloc() as tile,
                Task(value=Call("exp2", (Call("fma", (Load(), Const(), Load())),))) as weights,
                Task(combiner=None) as rescale,
                Task(combiner="add", lanes="apart", value=Load(source)) as total,
                Alloc() as operand,
                Task(combiner=None) as rounding,
            ] if (row, source, rescale.name) == (maximum.name, weights.name, total.name):
                lazy = maximum, loop.body[n + 1 : n + 3], flags, outgrown, branch
                return _OnlineSum(
                    loop.body[:n], *lazy, tile, weights, rescale, total, operand, rounding, loop.body[n + 12 :]
                )
    return None


def _growth(online: _OnlineSum) -> float:
    """How far a weight may exceed that of the reference."""
    match tasks_in([online.branch])[1].value, online.weights.value.children[0].children[1]:
        case Call("select", (Call("lt", (Call("add", (_, Const(slack))), _)), *_)), Const(scale):
            return float(2.0 ** (slack * scale))
    return 1.0


def _terms(storage: Storage, online: _OnlineSum) -> int:
    """The weights of a row that one thread has."""
    return storage.words(online.weights.name) // storage.words(online.total.name)


def _is_valid(unit: Unit, loop: For, online: _OnlineSum) -> bool:
    """The scores outlive their weights, which must therefore go straight into the narrower operand."""
    storage, total, rounding, weights = unit.storage, online.total, online.rounding, online.weights.name
    columns, inside = total.sizes[-1], tasks_in([loop])
    return (
        [x for x in unit.tasks if weights in x.sources] == [total, rounding]
        and list(rounding.sources) == [weights]
        and rounding.name in storage.packed
        and storage.registers[total.name] == storage.registers[online.outgrown.name]
        and not (columns % _PIECE or total.reduced[-1].edges)
        and _growth(online) >= _HEADROOM * _terms(storage, online) * _PIECE / columns
        and is_only_a_shift(storage, online.maximum.name, [x for x in unit.tasks if x not in inside])
    )


def _buffering(unit: Unit, online: _OnlineSum) -> Literal[0, 1, 2]:
    """The buffers that the operand needs for speculation to pay, or 0 if it does not.

    ptxas waits for a delayed MMA, which reads the operand, before the exponentials that write it. Unless that MMA is
    short or a third warpgroup hides the wait, they need a buffer of their own.
    """
    storage, role, operand = unit.storage, unit.roles[role_of(online.weights)], online.rounding
    matmuls = [x for x in tasks_in((*online.early, *online.late)) if x.combiner and x.instruction]
    held = {name for x in matmuls for name in (x.name, *x.sources)} & storage.registers.keys()
    spare = (role.registers or launch_registers(unit.warps)) - WORKING_REGISTERS - sum(map(storage.words, held))
    is_masked = any(len(versions(x)) > 1 for x in tasks_in(online.early) if x.name in online.maximum.sources)
    long = [
        x for x in matmuls if x.delayed_after and x.sizes[len(x.spatial) - 1] * BITS[operand.target.dtype] >= _LONG_ROW
    ]
    if not long or role.warps > 2 * WARPGROUP:
        return 1 if spare >= (_MASK_REGISTERS if is_masked else 0) else 0
    in_lockstep = role.warps > WARPGROUP and not long[0].ping_pong
    return 2 if spare >= storage.words(operand.name) and not in_lockstep else 0


def _speculating(storage: Storage, loop: For, online: _OnlineSum, packed: set[str] | None) -> Body:
    """With `packed`, the operand gets a second buffer, whose name is added there."""
    (score, scale, shift), (limit, row) = online.weights.value.children[0].children, online.outgrown.value.children
    assert isinstance(score, Load) and isinstance(shift, Load) and isinstance(row, Load)
    join, reference, *updates = tasks_in([online.branch])
    weights, rescale, flags, nan = online.weights, online.rescale, online.flags, const(math.nan, row.dtype)

    operand, rounding, late = online.operand, online.rounding, online.late
    rescales: Body = (rescale,)
    if packed is None:
        more, late = _rescales_in(late, rescale)
        rescales += more
    else:
        packed.add((twin := _into_new_buffer(storage, rounding, "next")).name)
        late = operand, replace(rounding, value=twin.target), *late
        operand, rounding = replace(operand, name=twin.name), twin

    piece = replace(_into_new_buffer(storage, online.total, "piece"), fresh=TRUE)
    step = _into_new_buffer(storage, rescale, "step")
    is_summed = _growth(online) >= _HEADROOM * _terms(storage, online)
    largest = None if is_summed else _into_new_buffer(storage, rescale, "largest")
    (shifting,) = (x for x in updates if x.name == shift.buffer)
    bound = const(_growth(online) * 2.0 ** _offset(shifting), row.dtype)
    is_small = less(Load((largest or step).name, row.indices, row.dtype), bound)

    # A row that has no finite limit gets NaN weights, which fail the test.
    known = select(less(const(-math.inf, row.dtype), limit), shifting.target, nan)
    guess = replace(_into_new_buffer(storage, shifting, "guess"), value=known)
    early, factor = _without_factor(online.early, score, weights)
    power = fma(score, scale if factor is None else factor * scale, Load(guess.name, shift.indices, shift.dtype))
    attempt = (
        *_in_pieces((replace(weights, value=call("exp2", power)), piece, rounding), step, largest),
        replace(online.outgrown, value=select(is_small, FALSE, TRUE)),
    )
    # The reference catches up at once, or weights that are only together too large would take the branch at every step.
    exact = (
        *([] if factor is None else [replace(weights, name=score.buffer, target=score, value=score * factor)]),
        online.maximum,
        join,
        replace(guess, name=reference.name, target=reference.target, value=online.maximum.target),
        *updates,
        guess,
        *_in_pieces((weights, piece, rounding), step, None),
        *rescales,
    )
    body = (
        *early,
        *online.no_rescale,
        *(replace(flags, name=x.name) for x in (flags, piece, step, largest) if x),
        online.tile,
        operand,
        If(exact, less(loop.var, ONE)),
        If((*attempt, replace(online.branch, body=exact)), less(ZERO, loop.var)),
        replace(rescale, value=rescale.target + Load(step.name, rescale.target.indices, row.dtype)),
        *late,
    )
    return replace(flags, name=guess.name), replace(guess, value=nan), replace(loop, body=body)


def _rescales_in(late: Body, rescale: Task) -> tuple[Body, Body]:
    """The accumulator's rescale without the test of `skip_rescales`, and the rest of `late`."""
    for n in range(len(late)):
        match late[n : n + 5]:
            case [Alloc() as alloc, Task(value=Load(name)) as factor, Alloc(), Task(), IfAny((Task() as task,))] if (
                name in rescale.sources and not any(x.touches([task.name]) for x in tasks_in(late[:n]))
            ):
                return (alloc, factor, task), (*late[:n], *late[n + 5 :])
    return (), late


def _into_new_buffer(storage: Storage, task: Task, suffix: str) -> Task:
    """`task`, writing to a new buffer like its own."""
    name = unique(f"{task.name}_{suffix}", storage.buffers)
    storage.buffers[name] = replace(storage.buffers[task.name], name=name)
    storage.shapes[name], storage.registers[name] = storage.shapes[task.name], storage.registers[task.name]
    return replace(task, name=name, target=Load(name, task.target.indices, task.target.dtype))


def _in_pieces(tasks: tuple[Task, Task, Task], step: Task, largest: Task | None) -> list[Task]:
    """The weights, their sum and their rounding, a few columns at a time. The sums are added up and compared."""
    piece, result = tasks[1], []
    for offset in range(0, piece.sizes[-1], _PIECE):
        for task in tasks:
            assert task.layout
            layout = replace(task.layout, registers=tuple(r for r in task.layout.registers if r[-1] < _PIECE))
            result.append(replace(task.narrowed(len(task.axes) - 1, offset, _PIECE), layout=layout))
        for row, join in ((step, "add"), (largest, "max")):
            if row:
                own = Load(piece.name, row.target.indices, row.target.dtype)
                result.append(replace(row, value=call(join, row.target, own) if offset else own))
    return result


def _without_factor(early: Body, score: Load, weights: Task) -> tuple[Body, Expr | None]:
    """Leave out a factor that a row's scores share, such as fp8's scales, and return it. Its sign may be either."""
    *before, task = early
    if not isinstance(task, Task) or task.target is not score or task.combiner or task.axes != weights.axes:
        return early, None
    conditions, value = [], task.value
    while isinstance(value, Call) and value.op == "select" and value.args[2] is const(-math.inf, value.dtype):
        conditions.append(value.args[0])
        value = value.args[1]
    match value:
        case Call("mul", (Load(_, score.indices) as value, factor)) if task.axes[-1].var not in factor.variables:
            zero = const(0, factor.dtype)
            factor = select(equal(factor, zero), const(_LEAST_FLOAT, factor.dtype), factor)  # a mask's infinity stays
            masked = select(less(factor, zero), const(math.inf, factor.dtype), const(-math.inf, factor.dtype))
            for condition in reversed(conditions):
                value = select(condition, value, masked)
            return (*before, replace(task, value=value)), factor
    return early, None


def _offset(shifting: Task) -> float:
    """The exponent of the weight of a score that equals the reference."""
    match shifting.value:
        case Call("add", (_, Const(offset))):
            return float(offset)
    return 0.0
