"""Rewrite each softmax for the backward pass, as FlashAttention does.

A graph that does not change when a row's maximum is shifted needs no gradient for that maximum, and may take any other
shift. The backward pass takes the log-sum-exp, with which the row's total is about 1. It is found by tracking how each
stage depends on the shift, through sums, constant factors, exponentials and logarithms.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

from tilesched.autodiff.adjoints import quotient_in
from tilesched.autodiff.graph import Graph, element, elementwise, operation, renamed, spatial, widened
from tilesched.frontend.stages import Definition
from tilesched.ir.dtypes import is_float
from tilesched.ir.expr import ONE, ZERO, Call, Const, Expr, Load, call, cast, equal, select, wrap
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.matmul.sequences import term_of
from tilesched.ir.program import Program
from tilesched.ir.rewrite import loads, replaced, rewrite, rewrite_loads, substitute, walk, with_children
from tilesched.ir.signature import Signature, Tensor
from tilesched.schedule.narrowing import Narrowing
from tilesched.schedule.plain import is_view

_ROUNDING = 1e-6  # of constants such as log2(e)


@dataclass(frozen=True)
class Dependence:
    """A value gains `amount * t`, or with `scales` is multiplied by `exp(amount * t)`, for the `t` of row `row`."""

    amount: float = 0.0
    scales: bool = False
    row: tuple[Expr, ...] = ()

    def times(self, factor: float, scales: bool | None = None) -> "Dependence":
        return Dependence(self.amount * factor, self.scales if scales is None else scales, self.row)


_INVARIANT = Dependence()
Tracked = dict[str, Dependence | None]
"""The stages that depend on `t`. None stands for any other way."""


def _joined(a: Dependence | None, b: Dependence | None, scales: bool) -> Dependence | None:
    """Of a product if `scales`, and otherwise of a sum."""
    if a is None or b is None or any(x.amount and x.scales != scales for x in (a, b)):
        return None
    if not (a.amount and b.amount):
        return a if a.amount else b if b.amount else _INVARIANT
    if a.row != b.row:
        return None
    return _INVARIANT if abs(a.amount + b.amount) < _ROUNDING else replace(a, amount=a.amount + b.amount)


def _common(sides: Mapping[Expr, Dependence | None]) -> Dependence | None:
    """Of a choice between values. Zero scales like anything, and an infinity shifts like anything."""
    first = next((x for x in sides.values() if x != _INVARIANT), _INVARIANT)
    for e, other in sides.items() if first else ():
        fits = first and isinstance(e, Const) and (e.value == 0 if first.scales else math.isinf(e.value))
        if first and not fits and _joined(other, first.times(-1), first.scales) != _INVARIANT:
            return None
    return first


def _dependences(value: Expr, graph: Graph, tracked: Tracked) -> dict[Expr, Dependence | None]:
    found: dict[Expr, Dependence | None] = {}
    for e in walk(value):
        if isinstance(e, Load) and e.buffer in tracked and (own := tracked[e.buffer]):
            at = {axis.var: index for axis, index in zip(graph.stages[e.buffer].axes, e.indices, strict=False)}
            is_fixed = all(found[index] == _INVARIANT for index in e.indices) and not loads(*e.indices)
            found[e] = replace(own, row=tuple(substitute(index, at) for index in own.row)) if is_fixed else None
        elif isinstance(e, Load) and e.buffer in tracked:
            found[e] = None
        elif all(found[x] == _INVARIANT for x in e.children):
            found[e] = _INVARIANT
        else:
            found[e] = _of_call(e, found) if isinstance(e, Call) else None
    return found


def _of_call(e: Call, found: Mapping[Expr, Dependence | None]) -> Dependence | None:
    a, b = found[e.args[0]], found[e.args[-1]]
    match e.op, e.args:
        case "select", (Call("eq", (row, Const(least))), _, usual) if least == -math.inf and found[row] != _INVARIANT:
            # The usual guard against an empty row, where no shift matters.
            return found[usual] if a == _INVARIANT and found[e.args[1]] == _INVARIANT else None
        case "select", (_, then, otherwise):
            return _common({x: found[x] for x in (then, otherwise)}) if a == _INVARIANT else None
        case "eq" | "ne" | "lt" | "le", (x, Const() as limit) | (Const() as limit, x):
            return _INVARIANT if _common({x: found[x], limit: _INVARIANT}) else None
    if a is None or b is None or not is_float(e.dtype):
        return None
    match e.op, e.args:
        case "cast", _:
            return a
        case "add" | "sub" | "max" | "min", args if a.scales or b.scales or e.op in ("max", "min"):
            return _common({x: found[x] for x in args})
        case "add" | "sub", _:
            return _joined(a, b.times(1 if e.op == "add" else -1), False)
        case ("mul" | "div", (x, Const(c))) | ("mul", (Const(c), x)) if c and not (a.scales or b.scales):
            return (a if a.amount else b).times(c if e.op == "mul" else 1 / c)
        case "mul" | "div", _:
            return _joined(a, b.times(1 if e.op == "mul" else -1), True)
        case "exp" | "exp2", _ if not a.scales:
            return a.times(1 if e.op == "exp" else math.log(2), True)
        case "log" | "log2", _ if a.scales:
            return a.times(1 if e.op == "log" else 1 / math.log(2), False)
    return None


def _track(graph: Graph, source: Definition, scales: bool) -> Tracked:
    """How the stages depend on a shift of each element of `source`, or on a factor."""
    row = tuple(ZERO if axis.size is ONE else axis.var for axis in spatial(source))
    tracked: Tracked = {source.tensor.name: Dependence(1, scales, row)}
    for name, stage in graph.stages.items():
        if not tracked.keys().isdisjoint((op := operation(stage)).sources):
            ones = {axis.var: axis.start for axis in op.axes if axis.size is ONE}
            value = substitute(op.value, ones)
            own = _dependences(value, graph, tracked)[value]
            if own and own.amount and op.combiner:
                is_kept = not any(axis.var in index.variables for axis in op.reduced for index in own.row)
                own = own if is_kept and op.combiner in (("add",) if own.scales else ()) + ("max", "min") else None
            if any(x.buffer in tracked for axis in op.axes for x in loads(axis.start, axis.size)):
                own = None
            if own != _INVARIANT:
                tracked[name] = own
    seen: set[str] = set()
    for name, stage in graph.stages.items():  # a scan's next step would need it tracked again
        tracked |= dict.fromkeys(tracked.keys() & set(operation(stage).sources) - seen)
        seen.add(name)
    return tracked


class Shifts:
    """Rewrites `rules`, the stages to differentiate, and adds to `forward` what they then need of the forward pass."""

    def __init__(self, forward: Graph, rules: Graph, signature: Signature) -> None:
        self.forward, self.rules, self.signature = forward, rules, signature
        """The signature is that of `rules`, whose inputs gain the log-sum-exps."""
        self.outputs = {tensor.name for tensor in signature.outputs}
        self.constants: set[str] = set()
        """The maxima, which get no gradient."""
        self.reciprocals: dict[str, Callable[[Load], Expr]] = {}
        """For each total, the saved factor that is 1 over an element of it."""
        narrowing = Narrowing(forward.program(signature))
        for name, stage in list(forward.stages.items()):
            if stage.combiner == "max" and is_float(stage.tensor.dtype) and name in rules.stages:
                tracked = _track(rules, rules.stages[name], False)
                if all(tracked.values()) and self.outputs.isdisjoint(tracked):
                    self.constants.add(name)
                    self.normalise(stage, {x: y for x, y in tracked.items() if y}, narrowing)
        self.store_quotients()

    def normalise(self, peak: Definition, tracked: dict[str, Dependence], narrowing: Narrowing) -> None:
        def is_total(name: str) -> bool:
            stage = self.forward.stages[name]
            own = [axis.var for axis in spatial(stage) if axis.size is not ONE]
            rows = [x for x in tracked[name].row if x is not ZERO]
            is_row = own == rows and [n for n in peak.tensor.shape if n is not ONE] == [
                n for n in stage.tensor.shape if n is not ONE
            ]
            return (
                stage.combiner == "add" and is_row and narrowing.is_weight(term_of(narrowing.program, operation(stage)))
            )

        name, rules = peak.tensor.name, self.rules
        if not tracked.keys() <= self.forward.stages.keys() or not (total := next(filter(is_total, tracked), None)):
            return
        degree, sums, maximum = tracked[total].amount, self.forward.stages[total], widened(element(peak))

        def in_row(tensor: Tensor, row: Sequence[Expr], like: Tensor) -> Load:
            """The element of `tensor` for that of `like` at `row`. They differ only in dimensions of 1."""
            wide = iter(x for x, extent in zip(row, like.shape, strict=True) if extent is not ONE)
            return Load(tensor.name, tuple(ZERO if n is ONE else next(wide) for n in tensor.shape), tensor.dtype)

        def shift(row: tuple[Expr, ...]) -> Expr:
            return Load(lse.buffer, row, lse.dtype) - widened(Load(name, row, peak.tensor.dtype))

        # Rounding the log-sum-exp of huge scores loses their total. A second number, usually 1, makes up for that.
        # An empty row gets +inf, so that its weights are 0 without a test.
        own = (
            call("log", cast(maximum.dtype, widened(in_row(sums.tensor, element(peak).indices, peak.tensor)))) / -degree
        )
        is_empty, lost = equal(maximum, wrap(-math.inf, maximum)), maximum - (maximum + own) + own
        lse = self.forward.add("lse", spatial(peak), select(is_empty, wrap(math.inf, own), maximum + own))
        rest = self.forward.add("lse_factor", spatial(peak), select(is_empty, wrap(1, own), call("exp", lost * degree)))
        names = {x: rules.name(f"{x}_normalised") for x in tracked if x != name}
        for old in (x for x in names if rules.stages[x].combiner and x != total):
            value, how = widened(element(stage := self.forward.stages[old])), tracked[old]
            change = cast(value.dtype, shift(how.row)) * how.amount
            self.forward.put(
                elementwise(stage, names[old], value * call("exp", change) if how.scales else value + change)
            )

        new: list[Definition] = []
        for stage in rules.stages.values():
            if tracked.keys().isdisjoint(operation(stage).sources):
                new.append(stage)
            else:
                value = _shifted(stage.value, _dependences(stage.value, rules, dict(tracked)), name, lse)
                new.append(renamed(replace(stage, value=value), names))
        rules.stages = Graph(rules.names, new).stages
        given = (self.forward.stages[x.buffer].tensor for x in (lse, rest))
        self.signature = replace(self.signature, inputs=(*self.signature.inputs, *given))
        factors = self.forward.stages[rest.buffer].tensor
        self.reciprocals[names[total]] = lambda x: cast(widened(x).dtype, in_row(factors, x.indices, sums.tensor))
        self.divide_afterwards(rules.stages[names[total]])

    def divide_afterwards(self, total: Definition) -> None:
        """Move the division by a row's total from a matmul's weights to its result, which is far smaller."""
        rules, program = self.rules, self.rules.program(self.signature)
        tracked = _track(rules, total, True)
        matmuls = {x: y for x, y in tracked.items() if y and y.amount == -1 and is_matmul(program.operations[x])}
        matmuls = {x: y for x, y in matmuls.items() if x in self.forward.stages}
        region = list(matmuls)
        for name in region:
            region += [x for x in program.operations[name].sources if x in tracked and x not in region]
        weights = set(region) - {*matmuls, total.tensor.name}
        if any(program.is_output(x) or any(op.name not in region for op in program.readers(x)) for x in weights) or any(
            not matmuls.keys().isdisjoint(program.operations[x].sources) for x in region
        ):
            return
        names, new = {x: rules.name(f"{x}_undivided") for x in weights}, list[Definition]()
        for name, stage in rules.stages.items():
            if name in weights or name in matmuls:
                value = rewrite_loads(stage.value, lambda x: wrap(1, x) if x.buffer == total.tensor.name else None)
                stage = renamed(replace(stage, value=value), names)
            if name in matmuls:
                inner = replace(stage, tensor=replace(stage.tensor, name=rules.name(f"{name}_undivided")))
                divisor = widened(Load(total.tensor.name, matmuls[name].row, total.tensor.dtype))
                undivided = (value := widened(element(stage))) * cast(value.dtype, divisor)
                self.forward.put(elementwise(stage, inner.tensor.name, self.with_saved_totals(undivided)))
                new.append(inner)
                value = widened(element(inner))
                stage = replace(elementwise(stage, name, value / cast(value.dtype, divisor)), declared=stage.declared)
            new.append(stage)
        rules.stages = Graph(rules.names, new).stages

    def store_quotients(self) -> None:
        """Inline each such quotient into the casts and reshapes after it, the last of which is stored anyway."""
        program: Program = self.rules.program(self.signature)
        for name in list(self.rules.stages):
            stage, readers = self.rules.stages[name], program.readers(name)
            if len(readers) != 1 or name in self.outputs or not quotient_in(stage, self.rules):
                continue
            if is_view(view := readers[0]) and len(view.reads) == 1:
                at = {axis.var: index for axis, index in zip(stage.axes, view.reads[0].indices, strict=True)}
                value = replaced(view.value, {view.reads[0]: substitute(stage.value, at)})
                self.rules.put(replace(self.rules.stages[view.name], value=value))

    def with_saved_totals(self, value: Expr) -> Expr:
        """`value` with the saved reciprocals in place of the totals."""

        def change(e: Expr) -> Expr | None:
            match e:
                case Load(name) if name in self.reciprocals:
                    inverted.add(total := wrap(1, factor := self.reciprocals[name](e)) / factor)
                    return cast(e.dtype, total)
                case Call("div", (x, total)) if total in inverted:
                    return x * total.children[1]
            return None

        inverted: set[Expr] = set()
        return rewrite(value, change)


def _shifted(value: Expr, how: Mapping[Expr, Dependence | None], peak: str, lse: Load) -> Expr:
    """`value` with the log-sum-exp for the maximum. An empty row's is -inf in tests, +inf in weights, and else 0."""
    tested: dict[Expr, Expr] = {}
    raw: dict[Expr, Expr] = {}
    done: dict[Expr, Expr] = {}
    for e in walk(value):
        if isinstance(e, Load) and e.buffer == peak:
            shift = Load(lse.buffer, e.indices, lse.dtype)
            is_empty = equal(shift, wrap(math.inf, shift))
            tested[e], done[e] = (cast(e.dtype, select(is_empty, wrap(x, shift), shift)) for x in (-math.inf, 0))
            raw[e] = cast(e.dtype, shift)
            continue
        tested[e], raw[e], done[e] = (with_children(e, [x[y] for y in e.children]) for x in (tested, raw, done))
        match e:
            case Call() if e.dtype == "bool":
                raw[e] = done[e] = tested[e]
            case Call("select", (Call("eq", (row, Const(least))), Const(), usual)) if least == -math.inf:
                raw[e] = raw[usual] if row is usual and how[row] != _INVARIANT else raw[e]
            case Call("exp" | "exp2") if (own := how[e]) and own.amount < 0:
                done[e] = raw[e]
    return done[value]
