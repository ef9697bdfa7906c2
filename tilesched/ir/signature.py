"""What an operator takes and returns, and how a call's arguments give values to its variables."""

import math
import numbers
from collections.abc import Container, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import byte_count, is_float, is_packed
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Expr, Var, linear
from tilesched.ir.text import listing, show

Values = dict[Var, Any]


@dataclass(frozen=True)
class Tensor:
    name: str
    shape: tuple[Expr, ...]
    dtype: str

    def shape_at(self, values: Mapping[Var, Any]) -> tuple[int, ...]:
        shape = tuple(int(evaluate(extent, values)) for extent in self.shape)
        if min(shape, default=0) < 0:
            raise ArgumentError(f"{self} would have the shape {shape} with these arguments.")
        return shape

    def bytes_at(self, values: Mapping[Var, Any]) -> int:
        """The size in bytes of the contiguous tensor on the device."""
        return byte_count(math.prod(self.shape_at(values)), self.dtype)

    def __str__(self) -> str:
        return f"{self.name}: {self.dtype}[{', '.join(map(show, self.shape))}]"


@dataclass(frozen=True)
class Signature:
    inputs: tuple[Tensor, ...]
    outputs: tuple[Tensor, ...]
    variables: tuple[Var, ...]
    """Symbolic extents (kind "size") and scalars (kind "scalar")."""
    requirements: tuple[tuple[Expr, str], ...] = ()
    """Conditions on the variables, each with what goes wrong otherwise."""
    tf32: bool = False
    """Tensor cores may multiply float32 inputs as tf32, which has 10 bits of mantissa."""
    deterministic: bool = True
    """Results are the same bits from run to run. Otherwise floats may be summed by atomics, in any order."""
    updates: tuple[tuple[str, str], ...] = ()
    """The names of each output that lives in an input's memory, and of that input."""
    fast_accum: bool = False
    """Tensor cores may add up 8-bit floats in their own short accumulator, without promotion to float32."""

    @property
    def updated(self) -> dict[int, int]:
        """`updates` by position: for an output, its input."""
        inputs, outputs = ([tensor.name for tensor in side] for side in (self.inputs, self.outputs))
        return {outputs.index(output): inputs.index(source) for output, source in self.updates}

    def check_count(self, count: int) -> None:
        if count != len(self.inputs):
            names = listing([tensor.name for tensor in self.inputs]) or "none"
            raise ArgumentError(f"The operator takes {len(self.inputs)} tensors ({names}), but got {count}.")

    def without(self, arguments: Sequence[object], read: Container[str]) -> "Signature":
        """The signature without the inputs whose `arguments` are None. None of those may be `read`."""
        pairs = list(zip(self.inputs, arguments, strict=True))
        if missing := [tensor.name for tensor, argument in pairs if argument is None and tensor.name in read]:
            raise ArgumentError(f"{missing[0]} is None, but the operator reads it.")
        if missing := [self.inputs[n].name for n in self.updated.values() if arguments[n] is None]:
            raise ArgumentError(f"{missing[0]} is None, but the operator updates it.")
        return replace(self, inputs=tuple(tensor for tensor, argument in pairs if argument is not None))

    def named(self, given: Mapping[str, Any]) -> Values:
        """The variables that `given` names, with their values checked."""
        by_name = {variable.name: variable for variable in self.variables}
        for name in given.keys() - by_name.keys():
            known = listing(list(by_name)) or "none"
            raise ArgumentError(f"The operator has no variable {name!r}; its variables are: {known}.")
        return {by_name[name]: _checked(by_name[name], value) for name, value in given.items()}

    def bind(self, shapes: Sequence[tuple[int, ...]], given: Mapping[str, Any], note: str = "") -> Values:
        """Values for all variables: extents from the inputs' `shapes`, the rest from `given`.

        `note` ends the message about an extent that does not fit.
        """
        values = self.named(given)
        for tensor, shape in zip(self.inputs, shapes, strict=True):
            if len(shape) != len(tensor.shape):
                raise ArgumentError(f"Expected {tensor}, but got an array of shape {shape}.")
        dimensions = [
            pair for t, shape in zip(self.inputs, shapes, strict=True) for pair in zip(t.shape, shape, strict=True)
        ]
        for _ in self.variables:
            for extent, actual in dimensions:
                _solve(extent, actual, values)
        if missing := [variable.name for variable in self.variables if variable not in values]:
            raise ArgumentError(f"No input's shape gives {listing(missing)}. Pass {missing[0]}=... by name.")
        for tensor, shape in zip(self.inputs, shapes, strict=True):
            check_shape(tensor, shape, values, note)
        for condition, fault in self.requirements:
            if not evaluate(condition, values):
                sizes = sorted(f"{v.name} = {values[v]}" for v in condition.variables)
                raise ArgumentError(f"With {listing(sizes)}, {fault}.")
        return values


def check_shape(tensor: Tensor, shape: tuple[int, ...], values: Values, note: str = "") -> None:
    if tensor.shape_at(values) != tuple(shape):
        used = sorted({f"{v.name} = {values[v]}" for extent in tensor.shape for v in extent.variables})
        where = f" with {', '.join(used)}" if used else ""
        raise ArgumentError(f"Expected {tensor}{where}, but got an array of shape {tuple(shape)}.{note}")


def check_dtype(tensor: Tensor, dtype: str) -> None:
    if dtype != tensor.dtype:
        other_format = " That is another format, whose largest value is 240." if dtype == "float8_e4m3" else ""
        advice = f"Give a NumPy array of ml_dtypes.{tensor.dtype}." if is_packed(tensor.dtype) else "Convert it first."
        raise ArgumentError(f"Expected {tensor}, but got an array of {dtype}.{other_format} {advice}")


def _solve(extent: Expr, actual: int, values: Values) -> None:
    """If `extent` is linear in its one unknown variable, find that variable."""
    unknown = [term for term in linear(extent)[0] if not term.variables <= values.keys()]
    if len(unknown) == 1 and isinstance(variable := unknown[0], Var):
        rest = evaluate(extent, {**values, variable: 0})
        values[variable] = _checked(variable, (actual - rest) // linear(extent)[0][variable])


def _checked(variable: Var, value: Any) -> int | float:
    if is_float(variable.dtype):
        if not isinstance(value, numbers.Real):
            raise ArgumentError(f"{variable.name} must be a number, not {type(value).__name__}.")
        return float(value)
    if not isinstance(value, numbers.Integral):
        raise ArgumentError(f"{variable.name} must be an integer, not {type(value).__name__}.")
    if not variable.least <= int(value) <= variable.greatest:
        hint = ' Declare it with te.var(name, "int64").' if int(value) > variable.greatest else ""
        raise ArgumentError(
            f"{variable.name} would be {int(value):,}, outside {variable.least:,} to {variable.greatest:,}.{hint}"
        )
    return int(value)
