"""An operator of several kernels, each distinct one of which is a workload of its own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilesched.arch.target import Target
from tilesched.autotune.log import Record
from tilesched.autotune.log.query import Point, Trial, best_first, records_at
from tilesched.autotune.search.space import Rule
from tilesched.errors import DeclarationError
from tilesched.frontend.operator import Operator
from tilesched.frontend.stages import rebuild
from tilesched.ir.program import Program
from tilesched.schedule.schedule import Schedule
from tilesched.schedules import cut, default_rule


@dataclass(frozen=True)
class Graph:
    start: Schedule
    """The schedule before its first kernel."""
    cuts: list[tuple[list[str], list[str]]]
    """The arguments of each `begin_kernel`."""
    kernels: list[Operator]
    """The operator of each of the `cuts`. Equal kernels are one object, with the names of the first."""

    @classmethod
    def of(cls, operator: Operator, target: Target, rule: Rule | None) -> Graph | None:
        """None if the operator is tuned whole: it is one kernel, or it has a rule of the user's."""
        if rule not in (None, default_rule) or len(cuts := cut(start := Schedule(operator, target))) < 2:
            return None
        s, kernels, distinct = start.copy(), [], dict[object, Operator]()
        for stages, recompute in cuts:
            s.begin_kernel(stages, recompute)
            if (declared := _as_declaration(s.program)) is None:
                return None
            kernel = Operator._of(declared, f"{operator.name}[{declared.signature.outputs[-1].name}]")
            kernels.append(distinct.setdefault((kernel.key, kernel.signature.variables), kernel))
            s.end_kernel()
        return cls(start, cuts, kernels)

    @property
    def operator(self) -> Operator:
        return self.start.operator

    @property
    def counts(self) -> Counter[Operator]:
        """How often each distinct kernel occurs."""
        return Counter(self.kernels)

    def composed(self, schedules: Mapping[Operator, Schedule]) -> Schedule:
        """The whole operator's schedule, from one for each distinct kernel."""
        s, traces = self.start.copy(), {kernel: schedule.trace.to_json() for kernel, schedule in schedules.items()}
        for arguments, kernel in zip(self.cuts, self.kernels, strict=True):
            s.begin_kernel(*arguments)
            s.replay(traces[kernel])
            s.end_kernel()
        return s

    def winning_whole(self, point: Point, records: Sequence[Trial], device: str | None = None) -> list[Trial]:
        """The records of the whole operator, if they outrank those of its kernels.

        A measured one does unless every kernel is measured too, and then their sum competes with it. A predicted one
        does only if no kernel has a record.
        """
        whole = records_at(self.operator, point, records)
        if (best := next(best_first(whole, device), None)) is None:
            return []
        bests = {x: next(best_first(records_at(x, point, records), device), None) for x in self.counts}
        if not best.device:
            return [] if any(bests.values()) else whole
        measured = {kernel: record for kernel, record in bests.items() if record and record.device}
        if len(measured) == len(bests):
            total = self.total(measured, self.operator, [])
            if next(best_first([total, replace(best, final=None)], device)) is total:
                return []
        return [record for record in whole if record.device]

    def total(self, bests: Mapping[Operator, Record], operator: Operator, trace: list[Any]) -> Record:
        """A record with the sum of the kernels' times. It is a prediction unless one GPU model measured them all."""
        seconds = sum((bests[x].seconds or bests[x].predicted_seconds or 0) * n for x, n in self.counts.items())
        device, *others = {record.device for record in bests.values()}
        if others or not device:
            return Record(operator, self.start.target.name, trace, "ok", predicted_seconds=seconds)
        return Record(operator, self.start.target.name, trace, "ok", device, seconds)


def _as_declaration(program: Program) -> Program | None:
    """A kernel's program as a log would hold it, if one can."""
    if any(op.store and not op.is_partial for op in program.operations.values()):
        return None
    try:
        declared = rebuild(program, {})
    except DeclarationError:  # it pads an operand by reading beyond it
        return None
    return declared if list(declared.by_name) == list(program.by_name) else None


def point_of(kernel: Operator, point: Point) -> dict[str, Any]:
    """The part of the graph's `point` that concerns a kernel."""
    return {variable.name: point[variable.name] for variable in kernel.signature.variables}
