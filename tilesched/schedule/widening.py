"""`widen`: give a tensor of 8 bits a copy in a 16-bit float, which tensor cores can multiply by other 16-bit floats."""

from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import BITS, INDEX, arithmetic_type
from tilesched.ir.expr import ZERO, Call, Expr, Load, cast
from tilesched.ir.program import Buffer, Operation, Program
from tilesched.ir.rewrite import rewrite
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.narrowing import Narrowing
from tilesched.schedule.reindexing import is_alike, unplaced


def as_float(e: Expr) -> Load | None:
    """The element of 8 bits that `e` converts to float32, if that is all it does."""
    match e:
        case Call("cast", (Load() as x,), "float32") if BITS[x.dtype] == 8:
            return x
        case Call("cast", (Call("cast", (Load() as x,), dtype),), "float32") if BITS[x.dtype] == 8 and dtype == INDEX:
            return x
    return None


def widen(program: Program, stage: Stage, reader: Stage, dtype: str) -> tuple[Program, Stage]:
    source, op = stage.buffer(program), unplaced(program, reader.operation(program))
    axes = tuple(whole_axis(f"i{d}", ZERO, extent) for d, extent in enumerate(source.shape))
    element = Load(source.name, tuple(axis.var for axis in axes), source.dtype)
    value = cast("float32", cast(arithmetic_type(source.dtype), element))
    if dtype not in ("float16", "bfloat16") or not as_float(value) or not Narrowing(program).is_exact(value, dtype):
        raise Refusal(f"{source.name} must have 8 bits, and all its values must be those of float16 or bfloat16.")
    copy = Operation(unique(f"{source.name}_wide", program.by_name), axes, cast(dtype, value))
    earlier = program.body[: program.body.index(op)]
    if known := next((node for node in earlier if isinstance(node, Operation) and is_alike(node, copy)), None):
        copy = known
    else:
        program = program.with_buffer(Buffer(copy.name, source.shape, dtype)).replaced(op, copy, op)

    def redirect(e: Expr) -> Expr | None:
        x = as_float(e)
        return cast("float32", Load(copy.name, x.indices, dtype)) if x and x.buffer == source.name else None

    if (redirected := rewrite(op.value, redirect)) is op.value:
        raise Refusal(f"{op.name} converts no element of {source.name} to float32.")
    return program.replaced(op, replace(op, value=redirected)), Stage(copy.name)
