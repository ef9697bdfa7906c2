"""An operation once its tiles have storage."""

from dataclasses import dataclass, replace
from typing import Self

from tilesched.ir.expr import ONE, ZERO, Expr, Load, Var, all_of, as_int, linear
from tilesched.ir.layout import Placement, RegisterLayout
from tilesched.ir.program import Axis, Change, Operation


@dataclass(frozen=True)
class Bands:
    """The rows of a shared tile that one warp alone touches: `height` from `first + offset`, for each offset."""

    first: Expr
    offsets: tuple[int, ...]
    height: int


@dataclass(frozen=True, kw_only=True)
class Task(Operation):
    """Axis variables count from their window's start, and on-chip buffers are indexed from their origin."""

    target: Load
    layout: RegisterLayout | None = None
    """Over the axes. Reduced axes are part of it if a register operand runs along them, else they are loops."""
    zeroed: tuple[int, ...] = ()
    """The axes beyond whose limits the task must write zeros, because tensor cores will sum over them."""
    multicast: tuple[Var, ...] = ()
    """The cluster loops along which blocks need the same copy, so that each fetches a part for all."""
    bands: Bands | None = None

    def changed(self, change: Change) -> Self:
        target = Load(self.name, tuple(map(change, self.target.indices)), self.target.dtype)
        return replace(super().changed(change), target=target)

    def index(self, axis: Axis) -> Expr:
        """An axis of size one has no variable."""
        return ZERO if axis.size is ONE else axis.var

    def validity(self, axes: tuple[Axis, ...]) -> Expr:
        return all_of(axis.is_valid(axis.start + self.index(axis)) for axis in axes)

    def placement(self, access: Load) -> Placement | None:
        """None unless each index is a constant, or an axis of its own plus a constant."""
        positions: dict[Expr, int] = {axis.var: n for n, axis in enumerate(self.axes)}
        found: list[tuple[int | None, int]] = []
        for index in access.indices:
            terms, shift = linear(index)
            if terms and (list(terms.values()) != [1] or next(iter(terms)) not in positions):
                return None
            found.append((positions.pop(next(iter(terms))) if terms else None, shift))
        return tuple(found)

    @property
    def sizes(self) -> list[int]:
        """Of the axes; 0 for one whose size is not constant."""
        return [as_int(axis.size) or 0 for axis in self.axes]
