"""`wgmma`: warpgroups multiply tiles into an accumulator in their registers."""

from tilesched.arch.common.numbers import PTX_TYPES
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.instruction import Instruction, Queue, Unfit
from tilesched.arch.site import Site, Storage
from tilesched.arch.target import WARPGROUP, WORKING_REGISTERS
from tilesched.ir.contraction import contraction
from tilesched.ir.expr import ONE, TRUE, ZERO, Call, Expr, Load, Var, as_int, call, const, divides, linear
from tilesched.ir.layout import ATOM_ROWS, RegisterLayout, fragment_layout
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import substitute
from tilesched.ir.task import Task
from tilesched.ir.text import show
from tilesched.ir.thread import SHARED, u32

M, K, N_STEP, LARGEST_N = 64, 16, 8, 256
DTYPES = ("float16", "bfloat16")
# PTX ISA, "Matrix Descriptor Format": fields count 16 bytes, and addresses have 18 bits.
_SWIZZLE_MODE = {0: 0, 128: 1, 64: 2, 32: 3}
_ADDRESSABLE = 2**18


def _operands(op: Operation) -> tuple[Load, Load, Axis, Axis, Axis]:
    product = contraction(op)
    if product is None:
        raise Unfit("it is not a sum of products of two tensors' elements.")
    m, n, k, batch = (
        [axis for axis in axes if axis.size is not ONE] for axes in (product.m, product.n, product.k, product.batch)
    )
    if batch or [len(m), len(n), len(k)] != [1, 1, 1]:
        found = "; ".join(
            f"{name}: {', '.join(a.var.name for a in axes) or 'none'}"
            for name, axes in zip(("M", "N", "K", "batch"), (m, n, k, batch), strict=True)
        )
        raise Unfit(
            f"it needs one axis longer than 1 for each of M, N and K, and no other ({found}). Split the others by 1."
        )
    return product.a, product.b, m[0], n[0], k[0]


def check_types(a: Load, b: Load) -> None:
    if a.dtype != b.dtype or a.dtype not in DTYPES:
        raise Unfit(f"it multiplies {a.dtype} by {b.dtype}; both must be float16, or both bfloat16.")


def _accepts(op: Operation, program: Program) -> None:
    a, b, m, n, k = _operands(op)
    check_types(a, b)
    result = program.by_name[op.name]
    if result.memory != "register" or result.dtype != "float32":
        raise Unfit(
            f"its result is {result.dtype} in {result.memory} memory, not float32 in registers. "
            "Use compute_at or cache_write."
        )
    for operand, allowed in ((a, ("shared", "register")), (b, ("shared",))):
        if (memory := program.by_name[operand.buffer].memory) not in allowed:
            raise Unfit(f"its operand {operand.buffer} is in {memory} memory. Stage it with cache_read(..., 'shared').")
    for axis, name, step in ((m, "M", M), (n, "N", N_STEP), (k, "K", K)):
        size = as_int(axis.size)
        if size is None or size % step or (name == "N" and size > LARGEST_N):
            limit = f" up to {LARGEST_N}" * (name == "N")
            raise Unfit(
                f"its tile has {show(axis.size)} of {axis.var.name}, "
                f"and {name} must be a constant multiple of {step}{limit}."
            )


