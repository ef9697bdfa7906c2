"""GEMM with 4-bit weights, as an ordinary TE declaration."""

from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import canonical
from tilesched.schedules.ops.common import Extent, extents, f32
from tilesched.schedules.ops.int4_layouts import LAYOUTS, ZERO_POINT, layout_of

_PER_CHANNEL = -1


def int4_gemm(
    m: Extent,
    n: Extent,
    k: Extent,
    dtype: object = "bfloat16",
    group: int = 128,
    layout: str = "plain",
    zeros: bool | None = None,
    act_order: bool = False,
) -> Operator:
    """`C = A @ ((weights - zeros) * scales).T`, for weights from 0 to 15. Each product is rounded to `dtype`.

    `group` neighbours along `k` share a scale and a zero point; with -1, all do. The inputs are `A[m, k]`, int32 `W`,
    `scales` in `dtype`, the zero points if `zeros`, and int32 indices `[k]` if `act_order`. By `layout`, they are:

    - "plain": `W[n, k / 8]` from `pack_int4`, `scales[n, groups]`, uint8 `zeros[n, groups]`.
    - "fragments", which is the cheapest to unpack: `W[n, k / 8]` from `pack_int4` or `repack_int4`,
      `scales[groups, n]`, uint8 `zeros[groups, n]`.
    - "gptq" and "gptq_v2": a checkpoint's `qweight[k / 8, n]`, `scales[groups, n]`, `qzeros[groups, n / 8]`.
    - "awq": the same, with `qweight[k, n / 8]`.

    By default only a checkpoint has zero points; without them, they are 8. A checkpoint's indices are its `g_idx`.
    Ours are `order`: the column of A that each column of the weights multiplies.
    """
    if (dtype := canonical(dtype)) not in ("bfloat16", "float16"):
        raise ArgumentError(f"int4_gemm multiplies bfloat16 or float16 activations, not {dtype}.")
    if isinstance(group, bool) or not hasattr(group, "__index__") or (group < 1 and group != _PER_CHANNEL):
        raise ArgumentError(f"group must be a number of weights, or -1 for all of a row; got {group}.")
    (m, n, k), group = extents(m=m, n=n, k=k), int(group)
    stored = layout_of(layout)
    packing, is_checkpoint = stored.packing, stored.is_checkpoint
    groups = 1 if group == _PER_CHANNEL else (k + group - 1) // group
    has_zeros, major = is_checkpoint if zeros is None else zeros, 1 if stored is LAYOUTS["plain"] else -1

    def place(j: Any, r: Any, packed: Any) -> tuple[Any, Any]:
        return (r, packed(j)) if stored.along_n else (packed(r), j) if is_checkpoint else (j, packed(r))

    A = te.placeholder((m, k), dtype, "A")
    W = te.placeholder(place(n, k, packing.length), "int32", "W")
    scales = te.placeholder((n, groups)[::major], dtype, "scales")
    if is_checkpoint:
        Z = te.placeholder((groups, packing.length(n)), "int32", "qzeros")
    else:
        Z = te.placeholder((n, groups)[::major], "uint8", "zeros")
    indices = te.placeholder((k,), "int32", "g_idx" if is_checkpoint else "order")

    def zero_point(j: Any, g: Any) -> Any:
        if is_checkpoint:
            return packing.field(Z[g, packing.word(j)] + stored.zeros_offset, j)
        return Z[(j, g)[::major]].astype("int32") & 15

    def weight(j: Any, r: Any) -> Any:
        g = indices[r] if act_order and is_checkpoint else 0 if group == _PER_CHANNEL else r // group
        integer = packing.field(W[place(j, r, packing.word)], j if stored.along_n else r)
        integer -= zero_point(j, g) if has_zeros else ZERO_POINT
        return (f32(integer) * f32(scales[(j, g)[::major]])).astype(dtype)

    X = te.compute((m, k), lambda i, r: A[i, indices[r]], "X") if act_order and not is_checkpoint else A
    B, r = te.compute((n, k), weight, "B"), te.reduce_axis((0, k), "k")
    P = te.compute((m, n), lambda i, j: te.sum(f32(X[i, r]) * f32(B[j, r]), axis=r), "P")
    inputs = [A, W, scales, *([Z] if has_zeros else []), *([indices] if act_order else [])]
    return Operator(inputs, [te.compute((m, n), lambda i, j: P[i, j].astype(dtype), "C")], "int4_gemm")
