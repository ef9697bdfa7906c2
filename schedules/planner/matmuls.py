"""Bring a matmul into the form that tensor cores take: `sum(a * b)`, over two matrices that they can be fed."""

import math
from collections.abc import Collection, Iterable
from contextlib import suppress
from itertools import product as combinations

from tilesched.arch.common.matrices import STEP_BYTES
from tilesched.arch.feeding import ends_within_rows, feed, obstacle
from tilesched.arch.sm90.views import is_one_box
from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import dependents, downstream, stored_bytes
from tilesched.ir.dtypes import BITS, is_narrow
from tilesched.ir.expr import Load, divides
from tilesched.ir.indexing import divisors_of
from tilesched.ir.matmul.contraction import Contraction, contraction, factors, is_matmul, scaled_contraction, unwidened
from tilesched.ir.matmul.windows import is_unfolded
from tilesched.ir.program import Operation
from tilesched.ir.ranges import has_ragged_k
from tilesched.ir.regions import is_gathered
from tilesched.ir.rewrite import loads
from tilesched.ir.runs import grouped_axis, within_a_group
from tilesched.schedule.placement import expanded
from tilesched.schedule.plain import is_view, is_worth_inlining
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.chains.conversion import widen_operands

_READY, _NEARLY, _UNFIT = range(3)
LONGEST_RUN = 128
"""The most terms that tensor cores sum before the result is promoted, where it has to be."""
_FLOAT32_RUN = 32  # tensor cores truncate as they accumulate; a step of three terms each is then 96 wide
_THINNEST_SPLIT, _SMALLEST_SPLIT = 8, 2**22
MMA_DEPTH = 16  # the K of one instruction on 16-bit floats
_GATHERED_GROWTH = 2  # a sliding window's copy would be many times its source
_DEEPEST_OPERAND = 16  # stages


def computed_operands(s: Schedule, name: str) -> list[Operation]:
    sources = (s.program.operations.get(source) for source in s.program.operations[name].sources)
    return [
        op
        for op in sources
        if op and not (op.combiner or op.store or s.program.is_output(op.name) or s.program.paths[op.name])
    ]


def through_views(s: Schedule, name: str) -> Operation:
    """The stage as it would be with `inline_views`."""
    inline_views(s := s.copy(), name)
    return s.program.operations[name]


def inline_views(s: Schedule, name: str) -> None:
    """Let a stage read the tensors behind those operands that only move or widen elements."""
    while view := next((op for op in computed_operands(s, name) if isinstance(unwidened(op.value), Load)), None):
        s.compute_inline(view.name)


def canonicalize_matmul(s: Schedule, name: str, scores: Collection[str] = (), in_kernel: bool = False) -> str | None:
    """Look through casts, transposes and scales, and leave other computed operands as stages of 16-bit floats.

    Returns the sum, if tensor cores can then do it. What follows from the matmuls `scores` counts as on chip.
    `in_kernel` also makes the aligned or gathered copies of operands that this needs.
    """
    trial, given = s.copy(), name
    while simpler := next(
        filter(None, (_looked_through(trial, name, op.name) for op in computed_operands(trial, name))), None
    ):
        trial = simpler
    name = _normalised_afterwards(trial, hoisted(trial, name))
    for step in range(3):
        if step == 1:
            widen_operands(trial, name)
            narrow_operand(trial, name)
        gathered = _with_operands_gathered(trial, name) if step == 2 else trial
        if ready := _made_reachable(gathered, name, scores):
            # Before the graph is cut, only a copy that could join its source's kernel is worth making.
            s.restore(ready if in_kernel else _with_operands_gathered(trial, name, True) if step == 2 else trial)
            return name
    if in_kernel and (ready := _made_reachable(s, given, scores)):  # the views that it looked through were its matrices
        s.restore(ready)
        return given
    return None


