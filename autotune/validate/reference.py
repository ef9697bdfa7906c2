"""The declaration's result in float64, on a few tiles of each output, and how far a kernel may be from it."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.ir.demand import Box
from tilesched.ir.dtypes import MANTISSA_BITS, is_float, is_narrow
from tilesched.ir.evaluate import convert
from tilesched.ir.interpret import run
from tilesched.ir.program import Program
from tilesched.ir.rewrite import walk
from tilesched.ir.signature import Tensor, Values

_TILE = 64
_ACCUMULATION = 2.0**-14  # tensor cores truncate as they add, and long sums drift by about this much
_TF32 = 2.0**-10  # operands are truncated, not rounded, to 10 bits of mantissa
_SUBNORMAL = {"float16": 2.0**-24, "float8_e4m3fn": 2.0**-9, "float8_e5m2": 2.0**-16, "float4_e2m1fn": 0.5}


@dataclass(frozen=True)
class Mismatch:
    output: Tensor
    index: tuple[int, ...]
    found: float
    expected: float
    largest: float = 0.0
    """The largest magnitude in its tile."""

    def __str__(self) -> str:
        unwritten = " (it may never have been written)" if np.isnan(self.found) else ""
        return f"{self.output.name}{list(self.index)} is {self.found:.7g}{unwritten}, and should be {self.expected:.7g}"


def roundoff(*programs: Program) -> float:
    """The unit roundoff of the narrowest float that any of `programs` rounds an intermediate or an operand to."""
    narrow = {
        node.dtype
        for program in programs
        for op in program.operations.values()
        for node in walk(op.value)
        if is_narrow(node.dtype) and MANTISSA_BITS[node.dtype] and getattr(node, "op", None) == "cast"
        if node is not op.value or not _only_stored(program, op.name)
    }
    least = _TF32 if any(program.signature.tf32 for program in programs) else _ACCUMULATION
    return max([least, *(2.0 ** -(MANTISSA_BITS[dtype] + 1) for dtype in narrow)])


def _only_stored(program: Program, name: str) -> bool:
    return all(op.value is op.reads[0] and _only_stored(program, op.name) for op in program.readers(name))


class Reference:
    def __init__(self, declaration: Program, inputs: Sequence[NDArray[Any]], values: Values) -> None:
        self.declaration, self.inputs, self.values = declaration, inputs, values
        self.tiles = [(t, box) for t in declaration.signature.outputs for box in sample_tiles(t.shape_at(values))]
        self._expected: dict[tuple[Tensor, Box], NDArray[Any]] = {}

    def expected(self, output: Tensor, box: Box) -> NDArray[Any]:
        if (output, box) not in self._expected:
            exact = run(self.declaration, self.inputs, self.values, {output.name: box}, exact=True)[output.name]
            if is_float(output.dtype):  # beyond the type's range, expect what the type makes of it
                with np.errstate(all="ignore"):
                    stored, near = convert(exact, output.dtype), max(2.0 ** -(MANTISSA_BITS[output.dtype] + 1), 1 / 8)
                    exact = np.where(np.abs(stored - exact) > np.abs(exact) * near, stored, exact)
            self._expected[output, box] = exact
        return self._expected[output, box]

    def tolerance(self, output: Tensor, inner_roundoff: float, nearby: float = 0.0) -> tuple[float, float]:
        """The relative tolerance, for the output's own rounding, and the absolute one, for that of its summands.

        The latter follows the largest magnitude in the sample tiles or `nearby`, since heads may differ in scale.
        """
        if not is_float(output.dtype):
            return 0.0, 0.0
        largest = max([nearby, *(_largest(self.expected(output, box)) for t, box in self.tiles if t == output)])
        relative = min(2.0 ** -MANTISSA_BITS[output.dtype], 0.25)  # a whole ulp of fp4 or e8m0 would pass anything
        return relative, float(4 * inner_roundoff * largest + _SUBNORMAL.get(output.dtype, 1e-37))

    def compare(
        self, output: Tensor, box: Box, found: NDArray[Any], inner_roundoff: float, nearby: float = 0.0
    ) -> Mismatch | None:
        expected = self.expected(output, box)
        relative, absolute = self.tolerance(output, inner_roundoff, nearby := max(nearby, _largest(expected)))
        found = found.astype(expected.dtype)
        right = np.isclose(found, expected, relative, absolute, equal_nan=True) if relative else found == expected
        if right.all():
            return None
        at = np.unravel_index(np.argmin(right), right.shape)
        index = tuple(span.start + int(i) for span, i in zip(box, at, strict=True))
        return Mismatch(output, index, float(found[at]), float(expected[at]), nearby)

    def first_mismatch(self, fetch: Callable[[Tensor, Box], NDArray[Any]], inner_roundoff: float) -> Mismatch | None:
        return next(filter(None, (self.compare(t, box, fetch(t, box), inner_roundoff) for t, box in self.tiles)), None)

    def interpreted(self, program: Program, output: Tensor, box: Box) -> NDArray[Any]:
        return run(program, self.inputs, self.values, {output.name: box})[output.name]


def _largest(tile: NDArray[Any]) -> float:
    return float(np.abs(tile[np.isfinite(tile)].astype("float64")).max(initial=0))


def box_from(corner: Sequence[int], shape: tuple[int, ...]) -> Box:
    """A tile over the last two dimensions."""
    sides = [1] * (len(shape) - 2) + [_TILE] * min(len(shape), 2)
    return tuple(range(at, min(at + side, extent)) for at, side, extent in zip(corner, sides, shape, strict=True))


def sample_tiles(shape: tuple[int, ...]) -> list[Box]:
    """The first tile, the last, and one between that lies across the borders of any power-of-two tiling."""
    if 0 in shape:
        return []
    rng, last = (
        random.Random(0),
        [n - len(span) for n, span in zip(shape, box_from([0] * len(shape), shape), strict=True)],
    )
    middle = [max(rng.randint(0, at) // 256 * 256 - _TILE // 2, 0) or rng.randint(0, at) for at in last]
    return list(dict.fromkeys(box_from(corner, shape) for corner in ([0] * len(shape), middle, last)))
