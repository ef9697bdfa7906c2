"""Making one call through exported C on the mock driver, and through the Python runtime on the recording one."""

import base64
import ctypes
import json
import re
import struct
import warnings
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

import tilesched as ts
from tests.runtime.c_export.compiling import C, run
from tests.support.recording_driver import OK, Map, Recording
from tilesched.ir.dtypes import is_packed
from tilesched.runtime import arrays, driver
from tilesched.runtime.memory import dense_strides, packed_shape
from tilesched.runtime.plan import TensorMap

STREAM, WORKSPACE = 0x57, 0x7000 << 32
_FIELD_TYPES = {"int64_t ": ctypes.c_int64, "float ": ctypes.c_float, "double ": ctypes.c_double}


class At(NamedTuple):
    """Where a tensor lies. By default each has 2^36 bytes to itself, and is contiguous."""

    offset: int = 0
    strides: tuple | None = None
    within: str | None = None
    """The tensor whose memory the offset is in."""


class Outcome(NamedTuple):
    launches: list
    workspace_bytes: int
    unmet: str | None


class Refused(Exception):
    """Its text starts with the status."""


class Array:
    def __init__(self, view):
        self.view, self.shape = view, view.shape


def views_of(signature, arguments):
    """By tensor. `arguments` has the variables' values, and an `At`, or None for NULL, for some tensors."""
    values = {variable: arguments[variable.name] for variable in signature.variables}
    tensors, views = (*signature.inputs, *signature.outputs), {}
    starts = {tensor.name: n + 1 << 36 for n, tensor in enumerate(tensors)}
    for tensor in tensors:
        name, shape, dtype = (
            dict(signature.updates).get(tensor.name, tensor.name),
            tensor.shape_at(values),
            tensor.dtype,
        )
        shape, dtype = (packed_shape(shape, dtype), "uint8") if is_packed(dtype) else (shape, dtype)
        at = arguments.get(name, At())
        views[tensor.name] = at and arrays.View(
            starts[at.within or name] + at.offset, shape, at.strides or dense_strides(shape), dtype
        )
    return views


def codes_of(bundle):
    """Each distinct image and symbol, with the sizes of its parameters."""
    codes = {}
    for launch in (x for e in bundle.entries for variant in bundle.kernel(e).plan.variants for x in variant.launches):
        sizes = (
            128 if isinstance(p, TensorMap) else np.dtype(p.dtype if p else "i4").itemsize for p in launch.parameters
        )
        sizes = bytes(sizes)
        for image in (base64.b64decode(launch.cubin), launch.ptx.encode() + b"\0"):
            codes.setdefault((image, launch.symbol.encode()), (launch, sizes))
    return codes


class Exported:
    """A bundle as C, linked with the mock driver. It knows the interface only from the header's text."""

    def __init__(self, folder, mock, bundle):
        ts.export_c(bundle.path, folder / "lib.c")
        checks = "-fsanitize=undefined", "-fsanitize-undefined-trap-on-error"
        run(*C, *checks, "-shared", "-fPIC", "-Wl,-Bsymbolic,-z,defs", "lib.c", mock, "-lm", "-o", "lib.so", cwd=folder)
        self.folder, self.bundle, self.header = folder, bundle, (folder / "lib.h").read_text()
        self.c = c = ctypes.CDLL(str(folder / "lib.so"))
        c.lib_last_error.restype = c.mock_take.restype = ctypes.c_char_p
        self.statuses = {int(n): name for name, n in re.findall(r"LIB_STATUS_(\w+) = (\d+)", self.header)}
        structs = re.findall(r"typedef struct lib_(\w+)_args \{\n(.*?)\n\}", self.header, re.S)
        self.structs = dict(zip(bundle, structs, strict=True))
        self.codes = codes_of(bundle)
        for (image, symbol), (_, sizes) in self.codes.items():
            c.mock_know(image, ctypes.c_size_t(len(image)), symbol, sizes)

    def check(self, status):
        if status:
            raise Refused(f"{self.statuses[status]} {self.c.lib_last_error().decode(errors='replace')}")

    def variable(self, name):
        return ctypes.c_int.in_dll(self.c, name)

    @contextmanager
    def loaded(self, capability=90, function="lib_load_available"):
        self.c.mock_set_context(ctypes.c_long(capability))
        self.check(getattr(self.c, function)(ctypes.byref(module := ctypes.c_void_p())))
        yield module
        self.check(self.c.lib_unload(module))

    def args(self, name, arguments, views=None):
        signature = self.bundle.every_target(name)[0].plan.signature
        views = views or views_of(signature, arguments)
        views = [view for tensor, view in views.items() if tensor not in dict(signature.updates)]
        strides = [x and x.strides != dense_strides(x.shape) and (ctypes.c_int64 * 8)(*x.strides) for x in views]
        values = [x.pointer if x else None for x in views] + [arguments[v.name] for v in signature.variables]
        values += [ctypes.addressof(x) if x else None for x in strides]
        declared = re.findall(r"^    ([\w ]+ \*?)(\w+);", self.structs[name][1], re.M)
        fields = [(field, _FIELD_TYPES.get(kind, ctypes.c_void_p)) for kind, field in declared]
        assert len(fields) == len(values)
        return type("Args", (ctypes.Structure,), {"_fields_": fields, "strides": strides})(*values)

    def query(self, module, name, args):
        info = (ctypes.c_size_t * 2)()
        self.check(getattr(self.c, f"lib_{self.structs[name][0]}_query")(module, ctypes.byref(args), info))
        return info[0], ctypes.string_at(info[1]).decode() if info[1] else None

    def launch(self, module, name, args, workspace=WORKSPACE, size=2**40, stream=STREAM):
        rest = map(ctypes.c_size_t, (workspace, size, stream))
        self.check(getattr(self.c, f"lib_{self.structs[name][0]}_launch")(module, ctypes.byref(args), *rest))

    def take(self):
        return [json.loads(line) for line in self.c.mock_take().splitlines()]

    def call(self, module, name, arguments):
        size, unmet = self.query(module, name, args := self.args(name, arguments))
        self.launch(module, name, args, WORKSPACE if size else 0, size)
        return Outcome(self.take(), size, unmet)


