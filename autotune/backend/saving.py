"""What the forward pass saves: AOTAutograd's minimum cut, but never attention's masks or repeated heads."""

from typing import Any

import torch
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.fx import GraphModule, Node
from torch.utils.checkpoint import CheckpointPolicy

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.aten import TABLE
from tilesched.autotune.backend.attention_op import ATTENTION_BACKWARD

_MAKE_MASKS = ("arange", "cat", "constant_pad_nd", "cumsum", "full", "index", "iota", "scalar_tensor", "to_copy")


def partition(joint: GraphModule, inputs: Any, **options: Any) -> Any:
    for call in joint.graph.find_nodes(op="call_function", target=ATTENTION_BACKWARD):
        k, v, bias, keep = call.args[5:9]
        for mask in filter(None, (keep, None if call.args[-1][3] else bias)):
            _recompute_mask(mask)
        for repeated in (k, v):
            _recompute_repeat(repeated)
    return min_cut_rematerialization_partition(joint, inputs, **options)


def _recompute(node: Node) -> None:
    node.meta["recompute"], node.meta["ac_graph_id"] = CheckpointPolicy.MUST_RECOMPUTE, 0


def _recompute_mask(mask: Node) -> None:
    """The backward pass then knows the mask's form, and skips blocks without reading it."""
    waiting = [mask]
    while waiting:
        node = waiting.pop()
        is_elementwise = nodes.is_view(node) or torch.Tag.pointwise in getattr(node.target, "tags", ())
        is_cheap = node.target in TABLE and (is_elementwise or nodes.title(node) in _MAKE_MASKS)
        if is_cheap and node.meta.get("recompute") is None:
            _recompute(node)
            waiting += node.all_input_nodes


def _recompute_repeat(node: Node) -> None:
    """Grouped heads that a model repeats by `expand` and `reshape` stay grouped."""
    path = []
    while node.op == "call_function" and (nodes.is_view(node) or nodes.title(node) == "clone"):
        path.append(node)
        if nodes.title(node) == "expand":
            for step in path:
                _recompute(step)
            return
        node = node.args[0]
