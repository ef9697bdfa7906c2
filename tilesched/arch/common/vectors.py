"""Vector widths: how many contiguous elements a thread should hold, for wide and coalesced accesses."""

import math
from collections.abc import Iterable

from tilesched.arch.common import memory
from tilesched.arch.site import Storage
from tilesched.ir.dtypes import packed_group
from tilesched.ir.expr import ZERO, Load, counter
from tilesched.ir.lowered.layout import RegisterLayout, vector_layout
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Axis
from tilesched.ir.rewrite import substitute

_RUNS = (8, 16, 32)


def steps_along(access: Load, axis: Axis) -> bool:
    """Whether `access` has unit stride along `axis`."""
    if not access.indices:
        return False
    return all(axis.var not in index.variables for index in (*access.indices[:-1], access.indices[-1] - axis.var))


def accesses_along(storage: Storage, task: Task, axis: Axis) -> list[Load]:
    accesses = (task.target, *task.reads)
    return [x for x in accesses if storage.memory(x.buffer) in ("global", "shared") and steps_along(x, axis)]


def elements_of(task: Task, access: Load) -> int:
    return math.prod(axis.size.high for axis in task.axes if axis.var in access.variables)


def _widest_vector(storage: Storage, access: Load, axis: Axis) -> int:
    """An access through a reshape has unit stride only within runs, which a vector must not leave."""
    for width in (n for n in memory.vector_widths(access.dtype) if axis.size.high % n == 0):
        vector, lane = counter("#vector", "offset", axis.size.high // width), counter("#lane", "offset", width)
        first, each = (substitute(access, {axis.var: vector * width + n}) for n in (ZERO, lane))
        assert isinstance(first, Load)
        is_run = first.indices and each is Load(
            first.buffer, (*first.indices[:-1], first.indices[-1] + lane), first.dtype
        )
        if is_run and memory.starts_a_vector(storage, first, width):
            return width
    return 1


def common_width(storage: Storage, axes: Iterable[tuple[Task, Axis]]) -> int:
    """The widest vector that all of the largest accesses along these axes can use, and at least a byte of a result."""
    found, least = [], 1
    for task, axis in axes:
        least = max(least, packed_group(task.target.dtype) if steps_along(task.target, axis) else 1)
        for x in (x for x in (task.target, *task.reads) if storage.memory(x.buffer) in ("global", "shared")):
            width = _widest_vector(storage, x, axis) if axis.var in x.variables else 1
            if steps_along(x, axis) or width == max(memory.vector_widths(x.dtype), default=0):
                found.append((-elements_of(task, x), width))
    return max(min(found, default=(0, 1))[1], least)


def _permuted_run(task: Task, storage: Storage) -> int | None:
    """If the task copies a tile within shared memory and permutes runs of its rows, their length."""
    if not (task.axes and isinstance(source := task.value, Load) and source.indices):
        return None
    last = task.axes[-1]
    if steps_along(source, last) or {storage.memory(source.buffer), storage.memory(task.name)} != {"shared"}:
        return None
    for run in (n for n in _RUNS if last.size.high % n == 0):
        number, place = counter("#run", "offset", last.size.high // run), counter("#place", "offset", run)
        within = substitute(source.indices[-1], {last.var: number * run + place}) - number * run
        if within.variables == {place} and within.bounds == (0, run - 1):
            return run
    return None


def _order(task: Task, storage: Storage) -> list[int]:
    """The task's axes in order, with the one that is contiguous in global memory last.

    Threads that permute whole runs take neighbouring rows, which the swizzle spreads over the banks.
    """
    if _permuted_run(task, storage):
        return list(reversed(range(len(task.axes))))

    def weight(n: int) -> tuple[int, bool, int]:
        accesses = accesses_along(storage, task, task.axes[n])
        largest = max((elements_of(task, x) for x in accesses if storage.memory(x.buffer) == "global"), default=0)
        return largest == math.prod(task.sizes), task.sizes[n] > 1, n

    lead = max(range(len(task.axes)), key=weight, default=None)
    return sorted(range(len(task.axes)), key=lambda n: n == lead)


def copy_widths(task: Task, storage: Storage) -> list[int]:
    """The vector width along each axis of a task without register operands; at most 32 bits but for the lead axis."""
    if run := _permuted_run(task, storage):
        return [*[1] * (len(task.axes) - 1), run]
    widths = [common_width(storage, [(task, axis)]) for axis in task.axes]
    for n in _order(task, storage)[:-1]:
        widths[n] = memory.word_length(task.target.dtype, widths[n])
    return widths


def copy_layout(task: Task, storage: Storage, warps: int) -> RegisterLayout:
    order, widths = _order(task, storage), copy_widths(task, storage)
    layout = vector_layout([task.sizes[n] for n in order], warps, [widths[n] for n in order])
    return layout.of_buffer(tuple((order.index(n), 0) for n in range(len(order))))
