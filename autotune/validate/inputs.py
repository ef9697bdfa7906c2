"""Values for symbolic extents, and random inputs, for checking and timing."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, product, zip_longest
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.validate.decays import decay_inputs
from tilesched.autotune.validate.index_inputs import FEW, random_index_inputs
from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import integer_range, is_float, is_integer, numpy_type, size_of
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Call, linear
from tilesched.ir.matmul.contraction import sparsity_of
from tilesched.ir.matmul.sparsity import GROUP, KEPT, POSITION_BITS, positions_in
from tilesched.ir.program import Program
from tilesched.ir.rewrite import loads, walk
from tilesched.ir.runs import group_cuts, grouped_axis
from tilesched.ir.signature import Signature, Tensor, Values, check_dtype, check_shape
from tilesched.ir.text import listing

Sizes = Mapping[str, Any]
"""For each symbolic extent, a typical value or a list of them. It may give scalars too."""

_EVENNESS = 2.0
"""The concentration of the groups' random shares. With 8 groups, the largest has about twice the mean."""
_POOL = 1_000_003  # a prime, so that no two rows of a large tensor start at the same place in the pool


def check_sizes(sizes: object) -> None:
    if not isinstance(sizes, Mapping | None):
        raise ArgumentError(f"sizes must map names to values, as in {{'m': [16, 4096]}}; got {sizes!r}.")


def sizes_for(signature: Signature, sizes: Sizes | None) -> Sizes:
    """The entries of `sizes` that name a variable of `signature`."""
    known = {variable.name for variable in signature.variables}
    return {name: values for name, values in (sizes or {}).items() if name in known}


def size_points(signature: Signature, sizes: Sizes | None, default: int | None = None) -> list[dict[str, Any]]:
    """Every combination of `sizes`, smallest first, with a value for each variable."""
    check_sizes(sizes)
    given = {name: [*v] if isinstance(v, list | tuple | range) else [v] for name, v in (sizes or {}).items()}
    for name, values in given.items():
        given[name] = sorted(value for v in values for value in signature.named({name: v}).values())
    missing = [v.name for v in signature.variables if v.kind == "size" and not given.get(v.name)]
    if missing and default is None:
        raise ArgumentError(
            f"Give typical values for {listing(missing)}, as in sizes={{{missing[0]!r}: [16, 4096]}} or --size."
        )
    for v in signature.variables:
        given[v.name] = given.get(v.name) or [default if v.kind == "size" else 0.5 if is_float(v.dtype) else 1]
    points = (signature.named(dict(zip(given, point, strict=True))) for point in product(*given.values()))
    return [{variable.name: value for variable, value in point.items()} for point in points]


@dataclass(frozen=True)
class Repeated:
    """An array whose elements, in row-major order, are `pool` over and over."""

    pool: NDArray[Any]
    shape: tuple[int, ...]


def on_host(drawn: NDArray[Any] | Repeated) -> NDArray[Any]:
    return np.resize(drawn.pool, drawn.shape) if isinstance(drawn, Repeated) else drawn


def random_inputs(
    program: Program, values: Values, coarse: bool, seed: int = 0, given: Sequence[NDArray[Any] | None] | None = None
) -> list[NDArray[Any]]:
    """`drawn_inputs`, as arrays on the host."""
    return [*map(on_host, drawn_inputs(program, values, coarse, seed, given))]


def drawn_inputs(
    program: Program, values: Values, coarse: bool, seed: int = 0, given: Sequence[NDArray[Any] | None] | None = None
) -> list[NDArray[Any] | Repeated]:
    """Normal floats, scales near 1, and small integers that are in range where they are used as indices.

    They replace the inputs that are not `given`.
    The metadata of a sparse matrix has ascending positions.
    What a recurrence's decay is made from keeps that below 1.
    A table of indices is shuffled. Lengths are uneven if `coarse`, which is for checking, and otherwise full.
    Words of packed fields, such as 4-bit weights, have random bits.
    Other wide integers are offsets and labels more often than data, so they ascend along their rows.

    `coarse` floats are multiples of 1/8, whose products sum exactly in any order: a discontinuous epilogue,
    such as a comparison, then agrees in every schedule. They draw less power, so never time them. None is zero, since
    beyond a division by zero, rounding decides between inf and NaN.
    """
    rng, arrays, decaying = np.random.default_rng(seed), list[NDArray[Any] | Repeated](), decay_inputs(program)
    for tensor, own in zip_longest(program.signature.inputs, given or ()):
        if own is not None:
            arrays.append(own)
            continue
        if (groups := random_groups(program, tensor.name, values, rng)) is not None:
            arrays.append(groups.astype(numpy_type(tensor.dtype)))
            continue
        shape = tensor.shape_at(values)
        count = min(math.prod(shape), _POOL)
        pool: NDArray[Any]
        if any((x := sparsity_of(op)) and x.metadata.buffer == tensor.name for op in program.readers(tensor.name)):
            arrays.append(Repeated(_positions(rng, count, tensor.dtype), shape))
            continue
        if (index_inputs := random_index_inputs(program, tensor.name, values, coarse, rng)) is not None:
            arrays.append(index_inputs.astype(numpy_type(tensor.dtype)))
            continue
        if _holds_fields(program, tensor.name):
            words = rng.integers(*integer_range(tensor.dtype), count, tensor.dtype, endpoint=True)
            arrays.append(Repeated(words, shape))
            continue
        if tensor.dtype == "float8_e8m0fnu":  # scales, which are powers of two
            pool = 2.0 ** rng.integers(-1, 2, count)
        elif is_float(tensor.dtype):
            pool = rng.standard_normal(count, "float32")
            pool = decaying[tensor.name](pool) if tensor.name in decaying else pool
            pool = np.copysign(np.maximum(np.round(np.abs(pool) * 8), 1), pool) / 8 if coarse else pool
            pool = np.abs(pool) if is_unsigned_scale(program, tensor.name) else pool
        else:
            pool = rng.integers(0, _integer_bound(program, tensor.name, values), count)
        array = Repeated(pool.astype(numpy_type(tensor.dtype)), shape)
        ascends = is_integer(tensor.dtype) and size_of(tensor.dtype) >= 4 and shape
        arrays.append(np.sort(on_host(array)) if ascends else array)
    return arrays


