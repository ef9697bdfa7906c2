"""4-bit floats, block scales, int8 and tf32: declared, interpreted, and run by ordinary threads and by `wgmma`."""

import pickle

import ml_dtypes
import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator import launch
from tests.support import (
    TARGET,
    assert_matches,
    build_quietly,
    by_rule,
    f32,
    inputs_for,
    lowered_to,
    multiplied,
    widened,
)
from tests.support.matmul_checks import check_matmul
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.autotune.validate.reference import Reference, roundoff
from tilesched.ir.dtypes import BITS, byte_count, canonical, numpy_type
from tilesched.ir.expr import counter
from tilesched.runtime.arrays import View
from tilesched.runtime.binding import bind_inputs, check_memory, in_elements
from tilesched.runtime.memory import DeviceArray, pack_fp4
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedules import gemm

pytestmark = pytest.mark.first_case_quick
FP4, E8M0, FP8 = "float4_e2m1fn", "float8_e8m0fnu", ["float8_e4m3fn", "float8_e5m2"]


def plain(operator, target=TARGET):
    return by_rule(operator, schedule_plainly, target=target)


def conversion(source, result, shape=None):
    X = te.placeholder(shape or (te.var("n"),), source, "X")
    return ts.Operator([X], [te.compute(X.shape, lambda *i: X[i].astype(result), "Y")])


def every_value(dtype):
    return np.arange(2 ** BITS[dtype], dtype="uint8").view(numpy_type(dtype))


def assert_same_floats(found, expected):
    """Zeros of either sign differ; NaNs do not."""
    found, expected = (np.where(np.isnan(x), np.float32("nan"), x) for x in (f32(found), f32(expected)))
    np.testing.assert_array_equal(found.view("uint32"), expected.view("uint32"))


def test_names_and_sizes():
    assert {canonical(name) for name in ("fp4", "e2m1", "torch.float4_e2m1fn_x2", ml_dtypes.float4_e2m1fn)} == {FP4}
    assert canonical("e8m0") == E8M0
    assert [byte_count(6, dtype) for dtype in (FP4, E8M0, "float32")] == [3, 6, 24]
    n = counter("n", "size", 100)
    assert byte_count(n * 32, FP4) is n * 16


@pytest.mark.parametrize(
    ("dtype", "expected"),
    [
        (FP4, [sign * x for sign in (1.0, -1.0) for x in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]),
        (E8M0, [*(2.0**e for e in range(-127, 128)), np.nan]),
    ],
)
def test_every_value_is_read(execute, dtype, expected):
    operator, x = conversion(dtype, "float32"), every_value(dtype)
    assert_same_floats(execute(plain(operator), x), np.array(expected))
    assert_same_floats(ts.interpret(operator, x), np.array(expected))


@pytest.mark.parametrize("dtype", FP8)
def test_software_widens_every_float8(execute, dtype):
    x = every_value(dtype)
    assert_same_floats(execute(plain(conversion(dtype, "float32"), "sm_80"), x), x)


@pytest.mark.parametrize("dtype", FP8)
def test_software_rounds_to_float8_on_both_sides_of_every_tie(execute, dtype):
    """Every float8, and every tie between two, is among the floats with 4 bits of mantissa."""
    bits = (np.arange(2**13, dtype="uint32") << 19)[:, None] + np.array([0, 1, 2**19 - 1], "uint32")
    x, limit = bits.ravel().view("float32"), float(ml_dtypes.finfo(numpy_type(dtype)).max)
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isnan(x), 0x7F, np.clip(x, -limit, limit).astype(numpy_type(dtype)).view("uint8"))
    np.testing.assert_array_equal(execute(plain(conversion("float32", dtype), "sm_80"), x).view("uint8"), expected)


def test_software_conversions_assemble_without_float8_instructions():
    ptx = build_quietly(plain(conversion(*FP8), "sm_80")).ptx
    assert "e4m3" not in ptx and "e5m2" not in ptx


@pytest.mark.parametrize(
    ("dtype", "block", "options"),
    [
        ("mxfp8", 32, {"layout": "tn"}),
        ("mxfp4", 32, {"batch": 2}),
        ("nvfp4", 16, {"epilogue": "bias"}),
        ("mxfp8", 32, {"b_dtype": "mxfp4"}),
    ],
)
def test_block_scaled_matmuls(execute, dtype, block, options):
    operator, k = gemm("m", 5, "k", dtype, **options), 70
    inputs = inputs_for(operator, m=3, k=k)
    a, b, a_scales, b_scales, *bias = widened(inputs)
    if options.get("layout") == "tn":
        a, b = a.T, b.T
    a, b = (x * scales.repeat(block, -1)[..., :k] for x, scales in ((a, a_scales), (b, b_scales)))
    for found in (execute(plain(operator), *inputs), ts.interpret(operator, *inputs)):
        assert found.dtype.name == "bfloat16"
        assert_matches(found, multiplied(a, b, "nt") + sum(bias))


