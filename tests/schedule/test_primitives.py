"""Each refusal names its primitive and its cause, and changes nothing."""

from types import SimpleNamespace

import pytest

import tilesched as ts
from tests.support import TARGET, by_rule
from tests.support.graphs import GRAPHS
from tilesched.schedule.schedule import PRIMITIVES
from tilesched.schedules import gemm


def tiled(m=1280, n=512, k=256, dtype="float16"):
    """Loops `io`, `jo` and `ko`, with the operands staged in `a` and `b`."""
    s = ts.Schedule(gemm(m, n, k, dtype), TARGET)
    i, j = s.axes("C")
    io, jo = s.split(i, 128)[0], s.split(j, 128)[0]
    s.compute_at("P", jo)
    ko, k = s.split(s.axes("P")[-1], 64)
    a, b = (s.cache_read(name, "shared") for name in "AB")
    return SimpleNamespace(s=s, i=i, j=j, k=k, io=io, jo=jo, ko=ko, a=a, b=b)


def after(*steps, **sizes):
    def prepare():
        x = tiled(**sizes)
        for step in steps:
            step(x)
        return x

    return prepare


def unscheduled(name):
    return lambda: SimpleNamespace(s=ts.Schedule(GRAPHS[name]().operator, TARGET))


def product_with_own_loops():
    s = ts.Schedule(gemm(64, 64, 64), TARGET)
    (io, _), (ko, _), (jo, _) = (s.split(s.axes(name)[n], 16) for name, n in (("C", 0), ("P", 2), ("P", 1)))
    return SimpleNamespace(s=s, io=io, ko=ko, jo=jo)


def whole():
    return SimpleNamespace(s=ts.Schedule(gemm(64, 64, 64), TARGET))


bound = after(lambda x: x.s.bind([x.io, x.jo]))

