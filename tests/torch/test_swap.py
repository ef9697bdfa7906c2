"""Finding a model's layers and swapping kernels in. Without a GPU, fakes take the kernels' place."""

import copy
import inspect
import pickle
import threading

import pytest

import tilesched as ts
from tests.support.checkout import ROOT, python
from tests.support.torch_models import (
    BACKENDS,
    Attend,
    F,
    Interpreted,
    calls,
    close,
    gated,
    llama,
    mlp,
    sdpa,
    stand_ins,
    torch,
    views,
)
from tilesched.autotune.models.capture import RECOMPILE_LIMIT
from tilesched.autotune.workloads import read_workloads
from tilesched.schedules import attention, gemm
from tilesched.torch import custom_op, find, swap

pytestmark = pytest.mark.usefixtures("fresh_torch")


@pytest.mark.slow
def test_serving_loads_no_compiler(tmp_path):
    kernels = find(mlp(), torch.ones(16).half()).compile("sm_90a")
    ts.export(kernels, tmp_path / "model.tsk")
    script = """
import sys, tilesched as ts, torch
model, x = torch.nn.Sequential(torch.nn.Linear(16, 24)).half(), torch.ones(16).half()
ts.torch.find(model, x).save("model.csv")
with ts.torch.swap(model, ts.load("model.tsk", target="sm_90a")) as swapped:
    model(x)
print(swapped.linear, {"tvm", "xgboost", "tilesched.lower", "torch._inductor.compile_fx"} & set(sys.modules))
"""
    assert python("-c", script, cwd=tmp_path, path=ROOT).strip() == "{'0': 'linear_float16_n24_k16_bias'} set()"


@pytest.mark.slow
def test_find_lists_a_llama(tmp_path):
    model = llama()
    found = find(model, run=lambda: [model(torch.randint(40, shape)) for shape in [(2, 5), (2, 7), (1, 40)]])
    assert {row.name: row.count // 3 for row in found.workloads} == {
        "linear_float16_n32_k32": 4,
        "linear_float16_n16_k32": 4,
        "attention_float16_h4_kv2_d8_causal": 2,
        "gated_float16_n48_k32_silu": 2,
        "linear_float16_n32_k48": 2,
        "linear_float16_n40_k32": 1,
    }
    assert found.sizes == {"m": [14, 40], "batch": [1, 2], "length": [7, 40]} and not found.skipped
    found.save(tmp_path / "model.csv")
    assert read_workloads(tmp_path / "model.csv") == found.workloads
    assert not any("forward" in vars(module) for module in model.modules())


@pytest.mark.slow
def test_find_sees_meta_tensors_and_compiled_code():
    model, x = mlp().to("meta"), torch.empty(3, 16, device="meta").half()
    for run in (model, torch.compile(model, backend="eager")):
        assert str(find(model, x, run=run)).split("\n") == [
            "   1 x linear_float16_n24_k16_bias  --size m=3",
            "   1 x linear_float16_n16_k24  --size m=3",
        ]


def test_find_reports_what_it_cannot_serve():
    found = find(mlp().float(), torch.randn(3, 16))
    assert not found.workloads and "skipped 0: its weight is float32" in str(found)
    for reason, options in {"attn_mask": {"attn_mask": torch.ones(6, 6).bool()}, "dropout": {"dropout_p": 0.5}}.items():
        found = find(Attend(), *views(kv_heads=4), **options)
        assert not found.workloads and reason in str(found)
    x = torch.randn(3, 2, 16)
    assert "MultiheadAttention" in str(find(torch.nn.MultiheadAttention(16, 2), x, x, x))


@pytest.mark.slow
def test_an_encoder_layer_is_found_without_its_fast_path(monkeypatch):
    layer, x = torch.nn.TransformerEncoderLayer(16, 2, 24, batch_first=True).half().eval(), torch.ones(3, 2, 16).half()
    assert not find(layer, x).workloads
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    assert len((found := find(layer, x)).workloads) == 2 and "MultiheadAttention" in str(found)


