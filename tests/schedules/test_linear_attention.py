"""Linear attention, from its token-by-token declaration to chunks on the tensor cores."""

from functools import partial

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import axis, by_rule, choosing, f32, launches_of, lowered_to, workspace_of
from tests.support import recurrences as reference
from tests.support.recurrences import attention_inputs, check_forward, check_gradients, normal_inputs
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.schedules import linear_attention

STATES = {"initial_state": True, "final_state": True}
WITH_STATES = partial(reference.linear_attention, final_state=True)
BFLOAT16 = 2**-5  # the operands and the result are rounded


def chunked(operator, *arrays):
    """The chunked form, in the interpreter."""
    s = ts.Schedule(operator, "sm_90a")
    for name in [
        op.name for op in s.program.operations.values() if len(op.spatial) == 5 and "fold" in str(op.combiner)
    ]:
        s.chunk_scan(name, 64)
    assert all(buffer.shape[0].high < 100 or len(buffer.shape) < 5 for buffer in s.program.buffers)
    return ts.interpret(s, *arrays)


@pytest.mark.parametrize("decay", ["token", "channel", "head", None])
def test_the_chunked_form_is_exact_in_both_passes(decay):
    op = linear_attention(2, 1, 140, 8, 9, "float64", decay, **STATES)
    for check in (check_forward, check_gradients):
        check(chunked, op, attention_inputs(op), WITH_STATES, 1e-10)


@pytest.mark.parametrize("decay", ["token", "channel"])
def test_strong_decay_and_resets_stay_finite(decay):
    op = linear_attention(1, 2, 130, 8, dtype="float32", decay=decay, **STATES)
    arrays = attention_inputs(op)
    arrays[3][:, ::3, 0], arrays[3][:, 5::17, 1] = -3e4, -np.inf
    check_forward(chunked, op, arrays, WITH_STATES, 1e-5)
    check_gradients(chunked, op, arrays, WITH_STATES, 1e-4)


def by_hand(length, dtype, decay, heads=1, dim=16):
    """The first state is the first token's, and the decay is given as `decay(a)`."""
    Q, K, V = (te.placeholder((1, length, heads, dim), dtype, name) for name in "QKV")
    a, k = te.placeholder((1, length, heads), "float32", "a"), axis(dim)
    outer = te.compute((length, 1, heads, dim, dim), lambda t, b, h, i, j: f32(K[b, t, h, i]) * f32(V[b, t, h, j]))
    state = te.placeholder(outer.shape, "float32", "state")
    kept = te.compute(outer.shape, lambda t, b, h, i, j: decay(a[b, t, h]) * state[t - 1, b, h, i, j])
    update = te.compute(outer.shape, lambda *i: kept(*i) + outer(*i))
    S = te.scan(te.compute((1, *outer.shape[1:]), lambda _, *i: outer(0, *i)), update, state)
    O = te.compute(Q.shape, lambda b, t, h, j: te.sum(f32(Q[b, t, h, k]) * S[t, b, h, k, j] * dim**-0.5, k), "O")
    return ts.Operator([Q, K, V, a], [O])


def test_a_decay_may_be_zero_negative_or_above_one():
    arrays = normal_inputs(op := by_hand(130, "float32", lambda a: a))
    arrays[3] = np.random.default_rng(0).choice([0, 1e-30, -0.9, -1, 0.8, 1, 1.1], arrays[3].shape).astype("float32")
    check_forward(chunked, op, arrays, reference.linear_attention, 1e-5)
    check_gradients(chunked, op, arrays, reference.linear_attention, 1e-5, ["Q", "K", "V"])
    check_gradients(ts.interpret, op, arrays, reference.linear_attention, 1e-5, ["a"])


def test_a_sigmoid_gate_has_its_gradient_in_chunks():
    arrays = normal_inputs(op := by_hand(130, "float32", te.sigmoid))
    arrays[3][:, :20:2], arrays[3][:, 70], arrays[3][:, 90] = 0, -200, 200
    check_gradients(chunked, op, arrays, lambda a, **x: reference.linear_attention(a=a.sigmoid(), **x), 1e-4)


def planned(execute, target, operator, *arrays, chooser=None):
    return execute(by_rule(operator, chooser=chooser, target=target), *arrays)


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "length, dims, decay, target",
    [
        (150, (64, 64), "token", "sm_90a"),
        ("t", (128, 72), "token", "sm_90a"),
        (128, (32, 48), "head", "sm_90a"),
        ("t", (64, 64), None, "sm_80"),
        (70, (96, 32), "token", "sm_120a"),
        (1, (64, 64), "token", "sm_90a"),
        (100, (64, 64), "channel", "sm_90a"),
        (100, (24, 20), "token", "sm_90a"),
    ],
)
def test_the_kernels_agree_with_the_recurrence(execute, length, dims, decay, target):
    op = linear_attention(1, 2, length, *dims, decay=decay, **STATES)
    arrays = attention_inputs(op, **({"t": 131} if length == "t" else {}))
    check_forward(partial(planned, execute, target), op, arrays, WITH_STATES, BFLOAT16)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("decay, target", [("token", "sm_90a"), (None, "sm_80"), ("channel", "sm_90a")])
