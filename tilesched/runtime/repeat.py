"""The short way of a call on PyTorch tensors whose shapes and strides an earlier call has had checked."""

import math
import sys
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from tilesched.errors import DeviceError
from tilesched.ir.dtypes import size_of
from tilesched.ir.signature import Tensor, Values
from tilesched.runtime import driver
from tilesched.runtime.arrays import View
from tilesched.runtime.binding import bytes_of
from tilesched.runtime.launch import Prepared
from tilesched.runtime.plan import address_of

_MOST_LAYOUTS = 1024
_ALIGNMENT = 128  # bytes; no guard tells apart addresses that differ by a multiple of it


@dataclass(frozen=True)
class Checked:
    """A call that has been made."""

    tensors: Sequence[Tensor]
    """Inputs, outputs, workspaces."""
    views: Sequence[View]
    """Of the inputs and outputs."""
    values: Values
    launches: Sequence[Prepared]
    device: int


def _shortcut(torch: Any, name: str) -> Any:
    """A helper of `torch.compile`'s generated code, or None: they are private, and may go."""
    return getattr(getattr(getattr(torch._C, "_dynamo", None), "guards", None), name, None)


def _never(*arrays: Any) -> bool:
    return False


class _Layout:
    """The launches of a call, whose arguments are rewritten in place for each repetition.

    `given` of the call's tensors come from the caller. The rest are allocated.
    """

    def __init__(self, key: Any, call: Checked, given: int) -> None:
        torch, api = sys.modules["torch"], driver.api()
        inputs, self.scalars, *_ = self.key = key
        self.torch, self.ordinal, self.inputs, self.given = torch, call.device, inputs, given
        self.matches: Callable[..., bool] = _never
        self.misses, self.lock, self.context = 0, threading.Lock(), int(driver.primary_context(call.device))
        self.launch, self.current_context = api.cuLaunchKernelEx, api.cuCtxGetCurrent
        self.current_device, self.current_stream = torch._C._cuda_getDevice, torch._C._cuda_getCurrentRawStream
        self.empty_here = _shortcut(torch, "_empty_strided_cuda")
        self.launches = [Prepared(launch.function, call.values, 0) for launch in call.launches if launch.clusters]
        self._use_stream(0)
        self.pointers = [call.values[address_of(tensor.name)] for tensor in call.tensors]
        self.movers = [[move for launch in self.launches for move in launch.movers(t.name)] for t in call.tensors]
        spans = [bytes_of(view._replace(pointer=0)) for view in call.views[:given]]
        self.clashes = [
            (n, other, spans[other].start - spans[n].stop, spans[other].stop - spans[n].start)
            for n in range(inputs, given)
            for other in range(n)
        ]
        """An output, another array, and the distances from the second's address between which they overlap."""
        sizes = (math.prod(t.shape_at(call.values)) * size_of(t.dtype) for t in call.tensors[len(call.views) :])
        self.allocations = [(view.shape, view.strides, getattr(torch, view.dtype)) for view in call.views[given:]]
        self.allocations += [((int(size),), (1,), torch.uint8) for size in sizes]
        self.results = slice(inputs, len(call.views)) if len(call.views) > inputs + 1 else None

    def missed(self, arrays: Sequence[Any]) -> None:
        """`matches` failed on arrays of this layout, as it does after a change of mode or of `requires_grad`.

        It is renewed ever more rarely, since some calls never pass: those that give one tensor twice.
        """
        self.misses += 1
        if self.misses.bit_count() == 1 and (guards := _shortcut(self.torch, "TensorGuards")):
            sizes, strides = [list(array.shape) for array in arrays], [list(array.stride()) for array in arrays]
            self.matches = guards(*arrays, dynamic_dims_sizes=sizes, dynamic_dims_strides=strides).check

    def run(self, given: Sequence[Any]) -> Any:
        arrays = [*given]
        for shape, strides, dtype in self.allocations:
            if self.empty_here and self.current_device() == self.ordinal:
                arrays.append(self.empty_here(shape, strides, dtype))
            else:
                arrays.append(self.torch.empty(shape, dtype=dtype, device=self.ordinal))
        pointers = [array.data_ptr() for array in arrays]
        for n, other, low, high in self.clashes:
            if low < pointers[n] - pointers[other] < high:
                return None
        if int(self.current_context()[1]) == self.context:
            launched = self._launch(pointers)
        else:
            with driver.using(self.ordinal):
                launched = self._launch(pointers)
        if not launched:
            return None
        return tuple(arrays[self.results]) if self.results else arrays[self.inputs]

    def _use_stream(self, stream: int) -> None:
        self.calls = [
            (p.function.configuration(p.clusters, stream), p.function.handle, p.address) for p in self.launches
        ]
        self.stream = stream

    def _launch(self, pointers: list[int]) -> bool:
        with self.lock:  # a launch copies its arguments
            if pointers != (held := self.pointers):
                for n, pointer in enumerate(pointers):
                    if pointer != held[n]:
                        if (pointer - held[n]) % _ALIGNMENT:
                            return False
                        held[n] = pointer % _ALIGNMENT - _ALIGNMENT  # nowhere, until all have moved
                        for move in self.movers[n]:
                            if (status := move(pointer)) and status[0]:
                                return False
                        held[n] = pointer
            if (stream := self.current_stream(self.ordinal)) != self.stream:
                self._use_stream(stream)
            for config, function, arguments in self.calls:
                if status := self.launch(config, function, arguments, 0)[0]:
                    raise DeviceError(f"cuLaunchKernelEx failed with {status.name}.")
        return True


class Repeats:
    """One kernel's. Threads and streams can share it."""

    def __init__(self) -> None:
        self._layouts: dict[object, _Layout] = {}
        self._last: _Layout | None = None
        self._strided: object = None
        self._types: tuple[type, ...] = ()

    def call(self, arrays: Sequence[Any], inputs: int, scalars: dict[str, Any]) -> tuple[Any, object]:
        """The results, or None if the call must go the long way; and the key under which to `remember` it.

        The key holds all that the checks look at but addresses. Only ordinary PyTorch tensors have one.
        """
        if not self._types and (torch := sys.modules.get("torch")):
            self._strided, self._types = torch.strided, (torch.Tensor, torch.nn.Parameter)
        for array in arrays:  # before `matches`, which ends the process on a tensor without strides
            if type(array) not in self._types or array.layout is not self._strided or array.is_nested:
                return None, None
        last, text = self._last, repr(scalars) if scalars else ""
        if (
            last
            and last.inputs == inputs
            and last.given == len(arrays)
            and last.scalars == text
            and last.matches(*arrays)
        ):
            return last.run(arrays), last.key
        parts: list[object] = [inputs, text]
        for array in arrays:
            parts += array.shape, array.stride(), array.dtype, array.get_device(), array.is_neg()
        if (layout := self._layouts.get(key := tuple(parts))) is None:
            return None, key if inputs else None
        if layout is last:
            layout.missed(arrays)
        self._last = layout
        return layout.run(arrays), key

    def remember(self, key: object, call: Checked, given: int) -> None:
        if len(self._layouts) >= _MOST_LAYOUTS:
            self._layouts = {}
        self._layouts[key] = self._last = _Layout(key, call, given)
