"""`torch._grouped_mm`, with which `transformers` runs a mixture of experts."""

import pytest
import torch

from tests.backend.runners import Built, Emulated
from tests.backend.support import assert_agrees
from tests.support import by_rule


@pytest.mark.parametrize(
    ("runner", "device"),
    [pytest.param(Emulated, "cpu", marks=pytest.mark.slow), pytest.param(Built, "cuda", marks=pytest.mark.gpu)],
)
def test_both_passes_agree_with_a_loop_and_use_the_tensor_cores(runner, device):
    def grouped(x, weights):
        return torch._grouped_mm(x, weights.mT, ends).relu()

    def looped(x, weights):
        return torch.cat([rows @ weight.T for rows, weight in zip(x.split(sizes), weights, strict=True)]).relu()

    sizes, outcomes = [70, 0, 9, 81], []
    ends = torch.tensor(sizes, device=device).cumsum(0).int()
    inputs = [torch.randn(shape, dtype=torch.bfloat16, device=device) for shape in ((160, 64), (4, 128, 64))]
    for form in (torch.compile(grouped, backend=(backend := runner())), looped):
        result = form(*(own := [x.clone().requires_grad_() for x in inputs]))
        outcomes.append([x.contiguous() for x in (result, *torch.autograd.grad(result.square().sum(), own))])
    assert_agrees(*outcomes)
    schedules = [by_rule(launch.operator, target="sm_90a") for launch in backend.launches]
    assert sum(op.instruction == "wgmma" for s in schedules for op in s.program.operations.values()) == 3
    assert not backend.fallbacks
