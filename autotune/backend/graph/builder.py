"""The stages of a captured graph: the values that have a buffer, each with its level.

A stage's level counts the matmuls, convolutions, attentions and PyTorch calls on the longest path to it. What passes
between levels goes through memory.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilesched.autotune.backend.graph.indices import Shape, axis, extent_of, polynomial, shape_of, substituted
from tilesched.autotune.backend.graph.sizes import Sizes
from tilesched.autotune.backend.graph.values import Unsupported, Value
from tilesched.autotune.backend.graph.views import Views
from tilesched.frontend.expressions import stored_as
from tilesched.ir.dtypes import BITS, INDEX, arithmetic_type, is_float, is_integer, is_narrow
from tilesched.ir.evaluate import FUNCTIONS
from tilesched.ir.expr import FALSE, ONE, TRUE, ZERO, Call, Expr, Load, Var, cast, counter, inside, linear, select
from tilesched.ir.program import Axis
from tilesched.ir.reducer import Combiner
from tilesched.ir.rewrite import loads, replaced, walk


@dataclass(eq=False)
class Stage:
    name: str
    dtype: str
    axes: tuple[Axis, ...]
    """Those of the result in memory order, then the reduced ones."""
    value: Expr
    combiner: Combiner | None
    declared: str | None
    flexible: frozenset[Var]
    """The axes that may be split and merged. A stage without any is rigid: it keeps its views too."""
    title: str
    position: int
    """Of the captured call that it comes from."""
    level: int = 0
    anchors: bool = False
    """Whether it is part of a matmul, a convolution or an attention."""
    rounds: bool = False
    """It only rounds a matmul's result, which an epilogue may take unrounded."""
    chained: bool = False
    """It is a matmul that stays at the level of the one before it, as in attention."""
    sinks: bool = False
    """Its reader's schedule depends on its definition, as a scatter's does on that of the last index for each place."""
    tf32: bool = False

    @property
    def number(self) -> int:
        """A stage reads only those of lower numbers."""
        return int(self.name.removeprefix("stage "))

    @property
    def shape(self) -> Shape:
        return tuple(x.size for x in self.axes if not x.reduced)

    @property
    def loads(self) -> list[Load]:
        return loads(self.value, *(e for x in self.axes for e in (x.start, x.size)))


def whole(var: Var, reduced: bool = False) -> Axis:
    return Axis(var, ZERO, extent_of(var), (extent_of(var),), reduced)


def widened(load: Load) -> Expr:
    return cast(arithmetic_type(load.dtype), load)


def only_load(e: Expr) -> Load | None:
    """The element that `e` is, after any conversions that change no value."""
    while isinstance(e, Call) and e.op == "cast":
        source = e.args[0].dtype
        if not (is_integer(source) if e.dtype == INDEX else is_float(source) and BITS[source] < BITS[e.dtype]):
            return None
        e = e.args[0]
    return e if isinstance(e, Load) and not loads(*e.indices) else None


