"""`scaled_dot_product_attention` as one operator in each pass, whatever its mask and whichever the device."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import reduce
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_OPERANDS = "Tensor q, Tensor k, Tensor v, Tensor? bias, Tensor? keep, float fill, bool causal, float scale"

_LIBRARY = torch.library.Library("tilesched", "FRAGMENT")
_LIBRARY.define(f"attention({_OPERANDS}, int[] order) -> (Tensor, Tensor, Tensor)")
_LIBRARY.define(
    f"attention_backward(Tensor seed, Tensor result, Tensor lse, Tensor factor, {_OPERANDS}, bool[] wanted) -> Tensor[]"
)
_LIBRARY.define(
    "written_attention(Tensor q, Tensor k, Tensor v, Tensor[] biases, Tensor[] masks, bool[] keeps, float fill, "
    "float scale, bool is_transposed, ScalarType dtype) -> Tensor"
)
WRITTEN_ATTENTION = torch.ops.tilesched.written_attention.default
ATTENTION, ATTENTION_BACKWARD = torch.ops.tilesched.attention.default, torch.ops.tilesched.attention_backward.default
"""A score is scaled, gets `bias` added, and is `fill` where `keep` is false. The result lies in memory in `order`."""


def _laid_out(like: Any, shape: Sequence[Any], order: Sequence[int]) -> Any:
    return like.new_empty([shape[d] for d in order]).permute([list(order).index(d) for d in range(len(order))])


def _empty_results(q: Any, k: Any, v: Any, *options: Any) -> tuple[Any, Any, Any]:
    rows = (q.new_empty(q.shape[:3], dtype=torch.promote_types(q.dtype, torch.float32)) for _ in range(2))
    return _laid_out(q, (*q.shape[:3], v.shape[3]), options[-1]), next(rows), next(rows)


def _empty_gradients(*arguments: Any) -> list[Any]:
    pairs = zip(arguments[4:7], arguments[-1], strict=False)
    found = [_laid_out(x, x.shape, (0, 2, 1, 3)) if is_wanted else x.new_empty(0) for x, is_wanted in pairs]
    return [*found, arguments[7].new_empty(arguments[7].shape) if arguments[-1][3] else arguments[4].new_empty(0)]


def _weights(q: Any, k: Any, v: Any, bias: Any, keep: Any, fill: float, causal: bool, scale: float) -> tuple[Any, ...]:
    """The softmax weights, their rows' log-sum-exp and where scores count, with Q, K and V widened, head for head."""
    wide = torch.promote_types(q.dtype, torch.float32)
    q, k, v = (x.to(wide).repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (q, k, v))
    logits = q @ k.mT * scale + (0 if bias is None else bias)
    logits = logits if keep is None else logits.where(keep, fill)
    if causal:
        logits = logits.where(torch.ones_like(logits[0, 0], dtype=torch.bool).tril(), -math.inf)
    return torch._safe_softmax(logits, -1), logits, q, k, v


def _in_pytorch(*arguments: Any) -> tuple[Any, Any, Any]:
    (weights, logits, _, _, v), (result, lse, factor) = _weights(*arguments[:-1]), _empty_results(*arguments)
    lse.copy_(logits.logsumexp(-1)).masked_fill_(lse == -math.inf, math.inf)
    factor.copy_((logits - lse[..., None]).exp().sum(-1).reciprocal()).masked_fill_(lse == math.inf, 1)
    return result.copy_(weights @ v), lse, factor


def _backward_in_pytorch(*arguments: Any) -> list[Any]:
    (weights, _, q, k, v), (keep, scale) = _weights(*arguments[4:-1]), (arguments[8], arguments[11])
    seed, results = arguments[0].to(weights.dtype), _empty_gradients(*arguments)
    slopes = weights * (seed @ v.mT - (seed * arguments[1]).sum(-1, keepdim=True))
    slopes = slopes if keep is None else slopes.where(keep, 0)
    found = [slopes @ k * scale, slopes.mT @ q * scale, weights.mT @ seed, slopes]
    for n, (result, gradient) in enumerate(zip(results, found, strict=True)):
        if arguments[-1][n]:
            gradient = gradient.unflatten(1, (result.shape[1], -1)).sum(2) if n < 3 else gradient
            result.copy_(gradient.sum_to_size(result.shape))
    return results


