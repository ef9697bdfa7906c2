"""Bind a call's arrays to the variables of a plan, and choose the variant to launch."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import BITS, is_packed, packing, size_of
from tilesched.ir.evaluate import evaluate
from tilesched.ir.signature import Signature, Tensor, Values, check_dtype
from tilesched.runtime.arrays import View
from tilesched.runtime.memory import dense_strides
from tilesched.runtime.plan import Plan, Variant, address_of, stride_of

_ALIGNED = 32  # elements, and so a multiple of every alignment that an instruction asks for
_PAIRS = ("float4_e2m1fn_x2", "uint8")  # the dtypes of arrays that hold packed elements

Described = tuple[tuple[int, ...], str]
"""An array's shape and dtype."""


def bind_inputs(signature: Signature, arrays: Sequence[Described], given: Mapping[str, Any], on_host: bool) -> Values:
    """Values for all variables. Inputs of 4 or 6 bits must be packed, unless they are host arrays."""
    shapes, note = [], ""
    for tensor, (shape, dtype) in zip(signature.inputs, arrays, strict=True):
        is_unpacked = on_host and dtype not in _PAIRS
        if is_unpacked:
            check_dtype(tensor, dtype)
        shapes.append(shape if is_unpacked else shape_in_elements(tensor, shape, dtype))
        if shapes[-1] is not shape:
            note += f" {tensor.name} is packed {_packed_words(tensor)}: it came as {shape}, which holds {shapes[-1]}."
    return signature.bind(shapes, given, note)


def _packed_words(tensor: Tensor) -> str:
    return packing(tensor.dtype).partition(",")[0]


