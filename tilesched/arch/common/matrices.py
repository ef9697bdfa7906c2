"""Checks that all tensor-core instructions make of their tiles, and shared-memory matrix descriptors."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

from tilesched.arch.common.memory import check_inside
from tilesched.arch.common.numbers import PTX_TYPES
from tilesched.arch.common.scalars import indices_at
from tilesched.arch.instruction import Kind, Unfit
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS, is_packed
from tilesched.ir.expr import ONE, TRUE, Call, Expr, Load, Value, Var, as_int, divides, linear
from tilesched.ir.lowered.layout import ATOM_ROWS
from tilesched.ir.lowered.thread import SHARED, u32
from tilesched.ir.matmul.codes import Lookup
from tilesched.ir.matmul.contraction import scaled_contraction
from tilesched.ir.matmul.sparsity import KEPT, Sparsity, positions_in
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.text import show

STEP_BYTES = 32
"""The bytes along K that one instruction reads of each operand row."""
F16 = Kind("float16 or bfloat16", ("float16", "bfloat16"), transposes=True)
SPARSE_F16 = Kind("2:4 sparse float16 or bfloat16", F16.elements, transposes=True, sparse=True)
TF32 = Kind("tf32", ("float32",))
F8 = Kind("8-bit floats", ("float8_e4m3fn", "float8_e5m2"), mixes=True)
SHORT_F8 = replace(F8, longest_sum=128)
"""FP8 on sm_89 and sm_90, whose tensor cores accumulate with only 13 bits of mantissa."""
I8 = Kind("8-bit integers", ("int8", "uint8"), "int32", mixes=True)
MXFP8 = replace(F8, name="mxfp8", scale="float8_e8m0fnu", block=32)
MXFP4 = Kind("mxfp4", ("float4_e2m1fn",), scale="float8_e8m0fnu", block=32)
NVFP4 = Kind("nvfp4", ("float4_e2m1fn",), scale="float8_e4m3fn", block=16, unsigned_scales=True)
OPERAND_TYPES = PTX_TYPES | {"float32": "tf32", "int8": "s8", "uint8": "u8"}
_ADDRESSABLE = 2**18  # PTX ISA, "Matrix Descriptor Format": fields count 16 bytes, and a block starts below this


@dataclass(frozen=True)
class Matrices:
    a: Load
    b: Load
    m: Axis
    n: Axis
    k: Axis
    scales: tuple[Load, ...]
    sparsity: Sparsity | None
    lookup: Lookup | None

    @property
    def sizes(self) -> tuple[int, int, int]:
        return self.m.size.high, self.n.size.high, self.k.size.high

    @property
    def step(self) -> int:
        """The K of one instruction."""
        return STEP_BYTES * 8 // BITS[self.a.dtype]

    def k_of(self, operand: Load) -> Axis:
        """The K axis of `operand`. B has twice the K of a sparse A."""
        return self.sparsity.dense_k if self.sparsity and operand is self.b else self.k


def matrices(op: Operation) -> Matrices:
    matmul = scaled_contraction(op)
    if matmul is None:
        raise Unfit("it is not a sum of products of two tensors' elements.")
    m, n, k, batch = (
        [axis for axis in axes if axis.size is not ONE] for axes in (matmul.m, matmul.n, matmul.k, matmul.batch)
    )
    if batch or [len(m), len(n), len(k)] != [1, 1, 1]:
        found = "; ".join(
            f"{name}: {', '.join(a.var.name for a in axes) or 'none'}"
            for name, axes in zip(("M", "N", "K", "batch"), (m, n, k, batch), strict=True)
        )
        raise Unfit(
            f"it needs one axis longer than 1 for each of M, N and K, and no other ({found}). Split the others by 1."
        )
    return Matrices(matmul.a, matmul.b, m[0], n[0], k[0], matmul.scales, matmul.sparsity, matmul.lookup)


def needs_promotion(kind: Kind, op: Operation) -> bool:
    """Whether `op` may sum more terms than the reduced-precision accumulator allows, as when it continues a sum."""
    return kind.longest_sum is not None and (op.fresh is not TRUE or matrices(op).sizes[2] > kind.longest_sum)


def check_order(kind: Kind, operand: Load, k: Axis) -> None:
    if (is_packed(operand.dtype) or not kind.transposes) and k.var not in operand.indices[-1].variables:
        raise Unfit(f"{show(operand)} is not contiguous along {k.var.name}, as it must be for {kind.name} here.")


def check_tiles(op: Operation, program: Program, kind: Kind, home: str, held: tuple[str, ...] = ()) -> Matrices:
    """Check an MMA's types and memories. The accumulator must be in the memory `home`, where A may be too.

    In registers, A has 16 bits, or one of the types `held`.
    """
    found, matmul, result = matrices(op), scaled_contraction(op), program.by_name[op.name]
    if not matmul or not kind.takes(matmul, program):
        raise Unfit(f"it multiplies {found.a.dtype} by {found.b.dtype}, not {kind.name}.")
    if result.memory != home or result.dtype != kind.result:
        place, advice = ("registers", "compute_at or cache_write") if home == "register" else ("TMEM", "set_memory")
        raise Unfit(
            f"its result is {result.dtype} in {result.memory} memory, not {kind.result} in {place}. Use {advice}."
        )
    for operand, allowed in ((found.a, ("shared", home)), (found.b, ("shared",))):
        if (memory := program.by_name[operand.buffer].memory) not in allowed:
            raise Unfit(f"its operand {operand.buffer} is in {memory} memory. Stage it with cache_read(..., 'shared').")
        if memory == "register" and BITS[operand.dtype] != 16 and operand.dtype not in held:
            raise Unfit(f"{operand.buffer} is {operand.dtype}, which this instruction cannot take from registers.")
        check_order(kind, operand, found.k_of(operand))
    if found.sparsity:
        check_metadata(found.sparsity, found.k)
        if op.swapped:
            raise Unfit(f"the sparse operand {found.a.buffer} always has the instruction's rows, so it cannot swap.")
        wanted = "tmem" if home == "tmem" else "shared"
        if (metadata := program.by_name[found.sparsity.metadata.buffer]).memory != wanted:
            raise Unfit(f"{metadata.name} is in {metadata.memory} memory. Stage it with cache_read(..., {wanted!r}).")
    return found


def unsigned_scales(kind: Kind | None, op: Operation, program: Program) -> list[str]:
    """The source buffers of the scales of `op`, if its instruction takes only unsigned scales."""

    def origin(name: str) -> str:
        writer = program.operations.get(name)
        if writer and not writer.combiner and isinstance(writer.value, Load):
            return origin(writer.value.buffer)
        return name

    return [origin(scale.buffer) for scale in matrices(op).scales] if kind and kind.unsigned_scales else []


def check_scales(kind: Kind, op: Operation, program: Program, home: str) -> None:
    for scale in matrices(op).scales:
        if (memory := program.by_name[scale.buffer].memory) != home:
            way = "first in 'shared' and from there in 'tmem'" if home == "tmem" else "in 'shared'"
            raise Unfit(f"its scales {scale.buffer} are in {memory} memory. Stage them with cache_read, {way}.")
    for name in unsigned_scales(kind, op, program):
        if program.by_name[name].memory != "global":
            raise Unfit(
                f"its scales are computed on chip, in {name}, where they cannot be scanned for signs. "
                "Leave that stage in global memory, and copy it with cache_read."
            )


def check_metadata(sparse: Sparsity, k: Axis) -> None:
    words, count = sparse.metadata, positions_in(sparse.metadata.dtype)
    if BITS[words.dtype] != 16:
        raise Unfit(f"the positions in {words.buffer} must be in words of 16 bits, not {words.dtype}.")
    if k.var is not sparse.k.var or k.var not in words.variables:
        raise Unfit(f"its K must run through several words of {words.buffer}, each of {count} positions.")
    if not divides(count, k.start) or not all(divides(KEPT, edge) for edge in k.edges):
        raise Unfit(f"{k.var.name} must start at a multiple of {count}, and end at a multiple of {KEPT}.")


def check_size(axis: Axis, name: str, step: int, largest: int | None = None) -> None:
    size = as_int(axis.size)
    if size is None or size % step or size > (largest or size):
        rule = f"a constant multiple of {step}" + (f" up to {largest}" if largest else "")
        raise Unfit(f"its tile has {show(axis.size)} of {axis.var.name}, and {name} must be {rule}.")


def is_transposed(site: Site, operand: Load, outer: Axis, k: Axis) -> bool:
    """Whether a matrix in shared memory is M- or N-major. Raises `Unfit` if it is not a dense matrix."""
    transposed = outer.var in operand.indices[-1].variables
    along_rows, along_columns = (k, outer) if transposed else (outer, k)
    row, column = site.storage.shared(operand.buffer).row(operand.indices), operand.indices[-1]
    if (
        linear(row)[0].get(along_rows.var) != 1
        or linear(column)[0].get(along_columns.var) != 1
        or along_columns.var in row.variables
    ):
        raise Unfit(f"{show(operand)} is not a dense matrix in its last dimensions.")
    check_inside(site.storage, operand)
    return transposed


@dataclass(frozen=True)
class Piece:
    """The fields of a shared-memory matrix descriptor for one instruction's operand (PTX ISA, "Strides")."""

    start: Expr
    leading: int
    stride: int
    swizzle: int
    transposed: bool


