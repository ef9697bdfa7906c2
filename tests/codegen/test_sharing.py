"""A graph of several kernels: launches of equal structure are compiled once, whatever they are called."""

import re
from dataclasses import replace

import pytest
from tvm import te

import tilesched as ts
from tests.emulator.launch import run
from tests.runtime.test_launching import prescribed
from tests.support import axis, by_rule
from tests.support.layers import arrays_for, assert_is_the_result, by_kernel, model
from tests.support.recording_driver import Recording
from tilesched.codegen import build, nvrtc
from tilesched.runtime.binding import dense_view, locate
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedules import attention, decode, gemm, grouped_gemm, softmax

pytestmark = pytest.mark.first_case_quick


@pytest.fixture
def compiled(tmp_path, monkeypatch):
    """With an empty cache: each launch that is compiled, and what it was compiled from."""
    monkeypatch.setenv("TILESCHED_CACHE_DIR", str(tmp_path))
    made, launch = [], build._launch

    def noting(lowered, *rest):
        result = launch(lowered, *rest)
        made.append((result[0], lowered))
        return result

    monkeypatch.setattr(build, "_launch", noting)
    return made


def emulated(program, variant, compiled, *inputs):
    """Emulates the code that was compiled, with the arguments, grids and guards that `variant` gives it."""
    launches = []
    for launch in variant.launches:
        anonymous, lowered = next(pair for pair in compiled if pair[0].symbol == launch.symbol)
        named = dict(zip(anonymous.parameters, launch.parameters, strict=True))
        arguments = {var: named[recipe] for var, recipe in lowered.arguments.items() if recipe in named}
        unit = replace(lowered.unit, clusters=launch.clusters)
        launches.append(replace(lowered, unit=unit, arguments=arguments, guards=dict(variant.guards)))
    return run(program, launches, *inputs)


@pytest.mark.parametrize("target", ["sm_90a", "sm_80"])
def test_equal_layers_are_compiled_once_and_give_the_result(compiled, target):
    kernel = ts.build(by_kernel(operator := model(3, "m"), target))
    fast, plain = kernel.plan.variants
    assert (len(fast.launches), len(plain.launches), len(compiled)) == (6, 7, 2 + 4)
    assert [launch.stage for launch in fast.launches] == ["up0", "down0", "up1", "down1", "up2", "down2"]
    inputs = arrays_for(operator, 37)
    assert_is_the_result(emulated(kernel.schedule.program, fast, compiled, *inputs), *inputs)
    schedule_plainly(s := ts.Schedule(operator, target))
    assert_is_the_result(emulated(s.program, plain, compiled, *inputs), *inputs)


def test_another_operator_with_other_names_compiles_nothing(compiled, tmp_path, monkeypatch):
    ts.build(by_kernel(model(2, "m")))
    count, other = len(compiled), by_kernel(model(3, "tokens", "other", "int "))
    warm = ts.build(other)
    assert len(compiled) == count and "the rows of int W_up1 are aligned to 16 bytes" in warm.report().conditions
    assert not re.search(r"anon\d", repr(warm.report()) + warm.source)
    third = warm.report().launches[2]
    assert "int_W_up1_map" in third.source and nvrtc.assemble(third.source, "sm_90a").ptx == third.ptx
    monkeypatch.setenv("TILESCHED_CACHE_DIR", str(tmp_path / "cold"))
    assert ts.build(other).plan == warm.plan


def test_a_kernel_that_is_changed_after_its_end_gets_code_of_its_own(compiled):
    s = by_kernel(operator := model(2))
    s.pipeline("W_up1_shared", 2)
    variant = build.make_plan(s, fallback=False).variants[0]
    assert len({launch.symbol for launch in variant.launches}) == 3
    assert_is_the_result(emulated(s.program, variant, compiled, *arrays_for(operator)), *arrays_for(operator))


def test_launches_that_share_code_get_their_own_arguments_and_survive_a_bundle(monkeypatch, tmp_path):
    ts.export({"model": (built := ts.build(by_kernel(model(2))))}, tmp_path / "model.tsk")
    kernel = ts.load(tmp_path / "model.tsk", "sm_90a")["model"]
    assert kernel.plan == built.plan and kernel.report().cuts == built.report().cuts != ()
    recording, signature, variant, values = Recording(monkeypatch), kernel.plan.signature, kernel.plan.variants[0], {}
    loaded, recording.cuModuleLoadData = [], lambda image: loaded.append(image) or (0, image)
    for n, tensor in enumerate((*signature.inputs, *signature.outputs, *variant.workspaces)):
        locate(values, tensor, dense_view(tensor, values, n << 30))
    for launch in recording.know(kernel)._prepare(variant, values, 0, 0):
        launch()
    assert recording.launched == [prescribed(launch, values) for launch in variant.launches] and len(loaded) == 2


def test_kernels_that_follow_a_choice_keep_the_operators_name():
    s = ts.Schedule(model(1), "sm_90a")
    s.choose("parts", [1])
    s.replay(by_kernel(model(1), rule=schedule_plainly).trace.to_json())
    assert build.make_plan(s).variants[0].launches[0].symbol == "ts_model_up0_sum_kernel"


def test_a_refusal_has_the_declarations_names():
    X, k = te.placeholder((64, 4096), "float32", "X"), axis(4096)
    total = te.compute((64,), lambda i: te.sum(X[i, k], k), "total")
    s = ts.Schedule(ts.Operator([X], [total]), "sm_90a")
    s.cache_read(X, "shared", at=s.split(s.axes(total)[0], 32)[0])
    with pytest.raises(ts.ScheduleError, match="X_shared"):
        build.make_plan(s, shared=True)


@pytest.mark.parametrize(
    ("declare", "target"),
    [
        (lambda: attention(1, 2, 256, 64, causal=True), "sm_100a"),
        (lambda: decode(2, 8, 1024, 64, kv_heads=2), "sm_90a"),
        (lambda: grouped_gemm(4, 256, 128, 64), "sm_90a"),
        (lambda: gemm(128, 128, 256, "nvfp4"), "sm_100a"),
        (lambda: softmax("m", 1000), "sm_80"),
    ],
    ids=["attention", "decode", "grouped", "nvfp4", "softmax"],
)
@pytest.mark.slow
def test_the_library_has_the_same_launches_without_its_names(declare, target):
    s = build.completed(by_rule(declare(), target=target))
    named, shared = (build.make_plan(s, False, shared).variants[0] for shared in (False, True))
    assert (set(named.guards), set(named.workspaces), named.cuts) == (
        set(shared.guards),
        set(shared.workspaces),
        shared.cuts,
    )
    for a, b in zip(named.launches, shared.launches, strict=True):
        assert (set(a.parameters), a.clusters, a.threads) == (set(b.parameters), b.clusters, b.threads)
        assert (a.shared_bytes, a.instructions) == (b.shared_bytes, b.instructions)
