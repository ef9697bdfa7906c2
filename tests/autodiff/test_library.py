"""The gradients of the library's operators, and of attention that it does not have."""

import math
import warnings
from functools import partial

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.autodiff.checks import (
    assert_gradients,
    by_rule_with,
    errors_beside_pytorch,
    normal_inputs,
    torch,
)
from tests.support import assert_matches, axis, by_rule, choosing, f32, launches_of, lowered_to, workspace_of
from tests.support.checkout import ROOT, python
from tilesched.schedules import attention, layer_norm, linear_cross_entropy, rms_norm, softmax

pytestmark = pytest.mark.first_case_quick
F = torch.nn.functional
TARGETS = ["sm_90a", "sm_80", "sm_100a"]
OPTIONS = {
    "plain": {},
    "causal": {"causal": True},
    "grouped": {"kv_heads": 2, "causal": True, "layout": "blhd"},
    "one key head": {"kv_heads": 1},
    "rows without keys": {"kv_length": 24, "causal": True},
    "window and cap": {"window": 20, "softcap": 3.0},
    "alibi": {"alibi": True, "causal": True},
    "bias": {"bias": True},
    "sinks": {"sinks": True, "lse": True},
    "documents": {"documents": True},
    "narrower values": {"value_dim": 16},
}


def reference(options, q, k, v, *extras):
    """Attention from its definition. A row without keys gives zeros."""
    extras = dict(zip([x for x in ("alibi", "bias", "sinks", "documents") if options.get(x)], extras, strict=True))
    laid = (lambda x: x.transpose(1, 2)) if options.get("layout") == "blhd" else (lambda x: x)
    q, k, v = laid(q), *(laid(x).repeat_interleave(laid(q).shape[1] // laid(x).shape[1], 1) for x in (k, v))
    x = q @ k.mT / math.sqrt(q.shape[-1])
    distance = torch.arange(k.shape[2]) - torch.arange(q.shape[2])[:, None] - (k.shape[2] - q.shape[2])
    x = (x / cap).tanh() * cap if (cap := options.get("softcap")) else x
    x = x + extras["alibi"][:, None, None] * distance if "alibi" in extras else x + extras.get("bias", 0)
    kept = (distance.abs() < options.get("window", 10**6)) & ((distance <= 0) | (not options.get("causal")))
    if (ids := extras.get("documents")) is not None:
        kept = kept & (ids[:, None, :, None] == ids[:, None, None, :])
    x = x.masked_fill(~kept & kept.any(-1, True), -math.inf)
    if "sinks" in extras:
        x = torch.cat([x, extras["sinks"][:, None, None].expand(*x.shape[:3], 1)], -1)
    out = laid((x.softmax(-1)[..., : k.shape[2]] * kept) @ v)
    return (out, x.logsumexp(-1)) if options.get("lse") else out


def attention_case(name, length=40, dim=32, dtype="bfloat16", heads=4, **more):
    arrays = normal_inputs(operator := attention(1, heads, length, dim, dtype=dtype, **OPTIONS[name], **more))
    if name == "documents":
        arrays[-1] = np.arange(length, dtype="int32")[None] // 15
    if name == "alibi":
        arrays[-1] = np.float32([0.5, 0.25, 0.125, 0.0625][:heads])
    return operator, partial(reference, OPTIONS[name]), arrays


@pytest.mark.parametrize("name", OPTIONS)
def test_each_option_of_attention(name):
    assert_gradients(*attention_case(name))


def test_attention_saves_its_log_sum_exp_for_any_sizes_and_scale():
    operator = attention("b", 2, "length", 16, scale="scale", causal=True)
    assert [tensor.name for tensor in ts.vjp(operator)[0].signature.outputs] == ["O", "lse", "lse_factor"]
    function = partial(F.scaled_dot_product_attention, is_causal=True)
    assert_gradients(operator, function, normal_inputs(operator, b=2, length=19), scale=0.4)


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.sampled(4)
def test_the_kernels_of_attention_err_at_most_twice_as_much_as_pytorch(name, target, execute):
    case = attention_case(name, 136, heads=4 if name == "grouped" else 2)
    for ours, theirs in errors_beside_pytorch(*case, by_rule_with(execute, target=target)):
        assert ours <= 2 * theirs


@pytest.mark.parametrize(
    ("name", "length", "dim", "by_tma"),
    [
        ("causal", 328, 128, True),
        ("plain", 256, 64, True),
        ("grouped", 264, 64, False),
        ("window and cap", 300, 128, False),
        ("documents", 264, 128, True),
        ("sinks", 131, 64, True),
    ],
)
@pytest.mark.slow
@pytest.mark.sampled(3)
def test_with_atomics_one_kernel_does_the_five_matmuls(name, length, dim, by_tma, execute):
    case, keywords = (
        attention_case(name, length, dim, heads=4 if name == "grouped" else 1, deterministic=False),
        {"target": "sm_90a"},
    )
    s = by_rule(ts.vjp(case[0])[1], chooser=choosing(add=by_tma), **keywords)
    matmuls = [sum(task.instruction == "wgmma" for task in x.unit.tasks) for x in launches_of(s)]
    assert [count for count in matmuls if count] == [5] and ("tma reduce" in lowered_to(s)) == by_tma
    for ours, theirs in errors_beside_pytorch(*case, by_rule_with(execute, chooser=choosing(add=by_tma), **keywords)):
        assert ours <= 2 * theirs


@pytest.mark.parametrize(("dim", "target"), [(256, "sm_90a"), (128, "sm_80"), (128, "sm_100a")])
def test_where_dq_cannot_join_the_others_the_scores_are_computed_again(dim, target):
    s = by_rule(ts.vjp(attention(2, 16, 4096, dim, deterministic=False))[1], target=target)
    assert workspace_of(s) < 2 * 16 * 4096 * dim * 3


@pytest.mark.slow
def test_a_row_of_huge_finite_masks_keeps_its_gradient(execute):
    operator, function, arrays = attention_case("bias", dtype="float32")
    arrays[-1][:, :, 3] = -1e30
    assert_gradients(operator, function, arrays, 1e-4, by_rule_with(execute))


@pytest.mark.parametrize(
    ("dim", "options", "target", "launches"),
    [
        (64, {"causal": True}, "sm_90a", 3),
        (128, {"softcap": 30, "window": 512}, "sm_100a", 3),
        (128, {}, "sm_80", 3),
        (192, {"value_dim": 128}, "sm_90a", 4),
        (256, {"causal": True}, "sm_90a", 4),
    ],
)
def test_the_scores_stay_on_chip_and_masked_blocks_are_skipped(dim, options, target, launches):
    forward, backward = (by_rule(x, target=target) for x in ts.vjp(attention(2, 16, 4096, dim, **options)))
    assert len(launches_of(forward)) == 1 and len(launches_of(backward)) == launches
    assert workspace_of(backward) < 2 * 16 * 4096 * dim * 3
    varying = [loop for loop in backward.program.loops.values() if loop.stop.variables]
    assert len(varying) == (launches - 1 if {"causal", "window"} & options.keys() else 0)


def sigmoid_weights(S):
    return topi.sigmoid(S - 3)


def capped_softmax(S):
    return topi.nn.softmax(topi.tanh(S) * 5)


@pytest.mark.parametrize(
    ("weights", "function"),
    [
        ([sigmoid_weights], lambda s: (s - 3).sigmoid()),
        ([topi.nn.softmax, capped_softmax], lambda s: s.softmax(-1) - (s.tanh() * 5).softmax(-1) / 2),
    ],
    ids=["sigmoid", "difference"],
)
def test_an_attention_that_the_library_lacks(weights, function, execute):
    def declare(length, dim):
        Q, K, V = (te.placeholder((2, length, dim), "bfloat16", name) for name in "QKV")

        def attend(weigh):
            d, j = axis(dim, "d"), axis(length, "j")
            S = te.compute((2, length, length), lambda h, i, j: te.sum(f32(Q[h, i, d]) * f32(K[h, j, d]), d))
            P = weigh(S / 8) if len(weights) > 1 else topi.cast(weigh(S / 8), "bfloat16")
            return te.compute(Q.shape, lambda h, i, e: te.sum(f32(P[h, i, j]) * f32(V[h, j, e]), j))

        first, *others = map(attend, weights)
        return ts.Operator([Q, K, V], [topi.cast(first - others[0] / 2 if others else first, "bfloat16")])

    for s in map(by_rule, ts.vjp(declare(8192, 64))):
        assert workspace_of(s) < 8192 * 8192 and "split_operand" not in str(s.trace)
    arrays = normal_inputs(operator := declare(72, 32))
    assert_gradients(operator, lambda q, k, v: function(q @ k.mT / 8) @ v, arrays, 2**-6, by_rule_with(execute))


@pytest.mark.parametrize(
    ("declare", "function"),
    [
        (rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-6)),
        (layer_norm, lambda x, w, b: F.layer_norm(x, w.shape, w, b)),
        (softmax, lambda x: x.softmax(1)),
    ],
)
def test_rowwise(declare, function, execute):
    arrays = normal_inputs(operator := declare(19, 203, "float32"))
    assert_matches(
        execute(by_rule(operator), *arrays), function(*(torch.tensor(x).double() for x in arrays)).numpy(), 1e-5
    )
    assert_gradients(operator, function, arrays, call=by_rule_with(execute))


@pytest.mark.slow
@pytest.mark.parametrize(("shape", "target"), [((300, 1024), "sm_90a"), ((1100, 264), "sm_80")])
def test_the_backward_pass_of_a_norm_reads_its_inputs_once(shape, target, execute):
    arrays = normal_inputs(operator := layer_norm(*shape, "float32"))
    s = by_rule(ts.vjp(operator)[1], target=target)
    assert [len(s.program.readers(name)) for name in ("X", "dY")] == [1, 1]
    call = by_rule_with(execute, target=target)
    assert_gradients(operator, lambda x, w, b: F.layer_norm(x, w.shape, w, b), arrays, call=call)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_linear_cross_entropy(reduction, execute):
    def function(x, w, labels):
        return F.cross_entropy(x @ w.T, labels, ignore_index=7, reduction=reduction)

    operator = linear_cross_entropy(40, 328, 32, ignore_index=7, reduction=reduction)
    arrays = [*normal_inputs(operator)[:2], np.arange(40) % 9 * 40 + 7]
    expected = function(*(torch.tensor(x.astype("float64")) for x in arrays[:2]), torch.tensor(arrays[2]))
    assert_matches(execute(by_rule(operator), *arrays), expected.numpy(), 1e-5)
    assert_gradients(operator, function, arrays, 2**-7, by_rule_with(execute))
    arrays[2][1] = 328
    assert np.isnan(ts.interpret(operator, *arrays)).any()


def test_the_logits_are_not_saved():
    forward, backward = ts.vjp(linear_cross_entropy(8192, 128256, 2048))
    assert workspace_of(by_rule(forward)) + sum(t.bytes_at({}) for t in forward.signature.outputs) < 2**21
    assert workspace_of(by_rule(backward)) < 1.01 * 8192 * 128256 * 2


@pytest.mark.slow
def test_the_command_line_tunes_both_passes(tmp_path):
    words = "tune layer_norm --m 64 --n 256 --backward --target h100 --log both.jsonl".split()
    python("-c", "import tilesched; tilesched.main()", *words, cwd=tmp_path, path=ROOT)
    for operator in ts.vjp(layer_norm(64, 256)):
        with warnings.catch_warnings():
            warnings.simplefilter("error")  # a kernel that the log lacks would warn
            assert ts.compile(operator, "h100", tmp_path / "both.jsonl").origin in ("predicted", "measured")
