"""Run a tile program in NumPy: all of it, or only what a region of one output depends on."""

import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.ir.demand import Box, demand
from tilesched.ir.dtypes import is_float
from tilesched.ir.evaluate import OPERATORS, convert, evaluate, held_as
from tilesched.ir.expr import TRUE, Expr, Load, Var
from tilesched.ir.matmul.contraction import contraction, scaled_contraction
from tilesched.ir.matmul.sparsity import GROUP, KEPT
from tilesched.ir.program import Alloc, Body, For, Operation, Program, Store, identity
from tilesched.ir.reducer import Combiner, Reducer
from tilesched.ir.scans.folds import Scan, linear_step, previous, scan_of
from tilesched.ir.signature import Values
from tilesched.ir.storage import place

_POINTS_AT_ONCE = 1 << 24  # bounds the memory of a reduction that is not a matmul
_REDUCERS: dict[str, np.ufunc] = {**OPERATORS, "add": np.add, "mul": np.multiply}  # type: ignore[dict-item]


@dataclass
class _Tile:
    data: NDArray[Any]
    origin: tuple[int, ...]

    def view(self, part: Iterable[slice]) -> NDArray[Any]:
        index: Any = (*part, ...)  # the ellipsis keeps a tile of no dimensions an array
        return np.asarray(self.data[index])


def run(
    program: Program,
    inputs: Sequence[NDArray[Any]],
    values: Values,
    wanted: Mapping[str, Box] | None = None,
    exact: bool = False,
) -> dict[str, NDArray[Any]]:
    """The `wanted` box of each buffer named (by default, all of each output), in float32, float64 or int64."""
    if wanted is None:
        wanted = {t.name: tuple(range(n) for n in t.shape_at(values)) for t in program.signature.outputs}
    machine = _Machine(program, values, exact)
    for tensor, array in zip(program.signature.inputs, inputs, strict=True):
        machine.tiles[tensor.name] = _Tile(array, (0,) * array.ndim)
    pieces, boxes = demand(program, place(program), values, wanted)
    for name, box in boxes.items():
        if name not in machine.tiles:
            machine.allocate(name, [span.start for span in box], [len(span) for span in box])
    for output, source in program.signature.updates:
        if output in boxes and program.operations[output].is_partial:
            kept = machine.tiles[source].view(slice(span.start, span.stop) for span in boxes[output])
            machine.tiles[output].data[...] = kept
    with np.errstate(all="ignore"):
        for body, bound in pieces:
            machine.execute(body, bound)
    results = {}
    for name, box in wanted.items():
        tile = machine.tiles[name]
        part = (slice(span.start - at, span.stop - at) for span, at in zip(box, tile.origin, strict=True))
        results[name] = tile.view(part)
    return results


