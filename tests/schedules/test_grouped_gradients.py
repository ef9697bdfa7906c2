"""The backward passes of grouped GEMMs: `restrict`, and matmuls whose K is a run of rows."""

import random

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.schedule.test_grouped import ROUTINGS
from tests.support import assert_matches, axis, by_rule, f32, inputs_for, launches_of, lowered_to, widened
from tilesched.autotune.cost_model.features import profiles
from tilesched.schedules import grouped_gemm

pytestmark = pytest.mark.first_case_quick
TARGETS = ["sm_90a", "sm_100a", "sm_80"]


def check_gradients(execute, s, sizes, m=200):
    """The first row, and those beyond the last group, are NaN."""
    (a, b, _), torch = inputs_for(operator := grouped_gemm(4, m, 72, 40)), pytest.importorskip("torch")
    dc, sizes = inputs_for(grouped_gemm(4, m, 8, 72))[0], np.int32(sizes)
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype="int64"), m)
    a[0] = dc[0] = a[ends[-1] :] = dc[ends[-1] :] = np.nan
    x, w, dy = (torch.from_numpy(y) for y in widened([a, b, dc]))
    runs = zip([0, *ends], ends, w.requires_grad_(), strict=False)
    y = torch.cat([x.requires_grad_()[start:stop] @ weights.T for start, stop, weights in runs])
    saved = ts.interpret(ts.vjp(operator)[0], a, b, sizes)
    expected = torch.autograd.grad(y, [x, w], dy[: len(y)])
    for found, wanted in zip(execute(s, a, b, sizes, *saved, dc), expected, strict=True):
        np.testing.assert_array_equal(*widened([found, wanted.numpy().astype(found.dtype)]))


@pytest.mark.parametrize("target, m", [("sm_90a", 200), ("sm_100a", "m"), ("sm_80", "m")])
def test_no_row_reaches_another_groups_gradient(execute, target, m):
    s = by_rule(ts.vjp(grouped_gemm(4, m, 72, 40))[1], target=target)
    assert len(launches_of(s)) == (4 if m == 200 else 5)  # only launches of a known size are fused horizontally
    for sizes in ROUTINGS[3:4] if m == 200 else ROUTINGS[1::2]:
        check_gradients(execute, s, sizes)


def over_runs(n, k, is_declared_ragged):
    """`dY[rows].T @ X[ids[rows]]` for each run of rows, by its range or by comparing each row's group."""
    dY, X = te.placeholder((150, n), "float16", "dY"), te.placeholder((50, k), "float16", "X")
    ids, at = te.placeholder((150,), "int32", "ids"), te.placeholder((5,), "int32", "at")
    g = axis(5, "g")
    group = te.compute((150,), lambda i: te.sum((at[g] <= i).astype("int32"), g), "group")

    def element(e, j, c):
        i = te.reduce_axis((at[e], at[e + 1]) if is_declared_ragged else (0, 150), "i")
        return te.sum(f32(dY[i, j]) * f32(X[ids[i], c]), i, where=None if is_declared_ragged else group[i] == e + 1)

    return ts.Operator([dY, X, ids, at], [te.compute((4, n, k), element, "dW")])


def check_runs(execute, s):
    (dy, x, *_), ids, at = inputs_for(s.operator), np.arange(150, dtype="int32") * 7 % 53 - 1, [2, 5, 5, 140, 170]
    dy[:2] = np.nan
    rows = np.where(((ids >= 0) & (ids < 50))[:, None], x[ids % 50], 0).astype("float64")
    expected = np.stack([dy[a:b].astype("float64").T @ rows[a:b] for a, b in zip(at, at[1:], strict=False)])
    assert_matches(execute(s, dy, x, ids, np.int32(at)), expected)


@pytest.mark.slow
@pytest.mark.parametrize("target, is_declared_ragged", [("sm_90a", False), ("sm_80", True), ("sm_120a", True)])
def test_a_users_own_sum_over_runs_gathers_in_its_loads(execute, target, is_declared_ragged):
    s = by_rule(over_runs(136, 72, is_declared_ragged), target=target)
    assert len(launches_of(s)) == (1 if is_declared_ragged else 3) and "cp.async" in lowered_to(s)
    check_runs(execute, s)


@pytest.mark.slow
@pytest.mark.slow_to_simulate
def test_gathered_runs_in_tmem(execute_or_simulate):
    """One run is empty, and the others end within a step."""
    s = by_rule(over_runs(72, 24, True), target="sm_100a")
    assert len(launches_of(s)) == 1 and "cp.async" in lowered_to(s)
    check_runs(execute_or_simulate, s)


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_a_ragged_k_with_random_choices(execute, seed):
    rng = random.Random(seed)
    operator = over_runs(rng.choice([8, 72, 264]), rng.choice([24, 136]), True)
    check_runs(execute, by_rule(operator, chooser=lambda _, offered: rng.choice(offered), target=TARGETS[seed % 3]))


@pytest.mark.slow
def test_the_cost_model_shares_the_rows_among_the_groups():
    *_, main = profiles(by_rule(ts.vjp(grouped_gemm(8, "m", 512, 512), "B")[1], target="sm_90a"), {"m": 8192})
    assert 1 < main.tiles * main.multiply_adds / (8192 * 512 * 512) < 1.1


def by_index(index):
    """`Y[v]`, the sum of `X[i]` where `index(table, i) == v`."""
    X, table, i = te.placeholder((12,), "float32", "X"), te.placeholder((12,), "int32", "table"), axis(12, "i")
    key = index(table, i.var)
    return ts.Operator([X, table], [te.compute((6,), lambda v: te.sum(X[i], i, where=key == v), "Y")])


def counted(table, test):
    g = axis(12, "g")
    return te.compute((12,), lambda i: te.sum(test(table[g], i), g))


def inverse(table, otherwise=-1):
    s = axis(12, "s")
    return te.compute((12,), lambda i: te.max(te.if_then_else(table[s] == i, s.var, otherwise), s))


@pytest.mark.parametrize(
    "index",
    [
        lambda table, i: inverse(table)[i] // 2,
        lambda table, i: inverse(table)[i],
        lambda table, i: counted(table, lambda end, row: (end <= row).astype("int32"))[i].astype("int64") - 3,
        lambda table, i: te.min(counted(table, lambda end, row: te.if_then_else(row < end, 1, 0))[i], 4),
    ],
)
def test_restrict_keeps_the_meaning_for_any_table(execute, index):
    """The tables repeat, are in no order, and point outside."""
    s, rng = ts.Schedule(by_index(index), "sm_80"), np.random.default_rng(0)
    s.restrict("Y")
    for table in rng.integers(-2, 15, (4, 12), "int32"):
        x = (2.0 ** np.arange(12)).astype("float32")
        assert_matches(execute(s, x, table), ts.interpret(s.operator, x, table))


@pytest.mark.parametrize(
    "index",
    [
        lambda table, i: table[i],
        lambda table, i: inverse(table, 0)[i],
        lambda table, i: inverse(table)[i] % 6,
        lambda table, i: counted(table, lambda end, row: (end <= row).astype("int32"))[i] % 6,
        lambda table, i: counted(table, lambda end, row: te.if_then_else(end <= row, end, 0))[i],
        lambda table, i: counted(table, lambda end, row: te.if_then_else(end <= row, 2**30, 0))[i],
    ],
)
def test_restrict_refuses_an_index_that_may_fall_or_repeat(index):
    with pytest.raises(ts.ScheduleError, match="must ascend"):
        ts.Schedule(by_index(index), "sm_80").restrict("Y")
