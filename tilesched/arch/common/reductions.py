"""Reductions on CUDA cores: within each thread, and then across the warp by shuffles."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce

from tilesched.arch.common import lanes, memory
from tilesched.arch.common.functions import contracted
from tilesched.arch.common.maps import fills_its_tile, is_own_register, map_registers, target_at
from tilesched.arch.common.scalars import Point, Scalars, in_window, looped_axes, points_of
from tilesched.arch.site import Site
from tilesched.ir.dtypes import arithmetic_type, is_float
from tilesched.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Expr,
    Load,
    as_int,
    call,
    cast,
    ceildiv,
    const,
    equal,
    fields_in,
    less,
    minimum,
    select,
    tuple_of,
)
from tilesched.ir.lowered.layout import LANE, WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import Registers, element
from tilesched.ir.program import Axis, identity
from tilesched.ir.reducer import Reducer

_CHAINS = 4  # independent partial results, so that each operation need not wait for the one before
_MOST_ROUNDS = 8  # of a warp over its terms, in a loop of constant length
_DEEPEST_CHAIN = 16  # of terms in one expression


def combine(task: Task, site: Site, a: Expr, b: Expr) -> Expr:
    assert task.combiner
    if isinstance(task.combiner, Reducer):
        return _combine_tuples(task, task.combiner, site, a, b)
    dtype = arithmetic_type(task.target.dtype)
    return contracted(call(task.combiner, cast(dtype, a), cast(dtype, b)))


def _combine_tuples(task: Task, reducer: Reducer, site: Site, a: Expr, b: Expr) -> Expr:
    """Evaluate a custom reducer here and now. Positions stay symbolic, so that comparisons between them fold."""
    code, values = site.code, reducer.bound(a, b)
    point = Point({var: code.let(var.name, x) if is_float(x.dtype) else x for var, x in values.items()})
    result = Scalars(site, replace(task, value=reducer.combined)).value(reducer.combined, point)
    return tuple_of([code.let("combined", field) for field in fields_in(result)])


def loop_over(
    axes: Sequence[Axis], site: Site, point: Point, step: Callable[[Point], None], by_warp: bool = False
) -> None:
    with ExitStack() as loops:
        for axis in axes:
            count = Scalars(site).value(minimum(axis.size, *(edge - axis.start for edge in axis.edges)), point)
            is_shared = by_warp and axis is axes[-1]
            if is_shared and 0 < (terms := as_int(count) or 0) <= _MOST_ROUNDS * WARP_SIZE:
                # NVRTC would unroll a loop from the lane for many more trips than it can have.
                index = LANE + WARP_SIZE * loops.enter_context(site.code.loop("round", ceildiv(count, WARP_SIZE)))
                loops.enter_context(site.code.when(less(index, terms)))
            else:
                stride = (LANE, const(WARP_SIZE)) if is_shared else (ZERO, ONE)
                index = loops.enter_context(site.code.loop(axis.var.name, site.code.let("count", count), *stride))
            point = Point({**point.coordinates, axis.var: index}, point.registers)
        step(point)


def combine_lanes(task: Task, site: Site, total: Load, distances: list[int]) -> None:
    for distance in distances:
        a, b = total, lanes.shuffle_xor(site.code, total, distance)
        if isinstance(task.combiner, Reducer):  # both lanes take one order, so that they agree to the bit
            is_first = equal(LANE // distance % 2, 0)
            site.code.assign(total, combine(task, site, select(is_first, a, b), select(is_first, b, a)))
        else:
            site.code.assign(total, combine(task, site, a, b))


def accumulate_in_memory(task: Task, site: Site, target: Load, total: Expr) -> None:
    if task.fresh is not TRUE:
        (previous,) = memory.load(site, target, own=True)
        total = select(task.fresh, total, cast(target.dtype, combine(task, site, previous, total)))
    memory.store(site, target, [memory.bits_of(total, target.dtype)])


def reduce_partials(task: Task, site: Site, parts: Registers) -> None:
    """Reduce the thread's row from the partial results that `tcgen05.ld.red` returned."""
    found: list[Expr] = [element(parts, n) for n in range(parts.count)]
    total = reduce(partial(combine, task, site), found)
    register = site.register(task.name, points_of(task, site)[0].registers[task.target])
    site.code.assign(register, select(task.fresh, total, combine(task, site, register, total)))


