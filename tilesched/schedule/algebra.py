"""Primitives that rearrange arithmetic. Unlike the others, they may change how a result is rounded."""

from dataclasses import replace
from functools import reduce

from tilesched.ir.dtypes import canonical, is_float, is_narrow
from tilesched.ir.expr import Call, Expr, Load, Var, cast, const
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import rewrite_loads
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal, Stage


def factored(value: Expr, varying: set[Var]) -> tuple[Expr, Expr]:
    """`value` as a product: the factors that do not depend on `varying`, and the rest."""
    one = const(1, value.dtype)
    if value.variables.isdisjoint(varying):
        return value, one
    match value:
        case Call("mul", (a, b)):
            fixed, rest = zip(factored(a, varying), factored(b, varying), strict=True)
            return reduce(Expr.__mul__, fixed), reduce(Expr.__mul__, rest)
        case Call("div", (a, b)) if b.variables.isdisjoint(varying):
            outside, inside = factored(a, varying)
            return outside / b, inside
        case Call("cast", (Call("cast", (wide,), dtype),), "float32") if is_narrow(dtype) and wide.dtype == "float32":
            outside, inside = factored(wide, varying)
            return outside, cast("float32", cast(dtype, inside))
    return one, value


def hoist_factors(program: Program, stage: Stage) -> tuple[Program, Stage]:
    op, result = stage.operation(program), stage.buffer(program)
    if op.combiner != "add" or not is_float(result.dtype):
        raise Refusal(f"{op.name} is not a sum of floats.")
    if any(op.is_carried_by(loop) for loop in program.paths[op.name]):
        raise Refusal(f"the reduction of {op.name} is already split. Hoist factors first.")
    outside, inside = factored(op.value, {axis.var for axis in op.reduced})
    if outside is const(1, outside.dtype):
        raise Refusal(f"every factor in {op.name} depends on the axes summed over.")
    buffer = replace(result, name=unique(f"{op.name}_sum", program.by_name))
    if program.paths[op.name]:
        buffer = replace(buffer, memory="register", swizzle=None, stages=1)
    total = Load(buffer.name, tuple(axis.var for axis in op.spatial), buffer.dtype)
    scale = Operation(op.name, op.spatial, total * outside, role=op.role)
    return program.with_buffer(buffer).replaced(op, replace(op, name=buffer.name, value=inside), scale), Stage(
        buffer.name
    )


def round_to(program: Program, stage: Stage, dtype: str) -> tuple[Program, None]:
    op, buffer, dtype = stage.operation(program), stage.buffer(program), canonical(dtype)
    if op.combiner or program.is_output(op.name) or buffer.dtype != "float32" or not is_narrow(dtype):
        raise Refusal(
            f"only an elementwise float32 intermediate can be rounded, to a narrower float; {buffer} is none such."
        )

    def widened(load: Load) -> Expr | None:
        return cast("float32", Load(op.name, load.indices, dtype)) if load.buffer == op.name else None

    for reader in program.readers(op.name):
        program = program.replaced(reader, reader.changed(lambda e: rewrite_loads(e, widened)))
    return program.with_buffer(replace(buffer, dtype=dtype)).replaced(
        op, replace(op, value=cast(dtype, op.value))
    ), None
