"""Register layouts (which thread and register hold an element) and shared-memory layouts (at which byte)."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.ir.dtypes import BITS
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import ZERO, Expr, Var, all_of, call, const, counter, less, weighted_sum
from tilesched.ir.program import Buffer
from tilesched.ir.rewrite import substitute

WARP_SIZE = 32
LANE = counter("lane", "thread", WARP_SIZE)
SWIZZLES = (0, 32, 64, 128)
ATOM_ROWS = 8  # a swizzle repeats after this many rows, and the tensor cores read rows in such groups
_LINE = 128
_UNIT = 16  # the bytes that a swizzle keeps together
_LANES_PER_LINE = _LINE // _UNIT

Offset = tuple[int, ...]
Placement = tuple[tuple[int | None, int], ...]
"""How an operation indexes a buffer: for each dimension, the axis (if any) and a constant added to it."""


def warp_index(warps: int) -> Var:
    """The warp's number within its role."""
    return counter("warp", "thread", warps)


@dataclass(frozen=True)
class RegisterLayout:
    """Register `r` of a thread holds the element at `thread + registers[r]`. Elements may be replicated."""

    warps: int
    thread: tuple[Expr, ...]
    registers: tuple[Offset, ...]

    @cached_property
    def positions(self) -> NDArray[Any]:
        """`thread` as numbers, indexed by dimension, warp and lane."""
        values = {warp_index(self.warps): np.arange(self.warps)[:, None], LANE: np.arange(WARP_SIZE)}
        shape = (self.warps, WARP_SIZE)
        return np.array([np.broadcast_to(evaluate(e, values), shape) for e in self.thread]).reshape(-1, *shape)

    def _placed(self, placement: Placement) -> tuple[tuple[Expr, ...], list[Offset]]:
        thread = tuple(ZERO if axis is None else self.thread[axis] for axis, _ in placement)
        return thread, [
            tuple(shift + (0 if axis is None else r[axis]) for axis, shift in placement) for r in self.registers
        ]

    def of_buffer(self, placement: Placement) -> RegisterLayout:
        """The layout a buffer needs so that an operation with this layout can access it by `placement`."""
        thread, offsets = self._placed(placement)
        return RegisterLayout(self.warps, thread, tuple(dict.fromkeys(offsets)))

    def of_operation(self, placement: Placement, sizes: Sequence[int]) -> RegisterLayout:
        """The layout of an operation on axes of `sizes` that accesses a buffer with this layout by `placement`."""
        found = {axis: (d, shift) for d, (axis, shift) in enumerate(placement) if axis is not None}
        thread = tuple(self.thread[found[a][0]] if a in found else ZERO for a in range(len(sizes)))
        windows = [(shift, 1 if axis is None else sizes[axis]) for axis, shift in placement]
        inside = [
            r
            for r in self.registers
            if all(
                at - e.high <= x < at + size - e.low for x, e, (at, size) in zip(r, self.thread, windows, strict=True)
            )
        ]
        offsets = [tuple(r[found[a][0]] - found[a][1] if a in found else 0 for a in range(len(sizes))) for r in inside]
        return RegisterLayout(self.warps, thread, tuple(offsets))

    def locate(self, placement: Placement, held: RegisterLayout) -> list[int] | None:
        """For each register of this operation, the register of a buffer that it accesses; None if not thread-local."""
        thread, offsets = self._placed(placement)
        numbers = {offset: n for n, offset in enumerate(held.registers)}
        if thread != held.thread or any(offset not in numbers for offset in offsets):
            return None
        return [numbers[offset] for offset in offsets]

    def butterfly(self, reduced: Sequence[int]) -> list[int] | None:
        """The XOR distances of the butterfly shuffles that reduce `reduced` within a warp; None if none can."""
        along = self.positions[list(reduced)]
        others = np.delete(self.positions, list(reduced), axis=0)
        distances = []
        for distance in (1, 2, 4, 8, 16):
            partner = np.arange(WARP_SIZE) ^ distance
            if (along != along[..., partner]).any():
                if (others != others[..., partner]).any():
                    return None
                distances.append(distance)
        return distances

    def warp_part(self, reduced: Sequence[int]) -> Expr:
        """The index of a warp's partial result in a reduction over `reduced`; zero if no reduction crosses warps."""
        part: Expr = ZERO
        for d in reduced:
            if step := math.gcd(*(self.positions[d, :, 0] - self.positions[d, 0, 0]).tolist()):
                digit = substitute(self.thread[d], {LANE: ZERO}) // step
                part = part * (digit.high + 1) + digit
        return part

    def first_holder(self, dimensions: Sequence[int]) -> Expr:
        """True in one of each set of threads that hold the same indices along `dimensions`."""
        positions, conditions = self.positions[list(dimensions)], []
        for index, line in ((LANE, positions[:, 0, :]), (warp_index(self.warps), positions[:, :, 0])):
            firsts = {tuple(column): n for n, column in reversed(list(enumerate(line.T)))}
            if len(firsts) < line.shape[1]:
                mask = const(sum(1 << n for n in firsts.values()))
                conditions.append(less(0, call("shr", mask, index) % 2))
        return all_of(conditions)


