"""The OpInfo samples that are not compared with eager PyTorch, or only in part, each with the reason."""

import torch

UNDEFINED_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
"""Their results are uninitialised memory, so all but the values is compared."""


def _flash_attention(q, k, v, attn_mask=None, enable_gqa=False, **options):
    """With four dimensions, no broadcasting and no gradient for the mask, PyTorch takes its fused kernel."""
    if enable_gqa:
        k, v = (x.repeat_interleave(q.shape[-3] // x.shape[-3], -3) for x in (k, v))
    batch = torch.broadcast_shapes(*(x.shape[:-2] for x in (q, k, v)))
    q, k, v = (x.expand(*batch, -1, -1).reshape(-1, batch[-1], *x.shape[-2:]).contiguous() for x in (q, k, v))
    mask = None if attn_mask is None else attn_mask.detach()
    result = torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options)
    return result.reshape(*batch, *result.shape[2:])


FUSED = {"nn.functional.scaled_dot_product_attention": _flash_attention}
"""PyTorch's fused forms of operators that eager PyTorch computes unfused, in float32, for most samples.

A fused backward pass subtracts `seed . result` with the rounded result, so twice its error is allowed.
"""


def reason_to_exclude(name, tensors):
    if "batch_norm" in name and tensors[0].dtype == torch.bfloat16 and tensors[0].numel() == 2:
        # The true gradient is about 0. Eager's is not, and PyTorch's own run of the decomposition gives ours.
        return "the gradient of a batch norm of two values is only the rounding of its statistics to bfloat16"
    return None
