"""Primitives that say where a stage is computed."""

from collections.abc import Container
from dataclasses import replace

from tilesched.ir.expr import Call, Expr, Load, Var
from tilesched.ir.indexing import recombined
from tilesched.ir.program import (
    Body,
    Buffer,
    For,
    Operation,
    Path,
    Program,
    Statement,
    assign,
    common_path,
    operations,
    transform,
)
from tilesched.ir.ranges import out_of_bounds_dimensions, zero_outside
from tilesched.ir.regions import read_window
from tilesched.ir.rewrite import DEEPEST, depth, loads, rewrite_loads, substitute
from tilesched.ir.scans.cycles import is_in_cycle
from tilesched.ir.text import listing, show
from tilesched.schedule.handles import Loop, Refusal, Stage

_ROOM_FOR_VIEWS = 8  # rules inline casts and transposes into the deepest stage too


def _intermediate(program: Program, stage: Stage, or_output: bool = False) -> Operation:
    """A stage that may be moved: no output, and in no loop of its own."""
    op = stage.operation(program)
    if program.is_output(op.name) and not (or_output and program.readers(op.name)):
        raise Refusal(
            f"{op.name} is an output, so it stays where it is. Split its own axes, and put what it reads in those "
            "loops with compute_at; or move its computation with cache_write."
        )
    if op.store:
        raise Refusal(f"{op.name} is stored through an index, so it stays in global memory. Move it before align.")
    order = list(program.operations)
    if program.is_running(op.name) or any(source in order[order.index(op.name) :] for source in op.sources):
        raise Refusal(f"{op.name} holds the state of an online reduction, which must stay where it is.")
    if program.is_padded(op.name):
        raise Refusal(f"{op.name} pads the last step of a partitioned loop. Move it before partition_loop.")
    path = program.paths[op.name]
    scope = common_path([path, *(program.paths[reader.name] for reader in program.readers(op.name))])
    if own := path[len(scope) :]:
        names = listing([loop.var.name for loop in own])
        raise Refusal(f"{op.name} already has loops of its own ({names}). Place a stage before splitting it.")
    return op


def expanded(program: Program, e: Expr, through: Container[str]) -> Expr:
    """`e` with the definitions of those stages in `through` that are elementwise."""

    values_of: dict[str, Expr] = {}

    def define(load: Load) -> Expr | None:
        op = program.operations.get(load.buffer)
        if op is None or op.combiner or op.store or op.name not in through or is_in_cycle(program, op.name):
            return None
        values = {axis.var: index for axis, index in zip(op.axes, load.indices, strict=True)}
        if op.name not in values_of:
            values_of[op.name] = rewrite_loads(op.value, define)
        return substitute(values_of[op.name], values)

    return rewrite_loads(e, define)


def insert_for(program: Program, op: Operation, buffer: Buffer, readers: list[str], scope: Path) -> Program:
    """Put `op` into the innermost loop of `scope`, before its first reader and narrowed to what they read."""
    uses = [(program.operations[name], program.paths[name][len(scope) :]) for name in readers]
    op = replace(op, axes=read_window(op.spatial, buffer, uses) + op.reduced)
    body = program.loops[scope[-1].var.name].body if scope else program.body
    first = next(node for node in body if any(inner.name in readers for inner, _ in operations([node])))
    inside = {inner.name for inner, _ in operations([first])}
    if late := [source for source in op.sources if source in inside]:
        raise Refusal(f"{op.name} reads {listing(late)}, which is computed further inside. Move that out first.")
    return program.with_buffer(buffer).replaced(first, op, first)


def scope_of(program: Program, loop: Loop, stage: str, readers: list[str]) -> Path:
    scope = program.path_to(loop.find(program))
    if outside := [name for name in readers if scope[-1].var not in [outer.var for outer in program.paths[name]]]:
        raise Refusal(
            f"{listing(outside)} reads {stage} outside the loop {loop.name}. Put it there first, with compute_at."
        )
    return scope


def _stored_by_each(program: Program, op: Operation, loop: For) -> Program | None:
    """Move an elementwise output into a loop beside it, each of whose iterations then stores the same values."""
    path = program.paths[op.name]
    is_beside = bool(path) and path == program.path_to(loop)[:-1] and loop.stop.low > 0
    is_plain = not (op.combiner or op.is_atomic or op.name in dict(program.signature.updates))
    if not (is_beside and is_plain and program.is_output(op.name)) or program.readers(op.name):
        return None
    start, stop = sorted(map(path[-1].body.index, (op, loop)))
    if _dependence(path[-1].body[start : stop + 1], (op,)):
        return None
    return program.replaced(op).replaced(loop, replace(loop, body=(*loop.body, op)))


def compute_at(program: Program, stage: Stage, loop: Loop) -> tuple[Program, None]:
    if moved := _stored_by_each(program, stage.operation(program), loop.find(program)):
        return moved, None
    op, buffer = _intermediate(program, stage), stage.buffer(program)
    readers = [reader.name for reader in program.readers(op.name)]
    scope = scope_of(program, loop, op.name, readers)
    if any(x.buffer == op.name for other in program.loops.values() for x in loads(other.stop)):
        raise Refusal(f"a loop takes its extent from {op.name}.")
    if left := {var.name for var in op.value.variables - {x.var for x in scope} if var.kind == "loop"}:
        raise Refusal(f"{op.name} tests its mask for each step of {listing(sorted(left))}, and must stay inside.")
    for reader in program.readers(op.name):
        is_rescale = reader.rescale and op.name in [load.buffer for load in loads(reader.rescale)]
        if is_rescale and len(scope) > len(program.paths[op.name]):
            raise Refusal(f"{op.name} rescales {reader.name} once in each step of its maximum, and must stay there.")
    buffer = replace(buffer, memory="register") if buffer.memory == "global" else buffer
    return insert_for(program.replaced(op), op, buffer, readers, scope), None


