"""Implicit GEMM: a sum that slides over an image becomes a matmul whose rows are pixels, with the windows as a stage.

That stage is never stored, if a copy can fetch its tiles from the image: see `operands.tensorize_loads`.
"""

import math
from contextlib import suppress

from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import ONE, ZERO, Call, Expr, Load, Var, as_int, divides, linear
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.matmul.windows import windows_of, zero_padded
from tilesched.ir.program import Axis, Operation
from tilesched.ir.rewrite import loads, walk
from tilesched.ir.stencil import is_stencil, sliding_variables
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.matmuls import computed_operands, inline_views

_FEWEST_CHANNEL_BITS = 128  # with less for each tap, the taps join the channels in one K, and threads fetch them


def as_implicit_gemm(s: Schedule, given: str) -> str:
    """Returns the sum, which may get a new name."""
    if _has_windows(s, s.program.operations[given]):
        return given
    for in_phases in (True, False):
        with suppress(ScheduleError):
            inline_views(trial := s.copy(), given)
            _with_padding_apart(trial, given)
            name = only_what_is_read(trial, given)
            name = trial.split_phases(name).name if in_phases else name
            matmul = contraction(op := trial.program.operations[name])
            if not matmul or loads(*matmul.a.indices, *matmul.b.indices) or matmul.a.buffer == matmul.b.buffer:
                continue
            for image, other in ((matmul.a, matmul.b), (matmul.b, matmul.a)):
                if in_phases and image.buffer in s.program.by_name:  # the phases only seem to slide over the weights
                    continue
                if pixels := _own_axes(op, image, other) if in_phases else _pixels(op, image, other):
                    name = _store_in_rows(trial, _unfolded(trial, op, image, other, pixels))
                    s.restore(trial)
                    return name
    return given


def _store_in_rows(s: Schedule, name: str) -> str:
    """Channels first, a phase or a tap may be the result's last dimension, so a tile has no neighbours in memory.

    It is then stored with the matmul's columns last, and another launch transposes it. Returns the sum.
    """
    op = s.program.operations[name]
    matmul = contraction(op)
    wide = [axis for axis in op.spatial if axis.size.high > 1]
    tiled = [max(axes, key=lambda axis: axis.size.high) for axes in (matmul.m, matmul.n) if axes] if matmul else []
    if not tiled or not wide or wide[-1] in tiled:
        return name
    columns = max(tiled, key=op.spatial.index)
    total = stage = s.permute(name, sorted(range(len(op.spatial)), key=lambda d: op.spatial[d] == columns))
    readers = s.program.readers(stage.name)
    if len(readers) == 1 and len(readers[0].reads) == 1 and not readers[0].combiner:  # it rounds, or undoes the phases
        is_last = [axis.var is readers[0].reads[0].indices[-1] for axis in readers[0].axes]
        if any(is_last) and not s.program.is_output(name) and not readers[0].store:
            stage = s.permute(readers[0].name, sorted(range(len(is_last)), key=is_last.__getitem__))
    s.materialize(stage, "the rows of a tile are no rows of the result")
    return total.name


def as_stencil(s: Schedule, name: str) -> None:
    """A stencil guards its own loads, so the paddings that only stencils read are never stored."""
    for op in computed_operands(s, name):
        is_padding = len(op.reads) == 1 and all(x.op in ("cast", "select") for x in _on_data(op.value))
        is_free = is_padding and BITS[op.reads[0].dtype] <= BITS[op.value.dtype] and not s.program.by_name[op.name].why
        if is_free and all(map(is_stencil, s.program.readers(op.name))):
            s.compute_inline(op.name)


def _has_windows(s: Schedule, op: Operation) -> bool:
    """Whether a sum has an axis of pixels already. Its phases and taps would then seem to slide over the weights."""
    axes = [axis.var for axis in op.axes]
    stages = ((x, s.program.operations[x.buffer]) for x in op.reads if x.buffer in s.program.operations)
    found = ((x, windows_of(stage, s.program.by_name)) for x, stage in stages)
    return any(windows and x.indices[windows.pixels] in axes for x, windows in found)


def _with_padding_apart(s: Schedule, name: str) -> None:
    """Give a stage to a padding that is written inside the sum."""
    op = s.program.operations[name]
    if contraction(op) is None and len(op.reads) == 2 and any(sliding_variables(op, x) for x in op.reads):
        s.extract_operand(name)


def _on_data(e: Expr) -> list[Call]:
    return [x for x in walk(e) if isinstance(x, Call) and loads(x)]


def only_what_is_read(s: Schedule, name: str) -> str:
    """The gradient of a padded image is needed only inside the padding."""
    readers, op = s.program.readers(name), s.program.operations[name]
    accesses = [x for reader in readers for x in reader.reads if x.buffer == name]
    if len(accesses) != 1 or s.program.is_output(name) or len(readers[0].axes) != len(op.spatial):
        return name
    pairs = zip(accesses[0].indices, readers[0].axes, strict=True)
    shifts = [as_int(index - (ZERO if axis.size is ONE else axis.var)) for index, axis in pairs]
    with suppress(ScheduleError):  # no window reaches the image's last pixels, so those read nothing
        return s.recompute(name, readers[0].name)[0].name if None not in shifts and any(shifts) else name
    return name


