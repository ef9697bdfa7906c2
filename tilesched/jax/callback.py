"""What XLA calls to launch a kernel: the checks of a call at known shapes, and its launches on XLA's stream."""

import warnings
from collections.abc import Mapping, Sequence
from typing import Any

from tilesched.errors import ArgumentError, DeviceError, TileschedWarning
from tilesched.ir.signature import Values
from tilesched.runtime import dlpack, driver
from tilesched.runtime.arrays import JAX, View
from tilesched.runtime.binding import Described, bind_inputs, check_memory, choose_variant, dense_view, locate
from tilesched.runtime.formulas import formulas
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.launch import Launches
from tilesched.runtime.memory import dense_strides


class Callback:
    """A kernel at the shapes and named values of one trace. XLA's arrays are dense, so those decide the variant.

    Its operands are the inputs that the variant reads or updates. Its results are the outputs, then any workspace.
    """

    def __init__(self, kernel: Kernel, inputs: Sequence[Described], scalars: Mapping[str, Any]) -> None:
        self._kernel, signature = kernel, kernel.plan.signature
        self._values = bind_inputs(signature, inputs, scalars, on_host=False)
        self._tensors = (*signature.inputs, *signature.outputs)
        self.results = [JAX.stored(tensor.shape_at(self._values), tensor.dtype) for tensor in signature.outputs]
        self._arrays = [*inputs, *self.results]
        self.is_empty = all(0 in shape for shape, _ in self.results)
        """No output has elements, so there is nothing to launch."""
        if self.is_empty:
            return
        self._variant, unmet = choose_variant(kernel.plan, self._located([0] * len(self._tensors)))
        if unmet and not any(0 in shape for shape, _ in self._arrays):
            message = f"{kernel.name} takes its plain schedule, which is slow: its fast one runs only where {unmet}."
            warnings.warn(message, TileschedWarning, stacklevel=2)
        *self._offsets, size = formulas([*self._variant.arena.offsets, self._variant.arena.size])(self._values)
        if self._offsets:
            self.results.append(((max(size, 1),), "uint8"))
        used = {source for _, source in signature.updates}.union(*(x.tensors for x in self._variant.launches))
        self.operands = [n for n, tensor in enumerate(signature.inputs) if tensor.name in used]
        self.aliases = {self.operands.index(source): output for output, source in signature.updated.items()}
        self._launches: dict[int, Launches] = {}

    def __call__(self, context: Any, results: Sequence[Any], *operands: Any) -> None:
        """Enqueue the launches, and return without waiting for them. XLA's threads may call this at once."""
        device, stream = placement(self._kernel.name, context, results[0])
        pointers = [0] * len(self._kernel.plan.signature.inputs)
        for n, operand in zip(self.operands, operands, strict=True):
            pointers[n] = dlpack.address(operand.__dlpack__())
        pointers += [dlpack.address(result.__dlpack__()) for result in results]
        if (launches := self._launches.get(device)) and launches(pointers, stream):
            return
        self._launches[device] = launches = self._checked(pointers, device)
        if not launches(pointers, stream):
            raise DeviceError(f"The driver refused the address of {self._kernel.name}'s workspace.")

    def _checked(self, pointers: Sequence[int], device: int) -> Launches:
        """The launches for these addresses, and for all that are aligned like them."""
        kernel, variant, signature = self._kernel, self._variant, self._kernel.plan.signature
        arrays = zip(pointers, self._arrays, strict=False)
        check_memory(
            signature, [View(pointer, shape, dense_strides(shape), dtype) for pointer, (shape, dtype) in arrays]
        )
        if choose_variant(kernel.plan, values := self._located(pointers))[0] is not variant:
            raise ArgumentError(
                f"An array of {kernel.name} is not aligned as XLA's own are. Pass jax.numpy.copy of it."
            )
        for tensor, offset in zip(variant.workspaces, self._offsets, strict=True):
            locate(values, tensor, dense_view(tensor, values, pointers[-1] + offset))
        with driver.using(device):
            return Launches(signature, variant, values, kernel.functions(variant, device), device)

    def _located(self, pointers: Sequence[int]) -> Values:
        values = dict(self._values)
        for tensor, pointer in zip(self._tensors, pointers, strict=False):
            locate(values, tensor, dense_view(tensor, values, pointer))
        return values


def placement(name: str, context: Any, buffer: Any) -> tuple[int, int]:
    """The GPU and the stream on which XLA runs a callback."""
    kind, ordinal = buffer.__dlpack_device__()
    if kind not in dlpack.CUDA_DEVICES:
        raise DeviceError(f"{name} needs a GPU, but JAX runs it on the CPU. Install jax[cuda13], and use its arrays.")
    return ordinal, context.stream
