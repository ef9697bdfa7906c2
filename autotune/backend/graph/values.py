"""A tensor as an expression of its indices. Views and elementwise operators compose these, and store nothing."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilesched.autotune.backend.graph.indices import Shape, axis, extent_of, reshaped, shape_of, substituted
from tilesched.ir.expr import ONE, ZERO, Expr, Var


class Unsupported(Exception):
    """A call stays with PyTorch. The message says why."""


@dataclass(frozen=True)
class Value:
    """`expr` has the arithmetic type of `dtype`. A narrow float is rounded only where it is stored or converted."""

    axes: tuple[Var, ...]
    expr: Expr
    dtype: str

    @property
    def shape(self) -> Shape:
        return shape_of(self.axes)

    @property
    def rank(self) -> int:
        return len(self.axes)

    def at(self, indices: Sequence[Expr]) -> Expr:
        pairs = zip(self.axes, indices, strict=True)
        return substituted(self.expr, {var: index for var, index in pairs if var is not index})

    def broadcast_at(self, indices: Sequence[Expr]) -> Expr:
        """The element that broadcasting puts at `indices`."""
        own = indices[len(indices) - self.rank :]
        return self.at([ZERO if extent is ONE else index for index, extent in zip(own, self.shape, strict=True)])

    def permuted(self, order: Sequence[int]) -> Value:
        return Value(tuple(self.axes[d] for d in order), self.expr, self.dtype)

    def reshaped(self, shape: Shape) -> Value:
        return compute(shape, self.dtype, lambda i: self.at(reshaped(i, shape, self.shape)))

    def expanded(self, shape: Shape) -> Value:
        return self if shape == self.shape else compute(shape, self.dtype, self.broadcast_at)


def indices_of(axes: Sequence[Var]) -> list[Expr]:
    return [ZERO if extent_of(var) is ONE else var for var in axes]


def compute(shape: Sequence[Expr], dtype: str, element: Callable[[list[Expr]], Expr]) -> Value:
    axes = tuple(map(axis, shape))
    return Value(axes, element(indices_of(axes)), dtype)


def with_index(indices: Sequence[Expr], dimension: int, index: Expr) -> list[Expr]:
    return [*indices[:dimension], index, *indices[dimension + 1 :]]
