"""Primitives that cut a graph into kernels, each of which is scheduled as an operator of its own."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from tilesched.ir.dataflow import is_any_matmul
from tilesched.ir.expr import Expr, Load, Var, cast
from tilesched.ir.program import Buffer, For, Operation, Program, Statement, assign, descend, operations, transform
from tilesched.ir.rewrite import loads, rewrite_loads
from tilesched.ir.signature import Tensor
from tilesched.ir.text import listing, unique
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.reindexing import unplaced
from tilesched.schedule.split_kv import ACROSS_BLOCKS


def materialize(program: Program, stage: Stage, why: str, rounded: bool | None = None) -> tuple[Program, Stage]:
    op, buffer = unplaced(program, stage.operation(program)), stage.buffer(program)
    if not isinstance(why, str):
        raise Refusal(f"the reason must be a string, not {why!r}.")
    readers = program.readers(op.name)
    stays = all(_only_rounds(program, x, buffer) for x in readers) or any(program.paths[x.name] for x in readers)
    if not (buffer.declared and op.combiner) or rounded is False or stays or program.is_output(op.name):
        return program.with_buffer(replace(buffer, why=why)), stage
    total = replace(buffer, name=unique(f"{op.name}_accumulator", program.by_name))
    stored = Buffer(op.name, buffer.shape, buffer.declared, why=why)

    def widened(x: Load) -> Expr | None:
        return cast(x.dtype, Load(x.buffer, x.indices, stored.dtype)) if x.buffer == op.name else None

    for reader in readers:
        program = program.replaced(unplaced(program, reader), reader.changed(lambda e: rewrite_loads(e, widened)))
    value = cast(stored.dtype, Load(total.name, tuple(axis.var for axis in op.spatial), total.dtype))
    program = program.with_buffer(total).with_buffer(stored)
    return program.replaced(op, replace(op, name=total.name), Operation(op.name, op.spatial, value)), Stage(total.name)


def _only_rounds(program: Program, reader: Operation, total: Buffer) -> bool:
    """Whether `reader` gives a sum its declared type, and is not the epilogue of another, which gathers its terms."""
    names = (x for x in reader.sources if x != total.name and program.by_name[x].declared)
    others = (op for op in map(program.operations.get, names) if op and not is_any_matmul(program, op))
    is_elsewhere = any(loads(*x.indices) for op in others for x in op.reads)
    return reader.value.dtype == total.declared and not reader.combiner and not is_elsewhere


def subprogram(program: Program, stages: Iterable[str], recomputed: Iterable[str] = ()) -> Program:
    """Some unscheduled stages alone. Its outputs are what others need of them, but never the `recomputed` ones."""
    own = set(stages)
    ops = [program.operations[name] for name in sorted(own.union(recomputed), key=program.positions.__getitem__)]
    inside = {op.name for op in ops}
    extents = {x.buffer for loop in program.loops.values() for x in loads(loop.stop)}

    def is_needed(name: str) -> bool:
        return program.is_output(name) or name in extents or any(op.name not in inside for op in program.readers(name))

    sources = dict.fromkeys(program.by_name[source] for op in ops for source in op.sources if source not in inside)
    updates = [(output, program.by_name[source]) for output, source in program.signature.updates if output in own]
    sources |= dict.fromkeys(source for output, source in updates if program.operations[output].is_partial)
    inputs = tuple(Tensor(x.name, x.shape, x.dtype) for x in sources)
    buffers = [Buffer(x.name, x.shape, x.dtype, why=x.why if x.why == ACROSS_BLOCKS else None) for x in sources]
    buffers += [program.by_name[op.name] for op in ops]
    outputs = tuple(Tensor(x.name, x.shape, x.dtype) for x in buffers if x.name in own and is_needed(x.name))
    used = {var for buffer in buffers for extent in buffer.shape for var in extent.variables}
    used.update(var for op in ops for e in op.expressions for var in e.variables)
    variables = tuple(var for var in program.signature.variables if var in used)
    signature = replace(program.signature, inputs=inputs, outputs=outputs, variables=variables, requirements=())
    pairs = tuple((output, source.name) for output, source in updates if source in sources)
    return Program(replace(signature, updates=pairs), tuple(buffers), tuple(ops))


def begin_kernel(program: Program, stages: list[Stage], recompute: list[Stage] | None = None) -> tuple[Program, None]:
    own, copied = ([unplaced(program, x.operation(program)).name for x in group] for group in (stages, recompute or ()))
    if not own or not set(own).isdisjoint(copied):
        raise Refusal("give at least one stage, and none both to compute and to recompute.")
    inner = subprogram(program, own, copied)
    if on_chip := [x.name for x in inner.signature.inputs if program.by_name[x.name].memory != "global"]:
        raise Refusal(f"{listing(on_chip)} is on chip, where another kernel cannot read it.")
    if not inner.signature.outputs:
        raise Refusal(f"nothing needs {listing(own)}.")
    after = {op.name for node in _around(program, set(own))[1] for op, _ in operations([node])}
    if between := [x.name for x in inner.signature.inputs if x.name in after]:
        raise Refusal(f"{listing(between)} both needs the kernel and is needed by it. Include it, or cut there.")
    return inner, None


def _around(program: Program, own: set[str]) -> tuple[list[Statement], list[Statement]]:
    """The other top-level statements: those that can come before the stages `own`, and those that come after."""
    before: list[Statement] = []
    after: list[Statement] = []
    dependent, left = set(own), len(own)
    for launch in _launches(program, own):
        if isinstance(launch[0], Operation) and launch[0].name in own:
            left -= 1
        elif not left or (left < len(own) and any(not dependent.isdisjoint(_read_by(node)) for node in launch)):
            after += launch
            dependent.update(op.name for op, _ in operations(launch))
        else:
            before += launch
    return before, after


def _launches(program: Program, own: set[str]) -> list[list[Statement]]:
    """The top-level statements, in runs that share on-chip buffers, as those of a kernel without a grid do."""
    found: list[list[Statement]] = []
    launch: list[Statement] = []
    waiting: set[str] = set()
    for node in program.body:
        if isinstance(node, Operation) and node.name in own:
            found.append([node])
            continue
        if not waiting:
            found.append(launch := [])
        launch.append(node)
        if isinstance(node, Operation) and program.by_name[node.name].memory != "global":
            waiting |= {reader.name for reader in program.readers(node.name)} - own
        waiting -= {op.name for op, _ in operations([node])} if waiting else set()
    return found


def _read_by(node: Statement) -> set[str]:
    inner = [x for x, _ in descend([node])]
    extents = {load.buffer for x in inner if isinstance(x, For) for load in loads(x.stop)}
    return extents.union(*(x.sources for x in inner if isinstance(x, Operation)))


def end_kernel(inner: Program, outer: Program, own: Sequence[str], recomputed: Sequence[str]) -> Program:
    """`outer` with the scheduled `inner` in place of the stages `own`."""
    before, after = _around(outer, set(own))
    buffers = {name: buffer for name, buffer in outer.by_name.items() if name not in own}
    outer = Program(outer.signature, tuple(buffers.values()), (*before, *after), outer.roles)
    for name in sorted(recomputed, key=outer.positions.__getitem__, reverse=True):
        is_input = any(tensor.name == name for tensor in inner.signature.inputs)
        if not (is_input or outer.is_output(name) or any(name in _read_by(node) for node in (*before, *after))):
            before, after = ([x for x in nodes if x is not outer.operations[name]] for nodes in (before, after))
            del buffers[name]
    inner = renamed_apart(inner, replace(outer, buffers=tuple(buffers.values())))
    buffers |= {name: inner.by_name[name] for name in inner.operations}
    roles = tuple(dict.fromkeys((*outer.roles, *inner.roles)))
    return Program(outer.signature, tuple(buffers.values()), (*before, *inner.body, *after), roles)


def renamed_apart(program: Program, other: Program) -> Program:
    """`program` with other names than `other` has for its intermediates, its loops, and its roles of another size."""

    def apart(names: Iterable[str], own: Iterable[str], taken: Iterable[str]) -> dict[str, str]:
        theirs, found = set(taken), dict[str, str]()
        for name in (name for name in names if name in theirs):
            found[name] = unique(name, {*theirs, *own, *found.values()})
        return found

    names = apart((x for x in program.operations if not program.is_output(x)), program.by_name, other.by_name)
    loops = apart(program.loops, program.loops, other.loops)
    differing = [role.name for role in program.roles if role not in other.roles]
    roles = apart(differing, [role.name for role in program.roles], [role.name for role in other.roles])
    old = [program.loops[name].var for name in loops]
    counters = {var: Var(loops[var.name], var.kind, var.dtype, var.least, var.greatest) for var in old}

    def renamed(name: str | None) -> str | None:
        return name and names.get(name, name)

    def rename(node: Statement) -> list[Statement] | None:
        if isinstance(node, For):
            return [replace(node, var=counters.get(node.var, node.var), body=transform(node.body, rename))]
        if isinstance(node, Operation):
            role = node.role and roles.get(node.role, node.role)
            node = replace(node, name=names.get(node.name, node.name), delayed_after=renamed(node.delayed_after))
            return [replace(node, role=role)]
        return None

    def read(x: Load) -> Load:
        return Load(names.get(x.buffer, x.buffer), x.indices, x.dtype)

    body = assign(transform(program.body, rename), dict(counters))
    return replace(
        program,
        body=tuple(node.changed(lambda e: rewrite_loads(e, read)) for node in body) if names else body,
        buffers=tuple(
            replace(x, name=names.get(x.name, x.name), host=renamed(x.host), near=renamed(x.near))
            for x in program.buffers
        ),
        roles=tuple(replace(role, name=roles.get(role.name, role.name)) for role in program.roles),
    )