REFUSALS = [
    ("choose", "has no options", tiled, lambda x: ("rows", [])),
    ("split", "at least 1, not 0", tiled, lambda x: (x.i, 0)),
    ("split", "at least 1, not 2.5", tiled, lambda x: (x.i, 2.5)),
    ("split", "expected a loop", tiled, lambda x: ("i", 2)),
    ("split", "already a block loop", bound, lambda x: (x.io, 2)),
    ("split", "no longer exists", after(lambda x: x.s.fuse(x.io, x.jo)), lambda x: (x.io, 2)),
    ("split", "depends on g", unscheduled("segment_sums"), lambda x: (x.s.axes("compute")[2], 8)),
    ("reorder", "each loop once", tiled, lambda x: (x.io, x.io)),
    ("reorder", "C stands between", tiled, lambda x: (x.ko, x.jo)),
    ("reorder", "not nested", product_with_own_loops, lambda x: (x.io, x.ko)),
    ("reorder", "expected a loop, but got the axis i", tiled, lambda x: (x.i, x.jo)),
    ("fuse", "directly inside", tiled, lambda x: (x.jo, x.io)),
    ("fuse", "only one of", product_with_own_loops, lambda x: (x.ko, x.jo)),
    ("unroll", "constant number", after(m="m"), lambda x: (x.io,)),
    ("unroll", "512 iterations", after(k=512 * 64), lambda x: (x.ko,)),
    ("bind", "reduction of P", tiled, lambda x: ([x.io, x.ko],)),
    ("bind", "not 'thread'", tiled, lambda x: (x.io, "thread")),
    ("bind", "already a block loop", bound, lambda x: (x.io,)),
    ("cluster", "at most 8; with io it would have 10", tiled, lambda x: (x.io,)),
    ("cluster", "constant number", after(m="m"), lambda x: (x.io,)),
    ("persist", "not bound", tiled, lambda x: (x.io,)),
    ("rasterize", "next block loop", bound, lambda x: (x.jo, x.io, 4)),
    ("rasterize", "at least 1", bound, lambda x: (x.io, x.jo, 0)),
    ("compute_at", "is an output", tiled, lambda x: ("C", x.io)),
    ("compute_at", "is an input", tiled, lambda x: ("A", x.io)),
    ("compute_at", "no stage 'D'", tiled, lambda x: ("D", x.io)),
    ("compute_at", "loops of its own", product_with_own_loops, lambda x: ("P", x.io)),
    ("compute_inline", "is a reduction", unscheduled("dense"), lambda x: ("T_matmul_NT",)),
    ("compute_inline", "is an output", tiled, lambda x: ("C",)),
    ("cache_read", "'shared', 'register' or 'tmem'", tiled, lambda x: ("A", "texture")),
    ("cache_read", "C does not read A", tiled, lambda x: ("A", "shared", "C")),
    ("cache_read", "nothing reads C", tiled, lambda x: ("C", "shared")),
    ("cache_read", "outside the loop ko", tiled, lambda x: ("P", "shared", None, x.ko)),
    ("cache_read", "computed further inside", tiled, lambda x: (x.a, "register", None, x.io)),
    ("cache_write", "is an input", tiled, lambda x: ("A", "shared")),
    ("swizzle", "not 16", tiled, lambda x: (x.a, 16)),
    ("swizzle", "register memory", tiled, lambda x: ([x.a, "P"], 64)),
    ("pipeline", "262,144 bytes.*232,448.*Use 7 stages", tiled, lambda x: ([x.a, x.b], 8)),
    ("pipeline", "at least 1", tiled, lambda x: (x.a, 0)),
    ("pipeline", "an accumulator has 1 or 2 stages, not 3", tiled, lambda x: ("P", 3)),
    ("pipeline", "register memory", after(lambda x: x.s.cache_write("C", "register")), lambda x: ("C_register", 2)),
    ("pipeline", "global memory", tiled, lambda x: ("A", 2)),
    ("tensorize", "no instruction 'tcgen05'", tiled, lambda x: ("P", "tcgen05")),
    ("tensorize", "only copies", tiled, lambda x: ([x.a, "P"], "tma")),
    ("tensorize", "not a sum of products", tiled, lambda x: ("C", "wgmma")),
    ("tensorize", "float32 by float32", after(dtype="float32"), lambda x: ("P", "wgmma")),
    ("tensorize", "K must be a constant multiple of 16", after(lambda x: x.s.split(x.k, 8)), lambda x: ("P", "wgmma")),
    ("tensorize", "take 200 bytes", after(k=100), lambda x: (x.a, "tma")),
    ("tensorize", "no operands to swap", tiled, lambda x: (x.a, "tma", True)),
    ("tensorize", "M must be", after(lambda x: x.s.split(x.s.axes("P")[1], 8)), lambda x: ("P", "wgmma", True)),
    ("rfactor", "expected a reduced axis", tiled, lambda x: ("P", 16)),
    ("rfactor", "only 4 steps for 16 splits", tiled, lambda x: (x.ko, 16)),
    ("pack", "groups of 7 do not divide", whole, lambda x: (x.s.axes("P")[0], 7)),
    ("gather", "already in a loop", tiled, lambda x: ("A", "P")),
    ("rfactor", "does not reduce over i", whole, lambda x: (x.s.axes("P")[0], 16)),
    ("rfactor", "already in a loop", tiled, lambda x: (x.k, 16)),
    ("rfactor", "at least 1, not 0", whole, lambda x: (x.s.axes("P")[2], 0)),
    ("rfactor", "varies from one element", unscheduled("segment_sums"), lambda x: (x.s.axes("compute")[2], 8)),
    ("repack", "only a whole tensor", tiled, lambda x: (x.a,)),
    ("repack", "in no loop yet", tiled, lambda x: ("A",)),
    ("repack", "readers must read A", whole, lambda x: ("A", "C")),
    ("repack", "each of the 2 dimensions", whole, lambda x: ("A", None, (1, 1))),
    ("specialize", "needs a name", tiled, lambda x: ("P", "")),
    ("specialize", "at most 32 warps", tiled, lambda x: ("P", "math", 33)),
    ("specialize", "multiple of 8", tiled, lambda x: ("P", "math", 4, 100)),
    ("specialize", "already has 4 warps", after(lambda x: x.s.specialize("P", "math")), lambda x: ("C", "math", 8)),
    ("hoist_factors", "not a sum", tiled, lambda x: ("C",)),
    ("hoist_factors", "already split", tiled, lambda x: ("P",)),
    ("hoist_factors", "every factor", unscheduled("dense"), lambda x: ("T_matmul_NT",)),
    ("extract_operand", "in no loop yet", tiled, lambda x: ("P",)),
    ("split_operand", "in no loop yet", tiled, lambda x: ("P",)),
    ("fold_scale", "no float32 intermediate", tiled, lambda x: ("P",)),
    ("online_reduce", "right beside ko", tiled, lambda x: ("P", x.ko)),
    ("segment", "looks up an index by its row", tiled, lambda x: (x.io,)),
    ("partition_loop", "has a mask", tiled, lambda x: (x.ko,)),
    ("merge_loops", "side by side", tiled, lambda x: (x.io, x.jo)),
    ("delay", "Use tensorize first", tiled, lambda x: ("P", x.a)),
    ("take_turns", "Use tensorize first", tiled, lambda x: ("P",)),
    ("cache_read", "sm_90a has no TMEM", tiled, lambda x: ("A", "tmem")),
    ("cluster", "do not work in pairs", after(m=256), lambda x: (x.io, True)),
    ("set_memory", "whole tensor", tiled, lambda x: ("C", "shared")),
    ("store_in", "register memory, not tmem", tiled, lambda x: ("P", x.a)),
    ("relax_maximum", "Call online_reduce first", tiled, lambda x: ("P", 16)),
    ("relax_maximum", "above 1 and at most 256", tiled, lambda x: ("P", 1)),
    ("split_operand", "neither operand of P is float32", whole, lambda x: ("P",)),
    ("align", "is a reduction", whole, lambda x: ("P", "A")),
    ("align", "does not read A", whole, lambda x: ("C", "A")),
    ("unflatten", "7 does not divide the 64", whole, lambda x: (x.s.axes("P")[0], 7)),
    ("chunk_scan", "P is no cumulative sum", whole, lambda x: ("P", 16)),
    ("carry", "already in a loop", tiled, lambda x: ("P", x.ko)),
    ("look_back", "already in a loop", tiled, lambda x: ("P", x.ko)),
    ("split_phases", "no sum of products that slides", whole, lambda x: ("P",)),
    ("flatten", "all be dimensions of P, or all be reduced", whole, lambda x: (x.s.axes("P")[1:],)),
    ("mask_gather", "one index that comes from a tensor", whole, lambda x: ("P", "C")),
    ("recompute", "P does not read C", whole, lambda x: ("C", "P")),
    ("reuse", "must be declared alike", whole, lambda x: ("P", "C")),
    ("compute_before", "C needs all of P first", whole, lambda x: ("C", "P")),
    ("materialize", "must be a string", whole, lambda x: ("P", 3)),
    ("begin_kernel", "at least one stage", whole, lambda x: ([],)),
    ("end_kernel", "no kernel has been begun", whole, lambda x: ()),
    ("scatter", "an index equals one of its", whole, lambda x: ("P",)),
    ("store_changes", "updates no input", whole, lambda x: ("C",)),
    ("permute", "each of the 2 dimensions", whole, lambda x: ("P", [0, 0])),
    ("restrict", "an index equals one of its", whole, lambda x: ("P",)),
    ("chunk", "a constant extent above", whole, lambda x: (x.s.axes("P")[0], 2**20)),
    ("widen", "A must have 8 bits", whole, lambda x: ("A", "P", "bfloat16")),
    ("interleave", "must be an elementwise stage", whole, lambda x: ("P",)),
    ("interleave", "no plain matmul of 8-bit or 16-bit operands", whole, lambda x: ("C",)),
    ("balance", "no serial loop", tiled, lambda x: (x.io, 4)),
    ("sign_magnitude", "two integer tensors", whole, lambda x: ("P",)),
    ("store_across", "ranks must be an integer", whole, lambda x: ("C", "all_reduce", 0)),
    ("polynomial_exp", "no exponential", whole, lambda x: ("C", 4)),
    ("round_to", "only an elementwise float32", tiled, lambda x: ("P", "float16")),
]


