import warnings

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import (
    RULE_TARGET,
    assert_matches,
    axis,
    build_quietly,
    by_rule,
    f32,
    inputs_for,
    widened,
)
from tests.support.attention_checks import assert_close, assert_fused, check, check_library, normal_inputs
from tests.support.attention_reference import attend
from tilesched.arch.target import find_target
from tilesched.lower.passes import lower
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedules import attention

pytestmark = pytest.mark.first_case_quick


@pytest.mark.parametrize(
    ("dim", "value_dim", "dtype"),
    [
        (32, 32, "float16"),
        (40, 40, "bfloat16"),
        (64, 64, "bfloat16"),
        (72, 72, "float16"),
        (128, 128, "bfloat16"),
        (256, 256, "float16"),
        (192, 128, "float16"),
    ],
)
def test_head_sizes(dim, value_dim, dtype, execute):
    check_library(execute, 1, 1, 70, dim, kv_length=210, value_dim=value_dim, dtype=dtype)


@pytest.mark.parametrize(("kv_heads", "layout"), [(2, "bhld"), (1, "blhd")])
def test_shared_key_heads(kv_heads, layout, execute):
    check_library(execute, 2, 4, 24, 32, kv_heads=kv_heads, kv_length=50, layout=layout, lse=True)


OPTIONS = {
    "causal": (256, {"causal": True, "lse": True}),
    "bottom right": (70, {"causal": "bottom_right", "kv_length": 333}),
    "top left": (150, {"causal": "top_left", "kv_length": 290}),
    "one query": (1, {"causal": True, "kv_length": 200}),
    "window on both sides": (140, {"window": 45, "kv_length": 400}),
    "negative scale": (70, {"scale": -0.3, "kv_length": 200, "causal": True}),
    "soft cap": (70, {"softcap": 2, "kv_length": 200, "dtype": "bfloat16"}),
}


@pytest.mark.parametrize("case", OPTIONS)
def test_options(case, execute):
    length, options = OPTIONS[case]
    check_library(execute, 1, 1, length, 32, **options)


def test_alibi(execute):
    check_library(execute, 1, 2, 70, 32, kv_length=200, causal=True, alibi=True, lse=True)


def test_bias_that_masks_a_row_and_the_start_of_others(execute):
    def prepare(inputs):
        inputs["bias"][0, 0, 3] = inputs["bias"][0, 1, 40:, :260] = -np.inf

    check_library(execute, 1, 2, 60, 32, kv_length=280, bias=True, lse=True, prepare=prepare)


def test_sinks_of_any_size(execute):
    """The first ten rows have no key."""

    def prepare(inputs):
        inputs["sinks"][:] = 3, 200, -200, -np.inf

    check_library(execute, 1, 4, 60, 32, kv_length=50, causal=True, sinks=True, lse=True, prepare=prepare)


def test_packed_documents(execute):
    check_library(execute, 2, 1, 300, 32, causal=True, documents=8)


def test_document_ids_in_no_order(execute):
    def prepare(inputs):
        inputs["documents"][0] = np.repeat([7, -2, 2**31 - 1, 7], [20, 150, 100, 10])

    check_library(execute, 1, 1, 280, 32, documents=True, prepare=prepare)


def test_all_options_together(execute):
    flags = dict.fromkeys(("causal", "alibi", "bias", "sinks", "documents", "lse"), True)
    functions = {"score": lambda x, b, h, i, j: x * 0.5, "mask": lambda b, h, i, j: j % 5 != h}
    shape = {"kv_heads": 1, "value_dim": 48, "layout": "blhd", "dtype": "bfloat16"}
    check_library(execute, 1, 2, 136, 32, scale=0.25, window=50, softcap=4.0, **flags, **functions, **shape)


def test_score_function(execute):
    def score(x, b, h, i, j):
        return x * (1 + b).astype("float32") - ((i + 2 * j + h) % 7).astype("float32") * 0.25

    check_library(execute, 2, 2, 20, 32, kv_length=150, score=score)


