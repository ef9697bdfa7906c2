"""What the policies for matmuls share: the tile sizes that are worth trying, and a kernel's footprint at each."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

from tilesched.arch.feeding import ends_within_rows
from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import dependents
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import Call, Expr, divides
from tilesched.ir.indexing import divisors_of
from tilesched.ir.ranges import has_ragged_k
from tilesched.ir.rewrite import loads, walk
from tilesched.schedule.handles import Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.terms import MOST_TERMS
from tilesched.schedules.planner.chains.operands import chain_vectors, scale_copies, shared_with
from tilesched.schedules.planner.chains.packing import FEW_ROWS
from tilesched.schedules.planner.emit import Nest, Tiling, emit_loops
from tilesched.schedules.planner.groups import is_packed, spare_tiles
from tilesched.schedules.planner.kernel import WIDEST_ROW, Kernel, Mma, label_variable
from tilesched.schedules.planner.matmuls import term_pairs
from tilesched.schedules.planner.operands import run_length, tiles_of

MOST_STAGES = 12
ROW_VALUES = 6 * 4  # bytes for each row, in which one role tells another of rescale factors and totals
_GROWTHS = (256, 7, 1.75)
"""How far terms may grow before their sums are rescaled. Weights that are scaled up for e4m3 have less room."""
WIDEST_ONLINE = 1024
"""A chain with row reductions would otherwise send all its scores through memory, so it is fused when wider too."""
_VECTOR_BYTES = 6
SCALE_STAGES, _SCALE_BYTES = 4, 8  # of a dequantized key, in each of two stages
_FEWEST_BUSY = 4  # one SM in so many
_TILE_OVERHEAD = 64  # what one more tile of a row costs, in columns
_PANEL = 64  # columns in the widest swizzle
_REGROUPED_RUN, _REGROUPED_ROW = 32, 512  # columns and bytes
_ROW_SCRATCH, _COLUMN_SCRATCH = 2048, 12 * 4

# Kernels with a mainloop


def check_fragments(kernel: Kernel) -> None:
    """In `mma.sync` and `wgmma` fragments, a thread holds two neighbouring columns of every 8."""
    if kernel.blocks.get(kernel.columns, 1) > 2 and any(distance % 8 for distance in kernel.distances):
        raise ScheduleError("the epilogue mixes columns that different threads hold.")


def widths(kernel: Kernel, options: list[int]) -> list[int]:
    """Those tile widths that suit the epilogue, and in which each of a thread's columns has a known block scale."""
    n, first = kernel.columns, kernel.mmas[0]
    if n not in (*kernel.grid, kernel.stream):  # the epilogue needs whole rows
        options = [c for c in options if c == kernel.size(n)]
    run = max((kernel.run_of(name, n) for name in kernel.coarse), default=kernel.blocks.get(n, 1))
    if kernel.regrouped:  # whole tiles of these lie in shared memory
        bits = sum(BITS[kernel.program.by_name[name].dtype] for name in kernel.regrouped)
        room = _REGROUPED_ROW // (2 if first.instruction.feature == "mma.sync" else 1)  # such GPUs have less
        run, options = _REGROUPED_RUN, [c for c in options if c * bits <= 8 * room]
    if not (options := [c for c in options if c % run == 0]):
        raise ScheduleError(f"no tile holds the {run if run > 1 else kernel.size(n)} columns the epilogue mixes.")
    op = kernel.op(first.result)
    divisors = divisors_of(op, op.axes[kernel.axis(op.name, n).position].var) if first.total else []
    return [c for c in options if all(c % block == 0 or block % c == 0 for block in divisors)] or options


def best_fit_first(s: Schedule, kernel: Kernel, rows: int, widths: list[int]) -> list[int]:
    """The search judges a tile's rows by their first width, so that should waste the least, in padding and in waves.

    Where wide tiles leave most SMs idle, split-K may fill them, so only the padding counts.
    """
    m, n = (kernel.size(x) if x in kernel.grid else 1 for x in (kernel.rows, kernel.columns))
    others = kernel.size(*(x for x in kernel.grid if x not in (kernel.rows, kernel.columns)))
    down, sms = others * math.ceil(m / rows), s.target.device.sms
    is_large = down * math.ceil(n / max(widths, default=1)) > sms / _FEWEST_BUSY

    def cost(width: int) -> int:
        across = math.ceil(n / width)
        return (math.ceil(down * across / sms) if is_large else across) * (width + _TILE_OVERHEAD)

    return sorted(widths, key=cost)


