"""Any operation, by ordinary threads: over a layout where tiles are involved, else in a strided loop."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial, reduce

from tilesched.arch.common import memory, numbers
from tilesched.arch.common.runs import copy_layout, copy_runs
from tilesched.arch.common.scalars import Point, Scalars, in_window, looped_axes, points_of
from tilesched.arch.instruction import Instruction
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS, arithmetic_type, is_narrow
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
    equal,
    less,
    linear,
    minimum,
    product,
    select,
)
from tilesched.ir.layout import LANE, WARP_SIZE
from tilesched.ir.predicates import with_one_bound
from tilesched.ir.program import Axis, Operation, identity
from tilesched.ir.rewrite import replaced, substitute, walk
from tilesched.ir.task import Task
from tilesched.ir.thread import Branch, Registers, element

_CHAINS = 4  # independent partial results, so that each operation need not wait for the one before
# For a tile without register operands. What comes from global memory takes longer, and has twice the runs and batch.
_UNROLLED_ELEMENTS, _UNROLLED_RUNS = 64, 16
_BATCH = 8  # the registers that a thread fills before it stores them
_SHORTEST_RAGGED_RUN = 4


def reduces_across_lanes(op: Operation) -> bool:
    """Whether a warp's reads coalesce better if it shares one reduction than if each lane has its own."""
    if not op.reduced or op.reduced[-1].size.high < WARP_SIZE // 2:
        return False
    wide = [axis.var for axis in op.spatial if axis.size is not ONE]
    steps = [(x, linear(x.indices[-1])[0]) for x in op.reads if x.indices]
    along = [(x, step) for x, step in steps if step.get(op.reduced[-1].var) == 1]
    return any(not wide or (wide[-1] in x.variables and step.get(wide[-1]) != 1) for x, step in along)


def _emit(task: Task, site: Site) -> None:
    if task.layout:
        _in_versions(task, site, _reduce_registers if task.combiner else _map_registers)
    elif task.combiner or not all(task.sizes) or not task.touches(site.storage.shapes):
        _strided(task, site)  # it asks nothing of a tensor's alignment, so the plain schedule takes any view
    else:
        _tiled(task, site)


def _in_versions(task: Task, site: Site, emit: Callable[[Task, Site], None]) -> None:
    arms = []
    if task.extremum:
        test = Scalars(site, task).value(task.extremum[0])
        with site.code.block() as body:
            _reduce_found(task, site, site.extrema[task.extremum[1]])
        arms.append((test, tuple(body)))
    for condition, version in [] if arms and arms[0][0] is TRUE else versions(task)[-1 if arms else 0 :]:
        test = Scalars(site, task).value(condition)
        with site.code.block() as body:
            emit(version, site)
        arms.append((test, tuple(body)))
    site.code.statements += [Branch(tuple(arms))] if len(arms) > 1 else arms[0][1]


def versions(task: Task) -> list[tuple[Expr, Task]]:
    """Where a test for the whole tile shows masks and edges to be idle, a version without them comes first."""
    own, axes = _own(task), list(task.axes)
    shortcuts = [
        e
        for e in walk(task.value)
        if isinstance(e, Call) and e.op == "or" and own.isdisjoint(e.args[0].variables) and own & e.variables
    ]
    tests = [e.args[0] for e in shortcuts]
    for n, axis in enumerate(task.axes):
        inside = all_of(less(axis.start + axis.size - 1, edge) for edge in axis.edges)
        if (axis.reduced or n in task.zeroed) and axis.edges and own.isdisjoint(inside.variables):
            tests.append(inside)
            axes[n] = replace(axis, limits=())
    if not tests or (condition := all_of(tests)) is FALSE:
        return [(TRUE, task)]
    interior = replace(task, value=replaced(task.value, dict.fromkeys(shortcuts, TRUE)), axes=tuple(axes))
    return [(condition, interior), (TRUE, replace(task, value=with_one_bound(task.value, task.axes[-1].var)))]