MASKS = {
    "global tokens and a window": lambda b, h, i, j: (j < 4) | ((j <= i + 400) & (j > i + 370)),
    "block diagonal": lambda b, h, i, j: i // 50 == j // 180,
}


@pytest.mark.parametrize("mask", MASKS)
def test_mask_functions(mask, execute):
    check_library(execute, 1, 1, 140, 32, kv_length=540, mask=MASKS[mask])


def test_symbolic_extents_and_scale(execute):
    options = {"causal": True, "window": 150}
    s = by_rule(attention("batch", 1, "queries", 32, kv_length="keys", dtype="float16", scale="by", **options))
    for batch, queries, keys, scale in [(2, 3, 5, 0.5), (1, 130, 300, 0.125), (1, 70, 20, -0.25)]:
        sizes = {"batch": batch, "queries": queries, "keys": keys}
        check(execute, s, normal_inputs(s.operator, sizes), sizes, {"by": scale}, scale=scale, **options)


def test_key_blocks_that_score_far_apart(execute):
    """Later keys score about 200 below the first ones in even rows, and as far above in odd rows."""

    def prepare(inputs):
        inputs["Q"][..., ::2, 0], inputs["Q"][..., 1::2, 0] = 16, -16
        inputs["K"][..., :100, 0], inputs["K"][..., 100:, 0] = 36, -36

    check_library(execute, 1, 1, 40, 32, kv_length=400, lse=True, prepare=prepare)


def test_rows_whose_first_blocks_are_all_masked(execute):
    check_library(execute, 1, 1, 200, 32, kv_length=450, causal=True, window=20)


