"""The backend as users call it: its options, its caches, bundles, and `explain`."""

import json
import os

import pytest
import torch
from torch._dynamo.exc import BackendCompilerFailed

import tilesched as ts
from tests.backend.support import assert_agrees
from tests.support.checkout import ROOT, python
from tests.support.recording_driver import Recording
from tilesched.autotune.backend import building, entry, running
from tilesched.autotune.backend.options import Options
from tilesched.torch import backend, explain

INTERPRET = {"interpret": True, "target": "h100"}


def normalised(x, weight):
    return torch.nn.functional.rms_norm(x, weight.shape, weight)


def arguments(device="cpu"):
    return torch.randn(5, 64, device=device), torch.randn(64, device=device)


@pytest.mark.parametrize(
    ("mode", "options", "words"),
    [
        ("max-autotune", None, "'default' and 'reduce-overhead'"),
        (None, {"trails": 3}, "no option 'trails'"),
        (None, {"trials": -1}, "whole number"),
        (None, {"trials": 4}, "needs the option log"),
        (None, {"interpret": "no"}, "True or False"),
        (None, {"log": 3}, "must be a path"),
        (None, {"bundle": "a.tsk", "export": "b.tsk"}, "nothing is built"),
    ],
)
def test_a_bad_option_is_named(mode, options, words):
    with pytest.raises(ts.ArgumentError, match=words):
        Options.of(mode, options)


def test_a_graph_on_the_cpu_runs_in_pytorch_with_a_warning():
    with pytest.warns(ts.TileschedWarning, match="all on cpu"):
        found = torch.compile(normalised, backend=backend)(*(inputs := arguments()))
    assert_agrees(found, normalised(*inputs))


def test_explain_lists_kernels_and_fallbacks_and_its_kernels_serve(tmp_path):
    def model(x, weight):
        return normalised(torch.sort(x).values.t().t(), weight)

    report = explain(model, *(inputs := arguments()), target="h100")
    assert [str(x) for x in report.fallbacks] == ["aten.sort.default: the table has no entry for it"]
    assert "1 x PyTorch's aten.sort" in str(report) and all(name in str(report) for name in report.kernels)
    assert [(x.plan.target, x.origin, bool(x.schedule)) for x in report.kernels.values()] == [
        ("sm_90a", "predicted", True)
    ]

    ts.export(report.kernels, bundle := tmp_path / "model.tsk")
    served = torch.compile(model, backend=backend, options=INTERPRET | {"bundle": bundle}, dynamic=False)
    assert_agrees(served(*inputs), model(*inputs))
    with pytest.raises(BackendCompilerFailed, match="lacks 1 of the model's kernels"):
        served(torch.randn(7, 64), inputs[1])


def test_explain_covers_the_backward_pass_and_leaves_gradients_alone():
    x, weight = (x.requires_grad_() for x in arguments())
    assert explain(torch.mul, x, weight, target="h100", backward=True).graphs == 2 and x.grad is weight.grad is None


def test_an_operator_that_does_not_compile_runs_in_pytorch(monkeypatch):
    build = building._build
    monkeypatch.setattr(building, "_build", lambda *x: "planted" if "mean" in x[1].name else build(*x))

    def model(x, weight):
        return (x - x.mean(1, keepdim=True)).sort().values * weight

    with pytest.warns(ts.TileschedWarning, match="does not compile: planted"):
        found = torch.compile(model, backend=backend, options=INTERPRET)(*(inputs := arguments()))
    assert_agrees(found, model(*inputs))


def test_kernels_are_launched_on_aligned_copies_where_need_be(monkeypatch):
    (driver := Recording(monkeypatch)).take_torch(monkeypatch, torch)
    monkeypatch.setattr(entry, "main_device", lambda _: torch.device("cuda"))
    monkeypatch.setattr(entry, "launching", lambda kernel: running.launching(driver.know(kernel)))
    compiled, (x, weight) = torch.compile(normalised, backend=backend, options={"target": "h100"}), arguments()
    for given in (x, torch.randn(5 * 64 + 1)[1:].view(5, 64)):
        compiled(given, weight)
        addresses = [int.from_bytes(argument, "little") for argument in driver.launched.pop().arguments]
        assert (given.data_ptr() in addresses) == (given is x) and not driver.launched


