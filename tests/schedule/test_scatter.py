"""Scatters, with atomics and in a fixed order, against NumPy."""

import json

import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import RULE_TARGET, assert_matches, axis, build_quietly, by_rule, f32, lowered_to, small_integers
from tilesched.schedule import sorting
from tilesched.schedules import default_rule, scatter, scatter_add
from tilesched.schedules.planner.scatter import rewrite_scatters

pytestmark = pytest.mark.first_case_quick
RNG = np.random.default_rng(0)


def indices(shape, rows, dtype="int32"):
    """Many are equal, some rows get none, and some are out of range."""
    index = RNG.integers(0, rows, shape).astype(dtype)
    index[index == 2] = 3
    index.flat[:4] = np.array([rows, np.iinfo(dtype).max, np.iinfo(dtype).min or rows + 1, rows - 1], dtype)
    return index


def combined(function, start, index, source):
    kept = (index >= 0) & (index < len(start))
    function.at(result := start.copy(), index[kept], source[kept].astype(start.dtype))
    return result


def scattering(s):
    s.scatter(next(op.name for op in s.program.operations.values() if op.combiner))


def planned(s):
    rewrite_scatters(s)
    default_rule(s)


def check(execute, s, inputs, expected):
    assert_matches(ts.interpret(s, *inputs), expected)
    assert_matches(execute(s, *inputs), expected)
    return build_quietly(s)


def summing(rows, shape, dtype, deterministic=True, index_type="int32", rank=1):
    index, source = te.placeholder(shape[:rank], index_type, "index"), te.placeholder(shape, dtype, "source")
    return ts.Operator([index, source], [scatter_add(rows, index, source, "Y")], deterministic=deterministic)


@pytest.mark.parametrize(
    ("dtype", "index_type", "width", "target"),
    [
        ("float32", "int32", 24, RULE_TARGET),
        ("float32", "int64", 24, "sm_80"),
        ("bfloat16", "uint8", 13, RULE_TARGET),
        ("float64", "int16", 3, RULE_TARGET),
        ("int64", "uint32", 1, RULE_TARGET),
        ("int8", "int32", 6, RULE_TARGET),
    ],
)
def test_atomic_sums(execute, dtype, index_type, width, target):
    s = by_rule(summing(11, (75, width), dtype, "int" in dtype, index_type), scattering, target=target)
    index, source = indices(75, 11, index_type), small_integers((75, width), dtype, RNG)
    if "float" in dtype:
        source[0], source[3, 0] = np.nan, np.inf  # the first is dropped
    kernel = check(execute, s, [index, source], combined(np.add, np.zeros((11, width)), index, source))
    assert "red" in lowered_to(s) and not any(op.combiner for op in s.program.operations.values())
    is_vector = width == 24 and s.target.supports("vector red")
    assert any("v4.f32" in x.ptx and "red.global" in x.ptx for x in kernel.plan.variants[0].launches) == is_vector


@pytest.mark.parametrize(("shape", "rank"), [((75, 5), 1), ((7, 9, 2), 2)])
@pytest.mark.parametrize("passes", [1, 3])
def test_float_sums_are_in_the_order_of_their_positions(execute, monkeypatch, shape, rank, passes):
    if passes > 1:
        for name, length in {"_FIRST_RUN": 4, "_SECOND_RUN": 16, "_LONGEST_SINGLE_MERGE": 32}.items():
            monkeypatch.setattr(sorting, name, length)
    s = by_rule(summing(11 + passes, shape, "float32", rank=rank), scattering)
    index = indices(shape[:rank], 11 + passes)
    source = (RNG.standard_normal(shape) * 10.0 ** RNG.integers(-6, 6, shape)).astype("float32")
    source.flat[0] = np.nan
    expected = combined(np.add, np.zeros((11 + passes, shape[-1]), "float32"), index, source)
    assert_matches(execute(s, index, source), expected)
    assert_matches(ts.interpret(s, index, source), expected, 1e-6)
    build_quietly(s)


def test_a_long_list_of_indices_is_sorted():
    s = by_rule(summing(3000, (2100, 16), "float32"), rewrite_scatters)
    index, source = indices(2100, 3000), small_integers((2100, 16), "float32", RNG)
    expected = combined(np.add, np.zeros((3000, 16)), index, source)
    assert_matches(ts.interpret(s, index, source), expected)
    assert_matches(ts.interpret(s, index, source, region=np.s_[100:200, 3:5]), expected[100:200, 3:5])
    assert len(build_quietly(s).report().launches) == 7


