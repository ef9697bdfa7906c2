"""Swapped models in steps of decoding, on real `Kernel`s whose launches are interpreted, and the Llama example."""

import copy
import importlib.util
import re
from types import SimpleNamespace

import pytest

import tilesched as ts
from tests.support.checkout import ROOT
from tests.support.recording_driver import Recording
from tests.support.torch_models import Attend, close, gated, llama, mlp, torch, views
from tilesched.autotune.models.calls import SDPA
from tilesched.autotune.models.forwards import Routes
from tilesched.torch import find, swap

pytestmark = pytest.mark.usefixtures("fresh_torch")

GROUPED = {"enable_gqa": True}
DECODE = "attention_float16_h4_kv2_d8_decode"


@pytest.fixture
def recording(monkeypatch, on_cpu):
    (recording := Recording(monkeypatch)).take_torch(monkeypatch, torch)
    return recording


@pytest.fixture
def checks(monkeypatch):
    """The calls that did not take a layer's fast path."""
    made, choose = [], Routes.choose
    monkeypatch.setattr(Routes, "choose", lambda self, call: made.append(call) or choose(self, call))
    return made


@pytest.fixture(scope="module")
def example():
    pytest.importorskip("transformers")
    spec = importlib.util.spec_from_file_location("llama", ROOT / "examples/llama.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def kernels_for(found, recording):
    return {row.name: recording.interpreting(row.declare()) for row in found.workloads}


def endless(model):
    model.generation_config.eos_token_id = None
    return model


@pytest.mark.parametrize(("batch", "layers"), [(1, 1), pytest.param(2, 10, marks=pytest.mark.slow)])
def test_every_step_of_generate_is_served_from_the_graphs_of_find(batch, layers, recording, example):
    """Ten layers are more than Dynamo's usual recompile limit, and it specialises each to its index in the cache."""
    model, prompt = endless(llama(layers=layers)), torch.randint(40, (batch, 9))
    found = find(model, run=lambda: example.generate(model, prompt[:, :5], 5))
    rows = {row.name: row for row in found.workloads}
    assert rows[DECODE].count == 5 * rows["attention_float16_h4_kv2_d8_causal"].count == 5 * layers
    assert found.sizes == {"m": [batch, 5 * batch], "batch": [batch], "length": [5], "kv_length": [8, 10]}
    assert str(rows[DECODE].declare().signature.inputs[0]) == "Q: float16[batch, 4, 1, 8]" and not found.skipped
    with swap(model, kernels_for(found, recording)) as swapped, torch.compiler.set_stance("fail_on_recompile"):
        result = example.generate(model, prompt, 4, output_logits=True, return_dict_in_generate=True)
    with torch.no_grad():
        close(torch.stack(result.logits, 1), model(result.sequences).logits[:, 8:-1].float(), 2e-2)
    assert swapped.served.total() == len(recording.launched) == 5 * (7 * layers + 1)
    assert swapped.served[DECODE] == 4 * layers and not swapped.missed and not swapped.left
    assert swapped.gated == {f"model.layers.{n}.mlp": "gated_float16_n48_k32_silu" for n in range(layers)}


@pytest.mark.slow
@pytest.mark.parametrize("case", ["padded", "static", "hidden states"])
def test_other_ways_to_generate_are_right(case, recording):
    model, prompt = endless(llama()), torch.randint(40, (2, 6))
    options = {"attention_mask": torch.ones_like(prompt), "max_new_tokens": 3, "do_sample": False} | {
        "padded": {"attention_mask": torch.ones_like(prompt).triu()},
        "static": {"cache_implementation": "static"},
        "hidden states": {"output_hidden_states": True},
    }[case]
    options |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(prompt, **options)
    with swap(model, kernels_for(find(model, prompt, run=model.generate, **options), recording)) as swapped:
        result = model.generate(prompt, **options)
    close(result.logits, expected.logits, 2e-2)
    close(result.hidden_states, expected.hidden_states, 2e-2)
    assert swapped.served["gated_float16_n48_k32_silu"] == 6 and "Dynamo" not in str(swapped)


@pytest.mark.slow
@torch.no_grad()
def test_the_most_specialised_attention_kernel_serves(recording):
    model, shapes = Attend(), {"_cross": (3, 7), "": (6, 6), "_decode": (1, 7)}
    found = find(model, run=lambda: [model(*views(*shape), **GROUPED) for shape in shapes.values()])
    kernels, name = kernels_for(found, recording), DECODE.removesuffix("_decode")
    for suffix, shape in [*shapes.items(), ("_decode", (1, 1))]:
        with swap(model, kernels) as swapped:
            close(model(*(inputs := views(*shape)), **GROUPED), SDPA(*inputs, **GROUPED))
        assert swapped.served == {name + suffix: 1}
    swapped = swap(model, {f"{name}_cross": kernels[f"{name}_cross"]})
    close(model(*(inputs := views(1, 9)), **GROUPED), SDPA(*inputs, **GROUPED))
    assert swapped.served.total() == 1


@pytest.mark.slow
@torch.no_grad()
def test_attention_reads_a_scale_that_changes_in_place(recording):
    model, inputs, scale = Attend(), views(1), torch.tensor(8**-0.5, dtype=torch.float64)
    swap(model, kernels_for(find(model, *inputs, **GROUPED), recording))
    for factor in (1, 1, 5):
        close(model(*inputs, **GROUPED, scale=scale.mul_(factor)), SDPA(*inputs, **GROUPED, scale=scale))


@pytest.mark.slow
@pytest.mark.parametrize("make", [mlp, gated])
@torch.no_grad()
def test_a_repeated_matmul_still_follows_its_input_and_parameters(make, recording, checks):
    plain = copy.deepcopy(model := make())
    swap(model, kernels_for(find(model, torch.ones(16).half()), recording))

    def check(x):
        for _ in range(2):
            checks.clear()
            close(model(x.normal_()), plain(x))

    for x in (torch.empty(2, 1, 16), torch.empty(16), torch.empty(1, 2, 16)):
        check(x.half())
        assert not checks
    check(torch.empty(3, 2, 16).half().transpose(0, 1))  # which reshape copies
    check(torch.empty(2, 32).half()[:, 16:])
    check(torch.empty(33).half()[1:].view(2, 16))
    check(x := torch.empty(2, 16).half())
    for name, size in [("weight", (24, 16)), ("bias", (24,))]:
        value = torch.nn.Parameter(torch.randn(size).half() / 4)
        for module in (model, plain):
            setattr(next(module.children()), name, value)
        check(x)


def test_a_repeated_call_still_refuses_gradients_and_minds_autocast(recording, checks):
    model, x = torch.nn.Linear(16, 24).half(), torch.randn(2, 16).half()
    swapped = swap(model, kernels_for(find(model, x), recording))
    with torch.no_grad():
        for _ in range(3):
            model(x)
        assert len(checks) == 1
        with torch.autocast("cpu", torch.bfloat16):
            assert model(x).dtype == torch.bfloat16
    with pytest.raises(ts.ArgumentError, match="has no gradient"):
        model(x)
    assert len(recording.launched) == swapped.served.total() == 3 and "autocast" in str(swapped)


def errors_in(printed):
    """For the prefill and for decoding: ours and PyTorch's root mean squares against float32."""
    ours, theirs = (re.findall(rf"{who} against float32 .* square (\S+)", printed) for who in ("tilesched", "PyTorch"))
    assert len(ours) == len(theirs) == 2 and printed.count(" 0 x PyTorch") == 2 and printed.count("ratio") == 5
    return zip(map(float, ours), map(float, theirs), strict=True)


def shrink(example, monkeypatch, width):
    sizes = dict.fromkeys(["vocab_size", "hidden_size", "intermediate_size"], width)
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "initializer_range": width**-0.5}
    monkeypatch.setattr(example, "LLAMA_8B", sizes | heads)
    monkeypatch.setattr(example, "ROUNDS", 2)