@pytest.mark.parametrize(
    ("primitive", "words", "prepare", "arguments"), REFUSALS, ids=[f"{p}: {words}" for p, words, *_ in REFUSALS]
)
def test_refusal(primitive, words, prepare, arguments):
    x = prepare()
    program, trace = x.s.program, x.s.trace
    with pytest.raises(ts.ScheduleError, match=f"^{primitive}: .*{words}"):
        getattr(x.s, primitive)(*arguments(x))
    assert x.s.program is program and x.s.trace is trace


def test_every_primitive_has_a_refusal():
    assert {primitive for primitive, *_ in REFUSALS} == PRIMITIVES


def test_a_trace_that_does_not_fit_changes_nothing():
    s = ts.Schedule(GRAPHS["pad"]().operator, TARGET)
    for steps in (by_rule(gemm(64, 64, 64)).trace.to_json(), [["copy", [], {}]], [["split"]]):
        with pytest.raises(ts.ScheduleError):
            s.replay(steps)
        assert s.program is s.operator.program and not s.trace.steps


@pytest.mark.parametrize(
    ("words", "step"),
    [
        ("must be outermost", lambda x: x.s.bind(x.jo)),
        ("in the registers of the role", lambda x: [x.s.specialize(name, name) for name in "PC"]),
        ("multiple of 64 rows", lambda x: [x.s.tensorize("P", "wgmma"), x.s.specialize("P", "math", 12)]),
        ("need persist", lambda x: [x.s.bind([x.io, x.jo]), x.s.tensorize("P", "wgmma"), x.s.pipeline("P", 2)]),
        ("registers in each thread", lambda x: x.s.specialize("P", "math", 1)),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusal_at_build(words, step):
    step(x := tiled())
    with pytest.raises(ts.ScheduleError, match=f"^build: .*{words}"):
        ts.build(x.s)
