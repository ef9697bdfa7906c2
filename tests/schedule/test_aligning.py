"""`align`, `unflatten`, `mask_gather` and `recompute` keep a graph's meaning, or refuse."""

import math
import random

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import TARGET, assert_matches, axis, by_rule, f32, inputs_for, widened
from tilesched.schedule.plain import is_view


def _reshaped(dice, X, x):
    size = math.prod(x.shape)
    first = dice.choice([n for n in range(1, size + 1) if size % n == 0])
    second = dice.choice([n for n in range(1, size + 1) if size // first % n == 0])
    shape = dice.choice([(first, size // first), (first, second, size // first // second)])
    return topi.reshape(X, shape), x.reshape(shape)


def _transposed(dice, X, x):
    order = dice.sample(range(x.ndim), x.ndim)
    return topi.transpose(X, order), x.transpose(order)


def _sliced(dice, X, x):
    d = dice.randrange(x.ndim)
    start, stop = sorted(dice.sample(range(x.shape[d] + 1), 2))
    step = dice.choice([1, 1, 1, 2])
    return topi.strided_slice(X, [start], [stop], [step], [d]), np.take(x, range(start, stop, step), d)


def _concatenated(dice, X, x):
    d = dice.randrange(x.ndim)
    return topi.concatenate([X, X], d), np.concatenate([x, x], d)


def _broadcast(dice, X, x):
    return topi.broadcast_to(X, (2, *x.shape)), np.broadcast_to(x, (2, *x.shape))


def _rolled(dice, X, x):
    shift, n = dice.randrange(x.shape[-1]), x.shape[-1]
    return te.compute(x.shape, lambda *i: X[(*i[:-1], (i[-1] + shift) % n)]), np.roll(x, -shift, -1)


def rearranged(dice, X, x):
    moves = [_reshaped, _reshaped, _transposed, _transposed, _sliced, _concatenated, _broadcast, _rolled]
    for _ in range(dice.randint(1, 3)):
        X, x = dice.choice(moves)(dice, X, x)
    return te.compute(x.shape, lambda *index: X[index] + 1, "Y"), x + 1


def test_an_aligned_stage_stores_every_element_in_its_place(execute):
    X, x = te.placeholder((4, 6, 8), "float32", "X"), np.arange(192, dtype="float32").reshape(4, 6, 8)
    aligned = 0
    for seed in range(80):
        Y, expected = rearranged(random.Random(seed), te.compute(X.shape, lambda *i: X[i] * 2, "P"), x * 2)
        s = ts.Schedule(ts.Operator([X], [Y]), TARGET)
        for op in reversed(list(s.program.operations.values())[1:-1]):
            s.compute_inline(op.name)
        try:
            s.align("Y", "P")
        except ts.ScheduleError as refusal:
            assert "no reshape, slice or transpose" in str(refusal)
            continue
        aligned += 1
        assert [x.size for x in s.program.operations["Y"].axes[-3:]] == list(s.program.by_name["P"].shape)
        assert_matches(ts.interpret(s, x), expected)
        if seed % 4 == 0:
            assert_matches(execute(s, x), expected)
    assert aligned > 30


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
@pytest.mark.parametrize("seed", [0, 1, *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 8))])
def test_any_rearrangement_after_a_matmul(seed, target, execute):
    A, B, k = te.placeholder((48, 32), "float16", "A"), te.placeholder((192, 32), "float16", "B"), axis(32)
    P = te.compute((48, 192), lambda i, j: te.sum(f32(A[i, k]) * f32(B[j, k]), k), "P")
    a, b = widened(inputs := inputs_for(ts.Operator([A, B], [P])))
    Y, expected = rearranged(random.Random(f"{seed} {target}"), P, a @ b.T)
    assert_matches(execute(by_rule(ts.Operator([A, B], [Y]), target=target), *inputs), expected)


def test_unflattening_an_output_leaves_a_copy(execute):
    X = te.placeholder((5, 24), "float32", "X")
    Y = te.compute(X.shape, lambda i, j: X[i, j] * 2, "Y")
    s = ts.Schedule(operator := ts.Operator([X], [Y, topi.sum(Y, 0)]), TARGET)
    stage = s.unflatten(s.axes("Y")[1], 8)
    assert [n.high for n in stage.buffer(s.program).shape] == [5, 3, 8] and is_view(s.program.operations["Y"])
    (x,) = inputs_for(operator)
    assert_matches(execute(s, x), (x * 2, (x * 2).sum(0)))


def test_a_masked_gather_gives_zero_outside_and_ignores_other_columns(execute):
    X, at = te.placeholder((4, 9), "float32", "X"), te.placeholder((4,), "int64", "at")
    P = te.compute(X.shape, lambda i, j: X[i, j] + 1, "P")
    s = ts.Schedule(ts.Operator([X, at], [te.compute((4,), lambda i: P[i, at[i]], "Y")]), TARGET)
    s.mask_gather("P", "Y")
    x = np.arange(36, dtype="float32").reshape(4, 9)
    x[:, 0] = np.nan, np.inf, np.nan, np.nan
    assert_matches(execute(s, x, np.array([8, 0, -100, 9])), np.array([9, np.inf, 0, 0]))


def test_recomputing_slices_drops_the_whole(execute):
    X, k = te.placeholder((6, 10, 4), "float32", "X"), axis(4)
    P = te.compute((6, 10), lambda i, j: te.sum(X[i, j, k], k), "P")
    s = ts.Schedule(operator := ts.Operator([X], [te.compute((6, 5), lambda i, j: P[i, j] * P[i, j + 5], "Y")]), TARGET)
    assert len(s.recompute("P", "Y")) == 2 and "P" not in s.program.operations
    (x,) = inputs_for(operator)
    assert_matches(execute(s, x), x.sum(2)[:, :5] * x.sum(2)[:, 5:])
