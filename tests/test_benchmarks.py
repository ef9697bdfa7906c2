"""The benchmark: its log still gives schedules that build, and its peers do the same jobs as our declarations."""

import json
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

import tilesched as ts
from benchmarks.chart import chart
from benchmarks.speed_table import END, START, speed_table, with_speed_table
from benchmarks.support.counts import bytes_of, is_memory_bound, operations_of, traffic_of
from benchmarks.support.data import fixed_inputs
from tests.support import TARGET, build_quietly, by_rule
from tests.support.checkout import ROOT
from tilesched.autotune.log import ranked, read_log
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.ir.dtypes import numpy_type
from tilesched.lower.passes import lower
from tilesched.schedules import OPERATORS, gemm

FOLDER = ROOT / "benchmarks"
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


def test_the_readme_shows_the_results():
    readme = (ROOT / "README.md").read_text("utf-8")
    assert readme == with_speed_table(readme, ROWS), "run `python -m benchmarks.chart`"


def test_the_speed_table_follows_the_suites_and_peers_that_the_results_have():
    rows = [
        {"suite": "dense", "name": "a", "peer": "cuBLASLt", "ratio": 1, "second_ratios": {"Triton": 3}},
        {"suite": "dense", "name": "b", "peer": "cuBLAS", "ratio": 4, "second_ratios": {"old.tsk": 0.9999}},
        {"suite": "conv", "name": "a", "peer": "cuDNN", "ratio": 0.996, "origin": "predicted"},
        {"suite": "decode", "name": "a", "peer": "FlashAttention-2", "ratio": 1.5, "baseline": True},
        {"suite": "latent", "name": "deepseek-16-heads", "peer": "copy", "ratio": 0.9},
        {"suite": "latent", "name": "new", "peer": "copy", "ratio": 0.5},
    ]
    assert speed_table(rows).splitlines()[2:] == [
        "| Dense GEMM | 2 | cuBLAS | 2.00 | 1.00 |",
        "| Dense GEMM | 1 | Triton, by `torch.compile` in max-autotune mode | 3.00 | 3.00 |",
        "| Dense GEMM | 1 | old.tsk | 0.999 | 0.999 |",
        "| conv (1 untuned) | 1 | cuDNN | 0.996 | 0.996 |",
        "| Decode attention | 1 | FlashAttention-2 | 1.50 | 1.50 |",
        "| Latent attention (MLA), 16 heads | 1 | A copy of as many bytes | 0.90 | 0.90 |",
        "| latent | 1 | copy | 0.50 | 0.50 |",
    ]


