"""Elementwise tasks over a register layout: into registers, or into memory with the widest vector stores."""

from collections.abc import Callable, Sequence
from functools import partial, reduce

from tilesched.arch.common import banks, memory, numbers, peeling, sectors
from tilesched.arch.common.scalars import Point, Scalars, in_window, points_of
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS, is_narrow, is_packed, packed_group
from tilesched.ir.expr import FALSE, TRUE, ZERO, Call, Expr, Load, all_of, call
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import u32
from tilesched.ir.rewrite import loads, substitute

_SAME_BYTES = 0x3210  # for `prmt`, in which 4 names the second operand's first byte
_MIN_PARTIAL_VECTOR = 4


def target_at(task: Task, point: Point, scalars: Scalars | None = None) -> Load:
    """The element that a point stores. `scalars` loads the indices that come from tensors."""
    indices = (
        scalars.value(i, point) if scalars and loads(i) else substitute(i, point.coordinates)
        for i in task.target.indices
    )
    return Load(task.name, tuple(indices), task.target.dtype)


def fills_its_tile(task: Task, site: Site) -> bool:
    """Whether the task writes its whole tile. It may then write past the edges too, leaving no element undefined."""
    shifts = (index - task.index(axis) for index, axis in zip(task.target.indices, task.spatial, strict=True))
    same_shape = tuple(task.sizes[: len(task.spatial)]) == site.storage.shapes.get(task.name)
    return same_shape and all(shift.bounds == (0, 0) for shift in shifts)


def is_own_register(task: Task, site: Site, point: Point) -> Expr:
    if fills_its_tile(task, site):
        return TRUE
    return call("and", in_window(task.spatial, point), Scalars(site).value(task.owns, point))


