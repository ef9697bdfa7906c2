"""The tensor memory accelerator: one thread copies boxes between global and shared memory."""

import itertools
import math
from dataclasses import dataclass

from tilesched.arch.common import memory, numbers
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.instruction import Instruction, Queue, Unfit
from tilesched.arch.site import Site, Storage
from tilesched.ir.dtypes import BITS, byte_count
from tilesched.ir.expr import (
    ONE,
    TRUE,
    ZERO,
    Expr,
    Load,
    Var,
    all_of,
    as_int,
    call,
    cast,
    const,
    divides,
    equal,
    less,
    minimum,
    weighted_sum,
)
from tilesched.ir.layout import ATOM_ROWS, LANE, WARP_SIZE
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.signature import Tensor
from tilesched.ir.task import Task
from tilesched.ir.text import show
from tilesched.ir.thread import u32
from tilesched.runtime.plan import TensorMap, stride_of

# The limits of cuTensorMapEncodeTiled.
ALIGNMENT = 16
LONGEST_BOX = 256
MOST_DIMENSIONS = 5


def _dimensions(op: Operation, access: Load) -> dict[Var, int]:
    """The dimension of `access` that each axis longer than one steps along."""
    wide = [axis.var for axis in op.axes if axis.size is not ONE]
    found = {}
    for d, index in enumerate(access.indices):
        if used := [var for var in wide if var in index.variables]:
            if used[0] in found or not (index - used[0]).variables.isdisjoint(wide):
                raise Unfit(f"TMA moves boxes, and {show(access)} is none.")
            found[used[0]] = d
    if list(found) != wide or (wide and found[wide[-1]] != len(access.indices) - 1) or op.axes[-1].size is ONE:
        raise Unfit(
            f"TMA keeps the order of dimensions and needs a run of the last, which {show(access)} does not give."
        )
    return found


def _accepts(op: Operation, program: Program, source: str, destination: str) -> None:
    value = op.value
    if op.combiner or not isinstance(value, Load) or not op.axes:
        raise Unfit(
            "TMA only copies, and this computes. Stage its operand with cache_read, or its result with cache_write."
        )
    if (program.by_name[value.buffer].memory, program.by_name[op.name].memory) != (source, destination):
        raise Unfit("it must copy between global and shared memory.")
    _dimensions(op, value)
    check_addressable(program.by_name[value.buffer if source == "global" else op.name])


def check_addressable(tensor: Tensor) -> None:
    if len(tensor.shape) > MOST_DIMENSIONS:
        raise Unfit(f"{tensor.name} has {len(tensor.shape)} dimensions; TMA addresses up to {MOST_DIMENSIONS}.")
    if (columns := as_int(tensor.shape[-1])) is not None and (row := byte_count(columns, tensor.dtype)) % ALIGNMENT:
        raise Unfit(f"the rows of {tensor.name} take {row:,} bytes, and TMA addresses only multiples of {ALIGNMENT}.")
    if any(extent.high == 0 or extent.low >= 2**31 for extent in tensor.shape):
        raise Unfit(f"TMA needs each extent of {tensor} to be from 1 to 2^31 - 1.")


@dataclass(frozen=True)
class _Boxes:
    """A copy cut into boxes of one panel's width, all of one height."""

    far: Load
    near: Load
    rows: Axis | None
    height: int
    corners: list[dict[Var, Expr]]


