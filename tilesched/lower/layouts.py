"""Infer register layouts outward from the tensor cores, converting through shared memory where two disagree."""

import itertools
import math
import operator
from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.look_back import LOOK_BACK
from tilesched.arch.common.vectors import common_width
from tilesched.arch.target import THREAD_REGISTERS
from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import BITS, arithmetic_type
from tilesched.ir.expr import ONE, TRUE, ZERO, Expr, Load, cast, const, counter
from tilesched.ir.lowered.layout import (
    WARP_SIZE,
    Placement,
    RegisterLayout,
    coalesced_layout,
    fragment_layout,
    vector_layout,
)
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Alloc, Axis, Body, Buffer, Statement, transform
from tilesched.ir.ranges import certain_reads
from tilesched.ir.rewrite import rewrite_loads
from tilesched.ir.text import unique
from tilesched.lower.accesses import axes_along, in_registers, is_whole
from tilesched.lower.peeling import find_peels
from tilesched.lower.stencils import slides_in_registers, stencil_layout, with_taps
from tilesched.lower.unit import Unit, blaming, role_of, tasks_in


def infer_layouts(unit: Unit) -> Unit:
    inference = _Inference(unit)
    inference.seed()
    inference.propagate()
    body = transform(unit.body, lambda node: inference.resolve(node) if isinstance(node, Task) else None)
    storage = replace(inference.storage, packed=frozenset(inference.packed))
    return replace(unit, body=_unrolled_alike(body), storage=storage)


def _unrolled_alike(body: Body) -> Body:
    """Give a piece that reads no registers after unrolling the same layout as the other pieces of its tile."""
    known = {(task.name, *task.sizes): task.layout for task in tasks_in(body) if task.layout and not task.combiner}

    def adopt(task: Statement) -> list[Statement] | None:
        if isinstance(task, Task) and not task.layout and not task.combiner:
            return [replace(task, layout=known.get((task.name, *task.sizes)))]
        return None

    return transform(body, adopt)


