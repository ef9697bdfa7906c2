"""Which part of a buffer an operation touches."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from tilesched.ir.expr import (
    ONE,
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Sum,
    Var,
    all_of,
    as_int,
    at_most,
    const,
    counter,
    divides,
    wrap,
)
from tilesched.ir.matmul.contraction import gathering_matmul
from tilesched.ir.program import Axis, Buffer, For, Operation, Path, Program
from tilesched.ir.rewrite import loads, substitute


@dataclass(frozen=True)
class Span:
    start: Expr
    size: Expr


Spans = Mapping[Var, Span]
_LONGEST_TILE = 2**16


def spans_of(op: Operation, loops: Path) -> dict[Var, Span]:
    """The values that the axes of `op` and the variables of `loops` take."""
    spans = {loop.var: Span(loop.start, loop.stop - loop.start) for loop in loops}
    return spans | {axis.var: Span(axis.start, axis.size) for axis in op.axes}


def cover(e: Expr, spans: Spans) -> Span | None:
    """A span that holds every value of `e` while its variables range over `spans`, if one is known."""
    if e.variables.isdisjoint(spans):
        return Span(e, ONE)
    match e:
        case Var():
            start, size = cover(spans[e].start, spans), spans[e].size
            if not size.variables.isdisjoint(spans):
                if start and (stop := spans[e].start + size).variables.isdisjoint(spans) and not loads(stop):
                    return Span(start.start, stop - start.start)
                if size.high > _LONGEST_TILE:  # it is read from a tensor, or symbolic
                    return None
                size = const(size.high)
            return start and Span(start.start, start.size + size - 1)
        case Sum(terms, offset):
            first, count = wrap(offset), wrap(1)
            for term, factor in terms:
                if (part := cover(term, spans)) is None:
                    return None
                first += (part.start if factor > 0 else part.start + part.size - 1) * factor
                count += (part.size - 1) * abs(factor)
            return Span(first, count)
        case Call("floordiv", (inner, Const(divisor))) if divisor > 0 and (part := cover(inner, spans)):
            if _within_period(part, divisor):
                return Span(part.start // divisor, ONE)
            misalignment = (part.start % divisor).high
            return Span(part.start // divisor, (part.size - 1 + misalignment) // divisor + 1)
        case Call("mod", (inner, Const(divisor))) if divisor > 0:
            part = cover(inner, spans)
            return (
                Span(part.start % divisor, part.size)
                if part and _within_period(part, divisor)
                else Span(ZERO, const(divisor))
            )
    if all((part := cover(v, spans)) and part.size is ONE for v in e.variables & spans.keys()):
        return Span(pin(e, spans), ONE)
    return None


def pin(e: Expr, spans: Spans) -> Expr:
    """`e` with each variable whose span is a single value replaced by that value."""
    parts = {v: cover(v, spans) for v in e.variables & spans.keys()}
    return substitute(e, {v: part.start for v, part in parts.items() if part and part.size is ONE})


def _within_period(span: Span, period: int) -> bool:
    size = as_int(span.size)
    aligned = bool(size) and period % (size or 1) == 0 and divides(size or 1, span.start)
    return aligned or at_most(span.start % period + span.size, period)


def _hull(parts: Sequence[Span | None], extent: Expr) -> Span:
    hull = parts[0]
    for part in parts[1:]:
        if hull is None or part is None or (shift := as_int(part.start - hull.start)) is None:
            return Span(ZERO, extent)
        first, second = (hull, part) if shift >= 0 else (part, hull)
        reach = second.size + abs(shift)
        if not (at_most(reach, first.size) or at_most(first.size, reach)):
            return Span(ZERO, extent)
        hull = Span(first.start, first.size if at_most(reach, first.size) else reach)
    return hull if hull and as_int(hull.size) is not None else Span(ZERO, extent)


def _limits(index: Expr, op: Operation, spans: Spans) -> list[Expr]:
    """The limits of the axes that `index` steps along, in the coordinates of the indexed buffer."""
    along = [axis for axis in op.axes if axis.var in index.variables - (index - axis.var).variables]
    ends = (pin(limit + index - axis.var, spans) for axis in along for limit in axis.limits)
    return [end for end in ends if end.variables.isdisjoint(spans)]


def _as_boxes(op: Operation) -> tuple[Operation, list[Load]]:
    """`op` and its reads. A matmul counts as reading whole groups of four beside a sparse operand, and whole tables."""
    matmul = gathering_matmul(op)
    if matmul and (lookup := matmul.lookup):
        return op, [*(x for x in op.reads if x is not lookup.table), lookup.first_entry, lookup.last_entry]
    if matmul is None or (found := matmul.sparsity) is None:
        return op, op.reads
    return replace(op, axes=(*op.axes, found.dense_k)), [found.matrix if x is found.gathered else x for x in op.reads]


def read_window(axes: Sequence[Axis], buffer: Buffer, readers: Iterable[tuple[Operation, Path]]) -> tuple[Axis, ...]:
    """`axes` narrowed to what `readers` need of `buffer`, each over all iterations of the loops beside it."""
    boxes = ((*_as_boxes(op), loops) for op, loops in readers)
    reads = [(op, x, spans_of(op, loops)) for op, found, loops in boxes for x in found if x.buffer == buffer.name]
    narrowed = []
    for d, (axis, extent) in enumerate(zip(axes, buffer.shape, strict=True)):
        span = _hull([cover(load.indices[d], spans) for _, load, spans in reads], extent)
        first, *others = [_limits(load.indices[d], op, spans) for op, load, spans in reads]
        shared = [limit for limit in first if all(limit in other for other in others)]
        narrowed.append(replace(axis, start=span.start, size=span.size, limits=tightest([extent, *shared])))
    return tuple(narrowed)


def written_window(op: Operation, buffer: Buffer, loops: Path) -> tuple[Axis, ...]:
    """The spatial axes of `op`, widened to hold what it writes over all iterations of `loops`."""
    ranges = tuple((loop.var, loop.start, loop.stop) for loop in loops)
    return _written_window(op.axes, op.store.indices if op.store else None, buffer.shape, ranges)


@lru_cache(1 << 12)  # a rule sizes the same tiles many times for each candidate
def _written_window(
    axes: tuple[Axis, ...],
    stored_at: tuple[Expr, ...] | None,
    shape: tuple[Expr, ...],
    ranges: tuple[tuple[Var, Expr, Expr], ...],
) -> tuple[Axis, ...]:
    op = Operation("", axes, ZERO)
    spans = spans_of(op, tuple(For((), var, stop, start) for var, start, stop in ranges))
    if stored_at is not None:
        covers = (None if loads(index) else cover(index, spans) for index in stored_at)
        hulls = (_hull([span], n) for span, n in zip(covers, shape, strict=True))
        return tuple(Axis(counter(f"i{d}", "axis", 1), x.start, x.size, ()) for d, x in enumerate(hulls))
    widened = []
    for axis, extent in zip(op.spatial, shape, strict=True):
        span = _hull([cover(axis.var, spans)], extent)
        widened.append(replace(axis, start=span.start, size=span.size, limits=tuple(_limits(axis.var, op, spans))))
    return tuple(widened)


def with_edges_in_store(op: Operation) -> Operation:
    """`op` over offsets from its window's corner. The edges of re-indexed axes become conditions of its store."""
    assert op.store
    offsets = {axis.var: counter(axis.var.name, "offset", axis.size) for axis in op.axes}
    at = {x.var: x.start + (ZERO if x.size is ONE else offsets[x.var]) for x in op.axes}
    moved = [axis for axis in op.spatial if axis.var not in op.store.indices]
    store = op.store.changed(lambda e: substitute(e, at))
    when = all_of([store.when, *(axis.is_valid(at[axis.var]) for axis in moved)])
    axes = tuple(replace(x, var=offsets[x.var], limits=() if x in moved else x.limits) for x in op.axes)
    return replace(op, axes=axes, store=replace(store, when=when))


