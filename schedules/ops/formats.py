"""What a GEMM's `dtype` may name: an element type, tf32, or a block-scaled format; and its `scales`."""

import re
from dataclasses import dataclass, replace

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import MICROSCALING, canonical, is_float


@dataclass(frozen=True)
class Format:
    element: str
    scale: str | None = None
    block: int = 1
    """How many consecutive elements along K share a scale."""
    tf32: bool = False

    @property
    def result(self) -> str:
        """The default output dtype."""
        if not is_float(self.element):
            return "int32"
        return "bfloat16" if self.scale or self.element in MICROSCALING else self.element

    def dequantizes(self, other: "Format") -> bool:
        """Whether these are 16-bit activations, to whose type the block-scaled weights `other` are rounded."""
        return self.element in ("bfloat16", "float16") and other.scale is not None

    def multiplies(self, other: "Format") -> bool:
        return is_float(self.element) == is_float(other.element) and replace(self, element=other.element) == other


FORMATS = {
    "tf32": Format("float32", tf32=True),
    "mxfp8": Format("float8_e4m3fn", "float8_e8m0fnu", 32),
    "mxfp6": Format("float6_e3m2fn", "float8_e8m0fnu", 32),
    "mxfp6_e2m3": Format("float6_e2m3fn", "float8_e8m0fnu", 32),
    "mxfp4": Format("float4_e2m1fn", "float8_e8m0fnu", 32),
    "nvfp4": Format("float4_e2m1fn", "float8_e4m3fn", 16),
}


def is_block_scaled(dtype: object) -> bool:
    return bool((named := FORMATS.get(str(dtype).strip().lower())) and named.scale)


def format_of(dtype: object) -> Format:
    if named := FORMATS.get(str(dtype).strip().lower()):
        return named
    try:
        element = canonical(dtype)
    except ArgumentError as error:
        raise ArgumentError(f"{error} gemm also takes {', '.join(FORMATS)}.") from None
    if not is_float(element) and element not in ("int8", "uint8"):
        raise ArgumentError(f"gemm multiplies floats, int8 and uint8, not {element}.")
    return Format(element)


Block = tuple[int | None, int | None]
"""A scale's granularity: (rows, elements along K). None means the whole dimension."""

_BLOCKS: dict[str, Block] = {"tensor": (None, None), "row": (1, None)}


def scale_blocks(scales: object, own: Format) -> list[Block]:
    """The scale granularities of A and B, or [] if there are no scales."""
    if own.scale and scales and scales != "swizzled":
        raise ArgumentError("A block-scaled format has its own scales, so scales= can only be 'swizzled'.")
    if own.scale or not scales:
        return [(1, own.block), (1, own.block)] if own.scale else []

    def block(text: str) -> Block | None:
        found = re.fullmatch("([1-9][0-9]{0,8})x([1-9][0-9]{0,8})", text)
        return (int(found[1]), int(found[2])) if found else _BLOCKS.get(text)

    named = [block(text.strip()) for text in str(scales).lower().split("+")]
    if len(named) > 2 or None in named:
        raise ArgumentError(f"scales must be tensor, row, a block such as 1x128, or two joined by +; got {scales!r}.")
    return [found for found in (named[0], named[-1]) if found]
