"""`Task`: a tile operation during lowering, with tile-relative indices."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np

from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import ONE, TRUE, ZERO, Expr, Load, Var, all_of, as_int, const, counter, linear
from tilesched.ir.lowered.layout import Placement, RegisterLayout, RowOrder
from tilesched.ir.matmul.windows import Windows
from tilesched.ir.program import Axis, Change, Nest, Operation
from tilesched.ir.ranges import stays_inside
from tilesched.ir.rewrite import loads, rewrite_loads, substitute
from tilesched.ir.scans.folds import Scan


@dataclass(frozen=True)
class Bands:
    """The rows of a shared tile that one warp alone touches: `height` from `first + offset`, for each offset."""

    first: Expr
    offsets: tuple[int, ...]
    height: int
    left: Expr
    width: int
    """Of those rows it has `width` columns, from `left`."""


@dataclass(frozen=True)
class Peel:
    """Along the axis numbered `axis`, registers hold vectors of `width` that start `shift` before the layout says."""

    axis: int
    width: int
    shift: Expr
    places: tuple[tuple[Expr, Expr], ...] = ()
    """While the task is emitted, the shift and the column of each register of its layout."""


@dataclass(frozen=True, kw_only=True)
class Task(Operation):
    """Axis variables count from their window's start, and on-chip buffers are indexed from their origin."""

    target: Load
    layout: RegisterLayout | None = None
    """The layout over the axes. It includes a reduced axis only if a register operand spans it, or as a tap."""
    zeroed: tuple[int, ...] = ()
    """The axes beyond whose limits the task must write zeros, because tensor cores will sum over them."""
    owns: Expr = TRUE
    """False where the window overhangs another piece of the same tile, which the task must leave alone."""
    multicast: tuple[Var, ...] = ()
    """The cluster loops along which this copy is multicast: each CTA fetches a slice for all."""
    once: bool = False
    """The copy reads part of a large tensor that no other cluster reads, so L2 may evict it first."""
    bands: Bands | None = None
    when: Expr = TRUE
    """The task's predicate. When false, the task does nothing but still commits a group to its queue."""
    extremum: tuple[Expr, str] | None = None
    """(condition, buffer): when the condition holds, the TMEM load of that buffer already computed this reduction."""
    lanes: Literal["apart", "join"] | None = None
    """With "apart", each lane keeps a partial result and skips the shuffles; a "join" task only does the shuffles."""
    peel: Peel | None = None
    windows: Windows | None = None
    """How the copy slides over an image, which its tile-relative indices may no longer show."""
    scan: Scan | None = None
    """The scan as it was declared. A warp scan's task is the map that gives its terms."""
    taps: frozenset[Var] | None = None
    """For a stencil, the reduced axes that are in its layout, though no register operand spans them."""
    row_order: RowOrder | None = None
    """For an MMA whose A is in registers, which rows a thread holds, if not those that the instruction numbers so."""

    def changed(self, change: Change) -> Self:
        target = Load(self.name, tuple(map(change, self.target.indices)), self.target.dtype)
        extremum = self.extremum and (change(self.extremum[0]), self.extremum[1])
        task = super().changed(change)
        task = replace(task, peel=replace(self.peel, shift=change(self.peel.shift))) if self.peel else task
        return replace(task, target=target, owns=change(self.owns), when=change(self.when), extremum=extremum)

    def narrowed(self, number: int, offset: Expr | int, size: int) -> Self:
        """The part of this task that starts `offset` into the axis `number`."""
        old = self.axes[number]
        new = replace(old, var=counter(old.var.name, "offset", size), start=old.start + offset, size=const(size))
        task = replace(self, axes=tuple(new if axis is old else axis for axis in self.axes))
        return task.changed(lambda e: substitute(e, {old.var: self.index(new) + offset}))

    def redirected(self, change: Callable[[Load], Load | None]) -> Self:
        """This task with each read or write replaced by what `change` returns for it, unless that is None."""
        task = self.changed(lambda e: rewrite_loads(e, change))
        target = change(task.target) or task.target
        return replace(task, name=target.buffer, target=target)

    def touches(self, names: Iterable[str]) -> bool:
        return any(name == self.name or name in self.sources for name in names)

    def index(self, axis: Axis) -> Expr:
        """The index along `axis`: its variable, or zero if its size is one."""
        return ZERO if axis.size is ONE else axis.var

    def validity(self, axes: tuple[Axis, ...]) -> Expr:
        return all_of(axis.is_valid(axis.start + self.index(axis)) for axis in axes)

    def unchecked_dimensions(self, access: Load, shape: tuple[Expr, ...]) -> list[int]:
        """The dimensions of a tensor along which `access` may lie outside it, even at a valid point."""
        axes = {axis.start + self.index(axis): axis for axis in self.axes}
        pairs = enumerate(zip(access.indices, shape, strict=True))
        return [d for d, (index, extent) in pairs if index not in axes or not stays_inside(axes[index], extent)]

    def placement(self, access: Load) -> Placement | None:
        """How `access` maps axes to dimensions; None unless each index is a constant or distinct axis + constant."""
        positions: dict[Expr, int] = {axis.var: n for n, axis in enumerate(self.axes)}
        found: list[tuple[int | None, int]] = []
        for index in access.indices:
            terms, shift = linear(index)
            if terms and (list(terms.values()) != [1] or next(iter(terms)) not in positions):
                return None
            found.append((positions.pop(next(iter(terms))) if terms else None, shift))
        return tuple(found)

    def unpermuted(self, access: Load) -> Placement | None:
        """The placement of `access`, or else of one that goes straight through the elements that it permutes."""
        if (placement := self.placement(access)) is not None or not self._is_static(access):
            return placement
        points = {axis.var: np.arange(size) for axis, size in zip(self.axes, self.sizes, strict=True)}
        if any(len(index.variables) > 1 for index in access.indices):
            return None
        firsts = (int(np.min(evaluate(index, points))) for index in access.indices)
        pairs = zip(access.indices, firsts, strict=True)
        straight = (sum(index.variables, const(n // 2 * 2 if index.variables else n)) for index, n in pairs)
        return self.placement(Load(access.buffer, tuple(straight), access.dtype))

    def registers_read(self, layout: RegisterLayout, access: Load, held: RegisterLayout) -> list[int] | None:
        """For each register of `layout`, the one of a buffer that `access` reaches, if all threads agree on that."""
        if (placement := self.placement(access)) is not None:
            return layout.locate(placement, held)
        if not self._is_static(access) or layout.warps != held.warps:
            return None
        numbers, found = {offset: n for n, offset in enumerate(held.registers)}, []
        for register in layout.registers:
            at = {axis.var: layout.positions[n] + register[n] for n, axis in enumerate(self.axes)}
            offsets = [np.unique(evaluate(i, at) - held.positions[d]) for d, i in enumerate(access.indices)]
            if any(len(x) > 1 for x in offsets) or (offset := tuple(int(x[0]) for x in offsets)) not in numbers:
                return None
            found.append(numbers[offset])
        return found

    def _is_static(self, access: Load) -> bool:
        """Whether the indices depend on nothing but the task's axes, and those have constant sizes."""
        return all(self.sizes) and access.variables <= {axis.var for axis in self.axes} and not loads(*access.indices)

    @property
    def sizes(self) -> list[int]:
        """The size of each axis, or 0 where it is not constant."""
        return [as_int(axis.size) or 0 for axis in self.axes]


@dataclass(frozen=True)
class IfAny(Nest):
    """Each warp skips the body unless one of its threads holds a true element of the register buffer `flags`."""

    flags: str

    def __str__(self) -> str:
        return f"if any of {self.flags} in the warp:"