def written_exactly(op: Operation, loops: Path) -> tuple[Path, tuple[Axis, ...]]:
    """Loops and axes that visit what `op` writes in `loops` and nothing else, which may be another block's.

    A loop whose pieces join up becomes part of its axis. The others that move the window remain.
    """
    kept, axes = list(loops), list(op.spatial)

    def absorb(loop: For) -> bool:
        bounds = [e for axis in axes for e in (axis.size, *axis.limits)] + [other.stop for other in kept]
        moved = [d for d, axis in enumerate(axes) if loop.var in axis.start.variables]
        if len(moved) > 1 or any(loop.var in e.variables for e in bounds):
            return False
        for d in moved:
            start = axes[d].start - loop.var * axes[d].size
            if loop.var in start.variables or as_int(loop.stop) is None:
                return False
            axes[d] = replace(axes[d], start=start, size=axes[d].size * loop.stop)
        return True

    while absorbed := next((loop for loop in reversed(kept) if absorb(loop)), None):
        kept.remove(absorbed)
    return tuple(kept), tuple(axes)


def is_gathered(access: Load) -> bool:
    """Whether `access` is a gather: an index comes from a tensor, or one axis indexes several dimensions."""
    used = [var for index in access.indices for var in index.variables if var.kind in ("axis", "offset")]
    return bool(loads(*access.indices)) or len(set(used)) < len(used)


def has_scattered_rows(access: Load) -> bool:
    """Whether the axis that runs along a tensor's rows is flattened from several of its dimensions."""
    *outer, last = access.indices or [ZERO]
    along = {var for var in last.variables if var.kind in ("axis", "offset")}
    return any(along & index.variables for index in outer) and not loads(*access.indices)


def launch_extent(program: Program, op: Operation, axis: Axis) -> Expr | None:
    """A bound on an axis from 0 that is known at the launch: its own extent, or that of a tensor which it indexes."""
    if axis.start is not ZERO:
        return None
    if not loads(axis.size) and axis.size.variables <= set(program.signature.variables):
        return axis.size
    return indexed_extent(program, op, axis)


def indexed_extent(program: Program, op: Operation, axis: Axis) -> Expr | None:
    """The extent of a dimension whose index is `axis`."""
    indexed = (zip(x.indices, program.by_name[x.buffer].shape, strict=True) for x in op.reads)
    return next((extent for pairs in indexed for index, extent in pairs if index is axis.var), None)


def tightest(limits: Iterable[Expr]) -> tuple[Expr, ...]:
    """`limits` without those that another one implies."""
    kept: list[Expr] = []
    for limit in limits:
        if not any(at_most(other, limit) for other in kept):
            kept = [other for other in kept if not at_most(limit, other)] + [limit]
    return tuple(kept)
