"""Load a launch's code, pack its arguments, and enqueue it."""

import base64
import ctypes
import threading
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np

from tilesched.errors import DeviceError
from tilesched.ir.signature import Signature, Values
from tilesched.runtime import driver
from tilesched.runtime.architecture import PORTABLE_CLUSTER, USUAL_SHARED_BYTES, Architecture
from tilesched.runtime.formulas import formulas
from tilesched.runtime.plan import Launch, Scalar, TensorMap, Variant, address_of

_SLOT = 128  # bytes: the size of a tensor map, and enough alignment for one
_ALIGNMENT = 128  # bytes; guards give the same answer for addresses that differ by a multiple of this
_REMEMBERED_GRIDS = 64
_MAP_TYPES = {1: "UINT8", 2: "UINT16", 4: "UINT32", 8: "UINT64"}  # a copy needs only the elements' size
_ALLOW_OVERSIZED = 3  # of CUsharedMemoryMode
_INTEGERS: dict[str, Any] = {"int32": ctypes.c_int32, "int64": ctypes.c_int64}

# On Blackwell and Rubin, bit 85 of a tensor map lets TMA touch 128 KiB from the tensor's address. The driver also sets
# it for some smaller tensors that are not dense, and TMA then faults on unmapped pages. NVIDIA's remedy is to clear it
# ("Known Issues" in the release notes of driver 595.71.05). CUTLASS and Triton do so up to CUDA 13.1, but later drivers
# have the fault too. A clear bit is always safe, so the driver's version plays no part here.
_WINDOW_MAJORS = (10, 11, 12)
_WINDOW_BYTES = 128 * 1024
_WINDOW_BYTE, _WINDOW_BIT = divmod(85, 8)

Writer = Callable[[int, Values], None]
"""Writes a kernel parameter's value at a host address."""


class Function:
    """A launch's code, loaded into the current context. `modules` are those already loaded there, by cubin."""

    def __init__(self, launch: Launch, device: driver.Device, target: Architecture, modules: dict[str, Any]) -> None:
        api, self.launch = driver.api(), launch
        self.configuration = lru_cache(_REMEMBERED_GRIDS)(self._configure)
        self.clusters = formulas([launch.clusters])
        self.has_window = device.capability[0] in _WINDOW_MAJORS
        self.writers = [(n, _writer(p, self.has_window)) for n, p in enumerate(launch.parameters) if p]
        self.counts = [n for n, parameter in enumerate(launch.parameters) if parameter is None]
        """The parameters that take the number of blocks."""
        self.addresses: dict[str, list[tuple[int, bool]]] = {}
        """For each tensor, the parameters that hold its address, and whether they are tensor maps."""
        for n, parameter in enumerate(launch.parameters):
            if isinstance(parameter, TensorMap):
                self.addresses.setdefault(parameter.tensor, []).append((n, True))
            elif parameter:
                for variable in filter(lambda v: v.kind == "address", parameter.value.variables):
                    assert parameter.value == variable
                    self.addresses.setdefault(variable.name, []).append((n, False))
        # Never unloaded: a CUDA graph may hold the launch for longer than anyone holds the kernel.
        if launch.cubin not in modules:
            is_native = target.loads_on(device.capability)
            image = base64.b64decode(launch.cubin) if is_native else launch.ptx.encode() + b"\0"
            modules[launch.cubin] = driver.call("cuModuleLoadData", image)
        self.handle = driver.call("cuModuleGetFunction", modules[launch.cubin], launch.symbol.encode())
        for name, value in _attributes(launch).items():
            attribute = getattr(api.CUfunction_attribute, f"CU_FUNC_ATTRIBUTE_{name}", None)
            if attribute is None:
                raise DeviceError(f"{launch.title} needs the attribute {name}. Install cuda-bindings 13.4 or later.")
            driver.call("cuFuncSetAttribute", self.handle, attribute, value)
        if launch.cluster > 1:
            self.resident = driver.call("cuOccupancyMaxActiveClusters", self.handle, self.configuration(1, 0))
        else:
            each = driver.call(
                "cuOccupancyMaxActiveBlocksPerMultiprocessor", self.handle, launch.threads, launch.shared_bytes
            )
            self.resident = each * device.sms

    def _configure(self, clusters: int, stream: int) -> Any:
        api, launch = driver.api(), self.launch
        config, ids = api.CUlaunchConfig(), api.CUlaunchAttributeID
        config.gridDimX, config.gridDimY, config.gridDimZ = clusters * launch.cluster, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
        config.sharedMemBytes, config.hStream = launch.shared_bytes, api.CUstream(stream)
        attributes = [api.CUlaunchAttribute()]
        attributes[0].id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
        attributes[0].value.programmaticStreamSerializationAllowed = int(launch.overlaps)
        if launch.cluster > 1:
            attributes.append(cluster := api.CUlaunchAttribute())
            cluster.id = ids.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
            cluster.value.clusterDim.x, cluster.value.clusterDim.y, cluster.value.clusterDim.z = launch.cluster, 1, 1
        config.attrs, config.numAttrs = attributes, len(attributes)
        return config