def _boxes(task: Task, storage: Storage, parts: int = 1) -> _Boxes:
    """With `parts`, the boxes are low enough for so many blocks to have an equal share of the rows."""
    assert isinstance(task.value, Load)
    loading = storage.memory(task.name) == "shared"
    far, near = (task.value, task.target) if loading else (task.target, task.value)
    layout = storage.shared(near.buffer)
    if near.buffer in storage.scales:
        raise Unfit("block scales are placed in words of four, and TMA moves no less than 16 bytes. Use cp.async.")
    *outer, columns = (axis for axis in task.axes if axis.size is not ONE)
    sizes = dict(zip(task.axes, task.sizes, strict=True))
    if not all(sizes.values()):
        raise Unfit("TMA needs a tile of constant size.")
    if not loading and sizes[columns] % layout.panel_columns:
        raise Unfit(
            f"a swizzle of {layout.swizzle} bytes stores {layout.panel_columns} columns at a time, "
            f"and the tile has {sizes[columns]}. Use a narrower swizzle."
        )
    if any(i.low < 0 or i.high >= n for i, n in zip(near.indices, storage.shapes[near.buffer], strict=True)):
        raise Unfit(f"it reaches beyond the tile of {near.buffer}. Split by factors that divide the tile.")
    rows = (
        outer[-1]
        if outer and (layout.row(near.indices) - outer[-1].var).variables.isdisjoint([outer[-1].var])
        else None
    )
    steps: dict[Axis, list[Expr]] = {axis: [const(i) for i in range(sizes[axis])] for axis in outer}
    steps[columns] = [const(i) for i in range(0, sizes[columns], layout.panel_columns)]
    height = 1
    if rows and task.bands:
        height, steps[rows] = task.bands.height, [task.bands.first + offset for offset in task.bands.offsets]
    elif rows:
        share = sizes[rows] // parts if sizes[rows] % (parts * ATOM_ROWS) == 0 else sizes[rows]
        height = next(
            h
            for h in range(min(share, LONGEST_BOX), 0, -1)
            if share % h == 0 and (h == share or h % ATOM_ROWS == 0 or h == 1)
        )
        steps[rows] = [const(i) for i in range(0, sizes[rows], height)]
    corners = [{axis.var: i for axis, i in zip(steps, at, strict=True)} for at in itertools.product(*steps.values())]
    for corner in corners:
        if not divides(layout.alignment, layout.offset([substitute(i, corner) for i in near.indices], swizzled=False)):
            raise Unfit(
                f"its boxes must start at multiples of {ATOM_ROWS} rows and {layout.panel_columns} columns "
                f"of {near.buffer}."
            )
        if not divides(8 * ALIGNMENT, substitute(far.indices[-1], corner) * layout.bits):
            raise Unfit(f"its boxes must start at multiples of {ALIGNMENT} bytes in a row of {far.buffer}.")
    return _Boxes(far, near, rows, height, corners)


def _varies(e: Expr) -> bool:
    return bool(loads(e)) or any(v.kind not in ("size", "scalar") for v in e.variables)


def _tensor_map(task: Task, site: Site, boxes: _Boxes) -> Var:
    """The map ends where the copy's valid indices end, so that TMA fills with zeros or drops what lies beyond."""
    tensor, layout = site.storage.buffers[boxes.far.buffer], site.storage.shared(boxes.near.buffer)
    storing = boxes.far is task.target
    extents, box, dimensions = list(tensor.shape), [1] * len(tensor.shape), _dimensions(task, boxes.far)
    for n, axis in enumerate(task.axes):
        if not storing and n not in task.zeroed:
            continue
        d = n if storing else dimensions.get(axis.var, n)
        for edge in axis.edges:
            end = edge - axis.start + boxes.far.indices[d] - task.index(axis)
            if _varies(end):
                if storing and axis is not task.axes[-1]:  # threads store the boxes that it cuts
                    continue
                raise Unfit(
                    f"{axis.var.name} ends at {show(edge)}, which varies within the kernel; "
                    "TMA stops only at a fixed edge."
                )
            extents[d] = minimum(extents[d], end)
        if storing and axis.start.low < 0:
            raise Unfit("TMA does not store at negative indices.")
    box[-1] = layout.panel_columns
    if boxes.rows:
        box[dimensions[boxes.rows.var]] = boxes.height
    strides = tuple(byte_count(stride_of(tensor.name, d), tensor.dtype) for d in range(len(box) - 1))
    require = site.arguments.require
    site.arguments.require_aligned_rows(tensor, ALIGNMENT)
    for stride in strides:
        require(less(0, stride), f"the strides of {tensor.name} are positive")
    for extent in extents:
        require(call("and", less(0, extent), less(extent, 2**31 - 2**16)), f"{tensor.name} is not empty")
    if storing:
        require(
            equal(byte_count(extents[-1], tensor.dtype) % ALIGNMENT, 0),
            f"the rows of {tensor.name} take a multiple of {ALIGNMENT} bytes",
        )
    together = _to_a_byte(tensor.dtype)
    if together > 1:
        require(equal(extents[-1] % together, 0), f"the rows of {tensor.name} are read in whole bytes")
    extents[-1], box[-1] = extents[-1] // together, box[-1] // together
    element = byte_count(together, tensor.dtype)
    return site.arguments.tensor_map(
        TensorMap(tensor.name, element, tuple(extents), strides, tuple(box), layout.swizzle)
    )