class _Machine:
    def __init__(self, program: Program, sizes: Values, exact: bool) -> None:
        self.program, self.sizes, self.exact = program, sizes, exact
        self.tiles: dict[str, _Tile] = {}

    def allocate(self, name: str, origin: Sequence[int], shape: Sequence[int]) -> None:
        """New storage holds NaN, so that reading what was never written shows."""
        dtype = self.program.by_name[name].dtype
        data = np.full(shape, np.nan if is_float(dtype) else 0, held_as(dtype, self.exact))
        if (op := self.program.operations.get(name)) and op.store and op.store.combiner:
            data[...] = self.value(identity(op.store.combiner, dtype), {})
        self.tiles[name] = _Tile(data, tuple(origin))

    def value(self, e: Expr, values: Mapping[Var, Any]) -> Any:
        return evaluate(e, values, self.read, self.exact)

    def read(self, load: Load, indices: list[Any]) -> Any:
        """An element outside its tensor is zero, except in a stage that is padded."""
        data = self.stored(load, indices)
        if not self.program.is_padded(load.buffer):
            for index, extent in zip(indices, self.program.by_name[load.buffer].shape_at(self.sizes), strict=True):
                if np.any(outside := (index < 0) | (index >= extent)):
                    data = np.where(outside, np.zeros((), data.dtype), data)
        return data

    def stored(self, load: Load, indices: list[Any]) -> Any:
        """Indices outside the storage belong to masked points, and give NaN or 0."""
        tile, dtype = self.tiles[load.buffer], held_as(load.dtype, self.exact)
        nothing = np.full((), np.nan if is_float(load.dtype) else 0, dtype)
        local = [np.asarray(index) - at for index, at in zip(indices, tile.origin, strict=True)]
        if tile.data.size == 0:
            return np.full(np.broadcast_shapes(*(index.shape for index in local)), nothing)
        clipped = [np.minimum(np.maximum(index, 0), n - 1) for index, n in zip(local, tile.data.shape, strict=True)]
        data = np.asarray(tile.data[tuple(clipped)]).astype(dtype)
        for index, inside in zip(local, clipped, strict=True):
            if (outside := index != inside).any():
                data = np.where(outside, nothing, data)
        return data

    def execute(self, body: Body, values: Values) -> None:
        for node in body:
            match node:
                case Alloc(name, origin, shape):
                    self.allocate(name, *([int(self.value(e, values)) for e in es] for es in (origin, shape)))
                case For(inner, var, stop, start):
                    for i in range(int(self.value(start, values)), int(self.value(stop, values))):
                        self.execute(inner, {**values, var: i})
                case Operation():
                    self.operate(node, values)

    def operate(self, op: Operation, values: Values) -> None:
        if op.store:
            self.scatter(op, op.store, dict(values))
            return
        tile, values, part = self.tiles[op.name], dict(values), list[slice]()
        for d, axis in enumerate(op.spatial):
            start, at = int(self.value(axis.start, values)), tile.origin[d]
            ends = [start + self.value(axis.size, values), *(self.value(e, values) for e in axis.limits)]
            first, stop = max(start, at, 0), int(min(*ends, at + tile.data.shape[d]))
            if first >= stop:
                return
            values[axis.var] = _along(d, len(op.axes), first, stop)
            part.append(slice(first - at, stop - at))
        target = tile.view(part)
        if op.combiner is None:
            target[...] = self.value(op.value, values)
            return
        dtype = self.program.by_name[op.name].dtype
        if op.fresh is TRUE and (scan := scan_of(op)):
            self.scan(scan, values, target[..., None], dtype)
            return
        neutral = self.value(identity(op.combiner, dtype), {})
        total = neutral if self.value(op.fresh, values) else target
        for partial in self.partial_results(op, values, target.shape, neutral):
            total = self.combine(op.combiner, total, partial)
        target[...] = convert(total, dtype, self.exact)

    def scan(self, scan: Scan, values: Values, target: NDArray[Any], dtype: str) -> None:
        """Take each step once, in order. `target` has a last dimension for the steps."""
        steps, times = scan.op.reduced[0], values[scan.time.var].ravel()
        at = {**values, scan.time.var: int(times[0 if scan.backward else -1])}
        first, count = int(self.value(steps.start, at)), max(int(self.value(steps.size, at)), 0)
        numbers = np.arange(first, first + count)[:: -1 if scan.backward else 1]
        taken = np.clip(first + count - times - scan.shift if scan.backward else times + scan.shift, 0, count)
        rows, step = np.moveaxis(target, scan.position, 0), scan.step(dtype)
        shape = (*target.shape[: scan.position], 1, *target.shape[scan.position + 1 :])
        state = np.broadcast_to(self.value(scan.initial(dtype), values), shape)
        if (linear := linear_step(step)) and not linear.decay:
            terms = np.broadcast_to(self.value(linear.term, {**values, steps.var: numbers}), (*shape[:-1], count))
            wide = "float64" if is_float(dtype) else "int64"
            states = _REDUCERS[linear.combiner].accumulate(np.concatenate([state, terms], -1, dtype=wide), -1)
            target[...] = convert(np.swapaxes(states[..., taken], scan.position, -1), dtype, self.exact)
            return
        wanted = dict(zip(taken.tolist(), range(len(rows)), strict=True))
        for done in range(count + 1):
            if done in wanted:
                rows[wanted[done]] = np.moveaxis(np.broadcast_to(state, shape), scan.position, 0)[0]
            if done < count:
                state = self.value(step, {**values, steps.var: int(numbers[done]), previous(dtype): state})

    def combine(self, combiner: Combiner, left: Any, right: Any) -> Any:
        if not isinstance(combiner, Reducer):
            return _REDUCERS[combiner](left, right)
        a, b = (Var(side, "operand", combiner.identity.dtype, 0, 0) for side in ("left", "right"))
        return self.value(combiner(a, b), {**self.sizes, a: left, b: right})

    def reduce(self, combiner: Combiner, terms: NDArray[Any], kept: int) -> Any:
        """Reduce all dimensions after the first `kept`. A custom reducer combines neighbours, pairwise."""
        if not isinstance(combiner, Reducer):
            return _REDUCERS[combiner].reduce(terms, axis=tuple(range(kept, terms.ndim)))
        terms = terms.reshape(*terms.shape[:kept], -1)
        while (count := terms.shape[-1]) > 1:
            pairs = self.combine(combiner, terms[..., : count - 1 : 2], terms[..., 1::2])
            terms = np.concatenate([pairs, terms[..., count - count % 2 :]], -1)
        return terms[..., 0]

    def scatter(self, op: Operation, store: Store, values: Values) -> None:
        for d, axis in enumerate(op.axes):
            start = int(self.value(axis.start, values))
            stop = min(start + self.value(axis.size, values), *(self.value(e, values) for e in axis.limits))
            values[axis.var] = _along(d, len(op.axes), max(start, 0), int(stop))
        tile, points = self.tiles[op.name], [values[axis.var] for axis in op.axes]
        found = (self.value(e, values) for e in (op.value, store.when, *store.indices))
        data, kept, *indices = np.broadcast_arrays(*found, *points)[: len(store.indices) + 2]
        indices = [index - at for index, at in zip(indices, tile.origin, strict=True)]
        for index, extent in zip(indices, tile.data.shape, strict=True):
            kept = kept & (index >= 0) & (index < extent)
        places = tuple(index[kept] for index in indices)
        if store.combiner:
            _REDUCERS[store.combiner].at(tile.data, places, data[kept])
            tile.data[places] = convert(tile.data[places], self.program.by_name[op.name].dtype, self.exact)
        else:
            tile.data[places] = data[kept]

    def partial_results(self, op: Operation, values: Values, shape: tuple[int, ...], neutral: Any) -> Iterator[Any]:
        """Reductions over successive pieces of the reduced axes, whose bounds may vary with the others."""
        assert op.combiner
        rank, valid, extents = len(op.axes), np.ones((1,) * len(op.axes), bool), []
        for d, axis in enumerate(op.reduced, len(shape)):
            start = self.value(axis.start, values)
            stop = start + self.value(axis.size, values)
            for limit in axis.limits:
                stop = np.minimum(stop, self.value(limit, values))
            extents.append(max(int(np.max(stop - start)), 0))
            values[axis.var] = start + _along(d, rank, 0, extents[-1])
            valid = valid & (values[axis.var] < stop)
        if 0 in extents:
            return
        if valid.all() and (pairs := self.factors(op, values)):
            yield from (_einsum(a, b, shape, extents) for a, b in pairs)
            return
        outer = op.reduced[0].var
        piece = max(_POINTS_AT_ONCE // math.prod([*shape, *extents[1:]]), 1)
        for first in range(0, extents[0], piece):
            cut = (*[slice(None)] * len(shape), slice(first, first + piece))
            terms = np.where(valid[cut], self.value(op.value, {**values, outer: values[outer][cut]}), neutral)
            yield self.reduce(op.combiner, terms, len(shape))

    def factors(self, op: Operation, values: Values) -> list[tuple[Any, Any]]:
        """Operand pairs of dense matmuls that sum to `op`, or []. A 2:4 sparse `op` gives one pair per position."""
        if (matmul := scaled_contraction(op)) is None or not (matmul.sparsity or contraction(op)) or matmul.scales:
            return []
        a = self.value(matmul.a, values)
        if (sparse := matmul.sparsity) is None:
            return [(a, self.value(matmul.b, values))]
        position, first = self.value(sparse.position, values), values[sparse.k.var] // KEPT * GROUP
        pairs = [
            (np.where(position == n, a, 0), self.value(matmul.b, {**values, sparse.dense_k.var: first + n}))
            for n in range(GROUP)
        ]
        return pairs if all(np.isfinite(b).all() for _, b in pairs) else []  # pruned entries must not give 0 * inf


def _einsum(a: Any, b: Any, shape: tuple[int, ...], extents: list[int]) -> NDArray[Any]:
    letters = string.ascii_letters[: len(full := (*shape, *extents))]
    a, b = (np.array(x, ndmin=len(full)) for x in (a, b))
    a = np.broadcast_to(a, [n if d >= len(shape) else a.shape[d] for d, n in enumerate(full)])
    names = ["".join(c for c, n in zip(letters, x.shape, strict=True) if n > 1) for x in (a, b)]
    kept = [c for c in letters[: len(shape)] if c in "".join(names)]
    result = np.einsum(f"{names[0]},{names[1]}->{''.join(kept)}", a.squeeze(), b.squeeze(), optimize=True)
    return np.reshape(result, [n if c in kept else 1 for c, n in zip(letters, shape, strict=False)])


def _along(dimension: int, rank: int, start: int, stop: int) -> NDArray[Any]:
    return np.arange(start, stop).reshape([-1 if d == dimension else 1 for d in range(rank)])