def random_groups(program: Program, name: str, values: Values, rng: np.random.Generator) -> NDArray[np.int64] | None:
    """Uneven groups that take up all the rows, if the input `name` divides those of a grouped matmul.

    It holds sizes if they are summed on the way to the groups' bounds, and otherwise offsets.
    """
    shape = program.by_name[name].shape_at(values)
    for op in program.operations.values() if len(shape) == 1 and shape[0] else ():
        bounds = loads(*(cut.row for cut in group_cuts(op, program)))
        paths = {path for x in bounds for path in _paths(program, x.buffer, name)}
        if paths and (axis := grouped_axis(op, program)):
            packed = max(abs(n) for cut in group_cuts(op, program) for n in linear(cut.row)[0].values() or [1])
            rows, summed = int(evaluate(axis.size, values)) // packed, True in paths
            sizes = rng.multinomial(rows, rng.dirichlet([_EVENNESS] * max(shape[0] - (not summed), 1)))
            return sizes if summed else np.cumsum([0, *sizes])[-shape[0] :]
    return None


def _paths(program: Program, stage: str, source: str) -> set[bool]:
    """For each dataflow path from `source` to `stage`, whether it leads through a sum."""
    if (op := program.operations.get(stage)) is None:
        return {False} if stage == source else set()
    return {path or op.combiner == "add" for name in op.sources for path in _paths(program, name, source)}


def _positions(rng: np.random.Generator, count: int, dtype: str) -> NDArray[Any]:
    pairs = np.array(list(combinations(range(GROUP), KEPT)), "uint64")
    positions = rng.choice(pairs, (count, positions_in(dtype) // KEPT)).reshape(count, positions_in(dtype))
    shifts = np.arange(positions_in(dtype), dtype="uint64") * POSITION_BITS
    return np.asarray((positions << shifts).sum(-1)).astype(numpy_type(dtype))


def is_unsigned_scale(program: Program, name: str) -> bool:
    """Whether an input holds the scales of nvfp4. Only with positive ones do the tensor cores give the result."""
    ends = [x.indices[-1] for op in program.readers(name) for x in op.reads if x.buffer == name and x.indices]
    in_blocks = any(isinstance(index, Call) and index.op == "floordiv" for index in ends)
    return in_blocks and program.by_name[name].dtype == "float8_e4m3fn"


def _holds_fields(program: Program, name: str) -> bool:
    """Whether an integer input is shifted by a count that varies, and never gives an index."""
    readers = program.readers(name) if is_integer(program.by_name[name].dtype) else []
    shifts = (e for op in readers for e in walk(op.value) if isinstance(e, Call) and e.op == "shr")
    words = {x for e in shifts for x in loads(e.args[0]) if x.buffer == name}
    return bool(words) and words.isdisjoint(loads(*(i for op in readers for x in op.reads for i in x.indices)))


def _integer_bound(program: Program, name: str, values: Values) -> int:
    bound = 2 if program.by_name[name].dtype == "bool" else FEW
    for access in (load for op in program.operations.values() for load in op.reads):
        for index, extent in zip(access.indices, program.by_name[access.buffer].shape, strict=True):
            if any(load.buffer == name for load in loads(index)):
                bound = min(bound, int(evaluate(extent, values)))
    return max(bound, 1)


def check_array(tensor: Tensor, array: object) -> None:
    if not isinstance(array, np.ndarray):
        raise ArgumentError(f"Give inputs as NumPy arrays; {tensor.name} is of type {type(array).__name__}.")
    check_dtype(tensor, array.dtype.name)


def given_inputs(signature: Signature, inputs: object, values: Values) -> tuple[NDArray[Any] | None, ...]:
    """A user's arrays, by name or in order, as a list in the signature's order with None for the rest."""
    names = [tensor.name for tensor in signature.inputs]
    if isinstance(inputs, list | tuple):
        signature.check_count(len(inputs))
        inputs = dict(zip(names, inputs, strict=True))
    if not isinstance(inputs, Mapping | None):
        raise ArgumentError(f"inputs must map names to NumPy arrays, not be of type {type(inputs).__name__}.")
    for name in (inputs or {}).keys() - names:
        raise ArgumentError(f"The operator has no input {name!r}; its inputs are {listing(names)}.")
    arrays = tuple((inputs or {}).get(name) for name in names)
    for tensor, array in zip(signature.inputs, arrays, strict=True):
        if array is not None:
            check_array(tensor, array)
            check_shape(tensor, array.shape, values)
    return arrays