def spread_layout(shape: Sequence[int], warps: int, threads: Sequence[int], runs: Sequence[int]) -> RegisterLayout:
    """Cyclic layout: `threads[d]` threads along dimension `d` each take `runs[d]` elements. The last is fastest."""
    number = warp_index(warps) * WARP_SIZE + LANE
    thread = tuple(number // math.prod(threads[d + 1 :]) % threads[d] * runs[d] for d in range(len(shape)))
    steps = (range(0, size, count * run) for size, count, run in zip(shape, threads, runs, strict=True))
    block = list(itertools.product(*map(range, runs)))
    registers = (
        tuple(map(sum, zip(corner, inner, strict=True))) for corner in itertools.product(*steps) for inner in block
    )
    return RegisterLayout(warps, thread, tuple(registers))


def coalesced_layout(shape: Sequence[int], warps: int) -> RegisterLayout:
    """Neighbouring threads hold neighbouring elements. Where the tile runs out, threads lie beyond its edge."""
    threads, left = [1] * len(shape), warps * WARP_SIZE
    wide = [d for d, size in enumerate(shape) if size > 1]
    while wide and left > 1:
        prime = next(n for n in range(2, left + 1) if left % n == 0)
        threads[next((d for d in reversed(wide) if threads[d] < shape[d]), wide[0])] *= prime
        left //= prime
    return spread_layout(shape, warps, threads, [1] * len(shape))


def vector_layout(
    shape: Sequence[int], warps: int, runs: Sequence[int], reduced: Collection[int] = ()
) -> RegisterLayout:
    """Each thread holds vectors of shape `runs`, and adjacent threads hold adjacent vectors.

    Prefers coalesced accesses, then the fewest registers, then the fewest threads along `reduced` dimensions.
    """
    counts, total = [-(-size // run) for size, run in zip(shape, runs, strict=True)], warps * WARP_SIZE
    wide = [d for d, size in enumerate(shape) if size > 1]
    if not wide:
        return coalesced_layout(shape, warps)

    def thread_counts(d: int, taken: int) -> Iterator[tuple[int, ...]]:
        """Candidate thread counts for the dimensions up to `d` that do not split a warp unevenly."""
        if d == wide[0]:
            yield (*[1] * d, total // taken)
            return
        for end in range(taken, total + 1, taken) if d in wide else [taken]:
            if total % end == 0 and math.gcd(end, WARP_SIZE) in (end, WARP_SIZE):
                yield from ((*outer, end // taken) for outer in thread_counts(d - 1, end))

    def cost(threads: tuple[int, ...]) -> tuple[int, ...]:
        last = wide[-1]
        scattered = threads[last] < min(counts[last], _LANES_PER_LINE if runs[last] > 1 else WARP_SIZE)
        steps = math.prod(-(-count // n) for count, n in zip(counts, threads, strict=True))
        return scattered, steps, math.prod(threads[d] for d in reduced), *(-n for n in reversed(threads))

    return spread_layout(shape, warps, min(thread_counts(len(shape) - 1, 1), key=cost), runs)


@dataclass(frozen=True)
class RowOrder:
    """A thread's two rows of an MMA's fragments: `first`, and the one `distance` after it."""

    first: Expr
    distance: int


def fragment_layout(
    shape: Sequence[int],
    warps: int,
    rows: int,
    columns: int,
    across: int = 1,
    run: int = 2,
    order: RowOrder | None = None,
) -> RegisterLayout:
    """Tensor-core fragments over two dimensions (PTX ISA, "Register Fragments"): 16 rows to a warp,
    in which a thread has `run` neighbouring columns of every `4 * run`, in two rows 8 apart, or in those of `order`.

    The warps form `across` groups along N, each with all the rows and a slice of the columns."""
    down, width = warps // across, shape[columns] // across
    thread = [ZERO if d not in (rows, columns) else LANE % 4 * run for d in range(len(shape))]
    order = order or RowOrder(warp_index(warps) % down * 16 + LANE // 4, 8)
    thread[rows] = order.first
    thread[columns] += warp_index(warps) // down * width
    outer = [range(1 if d in (rows, columns) else size) for d, size in enumerate(shape)]
    steps = range(0, shape[rows], 16 * down), range(0, width, 4 * run), (0, order.distance), range(run)
    registers = []
    for *offset, row, column, down, right in itertools.product(*outer, *steps):
        offset[rows], offset[columns] = row + down, column + right
        registers.append(tuple(offset))
    return RegisterLayout(warps, tuple(thread), tuple(registers))


def row_layout(shape: Sequence[int], warps: int, rows: int) -> RegisterLayout:
    """Each thread holds whole rows, as `tcgen05.ld` delivers them from TMEM."""
    thread = [warp_index(warps) * WARP_SIZE + LANE if d == rows else ZERO for d in range(len(shape))]
    steps = (range(0, size, warps * WARP_SIZE if d == rows else 1) for d, size in enumerate(shape))
    return RegisterLayout(warps, tuple(thread), tuple(itertools.product(*steps)))


@dataclass(frozen=True)
class SharedLayout:
    """The layout that TMA writes and the tensor cores read (PTX ISA, "Shared Memory Matrix Layout").

    The last dimension is cut into *panels* as wide as the swizzle, 16 bytes for none. A panel holds all
    rows one after another, the 16-byte units of each row permuted by the row's number.
    """

    shape: tuple[int, ...]
    bits: int
    swizzle: int

    @classmethod
    def of(cls, buffer: Buffer, shape: Sequence[int]) -> SharedLayout:
        bits, shape = BITS[buffer.dtype], tuple(shape) or (1,)
        widest = max(width for width in SWIZZLES if not width or shape[-1] * bits % (8 * width) == 0)
        in_lines = widest == _LINE or (buffer.swizzle == 0 and shape[-1] * bits > 8 * _LINE)
        if math.prod(shape[:-1]) == 1 and in_lines and not buffer.swizzle:
            return VectorLayout(shape, bits, 0)
        if shape[-1] == 1 and bits >= 8 and not buffer.swizzle:
            return ColumnLayout(shape, bits, 0)
        return cls(shape, bits, widest if buffer.swizzle is None or bits > 8 * _UNIT else buffer.swizzle)

    @property
    def run(self) -> int:
        """How many bytes of a row are guaranteed to be contiguous."""
        return _UNIT

    @property
    def pitch(self) -> int:
        """Bytes from one row of a panel to the next."""
        return self.swizzle or _UNIT

    @property
    def panel_columns(self) -> int:
        return self.pitch * 8 // self.bits

    @property
    def panel_bytes(self) -> int:
        return -(-math.prod(self.shape[:-1]) // ATOM_ROWS) * ATOM_ROWS * self.pitch

    @property
    def alignment(self) -> int:
        return ATOM_ROWS * self.pitch

    @property
    def bytes(self) -> int:
        return -(-self.shape[-1] // self.panel_columns) * self.panel_bytes

    def row(self, indices: Sequence[Expr]) -> Expr:
        return weighted_sum((index, math.prod(self.shape[d + 1 : -1])) for d, index in enumerate(indices[:-1]))

    def offset(self, indices: Sequence[Expr], swizzled: bool = True) -> Expr:
        """The byte offset of an element. Hardware that applies the swizzle itself takes the unswizzled one."""
        row, column = self.row(indices), (indices[-1] if indices else ZERO) * self.bits // 8
        unit = column % self.pitch // _UNIT
        if swizzled:
            unit = call("bitxor", unit, row * self.pitch // 128 % (self.pitch // _UNIT))
        return column // self.pitch * self.panel_bytes + row * self.pitch + unit * _UNIT + column % _UNIT


class VectorLayout(SharedLayout):
    """A single row, which needs neither a swizzle nor padding to an 8-row atom."""

    @property
    def pitch(self) -> int:
        return _LINE

    @property
    def panel_bytes(self) -> int:
        return _LINE

    @property
    def alignment(self) -> int:
        return _LINE


class ColumnLayout(SharedLayout):
    """A single column, stored contiguously."""

    @property
    def pitch(self) -> int:
        return self.bits // 8

    def offset(self, indices: Sequence[Expr], swizzled: bool = True) -> Expr:
        return self.row(indices) * self.pitch
