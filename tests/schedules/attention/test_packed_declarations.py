"""Users' own declarations of packed sequences, and of ranges that a tensor gives."""

import math

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import axis, by_rule, f32
from tests.support.attention_checks import assert_fused, normal_inputs

pytestmark = pytest.mark.slow
ROWS = 333


def packed_attention(form):
    Q, K, V = (te.placeholder((ROWS, 64), "float16", name) for name in "QKV")
    cu, b, d = te.placeholder((4,), "int32", "cu_seqlens"), axis(4, "b"), axis(64, "d")
    number = te.compute((ROWS,), lambda i: te.sum((cu[b] <= i).astype("int32"), b), "number")

    def over_keys(reducer, i, term):
        j = axis(ROWS, "j")
        return reducer(term(j), j, where=None if form == "mask alone" else number[j].equal(number[i]))

    def logit(i, j):
        return te.if_then_else(number[j].equal(number[i]), S[i, j] * 0.125, te.const(-math.inf, "float32"))

    def weighted(i, e):
        return over_keys(te.sum, i, lambda j: f32(P[i, j]) * f32(V[j, e]))

    S = te.compute((ROWS, ROWS), lambda i, j: te.sum(f32(Q[i, d]) * f32(K[j, d]), d), "S")
    X = te.compute(S.shape, logit, "X")
    peak = te.compute((ROWS,), lambda i: over_keys(te.max, i, lambda j: X[i, j]), "peak")
    E = te.compute(S.shape, lambda i, j: te.exp(X[i, j] - peak[i]), "E")
    total = te.compute((ROWS,), lambda i: over_keys(te.sum, i, lambda j: E[i, j]), "total")
    early = form == "normalised first"
    P = te.compute(S.shape, lambda i, j: (E[i, j] / total[i] if early else E[i, j]).astype("float16"), "P")
    T = te.compute(Q.shape, weighted, "T")
    output = te.compute(Q.shape, lambda i, e: (T[i, e] if early else T[i, e] / total[i]).astype("float16"), "O")
    return ts.Operator([Q, K, V, cu], [output])


@pytest.mark.parametrize("form", ["normalised last", "normalised first", "mask alone"])
def test_both_passes_fuse(form, execute):
    torch = pytest.importorskip("torch")
    forward, backward = map(by_rule, ts.vjp(operator := packed_attention(form)))
    inputs = normal_inputs(operator) | {"cu_seqlens": np.int32([0, 101, 102, ROWS])}
    saved, seed = execute(forward, *inputs.values()), inputs["Q"][::-1].copy()
    found = execute(backward, *inputs.values(), *saved, seed)
    tensors = [torch.tensor(inputs[name].astype("float64"), requires_grad=True) for name in "QKV"]
    number = torch.tensor([0] * 101 + [1] + [2] * (ROWS - 102))
    output = torch.nn.functional.scaled_dot_product_attention(*tensors, number[:, None] == number)
    output.backward(torch.tensor(seed.astype("float64")))
    for ours, theirs in zip((saved[0], *found), (output.detach(), *(x.grad for x in tensors)), strict=True):
        np.testing.assert_allclose(ours.astype("float64"), theirs, 0, 2e-3 * theirs.abs().max().item())
    for s in (forward, backward):
        assert_fused(s, ROWS, ROWS)


def test_a_chains_columns_are_summed_over_a_range_that_each_batch_looks_up(execute):
    Q, K, V = (te.placeholder((2, 200, 64), "float16", name) for name in "QKV")
    bounds, d, n = te.placeholder((2, 2), "int32", "bounds"), axis(64, "d"), axis(200, "n")
    S = te.compute((2, 200, 200), lambda b, i, j: te.sum(f32(Q[b, i, d]) * f32(K[b, j, d]), d), "S")
    T = te.compute(Q.shape, lambda b, i, e: te.sum(f32(S[b, i, n].astype("float16")) * f32(V[b, n, e]), n), "T")
    Y = te.compute((2, 200), lambda b, i: te.sum(T[b, i, e := te.reduce_axis((bounds[b, 0], bounds[b, 1]), "e")], e))
    q, k, v = np.random.default_rng(0).integers(-2, 3, (3, 2, 200, 64)).astype("float16")  # so that sums are exact
    ranges = np.int32([[3, 41], [17, 18]])
    products = q.astype("float64") @ k.transpose(0, 2, 1) @ v
    expected = [x[:, start:stop].sum(1) for x, (start, stop) in zip(products, ranges, strict=True)]
    np.testing.assert_array_equal(execute(by_rule(ts.Operator([Q, K, V, bounds], [Y])), q, k, v, ranges), expected)