class _Library(arrays.Library):
    """Arrays that are only addresses."""

    has_streams, workspace_bytes = True, 0

    def device(self, array):
        return 0

    def view(self, array, stream, keep):
        return array.view

    def stream(self, device):
        return STREAM

    @contextmanager
    def workspace(self, size, device, stream):
        self.workspace_bytes = size
        yield WORKSPACE


class Reference(Recording):
    """The Python runtime, on a recording driver that behaves and reports as the mock does."""

    def __init__(self, monkeypatch, exported):
        super().__init__(monkeypatch)
        self.path, self.codes, self.bundles = exported.bundle.path, exported.codes, {}
        self.library, self.version, self.records = _Library(), "13.99", []
        self.cuModuleGetFunction = lambda image, symbol: (0, ((image, symbol), {}))
        self.cuFuncSetAttribute = lambda function, attribute, value: function[1].update({int(attribute): value}) or OK
        self.cuOccupancyMaxActiveBlocksPerMultiprocessor = lambda _, threads, size: (0, 1 + (threads // 32 + size) % 3)
        self.cuOccupancyMaxActiveClusters = lambda _, config: (0, 132 // config.attrs[1].value.clusterDim.x)
        monkeypatch.setitem(arrays._BY_MODULE, __name__.partition(".")[0], self.library)
        monkeypatch.setattr(driver, "has_gpu", lambda: True)
        monkeypatch.setattr(driver, "version", lambda: self.version)
        monkeypatch.setattr(driver, "current_device", lambda: driver.device(0))

    def _encoded(self, recipe, corners=b""):
        data = bytearray(recipe.pack())
        data[85 // 8] |= 1 << 85 % 8
        data[101 : 101 + len(corners)] = corners
        ctypes.memmove((encoded := self.CUtensorMap()).getPtr(), bytes(data), len(data))
        return 0, encoded

    def cuTensorMapEncodeTiled(self, element, rank, address, extents, strides, box, steps, *modes):
        return self._encoded(Map(address, extents, strides, box, steps, element, *modes))

    def cuTensorMapEncodeIm2col(self, element, rank, address, extents, strides, lower, upper, *rest):
        channels, pixels, steps, *modes = rest
        corners = struct.pack("<B6h", 1, *[*lower, 0, 0][:3], *[*upper, 0, 0][:3])
        return self._encoded(Map(address, extents, strides, (channels, pixels), steps, element, *modes), corners)

    def cuLaunchKernelEx(self, config, function, parameters, extra):
        code, attributes = function
        super().cuLaunchKernelEx(config, self.codes[code][0], parameters, extra)
        given = [(int(x.id), x.value.clusterDim) for x in config.attrs]
        record = {
            "code": list(self.codes).index(code),
            "grid": [config.gridDimX, config.gridDimY, config.gridDimZ],
            "block": [config.blockDimX, config.blockDimY, config.blockDimZ],
            "shared": config.sharedMemBytes,
            "stream": int(config.hStream),
            "set": sorted([attribute, value] for attribute, value in attributes.items() if value),
            "attributes": [[number, words.x, words.y, words.z] for number, words in given],
            "parameters": [data.hex() for data in self.launched[-1].arguments],
        }
        self.records.append(record)
        return OK

    def call(self, capability, name, arguments):
        self.capability, self.records, self.library.workspace_bytes = divmod(capability, 10), [], 0
        if capability not in self.bundles:
            self.bundles[capability] = ts.load(self.path)
        signature = (kernel := self.bundles[capability][name]).plan.signature
        given = [view and Array(view) for view in views_of(signature, arguments).values()]
        count, variables = len(signature.inputs), {v.name: arguments[v.name] for v in signature.variables}
        with warnings.catch_warnings(record=True, action="always") as caught:
            kernel(*given[:count], out=given[count:], stream=STREAM, **variables)
        unmet = str(caught[0].message).partition("runs only where ")[2][:-1] if caught else None
        size = self.library.workspace_bytes
        return Outcome(self.records, 0 if size == 1 else size, unmet)  # for no bytes, it allocates one
