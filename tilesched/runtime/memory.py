"""A minimal array in device memory, for callers that bring none of their own."""

import itertools
import math
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.ir.dtypes import numpy_type, size_of
from tilesched.runtime import driver


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


class DeviceArray:
    """Contiguous. Its transfers use the default stream and wait for it."""

    def __init__(self, shape: tuple[int, ...], dtype: str, device: int | None = None) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        self.device = driver.current_device().ordinal if device is None else device
        self.nbytes = math.prod(shape) * size_of(dtype)
        self.pointer = int(self._call("cuMemAlloc", max(self.nbytes, 1)))
        self._owner: object = None
        weakref.finalize(self, _free, self.device, self.pointer).atexit = False

    @classmethod
    def of(cls, array: NDArray[Any], device: int | None = None) -> "DeviceArray":
        result, host = (
            cls(array.shape, array.dtype.name, device),
            np.asarray(array, array.dtype.newbyteorder("="), order="C"),
        )
        if result.nbytes:
            result._call("cuMemcpyHtoD", result.pointer, host.ctypes.data, result.nbytes)
            result._call("cuStreamSynchronize", 0)
        return result

    def _call(self, function: str, *arguments: Any) -> Any:
        with driver.using(self.device):
            return driver.call(function, *arguments)

    def copy(self) -> "DeviceArray":
        result = DeviceArray(self.shape, self.dtype, self.device)
        self._call("cuMemcpyDtoD", result.pointer, self.pointer, self.nbytes)
        return result

    def flat(self) -> "DeviceArray":
        view = DeviceArray.__new__(DeviceArray)
        view.__dict__.update(self.__dict__, shape=(math.prod(self.shape),), _owner=self)
        return view

    def fill(self, byte: int) -> None:
        self._call("cuMemsetD8", self.pointer, byte, self.nbytes)

    def poison(self) -> None:
        """Set every bit, which makes each float a NaN."""
        self.fill(0xFF)

    def numpy(self, box: tuple[range, ...] | None = None) -> NDArray[Any]:
        """A copy on the host, of all elements or of a box of them."""
        box = tuple(map(range, self.shape)) if box is None else box
        result, strides = np.empty([len(span) for span in box], numpy_type(self.dtype)), dense_strides(self.shape)
        partial = [d for d, span in enumerate(box) if len(span) < self.shape[d]]
        outer = partial[-1] if partial else 0  # the dimensions from here on are one run of memory
        for index in itertools.product(*(range(len(span)) for span in box[:outer])) if result.size else ():
            corner = [span.start + i for span, i in zip(box, (*index, *[0] * len(box)), strict=False)]
            run = result[(*index, ...)]  # type: ignore[arg-type]
            offset = sum(i * stride for i, stride in zip(corner, strides, strict=True))
            self._call("cuMemcpyDtoH", run.ctypes.data, self.pointer + offset * result.itemsize, run.nbytes)
        return result

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"shape": self.shape, "typestr": numpy_type(self.dtype).str, "data": (self.pointer, False), "version": 3}


def _free(device: int, pointer: int) -> None:
    with driver.using(device):
        driver.api().cuMemFree(pointer)  # fails, harmlessly, once a kernel has crashed the context
