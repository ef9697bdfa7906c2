"""Cut a copy into TMA boxes, and derive its tensor map."""

import itertools
import math
from dataclasses import dataclass, replace

from tilesched.arch.common.memory import check_inside
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.instruction import Copier, Unfit
from tilesched.arch.site import Site, Storage
from tilesched.arch.sm90.views import View, box_of, dimensions_of, view_of
from tilesched.ir.dtypes import BITS, byte_count
from tilesched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Call,
    Expr,
    Load,
    Var,
    as_int,
    call,
    cast,
    const,
    divides,
    equal,
    less,
    linear,
    maximum,
    minimum,
    product,
    select,
)
from tilesched.ir.lowered.layout import ATOM_ROWS, SharedLayout
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import u32
from tilesched.ir.predicates import conjuncts
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.regions import with_edges_in_store
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.signature import Tensor
from tilesched.ir.text import show
from tilesched.runtime.plan import TensorMap, stride_of

# The limits of cuTensorMapEncodeTiled.
ALIGNMENT = 16
LONGEST_BOX = 256
MOST_DIMENSIONS = 5
_LONGEST_EXTENT = 2**31 - 2**16  # leaves room for a box beyond the edge
PADDED_COLUMNS, PADDED_ALIGNMENT = 128, 32
"""Where TMA pads elements, boxes and rows are multiples of so many elements, and strides of so many bytes."""
_LINE = 128
"""The alignment of a box in shared memory, in bytes. The swizzle is a function of the address."""


def accepts(op: Operation, program: Program, source: str, destination: str) -> None:
    value = op.value
    if op.combiner or not isinstance(value, Load) or not op.axes:
        raise Unfit(
            "TMA only copies, and this computes. Stage its operand with cache_read, or its result with cache_write."
        )
    if (program.by_name[value.buffer].memory, program.by_name[op.name].memory) != (source, destination):
        raise Unfit("it must copy between global and shared memory.")
    tensor = program.by_name[value.buffer if source == "global" else op.name]
    box_of(op, view_of(op, value, tensor).access) if source == "global" else dimensions_of(op, value)
    check_addressable(tensor)
    if op.store:
        _check_store(op := op if isinstance(op, Task) else with_edges_in_store(op), tensor)
    ends = [end for edge in op.axes[-1].edges if destination == "global" and (end := as_int(edge))]
    if ends and (row := byte_count(min(ends), value.dtype)) % ALIGNMENT:
        raise Unfit(f"it writes {row:,} bytes of each row of {op.name}, and TMA stores only multiples of {ALIGNMENT}.")


def _check_store(op: Operation, tensor: Tensor) -> None:
    """A tile that is stored through an index must be one box, of which all or nothing is stored."""
    view = view_of(op, Load(op.name, op.written_at, op.value.dtype), tensor)
    dimensions_of(op, view.access)
    first, last = ({axis.var: end * (axis.size - 1) for axis in op.axes} for end in (ZERO, ONE))
    for test in (x for x in conjuncts(view.unchecked(op.is_stored)) if not x.variables.isdisjoint(first)):
        moves = [term for term in linear(test.children[0])[0] if not term.variables.isdisjoint(first)]
        is_monotonic = isinstance(test, Call) and test.op == "lt" and len(moves) == 1 and moves[0] in first
        if not (is_monotonic and substitute(test, first) is substitute(test, last)):
            raise Unfit(f"TMA stores whole boxes, and {op.name} only where {show(test)}.")
    if not divides(8 * ALIGNMENT, substitute(op.written_at[-1], first) * BITS[op.value.dtype]):
        raise Unfit(f"its boxes must start at multiples of {ALIGNMENT} bytes in a row of {op.name}.")


def check_addressable(tensor: Tensor) -> None:
    if len(tensor.shape) > MOST_DIMENSIONS:
        raise Unfit(f"{tensor.name} has {len(tensor.shape)} dimensions; TMA addresses up to {MOST_DIMENSIONS}.")
    if (columns := as_int(tensor.shape[-1])) is not None and (row := byte_count(columns, tensor.dtype)) % ALIGNMENT:
        raise Unfit(f"the rows of {tensor.name} take {row:,} bytes, and TMA addresses only multiples of {ALIGNMENT}.")
    if any(extent.high == 0 or extent.low >= 2**31 for extent in tensor.shape):
        raise Unfit(f"TMA needs each extent of {tensor} to be from 1 to 2^31 - 1.")


