"""Packed sequences, against attention over each sequence alone."""

from itertools import pairwise

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator import emulate
from tests.support import RULE_TARGET, axis, by_rule, choosing, f32, launches_of, workspace_of
from tests.support.attention_checks import assert_close, assert_fused, normal_inputs
from tests.support.attention_reference import attend
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.runtime.plan import TensorMap
from tilesched.schedules import varlen_attention, varlen_decode

pytestmark = pytest.mark.first_case_quick


def packed(operator, sizes=None, **offsets):
    return normal_inputs(operator, sizes) | {name: np.int32(x) for name, x in offsets.items()}


def sequences(inputs):
    """The rows of each sequence's queries and keys."""
    queries, keys = inputs["cu_seqlens"], inputs.get("cu_seqlens_k", inputs["cu_seqlens"])
    return [(slice(*q), slice(*k)) for q, k in zip(pairwise(queries), pairwise(keys), strict=True)]


def assert_attends(found, inputs, **options):
    (output, lse), (q, k, v) = found, (inputs[name][None] for name in "QKV")
    expected, magnitude = np.zeros((2, *output.shape))
    expected_lse = np.full(lse.shape, -np.inf)
    for rows, keys in sequences(inputs):
        if keys.stop > keys.start:
            own = attend(q[:, rows], k[:, keys], v[:, keys], layout="blhd", **options)
            expected[rows], magnitude[rows], expected_lse[:, rows] = own.output[0], own.magnitude[0], own.lse[0]
    assert_close(output, expected, magnitude)
    np.testing.assert_allclose(lse, expected_lse, 1e-5, 1e-3)


SELF = {"cu_seqlens": [3, 40, 40, 41, 190, 200]}
CROSS = {"cu_seqlens": [0, 20, 20, 150, 160, 200], "cu_seqlens_k": [0, 170, 180, 250, 250, 300]}


@pytest.mark.parametrize(
    ("target", "offsets", "options"),
    [
        (RULE_TARGET, SELF, {"causal": True}),
        ("sm_100a", CROSS, {"causal": True, "window": 50, "scale": 0.3}),
        ("sm_80", CROSS, {"window": 30, "softcap": 3.0}),
    ],
)
def test_each_sequence_attends_to_itself(target, offsets, options, execute):
    keys = 310 if offsets is CROSS else None
    operator = varlen_attention(5, 2, 210, 32, kv_heads=1, kv_total=keys, dtype="float16", lse=True, **options)
    s, inputs = by_rule(operator, target=target), packed(operator, **offsets)
    inputs["Q"][-5:] = inputs["K"][-5:] = inputs["V"][-5:] = np.nan  # in no sequence
    assert_attends(execute(s, *inputs.values()), inputs, **options)
    assert_fused(s, 210, keys or 210)


@pytest.mark.parametrize(("rows", "causal"), [((192, 3), False), ((128, 2), True)])
def test_many_short_sequences(rows, causal):
    """Warps share the table's sums. Some sequences end within the first tile of rows, and others after it."""
    offsets = [3, *range(10, 60, 3), 126, 127, 128, 129, 330]
    operator = varlen_attention(len(offsets) - 1, 1, 335, 32, dtype="float16", lse=True, causal=causal)
    s, inputs = by_rule(operator, chooser=choosing(rows=rows), target="sm_90a"), packed(operator, cu_seqlens=offsets)
    inputs["K"][-5:] = inputs["V"][-5:] = np.nan
    assert_attends(emulate(s, *inputs.values()), inputs, causal=causal)


@pytest.mark.parametrize("target", ["sm_90a", "sm_100a"])
def test_blocks_take_whichever_tile_is_free(target):
    """In a fixed order, with as many tiles to a head as there are SMs, one block would get all the longest."""
    s = by_rule(varlen_attention(8, 32, 16384, 128, kv_heads=8, causal=True), target=target)
    heads, rows = (loop for loop in s.program.loops.values() if loop.kind == "block" and loop in s.program.paths["T"])
    assert rows.dynamic and heads.band > 1


