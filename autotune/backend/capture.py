"""From Dynamo's graph to ATen graphs for both passes, by AOTAutograd."""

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
