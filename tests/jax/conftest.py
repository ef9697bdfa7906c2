"""JAX on a GPU, or on its CPU backend with the recording driver, whose launches then run the interpreter."""

import base64
import ctypes
import os
from dataclasses import replace

import numpy as np
import pytest

import tilesched as ts
from tests.support import build_quietly, by_rule
from tests.support.recording_driver import Recording
from tilesched.ir.dtypes import is_float, is_packed, numpy_type
from tilesched.ir.expr import Const
from tilesched.runtime.memory import pack, unpack
from tilesched.runtime.plan import Launch, Plan, Scalar, Variant, address_of

STREAM = 77


@pytest.fixture(scope="session")
def jax():
    """Imported here and not at collection, which every worker of every run would pay for."""
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    os.environ.setdefault("JAX_NUM_CPU_DEVICES", "2")
    os.environ.setdefault("XLA_FLAGS", "--xla_gpu_graph_min_graph_size=1")  # capture even a single call
    return pytest.importorskip("jax")


@pytest.fixture
def recording(jax, monkeypatch):
    """XLA's buffers on the CPU pass for ones on a GPU."""
    monkeypatch.setattr("tilesched.jax.callback.placement", lambda _, __, x: (x.__dlpack_device__()[1], STREAM))
    recording = Recording(monkeypatch)
    del recording.cuStreamSynchronize  # so that a wait, like an allocation, is an error
    recording.cuMemAllocAsync = None
    with jax.default_device(jax.devices("cpu")[0]):
        yield recording


@pytest.fixture(
    params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("gpu", "gpu with command buffers"))]
)
def backend(request, jax):
    if request.param == "cpu":
        return Interpreted(request.getfixturevalue("recording"), jax.devices("cpu"))
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")
    return Compiled(request.param != "gpu", jax.devices())


class Compiled:
    def __init__(self, command_buffer, devices):
        self.command_buffer, self.devices = command_buffer, devices

    def kernel(self, operator):
        return build_quietly(by_rule(operator))

    def call(self, operator):
        from tilesched.jax import custom_call

        return custom_call(self.kernel(operator), command_buffer=self.command_buffer)

    def vjp(self, operator, wrt=None):
        from tilesched.jax import custom_vjp

        return custom_vjp(*map(self.kernel, ts.vjp(operator, wrt)), wrt, command_buffer=self.command_buffer)


class Interpreted(Compiled):
    def __init__(self, recording, devices):
        super().__init__(False, devices)
        self.recording = recording

    def kernel(self, operator):
        """One launch interprets `operator` into workspaces, and a second copies those to the outputs."""
        signature = operator.signature
        read = [tensor for tensor in signature.inputs if operator.program.readers(tensor.name)]
        workspaces = [replace(tensor, name=f"{tensor.name}_staged") for tensor in signature.outputs]

        def compute(memory, values):
            arrays = {t: unpack(x, t.dtype) if is_packed(t.dtype) else x for t, x in memory.items()}
            inputs = [arrays.get(t, np.zeros(t.shape_at(values), numpy_type(t.dtype))) for t in signature.inputs]
            found = ts.interpret(operator, *(x.copy() for x in inputs), **{v.name: x for v, x in values.items()})
            for tensor, x in zip(workspaces, found if isinstance(found, tuple) else [found], strict=True):
                memory[tensor][...] = pack(x) if is_packed(tensor.dtype) else x

        def copy(memory, values):
            for tensor, staged in zip(signature.outputs, workspaces, strict=True):
                memory[tensor][...] = memory[staged]

        steps = (compute, [*read, *workspaces]), (copy, [*signature.outputs, *workspaces])
        variant = Variant((), tuple(workspaces), tuple(self.launch(*step, signature.variables) for step in steps), ())
        return self.recording.know(ts.Kernel(Plan(operator.name, "sm_90a", (9, 0), signature, (variant,))))

    def launch(self, work, tensors, variables):
        parameters = [Scalar(v, "float32" if is_float(v.dtype) else "int64") for v in variables]
        parameters += [Scalar(address_of(tensor.name), "int64") for tensor in tensors]

        def effect(arguments):
            numbers = [np.frombuffer(x, p.dtype).item() for x, p in zip(arguments, parameters, strict=True)]
            values = dict(zip(variables, numbers, strict=False))
            work({t: at(p, t, values) for t, p in zip(tensors, numbers[len(variables) :], strict=True)}, values)

        self.recording.effects[symbol := f"step{len(self.recording.effects)}"] = effect
        cubin = base64.b64encode(symbol.encode()).decode()
        return Launch(symbol, 1, 1, 0, Const(1, "index"), False, tuple(parameters), (), 0, 0, "", "", cubin)


def at(pointer, tensor, values):
    data = np.frombuffer((ctypes.c_char * tensor.bytes_at(values)).from_address(pointer), "uint8")
    shape = tensor.shape_at(values)
    return (
        data.reshape(*shape[:-1], -1) if is_packed(tensor.dtype) else data.view(numpy_type(tensor.dtype)).reshape(shape)
    )
