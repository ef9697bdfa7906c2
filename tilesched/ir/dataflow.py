"""Questions about a program's dataflow graph and the sizes of its tensors, before any tiling."""

import math
from collections.abc import Iterable

from tilesched.ir.dtypes import BITS
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Expr, Load
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import loads
from tilesched.ir.runs import within_a_group

_TYPICAL_EXTENT = 2048  # for one that is symbolic, or read from a tensor


def is_unscheduled(program: Program, op: Operation) -> bool:
    in_memory = all(program.by_name[name].memory == "global" for name in (op.name, *op.sources))
    return in_memory and not (program.paths[op.name] or op.instruction or op.role)


def is_any_matmul(program: Program, op: Operation) -> bool:
    """Whether a stage is a matmul, at least within each group of its rows."""
    return op.combiner == "add" and is_matmul(within_a_group(op, program))


def gathers_rows(op: Operation) -> bool:
    """Whether a stage only copies elements from where a tensor's entries say."""
    return not op.combiner and isinstance(op.value, Load) and bool(loads(*op.value.indices))


def downstream(program: Program, names: Iterable[str]) -> list[str]:
    """These stages and all that depend on them, in program order."""
    found = set(names)
    for op in program.operations.values():
        if not found.isdisjoint(op.sources):
            found.add(op.name)
    return [name for name in program.operations if name in found]


def dependents(program: Program, names: Iterable[str]) -> list[str]:
    """The stages that depend on any of these, in program order."""
    return downstream(program, (op.name for name in names for op in program.readers(name)))


def typical(extent: Expr) -> int:
    if loads(extent) or any(var.kind != "size" for var in extent.variables):
        return min(extent.high, _TYPICAL_EXTENT)
    return max(int(evaluate(extent, dict.fromkeys(extent.variables, _TYPICAL_EXTENT))), 0)


def elements(program: Program, name: str) -> int:
    return math.prod(map(typical, program.by_name[name].shape))


def stored_bytes(program: Program, name: str) -> float:
    """A sum that leaves its kernel is stored in its declared type. Of an update, only the changes are."""
    buffer, op = program.by_name[name], program.operations.get(name)
    shape = program.extents(name) if op and op.is_partial else buffer.shape
    return math.prod(map(typical, shape)) * BITS[buffer.declared or buffer.dtype] / 8
