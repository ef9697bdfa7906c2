"""Any operation on CUDA cores: over a register layout where tiles are involved, else in a block-stride loop."""

import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from tilesched.arch.common import memory, numbers, peeling
from tilesched.arch.common.maps import fills_its_tile, map_registers, map_to_memory, target_at
from tilesched.arch.common.reductions import (
    accumulate_in_memory,
    combine,
    combine_lanes,
    loop_over,
    reduce_partials,
    reduce_registers,
)
from tilesched.arch.common.scalars import Point, Scalars
from tilesched.arch.common.scans import scan_in_order
from tilesched.arch.common.vectors import copy_layout, copy_widths
from tilesched.arch.instruction import Instruction
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS, INDEX
from tilesched.ir.evaluate import FUNCTIONS
from tilesched.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    Call,
    Const,
    Expr,
    Var,
    all_of,
    const,
    divides,
    equal,
    less,
    linear,
    product,
)
from tilesched.ir.lowered.layout import LANE, WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import Branch
from tilesched.ir.predicates import with_one_bound
from tilesched.ir.program import Operation, identity
from tilesched.ir.rewrite import loads, replaced, walk
from tilesched.ir.scans.folds import scan_of

# Unrolling limits for a tile without register operands. Global loads, being slower, get twice the vectors and batch.
_UNROLLED_ELEMENTS, _UNROLLED_VECTORS = 64, 16
_BATCH = 8  # the registers that a thread fills before it stores them


def reduces_across_lanes(op: Operation) -> bool:
    """Whether a warp's reads coalesce better if it shares one reduction than if each lane has its own."""
    if not op.reduced or op.reduced[-1].size.high < WARP_SIZE // 2 or scan_of(op):
        return False
    wide = [axis.var for axis in op.spatial if axis.size is not ONE]
    steps = [(x, linear(x.indices[-1])[0]) for x in op.reads if x.indices]
    along = [(x, step) for x, step in steps if step.get(op.reduced[-1].var) == 1]
    return any(not wide or (wide[-1] in x.variables and step.get(wide[-1]) != 1) for x, step in along)


def has_a_warp_for_each(op: Operation, warps: int) -> bool:
    """Whether a long reduction of integers, whose order is free, has no more results than there are warps."""
    if op.combiner not in ("add", "min", "max") or op.value.dtype not in (INDEX, "int32", "int64") or scan_of(op):
        return False
    is_long = bool(op.reduced) and op.reduced[-1].size.high >= WARP_SIZE // 2
    return is_long and math.prod(axis.size.high for axis in op.spatial) <= warps


def _emit(task: Task, site: Site) -> None:
    if task.layout:
        for part in _mask_apart(peeling.with_columns(task, site), site):
            _in_versions(part, site, reduce_registers if task.combiner else map_registers)
    elif task.scan and task.fresh is TRUE:
        scan_in_order(task, site)
    elif task.combiner or not all(task.sizes) or not task.touches(site.storage.shapes):
        _strided(task, site)  # needs no alignment, so the plain schedule takes any view
    else:
        _tiled(task, site)


def _mask_apart(task: Task, site: Site) -> list[Task]:
    """A masked map as its costly value and then its mask, in place, so that only the mask needs two versions."""
    in_registers = site.storage.memory(task.name) == "register" and task.target.dtype == "float32"
    if task.combiner or task.zeroed or not in_registers or task.name in task.sources or len(versions(task)) == 1:
        return [task]
    kept = task.value
    while isinstance(kept, Call) and kept.op == "select" and isinstance(kept.args[2], Const):
        kept = kept.args[1]
    calls_function = any(isinstance(e, Call) and e.op in FUNCTIONS for e in walk(kept))
    reads_memory = any(
        site.storage.memory(x.buffer) != "register" and task.axes[-1].var in x.variables for x in loads(kept)
    )
    if kept is task.value or not (calls_function or reads_memory) or not fills_its_tile(task, site):
        return [task]
    return [replace(task, value=kept), replace(task, value=replaced(task.value, {kept: task.target}))]


