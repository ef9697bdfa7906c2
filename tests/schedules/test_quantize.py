"""Rounding to 4-bit floats and to powers of two, epilogues that quantize, and scales in cuBLAS's layout."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import (
    assert_matches,
    axis,
    build_quietly,
    by_rule,
    choosing,
    f32,
    inputs_for,
    launches_of,
    lowered_to,
    widened,
)
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.autotune.validate.reference import Reference, roundoff
from tilesched.ir.dtypes import numpy_type
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedules import default_rule, gemm, quantize, swizzle_scales
from tilesched.schedules.ops.difference import first_difference

FP4, E8M0, E4M3 = "float4_e2m1fn", "float8_e8m0fnu", "float8_e4m3fn"
FORMATS = {"mxfp8": (E4M3, 32, 448), "mxfp4": (FP4, 32, 6), "nvfp4": (FP4, 16, 6)}


def conversion(dtype, shape):
    X = te.placeholder(shape, "float32", "X")
    return ts.Operator([X], [te.compute(X.shape, lambda *i: X[i].astype(dtype), "Y")])


def around_every_tie():
    """The floats with 2 bits of mantissa, and their neighbours."""
    return ((np.arange(2**11, dtype="uint32") << 21)[:, None] + np.array([0, 1, 2**21 - 1, 2**20], "uint32")).view("f4")


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
@pytest.mark.parametrize("rule", [schedule_plainly, default_rule])
def test_rounding_to_4_bits(execute, rule, target):
    x = around_every_tie().reshape(-1, 64)
    with np.errstate(invalid="ignore"):
        expected = np.where(np.isnan(x), 7, x.astype(numpy_type(FP4)).view("uint8"))
    op = conversion(FP4, x.shape)
    np.testing.assert_array_equal(execute(by_rule(op, rule, target=target), x).view("uint8"), expected)
    np.testing.assert_array_equal(ts.interpret(op, x).view("uint8"), expected)


@pytest.mark.parametrize("shape", [(3, 6), (5, 1026), (2, 3, 34)])
@pytest.mark.parametrize("rule", [schedule_plainly, default_rule])
@pytest.mark.parametrize("symbolic", [False, True])
def test_rows_of_4_bit_floats_end_at_any_byte(execute, rule, shape, symbolic):
    x = np.random.default_rng(0).normal(0, 3, shape).astype("float32")
    op = conversion(FP4, (*shape[:-1], te.var("n")) if symbolic else shape)
    np.testing.assert_array_equal(execute(by_rule(op, rule), x).view("uint8"), x.astype(numpy_type(FP4)).view("uint8"))


def test_rounding_to_a_power_of_two_is_pytorchs(execute):
    torch = pytest.importorskip("torch")
    expected = torch.from_numpy(x := around_every_tie()).to(torch.float8_e8m0fnu).view(torch.uint8).numpy()
    op = conversion(E8M0, x.shape)
    np.testing.assert_array_equal(execute(by_rule(op), x).view("uint8"), expected)
    np.testing.assert_array_equal(ts.interpret(op, x).view("uint8"), expected)


def quantized(x, dtype):
    """The elements and scales of float32 rows, by the recipe in `quantize`'s docstring."""
    element, block, largest = FORMATS[dtype]
    blocks = x.astype("float32").reshape(*x.shape[:-1], -1, block)
    wanted = np.abs(blocks).max(-1) / np.float32(largest)
    with np.errstate(divide="ignore", invalid="ignore"):
        if dtype == "nvfp4":
            scales = np.minimum(wanted, 448).astype(numpy_type(E4M3)).astype("float32")
        else:
            scales = np.exp2(np.maximum(np.ceil(np.log2(wanted.astype("float64"))), -127)).astype("float32")
        values = blocks * np.where(scales == 0, 0, 1 / scales)[..., None]
    return np.clip(values, -largest, largest).reshape(x.shape).astype(numpy_type(element)).astype("float64"), scales


