"""The callers' arrays: where their elements are, which stream is current, and how to make one like them."""

import sys
from typing import Any, NamedTuple

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import is_packed, numpy_type
from tilesched.runtime import dlpack, driver
from tilesched.runtime.memory import DeviceArray, dense_strides

_LEGACY_STREAM = 1  # what DLPack calls the default stream


class View(NamedTuple):
    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str


class Library:
    """Any arrays that speak DLPack; subclasses know their own library's streams and allocator."""

    waits = False
    """The library cannot be told of work on our stream, so a call must finish before it returns."""
    copies = False
    """`copy` works, on its current stream."""

    def device(self, array: Any) -> int | None:
        """None for an array that is not on a GPU."""
        if isinstance(array, DeviceArray):
            return array.device
        kind, ordinal = array.__dlpack_device__()
        return int(ordinal) if kind in dlpack.CUDA_DEVICES else None

    def view(self, array: Any, stream: int, keep: list[Any]) -> View:
        if isinstance(array, DeviceArray):
            shape = array.as_stored().shape
            return View(array.pointer, shape, dense_strides(shape), array.dtype + "_x2" * is_packed(array.dtype))
        keep.append(array.__dlpack__(stream=stream or _LEGACY_STREAM))
        pointer, shape, strides, dtype = dlpack.read(keep[-1])
        return View(pointer, shape, dense_strides(shape) if strides is None else strides, dtype)

    def stream(self, device: int) -> int:
        return 0

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        return DeviceArray(shape, dtype, device)

    def copy(self, source: Any, into: Any) -> None:
        into[...] = source


class _Torch(Library):
    copies = True

    def device(self, array: Any) -> int | None:
        return array.get_device() if array.is_cuda else None

    def view(self, array: Any, stream: int, keep: list[Any]) -> View:
        if array.layout is not sys.modules["torch"].strided or array.is_nested or array.is_neg():
            raise ArgumentError(
                "A PyTorch tensor must be dense and hold its own values. "
                "Call to_dense(), to_padded_tensor() or resolve_neg()."
            )
        return View(array.data_ptr(), tuple(array.shape), array.stride(), str(array.dtype).removeprefix("torch."))

    def copy(self, source: Any, into: Any) -> None:
        into.detach().copy_(source.detach())

    def stream(self, device: int) -> int:
        return int(sys.modules["torch"]._C._cuda_getCurrentRawStream(device))

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        torch = sys.modules["torch"]
        if stream == self.stream(device):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)
        # The allocator reuses memory in the order of the stream that it was taken on.
        with torch.cuda.stream(
            torch.cuda.ExternalStream(stream, device) if stream else torch.cuda.default_stream(device)
        ):
            return torch.empty(shape, dtype=getattr(torch, dtype), device=device)


class _CuPy(Library):
    copies = True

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
    waits = True

    def device(self, array: Any) -> int | None:
        if isinstance(array, sys.modules["jax"].core.Tracer):
            raise ArgumentError("A kernel cannot be called inside jax.jit or another JAX transformation.")
        return super().device(array)

    def empty(self, shape: tuple[int, ...], dtype: str, device: int, stream: int, like: Any) -> Any:
        return sys.modules["jax"].numpy.empty(shape, dtype, device=like.device)


_OTHER, JAX = Library(), _Jax()
_BY_MODULE = {"torch": _Torch(), "cupy": _CuPy(), "jax": JAX, "jaxlib": JAX}


def library_of(array: Any, name: str) -> Library:
    for cls in type(array).__mro__:
        library = _BY_MODULE.get(cls.__module__.partition(".")[0])
        if library and (hasattr(cls, "shape") or hasattr(array, "shape")):  # reading a nested tensor's would raise
            return library
    if isinstance(array, DeviceArray) or hasattr(array, "__dlpack__"):
        return _OTHER
    raise ArgumentError(f"{name} must be a PyTorch, CuPy, JAX or NumPy array, not {type(array).__name__}.")


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    handle = getattr(stream, "cuda_stream", getattr(stream, "ptr", stream))
    if isinstance(handle, int | driver.api().CUstream):
        return int(handle)
    raise ArgumentError(f"stream must be a PyTorch or CuPy stream, or a handle, not {type(stream).__name__}.")
