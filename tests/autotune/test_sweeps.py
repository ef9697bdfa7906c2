"""Collecting measurements and judging the tuner by them, with the analytic estimate standing in for the GPU."""

import sys
from types import SimpleNamespace

import pytest

from benchmarks import collect
from benchmarks.tuner import WORKLOADS, judge
from benchmarks.tuner.kernels import parts_of
from tests.support.stand_ins import StandIn
from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.analytic import prologue_seconds
from tilesched.autotune.cost_model.boosted import Prior
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import read_table
from tilesched.autotune.measure.runner import Outcome
from tilesched.autotune.workloads import read_workloads

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")]
H100 = find_target("sm_90a")


class Estimating(StandIn):
    builders = SimpleNamespace(submit=lambda _: None)

    def __enter__(self):
        return self

    @staticmethod
    def seconds(schedule):
        candidate = Candidate.of(schedule)
        return candidate.estimate + sum(map(prologue_seconds, candidate.profiles))

    def run(self, problem, schedules):
        for n, schedule in enumerate(schedules):
            yield n, Outcome("ok", self.seconds(schedule))


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    for module in (collect, judge):
        monkeypatch.setattr(module, "Runner", Estimating)
        monkeypatch.setattr(module, "resolve_target", lambda _: H100)
        monkeypatch.setattr(module, "SWEEPS", tmp_path / "sweeps.csv.gz")
    monkeypatch.setattr(collect, "SHIPPED", tmp_path / "shipped.csv.gz")
    monkeypatch.setattr(collect, "PLANS", {"training": (8, 4, 0), "held-out": (8, 4, 1)})
    monkeypatch.setattr(collect, "_EFFORT", 200)

    def run(module, *words):
        monkeypatch.setattr(sys, "argv", ["", *words])
        module.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_each_kernel_of_a_graph_is_swept_once_and_the_graph_is_judged_by_their_sum(run):
    pytest.importorskip("torch")
    with pytest.raises(SystemExit, match="Some sweeps are missing"):
        run(judge, "lora")
    assert [line.partition(":")[0] for line in run(collect, "lora")] == ["lora[low_rank]", "lora[y]"]
    assert run(collect, "lora") == [] and not collect.SHIPPED.exists()
    name, kernels, *figures = run(judge, "lora", "--trials", "4")[1].strip("| ").split(" | ")
    untuned, tuned, ratio = map(float, figures)
    assert (name, kernels) == ("lora", "2") and 0.5 < untuned <= tuned < 2 and ratio <= 1


def test_the_prologue_counts_once_in_rows_that_were_timed_with_it(run):
    run(collect, "square-768")
    rows = read_table(collect.SHIPPED)
    assert len(rows) == 12 and any(prologue_seconds(row.profile) for row in rows)
    predicted = Prior(H100.device, rows).predict([[row.profile] for row in rows]) + [row.beside for row in rows]
    assert predicted == pytest.approx([row.seconds for row in rows], rel=2e-3)


def test_the_rules_schedule_every_held_out_workload():
    pytest.importorskip("torch")
    workloads = [workload for workload in read_workloads(WORKLOADS) if workload.suite == "held-out"]
    assert len(workloads) >= 12 and all(part.space().realise({}) for x in workloads for part in parts_of(x, H100))
