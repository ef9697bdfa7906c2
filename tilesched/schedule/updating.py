"""`store_changes`: let an output that updates an input loop over the elements that it changes, and store only those."""

import itertools
import math
from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.changes import Changes, all_that_hold, narrowed
from tilesched.ir.dataflow import dependents
from tilesched.ir.dtypes import INDEX, is_integer, is_packed
from tilesched.ir.expr import (
    FALSE,
    ONE,
    ZERO,
    Call,
    Expr,
    Load,
    Var,
    all_of,
    as_int,
    call,
    cast,
    const,
    counter,
    equal,
    less,
    select,
)
from tilesched.ir.program import Operation, Program, Store, identity
from tilesched.ir.rewrite import DEEPEST, depth, loads, replaced, rewrite_loads, substitute
from tilesched.ir.text import unique
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.placement import expanded
from tilesched.schedule.reindexing import unplaced
from tilesched.schedule.scattering import Scatter, find_scatter

_MOST_COMPARED = 32  # indices that each store compares with its own; more are looked up in a table of the last ones
_STORED = "only its changes are stored, in place"
_AN_INDEX = "it says where an update stores"


def store_changes(program: Program, stage: Stage) -> tuple[Program, None]:
    op, buffer = unplaced(program, stage.operation(program)), stage.buffer(program)
    if (base := dict(program.signature.updates).get(op.name)) is None:
        raise Refusal(f"{op.name} updates no input. Declare it with Operator(..., updates={{output: input}}).")
    if op.combiner or op.store or is_packed(buffer.dtype):
        raise Refusal(f"{op.name} is a reduction, has packed elements, or is stored through an index already.")
    op = (program := _in_place_of_its_source(program, op)).operations[op.name]
    tests, value = _masked(program, op.value, Load(base, op.written_at, buffer.dtype))
    whole = Changes(tuple((axis.var, axis.size) for axis in op.axes), op.written_at, tuple(tests), value)
    changes = narrowed(_over_sources(program, whole, base) or whole)
    if changes.indices == whole.indices and changes.axes == whole.axes:
        raise Refusal(
            f"{op.name} must be select(condition, new, {base}), with a condition that picks an index or a slice of "
            "an axis, or the rows that a last-wins scatter writes."
        )
    axes = tuple(whole_axis(var.name, ZERO, extent) for var, extent in changes.axes)
    changes = changes.rewritten({var: axis.var for (var, _), axis in zip(changes.axes, axes, strict=True)})
    store = Store(changes.indices, all_of(changes.tests), tuple(axis.size for axis in axes), partial=True)
    for name in (x.buffer for x in loads(*store.expressions) if x.buffer in program.operations):
        program = program.with_buffer(replace(program.by_name[name], why=program.by_name[name].why or _AN_INDEX))
    program = program.with_buffer(replace(buffer, why=_STORED))
    return _without_unread(program.replaced(op, Operation(op.name, axes, changes.value, store=store)), op), None


def _is_elementwise(program: Program, name: str) -> bool:
    op = program.operations.get(name)
    return op is not None and not (op.combiner or op.store or program.paths[name])


def _in_place_of_its_source(program: Program, op: Operation) -> Program:
    """If `op` only copies a stage, give it that stage's definition and readers, so that they read the update."""
    x, buffer = op.value, program.by_name[op.name]
    if not isinstance(x, Load) or not _is_elementwise(program, x.buffer) or program.is_output(x.buffer):
        return program
    source, readers = program.operations[x.buffer], program.readers(x.buffer)
    is_copy = all(index is axis.var or axis.size is ONE for index, axis in zip(x.indices, op.axes, strict=False))
    if not is_copy or program.by_name[x.buffer].shape != buffer.shape or any(program.paths[y.name] for y in readers):
        return program

    def redirect(load: Load) -> Load | None:
        return Load(op.name, load.indices, load.dtype) if load.buffer == source.name else None

    program = program.replaced(op).replaced(source, new := replace(source, name=op.name))
    for reader in (reader for reader in readers if reader is not op):
        program = program.replaced(reader, reader.changed(lambda e: rewrite_loads(e, redirect)))
    buffers = tuple(other for other in program.buffers if other.name != source.name)
    return _in_place_of_its_source(replace(program, buffers=buffers), new)


def _opened(program: Program, e: Expr) -> Expr:
    """`e` with any select outermost, even if it lies behind casts and other stages."""
    match e:
        case Load(name, indices) if _is_elementwise(program, name) and not loads(*indices):
            return _opened(program, expanded(program, e, [name]))
        case Call("cast", (source,), dtype):
            source = _opened(program, source)
            if isinstance(source, Call) and source.op == "select":
                return select(source.args[0], *(cast(dtype, side) for side in source.args[1:]))
            return cast(dtype, source)
    return e


def _with_definitions(program: Program, test: Expr) -> Expr:
    """A condition with the elementwise stages that it reads inlined. A gather stays, as it may fall outside."""
    while depth(test) < DEEPEST // 2:
        found = (x for x in loads(test) if _is_elementwise(program, x.buffer) and not loads(*x.indices))
        if not (definitions := {x: expanded(program, x, [x.buffer]) for x in found}):
            break
        test = replaced(test, dict(definitions.items()))
    return test


