"""OpInfos for the table's entries that none of PyTorch's own reaches in the dtypes that are run."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask
from torch.testing import make_tensor
from torch.testing._internal.common_dtype import _dispatch_dtypes
from torch.testing._internal.opinfo.core import OpInfo, SampleInput

aten, prims = torch.ops.aten, torch.ops.prims
_FLOATS = (torch.float32, torch.bfloat16)


def _opinfo(name, function, *shapes, dtypes=_FLOATS, has_gradient=False, **bounds):
    def samples(_, device, dtype, requires_grad, **__):
        make = partial(make_tensor, device=device, dtype=dtype, requires_grad=requires_grad, **bounds)
        yield SampleInput(*map(make, shapes))

    own = {"dtypes": _dispatch_dtypes(dtypes), "supports_autograd": has_gradient}
    return OpInfo(f"more.{name}", op=function, sample_inputs_func=samples, **own)


def _with_numbers(x):
    shifted = x << 2, x >> 1, torch.bitwise_left_shift(x, 3), torch.bitwise_right_shift(x, 2)
    divided = aten.div.Scalar_mode(x, -4, rounding_mode="trunc"), torch.remainder(-7, x | 1)
    return *shifted, *divided, x | 5, x ^ -3, x & 6, x.copysign(-1.0)


def _primitives(x):
    ramp = prims.iota(5, start=3, step=-2, dtype=torch.int32, device=x.device, requires_grad=False)
    return ramp, prims.rev(x, [1]), prims.sum(x, [0]), prims.var(x, [1], 0)


def _upsampled(x):
    last = x.contiguous(memory_format=torch.channels_last)
    images = F.interpolate(x, scale_factor=(3, 2)), F.interpolate(last, (6, 35)), F.interpolate(x, scale_factor=1)
    return *images, F.interpolate(x[0], scale_factor=7), F.interpolate(x[None], scale_factor=2)


def _int_mm(a, b):
    return torch._int_mm(a.to(torch.int8), b.to(torch.int8).t())


def _float8(x):
    return (x * 100).clamp(-448, 448).to(torch.float8_e4m3fn)


def _scaled_mm(a, b, scales, bias):
    first, second = (x.float().abs() / 1000 for x in scales)
    return torch._scaled_mm(_float8(a), _float8(b).t(), first, second, bias.bfloat16(), out_dtype=torch.bfloat16)


def _scaled_mm_by_rows(a, b, first, second):
    first, second = (x.float().abs() / 1000 for x in (first, second))
    recipe = F.ScalingType.RowWise
    return F.scaled_mm(_float8(a), _float8(b).t(), first, recipe, second, recipe)


def _grouped_mm(x, w):
    return torch._grouped_mm(x, w.mT, torch.tensor([8, 8, 32], dtype=torch.int32, device=x.device))


def _flex(mask, q, k, v):
    """The operator itself, since the function calls Dynamo, and refuses gradients on the CPU."""

    def score(x, batch, head, query, key):
        return x.tanh() * 3 + (key - query) * (head + 1) / 16

    return torch.ops.higher_order.flex_attention(q, k, v, score, mask, 0.25, {}, (), ())[0]


def _flex_samples(_, device, dtype, requires_grad, **__):
    mask = create_block_mask(lambda b, h, i, j: j <= i, None, None, 24, 24, device, BLOCK_SIZE=8).as_tuple()
    make = partial(make_tensor, (2, 2, 24, 16), device=device, dtype=dtype, requires_grad=requires_grad, low=-1, high=1)
    yield SampleInput(mask, make(), make(), make())


def more_opinfos():
    flex = _opinfo("flex_attention", _flex, has_gradient=True)
    flex.sample_inputs_func = _flex_samples
    return [
        _opinfo("with_numbers", _with_numbers, (5, 7), dtypes=(torch.int64,)),
        _opinfo("primitives", _primitives, (4, 6), dtypes=(torch.float32,)),
        _opinfo("int_mm", _int_mm, (32, 16), (24, 16), dtypes=(torch.int64,)),
        _opinfo("scaled_mm", _scaled_mm, (16, 32), (48, 32), (2,), (48,)),
        _opinfo("scaled_mm_by_rows", _scaled_mm_by_rows, (16, 32), (48, 32), (16, 1), (1, 48)),
        _opinfo("upsampled", _upsampled, (2, 4, 3, 5), has_gradient=True),
        _opinfo("grouped_mm", _grouped_mm, (32, 16), (3, 24, 16), dtypes=(torch.bfloat16,), has_gradient=True),
        flex,
    ]