def _to_a_byte(dtype: str) -> int:
    """Elements smaller than a byte move as bytes."""
    return max(8 // BITS[dtype], 1)


def _operands(site: Site, boxes: _Boxes, corner: dict[Var, Expr], stage: Expr) -> tuple[Expr, list[Expr]]:
    scalars, layout = Scalars(site), site.storage.shared(boxes.near.buffer)
    offset = layout.offset([scalars.value(substitute(i, corner)) for i in boxes.near.indices], swizzled=False)
    *outer, last = (substitute(i, corner) for i in boxes.far.indices)
    coordinates = (last // _to_a_byte(boxes.far.dtype), *reversed(outer))
    return u32(stage + offset), [cast("int32", scalars.value(i)) for i in coordinates]


def _transferred(task: Task, storage: Storage) -> int:
    boxes = _boxes(task, storage)
    return len(boxes.corners) * boxes.height * storage.shared(task.name).pitch


def _own_boxes(task: Task, site: Site) -> tuple[_Boxes, list[tuple[Expr, dict[Var, Expr]]]]:
    """The corners that this block fetches for all that need them, each with a condition."""
    peers, part = 1, ZERO + 0
    for var in task.multicast:
        peers, part = peers * site.cluster[var], part * site.cluster[var] + var
    boxes = _boxes(task, site.storage, peers)
    if boxes.rows and peers > 1 and (size := task.sizes[task.axes.index(boxes.rows)]) % (peers * boxes.height) == 0:
        row = boxes.rows.var
        mine = [corner for corner in boxes.corners if corner[row].high < size // peers]
        return boxes, [(TRUE, corner | {row: corner[row] + part * (size // peers)}) for corner in mine]
    return boxes, [(equal(part, n % peers), corner) for n, corner in enumerate(boxes.corners)]


def _cache_hint(task: Task, site: Site) -> tuple[str, list[Expr]]:
    """The end of an opcode, and the operand that goes with it."""
    if not task.once:
        return "", []
    site.code.ptx("createpolicy.fractional.L2::evict_first.b64", policy := site.code.register("policy", "uint64"))
    return ".L2::cache_hint", [policy]


def _emit_load(task: Task, site: Site) -> None:
    extents, ranks = list(site.cluster.values()), [0]
    strides = {var: math.prod(extents[n + 1 :]) for n, var in enumerate(site.cluster)}
    for var in task.multicast:
        ranks = [rank + i * strides[var] for rank in ranks for i in range(site.cluster[var])]
    boxes, shares = _own_boxes(task, site)
    tensor_map = _tensor_map(task, site, boxes)
    opcode = f"cp.async.bulk.tensor.{len(boxes.far.indices)}d.shared::cluster.global.mbarrier::complete_tx::bytes"
    extra = [u32(site.full_barrier[task.name])]
    if len(ranks) > 1:
        first_peer = weighted_sum((var, stride) for var, stride in strides.items() if var not in task.multicast)
        opcode += ".multicast::cluster"
        extra.append(cast("uint16", call("shl", const(sum(1 << rank for rank in ranks)), first_peer)))
    opcode += ".cta_group::2" * (task.name in site.led)
    hint, policy = _cache_hint(task, site)
    with site.one_thread():
        for condition, corner in shares:
            with site.code.when(condition):
                address, coordinates = _operands(site, boxes, corner, site.written_at[task.name])
                site.code.ptx(opcode + hint, address, tensor_map, *coordinates, *extra, *policy)


def _announce_load(task: Task, site: Site) -> None:
    boxes, shares = _own_boxes(task, site)
    tensor_map, (hint, policy) = _tensor_map(task, site, boxes), _cache_hint(task, site)
    for condition, corner in shares:
        with site.code.when(condition):
            coordinates = _operands(site, boxes, corner, ZERO)[1]
            opcode = f"cp.async.bulk.prefetch.tensor.{len(coordinates)}d.L2.global{hint}"
            site.code.ptx(opcode, tensor_map, *coordinates, *policy)


def _emit_store(task: Task, site: Site) -> None:
    boxes = _boxes(task, site.storage)
    tensor_map = _tensor_map(task, site, boxes)
    whole = [Scalars(site).value(_is_within(task, boxes, corner, boxes.height - 1)) for corner in boxes.corners]
    with site.one_thread(of_each_warp=task.bands is not None):
        for corner, condition in zip(boxes.corners, whole, strict=True):
            with site.code.when(condition):
                address, coordinates = _operands(site, boxes, corner, site.read_at[boxes.near.buffer])
                site.code.ptx(
                    f"cp.async.bulk.tensor.{len(coordinates)}d.global.shared::cta.tile.bulk_group",
                    tensor_map,
                    *coordinates,
                    address,
                )
        site.code.ptx("cp.async.bulk.commit_group")
    for corner, condition in zip(boxes.corners, whole, strict=True):
        if condition is not TRUE and boxes.rows:
            begun = Scalars(site).value(_is_within(task, boxes, corner, 0))
            with site.code.when(call("and", begun, call("not", condition))):
                _store_cut_box(task, site, boxes, corner)


def _is_within(task: Task, boxes: _Boxes, corner: dict[Var, Expr], row: int) -> Expr:
    """Whether a row of a box lies before those edges of which the tensor map knows nothing."""
    return all_of(
        less(axis.start + corner.get(axis.var, ZERO) + row * (axis is boxes.rows), edge)
        for axis in task.axes
        for edge in axis.edges
        if _varies(edge)
    )


def _store_cut_box(task: Task, site: Site, boxes: _Boxes, corner: dict[Var, Expr]) -> None:
    """By all the threads that have waited for the box, in the longest runs that they can move."""
    assert boxes.rows
    dtype, row, column = boxes.far.dtype, boxes.rows.var, task.axes[-1].var
    run = max(memory.run_lengths(dtype), default=1)
    across = site.storage.shared(boxes.near.buffer).panel_columns // run
    first, threads = (LANE, WARP_SIZE) if task.bands else (site.thread, site.warps * WARP_SIZE)
    with site.code.loop("run", const(boxes.height * across), *(() if site.alone else (first, const(threads)))) as n:
        at, scalars = (
            corner | {row: corner[row] + n // across, column: corner[column] + n % across * run},
            Scalars(site),
        )
        near, far = (
            Load(x.buffer, tuple(scalars.value(substitute(i, at)) for i in x.indices), dtype)
            for x in (boxes.near, boxes.far)
        )
        with site.code.when(scalars.value(substitute(task.validity(task.axes), at))):
            bits = [memory.bits_of(x, dtype) for x in memory.load(site, near, run)]
            if (together := memory.word_length(dtype, run)) > 1:
                bits = [numbers.join(*bits[i : i + together], bits=BITS[dtype]) for i in range(0, run, together)]
            memory.store(site, far, bits, run)
    site.code.ptx("fence.proxy.async.shared::cta")  # TMA may be the next to write there


TMA_LOAD = Instruction(
    "tma load",
    "tma",
    "thread",
    _emit_load,
    "barrier",
    lambda op, program: _accepts(op, program, "global", "shared"),
    transferred=_transferred,
    multicasts=True,
    announce=_announce_load,
)
TMA_STORE = Instruction(
    "tma store",
    "tma",
    "thread",
    _emit_store,
    Queue("bulk", "cp.async.bulk.wait_group.read"),
    lambda op, program: _accepts(op, program, "shared", "global"),
)
