"""Describe some stages as a kernel: decide for each label whether it is tiled over the grid, streamed or resident.

One rule decides what is legal. A reduction over a resident label is local. One over a streamed label is carried along
the loop, so its result can be read only after the loop, or by a sum that runs online. Only atomics reduce one of the
grid.
"""

from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import combinations, permutations

from tilesched.arch.common.matrices import F8
from tilesched.arch.feeding import feed
from tilesched.arch.instruction import Instruction, Unfit
from tilesched.ir.dataflow import dependents, downstream
from tilesched.ir.dtypes import is_packed
from tilesched.ir.expr import ZERO, as_int, divides
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.ranges import has_ragged_k
from tilesched.ir.rewrite import loads
from tilesched.ir.stencil import is_stencil, sliding_variables
from tilesched.ir.text import listing
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.split_kv import ACROSS_BLOCKS
from tilesched.schedules.planner.chains.conversion import quantized_source
from tilesched.schedules.planner.kernel import SHORT_SUM, WIDEST_ROW, Kernel, Mma, label_variable
from tilesched.schedules.planner.labels import Label, Labelling, Unfusable
from tilesched.schedules.planner.matmuls import promoted

MOST_ACCUMULATORS = 3
MOST_RESULTS = 4
_CONVERTING_ROWS = 128  # with more, several blocks would dequantize each key
_WIDEST_MERGE = 1024
_RECOMPUTED_TERMS = 256  # a reduction this short is repeated in each tile that needs it
_HELD_ROWS = range(256, 2**14 + 1, 8)  # lengths of whole vectors, from a warp's to a block's
_LONGEST_ROW = 2**18  # beyond it, a reduction's one block would also hold up the stages that need its result
_FEW_COPIES = 8


def describe(s: Schedule, matmuls: Sequence[str], coarse: Collection[str] = ()) -> Kernel:
    """The kernel of a prepared program: its `matmuls` with all that follows from them, or without any, all of it."""
    program = s.program
    stages = downstream(program, matmuls) if matmuls else list(program.operations)
    labelling, following = Labelling(program, stages, coarse), dependents(program, matmuls)
    fed = {name: _matrix_axes(s, name, stages if name in following else ()) for name in matmuls}
    labelling.join_by_inputs(name for name in stages if name not in matmuls)
    for siblings in ([x for x in matmuls if x not in following], [x for x in matmuls if x in following]):
        labelling.join_by_inputs(siblings)
        for a, b in combinations(siblings, 2):
            for ours, theirs in zip(fed[a][0], fed[b][0], strict=True):
                labelling.join_if_equal((a, ours), (b, theirs))
    labels, extents, blocks = labelling.result()
    kernel = Kernel(program, labels, extents, blocks, tuple(name for name in stages if program.is_output(name)))
    if not matmuls:
        return _in_whole_bytes(_on_threads(kernel))
    kernel = replace(kernel, coarse=frozenset(coarse))
    mmas = [Mma(name, labels[name][m], labels[name][n], labels[name][k], x) for name, ((m, n, k), x) in fed.items()]
    if len(kernel.results) > MOST_RESULTS or len({x.instruction.name for x in mmas}) > 1:
        raise Unfusable(f"a kernel has at most {MOST_RESULTS} results, and one tensor-core instruction")
    first, chained = (tuple(x for x in mmas if (x.name in following) == later) for later in (False, True))
    kernel = _with_chain(replace(kernel, mmas=first, chained=chained)) if chained else _with_mainloop(kernel, first)
    for x in (x for x in kernel.matmuls if len(kernel.op(x.name).sources) == 1):
        if x.swapped if chained else len(mmas) > 1:  # `cache_read` stages A first
            raise Unfusable(f"both operands of {x.name} lie in one tensor, whose tiles it cannot then share")
    return _in_whole_bytes(_with_grid(kernel))


def _in_whole_bytes(kernel: Kernel) -> Kernel:
    """A thread stores 4-bit floats two at a time, so its neighbours in a tile must be neighbours in memory."""
    for op in (op for op in map(kernel.op, kernel.results) if is_packed(kernel.program.by_name[op.name].dtype)):
        last, label = op.axes[-1], kernel.labels[op.name][-1]
        is_paired = divides(2, op.written_at[-1] - last.var) and (not op.store or divides(2, last.size))
        if not is_paired or (label != kernel.columns if kernel.mmas else kernel.reductions and label in kernel.grid):
            raise Unfusable(f"the two halves of a byte of {op.name} would be in different threads")
    return kernel


