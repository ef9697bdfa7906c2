"""Rewrite a graph, before any decision, so that equal mathematics looks equal however it was declared.

Views disappear into their readers, and each matmul becomes `sum(a * b)` over two matrices that tensor cores can take.
"""

import math
from collections.abc import Container
from contextlib import suppress

from tilesched.arch.feeding import obstacle
from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import is_any_matmul, is_unscheduled, stored_bytes
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import Load, counter, divides
from tilesched.ir.indexing import divisors_of
from tilesched.ir.matmul.contraction import contraction, is_matmul
from tilesched.ir.program import Operation
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.stencil import image_of, is_stencil
from tilesched.schedule.plain import is_view, is_worth_inlining
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.implicit import as_implicit_gemm, as_stencil, only_what_is_read
from tilesched.schedules.planner.matmuls import canonicalize_matmul, inline_views, through_views

_FEWEST_COLUMNS = 16
_TILE_ROWS = 128
_COPY_COLUMNS = 400  # copying an operand takes about as long as multiplying it by so many columns


def canonicalize(s: Schedule) -> None:
    for name in reversed(list(s.program.operations)):
        if _moves_no_cut(s, s.program.operations[name]):
            s.compute_inline(name)
    for name in list(s.program.operations):
        if (op := s.program.operations.get(name)) and is_unscheduled(s.program, op):
            _mask_gathers(s, name)
            name = only_what_is_read(s, name) if image_of(s.program.operations[name]) else name
            name = _with_heads_apart(s, _with_batches_apart(s, name))
            if is_any_matmul(s.program, s.program.operations[name]):
                canonicalize_matmul(s, as_implicit_gemm(s, name))
            elif is_stencil(s.program.operations[name]):
                as_stencil(s, name)
    for name in reversed(list(s.program.operations)):
        if not s.program.readers(name):  # inlining may show that a branch is never taken
            with suppress(ScheduleError):  # it is an output, or a loop's extent
                s.compute_inline(name)


def _moves_no_cut(s: Schedule, op: Operation) -> bool:
    """Whether to inline an elementwise stage now: it is no better a place to cut than its sources, or its reader."""
    program, readers = s.program, s.program.readers(op.name)
    if not is_worth_inlining(program, op) or not all(is_unscheduled(program, x) for x in (op, *readers)):
        return False
    if any(is_any_matmul(program, reader) for reader in readers):
        return False
    if not op.sources or (is_view(op) and all(BITS[x.dtype] <= BITS[op.value.dtype] for x in _elements(op))):
        return True
    return (
        len(readers) == 1
        and not readers[0].combiner
        and stored_bytes(s.program, readers[0].name) <= stored_bytes(s.program, op.name)
    )


def _elements(op: Operation) -> list[Load]:
    """The loads of a stage that are no part of an index."""
    indices = loads(*(index for x in op.reads for index in x.indices))
    return [x for x in op.reads if x not in indices]


def _mask_gathers(s: Schedule, name: str) -> None:
    """Pick one element from each row, as a cross-entropy does, in the pass that reduces those rows anyway."""
    for access in loads(s.program.operations[name].value):
        source, rows, last = s.program.operations.get(access.buffer), access.indices[:-1], access.indices[-1:]
        if not (source and rows and loads(*last)) or loads(*rows) or not is_unscheduled(s.program, source):
            continue
        if not last[0].variables <= {var for index in rows for var in index.variables}:
            continue
        readers = s.program.readers(source.name)
        is_stored = any(s.program.is_output(x) for x in (source.name, *source.sources) if _is_as_large(s, x, source))
        with suppress(ScheduleError):
            if is_stored and not s.program.is_output(source.name) and not source.combiner:
                s.compute_inline(source.name)  # the element is then read from memory
            elif len(readers) > 1 and not is_stored:
                s.mask_gather(source.name, name)
            elif len(readers) == 1 and is_worth_inlining(s.program, source):
                s.compute_inline(source.name)
                return _mask_gathers(s, name)


def _is_as_large(s: Schedule, name: str, op: Operation) -> bool:
    return s.program.by_name[name].shape == s.program.by_name[op.name].shape


def _with_batches_apart(s: Schedule, name: str) -> str:
    """Unflatten the rows of a matmul that flattens an input's batches, where padding each costs less than a copy."""
    matmul = contraction(op := through_views(s, name)) if is_matmul(s.program.operations[name]) else None
    if matmul is None or len(matmul.m) != 1 or matmul.a.buffer in s.program.operations:
        return name
    (rows,), columns = matmul.m, math.prod(axis.size.high for axis in matmul.n)
    for size in (n for n in divisors_of(op, rows.var) if divides(n, rows.size)):
        if -size % _TILE_ROWS / size <= _COPY_COLUMNS / max(columns, 1):
            inline_views(trial := s.copy(), name)
            unflattened = trial.unflatten(s.axes(name)[op.axes.index(rows)], size).name
            if obstacle(trial.program.operations[unflattened], trial.program, s.target) is None:
                s.restore(trial)
                return unflattened
    return name


def _with_heads_apart(s: Schedule, name: str) -> str:
    """Unflatten an axis of a sum that is a matmul only within each run of it, as with heads side by side."""
    op = s.program.operations[name]
    for position, axis in enumerate(op.spatial if op.combiner == "add" and not is_matmul(op) else ()):
        for size in (n for n in divisors_of(op, axis.var) if n >= _FEWEST_COLUMNS and divides(n, axis.size)):
            member = counter("#member", "axis", size)
            runs = [substitute(x, {axis.var: axis.var * size + member}) for x in op.reads]
            if any(member in x.variables for x in runs) and len(op.spatial) > 1:
                unflattened = (trial := s.copy()).unflatten(s.axes(name)[position], size).name
                matmul = contraction(through_views(trial, unflattened))
                if is_matmul(new := trial.program.operations[unflattened]) and (
                    not matmul or new.axes[position + 1] in matmul.n or image_of(new)
                ):
                    s.restore(trial)
                    return unflattened
    return name


def inline_elementwise(s: Schedule, keep: Container[str] = ()) -> None:
    """From the last stage back, so that a value that reaches one stage by two ways is read there once."""
    for name in reversed(list(s.program.operations)):
        if name not in keep and is_worth_inlining(s.program, s.program.operations[name]):
            s.compute_inline(name)
