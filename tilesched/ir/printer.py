"""Programs as indented text."""

from collections.abc import Iterator, Mapping

from tilesched.ir.expr import FALSE, ONE, TRUE, ZERO, Load
from tilesched.ir.lowered.task import Task
from tilesched.ir.matmul.contraction import kind_of
from tilesched.ir.program import FOLDS, Alloc, Axis, Body, Buffer, For, If, Let, Nest, Operation, Program, Statement
from tilesched.ir.reducer import Reducer
from tilesched.ir.storage import place
from tilesched.ir.text import show

_REDUCTIONS = {"add": "sum", "mul": "product", "and": "all", "or": "any"}


def show_program(program: Program) -> str:
    signature = program.signature
    notes = {output: [f"updates {source}"] for output, source in signature.updates}
    lines = [f"input {tensor}" for tensor in signature.inputs]
    lines += [f"output {tensor}" + _comment(notes.get(tensor.name, [])) for tensor in signature.outputs]
    temporary = [b for b in program.buffers if b.memory == "global" and b.name in program.operations]
    lines += [f"workspace {buffer}" for buffer in temporary if not program.is_output(buffer.name)]
    for role in program.roles:
        registers = f", {role.registers} registers" if role.registers else ""
        replicas = f", {role.replicas} replicas" if role.replicas > 1 else ""
        lines.append(f"role {role.name}: {role.warps} warps{registers}{replicas}")
    return "\n".join([*lines, *show_body(place(program), program.by_name)])


def show_body(body: Body, buffers: Mapping[str, Buffer], depth: int = 0) -> Iterator[str]:
    for node in body:
        yield "  " * depth + _line(node, buffers)
        if isinstance(node, Nest):
            yield from show_body(node.body, buffers, depth + 1)


def _line(node: Statement, buffers: Mapping[str, Buffer]) -> str:
    match node:
        case For(_, var, stop, start, step, kind):
            bounds = [start, stop, step] if step is not ONE else [start, stop] if start is not ZERO else [stop]
            flags = {
                kind: kind != "serial",
                "persistent": node.persistent,
                "dynamic": node.dynamic,
                "pair": node.paired,
            }
            notes = [word for word, is_set in flags.items() if is_set]
            notes += [f"bands of {node.band}"] if node.band else []
            return f"for {var.name} in range({', '.join(map(show, bounds))}):" + _comment(notes)
        case If(_, condition):
            return f"if {show(condition)}:"
        case Let(var, value):
            return f"{var.name} = {show(value)}"
        case Alloc(name, _, shape):
            buffer = buffers[name]
            notes = [f"{buffer.stages} stages"] if buffer.stages > 1 else []
            notes += [f"swizzle {buffer.swizzle}"] if buffer.swizzle is not None else []
            notes += [f"in the place of {buffer.host}"] if buffer.host is not None else []
            return f"{buffer.memory} {name}: {buffer.dtype}[{', '.join(map(show, shape))}]" + _comment(notes)
        case Operation():
            return _operation(node)
    return str(node)


def _operation(op: Operation) -> str:
    target = show(op.target if isinstance(op, Task) else Load(op.name, op.written_at, ""))
    value = show(op.value)
    if op.combiner:
        previous = (
            "" if op.fresh is TRUE else f", from {op.name}" + ("" if op.fresh is FALSE else f" unless {show(op.fresh)}")
        )
        if op.combiner in FOLDS:
            value = f"{op.combiner}({show(op.value.children[1])}, from {show(op.value.children[0])})"
        elif isinstance(op.combiner, Reducer):
            value = f"reduce({value}{previous}, by {show(op.combiner.result)})"
        else:
            value = f"{_REDUCTIONS.get(op.combiner, op.combiner)}({value}{previous})"
    windows = ", ".join(_window(axis, isinstance(op, Task)) for axis in op.axes)
    late = op.delayed_after and f"delayed after {op.delayed_after}"
    when = isinstance(op, Task) and op.when is not TRUE and f"if {show(op.when)}"
    lanes = isinstance(op, Task) and op.lanes and f"lanes {op.lanes}"
    stored = op.is_stored is not TRUE and f"where {show(op.is_stored)}"
    marks = (stored, op.instruction, op.swapped and "swapped", op.role, late, op.ping_pong and "ping-pong", when, lanes)
    notes = [note for note in (*marks, op.polynomial and f"{op.polynomial} of 16 by a polynomial") if note]
    kind = f"atomic {op.store.combiner}" if op.store and op.is_atomic else kind_of(op)
    return f"{kind} {target} = {value}" + (f" for {windows}" if windows else "") + _comment(notes)


def _window(axis: Axis, relative: bool) -> str:
    start = ZERO if relative else axis.start
    edges = "".join(f" below {show(edge - axis.start + start)}" for edge in axis.edges)
    if axis.size is ONE:
        return f"{axis.var.name} = {show(start)}{edges}"
    return f"{axis.var.name} in {'' if start is ZERO else show(start) + ' + '}[{show(axis.size)}]{edges}"


def _comment(notes: list[str]) -> str:
    return "  # " + ", ".join(notes) if notes else ""