def _matrix_axes(s: Schedule, name: str, on_chip: Sequence[str]) -> tuple[list[int], Instruction]:
    """The positions of a matmul's M, N and K, and the target's best instruction for it."""
    inner = name if on_chip else promoted(s := s.copy(), name)
    try:
        fed = feed(op := s.program.operations[inner], s.program, s.target, on_chip)
    except Unfit as reason:
        raise Unfusable(f"{name} could not use the tensor cores: {reason}") from None
    return [op.axes.index(axis) - (inner != name) for axis in (fed.m, fed.n, fed.k)], fed.instruction


def _with_mainloop(kernel: Kernel, mmas: Sequence[Mma]) -> Kernel:
    """Matmuls of one shape side by side. An epilogue that reduces holds its rows, or else they are streamed."""
    longest = max(mmas, key=lambda x: kernel.size(x.k))
    own, short = (tuple(x for x in mmas if (x.k == longest.k) == same) for same in (True, False))
    kernel = replace(kernel, mmas=own, short=short)
    plain = all(len(kernel.reduced(x.name)) == 1 and not kernel.scales(x) for x in mmas)
    if len(mmas) > 1 and not (plain and len(mmas) <= MOST_ACCUMULATORS):
        raise Unfusable(f"a tile has room for {MOST_ACCUMULATORS} accumulators, each of a plain matmul")
    if any((x.m, x.n) != (longest.m, longest.n) or (x in short and kernel.size(x.k) > SHORT_SUM) for x in mmas):
        raise Unfusable(f"{listing([x.name for x in mmas])} have different shapes, so they cannot share a mainloop")
    reduced = {label for name in kernel.reductions for label in kernel.wide(kernel.reduced(name))}
    if kernel.coarse and (reduced or kernel.blocks or any(kernel.spatial(x)[-1] != longest.n for x in kernel.coarse)):
        raise Unfusable(f"{min(kernel.coarse)} reduces runs of a row, which only a plain epilogue can, of its columns")
    if len(reduced) > 1 or not reduced <= {longest.m, longest.n} or (reduced and (short or kernel.blocks)):
        raise Unfusable(f"an epilogue reduces either the rows or the columns of {longest.name}, and nothing else")
    if not reduced:
        return kernel
    (label,) = reduced
    second_pass = [name for name in dependents(kernel.program, kernel.reductions) if label in kernel.labels[name]]
    is_ragged = any(loads(axis.size) for name in kernel.reductions for axis in kernel.op(name).reduced)
    if second_pass and label == longest.n and kernel.size(label) <= WIDEST_ROW and not is_ragged:
        return kernel
    if late := [name for name in second_pass if name not in kernel.reductions]:
        raise Unfusable(f"{late[0]} needs a reduction over more of {longest.name} than a tile holds")
    return replace(kernel, stream=label)


def _with_chain(kernel: Kernel) -> Kernel:
    """Matmuls whose results, after any work on their rows, are the first operands of others, as in attention."""
    kernel = _with_crossed(kernel)
    rows, stream, names = kernel.chained[0].m, kernel.chained[0].k, [x.name for x in kernel.matmuls]
    scores = tuple(x if x.m == rows else x.with_operands_swapped() for x in kernel.mmas)
    later = dependents(kernel.program, [x.name for x in (*kernel.chained, *kernel.crossed)])
    for x in (*kernel.chained, *kernel.crossed):
        a, b = kernel.operands(x)
        if x.name in later or b.buffer in kernel.labels or a.buffer not in kernel.labels:
            raise Unfusable(f"only the rows of {x.name} can come from another matmul, whose operands are in memory")
    if any((x.m, x.n) != (rows, stream) for x in scores) or any((x.m, x.k) != (rows, stream) for x in kernel.chained):
        raise Unfusable(f"{listing(names)} do not run over the same rows and columns")
    if any(len(kernel.wide(kernel.reduced(x.name))) > 1 for x in scores):
        raise Unfusable(f"{names[0]} sums over several axes, or over the terms of float32 operands")
    if len(scores) > MOST_ACCUMULATORS or len(kernel.chained) > 2:
        raise Unfusable("a chain has up to three matmuls that feed up to two")
    is_fp8 = len(names) == 2 and all(kernel.operands(x)[0].dtype in F8.elements for x in kernel.matmuls)
    if any(kernel.bits(x) != 16 for x in kernel.matmuls) and not (is_fp8 and scores[0].instruction.feature == "wgmma"):
        raise Unfusable("a chain multiplies floats of 16 bits, or with wgmma, of 8")
    stored = [x for x in kernel.results if stream in kernel.spatial(x) and x not in (y.name for y in kernel.crossed)]
    if stored := stored + [x for x in later if stream in kernel.labels[x]]:
        raise Unfusable(f"{stored[0]} needs the tiles that pass between {listing(names)}")
    columns = {x.n for x in kernel.chained}
    for name in kernel.reductions:
        if (reduced := set(kernel.wide(kernel.reduced(name)))) != {stream} and not reduced <= columns:
            raise Unfusable(f"{name} reduces across the tiles of {names[0]}")
        if reduced != {stream} and has_ragged_k(kernel.op(name)):
            raise Unfusable(f"{name} starts at a column that a tensor gives, where no tile of {names[-1]} can")
    kernel = replace(kernel, mmas=scores, stream=stream)
    kernel = replace(kernel, converted=_convertible(kernel))
    is_ragged = bool(kernel.gathered or loads(kernel.op(names[-1]).reduced[-1].size))
    is_read_once = is_ragged or kernel.size(rows) <= _CONVERTING_ROWS
    return replace(kernel, is_ragged=is_ragged, converted=kernel.converted if is_read_once else ())