def _attributes(launch: Launch) -> dict[str, int]:
    large = {"NON_PORTABLE_CLUSTER_SIZE_ALLOWED": 1} if launch.cluster > PORTABLE_CLUSTER else {}
    if launch.shared_bytes > USUAL_SHARED_BYTES:
        return large | {"SHARED_MEMORY_MODE": _ALLOW_OVERSIZED}
    return large | {"MAX_DYNAMIC_SHARED_SIZE_BYTES": launch.shared_bytes}


class Prepared:
    """A function with the arguments of one call, ready to be launched any number of times."""

    def __init__(self, function: Function, values: Values, stream: int) -> None:
        launch, self.function = function.launch, function
        clusters = int(function.clusters(values)[0])
        self.clusters = min(clusters, max(function.resident, 1)) if launch.persistent else clusters
        self.config, self._launch = function.configuration(self.clusters, stream), driver.api().cuLaunchKernelEx
        count = len(launch.parameters) + 1
        self.storage = (ctypes.c_char * (count * _SLOT))()
        self.first = first = -(-ctypes.addressof(self.storage) // _SLOT) * _SLOT
        self.pointers = array("Q", range(first, first + count * _SLOT, _SLOT))
        self.address = self.pointers.buffer_info()[0]
        if self.clusters:
            for n, write in function.writers:
                write(first + n * _SLOT, values)
            for n in function.counts:
                ctypes.c_int32.from_address(first + n * _SLOT).value = self.clusters * launch.cluster

    def patchers(self, tensor: str) -> Iterator[Callable[[int], Any]]:
        """Functions that patch a new address of `tensor` into the arguments. Each returns a driver status or None."""
        api = driver.api()
        for n, is_map in self.function.addresses.get(tensor, ()):
            slot = self.first + n * _SLOT
            if is_map:
                yield partial(api.cuTensorMapReplaceAddress, api.CUtensorMap(_ptr=slot))
                if self.function.has_window and not _window_byte(slot).value >> _WINDOW_BIT & 1:
                    yield partial(_clear_window, _window_byte(slot))  # the driver does not promise to keep it clear
            else:
                yield partial(setattr, ctypes.c_uint64.from_address(slot), "value")

    def __call__(self) -> None:
        if self.clusters and (status := self._launch(self.config, self.function.handle, self.address, 0)[0]):
            raise launch_error(status)


class Launches:
    """The launches of one checked call, to be repeated at other addresses and on other streams.

    The addresses are those of the inputs, the outputs and, if there are workspaces, their one allocation.
    """

    def __init__(
        self, signature: Signature, variant: Variant, values: Values, functions: Sequence[Function], device: int
    ) -> None:
        self.device, self.lock = device, threading.Lock()
        with driver.using(device):  # encoding a tensor map needs a context, which a new thread lacks
            self._prepared = [p for function in functions if (p := Prepared(function, values, 0)).clusters]
        *offsets, size = formulas([*variant.arena.offsets, variant.arena.size])(values)
        self.workspace_bytes = max(size, 1) if offsets else 0
        tensors = (*signature.inputs, *signature.outputs)
        self.pointers: list[int] = [values[address_of(tensor.name)] for tensor in tensors]
        self._contents = [[(tensor, 0)] for tensor in tensors]
        """For each address, the tensors that lie there, with their offsets."""
        if offsets:  # `values` may hold the workspaces' addresses at another size
            self.pointers.append(_invalid(values[address_of(variant.workspaces[0].name)]))
            self._contents.append([*zip(variant.workspaces, offsets, strict=True)])
        self._patchers: dict[int, list[tuple[Callable[[int], Any], int]]] = {}
        self.stream: int | None = None
        self.calls: list[tuple[Any, Any, int]] = []

    def move(self, n: int, pointer: int) -> bool:
        """Patch in a new address. False if it is null, or aligned differently from the checked call's."""
        if not pointer or (pointer - self.pointers[n]) % _ALIGNMENT:
            return False
        if (patchers := self._patchers.get(n)) is None:
            patchers = self._patchers[n] = [
                (patch, offset)
                for tensor, offset in self._contents[n]
                for prepared in self._prepared
                for patch in prepared.patchers(tensor.name)
            ]
        self.pointers[n] = _invalid(pointer)  # until all are patched
        for patch, offset in patchers:
            if (status := patch(pointer + offset)) and status[0]:
                return False
        self.pointers[n] = pointer
        return True

    def use_stream(self, stream: int) -> None:
        self.calls = [
            (p.function.configuration(p.clusters, stream), p.function.handle, p.address) for p in self._prepared
        ]
        self.stream = stream

    def __call__(self, pointers: Sequence[int], stream: int) -> bool:
        """Launch, under any current context. False, with nothing launched, if an address cannot be patched in."""
        with driver.using(self.device), self.lock:  # a launch copies its arguments
            for n, pointer in enumerate(pointers):
                if pointer != self.pointers[n] and not self.move(n, pointer):
                    return False
            if stream != self.stream:
                self.use_stream(stream)
            for config, function, arguments in self.calls:
                if status := driver.api().cuLaunchKernelEx(config, function, arguments, 0)[0]:
                    raise launch_error(status)
        return True


def launch_error(status: Any) -> DeviceError:
    return DeviceError(f"cuLaunchKernelEx failed with {status.name}.")


def _invalid(pointer: int) -> int:
    """An address that no array has, aligned like `pointer`."""
    return pointer % _ALIGNMENT - _ALIGNMENT


def _window_byte(tensor_map: int) -> ctypes.c_uint8:
    return ctypes.c_uint8.from_address(tensor_map + _WINDOW_BYTE)


def _clear_window(byte: ctypes.c_uint8, _address: int = 0) -> None:
    byte.value &= ~(1 << _WINDOW_BIT)


def _writer(parameter: Scalar | TensorMap, has_window: bool) -> Writer:
    if isinstance(parameter, TensorMap):
        return _map_writer(parameter, has_window)
    value, integer = formulas([parameter.value]), _INTEGERS.get(parameter.dtype)

    def write(slot: int, values: Values) -> None:
        (number,) = value(values)
        if integer and 0 <= number < 2**31:  # NumPy is slower, but refuses what does not fit
            integer.from_address(slot).value = number
        else:
            ctypes.memmove(slot, data := np.array(number, parameter.dtype).tobytes(), len(data))

    return write


def _map_writer(recipe: TensorMap, has_window: bool) -> Writer:
    api, rank = driver.api(), len(recipe.extents)
    address, numbers = address_of(recipe.tensor), formulas([*reversed(recipe.extents), *reversed(recipe.strides)])
    kind = "FLOAT32" if recipe.floats else _MAP_TYPES[recipe.element]
    kind = f"16U{recipe.padded_bits}_ALIGN16B" if recipe.padded_bits else kind
    element = getattr(api.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{kind}")
    box: list[object] = [[api.cuuint32_t(extent) for extent in reversed(recipe.box)], [api.cuuint32_t(1)] * rank]
    if recipe.slides:
        lower, upper, steps = map(list, zip(*reversed(recipe.slides), strict=True))
        box = [lower, upper, *reversed(recipe.box), [api.cuuint32_t(step) for step in (1, *steps, 1)]]
    encoder = f"cuTensorMapEncode{'Im2col' if recipe.slides else 'Tiled'}"
    fixed = (
        *box,
        api.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE,
        getattr(api.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{f'{recipe.swizzle}B' if recipe.swizzle else 'NONE'}"),
        api.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B,
        api.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE,
    )

    @lru_cache(1)  # a new size leaves most tensor maps unchanged
    def encode(pointer: int, *sizes: int) -> bytes:
        wide = [api.cuuint64_t(int(size)) for size in sizes]
        extents, strides = wide[:rank], wide[rank:] or [api.cuuint64_t(0)]
        encoded = driver.call(encoder, element, rank, pointer, extents, strides, *fixed)
        if has_window:
            steps = zip(sizes[:rank], (recipe.element, *sizes[rank:]), strict=True)
            padding = sizes[0] * (8 - (recipe.padded_bits or 8)) // 8
            if recipe.element + sum((extent - 1) * stride for extent, stride in steps) - padding < _WINDOW_BYTES:
                _clear_window(_window_byte(encoded.getPtr()))
        return ctypes.string_at(encoded.getPtr(), _SLOT)

    def write(slot: int, values: Values) -> None:
        ctypes.memmove(slot, encode(values[address], *numbers(values)), _SLOT)

    return write
