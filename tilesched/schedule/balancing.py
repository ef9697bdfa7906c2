"""`balance`: split-KV by actual length. Each block takes an equal run of all the tiles' steps, as in stream-K.

Two small launches lay the tiles end to end and find where each block starts. A block stores a partial result for every
tile that it touches, in the slot `tile + block`, which no other has. The merge reads just the slots of its tile.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import INDEX, arithmetic_type
from tilesched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Load,
    Value,
    Var,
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
    product,
    select,
)
from tilesched.ir.program import Axis, Buffer, For, Operation, Program, Statement, Store, assign, operations
from tilesched.ir.rewrite import loads, rewrite_loads, substitute
from tilesched.ir.text import unique
from tilesched.schedule.handles import Loop, Refusal, check_count
from tilesched.schedule.online import own_element
from tilesched.schedule.split_kv import ACROSS_BLOCKS, Merging, merged_reductions
from tilesched.schedule.tables import NewReductions

TILE_STEPS = 2
"""What starting and finishing a tile costs, in steps."""
_SHORTEST_SHARE = 4 * TILE_STEPS


def balance(program: Program, handle: Loop, blocks: int) -> tuple[Program, Loop]:
    loop = handle.find(program)
    *around, _ = path = program.path_to(loop)
    inside, in_nest = ([op for op, _ in operations(body)] for body in (loop.body, path[:1]))
    later = in_nest[in_nest.index(inside[-1]) + 1 :]
    results = merged_reductions(program, loop, inside, later)
    tiles, ranks = ([x for x in around if x.kind == kind] for kind in ("serial", "cluster"))
    is_nested = all(x.body == (y,) for x, y in zip(around, around[1:], strict=False)) and around == tiles + ranks
    if not (tiles and is_nested) or any(
        loads(x.stop) or any(v.kind == "loop" for v in x.stop.variables) for x in around
    ):
        raise Refusal(f"the loops around {handle.name} must be directly nested and unbound, with known extents.")
    if any(x.var in loop.stop.variables for x in ranks):
        raise Refusal(f"the blocks of a cluster must take the same steps of {handle.name}.")

    shares = _Shares(program, loop, tiles, check_count("the number of blocks", blocks))
    block = counter(unique(f"{handle.name}_block", program.loops), "loop", blocks)
    (first, skipped), (last, reached) = shares.boundary(block), shares.boundary(block + 1)
    visits = minimum(maximum(last - first + minimum(reached, 1), 0), shares.count)
    visit = counter(unique(f"{handle.name}_tile", program.loops), "loop", visits)
    tile = minimum(first + visit, shares.count - 1)

    merging = _Merging(program, shares, ranks)
    copies = [merging.add_slots(op, around, tile + block) for op in results]
    epilogue = [merging.untiled(op) for op in later]

    start = select(equal(visit, 0), maximum(skipped - TILE_STEPS, 0), ZERO)
    trips = maximum(select(equal(tile, last), minimum(reached - TILE_STEPS, loop.stop), loop.stop) - start, 0)
    step = counter(loop.var.name, "loop", loop.stop)
    typical_visits = ceildiv(shares.count, blocks)
    steps = For(
        assign(loop.body, {loop.var: minimum(start + step, max(loop.var.high, 1))}),
        step,
        trips,
        typical=ceildiv(shares.count * _at_most(loop.stop), maximum(typical_visits * blocks, 1)),
    )
    before = around[-1].body[: around[-1].body.index(loop)]
    nest: Statement = For(
        assign((*before, steps, *copies), shares.position(tile)), visit, visits, typical=typical_visits
    )
    for rank in reversed(ranks):
        nest = replace(rank, body=(nest,))
    program = merging.program
    for buffer, _ in shares.stages.values():
        program = program.with_buffer(buffer)
    tables = [op for _, op in shares.stages.values()]
    return program.replaced(path[0], *tables, For((nest,), block, const(blocks)), *merging.stages, *epilogue), Loop(
        block.name
    )


def _at_most(e: Expr) -> Expr:
    """`e` where every length that a tensor gives is as great as can be."""
    return substitute(
        rewrite_loads(e, lambda x: const(min(x.high, 2**40), x.dtype)),
        {var: ZERO for var in e.variables if var.kind == "loop"},
    )


def _digits(number: Expr, loops: Sequence[For]) -> dict[Var, Expr]:
    found = {}
    for n, loop in enumerate(loops):
        digit = number // maximum(product(x.stop for x in loops[n + 1 :]), 1)
        found[loop.var] = digit % maximum(loop.stop, 1) if n else minimum(digit, maximum(loop.stop - 1, 0))
    return found


def _number(values: Mapping[Var, Expr], loops: Sequence[For]) -> Expr:
    return sum(
        (values.get(x.var, ZERO) * product(y.stop for y in loops[n + 1 :]) for n, x in enumerate(loops)), ZERO + 0
    )


def _entry(table: Buffer, *indices: Value, most: Value) -> Expr:
    """The clamp tells the compiler the entry's range."""
    return minimum(maximum(cast(INDEX, Load(table.name, tuple(ZERO + i for i in indices), table.dtype)), 0), most)


