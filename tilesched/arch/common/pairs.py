"""Fast dequantization: small integers and floats of 8 bits or fewer to packed 16-bit floats, two at a time.

Packed arithmetic rounds once, where the declaration rounds to float32 first. For one sum or product of two 16-bit
floats that gives the same bits, since float32 has more than twice their precision.
"""

from collections.abc import Callable

import numpy as np

from tilesched.arch.common import numbers
from tilesched.arch.common.bit_fields import (
    SIGN_OF,
    Field,
    adjacent,
    halves,
    lone_byte,
    permuted,
    shifted_right,
    side_by_side,
    zero_extended,
)
from tilesched.arch.common.numbers import EXPONENT_BIAS, PTX_TYPES
from tilesched.ir.dtypes import BITS, INDEX, MANTISSA_BITS, is_narrow, numpy_type
from tilesched.ir.expr import ZERO, Call, Const, Expr, Value, as_int, call, cast, const, linear, weighted_sum
from tilesched.ir.lowered.thread import Code, u32
from tilesched.ir.rewrite import loads, walk

HALVES = ("float16", "bfloat16")
_NEGATIVE = 2**15
_AND_THEN_XOR, _OR_THEN_AND = 0x6A, 0xA8  # PTX ISA, "lop3": the tables of (a & b) ^ c and (a | b) & c
_E2M1_IN_BFLOAT16 = 0x81C0  # the sign, the two low bits of the exponent and the high bit of the mantissa
_LARGEST_INTEGER = 2**22  # float32 adds such integers exactly

Both = Callable[[Expr], tuple[Expr, Expr]]
"""Gives an expression's values at the two points of a pair."""


def _integer(e: Expr) -> Expr | None:
    """The integer that a float32 expression equals, if it only converts integers and subtracts them."""
    match e:
        case Call("cast", (x,)) if x.dtype == INDEX and max(x.high, -x.low) < _LARGEST_INTEGER:
            terms, offset = linear(x)
            return weighted_sum(((_as_remainder(term), factor) for term, factor in terms.items()), offset)
        case Call("sub", (a, b)) if (first := _integer(a)) and (second := _integer(b)):
            return call("sub", first, second) if max((first - second).high, (second - first).high) < 2**24 else None
        case Const(value) if 0 < value < _LARGEST_INTEGER and value == int(value):
            return const(value)
    return None


def _as_remainder(e: Expr) -> Expr:
    """A mask of low bits as a remainder, whose range is tighter."""
    match e:
        case Call("bitand", (x, Const(mask))) if mask > 0 and (mask + 1).bit_count() == 1:
            return x % int(mask + 1)
    return e


def _is_quantized(e: Expr) -> bool:
    """Whether `e` widens a loaded integer, or a float of 8 bits or fewer."""
    if not (isinstance(e, Call) and e.op == "cast" and e.dtype == "float32"):
        return False
    source = e.args[0].dtype
    return bool(loads(e)) and (source == INDEX or (is_narrow(source) and BITS[source] <= 8))


def _is_exact(e: Expr, dtype: str) -> bool:
    """Whether `dtype` holds every value of a float32 expression."""
    if integer := _integer(e):
        return max(integer.high, -integer.low) <= 2 << MANTISSA_BITS[dtype]
    match e:
        case Call("cast", (x,)) if is_narrow(x.dtype):
            return x.dtype == dtype or (BITS[x.dtype] <= 8 and (dtype == "bfloat16" or x.dtype != "float8_e8m0fnu"))
        case Const(value):
            return bool(abs(value) < 2**15 and float(np.array(value, numpy_type(dtype))) == value)
    return False


def _operands(e: Expr) -> tuple[Expr, ...]:
    """Those of a rounding to 16 bits, if packed arithmetic can do it: one that is exact, or two for one operation."""
    match e:
        case Call("cast", (wide,), dtype) if dtype in HALVES and wide.dtype == "float32":
            if _is_exact(wide, dtype):
                return (wide,)
            if isinstance(wide, Call) and wide.op in ("add", "sub", "mul"):
                return wide.args if all(_is_exact(x, dtype) for x in wide.args) else ()
    return ()


def is_dequantization(e: Expr) -> bool:
    """Whether `Pairs.rounded` can compute `e`, and it has quantized values to unpack."""
    return bool(_operands(e)) and any(map(_is_quantized, walk(e)))


