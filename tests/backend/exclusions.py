"""The OpInfo samples that are not compared with eager PyTorch, or only in part, each with the reason."""

import torch

UNDEFINED_VALUES = {"empty", "empty_like", "empty_permuted", "empty_strided", "new_empty", "new_empty_strided"}
"""Their results are uninitialised memory, so all but the values is compared."""


def conditioned(name, sample):
    """Attention's samples are shrunk from 9 to below 3, since those saturate the softmax.

    Like FlashAttention's, the backward pass subtracts `seed . result`, with the rounded result. Where one key has all
    the weight, that rounding is all that is left of the gradient.
    """
    if name != "nn.functional.scaled_dot_product_attention":
        return sample

    def shrunk(x):
        is_float = torch.is_tensor(x) and x.is_floating_point()
        return (x / 4).requires_grad_(x.requires_grad) if is_float else x

    return sample.transform(shrunk)


def reason_to_exclude(name, tensors):
    if "batch_norm" in name and tensors[0].dtype == torch.bfloat16 and tensors[0].numel() == 2:
        # The true gradient is about 0. Eager's is not, and PyTorch's own run of the decomposition gives ours.
        return "the gradient of a batch norm of two values is only the rounding of its statistics to bfloat16"
    return None
