"""Rewrite the stages of one kernel until they read one another tile for tile, and describe the result."""

import math
from contextlib import suppress

from tilesched.arch.feeding import obstacle
from tilesched.errors import ScheduleError
from tilesched.ir.dataflow import dependents, downstream, is_any_matmul
from tilesched.ir.expr import Expr, Load, as_int, divides, linear
from tilesched.ir.indexing import divisors_of
from tilesched.ir.matmul.contraction import contraction
from tilesched.ir.program import Operation
from tilesched.ir.ranges import certain_reads
from tilesched.schedule.memo import memoised
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.canonicalize import inline_elementwise
from tilesched.schedules.planner.chains.conversion import expose_conversion, widen_chain
from tilesched.schedules.planner.chains.packing import pack_rows
from tilesched.schedules.planner.describe import describe
from tilesched.schedules.planner.kernel import Kernel
from tilesched.schedules.planner.labels import Unfusable, links, pools, regroups
from tilesched.schedules.planner.matmuls import canonicalize_matmul, through_views

_WORTH_A_COPY = 2**24  # elements of the second operand that packing saves reading again; it costs a launch


@memoised
def prepare(s: Schedule, packed: bool = False) -> Kernel:
    """Raises `Unfusable`. Stages before the matmuls, such as copies of their operands, are not part of the kernel."""
    later = [name for name, op in s.program.operations.items() if is_any_matmul(s.program, op)]
    for _ in range(2):
        later = [name for name in dependents(s.program, later) if name in later]
    if later:
        raise Unfusable(f"{later[0]} would be the third matmul in a row, and a kernel chains only two")
    try:
        if packed and not pack_rows(s, packable(s) or ""):
            raise Unfusable("there are no rows to pack")
        matmuls = _matmuls(s)
        _inline(s, matmuls)
        matmuls = _follow_reshapes(s, matmuls)
        _inline(s, matmuls)
        following = dependents(s.program, matmuls)
        if not set(matmuls).isdisjoint(following):
            for source in dict.fromkeys(x for name in matmuls for x in s.program.operations[name].sources):
                if source not in following:
                    expose_conversion(s, source)
    except ScheduleError as refusal:
        raise Unfusable(str(refusal)) from None
    for name in downstream(s.program, matmuls) if matmuls else ():
        if any(reader.combiner == "max" for reader in s.program.readers(name)):
            with suppress(ScheduleError):  # it has no scale
                s.fold_scale(name)
    return describe(s, matmuls, _coarse_stages(s, matmuls))


def packable(s: Schedule) -> str | None:
    """The first sum, if it may gain from `pack_rows`: a sum of products follows it, or it has several axes of rows."""
    sums = [name for name, op in s.program.operations.items() if op.combiner == "add" and len(op.reads) > 1]
    if not sums or not (matmul := contraction(through_views(s, sums[0]))):
        return None
    if not set(sums).isdisjoint(dependents(s.program, sums[:1])):
        return sums[0]
    tiles = math.prod(sorted(axis.size.high for axis in matmul.m)[:-1])
    weights = math.prod(axis.size.high for axis in (*matmul.batch, *matmul.n, *matmul.k))
    return sums[0] if matmul.n and (tiles - 1) * weights > _WORTH_A_COPY else None


def _matmuls(s: Schedule) -> list[str]:
    """The sums that go to the tensor cores, each with operands that they can be fed."""
    found: list[str] = []
    sums = [name for name, op in s.program.operations.items() if is_any_matmul(s.program, op)]
    if not set(sums).isdisjoint(dependents(s.program, sums)):
        widen_chain(s, sums)
    for name in list(s.program.operations):
        if (op := s.program.operations.get(name)) and is_any_matmul(s.program, op):
            scores = found if name in dependents(s.program, found) else []
            if total := canonicalize_matmul(s, name, scores, in_kernel=True):
                found.append(total)
    if len(found) == 1 and s.target.supports("tcgen05 rubin"):  # which has no tcgen05 for 8-bit integers
        with suppress(ScheduleError):
            (trial := s.copy()).sign_magnitude(found[0])
            is_fed = obstacle(trial.program.operations[found[0]], trial.program, s.target) is None
            if is_fed and s.choose("sign and magnitude", [False, True]):
                s.sign_magnitude(found[0])
    return found


def _operands(s: Schedule) -> set[str]:
    """The stages that a matmul reads, on the tensor cores or not. Inlined, they would be computed many times over."""
    return {x for op in s.program.operations.values() if is_any_matmul(s.program, op) for x in op.sources}


def _coarse_stages(s: Schedule, matmuls: list[str]) -> set[str]:
    """An epilogue's stages that have an element for each short run of columns, such as the scales of a quantizer."""
    following, found = dependents(s.program, matmuls), set[str]()
    for op in map(s.program.operations.__getitem__, following if set(matmuls).isdisjoint(following) else ()):
        sources = [x for x in op.reads if x.buffer in (*matmuls, *following)]
        is_alike = all(s.program.by_name[x.buffer].shape == s.program.by_name[op.name].shape for x in sources)
        if (
            (is_alike and not op.combiner and all(x.buffer in found for x in sources))
            or pools(s.program, op, sources)
            or (regroups(s.program, op, sources) and not s.program.readers(op.name) and found.isdisjoint(op.sources))
        ):
            found.add(op.name)
    return found