def paired_type(code: Code, e: Expr) -> str | None:
    """The 16-bit type through which two values of `e` are widened faster than one by one, if any."""
    source = e.children[0].dtype if _is_quantized(e) else None
    if source in ("float8_e4m3fn", "float8_e5m2") and code.supports("fp8 conversion"):
        return "float16"
    return "bfloat16" if source == "float4_e2m1fn" else None


class Pairs:
    """Emits packed values of one 16-bit type, for two points."""

    def __init__(self, code: Code, dtype: str, both: Both) -> None:
        self.code, self.dtype, self.both, self.mantissa = code, dtype, both, MANTISSA_BITS[dtype]

    def rounded(self, e: Expr) -> Expr:
        """An expression of the type itself."""
        if not (operands := [self.exact(x) for x in _operands(e)]):
            low, high = self.both(e)
            # ptxas folds this `mov` into the arithmetic that reads it.
            return self._emit("mov.b32", low, low) if low is high else numbers.join(low, high)
        match e.children[0], operands:
            case Call("mul"), (a, b):
                return self._multiply(a, b)
            case Call(op), (a, b):
                return self._fma(b, self._constant(1 if op == "add" else -1), a)
        return operands[0]

    def exact(self, e: Expr) -> Expr:
        """A float32 expression whose values the type holds."""
        if isinstance(e, Const):
            return self._constant(e.value)
        if integer := _integer(e):
            return self._integers(integer)
        (source,) = e.children
        if source.dtype == self.dtype:
            return self.rounded(source)
        if (source.dtype, self.dtype) == ("float8_e8m0fnu", "bfloat16"):
            return self._e8m0(*self.both(source))
        if paired_type(self.code, e) != self.dtype:
            return numbers.narrow_pair(self.code, *self.widened(e), self.dtype)
        if source.dtype == "float4_e2m1fn":
            return self._e2m1(*self.both(source))
        bits = adjacent(self.code, *(Field.of(x, 8) for x in self.both(source)))
        return self._emit(f"cvt.rn.f16x2.{PTX_TYPES[source.dtype]}x2", bits)

    def widened(self, e: Expr) -> tuple[Expr, Expr]:
        """A float32 expression, not packed."""
        if (dtype := paired_type(self.code, e)) is None or len(set(self.both(e.children[0]))) == 1:
            return self.both(e)
        word = Pairs(self.code, dtype, self.both).exact(e)
        low, high = (numbers.widen(self.code, numbers.part(word, n), dtype) for n in range(2))
        return low, high

    def _emit(self, opcode: str, *operands: Expr | int) -> Expr:
        self.code.ptx(opcode, result := self.code.register("pair", "uint32"), *operands)
        return result

    def _constant(self, value: float) -> Expr:
        bits = np.array(value, numpy_type(self.dtype)).view("uint16").item()
        return halves(bits, bits)

    def _masked(self, word: Expr, mask: Expr) -> Expr:
        return self._emit("lop3.b32", word, mask, u32(0), _AND_THEN_XOR)

    def _fma(self, a: Expr, b: Expr, c: Expr) -> Expr:
        return self._emit(f"fma.rn.{PTX_TYPES[self.dtype]}x2", a, b, c)

    def _multiply(self, a: Expr, b: Expr) -> Expr:
        return self._fma(a, b, self._constant(-0.0))

    def _integers(self, e: Expr) -> Expr:
        """The magic-number trick: put a bit field into the mantissa of a power of two, then subtract that power.

        A zero point is subtracted with it. A signed field has its sign flipped, which adds half its range.
        """
        if isinstance(e, Const):
            return self._constant(e.value)
        added = (x for x, factor in linear(e)[0].items() if factor == 1)
        term = max(added, key=lambda x: len(x.variables), default=e)
        width = max(term.high, ~term.low, 1).bit_length() + (term.low < 0)
        flip = 2 ** (width - 1) if term.low < 0 else 0
        zero, unit = term + flip - e, 2**self.mantissa
        subtracted = (
            const(unit) if width > self.mantissa else zero if 0 <= zero.low <= zero.high < unit else const(flip)
        )
        rest = zero - subtracted
        if width > max(self.mantissa, 8) or max(rest.high, -rest.low) > 2 * unit:
            return numbers.narrow_pair(self.code, *self.both(cast("float32", e)), self.dtype)
        low, high = (Field.of(x, width) for x in self.both(term))
        if width > self.mantissa:
            result = self._wide_fields(low, high, flip)
        else:
            result = self._fields(low, high, flip, subtracted)
        return result if rest is ZERO else self._fma(self._integers(rest), self._constant(-1), result)

    def _magic(self, start: Value = 0, integer: Value = 0) -> Expr:
        """The bits of the power of two in which bit `start` counts 1, with `integer` added to it."""
        exponent = const(EXPONENT_BIAS[self.dtype] + self.mantissa) - start
        return exponent * (1 << self.mantissa) + _shifted(integer, start)

    def _fields(self, low: Field, high: Field, flip: int, zero: Expr) -> Expr:
        """A field may stay anywhere in the mantissa, which saves a shift."""
        word, *starts = side_by_side(self.code, low, high, self.mantissa - max(low.width, zero.high.bit_length()))
        mask = halves(*(_shifted(2**low.width - 1, start) for start in starts))
        biased = self._emit("lop3.b32", word, mask, halves(*(self._magic(x, flip) for x in starts)), _AND_THEN_XOR)
        negated = (self._magic(*pair) + _NEGATIVE for pair in zip(starts, self.both(zero), strict=True))
        return self._fma(biased, self._constant(1), halves(*negated))

    def _wide_fields(self, low: Field, high: Field, flip: int) -> Expr:
        """Bytes less 128, in bfloat16. Their top bit lands in the exponent, and doubles the 128 that is subtracted."""
        word, unit, magic = side_by_side(self.code, low, high, 0)[0], 2**self.mantissa, self._magic()
        biased = self._emit("lop3.b32", word, halves(unit - 1, unit - 1), halves(magic, magic), _AND_THEN_XOR)
        top = magic + (unit - flip) + _NEGATIVE
        negated = self._emit("lop3.b32", word, halves(unit, unit), halves(top, top), _AND_THEN_XOR)
        return self._fma(biased, self._constant(1), negated)

    def _e2m1(self, low: Expr, high: Expr) -> Expr:
        """Move the fields into bfloat16, then correct the exponent bias. That is right for the subnormal 0.5 too."""
        first, mask = Field.of(low, 4), halves(_E2M1_IN_BFLOAT16, _E2M1_IN_BFLOAT16)
        distance, start = first.distance_to(Field.of(high, 4)), as_int(first.start)
        if distance == 16 and start is not None and start % 4 == 0:
            # One multiply copies both fields to where their magnitudes belong, and to where their signs do.
            word, place = shifted_right(first.word, const(start // 8 * 8)), start % 8
            fields = cast(INDEX, self._masked(word, halves(15 << place, 15 << place)))
            moved = self._masked(u32(fields * ((2**6 + 2**12) >> place)), mask)
        else:
            if not (distance == 4 and first.start % 8 is ZERO):
                first = Field(numbers.join(low, high, bits=4), ZERO, 4)
            # One multiply places both magnitudes, and the second sign from its copies in the top byte.
            byte = cast(INDEX, lone_byte(self.code, first.word, first.start // 8, first.start // 8 + SIGN_OF))
            moved = self._emit("lop3.b32", u32(byte * (2**6 + 2**18)), u32(byte * 2**12), mask, _OR_THEN_AND)
        return self._multiply(
            moved, self._constant(2.0 ** (EXPONENT_BIAS["bfloat16"] - EXPONENT_BIAS["float4_e2m1fn"]))
        )

    def _e8m0(self, low: Expr, high: Expr) -> Expr:
        """It is bfloat16's exponent field, except that 0 is a subnormal, and that adding 0 times infinity gives NaN."""
        first, second = Field.of(low, 8), Field.of(high, 8)
        if first == second and (start := as_int(first.start)) is not None and start % 8 == 0:
            # One scale is decoded with the other byte of its halfword, and ptxas shares the work between the two.
            neighbours = (Field(first.word, const(start // 16 * 16 + bit), 8) for bit in (0, 8))
            byte = start // 8 % 2 * 2
            return permuted(self.code, self._powers(*neighbours), ZERO, byte, byte + 1, byte, byte + 1)
        return self._powers(first, second)

    def _powers(self, first: Field, second: Field) -> Expr:
        exponents = cast(INDEX, zero_extended(self.code, first, second)) * 2**self.mantissa
        powers = self._emit("max.bf16x2", u32(exponents), self._constant(2.0**-127))
        return self._fma(powers, self._constant(0), powers)


def _shifted(value: Value, count: Value) -> Expr:
    """`value << count`, for a result of 16 bits."""
    value, count = ZERO + value, ZERO + count
    if value is ZERO or isinstance(count, Const):
        return value * (1 << count.low)
    return call("shl", value, count) % 2**16
