"""`carry`: keep a scan's state on chip. It becomes a reduction that a loop carries, as an online softmax's sums are."""

from dataclasses import replace

from tilesched.ir.dtypes import is_narrow
from tilesched.ir.expr import ONE, ZERO, Expr, Load, Var, maximum
from tilesched.ir.matmul.contraction import unwidened
from tilesched.ir.program import Axis, Buffer, For, Operation, Program, assign, operations
from tilesched.ir.regions import pin, read_window, spans_of
from tilesched.ir.rewrite import rewrite_loads, substitute
from tilesched.ir.scans.folds import Linear, Scan, linear_step, scan_of
from tilesched.ir.text import show, unique
from tilesched.schedule.handles import Loop, Refusal, Stage
from tilesched.schedule.reindexing import unplaced


def summed_in_step(program: Program, scan: Scan, linear: Linear) -> Operation | None:
    """The reduction that is a step's whole term, if only the scan reads it. The two can share one accumulator."""
    op = program.operations.get(term.buffer) if isinstance(term := unwidened(linear.term), Load) else None
    if op is None or op.combiner != linear.combiner or scan_of(op) or program.is_output(op.name):
        return None
    is_own = sorted(map(id, term.children)) == sorted(map(id, (scan.number, *(axis.var for axis in scan.others))))
    is_alike = program.by_name[op.name].dtype == program.by_name[scan.op.name].dtype and not program.paths[op.name]
    return op if is_own and is_alike and [x.name for x in program.readers(op.name)] == [scan.op.name] else None


def steps_of_states(program: Program) -> dict[str, object]:
    """For each carried state, what fixes the order of its steps. No later primitive may change that."""
    return {
        name: (
            op.reduced[0].start,
            op.delayed_after,
            [(x.start, x.stop) for x in program.paths[name] if x.var in steps],
        )
        for name, op in program.operations.items()
        if op.initial
        for steps in [op.reduced[0].start.variables]
    }


def in_order_of_steps(program: Program, scan: Scan, handle: Loop) -> tuple[Program, Expr]:
    """Reverse the loop of a backward scan. Also returns the original iteration that each new one stands for."""
    loop = handle.find(program)
    if not (scan.backward and loop.var.high):
        return program, loop.var
    if carried := [x.name for x, _ in operations(loop.body) if x.is_carried_by(loop)]:
        raise Refusal(f"{handle.name} cannot be reversed, since it carries {carried[0]}.")
    step = maximum(loop.stop - 1 - loop.var, 0)
    return program.replaced(loop, replace(loop, body=assign(loop.body, {loop.var: step}))), step


def carry(program: Program, stage: Stage, handle: Loop) -> tuple[Program, Stage]:
    op, buffer, loop = unplaced(program, stage.operation(program)), stage.buffer(program), handle.find(program)
    scan = scan_of(op)
    linear = linear_step(scan.step(buffer.dtype)) if scan and not is_narrow(buffer.dtype) else None
    if scan is None or linear is None or program.is_output(op.name):
        raise Refusal(f"{op.name} must be a linear scan that is no output.")
    if loop.kind != "serial" or loop.stop is not scan.count:
        raise Refusal(f"{handle.name} must be a serial loop over the {show(scan.count)} steps of {op.name}.")
    if not any(op.name in reader.sources for reader, _ in operations(loop.body)):
        raise Refusal(f"nothing in {handle.name} reads {op.name}. Put its readers there first, with compute_at.")
    program, step = in_order_of_steps(program, scan, handle)
    scope, readers = program.path_to(handle.find(program))[:-1], [reader.name for reader in program.readers(op.name)]
    for name in readers:
        program = program.replaced(
            old := program.operations[name], _reading_state(program, old, scan, handle.find(program), step)
        )

    state = Buffer(op.name, tuple(axis.size for axis in scan.others), buffer.dtype, "register")
    uses = [(program.operations[name], program.paths[name][len(scope) :]) for name in readers]
    axes, this = read_window(scan.others, state, uses), Axis(scan.number, step, ONE, (scan.count,), True)
    update = Operation(op.name, (*axes, this), linear.term, linear.combiner, initial=scan.initial(buffer.dtype))
    buffers = program.by_name | {op.name: state}
    if inner := summed_in_step(program, scan, linear):
        update = _absorbing(update, inner)
        program = program.replaced(inner)
        del buffers[inner.name]
    new = [update]
    if linear.decay:
        own = tuple(axis for axis in axes if axis.var in linear.decay.variables)
        name = unique(f"{op.name}_decay", buffers)
        buffers[name] = Buffer(
            name, tuple(x.size for x in scan.others if x.var in linear.decay.variables), buffer.dtype, "register"
        )
        decay = Operation(name, own, substitute(linear.decay, {scan.number: step}))
        new = [decay, replace(update, rescale=Load(name, tuple(axis.var for axis in own), buffer.dtype))]
    body = handle.find(program).body
    after = max(
        (n + 1 for n, node in enumerate(body) if any(x.name in readers for x, _ in operations([node]))), default=0
    )
    program = program.replaced(op)
    program = program.replaced(loop := handle.find(program), replace(loop, body=(*body[:after], *new, *body[after:])))
    return Program(program.signature, tuple(buffers.values()), program.body, program.roles), stage


def _reading_state(program: Program, reader: Operation, scan: Scan, loop: For, step: Expr) -> Operation:
    path, scope = [x.var for x in program.paths[reader.name]], [x.var for x in program.path_to(loop)]
    is_later = program.positions[reader.name] > max(program.positions[x.name] for x, _ in operations(loop.body))
    last = ZERO if scan.backward else scan.count
    wanted = last if is_later and path[: len(scope) - 1] == scope[:-1] else None
    wanted = step + scan.backward if loop.var in path else wanted

    def change(x: Load) -> Load | None:
        if x.buffer != scan.op.name:
            return None
        if not wanted or (pin(x.indices[scan.position], spans_of(reader, ())) + scan.shift - wanted).bounds != (0, 0):
            raise Refusal(
                f"{reader.name} reads {show(x)}, which is neither the state before a step of {loop.var.name} in that "
                "loop, nor the last right after it."
            )
        return Load(x.buffer, (*x.indices[: scan.position], *x.indices[scan.position + 1 :]), x.dtype)

    return reader.changed(lambda e: rewrite_loads(e, change))


def _absorbing(update: Operation, inner: Operation) -> Operation:
    (term,) = (x for x in update.reads if x.buffer == inner.name)
    taken, axes = [axis.var.name for axis in update.axes], []
    at = dict(zip((axis.var for axis in inner.spatial), term.indices, strict=True))
    for axis in inner.reduced:
        taken.append(unique(axis.var.name, taken))
        at[axis.var] = var = Var(taken[-1], axis.var.kind, axis.var.dtype, *axis.var.bounds)
        axes.append(replace(axis.changed(lambda e: substitute(e, at)), var=var))
    return replace(update, axes=(*update.axes, *axes), value=substitute(inner.value, at))
