"""`segment`: tile scheduling for grouped GEMM. Tiles restart wherever an index looked up by row changes.

Stages before the loop list the runs between those rows, and then fill a table with a line for each tile. The boundaries
may come in any order, and lie anywhere: the runs always cover every row once.
"""

import math
from collections.abc import Sequence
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
from tilesched.ir.reducer import Combiner
from tilesched.ir.regions import tightest
from tilesched.ir.rewrite import loads, replaced, rewrite_loads, substitute
from tilesched.ir.runs import Cut, Varies, cuts_of, grouped_axis, lookups
from tilesched.ir.text import show, unique
from tilesched.schedule.handles import Loop, Refusal, Stage
from tilesched.schedule.tables import NewReductions

COUNT, START, STOP, LOOKUPS = range(4)
"""The columns of the table: the number of tiles, a tile's rows, and from there on what is looked up."""


def segment(program: Program, handle: Loop, staged: bool | None = None) -> tuple[Program, Stage]:
    loop = handle.find(program)
    rows, height, extent = _tiling(program, loop)
    found = {name: lookups(program, program.operations[name], axis.var) for name, axis in rows.items()}
    if not any(found.values()):
        raise Refusal(_why_not(program, rows))

    cuts = [cut for own in found.values() for listed in own.values() for cut in listed]
    runs = (StagedTable if staged else TileTable)(program, loop.var.name, cuts, extent, height)
    wanted = {(name, e): runs.at_start(e, rows[name].var) for name, own in found.items() for e in own}
    columns = list(dict.fromkeys(wanted.values()))
    table = runs.table(columns)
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


def run_count(program: Program, table: str) -> Expr:
    """The number of runs from which `segment` makes this table."""
    op = program.operations[table]
    if op.reduced:
        return op.reduced[0].size
    return program.by_name[loads(substitute(op.value, {op.axes[1].var: const(COUNT)}))[0].buffer].shape[0]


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
    """Builds stages over the runs of rows. Run 0 starts at row 0, and each of the others at a cut."""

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
        return self.at_rows(e, row, self.run, self.start(self.run.var), "run")

    def at_rows(self, e: Expr, row: Var, axis: Axis, chosen: Expr, suffix: str) -> Expr:
        """The same in the row that is `chosen` for each index of `axis`."""

        def for_rows(load: Load) -> Expr | None:
            if not any(index is row for index in load.indices):
                return None
            op = self.program.operations[load.buffer]
            value = self.at_rows(op.value, op.axes[0].var, axis, chosen, suffix)
            if not op.combiner:
                return value
            stage = self.add(f"{op.name}_of_{suffix}", load.dtype, (axis, *op.reduced), value, op.combiner)
            return Load(stage.name, (axis.var,), load.dtype)

        return substitute(rewrite_loads(e, for_rows), {row: chosen})


class TileTable(Runs):
    """Builds the table, each of whose entries is a sum over the runs. That takes the fewest stages."""

    def __init__(self, program: Program, prefix: str, cuts: list[Cut], extent: Expr, height: int) -> None:
        super().__init__(program, prefix, cuts, extent)
        self.height, self.line = height, whole_axis("tile", ZERO, ceildiv(extent, height) + self.run.size - 1)

    def table(self, columns: list[Expr]) -> Buffer:
        dtype, column = _integer_type(self.extent, *columns), _column_axis(columns)
        start = self.start(self.run.var)
        stop = self.stops(start, dtype)
        tiles = ceildiv(stop - start, self.height)
        top, owns = self.place(start, self.firsts(tiles, dtype), tiles)
        value = _by_column(column, [top, minimum(top + self.height, stop), *columns])
        value = select(equal(column.var, COUNT), tiles, select(owns, value, ZERO))
        axes = self.line, column, replace(self.run, reduced=True)
        return self.add(f"{self.prefix}_tiles", dtype, axes, value, "add")

    def listed(self, suffix: str, dtype: str, axes: Sequence[Axis], value: Expr, combiner: Combiner | None) -> Expr:
        """`value` as a stage, read along its first axis."""
        stage = self._stage(f"{self.prefix}_{suffix}", dtype, axes, value if combiner else cast(dtype, value), combiner)
        return cast(INDEX, Load(stage.name, (axes[0].var,), dtype))

    def stops(self, start: Expr, dtype: str) -> Expr:
        """Where each run ends. Of the runs that start in one place, all but the last are empty."""
        run, other = self.run.var, self.other.var
        theirs = substitute(start, {run: other})
        follows = call("or", less(start, theirs), call("and", equal(start, theirs), less(run, other)))
        return self.listed("stops", dtype, (self.run, self.other), select(follows, theirs, self.extent), "min")

    def firsts(self, tiles: Expr, dtype: str) -> Expr:
        """The number of each run's first tile."""
        run, other = self.run.var, self.other.var
        earlier = select(less(other, run), substitute(tiles, {run: other}), ZERO)
        return self.listed("firsts", dtype, (self.run, self.other), earlier, "add")

    def place(self, start: Expr, first: Expr, tiles: Expr) -> tuple[Expr, Expr]:
        """A tile's first row if it belongs to a run, and whether it does."""
        line = self.line.var
        return start + (line - first) * self.height, call("and", less(first, line + 1), less(line, first + tiles))


class StagedTable(TileTable):
    """Builds the same table in more stages with less work, which suits one launch that keeps them in shared memory.

    Indices are looked up for each tile, so a block looks up only its own.
    """

    def __init__(self, program: Program, prefix: str, cuts: list[Cut], extent: Expr, height: int) -> None:
        super().__init__(program, prefix, cuts, extent, height)
        dtype, over_runs = _integer_type(extent), (self.line, replace(self.run, reduced=True))
        start = self.listed("starts", dtype, [self.run], self.start(self.run.var), None)
        stop = self.stops(start, dtype)
        tiles = self.listed("counts", dtype, [self.run], ceildiv(stop - start, height), None)
        first = self.firsts(tiles, dtype)
        top, owns = self.place(start, first, tiles)
        self.count = substitute(first + tiles, {self.run.var: self.run.size - 1})
        self.top = clamped(self.listed("tops", dtype, over_runs, select(owns, top, ZERO), "add"), 0, extent)
        self.end = self.listed("ends", dtype, over_runs, select(owns, stop, ZERO), "add")

    def at_start(self, e: Expr, row: Var) -> Expr:
        return self.at_rows(e, row, self.line, self.top, "tile")

    def table(self, columns: list[Expr]) -> Buffer:
        dtype, column = _integer_type(self.extent, *columns), _column_axis(columns)
        value = _by_column(column, [self.top, minimum(self.top + self.height, self.end), *columns])
        value = cast(dtype, select(equal(column.var, COUNT), self.count, value))
        return self._stage(f"{self.prefix}_tiles", dtype, (self.line, column), value, None)


def _integer_type(*values: Expr) -> str:
    return "int64" if any(max(e.high, ~e.low) >= 2**31 for e in values) else "int32"


def _column_axis(lookups: list[Expr]) -> Axis:
    return whole_axis("column", ZERO, const(LOOKUPS + len(lookups)))


def _by_column(column: Axis, entries: list[Expr]) -> Expr:
    value = ZERO + 0
    for number, e in enumerate(entries, START):
        value = select(equal(column.var, number), e, value)
    return value
