"""`store_across`: let an epilogue store or add its tiles straight into other GPUs' memory."""

from dataclasses import replace

from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import TRUE, ZERO, Expr, Load, cast, const, maximum, minimum
from tilesched.ir.program import Buffer, Program, Remote, Store
from tilesched.ir.signature import Tensor
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal, Stage, check_count

COLLECTIVES = ("all_reduce", "reduce_scatter", "all_gather")
_SENT = ("float32", "bfloat16", "float16")


def store_across(program: Program, stage: Stage, collective: str, ranks: int) -> tuple[Program, None]:
    op, result = stage.operation(program), stage.buffer(program)
    if collective not in COLLECTIVES:
        raise Refusal(f"the collective must be one of {', '.join(COLLECTIVES)}, not {collective!r}.")
    if source := dict(program.signature.updates).get(op.name):
        raise Refusal(f"{op.name} updates {source} in place, so other GPUs cannot write it.")
    if not program.is_output(op.name) or program.readers(op.name) or op.combiner or op.is_atomic or not result.shape:
        raise Refusal(f"{op.name} must be an elementwise output that nothing reads. For a sum, use cache_write.")
    if result.dtype not in _SENT:
        raise Refusal(f"{op.name} is {result.dtype}, and only {', '.join(_SENT)} go to other GPUs.")
    if len(program.signature.outputs) > 1 or op.is_remote:
        raise Refusal("a collective takes the one output of an operator, once.")
    table = Tensor(unique("peers", program.by_name), (const(check_count("ranks", ranks)), const(2)), "int64")
    program = replace(program, signature=replace(program.signature, inputs=(*program.signature.inputs, table)))
    program = program.with_buffer(Buffer(table.name, table.shape, table.dtype))
    owner: Expr = ZERO
    if collective == "reduce_scatter":
        owner = minimum(op.written_at[0] // maximum(result.shape[0] // ranks, 1), ranks - 1)
    endpoint, offset = (cast(INDEX, Load(table.name, (owner, const(n)), table.dtype)) for n in range(2))
    store = op.store or Store(op.written_at, TRUE, result.shape)
    remote = Remote(endpoint, offset, multicast=collective != "reduce_scatter")
    store = replace(store, combiner=None if collective == "all_gather" else "add", remote=remote)
    return program.replaced(op, replace(op, store=store, instruction=None)), None
