"""Store 16-bit accumulator fragments to global memory in whole 32-byte sectors.

A quad of lanes holds 16 bytes of a row, half a sector, in each register. So neighbouring lanes swap one register of
every two, and each then stores 8 bytes.
"""

from tilesched.arch.common.banks import Store
from tilesched.arch.common.lanes import shuffle_xor
from tilesched.arch.common.memory import shifted, starts_a_vector
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import equal, select
from tilesched.ir.lowered.layout import LANE
from tilesched.ir.lowered.task import Task

_APART = 8  # columns between a lane's registers


def in_whole_sectors(task: Task, site: Site, stores: list[Store]) -> list[Store]:
    if site.storage.memory(task.name) != "global" or BITS[task.target.dtype] != 16 or task.store or not task.axes:
        return stores
    assert task.layout
    rows = task.layout.positions[:-1]
    is_fragment = LANE not in (task.layout.thread[-1] - LANE % 4 * 2).variables
    if not is_fragment or any((x[:, ::2] != x[:, 1::2]).any() for x in rows):
        return stores
    even, left, result = equal(LANE % 2, 0), {store[0]: store for store in stores}, []
    for first, words, conditions in stores:
        if left.pop(first, None) is None:
            continue
        start = shifted(first, LANE % 2 * _APART + LANE % 4 // 2 * 4 - LANE % 4 * 2)
        later = left.get(shifted(first, _APART))
        is_pair = later and len(conditions) == len(later[2]) == 2 and len({*conditions, *later[2]}) == 1
        if not (later and is_pair and starts_a_vector(site.storage, start, 4)):
            result.append((first, words, conditions))
            continue
        del left[later[0]]
        a, b = (site.code.register("pair", "uint32", x) for x in (words[0], later[1][0]))
        other = shuffle_xor(site.code, select(even, b, a), 1)
        result.append((start, [select(even, a, other), select(even, other, b)], [conditions[0]] * 4))
    return result
