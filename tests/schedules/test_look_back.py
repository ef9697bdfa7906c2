"""Long rows in one pass: blocks publish their tiles' totals, and add up those of the earlier tiles."""

from dataclasses import replace

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.emulator.launch import run
from tests.emulator.memory import Fault
from tests.support import (
    RULE_TARGET,
    assert_matches,
    build_quietly,
    by_rule,
    choosing,
    inputs_for,
    instructions,
    launches_of,
)
from tilesched.ir.interpret import run as interpret
from tilesched.ir.lowered.thread import BLOCK, TICKET
from tilesched.ir.program import Let
from tilesched.schedules import cumsum, cumulative

TILES = [(32, 8), (32, 4), (16, 4), (16, 8)]
"""The chunks of a tile, and its warps."""


def by_hand(op, chunk=32, chunks=2, warps=2, bound=True):
    """Returns the schedule, and the loops over the rows and over the tiles."""
    s = ts.Schedule(op, RULE_TARGET)
    (states,) = s.chunk_scan("sums", chunk)
    s.compute_inline("zero"), s.compute_inline("sums_chunks"), s.align("Y", "sums_within")
    rows, tiles = (s.split(axis, size)[0] for axis, size in zip(s.axes("Y"), (1, chunks), strict=False))
    s.compute_at("sums_within", tiles)
    s.look_back(states, tiles)
    s.compute_at("sums_totals", tiles)
    s.tensorize("sums_within", "warp scan")
    s.specialize(list(s.program.operations), "scan", warps)
    s.bind([rows, tiles] if bound else rows)
    return s, rows, tiles


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    "m, n, dtype, target, chunks, warps",
    [
        (2, 35001, "float32", RULE_TARGET, 16, 4),
        (1, 40000, "int32", "sm_80", 32, 8),
        (1, 50000, "bfloat16", RULE_TARGET, 16, 8),
        (3, 49152, "float32", RULE_TARGET, 32, 4),
    ],
)
def test_a_long_row_takes_one_pass(execute, m, n, dtype, target, chunks, warps):
    (x,) = inputs_for(op := cumsum(m, n, dtype))
    x = x * 2**28 if dtype == "int32" else x  # it wraps
    expected = x.astype("float64").cumsum(1) if "float" in dtype else x.cumsum(1, dtype)
    s = by_rule(op, chooser=choosing(chunks=chunks, warps=warps), target=target)
    assert "look-back" in instructions(s)
    assert_matches(execute(s, x), expected)
    replayed = ts.Schedule(op, target).replay(s.trace.to_json())
    assert str(replayed) == str(s)
    assert_matches(ts.interpret(replayed, x), expected)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("first, stop", [(None, 1), (None, 0), (0, 0)], ids=["both", "reverse", "exclusive"])
@pytest.mark.parametrize("reduce, ufunc, neutral", [(te.sum, np.add, 0), (te.max, np.maximum, -np.inf)])
def test_reverse_and_exclusive_scans(execute, first, stop, reduce, ufunc, neutral):
    def total(j):
        k = te.reduce_axis((0, j + stop) if first == 0 else (j + stop, n), "k")
        return reduce(X[k], k)

    X = te.placeholder((n := 20000,), "float32", "X")
    (x,) = inputs_for(op := ts.Operator([X], [te.compute(X.shape, total)]))
    x[[1000, 19000]] = (np.nan, np.inf) if first is None else (np.inf, np.nan)
    order = slice(None, None, 1 if first == 0 else -1)
    inclusive = ufunc.accumulate(x[order])
    expected = (inclusive if (first, stop) == (None, 0) else np.append(neutral, inclusive[:-1]))[order]
    s = by_rule(op, chooser=choosing(chunks=16))
    assert "look-back" in instructions(s)
    assert_matches(execute(s, x), expected)
    assert_matches(ts.interpret(s, x), expected)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("n, warps, bound", [(300, 2, True), (9000, 1, True), (300, 2, False), (1, 2, True)])
def test_symbolic_sizes(execute, n, warps, bound):
    """One warp takes several batches of totals. Tiles that are not bound wait for their own block."""
    (x,) = inputs_for(op := cumsum("m", "n"), m=2, n=n)
    assert_matches(execute(by_hand(op, 32, warps, warps, bound)[0], x), x.cumsum(1))


