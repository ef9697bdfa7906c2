"""The search, the log and `compile`. A fake runner gives the times, so that no GPU is needed."""

import json
import os
import time
from dataclasses import replace

import pytest

import tilesched as ts
from tests.support.stand_ins import StandIn, doubling, rule
from tilesched.autotune.log import Record, append, read_log
from tilesched.autotune.measure.worker import Worker, WorkerLost
from tilesched.autotune.validate import check as checking
from tilesched.schedules import default_rule, gemm

pytestmark = pytest.mark.filterwarnings("ignore:There is no sm_90a GPU")


def logged(path, operator, **fields):
    default_rule(
        schedule := ts.Schedule(operator, "sm_90a", lambda name, options: options[-1] if name == "band" else options[0])
    )
    record = Record(operator, "sm_90a", schedule.trace.to_json(), "ok", "some GPU", 1e-5)
    append(path, [record := replace(record, **fields)])
    return schedule


@pytest.mark.slow
def test_the_model_learns_what_the_estimate_does_not_know(tmp_path):
    """Over three seeds, since the path of one search turns on the host's floating-point rounding."""
    first, last = [], []
    for seed in range(3):
        runner = StandIn()
        result = ts.tune(doubling(), "h100", 64, tmp_path / f"{seed}.jsonl", rule, runner=runner, seed=seed)
        trials = [record.seconds or 1 for record in result.records if not record.final]
        assert len(set(runner.seen)) == len(trials) == 64
        assert result.best.seconds == min(trials) and result.kernel.origin == "measured"
        first, last = first + trials[:16], last + trials[-16:]
    assert sorted(last)[24] < 1.15e-4 < sorted(first)[24]


def test_the_same_call_resumes_and_the_log_replays_without_the_rule(tmp_path):
    runner, log = StandIn(), tmp_path / "log"
    for trials in (10, 10, 20):
        result = ts.tune(doubling(), "sm_90a", trials, log, rule, runner=runner)
        assert len(runner.seen) == len(set(runner.seen)) == trials
    renamed = ts.compile(doubling(names=["w q", "threadIdx"]), "sm_90a", log)
    assert (renamed.origin, renamed.schedule.trace.choices) == ("measured", result.schedule.trace.choices)
    assert ts.compile(doubling(), "sm_90a", log).ptx == result.kernel.ptx


@pytest.mark.slow
def test_a_rule_that_has_gained_a_choice_starts_from_the_logged_winner(tmp_path):
    def later_rule(s):
        rule(s)
        s.choose("new", [1])

    old = ts.tune(doubling(), "sm_90a", 20, log := tmp_path / "log", rule, runner=StandIn()).best
    runner = StandIn()
    for _ in range(2):
        ts.tune(doubling(), "sm_90a", 3, log, later_rule, runner=runner)
        assert len(runner.seen) == 3 and runner.seen[0] == (*old.choices.values(), 1)


def test_failures_are_logged_and_never_win(tmp_path):
    def sevens(s):
        s.bind(s.split(s.axes("Y")[0], s.choose("rows", [7]))[0])

    with pytest.raises(ts.TuningError, match="wrong: planted"):
        ts.tune(doubling(), "sm_90a", 4, tmp_path / "log", sevens, runner=StandIn())
    assert [record.status for record in read_log(tmp_path / "log")] == ["wrong"]
    with pytest.raises(ts.TuningError, match="split: the factor"):
        ts.tune(doubling(), "sm_90a", 0, None, lambda s: s.split(s.axes("Y")[0], 0))


def test_a_prediction_is_logged_once_as_such_and_gives_way_to_a_measurement(tmp_path):
    log, operator = tmp_path / "log", gemm(256, 256, 128)
    for _ in range(2):
        assert ts.tune(operator, "sm_90a", 0, log).kernel.origin == "predicted"
    _, line = map(json.loads, log.read_text().splitlines())
    assert (line["origin"], line["evidence"], line["seconds"], line["device"]) == ("predicted", "assembled", None, None)
    schedule = logged(log, operator)
    kernel = ts.compile(operator, "sm_90a", log)
    assert (kernel.origin, kernel.ptx) == ("measured", ts.build(schedule).ptx)


