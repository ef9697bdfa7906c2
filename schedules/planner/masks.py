"""Skip the steps of a stream that its masks rule out, where the launches that find them cost less than they save."""

import math
from contextlib import suppress

from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import is_float
from tilesched.ir.expr import Const, const
from tilesched.ir.program import Axis, Operation, operations
from tilesched.ir.rewrite import loads, substitute, walk
from tilesched.schedule.finite_masks import UNDERFLOW, conditions
from tilesched.schedule.handles import Loop
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.kernel import Kernel

# Testing a finite mask takes a pass over Q and K and a few launches, which only so many keys and scores pay for.
_MANY_KEYS, _MANY_SCORES = 1024, 2**27
_SCORES_A_POINT = 4  # for each point of a table, which threads compute
_TYPICAL_EXTENT = const(4096)  # of a symbolic one


def skip_masked(s: Schedule, kernel: Kernel, loop: Loop) -> None:
    values = [op.value for op, _ in operations(loop.find(s.program).body)]
    ranges = bool(loads(*(test for value in values for test in conditions(value))))
    numbers = (e.value for e in walk(*values) if isinstance(e, Const) and is_float(e.dtype))
    is_finite = any(-UNDERFLOW.value < abs(number) < math.inf for number in numbers)

    def partitioned(finite: bool) -> Schedule:
        with suppress(ScheduleError):  # there is no mask
            (trial := s.copy()).partition_loop(loop, ranges, finite)
            if kernel.chained or len(trial.program.body) == len(s.program.body):  # else tables cost more than they save
                return trial
        return s

    usual = partitioned(finite=False)
    if not is_finite or (finite := partitioned(finite=True)) is s or finite.program == usual.program:
        s.restore(usual)
    elif not (tables := [op for op in finite.program.operations.values() if op.name not in usual.program.operations]):
        s.restore(finite)
    else:
        options = [True, False] if _pays(kernel, tables) else [False, True]
        s.restore(partitioned(not kernel.is_ragged and s.choose("finite mask", options)))


def _pays(kernel: Kernel, tables: list[Operation]) -> bool:
    values = dict.fromkeys(kernel.program.signature.variables, _TYPICAL_EXTENT)

    def points_of(axes: tuple[Axis, ...]) -> int:
        return math.prod(substitute(axis.size, values).high for axis in axes)

    scores, points = points_of(kernel.op(kernel.mmas[0].name).spatial), max(points_of(op.axes) for op in tables)
    return kernel.size(kernel.chained[0].k) >= _MANY_KEYS and scores >= max(_MANY_SCORES, _SCORES_A_POINT * points)
