"""A lowered graph: calls of operators, between which PyTorch runs the rest."""

import hashlib
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch

from tilesched.autotune.backend.graph.views import View
from tilesched.frontend.operator import Operator
from tilesched.ir.expr import Expr, Var


@dataclass(frozen=True)
class Fallback:
    """An ATen call that PyTorch runs."""

    target: str
    reason: str

    def __str__(self) -> str:
        return f"{self.target}: {self.reason}"


@dataclass(eq=False)
class Step:
    """It gives the buffer or the value `name`."""

    name: str
    reads: list[str]


@dataclass(eq=False)
class Eager(Step):
    """An input of the graph, or a node that PyTorch runs."""

    node: torch.fx.Node
    binds: list[tuple[Var, int | None]] = field(default_factory=list)
    """The variables that its result gives: as an extent, or with None, as its value."""
    strides: tuple[Expr, ...] | None = None
    """What kernels take its result's strides to be."""
    shape: tuple[Expr, ...] | None = None
    """And its shape, if they read it."""


@dataclass(eq=False)
class Size(Step):
    value: Expr


@dataclass(eq=False)
class Expose(Step):
    """A kernel's result as the tensor that PyTorch expects. Without `view`, it is the buffer as it is."""

    view: View | None


@dataclass(eq=False)
class CopyBack(Step):
    """Overwrites a dense input with a buffer of the same layout, where a kernel could not."""


@dataclass(eq=False)
class Launch(Step):
    operator: Operator
    inputs: tuple[View, ...]
    outputs: tuple[str, ...]
    updated: dict[str, str]
    """The outputs that are written in place, each with its buffer."""
    variables: dict[str, Expr]
    hints: dict[str, int]
    """The operator's symbolic extents in the call that was captured."""
    origins: frozenset[int]
    """The positions of the nodes that it computes."""
    constants: tuple[str, ...] = ()
    """The operator's inputs that its kernel may load before the previous kernel has ended."""

    @cached_property
    def kernel_name(self) -> str:
        digest = hashlib.sha256(repr((self.operator.key, self.constants)).encode()).hexdigest()
        return f"{self.operator.name}_{digest[:12]}"


@dataclass(frozen=True)
class Program:
    module: torch.fx.GraphModule
    device: torch.device
    inputs: list[str]
    steps: list[Step]
    outputs: list[Any]
    """Nodes, and constants."""
    fallbacks: list[Fallback]

    @property
    def launches(self) -> list[Launch]:
        return [step for step in self.steps if isinstance(step, Launch)]
