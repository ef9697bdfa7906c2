"""Derive what a schedule leaves unsaid: where tiles are allocated, and where reductions start."""

from dataclasses import replace

from tilesched.ir.expr import FALSE, cast
from tilesched.ir.program import (
    Alloc,
    Body,
    For,
    Nest,
    Operation,
    Program,
    Statement,
    common_path,
    identity,
    operations,
    transform,
    transform_bodies,
)
from tilesched.ir.regions import written_exactly, written_window


def allocation(program: Program, name: str) -> tuple[For | None, Alloc]:
    """The innermost loop that holds every use of an on-chip buffer, and the window live in one iteration."""
    writer, path = program.operations[name], program.paths[name]
    scope = common_path([path, *(program.paths[reader.name] for reader in program.readers(name))])
    scope = scope[: next((i for i, loop in enumerate(scope) if writer.is_carried_by(loop)), len(scope))]
    window = written_window(writer, program.by_name[name], path[len(scope) :])
    alloc = Alloc(name, tuple(axis.start for axis in window), tuple(axis.size for axis in window))
    return (scope[-1] if scope else None), alloc


def place(program: Program) -> Body:
    """The program's body with an `Alloc` for each on-chip buffer, and a fill before each reduction loop."""
    allocations = [allocation(program, b.name) for b in program.buffers if b.memory != "global"]

    def allocate(body: Body, owner: Nest | None) -> list[Statement]:
        here = owner.var if isinstance(owner, For) else None
        waiting = {alloc.name: alloc for loop, alloc in allocations if (loop.var if loop else None) is here}
        result: list[Statement] = []
        for node in body:
            result += [waiting.pop(op.name) for op, _ in operations([node]) if op.name in waiting]
            result.append(node)
        return result

    return transform_bodies(_start_reductions(program, program.body), allocate)


def _start_reductions(program: Program, body: Body) -> Body:
    def start(node: Statement) -> list[Statement] | None:
        if not isinstance(node, For):
            return None
        carried = [op for op, _ in operations(node.body) if op.is_carried_by(node) and op.fresh is not FALSE]
        fills = [_fill(program, op, node) for op in carried]
        inner = transform(
            node.body, lambda n: [replace(n, fresh=FALSE)] if isinstance(n, Operation) and n in carried else None
        )
        return [*fills, replace(node, body=_start_reductions(program, inner))]

    return transform(body, start)


def _fill(program: Program, op: Operation, loop: For) -> Statement:
    assert op.combiner
    buffer, path = program.by_name[op.name], program.paths[op.name]
    inner = path[[outer.var for outer in path].index(loop.var) :]
    value = cast(buffer.dtype, identity(op.combiner, buffer.dtype))
    loops, axes = written_exactly(op, inner)
    fill: Statement = Operation(op.name, axes, value, role=op.role)
    for outer in reversed(loops):
        fill = For((fill,), outer.var, outer.stop)
    return fill
