"""Questions about the nodes of a captured graph."""

import itertools
import operator
from collections.abc import Iterator
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "_assert_tensor_metadata")
_SHAPE_ONLY = ("full_like", "copy")


def example(node: Node) -> Any:
    return node.meta.get("val")


def tensors_of(node: Node) -> list[Any]:
    return [x for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor)]


def title(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "__name__", packet)).strip("_")


def is_view(node: Node) -> bool:
    """Whether its result shares the memory of its first argument."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return bool(getattr(node.target, "is_view", False)) or node.target is torch.ops.aten._unsafe_view.default


def is_query(node: Node) -> bool:
    """Whether it reads only a tensor's metadata."""
    return (
        node.op == "call_function" and getattr(getattr(node.target, "overloadpacket", None), "__name__", "") in _QUERIES
    )


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_mutation(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def readers(node: Node) -> Iterator[Node]:
    """The nodes that read its elements, directly or through views, once for each view."""
    for user in node.users:
        if is_view(user) or user.target is torch.ops.aten.clone.default:
            yield from readers(user)
        elif not is_query(user) and not (title(user) in _SHAPE_ONLY and user.args[0] is node):
            yield user


def is_shared(node: Node) -> bool:
    return len(list(itertools.islice(readers(node), 2))) > 1


def viewers(node: Node) -> Iterator[Node]:
    """The nodes that get it, a part of its tuple, or a view of those."""
    for user in node.users:
        if is_view(user) or user.target is operator.getitem:
            yield from viewers(user)
        elif not is_query(user):
            yield user


def arguments_of(node: Node) -> list[Any]:
    """In the order of the schema, with defaults filled in."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(x.name, x.default_value) for x in rest)]


def main_device(graph: torch.fx.Graph) -> torch.device:
    """The first GPU that the graph uses, or else the first device."""
    devices = [x.device for node in graph.nodes for x in tensors_of(node)]
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def waits_for_the_gpu(node: Node) -> bool:
    """Whether PyTorch may read data on the host during the call, or allocates by it."""
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
    is_foreign = isinstance(node.target, torch._ops.HigherOrderOperator) or title(node).startswith(
        ("linalg", "index_put")
    )
    return is_foreign or not tags.isdisjoint(getattr(node.target, "tags", ()))
