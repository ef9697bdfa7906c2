"""A stand-in GPU for the harness: host memory, kernels that NumPy computes, and launches that take set times."""

import ctypes
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from tests.support.recording_driver import OK, Recording
from tilesched.autotune.measure import runner
from tilesched.autotune.validate import harness, spacer
from tilesched.runtime import driver
from tilesched.runtime.memory import DeviceArray

SPACER, KERNEL, OVERLAP = 2e-6, 300e-6, 50e-6


class Timed(Recording):
    """A launch that directly follows one of the same kernel takes `OVERLAP` less."""

    def __init__(self, monkeypatch):
        super().__init__(monkeypatch)
        self.captured, self.seconds, self.counts = None, 0, Counter()
        self.cuMemAlloc = lambda size: self.cuMemAllocAsync(size, 0)
        self.cuMemsetD8 = lambda *args: ctypes.memset(*args) and OK
        self.cuMemcpyDtoD = self.cuMemcpyDtoH = lambda *args: ctypes.memmove(*args) and OK
        self.cuMemFree = self.cuCtxSynchronize = self.cuCtxSetCurrent = self.cuEventSynchronize = lambda *_: OK
        self.cuGraphDestroy = self.cuGraphExecDestroy = lambda _: OK
        self.cuStreamCreate, self.cuEventCreate = lambda _: (0, 1), lambda _: (0, SimpleNamespace())
        self.cuModuleGetFunction = lambda image, symbol: (0, symbol.decode()) if symbol in image else None
        self.cuGraphInstantiate = lambda graph, _: (0, graph)
        self.cuEventRecord = lambda event, _: setattr(event, "at", self.seconds) or OK
        self.cuEventElapsedTime = lambda start, end: (0, 1000 * (end.at - start.at))
        device = driver.Device(0, "stand-in", (9, 0), 132, 2**16, 2**34)
        monkeypatch.setattr(driver, "device", lambda _: device)
        monkeypatch.setattr(driver, "current_device", lambda: device)
        monkeypatch.setattr(spacer, "_on", spacer._on.__wrapped__)
        for module in (harness, runner):
            monkeypatch.setattr(module, "Kernel", self.kernel)

    def cuMemcpyHtoD(self, to, source, size):
        self.counts["bytes uploaded"] += size
        return self.cuMemcpyDtoD(to, source, size)

    def cuStreamBeginCapture(self, stream, mode):
        self.captured = []
        return OK

    def cuStreamEndCapture(self, stream):
        graph, self.captured = self.captured, None
        return 0, graph

    def cuLaunchKernel(self, function, x, y, z, threads, rows, layers, shared_bytes, stream, parameters, extra):
        if self.captured is not None:
            self.captured.append(function)
        return OK

    def cuGraphLaunch(self, graph, stream):
        for before, name in zip([None, *graph], graph, strict=False):
            self.seconds += SPACER if name == "spacer" else KERNEL - OVERLAP * (before == name)
        return OK

    def kernel(self, plan):
        """For the plans of `doubling` and its helpers. One that is renamed "wrong" errs outside the sample tiles."""

        def compare(found, expected, start, relative, absolute):
            same = np.isclose(found.numpy(), expected.numpy(), relative, absolute, equal_nan=True)
            return DeviceArray.of(np.append(start + np.flatnonzero(~same[start:]), 2**62))

        def double(x, out, stream=0):
            if self.captured is not None:
                return self.captured.append(plan.name)
            y = x.numpy() * 2
            y[5, 2000] += plan.name == "wrong"
            return self.cuMemcpyDtoD(out[0].pointer, y.ctypes.data, y.nbytes)

        return compare if plan.name == "first_difference" else double


INSTALL = f"""
import sys, types, pytest
sys.modules["tests.support"] = package = types.ModuleType("tests.support")  # the real one imports TVM
package.__path__ = [{str(Path(__file__).parent)!r}]
from tests.support.timed_driver import Timed
Timed(pytest.MonkeyPatch())
"""
"""Code that gives a worker process this GPU."""
