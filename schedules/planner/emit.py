"""The emitter: a kernel's loop nest, from its labels and a policy's tile sizes, by the public primitives."""

import math
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import reduce

from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import dependents
from tilesched.ir.program import Operation
from tilesched.ir.rewrite import loads
from tilesched.schedule.handles import Loop, Stage
from tilesched.schedule.memo import memoised
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.chains.crossing import with_atomic_sums
from tilesched.schedules.planner.combine import balancing_blocks, stream_parts
from tilesched.schedules.planner.groups import segment_sequences
from tilesched.schedules.planner.kernel import Kernel
from tilesched.schedules.planner.labels import Label
from tilesched.schedules.planner.masks import skip_masked
from tilesched.schedules.planner.matmuls import promoted


@dataclass(frozen=True)
class Tiling:
    sizes: dict[Label, int]
    """A label of the grid that is not here has tiles of 1. Another that is here is streamed, or padded if it fits."""
    cluster: dict[Label, int] = field(default_factory=dict)
    pair: bool = False
    parts: int | None = None
    """The blocks that share the stream. By default, as many as suit its matmuls."""


@dataclass(frozen=True)
class Nest:
    """The loops of a tiled kernel."""

    kernel: Kernel
    grid: list[Loop]
    """Those for `launch` to give to blocks."""
    tile: Loop | None
    """The innermost of the grid's and the cluster's. A kernel with a single result element has none."""
    stream: Loop | None = None
    band: int | None = None
    is_split: bool = False
    """Several blocks share the stream."""

    @property
    def innermost(self) -> Loop:
        loop = self.stream or self.tile
        assert loop
        return loop


def on_chip(s: Schedule, kernel: Kernel, names: Iterable[str]) -> Kernel:
    """Compute these stages into registers. The kernel reads them there, and a copy stores those that are results."""
    for name in names:
        new = s.cache_write(name, "register").name
        if s.program.readers(name):
            s.compute_inline(name)
        copy, kernel = kernel.spatial(name), kernel.with_stage(s.program, new, kernel.labels[name])
        kernel = kernel.with_stage(s.program, name, copy)
        kernel = replace(kernel, coarse=kernel.coarse | {new}) if name in kernel.coarse else kernel
        matmuls = kernel.mmas, kernel.short, kernel.chained
        groups = (tuple(replace(x, name=new) if x.name == name else x for x in own) for own in matmuls)
        kernel = replace(kernel, mmas=next(groups), short=next(groups), chained=next(groups))
    return kernel


@memoised
def with_accumulators(s: Schedule, kernel: Kernel) -> Kernel:
    """Keep the reductions of a matmul kernel apart from its results, and promote the sums that need it."""
    atomic = [x.name for x in kernel.crossed]
    read = [name for name in kernel.coarse if s.program.readers(name)]
    kernel = on_chip(s, kernel, [x for x in kernel.results if (kernel.op(x).combiner or x in read) and x not in atomic])
    mmas = []
    for x in kernel.mmas:
        if not kernel.chained and (inner := promoted(s, x.name)) != x.name:
            labels = (x.k, *kernel.labels[x.name][:-1], -1 - x.k)
            kernel = kernel.with_stage(s.program, inner, labels)
            kernel = kernel.with_stage(s.program, x.name, (*kernel.spatial(inner)[1:], x.k))
            x = replace(x, name=inner, total=x.name)
        mmas.append(x)
    if len({x.total and kernel.op(x.name).axes[-1].size for x in mmas}) > 1:
        raise ScheduleError("matmuls that share a mainloop must be promoted alike.")
    return replace(kernel, mmas=tuple(mmas))


