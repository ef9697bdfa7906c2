"""Where the layouts of 4-bit weights keep each weight, and conversions on the host to ours."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.errors import ArgumentError

BITS, TO_A_WORD, ZERO_POINT = 4, 8, 8
_QUAD = 4  # the threads that share a row of a tensor-core fragment


@dataclass(frozen=True)
class Packing:
    """The order of a line of nibbles in its words. Its methods take TE expressions and NumPy arrays alike."""

    interleaved: bool = False
    """Neighbours lie in the two halves of a word, so that one mask extracts a pair."""
    words: int = 1
    """So many interleaved words take pairs in turn."""

    def length(self, count: Any) -> Any:
        span = TO_A_WORD * self.words
        return (count + span - 1) // span * self.words

    def word(self, index: Any) -> Any:
        return index // (TO_A_WORD * self.words) * self.words + index // 2 % self.words

    def shift(self, index: Any) -> Any:
        if self.interleaved:
            return index // (2 * self.words) % (TO_A_WORD // 2) * BITS + index % 2 * 16
        return index % TO_A_WORD * BITS

    def field(self, word: Any, index: Any) -> Any:
        return (word >> self.shift(index)) & (2**BITS - 1)

    def unpack(self, words: NDArray[Any]) -> NDArray[Any]:
        index = np.arange(words.shape[-1] * TO_A_WORD, dtype="int32")
        return np.asarray(self.field(words[..., self.word(index)], index), "uint8")

    def pack(self, nibbles: NDArray[Any]) -> NDArray[np.int32]:
        index = np.arange(self.length(nibbles.shape[-1]) * TO_A_WORD)
        padded = np.pad(nibbles, [(0, 0)] * (nibbles.ndim - 1) + [(0, index.size - nibbles.shape[-1])])
        stored = padded[..., np.lexsort((self.shift(index), self.word(index)))].astype("uint8")
        return np.ascontiguousarray(stored[..., ::2] | stored[..., 1::2] << BITS).view("<i4")


@dataclass(frozen=True)
class Layout:
    packing: Packing
    is_checkpoint: bool = False
    """K is the weights' first dimension, and zero points are packed along N."""
    along_n: bool = False
    """A word holds weights of one K, and not of one N."""
    zeros_offset: int = 0
    """What was subtracted from each word of zero points."""


LAYOUTS = {
    "plain": Layout(Packing()),
    "fragments": Layout(Packing(interleaved=True, words=_QUAD)),
    "gptq": Layout(Packing(), is_checkpoint=True, zeros_offset=0x11111111),
    "gptq_v2": Layout(Packing(), is_checkpoint=True),
    "awq": Layout(Packing(interleaved=True), is_checkpoint=True, along_n=True),
}


def layout_of(name: object, is_checkpoint: bool | None = None) -> Layout:
    known = {key: x for key, x in LAYOUTS.items() if is_checkpoint in (None, x.is_checkpoint)}
    if (layout := known.get(str(name).strip().lower())) is None:
        raise ArgumentError(f"layout must be one of {', '.join(known)}, not {name!r}.")
    return layout


def pack_int4(weights: NDArray[Any], layout: str = "plain") -> NDArray[np.int32]:
    """Integers from -8 to 7, each stored plus 8, eight to a word along the rows, as `int4_gemm` reads that layout."""
    packing = layout_of(layout, is_checkpoint=False).packing
    if (weights := np.asarray(weights)).dtype.kind not in "iu" or not weights.ndim:
        raise ArgumentError(f"pack_int4 takes rows of integers, not {weights.dtype} of shape {weights.shape}.")
    if (outside := np.argwhere((weights < -ZERO_POINT) | (weights >= ZERO_POINT))).size:
        place = outside[0].tolist()
        raise ArgumentError(f"The weight at {place} is {weights[tuple(place)]}; four bits hold -8 to 7.")
    return packing.pack(weights.astype("int8") + ZERO_POINT)


def repack_int4(
    layout: str,
    qweight: NDArray[Any],
    scales: NDArray[Any],
    qzeros: NDArray[Any] | None = None,
    g_idx: NDArray[Any] | None = None,
) -> tuple[NDArray[Any], ...]:
    """A checkpoint's tensors as the inputs after `A` of `int4_gemm(layout="fragments")`, one for each that is given."""
    source, scales = layout_of(layout, is_checkpoint=True), np.asarray(scales)
    qweight = _words("qweight", qweight)
    weights = source.packing.unpack(qweight).T if source.along_n else source.packing.unpack(qweight.T)
    n, k = weights.shape
    if scales.ndim != 2 or scales.shape[1] != n:
        raise ArgumentError(
            f"As {layout}, qweight has {n} outputs, so scales must be [groups, {n}], not {scales.shape}."
        )
    others = [scales]
    if qzeros is not None:
        others.append(source.packing.unpack(_words("qzeros", qzeros) + source.zeros_offset))
        if others[-1].shape != scales.shape:
            raise ArgumentError(f"qzeros must be [{len(scales)}, {n // TO_A_WORD}], not {np.shape(qzeros)}.")
    if g_idx is not None:
        others.append(_sorted_by_group(np.asarray(g_idx), k, len(scales)))
        weights = weights[:, others[-1]]
    return LAYOUTS["fragments"].packing.pack(weights), *map(np.ascontiguousarray, others)


def _words(name: str, array: NDArray[Any]) -> NDArray[np.int32]:
    if (array := np.asarray(array)).dtype != "int32" or array.ndim != 2:
        raise ArgumentError(f"{name} must be a matrix of int32, not {array.dtype} of shape {array.shape}.")
    return array


def _sorted_by_group(g_idx: NDArray[Any], k: int, groups: int) -> NDArray[np.int32]:
    if g_idx.shape != (k,):
        raise ArgumentError(f"g_idx must name a group for each of {k} inputs, but has the shape {g_idx.shape}.")
    expected = np.arange(k) // max(int(np.count_nonzero(g_idx == 0)), 1)
    if not np.array_equal(np.sort(g_idx), expected) or expected.max(initial=0) != groups - 1:
        raise ArgumentError(f"g_idx must name {groups} groups of equal size. Otherwise keep the checkpoint's layout.")
    return np.argsort(g_idx, kind="stable").astype("int32")
