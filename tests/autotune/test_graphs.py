"""An operator of several kernels is tuned, logged and compiled kernel by kernel."""

import warnings
from types import SimpleNamespace

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import TARGET, axis
from tests.support.layers import arrays_for, assert_is_the_result, cut_at_reductions, model
from tilesched.autotune.api import graph, predict
from tilesched.autotune.api.export import export_logs
from tilesched.autotune.cli.summary import show_result, show_rows
from tilesched.autotune.log import Record, append, current, read_log, read_uses
from tilesched.autotune.measure.runner import Outcome
from tilesched.autotune.validate import intermediates
from tilesched.codegen import nvrtc
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedules import default_rule

pytestmark = pytest.mark.first_case_quick
KERNEL_SECONDS = 1e-5


@pytest.fixture(autouse=True)
def searched(monkeypatch):
    """The operators that get a prediction's search, which is short here. The cut is a fixed one."""
    names, shortlist = [], predict.shortlist
    monkeypatch.setattr(graph, "cut", cut_at_reductions)
    monkeypatch.setattr(predict, "shortlist", lambda op, *args: names.append(op.name) or shortlist(op, *args))
    for module in ("untuned", "task"):
        monkeypatch.setattr(f"tilesched.autotune.search.{module}.FIRST_EFFORT", 100)
    return names


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log.jsonl"


class Device:
    """Every schedule takes the same time on it."""

    device = SimpleNamespace(name="stand-in")

    def __init__(self, failing=None):
        self.problems, self.failing = {}, failing

    def run(self, problem, schedules):
        self.problems[problem.operator.name] = problem
        wrong = problem.operator.name == self.failing
        for n in range(len(schedules)):
            yield n, Outcome("wrong", error="planted") if wrong else Outcome("ok", KERNEL_SECONDS)

    def compare(self, problem, schedules):
        return [KERNEL_SECONDS] * len(schedules)


def tuned(operator, log, runner=None, **options):
    return ts.tune(operator, TARGET, 2, log, runner=runner or Device(), **options)


def test_a_prediction_costs_one_search_and_one_build_for_each_distinct_kernel(searched, execute, monkeypatch, tmp_path):
    monkeypatch.setenv("TILESCHED_CACHE_DIR", str(tmp_path))
    sources, assemble = [], nvrtc.assemble
    monkeypatch.setattr(nvrtc, "assemble", lambda source, target: sources.append(source) or assemble(source, target))
    kernel = ts.compile(operator := model(3), TARGET)
    assert searched == ["model[up0]", "model[down0]"] and kernel.origin == "predicted"
    assert len(sources) == len({launch.symbol for variant in kernel.plan.variants for launch in variant.launches})
    exec(str(kernel.schedule.trace), namespace := {})
    namespace["schedule"](s := ts.Schedule(operator, TARGET))
    assert str(s) == str(kernel.schedule)
    assert_is_the_result(execute(s, *arrays_for(operator)), *arrays_for(operator))


@pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
def test_measured_kernels_are_logged_once_and_serve_other_operators(log, searched, capsys):
    result = tuned(model(3), log)
    assert [(row.name, row.trials) for row in result.kernels] == [("model[up0]", 2), ("model[down0]", 2)]
    assert (result.kernel.origin, result.best.device) == ("measured", "stand-in")
    assert result.best.seconds == pytest.approx(6 * KERNEL_SECONDS)
    assert result.best.trace == result.schedule.trace.to_json()
    (whole,) = (record for record in read_log(log) if record.operator.name == "model")
    assert (whole.origin, whole.seconds, len(read_log(log))) == ("predicted", None, len(result.records))
    assert not tuned(model(3), log).records
    assert [(use.name, use.count) for use in read_uses(log)] == [("model[up0]", 3), ("model[down0]", 3)]
    other = ts.compile(model(2, name="other", prefix="other_"), TARGET, log, strict=True)
    assert other.origin == "measured" and not searched
    assert_is_the_result(ts.interpret(other.schedule, *arrays_for(model(2))), *arrays_for(model(2)))
    show_result(result)
    assert "model[down0]" in capsys.readouterr().out


def test_without_a_gpu_the_kernels_are_predicted_and_strict_refuses_them(log, searched):
    result = ts.tune(model(2), TARGET, 0, log)
    assert [record.operator.name for record in result.records] == [*searched, "model"]
    assert result.best.seconds is None and result.best.predicted_seconds > 0
    assert ts.compile(model(2), TARGET, log).plan == result.kernel.plan and len(searched) == 2
    with pytest.raises(ts.LogError, match=r"only a prediction for model\[up0\]"):
        ts.compile(model(2), TARGET, log, strict=True)


@pytest.mark.parametrize(("kept", "words"), [(None, r"of model\(X"), ("model[up0]", r"kernels model\[down0\]")])
def test_a_log_that_lacks_kernels_warns_once(log, kept, words):
    append(log, [record for record in tuned(model(2), None).records if record.operator.name == kept])
    with pytest.warns(ts.TileschedWarning, match=words) as caught:
        assert ts.compile(model(2), TARGET, log).origin != "measured"
    assert len(caught) == 1 and caught[0].filename == __file__
    with pytest.raises(ts.LogError, match=words):
        ts.compile(model(2), TARGET, log, strict=True)


