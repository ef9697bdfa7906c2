"""How trials are shared among devices and workloads. Fake runners give the times."""

import json
import math
import threading
from dataclasses import replace
from itertools import cycle
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import tilesched as ts
from tests.support.stand_ins import StandIn, doubling, narrow_rule, rule
from tilesched.arch.target import find_target
from tilesched.autotune.api.predict import predict, shortlist
from tilesched.autotune.api.tune import tune_all
from tilesched.autotune.log import read_log
from tilesched.autotune.measure.runner import Outcome, RunnerLost
from tilesched.autotune.search import evolution, scheduler, task, untuned
from tilesched.autotune.workloads import Workload

BEST = {"rows": 6, "columns": 1024}


@pytest.fixture(autouse=True)
def brief_searches(monkeypatch):
    for module, name in ((task, "FIRST_EFFORT"), (task, "_LATER_EFFORT"), (untuned, "FIRST_EFFORT")):
        monkeypatch.setattr(module, name, 100)


def tuned(runner, trials=12, log=None, rule=narrow_rule, rows=4096, **options):
    """Tune through `tune_all`, which unlike `tune` does not build the winner."""
    (row,) = tune_all({"only": doubling(rows)}, "sm_90a", trials, log, rule, runner=runner, **options)
    assert row.error is None
    return row


class Member(StandIn):
    """A fake runner that waits until all of its group have a batch. `fault` replaces trial number `at`."""

    def __init__(self, barrier, fault=None, at=0):
        super().__init__()
        self.barrier, self.fault, self.at, self.compared = barrier, fault, at, []

    def run(self, problem, schedules):
        if barrier := self.barrier:
            self.barrier = None
            barrier.wait(120)
        for n, schedule in enumerate(schedules):
            if self.fault and len(self.seen) == self.at:
                raise self.fault
            yield n, next(super().run(problem, [schedule]))[1]

    def compare(self, problem, schedules):
        self.compared.append(len(schedules))
        return super().compare(problem, schedules)


def eight(faults=(), at=0):
    barrier = threading.Barrier(8)
    return [Member(barrier, dict(faults).get(n), at) for n in range(8)]


def seen_by(runners):
    return [trial for runner in runners for trial in runner.seen]


def test_every_device_gets_trials_and_one_compares_the_finalists():
    runners = eight()
    row = tuned(runners, 32, rule=rule)
    assert all(runner.seen for runner in runners)
    assert len(seen_by(runners)) == len(set(seen_by(runners))) == row.trials == 32
    finalists = {
        *sorted((x for x in seen_by(runners) if x[0] != 7), key=lambda x: abs(math.log(math.prod(x) / 6000)))[:12],
        untuned_choices(),
    }
    assert [count for runner in runners for count in runner.compared] == [len(finalists)] and row.best.final


@pytest.mark.parametrize("lost", [[0], range(1, 8)])
def test_the_trials_of_lost_devices_are_made_by_the_others(lost):
    runners = eight(dict.fromkeys(lost, RunnerLost("planted")))
    with pytest.warns(ts.TileschedWarning, match=r"A GPU was lost.*planted"):
        row = tuned(runners)
    assert len(seen_by(runners)) == len(set(seen_by(runners))) == 12 and row.best.choices == BEST


def test_a_device_lost_during_the_finals_leaves_them_to_another():
    faults = [RunnerLost("planted")]

    class Fragile(StandIn):
        def compare(self, problem, schedules):
            if faults:
                raise faults.pop()
            return super().compare(problem, schedules)

    with pytest.warns(ts.TileschedWarning, match="A GPU was lost"):
        assert tuned([Fragile(), Fragile()]).best.final


def test_losing_every_device_is_an_error():
    with pytest.raises(ts.TuningError, match=r"Every GPU was lost.*planted"), pytest.warns(ts.TileschedWarning) as told:
        tuned(eight(dict.fromkeys(range(8), RunnerLost("planted"))))
    assert sum("others take over" in str(warning.message) for warning in told) == 7


