"""Functions of float32 that are shorter than those of CUDA's math library."""

import math

from tilesched.ir.expr import Expr, call, const, less, select
from tilesched.ir.thread import Code

_SERIES_BELOW = 0.14
# A minimax fit of log2(erfc(x)) / x, weighted by the error in erf, highest power first. It falls without end, so large
# arguments need no clamp.
_ERFC_TERMS = (-4.53585162e-5, 4.45507001e-4, -1.48943963e-3, -7.74632732e-4, 0.0282536838, -0.148481622, -0.918416381)
_ERFC_SLOPE = -1.62790859


def approximate(code: Code, function: str, x: Expr) -> Expr:
    code.ptx(f"{function}.approx.ftz.f32", result := code.register(function, "float32"), x)
    return result


def tanh(code: Code, x: Expr) -> Expr:
    """Without the branches of `tanhf`, and without the error of `tanh.approx`, which reaches 2^-11."""
    x = code.let("x", x)
    far = approximate(code, "rcp", approximate(code, "ex2", x * (2 * math.log2(math.e))) + 1) * -2 + 1
    square = code.let("square", x * x)
    near = x * square * (square * (2 / 15) - 1 / 3) + x  # where the difference above cancels
    return select(less(square, const(_SERIES_BELOW**2, "float32")), near, far)


def erf(code: Code, x: Expr) -> Expr:
    """To within 2e-7, in 12 instructions. `erff` has two polynomials, and selects each coefficient."""
    x = code.let("x", x)
    size = call("abs", x)
    total = size * _ERFC_TERMS[0] + _ERFC_TERMS[1]
    for term in (*_ERFC_TERMS[2:], _ERFC_SLOPE):
        total = total * size + term
    return call("copysign", 1 - approximate(code, "ex2", total * size), x)


def divide(code: Code, x: Expr, y: Expr) -> Expr:
    """To 2 ulps over the whole range, without the subroutine of the correctly rounded division."""
    code.ptx("div.full.f32", result := code.register("quotient", "float32"), x, y)
    return result
