"""Attention in 8-bit floats, and decoding from a cache of 8 bits."""

import numpy as np
import pytest

import tilesched as ts
from tests.emulator import emulate
from tests.support import build_quietly, by_rule, launches_of, lowered_to, with_feature
from tests.support.attention_checks import assert_fused
from tests.support.attention_reference import attend
from tests.support.decode_checks import check_decode
from tilesched.ir.dtypes import MANTISSA_BITS, numpy_type
from tilesched.schedules import attention, decode

pytestmark = pytest.mark.first_case_quick
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"
HOPPER = with_feature("wgmma", "sm_90a")


def check_fp8(execute, length, dim, target=HOPPER, dtype=E4M3, prepare=lambda *_: None, sizes=None, **options):
    """Against float64 attention of the dequantized operands: only the weights and the result may be rounded."""
    operator, by = attention(1, 2, length, dim, kv_heads=1, dtype=dtype, **options), options["scales"]
    rng, tensors = np.random.default_rng(0), operator.signature.inputs
    values = operator.signature.named(sizes or {})
    qkv = [rng.standard_normal(x.shape_at(values)).astype(numpy_type(dtype)) for x in tensors[:3]]
    scales = [np.float32(rng.uniform(0.5, 1.5, x.shape_at(values))) for x in tensors[3:]]
    prepare(*qkv, *scales)

    def dequantized(x, scale):
        x = x.astype("float64").swapaxes(1, 2) if options.get("layout") == "blhd" else x.astype("float64")
        return x * (scale[:, None, None] if isinstance(by, str) else scale[:, :, np.arange(x.shape[2]) // by, None])

    expected = attend(*map(dequantized, qkv, scales), causal=options.get("causal", False))
    found = execute(s := by_rule(operator, target=target), *qkv, *scales)
    if options.get("lse"):
        found, lse = found
        np.testing.assert_allclose(lse, expected.lse, 2e-3, 2e-3)
    assert found.dtype.name == "bfloat16"
    error = abs(
        (found.swapaxes(1, 2) if options.get("layout") == "blhd" else found).astype("float64") - expected.output
    )
    roundoff = 2.0 ** -(MANTISSA_BITS[dtype] + 1)
    assert (error <= (roundoff + 2.0**-7) * expected.magnitude).all()
    assert np.linalg.norm(error) <= 0.6 * roundoff * np.linalg.norm(expected.output)
    length = sizes["n"] if sizes else length
    assert_fused(s, length, options.get("kv_length", length), sizes)
    return s


@pytest.mark.parametrize(
    ("length", "dim", "options"),
    [
        (150, 64, {"scales": "head", "causal": True, "fast_accum": True}),
        (130, 128, {"scales": "tensor", "kv_length": 263, "lse": True}),
        (384, 256, {"scales": 128, "causal": True}),
        (130, 80, {"scales": 1, "kv_length": 40, "layout": "blhd", "dtype": E5M2, "fast_accum": True}),
    ],
    ids=str,
)
def test_wgmma_takes_both_matmuls_in_8_bits(execute, length, dim, options):
    s = check_fp8(execute, length, dim, **options)
    used = {op.instruction for op in s.program.operations.values() if op.combiner and op.instruction}
    assert used == {"wgmma f8 fast" if options.get("fast_accum") else "wgmma f8"}
    assert "exchange" not in lowered_to(s)


@pytest.mark.slow
@pytest.mark.parametrize(("target", "length"), [("sm_80", 150), ("sm_100a", 150), ("sm_90a", 40)])
def test_elsewhere_the_operands_are_widened(target, length):
    check_fp8(emulate, length, 64, target, scales=64, kv_length=200, causal=True)


@pytest.mark.slow
def test_any_length(execute):
    s = check_fp8(execute, "n", 64, scales=64, causal=True, sizes={"n": 139})
    assert "interleave" in str(s.trace)


@pytest.mark.parametrize("factor", [-1, 0, 3])
def test_a_scale_of_any_sign_is_folded_into_the_exponent(execute, factor):
    def rescale(q, k, v, q_scale, *_):
        q_scale *= factor

    s = check_fp8(execute, 300, 64, scales="head", causal=True, fast_accum=True, prepare=rescale)
    assert "_guess" in str(launches_of(s)[-1].unit)


@pytest.mark.slow
@pytest.mark.parametrize("fast_accum", [False, True])
def test_small_weights_beside_a_sink_still_count(execute, fast_accum):
    def sink(q, k, v, *scales):
        q[..., 0], q[..., 1:], k[..., 0], k[:, :, 0, 0], v[:], v[:, :, 0] = 8, 0, 0, 7.5, 1, 0  # weights of 2^-10.8
        for scale in scales:
            scale[:] = 1

    check_fp8(execute, 130, 64, scales="tensor", kv_length=300, prepare=sink, fast_accum=fast_accum)


@pytest.mark.slow
@pytest.mark.parametrize("factor", [1e3, 4e3, 8e3, 1e6])
def test_huge_scores_do_not_saturate_the_weights(execute, factor):
    operator = attention(1, 1, 130, 64, dtype=E4M3, scales="tensor", fast_accum=True)
    q, v = np.ones((2, 1, 1, 130, 64), numpy_type(E4M3))
    found = execute(by_rule(operator, target=HOPPER), q, q, v, *np.float32([[factor], [factor], [3]]))
    np.testing.assert_allclose(found.astype("float64"), 3, 2.0**-4)


@pytest.mark.parametrize(
    "options",
    [
        {"cache_dtype": E4M3, "scales": "head", "page": 16, "lse": True},
        {"cache_dtype": "int8", "scales": "token", "page": 32, "layout": "blhd", "dtype": "float16"},
        {"cache_dtype": E5M2, "tokens": 2, "window": 100},
        {"cache_dtype": "int8", "scales": 48},
        {"cache_dtype": E4M3, "scales": "tensor", "page": 64, "tokens": 70, "counts": [0, 1, 66]},
        {"cache_dtype": E4M3, "scales": 16, "page": 16, "target": "sm_80"},
        {"cache_dtype": "int8", "scales": "head", "page": 64, "target": "sm_100a"},
        {"cache_dtype": E4M3, "scales": "token", "target": "sm_120a"},
    ],
    ids=str,
)
def test_a_quantized_cache_is_dequantized_on_chip(execute, options):
    if "target" in options and execute is not emulate:
        pytest.skip("is for another GPU")
    check_decode(execute, [0, 1, 203], 4, 256, 64, kv_heads=1, **options)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_80"])
def test_latent_attention_gives_its_log_sum_exp(target):
    check_decode(emulate, [0, 1, 141], 16, 256, 576, latent=True, page=64, lse=True, target=target)


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator",
    [
        attention(2, 16, 8192, 128, dtype=E4M3, scales="head"),
        attention(2, 8, 8192, 256, dtype=E4M3, scales="head", causal=True, fast_accum=True),
        decode(64, 32, 8192, 128, kv_heads=8, page=64, cache_dtype=E4M3, scales="token"),
    ],
    ids=["promoted", "fast", "cache"],
)
def test_serving_sizes_neither_spill_nor_serialise(operator):
    assert "warning" not in str(build_quietly(by_rule(operator, target=HOPPER)).report())


def test_fast_accum_is_part_of_the_operator():
    plain, fast = (attention(1, 1, 8, 16, dtype=E4M3, fast_accum=x) for x in (False, True))
    assert "fast_accum" not in plain.to_json() and plain.to_json() != fast.to_json()
    assert ts.Operator.from_json(fast.to_json()).signature.fast_accum


def test_mistakes_are_named():
    with pytest.raises(ts.ArgumentError, match="scales must be tensor, head, token"):
        attention(1, 1, 8, 16, dtype=E4M3, scales="row")
    with pytest.raises(ts.ArgumentError, match="cache_dtype must be"):
        decode(1, 1, 8, 16, cache_dtype="int32")
