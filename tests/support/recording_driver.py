"""A driver that records launches, with host memory for the GPU's. Its types are those of the real bindings."""

import base64
import ctypes
import struct
import threading
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np
import pytest

import tilesched as ts
from tilesched.ir.dtypes import numpy_type, size_of
from tilesched.ir.expr import call, wrap
from tilesched.runtime import arrays, driver, fast_path
from tilesched.runtime import launch as launching
from tilesched.runtime.plan import Launch, Plan, TensorMap, Variant, stride_of

SMS, CONTEXT, OK = 132, 7, (0,)
_MAP = struct.Struct("<Q5Q4Q5H5B6B27x")  # 128 bytes, as a real one has


class Map(NamedTuple):
    """The arguments of `cuTensorMapEncodeTiled`."""

    address: int
    extents: tuple
    strides: tuple
    box: tuple
    steps: tuple
    element: int
    interleave: int
    swizzle: int
    promotion: int
    fill: int

    def pack(self):
        lists = zip(self[1:5], (5, 4, 5, 5), strict=True)
        padded = [int(x) for values, room in lists for x in [*values, 0, 0, 0, 0, 0][:room]]
        return _MAP.pack(self.address, *padded, len(self.extents), *map(int, self[5:]))

    @staticmethod
    def unpack(data):
        x = _MAP.unpack(data)
        rank = x[20]
        return Map(x[0], x[1:6][:rank], x[6:10][: rank - 1], x[10:15][:rank], x[15:20][:rank], *x[21:])

    def array(self, dtype):
        shape, strides = self.extents[::-1], (*self.strides[::-1], size_of(dtype))
        size = size_of(dtype) + sum((extent - 1) * stride for extent, stride in zip(shape, strides, strict=True))
        return np.ndarray(shape, numpy_type(dtype), (ctypes.c_char * size).from_address(self.address), 0, strides)


class Launched(NamedTuple):
    symbol: str
    blocks: int
    threads: int
    shared_bytes: int
    stream: int
    arguments: list


class _Contexts(threading.local):
    def __init__(self):
        self.stack = []


