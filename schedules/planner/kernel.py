"""A kernel: some stages, and for each of their labels whether it is tiled over the grid, streamed or resident."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cache, cached_property

import numpy as np

from tilesched.arch.instruction import Instruction
from tilesched.ir.dtypes import BITS, is_packed
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import ONE, ZERO, Expr, Load, Var, counter
from tilesched.ir.indexing import overlaps
from tilesched.ir.matmul.contraction import scaled_contraction
from tilesched.ir.program import Operation, Program
from tilesched.ir.ranges import has_ragged_k
from tilesched.ir.regions import is_gathered
from tilesched.ir.rewrite import loads, substitute
from tilesched.schedule.handles import Stage, StageAxis
from tilesched.schedules.planner.labels import Label

WIDEST_ROW = 256
"""The most columns of a matmul that a tile holds."""
SHORT_SUM = 64
"""The longest K of a matmul that needs no mainloop of its own."""
_LINE_BITS, _SECTOR_BITS = 1024, 256
_FEW_LINES = 4096  # with fewer columns, blocks that cannot share a reduction take narrow ones
_REUSE = 64  # a concatenation reads each of its parts at only some points


@dataclass(frozen=True)
class Mma:
    """A matmul on the tensor cores. `m` and the first operand are those of the instruction's rows."""

    name: str
    m: Label
    n: Label
    k: Label
    instruction: Instruction
    swapped: bool = False
    total: str | None = None
    """If the tensor cores sum only a run of K: the stage that adds the runs up, and that others read."""

    @property
    def result(self) -> str:
        return self.total or self.name

    def with_operands_swapped(self) -> Mma:
        return replace(self, m=self.n, n=self.m, swapped=not self.swapped)