@pytest.mark.parametrize("culprit", [0, 5, "observe"])
def test_an_interrupt_loses_only_the_trials_in_flight(tmp_path, culprit):
    log, observed, runners = tmp_path / "log", [], eight({culprit: KeyboardInterrupt()}, at=1)

    def observe(record):
        observed.append(record)
        if culprit == "observe" and len(observed) == 5:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuned(runners, 32, log, rule, observe=observe)
    kept = {tuple(record.choices.values()) for record in read_log(log)}
    assert len(kept) == len(observed) > 0 and all(set(runner.seen[:-1]) <= kept for runner in runners)
    row = tuned(again := StandIn(), 32, log, rule)
    assert len({*kept, *again.seen}) == len(kept) + len(again.seen) == 32 and row.best.final


def test_an_error_in_observe_is_not_blamed_on_the_workload():
    with pytest.raises(ZeroDivisionError):
        tuned(StandIn(), observe=lambda _: 1 / 0)


class Clocked(StandIn):
    """A fake runner with a fake clock: a trial takes a second, and the finalists' round `finals` seconds."""

    def __init__(self, monkeypatch, finals=3):
        super().__init__()
        self.now, self.finals = 0, finals
        monkeypatch.setattr(scheduler, "time", SimpleNamespace(monotonic=lambda: self.now))

    def run(self, problem, schedules):
        for found in super().run(problem, schedules):
            self.now += 1
            yield found

    def compare(self, problem, schedules):
        self.now += self.finals
        return super().compare(problem, schedules)


def test_seconds_are_shared_by_weight_and_every_workload_gets_some(monkeypatch):
    monkeypatch.setattr(Workload, "declare", lambda self: doubling(**self.parameters))
    workloads = [Workload("", f"w{n}", "", {"rows": 4096 + n}, 50 if n == 3 else 1) for n in range(8)]
    runner = Clocked(monkeypatch)
    rows = tune_all(workloads, "sm_90a", None, None, rule, runner=runner, seconds=100)
    assert 90 <= runner.now <= 101 and all(row.trials and row.best.final for row in rows)
    assert rows.pop(3).trials > 2 * max(row.trials for row in rows)


def test_finals_that_there_is_no_time_for_are_left_to_the_next_call(monkeypatch, tmp_path):
    workloads, runner = {f"w{n}": doubling(4096 + n) for n in range(4)}, Clocked(monkeypatch, finals=20)
    first = tune_all(workloads, "sm_90a", 2, tmp_path / "log", narrow_rule, runner=runner, seconds=20)
    assert runner.now <= 20 + 20 and all(row.best.seconds for row in first)
    second = tune_all(workloads, "sm_90a", 2, tmp_path / "log", narrow_rule, runner=runner)
    assert all(row.best.final for row in second) and len(runner.seen) == 8


def test_patience_ends_a_search_that_makes_no_progress():
    class Flat(StandIn):
        seconds = staticmethod(lambda _: 1e-4)

    assert 5 < tuned(Flat(), 200, rule=rule, patience=5).trials <= 16


def test_the_seed_determines_the_trials():
    runners = [StandIn() for _ in range(3)]
    for runner, seed in zip(runners, (1, 1, 2), strict=True):
        tuned(runner, 20, rule=rule, seed=seed)
    assert runners[0].seen == runners[1].seen != runners[2].seen


def test_a_lucky_trial_does_not_win():
    class Noisy(StandIn):
        def run(self, problem, schedules):
            for n, outcome in super().run(problem, schedules):
                yield n, replace(outcome, seconds=1e-6) if self.seen[-1] == (2, 512) else outcome

    records = []
    assert tuned(Noisy(), observe=records.append).best.choices == BEST
    assert min(records, key=lambda record: record.seconds or 1).choices == {"rows": 2, "columns": 512}


def test_the_winner_is_the_one_of_the_device_that_was_tuned_on(tmp_path):
    class Contrary(StandIn):
        device = SimpleNamespace(name="contrary")
        seconds = staticmethod(lambda schedule: 1e-8 / StandIn.seconds(schedule))

    for runner in (StandIn(), Contrary()):
        tuned(runner, log=tmp_path / "log")
    best = ts.tune(doubling(), "sm_90a", 12, tmp_path / "log", narrow_rule, runner=StandIn()).best
    assert (best.device, best.choices) == ("stand-in", BEST)