@pytest.mark.slow
def test_a_prologue_and_an_epilogue_share_the_pass(execute):
    X, W = (te.placeholder((2, 30000), "float32", name) for name in "XW")
    total = cumulative(te.compute(X.shape, lambda i, j: X[i, j] * W[i, j]))
    x, w = inputs_for(op := ts.Operator([X, W], [te.compute(X.shape, lambda i, j: total[i, j] - X[i, j])]))
    s = by_rule(op)
    assert len(launches_of(s)) == 2 and "look-back" in instructions(s)
    assert_matches(execute(s, x, w), (x * w).cumsum(1) - x)


def test_only_few_long_rows_of_32_bits_look_back():
    ops = cumsum(1, 2**26), cumsum(4096, 32768), cumsum(1, 8000, "int64")
    assert ["look-back" in instructions(by_rule(op)) for op in ops] == [True, False, False]
    with pytest.raises(ts.ScheduleError, match="32 bits"):
        by_hand(ops[-1])


def test_interpreting_a_region_runs_the_tiles_before_it():
    (x,) = inputs_for(op := cumsum(3, 500))
    found = interpret(by_hand(op)[0].program, [x], {}, {"Y": (range(1, 2), range(300, 320))})
    assert_matches(found["Y"], x.cumsum(1)[1:2, 300:320])


def test_without_tickets_a_block_would_wait_for_one_that_has_not_started():
    (x,) = inputs_for(op := cumsum(1, 500))
    fill, scan = launches_of(s := by_hand(op)[0])
    body = tuple(Let(TICKET, BLOCK) if isinstance(x, Let) and x.var is TICKET else x for x in scan.program.body)
    with pytest.raises(Fault, match="deadlock"):
        run(s.program, [fill, replace(scan, program=replace(scan.program, body=body))], x)


@pytest.mark.parametrize(
    "misuse",
    [
        lambda s, rows, tiles: s.split(tiles, 2),
        lambda s, rows, tiles: s.compute_inline("sums_states_published"),
        lambda s, rows, tiles: s.cache_read("sums_states_published", "shared"),
        lambda s, rows, tiles: s.tensorize("sums_states_earlier", "threads"),
        lambda s, rows, tiles: (s.bind(tiles), s.persist(tiles), launches_of(s)),
        lambda s, rows, tiles: (s.bind(tiles), s.rasterize(rows, tiles, 2), launches_of(s)),
    ],
)
def test_no_primitive_reorders_the_tiles_or_bypasses_the_wait(misuse):
    scheduled = by_hand(cumsum(4, 512), bound=False)
    with pytest.raises(ts.ScheduleError):
        misuse(*scheduled)


@pytest.mark.gpu
@pytest.mark.parametrize("chunks, warps", TILES)
def test_every_run_gives_the_same_bits(chunks, warps):
    x = np.random.default_rng(0).standard_normal((1, 2**26), "float32")
    kernel = build_quietly(by_rule(cumsum(*x.shape), chooser=choosing(chunks=chunks, warps=warps)))
    first = kernel(x)
    assert np.abs(first - x.cumsum(1, "float64")).max() < 0.05
    for _ in range(4):
        assert np.array_equal(kernel(x), first)


@pytest.mark.gpu
def test_graphs_replay_on_two_streams_at_once(fresh_torch):
    torch = pytest.importorskip("torch")
    kernel = build_quietly(by_rule(cumsum(1, 2**24)))
    inputs = [torch.randint(-3, 4, (1, 2**24), device="cuda").float() for _ in range(2)]
    streams, graphs, results = [torch.cuda.Stream() for _ in inputs], [torch.cuda.CUDAGraph() for _ in inputs], []
    for x, graph in zip(inputs, graphs, strict=True):
        kernel(x)
        with torch.cuda.graph(graph):
            results.append(kernel(x))
    for _ in range(5):
        for x, graph, stream in zip(inputs, graphs, streams, strict=True):
            with torch.cuda.stream(stream):
                x.neg_()
                graph.replay()
    torch.cuda.synchronize()
    for x, found in zip(inputs, results, strict=True):
        assert torch.equal(found, x.double().cumsum(1).float())