class Recording:
    """It must `know` a kernel to tell the sizes of its arguments. `effects` are what launches do, by symbol."""

    def __init__(self, monkeypatch):
        bindings = pytest.importorskip("cuda.bindings.driver")
        vars(self).update((name, x) for name, x in vars(bindings).items() if isinstance(x, type))
        self.launched, self.effects, self.stream, self._launches, self._memory = [], {}, 0, {}, []
        self.capability, self._contexts = (9, 0), _Contexts()
        self._contexts.stack = [CONTEXT]
        self.cuFuncSetAttribute = self.cuMemFreeAsync = self.cuStreamSynchronize = lambda *_: OK
        self.cuCtxGetCurrent = lambda: (0, (0, *self._contexts.stack)[-1])
        self.cuCtxPushCurrent = lambda context: self._contexts.stack.append(context) or OK
        self.cuCtxPopCurrent = lambda: (0, self._contexts.stack.pop())
        self.cuModuleLoadData = lambda image: (0, image)
        self.cuModuleGetFunction = lambda image, symbol: (0, self._launches[image, symbol.decode()])
        self.cuOccupancyMaxActiveBlocksPerMultiprocessor = lambda *_: (0, 1)
        self.cuOccupancyMaxActiveClusters = lambda launch, _: (0, SMS // launch.cluster)
        monkeypatch.setattr(driver, "api", lambda: self)
        monkeypatch.setattr(driver, "primary_context", lambda _: CONTEXT)
        monkeypatch.setattr(driver, "device", lambda n: driver.Device(n, "stand-in", self.capability, SMS, 0, 0))

    def __getattribute__(self, name):
        """As in the real driver, most functions fail on a thread that has no context."""
        function = object.__getattribute__(self, name)
        if not name.startswith("cu") or name.startswith(("cuCtx", "cuuint")):
            return function
        return lambda *args: function(*args) if self._contexts.stack else (self.CUresult.CUDA_ERROR_INVALID_CONTEXT,)

    def know(self, kernel):
        for launch in (launch for variant in kernel.plan.variants for launch in variant.launches):
            self._launches[base64.b64decode(launch.cubin), launch.symbol] = launch
        return kernel

    def interpreting(self, operator):
        """A `Kernel` that needs no compiler. Its launch interprets `operator` on what its tensor maps describe."""
        tensors, maps, guards = (*operator.signature.inputs, *operator.signature.outputs), [], []
        for t in tensors:
            *outer, last = (stride_of(t.name, d) for d in range(len(t.shape)))
            strides = tuple(stride * size_of(t.dtype) for stride in outer)
            maps.append(TensorMap(t.name, size_of(t.dtype), t.shape, strides, (1,) * len(t.shape), 0))
            guards.append((call("eq", last, one := wrap(1, last)), f"the rows of {t.name} are dense"))
        symbol = f"interpreted{len(self.effects)}"
        launch = Launch(
            symbol, 1, 1, 0, one, False, tuple(maps), (), 0, 0, "", "", base64.b64encode(symbol.encode()).decode()
        )

        def effect(arguments):
            *inputs, output = (Map.unpack(x).array(t.dtype) for x, t in zip(arguments, tensors, strict=True))
            output[...] = ts.interpret(operator, *inputs)

        self.effects[symbol] = effect
        variant = Variant(tuple(guards), (), (launch,), ())
        return self.know(ts.Kernel(Plan(operator.name, "sm_90a", (9, 0), operator.signature, (variant,))))

    def take_torch(self, monkeypatch, torch):
        """PyTorch's tensors on the CPU pass for ones on GPU 0. `allocated` is the fast path's last allocation."""
        guards = torch._C._dynamo.guards

        def empty(*description):
            tensor = guards._empty_strided_cpu(*description)
            self.allocated = range(tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes)
            return tensor

        shortcuts = SimpleNamespace(TensorGuards=guards.TensorGuards, _empty_strided_cuda=empty)
        monkeypatch.setattr(fast_path, "_shortcut", lambda _, name: getattr(shortcuts, name))
        monkeypatch.setattr(launching, "_ALIGNMENT", 64)  # that of PyTorch's allocator for the CPU
        monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 0, raising=False)
        monkeypatch.setattr(torch._C, "_cuda_getCurrentRawStream", lambda _: self.stream, raising=False)
        monkeypatch.setattr(arrays._Torch, "device", lambda *_: 0)
        monkeypatch.setattr(
            arrays._Torch, "empty", lambda _, shape, dtype, *where: torch.empty(shape, dtype=getattr(torch, dtype))
        )

    def cuMemAllocAsync(self, size, stream):
        self._memory.append(memory := np.empty(size + 256, "uint8"))
        return 0, memory.ctypes.data + -memory.ctypes.data % 256

    def cuTensorMapEncodeTiled(self, element, rank, address, extents, strides, box, steps, *modes):
        assert rank == len(extents) == len(box) == len(steps) and len(strides) == max(rank - 1, 1)
        assert all(type(x) is self.cuuint64_t for x in extents + strides)
        assert all(type(x) is self.cuuint32_t for x in box + steps)
        encoded = self.CUtensorMap()
        ctypes.memmove(encoded.getPtr(), Map(address, extents, strides, box, steps, element, *modes).pack(), _MAP.size)
        return 0, encoded

    def cuTensorMapReplaceAddress(self, encoded, address):
        ctypes.c_uint64.from_address(encoded.getPtr()).value = address
        return OK

    def cuLaunchKernelEx(self, config, launch, parameters, extra):
        arguments = []
        pointers = (ctypes.c_uint64 * len(launch.parameters)).from_address(parameters)
        for parameter, pointer in zip(launch.parameters, pointers, strict=True):
            is_map = isinstance(parameter, TensorMap)
            size = _MAP.size if is_map else np.dtype(parameter.dtype if parameter else "int32").itemsize
            assert pointer % size == 0
            arguments.append(ctypes.string_at(pointer, size))
        grid = config.gridDimX, config.blockDimX, config.sharedMemBytes, int(config.hStream)
        self.launched.append(Launched(launch.symbol, *grid, arguments))
        if effect := self.effects.get(launch.symbol):
            effect(arguments)
        return OK