def test_workloads_that_fail_do_not_stop_the_others():
    class Picky(StandIn):
        def run(self, problem, schedules):
            if problem.operator.key == workloads["crashing"].key:
                raise RuntimeError("planted")
            for n, outcome in super().run(problem, schedules):
                yield n, Outcome("wrong", error="planted") if problem.operator is workloads["wrong"] else outcome

    workloads = {"undeclared": "gemm", "wrong": doubling(64), "crashing": doubling(128), "good": doubling()}
    undeclared, wrong, crashing, good = tune_all(workloads, "sm_90a", 12, None, narrow_rule, runner=[Picky(), Picky()])
    assert "Expected an Operator" in undeclared.error and crashing.error == "RuntimeError('planted')"
    assert "wrong: planted" in wrong.error and (wrong.best, wrong.trials, wrong.failures) == (None, 12, 12)
    assert (good.error, good.best.choices, good.trials, good.failures) == (None, BEST, 12, 2)


def test_a_rule_that_is_no_function_is_refused():
    with pytest.raises(ts.ArgumentError, match="rule must"):
        ts.tune(doubling(), "sm_90a", 4, None, [rule], runner=StandIn())


def test_a_bad_row_of_a_list_is_reported_with_its_line(tmp_path):
    (path := tmp_path / "model.csv").write_text("name,operator,m,n,k\na,gem,64,64,64\nb,gemm,-1,64,64\n")
    rows = tune_all(path, "sm_90a", 4, None, runner=StandIn())
    assert "line 2" in rows[0].error and "line 3" in rows[1].error


@pytest.fixture(scope="module")
def history(tmp_path_factory):
    """The lines of a log of another size. It holds a whole grid: what a search measures varies with its timing."""

    def grid(s):
        i, j = s.axes("Y")
        rows, columns = s.choose("rows", range(2, 33, 2)), s.choose("columns", range(128, 1025, 128))
        s.bind([s.split(i, rows)[0], s.split(j, columns)[0]])

    tuned(StandIn(), 16 * 8, log := tmp_path_factory.mktemp("history") / "log", grid, rows=2048, patience=None)
    return [json.loads(line) for line in log.read_text().splitlines()]


def predicted(log, lines):
    log.write_text("".join(json.dumps(line) + "\n" for line in lines))
    with patch.object(untuned, "FIRST_EFFORT", evolution.FIRST_EFFORT):  # a brief search decides by chance
        row = tuned(None, 0, log, rule)
    return StandIn.seconds(SimpleNamespace(trace=row.best)), row


@pytest.mark.slow
def test_a_log_of_other_workloads_improves_predictions(tmp_path, history):
    (before, _), (after, row) = (predicted(tmp_path / "log", lines) for lines in ([], history))
    assert after < 1.3e-4 < before and "trials in the log" in row.basis


def test_absurd_counts_and_times_in_a_log_do_no_harm(tmp_path, history):
    working = [line for line in history if line.get("status") == "ok"]
    line, names = working[0], working[0]["profiles"][0]
    changes = [{name: x} for name in names for x in (-1, 0, 9e17, 9e29, 1e299)]
    changes += [dict.fromkeys(names, 9e17) | {"cluster": 1}, {"unknown": 1}]
    lines = [old | {"profiles": [old["profiles"][0] | change]} for old, change in zip(cycle(working), changes)]
    lines += [line | {"profiles": x} for x in ([], [{}], "text")] + [line | {"seconds": x} for x in (1e-299, 1e299)]
    seconds, row = predicted(tmp_path / "log", history + lines)
    assert seconds < 1.3e-4 and 1e-5 < row.best.predicted_seconds < 1e-3


def test_inputs_reach_the_device_and_bad_ones_are_refused():
    class Curious(StandIn):
        def run(self, problem, schedules):
            self.inputs = problem.inputs
            return super().run(problem, schedules)

    x, runner = np.ones((8, 4096), "float32"), Curious()
    ts.tune(doubling(8), "sm_90a", 4, None, narrow_rule, runner=runner, inputs={"X": x})
    assert len(runner.inputs) == 1 and runner.inputs[0] is x
    for inputs, words in ({"Z": x}, "no input 'Z'"), ([x[:4]], "X"), ([x.astype("int8")], "int8"), (x, "must map"):
        with pytest.raises(ts.ArgumentError, match=words):
            ts.tune(doubling(8), "sm_90a", 8, None, narrow_rule, runner=runner, inputs=inputs)
    assert len(runner.seen) == 4