def map_registers(task: Task, site: Site) -> None:
    if site.storage.memory(task.name) != "register":
        map_to_memory(task, site)
        return
    code, scalars, points = site.code, Scalars(site, task), points_of(task, site)
    if task.name in site.storage.packed and _is_copy_of_packed(task, site):
        _copy_words(task, site)
        return
    if task.name in site.storage.packed:
        by_register = {point.registers[task.target]: point for point in points}
        run = 32 // BITS[task.target.dtype]
        scalars.load_by_quads([by_register[n] for n in sorted(by_register)])
        for n in sorted(by_register)[::run]:
            word = scalars.stored_word([by_register[n + lane] for lane in range(run)])
            with code.when(scalars.value(task.owns, by_register[n])):
                code.assign(site.register(task.name, n // run), word)
        return
    values: list[Expr] = []
    if is_narrow(dtype := task.target.dtype) and isinstance(task.value, Call) and task.value.op == "cast":
        for pair in zip(points[::2], points[1::2], strict=False):  # one cvt rounds two values
            word = scalars.stored_word(pair)
            values += [numbers.part(word, n, BITS[dtype]) for n in range(2)]
    for n, point in enumerate(points):
        value = values[n] if n < len(values) else scalars.stored(point)
        with code.when(is_own_register(task, site, point)):
            code.assign(site.register(task.name, point.registers[task.target]), value)


def _is_copy_of_packed(task: Task, site: Site) -> bool:
    source, layouts = task.value, site.storage.registers
    is_packed_tile = isinstance(source, Load) and source.buffer in site.storage.packed
    return is_packed_tile and source.children == task.target.indices and layouts[task.sources[0]] == layouts[task.name]


def _copy_words(task: Task, site: Site) -> None:
    """ptxas would elide a `mov`, though `wgmma` may be reading the target while the source is written, and would then
    serialise the `wgmma`. It cannot see that this `prmt` is the identity."""
    selector = u32(_SAME_BYTES + 4 * (site.warp % 2))
    for n in range(site.storage.words(task.name)):
        word = site.register(task.sources[0], n)
        site.code.ptx("prmt.b32", site.register(task.name, n), word, word, selector)


def map_to_memory(task: Task, site: Site, batch: int | None = None) -> None:
    """Compute all values of each `batch` of points before storing any, so that no load waits behind a store."""
    assert task.layout
    scalars, points, dtype = Scalars(site, task), points_of(task, site), task.target.dtype
    holder = task.layout.first_holder(range(len(task.axes)))
    checked = tuple(axis for n, axis in enumerate(task.axes) if n not in task.zeroed and not fills_its_tile(task, site))
    remaining: dict[Load, tuple[Point, Expr]] = {}

    def is_written(point: Point) -> Expr:
        if is_packed(dtype):  # rows are even, so both halves of a byte are written or neither
            column = task.axes[-1].var
            point = Point(point.coordinates | {column: point.coordinates.get(column, ZERO) // 2 * 2}, point.registers)
        inside = call("and", in_window(task.axes, point), scalars.is_valid(checked, point))
        return all_of([holder, inside, scalars.value(task.owns if task.zeroed else task.is_stored, point)])

    def is_vector(first: Load, length: int) -> bool:
        vector = [memory.shifted(first, n) for n in range(length)]
        if not memory.starts_a_vector(site.storage, first, length) or any(x not in remaining for x in vector):
            return False
        conditions = {remaining[x][1] for x in vector}
        return len(conditions) == 1 or (length >= _MIN_PARTIAL_VECTOR and FALSE not in conditions)

    if count := peeling.vector_length(task, site, task.target):
        _map_to_peeled_rows(task, site, scalars, count, is_written)
        return
    batch = batch or max(len(points), 1)
    if task.is_partial and len({target_at(task, p) for p in points}) < len(points):
        batch = 1  # several sources name one element
    for start in range(0, len(points), batch):
        remaining.update({target_at(task, p, scalars): (p, is_written(p)) for p in points[start : start + batch]})
        stores: list[banks.Store] = []
        while remaining:
            target = next(iter(remaining))
            length = next((n for n in memory.vector_widths(dtype) if is_vector(target, n)), 1)
            vector, conditions = zip(*(remaining.pop(memory.shifted(target, n)) for n in range(length)), strict=True)
            together = memory.word_length(dtype, length)
            words = [scalars.stored_word(vector[n : n + together]) for n in range(0, length, together)]
            stores.append((target, words, conditions))
        for store in sectors.in_whole_sectors(task, site, banks.staggered(task, site, stores)):
            _store_vector(site, scalars.addresses, *store)


def _map_to_peeled_rows(
    task: Task, site: Site, scalars: Scalars, count: int, is_written: Callable[[Point], Expr]
) -> None:
    assert task.peel
    vectors: dict[peeling.Vector, dict[int, Point]] = {}
    for point in points_of(task, site):
        row = target_at(
            task, Point(point.coordinates | {task.axes[task.peel.axis].var: ZERO}, point.registers), scalars
        )
        vector, place = peeling.Vector.around(task, row, point.coordinates, count)
        vectors.setdefault(vector, {})[place] = point
    together, stores = memory.word_length(task.target.dtype, count), []
    for vector, held in vectors.items():
        points = [held.get(n, held[0]) for n in range(count)]  # a layout may lack the slots beyond its tile
        words = [scalars.stored_word(points[n : n + together]) for n in range(0, count, together)]
        stores.append((vector, words, [is_written(held[n]) if n in held else FALSE for n in range(count)]))
    for store in stores:
        peeling.store_vector(site, scalars.addresses, *store)


def _store_vector(
    site: Site, addresses: memory.Addresses, first: Load, words: list[Expr], conditions: Sequence[Expr]
) -> None:
    """One vector store, with element-wise stores instead where an edge cuts the vector."""
    whole, together = all_of(conditions), len(conditions) // len(words)
    if whole is not FALSE:
        memory.store(site, first, words, len(conditions), whole, addresses)
    if len(set(conditions)) > 1:
        with site.code.when(call("and", call("not", whole), reduce(partial(call, "or"), conditions))):
            inner, group = memory.Addresses(site), packed_group(first.dtype)
            for n, condition in list(enumerate(conditions))[::group]:
                word = words[n // together]
                bits = numbers.part(word, n % together // group, BITS[first.dtype] * group) if together > 1 else word
                memory.store(site, memory.shifted(first, n), [bits], group, condition, inner)
