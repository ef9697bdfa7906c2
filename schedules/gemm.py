"""The matrix product, as an ordinary TE declaration."""

import math
from collections.abc import Callable
from typing import Any

from tvm import te

from tilesched.errors import ArgumentError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import canonical, is_float
from tilesched.schedules.declaring import Extent, extents, f32

LAYOUTS = ("nt", "nn", "tn", "tt")
ACTIVATIONS: dict[str, Callable[[Any], Any]] = {
    "relu": lambda x: te.max(x, 0.0),
    "gelu": lambda x: 0.5 * x * (1.0 + te.erf(x * math.sqrt(0.5))),
    "gelu_tanh": lambda x: x * te.sigmoid(x * (1.0 + 0.044715 * x * x) * math.sqrt(8 / math.pi)),
    "silu": lambda x: x * te.sigmoid(x),
}


def gemm(
    m: Extent,
    n: Extent,
    k: Extent,
    dtype: object = "bfloat16",
    layout: str = "nt",
    batch: Extent = None,
    epilogue: str = "",
    out_dtype: object = None,
) -> Operator:
    """`C[m, n]`, the product of `A` and `B` over `k`, accumulated in float32.

    `layout` says for A and then B whether it is stored as is (n) or transposed (t): "nt" is `A @ B.T`, a
    linear layer. `epilogue` joins steps with "+": bias, residual, relu, gelu, gelu_tanh, silu. The inputs
    are A, B, and then those that the epilogue names, in its order.
    """
    dtype, layout = canonical(dtype), str(layout).lower()
    out_dtype = canonical(out_dtype or dtype)
    steps = [step.strip().lower() for step in str(epilogue or "").split("+") if step.strip()]
    if layout not in LAYOUTS:
        raise ArgumentError(f"layout must be one of {', '.join(LAYOUTS)}, not {layout!r}.")
    if not is_float(dtype):
        raise ArgumentError(f"gemm multiplies floats, not {dtype}.")
    for step in steps:
        if step not in ("bias", "residual", *ACTIVATIONS):
            raise ArgumentError(
                f"An epilogue is made of bias, residual, {', '.join(ACTIVATIONS)}; {step!r} is none of these."
            )
    *outer, m, n, k = extents(**({} if batch is None else {"batch": batch}), m=m, n=n, k=k)
    a_order, b_order = (1 if letter == "n" else -1 for letter in layout)
    A = te.placeholder((*outer, *(m, k)[::a_order]), dtype, "A")
    B = te.placeholder((*outer, *(k, n)[::b_order]), dtype, "B")
    shapes = {"bias": (n,), "residual": (*outer, m, n)}
    extras = {step: te.placeholder(shapes[step], out_dtype, step) for step in steps if step in shapes}
    r = te.reduce_axis((0, k), "k")

    def product(*index: Any) -> Any:
        *b, i, j = index
        return te.sum(f32(A[(*b, *(i, r)[::a_order])]) * f32(B[(*b, *(r, j)[::b_order])]), axis=r)

    def tail(*index: Any) -> Any:
        x = P[index]
        for step in steps:
            x = x + f32(extras[step][index[-len(shapes[step]) :]]) if step in extras else ACTIVATIONS[step](x)
        return x.astype(out_dtype)

    names = ["b", "i", "j"][-len(outer) - 2 :]
    P = te.compute((*outer, m, n), product, "P", varargs_names=names)
    C = te.compute((*outer, m, n), tail, "C", varargs_names=names)
    return Operator([A, B, *extras.values()], [C], "gemm")
