"""Sizes and numbers that are known only at each call."""

import pytest
import torch
import torch.nn.functional as F

from tests.backend.runners import Emulated, Scheduled
from tests.backend.support import Declared, assert_agrees, checked


def test_symbolic_reshapes_and_slices_compile_once_for_both_passes():
    def function(x, w):
        batch, length, width = x.shape
        heads = (x @ w).view(batch, length, 2, -1).transpose(1, 2).softmax(2)
        merged = heads.transpose(1, 2).reshape(batch * length, width)
        shifted = F.pad(x[:, 1:] - x[:, :-1], (0, 0, 1, 0))
        return merged / length, shifted.flatten(1), x[:, -1], x[:, ::2].cumsum(1), x.var(1), length * 2

    calls = [(torch.randn(b, n, 6, requires_grad=True), torch.randn(6, 6)) for b, n in ((3, 5), (2, 9), (4, 8))]
    backend = checked(function, *calls, dynamic=True)
    assert len(backend.programs) == 2 and backend.fallbacks == []


def test_a_cache_grows_by_concatenation():
    def step(cache, new):
        cache = torch.cat([cache, new], 2)
        mask = torch.arange(cache.shape[2]) >= cache.shape[2] - 4
        return cache, F.scaled_dot_product_attention(new, cache, cache, mask[None])

    compiled = torch.compile(step, backend=(backend := Declared()), fullgraph=True)
    cache = torch.randn(1, 2, 3, 8)
    torch._dynamo.mark_dynamic(cache, 2)
    for _ in range(4):
        found = compiled(cache, new := torch.randn(1, 2, 1, 8))
        assert_agrees(found, step(cache, new))
        cache = found[0]
    assert len(backend.programs) == 1 and backend.fallbacks == []


def test_numbers_become_arguments_of_kernels():
    def function(x, scale, n):
        ramp = torch.arange(n, n + x.shape[0]) * x.shape[0] ** -0.5
        return x * scale + ramp, x[n:] + n, x.clamp(max=scale / 2) > 0.1, torch.full((n, 2), n % 3)

    calls = [(torch.randn(size), scale, n) for size, scale, n in ((7, 0.3, 2), (9, 1.7, 4))]
    assert checked(function, *calls, dynamic=True, backend=Emulated()).fallbacks == []


def test_a_number_that_may_be_negative_gives_a_size():
    """As `logits_to_keep` does in transformers."""
    calls = [(torch.randn(2, n, 4), torch.randn(4, 3), skip) for n, skip in ((5, 0), (7, -2))]
    assert checked(lambda x, w, skip: x[:, -skip:] @ w, *calls, dynamic=True).fallbacks == []


def test_a_symbolic_extent_of_one_broadcasts():
    calls = [(torch.randn(n, 4), torch.randn(5, 4)) for n in (3, 2, 10)]
    checked(lambda x, y: x[: x.shape[0] // 2] + y, *calls, dynamic=True)


def test_images_of_any_size():
    model = torch.nn.Sequential(
        torch.nn.Conv2d(2, 4, 3, 2, 1),
        torch.nn.MaxPool2d(3, 2, 1),
        torch.nn.Upsample(scale_factor=2),
        torch.nn.AvgPool2d(2),
    )
    calls = [[torch.randn(n, 2, h, w, requires_grad=True)] for n, h, w in ((3, 11, 14), (4, 16, 13))]
    assert checked(model, *calls, dynamic=True).fallbacks == []


@pytest.fixture
def _unbacked():
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True, capture_scalar_outputs=True):
        yield


@pytest.mark.usefixtures("_unbacked")
def test_sizes_that_depend_on_data():
    def expert(x, w, keep):
        (rows,) = (keep > 0).nonzero(as_tuple=True)
        y = (x[rows] @ w).relu()
        return torch.zeros_like(x).index_add(0, rows, y), y.t() * 2, x[keep > 0].sum(0), torch.cat([y, x]).amax(0)

    masks = [1, 0, 1, 1, 0], [0, 0, 0, 1, 0], [0] * 5
    calls = [(torch.randn(5, 4, requires_grad=True), torch.randn(4, 4), torch.tensor(mask)) for mask in masks]
    backend = checked(expert, *calls, backend=Scheduled())
    assert len(backend.programs) == 2 and "aten.nonzero.default" in {x.target for x in backend.fallbacks}


@pytest.mark.usefixtures("_unbacked")
def test_numbers_that_depend_on_data():
    def function(x, count):
        n, shift, scale = count.sum().item(), (count[0] - 3).item(), x.max().item()
        torch._check(n >= 0)
        torch._check(n <= x.shape[0])
        return x[:n].sin() * scale + shift, torch.ones(n + 1, 2).cumsum(0), n

    calls = [(torch.randn(6), torch.tensor(count)) for count in ([1, 2], [5, 1], [0, 0])]
    backend = checked(function, *calls)
    with pytest.raises(RuntimeError, match="Runtime assertion failed"):
        torch.compile(function, backend=backend, fullgraph=True, dynamic=False)(torch.randn(6), torch.tensor([4, 4]))