def _uses(axis: Axis, x: Load) -> bool:
    return axis.size is not ONE and axis.var in x.variables


def _own_axes(op: Operation, x: Load, other: Load) -> list[Axis]:
    return [axis for axis in op.spatial if _uses(axis, x) and not _uses(axis, other)]


def _pixels(op: Operation, image: Load, other: Load) -> list[Axis]:
    """The axes that count a window's places: the result's for a convolution, the sum's for its weights' gradient."""
    spatial, reduced = ({x.var for x in own if x.size is not ONE} for own in (op.spatial, op.reduced))
    steps = [linear(index)[0] for index in image.indices]
    sliding = {var for terms in steps if spatial & terms.keys() and reduced & terms.keys() for var in terms}
    own = _own_axes(op, image, other)
    summed = [axis for axis in op.reduced if _uses(axis, image)]
    if not any(axis.var in sliding for axis in own):  # a filter of one tap
        if len(own) > 2 and len(image.indices) == len(op.spatial) == len(own) + 1:
            return own
        is_gradient = all(x.indices[-1] in spatial and len(x.indices) == len(summed) + 1 > 3 for x in (image, other))
        return summed if is_gradient else []
    places, taps = (math.prod(x.size.high for x in side if x.var in sliding) for side in (own, summed))
    batch, stride = image.indices[0].variables - sliding, max(x.get(axis.var, 1) for x in steps for axis in own)
    return own if batch & spatial or (not batch & reduced and (places >= taps or stride > 1)) else summed


def _last(x: Load, variables: set[Var]) -> tuple[int, ...]:
    """An order of the dimensions in which the one that these variables index comes last."""
    return tuple(sorted(range(len(x.indices)), key=lambda d: not variables.isdisjoint(x.indices[d].variables)))


def _unfolded(s: Schedule, op: Operation, image: Load, other: Load, pixels: list[Axis]) -> str:
    def dimension(axis: Axis) -> int:
        return next(d for d, index in enumerate(image.indices) if axis.var in index.variables)

    alike = [x for x in op.spatial if x.size is ONE and x.var in image.variables - other.variables]
    pixels = sorted([*pixels, *(() if pixels[0].reduced else alike)], key=dimension)
    name, places = op.name, {axis.var for axis in pixels}
    beside = {v for index in image.indices if index.variables & places for v in index.variables}
    taps = [axis for axis in op.axes if axis.var in beside - places]
    rest = [
        axis for axis in op.axes if _uses(axis, image) and axis.var not in beside and axis.reduced != pixels[0].reduced
    ]
    channels = {axis.var for axis in rest}
    is_thin = math.prod(axis.size.high for axis in rest) * BITS[image.dtype] < _FEWEST_CHANNEL_BITS
    if rest and any(var.kind == "axis" for axis in op.reduced for var in axis.size.variables):
        is_thin = False  # the taps differ by phase, so they cannot join the channels

    def flatten(axes: list[Axis], of: str) -> str:
        positions = {axis.var: n for n, axis in enumerate(s.program.operations[of].axes)}
        return s.flatten([s.axes(of)[positions[axis.var]] for axis in axes]).name if len(axes) > 1 else of

    padding = next(
        (x for x in computed_operands(s, name) if x.name == image.buffer and zero_padded(x, s.program.by_name)), None
    )
    views = [padding.name] if padding and len(s.program.readers(padding.name)) == 1 else []
    if not (views or is_thin) and any(x.name == image.buffer for x in computed_operands(s, name)):
        s.materialize(image.buffer, "a convolution reads each of its elements for several results")
    source, order = image.buffer, _last(image, channels)
    is_aligned = divides(_FEWEST_CHANNEL_BITS, s.program.by_name[source].shape[-1] * BITS[image.dtype])
    if not is_thin and not (is_aligned and order == tuple(range(len(order)))):
        if views:
            inner = loads(s.program.operations[source].value)[0]
            if len(inner.indices) == len(order):
                s.repack(inner.buffer, source, order)
        views.insert(0, source := s.repack(source, name, order).name)
    single = [axis for axis in op.reduced if axis.size is ONE]
    if is_thin:
        name = flatten(sorted([*taps, *rest], key=dimension) if pixels[0].reduced else list(op.reduced), name)
    elif not pixels[0].reduced:
        columns = (x for x in _own_axes(op, other, image) if x.size.high * BITS[other.dtype] >= _FEWEST_CHANNEL_BITS)
        if other.indices[-1].variables.isdisjoint(channels | {axis.var for axis in columns}):
            s.repack(other.buffer, name, _last(other, channels))
        name = flatten([rest[-1], *single], name)
    name = flatten(pixels, name)
    s.gather(source, name)
    for view in views:
        s.compute_inline(view)
    if pixels[0].reduced or (is_thin and len(op.reduced) > 1):
        s.gather(other.buffer, name)
    return name