def _has_one_term(task: Task) -> bool:
    """Whether the task adds a single term, valid for all points or none, which one fused operation can accumulate."""
    own = {axis.var for axis in task.axes}
    return all(axis.size is ONE for axis in task.reduced) and own.isdisjoint(task.validity(task.reduced).variables)


def reduce_registers(task: Task, site: Site) -> None:
    assert task.layout and task.combiner
    code, dtype, looped = site.code, task.target.dtype, looped_axes(task, site)
    distances = task.layout.butterfly(range(len(task.spatial), len(task.axes))) or []
    if task.lanes == "join":
        for number in range(site.arrays[task.name].count):
            combine_lanes(task, site, site.register(task.name, number), distances)
        return
    is_running = task.fresh is FALSE and site.storage.memory(task.name) == "register"
    if is_running and _has_one_term(task) and not isinstance(task.combiner, Reducer):
        with code.when(Scalars(site).value(task.validity(task.reduced))):
            value = cast(dtype, combine(task, site, task.target, task.value))
            map_registers(replace(task, value=value, combiner=None), site)
        return
    neutral, both = identity(task.combiner, dtype), partial(combine, task, site)
    groups: dict[Load, list[Point]] = {}
    for point in points_of(task, site):
        groups.setdefault(target_at(task, point), []).append(point)
    totals = {target: code.register("total", dtype, neutral) for target in groups}

    def accumulate(terms: list[tuple[Load, Point]], start: Point) -> None:
        def step(counters: Point) -> None:
            scalars = Scalars(site, task)
            values: dict[Load, list[Expr]] = {}
            for total, point in terms:
                point = Point(point.coordinates | counters.coordinates, point.registers)
                term = select(scalars.is_valid(spread, point), scalars.value(task.value, point), neutral)
                values.setdefault(total, []).append(term)
            for total, parts in values.items():
                if task.taps is not None:  # its results are chains enough, and each term is one fused multiply-add
                    for n in range(0, len(parts), _DEEPEST_CHAIN):
                        before: list[Expr] = [total] if looped or n else []
                        code.assign(total, reduce(both, before + parts[n : n + _DEEPEST_CHAIN]))
                    continue
                chains = [reduce(both, parts[n::_CHAINS]) for n in range(min(_CHAINS, len(parts)))]
                result = reduce(both, chains)
                code.assign(total, both(total, result) if looped else result)

        loop_over(looped, site, start, step)

    spread = tuple(axis for axis in task.reduced if axis not in looped)
    terms = [(totals[target], point) for target, points in groups.items() for point in points]
    bounds = {v for axis in looped for e in (axis.start, axis.size, *axis.limits) for v in e.variables}
    if bounds.isdisjoint(axis.var for axis in task.axes):
        # An extent read from a tensor exists only where the axes that index it are valid.
        single = tuple(axis for axis in task.spatial if axis.size is ONE)
        with code.when(Scalars(site).value(task.validity(single))):
            accumulate(terms, Point())
    elif task.taps is not None:  # points share a loop where they agree on the axes that bound it
        bounding = tuple(axis for axis in task.axes if axis.var in bounds and axis not in looped)
        for at in dict.fromkeys(tuple((x.var, point.coordinates[x.var]) for x in bounding) for _, point in terms):
            with code.when(Scalars(site, task).is_valid(bounding, start := Point(dict(at)))):
                accumulate([term for term in terms if term[1].coordinates.items() >= set(at)], start)
    else:  # each point has a loop of its own length
        for total, point in terms:
            with code.when(Scalars(site, task).is_valid(task.spatial, point)):
                accumulate([(total, point)], point)
    holder = task.layout.first_holder(range(len(task.spatial)))
    for target, (point, *_) in groups.items():
        total = totals[target]
        combine_lanes(task, site, total, [] if task.lanes else distances)
        if task.target in point.registers:
            register = site.register(task.name, point.registers[task.target])
            with code.when(is_own_register(task, site, point)):
                joined = total if task.fresh is TRUE else cast(dtype, both(register, total))
                code.assign(register, select(task.fresh, total, joined))
        else:
            inside = Scalars(site, task).is_valid(() if fills_its_tile(task, site) else task.spatial, point)
            inside = call("and", in_window(task.spatial, point), inside)
            with code.when(call("and", holder, inside)):
                accumulate_in_memory(task, site, target, total)
