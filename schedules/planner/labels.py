"""Label the axes of a kernel's stages, so that axes which run over the same indices have the same label.

The row of a softmax then has one label in the maximum, the sum and the result.
"""

from collections.abc import Container, Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import ONE, ZERO, Expr, Load, as_int, counter, linear
from tilesched.ir.indexing import block_of
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.text import show

Label = int
AxisAt = tuple[str, int]
"""A stage's name, and the position of one of its axes."""
_ANY_AXIS = counter("#any", "axis", 2**31)
_RUNS = (8, 16, 32)  # of columns; a longer one is a tile of its own
_MANY = 4  # for fewer columns, `recompute` gives each a matmul of its own


class Unfusable(Exception):
    """Raised, with the reason, if some stages cannot be one kernel."""


@dataclass(frozen=True)
class Link:
    """How an index reads a dimension: along the reader's axis `position`, permuted within aligned blocks."""

    position: int
    block: int = 1


def pools(program: Program, op: Operation, accesses: Sequence[Load]) -> bool:
    """Whether a stage reduces each short run of the columns of what it reads, as a quantizer does for its scales."""
    if len(op.reduced) != 1 or not op.spatial or (run := as_int(op.reduced[0].size)) not in _RUNS or not accesses:
        return False
    column, width = op.spatial[-1].var * run + op.reduced[0].var, as_int(op.spatial[-1].size * run)
    ends = [(x.indices[-1:], tuple(map(as_int, program.by_name[x.buffer].shape[-1:]))) for x in accesses]
    return width is not None and width > run and all(end == ((column,), (width,)) for end in ends)


