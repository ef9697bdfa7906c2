"""`cp.async`: each thread copies vectors of 4 to 16 bytes from global to shared memory, asynchronously."""

import math
from dataclasses import replace

from tilesched.arch.common.memory import is_inside
from tilesched.arch.common.scalars import Point, Scalars
from tilesched.arch.instruction import Copier, Instruction, Queue, Unfit
from tilesched.arch.site import Site
from tilesched.ir.dtypes import BITS, byte_count
from tilesched.ir.expr import (
    ONE,
    ZERO,
    Expr,
    Load,
    as_int,
    call,
    cast,
    const,
    divides,
    less,
    linear,
    maximum,
    minimum,
    select,
)
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.lowered.thread import u32
from tilesched.ir.matmul.windows import zero_padded
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import substitute
from tilesched.ir.signature import Tensor
from tilesched.ir.text import show
from tilesched.runtime.plan import address_of, stride_of

WIDTHS = (16, 8, 4)
ALIGNMENT = WIDTHS[-1]
MOST_COPIES = 128  # per thread, fully unrolled


def check_addressable(tensor: Tensor) -> None:
    if (columns := as_int(tensor.shape[-1])) is not None and (row := byte_count(columns, tensor.dtype)) % ALIGNMENT:
        raise Unfit(f"the rows of {tensor.name} take {row:,} bytes, and cp.async addresses only multiples of 4.")


COPIER = Copier(ALIGNMENT, check_addressable)


def _width(op: Operation, tensor: Tensor, most: int = WIDTHS[0]) -> int:
    """The bytes that one `cp.async` copies."""
    assert isinstance(op.value, Load)
    last, (*outer, column) = op.axes[-1], op.value.indices
    if any(last.var in e.variables for e in (column - last.var, *outer)):
        raise Unfit(f"it copies contiguous vectors along the last dimension, which {show(op.value)} does not give.")
    start = column - last.var + (ZERO if isinstance(op, Task) else last.start)
    amounts = [start, last.size, *(extent for extent in tensor.shape[-1:] if as_int(extent))]
    for width in WIDTHS:
        if width <= most and all(divides(8 * width, e * BITS[tensor.dtype]) for e in amounts):
            return width
    raise Unfit(f"the rows of its tile must start and end at multiples of {ALIGNMENT} bytes.")


def _accepts(op: Operation, program: Program) -> None:
    if (source := zero_padded(op, program.by_name)) is None or not op.axes or not source.indices:
        raise Unfit("cp.async only copies, and this computes. Stage its operand with cache_read.")
    if ((tensor := program.by_name[source.buffer]).memory, program.by_name[op.name].memory) != ("global", "shared"):
        raise Unfit("it must copy from global to shared memory.")
    check_addressable(tensor)
    _width(replace(op, value=source), tensor)
    if source is not op.value and source.indices[-1].low < 0:
        raise Unfit("it pads within a row, where cp.async moves whole vectors.")


def _address(site: Site, access: Load, bases: dict[tuple[Expr, ...], Expr]) -> Expr:
    """The global address of `access`. A thread's vectors lie whole rows apart, so they share one base."""
    *outer, last = offsets = [linear(index)[1] for index in access.indices]
    first = tuple(index - offset for index, offset in zip(access.indices, offsets, strict=True))
    strides = [byte_count(stride_of(access.buffer, d), access.dtype) for d in range(len(outer))]
    if first not in bases:
        rows = (index * stride for index, stride in zip(first, strides, strict=False))
        bases[first] = site.code.let("base", sum(rows, address_of(access.buffer) + byte_count(first[-1], access.dtype)))
    rows = (stride * offset for offset, stride in zip(outer, strides, strict=True))
    return cast("uint64", sum(rows, bases[first] + byte_count(last, access.dtype)))


def _emit(task: Task, site: Site) -> None:
    assert isinstance(task.value, Load)
    code, tensor, layout = site.code, site.storage.buffers[task.value.buffer], site.storage.shared(task.name)
    width, last = _width(task, tensor, layout.run), task.axes[-1]
    vector, threads = width * 8 // layout.bits, site.warps * WARP_SIZE
    counts = [*task.sizes[:-1], task.sizes[-1] // vector]
    if not 0 < math.prod(counts) <= MOST_COPIES * threads or not divides(vector, task.target.indices[-1] - last.var):
        raise Unfit(f"it needs an aligned tile of constant size, with at most {MOST_COPIES} copies for each thread.")
    site.arguments.require_aligned_rows(tensor, width)
    with code.when(Scalars(site).value(task.when)):
        scalars, unchecked_dimensions = Scalars(site, task), task.unchecked_dimensions(task.value, tensor.shape)
        bases: dict[tuple[Expr, ...], Expr] = {}
        for first in range(0, math.prod(counts), threads):
            number = site.thread + first
            at = [number // math.prod(counts[d + 1 :]) for d in range(len(counts))]
            at = [*at[:1], *(index % count for index, count in zip(at[1:], counts[1:], strict=True))]
            at = [ZERO if count == 1 else index for index, count in zip(at, counts, strict=True)]
            point = Point(
                {
                    axis.var: i
                    for axis, i in zip(task.axes, [*at[:-1], at[-1] * vector], strict=True)
                    if axis.size is not ONE
                }
            )
            inside = scalars.value(task.validity(task.axes), point)
            rests = [scalars.value(edge - last.start - last.var, point) for edge in last.edges]
            source = Load(tensor.name, tuple(scalars.value(index, point) for index in task.value.indices), tensor.dtype)
            inside = call("and", inside, is_inside(site, source, unchecked_dimensions))
            if len(tensor.shape) - 1 in unchecked_dimensions:
                rests.append(tensor.shape[-1] - source.indices[-1])
            length = minimum(vector, *(maximum(rest, 0) for rest in rests if not divides(vector, rest)))
            size = select(inside, byte_count(length, tensor.dtype), const(0))
            offset = layout.offset([substitute(index, point.coordinates) for index in task.target.indices])
            operands = u32(site.written_at[task.name] + offset), _address(site, source, bases), width
            with code.when(call("and", less(number, math.prod(counts)), scalars.value(task.owns, point))):
                # Bytes beyond `size` are zero-filled.
                source_size = [] if as_int(size) == width else [u32(size)]
                code.ptx(f"cp.async.{'cg' if width == 16 else 'ca'}.shared.global", *operands, *source_size)
    code.ptx("cp.async.commit_group")


CP_ASYNC = Instruction(
    "cp.async", "cp.async", "each", _emit, Queue("copies", "cp.async.wait_group", proxied=False), _accepts
)