@dataclass(frozen=True)
class Kernel:
    program: Program
    """As it was when the stages got their labels, before any tiling."""
    labels: dict[str, tuple[Label, ...]]
    """Of each stage's axes, in program order."""
    extents: dict[Label, Expr]
    blocks: dict[Label, int]
    """The labels that are permuted within aligned blocks, which a tile must hold whole."""
    results: tuple[str, ...]
    """The stages that reach global memory."""
    grid: tuple[Label, ...] = ()
    stream: Label | None = None
    """The label that a loop around the other work steps through. A matmul's K is streamed too, unless it is short."""
    mmas: tuple[Mma, ...] = ()
    """Those whose operands come from memory."""
    chained: tuple[Mma, ...] = ()
    """Those whose first operand follows from the others, and that sum over the stream."""
    crossed: tuple[Mma, ...] = ()
    """Those whose first operand follows from the others too, but that sum over the rows, by atomics."""
    short: tuple[Mma, ...] = ()
    """Those with a short K beside the mainloop's, which only the epilogue needs."""
    fused: str | None = None
    """The first operand of the mainloop, if it is computed in the kernel."""
    is_ragged: bool = False
    """A tensor says where a chain's stream ends, or one of its operands is gathered. Without matmuls: how many
    partial results there are to merge."""
    converted: tuple[str, ...] = ()
    """The streamed operands of a chain that are dequantized on chip."""
    stencil: str | None = None
    """The kernel's one reduction, if it slides over an image and is no matmul."""
    coarse: frozenset[str] = frozenset()
    """The stages of an epilogue that have one element for each run of columns, though the columns' label."""

    @property
    def rows(self) -> Label:
        return self.mmas[0].m

    @property
    def columns(self) -> Label:
        return (self.chained or self.mmas)[0].n

    @property
    def matmuls(self) -> tuple[Mma, ...]:
        return (*self.mmas, *self.short, *self.chained, *self.crossed)

    @property
    def sums_columns(self) -> bool:
        """Whether a matmul's epilogue reduces down its columns, so that a block walks over tiles of rows."""
        return bool(self.mmas) and self.stream == self.rows

    @cached_property
    def reductions(self) -> list[str]:
        """Those that threads do, of whole rows or columns."""
        sums = {name for x in self.matmuls for name in (x.name, x.result)} | self.coarse
        return [name for name in self.labels if self.op(name).combiner and name not in sums]

    @cached_property
    def gathered(self) -> list[str]:
        """The stages that only put the rows of an operand in order, as for a paged cache."""
        names = [y.buffer for x in self.matmuls for y in self.operands(x)]
        names += [source for name in self.converted for source in self.op(name).sources]
        copies = [
            op
            for op in map(self.program.operations.get, names)
            if op and not op.combiner and op.name not in self.labels
        ]
        return list({op.name: None for op in copies if isinstance(op.value, Load) and is_gathered(op.value)})

    @cached_property
    def gathers_second(self) -> bool:
        """Whether the rows of a ragged K are gathered for the second operand, and so anew for each tile of rows."""
        first = self.mmas[0]
        return has_ragged_k(self.op(first.name)) and self.operands(first)[1].buffer in self.gathered

    @cached_property
    def distances(self) -> set[int]:
        """How far the permutations within `blocks` move elements."""
        found: set[int] = set()
        for name, labels in self.labels.items():
            reads = [self.in_labels(name, x) for x in self.op(name).reads if x.buffer in self.labels]
            for label in self.blocks.keys() & labels:
                var, block = label_variable(label), np.arange(self.blocks[label])
                indices = (index for x in reads for index in x.children if index.variables == {var})
                found.update(n for index in indices for n in (evaluate(index, {var: block}) - block).tolist())
        return found

    def op(self, name: str) -> Operation:
        return self.program.operations[name]

    def spatial(self, name: str) -> tuple[Label, ...]:
        return self.labels[name][: len(self.op(name).spatial)]

    def reduced(self, name: str) -> tuple[Label, ...]:
        return self.labels[name][len(self.op(name).spatial) :]

    def wide(self, labels: Iterable[Label]) -> list[Label]:
        return [label for label in labels if self.extents[label] is not ONE]

    def inner(self, name: str) -> list[Label]:
        """A stage's labels that a block covers whole."""
        return [label for label in self.wide(self.labels[name]) if label not in self.grid]

    def size(self, *labels: Label) -> int:
        """At most; a symbolic extent is as large as can be."""
        return math.prod(self.extents[label].high for label in labels)

    def axis(self, name: str, label: Label) -> StageAxis:
        position = self.labels[name].index(label)
        return StageAxis(Stage(name), position, self.op(name).axes[position].var.name)

    @cached_property
    def regrouped(self) -> list[str]:
        """The stages of which a coarse one reads several columns for each element. Other threads may hold those."""
        readers = (self.op(name) for name in self.labels if name in self.coarse and not self.op(name).combiner)
        return list({x: None for op in readers for x in op.sources if x in self.labels and x not in self.coarse})

    def run_of(self, name: str, label: Label) -> int:
        """The indices of a label for each of the stage's."""
        is_coarse = name in self.coarse and label == self.spatial(name)[-1]
        return self.size(label) // self.op(name).spatial[-1].size.high if is_coarse else 1

    def in_labels(self, name: str, e: Expr) -> Expr:
        """An expression of a stage, such that it is the same in another that reads the same tile."""
        axes = zip(self.op(name).axes, self.labels[name], strict=True)
        return substitute(e, {x.var: ZERO if self.extents.get(y) is ONE else label_variable(y) for x, y in axes})

    def operands(self, mma: Mma) -> tuple[Load, Load]:
        if (key := (mma.name, mma.swapped)) not in self._operands:
            matmul = scaled_contraction(replace(self.op(mma.name), swapped=mma.swapped))
            assert matmul
            self._operands[key] = matmul.a, matmul.b
        return self._operands[key]

    @cached_property
    def _operands(self) -> dict[tuple[str, bool], tuple[Load, Load]]:
        return {}

    def scales(self, mma: Mma) -> list[str]:
        matmul = scaled_contraction(self.op(mma.name))
        return [scale.buffer for scale in matmul.scales] if matmul else []

    def bits(self, mma: Mma) -> int:
        """What an element of the first operand takes in shared memory."""
        return 8 if mma.instruction.kind and mma.instruction.kind.pads else BITS[self.operands(mma)[0].dtype]

    def spanning(self, name: str) -> dict[Load, list[Label]]:
        """The accesses with which a stage reads another element at each of its points, with the labels in their order.

        A sliding window is none, since neighbouring points read the same elements.
        """
        op, found = self.op(name), {}
        axes = {axis.var: label for axis, label in zip(op.axes, self.labels[name], strict=True) if axis.size is not ONE}
        points = math.prod(axis.size.high for axis in op.axes)
        for x in (x for x in loads(op.value) if not is_packed(x.dtype) and axes.keys() <= x.variables):
            is_window = any(overlaps(op, index) for index in x.indices)
            if not is_window and (loads(*x.indices) or points <= _REUSE * self.elements(x.buffer)):
                last = {var: d for d, index in enumerate(x.indices) for var in index.variables}
                found[x] = [axes[var] for var in sorted(axes, key=last.__getitem__)]
        return found

    def elements(self, name: str) -> int:
        return math.prod(extent.high for extent in self.program.by_name[name].shape)

    @cached_property
    def across(self) -> int:
        """The neighbours that a block takes together, where it reduces or stores across the rows of memory."""
        reads = [(x.dtype, labels) for name in self.reductions for x, labels in self.spanning(name).items() if labels]
        has_passes = any(self.inner(name) for name in self.results if name not in self.reductions)
        run = _SECTOR_BITS if has_passes and self.size(*self.grid) < _FEW_LINES else _LINE_BITS
        tensors = [(run, *max(reads, key=lambda read: self.size(*read[1])))] if reads else []
        tensors += [(_SECTOR_BITS, self.op(x).value.dtype, self.in_memory_order(x)) for x in self.results]
        deep = (x for x in tensors if x[2] and x[2][-1] in self.grid and not set(x[2]) <= set(self.grid))
        return next((min(bits // min(BITS[dtype], 64), self.size(labels[-1])) for bits, dtype, labels in deep), 1)

    def in_memory_order(self, name: str) -> list[Label]:
        """A result's labels, those of its last dimension last."""
        last = {var for index in self.op(name).written_at[-1:] for var in self.in_labels(name, index).variables}
        return sorted(self.wide(self.spatial(name)), key=lambda label: label_variable(label) in last)

    def with_stage(self, program: Program, name: str, labels: tuple[Label, ...]) -> Kernel:
        return replace(self, labels=self.labels | {name: labels}).within(program)

    def within(self, program: Program) -> Kernel:
        """The kernel in a later program, which may have lost some of its stages."""
        labels = {x: self.labels[x] for x in program.operations if x in self.labels}
        return replace(self, program=program, labels=labels)


@cache
def label_variable(label: Label) -> Var:
    return counter(str(label), "label", 2**31)
