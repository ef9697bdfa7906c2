"""Windows over the last dimensions of a tensor, for convolutions and pooling."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.indices import Shape, axis, volume
from tilesched.autotune.backend.graph.values import Unsupported, Value
from tilesched.ir.expr import Const, Expr, Var, all_of, const, equal, less, maximum, minimum, product, select, wrap

Term = Callable[[Expr, list[Expr], list[Expr]], Expr]
"""What is reduced, given an element, the result's indices and the element's pixel."""


def each(values: Sequence[Any], rank: int) -> list[int]:
    """One number for each dimension of an image."""
    if not all(isinstance(x, int) for x in values):
        raise Unsupported("its window has a symbolic size, stride or padding")
    return list(values) * (rank // len(values))


def padded(
    builder: Builder, x: Value, reach: Shape, before: Sequence[int], fill: float, apart: Sequence[int] = ()
) -> Value:
    """The image `x`, an operand, with `fill` in `before` pixels in front, behind up to `reach`, and between pixels."""
    rank, apart = x.rank - len(reach), apart or [1] * len(reach)
    is_reached = all(builder.sizes.formula(n - m).high <= 0 for n, m in zip(reach, x.shape[rank:], strict=True))
    if is_reached and not any(before) and set(apart) == {1}:
        return x
    extents = [builder.sizes.variable_for(n) if n.children else n for n in reach]
    axes = [axis(n) for n in (*x.shape[:rank], *extents)]
    tests, pixel = list[Expr](), list[Expr]()
    for i, p, step, n in zip(axes[rank:], before, apart, x.shape[rank:], strict=True):
        tests += [less(-1, i - p), less(i - p, n * step), equal((i - p) % step, 0)]
        pixel.append((i - p) // step)
    element = x.at([*axes[:rank], *pixel])
    value = select(all_of(tests), element, wrap(fill, element))
    return replace(builder.rigid([axes[d] for d in builder.order_of(x)], value, x.dtype), axes=tuple(axes))


@dataclass(frozen=True)
class Windows:
    image: Shape

    def reduce(
        self,
        builder: Builder,
        x: Value,
        shape: Shape,
        fill: float,
        combiner: str,
        dtype: str,
        term: Term = lambda element, *_: element,
    ) -> Value:
        """An element for each window. What lies outside the image is `fill`."""
        axes = [axis(n) for n in shape]
        element, pixel, taps = self._element(builder, x, shape, axes, fill)
        laid = [axes[d] for d in builder.order_of(x)]
        return replace(builder.rigid(laid, term(element, [*axes], pixel), dtype, combiner, taps), axes=tuple(axes))

    def _element(
        self, builder: Builder, x: Value, shape: Shape, at: Sequence[Var], fill: float
    ) -> tuple[Expr, list[Expr], list[Var]]:
        """An element of a window, its pixel, and the axes that count through the window."""
        raise NotImplementedError

    def count(self, window: Sequence[Expr]) -> Expr:
        """What an average divides by."""
        raise NotImplementedError

    def last_with(self, pixel: Sequence[Expr]) -> list[Expr]:
        """The last window that may have `pixel`."""
        raise NotImplementedError

    @property
    def overlaps(self) -> list[int]:
        """The most windows that have one pixel, along each dimension."""
        raise NotImplementedError


@dataclass(frozen=True)
class Sliding(Windows):
    sizes: list[int]
    strides: list[int]
    padding: list[int]
    gaps: list[int]
    counts_padding: bool = True
    divisor: int | None = None

    @classmethod
    def of(
        cls,
        image: Shape,
        sizes: Sequence[int],
        strides: Sequence[int] = (),
        padding: Sequence[int] = (0,),
        gaps: Sequence[int] = (1,),
    ) -> "Sliding":
        rank = len(image)
        return cls(image, each(sizes, rank), each(strides or sizes, rank), each(padding, rank), each(gaps, rank))

    @property
    def _spans(self) -> list[int]:
        return [(size - 1) * gap for size, gap in zip(self.sizes, self.gaps, strict=True)]

    def _element(
        self, builder: Builder, x: Value, shape: Shape, at: Sequence[Var], fill: float
    ) -> tuple[Expr, list[Expr], list[Var]]:
        rank, taps = len(self.image), [axis(const(size)) for size in self.sizes]
        reach = [(n - 1) * s + span + 1 for n, s, span in zip(shape[-rank:], self.strides, self._spans, strict=True)]
        slid = [i * s + r * gap for i, s, r, gap in zip(at[-rank:], self.strides, taps, self.gaps, strict=True)]
        element = padded(builder, x, tuple(reach), self.padding, fill).at([*at[:-rank], *slid])
        return element, [i - p for i, p in zip(slid, self.padding, strict=True)], taps

    def count(self, window: Sequence[Expr]) -> Expr:
        lengths = []
        for i, n, size, s, p in zip(window, self.image, self.sizes, self.strides, self.padding, strict=True):
            margin = p if self.counts_padding else 0
            lengths.append(minimum(i * s - p + size, n + margin) - maximum(i * s - p, -margin))
        return wrap(self.divisor) if self.divisor else product(lengths)

    def last_with(self, pixel: Sequence[Expr]) -> list[Expr]:
        return [(y + p) // s for y, p, s in zip(pixel, self.padding, self.strides, strict=True)]

    @property
    def overlaps(self) -> list[int]:
        return [span // s + 1 for span, s in zip(self._spans, self.strides, strict=True)]


@dataclass(frozen=True)
class _Uneven(Windows):
    """So many windows that they cover the image. They may differ in size, and overlap."""

    places: Shape

    @property
    def _extents(self) -> list[tuple[int, int]]:
        return [(n.high, m.high) for n, m in zip(self.image, self.places, strict=True)]

    def _ends(self, window: Sequence[Expr]) -> list[tuple[Expr, Expr]]:
        return [(i * n // m, ((i + 1) * n + m - 1) // m) for i, (n, m) in zip(window, self._extents, strict=True)]

    def _element(
        self, builder: Builder, x: Value, shape: Shape, at: Sequence[Var], fill: float
    ) -> tuple[Expr, list[Expr], list[Var]]:
        rank, taps = len(self.image), [axis(const(min(n // m + 2, n))) for n, m in self._extents]
        starts, stops = zip(*self._ends(at[-rank:]), strict=True)
        pixel = [start + r for start, r in zip(starts, taps, strict=True)]
        element = x.at([*at[:-rank], *pixel])
        return select(all_of(map(less, pixel, stops)), element, wrap(fill, element)), pixel, taps

    def count(self, window: Sequence[Expr]) -> Expr:
        return volume(stop - start for start, stop in self._ends(window))

    def last_with(self, pixel: Sequence[Expr]) -> list[Expr]:
        return [((y + 1) * m - 1) // n for y, (n, m) in zip(pixel, self._extents, strict=True)]

    @property
    def overlaps(self) -> list[int]:
        return [min(m // n + 2, m) for n, m in self._extents]


def adaptive(image: Shape, places: Shape) -> Windows:
    if not all(isinstance(extent, Const) for extent in (*image, *places)):
        raise Unsupported("its image has a symbolic size")
    if any(n.high % m.high for n, m in zip(image, places, strict=True)):
        return _Uneven(image, places)
    return Sliding.of(image, [n.high // m.high for n, m in zip(image, places, strict=True)])
