"""`interleave`: reorder the terms of a matmul, so that each thread's share of A is what it has at hand anyway.

Of each 16 columns, a thread's accumulator has 2t, 2t + 1, 2t + 8 and 2t + 9, and its 8-bit A has 4t to 4t + 3 (PTX ISA,
"Register Fragments"). A sum may take its terms in any order, so both operands list them in the accumulator's.

Of each 32 columns, a thread's 16-bit A has four pairs. They become the columns 8t to 8t + 7, which are one word of
4-bit weights. A pair's columns are 4 apart, so they lie in the two halves of that word, and one mask extracts both.
"""

from dataclasses import replace

from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import Call, Expr, Load, Var, at_most, call, cast, ceildiv, const, divides, less, select
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, substitute
from tilesched.schedule.handles import Refusal, Stage

GROUP, WORD_GROUP = 16, 32


def interleave(program: Program, stage: Stage) -> tuple[Program, None]:
    op = stage.operation(program)
    if not (matmul := contraction(op)) or len(op.reduced) != 1 or BITS[matmul.a.dtype] not in (8, 16):
        raise Refusal(f"{op.name} is no plain matmul of 8-bit or 16-bit operands.")
    if BITS[matmul.a.dtype] == 16:
        return _by_words(program, op, (matmul.a, matmul.b)), None
    (k,), ends = op.reduced, op.reduced[0].limits
    if not (divides(GROUP, k.start) and divides(GROUP, k.size)) or len(ends) != 1 or loads(*ends):
        raise Refusal(f"{k.var.name} must be split by a multiple of {GROUP}, and end where the launch knows.")
    for operand in (matmul.a, matmul.b):
        source = _elementwise(program, operand, "repack")
        if (
            program.readers(source.name) != [op]
            or operand.indices[-1] is not k.var
            or matmul.a.buffer == matmul.b.buffer
        ):
            raise Refusal(f"only {op.name} may read {source.name}, with {k.var.name} as its last index.")
        if (buffer := program.by_name[source.name]).memory == "global":
            if program.paths[source.name] or source.axes[-1].size is not ends[0]:
                raise Refusal(f"{source.name} must be in no loop, and end where {k.var.name} does.")
            if not at_most(_whole_groups(ends[0]), buffer.shape[-1]):
                program = program.with_buffer(replace(buffer, shape=(*buffer.shape[:-1], _whole_groups(ends[0]))))
        program = program.replaced(source, _reordered(source, ends[0], program.by_name[source.name].memory == "global"))
    longer = _with_limits(k, (_whole_groups(ends[0]),))
    value = substitute(op.value, {k.var: longer.var})
    return program.replaced(op, replace(op, axes=(*op.spatial, longer), value=value)), None


def _elementwise(program: Program, operand: Load, copier: str) -> Operation:
    source = program.operations.get(operand.buffer)
    if not source or source.combiner or source.store or source.instruction or program.is_output(source.name):
        raise Refusal(f"{operand.buffer} must be an elementwise stage, and no output. Copy it with {copier}.")
    return source


def _by_words(program: Program, op: Operation, operands: tuple[Load, Load]) -> Program:
    """Every window has whole groups, so it keeps its bounds, and so do the copies that feed it."""
    (k,) = op.reduced
    for operand in operands:
        source = _elementwise(program, operand, "cache_read")
        *outer, shift = (*operand.indices[:-1], operand.indices[-1] - k.var)
        is_shared = program.readers(source.name) != [op] or operands[0].buffer == operands[1].buffer
        if is_shared or any(k.var in e.variables for e in (*outer, shift)):
            raise Refusal(f"only {op.name} may read {source.name}, with {k.var.name} in its last index alone.")
        at = source.axes[-1]
        if not all(
            divides(WORD_GROUP, e) for e in (shift, *(e for x in (k, at) for e in (x.start, x.size, *x.limits)))
        ):
            raise Refusal(f"{k.var.name} must start, end and be split at multiples of {WORD_GROUP}.")
        term = at.var // WORD_GROUP * WORD_GROUP + at.var // 2 % 4 * 8 + at.var // 8 % 4 + at.var % 2 * 4
        program = program.replaced(source, replace(source, value=substitute(source.value, {at.var: term})))
    return program


def _whole_groups(end: Expr) -> Expr:
    return ceildiv(end, GROUP) * GROUP


def _with_limits(axis: Axis, limits: tuple[Expr, ...]) -> Axis:
    """The variable's range covers the whole window, or tests of it would be simplified away."""
    var = Var(axis.var.name, axis.var.kind, axis.var.dtype, axis.var.low, (axis.start + axis.size).high - 1)
    return replace(axis, var=var, limits=limits)


def _reordered(op: Operation, end: Expr, is_whole: bool) -> Operation:
    """An operand in the new order. Its last group is filled with zeros."""
    old = op.axes[-1]
    whole = _whole_groups(end)
    new = _with_limits(replace(old, size=whole), (whole,)) if is_whole else _with_limits(old, ())
    at = new.var
    term = at // GROUP * GROUP + at % 4 // 2 * 8 + at % GROUP // 4 * 2 + at % 2
    value = substitute(op.value, {old.var: term})
    if old.limits and not divides(GROUP if is_whole else old.size.high, end):
        inside = less(term, end) if is_whole else call("or", less(old.start + old.size - 1, end), less(term, end))
        wide = value.args[0] if isinstance(value, Call) and value.op == "cast" else cast("float32", value)
        value = cast(value.dtype, select(inside, wide, const(0, wide.dtype)))
    return replace(op, axes=(*op.axes[:-1], new), value=value)
