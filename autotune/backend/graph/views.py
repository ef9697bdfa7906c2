"""Views of buffers. A load names a view, whose dimensions are chosen so that the load's indices are simple."""

from collections.abc import Sequence
from dataclasses import dataclass

from tilesched.autotune.backend.graph.indices import (
    Shape,
    dense_strides,
    is_below,
    joined,
    quotient,
    split,
    substituted,
    times,
    units_of,
)
from tilesched.ir.expr import ONE, ZERO, Expr, Load, Var
from tilesched.ir.rewrite import rewrite_loads

Dimension = tuple[Expr, Expr, Expr]
"""An index, an extent and a stride."""


@dataclass(frozen=True)
class View:
    """It starts at the buffer's first element, and its dimensions are in memory order."""

    buffer: str
    shape: Shape
    strides: Shape

    @property
    def is_dense(self) -> bool:
        pairs = zip(self.shape, self.strides, dense_strides(self.shape), strict=True)
        return all(extent is ONE or stride is dense for extent, stride, dense in pairs)


class Views:
    def __init__(self) -> None:
        self._names: dict[View, str] = {}
        self._views: dict[str, View] = {}

    def __getitem__(self, load: Load) -> View:
        return self._views[load.buffer]

    def load(self, buffer: str, dimensions: Sequence[Dimension], dtype: str) -> Load:
        view = View(buffer, tuple(x[1] for x in dimensions), tuple(x[2] for x in dimensions))
        self._views[name := self._names.setdefault(view, f"view{len(self._names)}")] = view
        return Load(name, tuple(x[0] for x in dimensions), dtype)

    def dense(self, buffer: str, indices: Sequence[Expr], shape: Shape, dtype: str) -> Load:
        return self.load(buffer, list(zip(indices, shape, dense_strides(shape), strict=True)), dtype)

    def dimensions(self, load: Load) -> list[Dimension]:
        return list(zip(load.indices, self[load].shape, self[load].strides, strict=True))

    def address(self, load: Load, axes: Sequence[Var]) -> Expr:
        """Of an element in its buffer, where those of `axes` that have an extent of 1 are 0."""
        address = sum((times(index, stride) for index, _, stride in self.dimensions(self._simplified(load))), ZERO)
        return joined(substituted(address, {var: ZERO for var in axes if var.high == 0}))

    def simplified(self, e: Expr) -> Expr:
        """`e` with `X[i // n, i % n]` as a load at `[i]`, and `X[i * n + j]` as one at `[i, j]`."""
        return rewrite_loads(e, self._simplified)

    def _simplified(self, load: Load) -> Load:
        dimensions = [x for x in self.dimensions(load) if x[1] is not ONE]
        while changed := _merged(dimensions) or _split(dimensions):
            dimensions = changed
        return self.load(self[load].buffer, dimensions, load.dtype)


def _merged(dimensions: list[Dimension]) -> list[Dimension] | None:
    for d, ((high, count, pitch), (low, extent, stride)) in enumerate(zip(dimensions, dimensions[1:], strict=False)):
        if low.children and pitch is times(extent, stride) and is_below(low, extent):
            index = times(high, extent) + low
            if (whole := joined(index)) is not index:
                return [*dimensions[:d], (whole, times(count, extent), stride), *dimensions[d + 2 :]]
    return None


def _split(dimensions: list[Dimension]) -> list[Dimension] | None:
    for d, (index, extent, stride) in enumerate(dimensions):
        for unit in units_of(index):
            if (count := quotient(extent, unit)) and count is not ONE and (parts := split(index, unit)):
                halves = [(parts[0], count, times(stride, unit)), (parts[1], unit, stride)]
                return [*dimensions[:d], *halves, *dimensions[d + 1 :]]
    return None
