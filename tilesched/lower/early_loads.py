"""Early loads: threads read an input that no running kernel writes before they wait for the previous kernel.

A model's weights are such inputs. Where a matrix multiplies one vector, its loads then fill the gaps between launches.
"""

from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

from tilesched.ir.expr import Load
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Alloc, Body, Let, Statement, operations
from tilesched.ir.rewrite import loads
from tilesched.lower.unit import Unit


@dataclass(frozen=True)
class AwaitPreviousKernel(Statement):
    """`griddepcontrol.wait`, where it is not at the start."""


def with_constants(units: Sequence[Unit], names: Container[str]) -> list[Unit]:
    """Mark the inputs `names` in the launches in which only threads work."""

    def marked(unit: Unit) -> Unit:
        if any(op.instruction for op, _ in operations(unit.body)):
            return unit
        buffers = {name: replace(x, constant=True) if name in names else x for name, x in unit.storage.buffers.items()}
        return replace(unit, storage=replace(unit.storage, buffers=buffers))

    return [marked(unit) for unit in units]


def with_early_loads(unit: Unit) -> Body | None:
    """The stream of a launch's only role, with all its loads of whole tiles first, and the wait after the constants."""
    (stream, *others), buffers = unit.streams.values(), unit.storage.buffers
    lets = [node for node in stream if isinstance(node, Let)]
    if others or unit.tickets or unit.prologue or list(stream[: len(lets)]) != lets or loads(*(x.value for x in lets)):
        return None
    copies = [node for node in stream if isinstance(node, Task) and _loads_a_tile(unit, node)]
    early = [task for task in copies if all(buffers[name].constant for name in task.sources)]
    if not early:
        return None
    tiles = [node for node in stream if isinstance(node, Alloc) and any(node.name == task.name for task in copies)]
    first = [*lets, *tiles, *early, AwaitPreviousKernel(), *(task for task in copies if task not in early)]
    return (*first, *(node for node in stream if not any(node is x for x in first)))


def _loads_a_tile(unit: Unit, task: Task) -> bool:
    is_alone = sum(other.name == task.name for other in unit.tasks) == 1
    from_memory = all(unit.storage.memory(name) == "global" for name in task.sources)
    return isinstance(task.value, Load) and unit.storage.memory(task.name) == "register" and from_memory and is_alone
