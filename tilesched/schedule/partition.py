"""`partition_loop`: skip the steps of a reduction that a mask rules out, and mask only at its boundary."""

import math
from dataclasses import replace
from functools import reduce

from tilesched.ir.expr import (
    FALSE,
    ONE,
    TRUE,
    ZERO,
    Call,
    Const,
    Expr,
    Load,
    Var,
    all_of,
    call,
    const,
    linear,
    maximum,
    minimum,
    select,
)
from tilesched.ir.predicates import conjuncts, over_tile
from tilesched.ir.program import For, Operation, Program, Statement, assign, operations, transform
from tilesched.ir.regions import spans_of
from tilesched.ir.rewrite import loads, rewrite, walk
from tilesched.schedule.finite_masks import UNDERFLOW, FiniteMasks, conditions
from tilesched.schedule.handles import Loop, Refusal
from tilesched.schedule.padding import is_identity, pad_edge
from tilesched.schedule.placement import expanded
from tilesched.schedule.tables import Tables


def partition_loop(
    program: Program, handle: Loop, ranges: bool | None = None, finite: bool | None = None
) -> tuple[Program, None]:
    if skipping := _skip_idle_stores(program, handle.find(program)):
        return skipping, None
    program = pad_edge(program, handle.find(program))
    loop = handle.find(program)
    inside = {op.name: path for op, path in operations(loop.body)}
    carried = [program.operations[name] for name in inside if program.operations[name].is_carried_by(loop)]
    if not carried or loop.kind != "serial":
        raise Refusal(f"{handle.name} is no serial loop over the steps of a reduction.")
    tables = Tables(program, program.path_to(loop))
    finite_masks, assumed = FiniteMasks(program, loop, inside, tables), list[Expr]()
    computed = finite_masks.launch if ranges or finite else program.operations.keys()

    def over(op: Operation, condition: Expr) -> tuple[Expr, Expr]:
        return over_tile(
            condition, spans_of(op, inside[op.name]), lambda load: tables.summary(op, inside[op.name], load)
        )

    def anywhere(op: Operation, condition: Expr) -> Expr:
        """The blocks of a cluster take the same steps, so for them it is anywhere in all their tiles."""
        pair = [outer for outer in program.path_to(loop) if outer.paired or (finite and outer.kind == "cluster")]
        if not pair or loads(condition):
            return over(op, condition)[1]
        return over_tile(condition, spans_of(op, (*pair, *inside[op.name])), lambda _: None)[1]

    def masks(op: Operation, value: Expr) -> list[Expr]:
        """The conditions in `value` that depend on this loop, and on nothing that the launch computes."""
        stepping = {axis.var for axis in op.axes if loop.var in axis.start.variables}
        tests = dict.fromkeys(node.args[0] for node in walk(value) if isinstance(node, Call) and node.op == "select")
        tests |= dict.fromkeys(conditions(value) if finite else ())
        return [t for t in tests if t.variables & stepping and not any(x.buffer in computed for x in loads(t))]

    def matters(op: Operation, assuming: bool) -> Expr:
        """False where every term of this step is the reduction's identity: always, or given all that is `assumed`."""
        value = expanded(program, op.value, inside.keys())
        cases = [(test, side) for test in masks(op, value) for side in (FALSE, TRUE)]
        decisive = [(test, side) for test, side in cases if is_identity(program, op, value, test, side)]
        for case in (case for case in cases if assuming and case not in decisive):
            if (condition := finite_masks.is_identity_if(op, value, case)) is not FALSE:
                decisive.append(case)
                assumed.extend(conjuncts(condition))
        return all_of(anywhere(op, test if side is FALSE else call("not", test)) for test, side in decisive)

    def mark(op: Statement) -> list[Statement] | None:
        """`everywhere or test` means the same as `test`, and lets whole tiles take a path without it."""
        if not isinstance(op, Operation):
            return None
        tests = masks(op, op.value)

        def marked(e: Expr) -> Expr | None:
            if not (isinstance(e, Call) and e.op == "select" and e.args[0] in tests):
                return None
            test, kept, masked = e.args
            if _is_masked(kept) > _is_masked(masked):
                test, kept, masked = call("not", test), masked, kept
            return select(call("or", over(op, test)[0], test), kept, masked)

        return [replace(op, value=rewrite(op.value, marked))]

    def steps(assuming: bool) -> tuple[Expr, Expr]:
        """The number of steps needed, and the step for each value of the loop's variable."""
        ops = map(program.operations.__getitem__, inside)
        shares, needed = [_added_share(program, x) for x in ops if program.outlives(x, loop)], all_of(())
        if all(share and share.name in inside for share in shares):
            terms = dict.fromkeys(matters(op, assuming) for op in (*carried, *filter(None, shares)))
            needed = reduce(lambda a, b: call("or", a, b), terms)
            if loads(loop.stop):  # no table can list its steps, so only what all the terms require skips any
                needed = all_of(x for x in conjuncts(next(iter(terms))) if all(x in conjuncts(y) for y in terms))
        look_up = tables.spanned if ranges and _only_bounds_positions(loop, needed) else tables.listed
        return _range(loop, needed) or look_up(loop, needed)

    if not any(masks(op, op.value) for op, _ in operations(loop.body)):
        raise Refusal(f"no operation in {handle.name} has a mask or a ragged edge. Move the mask in with compute_at.")
    count, step = steps(assuming=False)
    body = transform(loop.body, mark)
    if finite:
        fewer, short_step = steps(assuming=True)
        is_safe = finite_masks.flag(all_of(assumed), fewer)
        count, step = select(is_safe, fewer, count), select(is_safe, short_step, step)
    if loop.var not in step.variables:  # there is one step at most, and it must still belong to the loop
        step += loop.var
    return tables.added_to(program.replaced(loop, replace(loop, body=assign(body, {loop.var: step}), stop=count))), None