def _layouts(task: Task, storage: Storage, warps: int) -> tuple[RegisterLayout, dict[str, RegisterLayout]]:
    a, _, m, n, k = _operands(task)
    if warps % WARPGROUP or not divides(warps // WARPGROUP * M, m.size):
        raise Unfit(
            f"each warpgroup of {WARPGROUP} warps takes a multiple of {M} rows, but {warps} warps share {show(m.size)}."
        )

    def of(access: Load, columns: Axis) -> RegisterLayout:
        dimensions = [next(d for d, i in enumerate(access.indices) if axis.var in i.variables) for axis in (m, columns)]
        return fragment_layout(storage.shapes[access.buffer], warps, *dimensions)

    layouts = {task.name: of(task.target, n)} | ({a.buffer: of(a, k)} if storage.memory(a.buffer) == "register" else {})
    sizes = [1 if axis.reduced else size for axis, size in zip(task.axes, task.sizes, strict=True)]
    return fragment_layout(sizes, warps, task.axes.index(m), task.axes.index(n)), layouts


def _descriptor(site: Site, operand: Load, outer: Axis, k: Axis, corner: dict[Var, Expr]) -> tuple[Expr, int]:
    """The descriptor of the piece of `operand` at `corner`, and 1 if that is M- or N-major."""
    name, layout = operand.buffer, site.storage.shared(operand.buffer)
    transposed = outer.var in operand.indices[-1].variables
    along_rows, along_columns = (k, outer) if transposed else (outer, k)
    row, column = layout.row(operand.indices), operand.indices[-1]
    if (
        linear(row)[0].get(along_rows.var) != 1
        or linear(column)[0].get(along_columns.var) != 1
        or along_columns.var in row.variables
    ):
        raise Unfit(f"{show(operand)} is not a dense matrix in its last dimensions.")
    if any(i.low < 0 or i.high >= n for i, n in zip(operand.indices, site.storage.shapes[name], strict=True)):
        raise Unfit(f"it reaches beyond the tile of {name}. Split by factors that divide the tile.")
    indices = [Scalars(site).value(substitute(index, corner)) for index in operand.indices]
    columns = layout.panel_columns if transposed else min(K, layout.panel_columns)
    if not divides(ATOM_ROWS, layout.row(indices)) or not divides(columns, indices[-1]):
        raise Unfit(f"its tiles must start at multiples of {ATOM_ROWS} rows and {columns} columns of {name}.")
    # PTX ISA, "Strides": which of the two offsets leads from panel to panel depends on order and swizzle.
    panels, row_groups = layout.panel_bytes, ATOM_ROWS * layout.pitch
    leading, stride = (row_groups, panels) if transposed and not layout.swizzle else (panels, row_groups)
    within = site.read_at[name] - SHARED + layout.offset(indices, swizzled=False)
    low = SHARED % _ADDRESSABLE // 16 + within // 16 + (leading // 16 << 16)
    return Call("pack", (u32(low), u32(stride // 16 | _SWIZZLE_MODE[layout.swizzle] << 30)), "uint64"), int(transposed)


def _fragments(task: Task, site: Site, access: Load, layout: RegisterLayout) -> list[int]:
    placement = task.placement(access)
    found = None if placement is None else layout.locate(placement, site.storage.registers[access.buffer])
    if found is None:
        raise Unfit(f"{show(access)} does not fall on whole fragments of its registers.")
    return found


def _emit(task: Task, site: Site) -> None:
    assert task.layout
    a, b, m, n, k = _operands(task)
    rows, columns, depth = (task.sizes[task.axes.index(axis)] for axis in (m, n, k))
    accumulator = [site.register(task.name, r) for r in _fragments(task, site, task.target, task.layout)]
    if columns // 2 + WORKING_REGISTERS > site.launch_registers:
        raise Unfit(
            f"one instruction of {columns} columns needs {columns // 2 + WORKING_REGISTERS} registers, and ptxas "
            f"allows it only the {site.launch_registers} that each thread of this block starts with. "
            "Use fewer columns, or fewer warps."
        )
    held = []
    if site.storage.memory(a.buffer) == "register":
        sizes = [size if axis in (m, k) else 1 for axis, size in zip(task.axes, task.sizes, strict=True)]
        layout = fragment_layout(sizes, site.warps, task.axes.index(m), task.axes.index(k))
        held = [site.register(a.buffer, r // 2) for r in _fragments(task, site, a, layout)[::2]]
    opcode = f"wgmma.mma_async.sync.aligned.m{M}n{columns}k{K}.f32.{PTX_TYPES[a.dtype]}.{PTX_TYPES[b.dtype]}"
    for step in range(0, depth, K):
        b_operand, b_order = _descriptor(site, b, n, k, {n.var: ZERO, k.var: const(step)})
        for block, row in enumerate(range(0, rows, 16 * site.warps)):
            a_operands: list[Expr]
            if held:
                a_operands, orders = [*held[(block * depth + step) // 4 :][:4]], [b_order]
            else:
                a_operand, a_order = _descriptor(
                    site, a, m, k, {m.var: site.warp // WARPGROUP * M + row, k.var: const(step)}
                )
                a_operands, orders = [a_operand], [a_order, b_order]
            accumulates = TRUE if step else call("not", task.fresh)
            registers = accumulator[block * columns // 2 :][: columns // 2]
            site.code.ptx(opcode, *registers, *a_operands, b_operand, accumulates, 1, 1, *orders)
    site.code.ptx("wgmma.commit_group.sync.aligned")


WGMMA = Instruction(
    "wgmma",
    "wgmma",
    "warpgroup",
    _emit,
    Queue("wgmma", "wgmma.wait_group.sync.aligned", "wgmma.fence.sync.aligned"),
    _accepts,
    layouts=_layouts,
)