def test_one_launch_prepares_the_tiles_and_a_partial_one_is_one_box():
    _, main = launches_of(by_rule(varlen_attention(128, 2, 32768, 64), target="sm_90a"))
    assert (1, 128, 1, 64) in [x.box for x in main.arguments.values() if isinstance(x, TensorMap) and x.tensor == "V"]


@pytest.mark.slow
def test_symbolic_extents_and_offsets_that_mean_nothing(execute):
    """The emulator fails on any access outside a tensor."""
    s = by_rule(varlen_attention("batch", 1, "total", 32, kv_total="keys", causal=True, lse=True))
    inputs = packed(s.operator, {"batch": 5, "total": 200, "keys": 300}, **CROSS)
    assert_attends(execute(s, *inputs.values()), inputs, causal=True)
    wild = {"cu_seqlens": [-7, 2**31 - 1, 5, -(2**31), 60], "cu_seqlens_k": [-(2**31), 2**31 - 1, -9, 900, 3]}
    output, _ = execute(s, *packed(s.operator, {"batch": 4, "total": 70, "keys": 140}, **wild).values())
    assert np.isfinite(output.astype("float32")).all()


def gradients(inputs, seed, causal):
    torch = pytest.importorskip("torch")
    q, k, v = tensors = [torch.tensor(inputs[name].astype("float64"), requires_grad=True) for name in "QKV"]
    for rows, keys in sequences(inputs):
        m, n = rows.stop - rows.start, keys.stop - keys.start
        kept = torch.ones(m, n, dtype=torch.bool).tril(n - m if causal else n)
        own = (x.transpose(0, 1) for x in (q[rows], k[keys], v[keys]))
        if m and n:
            output = torch.nn.functional.scaled_dot_product_attention(*own, kept, enable_gqa=True)
            output.transpose(0, 1).backward(torch.tensor(seed[rows].astype("float64")))
    return {name: x.grad.numpy() for name, x in zip("QKV", tensors, strict=True)}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("target", "wrt", "offsets", "options"),
    [
        (RULE_TARGET, "QKV", SELF, {"heads": 2, "kv_heads": 1, "causal": True}),
        ("sm_100a", "K", CROSS, {"heads": 1, "kv_total": 310, "causal": True}),
        ("sm_80", "V", CROSS, {"heads": 1, "kv_total": 310, "causal": False}),
    ],
)
def test_gradients(target, wrt, offsets, options, execute):
    forward, backward = ts.vjp(operator := varlen_attention(5, total=210, dim=32, dtype="float16", **options), [*wrt])
    inputs = packed(operator, **offsets)
    saved, seed = ts.interpret(forward, *inputs.values()), inputs["Q"][::-1].copy()
    found = execute(s := by_rule(backward, target=target), *inputs.values(), *saved, seed)
    expected = gradients(inputs, seed, options["causal"])
    for ours, theirs in zip(found if wrt[1:] else [found], map(expected.get, wrt), strict=True):
        np.testing.assert_allclose(ours.astype("float64"), theirs, 0, 2e-3 * abs(theirs).max())
    assert_fused(s, 210, options.get("kv_total", 210))


