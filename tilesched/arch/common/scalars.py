"""Emit a task's expressions for one thread, element by element."""

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache
from itertools import product

import numpy as np

from tilesched.arch.common import bit_fields, functions, memory, numbers, pairs, peeling, quads
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS, INDEX, MICROSCALING, is_float, is_narrow, numpy_type, size_of
from tilesched.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Var,
    as_int,
    call,
    cast,
    const,
    equal,
    inside,
    linear,
    select,
)
from tilesched.ir.lowered.task import Task
from tilesched.ir.matmul.windows import zero_padded
from tilesched.ir.program import Axis
from tilesched.ir.rewrite import loads, reads_data, substitute, walk, with_children

_ROUNDINGS = ("floor", "ceil", "trunc", "round", "fmod")
_SMALL = 2**22  # float32 adds such integers exactly


@dataclass(frozen=True)
class Point:
    coordinates: dict[Var, Expr] = field(default_factory=dict)
    registers: dict[Load, int] = field(default_factory=dict)
    """For each access to a register buffer, its register number at this point."""


def points_of(task: Task, site: Site) -> list[Point]:
    """The points of a task that a thread computes."""
    layout = task.layout
    assert layout
    reached = {}
    for access in (*task.reads, task.target):
        if site.storage.memory(access.buffer) == "register":
            reached[access] = task.registers_read(layout, access, site.storage.registers[access.buffer]) or []
    looped = looped_axes(task, site)
    axes = [(n, axis.var) for n, axis in enumerate(task.axes) if axis not in looped]
    return [
        Point(
            peeling.peeled(task, r, {var: layout.thread[n] + offset[n] for n, var in axes}),
            {x: found[r] for x, found in reached.items()},
        )
        for r, offset in enumerate(layout.registers)
    ]


def looped_axes(task: Task, site: Site) -> tuple[Axis, ...]:
    """The reduction axes that index no register operand and are no unrolled taps, and so become loops."""
    spread = {v for x in task.reads if site.storage.memory(x.buffer) == "register" for v in x.variables}
    return tuple(axis for axis in task.reduced if axis.var not in spread.union(task.taps or ()))


def in_window(axes: tuple[Axis, ...], point: Point) -> Expr:
    """Whether `point` is inside the axes' windows. A layout may place threads beyond them."""
    placed = [axis for axis in axes if axis.var in point.coordinates]
    return inside([point.coordinates[axis.var] for axis in placed], [axis.size for axis in placed])


def _exact_quotients(root: Expr) -> set[Expr]:
    """The divisions that feed a rounding, an integer or a comparison, where one ulp can change the result."""
    calls = (e for e in walk(root) if isinstance(e, Call))
    steps = (e for e in calls if e.op in _ROUNDINGS or not is_float(e.dtype) or e.dtype in MICROSCALING)
    return {e for e in walk(*steps) if isinstance(e, Call) and e.op == "div"}


def _is_at_least_one(e: Expr) -> bool:
    """Whether `e` is known to be at least 1, or NaN."""
    match e:
        case Call("add", (Const(least), Call("exp" | "exp2")) | (Call("exp" | "exp2"), Const(least))):
            return bool(least >= 1)
    return False


def _is_bfloat16(e: Expr) -> bool:
    """Whether rounding a float32 to bfloat16 would leave it as it is."""
    match e:
        case Call("mul", (x, Const(-1.0))) | Call("abs", (x,)):
            return _is_bfloat16(x)
        case Call("select", (_, a, b)) | Call("max" | "min", (a, b)):
            return _is_bfloat16(a) and _is_bfloat16(b)
        case Call("cast", (x,)):
            return x.dtype == "bfloat16"
    return isinstance(e, Const) and e.value == 0


@lru_cache(1 << 10)
def _positions(e: Expr) -> tuple[Expr, ...]:
    """The largest subexpressions that vary and read no tensor."""
    parts = (x for node in walk(e) if loads(node) for x in node.children)
    return tuple(dict.fromkeys(x for x in parts if x.variables and not loads(x)))


