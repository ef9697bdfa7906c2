"""`wgmma`. Each warp does its own 16 rows, when it waits for them."""

from functools import lru_cache, partial

import numpy as np

from tests.emulator.formats import as_accumulated, elements, is_family
from tests.emulator.machine import RANK_SHIFT
from tests.emulator.memory import require, swizzled
from tests.emulator.scalars import lanes, reader, uniform, wrapped
from tests.emulator.sparse import spread
from tests.emulator.table import instruction


@lru_cache(4096)
def _addresses(descriptor, first, count, transposed, depth):
    """Of `count` rows (along M or N) by `depth` halfwords. PTX ISA, "Matrix Descriptor Format", "Canonical Layouts"."""
    start, leading, stride = ((descriptor >> at & 0x3FFF) << 4 for at in (0, 16, 32))
    assert descriptor >> 46 & 0xFFFF == 0, "a base offset is not modelled"
    swizzle = (0, 128, 64, 32)[descriptor >> 62 & 3]
    row, k = np.arange(first, first + count)[:, None], np.arange(depth)
    require(transposed or not 0 < swizzle < 2 * depth, "rows that are wider than their swizzle have no layout")
    if transposed and swizzle:
        offset = row * 2 % swizzle + row * 2 // swizzle * leading + k % 8 * swizzle + k // 8 * stride
    elif transposed:
        offset = row % 8 * 2 + row // 8 * stride + k % 8 * 16 + k // 8 * leading
    elif swizzle:
        offset = row % 8 * swizzle + row // 8 * stride + k * 2
    else:
        offset = row % 8 * 16 + row // 8 * stride + k % 8 * 2 + k // 8 * leading
    return swizzled(start + offset, swizzle)


def _from_shared(warp, descriptor, first, count, transposed, depth=16):
    addresses = _addresses(descriptor, first, count, transposed, depth) + (warp.block.rank << RANK_SHIFT)
    return warp.block.shared.read(addresses, 2).astype("uint16")


# PTX ISA, "Register Fragments": element e of lane l is in row l // 4 + e // 2 % 2 * 8,
# and in column e // 4 * 8 + l % 4 * 2 + e % 2. That holds for A and for the accumulator.
def _matrix(fragments):
    return fragments.reshape(-1, 2, 2, 8, 4).transpose(1, 3, 0, 4, 2).reshape(16, -1)


def _fragments(matrix):
    return matrix.reshape(2, 8, -1, 4, 2).transpose(2, 0, 4, 1, 3).reshape(-1, 32)


@instruction(r"wgmma\.mma_async(\.sp)?\.sync\.aligned\.m64n(\d+)k(\d+)\.([fs]32)\.(\w+)\.(\w+)")
def _multiply(operands, sparse, n, k, summed, a_kind, b_kind):
    """PTX ISA, "wgmma.mma_async": only floats have signs, and only those of 16 bits can be transposed."""
    n, k = int(n), int(k) // (2 if sparse else 1)
    step = 16 if summed == "s32" and n > 32 else 8
    exists = is_family(k, summed, a_kind, b_kind) and n % step == 0 and n <= 256
    require(exists, f"there is no wgmma.m64n{n}k{k} of {a_kind} by {b_kind} into {summed}")
    accumulator = [(x.buffer, x.indices[0].value) for x in operands[: n // 2]]
    rest = [reader(x) for x in operands[n // 2 :]]
    held = rest[:4] if operands[n // 2].dtype == "uint32" else []
    assert k == 16 or not (sparse or (held and k != 32)), "tf32 fragments and narrow sparse MMAs are not modelled"
    # Like the fragments of A, the metadata is read as late as can be.
    metadata = rest.pop(len(held) + 1 + (not held)) if sparse else None
    names = (
        ["a"] * (not held)
        + ["b", *["selector"] * bool(sparse), "accumulates"]
        + ["a_sign", "b_sign"] * (summed == "f32")
    )
    names += (["a_transposed"] * (not held) + ["b_transposed"]) * (k == 16)
    require(len(held) + len(names) == len(rest), f"wgmma of {a_kind} takes {', '.join(names)}")

    def finish(warp, b, accumulates, a=None, selector=0, a_sign=1, b_sign=1, a_transposed=0, b_transposed=0):
        if held:
            # An 8-bit A has columns 4 * (l % 4) to + 3 of each 16: as halfwords, those of a 16-bit A.
            words = np.array([lanes(get(warp.values)) for get in held])
            a_bits = _matrix(np.stack([words & 0xFFFF, words >> 16], axis=1)).astype("uint16")
        else:
            a_bits = _from_shared(warp, a, warp.number % 4 * 16, 16, a_transposed)
        rows = elements(a_bits, a_kind)
        rows = spread(rows, metadata(warp.values), selector) if sparse else rows
        b_bits = _from_shared(warp, b, 0, n, b_transposed, 32 if sparse else 16)
        result = _fragments(rows * (a_sign * b_sign) @ elements(b_bits, b_kind).T)
        if accumulates:
            result += np.array([lanes(warp.values[name][r]) for name, r in accumulator])
        result = as_accumulated(result, a_kind, warp.cluster.capability)
        if summed == "s32":
            result = wrapped(result.astype("int64"), "int32")
        for (name, r), value in zip(accumulator, result, strict=True):
            warp.values[name][r] = value

    def issue(warp, mask):
        issued = {name: uniform(get(warp.values), mask) for name, get in zip(names, rest[len(held) :], strict=True)}
        warp.uncommitted["wgmma"].append(partial(finish, warp, **issued))

    return issue


@instruction(r"wgmma\.commit_group\.sync\.aligned")
def _commit(operands):
    return lambda warp, mask: warp.commit("wgmma")


@instruction(r"wgmma\.wait_group\.sync\.aligned")
def _wait(operands):
    return lambda warp, mask: warp.drain("wgmma", operands[0])
