"""Outputs in an input's memory, against NumPy. The emulator gives the two one region, and shuffles blocks and warps."""

import pickle

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator.launch import lower_once, run
from tests.support import RULE_TARGET, assert_matches, axis, build_quietly, by_rule, f32, small_integers
from tilesched.codegen.build import completed
from tilesched.ir.lowered.sync import Sync
from tilesched.ir.program import descend
from tilesched.lower.in_place import hazards
from tilesched.schedule.plain import schedule_plainly

pytestmark = pytest.mark.first_case_quick
RNG = np.random.default_rng(0)


def doubled(shape=(40, 64), updates=True):
    X = te.placeholder(shape, "float32", "X")
    Y = te.compute(shape, lambda i, j: X[i, j] * 2, "Y")
    return ts.Operator([X], [Y], updates={Y: X} if updates else None)


def elementwise(X):
    return [te.compute(X.shape, lambda i, j: X[i, j] * 2 + 1, "Y")], lambda x: [x * 2 + 1]


def siblings(X):
    Y, Z = te.compute(X.shape, lambda i, j: X[i, j] + 1, "Y"), te.compute(X.shape, lambda i, j: X[i, j] + 2, "Z")
    return [Y, Z], lambda x: [x + 1, x + 2]


def centred(X):
    total = te.compute(X.shape[:1], lambda i: te.sum(X[i, k := axis(X.shape[1])], axis=k), "total")
    return [te.compute(X.shape, lambda i, j: X[i, j] - total[i], "Y")], lambda x: [x - x.sum(1, keepdims=True)]


def flipped(X):
    return [te.compute(X.shape, lambda i, j: X[X.shape[0] - 1 - i, j], "Y")], lambda x: [x[::-1]]


def transposed(X):
    return [te.compute(X.shape, lambda i, j: X[j, i] + X[i, j], "Y")], lambda x: [x.T + x]


def first_row(X):
    return [te.compute(X.shape, lambda i, j: X[i, j] - X[0, j], "Y")], lambda x: [x - x[:1]]


def read_later(X):
    Y = te.compute(X.shape, lambda i, j: X[i, j] + 1, "Y")
    Z = te.compute(X.shape, lambda i, j: Y[j, i] * X[i, j] + Y[i, j], "Z")
    return [Y, Z], lambda x: [x + 1, (x + 1).T * x + x + 1]


def squared(X):
    k = axis(X.shape[1])
    return [te.compute(X.shape, lambda i, j: te.sum(X[i, k] * X[k, j], axis=k), "Y")], lambda x: [x @ x]


def scheduled(operator, plainly):
    if not plainly:
        return by_rule(operator)
    schedule_plainly(s := ts.Schedule(operator, RULE_TARGET))
    return s


def has_copy(s, name="X"):
    return f"{name}_old" in completed(s).program.by_name


def test_updates_are_part_of_the_declaration():
    operator = doubled((te.var("n"), 64))
    for other in (operator, operator.at({"n": 8}), pickle.loads(pickle.dumps(operator))):
        assert other.signature.updates == (("Y", "X"),)
    assert operator.at({"n": 40}).key == doubled().key != doubled(updates=False).key
    assert "updates" not in doubled(updates=False).to_json()
    x = np.ones((3, 64), "float32")
    assert (ts.interpret(operator, x) == 2).all() and (x == 1).all()


def test_mistaken_updates():
    X, H = te.placeholder((4,), "float32", "X"), te.placeholder((4,), "float16", "H")
    Y, Z = (te.compute((4,), lambda i: X[i] + 1, name) for name in "YZ")
    mistakes = {"same shape and dtype": {Y: H}, "maps X to Y": {X: Y}, "X twice": {Y: X, Z: X}, "a dict": [(Y, X)]}
    for words, updates in mistakes.items():
        with pytest.raises(ts.DeclarationError, match=words):
            ts.Operator([X, H], [Y, Z], updates=updates)


@pytest.mark.parametrize("plainly", [False, True])
@pytest.mark.parametrize(
    "declare", [flipped, elementwise, siblings, centred, transposed, first_row, read_later, squared]
)
def test_any_declaration_is_right(execute, declare, plainly):
    outputs, reference = declare(X := te.placeholder((72, 72), "float32", "X"))
    s = scheduled(ts.Operator([X], outputs, updates={outputs[0]: X}), plainly)
    x = small_integers((72, 72), "float32", RNG)
    found = execute(s, x.copy())
    for ours, theirs in zip(found if len(outputs) > 1 else [found], reference(x), strict=True):
        assert_matches(ours, theirs)
    assert has_copy(s) == (declare not in (elementwise, centred, siblings))


def test_the_emulator_shows_an_unsafe_alias():
    outputs, reference = flipped(X := te.placeholder((72, 72), "float32", "X"))
    s, x = by_rule(ts.Operator([X], outputs)), small_integers((72, 72), "float32", RNG)
    assert not np.array_equal(run(*lower_once(s), x, aliases=[("Y", "X")]), *reference(x))
    assert "another thread or block" in hazards(completed(s).program)[0][2]