@pytest.mark.parametrize(
    ("target", "offsets", "causal"),
    [(RULE_TARGET, SELF, True), (RULE_TARGET, CROSS, False), ("sm_100a", CROSS, True), ("sm_80", SELF, False)],
)
def test_nothing_crosses_from_one_sequence_to_another(target, offsets, causal, execute):
    """Only two sequences are finite, in any tensor. A weight of 0 would not cancel the others, or the padding."""
    keys = 310 if offsets is CROSS else None
    operator = varlen_attention(5, 1, 210, 32, kv_total=keys, causal=causal, dtype="float16")
    (forward, backward), clean = ts.vjp(operator), packed(operator, **offsets)
    clean["dO"] = clean["Q"][::-1].copy()
    own = [sequences(clean)[n] for n in (0, 3 if offsets is SELF else 2)]
    rows, keys = (np.r_[tuple(side)] for side in zip(*own, strict=True))
    kept, inputs = {"Q": rows, "K": keys, "V": keys, "dO": rows}, dict(clean)
    for name, index in kept.items():
        inputs[name] = np.full_like(clean[name], np.inf if name == "K" else np.nan)
        inputs[name][index] = clean[name][index]
    seed = inputs.pop("dO")
    saved = execute(by_rule(forward, target=target), *inputs.values())
    found = execute(s := by_rule(backward, target=target), *inputs.values(), *saved, seed)
    assert_fused(s, 210, len(clean["K"]))
    for q, k in own:
        expected = attend(clean["Q"][None, q], clean["K"][None, k], clean["V"][None, k], layout="blhd", causal=causal)
        assert_close(saved[0][q], expected.output[0], expected.magnitude[0])
    for ours, (name, theirs) in zip(found, gradients(clean, clean["dO"], causal).items(), strict=True):
        np.testing.assert_allclose(ours[kept[name]].astype("float64"), theirs[kept[name]], 0, 2e-3 * abs(theirs).max())
    assert not any(x[-10:].any() for x in (saved[0], *found))  # the padding


@pytest.mark.slow
def test_tables_are_linear_in_the_tokens():
    """Each token has a scaled copy of dO. A list of steps would take 512 bytes more."""
    _, backward = ts.vjp(varlen_attention(64, 1, 2**20, 32, causal=True), "V")
    assert workspace_of(by_rule(backward)) < (1 + 2 * 32) * 2**20


@pytest.mark.slow
def test_a_declaration_that_looks_up_its_offsets(execute):
    """Sigmoid attention, whose mask reads `cu_seqlens` at each row's sequence."""
    Q, K, V = (te.placeholder((400, 32), "float16", name) for name in "QKV")
    cu, b, d, n = te.placeholder((4,), "int32", "cu_seqlens"), axis(3, "b"), axis(32, "d"), axis(400, "n")
    own = te.compute((400,), lambda i: te.sum((cu[b + 1] <= i).astype("int32"), b), "own")
    S = te.compute((400, 400), lambda i, j: te.sum(f32(Q[i, d]) * f32(K[j, d]), d), "S")
    P = te.compute(S.shape, lambda i, j: te.if_then_else(te.all(cu[own[i]] <= j, j <= i), te.sigmoid(S[i, j]), 0.0))
    Y = te.compute(Q.shape, lambda i, e: te.sum(f32(P[i, n].astype("float16")) * f32(V[n, e]), n), "Y")
    s = by_rule(ts.Operator([Q, K, V, cu], [Y]))
    assert random_inputs(s.operator.program, {}, False)[3][[0, 3]].tolist() == [0, 400]
    inputs = packed(s.operator, cu_seqlens=[0, 10, 200, 400])
    inputs["V"][0] = np.nan
    q, k, v = (inputs[name][200:].astype("float64") for name in "QKV")
    weights = np.tril(1 / (1 + np.exp(-q @ k.T)))[-16:]
    assert_close(execute(s, *inputs.values())[-16:].astype("float16"), weights @ v, weights @ abs(v))


def weights_within(offsets, where):
    """Inputs, the sigmoid weights of each row's own sequence, and their product with V."""
    Q, K, V = (te.placeholder((200, 32), "float16", name) for name in "QKV")
    cu, b, d, n = te.placeholder((offsets,), "int32", "cu_seqlens"), axis(offsets, "b"), axis(32, "d"), axis(200, "n")
    own = te.compute((200,), lambda i: te.sum((cu[b] <= i).astype("int32"), b), "own")
    S = te.compute((200, 200), lambda i, j: te.sum(f32(Q[i, d]) * f32(K[j, d]), d), "S")
    P = te.compute(S.shape, lambda i, j: te.if_then_else(own[i].equal(own[j]), te.sigmoid(S[i, j]), 0.0), "P")

    def weighted(i, e):
        return te.sum(f32(P[i, n].astype("float16")) * f32(V[n, e]), n, where=where(own[i], own[n]))

    Y = te.compute(Q.shape, weighted, "Y")
    return [Q, K, V, cu], P, Y


