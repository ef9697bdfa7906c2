"""`restrict` for packed sequences: a reduction under `number[i] == number[j]` gets the range of its row's sequence.

A mask cannot keep sequences apart on tensor cores, where a weight of zero does not cancel a NaN. A range can, and
`segment` then gives each tile a single one.
"""

from dataclasses import replace

from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import TRUE, Expr, Load, Var, all_of, cast, less, maximum, select
from tilesched.ir.matmul.sequences import SameSequence, row_of, within_sequence
from tilesched.ir.program import Axis, Operation, Program, identity
from tilesched.ir.rewrite import loads, replaced, substitute
from tilesched.ir.runs import Varies, cuts_of
from tilesched.ir.scans.cycles import is_in_cycle
from tilesched.schedule.segments import clamped, without_unread
from tilesched.schedule.shared_runs import SharedRuns

Facts = set[tuple[Expr, Expr]]
"""Expressions, each with what it equals at all the points of a stage that count."""


def to_sequences(program: Program, op: Operation) -> Program | None:
    if (found := within_sequence(program, op)) is None:
        return None
    mask, term = found
    own, other = _row_first(op, mask)
    row, axis = (next(x for x in op.axes if x.var is row_of(number)) for number in (own, other))
    tests = [replaced(test, {other: own}) for test in mask.tests]
    if any(x.edges or x.start.high or x.start.low or loads(x.size) for x in (row, axis)):
        return None
    try:
        runs = SharedRuns(program, op, cuts_of(program, other, axis.var), axis.size)
    except Varies:
        return None
    program = _simplify_sources(program)
    first, number, theirs = runs.start(runs.run.var), cast(INDEX, own), cast(INDEX, runs.at_start(other, axis.var))
    dtype = "int32" if axis.size.high < 2**31 else "int64"

    def first_row(suffix: str, test: Expr) -> Expr:
        axes = row, replace(runs.run, reduced=True)
        stage = runs.add(f"{op.name}_{suffix}", dtype, axes, select(test, first, axis.size), "min")
        return clamped(cast(INDEX, Load(stage.name, (row.var,), dtype)), 0, axis.size)

    of_row, rest = ([x for x in tests if (axis.var in x.variables) == side] for side in (False, True))
    start = first_row("start", all_of([less(number, theirs + 1), *of_row]))
    size = maximum(first_row("stop", less(number, theirs)) - start, 0)
    axes = tuple(Axis(axis.var, start, size, (start + size,), True) if x is axis else x for x in op.axes)
    assert op.combiner
    value = select(all_of([*mask.rest, *rest]), term, identity(op.combiner, program.by_name[op.name].dtype))
    for buffer, _ in runs.stages.values():
        program = program.with_buffer(buffer)
    new = replace(op, axes=axes, value=replaced(value, {other: own}))
    program = program.replaced(program.operations[op.name], *(x for _, x in runs.stages.values()), new)
    return without_unread(program, [other.buffer])


def _row_first(op: Operation, mask: SameSequence) -> tuple[Load, Load]:
    """The number that a result's row looks up, and that of a term."""
    a, b = mask.numbers
    return (b, a) if any(axis.var is row_of(a) for axis in op.reduced) else (a, b)


def _simplify_sources(program: Program) -> Program:
    """Drop the mask from the stages that are read only under it, and let them look up the sequence by the row alone."""
    wanted: dict[str, list[Facts]] = {}
    for op in reversed(program.operations.values()):
        is_free = op.name in wanted and not (program.is_output(op.name) or program.paths[op.name] or op.store)
        facts = set.intersection(*wanted[op.name]) if is_free and not is_in_cycle(program, op.name) else set()
        if facts:
            value = replaced(op.value, {old: new for old, new in facts if new is TRUE})
            program = program.replaced(op, replace(op, value=replaced(value, dict(facts))))
        in_mask = []
        if found := within_sequence(program, op):
            own, other = _row_first(op, found[0])
            facts, in_mask = {(other, own), *((x, TRUE) for x in found[0].tests)}, loads(op.value.children[0])
        for access in (x for x in op.reads if x.buffer in program.operations):
            known = set() if access in in_mask else _at_source(facts, access, program.operations[access.buffer])
            wanted.setdefault(access.buffer, []).append(known)
    return program


def _at_source(facts: Facts, access: Load, source: Operation) -> Facts:
    """The facts that concern only the axes with which `access` steps through its source, in the source's own."""
    at: dict[Var, Expr] = {x: y.var for x, y in zip(access.indices, source.spatial, strict=True) if isinstance(x, Var)}
    kept = (pair for pair in facts if all(var in at or var.kind != "axis" for e in pair for var in e.variables))
    return {(substitute(old, at), substitute(new, at)) for old, new in kept}
