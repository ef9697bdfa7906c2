"""Conversions of the narrow floats, which threads hold as bits, and exchanges between lanes."""

import math
import struct

from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import BITS, INDEX, INPUT_ONLY, MANTISSA_BITS, SATURATES_AT, is_float
from tilesched.ir.expr import Call, Expr, Load, call, cast, const, equal, less, minimum, select, weighted_sum
from tilesched.ir.rewrite import loads
from tilesched.ir.thread import Code, u32

_SERIES_BELOW = 0.14
# A minimax fit of log2(erfc(x)) / x, weighted by the error in erf, highest power first. It falls without end, so large
# arguments need no clamp.
_ERFC_TERMS = (-4.53585162e-5, 4.45507001e-4, -1.48943963e-3, -7.74632732e-4, 0.0282536838, -0.148481622, -0.918416381)
_ERFC_SLOPE = -1.62790859
FULL_WARP = 0xFFFFFFFF
PTX_TYPES = {"float16": "f16", "bfloat16": "bf16", "float8_e4m3fn": "e4m3", "float8_e5m2": "e5m2"}

_MANTISSA = MANTISSA_BITS["float32"]
_EXPONENT_BIAS = {"float8_e4m3fn": 7, "float8_e5m2": 15, "float16": 15}
_FLOAT8_NAN, _FLOAT16_NAN, _FLOAT32_NAN = 0x7F, 0x7FFF, 0x7FFFFFFF  # the canonical ones, which cvt gives


def reinterpret(dtype: str, value: Expr) -> Expr:
    return value if value.dtype == dtype else Call("reinterpret", (value,), dtype)


def widen(code: Code, bits: Expr, dtype: str) -> Expr:
    if dtype in INPUT_ONLY:
        decode = _decode_e2m1 if dtype == "float4_e2m1fn" else _decode_e8m0
        return code.let("wide", _from_bits(decode(code.let("bits", cast(INDEX, bits)))))
    if dtype == "bfloat16":  # unlike cvt, this merges with taking the bits out of their word
        return _from_bits(cast(INDEX, bits) * 2**16)
    if BITS[dtype] == 8 and not code.supports("fp8 conversion"):
        return _widen_float8(code, bits, dtype)
    if BITS[dtype] == 8:
        code.ptx(f"cvt.rn.f16x2.{PTX_TYPES[dtype]}x2", pair := code.register("pair", "uint32"), bits)
        bits, dtype = part(pair, 0), "float16"
    code.ptx(f"cvt.f32.{PTX_TYPES[dtype]}", wide := code.register("wide", "float32"), bits)
    return wide