@pytest.mark.parametrize(
    "bad", [{"seconds": 0}, {"seconds": True}, {"patience": 0}, {"trials": 1.5}, {"runner": []}, {"sizes": [16]}]
)
@pytest.mark.parametrize("tune", [ts.tune, lambda operator, *a, **k: tune_all({"only": operator}, *a, **k)])
def test_bad_options_are_refused(tune, bad):
    with pytest.raises(ts.ArgumentError, match=f"{next(iter(bad))} must"):
        tune(doubling(), "sm_90a", log=None, **{"runner": StandIn(), "rule": narrow_rule, "trials": 1} | bad)


def untuned_choices(own_rule=rule):
    return tuple(dict(predict(doubling(), find_target("sm_90a"), own_rule, {})[0].choices).values())


def test_the_default_is_measured_while_the_first_search_runs(monkeypatch):
    measured, ranking_of = threading.Event(), task.ranking_of
    monkeypatch.setattr(task, "ranking_of", lambda search: measured.wait(60) and ranking_of(search))
    tuned(runner := StandIn(), 20, rule=rule, observe=lambda _: measured.set())
    assert runner.seen[0] == (1, 32) and len(set(runner.seen)) == 20


@pytest.mark.parametrize("trials, seed, seconds", [(1, 0, None), (2, 5, None), (40, 1, None), (None, 0, 0.5)])
def test_tuning_never_ends_slower_than_the_untuned_schedule(monkeypatch, trials, seed, seconds):
    """Here it looks the slowest as a single trial, and is the fastest under sustained load."""
    expected = untuned_choices()

    class Misleading(Clocked):
        def seconds(self, schedule):
            return 1 if tuple(schedule.trace.choices.values()) == expected else 1e-4

        def compare(self, problem, schedules):
            return [1e-8 / self.seconds(schedule) for schedule in schedules]

    best = tuned(Misleading(monkeypatch), trials, rule=rule, seed=seed, seconds=seconds).best
    assert tuple(best.choices.values()) == expected and best.first_choice


@pytest.mark.parametrize(
    ("run_off", "is_confirmed"), [([97, 100, 98, 99, 98, 101], True), ([97, 100, 99, 98, 97, 101], False)]
)
def test_a_narrow_lead_over_the_untuned_schedule_must_hold_in_a_run_off(run_off, is_confirmed):
    expected, rounds = untuned_choices(), []

    class Noisy(StandIn):
        def compare(self, problem, schedules):
            rounds.append(choices := [tuple(schedule.trace.choices.values()) for schedule in schedules])
            final = [1e-4 if x == expected else 0.97e-4 + n * 1e-8 for n, x in enumerate(choices)]
            return [x * 1e-6 for x in run_off] if rounds[1:] else final

    best = tuned(Noisy(), 20, rule=rule).best
    leader = next(x for x in rounds[0] if x != expected)
    assert rounds[1:] == [[leader, expected] * 3] and best.final
    assert tuple(best.choices.values()) == (leader if is_confirmed else expected)


def test_the_untuned_schedule_is_the_first_that_does_not_spill():
    ranking = [tuple(dict(c.choices).values()) for c, _ in shortlist(doubling(), find_target("sm_90a"), rule, {})]

    class Spilling(StandIn):
        def run(self, problem, schedules):
            for n, outcome in super().run(problem, schedules):
                yield n, replace(outcome, flaws=(False, 8 * (self.seen[-1] == ranking[0])))

    tuned(Spilling(), 20, rule=rule, observe=(records := []).append)
    assert {tuple(record.choices.values()) for record in records if record.first_choice} == {ranking[1]}


def test_a_run_that_was_interrupted_after_the_default_goes_on_with_the_untuned_schedule(tmp_path):
    def interrupt(_):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tuned(StandIn(), 4, tmp_path / "log", rule, observe=interrupt)
    tuned(runner := StandIn(), 4, tmp_path / "log", rule)
    assert runner.seen[0] == untuned_choices() != (1, 32) and len(runner.seen) == 3
