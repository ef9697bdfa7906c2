"""The tables of runs that several calls of `restrict` have in common."""

from collections.abc import Sequence

from tilesched.ir.expr import Expr
from tilesched.ir.program import Axis, Buffer, Operation, Program
from tilesched.ir.reducer import Combiner
from tilesched.ir.runs import Cut
from tilesched.schedule.reindexing import is_alike
from tilesched.schedule.segments import Runs


class SharedRuns(Runs):
    """Reuses the stages of earlier calls, so that sums over the same runs have the same range, and can share a loop."""

    def __init__(self, program: Program, op: Operation, cuts: list[Cut], extent: Expr) -> None:
        super().__init__(program, op.name, cuts, extent)
        self.earlier = [x for x in program.body[: program.body.index(op)] if isinstance(x, Operation)]

    def add(self, choice: str, dtype: str, axes: Sequence[Axis], value: Expr, combiner: Combiner) -> Buffer:
        wanted = Operation(choice, tuple(axes), value, combiner)
        known = (self.program.by_name[x.name] for x in self.earlier if is_alike(x, wanted))
        return next((x for x in known if x.dtype == dtype), None) or super().add(choice, dtype, axes, value, combiner)