def narrow(code: Code, value: Expr, dtype: str) -> Expr:
    if dtype in INPUT_ONLY:
        raise ScheduleError(f"Nothing can be rounded to {dtype}, which only inputs can have. Use a wider type.")
    if BITS[dtype] == 8 and not code.supports("fp8 conversion"):
        return _narrow_float8(code, value, dtype)
    if BITS[dtype] == 16:  # where a lone conversion reads an accumulator itself, ptxas serialises wgmma
        if isinstance(value, Load) and code.supports("wgmma"):
            code.ptx("add.f32", same := code.register("same", "float32"), value, const(-0.0, "float32"))
            value = same
        return part(narrow_pair(code, value, const(0, "float32"), dtype), 0, 16)
    bits = code.register("bits", "uint16")
    code.ptx(f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32", bits, const(0, "float32"), value)
    return bits


def _bits(value: float) -> int:
    return int.from_bytes(struct.pack("<f", value), "little")


def _from_bits(bits: Expr) -> Expr:
    return reinterpret("float32", u32(bits))


def _decode_e2m1(bits: Expr) -> Expr:
    """The bits of the float32. Magnitudes 0 and 1 are the subnormals, 0.0 and 0.5."""
    magnitude = bits % 8
    normal = magnitude * 2 ** (_MANTISSA - 1) + _bits(0.5)
    return select(less(magnitude, 2), magnitude % 2 * _bits(0.5), normal) + bits // 8 % 2 * 2**31


def _decode_e8m0(bits: Expr) -> Expr:
    """The bits of the float32, whose exponent field this is, but for 2^-127 (a subnormal there) and NaN."""
    exponent = bits % 256
    finite = select(equal(exponent, 0), const(_bits(2.0**-127)), exponent * 2**_MANTISSA)
    return select(equal(exponent, 255), const(_FLOAT32_NAN), finite)


def _widen_float8(code: Code, bits: Expr, dtype: str) -> Expr:
    """`widen`, for targets that cannot convert 8-bit floats. Moved into a float16, the fields lack only a bias."""
    byte = cast(INDEX, bits) % 256
    moved = byte // 128 * 2**15 + byte % 128 * 2 ** (MANTISSA_BITS["float16"] - MANTISSA_BITS[dtype])
    if dtype == "float8_e4m3fn":  # it has no infinities, and one NaN of each sign
        moved = select(equal(byte % 128, _FLOAT8_NAN), const(_FLOAT16_NAN), moved)
    wide = widen(code, cast("uint16", moved), "float16")
    return code.let("wide", wide * 2.0 ** (_EXPONENT_BIAS["float16"] - _EXPONENT_BIAS[dtype]))


def _narrow_float8(code: Code, value: Expr, dtype: str) -> Expr:
    """`narrow`, for targets that cannot convert 8-bit floats: to nearest even, and saturating."""
    kept, least_normal = MANTISSA_BITS[dtype], 2.0 ** (1 - _EXPONENT_BIAS[dtype])
    unit = 2 ** (_MANTISSA - kept)
    raw = cast(INDEX, code.let("raw", reinterpret("uint32", value)))
    magnitude = code.let("magnitude", minimum(raw % 2**31, _bits(SATURATES_AT[dtype])))
    rounded = (magnitude + unit // 2 - 1 + magnitude // unit % 2) // unit
    normal = rounded - _bits(least_normal) // unit + 2**kept
    # The last place of this float32 is worth the least subnormal, so adding it does the rounding.
    anchor = least_normal * unit
    subnormal = cast(INDEX, reinterpret("uint32", _from_bits(magnitude) + anchor)) % 128
    finite = select(less(magnitude, _bits(least_normal)), subnormal, normal) + raw // 2**31 * 128
    return code.register("bits", "uint16", select(less(_bits(math.inf), raw % 2**31), const(_FLOAT8_NAN), finite))


def narrow_pair(code: Code, low: Expr, high: Expr, dtype: str) -> Expr:
    if BITS[dtype] == 16:
        code.ptx(f"cvt.rn.{PTX_TYPES[dtype]}x2.f32", pair := code.register("pair", "uint32"), high, low)
        return pair
    if dtype in INPUT_ONLY or not code.supports("fp8 conversion"):
        return join(narrow(code, low, dtype), narrow(code, high, dtype), bits=8)
    code.ptx(f"cvt.rn.satfinite.{PTX_TYPES[dtype]}x2.f32", pair := code.register("pair", "uint16"), high, low)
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


def small_integer_as_float(integer: Expr) -> Expr:
    """Added to a float whose last place is 1, an integer lacks only a subtraction. Conversions are slower."""
    anchor = 2.0**_MANTISSA
    return _from_bits(integer - integer.low + _bits(anchor)) - (anchor - integer.low)


def join(*parts: Expr, bits: int = 16) -> Expr:
    """The word that `parts` of so many bits each make up, the first in the low bits."""
    dtype = f"uint{bits * len(parts)}"
    for word in loads(parts[0]):
        if word.dtype == dtype and all(x is part(word, n, bits) for n, x in enumerate(parts)):
            return word
    fields = ((cast(INDEX, cast("uint16", x)) % 2**bits, 2 ** (bits * n)) for n, x in enumerate(parts))
    return cast(dtype, weighted_sum(fields))


def part(word: Expr, which: int, bits: int = 16) -> Expr:
    shifted = cast(INDEX, word) // 2 ** (bits * which)
    return cast("uint16", shifted if bits == 16 else shifted % 2**bits)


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


def any_lane(code: Code, condition: Expr) -> Expr:
    code.ptx("vote_sync.ballot.b32", lanes := code.register("lanes", "uint32"), condition, u32(FULL_WARP))
    return less(0, cast(INDEX, lanes))
