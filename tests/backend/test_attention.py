"""Attention in every spelling becomes the fused kernels, in both passes."""

import math

import pytest
import torch
import torch.nn.attention.flex_attention as flex
from torch.nn.functional import dropout, scaled_dot_product_attention, softmax

import tilesched as ts
from tests.backend.runners import Built
from tests.backend.support import Declared, assert_agrees, checked, copies_of
from tilesched.autotune.backend.attention_op import ATTENTION
from tilesched.ir.program import For, descend
from tilesched.schedules import default_rule

LENGTH = 24


def qkv(length=LENGTH, heads=4, kv_heads=4, dtype=torch.float32, size=16):
    torch.manual_seed(0)
    shapes = [(2, length, count, size) for count in (heads, kv_heads, kv_heads)]
    return [torch.randn(shape, dtype=dtype).transpose(1, 2).requires_grad_() for shape in shapes]


def causal(q):
    positions = torch.arange(q.shape[-2], device=q.device)
    return positions[None, :] <= positions[:, None]


def schedules(backend):
    """Of the operators that have scores, with the default rule's first choices."""
    for launch in backend.launches:
        if any(len(op.axes) > 3 and op.combiner for op in launch.operator.program.operations.values()):
            default_rule(s := ts.Schedule(launch.operator, "h100"))
            yield s


def stores_scores(s, length):
    stored = [x for x in s.program.buffers if x.memory == "global" and x.name in s.program.operations]
    return any([extent.high for extent in x.shape].count(length) > 1 for x in stored)


def skips_blocks(s):
    return any(isinstance(node, For) and node.stop.variables for node, _ in descend(s.program.body))


SDPA = {
    "causal, grouped": (lambda q, k, v: scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True), 2),
    "a mask of positions": (lambda q, k, v: scaled_dot_product_attention(q, k, v, causal(q), scale=0.3), 4),
    "an additive mask": (
        lambda q, k, v: scaled_dot_product_attention(q, k, v, torch.where(causal(q), 0, -math.inf).to(q.dtype)),
        4,
    ),
    "repeated heads": (
        lambda q, k, v: scaled_dot_product_attention(
            q, *(x[:, :, None].expand(-1, -1, 2, -1, -1).flatten(1, 2) for x in (k, v)), causal(q)
        ),
        2,
    ),
}


def written(q, k, v):
    scores = (q @ k.transpose(-1, -2) / 4).masked_fill(~causal(q), -math.inf)
    return dropout(softmax(scores, dim=-1, dtype=torch.float32).to(q.dtype), 0.1, False) @ v


def by_einsum(q, k, v):
    scores = torch.where(causal(q), 0.25 * torch.einsum("bhid,bhjd->bhij", q, k), -math.inf)
    return torch.einsum("bhij,bhjd->bhid", scores.softmax(-1), v)


SPELLINGS = SDPA | {"matmuls": (written, 4), "einsum": (by_einsum, 4)}


@pytest.mark.first_case_quick
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_agrees_with_eager(name):
    function, kv_heads = SPELLINGS[name]
    assert not checked(function, qkv(kv_heads=kv_heads), tolerance=1e-4).fallbacks


class Planned(Declared):
    """It runs nothing, so sizes can be those of a model."""

    def executor(self, graph, switches):
        super().executor(graph, switches)


def planned(function, inputs):
    with torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
        torch.compile(function, backend=(backend := Planned()), fullgraph=True, dynamic=False)(*inputs)
    return list(schedules(backend))


@pytest.mark.slow
@pytest.mark.parametrize("trains", [True, False])
@pytest.mark.parametrize("name", SPELLINGS)
def test_a_spelling_stores_no_scores_and_skips_masked_blocks(name, trains):
    function, kv_heads = SPELLINGS[name]
    with torch.set_grad_enabled(trains):
        found = planned(function, qkv(640, kv_heads=kv_heads, dtype=torch.bfloat16, size=64))
    assert len(found) == 1 + trains
    assert all(skips_blocks(s) and not stores_scores(s, 640) for s in found)


@pytest.mark.slow
@pytest.mark.parametrize("trains", [True, False])
def test_scaling_the_queries_first_stores_no_scores(trains):
    with torch.set_grad_enabled(trains):
        found = planned(lambda q, k, v: (q / 8 @ k.mT).softmax(-1) @ v, qkv(640, dtype=torch.bfloat16, size=64))
    assert found and not any(stores_scores(s, 640) for s in found)


