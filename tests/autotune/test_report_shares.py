"""The report's table of a model's kernels, and the names, counts and first choices that tuning logs for it."""

import json
from argparse import Namespace
from dataclasses import replace

import pytest

import tilesched as ts
from tests.autotune.test_report import cells, doubling, render, trial, words  # noqa: F401
from tests.support import stand_ins
from tests.support.checkout import ROOT
from tests.support.stand_ins import StandIn, narrow_rule
from tilesched.arch.target import find_target
from tilesched.autotune.api.predict import predict
from tilesched.autotune.cli import log_commands
from tilesched.autotune.log import Use, append, current, merge, read_all, read_log, read_uses
from tilesched.autotune.report.roofline import flop_rate, roofline
from tilesched.autotune.workloads import Workload
from tilesched.errors import TileschedWarning
from tilesched.schedules import attention, default_rule

# ruff: noqa: F811  (the fixture `render` is imported)


def use(name, rows, count=1, time="1", graph=None):
    return Use(doubling(rows), name, count, "sm_90a", time, graph)


def shares(page):
    """The rows, without the signatures."""
    table = page.find("body/div/table")
    return [[words(row.find(".//b")), *rest] for row, (_, *rest) in zip(table.find("tbody"), cells(table), strict=True)]


def test_kernels_are_ordered_by_count_times_time_under_their_names(render):
    records = [trial(t, operator=doubling(rows)) for t, rows in ((30, 64), (10, 128), (99, 256))]
    records += [trial(None, operator=doubling(512), status="wrong"), trial(None, operator=doubling(32), device=None)]
    uses = [use("head", 64), use("q", 128, 4), use("<i>k", 128, 5), use("bad", 512), use("late", 32)]
    page = render(uses + records)
    assert [row[:4] for row in shares(page)] == [
        ["q, <i>k", "75.0%", "9", "10 µs single trial"],
        ["head", "25.0%", "1", "30 µs single trial"],
        ["bad", "", "1", "none worked"],
        ["late", "", "1", "not measured"],
    ]
    (table,) = page.findall("body/div")
    assert all(x in words(table) for x in ("10 calls of 2 kernels: 120 µs", "out 2 kernels", "1 other workload"))
    assert "2. q, <i>k" in words(page.find("body/section[@id='w2']/h2"))


def test_without_names_each_workload_counts_once_and_each_gpu_has_its_table(render):
    page = render([trial(10), trial(30, operator=doubling(128)), trial(5, device="NVIDIA H100 PCIe")])
    assert [row[:3] for row in shares(page)] == [["2. Y", "75.0%", "1"], ["1. Y", "25.0%", "1"]]
    first, second = map(words, page.findall("body/div"))
    assert "each workload counts once" in first and "from another GPU" in first and "another GPU" not in second
    assert "no untuned times" in first and "Untuned" not in first


def test_shares_of_predictions_say_so(render):
    page = render([use("a", 64, 3), trial(None, device=None)])
    assert shares(page) == [["a", "100.0%", "3", "predicted 77 µs"]] and "a predicted 231 µs" in words(page)


FIRST = trial(60, 2, first_choice=True)


@pytest.mark.parametrize(
    ("records", "expected"),
    [
        ([FIRST, trial(20), trial(50, final="1")], "60 µs 3.00\u00d7, as trials"),
        ([FIRST, trial(50, final="1"), trial(75, 2, final="1")], "75 µs 1.50\u00d7, as finalists"),
        ([FIRST, trial(50, final="1")], "60 µs single trial"),
        ([FIRST, trial(70)], "60 µs still the best"),
        ([replace(FIRST, status="wrong", seconds=None), trial(20)], "wrong"),
        ([replace(FIRST, operator=doubling(128), seconds=1e-6), trial(60, 2), trial(20)], "not logged"),
    ],
)
def test_the_untuned_time_is_measured_and_compared_like_with_like(render, records, expected):
    assert shares(render(records))[0][-1] == expected


def test_the_roofline_counts_the_work_of_a_gemm_of_causal_attention_and_of_an_elementwise_kernel(render):
    gemm = roofline(read_log(ROOT / "benchmarks/tuning.jsonl")[0])
    assert gemm.tensor_seconds * flop_rate(gemm.device) == pytest.approx(2 * 4096**3) and gemm.bound == "compute"
    assert gemm.memory_seconds * gemm.device.memory_bandwidth == pytest.approx(3 * 2 * 4096**2)
    causal = attention(batch=2, heads=32, kv_heads=8, length=8192, dim=128, causal=True)
    default_rule(s := ts.Schedule(causal, "sm_90a"))
    masked = roofline(replace(FIRST, operator=causal, trace=s.trace.to_json()))
    assert masked.tensor_seconds * flop_rate(gemm.device) == pytest.approx(4 * 2 * 32 * 8192**2 * 128 / 2, rel=0.05)
    page = render([trial(16, operator=doubling(3_000_000)), trial(1, operator=doubling(4_000_000))])
    assert [row[4] for row in shares(page)] == ["50% memory-bound", "unknown far above the estimate"]


def test_a_later_list_replaces_names_and_workloads_but_graphs_add_up():
    old = [use("kept", 32), use("renamed", 64), use("resized", 128), use("x", 64, graph="forward")]
    new = [use("a", 64, 2, "2"), use("b", 64, 3, "2"), use("resized", 256, 1, "2"), use("x", 64, 1, "2", "backward")]
    assert current(new + old + new) == [old[0], old[3], *new]


@pytest.mark.parametrize("change", [{"count": -1}, {"count": "2"}, {"count": 1e300}, {"name": 5}, {"graph": []}])
def test_a_malformed_use_is_skipped(tmp_path, change):
    append(log := tmp_path / "log", [use("a", 64)])
    log.write_text(log.read_text() + json.dumps(json.loads(use("b", 64).to_line()) | change))
    with pytest.warns(TileschedWarning, match="at line 3"):
        assert [item.name for item in read_all(log)] == ["a"]


def test_tuning_logs_names_counts_and_one_first_choice_which_best_and_merge_carry(tmp_path, monkeypatch):
    def tuned(trials, **counts):
        rows = [Workload("", name, "", {}, count) for name, count in counts.items()]
        ts.tune_all(rows, "sm_90a", trials, log, narrow_rule, runner=StandIn())
        return [(x.name, x.count) for x in current(read_uses(log))]

    log = tmp_path / "log"
    monkeypatch.setattr(Workload, "declare", lambda _: stand_ins.doubling())
    assert tuned(4, q=32, k=8) == [("q", 32), ("k", 8)]
    untuned = predict(stand_ins.doubling(), find_target("sm_90a"), narrow_rule, {})[0].schedule.trace.to_json()
    assert tuned(6, q=32, k=8) == [("q", 32), ("k", 8)] and len(read_uses(log)) == 2
    assert [record.trace for record in read_log(log) if record.first_choice] == [untuned] * 2  # a finalist each time
    assert tuned(6, qk=40) == [("qk", 40)]
    for _ in range(2):
        log_commands.best(Namespace(logs=[log], output=tmp_path / "best"))
        merge([log], tmp_path / "merged")
    named, best = read_all(tmp_path / "best")
    assert named.name == "qk" and best.final and read_all(tmp_path / "merged") == read_all(log)
