import json
from functools import cache, reduce

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests import random_schedules
from tests.emulator.launch import lower_once
from tests.random_schedules import small_graphs
from tests.support import TARGET, assert_matches, build_quietly, by_rule, inputs_for, widened
from tilesched.codegen.build import completed, make_plan
from tilesched.codegen.tirx import cuda_source
from tilesched.lower.passes import lower

COUNTS = dict.fromkeys(random_schedules.KINDS, 10) | {"threads": 24, "roles": 16, "fused_attention": 5}
every_case = pytest.mark.parametrize(
    ("kind", "seed"),
    [pytest.param(kind, n, marks=[pytest.mark.slow] * (n >= 2)) for kind in COUNTS for n in range(COUNTS[kind])],
)
generate = cache(random_schedules.generate)


@cache
def refusal(kind, seed):
    s = generate(kind, seed).schedule
    try:
        lower_once(s)
    except ts.ScheduleError as error:
        return str(error)
    return None


@every_case
@pytest.mark.sampled(2)
def test_every_step_keeps_the_meaning(kind, seed):
    case = generate(kind, seed)
    s = ts.Schedule(case.schedule.operator, TARGET)
    for step in case.schedule.trace.to_json():
        whole = s.replay([step]).copy()
        for _ in s.trace.open_kernels:
            whole.end_kernel()
        assert_matches(ts.interpret(whole, *case.inputs), case.expected, case.tolerance)


@every_case
def test_the_trace_gives_the_same_program(kind, seed):
    s = generate(kind, seed).schedule
    steps = json.loads(json.dumps(s.trace.to_json()))
    assert ts.Schedule(s.operator, TARGET).replay(steps).program == s.program
    exec(str(s.trace), namespace := {})
    namespace["schedule"](written := ts.Schedule(s.operator, TARGET))
    assert written.program == s.program


@every_case
def test_generated_code(kind, seed, execute):
    case = generate(kind, seed)
    if words := refusal(kind, seed):
        assert words.startswith("build: ") and (
            "cannot be synchronised" not in words or "More pipeline stages" in words
        )
    else:
        assert_matches(execute(case.schedule, *case.inputs), case.expected, case.tolerance)


@pytest.mark.parametrize("kind", COUNTS)
@pytest.mark.slow
def test_most_build(kind):
    built = [seed for seed in range(COUNTS[kind]) if not refusal(kind, seed)]
    assert len(built) >= 0.7 * COUNTS[kind]
    for seed in built[: 6 if kind == "threads" else 2]:
        assert ".entry" in build_quietly(generate(kind, seed).schedule).ptx


def test_a_tile_that_long_loops_step_through_is_not_unrolled(execute):
    """In registers, its two loops would make 462 copies of their body."""
    case = generate("roles", 110025)
    s = completed(case.schedule)
    assert sum(len(launch.unit.tasks) for launch in lower(s.program, s.target, "roles")) < 100
    assert_matches(execute(s, *case.inputs), case.expected)


def test_a_piece_wholly_beyond_its_tensor_is_neither_written_nor_stored(execute):
    case = generate("roles", 900209)
    assert_matches(execute(case.schedule, *case.inputs), case.expected)


@pytest.mark.parametrize("shift", [0, 32, 64])
def test_a_select_that_reads_a_register_tile_at_only_some_points(shift, execute):
    X, k = te.placeholder((8, 64), "float32", "X"), te.reduce_axis((0, 128), "k")

    def padded(i, j):
        return te.if_then_else(te.all(j >= shift, j < shift + 64), R[i, j - shift], 1.0)

    R = te.compute(X.shape, lambda i, j: X[i, j] * 2, "R")
    outputs = [te.compute((8, 128), padded, "Y"), te.compute((8,), lambda i: te.sum(padded(i, k), k), "Z")]
    s = ts.Schedule(operator := ts.Operator([X], [*outputs, te.compute(X.shape, lambda i, j: R[i, j], "W")]), TARGET)
    # Rows of the one and columns of the other move with the loop, so that the tile of R is all of it and no more.
    tiles = [s.split(s.axes(name)[d], size)[0] for name, d, size in (("Y", 0, 8), ("Z", 0, 8), ("W", 1, 64))]
    s.bind(rows := reduce(s.merge_loops, tiles))
    s.compute_at(R, rows)
    (x,) = inputs_for(operator)
    expected = np.pad(x * 2, [(0, 0), (shift, 64 - shift)], constant_values=1)
    assert_matches(execute(s, x), (expected, expected.sum(1), x * 2))


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    ("kind", "seed", "kilobytes"),
    [
        # Each unrolled step would convert the layout of a register tile.
        ("threads", 6000261, 20),
        ("threads", 6000194, 40),
        ("roles", 6000428, 40),
        ("roles", 6000562, 40),
        # Each unrolled step would reduce every row of a register tile by shuffles.
        ("roles", 7000408, 20),
        # The tile to spill takes the launch past half of shared memory.
        ("roles", 7000586, 120),
        # Each element would repeat its tile's origin, or a loop's bound.
        ("roles", 6000243, 200),
        ("fused_attention", 130037, 420),
        ("fused_attention", 6000188, 360),
        # The masked and the unmasked version would each have the soft cap.
        ("fused_attention", 6000116, 450),
        ("fused_attention", 6000173, 550),
    ],
)
def test_the_source_stays_small(kind, seed, kilobytes, execute):
    """The time of a build grows faster than its source, and unlike the source depends on the host's load."""
    case = generate(kind, seed)
    sources = [cuda_source(launch.program, case.schedule.target.name)[0] for launch in lower_once(case.schedule)[1]]
    assert sum(map(len, sources)) < kilobytes * 1000
    assert_matches(execute(case.schedule, *case.inputs), case.expected, case.tolerance)


