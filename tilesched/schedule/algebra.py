"""Primitives that rearrange arithmetic. Unlike the others, they may change how a result is rounded."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import MICROSCALING, canonical, is_float, is_narrow
from tilesched.ir.expr import ZERO, Call, Const, Expr, Load, Var, cast, const, linear, select, wrap
from tilesched.ir.indexing import overlaps
from tilesched.ir.matmul.contraction import factors, unwidened
from tilesched.ir.program import Axis, Buffer, Operation, Program
from tilesched.ir.regions import cover, indexed_extent, launch_extent, spans_of
from tilesched.ir.rewrite import loads, rewrite_loads, substitute
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.narrowing import Narrowing

_ADVICE = "Cast it in the declaration, or keep its accuracy with split_operand."


def _factored(value: Expr, varying: set[Var], narrowing: Narrowing) -> tuple[Expr, Expr, Expr]:
    """`value` as `factor / divisor * rest`, where only the rest depends on `varying`."""
    one = const(1, value.dtype)
    match value:
        case Call("div", (a, b)) if b.variables.isdisjoint(varying) and not isinstance(b, Const):
            factor, divisor, rest = _factored(a, varying, narrowing)
            return (factor, b, rest) if divisor is one else (factor / divisor, b, rest)
        case _ if value.variables.isdisjoint(varying):
            return value, one, one
        case Call("div", (a, Const() as b)):
            factor, divisor, rest = _factored(a, varying, narrowing)
            return (factor, b, rest) if divisor is one else (factor / b, divisor, rest)
        case Call("mul", (a, b)):
            (factor, divisor, rest), (other, second, more) = (_factored(x, varying, narrowing) for x in (a, b))
            if one in (divisor, second):
                return factor * other, divisor * second, rest * more
            return factor / divisor * other, second, rest * more
        case Call("cast", (Call("cast", (wide,), "float16" | "bfloat16" as dtype),), "float32") if (
            wide.dtype == "float32"
        ):
            # A factor may be what keeps the value in the cast's range, so the rest must fit there by itself.
            factor, divisor, rest = _factored(wide, varying, narrowing)
            if narrowing.is_exact(rest, dtype) or narrowing.is_weight(rest):
                return factor, divisor, cast("float32", cast(dtype, rest))
    return one, one, value


def hoist_factors(program: Program, stage: Stage) -> tuple[Program, Stage]:
    op, result = stage.operation(program), stage.buffer(program)
    if op.combiner != "add" or not is_float(result.dtype):
        raise Refusal(f"{op.name} is not a sum of floats.")
    if any(op.is_carried_by(loop) for loop in program.paths[op.name]):
        raise Refusal(f"the reduction of {op.name} is already split. Hoist factors first.")
    factor, divisor, inside = _factored(op.value, {axis.var for axis in op.reduced}, Narrowing(program))
    if factor is divisor is const(1, factor.dtype):
        raise Refusal(f"every factor in {op.name} depends on the axes summed over, or keeps a cast in its range.")
    buffer = replace(result, name=unique(f"{op.name}_sum", program.by_name), declared=None)
    if program.paths[op.name]:
        buffer = replace(buffer, memory="register", swizzle=None, stages=1)
    total = Load(buffer.name, tuple(axis.var for axis in op.spatial), buffer.dtype)
    scale = Operation(op.name, op.spatial, total * factor / divisor, role=op.role)
    program = program.with_buffer(buffer).replaced(op, replace(op, name=buffer.name, value=inside), scale)
    return program, Stage(buffer.name)


def _can_round_to(dtype: str) -> bool:
    """Whether float32 can be rounded to `dtype`."""
    return is_narrow(dtype) and dtype not in MICROSCALING


def round_to(program: Program, stage: Stage, dtype: str, checked: bool) -> tuple[Program, None]:
    op, buffer, dtype = stage.operation(program), stage.buffer(program), canonical(dtype)
    if op.combiner or program.is_output(op.name) or buffer.dtype != "float32":
        kind = "a reduction" if op.combiner else "an output" if program.is_output(op.name) else buffer.dtype
        raise Refusal(f"only an elementwise float32 intermediate can be rounded, and {op.name} is {kind}.")
    if not _can_round_to(dtype):
        raise Refusal(f"{op.name} cannot be rounded to {dtype}. Give a narrower float, such as float16 or bfloat16.")
    if checked and not Narrowing(program).permits(op.value, dtype):
        raise Refusal(f"{op.name} holds float32 data, which is unsafe to round to {dtype}. {_ADVICE}")

    def widened(load: Load) -> Expr | None:
        return cast("float32", Load(op.name, load.indices, dtype)) if load.buffer == op.name else None

    for reader in program.readers(op.name):
        program = program.replaced(reader, reader.changed(lambda e: rewrite_loads(e, widened)))
    program = program.with_buffer(replace(buffer, dtype=dtype))
    return program.replaced(op, replace(op, value=cast(dtype, op.value))), None


def _whole_extent(program: Program, op: Operation, axis: Axis) -> Expr | None:
    """That of a stage which is to hold a factor for every index of `axis`."""
    return indexed_extent(program, op, axis) if loads(axis.start) else launch_extent(program, op, axis)


def check_whole_sum(program: Program, op: Operation) -> None:
    if op.combiner != "add" or program.paths[op.name] or not all(_whole_extent(program, op, x) for x in op.axes):
        raise Refusal(f"{op.name} must be a sum over whole axes, in no loop yet.")


def _operands(program: Program, op: Operation) -> tuple[Expr, Load]:
    """A matmul's two operands: the one computed inline, and the plain load of a narrow float."""
    check_whole_sum(program, op)
    parts, spatial = factors(op.value), {axis.var for axis in op.spatial}
    for n in reversed(range(len(parts))):
        partner, rest = unwidened(parts[n]), reduce(Expr.__mul__, [wrap(1, op.value), *parts[:n], *parts[n + 1 :]])
        if isinstance(partner, Load) and _can_round_to(partner.dtype) and partner.variables & spatial - rest.variables:
            return rest, partner
    raise Refusal(f"no factor of {op.name} is a plain element of a narrow float tensor.")


