"""Updates that store only what changes, against NumPy."""

import json

import ml_dtypes
import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator.launch import emulate, lower_once
from tests.emulator.memory import Region
from tests.support import RULE_TARGET, assert_matches, axis, build_quietly, by_rule, f32, inputs_for
from tilesched.arch.target import find_target
from tilesched.autotune.api.graph import Graph
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.schedules import scatter

pytestmark = pytest.mark.first_case_quick
ROWS = 96


def cache_of(dtype="float16", rows=ROWS, heads=3, width=16, name="cache"):
    return te.placeholder((2, heads, rows, width), dtype, name)


def source_for(cache, count):
    return te.placeholder((*cache.shape[:2], count, cache.shape[3]), cache.dtype, "source")


def updating(inputs, element, *others, **options):
    """The operator whose first input, a cache, becomes `element(b, h, v, d)`."""
    result = te.compute(inputs[0].shape, element, "updated")
    return ts.Operator(inputs, [result, *(other(result) for other in others)], updates={result: inputs[0]}, **options)


def check(execute, operator, arrays, expected, launches=1, target=RULE_TARGET, **scalars):
    s = by_rule(operator, target=target)
    assert all(s.program.operations[name].is_partial for name, _ in operator.signature.updates)
    replayed = ts.Schedule(operator, target).replay(json.loads(json.dumps(s.trace.to_json())))
    assert_matches(ts.interpret(replayed, *arrays, **scalars), expected)
    assert_matches(execute(s, *(x.copy() for x in arrays), **scalars), expected)
    assert launches in (None, len(lower_once(s)[1]))
    return s


def one_row(dtype="float16"):
    cache, index = cache_of(dtype), te.placeholder((1,), "int64", "index")
    source = source_for(cache, 1)
    wrapped = te.compute((1,), lambda i: te.if_then_else(index[i] < 0, index[i] + ROWS, index[i]), "wrapped")
    doubled = te.compute(source.shape, lambda *at: source[at] + source[at], "doubled")
    return updating(
        [cache, index, source],
        lambda b, h, v, d: te.if_then_else(wrapped[0] == v.astype("int64"), doubled[b, h, 0, d], cache[b, h, v, d]),
    )


@pytest.mark.parametrize(
    ("position", "dtype"), [(-3, "bfloat16"), (0, "float32"), (ROWS, "float16"), (-ROWS - 1, "int8"), (2**40, "int32")]
)
def test_one_row(execute, position, dtype):
    cache, _, source = inputs_for(operator := one_row(dtype))
    expected = cache.copy()
    if -ROWS <= position < ROWS:
        expected[:, :, position] = source[:, :, 0] * 2
    build_quietly(check(execute, operator, [cache, np.array([position]), source], expected))


