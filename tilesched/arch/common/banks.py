"""Store 32-bit accumulator fragments to swizzled shared memory without bank conflicts.

Half a warp stores 32 bytes in each of four rows at once. The 128-byte swizzle puts those of rows 2n and 2n + 1 in the
same banks. So the lanes with odd rows take each two stores that are 64 bytes apart in the opposite order.
"""

from collections.abc import Sequence

from tilesched.arch.common.memory import shifted
from tilesched.arch.common.numbers import reinterpret
from tilesched.arch.site import Site
from tilesched.ir.expr import TRUE, Call, Expr, Load, equal, select
from tilesched.ir.lowered.layout import LANE
from tilesched.ir.lowered.task import Task

Store = tuple[Load, list[Expr], Sequence[Expr]]
"""A vector's first element, its words, and the condition of each element."""

_SWIZZLE, _APART = 128, 16  # bytes; columns


def staggered(task: Task, site: Site, stores: list[Store]) -> list[Store]:
    if site.storage.memory(task.name) != "shared" or task.target.dtype != "float32" or len(task.axes) < 2:
        return stores
    assert task.layout
    rows, columns = task.layout.thread[-2:]
    is_fragment = all(LANE not in e.variables for e in (rows - LANE // 4, columns - LANE % 4 * 2))
    if not is_fragment or site.storage.shared(task.name).swizzle != _SWIZZLE:
        return stores
    is_whole = all(len(words) == 2 and set(conditions) == {TRUE} for _, words, conditions in stores)
    if not is_whole or not all(isinstance(x, Call) and x.op == "reinterpret" for _, words, _ in stores for x in words):
        return stores
    odd, left = LANE // 4 % 2, {first: words for first, words, _ in stores}
    result: list[Store] = []

    def picked(for_even: list[Expr], for_odd: list[Expr]) -> list[Expr]:
        pairs = zip(for_even, for_odd, strict=True)
        return [reinterpret(x.dtype, select(equal(odd, 0), x.children[0], y.children[0])) for x, y in pairs]

    for first, words, conditions in stores:
        if left.pop(first, None) is None:
            continue
        if later := left.pop(shifted(first, _APART), None):
            result.append((shifted(first, odd * _APART), picked(words, later), conditions))
            result.append((shifted(first, _APART - odd * _APART), picked(later, words), conditions))
        else:
            result.append((first, words, conditions))
    return result