@pytest.mark.slow
def test_the_example_runs(example, recording, monkeypatch, tmp_path, capsys):
    shrink(example, monkeypatch, 32)
    monkeypatch.setattr(example, "DEVICE", "cpu")
    cuda = SimpleNamespace(is_available=lambda: True, synchronize=lambda: None)  # Dynamo must not believe this
    monkeypatch.setattr(example, "torch", SimpleNamespace(**vars(torch) | {"cuda": cuda}))
    monkeypatch.setattr(example, "tuned_kernels", lambda found, *_: kernels_for(found, recording))
    example.main(["--layers=1", "--tokens=8", "--steps=3", f"--folder={tmp_path}"])
    printed = capsys.readouterr().out
    assert all(0 < ours < 1.25 * theirs < 0.05 for ours, theirs in errors_in(printed))
    assert " 3 x attention_bfloat16_h4_kv2_d8_decode\n" in printed


@pytest.mark.gpu
def test_the_example_runs_on_the_gpu(example, monkeypatch, tmp_path, capsys):
    shrink(example, monkeypatch, 256)
    example.main(["--layers=2", "--tokens=256", "--steps=20", "--trials=0", f"--folder={tmp_path}"])
    printed = capsys.readouterr().out
    assert all(0 < ours < 1.25 * theirs for ours, theirs in errors_in(printed))
    assert " 40 x attention_bfloat16_h4_kv2_d64_decode\n" in printed


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
@torch.inference_mode()
def test_attention_to_a_growing_cache_is_right_on_the_gpu():
    def tensors(batch, keys):
        shapes = (32, 1), (8, keys), (8, keys)
        return [torch.randn(batch, *shape, 128, dtype=torch.bfloat16, device="cuda") for shape in shapes]

    model = Attend()
    swapped = swap(model, find(model, *tensors(1, 4096), **GROUPED).compile())
    sizes = [(batch, keys) for batch in (1, 3) for keys in (4096, 4097, 1, 2, 127, 128, 129, 9000) for _ in range(3)]
    for size in sizes:
        q = k = v = None
        torch.cuda.empty_cache()  # a new size is encoded at earlier addresses, which need not be mapped
        q, k, v = tensors(*size)
        exact = SDPA(4 * q.float(), k.float(), v.float(), **GROUPED)
        close(model(4 * q, k, v, **GROUPED).float(), exact, 2e-2)
    assert swapped.served.total() == len(sizes)
