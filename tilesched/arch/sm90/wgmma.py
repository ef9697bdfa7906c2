"""`wgmma`: warpgroups multiply tiles into an accumulator in their registers."""

import itertools
from dataclasses import replace
from functools import partial

from tilesched.arch.common.fragments import WARP_ROWS, accumulator, fragment_layouts, held_operand
from tilesched.arch.common.matrices import (
    F8,
    F16,
    I8,
    OPERAND_TYPES,
    SHORT_F8,
    SPARSE_F16,
    TF32,
    check_size,
    check_tiles,
    descriptor,
    matrices,
    needs_promotion,
    piece_at,
)
from tilesched.arch.common.metadata import PAIR, Metadata
from tilesched.arch.instruction import Instruction, Kind, Queue, Unfit
from tilesched.arch.site import Site, Storage
from tilesched.arch.sm90.boxes import COPIER
from tilesched.arch.target import WARPGROUP, WORKING_REGISTERS
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import FALSE, TRUE, ZERO, Call, Expr, Load, call, const, divides, linear, select
from tilesched.ir.lowered.layout import RegisterLayout
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import Pin, element
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.text import show

M, N_STEP, LARGEST_N = 64, 8, 256
_PANEL = 64  # columns; a piece of B may start at a multiple in any order and swizzle
_MOST_ACROSS = 2  # the register file holds no more accumulators of the largest N
_SELECTORS = 2  # PTX ISA, "Sparse matrix storage": a pair of each four lanes gives the metadata
_FENCE, _COMMIT = "wgmma.fence.sync.aligned", "wgmma.commit_group.sync.aligned"
_SWIZZLE_MODE = {0: 0, 128: 1, 64: 2, 32: 3}  # PTX ISA, "Matrix Descriptor Format"


def column_step(kind: Kind, columns: int) -> int:
    """PTX ISA, "Matrix Shape": beyond 32, the N of an integer MMA is a multiple of 16."""
    return 2 * N_STEP if kind.result == "int32" and columns > 32 else N_STEP


def _accepts(kind: Kind, op: Operation, program: Program) -> None:
    x = check_tiles(op, program, kind, "register", F8.elements)
    check_size(x.m, "M", M)
    check_size(x.n, "N", column_step(kind, x.sizes[1]), LARGEST_N * (1 if kind.sparse else _MOST_ACROSS))
    check_size(x.k, "K", 2 * PAIR if kind.sparse else x.step)


def _across(task: Task, storage: Storage, warps: int) -> int:
    """How many warpgroups split N. They do so if M is too small to split; otherwise this is 1."""
    x, groups = matrices(task), warps // WARPGROUP
    is_free = not x.sparsity and storage.memory(x.a.buffer) == "shared"
    return groups if is_free and groups and x.sizes[0] == M and x.sizes[1] % (groups * _PANEL) == 0 else 1