@pytest.mark.parametrize("deterministic", [False, True])
def test_symbolic_extents_and_a_base(execute, deterministic):
    n, rows = te.var("n"), te.var("rows")
    base, index = te.placeholder((rows, 4), "float16", "base"), te.placeholder((n,), "int32", "index")
    source = te.placeholder((n, 4), "float16", "source")
    Y = scatter_add(base, index, te.compute(source.shape, lambda i, j: source[i, j] * 2))
    s = by_rule(ts.Operator([base, index, source], [Y], deterministic=deterministic), planned)
    start, at, terms = small_integers((9, 4), "float16", RNG), indices(6, 9), small_integers((6, 4), "float16", RNG)
    check(execute, s, [start, at, terms], combined(np.add, start, at, terms * 2))
    assert_matches(execute(s, start, at[:0], terms[:0]), start)
    assert "red" in lowered_to(s)


@pytest.mark.parametrize("shape", [(45,), (5, 9)])
def test_the_last_writer_wins(execute, shape):
    base, index = te.placeholder((13, 6), "float16", "base"), te.placeholder(shape, "int64", "index")
    source = te.placeholder((*shape, 6), "float16", "source")
    s = by_rule(ts.Operator([base, index, source], [scatter(base, index, source)]), scattering)
    default_rule(s)
    start, terms = (RNG.standard_normal(x).astype("float16") for x in ((13, 6), (*shape, 6)))
    at, expected = indices(shape, 13, "int64"), start.copy()
    for row, values in zip(at.ravel(), terms.reshape(-1, 6), strict=True):
        if 0 <= row < 13:
            expected[row] = values
    check(execute, s, [start, at, terms], expected)


def one_hot(index, X, i):
    hot = topi.one_hot(index, te.const(1, "float32"), te.const(0, "float32"), 600, -1, "float32")
    return lambda v, d: te.sum(hot[i, v] * X[i, d], axis=i)


FORMS = {
    "select": lambda index, X, i: lambda v, d: te.sum(te.if_then_else(index[i] == v, X[i, d], 0.0), axis=i),
    "negated": lambda index, X, i: lambda v, d: te.sum(te.if_then_else(v != index[i], 0.0, X[i, d]), axis=i),
    "product": lambda index, X, i: lambda v, d: te.sum(X[i, d] * f32(index[i] == v), axis=i),
    "one hot": one_hot,
}


@pytest.mark.parametrize("form", FORMS)
def test_the_ways_to_write_a_scatter(form):
    index, X = te.placeholder((300,), "int32", "index"), te.placeholder((300, 8), "float32", "X")
    Y = te.compute((600, 8), FORMS[form](index, X, axis(300)))
    s = by_rule(ts.Operator([index, X], [Y], deterministic=False), rewrite_scatters)
    at, x = indices(300, 600), small_integers((300, 8), "float32", RNG)
    assert [op.is_atomic for op in s.program.operations.values()] == [True]
    assert_matches(ts.interpret(s, at, x), combined(np.add, np.zeros((600, 8)), at, x))


@pytest.mark.parametrize("dtype", ["int32", "float32"])
def test_batches_offsets_and_other_conditions(execute, dtype):
    index, X, i = te.placeholder((3, 20), "int32", "index"), te.placeholder((3, 20, 4), dtype, "X"), axis(20)

    def least(b, v, d):
        return te.min(X[b, i, d] + v, axis=i, where=te.all(i % 5 != 0, index[b, i] - 1 == v, i > d))

    s = by_rule(ts.Operator([index, X], [te.compute((3, 7, 4), least)]), scattering)
    at, x = RNG.integers(-1, 10, (3, 20)).astype("int32"), small_integers((3, 20, 4), dtype, RNG)
    v, position, d = np.ogrid[:7, :20, :4]
    kept = (position % 5 != 0) & (at[:, None, :, None] - 1 == v) & (position > d)
    empty = np.inf if dtype == "float32" else 2**31 - 1
    check(execute, s, [at, x], np.where(kept, x[:, None] + v, empty).min(2))


