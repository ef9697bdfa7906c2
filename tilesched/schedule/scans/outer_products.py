"""A decayed sum of outer products (linear attention) in chunks: masked matmuls within each, and a scan between them.

Decays are multiplied as sums of logarithms, and only from an earlier step to a later one. So strong decay underflows
to zero, as it does step by step, and never overflows.
"""

import math
from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import is_narrow
from tilesched.ir.expr import ZERO, Call, Const, Expr, Load, all_of, call, cast, const, equal, less, select, wrap
from tilesched.ir.matmul.contraction import unwidened
from tilesched.ir.program import Axis, Operation
from tilesched.ir.rewrite import substitute
from tilesched.schedule.scans.chunks import Chunks, summed
from tilesched.schedule.scans.recurrences import Recurrence

_DIAGONAL = 16  # with a decay for each channel, threads do the blocks of this size on the diagonal
_UNDERFLOW = {"float32": -104.0, "float64": -746.0}  # the exponential is 0 below


class ChunkedOuterProducts:
    def __init__(self, chunks: Chunks, x: Recurrence) -> None:
        self.chunks, self.x, self.dtype = chunks, x, x.initial.dtype
        self.outer = [*x.batch, chunks.number]
        self.row, self.column = chunks.member("row"), chunks.member("column")
        self.key, self.free = replace(x.summed, reduced=False), x.free
        row, column = chunks.position(self.row), chunks.position(self.column)
        self.k = self.operand("keys", self.column, self.key, x.at(column, x.key))
        self.v = self.operand("values", self.column, self.free, x.at(column, x.value))
        # Without the constant, the scores of dQ and dK round alike, and their errors cancel in the decay's gradient.
        one, is_constant = wrap(1, x.weight), isinstance(x.weight, Const)
        self.constant, self.weight = (x.weight, one) if is_constant else (one, x.at(column, x.weight))
        self.logs = self.signs = self.channel = None
        if x.decay:
            # Differences of long sums lose bits, which only a bfloat16 result can spare.
            size = call("max", x.at(row, x.decay.size, adds=False), const(_UNDERFLOW[self.dtype], self.dtype))
            self.logs = self.cumulative("log_decay", cast("float32" if x.is_rounded else "float64", size), "add")
            self.signs = x.decay.sign and self.cumulative("sign", x.at(row, x.decay.sign, 1, False), "mul")
            self.channel = next((axis for axis in (self.key, self.free) if axis.var in size.variables), None)

        last = const(0 if chunks.backward else chunks.size - 1)
        left = self.constant * self.weight * self.decay(last, self.column.var)
        k, v = self.k, self.v
        if self.channel is self.key:
            k = self.operand("decayed_keys", self.column, self.key, k * left)
        elif left is not wrap(1, left):
            v = self.operand("decayed_values", self.column, self.free, v * left)
        gain = chunks.add("gain", [*self.outer, self.key, self.free, summed(self.column)], k * v, "add")
        self.states = chunks.scan([*self.outer, self.key, self.free], x.initial, "add", gain, self.decay(last))

    def result(self) -> Operation:
        """The reader, as a stage that takes its elements from the chunks'."""
        x, chunks, row = self.x, self.chunks, self.row
        self.q = self.operand("queries", row, self.key, x.query_at(chunks.position(row)))
        state = self.operand("state", self.key, self.free, chunks.state_before(self.states))
        q, factor = self.q, self.decay(row.var)
        if self.channel is self.key:
            q, factor = self.operand("decayed_queries", row, self.key, q * factor), wrap(1, q)
        # A masked weight of zero would not cancel a NaN or an infinity, so those values bypass the chunk's matmuls.
        is_finite = less(call("abs", self.v), wrap(math.inf, self.v))
        v = self.operand("finite_values", self.column, self.free, select(is_finite, self.v, wrap(0, self.v)))
        within = (self.by_channel(v) if self.channel else self.within(v)) * self.constant
        within = select(self.sees_any(call("not", is_finite)), wrap(math.nan, within), within)
        earlier = chunks.add("earlier", [*self.outer, row, self.free, x.summed], q * state, "add")
        total = chunks.add("chunks", [*self.outer, row, self.free], within + earlier * factor)
        value = substitute(total, chunks.place(x.time.var, row)) * x.scale
        return Operation(x.reader.name, x.reader.spatial, select(x.is_read, value, wrap(0, value)))

    def operand(self, name: str, first: Axis, second: Axis, value: Expr) -> Expr:
        """A matrix for the tensor cores. A tensor's own elements keep their type, and need no stage without a mask."""
        element = unwidened(value.args[1] if isinstance(value, Call) and value.op == "select" else value)
        is_stored = isinstance(element, Load) and is_narrow(element.dtype)
        if is_stored and element is unwidened(value):
            return value
        dtype = element.dtype if is_stored else "bfloat16" if self.x.is_rounded else self.dtype
        own = [axis for axis in self.outer if axis.var in value.variables]
        return cast(self.dtype, self.chunks.add(name, [*own, first, second], cast(dtype, value)))

    def cumulative(self, name: str, term: Expr, combiner: str) -> Load:
        used = [axis for axis in (*self.outer, self.row, self.key, self.free) if axis.var in term.variables]
        own = [x for x in (*self.outer, self.row, self.key, self.free) if x in (*used, self.row)]
        return self.chunks.prefix(name, own, self.row, term, combiner)

    def decay(self, late: Expr, early: Expr | None = None) -> Expr:
        """The product of the decays after the step `early`, or from the chunk's first, up to the step `late`."""
        if self.logs is None:
            return const(1, self.dtype)
        power, *less_this = (substitute(self.logs, {self.row.var: at}) for at in (late, early) if at)
        factor = call("exp", cast(self.dtype, power - less_this[0] if less_this else power))
        for at in filter(None, (late, early)) if self.signs else ():
            factor *= substitute(self.signs or factor, {self.row.var: at})
        return factor

    def is_visible(self, column: Expr) -> Expr:
        return less(self.row.var - 1, column) if self.chunks.backward else less(column - 1, self.row.var)

    def sees_any(self, test: Expr) -> Expr:
        """Whether a row sees a column of the values for which `test` holds."""
        sign, axes = -1 if self.chunks.backward else 1, [*self.outer, self.free, summed(self.column)]
        row, column = (cast("float32", axis.var * sign) for axis in (self.row, self.column))
        first = self.chunks.add("first_nonfinite", axes, select(test, column, wrap(math.inf, column)), "min")
        return call("not", less(row, first))

    def scores(self, q: Expr, k: Expr) -> Expr:
        return self.chunks.add("scores", [*self.outer, self.row, self.column, self.x.summed], q * k, "add")

    def weighted(self, test: Expr, scores: Expr, v: Expr) -> Expr:
        weights = self.operand("weights", self.row, self.column, select(test, scores * self.weight, wrap(0, scores)))
        return self.chunks.add("within", [*self.outer, self.row, self.free, summed(self.column)], weights * v, "add")

    def within(self, v: Expr) -> Expr:
        scores = self.scores(self.q, self.k) * self.decay(self.row.var, self.column.var)
        return self.weighted(self.is_visible(self.column.var), scores, v)

    def by_channel(self, v: Expr) -> Expr:
        """A decay that varies along a matmul's axis must be part of its operands, without a factor above 1.

        So the chunk is halved, again and again. From one half to the other, the decay is split at the step between.
        """
        row, column, backward, size = self.row.var, self.column.var, self.chunks.backward, self.chunks.size
        on_keys = self.channel is self.key
        plain, total = None if on_keys else self.scores(self.q, self.k), const(0, self.dtype) * 1
        while size > _DIAGONAL and size % 2 == 0:
            size //= 2
            turns = [n // (2 * size) * (2 * size) + size - (not backward) for n in (row, column)]
            is_late, is_early = (equal(n // size % 2, int(late != backward)) for n, late in ((row, 1), (column, 0)))
            after = select(is_late, self.decay(row, turns[0]), wrap(0, total))
            source, axis = (self.k, self.key) if on_keys else (v, self.free)
            before = select(is_early, source * self.decay(turns[1], column), wrap(0, total))
            before, is_paired = (
                self.operand("half", self.column, axis, before),
                equal(row // (2 * size), column // (2 * size)),
            )
            if plain:
                total += select(is_late, self.weighted(is_paired, plain, before) * after, wrap(0, total))
            else:
                scores = self.scores(self.operand("half", self.row, self.key, self.q * after), before)
                total += select(all_of([is_paired, is_late, is_early]), scores, wrap(0, total))
        near = whole_axis(self.chunks.axis_name("near"), ZERO, const(size))
        at = {column: row // size * size + near.var}
        term = substitute((plain * self.weight * v if plain else self.q * self.k) * self.decay(row, column), at)
        term = select(self.is_visible(at[column]), term, wrap(0, term))
        if plain:
            return total + self.chunks.add("diagonal", [*self.outer, self.row, self.free, summed(near)], term, "add")
        diagonal = self.chunks.add("diagonal", [*self.outer, self.row, near, self.x.summed], term, "add")
        total = select(equal(row // size, column // size), substitute(diagonal, {near.var: column % size}), total)
        return self.weighted(self.is_visible(column), total, v)