def _in_versions(task: Task, site: Site, emit: Callable[[Task, Site], None]) -> None:
    arms = []
    if task.extremum:
        test = Scalars(site, task).value(task.extremum[0])
        with site.code.block() as body:
            reduce_partials(task, site, site.extrema[task.extremum[1]])
        arms.append((test, tuple(body)))
    remaining = versions(task)
    if arms:  # the partial results serve interior tiles, so at most the masked version is left
        remaining = [] if arms[0][0] is TRUE else remaining[-1:]
    elif len(remaining) > 1 and not loads(remaining[0][0]):
        # The masked version need not test again what the branch has found false. A test that reads a tensor stays,
        # since ptxas otherwise spills in attention over documents.
        (interior, _), (otherwise, masked) = remaining
        remaining[1] = otherwise, replace(masked, value=replaced(masked.value, {interior: FALSE}))
    for condition, version in remaining:
        test = Scalars(site, task).value(condition)
        with site.code.block() as body:
            emit(version, site)
        arms.append((test, tuple(body)))
    site.code.statements += [Branch(tuple(arms))] if len(arms) > 1 else arms[0][1]


def versions(task: Task) -> list[tuple[Expr, Task]]:
    """The task's code paths with their conditions. An unmasked one for interior tiles comes first, if there is one."""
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


def _tiled(task: Task, site: Site) -> None:
    """A constant-size tile to or from shared memory, in pieces and batches that bound the register pressure."""
    threads, elements, widths = site.warps * WARP_SIZE, math.prod(task.sizes), copy_widths(task, site.storage)
    depth = 1 + any(site.storage.memory(x.buffer) == "global" for x in task.reads if x.variables & _own(task))
    width, block = max(widths, default=1), math.prod(widths)
    room = max(min(_UNROLLED_ELEMENTS, _UNROLLED_VECTORS * depth * width), block) * threads
    if elements <= room:
        batch = -(-_BATCH * depth * memory.word_length(task.target.dtype, width) // block) * block
        task = replace(task, layout=copy_layout(task, site.storage, site.warps))
        _in_versions(task, site, partial(map_to_memory, batch=batch))
        return
    number, size = next((n, size) for n, size in enumerate(task.sizes) if size > 1)
    piece = 1 << max(room * size // elements, 1).bit_length() - 1
    with site.code.loop("piece", const(size // piece)) as index:
        _tiled(task.narrowed(number, index * piece, piece), site)
    if rest := size % piece:
        _tiled(task.narrowed(number, size - rest, rest), site)


def _own(task: Task) -> set[Var]:
    return {axis.var for axis in task.axes}


def _stored_together(task: Task) -> int:
    """2 if a thread must, and can, store both halves of each byte of 4-bit floats; else 1."""
    if BITS[task.target.dtype] != 4 or task.combiner or task.store or task.zeroed:
        return 1
    last = task.axes[-1]
    return 2 if divides(2, last.size) and divides(2, task.target.indices[-1] - last.var) else 1


def _strided(task: Task, site: Site) -> None:
    code, by_warp = site.code, reduces_across_lanes(task) or has_a_warp_for_each(task, site.warps)
    worker, workers = (site.warp, site.warps) if by_warp else (site.thread, site.warps * WARP_SIZE)
    outside = Scalars(site)
    sizes = [outside.value(axis.size) for axis in task.spatial]
    if (group := _stored_together(task)) > 1:
        sizes[-1] //= group
    with code.loop("element", product(sizes), worker, const(workers)) as flat:
        indices = [flat // product(sizes[d + 1 :]) % size for d, size in enumerate(sizes)]
        indices[-1:] = [index * group for index in indices[-1:]]
        point = Point({axis.var: code.let(axis.var.name, i) for axis, i in zip(task.spatial, indices, strict=True)})
        target = target_at(task, point, Scalars(site))
        if task.zeroed:
            bits = memory.bits_of(Scalars(site, task).stored(point), target.dtype)
            memory.store(site, target, [bits], guard=Scalars(site).value(task.owns, point))
            return
        with code.when(Scalars(site).value(all_of([task.validity(task.spatial), task.is_stored]), point)):
            if group > 1:
                column, scalars = task.axes[-1].var, Scalars(site)
                beside = Point(point.coordinates | {column: point.coordinates[column] + 1})
                byte = numbers.join(*(scalars.value(task.value, at) for at in (point, beside)), bits=4)
                memory.store(site, target, [byte], group)
                return
            if task.combiner is None:
                value = Scalars(site, valid=task).value(task.value, point)
                memory.store(site, target, [memory.bits_of(value, target.dtype)])
                return
            total = code.register("total", target.dtype, identity(task.combiner, target.dtype))

            def step(at: Point) -> None:
                code.assign(total, combine(task, site, total, Scalars(site, valid=task).value(task.value, at)))

            loop_over(task.reduced, site, point, step, by_warp)
            combine_lanes(task, site, total, [1, 2, 4, 8, 16] if by_warp else [])
            with code.when(equal(LANE, 0) if by_warp else TRUE):
                accumulate_in_memory(task, site, target, total)


THREADS = Instruction("threads", "threads", "each", _emit)