class _Inference:
    def __init__(self, unit: Unit) -> None:
        self.unit, self.tasks = unit, unit.tasks
        self.storage = replace(unit.storage.copy(), registers={})
        self.known = self.storage.registers
        self.packed: set[str] = set()
        self.stencils: set[str] = set()
        self.exchanges: dict[str, str] = {}  # all conversions of a buffer pass through the same shared memory
        self.parts: dict[tuple[str, tuple[int, ...]], str] = {}  # and so do all its reductions across warps
        self.warps = {
            t.name: unit.roles[role_of(t)].warps for t in self.tasks if self.storage.memory(t.name) == "register"
        }

    def in_registers(self, task: Task) -> list[Load]:
        return in_registers(self.storage, task)

    def dictated(self, task: Task) -> tuple[RegisterLayout, dict[str, RegisterLayout]] | None:
        layouts = instruction_of(task).layouts
        with blaming(task):
            return layouts(task, self.storage, self.unit.roles[role_of(task)].warps) if layouts else None

    def seed(self) -> None:
        for name, warps in self.warps.items():
            count = -(-math.prod(self.storage.shapes[name]) // (warps * WARP_SIZE))
            if count > 2 * THREAD_REGISTERS:
                raise ScheduleError(
                    f"build: the {list(self.storage.shapes[name])} tile of {name} needs {count:,} registers in each "
                    f"thread of {warps} warps; a thread has {THREAD_REGISTERS}. "
                    "Use a smaller tile, more warps, or shared memory."
                )
        for task in self.tasks:
            for name, layout in (self.dictated(task) or (None, {}))[1].items():
                self.known.setdefault(name, layout)
                bits = BITS[self.storage.buffers[name].dtype]
                self.packed |= {name} if bits == 16 or (bits == 8 and instruction_of(task).kind) else set()
        for task in filter(self.is_lone_stencil, self.tasks):
            if task.name not in self.known and (boxes := stencil_layout(task, self.storage, self.warps[task.name])):
                self.known[task.name] = boxes
                self.stencils.add(task.name)

    def is_lone_stencil(self, task: Task) -> bool:
        """Whether a stencil's boxes can be the layout of all tiles. Their lanes suit no shuffle and no broadcast."""
        if not (slides_in_registers(task, self.storage) and is_whole(self.storage, task, task.target)):
            return False
        others = [x for x in self.tasks if x.name != task.name and self.in_registers(x)]
        is_alike = len({tuple(sorted(self.storage.shapes[name])) for name in self.warps}) == 1
        return is_alike and not any(x.combiner for x in others)

    def propagate(self) -> None:
        while unknown := [name for name in self.warps if name not in self.known]:
            for task in self.tasks:
                wanting = [access for access in self.in_registers(task) if access.buffer not in self.known]
                for layout in self.candidates(task)[:1] if wanting else ():
                    for access in wanting:
                        self.adopt(task, layout, access)
            later = (way(task) for way in (self.adopt_in_pieces, self.adopt_fragments) for task in self.tasks)
            if not any(name in self.known for name in unknown) and not any(later):
                largest = max(unknown, key=lambda name: math.prod(self.storage.shapes[name]))
                self.known[largest] = self.default(largest)

    def default(self, name: str) -> RegisterLayout:
        """The default layout: each thread holds vectors as wide as the loads and stores along the rows allow."""
        shape, warps = self.storage.shapes[name], self.warps[name]
        wide = [d for d, extent in enumerate(shape) if extent > 1]
        along = {d: axes_along(self.storage, self.tasks, name, d) for d in wide}
        tasks = [task for pairs in along.values() for task, _ in pairs]
        if not tasks or not all(is_whole(self.storage, task, x) for task in tasks for x in self.in_registers(task)):
            return coalesced_layout(shape, warps)  # pieces would cut across runs
        peel = next(iter(find_peels(self.unit, name).values()), None)
        width = peel.width if peel else common_width(self.storage, along[wide[-1]])
        runs = [width if d == wide[-1] else 1 for d in range(len(shape))]
        return vector_layout(shape, warps, runs, [d for d in wide if any(axis.reduced for _, axis in along[d])])

    def adopt(self, task: Task, layout: RegisterLayout, access: Load) -> None:
        """Give a buffer the task's layout, if the task accesses all of it."""
        if is_whole(self.storage, task, access):
            self.known.setdefault(access.buffer, layout.of_buffer(task.placement(access) or ()))

    def adopt_in_pieces(self, task: Task) -> bool:
        """Give a reduction that is written in pieces the layout of one piece, repeated. Returns whether it could."""
        placement, layouts = task.placement(task.target), self.candidates(task)
        if not (task.combiner and layouts and placement) or task.name in self.known or task.name not in self.warps:
            return False
        sizes = [1 if axis is None else task.sizes[axis] for axis, _ in placement]
        shape = self.storage.shapes[task.name]
        if any(extent % size for extent, size in zip(shape, sizes, strict=True)):
            return False
        piece = layouts[0].of_buffer(tuple((axis, 0) for axis, _ in placement))
        for d in (d for d, extent in enumerate(shape) if extent > sizes[d]):
            held = {int(start) + r[d] for start in set(piece.positions[d].flat) for r in piece.registers}
            if held != set(range(sizes[d])):
                return False  # elements would be missing, or threads would hold stale copies of the next piece's
        corners = itertools.product(*(range(0, extent, size) for extent, size in zip(shape, sizes, strict=True)))
        registers = tuple(tuple(map(operator.add, corner, r)) for corner in corners for r in piece.registers)
        self.known[task.name] = replace(piece, registers=registers)
        return True

    def adopt_fragments(self, task: Task) -> bool:
        """Load a tile that an epilogue reads in pieces straight into fragments. Returns whether there was one."""
        for layout, access in itertools.product(self.candidates(task)[:1], self.in_registers(task)):
            name, shape = access.buffer, self.storage.shapes[access.buffer]
            (writer, *others), wide = (
                [x for x in self.tasks if x.name == name],
                [d for d, n in enumerate(shape) if n > 1],
            )
            is_loaded = not (others or writer.combiner) and self.in_registers(writer) == [writer.target]
            is_tile = len(wide) == 2 and shape[wide[0]] % (16 * layout.warps) == 0 and shape[wide[1]] % 8 == 0
            if name in self.known or not (is_loaded and is_tile and is_whole(self.storage, writer, writer.target)):
                continue
            if task.registers_read(layout, access, own := fragment_layout(shape, layout.warps, wide[0], wide[1])):
                self.known[name] = own
                self.packed |= {name} if BITS[access.dtype] == 16 else set()
                return True
        return False

    def candidates(self, task: Task) -> list[RegisterLayout]:
        """The layouts that a task could take from register buffers which span all its unrolled axes."""
        accesses = self.in_registers(task)
        spread = {v for access in accesses for v in access.variables}
        unrolled = {
            n for n, axis in enumerate(task.axes) if axis.size is not ONE and (not axis.reduced or axis.var in spread)
        }
        reduced = range(len(task.spatial), len(task.axes))
        found = []
        for access in accesses:
            placement = task.unpermuted(access)
            if access.buffer in self.known and placement is not None and unrolled <= {axis for axis, _ in placement}:
                layout = self.known[access.buffer].of_operation(placement, task.sizes)
                if (
                    all(task.sizes[n] for n in unrolled)
                    and self.agrees(task, layout, access)
                    and not self.is_partial(task, access, placement)
                    and (not reduced or layout.butterfly(reduced) is not None)
                ):
                    found.append(layout)
        return found

    def is_partial(self, task: Task, access: Load, placement: Placement) -> bool:
        """Whether a buffer's layout would lack some of the task's points, because the access leaves its tile.

        A select may read it at only some points. A permuted read leaves it at other points than `placement` does.
        """
        ends = [(shift, shift + (1 if axis is None else task.sizes[axis])) for axis, shift in placement]
        leaves = any(a < 0 or b > n for (a, b), n in zip(ends, self.storage.shapes[access.buffer], strict=True))
        is_selected = access is not task.target and access not in certain_reads(task.value)
        return leaves and (is_selected or task.placement(access) is None)

    def agrees(self, task: Task, layout: RegisterLayout, access: Load) -> bool:
        return task.registers_read(layout, access, self.known[access.buffer]) is not None

    def resolve(self, task: Task) -> list[Statement]:
        if dictated := self.dictated(task):
            for access in (x for x in self.in_registers(task) if task.scan and not self.agrees(task, dictated[0], x)):
                return self.convert(task, access)
            if instruction_of(task) is LOOK_BACK and (part := dictated[0].warp_part([len(task.spatial)])) is not ZERO:
                return self.across_warps(task, dictated[0], part)
            return [replace(task, layout=dictated[0])]
        accesses = self.in_registers(task)
        if not accesses:
            return [task]
        options = [
            (layout, [x for x in accesses if not self.agrees(task, layout, x)]) for layout in self.candidates(task)
        ]
        options = sorted(
            (option for option in options if task.target not in option[1]), key=lambda option: len(option[1])
        )
        if options and not options[0][1]:
            layout = options[0][0]
            if not layout.registers:  # a piece of a nested split that lies wholly beyond its tile
                return []
            if task.name in self.stencils and slides_in_registers(task, self.storage):
                return [with_taps(replace(task, layout=layout), self.storage)]
            part = layout.warp_part(range(len(task.spatial), len(task.axes)))
            return [replace(task, layout=layout)] if part is ZERO else self.across_warps(task, layout, part)
        reads = options[0][1] if options else [x for x in accesses if x is not task.target]
        if not reads:
            raise ScheduleError(
                f"build: {task.name} is written in pieces that cut across its threads' registers. "
                "Split it by larger factors, or keep it in shared memory."
            )
        return self.convert(task, max(reads, key=lambda x: len(x.variables & {axis.var for axis in task.reduced})))

    def across_warps(self, task: Task, layout: RegisterLayout, part: Expr) -> list[Statement]:
        """Reduce across warps: each writes its partial result to shared memory, and these combine in a fixed order."""
        count, dtype = part.high + 1, task.target.dtype
        var = counter(unique("part", [axis.var.name for axis in task.axes]), "offset", count)
        parts, shape = Axis(var, ZERO, const(count), ()), (count, *task.sizes[: len(task.spatial)])
        name = self.parts.setdefault((task.name, shape), unique(f"{task.name}_warps", self.storage.buffers))
        extents = tuple(map(const, shape))
        self.storage.buffers[name], self.storage.shapes[name] = Buffer(name, extents, dtype, "shared"), shape
        slot = Load(name, (var, *map(task.index, task.spatial)), dtype)
        own = RegisterLayout(layout.warps, (part, *layout.thread), tuple((0, *r) for r in layout.registers))
        first = replace(task, name=name, axes=(parts, *task.axes), target=slot, fresh=TRUE, layout=own)
        axes, value = (*task.spatial, replace(parts, reduced=True)), cast(arithmetic_type(dtype), slot)
        second = replace(task, axes=axes, value=value, instruction=None)
        return [Alloc(name, (ZERO,) * len(shape), extents), first, *self.resolve(second)]

    def convert(self, task: Task, access: Load) -> list[Statement]:
        source, shape = self.storage.buffers[access.buffer], self.storage.shapes[access.buffer]
        name = self.exchanges.setdefault(source.name, unique(f"{source.name}_exchange", self.storage.buffers))
        self.storage.buffers[name], self.storage.shapes[name] = replace(source, name=name, memory="shared"), shape
        axes = tuple(Axis(counter(f"i{d}", "offset", n), ZERO, const(n), ()) for d, n in enumerate(shape))
        indices = tuple(ZERO if axis.size is ONE else axis.var for axis in axes)
        copy = Task(
            name,
            axes,
            Load(source.name, indices, source.dtype),
            role=task.role,
            target=Load(name, indices, source.dtype),
        )
        reader = task.changed(
            lambda e: rewrite_loads(e, lambda x: Load(name, x.indices, x.dtype) if x.buffer == source.name else None)
        )
        alloc = Alloc(name, (ZERO,) * len(shape), tuple(axis.size for axis in axes))
        copies, readers = self.resolve(copy), self.resolve(reader)
        return [alloc, *copies, *readers] if readers else []  # a piece beyond its tile reads nothing
