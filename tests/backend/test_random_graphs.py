"""Random chains of views, mutations and arithmetic, since an OpInfo has one operator at a time."""

import random
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from tests.backend.comparing import Call, assert_same, compiled, run
from tests.backend.runners import Scheduled
from tests.backend.support import Declared


def _like(y, x):
    """The first elements of `y`, repeated as needed, in the shape of `x`."""
    return y.flatten().repeat(-(-int(x.numel()) // int(y.numel())))[: x.numel()].view(x.shape)


def _positions(y, count, extent):
    return _like(y.detach().nan_to_num(0, 0, 0), y.new_empty(count)).long() % extent


VIEWS = [
    lambda x, y, d: x.transpose(d, -1),
    lambda x, y, d: x.movedim(0, d),
    lambda x, y, d: x.narrow(d, x.shape[d] // 2, x.shape[d] - x.shape[d] // 2),
    lambda x, y, d: x.transpose(0, d)[::2],
    lambda x, y, d: x.select(d, -1) if x.dim() > 1 else x[None],
    lambda x, y, d: x.unflatten(d, (2, -1)) if x.shape[d] % 2 == 0 else x.unsqueeze(d),
    lambda x, y, d: x.chunk(2, d)[-1],
    lambda x, y, d: x.diagonal(0, 0, -1) if x.dim() > 1 else x,
]
FUNCTIONS = [
    lambda x, y, d: x.flatten(d),
    lambda x, y, d: x.reshape(x.shape[::-1]),
    lambda x, y, d: x.unsqueeze(d).expand(*x.shape[:d], 2, *x.shape[d:]).flatten(d, d + 1),
    lambda x, y, d: x.flip(d),
    lambda x, y, d: x.roll(1, d),
    lambda x, y, d: x + _like(y, x),
    lambda x, y, d: x * y.amax().clamp(-2, 2),
    lambda x, y, d: x - x.sum(d, keepdim=True),
    lambda x, y, d: x.amin(d, keepdim=True),
    lambda x, y, d: x.cumsum(d),
    lambda x, y, d: x.masked_fill(_like(y, x) > 0, 1).relu(),
    lambda x, y, d: torch.cat([x, x.narrow(d, 0, 1) * 2], d),
    lambda x, y, d: F.pad(x, (1, 2)),
    lambda x, y, d: x.clamp(-4, 4) @ _like(y, y.new_empty(x.shape[-1], 4)).clamp(-2, 2),
    lambda x, y, d: x.clamp(-3, 3)[None] @ x.clamp(-3, 3)[None].mT,
    lambda x, y, d: F.conv1d(x.reshape(1, x.shape[0], -1), x.new_ones(2, int(x.shape[0]), 2), padding=1),
    lambda x, y, d: x.index_select(d, _positions(y, 3, x.shape[d])),
    lambda x, y, d: x.index_add(d, _positions(y, x.shape[d], x.shape[d]), x),
    lambda x, y, d: x.sort(stable=True, dim=d).values,
    lambda x, y, d: x.clamp(-99, 99).bfloat16().float(),
    lambda x, y, d: x.clone(),
]
MUTATIONS = [
    lambda x, y, d: x.add_(_like(y, x)),
    lambda x, y, d: x.copy_(x.flip(d)),
    lambda x, y, d: x.fill_(2),
    lambda x, y, d: x.index_fill_(d, _positions(y, 1, x.shape[d]), 3),
]


def chain(seed, mutates):
    def function(*tensors):
        rng, found = random.Random(seed), list(tensors)
        for _ in range(10):
            step = rng.choice(rng.choice([VIEWS, FUNCTIONS, FUNCTIONS, MUTATIONS if mutates else FUNCTIONS]))
            x, y = rng.choice(found[-3:] if rng.random() < 0.7 else found), rng.choice(found)
            found.append(step(x, y, rng.randrange(x.dim())))
        return [x.contiguous() + 0 for x in (found[-1], *rng.sample(found, 2))]

    return function


def check(seed, backend, is_dynamic=False):
    """Small integers keep all arithmetic exact. Odd seeds mutate, and even ones have gradients."""
    torch.manual_seed(seed)
    a, b, c = (torch.randint(-3, 4, shape).float() for shape in ((4, 6), (2, 5, 3), (7, 8)))
    first, *others = (x.requires_grad_(seed % 2 == 0) for x in (a, b.transpose(0, 2), c[1:, ::2]))
    call = Call(chain(seed, mutates=seed % 2), SimpleNamespace(input=first, args=others, kwargs={}))
    found = run(compiled(call, backend, is_dynamic), call.tensors)
    assert_same(found, run(call, call.tensors), None)


@pytest.mark.parametrize("seed", range(6))
def test_declarations_agree_with_eager_pytorch(seed):
    check(seed, Declared())


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(6, 18))
def test_schedules_agree_with_eager_pytorch(seed):
    check(seed, Scheduled(), is_dynamic=seed % 3 == 0)