def cut(s: Schedule, kernel: Kernel, stages: Iterable[str], label: Label, size: int) -> Loop:
    """One loop over the tiles of a label, around all of `stages`."""
    shares = {x.total: kernel.size(x.k) for x in kernel.crossed if label == kernel.rows}  # their axis counts tiles
    first, *others = (
        s.split(kernel.axis(name, label), size // shares.get(name, kernel.run_of(name, label)))[0] for name in stages
    )
    return reduce(s.merge_loops, others, first)


def emit_loops(s: Schedule, kernel: Kernel, tiling: Tiling) -> Nest:
    """Tile the results, and compute every other stage in the innermost loop that moves its tile."""
    sizes, cluster = tiling.sizes, {label: count for label, count in tiling.cluster.items() if count > 1}
    kernel = with_atomic_sums(s, kernel, sizes[kernel.rows]) if kernel.crossed else kernel
    grid = [_tile_results(s, kernel, x, sizes.get(x, 1) * cluster.get(x, 1)) for x in kernel.grid]
    ranks = [cut(s, kernel, kernel.results, label, sizes[label]) for label in cluster]
    band = None
    if kernel.mmas and kernel.stream is None and kernel.columns in kernel.grid:
        grid, band = _in_bands(s, kernel, grid, tiling)
    for rank in ranks:
        s.cluster(rank, tiling.pair and rank is ranks[0])
    if not grid and all(kernel.labels[name] for name in kernel.results):  # one block, but a loop to put stages in
        axes = [(x, min(kernel.labels[x], key=lambda label: label == kernel.stream)) for x in kernel.results]
        grid = [reduce(s.merge_loops, [s.split(kernel.axis(x, y), max(kernel.size(y), 1))[0] for x, y in axes])]
    for label in {x.n for x in kernel.chained} - set(kernel.grid):
        for name in (x for x in kernel.results if label in kernel.labels[x] and sizes[label] > kernel.size(label)):
            s.unroll(s.split(kernel.axis(name, label), sizes[label])[0])

    tile = (ranks or grid)[-1] if grid else None
    runs = [x.name for x in kernel.mmas if x.total]
    stages = [name for name in kernel.labels if name not in (*kernel.results, *runs)]
    if tile is None:
        kernel = on_chip(s, kernel, [x for x in stages if s.program.by_name[x].memory == "global"])
    else:
        for name in reversed(stages):
            s.compute_at(name, tile)
    for name in (name for name in kernel.labels if name in kernel.coarse and kernel.op(name).combiner):
        s.unroll(s.split(kernel.axis(name, kernel.columns), 1)[0])  # a run at a time, so that its registers are known
    nest = Nest(kernel, grid, tile, band=band)
    if kernel.stream is None:
        return nest
    if kernel.chained and segment_sequences(s, Stage(kernel.chained[0].name)):
        tiling = replace(
            tiling, parts=1
        )  # the number of tiles, by which splits are chosen, is known only on the device
    loop = _stream(s, kernel, stages, kernel.stream, sizes[kernel.stream])
    if not (tiling.parts or tiling.pair) and (blocks := balancing_blocks(s, kernel, [*grid, *ranks], loop)):
        with suppress(ScheduleError):  # more than its reductions is needed after it
            block = s.balance(loop, blocks)
            tile = s.loops(kernel.mmas[0].name)[1 + len(ranks)]
            return Nest(_with_partial_results(s, kernel, block), [block], tile, loop, is_split=True)
    parts = tiling.parts or (
        1 if tiling.pair or kernel.crossed else stream_parts(s, kernel, [*grid, *ranks], loop, sizes)
    )
    if parts == 1:
        return replace(nest, stream=loop)
    part = s.rfactor(loop, parts)
    return Nest(_with_partial_results(s, kernel, part), [*grid, part], part, loop, is_split=True)


def _tile_results(s: Schedule, kernel: Kernel, label: Label, size: int) -> Loop:
    """Where blocks share out a chain's columns, each also stores the results that have none, such as a log-sum-exp."""
    loop = cut(s, kernel, [name for name in kernel.results if label in kernel.labels[name]], label, size)
    for name in (name for name in kernel.results if label not in kernel.labels[name]):
        s.compute_at(name, loop)
    return loop


def _in_bands(s: Schedule, kernel: Kernel, grid: list[Loop], tiling: Tiling) -> tuple[list[Loop], int]:
    """Order the tiles of a GEMM so that blocks which run together share operands in L2."""
    spans = {x: tiling.sizes[x] * tiling.cluster.get(x, 1) for x in (kernel.rows, kernel.columns)}
    counts = dict(zip("mn", (-(-kernel.size(x) // span) for x, span in spans.items()), strict=True))
    bands = [(axis, band) for band in (8, 4, 16, 2, 32) for axis in counts if band < 2 * counts[axis]]
    blocks = counts["m"] * counts["n"] * math.prod(tiling.cluster.values())
    one_wave = len(grid) == 2 and blocks <= s.target.device.sms
    banded, band = s.choose("band", bands[: 1 if one_wave else None] or [("m", 1)])
    if banded == "n":
        s.reorder(grid[-1], grid[-2])
        return [*grid[:-2], grid[-1], grid[-2]], band
    return grid, band


def _stream(s: Schedule, kernel: Kernel, stages: list[str], label: Label, step: int) -> Loop:
    """One loop around all that runs along `label`. Sums that need a maximum over it run online."""
    sinks = [x for x in kernel.labels if label in (kernel.labels[x] if x in kernel.results else kernel.reduced(x))]
    leader = next((name for name in sinks if kernel.op(name).combiner == "max"), sinks[0])
    online = [name for name in dependents(s.program, [leader]) if name in sinks]
    loop = cut(s, kernel, [leader, *(x for x in sinks if x != leader and x not in online)], label, step)
    if online:
        s.online_reduce(online, loop)
    inside: dict[str, Loop] = {}
    for x in kernel.chained:  # the terms of a split operand
        for term in (label for label in kernel.reduced(x.name) if label != x.k):
            s.unroll(term_loop := s.split(kernel.axis(x.name, term), 1)[0])
            inside.setdefault(kernel.operands(x)[0].buffer, term_loop)
    for name in reversed(stages):
        if label in kernel.spatial(name) and loop not in s.loops(name):
            s.compute_at(name, inside.get(name, loop))
    if kernel.chained and len(kernel.mmas) > 1:
        _issue_early(s, kernel, loop)
    skip_masked(s, kernel, loop)
    return loop


def _issue_early(s: Schedule, kernel: Kernel, loop: Loop) -> None:
    """Issue all the scores' matmuls at once. The work on each, the most first, then overlaps those after it."""
    body = [op.name for op in loop.find(s.program).body if isinstance(op, Operation)]
    later = {x.name: dependents(s.program, [x.name]) for x in kernel.mmas if x.name in body}
    scores = sorted(later, key=lambda name: -len(later[name]))

    def last_awaited(name: str) -> int:
        return max((n for n, x in enumerate(scores) if name in later[x]), default=0)

    wanted = [*scores, *sorted((name for name in body if name not in scores), key=last_awaited)]
    for n, name in enumerate(wanted):
        with suppress(ScheduleError):  # it is tied to the state of an online reduction
            if body[n] != name:
                s.compute_before(name, body[n])
                body.insert(n, body.pop(body.index(name)))


def _with_partial_results(s: Schedule, kernel: Kernel, part: Loop) -> Kernel:
    """The kernel after `rfactor` of its stream, which stores each reduction, and leaves what followed to a merge."""
    inside = [name for name in s.program.operations if part in s.loops(name)]
    split, labels = max(kernel.extents) + 1, dict[str, tuple[Label, ...]]()
    for op in map(s.program.operations.__getitem__, inside):
        if op.name in kernel.labels:
            own = kernel.labels[op.name]
            labels[op.name] = own if len(own) == len(op.axes) else (split, *own)
        elif s.program.by_name[op.name].memory == "global":
            labels[op.name] = labels[op.sources[0]][: len(op.axes)]
    labels |= {x.name: kernel.labels[x.name] for x in kernel.mmas if x.total}
    results = tuple(name for name in labels if s.program.by_name[name].memory == "global")
    extents = kernel.extents | {split: part.find(s.program).stop}
    return replace(kernel, program=s.program, labels=labels, extents=extents, results=results)


def _is_dynamic(s: Schedule, nest: Nest, is_packed: bool) -> bool:
    """Whether blocks take whichever tile is free. No fixed order shares out all packed sequences evenly."""
    if s.target.supports("launch control"):
        return s.choose("launch control", [is_packed, not is_packed])
    is_alone = not any(loop.find(s.program).kind == "cluster" for loop in s.loops(nest.kernel.matmuls[0].name))
    return is_packed and is_alone and s.target.supports("suspended wait") and s.choose("dynamic", [True, False])


def launch(s: Schedule, nest: Nest) -> None:
    """Give the tiles to blocks: persistent ones, if there are matmuls.

    Where a mask makes a stream's length vary, bands of the other axes walk from short tiles to long ones and back,
    so that each block gets a like share of both. Packed sequences take such bands too.
    """
    if not nest.grid:
        return
    (*others, last), kernel, band = nest.grid, nest.kernel, nest.band
    is_packed = bool(loads(last.find(s.program).stop))
    is_looked_up = nest.is_split or (kernel.is_ragged and not is_packed)  # such kernels look up their own loops
    if kernel.chained and nest.stream and not is_looked_up:
        uneven = last.find(s.program).var in nest.stream.find(s.program).stop.variables
        while len(others) > 1:
            others[:2] = [s.fuse(others[0], others[1])]
        if uneven and others:
            count = others[0].find(s.program).stop.high
            band = s.choose("band", [b for b in (8, 4, 16, 2, 32, 64, 128, 1) if b <= max(count, 1)])
    s.bind([*others, last])
    if kernel.matmuls:
        s.persist(last, _is_dynamic(s, nest, is_packed and bool(kernel.chained)))
    if band:
        s.rasterize(others[-1], last, band)