def piece_at(site: Site, operand: Load, outer: Axis, k: Axis, corner: Mapping[Var, Expr], step: int) -> Piece:
    """The piece of `operand` at `corner`, for an instruction whose K is `step`."""
    name, layout = operand.buffer, site.storage.shared(operand.buffer)
    transposed = is_transposed(site, operand, outer, k)
    indices = indices_at(site, operand.indices, corner)
    columns = layout.panel_columns if transposed else math.gcd(step, layout.panel_columns)
    if not divides(ATOM_ROWS, layout.row(indices)) or not divides(columns, indices[-1]):
        raise Unfit(f"its tiles must start at multiples of {ATOM_ROWS} rows and {columns} columns of {name}.")
    # Whether the leading or the stride offset steps between swizzle panels depends on major-ness and swizzle.
    panels, row_groups = layout.panel_bytes, ATOM_ROWS * layout.pitch
    leading, stride = (row_groups, panels) if transposed and not layout.swizzle else (panels, row_groups)
    return Piece(
        site.read_at[name] + layout.offset(indices, swizzled=False), leading, stride, layout.swizzle, transposed
    )


def address_field(address: Expr) -> Expr:
    return SHARED % _ADDRESSABLE // 16 + (address - SHARED) // 16


def descriptor(start: Expr, leading_field: Value, stride: int, mode: int) -> Expr:
    """A 64-bit matrix descriptor. `mode` holds the bits from 46 up, in which the architectures differ."""
    return Call("pack", (u32(address_field(start) + leading_field * 2**16), u32(stride // 16 | mode >> 32)), "uint64")
