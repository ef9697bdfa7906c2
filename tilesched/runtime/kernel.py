"""`Kernel`: a plan that can be called."""

import sys
import warnings
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilesched.errors import ArgumentError, DeviceError, TileschedWarning
from tilesched.ir.signature import Signature, Values, check_dtype, check_shape
from tilesched.ir.text import listing
from tilesched.runtime import autograd, driver
from tilesched.runtime.architecture import architecture, shared_limit
from tilesched.runtime.arrays import JAX, OTHER, Library, View, library_of, stream_handle
from tilesched.runtime.binding import (
    Described,
    bind_inputs,
    check_in_place,
    check_memory,
    choose_variant,
    dense_view,
    in_elements,
    locate,
    not_the_input,
    shape_in_elements,
    worth_copying,
)
from tilesched.runtime.fast_path import FastPath, Key
from tilesched.runtime.formulas import formulas
from tilesched.runtime.launch import Function, Prepared
from tilesched.runtime.memory import DeviceArray
from tilesched.runtime.ordering import StreamUse, ordered
from tilesched.runtime.plan import Plan, Variant, address_of
from tilesched.runtime.report import Report
from tilesched.runtime.resizing import Checked

_REMEMBERED_CALLS = 256
_SEQUENCES = (list, tuple)

Named = tuple[tuple[str, Any], ...]


def _in_place(signature: Signature, inputs: Sequence[Any]) -> list[Any] | None:
    """For each output, the input that it updates or None. None if there are no updates."""
    updated = signature.updated
    return [inputs[updated[n]] if n in updated else None for n in range(len(signature.outputs))] if updated else None


