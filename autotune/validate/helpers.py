"""The kernels that a check needs beside the one under test. They are built apart, so that checking needs no TVM."""

from dataclasses import dataclass

from tilesched.codegen.build import make_plan
from tilesched.frontend.operator import Operator
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import product
from tilesched.ir.rewrite import loads
from tilesched.ir.signature import Values
from tilesched.runtime.plan import Plan
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedule.schedule import Schedule

_MOST_PLAIN_POINTS = 1e12  # about a second of the plain schedule


@dataclass(frozen=True)
class Helpers:
    baseline: Plan | None
    """The operator by the plain schedule, which shares no tile, pipeline or instruction with a fast one."""
    comparers: dict[str, Plan]
    """For each output's dtype, the search for the first element in which two arrays differ."""

    @classmethod
    def of(cls, operator: Operator, target: str, values: Values) -> "Helpers":
        return cls(baseline_plan(operator, target, values), comparer_plans(operator, target))


def baseline_plan(operator: Operator, target: str, values: Values) -> Plan | None:
    """None if the plain schedule would run too long."""
    extents = [product(axis.size for axis in op.axes) for op in operator.program.operations.values()]
    if any(loads(e) or not e.variables <= values.keys() for e in extents):
        extents = []  # they depend on the data
    return None if sum(evaluate(e, values) for e in extents) > _MOST_PLAIN_POINTS else _plain(operator, target)


def comparer_plans(operator: Operator, target: str) -> dict[str, Plan]:
    from tilesched.schedules.ops.difference import first_difference

    return {dtype: _plain(first_difference(dtype), target) for dtype in {t.dtype for t in operator.signature.outputs}}


def _plain(operator: Operator, target: str) -> Plan:
    schedule_plainly(schedule := Schedule(operator, target))
    return make_plan(schedule)
