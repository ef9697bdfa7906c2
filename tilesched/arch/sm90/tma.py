"""TMA loads, stores, reductions and L2 prefetches: one thread copies boxes between global and shared memory."""

import math
from dataclasses import dataclass, replace

from tilesched.arch.common import memory, numbers
from tilesched.arch.common.scalars import Scalars
from tilesched.arch.instruction import Instruction, Queue, Unfit
from tilesched.arch.site import Site, Storage
from tilesched.arch.sm90.boxes import (
    Boxes,
    accepts,
    boxes_of,
    operands_of,
    rows_left,
    tensor_map_of,
    varies,
    windows_of,
)
from tilesched.arch.sm90.sync import fence_proxy, multicast
from tilesched.ir.dtypes import BITS, byte_count
from tilesched.ir.expr import (
    FALSE,
    TRUE,
    ZERO,
    Expr,
    Load,
    Var,
    all_of,
    call,
    cast,
    const,
    divides,
    equal,
    less,
    weighted_sum,
)
from tilesched.ir.lowered.layout import ATOM_ROWS, LANE, WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import u32
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import substitute

_BATCH = 16
Share = tuple[Expr, dict[Var, Expr]]
"""A box's corner, with the condition under which this block fetches it."""


def _transferred(task: Task, storage: Storage) -> int:
    """Padding does not count."""
    boxes = boxes_of(task, storage)
    return len(boxes.corners) * boxes.height * byte_count(storage.shared(task.name).panel_columns, task.target.dtype)


def share_of(task: Task, site: Site) -> tuple[int, Expr]:
    """How many blocks share a multicast load, and this one's number among them."""
    peers, part = 1, ZERO + 0
    for var in task.multicast:
        peers, part = peers * site.cluster[var], part * site.cluster[var] + var
    return peers, part


