"""Give a matmul with few rows more of them: all those that read the same columns, whatever axes count them."""

from tilesched.ir.expr import Load, as_int, counter, divides
from tilesched.ir.indexing import divisors_of
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.program import Axis, Operation
from tilesched.ir.rewrite import substitute
from tilesched.ir.runs import grouped_axis
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.matmuls import inline_views, through_views

FEW_ROWS = 32
"""With more along one axis, tiles are full enough, and a packed result is not worth its copy."""
_COLUMNS_A_ROW = 8


def pack_rows(s: Schedule, name: str) -> bool:
    """Whether the sum `name` had rows to pack."""
    if s.program.operations[name].combiner != "add" or s.program.paths[name]:
        return False
    if (
        not (matmul := contraction(op := through_views(s, name)))
        or not matmul.m + matmul.n
        or grouped_axis(op, s.program)
    ):
        return False
    columns = max(matmul.m + matmul.n, key=lambda axis: axis.size.high)
    streamed = matmul.b if columns in matmul.n else matmul.a
    rows = sorted(matmul.m if columns in matmul.n else matmul.n, key=lambda axis: -axis.size.high)
    groups = {axis: _group(op, axis, streamed) for axis in (*matmul.batch, *rows)}
    into = min(rows, key=lambda axis: axis.size.high) if len(rows) > 1 else next(iter(rows), None)
    others = [axis for axis in op.spatial if axis in groups and axis is not into]
    if not others or any(axis.size.high > FEW_ROWS for axis in rows):
        return False
    grouped = max(reversed(others), key=groups.__getitem__)
    count = into.size.high if into else 1
    if columns.size.high < _COLUMNS_A_ROW * count or (
        into and (groups[grouped] == 1 or (count, grouped in rows) == (1, True))
    ):
        return False
    inline_views(s, name)
    axes = dict(zip(op.axes, s.axes(name), strict=True))
    s.pack(axes[grouped], groups[grouped], axes[into] if into else None)
    return True


def _group(op: Operation, axis: Axis, operand: Load) -> int:
    """How many neighbours along `axis` read the same of `operand`."""
    if axis.var not in operand.variables:
        return as_int(axis.size) or 1
    for size in sorted(divisors_of(op, axis.var), reverse=True):
        member = counter("#member", "axis", size)
        shifted = substitute(operand, {axis.var: axis.var * size + member})
        if divides(size, axis.size) and member not in shifted.variables:
            return size
    return 1