def _inline(s: Schedule, matmuls: list[str]) -> None:
    """Around matmuls, only what passes from one to another stays a stage. An epilogue works on pieces of a tile."""
    coarse = _coarse_stages(s, matmuls)
    regrouped = {x for op in map(s.program.operations.__getitem__, coarse) if not op.combiner for x in op.sources}
    regrouped = {
        x for x in regrouped if {y.name for y in s.program.readers(x)} <= coarse and not s.program.is_output(x)
    }
    inline_elementwise(s, keep=(operands := _operands(s) | coarse | regrouped))
    if not matmuls:
        return
    following = dependents(s.program, matmuls)
    chained = [name for name in matmuls if name in following]
    between = set(following) - set(dependents(s.program, chained)) if chained else set()
    for name, op in reversed(s.program.operations.items()):
        readers = [reader.name for reader in s.program.readers(name)]
        is_kept = op.combiner or op.store or name in operands or (name in between and not s.program.is_output(name))
        if not is_kept and not set(readers).isdisjoint(following):
            s.compute_inline(name)


def _follow_reshapes(s: Schedule, matmuls: list[str]) -> list[str]:
    """Change axes until each stage reads the others along its own. Returns the matmuls, which may get new names."""
    aligned: set[str] = set()
    for _ in range(4 * len(s.program.operations)):
        stages = downstream(s.program, matmuls) if matmuls else list(s.program.operations)
        ops = (s.program.operations[name] for name in stages if name not in aligned)
        reads = ((op, x) for op in ops for x in sorted(op.reads, key=lambda x: -len(x.variables)) if x.buffer in stages)
        coarse = _coarse_stages(s, matmuls)
        if (found := next(((op, x) for op, x in reads if not _is_direct(s, op, x, coarse)), None)) is None:
            break
        (op, access), operands = found, _operands(s)
        source = s.program.operations[access.buffer]
        if not (source.combiner or source.store or source.name in operands):
            s.compute_inline(source.name)
        elif source.name in matmuls and _reads_only_slices(s, op, source):
            slices = [stage.name for stage in s.recompute(source.name, op.name)]
            matmuls = [name for name in s.program.operations if name in (*matmuls, *slices)]
        elif not (op.combiner or (op.store and not op.is_partial) or op.name in operands):
            if s.program.readers(op.name):
                s.compute_inline(op.name)
            if s.program.is_output(op.name):
                s.align(op.name, source.name)
                aligned.add(op.name)
        elif renamed := _unflatten(s, op, access):
            matmuls = [renamed.get(name, name) for name in matmuls]
        else:
            break
    return matmuls


def _reads_only_slices(s: Schedule, op: Operation, source: Operation) -> bool:
    """Whether a stage alone reads a matmul, in disjoint slices, as a gated MLP with joined weights does."""
    accesses = [x for x in op.reads if x.buffer == source.name]
    if s.program.is_output(source.name) or s.program.readers(source.name) != [op] or len(accesses) > 2:
        return False
    sizes: dict[Expr, Expr] = {axis.var: axis.size for axis in op.axes}
    terms = [list(linear(index)[0].items()) for x in accesses for index in x.indices]
    if not all(len(own) == 1 and own[0][0] in sizes and own[0][1] == 1 for own in terms):
        return False
    read = len(accesses) * math.prod(sizes[var].high for var in accesses[0].variables)
    return set(accesses) <= set(certain_reads(op.value)) and read <= math.prod(x.size.high for x in source.spatial)


def _is_direct(s: Schedule, op: Operation, access: Load, coarse: set[str]) -> bool:
    found = links(s.program, op, access, coarse)
    if op.is_partial and found and None in found:  # a matmul's single row must be an axis of its epilogue
        return False
    return found is not None and all(link is None or link.block == 1 for link in found)


def _unflatten(s: Schedule, op: Operation, access: Load) -> dict[str, str] | None:
    """Cut an axis of a stage, or of its source, where the other has two. Returns that stage's old and new name."""
    for position, axis in enumerate(op.spatial):
        for size in divisors_of(Operation(op.name, op.axes, access), axis.var):
            if 1 < size < axis.size.high and divides(size, axis.size):
                return {op.name: s.unflatten(s.axes(op.name)[position], size).name}
    for d, index in enumerate(access.indices):
        terms, offset = linear(index)
        stride, extent = max(terms.values(), default=0), s.program.by_name[access.buffer].shape[d]
        if len(terms) > 1 and not offset and 1 < stride < (as_int(extent) or extent.high) and divides(stride, extent):
            return {access.buffer: s.unflatten(s.axes(access.buffer)[d], stride).name}
    return None