def test_a_record_of_one_size_serves_a_symbolic_operator(tmp_path):
    schedule = logged(tmp_path / "log", gemm(512, 256, 128))
    for sizes in ({"m": 512}, None):
        kernel = ts.compile(gemm("m", 256, 128), "sm_90a", tmp_path / "log", sizes=sizes)
        assert (kernel.origin, kernel.schedule.trace.choices) == ("measured", schedule.trace.choices)


def test_each_target_gets_only_its_own_records_and_a_miss_names_the_nearest(tmp_path):
    log, operator = tmp_path / "log", gemm(256, 256, 128)
    logged(log, operator, target="sm_100a", seconds=1e-9, trace=[])
    logged(log, gemm(8192, 256, 128, "float16"))
    with pytest.warns(ts.TileschedWarning, match=r"nearest record is of gemm\(A: bfloat16\[256, 128\].* for sm_100a"):
        assert ts.compile(operator, "sm_90a", log).origin == "predicted"
    schedule = logged(log, operator)
    assert ts.compile(operator, "sm_90a", log).schedule.trace.choices == schedule.trace.choices


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_log_survives_resaving_and_a_torn_line(tmp_path, encoding):
    logged(log := tmp_path / "log", gemm(64, 64, 64))
    declaration, line = log.read_text().splitlines()
    log.write_bytes(f"{declaration}\r\n{line}\r\n\r\n[1]\r\n{line[:100]}".encode(encoding))
    logged(log, gemm(128, 64, 64))
    with pytest.warns(ts.TileschedWarning, match="at line 4, 5"):
        assert [record.operator.key for record in read_log(log)] == [gemm(m, 64, 64).key for m in (64, 128)]


def test_logs_that_cannot_be_used_are_refused_and_left_alone(tmp_path):
    operator, log = gemm(64, 64, 64), tmp_path / "log"
    with pytest.raises(ts.LogError, match="cannot be read"):
        ts.compile(operator, "sm_90a", log)
    log.write_text('{"format": 99}\n')
    with pytest.raises(ts.LogError, match="line 1, has format 99"):
        ts.compile(operator, "sm_90a", log)
    log.write_text("my notes")
    with pytest.raises(ts.LogError, match="other than a tuning log"), pytest.warns(ts.TileschedWarning):
        ts.tune(operator, "sm_90a", 0, log)
    assert log.read_text() == "my notes"


def test_a_trace_from_a_log_can_call_only_primitives():
    with pytest.raises(ts.ScheduleError, match="'__init__' is no primitive"):
        ts.Schedule(doubling(), "sm_90a").replay([["__init__", [], {}]])


def test_a_worker_is_replaced_after_a_deadline_or_a_death():
    worker = Worker()
    first = worker.call(60, os.getpid)
    with pytest.raises(WorkerLost, match="no answer") as lost:
        worker.call(0.2, time.sleep, 60)
    assert lost.value.timed_out and worker.call(60, os.getpid) != first
    with pytest.raises(WorkerLost, match=r"died \(3\)"):
        worker.call(60, os._exit, 3)
    with pytest.raises(ValueError, match="invalid literal"):
        worker.call(60, int, "x")
    worker.stop()


def test_check_names_the_element_and_blames_a_wrong_schedule(monkeypatch):
    monkeypatch.setattr(checking, "runs_here", lambda _: False)
    schedule = ts.Schedule(gemm(96, 80, 256), "sm_90a")
    default_rule(schedule)
    kernel = ts.build(schedule)
    assert ts.check(kernel).evidence == "assembled"
    loop = kernel.schedule.program.loops["ko"]
    kernel.schedule.program = kernel.schedule.program.replaced(loop, replace(loop, stop=loop.stop - 1))
    with pytest.raises(ts.CheckError, match=r"C\[0, 0\] is .*, and should be .* The schedule is at fault"):
        ts.check(kernel)