@pytest.mark.parametrize(
    ("dtype", "b_dtype", "out_dtype", "result"),
    [
        ("int8", None, None, "int32"),
        ("uint8", "int8", "float32", "float32"),
        ("e4m3", "e5m2", "float16", "float16"),
        ("fp4", None, None, "bfloat16"),
        ("tf32", None, None, "float32"),
    ],
)
def test_unscaled_matmuls(execute, dtype, b_dtype, out_dtype, result):
    operator = gemm(3, 5, 38, dtype, epilogue="bias+relu", out_dtype=out_dtype, b_dtype=b_dtype)
    inputs = inputs_for(operator)
    if "int" in dtype:
        inputs[:2] = (np.random.default_rng(0).integers(0, 256, x.shape).astype(x.dtype) for x in inputs[:2])
    a, b, bias = (x.astype("float64") for x in inputs)
    found = execute(plain(operator), *inputs)
    assert found.dtype.name == result
    assert_matches(found, np.maximum(a @ b.T + bias, 0))


def by_wgmma(operator, columns):
    s = ts.Schedule(operator, TARGET)
    s.bind(tiles := [s.split(axis, size)[0] for axis, size in zip(s.axes("C"), (64, columns), strict=True)])
    s.compute_at("P", tiles[-1])
    s.split(s.axes("P")[-1], 64)
    s.tensorize(loads := [s.cache_read(name, "shared") for name in "AB"], "tma")
    s.tensorize("P", "wgmma")
    s.pipeline(loads, 2)
    s.specialize(loads, "loader", 4)
    return s


@pytest.mark.parametrize(
    ("kind", "dtype", "b_dtype", "columns"),
    [("tf32", "tf32", None, 40), ("f8", "e4m3", "e5m2", 40), ("i8", "int8", None, 24), ("i8", "uint8", "int8", 48)],
)
def test_wgmma_multiplies(execute, kind, dtype, b_dtype, columns):
    s = by_wgmma(gemm(70, 44, 208, dtype, b_dtype=b_dtype, out_dtype="float32"), columns)
    assert f"wgmma {kind}" in lowered_to(s)
    check_matmul(execute, s, dtype)


def test_the_widest_integer_wgmma_stays_asynchronous():
    kernel = build_quietly(by_wgmma(gemm(512, 512, 512, "int8"), 256))
    assert "m64n256k32.s32.s8.s8" in kernel.ptx and not kernel.report().warnings


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda: conversion("float32", "float6_e3m2fn"), "Y would be computed as float6_e3m2fn, which only inputs"),
        (lambda: conversion("int32", FP4), "only a wide float can be rounded to"),
        (lambda: conversion(FP4, E8M0), "casts float4_e2m1fn to float8_e8m0fnu"),
        (lambda: gemm(4, 4, 7, "mxfp4"), "last extent must be even"),
        (lambda: gemm(4, 4, "k", "mxfp4").at({"k": 7}), "last extent must be even"),
        (lambda: gemm(4, 4, 8, "nvfp4", "nn"), "layout 'nt'"),
        (lambda: gemm(4, 4, 8, "mxfp4", b_dtype="nvfp4"), "cannot multiply"),
        (lambda: gemm(4, 4, 8, "int8", b_dtype="e4m3"), "cannot multiply"),
        (lambda: gemm(4, 4, 8, "int8", epilogue="gelu"), "gelu does not give integers"),
        (lambda: gemm(4, 4, 8, "int8", out_dtype="int8"), "int32 or a float"),
        (lambda: gemm(4, 4, 8, "int32"), "floats, int8 and uint8"),
        (lambda: gemm(4, 4, 8, "mxfp5"), "also takes tf32, mxfp8"),
    ],
)
def test_refusals(declare, message):
    with pytest.raises(ts.TileschedError, match=message):
        declare()


def test_packing_puts_the_first_element_in_the_low_bits():
    x = np.array([[0.5, -6], [1, 0], [6, 2], [-0.5, 4]], ml_dtypes.float4_e2m1fn).T
    assert pack_fp4(x).tolist() == [[0x21, 0x97], [0x0F, 0x64]]
    with pytest.raises(ts.ArgumentError, match="must be even"):
        pack_fp4(x[:, :3])


