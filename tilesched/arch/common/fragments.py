"""Register fragments of the accumulator, and optionally of A, for `mma.sync` and `wgmma`."""

from tilesched.arch.common.matrices import matrices
from tilesched.arch.instruction import Unfit
from tilesched.arch.site import Site, Storage
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import Load
from tilesched.ir.lowered.layout import RegisterLayout, fragment_layout
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Axis
from tilesched.ir.text import show

WARP_ROWS = 16


def fragment_layouts(
    task: Task, storage: Storage, warps: int, across: int = 1
) -> tuple[RegisterLayout, dict[str, RegisterLayout]]:
    x = matrices(task)

    def of(access: Load, columns: Axis, run: int = 2) -> RegisterLayout:
        spans = [next(d for d, i in enumerate(access.indices) if axis.var in i.variables) for axis in (x.m, columns)]
        return fragment_layout(storage.shapes[access.buffer], warps, spans[0], spans[1], across, run, task.row_order)

    layouts = {task.name: of(task.target, x.n)}
    if storage.memory(x.a.buffer) == "register":
        layouts[x.a.buffer] = of(x.a, x.k, 32 // BITS[x.a.dtype])
    sizes = [1 if axis.reduced else size for axis, size in zip(task.axes, task.sizes, strict=True)]
    return fragment_layout(
        sizes, warps, task.axes.index(x.m), task.axes.index(x.n), across, order=task.row_order
    ), layouts


def register_numbers(task: Task, site: Site, access: Load, layout: RegisterLayout) -> list[int]:
    placement = task.placement(access)
    found = None if placement is None else layout.locate(placement, site.storage.registers[access.buffer])
    if found is None:
        raise Unfit(f"{show(access)} does not fall on whole fragments of its registers.")
    return found


def accumulator(task: Task, site: Site) -> list[Load]:
    """The accumulator's registers: four for each 8 columns, ordered by row block and then by column."""
    assert task.layout
    return [site.register(task.name, r) for r in register_numbers(task, site, task.target, task.layout)]


def held_operand(task: Task, site: Site) -> list[Load]:
    """A's 32-bit registers, ordered like the accumulator; empty if A is not in registers."""
    x = matrices(task)
    if site.storage.memory(x.a.buffer) != "register":
        return []
    sizes = [size if axis in (x.m, x.k) else 1 for axis, size in zip(task.axes, task.sizes, strict=True)]
    run = 32 // BITS[x.a.dtype]
    layout = fragment_layout(
        sizes, site.warps, task.axes.index(x.m), task.axes.index(x.k), run=run, order=task.row_order
    )
    return [site.register(x.a.buffer, r // run) for r in register_numbers(task, site, x.a, layout)[::run]]