@pytest.mark.slow
def test_many_copies_of_a_short_loop_stay_loops(execute):
    case = generate("roles", 6100020)
    (launch,) = make_plan(completed(case.schedule), fallback=False).variants[0].launches
    assert launch.ptx.count("ld.global") < 256  # 128 loops, each of 8 loads
    assert_matches(execute(case.schedule, *case.inputs), case.expected, case.tolerance)


@pytest.mark.parametrize("kind, seed", [("roles", 6200566), ("roles", 8000499), ("threads", 8000299)])
def test_a_piece_beyond_its_tile_leaves_no_shared_tile_without_a_reader(execute, kind, seed):
    case = generate(kind, seed)
    assert_matches(execute(case.schedule, *case.inputs), case.expected, case.tolerance)


# Shapes of schedule that the seeds above seldom reach.


def interleaved_tiles(s):
    """A block's rows are not adjacent, so starting its sums must leave the rows between alone."""
    i, _, k = s.axes("C")
    outer, inner, step = s.split(i, 4)[0], s.split(i, 2)[0], s.split(k, 4)[0]
    s.reorder(inner, step, outer)
    s.bind(inner)


def interleaved_tiles_with_a_cache(s):
    interleaved_tiles(s)
    s.cache_write("C", "shared")


def tile_widened_again(s):
    i, _, k = s.axes("C")
    s.bind(s.split(i, 4)[0])
    for axis, factor in ((k, 4), (i, 1), (i, 4)):
        s.split(axis, factor)


def extent_read_beyond_the_last_row(s):
    s.bind(s.split(s.axes("S")[0], 4)[0])
    for axis in s.axes("S")[::2]:
        s.split(axis, 1)


def tile_that_unrolling_leaves_unread(s):
    """The first column of `padded` is a constant."""
    s.unroll(column := s.split(s.axes("padded")[1], 1)[0])
    s.cache_read("A", "shared", at=column)


@pytest.mark.parametrize(
    ("graph", "write"),
    [
        (small_graphs.bare_product, interleaved_tiles),
        (small_graphs.bare_product, interleaved_tiles_with_a_cache),
        (small_graphs.bare_product, tile_widened_again),
        (small_graphs.ragged_rows, extent_read_beyond_the_last_row),
        (small_graphs.stencil, tile_that_unrolling_leaves_unread),
    ],
)
def test_rare_schedule(graph, write, execute):
    tensors, output, reference = graph(14, 5, 8, "float32")
    s = by_rule(ts.Operator(tensors, [output]), write)
    expected = reference(*widened(inputs := inputs_for(s.operator)))
    assert_matches(ts.interpret(s, *inputs), expected)
    assert_matches(execute(s, *inputs), expected)


@pytest.mark.parametrize("memory", ["shared", "register"])
def test_a_gathered_tile_whose_origin_is_read_from_another_tile(memory, execute):
    A, at = te.placeholder((7, 16), "float32", "A"), te.placeholder((5,), "int32", "at")
    s = ts.Schedule(ts.Operator([A, at], [te.compute((5, 16), lambda i, j: A[at[i] + 3, j] + 1, "C")]), TARGET)
    s.bind(row := s.split(s.axes("C")[0], 1)[0])
    s.cache_read("at", "shared", at=row)
    s.cache_read("A", memory, at=row)
    a, picks = np.arange(112, dtype="float32").reshape(7, 16), np.int32([2, -3, 0, 3, 1])
    assert_matches(execute(s, a, picks), a[picks + 3] + 1)