@pytest.mark.parametrize("offsets", [[0, 30, 200], [150, -4, 30]])
def test_restrict_keeps_the_mask_of_a_stage_that_others_read(offsets):
    """Offsets in any order number the rows in ascending order."""
    tensors, P, Y = weights_within(3, lambda a, b: a.equal(b))
    s, inputs = ts.Schedule(operator := ts.Operator(tensors, [P, Y]), RULE_TARGET), packed(operator, cu_seqlens=offsets)
    s.restrict("Y")
    inputs["V"][0] = np.nan
    q, k, v = (inputs[name].astype("float64") for name in "QKV")
    own = (np.array(offsets)[:, None] <= np.arange(200)).sum(0)
    weights = (own[:, None] == own) / (1 + np.exp(-q @ k.T))
    found, output = ts.interpret(s, *inputs.values())
    np.testing.assert_allclose(found, weights, 0, 1e-5)
    assert np.isnan(output[:30]).all()
    assert_close(output[30:].astype("float16"), weights[30:, 30:] @ v[30:], weights[30:, 30:] @ abs(v[30:]))


def test_restrict_refuses_numbers_that_need_not_ascend():
    tensors, _, Y = weights_within(3, lambda a, b: (a % 2).equal(b % 2))
    with pytest.raises(ts.ScheduleError, match="must ascend"):
        ts.Schedule(ts.Operator(tensors, [Y]), RULE_TARGET).restrict("Y")


@pytest.mark.slow
def test_bounds_for_each_row_in_a_mask_skip_blocks_in_both_passes(execute):
    """A weight of 0 would not cancel the NaN in the middle sequence."""
    Q, K, V = (te.placeholder((264, 32), "float16", name) for name in "QKV")
    cu, b, d, n = te.placeholder((4,), "int32", "cu_seqlens"), axis(3, "b"), axis(32, "d"), axis(264, "n")
    first = te.compute((264,), lambda i: te.max(te.if_then_else(cu[b] <= i, cu[b], 0), b), "first")
    stop = te.compute((264,), lambda i: te.min(te.if_then_else(i < cu[b + 1], cu[b + 1], 264), b), "stop")
    S = te.compute((264, 264), lambda i, j: te.sum(f32(Q[i, d]) * f32(K[j, d]), d), "S")
    P = te.compute(S.shape, lambda i, j: te.if_then_else(te.all(first[i] <= j, j < stop[i]), te.sigmoid(S[i, j]), 0.0))
    Y = te.compute(Q.shape, lambda i, e: te.sum(f32(P[i, n].astype("float16")) * f32(V[n, e]), n), "Y")
    operator = ts.Operator([Q, K, V, cu], [te.compute(Q.shape, lambda i, e: Y[i, e].astype("float16"), "O")])
    forward, backward = ts.vjp(operator, "V")
    inputs, chooser = packed(operator, cu_seqlens=[0, 128, 256, 264]), choosing(step=128)
    inputs["Q"][128:256] = inputs["V"][128:256] = np.nan
    output = execute(by_rule(forward, chooser=chooser), *inputs.values())
    for result in (output, execute(by_rule(backward, chooser=chooser), *inputs.values(), output, inputs["Q"])):
        np.testing.assert_array_equal(np.isnan(result), np.isnan(inputs["V"]))


