"""Split and merge the axes of an operator's stages, so that reshapes vanish from between them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilesched.autotune.backend.graph.builder import Builder, Stage, whole
from tilesched.autotune.backend.graph.indices import (
    axis,
    is_size,
    quotient,
    reshaped,
    split,
    substituted,
    times,
    units_of,
)
from tilesched.ir.expr import ONE, Call, Expr, Load, Var
from tilesched.ir.rewrite import loads, rewrite_loads, walk


def regrouped(builder: Builder, stages: Sequence[Stage]) -> list[Stage]:
    """Each stage merges what axes it can, and then splits those that its sources or its readers have apart.

    Afterwards a load of one of the stages has that stage's name and dimensions.
    """
    own = {stage.name: _merged(builder, stage) for stage in stages}
    while True:
        values = {name: _direct(builder, stage.value, own) for name, stage in own.items()}
        if (found := next(_wanted_splits(own, values), None)) is None:
            return [replace(stage, value=values[name]) for name, stage in own.items()]
        name, position, unit = found
        own[name] = _split(builder, own[name], position, unit)


def _direct(builder: Builder, e: Expr, stages: Mapping[str, Stage]) -> Expr:
    def direct(load: Load) -> Load | None:
        if (stage := stages.get((view := builder.views[load]).buffer)) is None:
            return None
        indices = load.indices if view.shape == stage.shape else reshaped(load.indices, view.shape, stage.shape)
        return Load(stage.name, tuple(indices), load.dtype)

    return rewrite_loads(e, direct)


def _with_axes(stage: Stage, position: int, count: int, new: Sequence[Var], value: Expr) -> Stage:
    axes = [whole(var, stage.axes[position].reduced) for var in new]
    return replace(
        stage,
        axes=(*stage.axes[:position], *axes, *stage.axes[position + count :]),
        value=value,
        flexible=stage.flexible.union(new),
    )


def _merged(builder: Builder, stage: Stage) -> Stage:
    for d in reversed(range(len(stage.axes) - 1)):
        outer, inner = stage.axes[d : d + 2]
        if {outer.var, inner.var} <= stage.flexible and outer.reduced == inner.reduced:
            both = axis(times(outer.size, inner.size))
            digits = {outer.var: both // inner.size, inner.var: both % inner.size}
            value = builder.views.simplified(substituted(stage.value, digits))
            if set(digits.values()).isdisjoint(walk(value)):
                stage = _with_axes(stage, d, 2, [both], value)
    return stage


def _split(builder: Builder, stage: Stage, position: int, unit: Expr) -> Stage:
    old = stage.axes[position]
    outer, inner = axis(quotient(old.size, unit) or ONE), axis(unit)
    value = builder.views.simplified(substituted(stage.value, {old.var: times(outer, unit) + inner}))
    return _with_axes(stage, position, 1, [outer, inner], value)


def _wanted_splits(stages: Mapping[str, Stage], values: Mapping[str, Expr]) -> Iterator[tuple[str, int, Expr]]:
    def splits(stage: Stage, position: int, unit: Expr) -> bool:
        old = stage.axes[position]
        return old.var in stage.flexible and quotient(old.size, unit) not in (None, ONE)

    def is_pinned(name: str, position: int) -> bool:
        """Whether an axis runs along one that cannot be split, as in a matmul's epilogue."""
        var = stages[name].axes[position].var
        reads = ((x.buffer, d) for x in loads(values[name]) for d, index in enumerate(x.indices) if index is var)
        return var not in stages[name].flexible or any(x in stages and is_pinned(x, d) for x, d in reads)

    for name, stage in stages.items():
        positions: dict[Expr, int] = {x.var: d for d, x in enumerate(stage.axes)}
        for node in walk(values[name]):
            if isinstance(node, Call) and node.op in ("floordiv", "mod") and node.args[0] in positions:
                position, unit = positions[node.args[0]], node.args[1]
                if is_size(unit) and splits(stage, position, unit):
                    yield name, position, unit
        for load in (x for x in loads(values[name]) if x.buffer in stages):
            for d, index in enumerate(load.indices):
                for unit in units_of(index):
                    if splits(stages[load.buffer], d, unit) and split(index, unit) and not is_pinned(load.buffer, d):
                        yield load.buffer, d, unit
