"""Mixed precision: the backward matmuls of a 16-bit matmul have 16-bit operands too."""

from dataclasses import replace

from tilesched.autodiff.graph import definitions, operation, widened
from tilesched.frontend.stages import Definition
from tilesched.ir.dataflow import is_any_matmul
from tilesched.ir.expr import Expr, cast
from tilesched.ir.matmul.contraction import factors
from tilesched.ir.matmul.sequences import term_of
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import replaced
from tilesched.schedule.narrowing import Narrowing


def _summed(program: Program, op: Operation) -> list[Expr]:
    return [x for x in factors(term_of(program, op)) if any(axis.var in x.variables for axis in op.reduced)]


def operand_type(narrowing: Narrowing, op: Operation) -> str | None:
    """The 16-bit type of a matmul's operands, to which its gradient is rounded.

    Float16 also needs an output of that type, since float32 gradients may be beyond its range.
    """
    if op.value.dtype != "float32" or not is_any_matmul(narrowing.program, op):
        return None
    has_float16 = any(tensor.dtype == "float16" for tensor in narrowing.program.signature.outputs)
    for dtype in ("bfloat16", "float16") if has_float16 else ("bfloat16",):
        if any(narrowing.is_exact(x, dtype) for x in _summed(narrowing.program, op)) and all(
            narrowing.permits(x, dtype) for x in _summed(narrowing.program, op)
        ):
            return dtype
    return None


def with_rounded_operands(program: Program) -> list[Definition]:
    """The stages of `program`, with a cast wherever the forward pass may round an operand, such as a softmax weight."""
    narrowing, stages = Narrowing(program), []
    for stage in definitions(program):
        dtype = operand_type(narrowing, op := operation(stage))
        casts = {x: widened(cast(dtype, x)) for x in _summed(program, op) if dtype and not narrowing.is_exact(x, dtype)}
        stages.append(replace(stage, value=replaced(stage.value, casts)) if casts else stage)
    return stages