@pytest.mark.slow
def test_a_reduction_of_scores_over_a_range_that_each_batch_looks_up(execute):
    Q, K = (te.placeholder((3, 200, 32), "float16", name) for name in "QK")
    bounds, d = te.placeholder((3, 2), "int32", "bounds"), axis(32, "d")
    S = te.compute((3, 200, 200), lambda b, i, j: te.sum(f32(Q[b, i, d]) * f32(K[b, j, d]), d), "S")
    Y = te.compute((3, 200), lambda b, i: te.max(S[b, i, j := te.reduce_axis((bounds[b, 0], bounds[b, 1]), "j")], j))
    inputs = packed(operator := ts.Operator([Q, K, bounds], [Y]), bounds=[[3, 190], [-5, 7], [131, 900]])
    scores = np.einsum("bid,bjd->bij", *(inputs[name].astype("float64") for name in "QK"))
    expected = [x[:, max(start, 0) : stop].max(1) for x, (start, stop) in zip(scores, inputs["bounds"], strict=True)]
    np.testing.assert_allclose(execute(by_rule(operator), *inputs.values()), expected, 0, 1e-4)


MIXED = {"cu_seqlens": [2, 3, 3, 75, 76, 80], "lengths": [200, 9, 150, 0, 3]}
"""Decoding, no new token, a chunk of a prefill, a token without keys, and more tokens than keys."""


@pytest.mark.parametrize(
    ("target", "heads", "options", "sizes"),
    [
        (RULE_TARGET, 2, {"page": 16}, {}),
        (RULE_TARGET, 3, {"page": 64, "window": 40}, {"batch": 5, "total": 83, "length": 4, "pages": 20}),
        ("sm_100a", 1, {"softcap": 3.0}, {}),
        ("sm_80", 2, {"page": 32}, {}),
    ],
)
def test_prefill_and_decoding_in_one_call(target, heads, options, sizes, execute):
    """The cache is NaN beyond each sequence's length, and so are the rows in no sequence."""
    batch, total, length, *_ = sizes or (5, 83, 256)
    operator = varlen_decode(batch, heads, total, length, 32, kv_heads=1, layout="blhd", lse=True, **options)
    inputs, page = packed(operator, sizes, **MIXED), options.get("page", 256)
    table = (
        np.random.default_rng(0).permutation(5 * 256 // page).reshape(5, -1) if page < 256 else np.arange(5)[:, None]
    )
    slots = (table[:, :, None] * page + np.arange(page)).reshape(5, 256)
    is_used, end_to_end = np.arange(256) < inputs["lengths"][:, None], {}
    for name in "KV":
        rows = inputs[name].reshape(-1, 1, 32)
        rows[slots[~is_used]], end_to_end[name] = np.nan, rows[slots[is_used]]
    inputs["Q"][[0, 1, 80]] = np.nan
    inputs |= {"table": np.int32(table)} if "table" in inputs else {}
    found = execute(s := by_rule(operator, target=target), *inputs.values())
    end_to_end["cu_seqlens_k"] = np.cumsum([0, *inputs["lengths"]])
    assert_attends(found, inputs | end_to_end, causal=True, **{k: v for k, v in options.items() if k != "page"})
    assert_fused(s, 83 * heads, 256, sizes)
    assert len(s.program.body) == 2 or sizes


def test_the_tuner_draws_a_mixed_batch():
    *_, offsets, lengths, table = random_inputs(varlen_decode(6, 4, 90, 256, 8, kv_heads=2, page=16).program, {}, False)
    assert (offsets[0], offsets[-1]) == (0, 90) and (np.diff(offsets) >= 0).all() and len(set(offsets)) > 4
    assert lengths.tolist() == [256] * 6 and sorted(table.flat) == list(range(96))


@pytest.mark.parametrize("checking", [False, True])
def test_the_tuner_draws_offsets_that_divide_all_the_rows(checking):
    operator = varlen_attention("batch", 1, 900, 8, kv_total=2000, causal=True, window=40)
    for own in (operator, ts.vjp(operator)[1]):
        arrays = random_inputs(own.program, own.signature.named({"batch": 9}), checking)
        queries, keys = (x for x in arrays if x.dtype == "int32")
        assert (queries[0], keys[0], queries[-1], keys[-1]) == (0, 0, 900, 2000)
        assert (np.diff(keys) >= np.diff(queries)).all() and np.diff(queries).min() >= 0
        assert (np.diff(queries) == 0).sum() == checking and len(set(np.diff(queries))) > 5
