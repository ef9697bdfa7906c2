"""Random values for index inputs: sequence lengths and offsets, counts of valid rows, and page or other tables."""

import math
from bisect import bisect_left
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.validate.reference import sample_tiles
from tilesched.ir.dtypes import INDEX, is_integer, size_of
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import ZERO, Call, Expr, Var, const, linear
from tilesched.ir.matmul.sequences import sequence_numbers
from tilesched.ir.program import Axis, Operation, Program
from tilesched.ir.rewrite import loads, replaced, walk
from tilesched.ir.signature import Values
from tilesched.schedule.handles import Refusal, Stage
from tilesched.schedule.updating import store_changes

FEW = 8
"""Integers of no known purpose are below this."""
_UNBOUNDED = 2**31 - 1
_EVENNESS = 4.0  # the concentration of packed sequences' random shares; their lengths deviate by half the mean


def random_index_inputs(
    program: Program, name: str, values: Values, checking: bool, rng: np.random.Generator
) -> NDArray[Any] | None:
    """Values for the input `name`, if it is a table, `cu_seqlens`, the length of a reduction, or a count of rows.

    Lengths and counts are full for timing, and uneven for `checking`.
    """
    tensor, readers = program.by_name[name], program.readers(name)
    shape = tensor.shape_at(values)
    if not is_integer(tensor.dtype) or size_of(tensor.dtype) < 4 or 0 in shape:
        return None
    if (rows := _updated_rows(program, name, values)) and (count := math.prod(shape)) <= rows:
        # Distinct, since duplicates may race. For checking they are among the first rows, which are sampled.
        return rng.choice(min(rows, max(2 * count, FEW)) if checking else rows, shape, replace=False)
    if indices := [pair for op in readers for pair in _indices(program, op) if _mentions(pair[0], name)]:
        return _table(indices, shape, values, rng)
    if math.prod(shape) > 1 and (rows := _packed_rows(program, name, shape, values)):
        return _offsets(shape[0] - 1, rows, checking)
    if any(sum(load.buffer == name for load in op.reads) > 1 for op in readers):
        return None  # offsets, of which each segment reads two
    lengths = [capacity for op in readers for capacity in _capacities(program, op, name, values)]
    if not (capacities := lengths or [rows for op in readers for rows in _counted_rows(op, name, values)]):
        return None
    if (capacity := min(capacities)) < 2 or not checking:
        return np.full(shape, capacity)
    least = _shortest(readers, name, capacity, math.prod(shape), values) if lengths else 1
    return _uneven(shape, range(least, capacity), _sampled_entries(program, shape, values), bool(lengths), rng)


def _updated_rows(program: Program, name: str, values: Values) -> int:
    """The number of rows among which the entries of `name` pick those that an update stores, or 0."""
    for output, _ in program.signature.updates:
        with suppress(Refusal):
            op = program.operations[output]
            op = op if op.is_partial else store_changes(program, Stage(output))[0].operations[output]
            for index, extent in zip(op.written_at, program.by_name[output].shape_at(values), strict=True):
                if _mentions(index, name) and _is_entry(index, extent - 1, values):
                    return extent
    return 0


def _packed_rows(program: Program, name: str, shape: tuple[int, ...], values: Values) -> int:
    """The number of rows that `name` divides into sequences, or 0.

    A stage searches its `batch + 1` entries for each row, and compares them with that row, or gives a bound on keys.
    """
    searches = [op for op in program.readers(name) if len(op.spatial) == len(op.reduced) == 1]
    numbers = sequence_numbers(program) if searches else ()  # these may count the last entry too
    entries = {op: _fixed_extents(op, values).get(op.axes[1].var, -1) for op in searches}
    searches = [op for op, n in entries.items() if shape == (n + 1,) or (op.name in numbers and shape == (n,))]
    direct = [(op, excess, op.spatial) for op in searches for excess in _comparisons(op, name)]
    readers = [(reader, op.name) for op in searches for reader in program.readers(op.name)]
    bounds = [(op, excess, op.axes) for op, source in readers for excess in _comparisons(op, source)]
    for op, excess, axes in (*direct, *bounds):
        for axis in (axis for axis in axes if axis.var in linear(excess)[0]):
            return _fixed_extents(op, values).get(axis.var, 0)
    return 0


def _offsets(batch: int, rows: int, checking: bool) -> NDArray[Any]:
    """Uneven sequences that take up all the rows. Queries and keys get the same shares.

    The shortest comes first, where it sets the tolerance (see `_uneven`). For `checking`, the next one is empty.
    """
    shares = np.random.default_rng(batch).dirichlet([_EVENNESS] * batch)
    shares = np.roll(shares, -shares.argmin())
    if checking and batch > 3:
        shares[1] = 0
    return np.asarray(np.rint(np.cumsum([0, *shares]) / shares.sum() * rows), "int64")


def _mentions(e: Expr, name: str) -> bool:
    return any(load.buffer == name for load in loads(e))


def _indices(program: Program, op: Operation) -> Iterator[tuple[Expr, Expr]]:
    """Each index that `op` reads or scatters at, with the extent of its dimension."""
    if op.store and op.is_atomic:
        yield from zip(op.store.indices, program.by_name[op.name].shape, strict=True)
    for access in op.reads:
        yield from zip(access.indices, program.by_name[access.buffer].shape, strict=True)