@pytest.mark.first_case_quick
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a", "sm_80"])
@pytest.mark.parametrize("dtype", ["nvfp4", "mxfp4", "mxfp8"])
def test_an_epilogue_quantizes_in_the_matmuls_launch(execute, dtype, target):
    s = by_rule(op := gemm(150, 320, 72, epilogue="bias+relu", out_dtype=dtype), target=target)
    a, b, bias = widened(arrays := inputs_for(op))
    a[7] = arrays[0][7] = 0
    expected = quantized(np.maximum(a @ b.T + bias, 0), dtype)
    assert len(launches_of(s)) == 1 and s.trace.choices["columns"] >= 128
    assert_matches(execute(s, *arrays), expected)
    assert_matches(ts.interpret(op, *arrays), expected)


@pytest.mark.parametrize("dtype", FORMATS)
def test_the_check_passes_a_quantized_result_and_sees_wrong_elements_and_scales(dtype):
    program = gemm(64, 256, 16, out_dtype=dtype).program
    reference = Reference(program, arrays := random_inputs(program, {}, coarse=True), {})
    a, b = widened(arrays)
    elements, scales = quantized(a @ b.T, dtype)

    def mismatch(*results):
        found = dict(zip(program.signature.outputs, results, strict=True))
        return reference.first_mismatch(lambda t, box: found[t][np.ix_(*box)], roundoff(program))

    assert not mismatch(elements, scales)
    assert mismatch(elements / 4, scales) and mismatch(elements, scales * 2) and mismatch(elements, scales / 2)


@pytest.mark.parametrize("dtype", [FP4, E8M0])
def test_the_tuners_comparison_builds_for_these_types(dtype):
    x = np.ones(600, numpy_type(dtype))
    (y := x.copy())[333] = 4
    build_quietly(s := by_rule(first_difference(dtype), schedule_plainly))
    assert ts.interpret(s, x, y, start=0, relative=0.25, absolute=0.0).min() == 333


