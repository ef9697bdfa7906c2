"""Matmuls with 4-bit weights in each layout, against NumPy unpackings that follow the formats' own descriptions."""

import re
from collections import Counter

import numpy as np
import pytest

import tilesched as ts
from tests.support import (
    TARGET,
    assert_matches,
    build_quietly,
    by_rule,
    choosing,
    inputs_for,
    launches_of,
    slow_to_simulate,
    workspace_of,
)
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.ir.dtypes import numpy_type
from tilesched.ir.lowered.sync import WaitGroup
from tilesched.ir.program import descend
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
    return s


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


def opcodes(s):
    """How often each instruction occurs in the kernel's PTX, which has the mainloop once."""
    return Counter(re.findall(r"\b(?:ld|ldmatrix|prmt)\.[\w.]+", build_quietly(s).ptx))


@pytest.mark.parametrize(("dtype", "interleave"), [("float16", True), ("bfloat16", True), ("float16", False)])
@pytest.mark.parametrize(("k", "parts"), [(416, 1), (1408, 2)])
def test_each_thread_unpacks_whole_words_of_a_checkpoint(execute, dtype, interleave, k, parts):
    tensors, weights = checkpoint("gptq", 136, k, dtype, 32)
    operator, partial_sums = int4_gemm(11, 136, k, dtype, 32, "gptq"), (parts > 1) * parts * 11 * 136 * 4
    choices = {"rows": (128, 2), "parts": parts, "interleave": interleave}
    s = assert_multiplies(execute, operator, tensors.values(), weights, workspace=partial_sums, **choices)
    assert ("interleave(" in str(s.trace)) == interleave


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_code_and_scale_of_interleaved_mxfp4(execute, dtype):
    """A picks single weights, so each result is one of them as the kernel has rounded it."""
    scales = np.array([0, 1, 102, 126, 127, 128, 139, 252] if dtype == "bfloat16" else range(110, 140, 4), "uint8")
    scales = np.resize(scales, (128, 3)).repeat([1, 1, 14], 1).view(numpy_type("float8_e8m0fnu"))
    codes = np.random.default_rng(0).integers(0, 16, (128, 512), "uint8").view(numpy_type("float4_e2m1fn"))
    a = np.eye(512)[np.arange(16) * 7].astype(numpy_type(dtype))
    s = by_rule(gemm(16, 128, 512, dtype, b_dtype="mxfp4"), chooser=choosing(parts=1, interleave=True), target=TARGET)
    assert "interleave(" in str(s.trace)
    weights = codes.astype("float64") * scales.astype("float64").repeat(32, 1)
    assert_matches(execute(s, a, codes, scales), weights[:, np.arange(16) * 7].T)


def test_terms_are_not_interleaved_where_a_group_of_them_is_cut_off():
    s = ts.Schedule(operator := int4_gemm(16, 128, 272, group=16), TARGET)
    s.cache_read("A", "shared", "P")
    with pytest.raises(ts.ScheduleError, match="multiples of 32"):
        s.interleave("P")
    assert "interleave(" not in str(by_rule(operator, target=TARGET).trace)


@pytest.mark.parametrize(("layout", "m"), [("awq", 100), ("gptq", 100), ("awq", 3)])
def test_reordered_rows_reach_their_places(execute, layout, m):
    """With many rows, the result passes through shared memory."""
    tensors, weights = checkpoint(layout, 224, 256)
    operator = int4_gemm(m, 224, 256, "float16", layout=layout)
    s = assert_multiplies(execute, operator, tensors.values(), weights, swapped=(True, True), rows=(128, 2))
    assert all(task.row_order for task in launches_of(s)[0].unit.tasks if task.combiner)


@pytest.mark.parametrize(
    ("layout", "load", "count"),
    [
        ("fragments", "ldmatrix.sync.aligned.m8n8.x4.shared.b16", 4),
        ("plain", "ldmatrix.sync.aligned.m8n8.x4.shared.b16", 4),
        ("awq", "ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16", 8),
        ("gptq", "ld.shared.v2.b32", 8),
    ],
)
def test_a_step_of_weights_takes_few_loads_and_no_byte_permutes(layout, load, count):
    s = by_rule(int4_gemm(16, 14336, 4096, layout=layout), chooser=choosing(parts=1, depth=256), target=TARGET)
    found = opcodes(s)
    assert found[load] == count and found["prmt.b32"] <= 16  # those reorder the activations
    assert s.program.by_name["W_shared"].stages == 4


def test_only_weights_that_need_no_unpacking_are_prefetched():
    packed, dense = (build_quietly(by_rule(x(16, 256, 512), target=TARGET)).ptx for x in (int4_gemm, gemm))
    assert "bulk.prefetch" in dense and "bulk.prefetch" not in packed


@pytest.mark.parametrize(("m", "drains"), [(128, False), (16, True)])
def test_wide_mmas_run_on_while_the_next_step_is_unpacked(execute, m, drains):
    tensors, weights = checkpoint("awq", 128, 640)
    operator = int4_gemm(m, 128, 640, "float16", layout="fragments", zeros=True)
    choices = {"parts": 1, "swapped": (True, True), "rows": (128, 2), "columns": m, "depth": 128, "prologue": 64}
    s = assert_multiplies(execute, operator, repack_int4("awq", **tensors), weights, **choices)
    body = descend(launches_of(s)[0].unit.streams["math"])
    waits = [
        x for x, path in body if isinstance(x, WaitGroup) and any(getattr(y, "kind", "") == "serial" for y in path)
    ]
    assert any(x.pending == 0 for x in waits if x.queue == "wgmma") == drains
    assert not build_quietly(s).report().warnings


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


@pytest.mark.parametrize("layout", slow_to_simulate("awq", "gptq"))
def test_the_simulator_agrees_on_reordered_rows(execute_or_simulate, layout):
    tensors, weights = checkpoint(layout, 128, 256)
    operator = int4_gemm(8, 128, 256, "float16", layout=layout)
    s = assert_multiplies(execute_or_simulate, operator, tensors.values(), weights, "sm_80")
    assert all(task.row_order for task in launches_of(s)[0].unit.tasks if task.combiner)