@pytest.mark.filterwarnings("ignore:.*tensor cores")
@pytest.mark.parametrize(("seconds", "wins_in_the_end"), [(1.0, False), (KERNEL_SECONDS, True)])
def test_a_measured_record_of_the_whole_operator(log, seconds, wins_in_the_end):
    schedule_plainly(s := ts.Schedule(operator := model(2), TARGET))
    append(log, [Record(operator, TARGET, trace := s.trace.to_json(), "ok", "stand-in", seconds)])
    predicted = ts.tune(operator, TARGET, 0, log)
    for kernel in (predicted.kernel, ts.compile(operator, TARGET, log, strict=True)):
        assert (kernel.schedule.trace.to_json(), kernel.origin) == (trace, "measured")
    for kernel in (tuned(operator, log).kernel, ts.compile(operator, TARGET, log)):
        assert (kernel.schedule.trace.to_json() == trace, kernel.origin) == (wins_in_the_end, "measured")


def test_a_users_rule_gets_the_whole_operator():
    result = tuned(model(2), None, rule=lambda s: default_rule(s))
    assert {record.operator.name for record in result.records} == {"model"} and not result.kernels


@pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
def test_symbolic_sizes_come_back_from_the_log(log, searched):
    result = tuned(operator := model(2, "m"), log, sizes={"m": [64, 512]})
    kernel = ts.compile(operator, TARGET, log, strict=True)
    assert [variant.sizes for variant in kernel.plan.variants] == [(("m", 512),), (("m", 64),), ()]
    assert kernel.plan == result.kernel.plan and not searched
    assert_is_the_result(ts.interpret(kernel.schedule, *arrays_for(operator, 37)), *arrays_for(operator, 37))


def test_a_list_shares_kernels_and_exports_its_operators(log, tmp_path, capsys):
    rows = ts.tune_all({"two": model(2, name="two"), "one": model(1, name="one")}, TARGET, 2, log, runner=Device())
    assert [row.best.seconds for row in rows] == pytest.approx([4 * KERNEL_SECONDS, 2 * KERNEL_SECONDS])
    assert sum(bool(record.device and not record.final) for record in read_log(log)) == 4
    show_rows(rows)
    assert "one[up0]" in capsys.readouterr().out
    with warnings.catch_warnings(action="error", category=ts.TileschedWarning):
        assert export_logs([log], tmp_path / "all.tsk") == (2, [])
    assert {name: k.origin for name, k in ts.load(tmp_path / "all.tsk").items()} == dict.fromkeys(
        ["two", "one"], "measured"
    )


def test_kernels_are_logged_under_the_given_name_which_tuning_one_operator_leaves(log):
    ts.tune_all({"mlp": model(2)}, TARGET, 1, log, runner=Device())
    ts.tune(model(1), TARGET, 1, log, runner=Device())
    assert [(use.name, use.count) for use in current(read_uses(log))] == [("mlp[up0]", 2), ("mlp[down0]", 2)]


def test_a_failing_kernel_is_named():
    (row,) = ts.tune_all({"model": model(1)}, TARGET, 2, None, runner=Device("model[down0]"))
    assert row.best is None and row.error.startswith("model[down0]: ") and row.failures == 2
    with pytest.raises(ts.TuningError, match="planted"):
        tuned(model(1), None, Device("model[down0]"))


def ragged():
    """The second kernel sums as many elements of each row as the first one counts."""
    X, W, k = te.placeholder((8, 64), "float32", "X"), te.placeholder((8, 64), "float32", "W"), axis(64)
    scores = te.compute(W.shape, lambda i, j: W[i, j] - 1, "scores")
    count = te.compute((8,), lambda i: te.sum((scores[i, k] < 0).astype("int32"), k), "count")
    return ts.Operator([X, W], [te.compute((8,), lambda i: te.sum(X[i, (r := axis(count[i]))], r), "Y")], "ragged")


def test_integer_intermediates_are_computed_from_the_given_inputs(execute):
    x, w = np.random.default_rng(0).standard_normal((2, 8, 64)).astype("float32")
    result = tuned(ragged(), None, device := Device(), inputs={"X": x, "W": w})
    problem, counts = device.problems["ragged[Y]"], (w < 1).sum(1)
    for arrays in (problem.inputs, problem.checked_inputs):
        given = {tensor.name: array for tensor, array in zip(problem.operator.signature.inputs, arrays, strict=True)}
        assert given["X"] is x and given["count"].tolist() == counts.tolist()
    expected = [row[:n].sum() for row, n in zip(x, counts, strict=True)]
    np.testing.assert_allclose(execute(result.schedule, x, w), expected, atol=1e-5)
    with pytest.raises(ts.ArgumentError, match="no input 'count'"):
        tuned(ragged(), None, inputs={"count": counts})


@pytest.mark.parametrize(("points", "share"), [(2**20, 0.84), (8 * 64, 0.5)], ids=["all stages", "random scores"])
def test_integer_intermediates_follow_from_random_inputs(monkeypatch, points, share):
    monkeypatch.setattr(intermediates, "_MOST_POINTS", points)
    tuned(ragged(), None, device := Device())
    (counts,) = (array for array in device.problems["ragged[Y]"].inputs if array is not None)
    assert counts.mean() / 64 == pytest.approx(share, abs=0.07)