COPIER = Copier(ALIGNMENT, check_addressable)


@dataclass(frozen=True)
class Boxes:
    """A copy cut into boxes of equal height, each one swizzle panel wide."""

    view: View
    smem: Load
    rows: Axis | None
    height: int
    corners: list[dict[Var, Expr]]
    dimensions: dict[Var, int]
    gathered: bool
    """Each group of rows has its own source address, so the tensor map's bounds do not mask them."""

    @property
    def gmem(self) -> Load:
        return self.view.access


def boxes_of(task: Task, storage: Storage, peers: int = 1) -> Boxes:
    """Cut `task` into boxes, short enough for `peers` multicasting blocks to load an equal share of the rows."""
    assert isinstance(task.value, Load)
    loading = storage.memory(task.name) == "shared"
    gmem, smem = (task.value, task.target) if loading else (task.target, task.value)
    view, layout = view_of(task, gmem, storage.buffers[gmem.buffer]), storage.shared(smem.buffer)
    if storage.is_scales(smem.buffer):
        raise Unfit("block scales are placed in words of four, so TMA needs them swizzled. Use cp.async.")
    is_padded = storage.formats.get(smem.buffer) == "padded"
    if BITS[gmem.dtype] == 6 and not is_padded:
        raise Unfit("TMA moves 6-bit floats only for the tensor cores.")
    *outer, columns = (axis for axis in task.axes if axis.size is not ONE)
    sizes = dict(zip(task.axes, task.sizes, strict=True))
    if not all(sizes.values()):
        raise Unfit("TMA needs a tile of constant size.")
    if not loading and sizes[columns] % layout.panel_columns:
        raise Unfit(
            f"a swizzle of {layout.swizzle} bytes stores {layout.panel_columns} columns at a time, "
            f"and the tile has {sizes[columns]}. Use a narrower swizzle."
        )
    check_inside(storage, smem)
    rows = (
        outer[-1]
        if outer and (layout.row(smem.indices) - outer[-1].var).variables.isdisjoint([outer[-1].var])
        else None
    )
    steps: dict[Axis, list[Expr]] = {axis: [const(i) for i in range(sizes[axis])] for axis in outer}
    steps[columns] = [const(i) for i in range(0, sizes[columns], layout.panel_columns)]
    height, (run, dimensions) = 1, box_of(task, view.access)
    if run and not rows:
        raise Unfit(f"it gathers rows, which must be neighbours in {smem.buffer}.")
    padded = [task.axes[n] for n in task.zeroed] + ([rows] if run and rows else [])
    if any(axis.var in task.owns.variables for axis in padded):
        raise Unfit("its pieces overlap, and one's zeros would overwrite the next. Split by factors that divide.")
    atom = 1 if run and layout.pitch == _LINE else ATOM_ROWS
    if rows and task.bands:
        height, steps[rows] = task.bands.height, [task.bands.first + offset for offset in task.bands.offsets]
        steps[columns] = [task.bands.left + i for i in range(0, task.bands.width, layout.panel_columns)]
    elif rows:
        share = sizes[rows] // peers if sizes[rows] % (peers * ATOM_ROWS) == 0 else sizes[rows]
        height = next(
            h
            for h in range(min(share, LONGEST_BOX), 0, -1)
            if math.gcd(share, run or 0) % h == 0 and (h == share or h % atom == 0 or h == 1)
        )
        steps[rows] = [const(i) for i in range(0, sizes[rows], height)]
    corners = [{axis.var: i for axis, i in zip(steps, at, strict=True)} for at in itertools.product(*steps.values())]
    for corner in corners:
        if not divides(
            layout.alignment if atom > 1 else _LINE,
            layout.offset([substitute(i, corner) for i in smem.indices], swizzled=False),
        ):
            raise Unfit(
                f"its boxes must start at multiples of {atom} rows and {layout.panel_columns} columns of {smem.buffer}."
            )
        if not divides(8 * ALIGNMENT, substitute(gmem.indices[-1], corner) * layout.bits):
            raise Unfit(f"its boxes must start at multiples of {ALIGNMENT} bytes in a row of {gmem.buffer}.")
        if is_padded and not divides(PADDED_COLUMNS, substitute(gmem.indices[-1], corner)):
            raise Unfit(f"its boxes must start at multiples of {PADDED_COLUMNS} columns of {gmem.buffer}.")
    return Boxes(view, smem, rows, height, corners, dimensions, bool(run))


