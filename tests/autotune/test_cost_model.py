"""The cost model, and the measurements that ship with it."""

from dataclasses import astuple
from types import SimpleNamespace

import pytest

import tilesched as ts
from benchmarks.collect import recounted
from benchmarks.curves import by_estimate, by_model, curve, sweeps_of
from benchmarks.tuner import SWEEPS, WORKLOADS
from benchmarks.tuner.judge import RIVALS, rivals_of
from benchmarks.tuner.kernels import parts_of, workload_of
from tilesched.arch.target import TARGETS, find_target
from tilesched.autotune.api import predict
from tilesched.autotune.api.predict import shortlist
from tilesched.autotune.cost_model.boosted import prior_of
from tilesched.autotune.cost_model.dataset import read_table, shipped
from tilesched.autotune.search.space import Space
from tilesched.autotune.workloads import read_workloads
from tilesched.runtime.plan import Variant
from tilesched.schedules import attention, gemm


def test_the_shipped_rows_are_what_the_rules_and_the_features_give_today():
    """If not, run: python -m benchmarks.collect --recount"""
    rows, workloads = shipped("sm_90a"), read_workloads(WORKLOADS)
    assert len(rows) >= 2000 and len({row.workload for row in rows}) >= 30
    assert not {row.workload for row in rows} & {row.workload for row in read_table(SWEEPS)}
    for row, again in zip(rows[::61], recounted(rows[::61], workloads), strict=True):
        assert astuple(again.profile) == pytest.approx(astuple(row.profile), rel=1e-5)


def test_attention_far_longer_than_any_measured_is_ranked_by_the_estimate():
    """The trees preferred steps of 64 there, which are 15% slower in the longest rows that ship."""
    space = Space(attention(2, 32, 8192, 128, causal=True), target := find_target("sm_90a"), None, {})
    long, short = prior_of(target).predict([space.realise({"step": step}).profiles for step in (128, 64)])
    assert long < short


def test_the_rules_still_write_the_best_of_each_sweep():
    rows = read_table(SWEEPS)
    for workload in (w for w in read_workloads(WORKLOADS) if w.name in set(map(workload_of, rows))):
        for part in parts_of(workload, find_target("sm_90a")):
            sweep = [row for row in rows if row.workload == part.name]
            assert len({str(rival.trace) for rival in rivals_of(part, sweep)}) == min(RIVALS, len(sweep))


@pytest.mark.slow
def test_xgboost_ranks_an_unseen_sweep_better_than_the_estimate():
    sweeps = [x for w in read_workloads(WORKLOADS) if w.name in ("qwen7b-qkv-chunk", "d64-1500") for x in sweeps_of(w)]
    assert sum(curve(sweeps, by_model)) > sum(curve(sweeps, by_estimate))


@pytest.mark.parametrize("name", ["sm_100a", "sm_103a"])
@pytest.mark.slow
def test_without_measurements_skinny_and_square_shapes_get_different_tiles(name):
    skinny, square = (
        dict(shortlist(gemm(m, 8192, 8192), find_target(name), None, {})[0][0].choices) for m in (16, 8192)
    )
    assert skinny["columns"] < square["columns"]
    assert "analytic estimate alone" in str(prior_of(find_target(name)))


def test_without_trials_the_best_prediction_comes_first():
    times = [seconds for _, seconds in shortlist(gemm(256, 2304, 8192), find_target("sm_90a"), None, {})]
    assert times[0] == min(times)


def test_atomic_sums_that_leave_l2_count_as_memory_traffic():
    op = ts.vjp(attention(4, 32, 4096, 64, causal=True, deterministic=False))[1]
    space = Space(op, find_target("sm_90a"), None, {})
    near, far = (max(p.memory_bytes for p in space.realise({"band": n}).profiles) for n in (4, 128))
    once = 4 * 32 * 4096 * 64 * (6 * 2 + 2 * 4)  # six tensors of 16 bits; the float32 sums, read and written
    assert near == pytest.approx(once, rel=0.05) and far > 5 * once


def test_every_device_names_its_source():
    assert all("NVIDIA" in target.device.source for target in TARGETS)


@pytest.mark.slow
def test_where_all_of_the_best_spill_a_slower_family_is_taken():
    operator = attention(batch=2, heads=32, length=8192, dim=128, causal=True, documents=8)
    assert not ts.compile(operator, "sm_100a").report().warnings


def test_where_all_spill_the_least_spill_is_taken(monkeypatch):
    spilled = []

    def make_plan(schedule, **options):
        spilled.append((schedule, [800, 72, 300][min(len(spilled), 2)]))
        variant = Variant((), (), (SimpleNamespace(spilled_bytes=spilled[-1][1]),), ())
        return SimpleNamespace(variants=[variant])

    monkeypatch.setattr(predict, "make_plan", make_plan)
    chosen, _ = predict.predict(gemm(64, 64, 64), find_target("sm_90a"), None, {})
    assert len(spilled) > 2 and chosen.schedule is spilled[1][0]
