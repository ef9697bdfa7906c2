"""Keep programs in AOTAutograd's cache, so that a later process neither traces nor lowers the same graph again."""

import copy
import hashlib
import io
import operator
import pickle
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch._functorch._aot_autograd.autograd_cache import BypassAOTAutogradCache
from torch._inductor.output_code import OutputCode
from torch.fx import Graph, GraphModule, Node

from tilesched.autotune.backend.cuda_graphs import ReplayPlan
from tilesched.autotune.backend.program import Eager, Program
from tilesched.codegen.cache import compiler_digest

Function = Callable[[list[Any]], Any]


@dataclass(frozen=True)
class Lowered:
    program: Program
    replay: ReplayPlan | None


_LOAD: ContextVar[Callable[[Lowered], Function]] = ContextVar("load")


class Compiled(OutputCode):  # type: ignore[misc]
    """What the cache keeps for one ATen graph. It has no kernels: those depend on options, and have their own cache."""

    def __init__(self, function: Function, lowered: Lowered | None) -> None:
        super().__init__()
        self._boxed_call = True
        self.function: Function | None = function
        self.lowered, self.pickled = lowered, b""

    def __call__(self, inputs: list[Any]) -> Any:
        assert self.function
        return self.function(inputs)

    def prepare_for_serialization(self) -> None:
        if self.lowered is None:
            raise BypassAOTAutogradCache("PyTorch runs this graph, or a part that did not compile")
        self.pickled = _pickled(self.lowered)
        self.function = self.lowered = None

    def post_compile(self, *_: Any) -> None:
        self.function = self.function or _LOAD.get()(pickle.loads(self.pickled))


@contextmanager
def caching(settings: object, load: Callable[[Lowered], Function]) -> Iterator[None]:
    """`settings` is all that a program depends on but the graph and this source. `load` gives a cached one kernels."""
    tag = f"{torch.compiler.config.cache_key_tag} tilesched {compiler_digest()} {_backend_digest()} {settings}"
    token = _LOAD.set(load)
    try:
        with (  # an entry is written when both passes are compiled, which must happen while these settings hold
            torch._functorch.config.patch(bundled_autograd_cache=True, force_non_lazy_backward_lowering=True),
            torch.compiler.config.patch(cache_key_tag=tag),
        ):
            yield
    finally:
        _LOAD.reset(token)


@cache
def _backend_digest() -> str:
    return hashlib.sha256(b"".join(x.read_bytes() for x in sorted(Path(__file__).parent.rglob("*.py")))).hexdigest()


def _pickled(lowered: Lowered) -> bytes:
    program = lowered.program
    operators = {launch.kernel_name: launch.operator for launch in program.launches}
    steps = list(map(copy.copy, program.steps))
    for launch in replace(program, steps=steps).launches:
        launch.operator = operators[launch.kernel_name]
    run = {step.node for step in steps if isinstance(step, Eager)}
    constants = {x.target: operator.attrgetter(x.target)(program.module) for x in run if x.op == "get_attr"}
    if not all(type(x) is torch.Tensor and name.isidentifier() for name, x in constants.items()):
        raise BypassAOTAutogradCache("PyTorch runs a subgraph")

    class Pickler(pickle.Pickler):
        def reducer_override(self, x: Any) -> Any:
            if isinstance(x, Node):
                return _node, (x.name, x.op, x.target, x.args, x.kwargs) if x in run else (x.name,)
            if isinstance(x, torch._ops.OpOverload):
                return _overload, (str(x),)
            if isinstance(x, GraphModule | torch._ops.OperatorBase | torch.SymInt | torch.SymFloat):
                raise BypassAOTAutogradCache("PyTorch runs a subgraph")
            return NotImplemented

    bare = replace(program, module=SimpleNamespace(**constants), steps=steps)
    Pickler(stream := io.BytesIO()).dump(replace(lowered, program=bare))
    return stream.getvalue()


def _node(name: str, op: str = "placeholder", target: Any = "", args: Sequence[Any] = (), kwargs: Any = None) -> Node:
    return Node(_graph(), name, op, target, args, kwargs or {})


@cache
def _graph() -> Graph:
    return Graph()


def _overload(name: str) -> Any:
    return operator.attrgetter(name)(torch.ops)