def _layouts(task: Task, storage: Storage, warps: int) -> tuple[RegisterLayout, dict[str, RegisterLayout]]:
    rows, across = matrices(task).m.size, _across(task, storage, warps)
    if warps % WARPGROUP or not divides(warps // WARPGROUP // across * M, rows):
        raise Unfit(
            f"each warpgroup of {WARPGROUP} warps takes a multiple of {M} rows, but {warps} warps share {show(rows)}."
        )
    return fragment_layouts(task, storage, warps, across)


class _Issuer:
    def __init__(self, kind: Kind, task: Task, site: Site) -> None:
        self.kind, self.task, self.site, self.x = kind, task, site, matrices(task)
        self.results, self.held = accumulator(task, site), held_operand(task, site)
        rows, columns, _ = self.x.sizes
        self.across = _across(task, site.storage, site.warps)
        self.rows, self.columns = range(0, rows, WARP_ROWS * site.warps // self.across), columns // self.across
        # ptxas limits an instruction's operands to the registers at launch, whatever `setmaxnreg` adds.
        most = min(2 * (site.launch_registers - WORKING_REGISTERS), LARGEST_N)
        pieces = [] if kind.sparse else [n for n in range(LARGEST_N, 0, -_PANEL) if self.columns % n == 0]
        self.width = next((n for n in (self.columns, *pieces) if n <= most), 0)
        if not self.width:
            raise Unfit(
                f"one instruction has room for {most} columns, in a block whose threads start with "
                f"{site.launch_registers} registers, and {self.columns} do not divide into such multiples of {_PANEL}. "
                "Use fewer columns, or fewer warps."
            )

    def described(self, operand: Load, outer: Axis, at: Expr, step: int, length: int) -> tuple[Expr, int]:
        k = self.x.k_of(operand)
        piece = piece_at(self.site, operand, outer, k, {outer.var: at, k.var: const(step)}, length)
        if not piece.transposed and 0 < piece.swizzle < (needed := length * BITS[operand.dtype] // 8):
            raise Unfit(f"it reads {needed} bytes of each row of {operand.buffer}. Use a swizzle that wide, or none.")
        mode = _SWIZZLE_MODE[piece.swizzle] << 62
        # ptxas adds to a whole descriptor with one instruction, and would take three to put one together.
        offset = max(linear(piece.start - self.site.read_at[operand.buffer])[1], 0) // 16
        first = descriptor(piece.start - offset * 16, piece.leading // 16, piece.stride, mode)
        moved = Call("add", (first, const(offset, "uint64")), "uint64") if offset else first
        return moved, int(piece.transposed)

    def sums(self, block: int, column: int, width: int) -> list[Load]:
        return self.results[(block * self.columns + column) // 2 :][: width // 2]

    def issue(self, step: int, block: int, column: int, *metadata: Expr | int) -> None:
        accumulates = TRUE if step else call("not", self.task.fresh)
        self.issue_into(self.sums(block, column, self.width), accumulates, step, block, column, *metadata)

    def issue_into(
        self, registers: list[Load], accumulates: Expr, step: int, block: int, column: int, *metadata: Expr | int
    ) -> None:
        """One `wgmma`: at `step` along A's K, for row block `block` of each warpgroup, starting at `column`."""
        x, site, spread, depth = self.x, self.site, 2 if self.kind.sparse else 1, self.x.sizes[2]
        down, right = (ZERO, site.warp // WARPGROUP) if self.across > 1 else (site.warp // WARPGROUP, ZERO)
        b_operand, b_order = self.described(x.b, x.n, right * self.columns + column, spread * step, spread * x.step)
        a_operands: list[Expr]
        if self.held:
            a_operands, orders = [*self.held[(block * depth + step) // x.step * 4 :][:4]], [b_order]
        else:
            a_operand, a_order = self.described(x.a, x.m, down * M + self.rows[block], step, x.step)
            a_operands, orders = [a_operand], [a_order, b_order]
        summed = "f32" if self.task.target.dtype == "float32" else "s32"
        shape = f"m{M}n{2 * len(registers)}k{spread * x.step}"
        types = f"{summed}.{OPERAND_TYPES[x.a.dtype]}.{OPERAND_TYPES[x.b.dtype]}"
        options = [1, 1] if summed == "f32" else []  # imm-scale-a and imm-scale-b
        if self.kind.transposes:
            options += orders
        opcode = f"wgmma.mma_async{'.sp' if self.kind.sparse else ''}.sync.aligned.{shape}.{types}"
        site.code.ptx(opcode, *registers, *a_operands, b_operand, *metadata, accumulates, *options)


def _emit(kind: Kind, task: Task, site: Site) -> None:
    issuer = _Issuer(kind, task, site)
    if kind.longest_sum and needs_promotion(kind, task):
        _emit_promoted(issuer, kind.longest_sum)
        return
    for step in range(0, issuer.x.sizes[2], issuer.x.step):
        for block in range(len(issuer.rows)):
            for column in range(0, issuer.columns, issuer.width):
                issuer.issue(step, block, column)
    site.code.ptx(_COMMIT)


def _emit_promoted(issuer: _Issuer, interval: int) -> None:
    """FP8 promotion. Each `interval` terms of K are summed in temporary registers, a panel of columns at a time;
    the threads then wait for that sum and add it to the float32 accumulator."""
    code, x, fresh = issuer.site.code, issuer.x, issuer.task.fresh
    depth, blocks, panels = x.sizes[2], range(len(issuer.rows)), range(0, issuer.columns, _PANEL)
    spare = code.array("part", "float32", min(issuer.columns, _PANEL) // 2)
    for start, block, column in itertools.product(range(0, depth, interval), blocks, panels):
        sums = issuer.sums(block, column, min(issuer.columns - column, _PANEL))
        part = [element(spare, n) for n in range(len(sums))]
        code.add(Pin(spare))
        code.ptx(_FENCE)
        for step in range(start, min(start + interval, depth), x.step):
            issuer.issue_into(part, TRUE if step > start else FALSE, step, block, column)
        code.ptx(_COMMIT)
        code.ptx(_QUEUE.wait, 0)
        code.add(Pin(spare))
        for total, addend in zip(sums, part, strict=True):
            code.assign(total, select(FALSE if start else fresh, addend, total + addend))


def _emit_sparse(kind: Kind, task: Task, site: Site) -> None:
    """Sparse `wgmma` reads its metadata register asynchronously. So the even and the odd K steps are a commit group
    each, and one group's registers are reloaded while the other keeps the tensor cores busy."""
    issuer, code = _Issuer(kind, task, site), site.code
    depth, span = issuer.x.sizes[2], 2 * _SELECTORS * PAIR
    loaded = {
        (block, start): Metadata(site, issuer.x, site.warp * WARP_ROWS + row, start, 2)
        for start in range(0, depth, span)
        for block, row in enumerate(issuer.rows)
    }
    for odd in range(2):
        code.ptx(_QUEUE.wait, 1)
        registers = {place: metadata.register(odd) for place, metadata in loaded.items()}
        for array in registers.values():
            code.add(Pin(array))
        code.ptx(_FENCE)
        for step in range(odd * PAIR, depth, 2 * PAIR):
            for block in range(len(issuer.rows)):
                positions = element(registers[block, step // span * span], 0)
                issuer.issue(step, block, 0, positions, step // (2 * PAIR) % _SELECTORS)
        code.ptx(_COMMIT)


_QUEUE = Queue("wgmma", "wgmma.wait_group.sync.aligned", _FENCE)
_SPARSE_QUEUE = replace(_QUEUE, name="wgmma sparse", groups=2)
_KINDS = {
    "wgmma": F16,
    "wgmma tf32": TF32,
    "wgmma f8": SHORT_F8,
    "wgmma f8 fast": F8,  # without promotion: chosen by name, or where the operator permits it
    "wgmma i8": I8,
    "wgmma sparse": SPARSE_F16,
}
WGMMA = tuple(
    Instruction(
        name,
        "wgmma",
        "warpgroup",
        partial(_emit_sparse if kind.sparse else _emit, kind),
        _SPARSE_QUEUE if kind.sparse else _QUEUE,
        partial(_accepts, kind),
        layouts=_layouts,
        kind=kind,
        fed_by=COPIER,
    )
    for name, kind in _KINDS.items()
)