class _Shares(NewReductions):
    """The tables. Tiles come in groups, such as the heads of one sequence, that have the same number of steps."""

    def __init__(self, program: Program, loop: For, tiles: list[For], blocks: int) -> None:
        super().__init__(program)
        self.loop, self.blocks, name = loop, blocks, loop.var.name
        self.varying = [x for x in tiles if x.var in loop.stop.variables]
        self.alike = [x for x in tiles if x not in self.varying]
        groups, self.members = (product(x.stop for x in own) for own in (self.varying, self.alike))
        self.count = groups * self.members

        edge, group = whole_axis("edge", ZERO, groups + 1), whole_axis("group", ZERO, groups, reduced=True)
        work = select(less(group.var, edge.var), self.work(group.var) * self.members, ZERO)
        starts = self.add(f"{name}_starts", "int64", (edge, group), work, "add")
        most = min(self.count.high * (loop.stop.high + TILE_STEPS), 2**48)
        total = _entry(starts, groups, most=most)
        share = maximum(ceildiv(total, blocks), _SHORTEST_SHARE)

        block, column = whole_axis("block", ZERO, const(blocks + 1)), whole_axis("column", ZERO, const(2))
        into, each = block.var * share - _entry(starts, group.var, most=most), self.work(group.var)
        is_within = call("and", less(-1, into), less(into, each * self.members))
        passed = minimum(maximum(into, 0) // each, self.members)
        value = select(equal(column.var, 0), passed, select(is_within, maximum(into, 0) % each, ZERO))
        self.boundaries = self.add(f"{name}_boundaries", "int32", (block, column, group), value, "add")

        tile = whole_axis("tile", ZERO, self.count)
        own = minimum(tile.var // maximum(self.members, 1), groups)
        begin = _entry(starts, own, most=most) + tile.var % maximum(self.members, 1) * self.work(own)
        value = select(equal(column.var, 0), begin // share, (begin + self.work(own) - 1) // share - begin // share + 1)
        self.spans = Buffer(unique(f"{name}_spans", program.by_name), (self.count, const(2)), "int32")
        self.stages[self.spans.name] = self.spans, Operation(self.spans.name, (tile, column), cast("int32", value))

    def work(self, group: Expr) -> Expr:
        return maximum(substitute(self.loop.stop, _digits(group, self.varying)), 0) + TILE_STEPS

    def position(self, tile: Expr) -> dict[Var, Expr]:
        return _digits(tile, self.varying + self.alike)

    def boundary(self, block: Expr) -> tuple[Expr, Expr]:
        """The tile in which a block starts, and how much of that tile's work the blocks before it do."""
        return (
            _entry(self.boundaries, block, 0, most=self.count),
            _entry(self.boundaries, block, 1, most=self.loop.stop.high + TILE_STEPS),
        )

    def slots(self, loops: Mapping[Var, Expr]) -> tuple[Expr, Expr]:
        """The first slot of the tile at these values of the loops, and how many it has."""
        tile = _number(loops, self.varying + self.alike)
        return tile + _entry(self.spans, tile, 0, most=self.blocks - 1), _entry(self.spans, tile, 1, most=self.blocks)


class _Merging(Merging):
    def __init__(self, program: Program, shares: _Shares, ranks: list[For]) -> None:
        names = {axis.var.name for op in program.operations.values() for axis in op.axes}
        super().__init__(program, whole_axis(unique("part", names), ZERO, const(shares.blocks), reduced=True))
        self.shares, self.ranks = shares, ranks
        self.steps: dict[str, list[dict[Var, int]]] = {}
        """For each axis of a reduction, how far each loop around it moves its window."""
        self.first: Expr = ZERO
        """The first slot of the tile that holds an element of the reduction being added."""

    def add_slots(self, op: Operation, around: list[For], slot: Expr) -> Operation:
        """Add the stage that merges the partial results of `op`. Returns the copy that stores one."""
        self.steps[op.name] = [_steps_of(op, axis, around) for axis in op.spatial]
        shape = (self.shares.count + self.shares.blocks, *self._spans(op.name).values())
        like = self.program.by_name[op.name]
        buffer = Buffer(unique(f"{op.name}_parts", self.program.by_name), shape, like.dtype, why=ACROSS_BLOCKS)
        self.program, self.stored[op.name] = self.program.with_buffer(buffer), buffer.name

        own = own_element(op, self.program, op.name)
        self.first, count = self.shares.slots(self._loops(own))
        term = cast(arithmetic_type(own.dtype), self.of_split(buffer.name, own))
        if op.rescale:
            (factor,) = loads(op.rescale)
            peak, weight = self.rescale_to_merged(factor.buffer)
            term *= substitute(weight, dict(zip((axis.var for axis in peak.spatial), factor.indices, strict=True)))
        merged = self.merged[op.name] = self.buffer(f"{op.name}_merged", op.name)
        parts = replace(self.splits, size=count, limits=(count,))
        self.stages.append(Operation(merged, (*self.whole(op), parts), term, op.combiner))

        corner = [substitute(axis.start, {x.var: ZERO for x in self.ranks}) for axis in op.spatial]
        indices = (slot, *(own.indices[d] - corner[d] for d in self._spans(op.name)))
        return Operation(buffer.name, op.spatial, own, store=Store(indices, TRUE, self.program.extents(op.name)))

    def of_split(self, name: str, x: Load) -> Load:
        source = next(op for op, stored in self.stored.items() if stored == name)
        extents, spans = self.program.extents(source), self._spans(source)
        offsets = (x.indices[d] if span is extents[d] else x.indices[d] % span for d, span in spans.items())
        return Load(name, (self.first + self.splits.var, *offsets), x.dtype)

    def _spans(self, name: str) -> dict[int, Expr]:
        """How much the blocks of one tile hold of each dimension that is not cut into single indices."""
        found, ranks = {}, {x.var for x in self.ranks}
        for d, (extent, steps) in enumerate(zip(self.program.extents(name), self.steps[name], strict=True)):
            stride = next((n for var, n in steps.items() if var not in ranks), extent.high)
            if self.program.operations[name].axes[d].size is not ONE or steps.keys() & ranks:
                found[d] = const(stride) if stride < extent.high else extent
        return found

    def _loops(self, x: Load) -> dict[Var, Expr]:
        """The iteration that computes the element `x`."""
        moved = zip(x.indices, self.steps[x.buffer], strict=True)
        return {var: index // stride for index, steps in moved for var, stride in steps.items()}


def _steps_of(op: Operation, axis: Axis, around: list[For]) -> dict[Var, int]:
    terms, offset = linear(axis.start)
    steps = {x.var: terms[x.var] for x in around if x.var in terms}
    if offset or len(steps) < len(terms) or sum(x.var in steps for x in around if x.kind == "serial") > 1:
        raise Refusal(f"{axis.var.name} of {op.name} must be split once, apart from a cluster's loop.")
    return steps
