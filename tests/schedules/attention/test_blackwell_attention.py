"""The choices for attention on Blackwell: polynomial exponentials, 2-CTA MMA under a mask, and a second issuer."""

import numpy as np
import pytest
from tvm import te, tirx

import tilesched as ts
from tests.support import build_quietly, by_rule, choosing, launches_of, with_feature
from tests.support.attention_checks import check_library
from tests.support.decode_checks import assert_one_pass, check_decode
from tilesched.schedules import attention, mla_decode

TARGET = with_feature("tcgen05", "sm_100a")


def test_the_polynomial_is_accurate_and_keeps_the_ends_of_the_range(execute):
    X, M = te.placeholder((256, 16), "float32", "X"), te.placeholder((256,), "float32", "M")
    s = ts.Schedule(ts.Operator([X, M], [te.compute(X.shape, lambda i, j: tirx.exp2(X[i, j] - M[i]), "Y")]), "sm_90a")
    s.bind(rows := s.split(s.axes("Y")[0], 128)[0])
    s.cache_read("X", "register", at=rows)
    s.polynomial_exp("Y", 16)
    assert "ex2" not in str(launches_of(s)[0].program.body)
    x = np.random.default_rng(0).uniform(-125, 127, (256, 16)).astype("float32")
    x[0, :8] = [0, 1, -126, -127, -np.inf, np.nan, 128, np.inf]
    expected = np.where(x <= -127, 0, np.where(x >= 128, np.inf, np.exp2(x.astype("float64"))))
    found = execute(s, x, np.zeros(256, "float32"))
    np.testing.assert_allclose(found, expected, 3.2e-6)
    assert found[0, :2].tolist() == [1, 2]


def test_a_share_of_the_softmax_takes_it(execute):
    s = check_library(execute, 1, 1, 200, 64, causal=True, lse=True, target=TARGET, chooser=choosing(polynomial=4))
    counts = [str(launches_of(x)[0].program.body).count("ex2.approx") for x in (s, by_rule(s.operator, target=TARGET))]
    assert 0.7 < counts[0] / counts[1] < 0.8


def test_only_a_softmax_takes_it():
    s = ts.Schedule(attention(1, 1, 64, 64), TARGET)
    with pytest.raises(ts.ScheduleError, match="no exponential of a difference"):
        s.polynomial_exp("S", 4)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("replicas, options", [(1, {"causal": True}), (2, {"causal": True, "window": 150})])
def test_a_pair_takes_the_steps_that_either_block_needs(execute, replicas, options):
    chooser = choosing(pair=True, replicas=replicas)
    s = check_library(execute, 1, 1, 700, 64, target=TARGET, chooser=chooser, **options)
    (steps,) = (x for x in s.program.loops.values() if s.program.operations["T"].is_carried_by(x))
    assert any(loop.paired for loop in s.program.loops.values()) and steps.stop.variables


@pytest.mark.first_case_quick
@pytest.mark.parametrize("second", [True, False])
def test_latent_scores_run_ahead_of_their_values(execute, second):
    s = check_decode(execute, [150, 0, 33], 16, 160, 512, latent=True, target=TARGET, chooser=choosing(second=second))
    assert ("second issuer" in [role.name for role in s.program.roles]) == second


@pytest.mark.parametrize("target", ["sm_100a", "sm_120a", "sm_80"])
def test_latent_attention_over_a_long_cache_is_one_pass(target):
    assert_one_pass(by_rule(mla_decode(64, 128, 4096), target=target))


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator, choices",
    [
        (attention(2, 8, 4096, 128, causal=True), {"polynomial": 4, "pair": True, "launch": True}),
        (mla_decode(64, 128, 4096), {"second": True}),
    ],
)
def test_they_assemble_without_spills(operator, choices):
    assert not build_quietly(by_rule(operator, chooser=choosing(**choices), target="sm_100a")).report().warnings