def test_only_the_text_between_the_markers_is_replaced():
    updated = with_speed_table(f"before\n{START}\nstale\n{END}\nafter\n", ROWS)
    assert updated == f"before\n{START}\n\n{speed_table(ROWS)}\n\n{END}\nafter\n"
    for readme in ("", START, END + START):
        with pytest.raises(ValueError, match="no place for the speed table"):
            with_speed_table(readme, ROWS)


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
    ("gemm", {"b_dtype": "mxfp4"}),
    ("int4_gemm", {}),
    ("int4_gemm", {"layout": "fragments", "zeros": True}),
    ("int4_gemm", {"layout": "gptq", "group": -1}),
    ("int4_gemm", {"layout": "awq"}),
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
    if options.get("b_dtype"):  # two to a byte
        codes = torch.stack([inputs[1] % 16, inputs[1] // 16], -1).flatten(1)
        arrays[1] = codes.numpy().view(arrays[1].dtype)
    right = ts.interpret(declared, *arrays).astype("float64")
    for name, peer in peers_of(workload, triton=True).items():
        if not name.startswith(("cuSPARSELt", "torch._scaled_mm", "QuACK")):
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

    monkeypatch.setattr("benchmarks.peers.decode.sdpa_kernel", lambda _: nullcontext())
    monkeypatch.setattr("benchmarks.peers.matmul._DENSE_SIDE", 64)
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda _: None)
    workload = Workload("", "", operator, {"batch": 3, "heads": 8, "length": 70, "dim": 32} | options)
    signature = (declared := workload.declare()).signature
    inputs, out = new_arguments(signature, fixed_inputs(workload), "cpu")
    arrays = [x.double().numpy().astype(numpy_type(t.dtype)) for x, t in zip(inputs, signature.inputs, strict=True)]
    result = torch.from_numpy(ts.interpret(declared, *arrays).astype("float32"))
    pairs = {"formula": (formula_of(workload)(inputs), result)}
    for name, peer in peers_of(workload).items():
        if name.startswith("FlashAttention-4"):
            continue
        operands = peer.prepare(inputs)
        pairs[name] = peer.call(operands, out), peer.expected(operands) if peer.expected else result
        assert peer.share == (operations_of(workload) / (2 * 64**3) if "rate" in name else 1)
    assert len(pairs) > 2
    for name, (found, right) in pairs.items():
        assert found.shape == right.shape and (found - right).norm() < 0.01 * right.norm(), name


@pytest.fixture
def cpu_race(monkeypatch):
    """`benchmarks.race` on the CPU, with a stopwatch by which a matmul takes 8 seconds and the spacer 1."""
    torch = pytest.importorskip("torch")
    from benchmarks import race

    class Clock(torch.overrides.TorchFunctionMode):
        seconds = 0.0

        def __torch_function__(self, function, types, args=(), kwargs=None):
            self.seconds += {"matmul": 8, "add_": 1}.get(function.__name__, 0)
            return function(*args, **kwargs or {})

    def seconds(work):
        with Clock() as clock:
            work()
        return clock.seconds

    new_arguments, stopwatch = race.new_arguments, SimpleNamespace(compare=lambda works, *_: [*map(seconds, works)])
    monkeypatch.setattr(race, "new_arguments", lambda signature, fixed, _: new_arguments(signature, fixed, "cpu"))
    monkeypatch.setattr(race, "copies_to_rotate", lambda _: 2)
    monkeypatch.setattr(race, "_work", lambda peer, sets: lambda: peer.call(*sets[0]))
    monkeypatch.setattr(race, "_replayed", lambda work: work())
    monkeypatch.setattr(race, "_stopwatch", lambda: stopwatch)
    return race


def stand_in(matmuls):
    """For the kernel of an 8 x 8 x 8 GEMM."""

    def kernel(a, b, out=None):
        return [a @ b.mT for _ in range(matmuls)][-1]

    kernel.plan, kernel.origin = SimpleNamespace(signature=gemm(8, 8, 8).signature), "measured"
    kernel.schedule = SimpleNamespace(trace=SimpleNamespace(choices={}))
    return kernel


def test_a_race_subtracts_the_spacer_scales_a_peer_by_its_share_and_holds_the_kernel_to_the_formula(cpu_race):
    race, kernel = cpu_race, stand_in(1)
    peers = {"larger": race.Peer(lambda x, out: kernel(*x), share=0.25)}
    assert race.race(kernel, peers, formula=lambda x: kernel(*x).float()) == race.Times(8, {"larger": 2}, {}, 1)
    second = {"second": race.Peer(lambda x, out: stand_in(3)(*x), second=True)}
    assert race.race(kernel, peers | second).peers == {"larger": 2, "second": 24}
    with pytest.raises(ts.TileschedError, match="no peer can race"):
        race.race(kernel, second)
    with pytest.raises(ts.CheckError, match="differs from PyTorch's"):
        race.race(kernel, peers, formula=lambda x: (x[0] @ x[1]).float())


def test_a_run_against_a_bundle(cpu_race, tmp_path, monkeypatch, capsys):
    from benchmarks import run

    class Old(dict):
        path = tmp_path / "old.tsk"

    def main(*options):
        monkeypatch.setattr("sys.argv", ["run", f"--workloads={listed}", "--trials=0", "--against=old.tsk", *options])
        return run.main(), *capsys.readouterr()

    old = Old({"a/x": stand_in(1), "a/y": stand_in(4), "b/x": stand_in(3), "b/y": lambda a, b, out: a @ b})
    listed = tmp_path / "workloads.csv"
    listed.write_text("suite,name,operator,m,n,k\n" + "".join(f"{n.replace('/', ',')},gemm,8,8,8\n" for n in old))
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(ts, "load", lambda _: old)
    monkeypatch.setattr(run, "HERE", tmp_path)
    monkeypatch.setattr(run, "versions", dict)
    monkeypatch.setattr(run, "has_crashed", lambda: False)
    monkeypatch.setattr(run.driver, "current_device", lambda: SimpleNamespace(name="CPU"))
    monkeypatch.setattr(run, "checked_kernels", lambda ready, *_: [lambda: (stand_in(1), "")] * len(ready))
    library = cpu_race.Peer(lambda x, out: stand_in(5)(*x))
    monkeypatch.setattr("benchmarks.peers.peers_of", lambda *_: {"library": library})

    status, table, errors = main("--only-against")
    assert status == 1 and "y failed" in errors and "differs" in errors
    assert "**a**, geometric mean | | | | **2.000** | |" in table and "library" not in table
    assert not (tmp_path / "results.jsonl").exists()

    status, table, errors = main()
    assert "**5.000** | old.tsk: **2.000** |" in table and "**5.000** | old.tsk: **3.000** (1 of 2 rows) |" in table
    rows = [json.loads(line) for line in (tmp_path / "results.jsonl").read_text().splitlines()]
    assert [row["second_ratios"].get("old.tsk") for row in rows] == [1, 4, 3, None]
    assert {(row["seconds"], row["spacer_seconds"]) for row in rows} == {(8, 1)}


def test_a_run_skips_a_missing_library_and_restarts_without_a_peer_that_faults(cpu_race, tmp_path, monkeypatch):
    from benchmarks import run

    def main(*options):
        monkeypatch.setattr("sys.argv", ["run", *options])
        return run.main()

    listed = tmp_path / "mine.csv"
    listed.write_text("suite,name,operator,m,n,k\na,x,gemm,8,8,8\n")
    library = cpu_race.Peer(lambda x, out: stand_in(5)(*x))
    monkeypatch.setitem(sys.modules, "quack.gemm_interface", None)
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr("benchmarks.peers.matmul.gemm", lambda _: {"library": library})
    monkeypatch.setattr(run, "HERE", tmp_path)
    monkeypatch.setattr(run, "versions", dict)
    monkeypatch.setattr(run, "peer_versions", dict)
    monkeypatch.setattr(run.os, "execv", lambda _, command: sys.exit(command))
    monkeypatch.setattr(run.driver, "current_device", lambda: SimpleNamespace(name="CPU"))
    monkeypatch.setattr(run, "checked_kernels", lambda *_: [lambda: (stand_in(1), "")])

    assert main(f"--workloads={listed}", "--trials=0") == 0
    row = json.loads((tmp_path / "mine.jsonl").read_text())
    assert row["peer"] == "library" and row["skipped"]["QuACK, default tiles"].startswith("ModuleNotFoundError")

    monkeypatch.setattr("torch.Tensor.is_cuda", True)
    monkeypatch.setattr(cpu_race, "has_crashed", lambda: True)
    with pytest.raises(SystemExit) as restart:
        main(f"--workloads={listed}", "--trials=0", "--again")
    assert main(*restart.value.code[3:]) == 0
    assert "--without" in json.loads((tmp_path / "mine.jsonl").read_text())["skipped"]["QuACK, default tiles"]


@pytest.mark.slow
def test_an_exported_bundle_tells_apart_rows_of_one_name(tmp_path):
    command = [sys.executable, "-m", "benchmarks.export", tmp_path / "old.tsk", "--target=h100", "--suite=ragged"]
    subprocess.run(command, cwd=FOLDER.parent, check=True)
    origins = {name: kernel.origin for name, kernel in ts.load(tmp_path / "old.tsk", "h100").items()}
    assert origins == {"dense/ragged": "measured", "attention/ragged": "measured"}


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
    assert 0 < times.spacer < 1e-5 and times.ours > 0
    assert list(times.skipped) == ["refuses", "waits", "wrong"]
    assert "captured" in times.skipped["waits"] and "differs" in times.skipped["wrong"]


def test_a_workload_that_fails_leaves_the_others_their_kernels(tmp_path, monkeypatch):
    from benchmarks.support import kernels

    monkeypatch.setattr(kernels, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(ts, "compile", partial(ts.compile, target=TARGET))
    workloads = [Workload("", "", "gemm", {"m": 64, "n": 64, "k": 64, "layout": layout}) for layout in ("xx", "nt")]
    bad, good = kernels.checked_kernels(workloads, tmp_path / "log")
    with pytest.raises(ts.TileschedError, match="layout"):
        bad()
    assert good()[0].origin == "predicted"


def test_a_seed_has_one_structure_at_both_sizes():
    pytest.importorskip("torch")
    from benchmarks.graphs import random_graph

    for seed in range(100):
        small, model = (random_graph(seed, small) for small in (True, False))
        assert re.sub(r"\d+", "", small.description) == re.sub(r"\d+", "", model.description)
        assert [x.name for x in small.inputs] == [x.name for x in model.inputs]
        assert 3 <= model.description.count(";") <= 10 and model.description == random_graph(seed).description


def test_the_check_of_a_graph_sees_one_wrong_element_a_nan_and_a_small_bias():
    torch = pytest.importorskip("torch")
    from benchmarks.graphs.accuracy import error_of

    right = torch.randn(512, 512, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    eager, first = right.bfloat16(), torch.tensor([0])
    assert error_of(eager, eager, right).right and error_of(right.float(), eager, right).right
    planted = [eager.flatten().index_fill(0, first, x).view_as(eager) for x in (float(right[0, 0]) + 0.2, torch.nan)]
    assert not any(error_of(found, eager, right).right for found in (*planted, right * 1.005))
    assert not error_of(first + 1, first, first).right and error_of(first.int(), first, first).right


@pytest.fixture
def graph_race(cpu_race, tmp_path, monkeypatch, capsys):
    """Runs `python -m benchmarks.graphs --small` on the CPU, where every kernel is PyTorch after `faults[name]`."""
    import torch

    from benchmarks.graphs import building, measure, run

    def stand_in(case, small, *_):
        graph, fault = case.graph(small), main.faults.get(case.name, lambda x: x)
        if fault == "refused":
            return building.Built(None, "ScheduleError: refused")

        def kernel(*tensors, out=None):
            results = tuple(fault(x.clone()) for x in cpu_race.as_tuple(graph.pytorch(*tensors)))
            return results if len(results) > 1 else results[0]

        kernel.plan, kernel.origin = SimpleNamespace(signature=graph.operator.signature), "predicted"
        kernel.report = lambda: SimpleNamespace(launches=[None] * 3, workspace_bytes=2**21, warnings=())
        main.built.append(case.name)
        return building.Built(kernel)

    def main(*options):
        main.built = []
        return run.main([*options, "--small", "--target=h100", f"--results={results}"]), capsys.readouterr().out

    results, main.faults, times = tmp_path / "results.jsonl", {}, [1, 3, 5, 9, 9]  # the spacer's, ours, the peers'
    main.rows = lambda: {row["name"]: row for row in map(json.loads, results.read_text().splitlines())}
    monkeypatch.setenv("TORCHINDUCTOR_COMPILE_THREADS", "1")
    monkeypatch.setattr(cpu_race._stopwatch(), "compare", lambda works, *_: times[: len(works)])
    monkeypatch.setattr(torch, "compile", lambda function, **_: function)
    monkeypatch.setattr(building, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(building, "_build", stand_in)
    monkeypatch.setattr(measure, "DEVICE", "cpu")
    monkeypatch.setattr(measure, "copies_to_rotate", lambda _: 2)
    monkeypatch.setattr(run, "versions", dict)
    monkeypatch.setattr(run, "has_crashed", lambda: False)
    monkeypatch.setattr(run.driver, "current_device", lambda: SimpleNamespace(name="CPU"))
    return main


def test_a_graph_races_the_peers_that_its_family_names(graph_race):
    status, table = graph_race("qkv-rope", "sum-of-squares", "linear-cross-entropy-reduction_mean")
    assert status == 0 and "| qkv-rope | 3 | 2.0 | 2000000.0 | eager: 2.000; bare GEMM: 4.000 |" in table
    row = graph_race.rows()["sum-of-squares"]
    assert row["ratios"] == {"eager": 2, "torch.compile": 4} and row["reference"] == "float64"
    with pytest.raises(ts.ArgumentError, match="No graph is called"):
        graph_race("llama")


def test_a_run_of_graphs_outlasts_failures_and_resumes(graph_race):
    graph_race.faults = {"random-4": "refused", "random-5": lambda x: x * 1.1, "random-6": lambda x: 1 / 0}
    status, table = graph_race("4:9")
    assert status == 1 and "2 of 5 random graphs are right" in table and "geometric mean is **2.000**" in table
    failures = [row["failure"].split(":")[0] for row in graph_race.rows().values()]
    assert failures == ["ScheduleError", "its error is too large beside eager's", "ZeroDivisionError", "", ""]
    graph_race.faults = {}
    assert graph_race("4:10")[0] == 1 and graph_race.built == ["random-9"]
    assert graph_race("4:10", "--again-failed")[0] == 0 and graph_race.built == ["random-4", "random-5", "random-6"]
    assert graph_race("8", "--again")[0] == 0 and graph_race.built == ["random-8"] and len(graph_race.rows()) == 6


def test_a_new_process_takes_the_graphs_after_one_that_loses_the_context(graph_race, monkeypatch):
    from benchmarks.graphs import run

    graph_race("4:7")
    monkeypatch.setattr(run, "has_crashed", lambda: True)
    monkeypatch.setattr(run.os, "execv", lambda _, command: sys.exit(command))
    with pytest.raises(SystemExit) as restart:
        graph_race("4:7", "--again")
    assert restart.value.code[1:5] == ["-m", "benchmarks.graphs", "4:7", "--small"]
    assert list(graph_race.rows()) == ["random-4"]


@pytest.mark.slow
def test_graphs_build_into_a_bundle_without_a_gpu(tmp_path):
    pytest.importorskip("torch")
    command = [sys.executable, "-m", "benchmarks.graphs", "lora", "5", "--small", "--build-only", "--target=h100"]
    bundle = tmp_path / "graphs.tsk"
    printed = subprocess.run([*command, f"--bundle={bundle}"], cwd=ROOT, check=True, capture_output=True, text=True)
    assert re.match(r"lora: \d+ launches, [\d.]+ MiB of workspace", printed.stdout)
    assert set(ts.load(bundle, "h100")) == {"lora", "random-5"}
