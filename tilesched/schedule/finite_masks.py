"""When the steps that a large finite value masks, such as -1e9, can be skipped like those that -inf masks.

A masked term is `exp(x - peak)`. That is exactly 0 if the row has a kept key whose score is far enough above the masked
`x`, or in a backward pass, if the saved log-sum-exp is. Types and soft caps may prove it. Otherwise launches before the
loop find the largest magnitudes in the tensors, and test it for each tile.
"""

import math
from collections.abc import Iterable, Mapping
from functools import partial
from itertools import product

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import INDEX, is_float
from tilesched.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Call,
    Expr,
    Load,
    Var,
    all_of,
    call,
    cast,
    const,
    less,
    linear,
    maximum,
    minimum,
    select,
)
from tilesched.ir.predicates import Interval, conjuncts, over_tile
from tilesched.ir.program import Axis, For, Operation, Path, Program, operations
from tilesched.ir.regions import Span, pin, spans_of
from tilesched.ir.rewrite import loads, replaced, substitute, walk
from tilesched.schedule.float_bounds import UNBOUNDED, float_bounds, folded, within
from tilesched.schedule.narrowing import LARGEST
from tilesched.schedule.online import running_state
from tilesched.schedule.padding import is_identity
from tilesched.schedule.placement import expanded
from tilesched.schedule.tables import Tables

UNDERFLOW = const(-160, "float32")
"""Below it, `exp` and `exp2` are 0 in float32, whose least number is 2^-149."""
_ROUNDING = 1.01  # covers the rounding errors of a sum, in any order
_LONGEST_SUM = 2**14

Case = tuple[Expr, Expr]
"""A condition, and its value where it masks."""


def conditions(value: Expr) -> list[Expr]:
    """Those that choose a float in `value`: in a `select`, or as a factor of 0 or 1."""
    choices = (e for e in walk(value) if isinstance(e, Call) and e.op in ("select", "cast") and is_float(e.dtype))
    return list(dict.fromkeys(e.args[0] for e in choices if e.args[0].dtype == "bool"))


def nominal_high(e: Expr) -> float:
    """The greatest value of `e` if all the floats that it reads are small. It tells a mask from other conditions."""
    return float(getattr(float_bounds(e, lambda _: within(1))[1], "value", math.inf))


