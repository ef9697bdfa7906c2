"""Tensor maps and the copies that use them (PTX ISA, "Tensors"; CUDA driver API, cuTensorMapEncodeTiled)."""

import math
from functools import partial

import numpy as np

from tests.emulator.barriers import mbarrier
from tests.emulator.machine import RANK_SHIFT
from tests.emulator.memory import require, swizzled
from tests.emulator.scalars import reader, uniform
from tests.emulator.table import instruction


class TensorMap:
    """Dimensions are in the tensor's order, the contiguous one last."""

    def __init__(self, region, element, extents, strides, box, swizzle):
        require(1 <= len(box) <= 5 and all(1 <= n <= 256 for n in box), f"a box of {box} cannot be encoded")
        require(all(1 <= n <= 2**32 for n in extents), f"extents of {extents} cannot be encoded")
        require(all(0 <= s < 2**40 and s % 16 == 0 for s in strides), f"strides of {strides} cannot be encoded")
        row = box[-1] * element
        require(row % 16 == 0 and swizzle in (0, row), f"rows of {row} bytes do not fill a swizzle of {swizzle}")
        self.region, self.element, self.extents, self.box, self.swizzle = region, element, extents, box, swizzle
        self.strides, self.bytes = (*strides, element), math.prod(box) * element

    def far(self, corner):
        """Which elements of the box lie inside the tensor, and their addresses."""
        require(corner[-1] * self.element % 16 == 0, "a box does not start at a multiple of 16 bytes")
        inside, addresses = True, self.region.base
        indices = np.ix_(*(np.arange(at, at + n) for at, n in zip(corner, self.box, strict=True)))
        for index, extent, stride in zip(indices, self.extents, self.strides, strict=True):
            inside, addresses = inside & (index >= 0) & (index < extent), addresses + index * stride
        return inside, addresses[inside]

    def near(self, address):
        require(address % 128 == 0, "a box in shared memory is not aligned to 128 bytes")
        return swizzled(address + np.arange(0, self.bytes, self.element), self.swizzle).reshape(self.box)


def _issued(operands, warp, mask):
    require(np.count_nonzero(mask) == 1, "several lanes issue one TMA copy")
    values = (get(warp.values) for get in operands)
    return [value if isinstance(value, TensorMap) else uniform(value, mask) for value in values]


@instruction(
    r"cp\.async\.bulk\.tensor\.(\d)d\.shared::cluster\.global\.mbarrier::complete_tx::bytes"
    r"(\.multicast::cluster)?(\.cta_group::2)?(\.L2::cache_hint)?"
)
def _load(operands, rank, multicast, paired, hinted):
    """With `.cta_group::2`, each destination signals in the block of its pair that is odd or even as the barrier's."""
    operands, rank = [reader(x) for x in (operands[:-1] if hinted else operands)], int(rank)

    def land(tensor, block, near, data, signalled, barrier):
        require(block.running and signalled.running, "a TMA load lands in a block that has left")
        block.shared.write(near, tensor.element, data)
        barrier.signal(expected_bytes=-tensor.bytes)

    def step(warp, mask):
        address, tensor, *rest = _issued(operands, warp, mask)
        inside, far = tensor.far(rest[:rank][::-1])
        data = np.zeros(tensor.box, f"uint{8 * tensor.element}")
        data[inside] = tensor.region.read(far, tensor.element)
        for peer in [r for r in range(16) if rest[-1] >> r & 1] if multicast else [warp.block.rank]:
            shift = peer - warp.block.rank << RANK_SHIFT
            block, near = warp.cluster.block_of(address + shift), tensor.near(address + shift)
            at = rest[rank] + ((peer // 2 - warp.block.rank // 2) * 2 << RANK_SHIFT if paired else shift)
            signalled = warp.cluster.block_of(at)
            apart = signalled.rank ^ block.rank
            require(apart <= bool(paired), f"a TMA load into block {block.rank} cannot signal block {signalled.rank}")
            barrier = mbarrier(signalled, at)
            block.shared.write(near, tensor.element, np.iinfo(data.dtype).max)  # it may land at any time from now
            warp.cluster.transfers.append((barrier, partial(land, tensor, block, near, data, signalled, barrier)))

    return step


@instruction(r"cp\.async\.bulk\.tensor\.\dd\.global\.shared::cta\.tile\.bulk_group")
def _store(operands):
    operands = [reader(x) for x in operands]

    def step(warp, mask):
        tensor, *corner, address = _issued(operands, warp, mask)
        require(min(corner) >= 0, "a TMA store starts at a negative index")
        (inside, far), near, width = tensor.far(corner[::-1]), tensor.near(address), tensor.element
        warp.uncommitted["bulk"].append(
            lambda: tensor.region.write(far, width, warp.block.shared.read(near, width)[inside])
        )

    return step


@instruction(r"cp\.async\.bulk\.commit_group")
def _commit(operands):
    return lambda warp, mask: warp.commit("bulk")


@instruction(r"cp\.async\.bulk\.wait_group(?:\.read)?")
def _wait(operands):
    return lambda warp, mask: warp.drain("bulk", operands[0])
