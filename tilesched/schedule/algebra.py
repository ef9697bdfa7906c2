"""Primitives that rearrange arithmetic. Unlike the others, they may change how a result is rounded."""

import math
from dataclasses import replace
from functools import reduce

from tilesched.frontend.stages import whole_axis
from tilesched.ir.contraction import factors, unwidened
from tilesched.ir.dtypes import INPUT_ONLY, canonical, is_float, is_narrow
from tilesched.ir.expr import ZERO, Call, Const, Expr, Load, Var, cast, const, select, wrap
from tilesched.ir.program import Buffer, Operation, Program
from tilesched.ir.regions import launch_extent
from tilesched.ir.rewrite import rewrite_loads, substitute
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


def _can_round_to(dtype: str) -> bool:
    """Whether float32 can be rounded to it."""
    return is_narrow(dtype) and dtype not in INPUT_ONLY


def round_to(program: Program, stage: Stage, dtype: str) -> tuple[Program, None]:
    op, buffer, dtype = stage.operation(program), stage.buffer(program), canonical(dtype)
    if op.combiner or program.is_output(op.name) or buffer.dtype != "float32":
        kind = "a reduction" if op.combiner else "an output" if program.is_output(op.name) else buffer.dtype
        raise Refusal(f"only an elementwise float32 intermediate can be rounded, and {op.name} is {kind}.")
    if not _can_round_to(dtype):
        raise Refusal(f"{op.name} cannot be rounded to {dtype}. Give a narrower float, such as float16 or bfloat16.")

    def widened(load: Load) -> Expr | None:
        return cast("float32", Load(op.name, load.indices, dtype)) if load.buffer == op.name else None

    for reader in program.readers(op.name):
        program = program.replaced(reader, reader.changed(lambda e: rewrite_loads(e, widened)))
    return program.with_buffer(replace(buffer, dtype=dtype)).replaced(
        op, replace(op, value=cast(dtype, op.value))
    ), None


def extract_operand(program: Program, stage: Stage) -> tuple[Program, Stage]:
    op = stage.operation(program)
    extents = {axis.var: extent for axis in op.axes if (extent := launch_extent(program, op, axis))}
    if op.combiner != "add" or program.paths[op.name] or len(extents) < len(op.axes):
        raise Refusal(f"{op.name} must be a sum over whole axes, in no loop yet.")
    parts, spatial = factors(op.value), {axis.var for axis in op.spatial}
    for n in reversed(range(len(parts))):
        partner, rest = (
            unwidened(parts[n]),
            reduce(Expr.__mul__, [wrap(1, op.value), *parts[:n], *parts[n + 1 :]]),
        )
        if isinstance(partner, Load) and _can_round_to(partner.dtype) and partner.variables & spatial - rest.variables:
            break
    else:
        raise Refusal(f"no factor of {op.name} is a plain element of a narrow float tensor.")
    if isinstance(bare := unwidened(rest), Load) and (is_narrow(bare.dtype) or bare.buffer not in program.operations):
        raise Refusal(f"the other factor of {op.name} is {bare.buffer} itself, which is not computed in float32.")
    used = tuple(axis.var for axis in op.axes if axis.var in rest.variables)
    axes = tuple(whole_axis(var.name, ZERO, extents[var]) for var in used)
    rest = substitute(rest, {var: axis.var for var, axis in zip(used, axes, strict=True)})
    buffer = Buffer(unique(f"{op.name}_operand", program.by_name), tuple(a.size for a in axes), partner.dtype)
    operand = cast("float32", Load(buffer.name, used, buffer.dtype))
    stages = Operation(buffer.name, axes, cast(buffer.dtype, rest)), replace(op, value=operand * parts[n])
    return program.with_buffer(buffer).replaced(op, *stages), Stage(buffer.name)


def _scaled(e: Expr) -> tuple[float, Expr]:
    """`e` as a positive constant times the rest. Minus infinity is any such multiple of itself."""
    match e:
        case Call("mul", (inner, Const(factor)) | (Const(factor), inner)) if 0 < factor < math.inf:
            scale, rest = _scaled(inner)
            return scale * factor, rest
        case Call("div", (inner, Const(divisor))) if 0 < divisor < math.inf:
            scale, rest = _scaled(inner)
            return scale / divisor, rest
        case Call("select", (test, inner, Const(masked) as other)) if masked == -math.inf:
            scale, rest = _scaled(inner)
            return scale, select(test, rest, other)
        case Call("select", (test, Const(masked) as other, inner)) if masked == -math.inf:
            scale, rest = _scaled(inner)
            return scale, select(test, other, rest)
    return 1, e


def fold_scale(program: Program, stage: Stage) -> tuple[Program, None]:
    op = stage.operation(program)
    scale, rest = _scaled(op.value)
    if scale == 1 or op.combiner or program.is_output(op.name) or rest.dtype != "float32":
        raise Refusal(
            f"{op.name} is no float32 intermediate of the form x * c, or that with a mask of -inf, for c > 0."
        )
    return _unscaled(program, op, rest, const(scale, "float32")), None


def _unscaled(program: Program, op: Operation, value: Expr, scale: Const) -> Program:
    """Store `value` in place of `op`'s, and let its readers scale it; a maximum passes that on to its own."""
    program = program.replaced(op, replace(op, value=value))
    for name in [reader.name for reader in program.readers(op.name)]:
        reader = program.operations[name]
        is_maximum = reader.combiner == "max" and isinstance(reader.value, Load) and reader.value.buffer == op.name
        if is_maximum and not program.is_output(name):
            program = _unscaled(program, reader, reader.value, scale)
        else:
            scaled = reader.changed(lambda e: rewrite_loads(e, lambda x: x * scale if x.buffer == op.name else None))
            program = program.replaced(reader, scaled)
    return program