def test_a_maximum_of_positions_from_minus_one(execute):
    index, i = te.placeholder((40,), "int32", "index"), axis(40)
    Y = te.compute((9,), lambda v: te.max(te.if_then_else(index[i] == v, i.var, -1), axis=i))
    at = indices(40, 9)
    expected = combined(np.maximum, np.full(9, -1), at, np.arange(40))
    check(execute, by_rule(ts.Operator([index], [Y]), scattering), [at], expected)


def test_a_histogram_of_two_keys(execute):
    a, b, i = te.placeholder((99,), "int32", "a"), te.placeholder((99,), "int32", "b"), axis(99)
    Y = te.compute((5, 6), lambda u, v: te.sum(te.all(a[i] == u, b[i] == v).astype("int32"), axis=i))
    x, y = indices(99, 5), indices(99, 6)[::-1].copy()
    expected = np.histogram2d(x, y, (np.arange(6) - 0.5, np.arange(7) - 0.5))[0]
    check(execute, by_rule(ts.Operator([a, b], [Y]), scattering), [x, y], expected)


def test_a_matmul_scatters_from_its_accumulator(execute):
    A, B, k = te.placeholder((70, 32), "float16", "A"), te.placeholder((24, 32), "float16", "B"), axis(32)
    P = te.compute((70, 24), lambda i, j: te.sum(f32(A[i, k]) * f32(B[j, k]), axis=k), "P")
    index = te.placeholder((70,), "int32", "index")
    s = ts.Schedule(ts.Operator([A, B, index], [scatter_add(9, index, P, "Y")], deterministic=False), RULE_TARGET)
    block = s.split(s.axes(s.scatter("Y"))[0], 64)[0]
    s.compute_at(P, block)
    for operand in "AB":
        s.cache_read(operand, "shared")
    s.tensorize(P, "mma.sync")
    s.bind(block)
    a, b, at = small_integers((70, 32), "float16", RNG), small_integers((24, 32), "float16", RNG), indices(70, 9)
    check(execute, s, [a, b, at], combined(np.add, np.zeros((9, 24)), at, f32(a) @ f32(b).T))


def test_an_untiled_scatter_of_symbolic_width(execute):
    s = by_rule(summing(7, (10, te.var("width")), "int32"), scattering)
    s.bind(s.split(s.axes("Y")[0], 3)[0])
    index, source = indices(10, 7), RNG.integers(-(2**31), 2**31, (10, 50)).astype("int32")
    check(execute, s, [index, source], combined(np.add, np.zeros((7, 50), "int32"), index, source))


def test_a_small_scatter_stays_a_reduction():
    assert not by_rule(summing(4, (4096, 512), "int32"), rewrite_scatters).trace.steps


def test_only_an_operator_that_permits_it_says_so():
    strict, loose = (summing(600, (300, 8), "float32", deterministic) for deterministic in (True, False))
    assert "deterministic" not in strict.to_json() and strict.key != loose.key
    copy = ts.Operator.from_json(json.loads(json.dumps(loose.to_json())))
    assert not copy.signature.deterministic and copy.key == loose.key
    s = by_rule(loose, rewrite_scatters)
    assert str(ts.Schedule(copy, RULE_TARGET).replay(s.trace.to_json())) == str(s)
    with pytest.raises(ts.DeclarationError, match="deterministic must be True or False"):
        summing(4, (4, 4), "float32", "no")


def test_refusals():
    index, X = te.placeholder((8,), "int32", "index"), te.placeholder((8, 4), "float32", "X")
    for arguments, words in [
        ((3, X, X), "index must be integers"),
        ((3, index, te.placeholder((9, 4))), "must begin with that of index"),
        ((te.placeholder((3, 5)), index, X), "the rows of into"),
        ((-1, index, X), "into must be a whole number"),
        ((3, [0], X), "tvm.te tensors"),
    ]:
        with pytest.raises(ts.ArgumentError, match=words):
            scatter_add(*arguments)
    with pytest.raises(ts.ScheduleError, match=r"scatter: X_red is no reduction .* index equals"):
        scattering(ts.Schedule(ts.Operator([X], [topi.sum(X, 0)]), RULE_TARGET))
    with pytest.raises(ts.ScheduleError, match="only atomics"):
        by_rule(summing(8, (8, 8), "int32"), scattering, target="sm_90a").tensorize("Y", "tma")
