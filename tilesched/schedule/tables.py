"""Per-tile tables for block-sparse masks, computed by separate launches before a partitioned loop."""

from collections.abc import Sequence
from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import INDEX, is_float
from tilesched.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Load,
    Var,
    call,
    cast,
    const,
    equal,
    inside,
    less,
    maximum,
    minimum,
    select,
)
from tilesched.ir.predicates import Interval
from tilesched.ir.program import Axis, Buffer, For, Operation, Path, Program, identity
from tilesched.ir.ranges import out_of_bounds_dimensions
from tilesched.ir.reducer import Combiner
from tilesched.ir.regions import spans_of
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal


class NewReductions:
    """Reduction stages to be added to `program`, with duplicates merged."""

    def __init__(self, program: Program) -> None:
        self.program = program
        self.stages: dict[str, tuple[Buffer, Operation]] = {}

    def add(self, choice: str, dtype: str, axes: Sequence[Axis], value: Expr, combiner: Combiner) -> Buffer:
        return self._stage(choice, dtype, axes, value, combiner)

    def _stage(self, choice: str, dtype: str, axes: Sequence[Axis], value: Expr, combiner: Combiner | None) -> Buffer:
        for buffer, op in self.stages.values():
            if (buffer.dtype, op.axes, op.value, op.combiner) == (dtype, tuple(axes), value, combiner):
                return buffer
        op = Operation(unique(choice, self.program.by_name.keys() | self.stages.keys()), tuple(axes), value, combiner)
        self.stages[op.name] = Buffer(op.name, tuple(axis.size for axis in op.spatial), dtype), op
        return self.stages[op.name][0]


class Tables(NewReductions):
    def __init__(self, program: Program, path: Path) -> None:
        super().__init__(program)
        self.path = path

    def add(self, choice: str, dtype: str, axes: Sequence[Axis], value: Expr, combiner: Combiner | None) -> Buffer:
        buffer = self._stage(choice, dtype, axes, value, combiner)
        self.program = self.program.with_buffer(buffer)  # a later table may summarise it
        return buffer

    def added_to(self, program: Program) -> Program:
        """`program` with those of the tables that it reads."""
        launch = program.loops[self.path[0].var.name]
        wanted = {name for op in program.operations.values() for name in op.sources}
        wanted |= {load.buffer for loop in program.loops.values() for load in loads(loop.stop)}
        for buffer, op in reversed(self.stages.values()):
            if buffer.name in wanted:
                wanted.update(op.sources)
                program, launch = program.with_buffer(buffer).replaced(launch, op, launch), op  # type: ignore[assignment]
        return program

    def tiles(self, used: frozenset[Var]) -> tuple[list[Axis], dict[Var, Expr]]:
        """An axis for each loop among `used`."""
        loops = [loop for loop in self.path if loop.var in used]
        if any(loads(loop.stop) or any(v.kind == "loop" for v in loop.stop.variables) for loop in loops):
            raise Refusal("a mask that reads a tensor or has holes needs loops whose extents are known at the launch.")
        axes = [whole_axis(f"tile{n}", ZERO, loop.stop) for n, loop in enumerate(loops)]
        return axes, {loop.var: axis.var for loop, axis in zip(loops, axes, strict=True)}

    def summary(self, op: Operation, inner: Path, load: Load) -> Interval | None:
        """The least and the greatest of what `op` reads through `load` in one tile."""
        along = [axis for axis in op.axes if axis.var in load.variables]
        bounds = [e for axis in along for e in (axis.start, axis.size, *axis.limits)]
        used = load.variables.union(*(e.variables for e in bounds))
        if is_float(load.dtype) or any(not e.variables.isdisjoint(spans_of(op, inner)) for e in bounds):
            return None
        tiles, values = self.tiles(used)
        within = []
        for n, axis in enumerate(along):
            var = Var(f"index{n}", "axis", INDEX, *axis.var.bounds)
            within.append(replace(axis.changed(lambda e: substitute(e, values)), var=var, reduced=True))
        read = substitute(load, values | {old.var: new.var for old, new in zip(along, within, strict=True)})
        assert isinstance(read, Load)
        # Where a tensor's values lead outside, the element counts, as zero.
        shape = self.program.by_name[load.buffer].shape
        fixed = [d for d in range(len(shape)) if d not in out_of_bounds_dimensions(op, load, shape)]
        exists = inside([read.indices[d] for d in fixed], [shape[d] for d in fixed])
        # One minimum gives both: the greatest is the complement of the least complement, which cannot overflow.
        side, element = whole_axis("side", ZERO, const(2)), cast(INDEX, read)
        value = select(exists, select(equal(side.var, 0), element, -1 - element), identity("min", "int64"))
        name = self.add(f"{load.buffer}_bounds", "int64", [*tiles, side, *within], value, "min").name
        least, flipped = (cast(INDEX, Load(name, (*values, const(n)), "int64")) for n in (0, 1))
        low, high = load.bounds  # these keep the arithmetic on them narrow, and replace an empty tile's identities
        return maximum(minimum(least, high), low), minimum(maximum(-1 - flipped, low), high)

    def spanned(self, loop: For, needed: Expr) -> tuple[Expr, Expr]:
        """Like `listed`, but with all the steps from the first that is needed to the last. It takes linear time."""
        (*tiles, step), values = self.tiles(needed.variables | {loop.var})
        outer, side = [var for var in values if var is not loop.var], whole_axis("side", ZERO, const(2))
        from_end = select(equal(side.var, 0), step.var, loop.stop - 1 - step.var)
        axes, value = (
            [*tiles, side, replace(step, reduced=True)],
            select(substitute(needed, values), from_end, loop.stop),
        )
        name = self.add(f"{loop.var.name}_skipped", "int32", axes, value, "min").name
        skipped = (cast(INDEX, Load(name, (*outer, const(n)), "int32")) for n in (0, 1))
        before, after = (minimum(maximum(count, 0), loop.stop) for count in skipped)
        return maximum(loop.stop - before - after, 0), minimum(before + loop.var, loop.var.high)

    def listed(self, loop: For, needed: Expr) -> tuple[Expr, Expr]:
        """The number of steps for which `needed` holds, and the step for each value of the loop's variable."""
        (*tiles, _), values = self.tiles(needed.variables | {loop.var})
        outer = [var for var in values if var is not loop.var]
        position, earlier = whole_axis("position", ZERO, loop.stop + 1), whole_axis("step", ZERO, loop.stop, True)

        def count_where(suffix: str, axis: Axis, term: Expr) -> str:
            return self.add(f"{loop.var.name}_{suffix}", "int32", [*tiles, axis, earlier], term, "add").name

        counted = call("and", less(earlier.var, position.var), substitute(needed, values | {loop.var: earlier.var}))
        before = count_where("before", position, select(counted, ONE, ZERO))
        # The n-th step needed comes after all those with no more than n needed up to and including them.
        number = whole_axis("number", ZERO, loop.stop)
        through = cast(INDEX, Load(before, (*(axis.var for axis in tiles), earlier.var + 1), "int32"))
        steps = count_where("steps", number, select(less(number.var, through), ZERO, ONE))
        count, step = (
            cast(INDEX, Load(name, (*outer, at), "int32")) for name, at in ((before, loop.stop), (steps, loop.var))
        )
        return minimum(maximum(count, 0), loop.stop), minimum(maximum(step, 0), loop.var.high)