def _masked(program: Program, e: Expr, old: Load) -> tuple[list[Expr], Expr]:
    """Conditions, and the value where they all hold. Elsewhere `e` is `old`."""
    match _opened(program, e):
        case Call("select", (test, then, otherwise)):
            for condition, new, kept in ((test, then, otherwise), (call("not", test), otherwise, then)):
                if _is_same_element(_opened(program, kept), old):
                    tests, value = _masked(program, new, old)
                    return [*all_that_hold(_with_definitions(program, condition)), *tests], value
    return [], e


def _is_same_element(e: Expr, old: Load) -> bool:
    is_alike = isinstance(e, Load) and (e.buffer, e.dtype) == (old.buffer, old.dtype)
    return is_alike and all((a - b).bounds == (0, 0) for a, b in zip(e.children, old.indices, strict=True))


def _over_sources(program: Program, changes: Changes, base: str) -> Changes | None:
    """For a last-wins scatter, the same changes with the axes of its sources in place of those of the rows."""
    for x in loads(*changes.tests):
        last, extents = program.operations.get(x.buffer), dict(changes.axes)
        if last is None or last.combiner != "max" or not is_integer(x.dtype) or program.paths[last.name]:
            continue
        pairs = [(index, axis) for index, axis in zip(x.indices, last.spatial, strict=True) if axis.size is not ONE]
        rows = {axis.var: var for index, axis in pairs for var in extents if var is index and extents[var] is axis.size}
        found = find_scatter(program, replace(last, value=_with_definitions(program, last.value)))
        if found is None or len(set(rows.values())) < len(pairs) or not found.keys.keys() <= rows.keys():
            continue
        unwritten = (identity("max", x.dtype), *filter(None, [found.floor]))
        if all(replaced(all_of(changes.tests), {x: cast(x.dtype, n)}) is FALSE for n in unwritten):
            return _last_wins(program, changes, base, x, found, rows)
    return None


def _last_wins(program: Program, changes: Changes, base: str, x: Load, found: Scatter, rows: dict[Var, Var]) -> Changes:
    """`x` reads the last source of each row, and `rows` gives the changes' axis for each of that stage's."""
    last, names = program.operations[x.buffer], [var.name for var, _ in changes.axes]
    at: dict[Var, Expr] = {axis.var: ZERO for axis in last.spatial} | dict(rows.items())
    sources = []
    for axis in last.reduced:
        names.append(name := unique(axis.var.name, names))
        sources.append((var := counter(name, "axis", axis.size), axis.size))
        at[axis.var] = axis.start + (ZERO if axis.size is ONE else var)
    keys = {rows[var]: substitute(key, at) for var, key in found.keys.items()}
    term, conditions = substitute(found.term, at), [substitute(test, at) for test in found.conditions]

    # Duplicates that race, or that tie, store an element twice, and the second must not see what the first stored.
    reads_base = not {base, *dependents(program, [base])}.isdisjoint(y.buffer for y in loads(changes.value))
    if reads_base and (len(sources) > 1 or as_int(term - at[last.reduced[0].var]) is None):
        raise Refusal(f"the new rows depend on {base}, so {last.name} must be the position along one axis.")
    must_repeat = math.prod(n.low for _, n in sources) > math.prod(dict(changes.axes)[var].high for var in keys)
    if not (program.signature.deterministic or reads_base or must_repeat):
        wins = []
    elif all(as_int(n) for _, n in sources) and math.prod(n.high for _, n in sources) <= _MOST_COMPARED:
        rivals = itertools.product(*([(var, const(i)) for i in range(n.high)] for var, n in sources))
        wins = [call("not", _beats(dict(rival), keys, conditions, term)) for rival in rivals]
    else:
        wins = [equal(cast(INDEX, x), term)]
    changes = changes.rewritten({x: cast(x.dtype, term)})
    changes = replace(changes, tests=(*changes.tests, *conditions, *wins))
    for n, (var, key) in enumerate(keys.items()):
        changes = changes.with_axes(var, [] if n else sources, key)
    return changes


def _beats(rival: dict[Var, Expr], keys: dict[Var, Expr], conditions: list[Expr], term: Expr) -> Expr:
    """Whether the source at `rival` writes the same row, and comes later."""
    same = (equal(substitute(key, rival), key) for key in keys.values())
    return all_of([less(term, substitute(term, rival)), *same, *(substitute(test, rival) for test in conditions)])


def _without_unread(program: Program, old: Operation) -> Program:
    """Drop the stages that only `old` needed."""
    candidates = set(old.sources)
    for op in reversed(program.operations.values()):
        if op.name in candidates and not (
            program.readers(op.name) or program.is_output(op.name) or program.paths[op.name]
        ):
            candidates.update(op.sources)
            program = replace(program.replaced(op), buffers=tuple(x for x in program.buffers if x.name != op.name))
    return program