SCRIPT = """
import json, sys, torch
options, hidden = json.loads(sys.argv[1]), sys.argv[2:]
sys.modules.update(dict.fromkeys(hidden))
from torch._dynamo.utils import counters
from tilesched.torch import backend

torch.manual_seed(0)
device = "cpu" if options.get("interpret") else "cuda"
model = torch.nn.Sequential(torch.nn.Linear(64, 64), torch.nn.LayerNorm(64)).to(device, torch.bfloat16)
x, gradients = torch.randn(16, 64).to(device, torch.bfloat16), []
for form in (torch.compile(model, backend=backend, options=options), model):
    gradients.append(torch.autograd.grad(form(x).sort().values[:, :9].square().sum(), model[0].weight)[0].float())
assert (gradients[0] - gradients[1]).norm() < 0.05 * gradients[1].norm()
print(counters["aot_autograd"]["autograd_cache_hit"])
"""


@pytest.mark.parametrize(
    "options", [pytest.param(INTERPRET, marks=pytest.mark.slow), pytest.param({}, marks=pytest.mark.gpu)]
)
def test_a_later_process_serves_from_a_bundle_without_a_compiler(tmp_path, monkeypatch, options):
    def run(traces, options, *hidden):
        monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / traces))
        return int(python("-c", SCRIPT, json.dumps(options), *hidden, cwd=tmp_path, path=ROOT))

    assert run("first", options | {"export": "model.tsk"}) == 0
    assert run("first", options, "tvm", "xgboost") == 1  # from the two caches
    monkeypatch.setenv("TILESCHED_CACHE_DIR", str(tmp_path / "empty"))
    assert run("second", options | {"bundle": "model.tsk"}, "tvm", "xgboost", "rich", "cuda.bindings.nvrtc") == 0


@pytest.mark.slow
def test_kernels_build_in_worker_processes(monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(3))
    monkeypatch.setattr(building, "_POOL", pool := building._Pool())

    def model(x, weight):
        return x.softmax(1).sort().values.cumsum(0) * weight

    assert_agrees(torch.compile(model, backend=backend, options=INTERPRET)(*(inputs := arguments())), model(*inputs))
    assert all(worker.is_running for worker in pool.builders._workers)
    pool.stop()


@pytest.mark.gpu
def test_trials_go_into_the_log_which_a_later_compile_reads(tmp_path):
    model = torch.nn.Sequential(torch.nn.Linear(512, 512), torch.nn.LayerNorm(512)).to("cuda", torch.bfloat16)
    x, log = torch.randn(1024, 512, device="cuda", dtype=torch.bfloat16), tmp_path / "model.jsonl"
    with torch.no_grad():
        assert_agrees(torch.compile(model, backend=backend, options={"trials": 3, "log": log})(x), model(x), 0.05)
    assert {kernel.origin for kernel in explain(model, x, log=log).kernels.values()} == {"measured"}


@pytest.mark.gpu
def test_a_replay_reads_new_inputs_updates_in_place_and_keeps_earlier_results(monkeypatch):
    replays, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay(graph)))

    def step(x, weight, total):
        total += x
        y = normalised(total, weight).sort().values
        return y, y[1:], x[0]

    compiled = torch.compile(step, backend=backend, mode="reduce-overhead")
    calls, totals = [arguments("cuda") for _ in range(5)], torch.zeros(2, 5, 64, device="cuda").unbind()
    found, expected = ([form(*x, total) for x in calls] for form, total in zip((compiled, step), totals, strict=True))
    assert_agrees((found, totals[0]), (expected, totals[1]))
    assert len(replays) == 4


@pytest.mark.gpu
def test_a_replayed_training_step_learns_as_eager_does():
    losses = []
    for compiles in (True, False):
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.GELU(), torch.nn.Linear(128, 8)).cuda()
        form = torch.compile(model, backend=backend, mode="reduce-overhead") if compiles else model
        optimizer = torch.optim.SGD(model.parameters(), 0.5)
        for x in torch.randn(6, 32, 64, device="cuda"):
            losses.append(loss := (form(x) - x[:, :8]).square().mean())
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    assert_agrees(losses[:6], losses[6:], 1e-4)
