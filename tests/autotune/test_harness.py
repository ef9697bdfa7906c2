"""Checking and timing, on a stand-in GPU."""

import gc
from dataclasses import replace

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support.stand_ins import doubling
from tests.support.timed_driver import INSTALL, KERNEL, Timed
from tilesched.autotune.measure.runner import Problem, Runner
from tilesched.autotune.validate.harness import Harness
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.autotune.validate.reference import Reference, box_from
from tilesched.codegen.build import completed
from tilesched.ir.dtypes import numpy_type
from tilesched.runtime.memory import DeviceArray
from tilesched.schedule.schedule import Schedule


@pytest.fixture
def gpu(monkeypatch):
    yield Timed(monkeypatch)
    gc.collect(0)  # so that no address of the stand-in reaches a real driver


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "bool", "float4_e2m1fn", "float6_e2m3fn"])
@pytest.mark.parametrize("period, shape", [(13, (50, 12)), (13, (2, 4)), (8, (8, 8)), (1, (4,)), (0, (0, 4))])
def test_a_pool_is_repeated_on_the_device_as_on_the_host(gpu, dtype, period, shape):
    pool = (np.arange(period) % 5).astype(numpy_type(dtype))
    assert np.array_equal(DeviceArray.repeating(pool, shape).numpy(), np.resize(pool, shape))


def test_only_the_pools_of_large_inputs_are_uploaded(gpu):
    (harness := Harness(operator := doubling(1024), {})).prepare()
    assert gpu.counts["bytes uploaded"] == 2 * 4 * 1_000_003
    for (on_device,), coarse in ((harness._checked[0], True), (harness._timed[-1][0], False)):
        assert np.array_equal(on_device.numpy(), *random_inputs(operator.program, {}, coarse))


def test_a_random_divisor_is_never_zero():
    """A float32 factor that underflows to 0 gives NaN there, where float64 gives inf."""
    gate, total = te.placeholder((4096,), "float32", "gate"), te.placeholder((4096,), "float32", "total")
    operator = ts.Operator([gate, total], [te.compute((4096,), lambda i: te.exp(gate[i] * 64 - 256) / total[i], "Y")])
    reference = Reference(operator.program, arrays := random_inputs(operator.program, {}, coarse=True), {})
    found = np.exp(arrays[0] * 64 - 256) / arrays[1]
    assert reference.compare(operator.signature.outputs[0], (range(4096),), found, 2.0**-14) is None
    assert np.all(arrays[1] * 8 % 1 == 0) and np.abs(arrays[1]).min() == 1 / 8


@pytest.mark.parametrize(("error", "is_wrong"), [(2.0**-9, False), (2.0**-5, True)])
def test_a_head_that_is_larger_than_the_sample_tiles_is_held_to_its_own_scale(error, is_wrong):
    X = te.placeholder((8, 1, 64), "float32", "X")
    program = ts.Operator([X], [te.compute(X.shape, lambda *i: X[i] * 2)]).program
    reference = Reference(program, [x := np.float32(np.resize(np.linspace(-1, 1, 64), (8, 1, 64)))], {})
    head = min(set(range(8)) - {box[0].start for _, box in reference.tiles})
    x[head] *= 100
    output, box = program.signature.outputs[0], box_from([head, 0, 0], x.shape)
    assert bool(reference.compare(output, box, 2 * x[head : head + 1] + 200 * error, 2.0**-8)) == is_wrong


def test_a_call_is_timed_after_another_kernel_and_without_that_ones_time(gpu):
    kernel = gpu.kernel(type("Plan", (), {"name": "Y"}))
    assert Harness(doubling(8), {}).time([kernel], 3, 0.002) == [pytest.approx(KERNEL)]


def test_timing_loads_only_ptx_that_every_supported_gpu_runs(gpu):
    """A cubin for the kernel's target does not load on a later GPU, which runs that kernel from its PTX."""
    images, kernel = [], gpu.kernel(type("Plan", (), {"name": "Y"}))
    gpu.cuModuleLoadData = lambda image: images.append(image) or (0, image)
    Harness(doubling(8), {}).time([kernel], 3, 0.002)
    (image,) = images
    assert image.startswith(b".version 7.0\n.target sm_80\n") and image.endswith(b"\0")


@pytest.mark.slow
def test_the_measuring_worker_checks_and_times_without_tvm(gpu):
    problem = Problem(operator := doubling(200), "sm_90a", {})
    schedule = completed(Schedule(operator, "sm_90a"))
    with Runner() as runner:
        runner._measurer.call(60, exec, INSTALL, {})
        ((_, outcome),) = runner.run(problem, [schedule])
        assert (outcome.status, outcome.seconds) == ("ok", pytest.approx(KERNEL))
        wrong = runner.trial(problem, replace(runner.build(schedule), name="wrong"), 2**-14)
        assert wrong.status == "wrong" and wrong.error.startswith("Y[5, 2000] is")
        assert runner.compare(problem, [schedule] * 2) == pytest.approx([KERNEL] * 2)
        assert not runner._measurer.call(60, eval, "'tvm' in __import__('sys').modules")