def varies(e: Expr) -> bool:
    return bool(loads(e)) or any(v.kind not in ("size", "scalar") for v in e.variables)


def rows_left(task: Task, storage: Storage, boxes: Boxes) -> Expr | None:
    """The number of valid rows of a load, if the rest must be masked and the tensor map's bounds cannot do so."""
    rows = boxes.rows
    is_zeroed = rows is not None and task.axes.index(rows) in task.zeroed
    if rows is None or not (is_zeroed or boxes.gathered):
        return None
    ends = [edge - rows.start for edge in rows.edges]
    if not boxes.gathered:
        ends = [end for end in ends if varies(end + boxes.gmem.indices[boxes.dimensions[rows.var]] - rows.var)]
    if ends and is_zeroed and storage.shared(task.name).pitch != _LINE:
        raise Unfit(f"to stop at any row, as {rows.var.name} does, it needs a swizzle of {_LINE} bytes.")
    return minimum(*ends) if ends else None


def tensor_map_of(task: Task, site: Site, boxes: Boxes) -> Var:
    return site.arguments.tensor_map(_recipe_of(task, site, boxes))


def windows_of(task: Task, site: Site, boxes: Boxes) -> tuple[Var, Expr] | None:
    """A tensor map with which one box stops at any row, and the number of the tensor's rows. None if there is none.

    It has one more dimension, over overlapping windows of a box's height. A box that starts within a window ends beyond
    it, where TMA fills in zeros. The driver's manual does not promise that dimensions may overlap, and the simulator
    refuses that, so it is kept to Hopper, on which it has run.
    """
    if not site.target.supports("wgmma"):
        return None
    recipe, rows = _recipe_of(task, site, boxes), boxes.rows
    if boxes.gathered or not rows or rows.size.high != boxes.height or len(recipe.box) == MOST_DIMENSIONS:
        return None
    d, extents, strides, box = boxes.dimensions[rows.var], recipe.extents, recipe.strides, recipe.box
    if extents[d].high < boxes.height:
        return None
    windows = replace(
        recipe,
        extents=(*extents[:d], maximum(extents[d] - rows.size + 1, 1), rows.size, *extents[d + 1 :]),
        strides=(*strides[: d + 1], *strides[d:]),
        box=(*box[:d], 1, *box[d:]),
    )
    return site.arguments.tensor_map(windows), extents[d]


