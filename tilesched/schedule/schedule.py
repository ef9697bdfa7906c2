"""`Schedule`: the primitives as methods, each call recorded in a trace."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, overload

from tilesched.arch.target import Target
from tilesched.errors import ScheduleError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import canonical
from tilesched.ir.printer import show_program
from tilesched.ir.program import Program
from tilesched.ir.ranges import clip_ranges
from tilesched.ir.scans.folds import misplaced_scan, scan_of
from tilesched.ir.text import listing, unique
from tilesched.schedule import (
    algebra,
    aligning,
    balancing,
    chunking,
    collectives,
    grid,
    hardware,
    interleaving,
    kernels,
    lazy_rescale,
    loops,
    magnitudes,
    memories,
    online,
    overlap,
    partition,
    phases,
    placement,
    reindexing,
    restricting,
    reusing,
    scattering,
    segments,
    split_k,
    staging,
    terms,
    updating,
    widening,
)
from tilesched.schedule.arguments import (
    as_axis,
    as_loop,
    as_loop_or_axis,
    as_loops,
    as_operator,
    as_stage,
    described,
    no_such_method,
    plain,
)
from tilesched.schedule.handles import Loop, Refusal, Stage, StageAxis
from tilesched.schedule.scans import carrying, chunked_scans, looking_back
from tilesched.schedule.targets import resolve_target
from tilesched.schedule.trace import Step, Trace, decode

T = TypeVar("T")
Chooser = Callable[[str, list[Any]], Any]
StageLike = Any
"""A `Stage`, a tensor's name, or the TE tensor itself."""

PRIMITIVES = frozenset(
    "choose split reorder fuse unroll bind cluster persist rasterize compute_at compute_inline cache_read cache_write "
    "swizzle pipeline tensorize specialize hoist_factors round_to extract_operand fold_scale online_reduce "
    "partition_loop merge_loops delay take_turns set_memory store_in relax_maximum rfactor repack segment "
    "gather pack split_operand align unflatten mask_gather recompute materialize begin_kernel end_kernel "
    "scatter compute_before reuse chunk sign_magnitude polynomial_exp store_across flatten restrict "
    "chunk_scan carry look_back split_phases store_changes permute widen interleave balance".split()
)