def _target(task: Task, point: Point) -> Load:
    return Load(task.name, tuple(substitute(i, point.coordinates) for i in task.target.indices), task.target.dtype)


def _tiled(task: Task, site: Site) -> None:
    """A constant tile to or from shared memory, in pieces and batches that leave the role its registers."""
    threads, elements, runs = site.warps * WARP_SIZE, math.prod(task.sizes), copy_runs(task, site.storage)
    depth = 1 + any(site.storage.memory(x.buffer) == "global" for x in task.reads if x.variables & _own(task))
    run, block = max(runs, default=1), math.prod(runs)
    room = max(min(_UNROLLED_ELEMENTS, _UNROLLED_RUNS * depth * run), block) * threads
    if elements <= room:
        batch = -(-_BATCH * depth * memory.word_length(task.target.dtype, run) // block) * block
        task = replace(task, layout=copy_layout(task, site.storage, site.warps))
        _in_versions(task, site, partial(_map_to_memory, batch=batch))
        return
    number, size = next((n, size) for n, size in enumerate(task.sizes) if size > 1)
    piece = 1 << max(room * size // elements, 1).bit_length() - 1
    with site.code.loop("piece", const(size // piece)) as index:
        _tiled(task.narrowed(number, index * piece, piece), site)
    if rest := size % piece:
        _tiled(task.narrowed(number, size - rest, rest), site)


def _own(task: Task) -> set[Var]:
    return {axis.var for axis in task.axes}


def _strided(task: Task, site: Site) -> None:
    code, by_warp = site.code, reduces_across_lanes(task)
    worker, workers = (site.warp, site.warps) if by_warp else (site.thread, site.warps * WARP_SIZE)
    outside = Scalars(site)
    sizes = [outside.value(axis.size) for axis in task.spatial]
    with code.loop("element", product(sizes), worker, const(workers)) as flat:
        indices = [flat // product(sizes[d + 1 :]) % size for d, size in enumerate(sizes)]
        point = Point({axis.var: code.let(axis.var.name, i) for axis, i in zip(task.spatial, indices, strict=True)})
        target = _target(task, point)
        if task.zeroed:
            memory.store(site, target, [memory.bits_of(Scalars(site, task).stored(point), target.dtype)])
            return
        with code.when(Scalars(site).value(task.validity(task.spatial), point)):
            if task.combiner is None:
                memory.store(site, target, [memory.bits_of(Scalars(site).value(task.value, point), target.dtype)])
                return
            total = code.register("total", target.dtype, identity(task.combiner, target.dtype))

            def step(at: Point) -> None:
                code.assign(total, _combine(task, total, Scalars(site).value(task.value, at)))

            _loop_over(task.reduced, site, point, step, by_warp)
            _across_lanes(task, site, total, [1, 2, 4, 8, 16] if by_warp else [])
            with code.when(equal(LANE, 0) if by_warp else TRUE):
                _accumulate_in_memory(task, site, target, total)


def _combine(task: Task, a: Expr, b: Expr) -> Expr:
    assert task.combiner
    dtype = arithmetic_type(task.target.dtype)
    return call(task.combiner, cast(dtype, a), cast(dtype, b))


def _loop_over(
    axes: Sequence[Axis], site: Site, point: Point, step: Callable[[Point], None], by_warp: bool = False
) -> None:
    with ExitStack() as loops:
        for axis in axes:
            count = Scalars(site).value(minimum(axis.size, *(edge - axis.start for edge in axis.edges)), point)
            stride = (LANE, const(WARP_SIZE)) if by_warp and axis is axes[-1] else (ZERO, ONE)
            index = loops.enter_context(site.code.loop(axis.var.name, site.code.let("count", count), *stride))
            point = Point({**point.coordinates, axis.var: index}, point.registers)
        step(point)


def _across_lanes(task: Task, site: Site, total: Load, distances: list[int]) -> None:
    for distance in distances:
        site.code.assign(total, _combine(task, total, numbers.from_lane_at(site.code, total, distance)))


def _accumulate_in_memory(task: Task, site: Site, target: Load, total: Expr) -> None:
    if task.fresh is not TRUE:
        (previous,) = memory.load(site, target, own=True)
        total = select(task.fresh, total, cast(target.dtype, _combine(task, previous, total)))
    memory.store(site, target, [memory.bits_of(total, target.dtype)])


def _fills_its_tile(task: Task, site: Site) -> bool:
    """Then there is nothing else to spoil. Writing beyond the edges too leaves readers nothing undefined to load."""
    return tuple(task.sizes[: len(task.spatial)]) == site.storage.shapes.get(task.name)


def _is_own_register(task: Task, site: Site, point: Point) -> Expr:
    return TRUE if _fills_its_tile(task, site) else in_window(task.spatial, point)


def _map_registers(task: Task, site: Site) -> None:
    if site.storage.memory(task.name) != "register":
        _map_to_memory(task, site)
        return
    code, scalars, points = site.code, Scalars(site, task), points_of(task, site)
    if task.name in site.storage.packed:
        by_register = {point.registers[task.target]: point for point in points}
        for n in sorted(by_register)[::2]:
            code.assign(site.register(task.name, n // 2), scalars.stored_pair(by_register[n], by_register[n + 1]))
        return
    values: list[Expr] = []
    if is_narrow(dtype := task.target.dtype) and isinstance(task.value, Call) and task.value.op == "cast":
        for pair in zip(points[::2], points[1::2], strict=False):  # two round faster than one alone
            word = scalars.stored_word(pair)
            values += [numbers.part(word, n, BITS[dtype]) for n in range(2)]
    for n, point in enumerate(points):
        value = values[n] if n < len(values) else scalars.stored(point)
        with code.when(_is_own_register(task, site, point)):
            code.assign(site.register(task.name, point.registers[task.target]), value)


def _map_to_memory(task: Task, site: Site, batch: int | None = None) -> None:
    """The stores of each `batch` of points come after all its values, so that no load waits behind a store."""
    assert task.layout
    scalars, points, dtype = Scalars(site, task), points_of(task, site), task.target.dtype
    holder = task.layout.first_holder(range(len(task.axes)))
    checked = tuple(
        axis for n, axis in enumerate(task.axes) if n not in task.zeroed and not _fills_its_tile(task, site)
    )
    remaining: dict[Load, tuple[Point, Expr]] = {}

    def is_written(point: Point) -> Expr:
        return call("and", holder, call("and", in_window(task.axes, point), scalars.is_valid(checked, point)))

    def is_run(first: Load, length: int) -> bool:
        run = [memory.shifted(first, n) for n in range(length)]
        if not memory.starts_a_run(site.storage, first, length) or any(x not in remaining for x in run):
            return False
        conditions = {remaining[x][1] for x in run}
        return len(conditions) == 1 or (length >= _SHORTEST_RAGGED_RUN and FALSE not in conditions)

    batch = batch or max(len(points), 1)
    for start in range(0, len(points), batch):
        remaining.update({_target(task, p): (p, is_written(p)) for p in points[start : start + batch]})
        stores = []
        while remaining:
            target = next(iter(remaining))
            length = next((n for n in memory.run_lengths(dtype) if is_run(target, n)), 1)
            run, conditions = zip(*(remaining.pop(memory.shifted(target, n)) for n in range(length)), strict=True)
            together = memory.word_length(dtype, length)
            words = [scalars.stored_word(run[n : n + together]) for n in range(0, length, together)]
            stores.append((target, words, conditions))
        for store in stores:
            _store_run(site, scalars.addresses, *store)


def _store_run(
    site: Site, addresses: memory.Addresses, first: Load, words: list[Expr], conditions: Sequence[Expr]
) -> None:
    """In one instruction, unless an edge cuts the run."""
    whole, together = all_of(conditions), len(conditions) // len(words)
    if whole is not FALSE:
        memory.store(site, first, words, len(conditions), whole, addresses)
    if len(set(conditions)) > 1:
        with site.code.when(call("and", call("not", whole), reduce(partial(call, "or"), conditions))):
            inner = memory.Addresses(site)
            for n, condition in enumerate(conditions):
                word = words[n // together]
                bits = numbers.part(word, n % together, BITS[first.dtype]) if together > 1 else word
                memory.store(site, memory.shifted(first, n), [bits], guard=condition, addresses=inner)


def _reduce_found(task: Task, site: Site, parts: Registers) -> None:
    """The thread's one row, from the results that the pieces of a load have found."""
    found: list[Expr] = [element(parts, n) for n in range(parts.count)]
    total = reduce(partial(_combine, task), found)
    register = site.register(task.name, points_of(task, site)[0].registers[task.target])
    site.code.assign(register, select(task.fresh, total, _combine(task, register, total)))


def _has_one_term(task: Task) -> bool:
    """The same one for all points. It can join the running value in one fused operation."""
    own = {axis.var for axis in task.axes}
    return all(axis.size is ONE for axis in task.reduced) and own.isdisjoint(task.validity(task.reduced).variables)


def _reduce_registers(task: Task, site: Site) -> None:
    assert task.layout and task.combiner
    code, dtype, looped = site.code, task.target.dtype, looped_axes(task, site)
    if task.fresh is FALSE and site.storage.memory(task.name) == "register" and _has_one_term(task):
        with code.when(Scalars(site).value(task.validity(task.reduced))):
            value = cast(dtype, _combine(task, task.target, task.value))
            _map_registers(replace(task, value=value, combiner=None), site)
        return
    neutral = identity(task.combiner, dtype)
    groups: dict[Load, list[Point]] = {}
    for point in points_of(task, site):
        groups.setdefault(_target(task, point), []).append(point)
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
                chains = [reduce(partial(_combine, task), parts[n::_CHAINS]) for n in range(min(_CHAINS, len(parts)))]
                result = reduce(partial(_combine, task), chains)
                code.assign(total, _combine(task, total, result) if looped else result)

        _loop_over(looped, site, start, step)

    spread = tuple(axis for axis in task.reduced if axis not in looped)
    terms = [(totals[target], point) for target, points in groups.items() for point in points]
    bounds = {v for axis in looped for e in (axis.start, axis.size, *axis.limits) for v in e.variables}
    if bounds.isdisjoint(axis.var for axis in task.axes):
        # An extent read from a tensor exists only where the axes that index it are valid.
        single = tuple(axis for axis in task.spatial if axis.size is ONE)
        with code.when(Scalars(site).value(task.validity(single))):
            accumulate(terms, Point())
    else:  # each point has a loop of its own length
        for total, point in terms:
            with code.when(Scalars(site, task).is_valid(task.spatial, point)):
                accumulate([(total, point)], point)
    distances = task.layout.butterfly(range(len(task.spatial), len(task.axes))) or []
    holder = task.layout.first_holder(range(len(task.spatial)))
    for target, (point, *_) in groups.items():
        total = totals[target]
        _across_lanes(task, site, total, distances)
        if task.target in point.registers:
            register = site.register(task.name, point.registers[task.target])
            with code.when(_is_own_register(task, site, point)):
                code.assign(register, select(task.fresh, total, cast(dtype, _combine(task, register, total))))
        else:
            inside = Scalars(site, task).is_valid(() if _fills_its_tile(task, site) else task.spatial, point)
            inside = call("and", in_window(task.spatial, point), inside)
            with code.when(call("and", holder, inside)):
                _accumulate_in_memory(task, site, target, total)


THREADS = Instruction("threads", "threads", "each", _emit)