def _convertible(kernel: Kernel) -> tuple[str, ...]:
    """The streamed operands that are computed from quantized matrices, if copies can address those."""
    found: dict[str, None] = {}
    streamed = {x.name: kernel.operands(x)[1].buffer for x in kernel.matmuls}
    for x in kernel.matmuls if kernel.size(kernel.columns) <= WIDEST_ROW and not kernel.crossed else ():
        name = streamed[x.name]
        tiles = {kernel.in_labels(y.name, kernel.operands(y)[1]) for y in kernel.matmuls if streamed[y.name] == name}
        is_private = len(tiles) == 1 and all(streamed.get(op.name) == name for op in kernel.program.readers(name))
        if is_private and (source := quantized_source(kernel.program, name)) and source in kernel.op(name).reads:
            assert x.instruction.fed_by
            with suppress(Unfit):
                x.instruction.fed_by.check_addressable(kernel.program.by_name[source.buffer])
                found[name] = None
    return tuple(found)


def _with_crossed(kernel: Kernel) -> Kernel:
    """Set apart a chained matmul that reads its first operand down the columns, where another reads along the rows."""

    def reads_down(x: Mma) -> bool:
        return label_variable(x.k) not in kernel.in_labels(x.name, kernel.operands(x)[0].indices[-1]).variables

    main = min(kernel.chained, key=reads_down)
    crossed = tuple(x for x in kernel.chained if (x.m, x.k) == (main.k, main.m))
    if crossed and kernel.program.signature.deterministic:
        raise Unfusable(f"{crossed[0].name} sums across the blocks of {main.name}, which takes deterministic=False")
    if crossed and (len(crossed) > 1 or len(kernel.reduced(crossed[0].name)) > 1 or kernel.reductions):
        raise Unfusable(f"only one plain matmul can sum across the blocks of {main.name}, and only without row sums")
    return replace(kernel, chained=tuple(x for x in kernel.chained if x not in crossed), crossed=crossed)


def _with_grid(kernel: Kernel) -> Kernel:
    """The labels of a matmul kernel that all results have and nothing reduces: batches, then rows, then columns."""
    main, columns = (kernel.chained or kernel.mmas)[0], {x.n for x in kernel.chained}
    atomic = [x.name for x in kernel.crossed]
    reduced = {label for name in kernel.labels if name not in atomic for label in kernel.reduced(name)}
    common = [x for x in kernel.spatial(main.name) if all(x in kernel.labels[name] for name in kernel.results)]
    is_wide = kernel.chained and kernel.size(main.n) > WIDEST_ROW and main.n not in common
    if is_wide and not any(kernel.op(x).combiner for x in kernel.results):
        common.append(main.n)  # each block then stores the results that lack it
    grid = sorted((x for x in common if x not in reduced), key=lambda x: (x == main.n, x == main.m))
    for name in kernel.labels:
        if extra := set(kernel.wide(kernel.spatial(name))) - {*grid, *reduced, *columns}:
            raise Unfusable(f"{name} has {len(extra)} axes that the kernel's results do not share")
    if kernel.chained and main.m not in grid:
        raise Unfusable(f"the results do not all have the rows of {main.name}")
    if not set(kernel.blocks) <= {main.n}:
        raise Unfusable(f"the rows of {main.name} are permuted, which would move them between threads")
    return replace(kernel, grid=tuple(grid))