class FiniteMasks:
    def __init__(self, program: Program, loop: For, inside: Mapping[str, Path], tables: Tables) -> None:
        self.program, self.loop, self.inside, self.tables = program, loop, inside, tables
        self.launch = {op.name for op, _ in operations(tables.path[:1])}
        self.cluster = tuple(outer for outer in tables.path if outer.kind == "cluster")

    def is_identity_if(self, op: Operation, term: Expr, case: Case) -> Expr:
        """A condition, the same in all steps, under which the `term` of `op` changes nothing where `case` masks it."""
        masked = replaced(term, dict([case]))
        if op.combiner == "max":
            exponents = [masked - Load(op.name, op.written_at, masked.dtype)] if masked.dtype == "float32" else []
        else:
            powers = [e for e in walk(masked) if isinstance(e, Call) and e.op in ("exp", "exp2")]
            powers = [e for e in powers if e.dtype == "float32" and nominal_high(e.args[0]) < UNDERFLOW.value]
            vanished = replaced(masked, dict.fromkeys(powers, const(0, "float32")))
            exponents = [e.args[0] for e in powers] if is_identity(self.program, op, vanished, *case) else []
        if not exponents or not all(nominal_high(x) < UNDERFLOW.value for x in exponents):
            return FALSE
        return all_of(self._underflows(op, x) for x in exponents)

    def flag(self, condition: Expr, count: Expr) -> Expr:
        """Whether a tile may take only `count` steps. A `condition` that reads tensors is tested before the launch."""
        if any(outer.var in condition.variables | count.variables for outer in self.cluster):  # its blocks must agree
            return FALSE
        if not loads(condition):
            return condition
        tiles, values = self.tables.tiles(condition.variables)
        value = select(substitute(condition, values), ONE, ZERO)
        table = self.tables.add(f"{self.loop.var.name}_skips", "int32", tiles, value, None)
        return less(0, cast(INDEX, Load(table.name, tuple(values), table.dtype)))

    def _underflows(self, op: Operation, exponent: Expr) -> Expr:
        exponent = expanded(self.program, exponent, self.launch)
        peaks = [self.program.operations[x.buffer] for x in loads(exponent) if self._is_peak(x.buffer)]
        for measured in (False, True):
            high = float_bounds(exponent, partial(self._bounds, op, measured))[1]
            if (test := folded(less(high, UNDERFLOW))) is TRUE:
                break
        return all_of([test, *map(self._has_keys, peaks)]) if test is not FALSE else FALSE

    def _is_peak(self, name: str) -> bool:
        """Whether it is the maximum of an online softmax, whose sums come out as if they had known its last value."""
        op = self.program.operations.get(name)
        return bool(op and name in self.inside and op.is_carried_by(self.loop) and running_state(self.program, op))

    def _kept(self, peak: Operation) -> tuple[Expr, Expr]:
        """Where no mask applies to the term of a maximum, and the term there."""
        term = expanded(self.program, peak.value, self.launch)
        tests = [t for t in reversed(conditions(term)) if not any(x.buffer in self.launch for x in loads(t))]
        cases = [x for x in product(tests, (FALSE, TRUE)) if nominal_high(replaced(term, dict([x]))) < UNDERFLOW.value]
        kept = all_of(test if side is FALSE else call("not", test) for test, side in cases)
        return kept, replaced(term, {test: call("not", side) for test, side in cases})

    def _bounds(self, reader: Operation, measured: bool, x: Load | Var) -> Interval:
        """Of a float that `reader` reads. A tensor in memory is `measured`, or else known only by its type."""
        if isinstance(x, Var):
            return (cast("float32", x),) * 2 if x.kind == "scalar" else UNBOUNDED
        if x.buffer not in self.launch:
            return within(self._magnitude(reader, x) if measured else LARGEST.get(x.dtype, math.inf))
        op = self.program.operations[x.buffer]
        leaf, terms = partial(self._bounds, op, measured), math.prod(axis.size.high for axis in op.reduced)
        if self._is_peak(op.name):
            return float_bounds(self._kept(op)[1], leaf)[0], UNBOUNDED[1]
        is_local = not any(map(op.is_carried_by, self.program.paths[op.name])) and terms <= _LONGEST_SUM
        if op.combiner != "add" or not is_local or op.store or x.dtype != "float32" or op.name in op.sources:
            return UNBOUNDED
        low, high = float_bounds(expanded(self.program, op.value, self.launch), leaf)
        return within(folded(call("max", low * -1, high) * (terms * _ROUNDING)))

    def _magnitude(self, reader: Operation, x: Load) -> Expr:
        """The largest in the part of a tensor that the tile may read, such as one head's."""
        spans = spans_of(reader, ())
        outer, axes, fixed = {loop.var for loop in self.tables.path[:-1]}, list[Axis](), dict[Var, Expr]()
        for d, (index, extent) in enumerate(zip(x.indices, self.program.by_name[x.buffer].shape, strict=True)):
            index = pin(index, spans)
            axes.append(whole_axis(f"i{d}", ZERO, extent, reduced=bool(index.variables - outer or loads(index))))
            if not axes[-1].reduced:
                fixed[axes[-1].var] = maximum(minimum(index, extent - 1), 0)  # a condition may have guarded the read
        value = call("abs", cast("float32", Load(x.buffer, tuple(axis.var for axis in axes), x.dtype)))
        if len(fixed) == len(axes):
            return substitute(value, fixed)
        table = self.tables.add(f"{x.buffer}_largest", "float32", sorted(axes, key=lambda a: a.reduced), value, "max")
        return Load(table.name, tuple(fixed.values()), table.dtype)

    def _has_keys(self, peak: Operation) -> Expr:
        """Whether each row of the tile has a key that no mask applies to."""
        (key, *others), step = peak.reduced, self.loop.var
        first = key.start - step * key.size
        if others or self.inside[peak.name] or any(step in e.variables for e in (first, key.size, *key.limits)):
            return FALSE
        kept, stop = self._kept(peak)[0], minimum(first + self.loop.stop * key.size, *key.limits)
        rows = {x.var: Span(x.start, minimum(x.size, *(end - x.start for end in x.edges))) for x in peak.spatial}
        spans = spans_of(peak, self.cluster) | rows
        if not loads(kept) and (exists := _exists(conjuncts(kept), key.var, first, stop)):
            return over_tile(exists, spans, lambda _: None)[0]
        if loads(stop) or any(var.kind == "loop" for var in (kept.variables | first.variables | stop.variables)):
            return FALSE
        extents = zip(peak.spatial, self.program.extents(peak.name), strict=True)
        own = {x.var: whole_axis(x.var.name, ZERO, extent) for x, extent in extents if x.var in kept.variables}
        keys = whole_axis(key.var.name, first, stop - first, reduced=True)
        value = substitute(select(kept, ONE, ZERO), {var: x.var for var, x in (own | {key.var: keys}).items()})
        table = self.tables.add(f"{peak.name}_has_key", "int32", [*own.values(), keys], value, "max")
        has_key = less(0, cast(INDEX, Load(table.name, tuple(own), table.dtype)))
        return over_tile(has_key, spans_of(peak, ()), partial(self.tables.summary, peak, ()))[0]


def _exists(tests: Iterable[Expr], var: Var, first: Expr, stop: Expr) -> Expr | None:
    """Whether some `var` from `first` to below `stop` passes all the tests. None unless they only bound it."""
    firsts, stops, others = [first], [stop], []
    for test in tests:
        if var not in test.variables:
            others.append(test)
            continue
        if not (isinstance(test, Call) and test.op == "lt" and test.args[0].dtype == INDEX):
            return None
        excess = test.args[0] - test.args[1]
        if var in (excess - var).variables and var in (excess + var).variables:
            return None
        if linear(excess)[0][var] > 0:
            stops.append(var - excess)
        else:
            firsts.append(var + excess + 1)
    return all_of([*others, *(less(a, b) for a, b in product(firsts, stops))])
