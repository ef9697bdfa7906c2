"""From a call's arrays to the values that a plan's expressions read, and the variant that suits them."""

from collections.abc import Sequence

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import size_of
from tilesched.ir.evaluate import evaluate
from tilesched.ir.signature import Tensor, Values
from tilesched.runtime.arrays import View
from tilesched.runtime.memory import dense_strides
from tilesched.runtime.plan import Plan, Variant, address_of, stride_of

_ALIGNED = 16  # elements, and so a multiple of every alignment that an instruction asks for


def locate(values: Values, tensor: Tensor, view: View) -> None:
    """Add where `tensor` is. A dimension of one element has any stride, so it gets the most useful."""
    values[address_of(tensor.name)] = view.pointer
    reach = max((n * abs(stride) for n, stride in zip(view.shape, view.strides, strict=True) if n > 1), default=1)
    for d, (extent, stride) in enumerate(zip(view.shape, view.strides, strict=True)):
        harmless = 1 if d == len(view.shape) - 1 else (reach // _ALIGNED + 1) * _ALIGNED
        values[stride_of(tensor.name, d)] = stride if extent > 1 else harmless


def dense_view(tensor: Tensor, values: Values, pointer: int) -> View:
    shape = tensor.shape_at(values)
    return View(pointer, shape, dense_strides(shape), tensor.dtype)


def _bytes(view: View) -> range:
    if 0 in view.shape:
        return range(0)
    ends = [
        (extent - 1) * stride * size_of(view.dtype) for extent, stride in zip(view.shape, view.strides, strict=True)
    ]
    return range(
        view.pointer + sum(min(end, 0) for end in ends),
        view.pointer + sum(max(end, 0) for end in ends) + size_of(view.dtype),
    )


def check_memory(tensors: Sequence[Tensor], views: Sequence[View], inputs: int) -> None:
    """The first `inputs` are read and the rest written; what is written must have its memory to itself."""
    for n, (tensor, view) in enumerate(zip(tensors, views, strict=True)):
        if view.pointer % size_of(view.dtype):
            raise ArgumentError(f"{tensor.name} is not aligned to its elements of {size_of(view.dtype)} bytes.")
        if n < inputs or not (own := _bytes(view)):
            continue
        reach = 1
        for stride, extent in sorted((abs(s), e) for s, e in zip(view.strides, view.shape, strict=True) if e > 1):
            if stride < reach:
                raise ArgumentError(
                    f"The elements of the output {tensor.name} overlap one another (strides {view.strides})."
                )
            reach += stride * (extent - 1)
        for other, theirs in zip(tensors[:n], map(_bytes, views), strict=False):
            if theirs and own.start < theirs.stop and theirs.start < own.stop:
                raise ArgumentError(
                    f"The output {tensor.name} overlaps {other.name} in memory. Give out= an array of its own."
                )


def choose_variant(plan: Plan, values: Values) -> tuple[Variant, str | None]:
    """The first variant whose guards hold, and if that is not the first of all, what the first one asks for."""
    unmet: list[str] = []
    for variant in plan.variants:
        known = dict(values)
        for tensor in variant.workspaces:
            locate(known, tensor, dense_view(tensor, values, 0))
        failed = next((words for guard, words in variant.guards if not evaluate(guard, known)), None)
        if failed is None:
            return variant, next(iter(unmet), None)
        unmet.append(failed)
    raise ArgumentError(f"{plan.name} runs only where {unmet[-1]}.")
