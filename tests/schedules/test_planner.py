"""What the planner fuses, with each result held against NumPy."""

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import assert_matches, axis, by_rule, choosing, f32, inputs_for, launches_of, simulated, widened
from tests.support.graphs import softmax_of
from tilesched.ir.dtypes import numpy_type
from tilesched.schedules import gemm
from tilesched.schedules.planner.partition import partition

pytestmark = pytest.mark.first_case_quick
TARGETS = ["sm_90a", "sm_80", "sm_100a"]


def tensors(**shapes):
    return [te.placeholder(shape, "float16", name) for name, shape in shapes.items()]


def times(A, B):
    k = axis(A.shape[1])
    return te.compute((A.shape[0], B.shape[0]), lambda i, j: te.sum(f32(A[i, k]) * f32(B[j, k]), k))


def half(X):
    return topi.cast(X, "float16")


def interleaved(p):
    return np.stack([-p[:, 1::2], p[:, ::2]], -1).reshape(p.shape)


# What follows a matmul of 136 x 128, in TE and in NumPy.
EPILOGUES = {
    "row maximum": (lambda P: [topi.max(P, 1)], lambda p: [p.max(1)]),
    "column sum": (lambda P: [topi.sum(P, 0)], lambda p: [p.sum(0)]),
    "stored with its row sums": (lambda P: [half(P), topi.sum(P * P, 1)], lambda p: [p, (p * p).sum(1)]),
    "softmax": (lambda P: [topi.nn.softmax(P)], lambda p: [softmax_of(p)]),
    "argmax": (lambda P: [topi.argmax(P, 1)], lambda p: [p.argmax(1)]),
    "centred": (lambda P: [P - topi.sum(P, 1, True) / 128], lambda p: [p - p.mean(1, keepdims=True)]),
    "norm of each head": (
        lambda P: [(H := topi.reshape(P, (136, 2, 64))) / (topi.max(H * H, 2, True) + 1)],
        lambda p: [(h := p.reshape(136, 2, 64)) / ((h * h).max(2, keepdims=True) + 1)],
    ),
    "joined gate": (
        lambda P: [te.compute((136, 64), lambda i, j: P[i, j] * P[i, j + 64])],
        lambda p: [p[:, :64] * p[:, 64:]],
    ),
    "rotated halves": (
        lambda P: [te.compute(P.shape, lambda i, j: P[i, j] + P[i, j // 64 * 64 + (j + 32) % 64] * 2)],
        lambda p: [p + np.roll(p.reshape(136, 2, 64), 32, 2).reshape(p.shape) * 2],
    ),
    "three slices": (
        lambda P: [half(x) for x in topi.split(P, [64, 104], 1)],
        lambda p: np.split(p, [64, 104], 1),
    ),
    "stored both ways": (lambda P: [half(topi.transpose(P)), half(P)], lambda p: [p.T, p]),
    "transposed heads": (
        lambda P: [half(topi.transpose(topi.reshape(P, (2, 68, 4, 32)), (0, 2, 1, 3)))],
        lambda p: [p.reshape(2, 68, 4, 32).transpose(0, 2, 1, 3)],
    ),
}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("name", EPILOGUES)
def test_an_epilogue_shares_the_kernel_of_its_matmul(name, target, execute):
    (declare, reference), (A, B) = EPILOGUES[name], tensors(A=(136, 48), B=(128, 48))
    s = by_rule(operator := ts.Operator([A, B], declare(times(A, B))), chooser=choosing(parts=1), target=target)
    a, b = widened(inputs := inputs_for(operator))
    assert len(launches_of(s)) == 1
    assert_matches(execute(s, *inputs), tuple(reference(a @ b.T)), 1e-5)


@pytest.mark.parametrize("target", TARGETS)
def test_a_stream_is_shared_by_several_blocks(target, execute):
    A, B = tensors(A=(40, 32), B=(1100, 32))
    P = times(A, B)
    peak = topi.max(P, 1, True)
    outputs = [half(P), peak + topi.log(topi.sum(topi.exp(P - peak), 1, True))]
    s = by_rule(operator := ts.Operator([A, B], outputs), chooser=choosing(parts=3), target=target)
    a, b = widened(inputs := inputs_for(operator))
    assert len(launches_of(s)) == 2
    assert_matches(execute(s, *inputs), (a @ b.T, np.logaddexp.reduce(a @ b.T, 1, keepdims=True)), 1e-5)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_the_key_and_value_gradients_of_attention_are_one_kernel(target, execute):
    Q, K, V, G = tensors(Q=(136, 64), K=(72, 64), V=(72, 64), G=(136, 64))
    shift, S, dP = te.placeholder((136,), "float32", "shift"), times(Q, K), times(G, V)
    P = te.compute(S.shape, lambda i, j: te.exp(S[i, j] / 64 - shift[i]))
    dS = half(te.compute(S.shape, lambda i, j: P[i, j] * (dP[i, j] - shift[i]) / 64))

    def transposed_times(W, X):
        i = axis(136, "i")
        return te.compute((72, 64), lambda j, e: te.sum(f32(W[i, j]) * f32(X[i, e]), i))

    operator = ts.Operator([Q, K, V, G, shift], [transposed_times(dS, Q), transposed_times(half(P), G)])
    s = by_rule(operator, chooser=choosing(parts=1), target=target)
    q, k, v, g, c = widened(inputs := inputs_for(operator))
    p = np.exp(q @ k.T / 64 - c[:, None])
    assert len(launches_of(s)) == 1
    assert_matches(execute(s, *inputs), ((p * (g @ v.T - c[:, None]) / 64).T @ q, p.T @ g), 4e-3)


def test_stores_that_different_threads_issue_are_awaited_apart(execute):
    """Each warp stores its own rows of the one result, and one thread the whole transposed tile of the other."""
    A, B = tensors(A=(304, 32), B=(32, 32))
    operator = ts.Operator([A, B], [half(topi.transpose(P := times(A, B))), half(P)])
    s = by_rule(operator, target="sm_90a")
    a, b = widened(inputs := inputs_for(operator))
    assert_matches(execute(s, *inputs), (b @ a.T, a @ b.T))


@pytest.mark.parametrize("target", TARGETS)
def test_a_result_whose_batch_comes_last(target, execute):
    (A, B), k = tensors(A=(3, 72, 32), B=(136, 32)), axis(32)
    operator = ts.Operator(
        [A, B], [te.compute((72, 136, 3), lambda i, j, b: te.sum(f32(A[b, i, k]) * f32(B[j, k]), k))]
    )
    a, b = widened(inputs := inputs_for(operator))
    s = by_rule(operator, target=target)
    assert launches_of(s)
    assert_matches(execute(s, *inputs), (a @ b.T).transpose(1, 2, 0))


def test_heads_side_by_side_need_no_reshape(execute):
    (Q, K, V), d, j = tensors(Q=(70, 144), K=(90, 144), V=(90, 144)), axis(72), axis(90, "j")
    S = te.compute((2, 70, 90), lambda h, i, j: te.sum(f32(Q[i, h * 72 + d]) * f32(K[j, h * 72 + d]), d))
    P = half(topi.nn.softmax(S / 16))
    operator = ts.Operator(
        [Q, K, V], [te.compute((70, 144), lambda i, c: te.sum(f32(P[c // 72, i, j]) * f32(V[j, c]), j))]
    )
    inputs, s = inputs_for(operator), by_rule(operator)
    q, k, v = (x.reshape(-1, 2, 72).swapaxes(0, 1) for x in widened(inputs))
    expected = (softmax_of(q @ k.swapaxes(1, 2) / 16) @ v).swapaxes(0, 1).reshape(70, 144)
    assert not any(x.shape[-2:] == S.shape[-2:] and x.memory == "global" for x in s.program.buffers)
    assert launches_of(s)
    assert_matches(execute(s, *inputs), expected, 4e-3)


@pytest.mark.parametrize(
    ("shape", "axes"), [((300, 500), None), ((3000, 40), 0), ((2, 70001), 1), ((3, 90, 400), (0, 2))]
)
def test_a_reduction_with_few_results_is_shared_by_many_blocks(shape, axes, execute):
    X = te.placeholder(shape, "float32", "X")
    s = by_rule(operator := ts.Operator([X], [topi.sum(X * X, axes) + 1, topi.max(X, axes)]))
    (x,) = inputs_for(operator)
    assert launches_of(s)[0].unit.clusters.high >= 8
    assert_matches(execute(s, x), ((x * x).sum(axes) + 1, x.max(axes)))


def test_a_norm_fuses_with_the_gather_and_reshape_before_it(execute):
    table, ids = te.placeholder((50, 4, 16), "float16", "table"), te.placeholder((9,), "int32", "ids")
    X = te.compute((9, 64), lambda i, j: f32(table[ids[i], j // 16, j % 16]))
    s = by_rule(operator := ts.Operator([table, ids], [X - topi.max(X, 1, True)]))
    rows, at = inputs_for(operator)[0], np.arange(9, dtype="int32") * 5
    assert len(launches_of(s)) == len(s.program.readers("table")) == 1
    assert "ld.global.v2.b32" in ts.build(s).ptx  # four halves, for each vector of the float32 result
    assert_matches(execute(s, rows, at), (x := rows[at].reshape(9, 64)) - x.max(1, keepdims=True))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize("in_loads", [True, False])
def test_a_matmul_gathers_its_rows_as_it_loads_them(in_loads, target, execute):
    (table, B), ids = tensors(table=(50, 200), B=(136, 200)), te.placeholder((150,), "int64", "ids")
    operator = ts.Operator([table, B, ids], [times(te.compute((150, 200), lambda i, k: table[ids[i], k]), B)])
    s = by_rule(operator, chooser=choosing(gather=in_loads), target=target)
    (rows, b, _), at = inputs_for(operator), np.arange(150) * 7 % 53 - 1
    picked = np.where(((at >= 0) & (at < 50))[:, None], rows[at % 50], 0)
    assert len(launches_of(s)) == (1 if in_loads else 2)
    assert_matches(execute(s, rows, b, at), picked.astype("float64") @ b.T)


@pytest.mark.parametrize(("target", "choices"), [("sm_90a", {}), ("sm_80", {"stages": 2})])
def test_gathered_rows_in_a_stream(target, choices, execute):
    (table, B), ids = tensors(table=(50, 192), B=(600, 192)), te.placeholder((40,), "int32", "ids")
    P = times(te.compute((40, 192), lambda i, k: table[ids[i], k]), B)
    operator = ts.Operator([table, B, ids], [topi.max(P, 1)])
    s = by_rule(operator, chooser=choosing(parts=1, columns=64, **choices), target=target)
    (rows, b, _), at = inputs_for(operator), np.arange(40, dtype="int32")[::-1]
    assert_matches(execute(s, rows, b, at), (rows[at].astype("float64") @ b.T).max(1))


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("tokens", [21, 32])
def test_a_weight_gradient_over_batches_that_one_operand_flattens(tokens, target, execute):
    (G, X), b, t, r = tensors(G=(3 * tokens, 64), X=(3, tokens, 256)), axis(3, "b"), axis(tokens, "t"), axis(3 * tokens)
    outputs = [
        te.compute((64, 256), lambda n, k: te.sum(f32(G[b * tokens + t, n]) * f32(X[b, t, k]), [b, t])),
        te.compute((64, 256), lambda n, k: te.sum(f32(G[r, n]) * f32(X[r // tokens, r % tokens, k]), r)),
    ]
    g, x = widened(inputs := inputs_for(ts.Operator([G, X], outputs)))
    for output in outputs:
        s = by_rule(ts.Operator([G, X], [output]), target=target)
        assert launches_of(s)
        assert_matches(execute(s, *inputs), g.T @ x.reshape(-1, 256))


@pytest.mark.parametrize("target", TARGETS)
def test_a_float32_matmul_keeps_its_accuracy_on_the_tensor_cores(target, execute):
    s = by_rule(gemm(72, 136, 520, "float32", "nn"), chooser=choosing(parts=1), target=target)
    rng = np.random.default_rng(0)
    a, b = rng.standard_normal((72, 520), "float32") * 2.0**70, rng.standard_normal((520, 136), "float32") / 2.0**60
    a[1, 3], a[2, 5], a[3], b[7, 9] = np.inf, np.nan, 0, -np.inf
    with np.errstate(invalid="ignore"):
        expected, single = a.astype("float64") @ b, np.add.accumulate(a[:, :, None] * b, 1)[:, -1]
    found, finite = execute(s, a, b), np.isfinite(expected)
    assert len(launches_of(s)) == 2  # both operands are split in one
    np.testing.assert_array_equal(found[~finite], expected[~finite])
    assert np.linalg.norm(found[finite] - expected[finite]) <= np.linalg.norm(single[finite] - expected[finite])


def test_an_intermediate_is_stored_in_its_declared_type(execute):
    A, B = (te.placeholder(shape, "bfloat16") for shape in ((8, 16), (520, 16)))
    k = axis(16)
    P = te.compute((8, 520), lambda i, j: te.sum(A[i, k] * B[j, k], k), "P")
    s = by_rule(operator := ts.Operator([A, B], [te.compute((8, 520), lambda i, j: f32(P[7 - i, 519 - j]))]))
    a, b = widened(inputs := inputs_for(operator))
    assert s.program.by_name["P"].dtype == "bfloat16"
    assert_matches(execute(s, *inputs), (a @ b.T).astype(numpy_type("bfloat16")).astype("float64")[::-1, ::-1])


@pytest.mark.simulator
@pytest.mark.slow_to_simulate
@pytest.mark.parametrize("name", ["stored with its row sums", "column sum", "rotated halves", "transposed heads"])
def test_an_epilogue_in_the_simulator(name):
    test_an_epilogue_shares_the_kernel_of_its_matmul(name, "sm_100a", simulated)


@pytest.mark.simulator
@pytest.mark.slow_to_simulate
@pytest.mark.parametrize(
    "test", [test_a_stream_is_shared_by_several_blocks, test_a_float32_matmul_keeps_its_accuracy_on_the_tensor_cores]
)
def test_several_launches_in_the_simulator(test):
    test("sm_100a", simulated)


def test_block_scales_of_which_one_tensor_has_a_single_row(execute):
    operator = gemm(130, 128, 512, "e4m3", scales="1x128+128x128")
    a, b, sa, sb = widened(inputs := inputs_for(operator))
    assert_matches(execute(by_rule(operator), *inputs), (a * sa.repeat(128, 1)) @ (b * sb.repeat(128, 1)).T)


@pytest.mark.parametrize("target", TARGETS)
def test_flattened_batches_of_any_length_are_loaded_and_stored_in_place(target, execute):
    X, W = tensors(X=(3, 50, 64), W=(2048, 64))
    operator = ts.Operator([X, W], [topi.reshape(half(times(topi.reshape(X, (150, 64)), W)), (3, 50, 2048))])
    s, (x, w) = by_rule(operator, target=target), widened(inputs := inputs_for(operator))
    copies = {op.instruction for op in s.program.operations.values() if op.instruction and not op.combiner}
    assert copies == ({"cp.async"} if target == "sm_80" else {"tma load", "tma store"})
    assert len(launches_of(s)) == 1
    assert_matches(execute(s, *inputs), x @ w.T, 1e-5)


def test_a_slice_of_normed_heads_is_read_once_and_along_its_rows(execute):
    (X,), k = tensors(X=(6, 256)), axis(64)
    peak = te.compute((6, 4), lambda i, h: te.max(f32(X[i, h * 64 + k]), k))
    operator = ts.Operator([X], [te.compute((6, 128), lambda i, j: f32(X[i, j + 128]) - peak[i, j // 64 + 2])])
    s, (x,) = by_rule(operator), widened(inputs := inputs_for(operator))
    assert len(s.program.readers("X")) == 1
    assert_matches(execute(s, *inputs), (x - x.reshape(6, 4, 64).max(2).repeat(64, 1))[:, 128:], 1e-5)


def test_an_untuned_sum_of_gathered_columns_fills_the_gpu():
    (E,), ids, k = tensors(E=(32000, 4096)), te.placeholder((4096,), "int32", "ids"), axis(4096)
    total = te.compute((4096,), lambda j: te.sum(f32(E[ids[k], j]), k))
    first, *_ = ts.compile(ts.Operator([E, ids], [total]), "h100").report().launches
    assert first.clusters.low >= 132


def matmuls_with_column_sums(inputs, outputs):
    s = ts.Schedule(ts.Operator(inputs, outputs), "h100")
    return sum(kernel.estimate.sums_columns for kernel in partition(s.program, s.target).groups)


def stored_with_column_sums(m, n, k):
    C, D = tensors(C=(m, k), D=(n, k))
    return [C, D], [stored := half(times(C, D)), topi.sum(topi.cast(stored, "float32"), 0)]


@pytest.mark.parametrize("m, n, k, pays", [(65536, 256, 128, True), (16384, 3072, 768, False)])
def test_column_sums_join_only_a_short_mainloop(m, n, k, pays):
    """On an H100 the fused kernel takes 0.78 and 1.11 of the time of a GEMM and a reduction after it."""
    assert matmuls_with_column_sums(*stored_with_column_sums(m, n, k)) == pays


def norm_after_a_matmul(m, n, k):
    """The shape of a norm's backward pass: the matmul's result is summed down its columns, and along its rows."""
    (A, B, X, W), r, c = tensors(A=(m, k), B=(n, k), X=(m, n), W=(n,)), axis(m), axis(n)
    dy = half(times(A, B))
    dw = te.compute((n,), lambda j: te.sum(f32(dy[r, j]) * f32(X[r, j]), r))
    scaled = te.compute((m, n), lambda i, j: dy[i, j] * W[j])
    dot = te.compute((m,), lambda i: te.sum(f32(scaled[i, c]) * f32(X[i, c]), c))
    dx = te.compute((m, n), lambda i, j: (f32(scaled[i, j]) - f32(X[i, j]) * dot[i] / 1024).astype("float16"))
    return [A, B, X, W], [dw, dx]


@pytest.mark.parametrize("k", [256, 512, 8192])
def test_column_sums_go_to_a_later_kernel_that_reads_the_matrix_anyway(k):
    inputs, outputs = norm_after_a_matmul(8192, 2048, k)
    assert matmuls_with_column_sums(inputs, outputs) == 0
    others, results = stored_with_column_sums(65536, 256, 128)  # beside a matmul where fusing pays
    assert matmuls_with_column_sums(inputs + others, outputs + results) == 1


@pytest.mark.parametrize("shape, is_fused", [((77, 520, 40), True), ((4099, 1032, 40), False)])
def test_a_matmul_that_is_summed_both_ways(shape, is_fused, execute):
    graph = norm_after_a_matmul(*shape)
    assert matmuls_with_column_sums(*graph) == is_fused
    a, b, x, w = widened(inputs := inputs_for(operator := ts.Operator(*graph)))
    dy = (a @ b.T).astype("float16").astype("float64")
    dx = dy * w - x * (dy * w * x).sum(1, keepdims=True) / 1024  # a power of two keeps float32 exact
    assert_matches(execute(by_rule(operator), *inputs), ((dy * x).sum(0), dx))
