"""Divide a captured graph into regions, each of which becomes an `Operator`, and put them in order.

A region is what is connected within one level: matmuls, say, with their epilogues and the norm after them. The planner
cuts it into kernels. The layers of a model give equal regions, which are compiled once.
"""

import heapq
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from tilesched.autotune.backend.graph.builder import Builder, Stage
from tilesched.autotune.backend.graph.indices import reshaped, substituted
from tilesched.ir.expr import Call, Expr, Load
from tilesched.ir.rewrite import rewrite

_MOST_STAGES = 64
_MOST_SIBLINGS = 3
_TINY, _BATCH = 2**17, 8  # points of a stage; regions in a batch
_LARGEST_SINKING_REPEAT = 2  # how many times over a reader may use each element of a stage that moves to its level


@dataclass(eq=False)
class Region:
    stages: list[Stage]
    outputs: list[str]
    sources: list[str]
    updates: dict[str, str] = field(default_factory=dict)
    """The outputs that may overwrite an input of the graph, each with that input."""

    @property
    def position(self) -> int:
        return max(stage.position for stage in self.stages)


def regions_of(builder: Builder, wanted: Collection[str]) -> list[Region]:
    """The regions that compute the stages `wanted`."""
    sources = {name: builder.sources(*stage.loads) for name, stage in builder.stages.items()}
    readers: dict[str, list[Stage]] = {name: [] for name in wanted}
    for name, stage in reversed(builder.stages.items()):
        if name in readers:
            for source in sources[name]:
                readers.setdefault(source, []).append(stage)
    stages = [stage for name, stage in builder.stages.items() if name in readers]
    _sink(builder, stages, sources, readers, wanted)
    found = []
    for group in _batched(builder, _connected(builder, stages, sources), readers):
        for first in range(0, len(group), _MOST_STAGES):
            own = {stage.name: stage for stage in group[first : first + _MOST_STAGES]}
            outputs = [x for x in own if x in wanted or any(reader.name not in own for reader in readers[x])]
            outside = list(dict.fromkeys(x for name in own for x in sources[name] if x not in own))
            found.append(Region(_unrounded(builder, own, outputs, readers), outputs, outside))
    return found


def _sink(
    builder: Builder,
    stages: Sequence[Stage],
    sources: Mapping[str, list[str]],
    readers: Mapping[str, list[Stage]],
    wanted: Collection[str],
) -> None:
    """Move an elementwise stage that is nobody's epilogue to the level of its readers, where it can stay on chip."""
    points = partial(_points, builder)
    follows: set[str] = set()
    for stage in stages:
        is_epilogue = any(x in follows and builder.level_of(x) == stage.level for x in sources[stage.name])
        if stage.anchors or stage.combiner or is_epilogue:
            follows.add(stage.name)
    for stage in reversed(stages):
        own = readers[stage.name]
        if stage.sinks and own and stage.name not in wanted:
            stage.level = min(x.level for x in own)
        if stage.name in follows or stage.name in wanted or any(not x.flexible or x.anchors for x in own):
            continue
        if len({x.level for x in own}) == 1 and max(map(points, own)) <= _LARGEST_SINKING_REPEAT * points(stage):
            stage.level = own[0].level


def _connected(builder: Builder, stages: Sequence[Stage], sources: Mapping[str, list[str]]) -> list[list[Stage]]:
    """Matmuls with a common first operand count as connected, since they may share a kernel."""
    leaders = {stage.name: stage.name for stage in stages}

    def leader(name: str) -> str:
        while leaders[name] != name:
            leaders[name] = name = leaders[leaders[name]]
        return name

    siblings: dict[object, list[str]] = {}
    for stage in stages:
        linked = [x for x in sources[stage.name] if x in leaders and builder.level_of(x) == stage.level]
        if stage.anchors and stage.combiner == "add" and len(stage.axes) <= 3:
            a = stage.loads[0]
            group = siblings.setdefault((stage.level, a.buffer, stage.axes[0].var in a.indices[:1]), [])
            group.append(stage.name)
            linked.append(group[(len(group) - 1) // _MOST_SIBLINGS * _MOST_SIBLINGS])
        for other in linked:
            leaders[leader(other)] = leader(stage.name)
    groups: dict[str, list[Stage]] = {}
    for stage in stages:
        groups.setdefault(leader(stage.name), []).append(stage)
    return list(groups.values())


def _batched(builder: Builder, groups: list[list[Stage]], readers: Mapping[str, list[Stage]]) -> list[list[Stage]]:
    """Tiny regions of one level become one, whose kernels then share a launch. Those that nothing reads come last."""
    batches: dict[object, list[list[Stage]]] = {}
    for n, group in enumerate(groups):
        is_tiny = all(not x.anchors and _points(builder, x) <= _TINY for x in group)
        is_read = any(reader not in group for x in group for reader in readers[x.name])
        batches.setdefault((group[0].level, is_read) if is_tiny else n, []).append(group)
    return [
        sorted((stage for group in own[first : first + _BATCH] for stage in group), key=lambda x: x.number)
        for own in batches.values()
        for first in range(0, len(own), _BATCH)
    ]


def _points(builder: Builder, stage: Stage) -> int:
    return builder.points([x.var for x in stage.axes if all(var.kind == "size" for var in x.size.variables)])


def _unrounded(
    builder: Builder, stages: Mapping[str, Stage], outputs: Collection[str], readers: Mapping[str, list[Stage]]
) -> list[Stage]:
    """An epilogue reads a matmul's accumulator, unless the rounded result is stored anyway."""
    skipped = {
        name: stage
        for name, stage in stages.items()
        if stage.rounds and name not in outputs and all(x.flexible and not x.anchors for x in readers[name])
    }

    def unrounded(e: Expr) -> Expr | None:
        match e:
            case Call("cast", (Load() as load,), "float32") if stage := skipped.get(builder.views[load].buffer):
                indices = reshaped(load.indices, builder.views[load].shape, stage.shape)
                value = substituted(
                    stage.value.children[0], dict(zip((x.var for x in stage.axes), indices, strict=True))
                )
                return builder.views.simplified(value)
        return None

    if not skipped:
        return list(stages.values())
    changed = [replace(stage, value=rewrite(stage.value, unrounded)) for stage in stages.values()]
    read = {x for stage in changed for x in builder.sources(stage.value)}
    return [stage for stage in changed if stage.name not in skipped or stage.name in read]


def reaches(start: Hashable, goal: Hashable, before: Mapping[Any, Iterable[Any]]) -> bool:
    """Whether `start` needs `goal`."""
    seen, waiting = {start}, [start]
    while waiting and goal not in seen:
        fresh = set(before[waiting.pop()]) - seen
        seen |= fresh
        waiting += fresh
    return goal in seen


def in_order(before: Mapping[Any, Collection[Any]], positions: Mapping[Any, int]) -> list[Any]:
    """Each step after those `before` it, and otherwise by position, which keeps the captured graph's use of memory."""
    steps, numbers = list(before), {step: n for n, step in enumerate(before)}
    waiting, after = {step: len(set(before[step])) for step in steps}, {step: list[Any]() for step in steps}
    for step in steps:
        for earlier in set(before[step]):
            after[earlier].append(step)
    ready, found = sorted((positions[step], numbers[step]) for step in steps if not waiting[step]), []
    while ready:
        found.append(step := steps[heapq.heappop(ready)[1]])
        for later in after[step]:
            waiting[later] -= 1
            if not waiting[later]:
                heapq.heappush(ready, (positions[later], numbers[later]))
    assert len(found) == len(steps), "the regions form a cycle"
    return found
