"""The benchmark: its log still gives schedules that build, and its peers do the same jobs as our declarations."""

import json
from pathlib import Path

import numpy as np
import pytest

import tilesched as ts
from benchmarks.counts import bytes_of, operations_of
from benchmarks.data import fixed_inputs
from tests.support import build_quietly, by_rule
from tilesched.autotune.log import ranked, read_log
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.ir.dtypes import numpy_type
from tilesched.lower.passes import lower
from tilesched.schedules import OPERATORS, gemm

FOLDER = Path(__file__).parent.parent / "benchmarks"
WORKLOADS = read_workloads(FOLDER / "workloads.csv")
ROWS = [json.loads(line) for line in (FOLDER / "results.jsonl").read_text("utf-8").splitlines()]
PUBLISHED = {(row["suite"], row["name"]) for row in ROWS if row.get("origin", "measured") == "measured"}


@pytest.mark.parametrize("workload", [w for w in WORKLOADS if (w.suite, w.name) in PUBLISHED], ids=lambda w: w.name)
def test_the_logged_schedule_replays_and_lowers(workload):
    operator = workload.declare()
    best, *_ = ranked(record for record in read_log(FOLDER / "tuning.jsonl") if record.operator.key == operator.key)
    schedule = ts.Schedule(operator, best.target).replay(best.trace)
    assert best.origin == "measured"
    tasks = [task for launch in lower(schedule.program, schedule.target, "k") for task in launch.unit.tasks]
    assert any("wgmma" in str(task.instruction) for task in tasks) == bool(operations_of(workload))


def test_every_workload_is_declared_and_every_published_row_is_a_workload():
    assert all(bytes_of(workload.declare().signature) for workload in WORKLOADS)
    assert {(workload.suite, workload.name) for workload in WORKLOADS} >= PUBLISHED


SMALL = [
    ("gemm", {"m": 1}),
    ("gemm", {"layout": "tn", "dtype": "tf32"}),
    ("gemm", {"batch": 2}),
    ("gemm", {"epilogue": "bias+gelu"}),
    ("gemm", {"epilogue": "residual"}),
    ("gemm", {"dtype": "int8"}),
    ("gemm", {"dtype": "float8_e4m3fn", "scales": "row"}),
    ("gemm", {"dtype": "float8_e4m3fn", "scales": "1x128+128x128", "k": 512}),
    ("gated_gemm", {}),
    ("int4_gemm", {}),
    ("sparse_gemm", {}),
    ("grouped_gemm", {"groups": 3}),
]


@pytest.mark.parametrize(("operator", "options"), [case for case in SMALL if case[0] in OPERATORS], ids=str)
def test_the_peers_compute_what_is_declared(operator, options, monkeypatch):
    """On the CPU, and so without those that exist only for the GPU."""
    torch = pytest.importorskip("torch")
    from benchmarks.peers import peers_of
    from benchmarks.race import new_arguments

    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda _: None)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", False)
    workload = Workload("", "", operator, {"m": 32, "n": 256, "k": 256} | options)
    signature = (declared := workload.declare()).signature
    inputs, out = new_arguments(signature, fixed_inputs(workload), "cpu")
    arrays = [x.double().numpy().astype(numpy_type(t.dtype)) for x, t in zip(inputs, signature.inputs, strict=True)]
    right = ts.interpret(declared, *arrays).astype("float64")
    for name, peer in peers_of(workload).items():
        if not name.startswith(("cuSPARSELt", "torch._scaled_mm")):
            found = peer.call(peer.prepare(inputs), out.zero_()).double().numpy()
            assert found.shape == right.shape and np.linalg.norm(found - right) < 0.01 * np.linalg.norm(right), name


@pytest.mark.gpu
def test_a_race_skips_the_peers_that_cannot_run_and_falls_back_on_the_baseline():
    torch = pytest.importorskip("torch")
    from benchmarks.race import Peer, race

    def right(x, out):
        return torch.mm(x[0], x[1].T, out=out)

    peers = {
        "refuses": Peer(lambda x, out: torch._int_mm(*x)),
        "waits": Peer(lambda x, out: right(x, out) + 0 * x[0][0, 0].item()),
        "wrong": Peer(lambda x, out: torch.mm(*x)),
        "baseline": Peer(right, baseline=True),
    }
    times = race(build_quietly(by_rule(gemm(1024, 1024, 1024))), peers)
    assert list(times.peers) == ["baseline"] and 0.1 < times.peers["baseline"] / times.ours < 10
    assert list(times.skipped) == ["refuses", "waits", "wrong"]
    assert "captured" in times.skipped["waits"] and "differs" in times.skipped["wrong"]
