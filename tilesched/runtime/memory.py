"""A minimal array in device memory, for callers that bring none of their own."""

import itertools
import math
import weakref
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.errors import ArgumentError, DeviceError
from tilesched.ir.dtypes import BITS, byte_count, is_packed, numpy_type, packed_group, packing
from tilesched.runtime import driver
from tilesched.runtime.streams import LEGACY_STREAM, Event


def dense_strides(shape: tuple[int, ...]) -> tuple[int, ...]:
    return tuple(math.prod(shape[d + 1 :]) for d in range(len(shape)))


def packed_shape(shape: tuple[int, ...], dtype: str) -> tuple[int, ...]:
    """The shape in bytes of an array of 4- or 6-bit elements."""
    if not shape or shape[-1] % packed_group(dtype):
        raise ArgumentError(f"An array of {dtype} is packed {packing(dtype)}; got {shape}.")
    return (*shape[:-1], byte_count(shape[-1], dtype))


def pack(array: NDArray[Any]) -> NDArray[np.uint8]:
    """An array of 4- or 6-bit floats as the device holds it: each row a string of bits, the first in the low ones."""
    dtype, shape = array.dtype.name, packed_shape(array.shape, array.dtype.name)
    if BITS[dtype] == 4:
        return np.ascontiguousarray(array.view("uint8")[..., ::2] & 15 | array.view("uint8")[..., 1::2] << 4, "uint8")
    bits = np.unpackbits(array.view("uint8")[..., None], -1, BITS[dtype], "little")
    return np.packbits(bits.reshape(*shape, 8), -1, "little").reshape(shape)