def test_fully_masked_rows_give_zeros(execute):
    """The first 200 rows have no key: whole tiles of them, and part of another."""
    check_library(execute, 1, 1, 270, 32, kv_length=70, causal=True, lse=True)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"heads": 33, "kv_heads": 2}, "33 query heads cannot share 2"),
        ({"kv_heads": 8}, "multiple of kv_heads"),
        ({"kv_heads": 0}, "multiple of kv_heads"),
        ({"heads": "heads", "kv_heads": 2}, "as numbers"),
        ({"length": -1}, "length must be"),
        ({"layout": "lbhd"}, "bhld, blhd"),
        ({"dtype": "int8"}, "floats"),
        ({"causal": "left"}, "top_left"),
        ({"window": 0}, "keeps no key"),
        ({"window": True}, "window must be"),
        ({"softcap": 0}, "softcap must be"),
        ({"scale": float("nan")}, "scale must be"),
        ({"bias": np.zeros(3)}, "passed at the call"),
        ({"documents": "FALSCH"}, "documents must be True or False"),
        ({"documents": np.zeros((1, 8), "int32")}, "passed at the call"),
        ({"documents": True, "kv_length": 9}, "kv_length must be"),
        ({"mask": "causal"}, "must be a function"),
        ({"score": lambda x, b, h, i, j: None}, "score must return"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(ts.ArgumentError, match=message):
        attention(**{"batch": 1, "heads": 4, "length": 8, "dim": 32} | options)


QUERIES, KEYS, DIM = 70, 200, 32
PAIRS = (1, 1, QUERIES, KEYS)


def scores():
    """Q, K, V, and the stage of their scaled scores."""
    Q, K, V = (te.placeholder((1, 1, n, DIM), "float16", x) for x, n in zip("QKV", (QUERIES, KEYS, KEYS), strict=True))
    d = axis(DIM, "d")
    S = te.compute(PAIRS, lambda b, h, i, j: te.sum(f32(Q[b, h, i, d]) * f32(K[b, h, j, d]), axis=d), "S")
    return Q, K, V, te.compute(PAIRS, lambda b, h, i, j: S[b, h, i, j] * DIM**-0.5, "scaled")


def times_values(P, V):
    j = axis(KEYS, "j")
    return te.compute((1, 1, QUERIES, DIM), lambda b, h, i, e: te.sum(f32(P[b, h, i, j]) * f32(V[b, h, j, e]), axis=j))


def causally(X, fill):
    fill = te.const(fill, "float32")
    return te.compute(PAIRS, lambda b, h, i, j: te.if_then_else(j <= i + KEYS - QUERIES, X[b, h, i, j], fill), "masked")


def with_topi(X, V, cast):
    return times_values(cast(topi.nn.softmax(X)), V)


def exponentials(X):
    E = topi.exp(X - topi.max(X, axis=3, keepdims=True))
    return E, topi.sum(E, axis=3, keepdims=True)


def normalised_before(X, V, cast):
    E, total = exponentials(X)
    return times_values(cast(E / total), V)


def normalised_after(X, V, cast):
    E, total = exponentials(X)
    return times_values(cast(E), V) / total


def to_half(X):
    return topi.cast(X, "float16")


@pytest.mark.parametrize("cast", [to_half, lambda X: X], ids=["cast", "uncast"])
@pytest.mark.parametrize("form", [with_topi, normalised_before, normalised_after])
def test_textbook_declarations(form, cast, execute):
    Q, K, V, X = scores()
    operator = ts.Operator([Q, K, V], [to_half(form(causally(X, -np.inf), V, cast))])
    check(execute, by_rule(operator), normal_inputs(operator), causal=True)


def test_finite_mask(execute):
    """A row that -1e30 fills is the mean of all the values, so its blocks cannot be skipped."""
    Q, K, V, X = scores()
    X = te.compute(PAIRS, lambda b, h, i, j: te.if_then_else(j < i - 5, X[b, h, i, j], -1e30), "masked")
    operator = ts.Operator([Q, K, V], [to_half(with_topi(X, V, to_half))])

    def score(x, b, h, i, j):
        return np.where(i <= 5, 0, np.where(j < i - 5, x, -np.inf))

    check(execute, by_rule(operator), normal_inputs(operator), score=score)


def test_additive_mask(execute):
    (Q, K, V, X), bias = scores(), te.placeholder((QUERIES, KEYS), "float32", "bias")
    inputs = normal_inputs(operator := ts.Operator([Q, K, V, bias], [to_half(with_topi(X + bias, V, to_half))]))
    inputs["bias"] = np.where(inputs["bias"] > 0, 0, -np.inf).astype("float32")
    inputs["bias"][::3, :-1], inputs["bias"][:, -1] = -np.inf, 0
    check(execute, by_rule(operator), inputs)


def test_sigmoid_attention(execute):
    Q, K, V, X = scores()
    s = by_rule(ts.Operator([Q, K, V], [to_half(times_values(to_half(topi.sigmoid(X - 2.0)), V))]))
    q, k, v = widened(inputs := [*normal_inputs(s.operator).values()])
    weights = 1 / (1 + np.exp(2 - q @ k.swapaxes(2, 3) / np.sqrt(DIM)))
    assert_close(execute(s, *inputs), weights @ v, weights @ abs(v))
    assert_fused(s, QUERIES, KEYS)


def test_two_layers_with_a_relu_between(execute):
    """float16 holds the hidden layer's integers exactly."""
    rows, hidden = 70, 328
    X = te.placeholder((rows, 128), "float16", "X")
    W1, W2 = te.placeholder((128, hidden), "float16", "W1"), te.placeholder((hidden, 128), "float16", "W2")
    k, n = axis(128), axis(hidden, "n")
    H = te.compute((rows, hidden), lambda i, j: te.sum(f32(X[i, k]) * f32(W1[k, j]), axis=k), "H")
    R = to_half(topi.nn.relu(H))
    Y = te.compute((rows, 128), lambda i, j: te.sum(f32(R[i, n]) * f32(W2[n, j]), axis=n), "Y")
    s = by_rule(ts.Operator([X, W1, W2], [Y]))
    x, w1, w2 = widened(inputs := inputs_for(s.operator))
    assert_matches(execute(s, *inputs), np.maximum(x @ w1, 0) @ w2)
    assert_fused(s, rows, hidden)


@pytest.fixture
def torch():
    module = pytest.importorskip("torch")
    module.manual_seed(0)
    return module


def on_host(*tensors):
    return [x.double().cpu().numpy() for x in tensors]


@pytest.mark.gpu
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_error_is_at_most_twice_that_of_pytorch(dtype, causal, torch):
    s = by_rule(attention(*(shape := (1, 4, 1024, 128)), dtype=dtype, causal=causal))
    assert_fused(s, 1024, 1024)
    inputs = [torch.randn(shape, device="cuda", dtype=getattr(torch, dtype)) for _ in "QKV"]
    results = build_quietly(s)(*inputs), torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)
    exact = attend(*on_host(*inputs), causal=causal).output
    errors = [abs(result - exact) for result in on_host(*results)]
    for name, measure in {"largest": np.max, "mean": np.mean}.items():
        ours, theirs = map(measure, errors)
        print(f"{dtype}, causal={causal}: {name} error {ours:.3g}, PyTorch's {theirs:.3g}")
        assert ours <= 2 * theirs


