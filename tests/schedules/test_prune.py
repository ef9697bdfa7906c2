"""Epilogues that write a 2:4 tensor, and Rubin's instructions for that."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import axis, build_quietly, by_rule, choosing, f32, launches_of, lowered_to
from tilesched.codegen import nvrtc
from tilesched.ir.dtypes import numpy_type
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedules import compress_2to4, default_rule, expand_2to4, prune_2to4

NARROW = ["bfloat16", "float16", "float8_e4m3fn", "float8_e5m2"]


def pruned(x):
    """The dense tensor, its values and their positions, by sorting each group in Python."""
    dense, positions = np.zeros_like(x), []
    for at in np.ndindex(len(x), x.shape[1] // 4):
        group = x[at[0], 4 * at[1] :][:4].astype("float64").tolist()
        order = sorted(range(4), key=lambda n: (group[n] == group[n], -abs(group[n]) if group[n] == group[n] else 0))
        positions += sorted(order[:2])
    columns = np.reshape(positions, (len(x), -1)) + np.arange(x.shape[1] // 2) // 2 * 4
    np.put_along_axis(dense, columns, values := np.take_along_axis(x, columns, 1), 1)
    np.put_along_axis(marks := np.zeros(x.shape), columns, 1, 1)
    return dense, values, compress_2to4(marks)[1]


def data(shape, dtype):
    """With ties and NaN, and infinities unless a cast to the type saturates."""
    options = [0, 1, -1, 2, -2, 3, 0.5, -6, np.nan, *([] if "float8" in dtype else [np.inf, -np.inf])]
    return np.random.default_rng(0).choice(options, shape).astype(numpy_type(dtype))


def assert_same(found, expected):
    for x, y in zip(found, expected, strict=True):
        np.testing.assert_array_equal(x.astype("float64"), y.astype("float64"))


def assert_assembles(s, instruction):
    assert instruction in lowered_to(s)
    if nvrtc.knows(s.target):
        assert f"{instruction}." in build_quietly(s).ptx


def pruning(shape, dtype):
    return ts.Operator([X := te.placeholder(shape, dtype, "X")], list(prune_2to4(X)))


def expanding(values, metadata):
    V, M = (te.placeholder(x.shape, x.dtype.name, name) for x, name in ((values, "V"), (metadata, "M")))
    return ts.Operator([V, M], [expand_2to4(V, M)])


def pruned_matmul(m, n, k, rounded):
    A, B, r = te.placeholder((m, k), "bfloat16", "A"), te.placeholder((n, k), "bfloat16", "B"), axis(k)
    P = te.compute((m, n), lambda i, j: te.sum(f32(A[i, r]) * f32(B[j, r]), r), "P")
    Y = te.compute((m, n), lambda i, j: te.max(P[i, j], -9.0).astype("bfloat16"), "Y") if rounded else P
    return ts.Operator([A, B], list(prune_2to4(Y, "bfloat16")))


def check_matmul(execute, s, m, n, k, rounded):
    a, b = (np.random.default_rng(rows).integers(-2, 3, (rows, k)).astype("float32") for rows in (m, n))
    found = execute(s, a.astype(numpy_type("bfloat16")), b.astype(numpy_type("bfloat16")))
    assert_same(found, pruned(np.maximum(a @ b.T, -9) if rounded else a @ b.T)[1:])


@pytest.mark.first_case_quick
@pytest.mark.parametrize("rule", [default_rule, schedule_plainly])
@pytest.mark.parametrize("shape, dtype", [((9, 132), "float32"), ((33, 256), "bfloat16"), ((2, 4), "float8_e5m2")])
def test_a_tensor_is_pruned_and_expanded(execute, shape, dtype, rule):
    dense, *compressed = pruned(x := data(shape, dtype))
    assert_same(execute(by_rule(pruning(shape, dtype), rule), x), compressed)
    assert_same(ts.interpret(pruning(shape, dtype), x), compressed)
    assert_same([execute(by_rule(expanding(*compressed), rule), *compressed)], [dense])


@pytest.mark.first_case_quick
@pytest.mark.parametrize("target", ["sm_90a", "sm_100a", "sm_120a", "sm_80"])
@pytest.mark.parametrize("rounded", [True, False])
def test_an_epilogue_prunes_in_the_matmuls_launch(execute, rounded, target):
    s = by_rule(pruned_matmul(150, 256, 72, rounded), target=target)
    assert len(launches_of(s)) == 1
    check_matmul(execute, s, 150, 256, 72, rounded)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("dtype", NARROW)
def test_rubin_compresses_and_expands(execute, dtype):
    dense, *compressed = pruned(x := data((5, 136), dtype))
    s = by_rule(pruning(x.shape, dtype), chooser=choosing(spcompress=True), target="sm_107a")
    assert_assembles(s, "spcompress")
    assert_same(execute(s, x), compressed)
    s = by_rule(expanding(*compressed), chooser=choosing(spdecompress=True), target="sm_107a")
    assert_assembles(s, "spdecompress")
    assert_same([execute(s, *compressed)], [dense])


@pytest.mark.first_case_quick
@pytest.mark.parametrize("instruction", ["tcgen05.ld.spcompress", "spcompress"])
@pytest.mark.slow_to_simulate
def test_rubin_prunes_in_an_epilogue(execute_or_simulate, instruction):
    op = pruned_matmul(100, 128, 64, rounded := instruction == "spcompress")
    assert instruction not in lowered_to(by_rule(op, target="sm_107a"))
    s = by_rule(op, chooser=choosing(**{instruction: True}, columns=32), target="sm_107a")
    assert instruction in lowered_to(s) and len(launches_of(s)) == 1
    assert_assembles(s, instruction)
    check_matmul(execute_or_simulate, s, 100, 128, 64, rounded)


@pytest.mark.slow_to_simulate
def test_the_simulator_agrees_on_expanding(execute_or_simulate):
    dense, *compressed = pruned(data((2, 16), "bfloat16"))
    s = ts.Schedule(expanding(*compressed), "sm_107a")
    s.tensorize("dense", "spdecompress")
    assert_same([execute_or_simulate(s, *compressed)], [dense])


@pytest.mark.parametrize(
    "target, dtype, instruction, words",
    [
        ("sm_107f", "float16", "spcompress", "that is for sm_107a"),
        ("sm_107a", "float32", "spcompress", "8- or 16-bit floats"),
        ("sm_107a", "float16", "spdecompress", "as expand_2to4 does"),
        ("sm_107a", "float32", "tcgen05.ld.spcompress", "accumulator in TMEM"),
    ],
)
def test_refusals(target, dtype, instruction, words):
    with pytest.raises(ts.ScheduleError, match=words):
        ts.Schedule(pruning((8, 128), dtype), target).tensorize("values", instruction)


@pytest.mark.parametrize("shape, dtype", [((4, 6), "float16"), ((4, te.var("n")), "float16"), ((4, 8), "int8")])
def test_only_whole_groups_of_floats_are_pruned(shape, dtype):
    with pytest.raises(ts.ArgumentError, match="floats, in rows of a constant multiple of 4"):
        pruning(shape, dtype)
