"""From Dynamo's graph to ATen graphs for both passes, by AOTAutograd."""

from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from tilesched.autotune.backend.aten import TABLE
from tilesched.autotune.backend.attention_op import keeping_attention_whole
from tilesched.autotune.backend.saving import partition

_BEYOND_CORE = """
    _batch_norm_no_update _batch_norm_with_update_functional _log_softmax _native_batch_norm_legit
    _native_batch_norm_legit_functional _native_batch_norm_legit_no_training _softmax _upsample_bicubic2d_aa
    _upsample_nearest_exact1d _upsample_nearest_exact2d addmv batch_norm_backward fmax fmin linalg_vector_norm
    masked_scatter_backward native_batch_norm native_group_norm native_layer_norm signbit upsample_bicubic2d
    upsample_bilinear2d upsample_nearest1d upsample_nearest2d upsample_nearest3d upsample_nearest2d_backward
    grid_sampler_2d erfc
"""
_KEPT = ("bernoulli", "_scaled_dot_product_flash_attention_for_cpu")  # the first would draw other numbers than eager


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """PyTorch's own, for the operators that the table lacks."""
    found = _core_aten_decompositions_post_autograd()
    found |= get_decompositions([getattr(torch.ops.aten, name) for name in _BEYOND_CORE.split()])
    return {op: x for op, x in found.items() if op not in TABLE and op.overloadpacket.__name__ not in _KEPT}


def capture(module: GraphModule, inputs: Sequence[Any], compiler: Callable[[GraphModule], Any]) -> Any:
    """`compiler` gets each ATen graph, that of the backward pass when it is first needed.

    It returns a function of a list of inputs, or None to have PyTorch run the graph.
    """

    def boxed(graph: GraphModule, _: Sequence[Any]) -> Callable[[list[Any]], Any]:
        compiled = compiler(graph) or make_boxed_func(graph.forward)

        def run(arguments: list[Any]) -> Any:
            if not torch._C._len_torch_dispatch_stack():
                return compiled(arguments)
            with _disable_current_modes():  # AOTAutograd watches the first call through one, which no launch can enter
                return compiled(arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    trace = aot_autograd(
        fw_compiler=boxed, decompositions=decompositions(), partition_fn=partition, keep_inference_input_mutations=True
    )
    with keeping_attention_whole():
        return trace(module, inputs)