def _normalised_afterwards(s: Schedule, name: str) -> str:
    """Move a division by a row's sum, or the like, from deep in an operand to behind the matmul. Returns the sum."""
    trial, summed = s.copy(), {axis.var for axis in s.program.operations[name].reduced}

    def has_row_factor(source: Operation) -> bool:
        program = trial.program
        if not (is_worth_inlining(program, source) or all(map(is_matmul, program.readers(source.name)))):
            return False
        accesses = [x for x in program.operations[name].reads if x.buffer == source.name]
        inner = (y for x in accesses if x.variables & summed for y in loads(expanded(program, x, nearby)))
        return any(y.variables.isdisjoint(summed) and y.buffer in program.operations for y in inner)

    nearby = [name]
    for stage in nearby:
        nearby += [op.name for op in computed_operands(s, stage) if len(nearby) < _DEEPEST_OPERAND]
    while operand := next(filter(has_row_factor, computed_operands(trial, name)), None):
        trial.compute_inline(operand.name)
    if trial.program is s.program or (total := hoisted(trial, name)) == name:
        return name
    if not any(x in s.program.operations for x in trial.program.operations[name].sources):
        return name
    narrow_operand(trial, total)
    if scaled_contraction(trial.program.operations[total]) is None:
        return name
    s.restore(trial)
    return total


def _with_operands_gathered(s: Schedule, name: str, only_reshapes: bool = False) -> Schedule:
    """Give each operand whose rows are scattered over a tensor a stage that is a matrix."""
    summed = [axis for axis in s.program.operations[name].reduced if not divides(MMA_DEPTH, axis.size)]
    for x in map(unwidened, factors(within_a_group(s.program.operations[name], s.program).value)):
        if not (isinstance(x, Load) and (is_gathered(x) or any(ends_within_rows(x, k) for k in summed))):
            continue
        if only_reshapes and (loads(*x.indices) or x.buffer not in s.program.operations):
            continue
        with suppress(ScheduleError):
            copy = (trial := s.copy()).gather(x.buffer, name).name
            if only_reshapes and is_gathered(x) and is_one_box(trial.program.operations[copy], trial.program):
                continue  # the matmul's loads flatten it
            if loads(*x.indices) or stored_bytes(trial.program, copy) <= _GATHERED_GROWTH * stored_bytes(
                s.program, x.buffer
            ):
                s = trial
    return s


def narrow_operand(s: Schedule, name: str) -> None:
    """Give a matmul's float32 operands 16 bits: rounded where that is safe, or else split in terms."""
    trial, matmul = s.copy(), scaled_contraction(s.program.operations[name])
    if matmul and not _needs_narrowing(s, matmul):
        return
    with suppress(ScheduleError):  # its operands are of other types
        try:
            operand = _rounded_for_all(trial, matmul) or trial.extract_operand(name).name
        except ScheduleError:
            operand = trial.split_operand(name).name
        if BITS[trial.program.by_name[operand].dtype] in (8, 16):
            s.restore(trial)


def _needs_narrowing(s: Schedule, matmul: Contraction) -> bool:
    """The terms of two float32 operands take launches of their own, which a small or thin matmul does not repay."""
    if matmul.a.dtype != matmul.b.dtype or matmul.a.dtype != "float32":
        return "float32" in (matmul.a.dtype, matmul.b.dtype)
    m, n, k, batch = (math.prod(x.size.high for x in own) for own in (matmul.m, matmul.n, matmul.k, matmul.batch))
    return not s.program.signature.tf32 and min(m, n, k) >= _THINNEST_SPLIT and batch * m * n * k >= _SMALLEST_SPLIT


def _rounded_for_all(s: Schedule, matmul: Contraction | None) -> str | None:
    """Round a float32 operand in place if only matmuls read it, so that they can share its tiles."""
    if matmul is None or matmul.a.dtype == matmul.b.dtype:
        return None
    operand, partner = (matmul.a, matmul.b) if matmul.a.dtype == "float32" else (matmul.b, matmul.a)
    readers = [contraction(reader) for reader in s.program.readers(operand.buffer)]
    if s.program.is_output(operand.buffer) or not all(x and partner.dtype in (x.a.dtype, x.b.dtype) for x in readers):
        return None
    with suppress(ScheduleError):
        s.round_to(operand.buffer, partner.dtype, checked=True)
        return operand.buffer
    return None


def hoisted(s: Schedule, name: str) -> str:
    with suppress(ScheduleError):  # there are none
        return s.hoist_factors(name).name
    return name


def term_pairs(op: Operation) -> int:
    """How many products of two float32 operands' terms a matmul sums for each index of K, after `split_operand`."""
    first = op.reduced[0]
    picks = [e for x in op.reads for e in x.indices[:1] if e.variables == {first.var} and e is not first.var]
    return first.size.high if len(picks) == len(op.reduced) == 2 else 1


