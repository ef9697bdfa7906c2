"""Which tensor-core instruction can take a matmul's operands, judged before any tiling."""

from collections.abc import Container
from dataclasses import dataclass, replace

from tilesched.arch.catalogue import mma_candidates, offered
from tilesched.arch.common.matrices import STEP_BYTES, check_metadata, check_order
from tilesched.arch.instruction import Instruction, Unfit
from tilesched.arch.sm90.boxes import PADDED_COLUMNS
from tilesched.arch.sm100.mma import LOOKUP_K
from tilesched.arch.target import Target
from tilesched.ir.dtypes import BITS, is_packed
from tilesched.ir.expr import ZERO, Load, as_int, divides
from tilesched.ir.matmul.codes import Lookup
from tilesched.ir.matmul.contraction import Contraction, scaled_contraction
from tilesched.ir.matmul.windows import is_unfolded
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.runs import grouped_axis, lookups, within_a_group
from tilesched.ir.text import show


@dataclass(frozen=True)
class Feed:
    instruction: Instruction
    m: Axis
    n: Axis
    k: Axis
    """M, N and K are to be tiled; all other axes must be split by 1."""


def obstacle(op: Operation, program: Program, target: Target, on_chip: Container[str] = ()) -> str | None:
    """Why the tensor cores cannot take a matmul straight from its operands' tensors, or None if they can."""
    try:
        feed(op, program, target, on_chip)
    except Unfit as reason:
        return str(reason)
    return None


def feed(op: Operation, program: Program, target: Target, on_chip: Container[str] = ()) -> Feed:
    """The target's best instruction for `op`. Raises `Unfit`."""
    matmul = scaled_contraction(within_a_group(op, program))
    if matmul is None or not matmul.m or not matmul.n:
        raise Unfit(
            "its terms are not plain products of two tensors' elements. Compute each operand in a stage of its own."
        )
    candidates = mma_candidates(offered(target), matmul, program)
    is_turned = (matmul.sparsity or matmul.lookup) and op.axes.index(matmul.m[-1]) > op.axes.index(matmul.n[-1])
    if is_turned and not (candidates := [entry for entry in candidates if not entry.commits]):
        raise Unfit("its operands cannot be swapped, so in TMEM its result cannot be transposed.")
    entry = candidates[0]
    assert entry.kind and entry.fed_by
    if (result := program.by_name[op.name].dtype) != entry.kind.result:
        raise Unfit(f"it sums in {result}, and tensor cores in {entry.kind.result}.")
    operands, row = (matmul.a, matmul.b), grouped_axis(op, program) if on_chip else None

    def longest(axes: tuple[Axis, ...]) -> Axis:
        if row in axes and loads(*(x.start for x in matmul.k)):
            return row
        axes = tuple(axis for axis in axes if not any(axis.var in x.size.variables for x in matmul.k)) or axes
        contiguous = [axis for axis in axes if any(axis.var in x.indices[-1].variables for x in operands)]
        return max(reversed(contiguous or axes), key=lambda axis: axis.size.high)

    m, n, k = longest(matmul.m), longest(matmul.n), longest(matmul.k)
    # A matmul with an on-chip operand sits in another stage's mainloop, whose length may vary by batch or group.
    fixed = {axis.var for axis in (*matmul.batch, row) if axis} if on_chip else set()
    single = {axis.var for axis in op.spatial if axis not in (m, n)}  # may bound the loops around K's: taps, by phase
    for axis in (axis for axis in matmul.k if on_chip or not _is_run_of_rows(matmul, axis)):
        start = ZERO if row and axis.start in lookups(program, op, row.var) else axis.start
        constant = fixed if on_chip or axis is k else single
        if (
            loads(start, *() if on_chip else [axis.size])
            or any(v.kind == "axis" for v in start.variables | axis.size.variables - constant)
            or axis.start.low < 0
        ):
            raise Unfit(f"the range of {axis.var.name} varies from one element to the next, or starts below 0.")
    if sparse := matmul.sparsity:
        check_metadata(sparse, k := sparse.k)
        if program.by_name[sparse.metadata.buffer].memory == "global":
            entry.fed_by.check_addressable(program.by_name[sparse.metadata.buffer])
    sides = list(zip(operands, (m, n), (k, sparse.dense_k if sparse else k), strict=True))
    if matmul.lookup:
        _check_codes(sides.pop()[0], matmul.lookup, k)
    for operand, outer, inner in sides:
        if entry.kind.pads and is_packed(operand.dtype):
            _check_padded(operand, inner)
        if program.by_name[operand.buffer].memory == "global" and operand.buffer not in on_chip:
            source = _fetched_from(operand.buffer, program, entry.fed_by.alignment)
            entry.fed_by.check_addressable(program.by_name[source])
        is_own_tile = operand.buffer in on_chip and loads(inner.start)  # which begins wherever K does
        _check_matrix(operand, outer, replace(inner, start=ZERO) if is_own_tile else inner, entry.fed_by.alignment)
        is_loaded = program.by_name[operand.buffer].memory == "global" and operand.buffer not in on_chip
        if (
            is_loaded
            and ends_within_rows(operand, inner)
            and not divides(8 * STEP_BYTES, inner.size * BITS[operand.dtype])
        ):
            raise Unfit(f"the sum ends within the rows of {show(operand)}, where a copy cannot pad it with zeros.")
        check_order(entry.kind, operand, inner)
    return Feed(entry, m, n, k)