def test_a_nan_or_an_infinity_does_not_reach_earlier_tokens(execute, decay, target):
    arrays = attention_inputs(op := linear_attention(1, 2, 100, 64, decay=decay))
    q, k, v = (x[0] for x in arrays[:3])
    v[40, 0, 3], v[41, 0, 5], v[70:, 0], q[9, 1, 0], k[90, 1, 2] = np.nan, -np.inf, np.inf, np.nan, np.nan
    expected = reference.linear_attention(**reference.leaves_of(op, arrays)).detach().numpy()
    found, is_finite = planned(execute, target, op, *arrays), np.isfinite(expected)
    assert is_finite[0, :40, 0].all() and np.array_equal(np.isfinite(found), is_finite)
    reference.assert_near(found[is_finite], expected[is_finite], BFLOAT16)


@pytest.mark.slow
@pytest.mark.parametrize(
    "length, decay, target",
    [
        (150, "token", "sm_90a"),
        (64, "head", "sm_90a"),
        ("t", "token", "sm_80"),
        (70, "channel", "sm_90a"),
        (17, "channel", "sm_90a"),
    ],
)
@pytest.mark.sampled(3)
def test_their_gradients_do_too(execute, length, decay, target):
    op = linear_attention(1, 1, length, 64, decay=decay, **STATES)
    arrays = attention_inputs(op, **({"t": 131} if length == "t" else {}))
    check_gradients(partial(planned, execute, target), op, arrays, WITH_STATES, BFLOAT16)


def test_the_gradient_of_a_strong_decay_is_as_exact_as_the_others():
    """It is a small difference of `q * dq` and `k * dk`. This head size has a scale that is no power of two."""
    *qkv, g = attention_inputs(op := linear_attention(1, 1, 64, 32))
    check_gradients(chunked, op, [*qkv, np.full_like(g, -4)], reference.linear_attention, 2**-7)


@pytest.mark.slow
@pytest.mark.parametrize("dtype, tolerance", [("float16", 2**-9), ("float32", 1e-5)])
def test_other_types_are_not_rounded_to_bfloat16(execute, dtype, tolerance):
    op = linear_attention(1, 1, 100, 32, dtype=dtype, **STATES)
    check_forward(partial(planned, execute, "sm_90a"), op, attention_inputs(op), WITH_STATES, tolerance)


@pytest.mark.slow
def test_a_declaration_by_hand_gets_the_same_kernel(execute):
    arrays = attention_inputs(op := by_hand(100, "bfloat16", te.sigmoid, dim=64))
    run = partial(planned, execute, "sm_90a", chooser=choosing(columns=32))
    check_forward(run, op, arrays, lambda a, **x: reference.linear_attention(a=a.sigmoid(), **x), BFLOAT16)
    assert workspace_of(by_rule(by_hand(8192, "bfloat16", te.sigmoid, 64, 128), target="sm_90a")) < 2**23


@pytest.mark.slow
def test_on_blackwell(execute_or_simulate):
    arrays = attention_inputs(op := linear_attention(1, 1, 150, 64, 32, scale=1, **STATES))
    q, k, v, g, state = (x.astype("float64").squeeze() for x in arrays)
    rows = [q[t] @ (state := np.exp(g[t]) * state + np.outer(k[t], v[t])) for t in range(len(q))]
    found = planned(execute_or_simulate, "sm_100a", op, *arrays)
    reference.assert_near(tuple(x.squeeze() for x in found), (np.array(rows), state), BFLOAT16)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("length", [8192, "t"])
@pytest.mark.parametrize("target, instruction", [("sm_90a", "wgmma"), ("sm_80", "mma.sync f16")])
def test_the_state_stays_on_chip(length, target, instruction):
    s = by_rule(linear_attention(4, 16, length, 128, **STATES), target=target)
    stored = [x.name for x in s.program.buffers if x.memory == "global" and x.why]
    assert stored == ["P_log_decay"] and len(launches_of(s)) == 2 and instruction in lowered_to(s)


@pytest.mark.slow
def test_the_backward_pass_is_three_such_kernels():
    launches = launches_of(by_rule(ts.vjp(linear_attention(4, 16, 8192, 128))[1], target="sm_90a"))
    assert sum(any(task.instruction == "wgmma" for task in x.unit.tasks) for x in launches) == 3


@pytest.mark.parametrize("decay", [te.exp, lambda a: a / 4, te.sigmoid, lambda a: te.exp(-a)])
def test_a_long_recurrence_decays_on_the_tuners_inputs(decay):
    op = by_hand(2000, "float32", lambda a: decay(a * 4), dim=8)
    assert np.abs(ts.interpret(op, *random_inputs(op.program, {}, False))).max() < 1000