def promoted(s: Schedule, name: str) -> str:
    """The matmul that tensor cores do for the sum `name`. That is itself, unless threads must add up their results.

    They must where the tensor cores cannot apply its block scales, or lose bits over a long sum.
    """
    op = s.program.operations[name]
    if len(op.reduced) > 1 and term_pairs(op) == 1:
        return name
    is_fed = term_pairs(op) > 1 or obstacle(op, s.program, s.target) is None
    if term_pairs(op) > 1:
        run = _FLOAT32_RUN if op.reduced[1].size.high > LONGEST_RUN else None
    elif is_fed:
        kind = feed(op, s.program, s.target).instruction.kind
        run = kind.longest_sum if kind and kind.longest_sum and op.reduced[0].size.high > kind.longest_sum else None
    else:
        blocks = divisors_of(op, op.reduced[0].var)
        run = math.gcd(LONGEST_RUN, *blocks) if blocks else None
    trial = s.copy()
    try:
        parts = trial.rfactor(s.axes(name)[-1], run).name if run else name
    except ScheduleError:  # its range varies
        return name
    if parts != name and (inner := hoisted(trial, parts)) != parts:
        trial.compute_inline(parts)
        parts = inner
    elif not is_fed:  # what divides K is a reshape, and no scale
        return name
    plain = contraction(trial.program.operations[parts])
    if not (run and plain and run * BITS[plain.a.dtype] % (8 * STEP_BYTES) == 0):
        return name
    s.restore(trial)
    return parts


def _is_ready(s: Schedule, name: str, scores: Iterable[str] = ()) -> bool:
    on_chip = downstream(s.program, scores) if scores else []
    name = name if on_chip else promoted(s := s.copy(), name)
    return obstacle(s.program.operations[name], s.program, s.target, on_chip) is None


def _made_reachable(s: Schedule, name: str, scores: Collection[str]) -> Schedule | None:
    """`s` with the fewest operands repacked that lets tensor cores be fed: with aligned rows, or transposed."""
    if _is_ready(s, name, scores):
        return s
    inner = promoted(probe := s.copy(), name)
    if not (matmul := scaled_contraction(probe.program.operations[inner])) or matmul.scales:
        return None
    ways: dict[str, list[tuple[int, ...] | None]] = {}
    for operand in (x for x in (matmul.a, matmul.b) if x.buffer not in dependents(s.program, scores)):
        order = tuple(range(len(operand.indices)))
        along_sum = tuple(sorted(order, key=lambda d: not matmul.summed.isdisjoint(operand.indices[d].variables)))
        ways[operand.buffer] = [None, *dict.fromkeys((order, along_sum))]
    for orders in sorted(combinations(*ways.values()), key=lambda orders: -orders.count(None))[1:]:
        trial = s.copy()
        with suppress(ScheduleError):
            for source, wanted in zip(ways, orders, strict=True):
                if wanted:
                    trial.repack(source, name, wanted)
            if _is_ready(trial, name, scores):
                return trial
    return None


def _looked_through(s: Schedule, name: str, operand: str) -> Schedule | None:
    """`s` with `operand` inlined, if the matmul then still reads two tensors, and no less directly."""
    if is_unfolded(s.program.operations[operand], s.program.by_name):
        return None
    others = (op for op in s.program.readers(operand) if op.name != name and has_ragged_k(op))
    if not is_view(s.program.operations[operand]) and any(grouped_axis(op, s.program) for op in others):
        return None  # a packed sequence's matmul is made ready only in its chain, and needs this operand as it is
    trial = s.copy()
    trial.compute_inline(operand)
    before, after = (_distance(schedule, name) for schedule in (s, trial))
    return trial if after <= before and after < _UNFIT else None


def _distance(s: Schedule, name: str) -> int:
    """How far a matmul is from the tensor cores, once its constant factors are hoisted."""
    name = hoisted(s := s.copy(), name)
    if _is_ready(s, name):
        return _READY
    if (matmul := scaled_contraction(s.program.operations[name])) is None:
        if any(_is_block_scaled(s, name, op) for op in computed_operands(s, name)):
            return _NEARLY
        return _UNFIT
    computed = {source.name for source in computed_operands(s, name)}
    return _NEARLY if all(is_narrow(x.dtype) or x.buffer in computed for x in (matmul.a, matmul.b)) else _UNFIT


def _is_block_scaled(s: Schedule, name: str, operand: Operation) -> bool:
    """Whether a matmul that has one operand's scales already is ready once it has the other's too."""
    (s := s.copy()).compute_inline(operand.name)
    return _is_ready(s, hoisted(s, name))