def unpack(packed: NDArray[np.uint8], dtype: str) -> NDArray[Any]:
    shape = (*packed.shape[:-1], packed.shape[-1] * 8 // BITS[dtype])
    bits = np.unpackbits(packed, -1, bitorder="little").reshape(*shape, BITS[dtype])
    return np.packbits(bits, -1, "little").reshape(shape).view(numpy_type(dtype))


def pack_fp4(array: NDArray[Any]) -> NDArray[np.uint8]:
    """An array of `ml_dtypes.float4_e2m1fn` as the device holds it: two to a byte, the first in the low bits."""
    if array.dtype.name != "float4_e2m1fn":
        raise ArgumentError(f"pack_fp4 takes an array of ml_dtypes.float4_e2m1fn, not {array.dtype.name}.")
    return pack(array)


def pack_fp6(array: NDArray[Any]) -> NDArray[np.uint8]:
    """An array of one of the 6-bit floats of `ml_dtypes` as the device holds it: four to three bytes."""
    if BITS.get(array.dtype.name) != 6:
        raise ArgumentError(f"pack_fp6 takes ml_dtypes.float6_e2m3fn or float6_e3m2fn, not {array.dtype.name}.")
    return pack(array)


class Pending:
    """The launches that may still be using an allocation: the last to write it, and each stream's last to read it."""

    def __init__(self) -> None:
        self._write: list[Event] = []
        self._reads: dict[int, Event] = {}

    def before(self, stream: int, writes: bool) -> list[Event]:
        """The events that a use on `stream` must wait for.

        They include the last read under the same handle, which may have been another stream's: handles are reused.
        """
        return [*self._write, *(event for s, event in [*self._reads.items()] if writes or s == stream)]

    def add(self, event: Event, stream: int, writes: bool) -> None:
        if writes:
            self._write, self._reads = [event], {}
        else:
            self._reads[stream] = event

    def wait(self, writes: bool) -> None:
        """Block until the host may read the allocation, or write it."""
        for event in self.before(0, writes):
            event.synchronize()


class DeviceArray:
    """A contiguous array in device memory, with its shape in elements.

    Its methods wait for the kernels that use it, on whichever stream, and return when their own work is done.
    """

    def __init__(self, shape: tuple[int, ...], dtype: str, device: int | None = None) -> None:
        self.shape, self.dtype = tuple(shape), dtype
        if is_packed(dtype):
            packed_shape(self.shape, self.dtype)  # refuses an odd extent
        self.device = driver.current_device().ordinal if device is None else device
        self.nbytes = byte_count(math.prod(shape), dtype)
        self.pointer = int(self._call("cuMemAlloc", max(self.nbytes, 1)))
        self._owner: object = None
        self.pending = Pending()
        weakref.finalize(self, _free, self.device, self.pointer, self.pending).atexit = False

    @classmethod
    def of(cls, array: NDArray[Any], device: int | None = None) -> "DeviceArray":
        result = cls(array.shape, array.dtype.name, device)
        host = pack(array) if is_packed(result.dtype) else np.asarray(array, array.dtype.newbyteorder("="), order="C")
        if result.nbytes:
            result._call("cuMemcpyHtoD", result.pointer, host.ctypes.data, result.nbytes)
            result._call("cuStreamSynchronize", 0)
        return result

    @classmethod
    def repeating(cls, pool: NDArray[Any], shape: tuple[int, ...]) -> "DeviceArray":
        """As `of(numpy.resize(pool, shape))`, but only the one-dimensional `pool` is uploaded."""
        result = cls(shape, pool.dtype.name)
        period = cls.of(np.tile(pool, packed_group(result.dtype)) if is_packed(result.dtype) else pool)
        filled, source, available = 0, period.pointer, period.nbytes
        while count := min(available, result.nbytes - filled):  # each copy after the first doubles what is there
            result._call("cuMemcpyDtoD", result.pointer + filled, source, count)
            filled = available = filled + count
            source = result.pointer
        result._call("cuStreamSynchronize", 0)
        return result

    def _call(self, function: str, *arguments: Any) -> Any:
        with driver.using(self.device):
            return driver.call(function, *arguments)

    def copy(self) -> "DeviceArray":
        result = DeviceArray(self.shape, self.dtype, self.device)
        self.pending.wait(writes=False)
        self._call("cuMemcpyDtoD", result.pointer, self.pointer, self.nbytes)
        self._call("cuStreamSynchronize", 0)
        return result

    def flat(self) -> "DeviceArray":
        return self._view((math.prod(self.shape),), self.dtype)

    def as_stored(self) -> "DeviceArray":
        """A uint8 view if the elements are packed; otherwise the array itself."""
        return self._view(packed_shape(self.shape, self.dtype), "uint8") if is_packed(self.dtype) else self

    def _view(self, shape: tuple[int, ...], dtype: str) -> "DeviceArray":
        view = DeviceArray.__new__(DeviceArray)
        view.__dict__.update(self.__dict__, shape=shape, dtype=dtype, _owner=self)
        return view

    def fill(self, byte: int) -> None:
        self.pending.wait(writes=True)
        self._call("cuMemsetD8", self.pointer, byte, self.nbytes)
        self._call("cuStreamSynchronize", 0)

    def poison(self) -> None:
        """Set every bit, which makes each float a NaN."""
        self.fill(0xFF)

    def numpy(self, box: tuple[range, ...] | None = None) -> NDArray[Any]:
        """A copy on the host, of all elements or of a box of them."""
        box = tuple(map(range, self.shape)) if box is None else box
        if is_packed(self.dtype):
            rows = unpack((stored := self.as_stored()).numpy((*box[:-1], range(stored.shape[-1]))), self.dtype)
            return rows[..., box[-1].start : box[-1].stop]
        self.pending.wait(writes=False)
        result, strides = np.empty([len(span) for span in box], numpy_type(self.dtype)), dense_strides(self.shape)
        partial = [d for d, span in enumerate(box) if len(span) < self.shape[d]]
        outer = partial[-1] if partial else 0  # the dimensions from here on are contiguous
        for index in itertools.product(*(range(len(span)) for span in box[:outer])) if result.size else ():
            corner = [span.start + i for span, i in zip(box, (*index, *[0] * len(box)), strict=False)]
            run = result[(*index, ...)]  # type: ignore[arg-type]
            offset = sum(i * stride for i, stride in zip(corner, strides, strict=True))
            self._call("cuMemcpyDtoH", run.ctypes.data, self.pointer + offset * result.itemsize, run.nbytes)
        return result

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        self.pending.wait(writes=True)  # here, since not every consumer heeds "stream"
        stored = self.as_stored()
        return {
            "shape": stored.shape,
            "typestr": numpy_type(stored.dtype).str,
            "data": (self.pointer, False),
            "stream": LEGACY_STREAM,
            "version": 3,
        }


def _free(device: int, pointer: int, pending: Pending) -> None:
    with suppress(DeviceError), driver.using(device):  # fails, harmlessly, once a kernel has crashed the context
        pending.wait(writes=True)
        driver.call("cuMemFree", pointer)
