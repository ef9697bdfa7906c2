"""Conversions of the narrow floats, which threads hold as bits, and exchanges between lanes."""

import math

from tilesched.ir.dtypes import BITS, INDEX, is_float
from tilesched.ir.expr import Call, Expr, call, cast, const, less, select
from tilesched.ir.thread import Code, u32

_SERIES_BELOW = 0.14
FULL_WARP = 0xFFFFFFFF
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}


def reinterpret(dtype: str, value: Expr) -> Expr:
    return value if value.dtype == dtype else Call("reinterpret", (value,), dtype)


def widen(code: Code, bits: Expr, dtype: str) -> Expr:
    if BITS[dtype] == 8:
        code.ptx(f"cvt.rn.f16x2.{PTX_TYPES[dtype]}x2", pair := code.register("pair", "uint32"), bits)
        bits, dtype = half(pair, 0), "float16"
    code.ptx(f"cvt.f32.{PTX_TYPES[dtype]}", wide := code.register("wide", "float32"), bits)
    return wide


def narrow(code: Code, value: Expr, dtype: str) -> Expr:
    bits = code.register("bits", "uint16")
    if BITS[dtype] == 8:
        code.ptx(f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32", bits, const(0, "float32"), value)
    else:
        code.ptx(f"cvt.rn.{PTX_TYPES[dtype]}.f32", bits, value)
    return bits


def narrow_pair(code: Code, low: Expr, high: Expr, dtype: str) -> Expr:
    code.ptx(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", pair := code.register("pair", "uint32"), high, low)
    return pair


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


def join(low: Expr, high: Expr) -> Expr:
    low, high = (cast(INDEX, cast("uint16", part)) for part in (low, high))
    return u32(low + high * 2**16)


def half(word: Expr, which: int) -> Expr:
    return cast("uint16", cast(INDEX, word) // 2 ** (16 * which))


def from_lane_at(code: Code, value: Expr, distance: int) -> Expr:
    """`value` in the lane whose number differs from this one's by the bit `distance`."""

    def exchange(word: Expr) -> Expr:
        code.ptx(
            "shfl_sync.bfly.b32",
            other := code.register("other", "uint32"),
            word,
            u32(distance),
            u32(31),
            u32(FULL_WARP),
        )
        return other

    dtype = value.dtype
    if BITS[dtype] == 64:
        bits = cast(INDEX, reinterpret("int64", value))
        words = tuple(exchange(u32(call("shr", bits, const(shift)))) for shift in (0, 32))
        return reinterpret(dtype, Call("pack", words, "uint64"))
    return (
        reinterpret(dtype, exchange(reinterpret("uint32", value)))
        if is_float(dtype)
        else cast(dtype, exchange(u32(value)))
    )
