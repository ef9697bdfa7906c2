"""Split-KV by actual length."""

import numpy as np
import pytest

import tilesched as ts
from tests.emulator import emulate
from tests.support import build_quietly, by_rule, choosing, launches_of, on_gpu, with_feature
from tests.support.decode_checks import check_decode
from tilesched.arch.common.threads import has_a_warp_for_each
from tilesched.ir.evaluate import evaluate
from tilesched.ir.interpret import run
from tilesched.schedules import decode, mla_decode
from tilesched.schedules.planner import combine, emit

pytestmark = pytest.mark.first_case_quick


def is_balanced(s):
    return any(step.primitive == "balance" for step in s.trace.steps)


@pytest.fixture
def five_blocks(monkeypatch):
    """Small caches are balanced too, and among so few blocks that each has several tiles."""
    monkeypatch.setattr(combine, "_BALANCED_BYTES", 0)
    monkeypatch.setattr(combine, "_BALANCED_STEPS", 2)
    monkeypatch.setattr(emit, "balancing_blocks", lambda *x: combine.balancing_blocks(*x) and 5)


@pytest.mark.parametrize(
    ("lengths", "heads", "options"),
    [
        ([0, 1, 1530, 64, 130], 4, {"kv_heads": 2, "page": 16, "lse": True}),
        ([0, 0], 2, {}),
        ([-5, 2**31 - 1, 7], 1, {"dtype": "float16"}),
        ([900, 2, 1400], 4, {"kv_heads": 1, "tokens": 2, "window": 700, "layout": "blhd"}),
        ([7, 1, 1300], 2, {"kv_heads": 1, "page": 32, "tokens": 140, "counts": [0, 1, 133]}),
        ([1200, 1, 300], 4, {"kv_heads": 1, "page": 64, "cache_dtype": "float8_e4m3fn", "scales": "head"}),
        ([1200, 1, 300], 4, {"kv_heads": 2, "page": 64, "target": "sm_100a"}),
        ([1200, 1, 300], 4, {"kv_heads": 2, "target": "sm_80"}),
    ],
    ids=str,
)
def test_uneven_lengths(execute, five_blocks, lengths, heads, options):
    if "target" in options and execute is not emulate:
        pytest.skip("is for another GPU")
    assert is_balanced(check_decode(execute, lengths, heads, 1536, 32, **options))


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "target"), [(128, "sm_90a"), (16, "sm_100a")])
def test_latent_attention(five_blocks, heads, target):
    s = check_decode(emulate, [390, 70], heads, 448, 576, latent=True, page=64, lse=True, target=target)
    assert is_balanced(s)


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["emulator", "interpreter"])
def test_any_batch_and_cache(five_blocks, backend):
    options = {"kv_heads": 2, "page": 16, "sizes": {"batch": 3, "n": 90, "pages": 130}}
    assert is_balanced(
        check_decode(emulate if backend == "emulator" else ts.interpret, [0, 1333, 20], 4, "n", 32, **options)
    )


@pytest.mark.gpu
@pytest.mark.parametrize("options", [{}, {"cache_dtype": "int8", "scales": "token"}], ids=str)
def test_with_a_block_for_each_sm(options):
    sizes = {"batch": 5, "n": 320, "pages": 500}
    assert is_balanced(
        check_decode(on_gpu, [100, 20000, 0, 3000, 1], 8, "n", 128, kv_heads=2, page=64, sizes=sizes, **options)
    )


def steps_by_block(s, lengths):
    """Read off the schedule's own loops and tables."""
    (nest,) = (
        x for x in s.program.body if any(loop.typical for loop in getattr(x, "body", ()) if hasattr(loop, "body"))
    )
    (tiles,), tables = nest.body, {"lengths": np.int32(lengths)}
    (steps,) = (x for x in tiles.body if hasattr(x, "body"))
    name = next(name for name in s.program.operations if name.endswith("boundaries"))
    inputs = [tables.get(x.name, np.empty((0,) * len(x.shape))) for x in s.program.signature.inputs]
    tables |= run(s.program, inputs, {}, {name: (range(nest.stop.high + 1), range(2))})

    def value(e, at):
        return int(evaluate(e, at, lambda x, indices: tables[x.buffer][tuple(indices)]))

    return [
        sum(value(steps.stop, {nest.var: k, tiles.var: n}) for n in range(value(tiles.stop, {nest.var: k})))
        for k in range(nest.stop.high)
    ]


def test_one_long_sequence_among_short_ones_leaves_no_sm_idle():
    s = by_rule(decode(64, 32, 32768, 128, kv_heads=8, page=64), chooser=choosing(step=128), target="sm_90a")
    for lengths in ([32000] + [100] * 63, np.random.default_rng(0).integers(100, 32000, 64)):
        steps = steps_by_block(s, lengths)
        assert sum(steps) == 8 * sum(-(-n // 128) for n in lengths)
        assert max(steps) <= -(-(sum(steps) + 2 * 512) // 132) and min(steps[:-6]) > 0


def test_one_kv_head_is_balanced_and_each_entry_of_its_tables_has_a_warp():
    s = by_rule(decode(64, 8, 32000, 128, kv_heads=1), target="sm_90a")
    assert is_balanced(s)
    for table in (s.program.operations[name] for name in ("jo_starts", "jo_boundaries")):
        assert has_a_warp_for_each(table, 4)


@pytest.mark.slow
def test_only_long_caches_of_several_sequences_are_balanced():
    long, short, single = (
        by_rule(decode(*x, 128, kv_heads=8)) for x in ((64, 32, 32768), (16, 32, 2048), (1, 32, 2**20))
    )
    assert [is_balanced(s) for s in (long, short, single)] == [True, False, False]
    assert len(launches_of(long)) == 4


@pytest.mark.slow
@pytest.mark.parametrize(
    "operator", [decode("batch", 32, "slots", 128, kv_heads=8, page=64), mla_decode(64, 128, 32768, page=64, lse=True)]
)
def test_serving_sizes_neither_spill_nor_serialise(operator):
    assert is_balanced(s := by_rule(operator, target=with_feature("wgmma", "sm_90a")))
    assert "warning" not in str(build_quietly(s).report())