def test_packed_arrays_are_taken_and_wrong_ones_explained(execute):
    schedule, x = plain(conversion(FP4, "float32", (2, 8))), every_value(FP4).reshape(2, 8)
    assert_same_floats(execute(schedule, pack_fp4(x)), x)
    with pytest.raises(
        ts.ArgumentError, match=r"X is packed two elements to a byte: it came as \(2, 8\), which holds \(2, 16\)"
    ):
        execute(schedule, x.view("uint8"))
    with pytest.raises(ts.ArgumentError, match=r"With n = 7.*must be even"):
        execute(plain(conversion(FP4, "float32")), every_value(FP4)[:7])


def test_4_bit_floats_are_copied(execute):
    X, x = te.placeholder((2, 8), FP4, "X"), every_value(FP4).reshape(2, 8)
    operator = ts.Operator([X], [te.compute((2, 6), lambda i, j: X[1 - i, j + 1], "Y")])
    for s in (plain(operator), by_rule(operator)):
        assert_same_floats(execute(s, x), x[::-1, 1:7])


def test_device_arrays_must_be_packed():
    signature = conversion(FP4, "float32").signature
    assert [*bind_inputs(signature, [((4,), "float4_e2m1fn_x2")], {}, on_host=False).values()] == [8]
    with pytest.raises(ts.ArgumentError, match="must be packed"):
        bind_inputs(signature, [((8,), FP4)], {}, on_host=False)
    packed = View(1000, (4,), (1,), "float4_e2m1fn_x2")
    check_memory(signature, [packed, View(1004, (8,), (1,), "float32")])
    with pytest.raises(ts.ArgumentError, match="Y overlaps X"):
        check_memory(signature, [packed, View(1000, (8,), (1,), "float32")])


def test_packed_arrays_may_have_any_strides(monkeypatch):
    """The bytes of a 2 x 4 array, read as its transpose with the rows reversed."""
    x, dense = every_value(FP4).reshape(4, 4), launch.dense_view

    def view(tensor, values, base):
        strided = View(base + 3, (4, 2), (-1, 4), "uint8")
        return in_elements(tensor, strided) if tensor.dtype == FP4 else dense(tensor, values, base)

    monkeypatch.setattr(launch, "dense_view", view)
    found = launch.emulate(plain(conversion(FP4, "float32", (4, 4))), x)
    assert_same_floats(found, x.reshape(2, 4, 2).swapaxes(0, 1)[::-1].reshape(4, 4))


@pytest.mark.gpu
def test_a_device_array_packs_and_unpacks():
    x = every_value(FP4).reshape(2, 8)
    array = DeviceArray.of(x)
    assert array.nbytes == 8
    assert_same_floats(array.numpy(), x)
    assert_same_floats(array.numpy((range(1, 2), range(3, 6))), x[1:, 3:6])


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4"])
def test_check_makes_its_own_inputs(dtype):
    operator = gemm(8, 8, "k", dtype)
    assert all(
        np.isfinite(f32(x)).all() for x in random_inputs(operator.program, {operator.signature.variables[0]: 64}, False)
    )
    ts.check(build_quietly(plain(operator)))


def test_tf32_is_part_of_an_operator_and_leaves_the_others_as_they_were():
    exact, permitted = (gemm("m", 8, 8, dtype) for dtype in ("float32", "tf32"))
    assert not exact.signature.tf32 and permitted.key != exact.key
    assert permitted.to_json() == exact.to_json() | {"tf32": True}
    for copy in (permitted.at({"m": 3}), pickle.loads(pickle.dumps(permitted)), plain(permitted)):
        assert copy.program.signature.tf32
    assert gemm("m", 64, 32).key == "0fa8f8a106b660cf1d6d"  # as tuning logs have it


@pytest.mark.parametrize(("dtype", "passes"), [("tf32", True), ("float32", False)])
def test_truncated_operands_pass_only_with_tf32(dtype, passes):
    program = gemm(8, 8, 64, dtype).program
    worst = np.full((8, 64), np.nextafter(np.float32(1 + 2**-10), np.float32(0)))  # truncates to 1
    mismatch = Reference(program, [worst, worst], {}).first_mismatch(
        lambda *_: np.full((8, 8), 64.0), roundoff(program)
    )
    assert (mismatch is None) == passes
