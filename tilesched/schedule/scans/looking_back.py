"""`look_back`: share a cumulative sum's steps among blocks, each of which adds up the totals of the tiles before it."""

from dataclasses import replace

from tilesched.arch.common.look_back import LOOK_BACK, PUBLISH, PUBLISHED_TYPES
from tilesched.frontend.stages import whole_axis
from tilesched.ir.dtypes import arithmetic_type
from tilesched.ir.expr import ONE, ZERO, Expr, Load, as_int, call, cast, ceildiv, const, less, select
from tilesched.ir.program import Axis, Buffer, Memory, Operation, Program, identity
from tilesched.ir.regions import read_window
from tilesched.ir.scans.folds import scan_of
from tilesched.ir.text import show, unique
from tilesched.schedule.handles import Loop, Refusal, Stage
from tilesched.schedule.placement import insert_for, scope_of
from tilesched.schedule.reindexing import unplaced
from tilesched.schedule.scans.carrying import in_order_of_steps
from tilesched.schedule.scans.chunked_scans import cumulation


def look_backs(program: Program) -> dict[str, object]:
    """The stages through which tiles wait for one another, with their loops. No later primitive may change these."""
    return {
        name: (replace(op, role=None), program.by_name[name], {(x.var, x.start, x.stop) for x in program.paths[name]})
        for name, op in program.operations.items()
        if op.instruction in (PUBLISH.name, LOOK_BACK.name)
    }


def look_back(program: Program, stage: Stage, handle: Loop) -> tuple[Program, None]:
    op, buffer = unplaced(program, stage.operation(program)), stage.buffer(program)
    scan, dtype, readers = scan_of(op), buffer.dtype, [reader.name for reader in program.readers(op.name)]
    linear = cumulation(program, scan) if scan and dtype in PUBLISHED_TYPES else None
    if scan is None or linear is None or program.is_output(op.name):
        raise Refusal(f"{op.name} must be a cumulative sum, product, maximum or minimum of 32 bits, and no output.")
    if handle.find(program).kind != "serial":
        raise Refusal(f"{handle.name} must be a serial loop. Bind it afterwards.")
    program, position = in_order_of_steps(program, scan, handle)
    *_, loop = scope = scope_of(program, handle, op.name, readers)
    window = read_window(op.spatial, buffer, [(program.operations[x], program.paths[x][len(scope) :]) for x in readers])
    time, others = window[scan.position], [axis for n, axis in enumerate(window) if n != scan.position]
    size = as_int(time.size) or 1
    if time.start + scan.shift - scan.backward is not position * size or loop.stop is not ceildiv(scan.count, size):
        raise Refusal(
            f"{handle.name} must cut the {show(scan.count)} steps of {op.name} into tiles, and each tile must read "
            "only the states before its own steps."
        )
    if wide := [axis for axis in others if axis.size is not ONE or loop.var in axis.start.variables]:
        raise Refusal(f"a tile must lie within one sequence. Split {wide[0].var.name} by 1, outside {handle.name}.")

    buffers, shape = dict(program.by_name), tuple(axis.size for axis in scan.others)

    def add(suffix: str, extents: tuple[Expr, ...], memory: Memory = "register") -> str:
        name = unique(f"{op.name}_{suffix}", buffers)
        buffers[name] = Buffer(name, extents, dtype, memory)
        return name

    def new_axis(name: str, start: Expr, size: Expr, extent: Expr) -> Axis:
        axis = whole_axis(unique(name, [x.var.name for x in op.axes]), ZERO, extent)
        return replace(axis, start=start, size=size)

    def element(x: Operation) -> Expr:
        return cast(arithmetic_type(dtype), Load(x.name, x.written_at, dtype))

    combiner, steps = linear.combiner, Axis(scan.number, position * size, const(size), (scan.count,), True)
    tile, word = new_axis("tile", loop.var, ONE, loop.stop), new_axis("word", ZERO, ONE, const(2))
    total = Operation(add("total", (*shape, loop.stop)), (*others, tile, steps), linear.term, combiner)
    entries = add("published", (*shape, loop.stop + 1, const(2)), "global")
    publish = Operation(entries, (*others, tile, word), cast(dtype, element(total)), instruction=PUBLISH.name)
    is_taken = (
        less(time.var + scan.shift - 1, scan.number) if scan.backward else less(scan.number, time.var + scan.shift)
    )
    term = select(is_taken, linear.term, identity(combiner, dtype))
    own = Operation(add("in_tile", buffer.shape), (*window, steps), term, combiner)
    before = replace(tile, start=ZERO, size=loop.var, reduced=True)
    entry = cast(arithmetic_type(dtype), Load(entries, (*publish.written_at[:-1], ZERO), dtype))
    earlier = Operation(add("earlier", shape), (*others, before), entry, combiner, instruction=LOOK_BACK.name)
    start = call(combiner, cast(arithmetic_type(dtype), scan.initial(dtype)), element(earlier))
    state = Operation(op.name, op.spatial, cast(dtype, call(combiner, start, element(own))))

    buffers[entries] = replace(buffers[entries], why="later blocks of its launch read it")
    program = replace(program, buffers=tuple(buffers.values())).replaced(op)
    program = insert_for(program, state, replace(buffer, memory="register"), readers, scope)
    loop = handle.find(program)  # later tiles wait for the total, so it comes before all other work
    return program.replaced(loop, replace(loop, body=(total, publish, own, earlier, *loop.body))), None
