"""Decoupled look-back: blocks publish their tiles' totals in global memory, and later blocks of the launch poll them.

An entry is a 32-bit total and a ready flag. One relaxed 64-bit access moves both, so no fence is needed (PTX ISA,
"Memory Consistency Model"). A launch before zeroes the entries, and one more after them that counts the tiles.
"""

from tilesched.arch.common import memory
from tilesched.arch.common.maps import target_at
from tilesched.arch.common.numbers import reinterpret
from tilesched.arch.common.reductions import combine, combine_lanes
from tilesched.arch.common.scalars import Point, Scalars, points_of
from tilesched.arch.instruction import Instruction
from tilesched.arch.site import Site, Storage
from tilesched.ir.dtypes import INDEX, is_float, size_of
from tilesched.ir.expr import ZERO, Call, Expr, Load, all_of, cast, const, equal, less, select
from tilesched.ir.lowered.layout import WARP_SIZE, RegisterLayout, spread_layout
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import THREAD, Code, While, u32
from tilesched.ir.program import Buffer, Operation, identity
from tilesched.ir.rewrite import substitute
from tilesched.runtime.plan import address_of, stride_of

PUBLISHED_TYPES = ("float32", "int32")
TICKET_BYTES = 4
_BATCH = 8  # the entries that a thread loads before it tests any


def publishes(op: Operation) -> bool:
    return op.instruction == PUBLISH.name


def take_ticket(code: Code, entries: Buffer, slot: Expr) -> Expr:
    """How many blocks have started before this one. `slot` is the address of a word of shared memory."""
    tiles, ticket = len(entries.shape) - 2, code.register("ticket", "uint32")
    offset = (entries.shape[tiles] - 1) * stride_of(entries.name, tiles) * size_of(entries.dtype)
    with code.when(equal(THREAD, 0)):
        code.ptx("atom.relaxed.gpu.global.add.u32", ticket, cast("uint64", address_of(entries.name) + offset), u32(1))
        code.ptx("st.shared.b32", u32(slot), ticket)
    code.ptx("bar.sync", u32(0))
    code.ptx("ld.shared.b32", ticket, u32(slot))
    return cast(INDEX, ticket)


def _publish(task: Task, site: Site) -> None:
    assert task.layout
    scalars, holder = Scalars(site, task), task.layout.first_holder(range(len(task.axes)))
    for point in points_of(task, site):
        entry = Call("pack", (memory.bits_of(scalars.value(task.value, point), task.target.dtype), u32(1)), "uint64")
        with site.code.when(all_of([holder, scalars.is_valid(task.axes, point)])):
            address = site.global_address(target_at(task, point), True)
            site.code.ptx("st.relaxed.gpu.global.b64", cast("uint64", address), entry)


def _layouts(task: Task, storage: Storage, warps: int) -> tuple[RegisterLayout, dict[str, RegisterLayout]]:
    """All threads share out the earlier tiles."""
    ones = [1] * len(task.spatial)
    return spread_layout(threads := [*ones, warps * WARP_SIZE], warps, threads, [*ones, 1]), {}


def _look_back(task: Task, site: Site) -> None:
    """Each thread combines every so-manyth entry, in an order that does not depend on when they become ready."""
    assert task.layout and task.combiner
    code, dtype, threads, (tile,), (source,) = (
        site.code,
        task.target.dtype,
        site.warps * WARP_SIZE,
        task.reduced,
        task.reads,
    )
    corner = Point({axis.var: task.layout.thread[n] for n, axis in enumerate(task.spatial)})
    neutral = cast(dtype, identity(task.combiner, dtype))
    total = code.register("total", dtype, neutral)

    def load(entry: Load, number: Expr) -> None:
        at = tuple(substitute(index, corner.coordinates | {tile.var: number}) for index in source.indices)
        address = site.global_address(Load(source.buffer, at, dtype), True)
        code.ptx("ld.relaxed.gpu.global.b64", entry, cast("uint64", address))

    with (
        code.when(Scalars(site).value(task.validity(task.spatial), corner)),
        code.loop("first", tile.size, site.thread, const(_BATCH * threads)) as first,
    ):
        batch = [(code.register("entry", "uint64", const(1, "uint64")), first + n * threads) for n in range(_BATCH)]
        for entry, number in batch:
            with code.when(less(number, tile.size)):
                load(entry, number)
        for entry, number in batch:
            bits = cast(INDEX, reinterpret("int64", entry))
            with code.inside(While((), equal(bits, ZERO))):
                load(entry, number)
            term = reinterpret(dtype, u32(bits)) if is_float(dtype) else cast(dtype, bits)
            code.assign(total, combine(task, site, total, select(less(number, tile.size), term, neutral)))
    combine_lanes(task, site, total, task.layout.butterfly([len(task.spatial)]) or [])
    if site.storage.memory(task.name) == "register":
        code.assign(site.register(task.name, 0), total)
    else:
        holder = task.layout.first_holder(range(len(task.spatial)))
        memory.store(site, target_at(task, corner), [memory.bits_of(total, dtype)], guard=holder)


PUBLISH = Instruction("publish", "publish", "each", _publish, suits=lambda *_: False, needs="threads")
LOOK_BACK = Instruction(
    "look-back", "look-back", "each", _look_back, suits=lambda *_: False, layouts=_layouts, needs="threads"
)
"""Only the primitive `look_back` selects these two."""
