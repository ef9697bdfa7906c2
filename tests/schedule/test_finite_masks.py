"""Masks of a large finite value. A NaN in a block's values shows whether it is visited, since 0 times NaN is NaN."""

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import RULE_TARGET, axis, by_rule, choosing, f32, widened
from tests.support.attention_checks import assert_close, normal_inputs
from tests.support.attention_reference import attend
from tilesched.schedules import attention

pytestmark = pytest.mark.first_case_quick
QUERIES, KEYS = 40, 300
FLOAT32_MIN = float(np.finfo("float32").min)
FORMS = {
    "select": lambda x, kept, fill: te.if_then_else(kept, x, fill),
    "added": lambda x, kept, fill: x + te.if_then_else(kept, 0.0, fill),
    "factor": lambda x, kept, fill: x + (1.0 - f32(kept)) * fill,
}


def causal(b, h, i, j):
    return j <= i


def declared(form, fill, kept=causal, heads=1, queries=QUERIES, keys=KEYS, **options):
    def score(x, *at):
        return FORMS[form](x, kept(*at), te.const(fill, "float32"))

    return attention(1, heads, queries, 32, kv_length=keys, score=score, **options)


def expected(inputs, form, fill, kept=causal, **options):
    def score(x, *at):
        return np.where(kept(*at), x, fill if form == "select" else x + fill)

    return attend(*inputs.values(), score=score, **options)


def with_test(operator, target=RULE_TARGET, **choices):
    return by_rule(operator, chooser=choosing(finite=True, **choices), target=target)


@pytest.mark.parametrize(
    ("form", "fill", "options"),
    [("added", -1e4, {"softcap": 30.0}), ("factor", FLOAT32_MIN, {"dtype": "float16"})],
)
def test_ranges_prove_that_blocks_can_be_skipped(form, fill, options, execute):
    s = by_rule(operator := declared(form, fill, **options))
    wanted = expected(inputs := normal_inputs(operator), form, fill, softcap=options.get("softcap"))
    inputs["V"][..., -1, :] = np.nan
    assert_close(execute(s, *inputs.values()), wanted.output, wanted.magnitude)
    assert len(s.program.body) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("form", "target"), [("select", RULE_TARGET), ("added", "sm_100a")])
def test_a_head_with_scores_below_the_mask_takes_all_blocks(form, target, execute):
    """In the second head, row 5 scores about -20,000 with the keys that it keeps, and so attends to the others."""
    inputs = normal_inputs(operator := declared(form, -1e4, heads=2, dtype="float16", scale=1.0))
    inputs["Q"][0, 1, :, 0] = inputs["K"][0, 1, :, 0] = inputs["Q"][0, 1, 5] = 0
    inputs["Q"][0, 1, 5, 0], inputs["K"][0, 1, :6, 0] = 128, -160
    wanted = expected(inputs, form, -1e4, scale=1.0)
    np.testing.assert_allclose(wanted.output[0, 1, 5], inputs["V"][0, 1, 6:].astype("float64").mean(0))
    inputs["V"][0, 0, -1] = np.nan
    assert_close(execute(with_test(operator, target), *inputs.values()), wanted.output, wanted.magnitude)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kept", "target"),
    [(lambda b, h, i, j: j <= i - 3 * h, "sm_80"), (lambda b, h, i, j: (j < 90) & (j % 7 + 3 * h <= i), RULE_TARGET)],
    ids=["linear", "with holes"],
)
def test_a_tile_with_a_fully_masked_row_takes_all_blocks(kept, target, execute):
    """The first three rows of the second head are the mean of all the values."""
    inputs = normal_inputs(operator := declared("select", -1e9, kept, heads=2))
    wanted = attend(
        *inputs.values(), score=lambda x, b, h, i, j: np.where(i < 3 * h, 0, np.where(kept(b, h, i, j), x, -1e9))
    )
    inputs["V"][0, 0, -1] = np.nan
    assert_close(execute(with_test(operator, target), *inputs.values()), wanted.output, wanted.magnitude)