class Schedule:
    """How to run `operator` on `target`. `print(s)` shows the program, and `print(s.trace)` the calls so far.

    A primitive that refuses raises `ScheduleError` and changes nothing. Where one takes stages, it takes one
    or a list. `chooser` answers `choose`; without it, each choice is its first option.
    """

    def __init__(self, operator: Operator, target: str | Target | None = None, chooser: Chooser | None = None) -> None:
        self.operator, self.target = as_operator(operator), resolve_target(target)
        self.program, self.trace = clip_ranges(operator.program), Trace()
        self._chooser = chooser
        self._has_scans = bool(self.program.loops) or any(map(scan_of, self.program.operations.values()))

    def __str__(self) -> str:
        return show_program(self.program)

    def __repr__(self) -> str:
        return f"<Schedule of {self.operator.name} for {self.target}, {len(self.trace.steps)} steps>"

    if not TYPE_CHECKING:  # or a type checker would accept any name

        def __getattr__(self, name: str) -> Any:
            if name.startswith("_"):  # copying asks for several such names, and is done for every candidate
                raise AttributeError(name)
            raise no_such_method(name, [method for method in dir(self) if not method.startswith("_")])

    def copy(self) -> Schedule:
        return copy.copy(self)

    def restore(self, saved: Schedule) -> None:
        """Take the state of a copy, to undo or to adopt what was tried."""
        self.program, self.trace = saved.program, saved.trace

    def replay(self, steps: Sequence[Sequence[Any]]) -> Schedule:
        """Apply the result of `trace.to_json()`, and return this schedule."""
        trial = self.copy()
        try:
            for primitive, arguments, keywords in steps:
                if primitive not in PRIMITIVES:
                    raise ScheduleError(f"replay: {primitive!r} is no primitive of this version of tilesched.")
                if primitive == "round_to":  # a trace that does not say so comes from a rule that rounded unasked
                    keywords = {"checked": True, **keywords}
                getattr(trial, primitive)(
                    *decode(arguments, trial.program), **{k: decode(v, trial.program) for k, v in keywords.items()}
                )
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise ScheduleError(f"replay: the trace does not fit {self.operator.name} ({error}).") from None
        self.restore(trial)
        return self

    # Looking at the program

    def stage(self, stage: StageLike) -> Stage:
        return self._stage("stage", stage)

    def axes(self, stage: StageLike) -> tuple[StageAxis, ...]:
        """A stage's axes: those of its result, then the reduced ones."""
        handle = self._stage("axes", stage)
        op = _named("axes", lambda: handle.operation(self.program))
        return tuple(StageAxis(handle, n, axis.var.name) for n, axis in enumerate(op.axes))

    def loops(self, stage: StageLike) -> tuple[Loop, ...]:
        """The loops around a stage, outermost first."""
        op = _named("loops", lambda: self._stage("loops", stage).operation(self.program))
        return tuple(Loop(loop.var.name) for loop in self.program.paths[op.name])

    def shared_bytes(self, stages: StageLike) -> int:
        """The shared memory that some shared buffers take, with all their pipeline stages."""
        ops = _named(
            "shared_bytes", lambda: [stage.operation(self.program) for stage in self._stages("shared_bytes", stages)]
        )
        return sum(memories.shared_bytes(self.program, op.name) for op in ops)

    def tmem_columns(self, stages: StageLike) -> int:
        """The columns that some buffers in TMEM take, with all their pipeline stages."""
        ops = _named(
            "tmem_columns", lambda: [stage.operation(self.program) for stage in self._stages("tmem_columns", stages)]
        )
        return sum(memories.tmem_columns(self.program, op.name) for op in ops)

    def choose(self, name: str, options: Sequence[T]) -> T:
        """One of `options` (numbers, strings, booleans, None, or tuples of them), for a tuner to decide."""
        if not isinstance(name, str) or not isinstance(options, list | tuple | range):
            raise ScheduleError("choose: give a name and then a list, as in s.choose('rows', [64, 128]).")
        values = [plain(option) for option in options]
        if not values:
            raise ScheduleError(f"choose: {name} has no options.")
        name = unique(name, self.trace.choices)
        value: T = self._chooser(name, values) if self._chooser and len(values) > 1 else values[0]
        self.trace = Trace((*self.trace.steps, Step("choose", (name, values), {}, value, self.program)))
        return value

    # Loops

    def split(self, axis: StageAxis | Loop, factor: int) -> tuple[Loop, Any]:
        """Cut an axis into tiles of `factor`. Returns the new loop, and the axis, now a tile long.

        Given a loop, returns an outer and an inner loop. Edges are guarded.
        """
        return self._apply(loops.split, as_loop_or_axis("split", axis), plain(factor))

    def reorder(self, *order: Loop | Sequence[Loop]) -> None:
        """Permute nested loops into the order given, outermost first."""
        self._apply(loops.reorder, as_loops("reorder", order))

    def fuse(self, outer: Loop, inner: Loop) -> Loop:
        """Make one loop of two that are directly nested."""
        return self._apply(loops.fuse, as_loop("fuse", outer), as_loop("fuse", inner))

    def unroll(self, loop: Loop) -> None:
        """Write out a loop's iterations. Loops that step through registers are unrolled without being asked."""
        self._apply(loops.unroll, as_loop("unroll", loop))

    def merge_loops(self, first: Loop, second: Loop) -> Loop:
        """Run two neighbouring loops of one extent as one, which keeps the first's name."""
        return self._apply(placement.merge_loops, as_loop("merge_loops", first), as_loop("merge_loops", second))

    def partition_loop(self, loop: Loop, ranges: bool = False, finite: bool = False) -> None:
        """Skip the steps of a reduction that a condition rules out, and test it only in tiles that it cuts.

        With `ranges`, bounds that a tensor gives for each step make a range of steps, and not a list.
        With `finite`, a mask of a large finite value skips steps too, wherever that cannot change the result.
        """
        options = {"ranges": bool(ranges) or None, "finite": bool(finite) or None}
        self._apply(partition.partition_loop, as_loop("partition_loop", loop), **options)

    def segment(self, loop: Loop, staged: bool = False) -> Stage:
        """Start the tiles of `loop` anew wherever an index that its stages look up by the row changes.

        That index must come from comparing the row with bounds, such as the ends of groups. It is then one number for
        a whole tile. Returns the stage that lists the tiles, from which the loop also takes its extent. With
        `staged`, more stages make that list with less work, which pays if they share one launch.
        """
        return self._apply(segments.segment, as_loop("segment", loop), staged=bool(staged) or None)

    # Reindexing

    def pack(self, axis: StageAxis, group: int, into: StageAxis | None = None) -> None:
        """Let `axis` count groups of `group`, whose members become rows: those of a new axis, or more of `into`.

        The stages that follow are packed alike. An output is then copied from a packed stage.
        """
        rows = None if into is None else as_axis("pack", into)
        self._apply(reindexing.pack, as_axis("pack", axis), plain(group), into=rows)

    def gather(self, stage: StageLike, reader: StageLike, place: int | None = None) -> Stage:
        """Let `reader` read a copy that is indexed by its own axes, such as a paged tensor's rows in their order.

        Place the copy with `compute_at` and `set_memory`. Readers that gather alike get the same one.
        `place` says which access is meant, if the reader has several.
        """
        stages = self._stage("gather", stage), self._stage("gather", reader)
        return self._apply(reindexing.gather, *stages, place=plain(place))

    def align(self, stage: StageLike, source: StageLike) -> None:
        """Give an elementwise stage the axes of `source`, which it reads through a reshape, slice or transpose.

        It can then share the tiles of `source`, and stores each element through an index.
        """
        self._apply(aligning.align, self._stage("align", stage), self._stage("align", source))

    def unflatten(self, axis: StageAxis, factor: int) -> Stage:
        """Make two dimensions of one, the inner `factor` long, and return the stage. An output is copied from it."""
        return self._apply(aligning.unflatten, as_axis("unflatten", axis), plain(factor))

    def flatten(self, axes: Sequence[StageAxis]) -> Stage:
        """Make one axis of several, the first outermost, and return the stage. An output is copied from it."""
        given = axes if isinstance(axes, list | tuple) else [axes]
        return self._apply(aligning.flatten, [as_axis("flatten", axis) for axis in given])

    def permute(self, stage: StageLike, order: Sequence[int]) -> Stage:
        """Store a stage with its dimensions in another order, and return it. An output is copied from it."""
        return self._apply(aligning.permute, self._stage("permute", stage), plain(order))

    def split_phases(self, stage: StageLike) -> Stage:
        """Let a convolution of an image with zeros between its pixels skip them, with an axis for the stride's phase.

        Returns the stage. An output is copied from it.
        """
        return self._apply(phases.split_phases, self._stage("split_phases", stage))

    def mask_gather(self, stage: StageLike, reader: StageLike) -> Stage:
        """Turn a read of `stage` at an index from a tensor into a masked sum along that dimension, and return it."""
        return self._apply(aligning.mask_gather, self._stage("mask_gather", stage), self._stage("mask_gather", reader))

    def recompute(self, stage: StageLike, reader: StageLike) -> tuple[Stage, ...]:
        """Give `reader` a stage of its own for each place where it reads `stage`, which computes just that part."""
        return self._apply(aligning.recompute, self._stage("recompute", stage), self._stage("recompute", reader))

    def reuse(self, stage: StageLike, twin: StageLike) -> None:
        """Let the readers of `stage` read `twin`, which is declared alike, perhaps transposed. Unread stages go."""
        self._apply(reusing.reuse, self._stage("reuse", stage), self._stage("reuse", twin))

    # Kernels

    def materialize(self, stage: StageLike, why: str, rounded: bool = True) -> Stage:
        """Record why a stage goes through global memory, and with `rounded`, store it in its declared type.

        Returns the stage that computes it: a new one, if a float32 accumulator is then rounded.
        """
        return self._apply(
            kernels.materialize, self._stage("materialize", stage), why, rounded=None if rounded else False
        )

    def chunk(self, axis: StageAxis, size: int) -> Stage:
        """Compute a large stage `size` indices of `axis` at a time, and return the stage that holds one such chunk.

        The launches that make and use it are repeated for each chunk. Sums over the axis are added to in that order.
        """
        return self._apply(chunking.chunk, as_axis("chunk", axis), plain(size))

    def begin_kernel(self, stages: StageLike, recompute: StageLike = ()) -> None:
        """Until `end_kernel`, see only these stages, as an operator whose outputs are what others need of them.

        The kernel gets copies of its own of the stages in `recompute`.
        """
        copied = self._stages("begin_kernel", recompute) or None
        self._apply(kernels.begin_kernel, self._stages("begin_kernel", stages), recompute=copied)

    def end_kernel(self) -> None:
        """Put the kernel, as scheduled, back among the other stages."""
        if not (opened := self.trace.open_kernels):
            raise ScheduleError("end_kernel: no kernel has been begun.")
        begin = opened[-1]

        def end_kernel(program: Program) -> tuple[Program, None]:
            own, copied = (
                [x.name for x in group] for group in (begin.arguments[0], begin.keywords.get("recompute", ()))
            )
            return kernels.end_kernel(program, begin.before, own, copied), None

        self._apply(end_kernel)

    # The grid

    def bind(self, loop: Loop | Sequence[Loop], level: str = "block") -> None:
        """Give each iteration of the outermost loops to a block of its own."""
        self._apply(grid.bind, as_loops("bind", [loop]), level)

    def cluster(self, loop: Loop, pair: bool = False) -> None:
        """Give a short loop to the blocks of a cluster. TMA loads that do not depend on it are multicast.

        With `pair`, its two blocks run one 2-CTA MMA: each has its own rows, and loads half of the B operand.
        """
        self._apply(grid.cluster, self.target, as_loop("cluster", loop), pair=bool(pair) or None)

    def persist(self, loop: Loop, dynamic: bool = False) -> None:
        """Make the kernel persistent: launch only as many blocks as are resident, and loop them over the tiles.

        With `dynamic`, a block that ends a tile takes the next free one, by cluster launch control or from a counter.
        """
        self._apply(grid.persist, self.target, as_loop("persist", loop), dynamic=bool(dynamic) or None)

    def rasterize(self, outer: Loop, inner: Loop, band: int) -> None:
        """Visit tiles in bands of `band` iterations of `outer`, so that blocks running together share operands."""
        self._apply(grid.rasterize, as_loop("rasterize", outer), as_loop("rasterize", inner), plain(band))

    # Where stages are computed

    def compute_at(self, stage: StageLike, loop: Loop) -> None:
        """Compute in each iteration of `loop` just what it reads of `stage`: in registers, unless that is shared."""
        self._apply(placement.compute_at, self._stage("compute_at", stage), as_loop("compute_at", loop))

    def compute_before(self, stage: StageLike, other: StageLike) -> None:
        """Move a stage up its loop to just before another stage or a loop, as to issue a matmul or a load early."""
        before = other if isinstance(other, Loop) else self._stage("compute_before", other)
        self._apply(placement.compute_before, self._stage("compute_before", stage), before)

    def compute_inline(self, stage: StageLike) -> None:
        """Substitute an elementwise stage into its readers. Any stage without readers is dropped."""
        self._apply(placement.compute_inline, self._stage("compute_inline", stage))

    def cache_read(self, stage: StageLike, memory: str, readers: StageLike = None, at: Loop | None = None) -> Stage:
        """Let `readers` (by default, all) read a copy in "shared", "register" or "tmem", and return the copy.

        It is made in the loop `at`, by default the innermost one around all readers. Where a matmul
        has `stage` as both operands, each call stages one of them.
        """
        chosen = None if readers is None else self._stages("cache_read", readers)
        loop = at and as_loop("cache_read", at)
        return self._apply(
            staging.cache_read, self.target, self._stage("cache_read", stage), memory, readers=chosen, at=loop
        )

    def cache_write(self, stage: StageLike, memory: str) -> Stage:
        """Compute into "shared", "register" or "tmem", in the stage returned. `stage` becomes a copy from there."""
        return self._apply(staging.cache_write, self.target, self._stage("cache_write", stage), memory)

    def repack(self, stage: StageLike, readers: StageLike = None, order: Sequence[int] | None = None) -> Stage:
        """Let `readers` read a copy of a whole tensor whose rows are aligned, with its dimensions in `order`."""
        chosen = None if readers is None else self._stages("repack", readers)
        return self._apply(staging.repack, self._stage("repack", stage), readers=chosen, order=plain(order))

    def set_memory(self, stages: StageLike, memory: str) -> None:
        """Keep the tiles of on-chip stages in "shared", "register" or "tmem"."""
        self._apply(memories.set_memory, self.target, self._stages("set_memory", stages), memory)

    def store_in(self, stage: StageLike, host: StageLike) -> None:
        """Let a buffer in TMEM reuse the columns of `host`, which must have been read by then."""
        self._apply(memories.store_in, self._stage("store_in", stage), self._stage("store_in", host))

    def swizzle(self, stages: StageLike, width: int | None) -> None:
        """Set the swizzle: None, 32, 64 or 128 bytes. The default is the widest that divides the buffer's rows."""
        self._apply(memories.swizzle, self._stages("swizzle", stages), plain(width))

    def pipeline(self, stages: StageLike, depth: int) -> None:
        """Give buffers `depth` stages, so that their writer can run ahead of their readers.

        An accumulator in registers can have two. Two copies of its consumer role then alternate tiles (ping-pong).
        An MMA's operand in registers takes its stages in turn, through the iterations of an unrolled loop.
        """
        self._apply(memories.pipeline, self.target, self._stages("pipeline", stages), plain(depth))

    # Instructions and warps

    def tensorize(self, stages: StageLike, instruction: str, swapped: bool = False) -> None:
        """Do a copy with "tma", "cp.async" or "tcgen05", or a matmul with "wgmma", "tcgen05" or "mma.sync".

        With `swapped`, the matmul's columns are the instruction's M, and its rows the N, which can be as few as 8.
        """
        self._apply(
            hardware.tensorize,
            self.target,
            self._stages("tensorize", stages),
            instruction,
            swapped=bool(swapped) or None,
        )

    def store_across(self, stage: StageLike, collective: str, ranks: int) -> None:
        """Let an output's tiles go to other GPUs: "all_reduce", "reduce_scatter" or "all_gather".

        The kernel gets one more input, the int64 `peers[ranks, 2]`: for each rank, a fabric endpoint and the output's
        offset in it. For `multimem` that offset is from the output's own address, to that rank's copy or, for the
        collectives that reach all ranks, to the multicast address.
        """
        self._apply(collectives.store_across, self._stage("store_across", stage), collective, plain(ranks))

    def specialize(
        self, stages: StageLike, role: str, warps: int = 4, registers: int | None = None, replicas: int = 1
    ) -> None:
        """Warp specialization: give stages to a role of `warps` dedicated warps, with `registers` per thread.

        Several `replicas` of the role divide the rows among them, and run independently.
        """
        sizes = {"warps": warps, "registers": registers, "replicas": None if replicas == 1 else replicas}
        self._apply(
            hardware.specialize,
            self._stages("specialize", stages),
            role,
            **{key: plain(size) for key, size in sizes.items()},
        )

    def delay(self, stage: StageLike, after: StageLike) -> None:
        """Issue a tensor-core operation one iteration late, right after `after`, to overlap what lies between."""
        self._apply(overlap.delay, self._stage("delay", stage), after=self._stage("delay", after))

    def take_turns(self, stages: StageLike) -> None:
        """Ping-pong: a role's warpgroups, or its two replicas, alternate in issuing these MMAs."""
        self._apply(overlap.take_turns, self._stages("take_turns", stages))

    def polynomial_exp(self, stage: StageLike, count: int) -> None:
        """Compute `count` of each 16 exponentials of a softmax as a polynomial, on the FMA units."""
        self._apply(overlap.polynomial_exp, self._stage("polynomial_exp", stage), plain(count))

    # Arithmetic

    @overload
    def rfactor(self, axis: StageAxis, factor: int) -> Stage: ...
    @overload
    def rfactor(self, axis: Loop, factor: int) -> Loop: ...
    def rfactor(self, axis: StageAxis | Loop, factor: int) -> Stage | Loop:
        """Split-K: reduce each chunk of `factor` along `axis` in the stage returned, whose first axis is the chunk.

        The stage that `axis` belongs to then combines the partial results, in order.

        Split-KV: given a loop, distribute its steps round-robin over `factor` splits, and return the loop over those.
        Each split stores its reductions, online ones too. New stages merge them, and the epilogue follows, untiled.
        """
        if not isinstance(axis, StageAxis | Loop):
            raise ScheduleError(f"rfactor: expected a reduced axis or its loop, but got {described(axis)}.")
        return self._apply(split_k.rfactor, axis, plain(factor))

    def balance(self, loop: Loop, blocks: int) -> Loop:
        """Split-KV by actual length: give `blocks` blocks equal runs of the steps that `loop` has in all its tiles.

        Returns the loop over the blocks, which replaces those around `loop`. New stages find each block's run before
        it, and merge the partial results after it.
        """
        return self._apply(balancing.balance, as_loop("balance", loop), plain(blocks))

    def scatter(self, stage: StageLike) -> Stage:
        """Make a reduction whose terms count only where `index[i] == v` linear in its terms, and return what does so.

        That is a stage over the terms, with atomics, or else a segmented reduction after stages that sort the indices.
        Any other reduction gets atomics too, if they are permitted.
        """
        return self._apply(scattering.scatter, self._stage("scatter", stage))

    def store_changes(self, stage: StageLike) -> None:
        """Let an output that updates an input loop over the elements that it changes, and store only those.

        It must be `select(condition, new, input)`, where the condition picks an index or a slice of some axes, or the
        rows that a last-wins scatter writes. The stage then has the axes of `new`.
        """
        self._apply(updating.store_changes, self._stage("store_changes", stage))

    def restrict(self, stage: StageLike) -> None:
        """Let a reduction whose terms count only where `index[i] == v` visit just those, without sorting.

        An index that ascends gives each element a run of `i`, whose bounds new stages find. One that inverts a table,
        or such a one over a constant, gives it the `i` that the table lists. `v` may be a row's own ascending index.
        """
        self._apply(restricting.restrict, self._stage("restrict", stage))

    def online_reduce(self, stages: StageLike, loop: Loop) -> None:
        """Move sums into the loop of the maximum that they depend on, rescaling them as it grows (online softmax)."""
        self._apply(online.online_reduce, self._stages("online_reduce", stages), as_loop("online_reduce", loop))

    def chunk_scan(self, stage: StageLike, size: int) -> tuple[Stage, ...]:
        """Rewrite a linear scan in chunks of `size` steps, and return the scans that go from chunk to chunk.

        A sum of outer products that is read by a product with queries, as in linear attention, becomes matmuls.
        A cumulative sum, product, maximum or minimum becomes one within each chunk, and needs no other in a single one.
        """
        return self._apply(chunked_scans.chunk_scan, self._stage("chunk_scan", stage), plain(size))

    def carry(self, stage: StageLike, loop: Loop) -> Stage:
        """Keep a linear scan's state in registers, with a step in each iteration of `loop`, and return the update.

        Its readers need the state before the step in that loop, or the last after it. A backward scan reverses it.
        """
        return self._apply(carrying.carry, self._stage("carry", stage), as_loop("carry", loop))

    def look_back(self, stage: StageLike, loop: Loop) -> None:
        """Decoupled look-back: let blocks share a cumulative sum in one pass, with a tile of its steps for each
        iteration of `loop`, which can then be bound.

        Each tile publishes its total, and waits for those of all earlier tiles. A backward scan reverses the loop.
        """
        self._apply(looking_back.look_back, self._stage("look_back", stage), as_loop("look_back", loop))

    def relax_maximum(self, stage: StageLike, factor: float) -> None:
        """Lazy rescale: rescale this maximum's online sums only once their terms have grown `factor` times."""
        self._apply(lazy_rescale.relax_maximum, self._stage("relax_maximum", stage), plain(factor))

    def extract_operand(self, stage: StageLike) -> Stage:
        """Make a stage of the operand that a matmul computes inline, rounded to the other operand's type.

        Float32 data is refused: the value must be exact in that type, a softmax weight, or promoted from bfloat16.
        """
        return self._apply(algebra.extract_operand, self._stage("extract_operand", stage))

    def widen(self, stage: StageLike, reader: StageLike, dtype: object) -> Stage:
        """Let `reader` read a copy in float16 or bfloat16 of a tensor of 8 bits, and return the copy.

        No value changes. Placed in shared memory, the copy lets tensor cores multiply the tensor by 16-bit floats.
        """
        return self._apply(widening.widen, self._stage("widen", stage), self._stage("widen", reader), canonical(dtype))

    def split_operand(self, stage: StageLike) -> Stage:
        """Make a stage of three bfloat16 terms that add up to a matmul's float32 operand, and sum over those too.

        The tensor cores then keep float32's range and accuracy. If the other operand is float16, it becomes two terms.
        If it is float32, it becomes three, and the sum is over the six largest of the nine products.
        """
        return self._apply(terms.split_operand, self._stage("split_operand", stage))

    def interleave(self, stage: StageLike) -> None:
        """Reorder a matmul's terms in both operands' stages, which it alone may read.

        An 8-bit A that is computed from another matmul's accumulator then stays in each thread's registers. Of a
        16-bit A that is unpacked from 4-bit weights, each thread then has the eight terms of a whole word.
        """
        self._apply(interleaving.interleave, self._stage("interleave", stage))

    def sign_magnitude(self, stage: StageLike) -> tuple[Stage, ...]:
        """Let a matmul of 8-bit integers read copies that are stored as sign and magnitude, and return those."""
        return self._apply(magnitudes.sign_magnitude, self._stage("sign_magnitude", stage))

    def fold_scale(self, stage: StageLike) -> None:
        """Leave a stage's positive constant factor to its readers, through any maximum of it."""
        self._apply(algebra.fold_scale, self._stage("fold_scale", stage))

    def hoist_factors(self, stage: StageLike) -> Stage:
        """Move the factors that a sum does not run over out of it. Returns the sum; `stage` becomes its scaling."""
        return self._apply(algebra.hoist_factors, self._stage("hoist_factors", stage))

    def round_to(self, stage: StageLike, dtype: object, checked: bool = False) -> None:
        """Store a computed float32 stage in a narrower float, so that tensor cores can read it.

        That is a cast, which may overflow. With `checked`, it refuses what `extract_operand` would.
        """
        self._apply(algebra.round_to, self._stage("round_to", stage), canonical(dtype), checked=bool(checked))

    def _stage(self, primitive: str, stage: StageLike) -> Stage:
        return as_stage(primitive, stage, self.operator)

    def _stages(self, primitive: str, stages: StageLike) -> list[Stage]:
        return [self._stage(primitive, stage) for stage in (stages if isinstance(stages, list | tuple) else [stages])]

    def _run(self, part: Callable[..., T], arguments: tuple[Any, ...]) -> T:
        """Run a part of a rule that `memo.memoised` marks. A search's schedules override this."""
        return part(self, *arguments)

    def _apply(self, primitive: Callable[..., tuple[Program, T]], *arguments: Any, **keywords: Any) -> T:
        assert primitive.__name__ in PRIMITIVES, "a trace with it would not replay"
        program, result = _named(primitive.__name__, lambda: self._outcome(primitive, arguments, keywords))
        recorded = tuple(argument for argument in arguments if argument is not self.target)
        step = Step(
            primitive.__name__, recorded, {k: v for k, v in keywords.items() if v is not None}, result, self.program
        )
        self.program, self.trace = program, Trace((*self.trace.steps, step))
        return result

    def _outcome(self, primitive: Callable[..., tuple[Program, T]], arguments: Any, keywords: Any) -> tuple[Program, T]:
        outcome = primitive(self.program, *arguments, **keywords)
        if not self._has_scans:
            return outcome
        if fault := misplaced_scan(outcome[0]):
            raise Refusal(f"{fault}.")
        before, after = map(carrying.steps_of_states, (self.program, outcome[0]))
        if primitive.__name__ not in ("carry", "begin_kernel", "end_kernel") and before != after:
            raise Refusal(f"the steps of {listing(list(before))}, a carried state, must stay as they are.")
        before, after = map(looking_back.look_backs, (self.program, outcome[0]))
        if primitive.__name__ not in ("begin_kernel", "end_kernel") and any(after.get(x) != before[x] for x in before):
            raise Refusal(f"{listing(list(before))} pass totals from tile to tile, and must stay as they are.")
        return outcome


def _named(primitive: str, action: Callable[[], T]) -> T:
    try:
        return action()
    except Refusal as refusal:
        raise ScheduleError(f"{primitive}: {refusal}") from None
    except RecursionError:
        raise ScheduleError(f"{primitive}: the stages that it must look through are nested too deeply.") from None
