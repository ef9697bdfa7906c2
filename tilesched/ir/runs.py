"""Recognise grouped GEMM: indices that only compare the row with bounds, and so are constant over runs of rows."""

import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace

from tilesched.ir.dtypes import INDEX, is_float
from tilesched.ir.expr import ZERO, Call, Expr, Load, Sum, Var, at_most, linear
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, replaced
from tilesched.ir.text import show


class Varies(Exception):
    """Raised, with the reason, if an expression may change from any row to the next."""


@dataclass(frozen=True)
class Cut:
    """A row at which a new run may start: one for each value of `axis`, if that is set."""

    row: Expr
    axis: Axis | None


def cuts_of(program: Program, e: Expr, row: Var, reduced: tuple[Axis, ...] = ()) -> list[Cut]:
    """All the places where `e` can change as `row` counts up. Raises `Varies`."""
    if row not in e.variables:
        return []
    if isinstance(e, Load) and any(index is row for index in e.indices):
        op = _row_stage(program, e)
        return cuts_of(program, op.value, op.axes[0].var, op.reduced)
    if any(child is row for child in e.children) or e is row or _is_comparison_of(e, row):
        return [_cut(e, row, reduced)]
    return list(dict.fromkeys(cut for child in e.children for cut in cuts_of(program, child, row, reduced)))


def _row_stage(program: Program, load: Load) -> Operation:
    op = program.operations.get(load.buffer)
    if op is None:
        raise Varies(f"{load.buffer} is an input, and may hold anything")
    if len(op.spatial) != 1:
        raise Varies(f"{op.name} has more dimensions than the rows")
    if program.paths[op.name] or any(program.by_name[x].memory != "global" for x in (op.name, *op.sources)):
        raise Varies(f"{op.name} is already in a loop or on chip")
    if any(
        var.kind == "axis" for axis in op.reduced for var in (axis.start + axis.size).variables | axis.start.variables
    ):
        raise Varies(f"the range that {op.name} reduces is not fixed")
    return op


def _is_comparison_of(e: Expr, row: Var) -> bool:
    return isinstance(e, Call) and e.op == "lt" and e.args[0].dtype == INDEX and row in linear(e.args[0])[0]


def _cut(e: Expr, row: Var, reduced: tuple[Axis, ...]) -> Cut:
    if _is_comparison_of(e, row):
        difference = e.children[0] - e.children[1]
        sign = linear(difference)[0][row]
        bound = row - difference if sign > 0 else row + difference + 1
        along = [axis for axis in reduced if axis.var in bound.variables]
        if row not in bound.variables and len(along) < 2 and not any(loads(axis.start, axis.size) for axis in along):
            return Cut(bound, along[0] if along else None)
    raise Varies(f"{show(e)} does more with {row.name} than compare it with a list of bounds")


def trend(program: Program, e: Expr, row: Var) -> int | None:
    """1 if an integer or a condition never falls as `row` counts up, -1 if it never rises, 0 if both, or else None."""

    def of_all(parts: Iterable[tuple[Expr, int]]) -> int | None:
        found = {(own := trend(program, x, row)) and (own if sign > 0 else -own) for x, sign in parts} - {0}
        return found.pop() if len(found) == 1 else None

    if row not in e.variables or e is row:
        return int(e is row)
    match e:
        case _ if is_float(e.dtype):
            return None
        case Sum(terms):
            return of_all(terms)
        case Call("lt", (a, b)):
            return of_all([(a, -1), (b, 1)])
        case Call("min" | "max" | "and" | "or", args):
            return of_all((x, 1) for x in args)
        case Call("cast", (x,)) if not is_float(x.dtype) and e.bounds == x.bounds:
            return trend(program, x, row)
        case Call("select", (test, a, b)) if row not in a.variables | b.variables and (at_most(a, b) or at_most(b, a)):
            return of_all([(test, 1 if at_most(b, a) else -1)])
        case Load(_, (index,)) if index is row:
            with suppress(Varies):
                op, (least, greatest) = _row_stage(program, e), e.bounds
                count = math.prod(axis.size.high for axis in op.reduced) if op.combiner == "add" else 1
                cannot_wrap = least <= op.value.low * count and op.value.high * count <= greatest
                if op.combiner in (None, "add", "min", "max") and cannot_wrap:
                    return trend(program, op.value, op.axes[0].var)
    return None


def lookups(program: Program, op: Operation, row: Var) -> dict[Expr, list[Cut]]:
    """The largest integers in `op` that depend on `row` alone and are constant over its runs, with their cuts."""
    seen: set[Expr] = set()

    def search(e: Expr) -> Iterator[tuple[Expr, list[Cut]]]:
        if row not in e.variables or e in seen:
            return
        seen.add(e)
        if (
            e.dtype == INDEX
            and max(e.high, ~e.low) < 2**63
            and all(var is row or var.kind in ("size", "scalar") for var in e.variables)
            and all(program.by_name[x.buffer].memory == "global" for x in loads(e))
        ):
            with suppress(Varies):
                yield e, cuts_of(program, e, row)
                return
        for child in e.children:
            yield from search(child)

    ranges = (e for axis in op.reduced for e in (axis.start, axis.size))
    return dict(found for e in (op.value, *ranges) for found in search(e))


def grouped_axis(op: Operation, program: Program) -> Axis | None:
    """The axis within each of whose runs `op` is a matmul, if its operand or its range changes between them.

    Runs start anywhere, so no operand may be contiguous along it, nor the result.
    """
    if op.combiner != "add":
        return None
    axes = op.spatial[:-1]
    if is_matmul(op):  # then only its range can
        starts = [x.start for x in op.reduced if loads(x.start)]
        axes = tuple(x for x in axes if starts and not lookups(program, op, x.var).keys().isdisjoint(starts))
    for axis in axes:
        fixed = _fixed(op, program, axis)
        along = [x for x in loads(fixed.value) if len(x.indices) > 1 and axis.var in x.indices[-1].variables]
        if is_matmul(fixed) and not along:
            return axis
    return None


def group_cuts(op: Operation, program: Program) -> list[Cut]:
    """The rows at which the groups of a grouped GEMM may start; empty for any other operation."""
    axis = grouped_axis(op, program)
    return list(dict.fromkeys(c for cuts in lookups(program, op, axis.var).values() for c in cuts)) if axis else []


def within_a_group(op: Operation, program: Program) -> Operation:
    """A grouped GEMM as the plain matmul that it is within one group. Other operations are returned unchanged."""
    axis = grouped_axis(op, program)
    return _fixed(op, program, axis) if axis else op


def _fixed(op: Operation, program: Program, axis: Axis) -> Operation:
    return replace(op, value=replaced(op.value, dict.fromkeys(lookups(program, op, axis.var), ZERO)))


def index_stages(program: Program, name: str) -> list[str]:
    """The stages that tell a grouped GEMM each row's group. Its kernel needs their definitions, not their values."""
    axis = grouped_axis(op := program.operations[name], program)
    found = (
        [x.buffer for e in lookups(program, op, axis.var) for x in loads(e) if axis.var in x.indices] if axis else []
    )
    for stage in map(program.operations.__getitem__, found):
        found += [x.buffer for x in stage.reads if stage.axes[0].var in x.indices and x.buffer not in found]
    return found