def _is_run_of_rows(matmul: Contraction, k: Axis) -> bool:
    """Whether K is ragged: a run of both operands' rows, whose bounds each batch reads from a tensor."""
    used = {var for var in k.start.variables | k.size.variables if var.kind == "axis"}
    is_plain = len(matmul.k) == 1 and not matmul.scales and BITS[matmul.a.dtype] == 16
    is_across = all(k.var not in x.indices[-1].variables for x in (matmul.a, matmul.b))
    is_run = bool(loads(k.start)) and k.start.low >= 0 and used <= {axis.var for axis in matmul.batch}
    return is_run and is_plain and is_across


def _fetched_from(name: str, program: Program, alignment: int) -> str:
    """A copy takes a convolution's windows straight from the image, if each group of channels starts aligned."""
    if (op := program.operations.get(name)) is None or not is_unfolded(op, program.by_name):
        return name
    image = loads(op.value)[0]
    first = substitute(image.indices[-1], {op.axes[-1].var: ZERO})
    return image.buffer if divides(8 * alignment, first * BITS[image.dtype]) else name


def _check_codes(codes: Load, lookup: Lookup, k: Axis) -> None:
    starts = (substitute(x.indices[-1], {k.var: k.start}) for x in (codes, lookup.first_entry))
    if as_int(k.size % LOOKUP_K) != 0 or any(start is not ZERO for start in starts):
        raise Unfit(f"its codes must run from the start of their rows, for a constant multiple of {LOOKUP_K}.")


def _check_padded(operand: Load, k: Axis) -> None:
    """A symbolic length is left to the kernel's guards."""
    start = substitute(operand.indices[-1], {k.var: k.start})
    if not divides(PADDED_COLUMNS, start) or (as_int(k.size) or 0) % PADDED_COLUMNS:
        raise Unfit(f"TMA pads {operand.dtype} for the tensor cores only in whole runs of {PADDED_COLUMNS} along K.")


def ends_within_rows(operand: Load, k: Axis) -> bool:
    """Whether `k` runs along a piece of each row that moves with another axis, as one head of several does."""
    last = operand.indices[-1]
    return k.var in last.variables and any(var.kind == "axis" for var in last.variables - {k.var})


def _check_matrix(operand: Load, outer: Axis, k: Axis, alignment: int) -> None:
    tiled = {outer.var, k.var}
    used = [(index, axis) for index in operand.indices for axis in (outer, k) if axis.var in index.variables]
    if (
        len(used) != 2
        or used[0][1] is used[1][1]
        or any((index - axis.var).variables & tiled for index, axis in used)
        or used[1][0] is not operand.indices[-1]
    ):
        raise Unfit(f"{show(operand)} is not a matrix whose rows or columns are contiguous.")
    index, axis = used[1]
    if not divides(8 * alignment, (index - axis.var + axis.start) * BITS[operand.dtype]):
        raise Unfit(f"{show(operand)} does not start at a multiple of {alignment} bytes in its rows.")
