"""Matmuls with 4-bit weights in each layout, against NumPy unpackings that follow the formats' own descriptions."""

import numpy as np
import pytest

import tilesched as ts
from tests.support import TARGET, assert_matches, by_rule, choosing, inputs_for, launches_of, workspace_of
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.ir.dtypes import numpy_type
from tilesched.schedules import gemm, int4_gemm, pack_int4, repack_int4

pytestmark = pytest.mark.first_case_quick
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]  # the column in each nibble of a word


def words_of(nibbles, order=range(8)):
    eights = nibbles.reshape(len(nibbles), -1, 8).astype("uint32")
    return sum(eights[..., column] << 4 * place for place, column in enumerate(order)).view("int32")


def checkpoint(layout, n, k, dtype="float16", group=128, zeros=True, act_order=False):
    """The tensors of a layer, and its weights [k, n]. Scales have bits enough that products must be rounded."""
    rng, g_idx = np.random.default_rng(0), np.arange(k, dtype="int32") // (k if group < 0 else group)
    g_idx, shape = rng.permutation(g_idx) if act_order else g_idx, (g_idx[-1] + 1, n)
    stored, points = rng.integers(0, 16, (k, n)), rng.integers(0, 16, shape) if zeros else np.full(shape, 8)
    scales = (rng.uniform(1, 2, shape) * rng.choice([-1, 1], shape)).astype(numpy_type(dtype))
    if layout == "awq":
        qweight, qzeros = words_of(stored, AWQ_ORDER), words_of(points, AWQ_ORDER)
    else:
        qweight, qzeros = words_of(stored.T).T.copy(), words_of(points) - (0x11111111 if layout == "gptq" else 0)
    tensors = {"qweight": qweight, "scales": scales}
    tensors |= ({"qzeros": qzeros} if zeros else {}) | ({"g_idx": g_idx} if act_order else {})
    return tensors, ((stored - points[g_idx]) * scales[g_idx].astype("float64")).astype(scales.dtype)


def assert_multiplies(execute, operator, tensors, weights, target=TARGET, workspace=0, **preferred):
    s, a = by_rule(operator, chooser=choosing(**preferred), target=target), inputs_for(operator)[0]
    a = (np.sign(a.astype("float32")) * (np.random.default_rng(0).random(a.shape) < 0.3)).astype(a.dtype)
    assert len(launches_of(s)) == 1 + bool(workspace) and workspace_of(s) == workspace
    assert_matches(execute(s, a, *tensors), a.astype("float64") @ weights.astype("float64"))


@pytest.mark.parametrize(
    ("layout", "target", "options"),
    [
        ("gptq", TARGET, {}),
        ("gptq_v2", TARGET, {"dtype": "bfloat16", "group": -1}),
        ("gptq", TARGET, {"group": 32, "act_order": True}),
        ("gptq", "sm_80", {"group": 64, "zeros": False}),
        ("awq", TARGET, {"dtype": "bfloat16", "group": 64}),
        ("awq", "sm_100a", {}),
        ("awq", "sm_120a", {}),
    ],
    ids=str,
)
def test_a_checkpoint_is_multiplied_as_it_is(execute, layout, target, options):
    tensors, weights = checkpoint(layout, 96, 384, **options)
    operator = int4_gemm(5, 96, 384, layout=layout, **{"dtype": "float16"} | options)
    assert_multiplies(execute, operator, tensors.values(), weights, target)


@pytest.mark.parametrize(
    ("layout", "target", "options"),
    [
        ("awq", TARGET, {}),
        ("gptq", TARGET, {"dtype": "bfloat16", "group": 32, "act_order": True}),
        ("gptq_v2", "sm_80", {"zeros": False}),
        ("gptq_v2", "sm_100a", {}),
    ],
    ids=str,
)
def test_a_repacked_checkpoint_gives_the_same(execute, layout, target, options):
    tensors, weights = checkpoint(layout, 80, 384, **options)
    operator = int4_gemm(16, 80, 384, layout="fragments", **{"dtype": "float16", "zeros": True} | options)
    gathered = 16 * 384 * 2 if options.get("act_order") else 0
    assert_multiplies(execute, operator, repack_int4(layout, **tensors), weights, target, gathered)


@pytest.mark.parametrize(("layout", "dtype"), [("plain", "bfloat16"), ("plain", "float16"), ("fragments", "bfloat16")])
def test_our_layouts_with_zero_points_and_a_ragged_end(execute, layout, dtype):
    rng, operator = np.random.default_rng(0), int4_gemm(1, 72, 200, dtype, 32, layout, zeros=True)
    stored, zeros = rng.integers(0, 16, (72, 200)), rng.integers(0, 16, (72, 7), "uint8")
    scales, groups = rng.uniform(1, 2, (72, 7)).astype(numpy_type(dtype)), np.arange(200) // 32
    weights = ((stored - zeros[:, groups]) * scales[:, groups].astype("float64")).astype(scales.dtype)
    beside = [x if layout == "plain" else x.T.copy() for x in (scales, zeros)]
    assert_multiplies(execute, operator, [pack_int4(stored - 8, layout), *beside], weights.T)