def shape_in_elements(tensor: Tensor, shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    """The shape of an array on the GPU, in the elements of `tensor`. Refuses the wrong dtype."""
    if not is_packed(tensor.dtype):
        check_dtype(tensor, dtype)
        return shape
    bits = BITS[tensor.dtype]
    if dtype not in (allowed := _PAIRS if bits == 4 else _PAIRS[1:]) or any(n * 8 % bits for n in shape[-1:]):
        raise ArgumentError(
            f"Expected {tensor}, but got an array of {dtype} and shape {shape}. On the GPU it must be packed "
            f"{_packed_words(tensor)}, as {' or '.join(allowed)}, with its last extent in bytes."
        )
    return (*shape[:-1], *(n * 8 // bits for n in shape[-1:]))


def in_elements(tensor: Tensor, view: View) -> View:
    """`view` with a packed array's shape and strides in elements. Its last stride stays in bytes."""
    if not is_packed(tensor.dtype):
        return view
    (*outer, last), bits = view.strides, BITS[tensor.dtype]
    if any(stride * 8 % bits for stride, extent in zip(outer, view.shape, strict=False) if extent > 1):
        raise ArgumentError(f"The strides of {tensor.name} must be multiples of 3 bytes, and are {view.strides}.")
    strides = (*(stride * 8 // bits for stride in outer), last if view.shape[-1] > 1 else 1)
    return View(view.pointer, shape_in_elements(tensor, view.shape, view.dtype), strides, tensor.dtype)


def locate(values: Values, tensor: Tensor, view: View) -> None:
    """Add the address and strides of `tensor` to `values`. A dimension of size 1 gets a stride that passes guards."""
    values[address_of(tensor.name)] = view.pointer
    reach = max((n * abs(stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1), default=1)
    for d, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        harmless = 1 if d == len(view.shape) - 1 else (reach // _ALIGNED + 1) * _ALIGNED
        values[stride_of(tensor.name, d)] = stride if extent > 1 else harmless


def dense_view(tensor: Tensor, values: Values, pointer: int) -> View:
    shape = tensor.shape_at(values)
    return View(pointer, shape, dense_strides(shape), tensor.dtype)


def bytes_of(view: View) -> range:
    if 0 in view.shape:
        return range(view.pointer, view.pointer)
    size = 1 if view.dtype in _PAIRS else size_of(view.dtype)
    low = high = 0
    for extent, stride in zip(view.shape, view.strides, strict=True):
        if stride < 0:
            low += (extent - 1) * stride
        else:
            high += (extent - 1) * stride
    return range(view.pointer + low * size, view.pointer + (high + 1) * size)


def overlaps_itself(view: View) -> bool:
    reach = 1
    for stride, extent in sorted((abs(s), e) for s, e in zip(view.strides, view.shape, strict=True) if e > 1):
        if stride < reach:
            return True
        reach += stride * (extent - 1)
    return False


def same_layout(a: View, b: View) -> bool:
    """Whether two arrays would be the same one, if they started at the same address."""
    steps = zip(a.shape, a.strides, b.strides, strict=False)
    return (a.shape, a.dtype) == (b.shape, b.dtype) and all(x == y for extent, x, y in steps if extent > 1)


def not_the_input(signature: Signature, output: int) -> ArgumentError:
    name, source = signature.outputs[output].name, signature.inputs[signature.updated[output]].name
    return ArgumentError(f"{name} updates {source} in place, so out= must give that same array for it.")


def check_memory(signature: Signature, views: Sequence[View]) -> list[tuple[str, str]]:
    """Refuse misaligned arrays, and outputs that overlap anything, except for being exactly an input.

    Returns those outputs and inputs, for `check_in_place`.
    """
    tensors, inputs, aliases = (*signature.inputs, *signature.outputs), len(signature.inputs), []

    def is_same(a: View, b: View) -> bool:
        return same_layout(a, b) and (a.pointer == b.pointer or 0 in a.shape)

    for output, source in signature.updated.items():
        if not is_same(views[inputs + output], views[source]):
            raise not_the_input(signature, output)
    views = [view._replace(dtype="uint8") if view.dtype in _PAIRS else view for view in views]
    for n, (tensor, view) in enumerate(zip(tensors, views, strict=True)):
        if view.pointer % size_of(view.dtype):
            raise ArgumentError(f"{tensor.name} is not aligned to its elements of {size_of(view.dtype)} bytes.")
        if n < inputs or not (own := bytes_of(view)):
            continue
        if overlaps_itself(view):
            raise ArgumentError(
                f"The elements of the output {tensor.name} overlap one another (strides {view.strides})."
            )
        for m, (other, theirs) in enumerate(zip(tensors[:n], map(bytes_of, views), strict=False)):
            if m < inputs and is_same(view, views[m]):
                aliases.append((tensor.name, other.name))
            elif theirs and own.start < theirs.stop and theirs.start < own.stop:
                updated = dict(signature.updates).get(tensor.name)
                raise ArgumentError(
                    f"The output {tensor.name} overlaps {other.name} in memory. "
                    f"Give {f'{updated}, which it updates,' if updated else 'out='} an array of its own."
                )
    return aliases


def check_in_place(signature: Signature, variant: Variant, aliases: Sequence[tuple[str, str]]) -> None:
    """Refuse outputs that are also inputs, unless the variant was shown to be safe for that when it was built."""
    for output, source in (pair for pair in aliases if pair not in variant.in_place and pair not in signature.updates):
        causes = (why for *pair, why in variant.hazards if pair == [output, source])
        cause = next(causes, "the kernel was not built to write it in place")
        if updated := dict(signature.updates).get(output):
            advice = f"Give {updated}, which it updates, an array of its own."
        else:
            advice = f"Give out= an array of its own, or declare Operator(..., updates={{{output}: {source}}})."
        raise ArgumentError(f"The output {output} overlaps {source} in memory, and {cause}. {advice}")


def by_nearness(plan: Plan, values: Values) -> list[Variant]:
    """The variants, sorted by the log distance between the sizes that they were tuned for and the call's."""
    actual = {variable.name: value for variable, value in values.items() if variable.kind == "size"}

    def distance(variant: Variant) -> float:
        gaps = [abs(math.log(max(actual[name], 1) / max(size, 1))) for name, size in variant.sizes]
        return sum(gaps) if gaps else math.inf

    return sorted(plan.variants, key=distance)


def choose_variant(plan: Plan, values: Values) -> tuple[Variant, str | None]:
    """The nearest variant whose guards hold and, if it is the plain fallback, the nearest variant's unmet guard."""
    unmet: list[str] = []
    for variant in by_nearness(plan, values):
        known = dict(values)
        for tensor in variant.workspaces:
            locate(known, tensor, dense_view(tensor, values, 0))
        failed = next((words for guard, words in variant.guards if not evaluate(guard, known)), None)
        if failed is None:
            return variant, None if variant.sizes else next(iter(unmet), None)
        unmet.append(failed)
    raise ArgumentError(f"{plan.name} runs only where {unmet[-1]}.")


def worth_copying(plan: Plan, values: Values) -> list[int]:
    """The indices of the inputs and outputs that, if made contiguous, would let a call avoid the plain schedule."""
    tensors, dense = (*plan.signature.inputs, *plan.signature.outputs), dict(values)
    for tensor in tensors:
        locate(dense, tensor, dense_view(tensor, values, 0))

    def hinders(tensor: Tensor) -> bool:
        own = (address_of(tensor.name), *(stride_of(tensor.name, d) for d in range(len(tensor.shape))))
        return choose_variant(plan, dense | {variable: values[variable] for variable in own})[1] is not None

    to_copy = [] if choose_variant(plan, dense)[1] else [n for n, tensor in enumerate(tensors) if hinders(tensor)]
    for output, source in plan.signature.updated.items():  # they are one array, and share a copy
        if not (pair := {len(plan.signature.inputs) + output, source}).isdisjoint(to_copy):
            to_copy = sorted(pair.union(to_copy))
    return [] if any(is_packed(tensors[n].dtype) for n in to_copy) else to_copy
