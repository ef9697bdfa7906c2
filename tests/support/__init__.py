"""What the tests share: inputs, comparisons, and the two ways to run a schedule."""

import os
import warnings
from importlib import metadata

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator import emulate
from tests.emulator.launch import lower_once
from tests.support import evidence
from tilesched.arch.catalogue import instruction_of, offered
from tilesched.arch.target import find_target, target_of
from tilesched.autotune.validate.check import runs_here
from tilesched.autotune.validate.inputs import is_unsigned_scale
from tilesched.codegen.build import completed
from tilesched.ir.dtypes import MANTISSA_BITS, is_float, numpy_type
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.runtime import driver
from tilesched.schedules import default_rule

TARGET = "sm_90a"
"""Of the schedules written by hand."""
_ATTACHED = target_of(driver.current_device().capability, "").name if driver.has_gpu() else TARGET
RULE_TARGET = find_target(os.environ.get("TILESCHED_TEST_TARGET", _ATTACHED)).name


def f32(x):
    return x.astype("float32")


def axis(extent, name="k"):
    return te.reduce_axis((0, extent), name)


def build_quietly(schedule):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ts.TileschedWarning)
        return ts.build(schedule)


def on_gpu(schedule, /, *inputs, **scalars):
    if not runs_here(schedule.target.name):
        pytest.skip(f"needs a GPU that runs {schedule.target}")
    kernel = build_quietly(schedule)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        result = kernel(*inputs, **scalars)
    for warning in caught:  # it took its plain schedule
        warnings.warn(warning.message, stacklevel=2)
    if not caught and all(np.size(x) for x in inputs):
        used = (name for launch in kernel.report().launches for name in launch.instructions)
        evidence.note("executed", driver.current_device().name, schedule.target, used)
    return result


def simulated(schedule, /, *inputs, **keywords):
    """With all the simulator's checks, with one cluster for all the tiles, and never by the plain schedule."""
    with warnings.catch_warnings():
        warnings.simplefilter("error", ts.TileschedWarning)
        result = ts.simulate(schedule, *inputs, clusters=1, **keywords)
    evidence.note(
        "simulated", f"tirx-harness {metadata.version('tirx-harness')}", schedule.target, lowered_to(schedule)
    )
    return result


def launches_of(s):
    """The lowered launches of a schedule, all of whose matmuls must be on the tensor cores."""
    program, launches = lower_once(s)
    assert all(op.instruction for op in program.operations.values() if is_matmul(op))
    return launches


def workspace_of(s):
    """The bytes of a schedule's intermediates in memory, if none is reused."""
    stored = (s.program.by_name[name] for name in s.program.operations if not s.program.is_output(name))
    return sum(buffer.bytes_at({}) for buffer in stored if buffer.memory == "global")


def lowered_to(schedule):
    """The names of all instructions in the generated code."""
    _, launches = lower_once(schedule)
    return {instruction_of(task).name for launch in launches for task in launch.unit.tasks}


BACKENDS = {"emulator": emulate, "gpu": on_gpu, "simulator": simulated}


def by_rule(operator, rule=default_rule, chooser=None, target=RULE_TARGET):
    rule(s := ts.Schedule(operator, target, chooser))
    return s


def choosing(**preferred):
    """A chooser. Each preference is named by a choice's first word, and must be on offer."""

    def choose(name, options):
        choice = preferred.get(name.split()[0], options[0])
        assert choice in options, (name, options)
        return choice

    return choose


def slow_to_simulate(*cases):
    """Parameters that only `.ci/simulate -m simulator` simulates."""
    return [pytest.param(case, marks=pytest.mark.slow_to_simulate) for case in cases]


def with_feature(feature, otherwise):
    """The target under test if it has `feature`, so that an attached GPU runs what it can."""
    return RULE_TARGET if find_target(RULE_TARGET).supports(feature) else otherwise


def tensor_cores(target):
    """Its best instruction for 16-bit floats."""
    return next(entry.name for entry in offered(target) if entry.kind)


def instructions(schedule):
    """The names of the instructions that the schedule asks for."""
    return {op.instruction for op in completed(schedule).program.operations.values()} - {None}


def small_integers(shape, dtype, rng, bound=3):
    """Sums of products of these are exact in float32, in any order. Scales are small powers of two."""
    if dtype == "float8_e8m0fnu":
        return np.asarray(2.0 ** rng.integers(-1, 2, shape)).astype(numpy_type(dtype))
    least, greatest = (0, 1) if dtype == "bool" else (0, bound) if dtype.startswith("u") else (-bound, bound)
    return np.asarray(rng.integers(least, greatest + 1, shape)).astype(numpy_type(dtype))


def inputs_for(operator, seed=0, **sizes):
    """Small integers for each input. `sizes` gives the symbolic extents."""
    rng, values = np.random.default_rng(seed), operator.signature.named(sizes)
    arrays = {t.name: small_integers(t.shape_at(values), t.dtype, rng) for t in operator.signature.inputs}
    return [np.abs(x) if is_unsigned_scale(operator.program, name) else x for name, x in arrays.items()]


def widened(arrays):
    return [x.astype("float64") if is_float(x.dtype.name) else x for x in arrays]


def multiplied(a, b, layout):
    return (a if layout[0] == "n" else a.swapaxes(-1, -2)) @ (b if layout[1] == "n" else b.swapaxes(-1, -2))


def assert_matches(found, expected, tolerance=0.0):
    """`found` is `expected` rounded to its dtype; with a `tolerance`, to within that and one more rounding.

    The tolerance is relative to the element, plus the same share of the typical element.
    """
    found, expected = (x if isinstance(x, tuple) else (x,) for x in (found, expected))
    for actual, wanted in zip(found, map(np.asarray, expected), strict=True):
        assert actual.shape == wanted.shape
        if not is_float(dtype := actual.dtype.name):
            np.testing.assert_array_equal(actual, wanted)
        elif not tolerance:
            np.testing.assert_array_equal(*widened([actual, wanted.astype(actual.dtype)]))
        else:
            finite = np.abs(wanted[np.isfinite(wanted)])
            absolute = tolerance * (finite.mean() if finite.size else 0) + 2.0**-24 * (dtype == "float16")
            np.testing.assert_allclose(*widened([actual, wanted]), tolerance + 2.0 ** -MANTISSA_BITS[dtype], absolute)
