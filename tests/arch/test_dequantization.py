"""Packed dequantization gives the bits that the declaration's float32 arithmetic does, for every code."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import TARGET, build_quietly, by_rule, f32, widened
from tilesched.ir.dtypes import BITS, numpy_type

HALVES = ["bfloat16", "float16"]


def every_code(dtype):
    codes = np.arange(256) if BITS[dtype] == 8 else np.ravel(np.divmod(np.arange(256), 16), "F")  # or every pair
    return codes.astype("uint8").view(numpy_type(dtype))


def assert_declared(execute, dtype, codes, others, declared, expected, target=TARGET):
    """`declared` combines each of `codes` with each of `others`, and `expected` does so in NumPy."""
    shape, codes = (len(others), len(codes)), np.tile(codes, (len(others), 1))
    X, S = te.placeholder(shape, codes.dtype.name, "X"), te.placeholder(shape[:1], others.dtype.name, "S")
    Y = te.compute(shape, lambda i, j: declared(X[i, j], S[i]).astype(dtype), "Y")
    s = by_rule(ts.Operator([X, S], [Y]), target=target)
    with np.errstate(all="ignore"):
        found, wanted = execute(s, codes, others), expected(codes, others[:, None]).astype(numpy_type(dtype))
    found, wanted = widened([found, wanted])
    np.testing.assert_array_equal(found, wanted)
    assert (np.signbit(found) == np.signbit(wanted))[~np.isnan(wanted)].all()
    return s


def product(x, scale):
    return f32(x) * f32(scale)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("source", ["int8", "uint8", "float8_e4m3fn", "float8_e5m2", "float4_e2m1fn"])
def test_scaled_codes(execute, source, dtype):
    tiny, huge = (2.0**-133, 3e38) if dtype == "bfloat16" else (2.0**-24, 65504)
    scales = np.array([1, -1.37, 0, np.inf, np.nan, tiny, 83 * tiny, huge]).astype(numpy_type(dtype))
    s = assert_declared(execute, dtype, every_code(source), scales, product, product)
    assert "f16x2" in (ptx := build_quietly(s).ptx) and "mul.rn.f32" not in ptx


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("source", ["float8_e4m3fn", "float4_e2m1fn"])
def test_powers_of_two_from_the_least_to_nan(execute, source, dtype):
    scales = np.array([0, 1, 2, 102, 127, 141, 254, 255], "uint8").view(numpy_type("float8_e8m0fnu"))
    assert_declared(execute, dtype, every_code(source), scales, product, product)


def i32(x):
    return x.astype("int32")


INTEGERS = {
    "a byte less a byte": lambda x, z: f32(x) - f32(z),
    "a nibble less a nibble": lambda x, z: f32(i32(x) & 15) - f32(i32(z) >> 4),
    "a signed field plus a byte": lambda x, z: f32((i32(x) << 25 >> 27) + i32(z)),
    "odd numbers": lambda x, z: f32((i32(x) >> 5) * 2 - 7),
    "too wide": lambda x, z: f32(i32(x) * 3 - i32(z)),
}


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_and_zero_points(execute, name, dtype):
    zeros = np.array([0, 1, 77, 127, 128, 129, 240, 255], "uint8")
    assert_declared(execute, dtype, every_code("uint8"), zeros, INTEGERS[name], INTEGERS[name])


@pytest.mark.parametrize("dtype", HALVES)
def test_arithmetic_that_is_declared_in_16_bits_rounds_at_each_step(execute, dtype):
    def declared(x, z):
        return product((f32(x.astype(dtype)) - f32(z)).astype(dtype), z)

    def expected(x, z):
        return product((f32(x) - f32(z)).astype(z.dtype), z)

    zeros = np.linspace(-9, 9, 8).astype(numpy_type(dtype))
    assert_declared(execute, dtype, every_code("int8"), zeros, declared, expected)