def _recipe_of(task: Task, site: Site, boxes: Boxes) -> TensorMap:
    """The copy's tensor map. Its extents end with the valid indices, so TMA zero-fills or drops what lies beyond."""
    tensor, layout = site.storage.buffers[boxes.gmem.buffer], site.storage.shared(boxes.smem.buffer)
    storing, view = tensor.name == task.name, boxes.view
    extents, box, dimensions = list(view.shape), [1] * len(view.shape), boxes.dimensions
    for n, axis in enumerate(task.axes):
        if not storing and (n not in task.zeroed or (axis is boxes.rows and boxes.gathered)):
            continue
        for edge in axis.edges:
            if task.store:
                d = boxes.gmem.indices.index(axis.start + task.index(axis))
            else:
                d = n if storing else dimensions.get(axis.var, n)
            end = edge - axis.start + boxes.gmem.indices[d] - task.index(axis)
            if varies(end):
                if storing and axis is not task.axes[-1]:  # threads store the partial boxes
                    continue
                if not storing and axis is boxes.rows:  # shorter boxes load the partial tile
                    continue
                raise Unfit(
                    f"{axis.var.name} ends at {show(edge)}, which varies within the kernel; "
                    "along a row, TMA stops only at a fixed edge."
                )
            extents[d] = minimum(extents[d], end)
        if storing and axis.start.low < 0:
            raise Unfit("TMA does not store at negative indices.")
    box[-1] = layout.panel_columns
    if boxes.rows and boxes.rows.var in dimensions:
        box[dimensions[boxes.rows.var]] = boxes.height
    strides = tuple(byte_count(stride_of(tensor.name, d), tensor.dtype) for d in view.dimensions[:-1])
    require = site.arguments.require
    for d in (d for d in range(len(tensor.shape)) if d not in view.dimensions):
        inner = min(x for x in view.dimensions if x > d)
        is_dense = equal(
            stride_of(tensor.name, d), stride_of(tensor.name, inner) * product(tensor.shape[d + 1 : inner + 1])
        )
        require(call("or", less(tensor.shape[d], 2), is_dense), f"the rows of {tensor.name} are evenly spaced")
    site.arguments.require_aligned_rows(tensor, ALIGNMENT)
    for stride in strides:
        require(less(0, stride), f"the strides of {tensor.name} are positive")
    for extent in extents:
        require(call("and", less(0, extent), less(extent, _LONGEST_EXTENT)), f"{tensor.name} is not empty")
    if storing:
        require(
            equal(byte_count(extents[-1], tensor.dtype) % ALIGNMENT, 0),
            f"the rows of {tensor.name} take a multiple of {ALIGNMENT} bytes",
        )
    if site.storage.formats.get(boxes.smem.buffer) == "padded":
        site.arguments.require_aligned_rows(tensor, PADDED_ALIGNMENT)
        require(equal(extents[-1] % PADDED_COLUMNS, 0), f"the rows of {tensor.name} are a multiple of {PADDED_COLUMNS}")
        return TensorMap(tensor.name, 1, tuple(extents), strides, tuple(box), layout.swizzle, False, BITS[tensor.dtype])
    together = _per_byte(layout)
    if together > 1:
        require(equal(extents[-1] % together, 0), f"the rows of {tensor.name} are read in whole bytes")
    extents[-1], box[-1] = extents[-1] // together, box[-1] // together
    element = byte_count(together, tensor.dtype)
    return TensorMap(tensor.name, element, tuple(extents), strides, tuple(box), layout.swizzle, task.is_atomic)


def _per_byte(layout: SharedLayout) -> int:
    """Elements per byte, at least 1: unless it pads them, TMA moves 4-bit elements as bytes."""
    return max(8 // layout.bits, 1)


def operands_of(
    scalars: Scalars, boxes: Boxes, corner: dict[Var, Expr], stage: Expr, valid: Expr = TRUE
) -> tuple[Expr, list[Expr]]:
    """A box's address and coordinates. One that is not `valid` lies outside the tensor, and so holds zeros."""
    layout, row = scalars.site.storage.shared(boxes.smem.buffer), boxes.rows and boxes.rows.var
    offset = layout.offset([scalars.value(substitute(i, corner)) for i in boxes.smem.indices], swizzled=False)
    indices = (select(valid, i, const(-LONGEST_BOX)) if row in i.variables else i for i in boxes.gmem.indices)
    *outer, last = (substitute(i, corner) for i in indices)
    coordinates = (last // _per_byte(layout), *reversed(outer))
    return u32(stage + offset), [cast("int32", scalars.value(_saturated(i))) for i in coordinates]


def _saturated(coordinate: Expr) -> Expr:
    """Clamp a coordinate that may exceed 32 bits, so that it stays out of bounds and does not wrap back in."""
    fits = coordinate.low >= -(2**31) and coordinate.high < 2**31
    if fits or not (loads(coordinate) or any(var.kind == "grid" for var in coordinate.variables)):
        return coordinate
    return minimum(maximum(coordinate, -LONGEST_BOX), _LONGEST_EXTENT)