class Scalars:
    """Emits scalar expressions for one stretch of straight-line code, with common subexpressions shared.

    With `task`, points may be invalid, so only the tensor's bounds guard a load, and points that need the same element
    share it. Without, enclosing conditions guard loads too. `valid` is a task that the caller evaluates only at valid
    points, so that the bounds checks which its limits imply can go. No load ever leaves its buffer.
    """

    def __init__(self, site: Site, task: Task | None = None, valid: Task | None = None) -> None:
        self.site, self.task, self.valid, self.code = site, task, valid, site.code
        self._done: dict[object, Expr] = {}
        self._loaded: dict[tuple[Load, Expr], list[Expr]] = {}
        self._peeled: dict[peeling.Vector, list[Expr]] = {}
        self._loads = cache(loads)
        self._uses = cache(lambda root: Counter(child for node in walk(root) for child in node.children))
        self._is_stencil = task is not None and task.taps is not None
        self._shared = set(task.value.children) if task and self._is_stencil else set[Expr]()
        self._exact = _exact_quotients(task.value) if task else set()
        self._columns = cache(self._columns_read)
        # A load beyond its tensor gives zero anyway, so a padding needs no select, nor the casts around that.
        padded = task and zero_padded(task, site.storage.buffers)
        self._stored = padded if padded and site.storage.memory(padded.buffer) == "global" else task and task.value
        self.addresses = memory.Addresses(site)

    def value(self, e: Expr, point: Point | None = None) -> Expr:
        """The value of `e` at `point`. Floats narrower than 32 bits are returned as raw bits."""
        self._shared.update(node for node, count in self._uses(e).items() if count > 1)
        return self._value(e, point or Point(), TRUE)

    def is_valid(self, axes: tuple[Axis, ...], point: Point) -> Expr:
        assert self.task
        axes = tuple(axis for axis in axes if axis.var in point.coordinates)
        window = in_window(axes, point)
        return call("and", window, self._value(self.task.validity(axes), point, TRUE))

    def stored(self, point: Point) -> Expr:
        """The task's value, or zero beyond the edge of an axis that is zero-padded."""
        assert self._stored
        value = self.value(self._stored, point)
        return select(self._is_data(point), value, const(0, value.dtype))

    def stored_word(self, points: Sequence[Point]) -> Expr:
        """The task's values at `points`, packed into one register."""
        assert self.task and self._stored
        value, dtype = self._stored, self.task.target.dtype
        if len(points) == 1:
            return memory.bits_of(self.stored(points[0]), dtype)
        if pairs.is_dequantization(value) and len({self._is_data(p) for p in points}) == 1:
            return select(self._is_data(points[0]), self._pairs(dtype, *points).rounded(value), const(0, "uint32"))
        self._widen_in_pairs(value, points)
        match value:
            case Call("cast", (wide,)) if is_narrow(dtype):
                values = [select(self._is_data(p), self.value(wide, p), const(0, "float32")) for p in points]
                twos = zip(values[::2], values[1::2], strict=True)
                narrowed = [numbers.narrow_pair(self.code, low, high, dtype) for low, high in twos]
                return numbers.join(*narrowed, bits=2 * BITS[dtype]) if len(narrowed) > 1 else narrowed[0]
        if len({self._is_data(p) for p in points}) > 1:
            return numbers.join(*map(self.stored, points), bits=BITS[dtype])
        parts = [self.value(value, p) for p in points]
        word = bit_fields.joined(self.code, *parts) if BITS[dtype] == 16 else None
        word = word or numbers.join(*parts, bits=BITS[dtype])
        return select(self._is_data(points[0]), word, const(0, word.dtype))

    def load_by_quads(self, points: Sequence[Point]) -> None:
        """Load ahead, with `ldmatrix`, the words that the task reads at `points`. The whole warp must be here."""
        assert self.task
        for e in self.task.reads:
            if BITS.get(e.dtype) == 32 and self.site.storage.memory(e.buffer) == "shared" and not loads(*e.indices):
                accesses = [Load(e.buffer, tuple(self.value(i, p) for i in e.indices), e.dtype) for p in points]
                words = quads.load_words(self.site, dict.fromkeys(accesses))
                self._loaded |= {(access, TRUE): [word] for access, word in words.items()}
                for shifted, width in quads.bit_fields(self.task.value, e).items():
                    if not loads(count := shifted.children[1]):
                        places = [(x, self.value(count, p)) for x, p in zip(accesses, points, strict=True)]
                        fields = zip(points, quads.load_fields(self.site, places, width), strict=True)
                        self._done |= {self._key(shifted, p, TRUE): value for p, value in fields if value}

    def _pairs(self, dtype: str, low: Point, high: Point) -> pairs.Pairs:
        return pairs.Pairs(self.code, dtype, lambda e: (self.value(e, low), self.value(e, high)))

    def _widen_in_pairs(self, root: Expr, points: Sequence[Point]) -> None:
        """Convert the floats of 8 bits or fewer that `root` reads two at a time, for `value` to find."""
        narrow = {e: dtype for e in walk(root) if not self._is_stencil and (dtype := pairs.paired_type(self.code, e))}
        for (e, dtype), two in product(narrow.items(), zip(points[::2], points[1::2], strict=True)):
            keys = [self._key(e, point, TRUE) for point in two]
            if self._done.keys().isdisjoint(keys):
                self._done.update(zip(keys, self._pairs(dtype, *two).widened(e), strict=True))

    def _is_data(self, point: Point) -> Expr:
        assert self.task
        return self.is_valid(tuple(self.task.axes[n] for n in self.task.zeroed), point)

    def _value(self, e: Expr, point: Point, guard: Expr) -> Expr:
        if isinstance(e, Const) and is_narrow(e.dtype):
            return const(np.array(e.value, numpy_type(e.dtype)).view(f"u{max(size_of(e.dtype), 1)}").item(), "uint16")
        if isinstance(e, Const | Var):
            return substitute(e, point.coordinates)
        if self.task or not self._loads(e):
            guard = TRUE
        if (key := self._key(e, point, guard)) not in self._done:
            value = self._compute(e, point, guard)
            worth_naming = e in self._shared and isinstance(value, Call) and value.dtype not in (INDEX, "bool")
            # A loaded value that is uniform over the tile would otherwise be recomputed at every point.
            worth_naming |= (
                isinstance(value, Call) and bool(self._loads(e)) and e.variables.isdisjoint(point.coordinates)
            )
            if isinstance(value, Call) and self._bounds_a_row(e):  # TVM would analyse a `let` anew at each use
                value, worth_naming = cast(INDEX, self.code.register("bound", "int32", cast("int32", value))), False
            self._done[key] = self.code.let("t", value) if worth_naming else value
        return self._done[key]

    def _key(self, e: Expr, point: Point, guard: Expr) -> object:
        if self._is_stencil and self._loads(e):  # neighbouring points share all that follows from one element
            return (e, guard, *(self._value(x, point, guard) for x in _positions(e)))
        return (e, guard, *(point.coordinates.get(v) for v in e.variables))

    def _bounds_a_row(self, e: Expr) -> bool:
        """Whether `e` is the number of valid elements in a row of the tile."""
        is_bound = isinstance(e, Call) and e.op == "min" and e.dtype == INDEX
        last = self.task.axes[-1:] if self.task and is_bound else ()
        return any(e.bounds == (0, axis.size.high) and axis.var not in e.variables for axis in last)

    def _compute(self, e: Expr, point: Point, guard: Expr) -> Expr:
        def at(child: Expr, condition: Expr = TRUE) -> Expr:
            return self._value(child, point, call("and", guard, condition))

        if self.site.takes_over and (value := self.site.takes_over(e, at)):
            return value
        match e:
            case Load():
                return self._load(e, point, guard)
            case Call("select", (condition, then, otherwise)):
                if (taken := at(condition)) is FALSE and self._is_stencil:  # as between the pixels of a dilated image
                    return at(otherwise)
                return select(taken, at(then, taken), at(otherwise, call("not", taken)))
            case Call("and" | "or" as op, (first, second)):
                known = at(first)
                return call(op, known, at(second, known if op == "and" else call("not", known)))
            case Call("cast", (Call("cast", (wide,), "bfloat16"),), "float32") if wide.dtype == "float32":
                return at(wide) if _is_bfloat16(wide) else numbers.rounded_to_bfloat16(self.code, at(wide))
            case Call("cast", (source,), dtype) if is_narrow(source.dtype):
                return cast(dtype, numbers.widen(self.code, at(source), source.dtype))
            case Call("cast", (source,), dtype) if is_narrow(dtype):
                return numbers.narrow(self.code, at(source), dtype)
            case Call("bitand", (x, Const(mask))) if e.dtype == INDEX and mask > 0 and (mask + 1).bit_count() == 1:
                return at(x) % int(mask + 1)
            case Call("cast", (source,), "float32") if source.dtype == INDEX and max(source.high, -source.low) < _SMALL:
                if self.task and self._loads(source):
                    return numbers.small_integer_as_float(at(source))
                # Conversions are slow, and a thread's points differ by constants, which add exactly.
                offset = linear(index := at(source))[1]
                return cast("float32", index - offset) + offset if offset and index.children else cast("float32", index)
            case Call("floordiv" | "mod" as op, (x, y)) if y.low <= 0 <= y.high and reads_data(y):
                is_zero = equal(at(y), 0)  # the result is then 0, as in NumPy
                return select(is_zero, ZERO, call(op, at(x), select(is_zero, ONE, at(y))))
            case Call("exp" | "exp2" as op, (x,), "float32") if self._takes_polynomial(x, point):
                return functions.polynomial_exp2(self.code, at(x) * functions.LOG2_E if op == "exp" else at(x))
            case Call() if is_float(e.dtype) and (value := self._float(e, at)):
                return value
        return with_children(e, [at(child) for child in e.children])

    def _float(self, e: Call, at: Callable[[Expr], Expr]) -> Expr | None:
        """Float operations that have a faster form than C's. `at` evaluates an operand."""
        code = self.code
        match e.op, e.args:
            case "add", (Const(least) as x, Call("exp" | "exp2") as y) | (Call("exp" | "exp2") as y, Const(least) as x):
                is_absorbed = least >= 1 and e.dtype == "float32"  # a subnormal would not change the sum
                return at(x) + self._exp(y, at, flushes=True) if is_absorbed else None
            case "add", (Const(1.0), Call("tanh", (x,), "float32")) | (Call("tanh", (x,), "float32"), Const(1.0)):
                return functions.one_plus_tanh(code, at(x))
            case "add", _:
                return at(fused) if (fused := functions.contracted(e)) is not e else None
            case "fma", operands:
                self._shared.update(x for x in operands if x.variables < e.variables)  # a row's scale and shift
            case _ if e.dtype != "float32":
                return None
            case "exp" | "exp2", (x,):
                return self._exp(e, at, flushes=functions.is_shifted(x))
            case "tanh", (x,):
                return functions.tanh(code, at(x))
            case "erf", (x,) if self.task:
                return functions.erf(code, at(x))
            case "div", _ if e in self._exact or not self.task:
                return None
            case "div", (x, Const(divisor)) if 2.0**-100 < abs(divisor) < 2.0**100:
                return at(x) * (1 / float(divisor))
            case "div", (x, y) if self._loads(y) and y.variables < e.variables:  # many points share the divisor
                scale = functions.divisor_scale(y)
                reciprocal = const(1, "float32") / (y * scale)
                self._shared.update((scale, reciprocal))
                self._exact.add(reciprocal)
                return at(x) * at(scale) * at(reciprocal)
            case "div", (Const(1.0), y) if _is_at_least_one(y):
                return functions.approximate(code, "rcp", at(y))  # it flushes only results below 2^-126
            case "div", (x, y):
                return functions.divide(code, at(x), at(y))
        return None

    def _takes_polynomial(self, power: Expr, point: Point) -> bool:
        if not (self.task and self.task.polynomial and functions.is_shifted(power)):
            return False
        column = linear(point.coordinates.get(self.task.axes[-1].var, ZERO))[1]
        return column % functions.POLYNOMIAL_PERIOD < self.task.polynomial

    def _exp(self, e: Call, at: Callable[[Expr], Expr], flushes: bool) -> Expr:
        power = at(e.args[0]) * functions.LOG2_E if e.op == "exp" else at(e.args[0])
        return functions.approximate(self.code, "ex2", power) if flushes else functions.exp2(self.code, power)

    def _columns_read(self, buffer: str) -> set[Expr]:
        """The last indices at which the thread reads a buffer."""
        if not (self.task and self.task.layout):
            return set()
        columns = {index for x in self.task.reads if x.buffer == buffer for index in x.indices[-1:]}
        return {substitute(index, p.coordinates) for p in points_of(self.task, self.site) for index in columns}

    def _load_peeled(self, e: Load, point: Point, count: int) -> Expr:
        """An element of a peeled row. The first loads all that the thread reads by `e`, so that they overlap."""
        task = self.task
        assert task and task.peel
        start = [substitute(index, {task.axes[task.peel.axis].var: ZERO}) for index in e.indices]

        def around(at: Point) -> tuple[peeling.Vector, int]:
            row = Load(e.buffer, tuple(self._value(index, at, TRUE) for index in start), e.dtype)
            return peeling.Vector.around(task, row, at.coordinates, count)

        vector, place = around(point)
        if vector not in self._peeled:
            points = (Point(point.coordinates | p.coordinates, p.registers) for p in points_of(task, self.site))
            vectors = [x for x in dict.fromkeys(around(p)[0] for p in points) if x not in self._peeled]
            self._peeled |= peeling.load_vectors(self.site, self.addresses, vectors)
        return self._peeled[vector][place]

    def _load(self, e: Load, point: Point, guard: Expr) -> Expr:
        site = self.site
        if e in point.registers:
            number = point.registers[e]
            if e.buffer in site.storage.packed:
                word, place = divmod(number, 32 // BITS[e.dtype])
                return numbers.part(site.register(e.buffer, word), place, BITS[e.dtype])
            return site.register(e.buffer, number)
        if count := peeling.vector_length(self.task, site, e):
            return self._load_peeled(e, point, count)
        access = Load(e.buffer, tuple(self._value(index, point, guard) for index in e.indices), e.dtype)
        if self.task or site.storage.memory(e.buffer) == "shared":
            guard = memory.is_inside(site, access)
        else:
            unchecked = self.valid.unchecked_dimensions(e, site.storage.buffers[e.buffer].shape) if self.valid else None
            guard = call("and", guard, memory.is_inside(site, access, unchecked))
        if self.task and (nibble := self._nibble(access, guard)):
            return nibble
        count, which = 1, 0
        for length in memory.vector_widths(e.dtype) if e.indices and self._columns(e.buffer) else ():
            shift = linear(access.indices[-1])[1] % length
            first, column = memory.shifted(access, -shift), substitute(e.indices[-1], point.coordinates) - shift
            least = length // 2 + 1 if self._is_stencil else length  # a halo ends within a vector
            if memory.starts_a_vector(site.storage, first, length) and least <= sum(
                column + n in self._columns(e.buffer) for n in range(length)
            ):
                access, count, which = first, length, shift
                guard = memory.is_inside(site, access)
                break
        return self._vector(access, count, guard)[which]

    def _vector(self, first: Load, count: int, guard: Expr) -> list[Expr]:
        if len(self._loaded.get((first, guard), ())) < count:
            addresses = self.addresses if self.task else None
            self._loaded[first, guard] = memory.load(self.site, first, count, guard, addresses=addresses)
        return self._loaded[first, guard]

    def _nibble(self, access: Load, guard: Expr) -> Expr | None:
        """A 4-bit element of a tile whose words threads share, as in fragments. Each loads whole vectors of them."""
        if BITS[access.dtype] != 4 or guard is not TRUE or self.site.storage.memory(access.buffer) != "shared":
            return None
        count, column = memory.vector_widths(access.dtype)[0], access.indices[-1]
        first, word = memory.shifted(access, column // count * count - column), as_int(column % count // 8)
        if word is None or not (column % 8).variables or not memory.starts_a_vector(self.site.storage, first, count):
            return None
        bits = numbers.join(*self._vector(first, count, guard)[8 * word :][:8], bits=4)
        return cast("uint16", call("shr", cast(INDEX, bits), column % 8 * 4) % 16)


def indices_at(site: Site, indices: Iterable[Expr], corner: Mapping[Var, Expr]) -> list[Expr]:
    """The values of an access's `indices` where its axes are at `corner`."""
    return [Scalars(site).value(substitute(index, corner)) for index in indices]