class Builder:
    def __init__(self) -> None:
        self.sizes, self.views = Sizes(), Views()
        self.stages: dict[str, Stage] = {}
        self.levels: dict[str, int] = {}
        """Of the buffers that PyTorch gives."""
        self.lowest_level = 0
        """Of new stages: that of the last call of PyTorch's to give a size or a scalar."""
        self.title, self.position = "", 0
        """Of the call that is being lowered."""
        self._stored: dict[object, Stage] = {}

    def sources(self, *expressions: Expr) -> list[str]:
        return list(dict.fromkeys(self.views[x].buffer for x in loads(*expressions)))

    def level_of(self, buffer: str) -> int:
        return self.stages[buffer].level if buffer in self.stages else self.levels[buffer]

    def points(self, axes: Sequence[Var] | frozenset[Var]) -> int:
        return math.prod(self.sizes.hint(extent_of(var)) for var in axes)

    def add(
        self,
        axes: Sequence[Axis],
        value: Expr,
        dtype: str,
        combiner: Combiner | None = None,
        flexible: Sequence[Var] = (),
        declared: str | None = None,
    ) -> Stage:
        name = f"stage {len(self.stages)}"
        stage = Stage(
            name, dtype, tuple(axes), value, combiner, declared, frozenset(flexible), self.title, self.position
        )
        stage.level = max([self.lowest_level, *map(self.level_of, self.sources(*stage.loads))])
        self.stages[name] = stage
        return stage

    def element(self, stage: Stage, indices: Sequence[Expr]) -> Expr:
        return widened(self.views.dense(stage.name, indices, stage.shape, stage.dtype))

    def rigid(
        self,
        axes: Sequence[Var],
        value: Expr,
        dtype: str,
        combiner: Combiner | None = None,
        reduced: Sequence[Var] = (),
    ) -> Value:
        """A stage with exactly these axes. A sum of a narrow `dtype` is held in float32."""
        held = "float32" if combiner and is_narrow(dtype) else dtype
        own = [*map(whole, axes), *(whole(var, True) for var in reduced)]
        value = value if combiner else stored_as(dtype, value)
        stage = self.add(own, value, held, combiner, declared=dtype if held != dtype else None)
        return Value(tuple(axes), self.element(stage, axes), dtype)

    @contextmanager
    def anchoring(self, tf32: bool = False) -> Iterator[None]:
        """The stages made meanwhile start a level: they read all their inputs from memory."""
        first = len(self.stages)
        yield
        own = {name: self.stages[name] for name in map("stage {}".format, range(first, len(self.stages)))}
        outside = {x for stage in own.values() for x in self.sources(*stage.loads) if x not in own}
        level = 1 + max([self.lowest_level, *map(self.level_of, outside)])
        for stage in own.values():
            stage.level, stage.anchors, stage.tf32 = level, True, tf32

    def memory_order(self, e: Expr, axes: Sequence[Var]) -> list[Var]:
        """`axes` in the order in which the largest tensor that `e` reads has them."""
        own = frozenset(axes)
        reads = loads(self.views.simplified(e))
        main = max(reads, key=lambda x: self.points(x.variables & own), default=None)

        def place(var: Var) -> tuple[int, int]:
            for d, index in reversed(list(enumerate(main.indices if main else ()))):
                if weights := [abs(n) for factors, n in polynomial(index).items() if _mentions(factors, var)]:
                    return d, -max(weights)
            return -1, 0

        present = iter(sorted((var for var in axes if place(var)[0] >= 0), key=place))
        return [next(present) if place(var)[0] >= 0 else var for var in axes]

    def order_of(self, value: Value) -> list[int]:
        """The dimensions of `value` in memory order. Those of an operand include the extents of 1."""
        load = only_load(value.expr)
        if load and set(value.axes) <= set(load.indices):
            return sorted(range(value.rank), key=lambda d: load.indices.index(value.axes[d]))
        return [value.axes.index(var) for var in self.memory_order(value.expr, value.axes)]

    def store(self, value: Value, order: Sequence[int] | None = None, shared: bool = True) -> Value:
        """Give `value` a buffer, with its dimensions in `order`, or else without those along which it is constant.

        With `shared`, an equal value's buffer will do.
        """
        if order is None:
            axes = self.memory_order(value.expr, [var for var in value.axes if var in value.expr.variables])
        else:
            axes = [value.axes[d] for d in order]
        axes = [var for var in axes if extent_of(var) is not ONE]
        e = substituted(value.expr, {var: ZERO for var in value.axes if extent_of(var) is ONE})
        stage = self._flexible(axes, [], stored_as(value.dtype, e), value.dtype, None, shared)
        return replace(value, expr=self.element(stage, axes))

    def reduce(
        self, value: Value, dimensions: Sequence[int], combiner: Combiner, dtype: str, shared: bool = True
    ) -> Value:
        """The reduction along `dimensions`, which keep an extent of 1. It is held in `dtype`, as its terms are."""
        e = substituted(value.expr, {var: ZERO for var in value.axes if extent_of(var) is ONE})
        order = self.memory_order(e, [var for var in value.axes if extent_of(var) is not ONE])
        reduced = [var for var in order if value.axes.index(var) in dimensions]
        kept = [var for var in order if var not in reduced]
        axes = tuple(axis(ONE) if d in dimensions else var for d, var in enumerate(value.axes))
        if combiner == "add" and len(reduced) == 1 and (closed := _one_hot_sum(e, reduced[0])):
            e = closed
        elif reduced:
            e = self.element(self._flexible(kept, reduced, e, dtype, combiner, shared), kept)
        return Value(axes, e, dtype)

    def _flexible(
        self, axes: list[Var], reduced: list[Var], e: Expr, dtype: str, combiner: Combiner | None, shared: bool
    ) -> Stage:
        e, own = self.views.simplified(e), [*axes, *reduced]
        if any(var.kind == "axis" for var in e.variables.difference(own)):
            raise Unsupported("a score or mask function reduces or stores a tensor")
        numbered = {var: counter(f"#{n}", "axis", extent_of(var)) for n, var in enumerate(own)}
        key = substituted(e, numbered), shape_of(axes), shape_of(reduced), dtype, combiner
        if not shared or key not in self._stored:
            stage = self.add([*map(whole, axes), *(whole(var, True) for var in reduced)], e, dtype, combiner, own)
            if not shared:
                return stage
            self._stored[key] = stage
        return self._stored[key]

    def for_one_reader(self, e: Expr) -> Expr:
        """`e`, an element of a new reduction, which no other shares and which goes to its reader's region."""
        for stage in map(self.stages.__getitem__, self.sources(e)):
            stage.sinks = True
            self._stored = {key: x for key, x in self._stored.items() if x is not stage}
        return e

    def operand(self, value: Value, matrix: Sequence[int], order: Sequence[int] | None = None) -> Value:
        """`value` as an element of a tensor that has a dimension for each of `matrix`, and for each extent of 1.

        Where it is not that, it is stored, by default in the order of what it reads.
        """
        e = self.views.simplified(substituted(value.expr, {x: ZERO for x in value.axes if extent_of(x) is ONE}))
        load, wanted = only_load(e), [value.axes[d] for d in matrix if value.shape[d] is not ONE]
        if load is None or BITS[load.dtype] > BITS[value.dtype] or not all(_has_dimension(load, var) for var in wanted):
            kept = [var for var in value.axes if var in wanted or var in e.variables]
            if order is None:
                order = [value.axes.index(var) for var in self.memory_order(e, kept)]
            load = only_load(self.store(value, order).expr)
            assert load
        dimensions = self.views.dimensions(load)
        for d in reversed(order if order and len(order) == value.rank else range(value.rank)):
            if extent_of(var := value.axes[d]) is ONE:
                following = [*order][[*order].index(d) + 1 :] if order and d in order else range(d + 1, value.rank)
                later = (
                    n
                    for x in map(value.axes.__getitem__, following)
                    for n, own in enumerate(dimensions)
                    if x in own[0].variables
                )
                dimensions.insert(next(later, len(dimensions)), (var, ONE, ONE))
        load = self.views.load(self.views[load].buffer, dimensions, load.dtype)
        return replace(value, expr=cast(arithmetic_type(value.dtype), widened(load)))

    def is_free(self, value: Value) -> bool:
        """Whether every reader may as well compute `value` itself, as with a view, or a mask of positions."""
        if only_load(value.expr):
            return True
        own, reads = frozenset(var for var in value.axes if extent_of(var) is not ONE), loads(value.expr)
        is_small = all((not own <= x.variables or not own) and not loads(*x.indices) for x in reads)
        return is_small and not _has_functions(value.expr)

    def before_broadcast(self, value: Value) -> Value:
        """`value` for a reader that repeats each element. It is stored if it takes more than a little arithmetic."""
        is_costly = _has_functions(value.expr) or sum(is_float(x.dtype) for x in loads(value.expr)) > 1
        return self.store(value) if is_costly and loads(value.expr) else value


def _one_hot_sum(term: Expr, k: Var) -> Expr | None:
    """The sum over `k` of a term that only asks whether `k` is some index, as a cross-entropy's gradient does."""
    for test in (x for x in walk(term) if isinstance(x, Call) and x.op == "eq" and k in x.args):
        index = test.args[test.args[0] is k]
        hit, miss = (replaced(term, {test: outcome}) for outcome in (TRUE, FALSE))
        if is_float(term.dtype) and k not in index.variables | hit.variables | miss.variables:
            count = cast(term.dtype, extent_of(k) - 1)
            return select(inside([index], [extent_of(k)]), hit, miss) + miss * count if extent_of(k).low > 1 else None
    return None


def _mentions(factors: tuple[Expr, ...], var: Var) -> bool:
    return any(var in x.variables for x in factors)


def _has_dimension(load: Load, var: Var) -> bool:
    own = [index for index in load.indices if var in index.variables]
    return len(own) == 1 and linear(own[0])[0] == {var: 1}


def _has_functions(e: Expr) -> bool:
    return any(isinstance(x, Call) and x.op in FUNCTIONS and x.op != "abs" for x in walk(e))