def with_stage(program: Program, op: Operation, suffix: str, value: Expr) -> tuple[Program, Load]:
    """Add a stage for `value` right before `op`, over the axes of `op` that it uses. Also returns its load."""
    used = [axis for axis in op.axes if axis.var in value.variables]
    axes = tuple(whole_axis(x.var.name, ZERO, _whole_extent(program, op, x) or x.size) for x in used)
    buffer = Buffer(unique(f"{op.name}_{suffix}", program.by_name), tuple(axis.size for axis in axes), value.dtype)
    stage = Operation(buffer.name, axes, substitute(value, {x.var: y.var for x, y in zip(used, axes, strict=True)}))
    program = program.with_buffer(buffer).replaced(old := program.operations[op.name], stage, old)
    return program, Load(buffer.name, tuple(axis.var for axis in used), buffer.dtype)


def with_image(
    program: Program, op: Operation, suffix: str, value: Expr, indices: Sequence[Expr]
) -> tuple[Program, Load] | None:
    """As `with_stage`, with a dimension for each of `indices`. None unless only those move `value`."""
    spans, axes, at = spans_of(op, ()), list[Axis](), list[Expr]()
    for index in indices:
        steps, span = linear(index)[0], cover(index, spans)
        own = [axis.var for axis in op.axes if abs(steps.get(axis.var, 0)) == 1]
        if span is None or (not own and steps):
            return None
        axes.append(whole_axis(unique(f"i{len(axes)}", [axis.var.name for axis in op.axes]), ZERO, span.size))
        at.append(index - span.start)
        value = substitute(value, {var: var + (axes[-1].var - at[-1]) * steps[var] for var in own[:1]})
    if not value.variables.isdisjoint(spans):
        return None
    buffer = Buffer(unique(f"{op.name}_{suffix}", program.by_name), tuple(axis.size for axis in axes), value.dtype)
    stage = Operation(buffer.name, tuple(axes), value)
    program = program.with_buffer(buffer).replaced(old := program.operations[op.name], stage, old)
    return program, Load(buffer.name, tuple(at), buffer.dtype)


def extract_operand(program: Program, stage: Stage) -> tuple[Program, Stage]:
    op = stage.operation(program)
    rest, partner = _operands(program, op)
    if isinstance(bare := unwidened(rest), Load) and (is_narrow(bare.dtype) or bare.buffer not in program.operations):
        raise Refusal(f"the other factor of {op.name} is {bare.buffer} itself, which is not computed in float32.")
    is_declared = stage.buffer(program).declared == partner.dtype and rest in op.value.children
    if not (is_declared or Narrowing(program).permits(rest, partner.dtype)):
        raise Refusal(f"{op.name} multiplies float32 data, which is unsafe to round to {partner.dtype}. {_ADVICE}")
    narrow, (first, *others) = cast(partner.dtype, rest), loads(rest) or [partner]
    is_window = not others and first is not partner and any(overlaps(op, index) for index in first.indices)
    image = with_image(program, op, "operand", narrow, first.indices) if is_window else None
    program, operand = image or with_stage(program, op, "operand", narrow)
    value = cast("float32", operand) * cast("float32", partner)
    return program.replaced(op, replace(op, value=value)), Stage(operand.buffer)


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
    """Store `value` in place of `op`'s, and let its readers scale it; a maximum defers the scale to its readers."""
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