def test_masks_from_data_rows_without_keys_and_a_learned_bias():
    keep = torch.rand(2, 1, LENGTH, LENGTH) < 0.6
    keep[0, 0, 3] = False
    bias = torch.randn(1, 4, LENGTH, LENGTH, requires_grad=True)

    def attend(q, k, v, keep, bias):
        return scaled_dot_product_attention(q, k, v, keep), scaled_dot_product_attention(
            q[:, :, :5], q, q, bias[:, :, :5]
        )

    assert not checked(attend, [*qkv(), keep, bias], tolerance=1e-4).fallbacks


@pytest.mark.slow
@pytest.mark.parametrize("batch", [(), (3,), (2, 1, 3)])
def test_any_number_of_batch_dimensions(batch):
    inputs = [torch.randn(*batch, 9, 8, requires_grad=True) for _ in range(3)]
    assert not checked(scaled_dot_product_attention, [*inputs, torch.randn(9, 9)], tolerance=1e-4).fallbacks


@pytest.mark.slow
def test_written_attention_keeps_what_a_softmax_gives_a_row_without_keys():
    def attend(q, k, v, hidden, fill):
        return (q @ k.mT).masked_fill(hidden, fill).softmax(-1) @ v

    hidden = torch.zeros(LENGTH, LENGTH, dtype=torch.bool).index_fill(0, torch.tensor([2]), True)
    for fill in (-math.inf, -1e9):
        found = torch.compile(attend, backend=(backend := Declared()), dynamic=False)(*qkv(), hidden, fill)
        assert_agrees(found, attend(*qkv(), hidden, fill), 1e-4)
        assert any("attention" in x.operator.name for x in backend.launches)


@pytest.mark.slow
def test_weights_that_a_model_returns_stay_as_written():
    def attend(q, k, v):
        weights = (q @ k.mT).softmax(-1)
        return weights @ v, weights

    assert not any("attention" in x.operator.name for x in checked(attend, qkv(), tolerance=1e-4).launches)


@pytest.mark.slow
def test_attention_with_dropout_runs_in_pytorch_with_its_random_numbers():
    backend = checked(lambda q, k, v: scaled_dot_product_attention(q, k, v, dropout_p=0.5), qkv(), tolerance=1e-4)
    assert {x.reason for x in backend.fallbacks} == {"it draws random numbers"}


@pytest.mark.slow
def test_multihead_attention_and_autocast():
    layer = torch.nn.MultiheadAttention(32, 2, batch_first=True)

    def attend(x):
        with torch.autocast("cpu", torch.bfloat16):
            return layer(x, x, x, need_weights=False)[0]

    backend = checked(attend, [torch.randn(2, LENGTH, 32, requires_grad=True)], tolerance=0.05)
    (operator,) = (x.operator for x in backend.programs[0].launches if "attention" in x.operator.name.split("_")[0])
    assert {x.dtype for x in operator.signature.inputs} == {"bfloat16"}


def test_the_operator_in_pytorch_agrees_with_eager():
    """It stands in where a kernel does not compile."""
    inputs, outcomes = [*qkv(kv_heads=2), torch.randn(LENGTH, LENGTH, requires_grad=True)], []
    for attend in (
        lambda q, k, v, bias: ATTENTION(q, k, v, bias, None, -math.inf, False, 0.25, (0, 1, 2, 3))[0],
        lambda q, k, v, bias: scaled_dot_product_attention(q, k, v, bias, enable_gqa=True),
    ):
        result = attend(*(own := copies_of(inputs)))
        outcomes.append([x.contiguous() for x in (result, *torch.autograd.grad(result.sin().sum(), own))])
    assert_agrees(*outcomes, 1e-4)


@pytest.fixture
def flex_on_the_cpu(monkeypatch):
    """PyTorch refuses the backward pass there, since Inductor has none."""
    monkeypatch.setattr(flex, "_validate_device", lambda *_: None)


def dense_flex(q, k, v, score, keep):
    ranges = (torch.arange(n, device=q.device) for n in (*q.shape[:3], k.shape[2]))
    b, h, i, j = (x.view([-1] + [1] * (3 - d)) for d, x in enumerate(ranges))
    k, v = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (k, v))
    logits = score(q @ k.mT / math.sqrt(q.shape[3]), b, h, i, j).where(keep(b, h, i, j), -math.inf)
    return logits.softmax(-1) @ v, logits.logsumexp(-1)


