"""Bit fields of registers, and the fewest instructions that bring two of them into the halves of one word."""

from dataclasses import dataclass

from tilesched.ir.dtypes import BITS, INDEX, is_integer
from tilesched.ir.expr import ZERO, Call, Const, Expr, Load, Value, as_int, call, cast, const
from tilesched.ir.lowered.thread import Code, u32

_SECOND, SIGN_OF = 4, 8  # PTX ISA, "prmt": added to a byte's number, for the second word's byte or for its sign


@dataclass(frozen=True)
class Field:
    """`width` bits of `word`, from the bit `start`. That may differ from thread to thread."""

    word: Expr
    start: Expr
    width: int

    @classmethod
    def of(cls, e: Expr, width: int) -> "Field":
        """Where the low `width` bits of an integer are, before it was shifted, masked and cast."""
        match e:
            case Call("cast", (x,)) if is_integer(x.dtype) and BITS.get(e.dtype, 64) >= width:
                return cls.of(x, width)
            case Call("mod", (x, Const(size))) if size > 0 and size % 2**width == 0:
                return cls.of(x, width)
            case Call("floordiv", (x, Const(unit))) if unit > 0 and unit.bit_count() == 1:
                count: Expr = const(unit.bit_length() - 1)
            case Call("shr", (x, count)) if count.dtype == INDEX:
                pass
            case _:
                return cls(e, ZERO, width)
        if count.low < 0 or count.high + width > 32:
            return cls(e, ZERO, width)
        wider = cls.of(x, count.high + width)
        return cls(wider.word, wider.start + count, width)

    @property
    def byte(self) -> Expr | None:
        """The number of the byte that holds all of it."""
        return self.start // 8 if (self.start % 8).high + self.width <= 8 else None

    def distance_to(self, other: "Field") -> int | None:
        return as_int(other.start - self.start) if self.word is other.word else None


def shifted_right(word: Expr, count: Expr) -> Expr:
    return u32(word) if count is ZERO else Call("shr", (u32(word), count), "uint32")


def permuted(code: Code, first: Expr, second: Expr, *sources: Value) -> Expr:
    """A word of the four bytes `sources`, which are numbered through the two words."""
    selector = sum((source * 16**n for n, source in enumerate(sources)), ZERO)
    code.ptx("prmt.b32", result := code.register("bytes", "uint32"), u32(first), u32(second), u32(selector))
    return result


def lone_byte(code: Code, word: Expr, byte: Expr, last: Value = _SECOND) -> Expr:
    """That byte of a word, then zeros. `last` may name another source for the top byte."""
    return permuted(code, word, u32(0), byte, _SECOND, _SECOND, last)


def adjacent(code: Code, low: Field, high: Field) -> Expr:
    """Two bytes as 16 bits."""
    if low.distance_to(high) == 8:
        return cast("uint16", shifted_right(low.word, low.start))
    first, second = (shifted_right(x.word, x.start % 8) for x in (low, high))
    return cast("uint16", permuted(code, first, second, low.start // 8, high.start // 8 + _SECOND, 0, 0))


def joined(code: Code, low: Expr, high: Expr) -> Expr | None:
    """Two 16-bit values as one word, if they are halves of different words. NVRTC would take two instructions."""
    first, second = fields = Field.of(low, 16), Field.of(high, 16)
    are_halves = all(
        isinstance(x.word, Load) and x.word.dtype == "uint32" and as_int(x.start) in (0, 16) for x in fields
    )
    if not are_halves or first.word is second.word:
        return None
    a, b = first.start // 8, second.start // 8 + _SECOND
    return permuted(code, first.word, second.word, a, a + 1, b, b + 1)


def zero_extended(code: Code, low: Field, high: Field) -> Expr:
    """Two bytes as the halves of a word."""
    if low.word is high.word and low.byte and high.byte:
        return permuted(code, low.word, u32(0), low.byte, _SECOND, high.byte, _SECOND)
    return permuted(code, adjacent(code, low, high), u32(0), 0, _SECOND, 1, _SECOND)


def side_by_side(code: Code, low: Field, high: Field, room: int) -> tuple[Expr, Expr, Expr]:
    """A word with a field in each half, among other bits, and where in its half each starts: at most at bit `room`."""
    distance, first, second = low.distance_to(high), low.start % 8, high.start % 8
    if distance == 16:
        first = first if first.high <= room else ZERO
        return shifted_right(low.word, low.start - first), first, first
    if low.byte and high.byte and (first is second or max(first.high, second.high) <= room):
        word = permuted(code, low.word, high.word, low.byte, 0, high.byte + _SECOND, 0)
    elif low.byte and low.byte is high.byte and distance and distance > 0:
        word, second = u32(cast(INDEX, lone_byte(code, low.word, low.byte)) * (1 + 2 ** (16 - distance))), first
    else:
        halves = shifted_right(low.word, low.start), shifted_right(high.word, high.start)
        return permuted(code, *halves, 0, 1, _SECOND, _SECOND + 1), ZERO, ZERO
    return (word, first, second) if first.high <= room else (shifted_right(word, first), ZERO, ZERO)


def halves(low: Value, high: Value) -> Expr:
    """The word whose halves are two numbers below 2^16."""
    return u32(call("add", ZERO + low, (ZERO + high) * 2**16))