def _with_load_at(e: Expr, entry: int, values: Values) -> int | None:
    """The value of `e` where its one load, at whatever index, gives `entry`. None if it depends on more."""
    within = loads(*(index for x in loads(e) for index in x.indices))
    if len(found := [x for x in loads(e) if x not in within]) != 1:
        return None
    e = replaced(e, {found[0]: const(entry, found[0].dtype)})
    return int(evaluate(e, values)) if e.variables <= values.keys() else None


def _is_entry(e: Expr, most: int, values: Values) -> bool:
    """Whether `e` equals the value that it loads, from 0 to `most`. It may be clamped beyond."""
    return all(_with_load_at(e, entry, values) == entry for entry in (0, most // 2, most))


def _table(
    indices: list[tuple[Expr, Expr]], shape: tuple[int, ...], values: Values, rng: np.random.Generator
) -> NDArray[Any] | None:
    """A shuffled index table, with as few repeats as possible so that timing gets no L2 hits. None for labels."""
    extent, count = min(int(evaluate(extent, values)) for _, extent in indices), math.prod(shape)
    if extent < min(count, FEW + 1) or not all(_is_entry(index, extent - 1, values) for index, _ in indices):
        return None
    return np.resize(rng.choice(extent, min(count, extent), replace=False), shape)


def _capacities(program: Program, op: Operation, name: str, values: Values) -> Iterator[int]:
    """For each reduced axis whose extent is `name`, the largest length that stays in bounds."""
    for axis in op.reduced:
        if axis.start is ZERO and _mentions(axis.size, name):
            capacity = _steps_in_range(program, op, axis, _with_load_at(axis.size, _UNBOUNDED, values) or 0, values)
            if capacity < _UNBOUNDED and _is_entry(axis.size, capacity, values):
                yield capacity


def _steps_in_range(program: Program, op: Operation, axis: Axis, most: int, values: Values) -> int:
    known = {axis.var, *values}
    bounded = [(i, extent) for i, extent in _indices(program, op) if i.variables <= known and not loads(i)]

    def is_outside(step: int) -> bool:
        return any(not 0 <= evaluate(i, {**values, axis.var: step}) < evaluate(n, values) for i, n in bounded)

    return bisect_left(range(most), True, key=is_outside)


def _comparisons(op: Operation, name: str) -> Iterator[Expr]:
    """`b - a` for each `a < b` of integers in which `name` takes part."""
    for node in walk(op.value):
        if isinstance(node, Call) and node.op == "lt" and node.args[0].dtype == INDEX and _mentions(node, name):
            yield node.args[1] - node.args[0]


def _fixed_extents(op: Operation, values: Values) -> dict[Var, int]:
    fixed = (axis for axis in op.axes if not loads(axis.size) and axis.size.variables <= values.keys())
    return {axis.var: int(evaluate(axis.size, values)) for axis in fixed}


def _shortest(readers: list[Operation], name: str, capacity: int, count: int, values: Values) -> int:
    """The least ragged length. Under a triangular mask it covers the rows, so that the first of them is not empty."""
    least = capacity - capacity // (4 if count > 1 else 16)
    for op in readers:
        for excess in _comparisons(op, name):
            if len(sides := [n for var, n in _fixed_extents(op, values).items() if var in linear(excess)[0]]) > 1:
                least = max(least, min(sides))
    return min(least, capacity - 1)


def _counted_rows(op: Operation, name: str, values: Values) -> Iterator[int]:
    """The extent of the axis in each `axis < name[...]`. An axis of one row has been simplified to 0."""
    for excess in _comparisons(op, name):
        for row, rows in _fixed_extents(op, values).items():
            if linear(excess)[0].get(row) == -1:
                if _is_entry(excess + row, rows, values):
                    yield rows
            elif rows == 1 == _with_load_at(excess, _UNBOUNDED, values) and _is_entry(excess, 1, values):
                yield 1


def _sampled_entries(program: Program, shape: tuple[int, ...], values: Values) -> set[int]:
    """The flat positions in an input of `shape` that belong to the float64 reference's tiles."""
    entries = {0, math.prod(shape) - 1}
    for output in program.signature.outputs:
        if shape and (extents := output.shape_at(values))[: len(shape)] == shape:
            corners = ([span.start for span in box[: len(shape)]] for box in sample_tiles(extents))
            entries |= {int(np.ravel_multi_index(corner, shape)) for corner in corners}
    return entries


def _uneven(
    shape: tuple[int, ...], ragged: range, sampled: set[int], is_length: bool, rng: np.random.Generator
) -> NDArray[Any]:
    """Lengths or row counts for checking: the first ragged, the last full. 0 and 1 stay out of the sampled tiles.

    The largest sampled element sets the tolerance, and a mean over fewer terms is larger. A sampled length of 1
    would therefore hide the errors of long ones, and an unsampled one of 2 or 3 would fail by its rounding alone.
    So the first entry has the fewest terms, except for 0 and 1, which are exact: the shortest length, under the
    most rows.
    """
    count, capacity = math.prod(shape), ragged.stop
    # Odd, and so a multiple of no tile size.
    entries = np.minimum(rng.integers(ragged.start, capacity, count) | 1, capacity - 1)
    if is_length:
        entries[0] = entries.min()
    else:
        entries[list(sampled)], entries[0] = capacity, capacity - 1
    if count > 1:
        entries[-1] = capacity
    free = [n for n in range(min(count, len(sampled) + 4)) if n not in sampled]
    for n, entry in zip(free[0 if is_length else 2 :], (0, 1), strict=False):  # apart, lest one hide the other
        entries[n] = entry
    return np.reshape(entries, shape)
