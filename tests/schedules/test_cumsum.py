"""Cumulative sums, products and extrema, in chunks that a warp holds."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import assert_matches, by_rule, inputs_for, launches_of, lowered_to, slow_to_simulate, workspace_of
from tilesched.schedules import cumsum, cumulative


@pytest.mark.first_case_quick
@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
@pytest.mark.parametrize(
    "m, n, dtype, axis",
    [
        (5, 2100, "float32", -1),
        (3, 777, "bfloat16", -1),
        (70, 45, "float32", 0),
        (1, 40000, "int32", -1),
        (9, 20, "int64", -1),
        (2, 300, "int8", -1),
        ("m", "n", "float16", -1),
        ("m", "n", "float64", 0),
        (3, 1, "float32", -1),
        (3, 0, "float32", -1),
    ],
)
def test_cumsum(execute, m, n, dtype, axis, target):
    (x,) = inputs_for(op := cumsum(m, n, dtype, axis), **({"m": 37, "n": 1100} if m == "m" else {}))
    x = x * 2**28 if dtype == "int32" else x  # it wraps
    expected = x.astype("float64").cumsum(axis) if "float" in dtype else x.cumsum(axis, dtype)
    assert_matches(execute(by_rule(op, target=target), x), expected)
    assert_matches(ts.interpret(op, x), expected)


@pytest.mark.parametrize("rows", slow_to_simulate(5))
def test_on_blackwell(execute_or_simulate, rows):
    (x,) = inputs_for(op := cumsum(rows, 200))
    assert_matches(execute_or_simulate(s := by_rule(op, target="sm_100a"), x), x.cumsum(1))
    assert "warp scan" in lowered_to(s)


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "step, reference", [(te.max, np.maximum), (te.min, np.minimum), (lambda a, b: b * a, np.multiply)]
)
def test_tvms_own_form_with_other_combiners(execute, step, reference):
    X, state = (te.placeholder((90, 3), "float32", name) for name in ("X", "state"))
    update = te.compute(X.shape, lambda t, i: step(state[t - 1, i], X[t, i]))
    op = ts.Operator([X], [te.scan(te.compute((1, 3), lambda _, i: X[0, i]), update, state)])
    x = np.random.default_rng(0).choice([-2, -1, -0.5, 0.5, 1, 2], (90, 3)).astype("float32")
    x[50, 1] = np.nan
    assert_matches(execute(s := by_rule(op), x), reference.accumulate(x))
    assert "warp scan" in lowered_to(s)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("n", [100, 1500])
@pytest.mark.parametrize("first, stop", [(0, 1), (0, 0), (None, 0), (None, 1)])
def test_a_sum_over_a_prefix_or_a_suffix_is_a_scan_too(execute, n, first, stop):
    def total(i, j):
        k = te.reduce_axis((0, j + stop) if first == 0 else (j + stop, n), "k")
        return te.sum(X[i, k], k)

    X = te.placeholder((3, n), "float32", "X")
    (x,) = inputs_for(op := ts.Operator([X], [te.compute(X.shape, total)]))
    expected = x.cumsum(1) - x * (1 - stop) if first == 0 else x[:, ::-1].cumsum(1)[:, ::-1] - x * stop
    assert_matches(execute(s := by_rule(op), x), expected)
    assert_matches(execute(ts.Schedule(op, s.target), x), expected)
    assert "warp scan" in lowered_to(s)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("n", [1300, "n"])
def test_the_gradient_is_a_cumulative_sum_from_the_end(execute, n):
    backward = ts.vjp(cumsum(3, n))[1]
    (dy,) = inputs_for(cumsum(3, 1300))
    assert_matches(execute(s := by_rule(backward), dy, dy, dy), dy[:, ::-1].cumsum(1)[:, ::-1])
    assert "warp scan" in lowered_to(s)


def test_many_rows_take_one_pass_with_their_prologue_and_epilogue():
    X = te.placeholder((4096, 32768), "bfloat16", "X")
    total = cumulative(te.compute(X.shape, lambda i, j: te.exp(X[i, j].astype("float32"))))
    s = by_rule(ts.Operator([X], [te.compute(X.shape, lambda i, j: te.log(total[i, j]).astype("bfloat16"))]))
    assert len(launches_of(s)) == 1


@pytest.mark.first_case_quick
@pytest.mark.parametrize("shape", [(100,), (9,), (512,), (3000,), (1, 100), (37, 100), (37, 256), (3, 5, 33)], ids=str)
def test_short_rows_and_vectors_take_one_launch(execute, shape):
    X = te.placeholder(shape, "float32", "X")
    (x,) = inputs_for(op := ts.Operator([X], [cumulative(X)]))
    s = by_rule(op)
    assert len(launches_of(s)) == 1
    assert_matches(execute(s, x), x.astype("float64").cumsum(-1))


@pytest.mark.first_case_quick
@pytest.mark.parametrize("shape, dtype", [((128, 3), "float64"), ((300, 33), "float32")])
def test_columns_too_long_for_a_threads_registers_are_stored(execute, shape, dtype):
    total = cumulative(X := te.placeholder(shape, dtype, "X"), 0)
    (x,) = inputs_for(op := ts.Operator([X], [te.compute(shape, lambda i, j: total[shape[0] - 1, j] - total[i, j])]))
    expected = x.astype("float64").cumsum(0)
    assert_matches(execute(by_rule(op), x), expected[-1] - expected)


@pytest.mark.slow
@pytest.mark.parametrize("axes", [(2, 0), (2, 1), (0, 2)], ids=str)
def test_sums_along_two_axes_share_a_kernel_only_if_they_fit(execute, axes):
    X = te.placeholder((33, 7, 32), "float64", "X")
    (x,) = inputs_for(op := ts.Operator([X], [cumulative(cumulative(X, axes[0], "Y"), axes[1], "Z")]))
    assert_matches(execute(by_rule(op), x), x.cumsum(axes[0]).cumsum(axes[1]))


def test_a_row_too_long_for_look_back_is_still_shared_among_blocks():
    s = by_rule(cumsum(1, 2**29))
    assert launches_of(s)[-1].unit.clusters.high >= 2**13 and workspace_of(s) < 4 * 2**29 / 200


@pytest.mark.parametrize(
    "misuse",
    [
        lambda s, loop: s.split(loop, 2),
        lambda s, loop: s.rfactor(loop, 2),
        lambda s, loop: s.rfactor(s.axes("sums_states")[-1], 64),
        lambda s, loop: s.bind(loop),
    ],
)
def test_no_primitive_reorders_the_steps_of_a_carried_state(misuse):
    s = ts.Schedule(cumsum(4, 4096), "sm_90a")
    s.chunk_scan("sums", 512)
    s.compute_inline("sums_chunks")
    s.align("Y", "sums_within")
    s.carry("sums_states", loop := s.split(s.axes("Y")[1], 1)[0])
    with pytest.raises(ts.ScheduleError):
        misuse(s, loop)
    (x,) = inputs_for(s.operator)
    assert_matches(ts.interpret(s, x), x.cumsum(1))


def test_two_scans_of_one_tile_along_different_axes(execute):
    X = te.placeholder((3, 16, 32), "float32", "X")

    def running(source, d):
        def total(*at):
            k = te.reduce_axis((0, at[d] + 1), "k")
            return te.sum(source(*at[:d], k, *at[d + 1 :]), k)

        return te.compute(X.shape, total, f"along{d}")

    s = ts.Schedule(op := ts.Operator([X], [running(running(X, 1), 2)]), "sm_90a")
    s.bind(block := s.split(s.axes("along2")[0], 1)[0])
    s.compute_at("along1", block)
    s.tensorize(["along1", s.cache_write("along2", "register")], "warp scan")
    (x,) = inputs_for(op)
    assert_matches(execute(s, x), x.cumsum(1).cumsum(2))