@pytest.mark.slow
@torch.no_grad()
def test_a_swapped_llama_is_right_at_other_sizes_and_can_be_undone(on_cpu):
    model, tokens = llama(), torch.randint(40, (3, 11))
    kernels = stand_ins(find(model, torch.randint(40, (1, 5))))
    expected, state, parameters = model(tokens).logits, model.state_dict(), inspect.signature(model.forward)
    with swap(model, kernels) as swapped:
        close(model(tokens).logits, expected, 2e-2)
        assert calls(kernels) == swapped.served.total() == 15
        assert len(swapped.linear) == 11 and len(swapped.gated) == 2
        assert not swapped.missed and not swapped.left
        assert {k: v.data_ptr() for k, v in model.state_dict().items()} == {k: v.data_ptr() for k, v in state.items()}
        assert inspect.signature(model.forward) == parameters
        model.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2)
        assert "there is no kernel attention_float16_h4_kv2_d8_decode" in str(swapped)
        with pytest.raises(ts.ArgumentError, match="swapped already"):
            swap(model, kernels)
    before = calls(kernels)
    assert torch.equal(model(tokens).logits, expected) and calls(kernels) == before
    pickle.dumps(model)


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"kv_heads": 4}, {}),
        ({}, {"is_causal": True, "enable_gqa": True, "scale": 0.125}),
        ({"kv_length": 9, "value_dim": 16}, {"is_causal": True, "enable_gqa": True, "scale": 1e-5}),
    ],
)
@pytest.mark.first_case_quick
def test_attention_takes_views_and_writes_the_querys_layout(shapes, options, on_cpu, tmp_path):
    model, inputs = Attend(), views(**shapes)
    (found := find(model, *inputs, **options)).save(tmp_path / "model.csv")
    assert read_workloads(tmp_path / "model.csv") == found.workloads
    (kernel,) = (kernels := stand_ins(found)).values()
    swap(model, kernels)
    close(result := model(*inputs, **options), sdpa(*inputs, **options))
    assert result.transpose(1, 2).is_contiguous()
    assert all(seen is given for seen, given in zip(kernel.calls[0], (*inputs, result), strict=True))
    assert model(*(x.contiguous() for x in inputs), **options).is_contiguous() and len(kernel.calls) == 2


@pytest.mark.slow
def test_other_attention_goes_to_pytorch(on_cpu):
    model, usual = Attend(), {"is_causal": True, "enable_gqa": True}
    kernels = stand_ins(find(model, *views(), **usual))
    swapped = swap(model, kernels)
    others = [
        (views(), {"is_causal": False}),
        (views(), {"scale": 0.3}),
        (views(), {"is_causal": False, "attn_mask": torch.randn(6, 6).half()}),
        (views(kv_length=9), {}),
        (views(kv_heads=4), {}),
        (views(dtype=torch.bfloat16), {}),
        ([x[0] for x in views()], {}),
        (views(), {"dropout_p": 1.0}),
    ]
    for inputs, options in others:
        assert torch.equal(model(*inputs, **usual | options), sdpa(*inputs, **usual | options))
    assert calls(kernels) == 0 and swapped.missed.total() == len(others)


@torch.no_grad()
def test_linear_layers_follow_their_parameters(on_cpu):
    model, x = mlp(), torch.randn(16, 3).half().T
    kernels, plain = stand_ins(find(model, x)), copy.deepcopy(model)
    swap(model, kernels)
    with pytest.raises(ts.ArgumentError, match="swapped already"):
        swap(model, kernels)
    for inputs in (x, x[0], x.expand(2, 3, 16), x[:0]):
        close(model(inputs), plain(inputs))
    assert calls(kernels) == 6
    (twin := copy.deepcopy(model))[2].weight.zero_()
    assert not twin(x).any() and model(x).any()
    assert torch.equal(model.float()(x.float()), plain.float()(x.float()))


@torch.no_grad()
def test_tensors_on_the_cpu_go_to_pytorch():
    model, x = mlp(), torch.randn(3, 16).half()
    expected, swapped = model(x), swap(model, stand_ins(find(model, x)))
    assert torch.equal(model(x), expected) and not swapped.served and "not on a GPU" in str(swapped)