def _save(ctx: Any, inputs: Sequence[Any], output: Sequence[Any]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.mark_non_differentiable(*output[1:])
    ctx.options = inputs[5:8]


def _differentiate(ctx: Any, seed: Any, *_: Any) -> tuple[Any, ...]:
    wanted = list(ctx.needs_input_grad[:4])
    found = ATTENTION_BACKWARD(seed, *ctx.saved_tensors, *ctx.options, wanted)
    return *(x if is_wanted else None for x, is_wanted in zip(found, wanted, strict=True)), *[None] * 5


_LIBRARY.impl("attention", _in_pytorch, "CompositeExplicitAutograd")
_LIBRARY.impl("attention_backward", _backward_in_pytorch, "CompositeExplicitAutograd")
torch.library.register_fake(ATTENTION, _empty_results, lib=_LIBRARY)
torch.library.register_fake(ATTENTION_BACKWARD, _empty_gradients, lib=_LIBRARY)
torch.library.register_autograd(ATTENTION, _differentiate, setup_context=_save, lib=_LIBRARY)


def _attention(q: Any, k: Any, v: Any, bias: Any, keep: Any, *options: Any, order: Sequence[int]) -> tuple[Any, Any]:
    """The result and the log-sum-exp, for any batch dimensions, which broadcast. K and V may have fewer heads."""
    is_regular = q.dim() == k.dim() == v.dim() == 4 and q.shape[0] == k.shape[0] == v.shape[0]
    if is_regular and q.shape[1] >= k.shape[1] == v.shape[1]:
        return ATTENTION(q, k, v, bias, keep, *options, order)[:2]  # type: ignore[no-any-return]

    def repeated(x: Any) -> Any:
        is_grouped = min(q.dim(), x.dim()) > 2 and 1 < x.shape[-3] < q.shape[-3]
        return x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) if is_grouped else x

    def folded(x: Any) -> Any:
        matrix = (1, 1, *x.shape)[-2:]
        return x.expand(*batch, *matrix).reshape(-1, *batch[-1:] or (1,), *matrix)

    k, v = repeated(k), repeated(v)
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    result, lse, _ = ATTENTION(*(None if x is None else folded(x) for x in (q, k, v, bias, keep)), *options, range(4))
    return result.view(*batch, *result.shape[2:]), lse.view(*batch, lse.shape[2])


def _written(q: Any, k: Any, v: Any, biases: Sequence[Any], masks: Sequence[Any], *options: Any) -> Any:
    """A row without keys is NaN here, as in a softmax."""
    keeps, fill, scale, is_transposed, dtype = options
    kept = [mask if keep else ~mask for mask, keep in zip(masks, keeps, strict=True)]
    bias, keep = sum(biases[1:], biases[0]) if biases else None, reduce(torch.logical_and, kept) if kept else None
    q, k, v = (x.to(dtype) for x in (q, k.mT if is_transposed else k, v))
    result, lse = _attention(q, k, v, bias, keep, fill, False, scale, order=(0, 2, 1, 3))
    return result.masked_fill(lse[..., None] == math.inf, math.nan).contiguous()


_LIBRARY.impl("written_attention", _written, "CompositeImplicitAutograd")


def _eager_order(arguments: Sequence[Any], keywords: dict[str, Any]) -> list[int]:
    """The memory order of PyTorch's own result, on which a model's later views may rely."""

    def like(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return x
        shape, strides = (
            [int(getattr(getattr(n, "node", None), "hint", n) or 0) for n in own] for own in (x.shape, x.stride())
        )
        return torch.empty_strided(shape, strides, dtype=x.dtype, device=x.device).requires_grad_(x.requires_grad)

    with disable_proxy_modes_tracing(), torch.utils._python_dispatch._disable_current_modes(), FakeTensorMode():
        result = _SDPA._op_dk(_COMPOSITE, *map(like, arguments), **keywords)
    return sorted(range(result.dim()), key=lambda d: -result.stride(d))


def _sdpa(*arguments: Any, **keywords: Any) -> Any:
    defaults: tuple[Any, ...] = None, 0.0, False
    q, k, v, mask, dropout, causal = arguments + defaults[len(arguments) - 3 :]
    scale = keywords.get("scale")
    if dropout or not all(type(n) is not int or n for x in (q, k, v) for n in x.shape) or q.is_nested:
        return _SDPA._op_dk(_COMPOSITE, *arguments, **keywords)
    bias, keep = (None, mask) if mask is not None and mask.dtype == torch.bool else (mask, None)
    scale = 1 / math.sqrt(int(q.shape[-1])) if scale is None else float(scale)
    return _attention(q, k, v, bias, keep, -math.inf, causal, scale, order=_eager_order(arguments, keywords))[0]


@contextmanager
def keeping_attention_whole() -> Iterator[None]:
    """While a graph is traced, `scaled_dot_product_attention` decomposes to this operator. Eager calls never do."""
    before = dict(_SDPA.py_kernels)
    _SDPA.py_kernels[_COMPOSITE] = _sdpa
    _SDPA._dispatch_cache.clear()
    try:
        yield
    finally:
        _SDPA.py_kernels.clear()
        _SDPA.py_kernels.update(before)
        _SDPA._dispatch_cache.clear()
