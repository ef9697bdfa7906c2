"""`restrict`: let a scatter visit only the terms that count, where the definition of its indices shows which those are.

Indices that ascend give each element one run of terms, which makes an expert's weight gradient a matmul with a ragged
K. Indices that invert a table, as those of a sort do, give it the terms that the table lists. Neither needs a sort.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import (
    ONE,
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    cast,
    const,
    equal,
    inside,
    less,
    maximum,
    select,
)
from tilesched.ir.program import Axis, Operation, Program, identity
from tilesched.ir.rewrite import loads, replaced, substitute
from tilesched.ir.runs import Varies, cuts_of, trend
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.reindexing import unplaced
from tilesched.schedule.scattering import Scatter, find_scatter
from tilesched.schedule.segments import clamped, without_unread
from tilesched.schedule.sequences import to_sequences
from tilesched.schedule.shared_runs import SharedRuns


def restrict(program: Program, stage: Stage) -> tuple[Program, None]:
    op = unplaced(program, stage.operation(program))
    if restricted := to_sequences(program, op):
        return restricted, None
    if (found := find_scatter(program, op)) and not found.floor:
        for axis in (axis for axis in op.reduced if axis.start is ZERO):
            if restricted := _to_runs(program, op, found, axis) or _to_listed(program, op, found, axis):
                return restricted, None
    raise Refusal(
        f"the terms of {op.name} must count only where an index equals one of its axes, or the like index of its row. "
        "That index must ascend, as sum(ends[g] <= i) does, or invert a table, as "
        "te.max(s, axis=s, where=rows[s] == i) does. For others, use scatter."
    )


def _tests(found: Scatter) -> list[Expr]:
    return [*(equal(key, var) for var, key in found.keys.items()), *found.conditions]


def _masked_term(program: Program, op: Operation, tests: Sequence[Expr], term: Expr) -> Expr:
    assert op.combiner
    return select(all_of(tests), term, identity(op.combiner, program.by_name[op.name].dtype))


# Indices that ascend


def _to_runs(program: Program, op: Operation, found: Scatter, axis: Axis) -> Program | None:
    """The run starts at the first row where all tests that become true hold, and stops where any other fails."""
    row, others = axis.var, {x.var for x in op.reduced if x is not axis}
    sides: dict[int, list[Expr]] = {1: [], -1: []}
    rest = []
    for n, test in enumerate(_tests(found)):
        is_equality = isinstance(test, Call) and test.op == "eq" and test.args[0].dtype == INDEX
        halves = [less(a, b + 1) for a, b in (test.children, test.children[::-1])] if is_equality else [test]
        trends = [trend(program, x, row) for x in halves]
        if all(trends) and others.isdisjoint(test.variables):
            for half, sign in zip(halves, trends, strict=True):
                sides[sign or 0].append(half)
        elif n == 0:
            return None
        else:
            rest.append(test)
    tests = [*sides[1], *sides[-1]]
    indices = [x for x in loads(*tests) if row in x.indices]
    try:
        runs = SharedRuns(program, op, [cut for x in tests for cut in cuts_of(program, x, row)], axis.size)
    except Varies:
        return None
    owners = [x for x in op.spatial if any(x.var in test.variables for test in tests)]
    side = whole_axis(unique("side", [x.var.name for x in op.axes]), ZERO, const(2))
    first = runs.start(runs.run.var)
    begun, within = (runs.at_start(all_of(sides[n]), row) for n in (1, -1))
    value = select(equal(side.var, 0), select(begun, first, axis.size), select(within, axis.size, first))
    dtype = "int32" if axis.size.high < 2**31 else "int64"
    bounds = runs.add(f"{op.name}_bounds", dtype, (*owners, side, replace(runs.run, reduced=True)), value, "min")
    start, stop = (
        clamped(cast(INDEX, Load(bounds.name, (*(x.var for x in owners), const(n)), dtype)), 0, axis.size)
        for n in (0, 1)
    )
    size = maximum(stop - start, 0)
    axes = tuple(Axis(row, start, size, (start + size,), True) if x is axis else x for x in op.axes)
    for buffer, _ in runs.stages.values():
        program = program.with_buffer(buffer)
    new = replace(op, axes=axes, value=_masked_term(program, op, rest, found.term))
    return without_unread(program.replaced(op, *(x for _, x in runs.stages.values()), new), [x.buffer for x in indices])


# Indices that invert a table


@dataclass(frozen=True)
class Inverse:
    """A stage whose element `i` is a `position` at which `place` is `i`, or else negative."""

    position: Axis
    place: Expr


def inverse_of(program: Program, name: str) -> Inverse | None:
    op = program.operations.get(name)
    if op is None or op.combiner != "max" or len(op.spatial) != 1 or len(op.reduced) != 1:
        return None
    dtype, (position,) = program.by_name[name].dtype, op.reduced
    found, fits = find_scatter(program, op), cast(INDEX, cast(dtype, position.var)) is position.var
    if not (found and found.term is position.var and fits and position.start is ZERO):
        return None
    is_marked = (found.floor or identity("max", dtype)).high < 0
    return Inverse(position, found.keys[op.spatial[0].var]) if is_marked else None


def _to_listed(program: Program, op: Operation, found: Scatter, axis: Axis) -> Program | None:
    """`inverse[i] // count == v` holds only at the places of the `count` positions from `v * count` on."""
    var, key = next(iter(found.keys.items()))
    match key:
        case Call("floordiv", (entry, Const(count))) if count > 0:
            pass
        case _:
            entry, count = key, 1
    match entry:
        case Call("cast", (Load(name, (index,)),)) if index is axis.var and program.by_name[name].shape == (axis.size,):
            inverse = inverse_of(program, name)
        case _:
            return None
    if inverse is None:
        return None
    member = whole_axis(unique("member", [x.var.name for x in op.axes]), ZERO, const(count), reduced=True)
    position = var * count + (member.var if count > 1 else ZERO)
    place = substitute(inverse.place, {inverse.position.var: position})
    at: dict[Var, Expr] = {axis.var: place}
    term, *tests = (substitute(replaced(e, {entry: position}), at) for e in (found.term, *_tests(found)))
    is_listed = [less(position, inverse.position.size), inside([place], [axis.size])]
    value = _masked_term(program, op, [*is_listed, equal(substitute(entry, at), position), *tests], term)
    axes = tuple(member if x is axis else x for x in op.axes if x is not axis or member.size is not ONE)
    if any(x.reduced for x in axes):
        return program.replaced(op, replace(op, axes=axes, value=value))
    return program.replaced(op, Operation(op.name, axes, cast(program.by_name[op.name].dtype, value)))