class Negating(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        return -result if function is F.linear else result


@torch.no_grad()
def test_autocast_and_subclasses_go_to_pytorch(on_cpu):
    plain, x = copy.deepcopy(model := mlp()), torch.randn(3, 16).half()
    swapped = swap(model, stand_ins(find(model, x)))
    with torch.autocast("cpu", torch.bfloat16):
        close(model(x), plain(x), 0)
    assert not swapped.served and "autocast" in str(swapped)
    close(y := model(x.as_subclass(Negating)), plain(x.as_subclass(Negating)), 0)
    assert type(y) is Negating and not swapped.served and "subclass" in str(swapped)
    for module in (model, plain):
        module[2].weight = torch.nn.Parameter(module[2].weight.as_subclass(Negating))
    close(model(x), plain(x))


@pytest.mark.slow
def test_a_mask_that_handles_attention_itself_is_followed(on_cpu):
    from torch.nn.attention.bias import causal_lower_right

    model, inputs = Attend(), views(3, 7, kv_heads=4)
    swap(model, stand_ins(find(model, *inputs)))
    close(model(*inputs, causal_lower_right(3, 7)), sdpa(*inputs, torch.ones(3, 7).tril(4).bool()))


class Stepping(torch.nn.Module):
    """Calls `step` between its layers, in a loop, where a graph break makes Dynamo give the frame up."""

    def __init__(self, step):
        super().__init__()
        self.layers, self.step = torch.nn.ModuleList([mlp(), torch.nn.Linear(16, 16).half()]), step

    def forward(self, x):
        for layer in self.layers:
            x = self.step(layer(x))
        return x


@torch.no_grad()
def test_the_parts_of_a_frame_that_dynamo_gives_up_are_served(on_cpu):
    model, x = Stepping(lambda x: -x if x.sum() > 0 else x), torch.randn(3, 16).half()
    expected, swapped = model(x), swap(model, stand_ins(find(model, x)))
    close(model(x), expected)
    assert swapped.served.total() == 3


@torch.no_grad()
def test_only_the_swapped_model_is_served_and_on_any_thread(on_cpu):
    model, other, x = mlp(), mlp(), torch.randn(3, 16).half()
    swapped = swap(model, kernels := stand_ins(find(model, x)))
    (thread := threading.Thread(target=torch.no_grad()(lambda: (model(x), other(x))))).start()
    thread.join()
    assert swapped.served.total() == 2 and F.scaled_dot_product_attention is sdpa
    torch.compile(lambda x: other(model(other(x))), fullgraph=True, backend="eager")(x)
    assert calls(kernels) == 4


@pytest.mark.slow
@torch.no_grad()
def test_the_recompile_limit_is_reported(on_cpu):
    seen = []
    model, x = Stepping(lambda x: seen.append(x) or x), torch.randn(3, 16).half()
    expected, swapped = model(x), swap(model, stand_ins(find(model, x)))
    for _ in range(RECOMPILE_LIMIT):  # Dynamo guards the list's length
        assert not swapped.missed
        close(model(x), expected)
    assert "recompile limit" in str(swapped) and swapped.served.total() == 3 * RECOMPILE_LIMIT
    assert len(seen) == 2 * (RECOMPILE_LIMIT + 2)


@pytest.mark.slow
@torch.no_grad()
def test_a_wrong_call_raises_pytorchs_error_and_later_ones_are_captured(on_cpu):
    model, x = mlp(), torch.randn(3, 16).half()
    swapped = swap(model, stand_ins(find(model, x)))
    with pytest.raises(RuntimeError, match=r"^mat1 and mat2 shapes cannot be multiplied"):
        model(x[:, :5])
    swapped.missed.clear()
    model(x[0])
    assert swapped.served.total() == 2 and not swapped.missed


def test_name_and_signature_must_both_fit():
    name, wrong = "linear_float16_n24_k16_bias", gemm("m", 24, 16, "float16", epilogue="bias+relu")
    for kernels in ({"proj": Interpreted(wrong)}, {name: Interpreted(gemm("m", 24, 16, "float16"))}):
        with pytest.warns(ts.TileschedWarning, match="No kernel fits"):
            assert not swap(mlp(), kernels).linear
    name = "attention_float16_h4_kv4_d8"
    with pytest.warns(ts.TileschedWarning, match="takes the scalar s"):
        swap(Attend(), {name: Interpreted(attention("batch", 4, "length", 8, dtype="float16", scale="s"))})


class Block(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim, self.qkv = dim, torch.nn.Linear(4 * dim, 8 * dim)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (8, self.dim)).transpose(1, 2).split([4, 2, 2], 1)
        return sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


@pytest.mark.first_case_quick
@pytest.mark.parametrize("backend", BACKENDS[::-1])
@torch.no_grad()
def test_a_swapped_model_compiles_whole(backend, on_cpu):
    plain = copy.deepcopy(model := Block(8).half())
    swap(model, kernels := stand_ins(find(model, torch.randn(1, 4, 32).half())))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for batch, length in [(2, 5), (3, 9)]:
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            close(compiled(x := torch.randn(batch, length, 32).half()), plain(x))
    assert calls(kernels) == 4


@pytest.mark.slow
@torch.no_grad()
def test_a_compiled_model_follows_its_swaps(on_cpu):
    model, x = Block(8).half(), torch.randn(1, 4, 32).half()
    found, compiled = find(model, x), torch.compile(model, fullgraph=True, backend="aot_eager")
    first, second = stand_ins(found), stand_ins(found)
    for kernels in (first, second, first):
        with swap(model, kernels):
            compiled(x)
    compiled(x)
    assert (calls(first), calls(second)) == (4, 2)


@pytest.mark.slow
@torch.no_grad()
def test_compiled_calls_with_sizes_that_no_kernel_can_check_go_to_pytorch(on_cpu):
    model = gated(lambda self, x: (self.a(x[x[:, 0] > 0]), F.linear(x, x), self.b(x)))
    plain, x = copy.deepcopy(model), torch.randn(9, 16).half()
    swap(model, kernels := stand_ins(find(model.a, x)))
    close(torch.compile(model, fullgraph=True, dynamic=True, backend="aot_eager")(x), plain(x))
    assert calls(kernels) == 1


@pytest.mark.slow
@torch.no_grad()
def test_a_swapped_llama_compiles_whole(on_cpu):
    model, tokens = llama(), torch.randint(40, (2, 7))
    expected = model(tokens).logits
    swap(model, kernels := stand_ins(find(model, tokens)))
    close(torch.compile(model, fullgraph=True, backend="aot_eager")(tokens).logits, expected, 2e-2)
    assert calls(kernels) >= 13  # while it is traced, transformers may give attention a mask
    assert len(kernels["gated_float16_n48_k32_silu"].calls) == 2


@pytest.fixture(scope="module")
def gpu_llama():
    """A Llama whose sizes coincide, which leaves four kernels to build."""
    model = llama(torch.bfloat16, hidden=256, wide=256, vocabulary=256).cuda()
    return model, find(model, torch.randint(256, (2, 256), device="cuda")).compile()


@pytest.mark.gpu
def test_a_custom_operator_replays_in_a_cuda_graph(gpu_llama):
    operator = custom_op(gpu_llama[1]["linear_bfloat16_n256_k256"])
    a, b = (torch.randn(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (300, 256))
    operator(a, b)  # loads the code
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = operator(a, b)
    for _ in range(2):
        a.normal_()
        graph.replay()
        close(c.float(), a.float() @ b.float().T)


@pytest.mark.gpu
@torch.no_grad()
def test_a_gated_mlp_replays_in_a_cuda_graph(gpu_llama):
    module, x = gpu_llama[0].model.layers[0].mlp, torch.randn(300, 256, dtype=torch.bfloat16, device="cuda")
    wide = copy.deepcopy(module).float()
    with swap(module, gpu_llama[1]) as swapped:
        module(x)  # loads the code
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(x)
    assert swapped.served["gated_bfloat16_n256_k256_silu"] == 2
    for _ in range(2):
        x.normal_()
        graph.replay()
        close(y.float(), wide(x.float()), 2e-2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
def test_a_swapped_llama_is_as_exact_as_pytorch(gpu_llama):
    model, kernels = gpu_llama
    wide = copy.deepcopy(model).float()
    for shape in [(2, 256), (3, 77), (1, 300)]:
        tokens = torch.randint(256, shape, device="cuda")
        with torch.inference_mode():
            exact, theirs = wide(tokens).logits, model(tokens).logits
            with swap(model, kernels) as swapped:
                ours = model(tokens).logits
        assert swapped.served.total() == 15 and not swapped.missed, str(swapped)
        assert swapped.served["gated_bfloat16_n256_k256_silu"] == 2
        assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()


@pytest.mark.gpu
@torch.no_grad()
def test_a_swapped_llama_keeps_its_kernels_under_inductor(gpu_llama):
    model, kernels = gpu_llama
    tokens = torch.randint(256, (2, 256), device="cuda")
    exact, theirs = copy.deepcopy(model).float()(tokens).logits, model(tokens).logits
    with swap(model, kernels):
        (compiled := torch.compile(model, fullgraph=True))(tokens)
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            ours = compiled(tokens).logits
    assert sum(event.name.startswith("tilesched::ts_gated") for event in profile.events()) >= 2
    assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()