def compute_before(program: Program, stage: Stage, other: Stage | Loop) -> tuple[Program, None]:
    op, path = stage.operation(program), program.paths[stage.name]
    earlier = other.find(program) if isinstance(other, Loop) else other.operation(program)
    body = path[-1].body if path else program.body
    if earlier not in body[: body.index(op)]:
        raise Refusal(f"{other.name} must come before {op.name}, directly in the same loop.")
    if obstacle := _dependence(body[body.index(earlier) : body.index(op)], (op,)):
        raise Refusal(obstacle)
    return program.replaced(op).replaced(earlier, op, earlier), None


def _guarding_gathers(program: Program, reader: Operation, op: Operation) -> Operation:
    """An element outside `op` reads as zero, which its definition need not give once it is inlined."""
    shape = program.by_name[op.name].shape

    def guard(load: Load) -> Expr | None:
        strays = out_of_bounds_dimensions(reader, load, shape) if load.buffer == op.name else []
        tested = [d for d in strays if not _is_zero_outside(program, op.value, op.axes[d].var, shape[d])]
        return zero_outside(load, shape, tested)

    return reader.changed(lambda e: rewrite_loads(e, guard))


def _is_zero_outside(program: Program, e: Expr, var: Var, extent: Expr) -> bool:
    """Whether `e` has a factor that is read outside its own tensor wherever `var` is outside `extent`."""
    if isinstance(e, Load):
        return (var, extent) in zip(e.indices, program.by_name[e.buffer].shape, strict=True)
    is_product = isinstance(e, Call) and e.op in ("cast", "mul")
    return is_product and any(_is_zero_outside(program, factor, var, extent) for factor in e.children)


def compute_inline(program: Program, stage: Stage) -> tuple[Program, None]:
    op, stays = _intermediate(program, stage, or_output=True), program.is_output(stage.name)
    if op.combiner and program.readers(op.name):
        raise Refusal(f"{op.name} is a reduction; only elementwise stages can be inlined. Use compute_at.")

    def inline(node: Statement) -> list[Statement] | None:
        if isinstance(node, For) and op.name in (x.buffer for x in loads(node.stop)):
            raise Refusal(f"the loop {node.var.name} takes its extent from {op.name}.")
        if isinstance(node, Operation) and op.name in node.sources:
            reader = _guarding_gathers(program, node, op).changed(lambda e: expanded(program, e, [op.name]))
            reader = replace(reader, value=recombined(reader.value))
            if depth(reader.value) > DEEPEST + _ROOM_FOR_VIEWS:
                raise Refusal(f"{node.name} would be nested more than {DEEPEST} deep. Use compute_at for {op.name}.")
            return [replace(reader, instruction=None)]
        return [] if node is op and not stays else None

    buffers = tuple(buffer for buffer in program.buffers if buffer.name != op.name or stays)
    return replace(program, body=transform(program.body, inline), buffers=buffers), None


def merge_loops(program: Program, first: Loop, second: Loop) -> tuple[Program, Loop]:
    loops = [handle.find(program) for handle in (first, second)]
    paths = [program.path_to(loop)[:-1] for loop in loops]
    if first == second or paths[0] != paths[1] or any(loop.kind != "serial" for loop in loops):
        raise Refusal(f"{first.name} and {second.name} must be two serial loops, side by side.")
    if loops[0].stop is not loops[1].stop:
        raise Refusal(f"{first.name} has {show(loops[0].stop)} iterations, and {second.name} {show(loops[1].stop)}.")
    body = paths[0][-1].body if paths[0] else program.body
    start, stop = sorted(map(body.index, loops))
    earlier, later = sorted(loops, key=body.index)
    kept = loops[0].var
    merged = For((*assign(earlier.body, {earlier.var: kept}), *assign(later.body, {later.var: kept})), kept, later.stop)
    moved: Body = (earlier,)  # what depends on the earlier loop moves down with it
    for node in body[start + 1 : stop]:
        if _dependence(moved, (node,)):
            moved += (node,)
    if obstacle := _dependence(moved, (later,)):
        raise Refusal(obstacle)
    for node in moved:
        program = program.replaced(node)
    return program.replaced(later, merged, *moved[1:]), first


def _dependence(before: Body, after: Body) -> str | None:
    """Why some statements must finish before the others start, if they must."""
    first, second = ([op for op, _ in operations(nodes)] for nodes in (before, after))
    for op in second:
        if needed := [other.name for other in first if other.name in op.sources]:
            return f"{op.name} needs all of {listing(needed)} first. Use compute_at or online_reduce."
    for op in first:
        if overwritten := [other.name for other in second if other.name in op.sources]:
            return f"{op.name} must read all of {listing(overwritten)} before that changes."
    return None
