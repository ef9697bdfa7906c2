"""Read off an elementwise stage where it differs from a tensor, and narrow its axes to those elements."""

from dataclasses import dataclass, replace

from tilesched.ir.dtypes import INDEX, INDEX_TYPES, integer_range
from tilesched.ir.expr import ONE, ZERO, Call, Expr, Var, call, counter, inside, linear, maximum, unwrapped
from tilesched.ir.predicates import conjuncts
from tilesched.ir.rewrite import loads, replaced, walk


@dataclass(frozen=True)
class Changes:
    """At each point of `axes` where all `tests` hold, the element at `indices` becomes `value`."""

    axes: tuple[tuple[Var, Expr], ...]
    """Each with its extent."""
    indices: tuple[Expr, ...]
    tests: tuple[Expr, ...]
    value: Expr

    def rewritten(self, changes: dict[Expr, Expr]) -> "Changes":
        indices, tests = (tuple(replaced(e, changes) for e in own) for own in (self.indices, self.tests))
        return Changes(self.axes, indices, tests, replaced(self.value, changes))

    def with_axes(self, old: Var, new: list[tuple[Var, Expr]], index: Expr) -> "Changes":
        """With the axes `new` in place of `old`, which takes the value `index` where that is in its range."""
        axes = tuple(pair for var, extent in self.axes for pair in (new if var is old else [(var, extent)]))
        moved = self.rewritten({old: index})
        return replace(moved, axes=axes, tests=(*moved.tests, *conjuncts(inside([index], [dict(self.axes)[old]]))))


def all_that_hold(test: Expr) -> list[Expr]:
    """The conjuncts of `test`, also those of a negated disjunction."""
    match test:
        case Call("not", (Call("or", sides),)):
            return [part for side in sides for part in all_that_hold(call("not", side))]
        case Call("and", sides):
            return [part for side in sides for part in all_that_hold(side)]
        case Call("not", (Call("ne", sides),)) if sides[0].dtype == INDEX:
            return [call("eq", *sides)]
    return conjuncts(test)


def narrowed(changes: Changes) -> Changes:
    """Give each axis that the tests pin to one index, or to a slice, just that range."""
    for var, extent in changes.axes:
        if extent is not ONE and (window := _window(changes, var, extent)):
            start, size = window
            new = counter(var.name, "axis", size)
            changes = changes.with_axes(var, [(new, size)], start + (ZERO if size is ONE else new))
    return changes


def _window(changes: Changes, var: Var, extent: Expr) -> tuple[Expr, Expr] | None:
    """The start and size of the shortest range that holds all values of `var` which pass the tests."""
    starts, stops = _bounds(_without_wrapping(changes.tests, var), var)
    windows = [(start, stop - start) for start in (*starts, ZERO) for stop in (*stops, *map(_at_least, stops), extent)]
    known = [(start, n) for start, n in windows if not loads(n) and all(x.kind == "size" for x in n.variables)]
    start, size = min(known, key=lambda window: window[1].high)
    return None if size is extent or size.high < 1 else (start, maximum(size, 0))


def _bounds(tests: tuple[Expr, ...], term: Expr) -> tuple[list[Expr], list[Expr]]:
    """The integers from which on, and those below which, `term` must lie to pass all `tests`."""
    starts, stops = [], []
    for test in (x for x in tests if isinstance(x, Call) and x.op in ("eq", "lt") and x.args[0].dtype == INDEX):
        difference = test.args[0] - test.args[1]
        sign = linear(difference)[0].get(term, 0)
        if abs(sign) != 1 or term in walk(bound := term - difference * sign):
            continue
        if test.op == "eq" or sign < 0:
            starts.append(bound if test.op == "eq" else bound + 1)
        if test.op == "eq" or sign > 0:
            stops.append(bound + 1 if test.op == "eq" else bound)
    return starts, stops


def _at_least(e: Expr) -> Expr:
    """An upper bound on `e`: a sum that can only overflow upwards is at most its exact value."""
    exact = unwrapped(e, INDEX_TYPES)
    return exact if exact.low >= e.low else e


def _without_wrapping(tests: tuple[Expr, ...], var: Var) -> tuple[Expr, ...]:
    """`tests` with exact values for the int32 or int64 sums in `var` that fail them whenever they overflow."""
    for e in walk(*tests):
        if var in e.variables and (exact := unwrapped(e, INDEX_TYPES)) is not e:
            (starts, stops), (least, greatest) = _bounds(tests, e), integer_range(e.children[0].dtype)
            period = greatest - least + 1
            if any(exact.high - period < x.low for x in starts) and any(exact.low + period >= x.high for x in stops):
                return tuple(replaced(test, {e: exact}) for test in tests)
    return tests
