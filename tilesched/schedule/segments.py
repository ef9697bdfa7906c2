"""`segment`: tile scheduling for grouped GEMM. Tiles restart wherever an index looked up by row changes.

Stages before the loop list the runs between those rows, and then fill a table with a line for each tile. The boundaries
may come in any order, and lie anywhere: the runs always cover every row once.
"""

import math
from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Load,
    Value,
    Var,
    at_most,
    call,
    cast,
    ceildiv,
    const,
    counter,
    equal,
    less,
    linear,
    maximum,
    minimum,
    select,
)
from tilesched.ir.program import Axis, Buffer, For, Operation, Program, Statement, descend, operations, transform
from tilesched.ir.ranges import never_above
from tilesched.ir.regions import tightest
from tilesched.ir.rewrite import loads, replaced, rewrite_loads, substitute
from tilesched.ir.runs import Cut, Varies, cuts_of, grouped_axis, lookups
from tilesched.ir.text import show, unique
from tilesched.schedule.handles import Loop, Refusal, Stage
from tilesched.schedule.tables import NewReductions

COUNT, START, STOP, LOOKUPS = range(4)
"""The columns of the table: the number of tiles, a tile's rows, and from there on what is looked up."""


def segment(program: Program, handle: Loop) -> tuple[Program, Stage]:
    loop = handle.find(program)
    rows, height, extent = _tiling(program, loop)
    found = {name: lookups(program, program.operations[name], axis.var) for name, axis in rows.items()}
    if not any(found.values()):
        raise Refusal(_why_not(program, rows))

    runs = Runs(
        program, loop.var.name, [cut for own in found.values() for cuts in own.values() for cut in cuts], extent
    )
    wanted = {(name, e): runs.at_start(e, rows[name].var) for name, own in found.items() for e in own}
    columns = list(dict.fromkeys(wanted.values()))
    table = runs.table(height, columns)
    most = table.shape[0]
    tile = counter(loop.var.name, "loop", most)

    def entry(line: Expr, column: int, least: Value, greatest: Value) -> Expr:
        return clamped(cast(INDEX, Load(table.name, (line, const(column)), table.dtype)), least, greatest)

    # Rows that are packed from several heads start at multiples of their number, and so load in larger boxes.
    places = [linear(e) for e in (extent, *(cut.row for cut in runs.cuts))]
    unit = math.gcd(height, *(n for terms, offset in places for n in (*terms.values(), offset)))
    start, stop = (entry(tile, column, 0, extent.high) // unit * unit for column in (START, STOP))

    def rebased(e: Expr) -> Expr:
        return e - loop.var * height + start if loop.var in e.variables else e

    def move(op: Statement) -> list[Statement] | None:
        if not isinstance(op, Operation) or op.name not in rows:
            return None
        old = rows[op.name]
        new = replace(old.changed(rebased), limits=tightest([*map(rebased, old.limits), stop]))
        known = {e: entry(tile, LOOKUPS + columns.index(wanted[op.name, e]), *e.bounds) for e in found[op.name]}
        axes = tuple(new if x is old else x.changed(lambda e: replaced(e, known)) for x in op.axes)
        return [replace(op, axes=axes, value=replaced(op.value, known))]

    looked_up = [x.buffer for _, e in wanted for x in loads(e)]
    program = program.replaced(
        loop, replace(loop, body=transform(loop.body, move), var=tile, stop=entry(ZERO, COUNT, 0, most))
    )
    nest = program.path_to(handle.find(program))[0]
    for buffer, op in runs.stages.values():
        program = program.with_buffer(buffer).replaced(nest, op, nest)
    return without_unread(program, looked_up), Stage(table.name)


def by_group(program: Program, op: Operation, access: Load) -> tuple[Load, dict[Axis, Expr]]:
    """`access` with a new axis for the group, where that picks the row of a table, such as a page table.

    Also returns what the axis stands for. An index that is not clamped to the table stays as it is.
    """
    row = grouped_axis(op, program)
    found = lookups(program, op, row.var) if row else {}
    for table in loads(*access.indices):
        for index, extent in zip(table.indices, program.by_name[table.buffer].shape, strict=True):
            nonempty = {x: Var(x.name, x.kind, x.dtype, 1, x.high) for x in extent.variables if x is extent}
            if index in found and substitute(index, nonempty).low >= 0 and never_above(index, extent - 1):
                group = whole_axis(unique("group", [axis.var.name for axis in op.axes]), ZERO, extent)
                indices = tuple(replaced(e, {index: group.var}) for e in access.indices)
                return Load(access.buffer, indices, access.dtype), {group: index}
    return access, {}


def clamped(e: Expr, least: Value, greatest: Value) -> Expr:
    return minimum(maximum(e, least), greatest)


def _tiling(program: Program, loop: For) -> tuple[dict[str, Axis], int, Expr]:
    """The axis that `loop` moves in each stage, by how much, and how far in all."""
    name, ops = loop.var.name, [op for op, _ in operations(loop.body)]
    moved = [(op, axis) for op in ops for axis in op.axes if loop.var in axis.start.variables]
    rows = {op.name: axis for op, axis in moved}
    if loop.kind not in ("serial", "block") or not moved or len(rows) < len(moved) or any(x.reduced for _, x in moved):
        raise Refusal(f"{name} must be a serial or block loop over the tiles of one axis that is not reduced.")
    last, axis = moved[-1]
    height, extent = linear(axis.start)[0].get(loop.var, 0), program.extents(last.name)[last.axes.index(axis)]
    if height < 1 or loop.stop is not ceildiv(extent, height):
        raise Refusal(f"{name} must go over all of {axis.var.name}, as the loop from its first split does.")

    rest = [node.stop for node, _ in descend(loop.body) if isinstance(node, For)]
    for op in ops:
        rest += [op.value, op.fresh, op.rescale or ZERO, *(x.size for x in op.axes)]
        for x in op.axes:
            shift = loop.var * height * (x is rows.get(op.name))
            rest += [e - shift for e in (x.start, *x.limits) if loop.var in e.variables]
        if own := rows.get(op.name):
            offset = own.start - loop.var * height
            ends = (own.start + own.size, *own.limits)
            if offset.low < 0 or not any(at_most(end, loop.var * height + height) for end in ends):
                raise Refusal(f"{op.name} computes rows outside the tile of {name}. Call segment before placing it.")
        _check_reads(op, {other.name: other for other in ops}, program, rows)
    if any(loop.var in e.variables for e in rest):
        raise Refusal(f"the loops or masks inside {name} rely on where its tiles start. Call segment earlier.")
    return rows, height, extent


def _check_reads(op: Operation, in_loop: dict[str, Operation], program: Program, rows: dict[str, Axis]) -> None:
    """The tiles of the stages in the loop must still hold what is read of them when they start elsewhere."""
    row = rows[op.name].var if op.name in rows else None
    for load in (x for x in op.reads if x.buffer in in_loop):
        source, shape = in_loop[load.buffer], program.by_name[load.buffer].shape
        for index, axis, extent in zip(load.indices, source.spatial, shape, strict=True):
            whole = axis.start is ZERO and axis.size is extent
            if not (index is row if axis is rows.get(source.name) else whole or row not in index.variables):
                raise Refusal(
                    f"{op.name} reads {show(load)}, not row for row. Call segment before placing {source.name}."
                )


def _why_not(program: Program, rows: dict[str, Axis]) -> str:
    for name, axis in rows.items():
        for load in program.operations[name].reads:
            for inner in loads(*load.indices):
                try:
                    cuts_of(program, inner, axis.var)
                except Varies as reason:
                    return (
                        f"{show(inner)} in {name} may change with every {axis.var.name}, since {reason}. Compute it "
                        f"by comparing {axis.var.name} with the bounds of the runs, as in sum(ends[g] <= i)."
                    )
    return "nothing in the loop looks up an index by its row. Bring the stage that does inside, with compute_at."


def without_unread(program: Program, names: list[str]) -> Program:
    for name in names:
        op = program.operations.get(name)
        extents = (x.buffer for loop in program.loops.values() for x in loads(loop.stop))
        if op and not (program.readers(name) or program.is_output(name) or program.paths[name] or name in extents):
            program = replace(program.replaced(op), buffers=tuple(b for b in program.buffers if b.name != name))
            program = without_unread(program, list(op.sources))
    return program


class Runs(NewReductions):
    """Builds the stages that compute the tile table. Run 0 starts at row 0, and each of the others at a cut."""

    def __init__(self, program: Program, prefix: str, cuts: list[Cut], extent: Expr) -> None:
        super().__init__(program)
        self.prefix, self.extent = prefix, extent
        self.cuts = {cut: maximum(cut.axis.size, 0) if cut.axis else ONE for cut in cuts}
        count, taken = sum(self.cuts.values(), ONE), {x.var.name for op in program.operations.values() for x in op.axes}
        self.run = whole_axis(unique("run", taken), ZERO, count)
        self.other = whole_axis(unique("other", taken), ZERO, count, reduced=True)

    def start(self, run: Expr) -> Expr:
        row, first = ZERO + 0, ONE + 0
        for cut, count in self.cuts.items():
            at = {cut.axis.var: cut.axis.start + clamped(run - first, 0, count - 1)} if cut.axis else {}
            row, first = select(less(run, first), row, substitute(cut.row, at)), first + count
        return clamped(row, 0, self.extent)

    def at_start(self, e: Expr, row: Var) -> Expr:
        """`e` in the first row of each run, with the stages that it reads computed for just those rows."""

        def for_run(load: Load) -> Expr | None:
            if not any(index is row for index in load.indices):
                return None
            op = self.program.operations[load.buffer]
            value = self.at_start(op.value, op.axes[0].var)
            if not op.combiner:
                return value
            stage = self.add(f"{op.name}_of_run", load.dtype, (self.run, *op.reduced), value, op.combiner)
            return Load(stage.name, (self.run.var,), load.dtype)

        return substitute(rewrite_loads(e, for_run), {row: self.start(self.run.var)})

    def table(self, height: int, columns: list[Expr]) -> Buffer:
        run, other, most = self.run.var, self.other.var, ceildiv(self.extent, height) + self.run.size - 1
        wide = any(max(e.high, ~e.low) >= 2**31 for e in (self.extent, *columns))
        dtype = "int64" if wide else "int32"

        def of_runs(suffix: str, value: Expr, combiner: str) -> Expr:
            stage = self.add(f"{self.prefix}_{suffix}", dtype, (self.run, self.other), value, combiner)
            return cast(INDEX, Load(stage.name, (run,), dtype))

        # Of the runs that start in one place, all but the last are empty.
        start, theirs = self.start(run), self.start(other)
        follows = call("or", less(start, theirs), call("and", equal(start, theirs), less(run, other)))
        stop = of_runs("stops", select(follows, theirs, self.extent), "min")
        tiles = ceildiv(stop - start, height)
        first = of_runs("firsts", select(less(other, run), substitute(tiles, {run: other}), ZERO), "add")

        line, column = whole_axis("tile", ZERO, most), whole_axis("column", ZERO, const(LOOKUPS + len(columns)))
        top = start + (line.var - first) * height
        value = ZERO + 0
        for number, e in enumerate([top, minimum(top + height, stop), *columns], START):
            value = select(equal(column.var, number), e, value)
        owns = call("and", less(first, line.var + 1), less(line.var, first + tiles))
        value = select(equal(column.var, COUNT), tiles, select(owns, value, ZERO))
        return self.add(f"{self.prefix}_tiles", dtype, (line, column, replace(self.run, reduced=True)), value, "add")
