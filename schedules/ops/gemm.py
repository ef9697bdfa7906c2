"""GEMM, as an ordinary TE declaration."""

from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import BITS, canonical, is_float, is_packed
from tilesched.schedules.ops.common import Extent, extents, f32
from tilesched.schedules.ops.epilogue import epilogue_of
from tilesched.schedules.ops.formats import format_of, is_block_scaled, scale_blocks
from tilesched.schedules.ops.quantize import from_swizzled, quantize, swizzled_shape, to_swizzled

LAYOUTS = ("nt", "nn", "tn", "tt")


def gemm(
    m: Extent,
    n: Extent,
    k: Extent,
    dtype: object = "bfloat16",
    layout: str = "nt",
    batch: Extent = None,
    epilogue: str = "",
    out_dtype: object = None,
    b_dtype: object = None,
    scales: str | None = None,
) -> Operator:
    """`C[m, n]`, the matmul of `A` and `B` over `k`, accumulated in float32 (int32 for int8 and uint8).

    `dtype` is an element type, "tf32", or a block-scaled format: "mxfp8", "mxfp6", "mxfp4" or "nvfp4". `b_dtype` is
    B's, if that differs. `layout` says for A and then B whether it is stored as is (n) or transposed (t): "nt" is
    `A @ B.T`, a linear layer. `epilogue` joins steps with "+": bias, residual, relu, gelu, gelu_tanh, silu.
    `scales` gives each operand float32 scales: "tensor", "row", or one for each block of rows and of `k`, as in
    "1x128". Two of these joined by "+" are A's and B's. For a block-scaled format it can be "swizzled": its scales
    then lie as `swizzle_scales` leaves them. With such an `out_dtype`, the outputs are `C` and its scales `SC`.

    The inputs are A, B, any scales `SA[blocks of m, blocks of k]` and `SB[blocks of n, blocks of k]`, and then
    those that the epilogue names, in its order. A 16-bit `dtype` also takes a block-scaled `b_dtype`: only B then has
    scales, and each scaled weight is rounded to `dtype`.
    """
    a, b, layout = format_of(dtype), format_of(b_dtype or dtype), str(layout).lower()
    quantized = str(out_dtype) if out_dtype and is_block_scaled(out_dtype) else None
    swizzled = scales == "swizzled" and bool(b.scale or quantized)
    blocks = scale_blocks(None if swizzled else scales, b)
    weight_only = a.dequantizes(b)
    out_dtype = (a.result if BITS[a.result] == 16 else "bfloat16") if quantized else out_dtype
    result = canonical(out_dtype or ("bfloat16" if blocks and BITS[a.element] <= 8 else a.result))
    if layout not in LAYOUTS:
        raise ArgumentError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if not (a.multiplies(b) or weight_only):
        raise ArgumentError(
            f"gemm cannot multiply {dtype} by {b_dtype}. Give two plain floats, two integers, two of the mx formats, "
            "or a 16-bit float and a block-scaled b_dtype."
        )
    if layout != "nt" and (is_packed(a.element) or is_packed(b.element)):
        raise ArgumentError(f"4- and 6-bit floats are packed along k, so they need the layout 'nt', not {layout!r}.")
    integral = not is_float(a.element) and not is_float(result)
    if integral and blocks:
        raise ArgumentError(f"Scaled matmuls are not integers, so out_dtype must be a float, not {result}.")
    if integral and result != "int32":
        raise ArgumentError(f"Integers sum in int32, so out_dtype must be int32 or a float, not {result}.")
    *outer, m, n, k = extents(**({} if batch is None else {"batch": batch}), m=m, n=n, k=k)
    a_order, b_order = (1 if letter == "n" else -1 for letter in layout)
    A = te.placeholder((*outer, *(m, k)[::a_order]), a.element, "A")
    B = te.placeholder((*outer, *(k, n)[::b_order]), b.element, "B")
    stored, factors = [], {}
    for side in range(1 if weight_only else 0, len(blocks)):
        grid = (*outer, *map(_count, ((m, n)[side], k), blocks[side]))
        stored.append(
            te.placeholder(swizzled_shape(grid) if swizzled else grid, b.scale or "float32", "S" + "AB"[side])
        )
        factors[side] = from_swizzled(stored[-1], grid) if swizzled else stored[-1]
    along_k = any(depth for _, depth in blocks)
    extras, finish = epilogue_of(epilogue, (*outer, m, n), result)
    r = te.reduce_axis((0, k), "k")
    sum_dtype = "float32" if is_float(a.element) or along_k else "int32"
    epilogue_dtype = "int32" if integral else "float32"

    def scale(side: int, index: tuple[Any, ...], term: Any = r) -> Any:
        return f32(factors[side][(*index[:-2], *map(_block, (index[side - 2], term), blocks[side]))])

    def dequantized(*index: Any) -> Any:
        *at, j, term = index
        return (f32(B[(*at, *(term, j)[::b_order])]) * scale(1, (*at, None, j), term)).astype(a.element)

    def matmul(*index: Any) -> Any:
        *at, i, j = index
        x, y = A[(*at, *(i, r)[::a_order])].astype(sum_dtype), B[(*at, *(r, j)[::b_order])].astype(sum_dtype)
        if weight_only:
            y = f32(weights[(*at, j, r)])
        elif along_k:
            x, y = x * scale(0, index), y * scale(1, index)
        return te.sum(x * y, axis=r)

    def apply_epilogue(*index: Any) -> Any:
        x = P[index].astype(epilogue_dtype)
        if blocks and not along_k:
            x = x * scale(0, index) * scale(1, index)
        return finish(x, index) if quantized else finish(x, index).astype(result)

    names = ["b", "i", "j"][-len(outer) - 2 :]
    if weight_only:
        weights = te.compute((*outer, n, k), dequantized, "weights", varargs_names=[*names[:-2], "j", "r"])
    P = te.compute((*outer, m, n), matmul, "P", varargs_names=names)
    outputs = [te.compute((*outer, m, n), apply_epilogue, "Y" if quantized else "C", varargs_names=names)]
    if quantized:
        C, SC = quantize(outputs[0], quantized, "C")
        outputs = [C, to_swizzled(SC, "SC_swizzled") if swizzled else SC]
    return Operator([A, B, *stored, *extras], outputs, "gemm", a.tf32)


def _count(extent: Any, block: int | None) -> Any:
    return 1 if block is None else extent if block == 1 else (extent + block - 1) // block


def _block(index: Any, block: int | None) -> Any:
    return 0 if block is None else index if block == 1 else index // block