@pytest.mark.gpu
def test_views_with_heads_and_positions_swapped(torch):
    s = by_rule(attention(2, 4, 300, 64, kv_heads=2, dtype="float16", causal=True))
    assert_fused(s, 300, 300)
    views = [torch.randn(2, 300, heads, 64, device="cuda", dtype=torch.float16).transpose(1, 2) for heads in (4, 2, 2)]
    kernel = build_quietly(s)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ts.TileschedWarning)
        found = kernel(*views)
    expected = attend(*on_host(*views), causal=True)
    assert_close(found.cpu().numpy(), expected.output, expected.magnitude)


@pytest.mark.gpu
def test_a_long_sequence_needs_no_workspace(torch):
    s = by_rule(attention(*(shape := (1, 2, 65536, 64)), dtype="float16", causal=True))
    assert_fused(s, 65536, 65536)
    kernel = build_quietly(s)
    assert not kernel.plan.variants[0].workspaces
    inputs = [torch.randn(shape, device="cuda", dtype=torch.float16) for _ in "QKV"]
    found, (q, k, v) = kernel(*inputs).cpu().numpy(), on_host(*inputs)
    for end in (16, 32776, 65536):
        expected = attend(q[:, :, end - 16 : end], k[:, :, :end], v[:, :, :end], causal=True)
        assert_close(found[:, :, end - 16 : end], expected.output, expected.magnitude)


@pytest.mark.parametrize("dim", range(32, 257, 8))
def test_every_head_size_fuses(dim):
    assert_fused(by_rule(attention(2, 3, 300, dim, kv_length=500, causal=True)), 300, 500)


@pytest.mark.gpu
@pytest.mark.parametrize("dim", range(32, 257, 8))
def test_every_head_size_on_the_gpu(dim):
    kernel = build_quietly(by_rule(attention(2, 3, 300, dim, kv_length=500, causal=True)))
    assert ts.check(kernel).evidence == "executed"


@pytest.mark.parametrize(("dim", "value_dim", "lse"), [(72, 72, True), (320, 320, True), (64, 1000, False)])
def test_results_that_are_padded_or_wider_than_an_instruction(dim, value_dim, lse, execute):
    wide_tiles = value_dim > 256 and not find_target(RULE_TARGET).supports("wgmma")
    check_library(execute, 1, 1, 70, dim, kv_length=130, value_dim=value_dim, lse=lse and not wide_tiles)


def test_the_plain_fallback_of_a_long_context_fits_a_grid():
    schedule_plainly(s := ts.Schedule(attention(1, 32, 2**17, 128, causal=True), "sm_90a"))
    assert max(launch.unit.clusters.high for launch in lower(s.program, s.target, "plain")) == 2**30
