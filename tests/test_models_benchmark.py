"""The benchmark of whole models, as far as it goes without a GPU."""

import json
import math

import pytest

from benchmarks.models.accuracy import distances, summary
from benchmarks.models.run import main, waves
from benchmarks.models.table import table

TINY = ["--tiny", "--device", "cpu", "--rounds", "3", "--jobs", "2"]


def test_the_table_holds_each_side_against_the_fastest_peer():
    def row(name, **times):
        sides = {side: {"failure": None, "seconds": time} for side, time in times.items()}
        return {"name": name, "reference_failure": None, "sides": sides}

    text = table([row("a", eager=4, inductor=2, ours=1), row("b", eager=8, inductor=9, ours=1)])
    assert text.splitlines()[-1] == "| Geometric mean of 2 | ours | | **4.000** | | | |"


def test_models_are_compiled_together_only_while_they_fit():
    assert waves(["bert", "vit", "train", "decode"], 5, 72) == [["bert", "vit"], ["train"], ["decode"]]


def test_one_wrong_gradient_shows_among_right_ones():
    torch = pytest.importorskip("torch")
    right = torch.ones(4)
    eager = {"gradients": dict.fromkeys("abc", distances(right * 1.01, right))}
    for wrong, ratio in ((right * 1.1, 10), (right * math.nan, math.inf), (None, math.inf)):
        found = summary({"gradients": eager["gradients"] | {"b": distances(wrong, right)}}, eager)["gradients"]
        assert (found["rms_ratio"], found["rms_worst"]) == (pytest.approx(ratio, rel=1e-3), "b")


def test_a_side_past_its_deadline_is_recorded(tmp_path):
    results = tmp_path / "results.jsonl"
    assert main(["bert", *TINY, "--deadline", "0.01", "--results", str(results)]) == 1
    assert all("deadline" in side["failure"] for side in json.loads(results.read_text())["sides"].values())


@pytest.mark.slow
def test_a_tiny_model_is_compiled_twice_checked_and_timed(tmp_path):
    pytest.importorskip("transformers")
    results = tmp_path / "results.jsonl"
    assert main(["train", *TINY, "--sides", "aot-eager", "--results", str(results)]) == 0
    side = json.loads(results.read_text())["sides"]["aot-eager"]
    assert len(side["rounds"]) == 3 and side["cold_seconds"] > 0 and side["cached_seconds"] > 0
    assert 0 < side["errors"]["gradients"]["rms"] < 0.05 and side["errors"]["gradients"]["rms_ratio"] < 2