class Kernel:
    """A compiled operator. Call it with the operator's inputs; it returns the output, or a tuple of several.

    PyTorch, CuPy and JAX arrays are used in place, on the caller's current stream; NumPy arrays are copied
    to the GPU and back. `origin` is "manual", "measured", "transferred" or "predicted". An output that updates an
    input is written into that input, which is returned.
    """

    def __init__(self, plan: Plan, schedule: Any = None, origin: str = "manual") -> None:
        self.plan, self.schedule, self.origin = plan, schedule, origin
        self._functions: dict[tuple[int, int], Function] = {}
        """By device and by the launch's identity: launches that share a cubin differ in their arguments."""
        self._modules: dict[int, dict[str, Any]] = {}
        self.fast_path = FastPath(plan)
        self._bind = lru_cache(_REMEMBERED_CALLS)(self._bind_uncached)
        self._without = lru_cache(_REMEMBERED_CALLS)(self._without_uncached)
        self._choose = lru_cache(_REMEMBERED_CALLS)(self._choose_uncached)

    @property
    def name(self) -> str:
        return self.plan.name

    @property
    def ptx(self) -> str:
        return "\n".join(dict.fromkeys(launch.ptx for launch in self.plan.variants[0].launches))

    @property
    def source(self) -> str:
        return "\n".join(launch.source for launch in self.plan.variants[0].launches)

    def report(self, /, **sizes: int) -> Report:
        """Launches, grids, tensor-core use and resources. `sizes` give symbolic extents values: `report(m=2048)`."""
        return Report.of(self.plan, self.origin, sizes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the plan alone: a copy loads its own CUDA modules."""
        return Kernel, (self.plan, self.schedule, self.origin)

    def __repr__(self) -> str:
        return f"<Kernel {self.name} for {self.plan.target}, {self.origin}>"

    def __call__(self, /, *inputs: Any, out: Any = None, stream: Any = None, **scalars: Any) -> Any:
        if (torch := sys.modules.get("torch")) and torch.compiler.is_dynamo_compiling():  # break the graph here
            return torch.compiler.disable(Kernel.__call__)(self, *inputs, out=out, stream=stream, **scalars)
        outputs = None if out is None else [*out] if isinstance(out, _SEQUENCES) else [out]
        key = None
        if stream is None:
            if (last := self.fast_path.last) and (
                result := last.run(last, inputs, outputs, scalars, False)
            ) is not None:
                return result
            if out is None or outputs:
                result, key = self.fast_path.look_up(inputs, outputs, scalars)
                if result is not None:
                    return result
        return self._call_checked(inputs, outputs, stream, scalars, key)

    def _call_checked(
        self, inputs: Sequence[Any], outputs: list[Any] | None, stream: Any, scalars: dict[str, Any], key: Key | None
    ) -> Any:
        """The slow path."""
        signature, arrays = self.plan.signature, (*inputs, *(outputs or ()))
        signature.check_count(len(inputs))
        if any(array is None for array in inputs):
            kernel = self.without(inputs)
            return kernel(*(array for array in inputs if array is not None), out=outputs, stream=stream, **scalars)
        if outputs is not None and len(outputs) != len(signature.outputs):
            raise ArgumentError(f"{self.name} has {len(signature.outputs)} outputs, but out= gives {len(outputs)}.")
        named = tuple((variable.name, value) for variable, value in signature.named(scalars).items()) if scalars else ()
        if outputs is None:
            outputs = _in_place(signature, inputs)
        elif any(array is None for array in outputs):
            raise ArgumentError(f"out= must give an array for each output of {self.name}, not None.")
        if all(isinstance(array, np.ndarray | np.generic) for array in arrays):
            results = self._call_on_host(inputs, outputs, stream, named)
        elif autograd.check_call(self.name, signature, inputs, outputs):
            return autograd.without_gradient(self.name, partial(self, stream=stream, **scalars), inputs)
        else:
            results = self._call_on_device(inputs, outputs, stream, named, key=key)
        return results[0] if len(results) == 1 else tuple(results)

    def _call_on_host(self, inputs: Sequence[Any], outputs: list[Any] | None, stream: Any, named: Named) -> list[Any]:
        values, _ = self._bind(tuple((array.shape, array.dtype.name) for array in inputs), named, True)
        signature = self.plan.signature
        outputs = outputs or [None] * len(signature.outputs)
        for output, source in signature.updated.items():
            ours, theirs = outputs[output], inputs[source]
            if ours is not theirs and ours.__array_interface__ != theirs.__array_interface__:
                raise not_the_input(signature, output)
        for tensor, array in (pair for pair in zip(signature.outputs, outputs, strict=True) if pair[1] is not None):
            check_dtype(tensor, array.dtype.name)
            check_shape(tensor, array.shape, values)
            if not array.flags.writeable:
                raise ArgumentError(f"The array given for {tensor.name} is read-only.")
        arrays = [DeviceArray.of(array) for array in inputs]
        results = self._call_on_device(arrays, _in_place(signature, arrays), stream, named, wait=True)
        for n, result in enumerate(results):
            if outputs[n] is None:
                outputs[n] = result.numpy()
            else:
                outputs[n][...] = result.numpy()
        return outputs

    def _call_on_device(
        self,
        inputs: Sequence[Any],
        outputs: list[Any] | None,
        stream: Any,
        named: Named,
        wait: bool = False,
        key: Key | None = None,
    ) -> list[Any]:
        """`outputs` has None for each one to allocate, or is None to allocate all."""
        signature, count = self.plan.signature, len(inputs)
        outputs = [*(outputs or [None] * len(signature.outputs))]
        given = [n for n, array in enumerate(outputs) if array is not None]
        arrays = [*inputs, *(outputs[n] for n in given)]
        tensors = (*signature.inputs, *(signature.outputs[n] for n in given))
        libraries = [library_of(array, tensor.name) for array, tensor in zip(arrays, tensors, strict=False)]
        devices = [library.device(array) for library, array in zip(libraries, arrays, strict=True)] or [
            driver.current_device().ordinal
        ]
        if (device := devices[0]) is None or devices.count(device) < len(devices):
            places = (
                f"{t.name} is on {'the CPU' if d is None else f'GPU {d}'}"
                for t, d in zip(tensors, devices, strict=False)
            )
            raise ArgumentError(f"The arrays must all be on one GPU, or all be NumPy arrays; {', '.join(places)}.")
        if JAX in libraries[len(inputs) :]:
            raise ArgumentError(
                "JAX arrays are immutable, so they cannot be given as out=. "
                "To update one, call tilesched.jax.custom_call(kernel)."
            )
        library = libraries[0] if libraries else OTHER  # allocates the results
        home = next((owner for owner in libraries if owner.has_streams), OTHER)  # stream and workspaces
        handle = home.stream(device) if stream is None else stream_handle(stream)
        keep: list[Any] = []
        views = [owner.view(array, handle, keep) for owner, array in zip(libraries, arrays, strict=True)]
        described = tuple((view.shape, view.dtype) for view in views[:count])
        for n in (new := [n for n in range(len(outputs)) if n not in given]):
            stored = library.stored(self._bind(described, named)[1][n], signature.outputs[n].dtype)
            outputs[n] = library.empty(*stored, device, handle, next(iter(inputs), None))
            views.insert(count + n, library.view(outputs[n], handle, keep))
        one_library = library.has_streams and libraries.count(library) == len(libraries)
        may_copy = one_library and stream is None
        one_stream = may_copy or (one_library and handle == library.stream(device))
        uses = [] if one_stream else [StreamUse(x, libraries[n], n >= len(inputs)) for n, x in enumerate(arrays)]
        if not library.has_streams:  # the others allocate on the call's stream
            uses += [StreamUse(outputs[n], library, True) for n in new]
        with driver.using(device):
            variant, values, prepared, to_copy = self._choose(tuple(views), named, device, handle, may_copy)
            if given:  # an updated input and its array in out= may count their versions apart
                written = [*arrays[count:], *(inputs[n] for n in signature.updated.values())]
                autograd.mark_written(list({id(array): array for array in written}.values()))
            if to_copy:
                shared = {count + n: source for n, source in signature.updated.items() if source in to_copy}
                own = (n for n in to_copy if n not in shared)
                copies = {n: library.empty(views[n].shape, views[n].dtype, device, handle, None) for n in own}
                copies |= {n: copies[source] for n, source in shared.items()}
                self._call_on_copies(library, [*inputs, *outputs], copies, named)
            with ordered(uses, keep, device, handle, stream) if uses else nullcontext():
                for launch in prepared:
                    launch()
                if variant and variant.workspaces:
                    prepared = self._launch_with_workspaces(variant, values := dict(values), home, device, handle)
            if variant and key is not None:
                views += [dense_view(t, values, values[address_of(t.name)]) for t in variant.workspaces]
                call = Checked(variant, views, values, [launch.function for launch in prepared], device)
                self.fast_path.remember(key, call, dict(named))
            if wait:
                driver.call("cuStreamSynchronize", handle)
        return outputs

    def _call_on_copies(self, library: Library, arrays: list[Any], copies: dict[int, Any], named: Named) -> None:
        count = len(self.plan.signature.inputs)
        for n in filter(lambda n: n < count, copies):
            library.copy(arrays[n], copies[n])
        dense = [copies.get(n, array) for n, array in enumerate(arrays)]
        self(*dense[:count], out=dense[count:], **dict(named))
        for n in filter(lambda n: n >= count, copies):
            library.copy(copies[n], arrays[n])

    def without(self, inputs: Sequence[Any]) -> "Kernel":
        """The kernel without the inputs that are None, which no launch may read."""
        return self._without(tuple(None if array is None else True for array in inputs))

    def _without_uncached(self, given: tuple[bool | None, ...]) -> "Kernel":
        read = {name for variant in self.plan.variants for launch in variant.launches for name in launch.tensors}
        return Kernel(replace(self.plan, signature=self.plan.signature.without(given, read)), origin=self.origin)

    def _bind_uncached(
        self, inputs: tuple[Described, ...], named: Named, on_host: bool = False
    ) -> tuple[Values, list[tuple[int, ...]]]:
        signature = self.plan.signature
        values = bind_inputs(signature, inputs, dict(named), on_host)
        return values, [tensor.shape_at(values) for tensor in signature.outputs]

    def _choose_uncached(
        self, views: tuple[View, ...], named: Named, device: int, stream: int, may_copy: bool
    ) -> tuple[Variant | None, Values, list[Prepared], list[int]]:
        """Check a call, and return its variant, values and prepared launches, and the arrays to make contiguous.

        No launches are prepared if the call needs workspaces or such copies, or if all its outputs are empty.
        """
        signature = self.plan.signature
        count, tensors = len(signature.inputs), (*signature.inputs, *signature.outputs)
        values = dict(self._bind(tuple((view.shape, view.dtype) for view in views[:count]), named)[0])
        for tensor, view in zip(signature.outputs, views[count:], strict=True):
            check_shape(tensor, shape_in_elements(tensor, view.shape, view.dtype), values)
        aliases = check_memory(signature, views)
        if all(0 in view.shape for view in views[count:]):
            return None, values, [], []
        for tensor, view in zip(tensors, views, strict=True):
            locate(values, tensor, in_elements(tensor, view))
        variant, unmet = choose_variant(self.plan, values)
        check_in_place(signature, variant, aliases)
        if unmet and not any(0 in view.shape for view in views):
            if may_copy and (to_copy := worth_copying(self.plan, values)):
                names = listing([tensors[n].name for n in to_copy])
                message = f"{self.name} works on a copy of {names}: its fast schedule runs only where {unmet}."
                warnings.warn(message, TileschedWarning, stacklevel=5)
                return None, values, [], to_copy
            message = f"{self.name} takes its plain schedule, which is slow: its fast one runs only where {unmet}."
            warnings.warn(message, TileschedWarning, stacklevel=5)
        return variant, values, [] if variant.workspaces else self._prepare(variant, values, device, stream), []

    def _prepare(self, variant: Variant, values: Values, ordinal: int, stream: int) -> list[Prepared]:
        return [Prepared(function, values, stream) for function in self.functions(variant, ordinal)]

    def functions(self, variant: Variant, ordinal: int) -> list[Function]:
        """The code of a variant's launches, loaded on a GPU whose context is current."""
        device, target = driver.device(ordinal), architecture(self.plan.target)
        if not self.plan.runs_on(device.capability):
            found = ".".join(map(str, device.capability))
            raise DeviceError(
                f"{self.name} is for {self.plan.target}, but GPU {ordinal} ({device.name}) has capability {found}. "
                "Compile it for this GPU."
            )
        if variant.shared_bytes > (limit := shared_limit(device.capability)):
            raise DeviceError(
                f"{self.name} for {self.plan.target} needs {variant.shared_bytes:,} bytes of shared memory, but a "
                f"block on GPU {ordinal} ({device.name}) has {limit:,}. Compile it for this GPU."
            )
        modules = self._modules.setdefault(ordinal, {})
        for launch in variant.launches:
            if (ordinal, id(launch)) not in self._functions:
                self._functions[ordinal, id(launch)] = Function(launch, device, target, modules)
        return [self._functions[ordinal, id(launch)] for launch in variant.launches]

    def _launch_with_workspaces(
        self, variant: Variant, values: Values, library: Library, device: int, stream: int
    ) -> list[Prepared]:
        """The workspaces are allocated and freed in stream order, so calls on several streams share none."""
        *offsets, size = formulas([*variant.arena.offsets, variant.arena.size])(values)
        views = [dense_view(tensor, values, offset) for tensor, offset in zip(variant.workspaces, offsets, strict=True)]

        def needs() -> str:
            largest = max(variant.workspaces, key=lambda tensor: tensor.bytes_at(values))
            return f"{self.name} needs {size:,} bytes for its intermediates (the largest is {largest})"

        with ExitStack() as allocated:
            try:
                first = allocated.enter_context(library.workspace(max(size, 1), device, stream))
            except DeviceError as error:
                raise DeviceError(f"{needs()}, but {error}") from None
            except (MemoryError, RuntimeError) as error:  # CuPy's or PyTorch's, which callers catch by type
                error.add_note(f"{needs()}.")
                raise
            for tensor, view in zip(variant.workspaces, views, strict=True):
                locate(values, tensor, view._replace(pointer=first + view.pointer))
            for launch in (prepared := self._prepare(variant, values, device, stream)):
                launch()
            return prepared
