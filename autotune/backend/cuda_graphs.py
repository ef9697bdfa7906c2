"""Replay a program as a CUDA graph.

Parameters, buffers and the inputs that it changes are used where they are, and a graph is captured for each set of their
addresses. Other inputs are copied in and the results are copied out, so a result stays valid after the next call.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.program import CopyBack, Eager, Launch, Program

_MOST_GRAPHS = 16
_BYTES_FOR_A_STEP = 2**22  # copying these takes about as long as the gap between two launches that a graph closes


def can_be_captured(program: Program) -> bool:
    """Whether all its work is on one GPU, and the host waits for none of it."""
    for step in (step for step in program.steps if isinstance(step, Eager)):
        is_elsewhere = any(x.device != program.device for x in nodes.tensors_of(step.node))
        if is_elsewhere or (step.node.op == "call_function" and (step.binds or nodes.waits_for_the_gpu(step.node))):
            return False
    return program.device.type == "cuda" and bool(program.launches)


@dataclass
class _Captured:
    graph: Any
    copied: list[Any]
    outputs: list[Any]
    borrowed: dict[int, int]
    """The outputs that are views of an input, each with that input."""


class Replaying:
    """Like an `Executor`. `static` has the inputs whose addresses PyTorch expects not to change."""

    def __init__(self, executor: Executor, static: Collection[int]) -> None:
        program, self.executor = executor.program, executor
        examples = [nodes.example(x) for x in program.module.graph.find_nodes(op="placeholder")]
        changed = {buffer for step in program.launches for buffer in step.updated.values()}
        changed |= {
            x.reads[0]
            for x in program.steps
            if isinstance(x, CopyBack) or (isinstance(x, Eager) and nodes.is_mutation(x.node))
        }
        tensors = [n for n, x in enumerate(examples) if isinstance(x, torch.Tensor)]
        self.fixed = [n for n in tensors if n in static or program.inputs[n] in changed]
        self.copied = [n for n in tensors if n not in self.fixed]
        self.numbers = [n for n, x in enumerate(examples) if not isinstance(x, torch.Tensor)]
        self.graphs: dict[object, _Captured | None] = {}
        """None where replaying would not pay."""
        self.seen: dict[object, int] = {}
        """For the calls that have run once, the bytes that a replay would copy."""
        self.budget = _BYTES_FOR_A_STEP * sum(
            isinstance(step, Launch | Eager) and bool(step.reads) for step in program.steps
        )

    def __call__(self, inputs: list[Any]) -> list[Any]:
        key = (*[inputs[n].data_ptr() for n in self.fixed], *[inputs[n] for n in self.numbers])
        if torch.cuda.is_current_stream_capturing():
            return self.executor(inputs)
        if key not in self.graphs:
            if key not in self.seen:  # the first call loads the kernels, and most sizes never come again
                return self._first(key, inputs)
            if len(self.graphs) >= _MOST_GRAPHS:
                del self.graphs[next(iter(self.graphs))]
            self.graphs[key] = self._capture(inputs) if self.seen.pop(key) <= self.budget else None
        if (captured := self.graphs[key]) is None:
            return self.executor(inputs)
        for own, n in zip(captured.copied, self.copied, strict=True):
            _span(own).copy_(_span(inputs[n]))
        captured.graph.replay()
        results = _copies(captured, inputs)
        inputs.clear()
        return results

    def _first(self, key: object, inputs: list[Any]) -> list[Any]:
        given = {x.untyped_storage().data_ptr() for x in inputs if isinstance(x, torch.Tensor)}
        copied = sum(_span(inputs[n]).nbytes for n in self.copied)
        results = self.executor(inputs)
        storages = {
            x.data_ptr(): x.nbytes() for x in (y.untyped_storage() for y in results if isinstance(y, torch.Tensor))
        }
        if len(self.seen) >= _MOST_GRAPHS**2:
            self.seen.clear()
        self.seen[key] = copied + sum(size for pointer, size in storages.items() if pointer not in given)
        return results

    def _capture(self, inputs: Sequence[Any]) -> _Captured:
        own = list(inputs)
        with torch.inference_mode(False), torch.no_grad():
            for n in self.copied:
                own[n] = torch.empty_like(_span(inputs[n])).as_strided(inputs[n].shape, inputs[n].stride())
        with torch.cuda.device(self.executor.program.device):
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), capture_error_mode="thread_local"):
                outputs = self.executor(list(own))
        places = {own[n].untyped_storage().data_ptr(): n for n in (*self.fixed, *self.copied)}
        tensors = {n: x for n, x in enumerate(outputs) if isinstance(x, torch.Tensor)}
        borrowed = {
            n: places[at] for n, x in tensors.items() if (at := x.untyped_storage().data_ptr()) in places and at
        }
        for n, source in borrowed.items():  # only its place in the input is kept, which must stay free to go
            x = tensors[n]
            outputs[n] = x.shape, x.stride(), x.storage_offset() - own[source].storage_offset()
        return _Captured(graph, [own[n] for n in self.copied], outputs, borrowed)


def _span(x: torch.Tensor) -> torch.Tensor:
    """All the memory from a tensor's first element to its last."""
    if x.is_contiguous():
        return x.view(-1)
    return x.as_strided([1 + sum((n - 1) * stride for n, stride in zip(x.shape, x.stride(), strict=True))], [1])


def _copies(captured: _Captured, inputs: Sequence[Any]) -> list[Any]:
    """The results in memory of their own. Those that share memory still do."""
    results, storages = [], dict[int, Any]()
    for n, x in enumerate(captured.outputs):
        if n in captured.borrowed:
            source = inputs[captured.borrowed[n]]
            x = source.as_strided(x[0], x[1], source.storage_offset() + x[2])
        elif isinstance(x, torch.Tensor):
            if (storage := x.untyped_storage()).data_ptr() not in storages:
                storages[storage.data_ptr()] = storage.clone()
            x = x.new_empty(0).set_(storages[storage.data_ptr()], x.storage_offset(), x.shape, x.stride())
        results.append(x)
    return results
