"""Give each thread those rows of an MMA's register operand whose packed weights lie together in shared memory.

The rows of an MMA are independent, so threads may hold them in any order if the accumulator has the same.
"""

from dataclasses import replace

import numpy as np

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common import quads
from tilesched.arch.common.fragments import WARP_ROWS
from tilesched.arch.common.matrices import matrices
from tilesched.ir.dtypes import BITS
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Expr, Var
from tilesched.ir.lowered.layout import LANE, RowOrder, warp_index
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Statement, transform
from tilesched.ir.rewrite import loads
from tilesched.lower.unit import Unit, blaming, role_of

_NIBBLE, _NIBBLES = 4, 8


def order_rows(unit: Unit) -> Unit:
    """Only where all reductions are MMAs that agree. Others would combine rows by the usual order of fragments."""
    orders = {_preferred(unit, task) for task in unit.tasks if task.combiner}
    if len(orders) != 1 or (order := orders.pop()) is None:
        return unit

    def ordered(task: Statement) -> list[Statement] | None:
        return [replace(task, row_order=order)] if isinstance(task, Task) and task.combiner else None

    return replace(unit, body=transform(unit.body, ordered))


def _preferred(unit: Unit, mma: Task) -> RowOrder | None:
    kind, warps = instruction_of(mma).kind, unit.roles[role_of(mma)].warps
    if not kind or kind.sparse or warps % 2 or unit.storage.memory(mma.name) != "register":
        return None
    with blaming(mma):
        x = matrices(mma)
    if unit.storage.memory(x.a.buffer) != "register" or BITS[x.a.dtype] != 16:
        return None
    writer = next(task for task in unit.tasks if task.name == x.a.buffer)
    own = {v: axis.var for index, axis in zip(x.a.indices, writer.spatial, strict=True) for v in index.variables}
    if any(unit.storage.memory(name) == "register" for name in writer.sources):
        return None
    return _for_nibbles(unit, writer, own[x.m.var], own[x.k.var], warps)


def _for_nibbles(unit: Unit, writer: Task, row: Var, k: Var, warps: int) -> RowOrder | None:
    """The order for an operand that is unpacked from a tile of words, along whose lines its rows run."""
    for word in writer.reads:
        is_tile = unit.storage.memory(word.buffer) == "shared" and BITS[word.dtype] == 32 and not loads(*word.indices)
        fields = quads.bit_fields(writer.value, word) if is_tile and k in word.variables else {}
        if list(fields.values()) != [_NIBBLE] or k in word.indices[-1].variables:
            continue
        if row not in (word.indices[-1] - row).variables:  # one vector has the words of two adjacent rows
            return RowOrder(warp_index(warps) * WARP_ROWS + LANE // 4 * 2, 1)
        if row not in (word.indices[-1] - row // _NIBBLES).variables:
            return _by_halfwords(next(iter(fields)).children[1], row, warps)
    return None


def _by_halfwords(count: Expr, row: Var, warps: int) -> RowOrder | None:
    """For words of eight rows. `ldmatrix.trans` gives a quad one halfword, of which each of two warps takes a byte."""
    if count.variables != {row} or loads(count):
        return None
    stored = np.argsort(evaluate(count, {row: np.arange(_NIBBLES)})).tolist()
    nibble, byte, half = stored[1], stored[2], stored[4]
    if stored != [n % 2 * nibble + n // 2 % 2 * byte + n // 4 * half for n in range(_NIBBLES)]:
        return None
    warp = warp_index(warps)
    return RowOrder((warp // 2 * 4 + LANE // 8) * _NIBBLES + LANE // 4 % 2 * half + warp % 2 * byte, nibble)