@pytest.mark.slow
def test_a_padding_mask_from_a_tensor_beside_a_causal_one(execute):
    """The second sequence is all padding, and in the third, only the later rows see past the padding."""
    Q = te.placeholder((3, m := te.var("m"), 32), "bfloat16", "Q")
    K, V = (te.placeholder((3, 400, 32), "bfloat16", name) for name in "KV")
    keep, d, n = te.placeholder((3, 400), "bool", "keep"), axis(32, "d"), axis(400, "n")
    S = te.compute((3, m, 400), lambda b, i, j: te.sum(f32(Q[b, i, d]) * f32(K[b, j, d]), d), "S")
    padded = te.compute(S.shape, lambda b, i, j: te.if_then_else(keep[b, j], S[b, i, j] * 0.2, -1e9), "padded")
    X = te.compute(S.shape, lambda b, i, j: te.if_then_else(j <= i + 200, padded[b, i, j], -np.inf), "X")
    P = topi.cast(topi.nn.softmax(X), "bfloat16")
    T = te.compute(Q.shape, lambda b, i, e: te.sum(f32(P[b, i, n]) * f32(V[b, n, e]), n), "T")
    s = with_test(ts.Operator([Q, K, V, keep], [topi.cast(T, "bfloat16")]))
    (q, k, v, _), keys = normal_inputs(s.operator, {"m": 140}).values(), np.arange(400)
    kept = np.array([keys < 100, keys < 0, keys >= 260])

    def score(x, b, h, i, j):
        return np.where(j <= i + 200, np.where(kept[b, j], x, -1e9), -np.inf)

    wanted = attend(q[:, None], k[:, None], v[:, None], scale=0.2, score=score)
    v[0, 200] = np.nan
    assert_close(execute(s, q, k, v, kept)[:, None], wanted.output, wanted.magnitude)


@pytest.mark.slow
def test_a_nan_under_an_added_mask_is_not_skipped(execute):
    inputs = normal_inputs(operator := declared("added", -1e9))
    inputs["K"][..., -1, 3] = np.nan
    assert np.isnan(execute(with_test(operator), *inputs.values()).astype("float32")).all()


def test_a_penalty_that_does_not_underflow_skips_nothing(execute):
    """With this cap, a masked score may come within 20 of a kept one."""
    s = with_test(operator := declared("added", -200.0, softcap=90.0))
    inputs = normal_inputs(operator)
    inputs["V"][..., -1, :] = np.nan
    assert np.isnan(execute(s, *inputs.values()).astype("float32")).all()


@pytest.mark.slow
def test_the_backward_pass_tests_the_log_sum_exp(execute):
    """Tiles of keys skip the earlier queries, except in the second head, whose first rows are fully masked."""
    operator = declared("select", -1e4, lambda b, h, i, j: j <= i - 3 * h, 2, 140, 140, dtype="float16")
    (forward, backward), inputs = ts.vjp(operator, "V"), normal_inputs(operator)
    (q, k, _), seed = widened(inputs.values()), inputs["Q"][:, ::-1].copy()
    scores = np.where([np.tri(140, k=-3 * h) for h in (0, 1)], q @ k.mT / 32**0.5, -1e4)
    weights = np.exp(scores - np.logaddexp.reduce(scores, -1, keepdims=True))
    exact, seed[0, 0, 0] = weights.mT @ seed.astype("float64"), np.nan
    found = execute(with_test(backward, step=64), *inputs.values(), *ts.interpret(forward, *inputs.values()), seed)
    np.testing.assert_allclose(found[0, :, 128:].astype("float64"), exact[0, :, 128:], 2e-3, 1e-4)


@pytest.mark.parametrize(("length", "is_tested"), [(512, False), (4096, True)])
def test_only_long_sequences_pay_for_the_test(length, is_tested):
    s = by_rule(declared("added", -1e9, heads=16, queries=length, keys=length))
    assert (len(s.program.body) > 1) == is_tested
