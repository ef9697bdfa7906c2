"""`wgmma`: warpgroups multiply tiles into an accumulator in their registers."""

from dataclasses import replace
from functools import partial

from tilesched.arch.common.fragments import WARP_ROWS, accumulator, fragment_layouts, held_operand
from tilesched.arch.common.matrices import F8, F16, I8, TF32, check_size, check_tiles, descriptor, matrices, piece_at
from tilesched.arch.common.numbers import PTX_TYPES
from tilesched.arch.instruction import Instruction, Kind, Queue, Unfit
from tilesched.arch.site import Site, Storage
from tilesched.arch.target import WARPGROUP, WORKING_REGISTERS
from tilesched.ir.expr import TRUE, ZERO, Expr, Load, call, const, divides
from tilesched.ir.layout import RegisterLayout
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.task import Task
from tilesched.ir.text import show

M, N_STEP, LARGEST_N = 64, 8, 256
_TYPES = PTX_TYPES | {"float32": "tf32", "int8": "s8", "uint8": "u8"}
_SWIZZLE_MODE = {0: 0, 128: 1, 64: 2, 32: 3}  # PTX ISA, "Matrix Descriptor Format"


def column_step(kind: Kind, columns: int) -> int:
    """PTX ISA, "Matrix Shape": wide integer products come in coarser steps."""
    return N_STEP * (1 + (kind.result == "int32" and columns > 32))


def _accepts(kind: Kind, op: Operation, program: Program) -> None:
    x = check_tiles(op, program, kind, "register")
    check_size(x.m, "M", M)
    check_size(x.n, "N", column_step(kind, x.sizes[1]), LARGEST_N)
    check_size(x.k, "K", x.step)


def _layouts(task: Task, storage: Storage, warps: int) -> tuple[RegisterLayout, dict[str, RegisterLayout]]:
    rows = matrices(task).m.size
    if warps % WARPGROUP or not divides(warps // WARPGROUP * M, rows):
        raise Unfit(
            f"each warpgroup of {WARPGROUP} warps takes a multiple of {M} rows, but {warps} warps share {show(rows)}."
        )
    return fragment_layouts(task, storage, warps)


def _emit(kind: Kind, task: Task, site: Site) -> None:
    x, results, held = matrices(task), accumulator(task, site), held_operand(task, site)
    rows, columns, depth = x.sizes
    if columns // 2 + WORKING_REGISTERS > site.launch_registers:
        raise Unfit(
            f"one instruction of {columns} columns needs {columns // 2 + WORKING_REGISTERS} registers, and ptxas "
            f"allows it only the {site.launch_registers} that each thread of this block starts with. "
            "Use fewer columns, or fewer warps."
        )

    def described(operand: Load, outer: Axis, at: Expr, step: int) -> tuple[Expr, int]:
        piece = piece_at(site, operand, outer, x.k, {outer.var: at, x.k.var: const(step)}, x.step)
        mode = _SWIZZLE_MODE[piece.swizzle] << 62
        return descriptor(piece.start, piece.leading // 16, piece.stride, mode), int(piece.transposed)

    summed = "f32" if task.target.dtype == "float32" else "s32"
    opcode = f"wgmma.mma_async.sync.aligned.m{M}n{columns}k{x.step}.{summed}.{_TYPES[x.a.dtype]}.{_TYPES[x.b.dtype]}"
    for step in range(0, depth, x.step):
        b_operand, b_order = described(x.b, x.n, ZERO, step)
        for block, row in enumerate(range(0, rows, WARP_ROWS * site.warps)):
            a_operands: list[Expr]
            if held:
                a_operands, orders = [*held[(block * depth + step) // 4 :][:4]], [b_order]
            else:
                a_operand, a_order = described(x.a, x.m, site.warp // WARPGROUP * M + row, step)
                a_operands, orders = [a_operand], [a_order, b_order]
            accumulates = TRUE if step else call("not", task.fresh)
            registers = results[block * columns // 2 :][: columns // 2]
            options = [1, 1] * (summed == "f32") + orders * kind.transposes  # the signs of A and B, and their orders
            site.code.ptx(opcode, *registers, *a_operands, b_operand, accumulates, *options)
    site.code.ptx("wgmma.commit_group.sync.aligned")


_QUEUE = Queue("wgmma", "wgmma.wait_group.sync.aligned", "wgmma.fence.sync.aligned")
_KINDS = {"wgmma": F16, "wgmma tf32": TF32, "wgmma f8": replace(F8, longest_sum=128), "wgmma i8": I8}
WGMMA = tuple(
    Instruction(
        name, "wgmma", "warpgroup", partial(_emit, kind), _QUEUE, partial(_accepts, kind), layouts=_layouts, kind=kind
    )
    for name, kind in _KINDS.items()
)
