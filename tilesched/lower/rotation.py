"""Rotate an operand through several sets of registers, so that computing one piece overlaps the MMA of the last."""

from dataclasses import replace

from tilesched.ir.expr import Load
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Alloc, Statement, transform
from tilesched.ir.text import unique
from tilesched.lower.unit import Unit


def rotate_operands(unit: Unit) -> Unit:
    """After unrolling, each allocation of a register tile with pipeline stages takes the next stage's buffer."""
    storage, sums = unit.storage.copy(), {task.name for task in unit.tasks if task.combiner}
    rings: dict[str, list[str]] = {}
    for name, buffer in unit.storage.buffers.items():
        if buffer.memory == "register" and buffer.stages > 1 and name in storage.shapes and name not in sums:
            rings[name] = []
            for stage in range(buffer.stages):
                rings[name].append(own := unique(f"{name}_{stage}", storage.buffers))
                storage.buffers[own], storage.shapes[own] = replace(buffer, name=own, stages=1), storage.shapes[name]

    def current(x: Load) -> Load | None:
        return Load(rings[x.buffer][-1], x.indices, x.dtype) if x.buffer in rings else None

    def rotated(node: Statement) -> list[Statement] | None:
        if isinstance(node, Alloc) and (ring := rings.get(node.name)):
            ring.append(ring.pop(0))
            return [replace(node, name=ring[-1])]
        return [node.redirected(current)] if isinstance(node, Task) else None

    return replace(unit, body=transform(unit.body, rotated), storage=storage) if rings else unit