@pytest.mark.slow_to_simulate
def test_the_simulator_agrees_on_an_epilogue_that_quantizes(execute_or_simulate):
    s = by_rule(op := gemm(128, 32, 64, out_dtype="nvfp4"), target="sm_100a")
    a, b = widened(arrays := inputs_for(op))
    assert_matches(execute_or_simulate(s, *arrays), quantized(a @ b.T, "nvfp4"))


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_tensor_is_quantized_in_one_launch_and_a_nan_shows_in_its_scale(execute, dtype):
    X = te.placeholder((te.var("m"), 256), "bfloat16", "X")
    s = by_rule(ts.Operator([X], list(quantize(X, dtype))))
    x = (np.random.default_rng(0).normal(0, 1, (9, 256)) * 4.0 ** np.arange(-4, 5)[:, None]).astype(
        numpy_type("bfloat16")
    )
    x[2, :32], x[3, 40] = 0, np.nan
    (elements, scales), (wanted, wanted_scales) = execute(s, x), quantized(x, dtype)
    assert len(launches_of(s)) == 1 and np.isnan(scales[3, 40 // FORMATS[dtype][1]].astype("float32"))
    assert_matches((np.delete(elements, 3, 0), scales), (np.delete(wanted, 3, 0), wanted_scales))


def test_swizzled_scales_lie_where_cublas_says():
    scales, (row, column) = np.random.default_rng(0).integers(1, 255, (200, 10), "uint8"), np.indices((200, 10))
    expected = np.zeros(2 * 3 * 512, "uint8")
    expected[512 * (row // 128 * 3 + column // 4) + row % 32 * 16 + row % 128 // 32 * 4 + column % 4] = scales
    np.testing.assert_array_equal(swizzle_scales(scales).ravel(), expected)


def check_swizzled(execute, s, dtype, m, n, k, batch=None):
    a, b, *scales = arrays = inputs_for(gemm(m, n, k, dtype, batch=batch))
    x, y, p, q = widened(arrays)
    x, y = (z * scale.repeat(FORMATS[dtype][1], -1) for z, scale in ((x, p), (y, q)))
    atoms = [swizzle_scales(scale) for scale in scales]
    for atom, scale in zip(atoms, scales, strict=True):  # the padding is never read, or counts for nothing
        atom.view("uint8")[swizzle_scales(np.ones(scale.shape, "uint8")) == 0] = 0x7F if dtype == "nvfp4" else 0xFF
    assert_matches(execute(s, a, b, *atoms), x @ y.swapaxes(-1, -2))


def test_tma_brings_swizzled_scales(execute_or_simulate):
    s = by_rule(gemm(100, 128, 256, "mxfp8", out_dtype="float32", scales="swizzled"), target="sm_100a")
    assert "tma scales" in lowered_to(s) and len(launches_of(s)) == 1
    check_swizzled(execute_or_simulate, s, "mxfp8", 100, 128, 256)


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "dtype, target, k, batch, by_tma",
    [
        ("nvfp4", "sm_100a", 576, 2, True),
        ("mxfp4", "sm_120a", 384, None, True),
        ("mxfp8", "sm_100a", 160, None, False),
        ("mxfp8", "sm_90a", 128, None, False),
    ],
)
@pytest.mark.slow
def test_swizzled_scales_at_edges(execute, dtype, target, k, batch, by_tma):
    op = gemm(150, 140, k, dtype, batch=batch, out_dtype="float32", scales="swizzled")
    s = by_rule(op, target=target)
    assert ("tma scales" in lowered_to(s)) == by_tma
    check_swizzled(execute, s, dtype, 150, 140, k, batch)


def test_one_layer_writes_what_the_next_reads(execute):
    s = by_rule(op := gemm(150, 160, 64, out_dtype="mxfp4", scales="swizzled"), target="sm_100a")
    a, b = widened(arrays := inputs_for(op))
    (elements, scales), (wanted, wanted_scales) = execute(s, *arrays), quantized(a @ b.T, "mxfp4")
    assert_matches(elements, wanted)
    np.testing.assert_array_equal(
        scales.view("uint8"), swizzle_scales(wanted_scales.astype(scales.dtype)).view("uint8")
    )


@pytest.mark.parametrize(
    "declare, words",
    [
        (lambda: gemm(8, 40, 8, out_dtype="mxfp4"), "constant multiple of 32"),
        (lambda: gemm(8, 32, 8, out_dtype="mxfp6"), "one of mxfp8, mxfp4, nvfp4"),
        (lambda: gemm(8, 32, 8, scales="swizzled"), "scales must be"),
        (lambda: conversion(FP4, (4, 3)), "must be even"),
        (lambda: conversion("float6_e2m3fn", (4, 4)), "only inputs can have"),
    ],
)
def test_refusals(declare, words):
    with pytest.raises(ts.TileschedError, match=words):
        declare()


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a"])
def test_large_epilogues_assemble_without_spills(target):
    op = gemm(4096, 4096, 4096, epilogue="bias", out_dtype="nvfp4")
    assert not build_quietly(by_rule(op, chooser=choosing(), target=target)).report().warnings


def odd_graphs():
    """Results whose neighbours in memory are not neighbours in the kernel that computes them."""
    X, W, k = te.placeholder((6, 40), "float16", "X"), te.placeholder((130, 40), "float16", "W"), axis(40)
    P = te.compute((6, 130), lambda i, j: te.sum(f32(X[i, k]) * f32(W[j, k]), k), "P")
    sums = te.compute((130,), lambda j: te.sum(f32(W[j, k]), k), "sums")
    return (X, W), {
        "few rows": (lambda i, j: P[i, j], (6, 130), lambda x, w: x @ w.T),
        "turned matmul": (lambda j, i: P[i, j], (130, 6), lambda x, w: w @ x.T),
        "transpose": (lambda k, j: f32(W[j, k]), (40, 130), lambda x, w: w.T),
        "row sums": (lambda j: sums[j], (130,), lambda x, w: w.sum(1)),
        "odd slice": (lambda i, j: P[i, j + 1], (6, 128), lambda x, w: (x @ w.T)[:, 1:-1]),
    }


@pytest.mark.parametrize("name", odd_graphs()[1])
def test_any_stage_can_be_rounded_to_4_bits(execute, name):
    inputs, (value, shape, reference) = (found := odd_graphs())[0], found[1][name]
    op = ts.Operator(list(inputs), [te.compute(shape, lambda *i: (value(*i) / 4).astype(FP4), "Y")])
    arrays = inputs_for(op)
    assert_matches(execute(by_rule(op), *arrays), reference(*widened(arrays)) / 4)