def _added_share(program: Program, op: Operation) -> Operation | None:
    """The reduction whose result `op` combines into memory with atomics. A step without terms may then skip both."""
    source = program.operations.get(op.value.buffer) if isinstance(op.value, Load) else None
    return source if source and op.store and source.combiner and source.combiner == op.store.combiner else None


def _skip_idle_stores(program: Program, loop: For) -> Program | None:
    """A loop of one iteration whose only result is a conditional store gets no iteration where that stores nothing."""
    results = [(op, path) for op, path in operations(loop.body) if program.outlives(op, loop) or op.combiner]
    if loop.stop is not ONE or loop.kind != "serial" or len(results) != 1 or results[0][0].is_stored is TRUE:
        return None
    op, path = results[0]
    anywhere = over_tile(op.is_stored, spans_of(op, (loop, *path)), lambda _: None)[1]
    body = assign(loop.body, {loop.var: ZERO})
    return program.replaced(loop, replace(loop, body=body, stop=select(anywhere, ONE, ZERO)))


def _is_masked(e: Expr) -> int:
    """How much a side of a `select` looks like the masked one."""
    return (1 + (e.value < UNDERFLOW.value) + (e.value == -math.inf)) if isinstance(e, Const) else 0


def _only_bounds_positions(loop: For, needed: Expr) -> bool:
    """Whether `needed` only compares the tile's position with bounds for each step, which normally ascend."""
    tests = [test for test in conjuncts(needed) if loop.var in test.variables]
    if not all(isinstance(test, Call) and test.op == "lt" for test in tests):
        return False
    return all(any(isinstance(x, Var) and x.kind == "loop" for x in linear(test.children[0])[0]) for test in tests)


def _range(loop: For, needed: Expr) -> tuple[Expr, Expr] | None:
    """The number of steps needed and the step for each value of the loop's variable, if they are one range."""
    first: Expr = const(0)
    stop = loop.stop
    for condition in conjuncts(needed):
        if loop.var not in condition.variables:
            stop = select(condition, stop, const(0))
            continue
        if not isinstance(condition, Call) or condition.op != "lt":
            return None
        factor = linear(condition.args[0])[0].get(loop.var, 0)
        limit = condition.args[1] - condition.args[0] + loop.var * factor  # the condition is `factor * var < room`
        if loop.var in limit.variables:
            return None
        if factor > 0:
            stop = minimum(stop, (limit + factor - 1) // factor)
        else:
            first = maximum(first, -limit // -factor + 1)
    return maximum(stop - first, 0), minimum(first + loop.var, loop.var.high)
