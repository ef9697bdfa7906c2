"""Softmax steps that take their exponentials before, and mostly without, their maxima."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import axis, by_rule, choosing, f32, launches_of
from tests.support.attention_checks import check_library, normal_inputs
from tilesched.schedules import attention

pytestmark = pytest.mark.first_case_quick
HOPPER = "sm_90a"
SHAPES = [((192, 3), (True, True)), ((128, 2), (True, True)), ((64, 1), (False, False))]


def tiles(rows=(128, 2), delay=(True, True), step=64):
    return choosing(rows=rows, delay=delay, step=step, relaxed=True, parts=1, cluster=1)


def adds(s, suffix):
    return any(task.name.endswith(suffix) for launch in launches_of(s) for task in launch.unit.tasks)


def speculates(s):
    return adds(s, "_guess")


@pytest.mark.parametrize(("rows", "delay"), SHAPES)
@pytest.mark.parametrize("levels", [(0, 300, 0, 303), (0, 3, 3, 3), (-3e4, -3e4, 0, -3e4), (0, 0, 6e4, 6e4)], ids=str)
def test_scores_that_jump_between_steps(execute, levels, rows, delay):
    """Weights that overflow, a plateau whose weights are only together too large, and shifts too large to fold."""

    def prepare(inputs):
        inputs["Q"][..., 0] = np.where(np.arange(200) % 37 < 20, 128**0.5, 0) * (1024 if levels[-1] > 1e3 else 1)
        inputs["K"][..., 0] = np.repeat(levels, 64)[:250]
        if max(map(abs, levels)) > 1e3:  # or float32 would round the scores themselves
            inputs["Q"][..., 1:] = 0

    s = check_library(
        execute, 1, 1, 200, 128, kv_length=250, prepare=prepare, target=HOPPER, chooser=tiles(rows, delay)
    )
    assert speculates(s)


@pytest.mark.parametrize(
    "options", [{"causal": True, "window": 70, "lse": True}, {"causal": True, "kv_length": 210}], ids=str
)
def test_rows_whose_first_steps_are_masked(execute, options):
    assert speculates(check_library(execute, 1, 1, 300, 32, target=HOPPER, chooser=tiles(), **options))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_late_score_that_is_no_number_spoils_only_the_rows_that_see_it(execute, bad):
    inputs = normal_inputs(operator := attention(1, 1, 200, 32, dtype="float16", causal=True))
    inputs["Q"][..., 0], inputs["K"][0, 0, 150, 0] = 1, bad
    found = execute(by_rule(operator, chooser=tiles(), target=HOPPER), *inputs.values())[0, 0]
    assert np.isfinite(found[:150]).all() and np.isnan(found[150:]).all()


def test_a_maximum_that_is_a_result_is_exact(execute):
    Q, K, V = (te.placeholder((n, 32), "float16", name) for n, name in zip((130, 256, 256), "QKV", strict=True))
    d, j, k, n = axis(32), axis(256), axis(256), axis(256)
    S = te.compute((130, 256), lambda i, j: te.sum(f32(Q[i, d]) * f32(K[j, d]), d))
    peak = te.compute((130,), lambda i: te.max(S[i, j], j), "peak")
    E = te.compute(S.shape, lambda i, j: te.exp(S[i, j] * 0.25 - peak[i] * 0.25))
    total = te.compute((130,), lambda i: te.sum(E[i, k], k))
    T = te.compute((130, 32), lambda i, e: te.sum(f32(E[i, n].astype("float16")) * f32(V[n, e]), n))
    O = te.compute(T.shape, lambda i, e: T[i, e] / total[i])
    assert speculates(by_rule(ts.Operator([Q, K, V], [O]), chooser=tiles(), target=HOPPER))
    s = by_rule(operator := ts.Operator([Q, K, V], [O, peak]), chooser=tiles(), target=HOPPER)
    q, k, _ = inputs = list(normal_inputs(operator).values())
    np.testing.assert_allclose(execute(s, *inputs)[1], (np.float64(q) @ np.float64(k).T).max(1), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("dim", "rows", "step", "delay", "buffers"),
    [
        (128, (128, 2), 128, (True, True), 2),
        (128, (192, 3), 64, (True, True), 1),
        (128, (128, 2), 128, (True, False), 0),
        (128, (128, 2), 176, (True, True), 0),
        (64, (192, 3), 128, (True, True), 0),
    ],
)
def test_it_neither_spills_nor_serialises_the_tensor_cores(dim, rows, step, delay, buffers):
    s = by_rule(attention(2, 8, 4096, dim, causal=True), chooser=tiles(rows, delay, step), target=HOPPER)
    assert speculates(s) + adds(s, "_operand_next") == buffers
    assert not any(ts.build(s).plan.variants[0].flaws)
