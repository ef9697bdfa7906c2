"""Replay a program as a CUDA graph.

Parameters, buffers and the inputs that it changes are used where they are, so each set of their addresses gets a graph.
Other inputs are copied in and the results are copied out, so a result stays valid after the next call.
"""

import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tilesched.autotune.backend import nodes
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.program import CopyBack, Eager, Launch, Program

_MOST_GRAPHS = 16
_BYTES_FOR_A_STEP = 2**22  # copying these takes about as long as the gap between two launches that a graph closes


@dataclass(frozen=True)
class ReplayPlan:
    """The positions of a program's inputs, by what a replay does with them."""

    fixed: list[int]
    copied: list[int]
    numbers: list[int]

    @classmethod
    def of(cls, program: Program) -> "ReplayPlan | None":
        """None unless all the program's work is on one GPU, and the host waits for none of it."""
        eager = [step for step in program.steps if isinstance(step, Eager)]
        for step in eager:
            is_elsewhere = any(x.device != program.device for x in nodes.tensors_of(step.node))
            waits = step.node.op == "call_function" and (step.binds or nodes.waits_for_the_gpu(step.node))
            if is_elsewhere or waits:
                return None
        fixed = _static_inputs(program.inputs) | {x for step in program.launches for x in step.updated.values()}
        fixed |= {step.reads[0] for step in program.steps if isinstance(step, CopyBack)}
        fixed |= {step.reads[0] for step in eager if nodes.is_mutation(step.node)}
        plan = cls([], [], [])
        for n, node in enumerate(program.module.graph.find_nodes(op="placeholder")):
            is_tensor = isinstance(nodes.example(node), torch.Tensor)
            (plan.numbers if not is_tensor else plan.fixed if node.name in fixed else plan.copied).append(n)
        return plan if program.launches else None


def _static_inputs(names: Sequence[str]) -> set[str]:
    """Parameters, buffers and what `mark_static_address` names. A backward pass knows them by their forward names."""
    context = torch._guards.TracingContext.try_get()
    static = context.fw_metadata.static_input_indices if context and context.fw_metadata else ()
    if any(name.startswith("tangents") for name in names):
        return {f"primals_{index + 1}" for index in static}
    return {name for index, name in enumerate(names) if index in static}


@dataclass
class _Captured:
    graph: Any
    copied: list[Any]
    outputs: list[Any]
    borrowed: dict[int, int]
    """The outputs that are views of an input, each with that input."""


class Replaying:
    """Called like an `Executor`."""

    def __init__(self, executor: Executor, plan: ReplayPlan) -> None:
        program, self.executor, self.lock = executor.program, executor, threading.Lock()
        self.fixed, self.copied, self.numbers = plan.fixed, plan.copied, plan.numbers
        self.graphs: dict[object, _Captured | None] = {}
        """None where replaying would not pay."""
        self.seen: dict[object, int] = {}
        """For the calls that have run once, the bytes that a replay would copy."""
        self.budget = _BYTES_FOR_A_STEP * sum(
            isinstance(step, Launch | Eager) and bool(step.reads) for step in program.steps
        )

    def __call__(self, inputs: list[Any]) -> list[Any]:
        if torch.cuda.is_current_stream_capturing():
            return self.executor(inputs)
        stream = torch._C._cuda_getCurrentRawStream(self.executor.program.device.index)
        with self.lock:
            addresses = [inputs[n].data_ptr() for n in self.fixed]
            return self._run((stream, *addresses, *[inputs[n] for n in self.numbers]), inputs)

    def _run(self, key: object, inputs: list[Any]) -> list[Any]:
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
            graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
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
