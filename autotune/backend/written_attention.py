"""Find attention that a model writes out as matmul, softmax and matmul, and make it one operator.

The planner fuses the forward pass by itself. To train it must be found before autograd, which would save the weights.
"""

import math
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.fx import GraphModule, Node

from tilesched.autotune.backend.attention_op import WRITTEN_ATTENTION

_CASTS = ("to", "type", "type_as", "float", "half", "bfloat16", "contiguous", "clone")


@dataclass
class _Scores:
    """`where(keep, q @ k.mT * scale + bias, fill)`."""

    q: Node
    k: Node
    is_transposed: bool
    dtype: torch.dtype
    scale: float = 1.0
    biases: list[Node] = field(default_factory=list)
    masks: list[tuple[Node, bool]] = field(default_factory=list)
    """Each with the value at which it keeps a score."""
    fill: float = -math.inf


def fuse_written_attention(module: GraphModule) -> None:
    graph, found = module.graph, False
    for node in list(graph.nodes):
        if not (getattr(_example(node), "requires_grad", False) and (operands := _matmul(node)) and not operands[2]):
            continue
        path = [node]
        if (scores := _softmax_of_scores(operands[0], path)) and _is_self_contained(path, scores, operands[1]):
            with graph.inserting_before(node):
                masks, keeps = [x for x, _ in scores.masks], [keep for _, keep in scores.masks]
                options = scores.fill, scores.scale, scores.is_transposed, scores.dtype
                new = graph.call_function(
                    WRITTEN_ATTENTION, (scores.q, scores.k, operands[1], scores.biases, masks, keeps, *options)
                )
            node.replace_all_uses_with(new, propagate_meta=True)
            for old in path:
                graph.erase_node(old)
            found = True
    if found:
        module.recompile()


def _example(x: Any) -> Any:
    return x.meta.get("example_value") if isinstance(x, Node) else x


def _name(node: Node) -> str:
    """Of a function or method of PyTorch's, or of an operator of Python's."""
    if node.op == "call_method":
        return str(node.target)
    home = getattr(node.target, "__module__", None) or ""
    is_known = node.op == "call_function" and home.partition(".")[0] in ("torch", "_operator")
    return getattr(node.target, "__name__", "") if is_known else ""


def _argument(node: Node, position: int, keyword: str, default: Any = None) -> Any:
    return node.args[position] if position < len(node.args) else node.kwargs.get(keyword, default)


def _matmul(node: Node) -> tuple[Node, Node, bool] | None:
    """The operands, and whether the second has its summed dimension last."""
    if _name(node) in ("matmul", "bmm") and len(node.args) == 2 and not node.kwargs:
        return (node.args[0], node.args[1], False) if all(_example(x).dim() > 1 for x in node.args) else None
    if _name(node) == "einsum" and len(node.args) == 3 and isinstance(node.args[0], str):
        terms, _, result = node.args[0].replace(" ", "").partition("->")
        (a, b), letters = terms.split(","), result.replace("...", "") + terms.split(",")[0][-1:]
        is_matmul = len(result) > 1 and a[:-1] == result[:-1] and b[:-2] == result[:-2]
        if is_matmul and {*b[-2:]} == {a[-1], result[-1]} and len(set(letters)) == len(letters):
            return node.args[1], node.args[2], b[-1] == a[-1]
    return None


def _is_identity(node: Node) -> bool:
    """Whether it at most converts floats."""
    if _name(node) == "dropout":
        return _argument(node, 1, "p", 0.5) == 0 or _argument(node, 2, "training", node.kwargs.get("train")) is False
    if _name(node) not in _CASTS or not isinstance(source := _example(node.args[0]), torch.Tensor):
        return False
    return bool(_example(node).is_floating_point() and source.device == _example(node).device)


def _softmax_of_scores(node: Node, path: list[Node]) -> _Scores | None:
    while _is_identity(node):
        path.append(node)
        node = node.args[0]
    if _name(node) != "softmax" or _argument(node, 1, "dim") not in (-1, _example(node).dim() - 1):
        return None
    path.append(node)
    return _scores(node.args[0], path)


def _scores(node: Any, path: list[Node]) -> _Scores | None:
    """Appends the nodes that it passes to `path`, but only if it finds a matmul."""
    if not isinstance(node, Node) or not isinstance(_example(node), torch.Tensor):
        return None
    if operands := _matmul(node):
        path.append(node)
        return _Scores(operands[0], operands[1], not operands[2], _example(node).dtype)
    name = _name(node).removesuffix("_")
    for position in {"where": (1, 2), "add": (0, 1), "mul": (0, 1)}.get(name, (0,)) if node.args else ():
        own = [node]
        is_known = _is_identity(node) or (name in _STEPS and not node.kwargs and len(node.args) == _STEPS[name])
        if is_known and (scores := _scores(node.args[position], own)) and _take(scores, node, name, position):
            path += own
            return scores
    return None


_STEPS = {"mul": 2, "imul": 2, "div": 2, "truediv": 2, "itruediv": 2, "add": 2, "iadd": 2, "masked_fill": 3, "where": 3}
"""What may come between the first matmul and the softmax, each with its number of arguments."""


def _take(scores: _Scores, node: Node, name: str, position: int) -> bool:
    """Fold one more step into `scores`, if their form allows it."""
    if _example(node).shape != _example(node.args[position]).shape or (name == "where" and node.op == "call_method"):
        return False
    if _is_identity(node):
        return True
    is_masking, other = name in ("masked_fill", "where"), node.args[3 - position if name == "where" else -1 - position]
    if scores.fill != -math.inf and not (is_masking and other == scores.fill):
        return False
    if name in ("add", "iadd"):
        scores.biases.append(other)
        return isinstance(_example(other), torch.Tensor)
    if not isinstance(other, int | float):
        return False
    if is_masking:
        is_alike, scores.fill = not scores.masks or other == scores.fill, float(other)
        scores.masks.append((node.args[0], position == 1) if name == "where" else (node.args[1], False))
        return is_alike
    scores.scale *= other if "mul" in name else 1 / (other or math.nan)
    return not scores.biases and 0 < other < math.inf


def _is_self_contained(path: list[Node], scores: _Scores, v: Node) -> bool:
    """Whether nothing else sees the scores or the weights, and no operand changes while they are computed."""
    if any(len(x.users) > 1 for x in path[1:]) or _example(path[0]).dtype != scores.dtype:
        return False
    operands = [scores.q, scores.k, v, *scores.biases, *(mask for mask, _ in scores.masks)]
    return not any(_example(x)._version for x in operands) and all(0 not in _example(x).shape for x in operands)