def can_step(kernel: Kernel, mmas: tuple[Mma, ...], step: int) -> bool:
    """Whether copies can pad the last step along K with zeros, or need not."""
    sums = ((x, axis) for x in mmas for axis in kernel.op(x.name).reduced[-1:] if not divides(step, axis.size))
    return not any(
        ends_within_rows(y, axis) for x, axis in sums for y in kernel.operands(x) if y.buffer not in kernel.labels
    )


def depths(kernel: Kernel, row_bytes: tuple[int, ...]) -> list[int]:
    """The steps along K whose rows take so many bytes, without those that would be mostly padding."""
    bits, run = kernel.bits(kernel.mmas[0]), run_length(kernel)
    k, least = -(-kernel.size(kernel.mmas[0].k) // run) * run, 256 // bits
    options = (d for width in row_bytes if can_step(kernel, kernel.mmas, d := width * 8 // bits))
    return [d for d in options if d < 2 * k and (d > least or k < 2 * least) and d % run == 0] or [max(least, run)]


def swizzles(kernel: Kernel, depth: int) -> list[int]:
    """Only the widest lets a copy stop at any row, as it must where K ends before a step does, within its tensor."""
    sums = [(x, k) for x in kernel.mmas for k in kernel.op(x.name).reduced[-1:] if not divides(depth, k.size)]
    stops = any(
        k.var in e.variables and e is not k.var for x, k in sums for y in kernel.operands(x) for e in y.indices[:-1]
    )
    stops |= has_ragged_k(kernel.op(kernel.mmas[0].name))
    return [128] if stops else [width for width in (128, 64, 32) if width * 8 <= depth * kernel.bits(kernel.mmas[0])]


def step_bytes(kernel: Kernel, rows: int, columns: int) -> int:
    """The shared memory that the operands take for each index of K."""
    firsts, seconds = (len(tiles_of(kernel, kernel.mmas, side)) for side in (0, 1))
    terms = MOST_TERMS if kernel.mmas[0].total and term_pairs(kernel.op(kernel.mmas[0].name)) > 1 else 1
    seconds *= 2 if (kind := kernel.mmas[0].instruction.kind) and kind.sparse else 1
    return (rows * firsts + columns * seconds) * terms * kernel.bits(kernel.mmas[0]) // 8


def scratch_bytes(kernel: Kernel, columns: int) -> int:
    """The shared memory through which warps combine an epilogue's reductions."""
    across_warps = _COLUMN_SCRATCH * columns if kernel.sums_columns else 0
    return len(kernel.reductions) * (_ROW_SCRATCH + across_warps)


def clusters(
    s: Schedule, kernel: Kernel, rows: int, columns: int, shapes: list[tuple[int, int]]
) -> list[tuple[int, int]]:
    """Those in which every block has work. Any whose padding takes a wave more than the others come last."""
    m, n = (max(kernel.size(x), 1) if x in kernel.grid else 1 for x in (kernel.rows, kernel.columns))
    spare = spare_tiles(s, Stage(kernel.mmas[0].name))
    if kernel.gathers_second:  # only the first operand can be multicast
        shapes = sorted(shapes, key=lambda shape: (shape[0] > 1, shape[1] == 1))

    def waves(shape: tuple[int, int]) -> int:
        padded = math.prod(shape) * (math.ceil(m / rows / shape[0]) + spare) * math.ceil(n / columns / shape[1])
        return math.ceil(padded / s.target.device.sms)

    return sorted(((x, y) for x, y in shapes if (x - 1) * rows < m and (y - 1) * columns < n), key=waves)


def tile_mainloop(
    s: Schedule, kernel: Kernel, rows: int, columns: int, cluster: tuple[int, int] = (1, 1), pair: bool = False
) -> Nest:
    labels = kernel.rows, kernel.columns
    sizes, ranks = (dict(zip(labels, values, strict=True)) for values in ((rows, columns), cluster))
    return emit_loops(s, kernel, Tiling(sizes, ranks, pair))


# Chains


def padded(width: int) -> int:
    """The bytes of a row of 16-bit elements in whole swizzles."""
    return 64 if width <= 32 else -(-width // 64) * 128


@dataclass(frozen=True)
class Footprint:
    """What a block of a chain holds, if it takes `columns` of each chained matmul."""

    kernel: Kernel
    columns: int
    in_order: bool = False
    """No matmul of several scores is delayed, so tiles can be shared, and operands can take the scores' registers."""

    @classmethod
    def of(cls, kernel: Kernel, most: int, multiple: int) -> "Footprint":
        widest, n = WIDEST_ONLINE if kernel.reductions else WIDEST_ROW, kernel.size(kernel.columns)
        if not all(0 < size <= widest for size in (n, *(kernel.size(x.k) for x in kernel.mmas))) or n % 8:
            raise ScheduleError(f"a block holds at most {widest} columns of a chain's operands, in multiples of 8.")
        if any(kernel.size(x.n) != n for x in kernel.chained) or (n > most and kernel.columns not in kernel.grid):
            raise ScheduleError("the results of a chain must have the same columns.")
        blocks = -(-n // most)  # each makes the scores for itself
        multiple = _PANEL if blocks > 1 else multiple
        return cls(kernel, -(-n // (blocks * multiple)) * multiple)

    @cached_property
    def extents(self) -> tuple[int, int, int, int]:
        """The result's rows and columns, the stream's length, and the longest K of the scores."""
        kernel = self.kernel
        length = kernel.op(kernel.chained[0].name).reduced[-1].size.high
        return kernel.size(kernel.rows), kernel.size(kernel.columns), length, max(kernel.size(x.k) for x in kernel.mmas)

    @cached_property
    def shared(self) -> list[Mma]:
        """The chained matmuls that read the scores' streamed tile, which then stays longer than either of two would.

        That pays where memory or room is short.
        """
        m, n, _, depth = self.extents
        is_short = self.in_order or m <= FEW_ROWS or max(n, depth) > WIDEST_ROW or len(self.kernel.matmuls) > 3
        partners = ((x, shared_with(self.kernel, x)) for x in self.kernel.chained)
        return [x for x, y in partners if is_short and y and n + -n % self.columns <= self.kernel.size(y.k)]

    @property
    def has_terms(self) -> bool:
        """Whether an operand is split into terms, so that a chained matmul is a loop of instructions."""
        return any(len(self.kernel.reduced(x.name)) > 1 for x in self.kernel.chained)

    @cached_property
    def is_packed(self) -> bool:
        return self.kernel.is_ragged and is_packed(self.kernel.op(self.kernel.chained[0].name), self.kernel.program)

    @property
    def is_fp8(self) -> bool:
        return self.kernel.bits(self.kernel.mmas[0]) == 8

    def _bytes(self, width: int) -> int:
        return max(padded(-(-width // 2) if self.is_fp8 else width), 128 if self.kernel.is_ragged else 0)

    def row_bytes(self, side: int = 0) -> int:
        """What a tile holds in shared memory for each of its rows."""
        return sum(
            self._bytes(self.kernel.size(x.k)) for x, *_ in tiles_of(self.kernel, self.kernel.mmas, side).values()
        )

    def key_bytes(self) -> int:
        """What a step streams for each of its indices."""
        kernel, total = self.kernel, self.row_bytes(1)
        for x, *_ in tiles_of(kernel, tuple(x for x in kernel.chained if x not in self.shared), 1).values():
            terms = (axis for axis in kernel.op(x.name).reduced[:-1] if axis.var in kernel.operands(x)[1].variables)
            total += self._bytes(self.columns) * math.prod(axis.size.high for axis in terms)
        rows = (-(-kernel.op(name).axes[-1].size.high // 128) * 128 for name in kernel.converted)
        return total + sum(row + _SCALE_BYTES for row in rows)

    @cached_property
    def vector_bytes(self) -> int:
        """The same for vectors, with room to align them."""
        return _VECTOR_BYTES * sum(self.kernel.stream in labels for labels in chain_vectors(self.kernel).values())

    @property
    def copies_vectors(self) -> bool:
        """Whether the producer's threads copy those, since a packed sequence starts at any element."""
        return self.kernel.is_ragged and self.vector_bytes > 0

    def is_worthwhile(self, step: int, is_crowded: bool = False) -> bool:
        """Wide operands, or many, leave room only for short steps."""
        kernel, (_, n, length, depth) = self.kernel, self.extents
        is_crowded |= max(n, depth) > WIDEST_ROW or len(kernel.matmuls) > 2 or not can_step(kernel, kernel.chained, 64)
        is_long = step >= 64 or length < 64 or is_crowded
        return (
            is_long and step - (64 if self.is_fp8 else 16) < max(length, 1) and can_step(kernel, kernel.chained, step)
        )

    def registers(self, step: int) -> int:
        """For 16 rows, a thread holds half a register for each column of a matmul, and a quarter for each operand's."""
        kernel = self.kernel
        operands = 0 if self.in_order else len({kernel.operands(x)[0].buffer for x in kernel.chained})
        held = step * operands // (8 if self.is_fp8 else 4)
        is_bounded = self.column_bounds > 1 or self.copies_vectors
        held += step // 4 if step > _PANEL and is_bounded else 0  # a short step may spill, to stay fused
        return len(kernel.chained) * self.columns // 2 + step * len(kernel.mmas) // 2 + held

    @cached_property
    def column_bounds(self) -> int:
        """The tensors from which the masks read a number for each column, as dK's do if each query has bounds."""
        kernel, stream = self.kernel, label_variable(self.kernel.chained[0].k)
        reads = ((name, x) for name in kernel.labels for x in kernel.op(name).reads if x in loads(*masks(kernel)))
        return len({x.buffer for name, x in reads if kernel.in_labels(name, x).variables == {stream}})

    def tile(self, s: Schedule, rows: int, step: int, blocks: int = 1, pair: bool = False) -> Nest:
        kernel = self.kernel
        if self.columns >= kernel.size(kernel.columns):
            kernel = replace(kernel, grid=tuple(x for x in kernel.grid if x != kernel.columns))
        sizes = {kernel.rows: rows, kernel.chained[0].k: step} | {x.n: self.columns for x in kernel.chained}
        return emit_loops(s, kernel, Tiling(sizes, {kernel.rows: blocks}, pair))

    def most_stages(self, s: Schedule, streams: list[Stage], room: int) -> int:
        """Of streams that have two, in so many more bytes. Few rows only wait for memory, and gain from more."""
        return min(2 + max(room, 0) * 2 // s.shared_bytes(streams), 8 if self.extents[0] <= FEW_ROWS else 4)


def specialize_converters(s: Schedule, kernel: Kernel, warpgroups: int, registers: int, loader: int | None) -> None:
    """Share out among so many warpgroups the operands that are dequantized.

    Single warps beside the producer's, with its `loader` registers, fetch their scales some steps ahead.
    """
    for n, name in enumerate(kernel.converted):
        s.specialize(name, f"converter {n % warpgroups}", 4, registers)
        if copies := scale_copies(s, name):
            s.specialize(copies, f"scale loader {n % 2}", 1, loader)


def with_scale_copies(s: Schedule, kernel: Kernel, stages: int = 1) -> list[str]:
    """The operands that are dequantized, and the copies of their scales, which get so many stages."""
    copies = [x for name in kernel.converted for x in scale_copies(s, name)]
    if copies and stages > 1:
        s.pipeline(copies, stages)
    return [*kernel.converted, *copies]


def masks(kernel: Kernel) -> list[Expr]:
    """A mask gives neighbouring blocks different steps, so that only a pair can share what they stream."""
    values = [kernel.op(name).value for name, labels in kernel.labels.items() if kernel.stream in labels]
    return [e.args[0] for e in walk(*values) if isinstance(e, Call) and e.op == "select"]


def is_online(s: Schedule, kernel: Kernel) -> bool:
    return any(s.program.operations[x.name].rescale for x in kernel.chained)


def relax(s: Schedule, kernel: Kernel) -> None:
    """Rescale lazily: most steps then leave the chained matmuls' results as they are."""
    maxima = [name for name in kernel.reductions if kernel.op(name).combiner == "max"]
    for growth in _GROWTHS:
        with suppress(ScheduleError):  # its terms have no room to grow
            return s.relax_maximum(maxima[0], growth)


def epilogue_of(s: Schedule, kernel: Kernel) -> list[str]:
    """The stages that read a chained matmul's result, or follow from those that do."""
    return [x for x in dependents(s.program, [x.name for x in kernel.chained]) if x in kernel.labels]


def passed_on(s: Schedule, kernel: Kernel) -> list[Stage]:
    """What the role of the chained matmuls' results needs of the rows' state comes through shared memory."""
    readers = [*(x.name for x in kernel.chained), *epilogue_of(s, kernel)]
    return [
        s.cache_read(name, "shared", reader)
        for reader in readers
        for name in s.program.operations[reader].sources
        if s.program.by_name[name].memory == "register" and name not in readers
    ]
