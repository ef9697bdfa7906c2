"""`interleave`: reorder the terms of an 8-bit matmul, so that an accumulator's fragments are its A without shuffles.

Of each 16 columns, a thread's accumulator has 2t, 2t + 1, 2t + 8 and 2t + 9, and its 8-bit A has 4t to 4t + 3 (PTX ISA,
"Register Fragments"). A sum may take its terms in any order, so both operands list them in the accumulator's.
"""

from dataclasses import replace

from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import Call, Expr, Var, at_most, call, cast, ceildiv, const, divides, less, select
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, substitute
from tilesched.schedule.handles import Refusal, Stage

GROUP = 16


def interleave(program: Program, stage: Stage) -> tuple[Program, None]:
    op = stage.operation(program)
    if not (matmul := contraction(op)) or len(op.reduced) != 1 or BITS[matmul.a.dtype] != 8:
        raise Refusal(f"{op.name} is no plain matmul of 8-bit operands.")
    (k,), ends = op.reduced, op.reduced[0].limits
    if not (divides(GROUP, k.start) and divides(GROUP, k.size)) or len(ends) != 1 or loads(*ends):
        raise Refusal(f"{k.var.name} must be split by a multiple of {GROUP}, and end where the launch knows.")
    for operand in (matmul.a, matmul.b):
        source = program.operations.get(operand.buffer)
        if not source or source.combiner or source.store or source.instruction or program.is_output(source.name):
            raise Refusal(f"{operand.buffer} must be an elementwise stage, and no output. Copy it with repack.")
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