def test_an_update_waits_for_the_launches_that_read_its_input(execute):
    step, X = te.placeholder((1,), "float32", "step"), te.placeholder((3000,), "float32", "X")
    after, Y = te.compute((1,), lambda i: step[i] + 1, "after"), te.compute(X.shape, lambda i: X[i] * step[0], "Y")
    s = scheduled(ts.Operator([step, X], [after, Y], updates={after: step}), plainly=True)
    x = small_integers((3000,), "float32", RNG)
    assert_matches(execute(s, np.full(1, 3, "float32"), x), ([4], x * 3))
    assert list(s.program.operations) == ["after", "Y"] and not has_copy(s, "step")


def test_two_inputs_swap(execute):
    A, B = (te.placeholder((300,), "float32", name) for name in "AB")
    Y, Z = te.compute((300,), lambda i: B[i], "Y"), te.compute((300,), lambda i: A[i], "Z")
    a, b = np.arange(600, dtype="float32").reshape(2, 300)
    found = execute(by_rule(ts.Operator([A, B], [Y, Z], updates={Y: A, Z: B})), a.copy(), b.copy())
    assert np.array_equal(found, [b, a])


@pytest.mark.parametrize("size", [3000, 8, 1])
def test_an_optimizer_step_is_one_launch(execute, size):
    P, M, V, G = inputs = [te.placeholder((size,), "float32", name) for name in "PMVG"]
    M1 = te.compute((size,), lambda i: M[i] * 0.5 + G[i], "M1")
    V1 = te.compute((size,), lambda i: V[i] * 0.25 + G[i] * G[i], "V1")
    P1 = te.compute((size,), lambda i: P[i] - M1[i] * V1[i], "P1")
    s = by_rule(ts.Operator(inputs, [P1, M1, V1], updates={P1: P, M1: M, V1: V}))
    p, m, v, g = arrays = small_integers((4, size), "float32", RNG)
    m, v = m * 0.5 + g, v * 0.25 + g * g
    assert np.array_equal(execute(s, *arrays.copy()), [p - m * v, m, v])
    assert len(lower_once(s)[1]) == 1


def test_threads_that_load_one_element_wait_for_one_another(execute):
    outputs, reference = centred(X := te.placeholder((2, 8), "float32", "X"))
    s = ts.Schedule(ts.Operator([X], outputs, updates={outputs[0]: X}), RULE_TARGET)
    s.bind(rows := s.split(s.axes("Y")[0], 1)[0])
    s.compute_at("total", rows)
    s.cache_read("X", "register")
    x = small_integers((2, 8), "float32", RNG)
    assert_matches(execute(s, x.copy()), *reference(x))
    (launch,) = lower_once(s)[1]
    assert any(isinstance(node, Sync) for stream in launch.unit.streams.values() for node, _ in descend(stream))


@pytest.mark.parametrize("shape", [(20, 256), (3, 70_000), (5, te.var("n"))], ids=str)
def test_a_row_norm_may_overwrite_its_input(shape):
    outputs, reference = centred(X := te.placeholder(shape, "float32", "X"))
    s, x = (
        by_rule(ts.Operator([X], outputs)),
        small_integers([n if isinstance(n, int) else 3000 for n in shape], "float32", RNG),
    )
    assert hazards(completed(s).program) == (("Y", "X", ""),)
    assert_matches(run(*lower_once(s), x, aliases=[("Y", "X")]), *reference(x))


@pytest.mark.parametrize("target", ["sm_90a", "sm_80", "sm_100a"])
def test_a_gemm_may_overwrite_its_residual_but_no_operand(target):
    A, B, R = inputs = [te.placeholder((256, 256), "float16", name) for name in "ABR"]
    k = axis(256)
    C = te.compute(A.shape, lambda i, j: te.sum(f32(A[i, k]) * f32(B[j, k]), axis=k), "C")
    Y = te.compute(A.shape, lambda i, j: (C[i, j] + f32(R[i, j])).astype("float16"), "Y")
    s = by_rule(ts.Operator(inputs, [Y]), target=target)
    assert build_quietly(s).plan.variants[0].in_place == {("Y", "R")}
    a, b, r = arrays = small_integers((3, 256, 256), "float16", RNG)
    assert_matches(
        run(*lower_once(s), *arrays, aliases=[("Y", "R")]), (a.astype("float32") @ b.T + r).astype("float16")
    )


@pytest.mark.parametrize("declare", [flipped, siblings])
@pytest.mark.parametrize("where", ["here", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_check_and_benchmark(declare, where):
    outputs, _ = declare(X := te.placeholder((72, 72), "float32", "X"))
    kernel = build_quietly(by_rule(ts.Operator([X], outputs, updates={outputs[0]: X})))
    verdict = ts.check(kernel, x := np.ones((72, 72), "float32"))
    assert (x == 1).all()
    if where == "gpu":
        assert verdict.evidence == "executed" and ts.benchmark(kernel) > 0
