"""A derivative in JAX is right, or is refused."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import assert_matches, axis, inputs_for

WIDTH = 32


def layer():
    """`Y = tanh(factor * X @ W.T)`, whose backward pass needs a result; `Z = X * X`; and which of X are positive."""
    X, W = te.placeholder((te.var("n"), WIDTH), "float32", "X"), te.placeholder((WIDTH, WIDTH), "float32", "W")
    factor, k = te.var("factor", "float32"), axis(WIDTH)
    P = te.compute(X.shape, lambda i, j: te.sum(X[i, k] * W[j, k], k), "P")
    Y = te.compute(X.shape, lambda i, j: te.tanh(P[i, j] * factor), "Y")
    Z = te.compute(X.shape, lambda i, j: X[i, j] * X[i, j], "Z")
    return ts.Operator([X, W], [Y, Z, te.compute(X.shape, lambda i, j: (X[i, j] > 0).astype("int32"), "positive")])


LAYER, FACTOR = layer(), 1 / 32
X, W = inputs_for(LAYER, n=6)


def expected_gradients():
    """Of `sum(Y * X)` where only Y's dependence counts, by X and by W."""
    x, w = X.astype("float64"), W.astype("float64")
    inner = x * (1 - np.tanh(FACTOR * x @ w.T) ** 2) * FACTOR
    return inner @ w, inner.T @ x


def test_gradients(jax, backend):
    function, (dx, dw) = backend.vjp(LAYER), expected_gradients()

    def loss(x, w):
        y, z, positive = function(x, w, factor=FACTOR)
        return (y * X).sum() + (z * positive).sum()

    for gradient in (jax.grad(loss, (0, 1)), jax.jit(jax.grad(jax.checkpoint(loss), (0, 1)))):
        assert_matches(tuple(map(np.asarray, gradient(X, W))), (dx + 2 * np.maximum(X, 0), dw), 1e-3)
    assert_matches(np.asarray(function(X, W, factor=FACTOR)[0]), np.tanh(FACTOR * X @ W.T), 1e-3)


def test_shard_map_adds_up_the_gradient_of_a_shared_weight(jax, backend):
    """Only Y gets a cotangent."""
    function, mesh = backend.vjp(LAYER, ["W"]), jax.sharding.Mesh(backend.devices[:2], ("rows",))
    sharded = jax.shard_map(
        lambda x, w: jax.lax.psum((function(x, w, factor=FACTOR)[0] * x).sum(), "rows"),
        mesh=mesh,
        in_specs=(jax.P("rows"), jax.P()),
        out_specs=jax.P(),
    )
    assert_matches(np.asarray(jax.jit(jax.grad(sharded, 1))(X, W)), expected_gradients()[1], 1e-3)


def test_a_derivative_is_never_lost(jax, backend):
    def total(function):
        return lambda x, w: function(x, w, factor=FACTOR)[0].sum()

    plain, by_w = total(backend.call(LAYER)), total(backend.vjp(LAYER, "W"))
    wrong = [
        ("has no gradient", jax.grad(plain)),
        ("has no gradient", jax.grad(jax.jit(plain), 1)),
        ("has no gradient", lambda x, w: jax.jvp(plain, (x, w), (x, w))),
        ("gives no gradient of X", jax.grad(by_w, (0, 1))),
        ("has no gradient", jax.grad(lambda x, w: jax.grad(by_w, 1)(x, w).sum(), 1)),
    ]
    for message, derivative in wrong:
        with pytest.raises(ts.ArgumentError, match=message):
            jax.eval_shape(derivative, X, W)
    with pytest.raises((TypeError, ts.ArgumentError), match=r"forward-mode|has no gradient"):
        jax.jvp(lambda w: by_w(X, w), (W,), (W,))
    stopped = jax.grad(lambda x: plain(jax.lax.stop_gradient(x), W) * x[0, 0])
    assert_matches(np.asarray(stopped(X)[0, 0]), np.tanh(FACTOR * X @ W.T).sum(), 1e-3)


def test_an_integer_result_needs_no_gradient(jax, backend):
    A = te.placeholder(X.shape, "float32", "A")
    mask = backend.call(ts.Operator([A], [te.compute(A.shape, lambda i, j: (A[i, j] > 0).astype("int32"), "M")]))
    assert_matches(np.asarray(jax.grad(lambda x: (mask(x) * x).sum())(X)), X > 0)


def test_the_passes_and_wrt_must_belong_together(jax, backend):
    from tilesched.jax import custom_vjp

    forward, backward = map(backend.kernel, ts.vjp(LAYER, ["W", "X"]))
    for wrt in (None, "W", ["X", "W"], ["W", "Q"]):
        with pytest.raises(ts.ArgumentError, match="returns dW and dX, which does not fit"):
            custom_vjp(forward, backward, wrt)
    with pytest.raises(ts.ArgumentError, match="is not the backward pass of"):
        custom_vjp(backward, forward)
    function = custom_vjp(forward, backward, [-1, 0])
    found = jax.grad(lambda x, w: (function(x, w, factor=FACTOR)[0] * X).sum(), (0, 1))(X, W)
    assert_matches(tuple(map(np.asarray, found)), expected_gradients(), 1e-3)
