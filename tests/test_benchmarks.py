"""The benchmark: its log still gives schedules that build, and its peers do the same jobs as our declarations."""

import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import tilesched as ts
from benchmarks.chart import chart
from benchmarks.counts import bytes_of, is_memory_bound, operations_of, traffic_of
from benchmarks.data import fixed_inputs
from tests.support import TARGET, build_quietly, by_rule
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
@pytest.mark.slow
def test_the_logged_schedule_replays_and_lowers(workload):
    operator = workload.declare()
    best, *_ = ranked(record for record in read_log(FOLDER / "tuning.jsonl") if record.operator.key == operator.key)
    schedule = ts.Schedule(operator, best.target).replay(best.trace)
    assert best.origin == "measured"
    tasks = [task for launch in lower(schedule.program, schedule.target, "k") for task in launch.unit.tasks]
    assert any("wgmma" in str(task.instruction) for task in tasks) == bool(operations_of(workload))


def test_the_chart_and_the_tables_show_the_results():
    docs = FOLDER.parent / "docs"
    assert (docs / "performance.svg").read_text("utf-8") == chart(ROWS)
    lines = (docs / "performance.md").read_text("utf-8").splitlines()
    for row in ROWS:
        start, ratio = f"| {row['name']} | {row['seconds'] * 1e6:.1f} |", f"| {row['ratio']:.3f} |"
        assert any(line.startswith(start) and ratio in line for line in lines), row["name"]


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
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace())  # the peers set its flags
    workload = Workload("", "", operator, {"m": 32, "n": 256, "k": 256} | options)
    signature = (declared := workload.declare()).signature
    inputs, out = new_arguments(signature, fixed_inputs(workload), "cpu")
    arrays = [x.double().numpy().astype(numpy_type(t.dtype)) for x, t in zip(inputs, signature.inputs, strict=True)]
    right = ts.interpret(declared, *arrays).astype("float64")
    for name, peer in peers_of(workload, triton=True).items():
        if not name.startswith(("cuSPARSELt", "torch._scaled_mm")):
            found = peer.call(peer.prepare(inputs), out.zero_()).double().numpy()
            assert found.shape == right.shape and np.linalg.norm(found - right) < 0.01 * np.linalg.norm(right), name


def test_a_cache_counts_once_and_only_where_a_query_sees_it():
    named = {workload.name: workload for workload in WORKLOADS}
    for name in ("llama8b-batch", "llama8b-paged"):
        assert traffic_of(named[name]) == 2 * 2 * 16 * (8 * 8192 + 32) * 128
        assert operations_of(named[name]) == 4 * 16 * 32 * 8192 * 128
    few, many = named["deepseek-16-heads"], named["deepseek-128-heads"]
    assert traffic_of(few) == 2 * 64 * (8192 * 576 + 16 * (576 + 512)) and is_memory_bound(few)
    assert operations_of(many) == 2 * 64 * 128 * 4096 * (576 + 512) and not is_memory_bound(many)
    window = Workload("", "", "decode", {"batch": 1, "heads": 1, "length": 99, "dim": 8, "tokens": 3, "window": 10})
    assert (operations_of(window), traffic_of(window)) == (4 * 3 * 10 * 8, 2 * 2 * (12 + 3) * 8)


CACHES = [
    ("decode", {}),
    ("decode", {"kv_heads": 2, "batch": 1, "scale": 0.3}),
    ("decode", {"kv_heads": 2, "page": 16, "pages": 20}),
    ("decode", {"kv_heads": 2, "page": 16, "layout": "blhd"}),
    ("mla_decode", {"value_dim": 24, "page": 16}),
    ("mla_decode", {"value_dim": 24, "heads": 40, "tokens": 2, "query_lengths": True}),
]


@pytest.mark.parametrize(("operator", "options"), CACHES, ids=str)
def test_the_formula_and_the_peers_of_attention_to_a_cache(operator, options, monkeypatch):
    """On the CPU, where PyTorch chooses the kernel."""
    torch = pytest.importorskip("torch")
    from benchmarks.peers import formula_of, peers_of
    from benchmarks.race import new_arguments

    monkeypatch.setattr("benchmarks.decode_peers.sdpa_kernel", lambda _: nullcontext())
    monkeypatch.setattr("benchmarks.product_peers._DENSE_SIDE", 64)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda _: None)
    workload = Workload("", "", operator, {"batch": 3, "heads": 8, "length": 70, "dim": 32} | options)
    signature = (declared := workload.declare()).signature
    inputs, out = new_arguments(signature, fixed_inputs(workload), "cpu")
    arrays = [x.double().numpy().astype(numpy_type(t.dtype)) for x, t in zip(inputs, signature.inputs, strict=True)]
    result = torch.from_numpy(ts.interpret(declared, *arrays).astype("float32"))
    pairs = {"formula": (formula_of(workload)(inputs), result)}
    for name, peer in peers_of(workload).items():
        operands = peer.prepare(inputs)
        pairs[name] = peer.call(operands, out), peer.expected(operands) if peer.expected else result
        assert peer.share == (operations_of(workload) / (2 * 64**3) if "rate" in name else 1)
    assert len(pairs) > 2
    for name, (found, right) in pairs.items():
        assert found.shape == right.shape and (found - right).norm() < 0.01 * right.norm(), name


def test_a_race_scales_a_peer_by_its_share_and_holds_the_kernel_to_the_formula(monkeypatch):
    """On the CPU, with a stopwatch by which every call takes a second."""
    torch = pytest.importorskip("torch")
    from benchmarks import race

    new_arguments, stopwatch = race.new_arguments, SimpleNamespace(compare=lambda works, *_: [1.0] * len(works))
    monkeypatch.setattr(race, "new_arguments", lambda signature, fixed, _: new_arguments(signature, fixed, "cpu"))
    monkeypatch.setattr(race, "copies_to_rotate", lambda _: 2)
    monkeypatch.setattr(race, "_work", lambda peer, sets: lambda: peer.call(*sets[0]))
    monkeypatch.setattr(race, "_replayed", lambda work: work())
    monkeypatch.setattr(race, "_stopwatch", lambda: stopwatch)

    def kernel(a, b):
        return a @ b.mT

    kernel.plan = SimpleNamespace(signature=gemm(8, 8, 8).signature)
    peers = {"larger": race.Peer(lambda x, out: kernel(*x), share=0.25)}
    assert race.race(kernel, peers, formula=lambda x: kernel(*x).float()) == race.Times(1.0, {"larger": 0.25}, {})
    second = {"second": race.Peer(lambda x, out: kernel(*x), second=True)}
    assert race.race(kernel, peers | second).peers == {"larger": 0.25, "second": 1.0}
    with pytest.raises(ts.TileschedError, match="no peer can race"):
        race.race(kernel, second)
    with pytest.raises(ts.CheckError, match="differs from PyTorch's"):
        race.race(kernel, peers, formula=lambda x: torch.mm(*x).float())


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


def test_a_workload_that_fails_leaves_the_others_their_kernels(tmp_path, monkeypatch):
    from benchmarks import kernels

    monkeypatch.setattr(kernels, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(ts, "compile", partial(ts.compile, target=TARGET))
    workloads = [Workload("", "", "gemm", {"m": 64, "n": 64, "k": 64, "layout": layout}) for layout in ("xx", "nt")]
    bad, good = kernels.checked_kernels(workloads, tmp_path / "log")
    with pytest.raises(ts.TileschedError, match="layout"):
        bad()
    assert good()[0].origin == "predicted"
