"""Collecting measurements and judging the tuner by them, with the analytic estimate standing in for the GPU."""

import sys
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from benchmarks import collect
from benchmarks.tuner import WORKLOADS, batches, judge
from benchmarks.tuner.batches import Batch
from benchmarks.tuner.kernels import parts_of
from tests.support.stand_ins import StandIn
from tilesched.arch.target import find_target
from tilesched.autotune.cost_model.analytic import estimate
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import read_table
from tilesched.autotune.measure.runner import Outcome
from tilesched.autotune.workloads import read_workloads
from tilesched.schedule.schedule import Schedule

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")]
H100 = find_target("sm_90a")


class InThreads:
    """Builders without processes. A plan is only the schedule's estimate."""

    def __init__(self, target):
        self.threads = ThreadPoolExecutor(1)
        self.close = self.threads.shutdown

    def begin(self, deadline, function, *arguments):
        return self.threads.submit(estimated if function is collect.built else function, *arguments)


def estimated(part, trace):
    seconds = Candidate.of(Schedule(part.problem.operator, part.problem.target).replay(trace)).estimate
    return SimpleNamespace(seconds=seconds, variants=[SimpleNamespace(flaws=(False, 0))]), 0


class Estimating(StandIn):
    slowdown, wrong = 1, 0

    def __init__(self, **_):
        super().__init__()

    def __enter__(self):
        return self

    @staticmethod
    def seconds(schedule):
        return Candidate.of(schedule).estimate

    def run(self, problem, schedules):
        for n, schedule in enumerate(schedules):
            yield n, Outcome("ok", self.seconds(schedule))

    def build(self, schedule):
        return SimpleNamespace(seconds=self.seconds(schedule))

    def check(self, problem, plan, roundoff):
        self.wrong -= 1
        return Outcome("wrong", error="planted") if self.wrong >= 0 else Outcome("ok")

    def time(self, problem, plans, rounds, seconds):
        return [plan.seconds * self.slowdown for plan in plans]


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    for module in (collect, judge):
        monkeypatch.setattr(module, "Runner", Estimating)
        monkeypatch.setattr(module, "resolve_target", lambda _: H100)
        monkeypatch.setattr(module, "SWEEPS", tmp_path / "sweeps.csv.gz")
    monkeypatch.setattr(collect, "SHIPPED", tmp_path / "shipped.csv.gz")
    monkeypatch.setattr(collect, "Builders", InThreads)
    monkeypatch.setattr(collect, "PLANS", dict.fromkeys(collect.PLANS, (Batch(3, 2, 2, 2), Batch(2, 0, 2, 0))))
    monkeypatch.setattr(batches, "FIRST_EFFORT", 200)

    def run(module, *words):
        monkeypatch.setattr(sys, "argv", ["", *words])
        module.main()
        return capsys.readouterr().out.splitlines()

    return run


def test_each_kernel_of_a_graph_is_swept_once_and_the_graph_is_judged_by_their_sum(run):
    pytest.importorskip("torch")
    with pytest.raises(SystemExit, match="Some sweeps are missing"):
        run(judge, "lora")
    assert {line.partition(":")[0] for line in run(collect, "lora")} == {"lora[low_rank]", "lora[y]"}
    assert run(collect, "lora") == [] and not collect.SHIPPED.exists()
    name, kernels, *figures = run(judge, "lora", "--trials", "4")[1].strip("| ").split(" | ")
    untuned, tuned, ratio = map(float, figures)
    assert (name, kernels) == ("lora", "2") and 0.5 < untuned <= tuned < 2 and ratio <= 1


def test_a_later_batch_at_other_clocks_is_put_on_the_scale_of_the_first(run, monkeypatch):
    run(collect, "square-768", "--batches", "1")
    first = read_table(collect.SHIPPED)
    monkeypatch.setattr(Estimating, "slowdown", 1.2)
    run(collect, "square-768")
    rows = read_table(collect.SHIPPED)
    assert rows[: len(first)] == first and [row.batch for row in rows[len(first) :]] == [1] * 4
    assert len({row.choices for row in rows}) == len(rows)
    estimates = [estimate(row.profile, H100.device) + row.beside for row in rows]
    assert [row.seconds for row in rows] == pytest.approx(estimates, rel=1e-3)


def test_a_wrong_schedule_gets_a_row_without_a_time(run, monkeypatch):
    monkeypatch.setattr(Estimating, "wrong", 2)
    run(collect, "square-768", "--batches", "1")
    rows = read_table(collect.SHIPPED)
    assert len(rows) > 2 and sum(row.seconds is None for row in rows) == 2


def test_the_rules_schedule_every_held_out_workload():
    pytest.importorskip("torch")
    workloads = [workload for workload in read_workloads(WORKLOADS) if workload.suite == "held-out"]
    assert len(workloads) >= 12 and all(part.space().realise({}) for x in workloads for part in parts_of(x, H100))
