"""Questions about the nodes of a captured graph, and about the fake tensors that describe their results."""

import itertools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch.fx import Node
from torch.utils._pytree import tree_leaves

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)
COPY_BACK = torch.ops.aten.copy_.default
"""How a graph ends its mutation of an input."""
_QUERIES = ("sym_size", "sym_stride", "sym_numel", "sym_storage_offset", "assert_tensor_metadata")
_SHAPE_ONLY = ("full_like", "copy")
_KEEP_PLACEMENT = ("as_strided_scatter", "copy", "diagonal_scatter", "select_scatter", "slice_scatter")
_ANY_SIZE = 1024  # stands for every symbol, where one depends on data


def example(node: Node) -> Any:
    return node.meta.get("val")


def tensors_of(node: Node) -> list[Any]:
    return [x for x in tree_leaves(example(node)) if isinstance(x, torch.Tensor)]


def origin(node: Node) -> Node:
    """The call whose result it is, or is a part of."""
    return origin(node.args[0]) if node.target is operator.getitem else node


def title(node: Node) -> str:
    packet = getattr(node.target, "overloadpacket", node.target)
    return str(getattr(packet, "__name__", packet)).strip("_")


def is_view(node: Node) -> bool:
    """Whether its result shares the memory of its first argument."""
    target = origin(node).target
    return bool(getattr(target, "is_view", False)) or target is torch.ops.aten._unsafe_view.default


def is_query(node: Node) -> bool:
    """Whether it reads only a tensor's metadata."""
    return isinstance(node.target, torch._ops.OpOverload) and title(node) in _QUERIES


def is_arithmetic(node: Node) -> bool:
    """Whether it computes a number from numbers."""
    return isinstance(example(node), SYMBOLIC) and not any(map(tensors_of, node.all_input_nodes))


def is_random(node: Node) -> bool:
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


def is_mutation(node: Node) -> bool:
    return bool(getattr(getattr(node.target, "_schema", None), "is_mutable", False))


def may_have_effects(node: Node) -> bool:
    """A custom operator or a subgraph may draw random numbers or communicate, without a tag that says so."""
    if node.op != "call_function":
        return False
    is_foreign = getattr(node.target, "namespace", "aten") not in ("aten", "prims", "tilesched")
    return is_foreign or node.is_impure() or is_random(node)


def waits_for_the_gpu(node: Node) -> bool:
    """Whether PyTorch may read data on the host during the call, or allocates by it."""
    if isinstance(node.target, torch._ops.HigherOrderOperator) or title(node).startswith(("linalg", "index_put")):
        return True
    tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.cudagraph_unsafe}
    return not tags.isdisjoint(getattr(node.target, "tags", ()))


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


def is_used(node: Node, n: int) -> bool:
    """Whether any node takes its result number `n`."""
    return any(user.args[1:] == (n,) and user.users for user in node.users)


def arguments_of(node: Node) -> list[Any]:
    """In the order of the schema, with defaults filled in."""
    if not isinstance(node.target, torch._ops.OpOverload):
        return list(node.args)
    rest = node.target._schema.arguments[len(node.args) :]
    return [*node.args, *(node.kwargs.get(x.name, x.default_value) for x in rest)]


def main_device(graph: torch.fx.Graph) -> torch.device:
    """The first GPU that the graph uses, or else the CPU."""
    devices = [x.device for node in graph.nodes for x in tensors_of(node)]
    return next((x for x in devices if x.type != "cpu"), torch.device("cpu"))


def _typical(numbers: Sequence[Any]) -> list[int]:
    """Values that symbolic integers can have together. Unlike a comparison of them, this adds no guard."""
    symbolic = [n.node for n in numbers if isinstance(n, torch.SymInt)]
    if all(n.hint is not None for n in symbolic):
        return [int(n.node.hint) if isinstance(n, torch.SymInt) else n for n in numbers]
    values = {symbol: _ANY_SIZE for n in symbolic for symbol in n.expr.free_symbols}
    return [int(n.node.expr.xreplace(values)) if isinstance(n, torch.SymInt) else n for n in numbers]


def memory_order(tensor: Any) -> list[int]:
    """A tensor's dimensions, from the largest stride to the smallest."""
    strides = _typical(tensor.stride())
    return sorted(range(tensor.dim()), key=lambda d: -strides[d])


def is_dense(tensor: Any) -> bool:
    """Whether its elements lie next to each other, without gaps or overlaps."""
    numbers, count = _typical([*tensor.stride(), *tensor.shape]), 1
    for stride, extent in sorted(zip(numbers[: tensor.dim()], numbers[tensor.dim() :], strict=True)):
        if extent > 1 and stride != count:
            return False
        count *= max(extent, 1)
    return True


def _fills_its_storage(node: Node) -> bool:
    return all(is_dense(x) and _typical([x.storage_offset()]) == [0] for x in tensors_of(node))


def addressed_with_gaps(graph: torch.fx.Graph) -> set[Node]:
    """The nodes into whose storage `as_strided` looks, and whose results PyTorch places there with gaps or an offset.

    A scatter into a view has the placement of its first argument, even where its fake result does not show that.
    """
    found = set()
    for node in (x for x in graph.nodes if x.op == "call_function" and title(x).startswith("as_strided")):
        chain = [node.args[0]]
        while is_view(chain[-1]) or (chain[-1].op == "call_function" and title(chain[-1]) in _KEEP_PLACEMENT):
            chain.append(chain[-1].args[0])
        while chain and _fills_its_storage(chain[-1]):
            chain.pop()
        found.update(chain)
    return found