def _own_boxes(task: Task, site: Site) -> tuple[Boxes, list[Share]]:
    """This block's share of the boxes that it and its multicast peers load, each with a condition."""
    peers, part = share_of(task, site)
    boxes = boxes_of(task, site.storage, peers)
    if boxes.rows and peers > 1 and (size := task.sizes[task.axes.index(boxes.rows)]) % (peers * boxes.height) == 0:
        row = boxes.rows.var
        mine = [corner for corner in boxes.corners if corner[row].high < size // peers]
        return boxes, [(TRUE, corner | {row: corner[row] + part * (size // peers)}) for corner in mine]
    return boxes, [(equal(part, n % peers), corner) for n, corner in enumerate(boxes.corners)]


def _cache_hint(task: Task, site: Site) -> tuple[str, list[Expr]]:
    """The opcode suffix and operand of the L2 evict-first hint, for a tile that is read once."""
    if not task.once:
        return "", []
    site.code.ptx("createpolicy.fractional.L2::evict_first.b64", policy := site.code.register("policy", "uint64"))
    return ".L2::cache_hint", [policy]


def load_opcode(site: Site, dimensions: int, mode: str = "") -> str:
    """On sm_120, ptxas makes a load to `shared::cluster` a system call, and then ignores `setmaxnreg`."""
    space = "cluster" if site.target.supports("multicast") else "cta"
    return f"cp.async.bulk.tensor.{dimensions}d.shared::{space}.global{mode}.mbarrier::complete_tx::bytes"


def load_ending(task: Task, site: Site) -> tuple[str, list[Expr]]:
    """The last qualifiers and operands of a load: its multicast, its pair and its cache hint."""
    extents, ranks = list(site.cluster.values()), [0]
    strides = {var: math.prod(extents[n + 1 :]) for n, var in enumerate(site.cluster)}
    for var in task.multicast:
        ranks = [rank + i * strides[var] for rank in ranks for i in range(site.cluster[var])]
    ending, masks = "", []
    if len(ranks) > 1:
        first_peer = weighted_sum((var, stride) for var, stride in strides.items() if var not in task.multicast)
        ending, mask = multicast(call("shl", const(sum(1 << rank for rank in ranks)), first_peer), math.prod(extents))
        masks.append(mask)
    hint, policy = _cache_hint(task, site)
    return ending + ".cta_group::2" * (task.name in site.led) + hint, [*masks, *policy]


def _emit_load(task: Task, site: Site) -> None:
    (boxes, shares), (ending, last) = _own_boxes(task, site), load_ending(task, site)
    opcode = load_opcode(site, len(boxes.gmem.indices)) + ending
    with site.one_thread():
        _Load(task, site, opcode, [u32(site.full_barrier[task.name]), *last]).emit(boxes, shares)


@dataclass(frozen=True)
class _Load:
    task: Task
    site: Site
    opcode: str
    last_operands: list[Expr]

    def emit(self, boxes: Boxes, shares: list[Share]) -> None:
        code, left, rows = self.site.code, rows_left(self.task, self.site.storage, boxes), boxes.rows
        if left is None or rows is None:
            self.issue(boxes, shares)
            return
        is_all_or_none = divides(rows.size.high, left)
        left = code.let("rows", Scalars(self.site).value(left))
        if is_all_or_none or self.task.axes.index(rows) not in self.task.zeroed:
            self.issue(boxes, shares, left)
            return
        with code.when(less(rows.size - 1, left)):
            self.issue(boxes, shares)
        with code.when(all_of([less(left, rows.size), *(equal(var, 0) for var in self.task.multicast)])):
            is_loaded = self.through_a_window(boxes, rows, left)
            with code.when(call("not", is_loaded)):
                self.in_pieces(boxes, rows, left)

    def through_a_window(self, boxes: Boxes, rows: Axis, left: Expr) -> Expr:
        """Load a partial tile in whole boxes, from the window of rows that ends with it. Returns whether one does."""
        site, scalars = self.site, Scalars(self.site)
        if not (found := windows_of(self.task, site, boxes)):
            return FALSE
        (tensor_map, extent), d = found, boxes.dimensions[rows.var]
        first = scalars.value(substitute(boxes.gmem.indices[d], {rows.var: ZERO}))
        end, position = site.code.let("end", first + left), len(boxes.gmem.indices) - 1 - d
        exists = all_of([less(0, left), less(rows.size - 1, end), less(end, extent + 1)])
        opcode = self.opcode.replace(f".{len(boxes.gmem.indices)}d.", f".{len(boxes.gmem.indices) + 1}d.")
        with site.code.when(exists):
            for corner in boxes.corners:
                address, at = operands_of(scalars, boxes, corner, site.written_at[self.task.name])
                at[position : position + 1] = cast("int32", rows.size - left), cast("int32", end - rows.size)
                site.code.ptx(opcode, address, tensor_map, *at, *self.last_operands)
        return exists

    def in_pieces(self, boxes: Boxes, rows: Axis, left: Expr) -> None:
        """Load a partial tile in short boxes, and row by row at the edge. The byte count stays that of a full tile."""
        code, height = self.site.code, math.gcd(boxes.height, ATOM_ROWS)

        def issue(first: Expr, height: int) -> None:
            corners = [corner | {rows.var: first} for corner in boxes.corners if corner[rows.var] is ZERO]
            self.issue(replace(boxes, height=height), [(TRUE, corner) for corner in corners], left)

        with code.loop("group", rows.size // height) as group:
            first = group * height
            is_partial = call("and", less(first, left), less(left, first + height)) if height > 1 else FALSE
            with code.when(call("not", is_partial)):
                issue(first, height)
            if height > 1:
                with code.when(is_partial), code.loop("row", const(height)) as row:
                    issue(first + row, 1)

    def issue(self, boxes: Boxes, shares: list[Share], left: Expr | None = None) -> None:
        """Issue the loads in batches, computing a batch's coordinates first so that their index loads overlap."""
        site, tensor_map = self.site, tensor_map_of(self.task, self.site, boxes)
        scalars, stage = Scalars(site), site.written_at[self.task.name]

        def operands(corner: dict[Var, Expr]) -> tuple[Expr, list[Expr]]:
            valid = less(corner[boxes.rows.var], left) if left is not None and boxes.rows else TRUE
            return operands_of(scalars, boxes, corner, stage, valid)

        for start in range(0, len(shares), _BATCH):
            batch = [(condition, *operands(corner)) for condition, corner in shares[start : start + _BATCH]]
            for condition, address, coordinates in batch:
                with site.code.when(condition):
                    site.code.ptx(self.opcode, address, tensor_map, *coordinates, *self.last_operands)


def _prefetch_load(task: Task, site: Site) -> None:
    boxes, shares = _own_boxes(task, site)
    tensor_map, (hint, policy) = tensor_map_of(task, site, boxes), _cache_hint(task, site)
    for condition, corner in shares:
        with site.code.when(condition):
            coordinates = operands_of(Scalars(site), boxes, corner, ZERO)[1]
            opcode = f"cp.async.bulk.prefetch.tensor.{len(coordinates)}d.L2.global{hint}"
            site.code.ptx(opcode, tensor_map, *coordinates, *policy)


def _emit_store(task: Task, site: Site) -> None:
    boxes = boxes_of(task, site.storage)
    tensor_map = tensor_map_of(task, site, boxes)
    whole = [Scalars(site).value(_is_within(task, boxes, corner, boxes.height - 1)) for corner in boxes.corners]
    with site.one_thread(of_each_warp=task.bands is not None):
        for corner, condition in zip(boxes.corners, whole, strict=True):
            with site.code.when(condition):
                address, coordinates = operands_of(Scalars(site), boxes, corner, site.read_at[boxes.smem.buffer])
                start, action = ("cp.reduce", ".add") if task.is_atomic else ("cp", "")
                opcode = f"{start}.async.bulk.tensor.{len(coordinates)}d.global.shared::cta{action}.tile.bulk_group"
                site.code.ptx(opcode, tensor_map, *coordinates, address)
        site.code.ptx("cp.async.bulk.commit_group")
    for corner, condition in zip(boxes.corners, whole, strict=True):
        if condition is not TRUE and boxes.rows:
            begun = Scalars(site).value(_is_within(task, boxes, corner, 0))
            with site.code.when(call("and", begun, call("not", condition))):
                _store_partial_box(task, site, boxes, corner)


def _is_within(task: Task, boxes: Boxes, corner: dict[Var, Expr], row: int) -> Expr:
    """Whether a row of a box is inside the dynamic edges, which the tensor map cannot enforce."""
    edges = (
        less(axis.start + corner.get(axis.var, ZERO) + (row if axis is boxes.rows else 0), edge)
        for axis in task.axes
        for edge in axis.edges
        if varies(edge)
    )
    return all_of([*edges, substitute(boxes.view.unchecked(task.is_stored), corner)])


def _store_partial_box(task: Task, site: Site, boxes: Boxes, corner: dict[Var, Expr]) -> None:
    """Store a partial box with ordinary vector stores, by all the threads that have waited for it."""
    assert boxes.rows
    dtype, row, column = boxes.gmem.dtype, boxes.rows.var, task.axes[-1].var
    run = max(memory.vector_widths(dtype), default=1)
    across = site.storage.shared(boxes.smem.buffer).panel_columns // run
    first, threads = (LANE, WARP_SIZE) if task.bands else (site.thread, site.warps * WARP_SIZE)
    with site.code.loop("run", const(boxes.height * across), *(() if site.alone else (first, const(threads)))) as n:
        at = corner | {row: corner[row] + n // across, column: corner[column] + n % across * run}
        scalars = Scalars(site)
        smem, gmem = (
            Load(x.buffer, tuple(scalars.value(substitute(i, at)) for i in x.indices), dtype)
            for x in (boxes.smem, task.target)
        )
        with site.code.when(scalars.value(substitute(task.validity(task.axes), at))):
            bits = [memory.bits_of(x, dtype) for x in memory.load(site, smem, run)]
            if (together := memory.word_length(dtype, run)) > 1:
                bits = [numbers.join(*bits[i : i + together], bits=BITS[dtype]) for i in range(0, run, together)]
            memory.store(site, gmem, bits, run)
    fence_proxy(site.code)  # TMA may be the next to write there


def _accepts_sum(op: Operation, program: Program) -> None:
    if not op.store or (op.store.combiner, op.value.dtype) != ("add", "float32"):
        raise Unfit("TMA adds float32, and only atomics can do another scatter.")
    accepts(op, program, "shared", "global")
    if any(varies(edge) for axis in op.axes for edge in axis.edges):
        raise Unfit("TMA adds whole boxes, and stops only at a fixed edge.")


TMA_LOAD = Instruction(
    "tma load",
    "tma",
    "thread",
    _emit_load,
    "barrier",
    lambda op, program: accepts(op, program, "global", "shared"),
    transferred=_transferred,
    multicasts=True,
    l2_prefetch=_prefetch_load,
)
TMA_STORE = Instruction(
    "tma store",
    "tma",
    "thread",
    _emit_store,
    Queue("bulk", "cp.async.bulk.wait_group.read"),
    lambda op, program: accepts(op, program, "shared", "global"),
)
TMA_REDUCE = replace(TMA_STORE, name="tma reduce", accepts=_accepts_sum)
