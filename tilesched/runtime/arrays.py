"""Adapters for PyTorch, CuPy, JAX and DLPack arrays: their memory, current stream and allocator."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import is_packed, numpy_type
from tilesched.runtime import dlpack, driver
from tilesched.runtime.memory import DeviceArray, dense_strides, packed_shape
from tilesched.runtime.streams import LEGACY_STREAM


class View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Library:
    """The adapter for any DLPack array. Subclasses add their library's streams and allocator."""

    waits = False
    """The library cannot be told of work on our stream, so a call must finish before it returns."""
    has_streams = False
    """The library has a current stream, which `copy` uses, and a stream-ordered allocator."""
    pairs: str | None = None
    """The dtype of its arrays of packed 4-bit floats, unless it packs them itself."""

    def check(self, array: Any, name: str) -> None:
        """Refuse an array whose values are not the bytes at its address."""

    def device(self, array: Any) -> int | None:
        """The ordinal of the array's GPU, or None if it is not on one."""
        if isinstance(array, DeviceArray):
            return array.device
        kind, ordinal = array.__dlpack_device__()
        return int(ordinal) if kind in dlpack.CUDA_DEVICES else None

    def view(self, array: Any, stream: int, keep: list[Any]) -> View:
        if isinstance(array, DeviceArray):
            shape = array.as_stored().shape
            dtype = "uint8" if is_packed(array.dtype) else array.dtype
            return View(array.pointer, shape, dense_strides(shape), dtype)
        keep.append(array.__dlpack__(stream=stream or LEGACY_STREAM))
        pointer, shape, strides, dtype = dlpack.read(keep[-1])
        return View(pointer, shape, dense_strides(shape) if strides is None else strides, dtype)

    def stream(self, device: int) -> int:
        return 0

    def stored(self, shape: tuple[int, ...], dtype: str) -> tuple[tuple[int, ...], str]:
        """The shape and dtype of the library's array for a tensor."""
        return (packed_shape(shape, dtype), self.pairs) if is_packed(dtype) and self.pairs else (shape, dtype)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        return DeviceArray(shape, dtype, device)

    @contextmanager
    def workspace(self, size: int, device: int, stream: int) -> Iterator[int]:
        """Allocate `size` bytes on `stream`, from the library's pool if it has one: that may hold all free memory."""
        if self.has_streams:
            array = self.empty((size,), "uint8", device, stream, None)
            yield self.view(array, stream, []).pointer
            return
        pointer = int(driver.call("cuMemAllocAsync", size, stream))
        try:
            yield pointer
        finally:
            driver.api().cuMemFreeAsync(pointer, stream)

    def copy(self, source: Any, into: Any) -> None:
        into[...] = source

    def lend(self, array: Any, stream: Any) -> list[Any]:
        """The objects to keep alive while `stream`, which is not the current one, uses `array`."""
        return [array]


class _Torch(Library):
    has_streams, pairs = True, "float4_e2m1fn_x2"

    def check(self, array: Any, name: str) -> None:
        torch, kind = sys.modules["torch"], type(array).__name__
        if not isinstance(array, torch.Tensor):
            raise ArgumentError(f"{name} must be a tensor, not {kind}.")
        if array.layout is not torch.strided or array.is_nested or array.is_neg():
            raise ArgumentError(
                f"{name} must be dense and hold its own values. Call to_dense(), to_padded_tensor() or resolve_neg()."
            )
        if not _has_memory(array):
            raise ArgumentError(
                f"{name} is a {kind} with no memory of its own: a wrapper, or a fake, meta or freed tensor. "
                "Give the plain tensor that holds its values, such as a DTensor's to_local()."
            )

    def device(self, array: Any) -> int | None:
        return array.get_device() if array.is_cuda else None

    def view(self, array: Any, stream: int, keep: list[Any]) -> View:
        return View(array.data_ptr(), tuple(array.shape), array.stride(), str(array.dtype).removeprefix("torch."))

    def copy(self, source: Any, into: Any) -> None:
        into.detach().copy_(source.detach())

    def lend(self, array: Any, stream: Any) -> list[Any]:
        storage = array.untyped_storage()
        # record_stream does nothing for another library's memory, and needs a stream that is never destroyed.
        if storage.resizable() and type(stream) is sys.modules["torch"].cuda.Stream:
            array.record_stream(stream)
            return []
        return [storage]

    def stream(self, device: int) -> int:
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        torch = sys.modules["torch"]
        if stream == self.stream(device):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        # PyTorch's allocator reuses memory in the order of the stream that it was allocated on.
        with torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        ):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


def _has_memory(tensor: Any) -> bool:
    """Whether a PyTorch tensor's elements lie in a storage of its own."""
    try:
        if type(tensor) is not sys.modules["torch"].Tensor:
            storage = tensor.untyped_storage()
            if storage.device.type == "meta" or not (storage.data_ptr() or storage.nbytes() == 0):
                return False
        return bool(tensor.data_ptr() > tensor.storage_offset() * tensor.itemsize or not tensor.numel())
    except RuntimeError:  # how PyTorch says that there is no storage, or only a wrapper's stand-in for one
        return False


class _CuPy(Library):
    has_streams, pairs = True, "uint8"

    def device(self, array: Any) -> int | None:
        return int(array.device.id)

    def view(self, array: Any, stream: int, keep: list[Any]) -> View:
        if any(stride % array.itemsize for stride in array.strides):
            raise ArgumentError("A CuPy array's strides must be whole elements. Call cupy.ascontiguousarray.")
        return View(
            array.data.ptr, array.shape, tuple(stride // array.itemsize for stride in array.strides), array.dtype.name
        )

    def stream(self, device: int) -> int:
        return int(sys.modules["cupy"].cuda.get_current_stream(device).ptr)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        cupy = sys.modules["cupy"]
        with cupy.cuda.Device(device):
            if stream == self.stream(device):
                return cupy.empty(shape, numpy_type(dtype))
            with cupy.cuda.ExternalStream(stream):
                return cupy.empty(shape, numpy_type(dtype))


class _Jax(Library):
    waits, pairs = True, "uint8"

    def device(self, array: Any) -> int | None:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError(
                "A kernel cannot be called directly inside jax.jit or another JAX transformation. "
                "Call tilesched.jax.custom_call(kernel) in its place."
            )
        return super().device(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        return sys.modules["jax"].numpy.empty(shape, dtype, device=like.device)


OTHER, JAX = Library(), _Jax()
_BY_MODULE = {"torch": _Torch(), "cupy": _CuPy(), "jax": JAX, "jaxlib": JAX}


def library_of(array: Any, name: str) -> Library:
    for cls in type(array).__mro__:
        library = _BY_MODULE.get(cls.__module__.partition(".")[0])
        if library and (hasattr(cls, "shape") or hasattr(array, "shape")):  # reading a nested tensor's would raise
            library.check(array, name)
            return library
    if isinstance(array, DeviceArray) or hasattr(array, "__dlpack__"):
        return OTHER
    raise ArgumentError(f"{name} must be a PyTorch, CuPy, JAX or NumPy array, not {type(array).__name__}.")


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, int | driver.api().CUstream):
        return int(handle)
    raise ArgumentError(f"stream must be a PyTorch or CuPy stream, or a handle, not {type(stream).__name__}.")