def regroups(program: Program, op: Operation, accesses: Sequence[Load]) -> bool:
    """Whether a narrower stage makes each element from many columns of a short run, as a 2:4 compression does."""
    if op.combiner or op.store or len(accesses) < _MANY or not op.axes or not (own := as_int(op.axes[-1].size)):
        return False
    last, width = op.axes[-1].var, as_int(program.by_name[accesses[0].buffer].shape[-1]) or 0
    if width % _RUNS[-1] or width not in (own * n for n in (2, 4, *_RUNS)):
        return False
    columns = np.arange(own)
    return all(
        as_int(program.by_name[x.buffer].shape[-1]) == width
        and x.indices[-1].variables == {last}
        and not loads(*x.indices)
        and (evaluate(x.indices[-1], {last: columns}) // _RUNS[-1] == columns * (width // own) // _RUNS[-1]).all()
        for x in accesses
    )


def _is_run(op: Operation, access: Load, extent: Expr, coarse: Container[str]) -> bool:
    """Whether the last axis of a stage runs along the last dimension of `access`, one of them in runs of the other."""
    if not op.spatial or (op.name in coarse) == (access.buffer in coarse):
        return False
    last = op.spatial[-1]
    return op.name in coarse or any(access.indices[-1] is last.var // n and last.size is extent * n for n in _RUNS)


def links(program: Program, op: Operation, access: Load, coarse: Container[str] = ()) -> list[Link | None] | None:
    """For each dimension, the axis that runs over all of it; None for one of a single element that none does.

    The result is None if tiles of `op` do not correspond to tiles of what it reads. The `coarse` stages have an element
    for each run of the others' columns, and the same label for both.
    """
    found: list[Link | None] = []
    for index, extent in zip(access.indices, program.by_name[access.buffer].shape, strict=True):
        link = None
        for n, axis in enumerate(op.axes):
            is_whole = (axis.start is ZERO and axis.size is extent) or (axis.reduced and loads(axis.size))
            if is_whole and index is axis.var:
                link = Link(n)
            elif is_whole and axis.var in index.variables and (block := block_of(index, axis.var, extent)):
                link = Link(n, block)
        if len(found) == len(access.indices) - 1 and _is_run(op, access, extent, coarse):
            link = Link(len(op.spatial) - 1)
        if link is None and (extent is not ONE or loads(index)):
            return None
        found.append(link)
    positions = [link.position for link in found if link]
    return found if len(set(positions)) == len(positions) else None


class Labelling:
    """A union-find over axes, in which no two axes of one stage are joined."""

    def __init__(self, program: Program, stages: Sequence[str], coarse: Container[str] = ()) -> None:
        self.program, self.ops, self.coarse = program, [program.operations[name] for name in stages], coarse
        self.classes: dict[AxisAt, list[AxisAt]] = {
            (op.name, n): [(op.name, n)] for op in self.ops for n in range(len(op.axes))
        }
        self.permuted: dict[AxisAt, int] = {}
        for op in self.ops:
            for access in (x for x in op.reads if x.buffer in stages):
                self._follow(op, access)

    def _follow(self, op: Operation, access: Load) -> None:
        if (found := links(self.program, op, access, self.coarse)) is None:
            raise Unfusable(f"{op.name} reads {show(access)}, which tiles of {access.buffer} cannot serve")
        for d, link in enumerate(found):
            if link and link.block > 1:
                self.permuted[access.buffer, d] = max(link.block, self.permuted.get((access.buffer, d), 1))
            is_joined = link is None or self.join((op.name, link.position), (access.buffer, d))
            if not is_joined and self.program.by_name[access.buffer].shape[d] is not ONE:
                raise Unfusable(f"{op.name} and other stages read {access.buffer} in different arrangements")

    def join(self, a: AxisAt, b: AxisAt) -> bool:
        ours, theirs = self.classes[a], self.classes[b]
        if ours is not theirs and {stage for stage, _ in ours}.isdisjoint(stage for stage, _ in theirs):
            ours += theirs
            self.classes.update(dict.fromkeys(theirs, ours))
        return self.classes[a] is self.classes[b]

    def join_if_equal(self, a: AxisAt, b: AxisAt) -> None:
        first, second = (self.program.operations[stage].axes[n] for stage, n in (a, b))
        if first.size is second.size:
            self.join(a, b)

    def join_by_inputs(self, stages: Iterable[str]) -> None:
        """Join the axes with which these stages step alike through a tensor in memory."""
        users: dict[object, list[AxisAt]] = {}
        own = {op.name for op in self.ops}
        for op in map(self.program.operations.__getitem__, stages):
            for access in sorted((x for x in op.reads if x.buffer not in own), key=lambda x: -len(x.variables)):
                for key, position in steps_through(op, access):
                    users.setdefault((access.buffer, key), []).append((op.name, position))
        for axes in users.values():
            for a, b in combinations(axes, 2):
                self.join(a, b)

    def result(self) -> tuple[dict[str, tuple[Label, ...]], dict[Label, Expr], dict[Label, int]]:
        """Each stage's labels, each label's extent, and the blocks within which some are permuted."""
        numbers: dict[int, Label] = {}
        extents: dict[Label, Expr] = {}
        labels = {}
        for op in self.ops:
            labels[op.name] = tuple(
                numbers.setdefault(id(self.classes[op.name, n]), len(numbers)) for n in range(len(op.axes))
            )
            extents = dict(zip(labels[op.name], (axis.size for axis in op.axes), strict=True)) | extents
        blocks: dict[Label, int] = {}
        for (stage, d), block in self.permuted.items():
            blocks[labels[stage][d]] = max(block, blocks.get(labels[stage][d], 1))
        return labels, extents, blocks


def steps_through(op: Operation, access: Load) -> Iterator[tuple[object, int]]:
    """For each term of an index that is a function of one axis: what it is for any such axis, and its position."""
    for d, index in enumerate(access.indices):
        for term, stride in linear(index)[0].items():
            for n, axis in enumerate(op.axes):
                if term.variables == {axis.var} and not loads(term):
                    yield (d, stride, axis.size, substitute(term, {axis.var: _ANY_AXIS})), n
