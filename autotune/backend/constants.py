"""Which inputs a kernel may load before it waits for the previous one: the weights of a matrix-vector product."""

import math
from dataclasses import replace

from tilesched.autotune.backend.program import CopyBack, Eager, Launch, Program
from tilesched.ir.dataflow import is_any_matmul
from tilesched.ir.signature import Tensor

_READ_FOR_EACH_WRITTEN = 64


def with_constants(program: Program) -> Program:
    """An input of the graph is constant unless the graph writes it. The executor first waits for all earlier work."""
    written = {buffer for launch in program.launches for buffer in launch.updated.values()}
    written |= {name for step in program.steps if isinstance(step, Eager | CopyBack) for name in step.reads}
    constant = set(program.inputs) - written

    def marked(launch: Launch) -> Launch:
        own, signature = launch.operator.program, launch.operator.signature
        inputs = [x for x, view in zip(signature.inputs, launch.inputs, strict=True) if view.buffer in constant]
        results = [x for x, name in zip(signature.outputs, launch.outputs, strict=True) if name not in launch.updated]
        is_large = max(map(_elements, inputs), default=0) >= _READ_FOR_EACH_WRITTEN * max(
            map(_elements, results), default=1
        )
        sums = [op for op in own.operations.values() if op.combiner == "add" and len(op.reads) > 1]
        if not (is_large and sums) or any(is_any_matmul(own, op) for op in sums):
            return launch
        return replace(launch, constants=tuple(x.name for x in inputs))

    return replace(program, steps=[marked(step) if isinstance(step, Launch) else step for step in program.steps])


def _elements(tensor: Tensor) -> int:
    return math.prod(extent.high for extent in tensor.shape)