def test_only_that_row_is_touched(monkeypatch):
    touched, index = [], Region._index

    def note(region, addresses, *arguments):
        if region.name == "cache":
            touched.extend((addresses.ravel() - region.base) // (16 * 2) % ROWS)
        return index(region, addresses, *arguments)

    monkeypatch.setattr(Region, "_index", note)
    cache, _, source = inputs_for(operator := one_row())
    emulate(by_rule(operator), cache, np.array([41]), source)
    assert set(touched) == {41}


def test_a_position_for_each_sequence_adds_to_its_row(execute):
    cache, index = cache_of("float32"), te.placeholder((2,), "int32", "index")
    source = source_for(cache, 1)
    operator = updating(
        [cache, index, source],
        lambda b, h, v, d: te.if_then_else(index[b] != v, cache[b, h, v, d], cache[b, h, v, d] + source[b, h, 0, d]),
    )
    cache, _, source = inputs_for(operator)
    expected = cache.copy()
    expected[[0, 1], :, [7, 90]] += source[:, :, 0]
    check(execute, operator, [cache, np.array([7, 90], "int32"), source], expected)


def test_a_row_that_is_copied_within_the_cache(execute):
    cache, index = cache_of(), te.placeholder((1,), "int32", "index")
    operator = updating(
        [cache, index], lambda b, h, v, d: te.if_then_else(index[0] == v, cache[1 - b, h, 5, 15 - d], cache[b, h, v, d])
    )
    expected = (cache := inputs_for(operator)[0]).copy()
    expected[:, :, 5] = cache[::-1, :, 5, ::-1]
    check(execute, operator, [cache, np.array([5], "int32")], expected, launches=2)


@pytest.mark.parametrize("is_output", [False, True])
def test_an_index_from_a_reduction(execute, is_output):
    cache, lengths = cache_of(), te.placeholder((2, 40), "int32", "lengths")
    source, k = source_for(cache, 1), axis(40)
    index = te.compute((2,), lambda b: te.sum(lengths[b, k], axis=k), "index")
    operator = updating(
        [cache, lengths, source],
        lambda b, h, v, d: te.if_then_else(index[b] == v, source[b, h, 0, d], cache[b, h, v, d]),
        *([lambda _: index] if is_output else []),
    )
    cache, lengths, source = inputs_for(operator)
    expected, index = cache.copy(), (lengths := abs(lengths)).sum(1)
    expected[[0, 1], :, index] = source[:, :, 0]
    check(execute, operator, [cache, lengths, source], (expected, index) if is_output else expected, None)


def last_wins(count, deterministic=True, rows=ROWS):
    cache, index, t = cache_of(rows=rows), te.placeholder((count,), "int64", "index"), axis(count, "t")
    source = source_for(cache, count)
    last = te.compute((rows,), lambda v: te.max(t.var, axis=t, where=index[t] == v.astype("int64")), "last")
    return updating(
        [cache, index, source],
        lambda b, h, v, d: te.if_then_else(last[v] >= 0, -source[b, h, last[v], d], cache[b, h, v, d]),
        deterministic=deterministic,
    )


@pytest.mark.parametrize(
    ("count", "deterministic", "rows", "launches"),
    [
        (7, True, ROWS, 1),
        (1, True, ROWS, 1),
        (32, True, ROWS, 1),
        (70, True, ROWS, 2),
        (70, False, ROWS, 1),
        (600, True, 2048, 3),
        ("count", True, ROWS, 3),
    ],
)
def test_the_last_source_of_a_row_wins(execute, count, deterministic, rows, launches):
    sizes = {"count": 50} if count == "count" else {}
    operator = last_wins(te.var(count) if sizes else count, deterministic, rows)
    cache, index, source = inputs_for(operator, **sizes)
    index = np.random.default_rng(0).choice(np.arange(-2, rows + 2), len(index), replace=deterministic)
    if deterministic:
        index[0] = index[-1]
    expected = cache.copy()
    for t in np.flatnonzero((index >= 0) & (index < rows)):
        expected[:, :, index[t]] = -source[:, :, t]
    check(execute, operator, [cache, index, source], expected, launches)


def test_validation_gives_racing_stores_distinct_rows():
    operator = last_wins(70, deterministic=False)
    index = random_inputs(operator.program, {}, True)[1]
    assert len(set(index)) == 70 and index.min() >= 0 and index.max() < ROWS
    ts.check(build_quietly(by_rule(operator)))


@pytest.mark.parametrize("shape", [(3, 4), (50,)])
def test_the_librarys_scatter(execute, shape):
    table, index = te.placeholder((200, 24), "float32", "table"), te.placeholder(shape, "int32", "index")
    result = scatter(table, index, source := te.placeholder((*shape, 24), "float32", "source"))
    table, index, source = inputs_for(
        operator := ts.Operator([table, index, source], [result], updates={result: table})
    )
    expected = table.copy()
    for at in zip(*np.nonzero(index >= 0), strict=True):
        expected[index[at]] = source[at]
    check(execute, operator, [table, index, source], expected, 1 if index.size < 32 else 2)


SLICES = {
    "bounds": lambda v, lo, new, old: te.if_then_else(te.all(lo <= v, v < lo + 10), new, old),
    "offset": lambda v, lo, new, old: te.if_then_else(te.all(v - lo >= 0, v - lo < 10), new, old),
    "outside": lambda v, lo, new, old: te.if_then_else(te.any(v < lo, v >= lo + 10), old, new),
    "nested": lambda v, lo, new, old: te.if_then_else(v < lo, old, te.if_then_else(v < lo + 10, new, old)),
}


@pytest.mark.parametrize("form", SLICES)
@pytest.mark.parametrize(("kind", "start"), [("constant", 20), ("loaded", 90), ("loaded", -4), ("scalar", 33)])
def test_a_slice(execute, form, kind, start):
    cache, index = cache_of(), te.placeholder((1,), "int32", "index")
    source, lo = source_for(cache, 10), {"constant": start, "loaded": index[0], "scalar": te.var("lo")}[kind]
    operator = updating(
        [cache, index, source], lambda b, h, v, d: SLICES[form](v, lo, source[b, h, v - lo, d], cache[b, h, v, d])
    )
    scalars = {"lo": start} if kind == "scalar" else {}
    cache, _, source = inputs_for(operator)
    expected, rows = cache.copy(), np.arange(max(start, 0), min(start + 10, ROWS))
    expected[:, :, rows] = source[:, :, rows - start]
    s = check(execute, operator, [cache, np.array([start], "int32"), source], expected, **scalars)
    assert s.program.extents("updated")[2].high == 10


def test_later_stages_read_the_updated_cache(execute):
    """The output only copies the stage that they read, as after PyTorch's functionalization."""
    cache, index = cache_of("float32"), te.placeholder((1,), "int32", "index")
    source, k = source_for(cache, 1), axis(ROWS)
    new = te.compute(
        cache.shape, lambda b, h, v, d: te.if_then_else(index[0] == v, source[b, h, 0, d], cache[b, h, v, d]), "new"
    )
    total = te.compute((2, 3, 16), lambda b, h, d: te.sum(new[b, h, k, d], axis=k), "total")
    cache, _, source = inputs_for(operator := updating([cache, index, source], lambda *at: new[at], lambda _: total))
    expected = cache.copy()
    expected[:, :, 9] = source[:, :, 0]
    check(execute, operator, [cache, np.array([9], "int32"), source], (expected, expected.sum(2)), 2)


def decoding(batch, model, heads, rows, rope):
    """One step's projection, with or without RoPE, stored into a cache at a position from a tensor."""
    cache = te.placeholder((batch, heads, rows, 64), "bfloat16", "cache")
    X, W = te.placeholder((batch, model), "bfloat16", "X"), te.placeholder((heads * 64, model), "bfloat16", "W")
    cos, sin = (te.placeholder((rows, 64), "bfloat16", name) for name in ("cos", "sin"))
    index, k = te.placeholder((1,), "int64", "index"), axis(model)
    total = te.compute((batch, heads * 64), lambda b, n: te.sum(f32(X[b, k]) * f32(W[n, k]), axis=k), "total")
    K = te.compute(
        (batch, heads, 1, 64),
        lambda b, h, _, d: total[b if rope or batch > 1 else 0, h * 64 + d].astype("bfloat16"),
        "K",
    )

    def rotated(b, h, t, d):
        other = te.if_then_else(d < 32, -f32(K[b, h, t, d + 32]), f32(K[b, h, t, d - 32]))
        return (f32(K[b, h, t, d]) * f32(cos[index[0], d]) + other * f32(sin[index[0], d])).astype("bfloat16")

    new = te.compute(K.shape, rotated, "rotated") if rope else K
    return updating(
        [cache, X, W, cos, sin, index],
        lambda b, h, v, d: te.if_then_else(index[0] == v.astype("int64"), new[b, h, 0, d], cache[b, h, v, d]),
    )


@pytest.mark.parametrize("target", [RULE_TARGET, "sm_80", "sm_100a"])
@pytest.mark.parametrize("rope", [True, False])
@pytest.mark.parametrize("shape", [(1, 128, 2, 24), (1, 2048, 8, 1024), (16, 256, 2, 24)], ids=str)
@pytest.mark.sampled(2)
def test_the_store_is_the_epilogue_of_a_projection(execute, shape, rope, target):
    cache, x, w, cos, sin, _ = inputs_for(operator := decoding(*shape, rope))
    k = (f32(x) @ f32(w).T).astype(ml_dtypes.bfloat16).astype("float32").reshape(len(x), -1, 64)
    expected = cache.copy()
    expected[:, :, 19] = (
        k * f32(cos[19]) + np.concatenate([-k[..., 32:], k[..., :32]], -1) * f32(sin[19]) if rope else k
    )
    launches = None if target == "sm_80" else 1  # there, split-K pays more
    build_quietly(check(execute, operator, [cache, x, w, cos, sin, np.array([19])], expected, launches, target))


def layer(tokens, rows=48, form="index"):
    """Keys and values are projected and cached, attention reads the caches, and the position moves on."""
    X, position = te.placeholder((tokens, 64), "float16", "X"), te.placeholder((tokens,), "int64", "position")
    Q, inputs, updates = te.placeholder((1, 4, tokens, 64), "float16", "Q"), [], {}
    updates[te.compute((tokens,), lambda i: position[i] + tokens, "next")] = position
    t = axis(tokens, "t")
    last = te.compute((rows,), lambda v: te.max(t.var, axis=t, where=position[t] == v.astype("int64")), "last")

    def cached(name):
        cache, W = te.placeholder((1, 2, rows, 64), "float16", name), te.placeholder((128, 64), "float16", f"W{name}")
        k = axis(64)
        total = te.compute((tokens, 128), lambda i, n: te.sum(f32(X[i, k]) * f32(W[n, k]), axis=k), "total")

        def element(b, h, v, d):
            row = last[v] if form == "index" else v - position[0]
            new = total[row, h * 64 + d].astype("float16")
            return te.if_then_else(te.all(row >= 0, row < tokens), new, cache[b, h, v, d])

        inputs.extend([cache, W])
        updates[result := te.compute(cache.shape, element, f"new_{name}")] = cache
        return result

    K, V, d, j = cached("K"), cached("V"), axis(64, "d"), axis(rows, "j")
    S = te.compute(
        (1, 4, tokens, rows), lambda b, h, i, j: te.sum(f32(Q[b, h, i, d]) * f32(K[b, h // 2, j, d]), axis=d), "S"
    )
    P = te.compute(S.shape, lambda *at: (S[at] > 0).astype("float16"), "P")
    Y = te.compute(Q.shape, lambda b, h, i, d: te.sum(f32(P[b, h, i, j]) * f32(V[b, h // 2, j, d]), axis=j), "Y")
    return ts.Operator([X, position, Q, *inputs], [*updates, Y], updates=updates)


def layer_case(tokens, form, rows=48):
    x, _, q, k, wk, v, wv = arrays = inputs_for(operator := layer(tokens, rows, form))
    arrays[1] = position = np.arange(tokens) + 3
    k, v = k.copy(), v.copy()
    for cache, w in ((k, wk), (v, wv)):
        cache[0, :, 3 : 3 + tokens] = (f32(x) @ f32(w).T).reshape(tokens, 2, 64).swapaxes(0, 1)
    y = f32(f32(q) @ f32(k).repeat(2, 1).swapaxes(2, 3) > 0) @ f32(v).repeat(2, 1)
    return operator, arrays, (position + tokens, k, v, y)


@pytest.mark.slow
@pytest.mark.parametrize("form", ["index", "slice"])
@pytest.mark.parametrize("tokens", [1, 5, 40])
def test_a_layer_is_tuned_kernel_by_kernel_and_copies_no_cache(execute, tokens, form):
    operator, arrays, expected = layer_case(tokens, form)
    graph = Graph.of(operator, find_target(RULE_TARGET), None)
    assert any(op.is_partial for kernel in graph.kernels for op in kernel.program.operations.values())
    loaded = {kernel: ts.Operator.from_json(json.loads(json.dumps(kernel.to_json()))) for kernel in graph.counts}
    assert all(kernel.key == other.key for kernel, other in loaded.items())
    s = graph.composed({kernel: by_rule(other) for kernel, other in loaded.items()})
    assert_matches(execute(s, *(x.copy() for x in arrays)), expected)
    assert not {"K_old", "V_old"} & lower_once(s)[0].by_name.keys()


def test_refusals():
    X = te.placeholder((8,), "float32", "X")
    Y = te.compute((8,), lambda i: te.if_then_else(X[i] < 0, 0.0, X[i]), "Y")
    for updates, words in (({}, "updates no input"), ({Y: X}, "picks an index or a slice")):
        with pytest.raises(ts.ScheduleError, match=words):
            ts.Schedule(ts.Operator([X], [Y], updates=updates), RULE_TARGET).store_changes(Y)
