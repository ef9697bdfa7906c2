"""Graphs that change their inputs, and results that share memory."""

import copy

import pytest
import torch

from tests.backend.runners import Emulated
from tests.backend.support import Declared, assert_agrees, checked
from tilesched.autotune.backend.program import CopyBack


def in_place(backend):
    return sum(len(launch.updated) for launch in backend.launches)


def copied_back(backend):
    return sum(isinstance(step, CopyBack) for program in backend.programs for step in program.steps)


def test_an_input_is_updated_in_place_even_if_its_old_value_is_read_or_returned():
    def step(x, transposed, y):
        old, total = x.clone(), x.sum()
        x.exp_()
        transposed.mul_(y)
        return old, total, x, x * 2

    backend = checked(step, (torch.randn(4, 6), torch.randn(6, 4).t(), torch.randn(6)))
    assert (in_place(backend), copied_back(backend), backend.fallbacks) == (2, 0, [])


def test_an_input_whose_old_value_is_needed_after_its_new_one_is_copied_back():
    def step(x, w):
        old = x.clone()
        x.sin_()
        return x @ w + old

    assert copied_back(checked(step, (torch.randn(4, 4), torch.randn(4, 4)))) == 1


def test_kernels_may_read_any_element_of_what_they_overwrite():
    def step(a, b, c, d, e):
        a.copy_(a.t().clone())
        b.copy_(b.flip(0) + b.roll(1, 1))
        c.sub_(c.mean(0))
        old = d.clone()
        d.copy_(e)
        e.copy_(old)

    checked(step, [torch.randn(40, 40) for _ in range(5)], backend=Emulated())


def test_views_of_inputs_are_mutated():
    def step(x, cache, position, gapped, offset):
        x[1].zero_()
        x.t()[::2].mul_(3)
        x.diagonal().add_(1)
        cache.index_copy_(1, position, x[:2, None])
        gapped[1:].neg_()
        offset.view(-1)[3:].add_(gapped.sum())
        return x[2:], cache.sum(1), offset.as_strided((2, 2), (1, 3), 7) + 1

    gapped, offset = torch.randn(4, 8)[:, ::2], torch.randn(4, 5)[1:]
    checked(step, (torch.randn(4, 5), torch.randn(2, 7, 5), torch.tensor([3]), gapped, offset))


def test_inputs_that_overlap_are_mutated():
    def step(a, b):
        a.mul_(2)
        return a + b

    x = torch.randn(9)
    checked(step, (x[:6], x[3:]), (x, x))


def test_an_update_after_pytorch_has_read_the_input():
    def step(x, y):
        order = x.sort().values
        x.copy_(y.sort().values)
        y.add_(order)
        return x + y

    checked(step, (torch.randn(8), torch.randn(8)))


def test_batch_norm_updates_its_statistics_in_training():
    model = torch.nn.Sequential(torch.nn.Conv2d(2, 4, 3, bias=False), torch.nn.BatchNorm2d(4), torch.nn.ReLU(True))
    eager, x = copy.deepcopy(model), torch.randn(3, 2, 6, 6)
    compiled = torch.compile(model, backend=(backend := Declared()), fullgraph=True)
    for form in (compiled, eager, compiled, eager):
        form(x).square().sum().backward()
    assert_agrees(model.state_dict(), eager.state_dict())
    assert_agrees(*([x.grad for x in own.parameters()] for own in (model, eager)), 1e-3)
    assert backend.fallbacks == [] and in_place(backend) == 3


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    ("kind", "options"),
    [(torch.optim.Adam, {}), (torch.optim.AdamW, {"amsgrad": True}), (torch.optim.SGD, {"momentum": 0.9})],
)
def test_an_optimizer_steps_in_place(kind, options):
    parameters = [torch.nn.Parameter(torch.randn(shape)) for shape in ((3, 4), (5,))]
    eager, backend = copy.deepcopy(parameters), Declared()
    optimizers = [kind(own, lr=0.1, foreach=True, **options) for own in (parameters, eager)]

    def step(optimizer, own):
        torch.nn.utils.clip_grad_norm_(own, 1.0, foreach=True)
        optimizer.step()

    compiled = torch.compile(step, backend=backend)
    for _ in range(3):
        for a, b in zip(parameters, eager, strict=True):
            a.grad = torch.randn_like(a)
            b.grad = a.grad.clone()
        compiled(optimizers[0], parameters)
        step(optimizers[1], eager)
    assert_agrees(parameters, eager)
    assert backend.fallbacks == [] and in_place(backend) >= 4 and not copied_back(backend)


def test_results_share_memory_as_in_eager_pytorch():
    def function(x):
        y = x.sin()
        return x, x.t(), x.clone(), x + 0, y, y, y[1], y.clone(), x.sin(), y.detach(), torch.ones(2), torch.ones(2)

    checked(function, [torch.randn(3, 4)], [torch.randn(3, 4, requires_grad=True)])


def test_strided_views_and_inputs_with_gaps_or_overlaps():
    def function(x, gapped, expanded, windows):
        y = (x.t() * 2).as_strided((3, 3), (2, 1), 1)
        z = x * 3
        z[:, 1:3].mul_(expanded[:, :2])
        return (
            y + 1,
            y,
            z,
            gapped.cos(),
            gapped @ expanded,
            expanded + 1,
            windows.sum(0),
            gapped.slice_scatter(z[:1, :3], 0, 2),
        )

    def inputs():
        return (
            torch.randn(3, 4),
            torch.randn(4, 9)[1:, ::3],
            torch.randn(4).expand(3, 4),
            torch.randn(9).unfold(0, 4, 2),
        )

    checked(function, inputs(), [x.requires_grad_() for x in inputs()])
