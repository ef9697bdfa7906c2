"""From Dynamo's graph to ATen graphs for both passes, by AOTAutograd."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule
from torch.utils._python_dispatch import _disable_current_modes

from tilesched.autotune.backend.attention_op import keeping_attention_whole
from tilesched.autotune.backend.decompositions import decompositions
from tilesched.autotune.backend.saving import partition
from tilesched.autotune.backend.upsampling import upsampling_by_repetition
from tilesched.autotune.backend.written_attention import fuse_written_attention


def capture(module: GraphModule, inputs: Sequence[Any], compiler: Callable[[GraphModule], Any]) -> Any:
    """`compiler` gets each ATen graph, and returns a function of a list of inputs, or None to have PyTorch run it."""

    def boxed(graph: GraphModule, _: Sequence[Any]) -> Any:
        return unwatched(compiler(graph) or make_boxed_func(graph.forward))

    return trace(module, inputs, boxed)


def trace(module: GraphModule, inputs: Sequence[Any], compiler: Any) -> Any:
    """`compiler` is in AOTAutograd's own form."""
    fuse_written_attention(module)
    backend = aot_autograd(
        fw_compiler=compiler,
        bw_compiler=copy.copy(compiler),  # which aot_autograd wraps in place
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    with keeping_attention_whole(), upsampling_by_repetition():
        return backend(module, inputs)


def unwatched(function: Callable[[list[Any]], Any]) -> Callable[[list[Any]], Any]:
    """AOTAutograd watches a graph's first call through a dispatch mode, under which a kernel refuses to launch."""

    def run(arguments: list[Any]) -> Any:
        if not torch._C._len_torch_dispatch_stack():
            return function(arguments)
        with _disable_current_modes():
            return function(arguments)

    run._boxed_call = True  # type: ignore[attr-defined]
    return run