@pytest.mark.parametrize(
    ("dtype", "target", "k"),
    [("bfloat16", TARGET, 512), ("float16", TARGET, 288), ("bfloat16", "sm_80", 96), ("bfloat16", "sm_100a", 288)],
)
def test_mxfp4_weights_with_16_bit_activations(execute, dtype, target, k):
    rng = np.random.default_rng(0)
    blocks, exponents = rng.integers(0, 256, (72, k // 32, 16), "uint8"), rng.integers(125, 130, (72, k // 32), "uint8")
    codes = np.stack([blocks & 15, blocks >> 4], -1).reshape(72, -1, 32)
    values = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes & 7] * np.where(codes & 8, -1, 1)
    weights = np.ldexp(values, exponents[..., None].astype(int) - 127).reshape(72, k)
    tensors = codes.reshape(72, k).view(numpy_type("float4_e2m1fn")), exponents.view(numpy_type("float8_e8m0fnu"))
    assert_multiplies(execute, gemm(7, 72, k, dtype, b_dtype="mxfp4"), tensors, weights.T, target)


@pytest.mark.parametrize(("b_dtype", "block"), [("mxfp6", 32), ("nvfp4", 16)])
def test_other_block_scaled_weights(execute, b_dtype, block):
    _, b, scales = inputs_for(operator := gemm(4, 64, 128, b_dtype=b_dtype))
    weights = b.astype("float64") * scales.astype("float64").repeat(block, 1)
    assert_multiplies(execute, operator, (b, scales), weights.T)


@pytest.mark.parametrize(("layout", "target"), [("gptq", TARGET), ("awq", "sm_80"), ("gptq_v2", "sm_100a")])
def test_split_k_stores_only_partial_sums(execute, layout, target):
    tensors, weights = checkpoint(layout, 64, 1408)
    operator = int4_gemm(3, 64, 1408, "float16", layout=layout)
    assert_multiplies(execute, operator, tensors.values(), weights, target, workspace=2 * 3 * 64 * 4, parts=2)


@pytest.mark.parametrize(("rows", "piece"), [((64, 1), 32), ((128, 2), 128), ((128, 2), 256)])
def test_pieces_of_a_step_are_unpacked_while_those_before_are_multiplied(execute, rows, piece):
    tensors, weights = checkpoint("awq", 128, 640)
    operator = int4_gemm(8, 128, 640, "float16", layout="fragments", zeros=True)
    assert_multiplies(execute, operator, repack_int4("awq", **tensors), weights, rows=rows, depth=256, prologue=piece)


@pytest.mark.parametrize(
    ("operator", "target"),
    [
        (int4_gemm(16, 1024, 4096, "float16", layout="awq"), TARGET),
        (int4_gemm(256, 1024, 4096, layout="fragments", zeros=True), TARGET),
        (gemm(1, 2880, 2880, b_dtype="mxfp4"), TARGET),
        (gemm(16, 256, 512, b_dtype="mxfp4"), "sm_80"),
        (int4_gemm(16, 256, 512, layout="gptq"), "sm_100a"),
    ],
    ids=["awq", "fragments", "mxfp4", "ampere", "blackwell"],
)
def test_unpacking_neither_spills_nor_serialises_the_tensor_cores(operator, target):
    assert not ts.build(by_rule(operator, target=target)).report().warnings


def test_the_tuner_draws_every_nibble_and_valid_groups():
    operator = int4_gemm(1, 64, 256, group=16, layout="gptq", act_order=True)
    _, qweight, _, qzeros, g_idx = random_inputs(operator.program, {}, coarse=True)
    assert len(np.unique(qweight >> 28 & 15)) == len(np.unique(qzeros >> 28 & 15)) == 16
    assert set(g_idx) == set(range(16))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ({"layout": "awq"}, r"scales must be \[groups, 512\]"),
        ({"layout": "plain"}, "one of gptq, gptq_v2, awq"),
        ({"qweight": np.zeros((32, 64))}, "qweight must be a matrix of int32"),
        ({"qzeros": np.zeros((2, 64), "int32")}, r"qzeros must be \[2, 8\]"),
        ({"g_idx": np.minimum(np.arange(256) % 3, 1)}, "2 groups of equal size"),
    ],
)
def test_tensors_that_do_not_fit_their_layout_are_refused(change, words):
    with pytest.raises(ts.ArgumentError, match=words):
        repack_int4(**{"layout": "gptq"} | checkpoint("gptq", 64, 256)[0] | change)
