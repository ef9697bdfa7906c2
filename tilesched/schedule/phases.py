"""`split_phases`: a sum that slides over an image with zeros between its pixels skips those zeros.

Results a stride apart meet the pixels with the same taps of the filter. So each such phase is a convolution of the
pixels alone with those taps, and the phases become one more axis of the result. Where the stride does not divide the
filter, some phases have a tap fewer, or none.
"""

from dataclasses import dataclass, replace
from itertools import islice

from tilesched.frontend.stages import whole_axis
from tilesched.ir.expr import (
    ONE,
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Var,
    as_int,
    ceildiv,
    const,
    counter,
    linear,
)
from tilesched.ir.indexing import divisors_of
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, replaced, substitute
from tilesched.ir.text import unique
from tilesched.schedule.algebra import check_whole_sum, with_image
from tilesched.schedule.aligning import reshaped
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.placement import expanded
from tilesched.schedule.reindexing import unplaced
from tilesched.schedule.reusing import without_unread

_DEEPEST = 2  # stages: one puts the zeros between the pixels, and another may pad the result


@dataclass(frozen=True)
class _Dilation:
    """One dimension of the image, which is zero unless `place + sign * tap` is `residue` modulo `stride`."""

    place: Axis
    tap: Axis
    """If the filter does not extend along this dimension, a new axis with one index."""
    sign: int
    stride: int
    residue: int

    @property
    def shift(self) -> int:
        """The phase of the first result, such that all phases of one place read the same pixels."""
        return ((self.stride - 1 if self.sign > 0 else 0) - self.residue) % self.stride


def _is_zero(e: Expr) -> bool:
    match e:
        case Call("cast", (x,)):
            return _is_zero(x)
        case Call("select", (_, a, b)):
            return _is_zero(a) and _is_zero(b)
    return isinstance(e, Const) and e.value == 0


def _dilations(op: Operation, image: Load, weights: Load, element: Expr) -> list[_Dilation]:
    spatial, reduced = ({x.var for x in own} for own in (op.spatial, op.reduced))
    if not any(index.variables & spatial and index.variables & reduced for index in image.indices):
        return []
    found, period, names = [], counter("#period", "axis", 2**31), [axis.var.name for axis in op.axes]
    for index in image.indices:
        steps = linear(index)[0]
        places, taps = ([x for x in axes if x.var in steps] for axes in (op.spatial, op.reduced))
        if len(places) != 1 or len(steps) != 1 + len(taps[:1]):
            continue
        (place,) = places
        tap = taps[0] if taps else whole_axis(unique(f"r{place.var.name}", names), ZERO, ONE, reduced=True)
        if (steps[place.var], abs(sign := steps.get(tap.var, 1))) != (1, 1):
            continue
        is_once = sum(not i.variables.isdisjoint(steps) for i in image.indices) == 1
        if not (is_once and as_int(place.size) and as_int(tap.size)) or place.var in weights.variables:
            continue
        for stride in divisors_of(replace(op, value=element), place.var):
            at = ({place.var: period * stride + n - tap.var * steps.get(tap.var, 0)} for n in range(stride))
            filled = (n for n, values in enumerate(at) if not _is_zero(substitute(element, values)))
            residues = [*islice(filled, 2)] if stride <= index.high - index.low + 1 else []
            if len(residues) == 1 < stride:
                found.append(_Dilation(place, tap, sign, stride, residues[0]))
                break
    return found


def split_phases(program: Program, stage: Stage) -> tuple[Program, Stage]:
    check_whole_sum(program, op := unplaced(program, stage.operation(program)))
    matmul = None if op.store or loads(*(x.start for x in op.reduced)) else contraction(op)
    for image, weights in ((matmul.a, matmul.b), (matmul.b, matmul.a)) if matmul else ():
        element: Expr = image
        for _ in range(_DEEPEST):
            element = expanded(program, element, [x.buffer for x in loads(element)])
            if dilations := _dilations(op, image, weights, element):
                return _in_phases(program, op, dilations, image, element, weights)
    raise Refusal(f"{op.name} is no sum of products that slides over a stage with zeros between its elements.")


def _in_phases(
    program: Program, op: Operation, dilations: list[_Dilation], image: Load, element: Expr, weights: Load
) -> tuple[Program, Stage]:
    values, pixels, axes = dict[Var, Expr](), dict[Expr, Expr](), {axis: [axis] for axis in op.axes}
    for x in dilations:
        name = unique(f"{x.place.var.name}_phase", [axis.var.name for axis in op.axes])
        place = whole_axis(x.place.var.name, ZERO, ceildiv(x.place.size + x.shift, x.stride))
        phase = whole_axis(name, ZERO, const(x.stride))
        first = x.stride - 1 - phase.var if x.sign > 0 else phase.var
        tap = whole_axis(x.tap.var.name, ZERO, ceildiv(x.tap.size - first, x.stride), reduced=True)
        axes |= {x.place: [place, phase], x.tap: [tap]}
        values[x.place.var] = place.var * x.stride + phase.var - x.shift
        step = tap.var if tap.size.high > 1 else ZERO
        values[x.tap.var] = step * x.stride + first
        element = element if x.tap in op.axes else substitute(element, {x.place.var: x.place.var + x.tap.var})
        pixels |= {index: place.var + step * x.sign for index in image.indices if x.place.var in index.variables}
    new = replace(op, axes=tuple(y for own in axes.values() for y in own))
    indices = [pixels.get(index, index) for index in image.indices]
    if not (found := with_image(program, new, "pixels", substitute(element, values), indices)):
        raise Refusal(f"the indices of {image.buffer} are not independent of one another.")
    program, pixel = found
    new = replace(new, value=replaced(op.value, {image: pixel, weights: substitute(weights, values)}))
    by_place = {x.place: x for x in dilations}

    def element_at(at: tuple[Expr, ...]) -> tuple[Expr, ...]:
        pairs = ((index, by_place.get(axis)) for axis, index in zip(op.spatial, at, strict=True))
        digits = ([(i + x.shift) // x.stride, (i + x.shift) % x.stride] if x else [i] for i, x in pairs)
        return tuple(digit for own in digits for digit in own)

    program, result = reshaped(program, op, new, "phases", element_at)
    return without_unread(program, image.buffer), result
