"""A workload as the tuner takes it: one task for each distinct kernel."""

from dataclasses import dataclass

from tilesched.arch.target import Target, find_target
from tilesched.autotune.api.graph import Graph
from tilesched.autotune.api.session import TuningSession
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.cost_model.dataset import Measurement
from tilesched.autotune.measure.runner import Problem
from tilesched.autotune.search.space import Space
from tilesched.autotune.workloads import Workload


@dataclass(frozen=True)
class Part:
    """A distinct kernel of a workload."""

    name: str
    """In the tables of measurements: the workload's or, if it has several kernels, as in `workload[output]`."""
    problem: Problem
    count: float = 1

    def space(self) -> Space:
        return Space(self.problem.operator, find_target(self.problem.target), None, {})


def parts_of(workload: Workload, target: Target) -> list[Part]:
    operator = workload.declare()
    if (graph := Graph.of(operator, target, None)) is None:
        return [Part(workload.name, Problem(operator, target.name, {}))]
    tasks = TuningSession(target, [], None, [], 0, print).add_kernels(graph, {})
    return [
        Part(f"{workload.name}[{kernel.signature.outputs[-1].name}]", task.problem, graph.counts[kernel])
        for kernel, task in tasks.items()
    ]


def workload_of(row: Measurement) -> str:
    return row.workload.partition("[")[0]


def written_again(row: Measurement, space: Space) -> Candidate | None:
    """The candidate for `row`, or None if the rule no longer produces it. A newer choice takes its first option."""
    candidate = space.realise(row.preferred)
    return candidate if candidate and row.preferred.items() <= dict(candidate.choices).items() else None