def _on_threads(kernel: Kernel) -> Kernel:
    """Elementwise stages and reductions. Blocks divide the labels that every result and every long reduction keeps."""
    if kernel.reductions and not kernel.blocks and all(_is_merge(kernel, name) for name in kernel.labels):
        grid = [x for x in kernel.spatial(kernel.results[0]) if all(x in kernel.labels[y] for y in kernel.results)]
        if all(kernel.size(*set(kernel.spatial(name)) - set(grid)) <= _WIDEST_MERGE for name in kernel.labels):
            return replace(kernel, grid=tuple(grid), is_ragged=True)
    for op in map(kernel.op, kernel.labels):
        bounds = [e for axis in op.axes for e in (axis.size, *axis.limits)]
        is_box = all(axis.start is ZERO and axis.size.high > 0 for axis in op.axes) and not loads(*bounds)
        if is_matmul(op) or not is_box or any(var.kind == "axis" for x in op.axes for var in x.size.variables):
            raise Unfusable(f"{op.name} has a range that varies, or is a matmul that tensor cores cannot take")
    if kernel.blocks:
        raise Unfusable("a reduction's results are permuted, which would move them between threads")
    for op in map(kernel.op, kernel.reductions):
        if is_stencil(op) and all(sliding_variables(op, x) for x in kernel.spanning(op.name)):
            return _with_stencil(kernel, op.name)
        if not kernel.spanning(op.name):
            raise Unfusable(f"no operand of {op.name} spreads its terms over threads")
    reduced = {label for name in kernel.reductions for label in kernel.reduced(name)}
    long = [name for name in kernel.reductions if kernel.size(*kernel.reduced(name)) > _RECOMPUTED_TERMS]
    kept = [kernel.spatial(name) for name in (*reversed(kernel.results), *long)]
    grid = [x for x in kept[0] if x not in reduced and all(x in own for own in kept)]
    # Blocks that read the same elements run together, so that all but one find them in L2.
    read = {var for name in kernel.labels for x in kernel.op(name).reads for var in kernel.in_labels(name, x).variables}
    grid.sort(key=lambda x: label_variable(x) not in read and 1 < kernel.size(x) <= _FEW_COPIES)
    kernel = replace(kernel, grid=tuple(grid))
    if (rows := _streamed_rows(kernel)) is not None:
        return replace(kernel, stream=rows)
    lengths = {name: kernel.inner(name) for name in kernel.labels}
    if len(kernel.labels) > 1 and not kernel.reductions and any(lengths[name] for name in kernel.results):
        raise Unfusable(f"{listing(list(kernel.results))} have different shapes")
    has_passes = any(lengths[name] for name in dependents(kernel.program, kernel.reductions))
    for name, inner in lengths.items():
        is_known = all(as_int(kernel.extents[label]) for label in inner)
        if has_passes and (is_known or not kernel.wide(kernel.grid)) and kernel.size(*inner) > _LONGEST_ROW:
            raise Unfusable(f"one block would have to walk over all {kernel.size(*inner):,} elements of {name}")
    return kernel


def _is_merge(kernel: Kernel, name: str) -> bool:
    """Whether a stage is elementwise, or reduces the partial results of as many blocks as a table says."""
    op = kernel.op(name)
    is_partial = any(kernel.program.by_name[x].why == ACROSS_BLOCKS for x in op.sources)
    return not op.combiner or (is_partial and len(op.reduced) == 1 and bool(loads(op.reduced[0].size)))


def _with_stencil(kernel: Kernel, name: str) -> Kernel:
    """A sliding window with an elementwise epilogue. Blocks divide all its results."""
    grid, epilogue = kernel.spatial(name), dependents(kernel.program, [name])
    for other in (other for other in kernel.labels if other != name):
        if other not in epilogue or kernel.op(other).combiner or set(kernel.labels[other]) != set(grid):
            raise Unfusable(f"{name} slides over its operand, and shares a kernel only with an elementwise epilogue")
    if not kernel.wide(grid):
        raise Unfusable(f"{name} has no results to spread over threads")
    return replace(kernel, grid=grid, stencil=name)


def _streamed_rows(kernel: Kernel) -> Label | None:
    """The rows of a matrix that is reduced both ways, as in a norm's backward pass, if a block holds one whole."""
    sides = {tuple(kernel.wide(kernel.reduced(name))) for name in kernel.reductions}
    if len(sides) != 2 or any(len(side) != 1 for side in sides):
        return None
    for (rows,), (columns,) in permutations(sorted(sides)):
        down = [name for name in kernel.reductions if rows in kernel.reduced(name)]
        is_awaited = any(rows in kernel.labels[name] for name in dependents(kernel.program, down))
        is_matrix = all(set(kernel.inner(name)) <= {rows, columns} for name in kernel.labels)
        is_matrix &= all(columns in kernel.spatial(name) for name in (*kernel.results, *down))
        reads = [labels for name in kernel.reductions for labels in kernel.spanning(name).values()]
        is_held = (as_int(kernel.extents[columns]) or 0) in _HELD_ROWS and all(
            x[-1] != rows or columns not in x for x in reads
        )
        if is_matrix and is_held and not is_awaited and kernel.size(rows, columns) > _LONGEST_ROW:
            return rows
    return None
