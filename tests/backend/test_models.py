"""Whole models of `transformers`, at tiny sizes."""

import pytest
import torch

from tests.backend.models import MODELS, errors, heavy, load, narrowed
from tests.backend.runners import Built, Emulated
from tests.backend.support import Declared
from tilesched.torch import backend, explain


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_agrees_with_eager(name):
    model, inputs = load(name)
    ours, eager = errors(model, inputs, backend=backend, options={"interpret": True, "target": "h100"})
    assert ours <= 1.5 * eager
    report = explain(model, **narrowed(model, inputs)[1], target="h100")
    assert report.kernels and not heavy(report.fallbacks)


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_a_padded_batch_agrees_with_eager_on_the_gpu(name):
    model, inputs = load(name)
    ours, eager = errors(model.cuda(), {key: x.cuda() for key, x in inputs.items()}, backend=(built := Built()))
    assert ours <= 1.5 * eager and not heavy(built.fallbacks)


@pytest.mark.slow
def test_the_gradients_of_channels_first_convolutions_compile():
    model, inputs = narrowed(*load("resnet"))
    assert not heavy(explain(model, **inputs, target="h100", backward=True).fallbacks)


def gradients(model, inputs, forward):
    model.zero_grad()
    forward(**inputs).logits[0].float().sin().sum().backward()
    return torch.cat([x.grad.flatten().float() for x in model.parameters() if x.grad is not None])


@pytest.mark.parametrize(
    ("name", "runner", "device"),
    [
        ("smollm2", Declared, "cpu"),
        pytest.param("resnet", Emulated, "cpu", marks=pytest.mark.slow),
        *(pytest.param(name, Built, "cuda", marks=pytest.mark.gpu) for name in ("smollm2", "resnet", "t5")),
    ],
)
def test_gradients_agree_with_eager(name, runner, device):
    model, inputs = load(name)
    model, inputs = model.to(device), {key: x.to(device) for key, x in inputs.items()}
    exact = gradients(model, inputs, model)
    model, inputs = narrowed(model, inputs)
    compiled = torch.compile(model, backend=(runner := runner()), dynamic=False)
    ours, eager = ((gradients(model, inputs, form) - exact).norm() for form in (compiled, model))
    assert ours <= 1.5 * eager and not heavy(runner.fallbacks)


@pytest.mark.parametrize("cache", ["static", "dynamic"])
@pytest.mark.parametrize(
    ("compiling", "device"),
    [
        pytest.param(lambda: {"backend": Declared()}, "cpu", marks=pytest.mark.slow),
        pytest.param(lambda: {"backend": backend, "mode": "reduce-overhead"}, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_generating_gives_the_same_logits(compiling, device, cache):
    model, inputs = load("smollm2")
    model, inputs = model.to(device), {key: x.to(device) for key, x in inputs.items()}
    options = {"min_new_tokens": 6, "max_new_tokens": 6, "do_sample": False, "disable_compile": True}
    options |= {"cache_implementation": cache, "output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**inputs, **options)
    model.forward = torch.compile(model.forward, **compiling())
    found = model.generate(**inputs, **options)
    torch.testing.assert_close(torch.stack(found.logits), torch.stack(expected.logits), rtol=1e-3, atol=1e-4)