@pytest.mark.slow
@pytest.mark.parametrize("uses_lse", [False, True])
def test_flex_attention_with_captured_tensors(flex_on_the_cpu, uses_lse):
    documents, slopes = torch.arange(LENGTH) // 10, torch.rand(4, requires_grad=True)

    def score(x, b, h, i, j):
        return 5 * torch.tanh(x / 5) + slopes[h] * (j - i)

    def keep(b, h, i, j):
        return (j <= i) & (documents[i] == documents[j])

    def attend(q, k, v):
        return flex.flex_attention(q, k, v, score, blocks, enable_gqa=True, return_lse=True)

    blocks, outcomes = flex.create_block_mask(keep, None, None, LENGTH, LENGTH, "cpu", 8), []
    compiled = torch.compile(attend, backend=(backend := Declared()), fullgraph=True, dynamic=False)
    for form in (compiled, lambda *x: dense_flex(*x, score, keep)):
        results = form(*(inputs := qkv(kv_heads=2)))
        loss = sum(x.sin().sum() for x in results[: 1 + uses_lse])
        outcomes.append([x.contiguous() for x in (*results, *torch.autograd.grad(loss, [*inputs, slopes]))])
    assert_agrees(*outcomes, 1e-4)
    assert not backend.fallbacks


def test_flex_attention_attends_only_to_the_listed_blocks():
    counts, listed = torch.tensor([[[1, 2, 1]]]).int(), torch.tensor([[[[0, 0, 0], [2, 0, 1], [1, 2, 0]]]]).int()
    blocks = flex.BlockMask.from_kv_blocks(counts, listed, BLOCK_SIZE=8)
    keep = torch.tensor([[1, 0, 0], [1, 0, 1], [0, 1, 0]]).bool()
    with torch.no_grad():
        inputs = [x.detach() for x in qkv()]
        found = torch.compile(flex.flex_attention, backend=Declared(), dynamic=False)(*inputs, block_mask=blocks)
        expected = dense_flex(*inputs, lambda x, *_: x, lambda b, h, i, j: keep[i // 8, j // 8])[0]
    assert_agrees(found.contiguous(), expected, 1e-4)


@pytest.mark.slow
def test_flex_attention_stores_no_scores_and_skips_masked_blocks(flex_on_the_cpu):
    blocks = flex.create_block_mask(lambda b, h, i, j: (j <= i) & (i - j < 200), None, None, 640, 640, "cpu")
    inputs = qkv(640, dtype=torch.bfloat16, size=64)
    found = planned(lambda q, k, v: flex.flex_attention(q, k, v, lambda x, *_: x.tanh(), blocks), inputs)
    found = [s for s in found if "tma load" in {op.instruction for op in s.program.operations.values()}]
    assert len(found) == 2 and all(skips_blocks(s) and not stores_scores(s, 640) for s in found)


def on_the_gpu(function, reference, inputs):
    """The errors against `reference` in float32 are at most 1.5 times its own in bfloat16, in both passes."""
    built, outcomes = Built(), []
    compiled = torch.compile(function, backend=built, fullgraph=True, dynamic=False)
    for form, dtype in ((reference, torch.float32), (reference, torch.bfloat16), (compiled, torch.bfloat16)):
        result = form(*(own := [x.detach().to("cuda", dtype).requires_grad_() for x in inputs]))
        outcomes.append([result, *torch.autograd.grad(result.float().sin().sum(), own)])
    for exact, eager, ours in zip(*outcomes, strict=True):
        assert (ours - exact).norm() <= 1.5 * (eager - exact).norm()
    assert not built.fallbacks


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal, grouped", "matmuls"])
def test_a_spelling_on_the_gpu(name):
    function, kv_heads = SPELLINGS[name]
    on_the_gpu(function, function, qkv(640, kv_heads=kv_heads, dtype=torch.bfloat16, size=64))


@pytest.mark.gpu
def test_flex_attention_on_the_gpu():
    documents = torch.arange(640, device="cuda") // 250

    def score(x, *_):
        return 5 * torch.tanh(x / 5)

    def keep(b, h, i, j):
        return (j <= i) & (documents[i] == documents[j])

    blocks = flex.create_block_mask(keep, None, None, 640, 640, "cuda")
    inputs = qkv(640, dtype=torch.bfloat16, size=64)
    on_the_gpu(lambda *x: flex.flex_attention(*x, score, blocks), lambda *x: dense_flex(*x, score, keep)[0], inputs)


@pytest.mark.slow
def test_a_prompt_stores_only_its_own_rows_of_each_cache():
    def layers(first, second, positions, x, weight):
        for cache in (first, second):
            cache.index_copy_(2, positions, x @ weight)
            x = scaled_dot_product_attention(x, cache, cache)
        return x

    inputs = *torch.randn(2, 1, 2, 64, 16), torch.arange(3, 9), torch.randn(1, 2, 6, 16), torch.randn(16, 16)
    updating = [x for x in checked(layers, [x.clone() for x in inputs], tolerance=1e-4).launches if x.updated]
    for launch in updating:
        default_rule(s := ts.Schedule(launch.operator, "h100"))
        assert s.program.operations[s.program.signature.updates[0][0]].store
    assert len(updating) == 2
