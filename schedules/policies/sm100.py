"""Blackwell: TMA, and `tcgen05` with its accumulators in TMEM.

One thread loads operand tiles into a ring of stages, and another multiplies them into TMEM. Two blocks can multiply
as one, each loading only half of B. Warpgroups do all other arithmetic, a row to a thread.
"""

from contextlib import suppress

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.instruction import Kind
from tilesched.arch.sm90.boxes import PADDED_COLUMNS
from tilesched.arch.sm100.forms import FORMS
from tilesched.arch.sm100.mma import LOOKUP_N
from tilesched.errors import ScheduleError
from tilesched.ir.lowered.tmem import COLUMNS, HALF_LANES, LANES, METADATA_DEPTH
from tilesched.ir.rewrite import loads as loads_in
from tilesched.schedule.handles import Stage
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner import operands
from tilesched.schedules.planner.chains.operands import stage_chain_operands
from tilesched.schedules.planner.chains.packing import FEW_ROWS
from tilesched.schedules.planner.emit import Nest
from tilesched.schedules.planner.groups import is_grouped
from tilesched.schedules.planner.kernel import WIDEST_ROW, Kernel
from tilesched.schedules.planner.scales import stage_in_tmem
from tilesched.schedules.planner.stores import BARRIER_ROOM, stage_results
from tilesched.schedules.policies import menus
from tilesched.schedules.policies.menus import MOST_STAGES, ROW_VALUES

WIDTHS = (*range(256, 0, -16), 352, 320, 384, 448, 512)
"""Those above 256 take two instructions, and leave no room for a second accumulator."""
WIDEST_IN_REGISTERS, PIECE = 128, 32
"""Where a warpgroup reduces a tile or adds up the runs of a sum; the latter so many columns at a time."""
LONG_STEP = 768
"""The fewest 4-bit elements that are both whole swizzles and whole instructions with K = 96."""
LARGE_CLUSTERS = ((4, 4), (6, 4))
GATHERING_REGISTERS = (248, 128)
"""Of the epilogue and of the other roles, where a warpgroup gathers an operand's rows."""
# By the number of a chain's replicas: the registers of each, of the role that rescales, and of the others.
REGISTERS = {1: [(232, 168, 96)], 2: [(192, 80, 48), (176, 104, 56)]}
_CONVERTING, _CONVERTER_REGISTERS = [(216, 120, 80)], 96  # the same beside a warpgroup that dequantizes operands


def mainloop(s: Schedule, kernel: Kernel) -> Nest:
    """The epilogue has a warpgroup of its own, so that the next tile's matmuls go into a second accumulator meanwhile.

    Block scales, sparse metadata and lookup tables go by shared memory to TMEM, where the instruction applies them.
    """
    kernel = operands.oriented(s, kernel, HALF_LANES)
    first, names = kernel.mmas[0], [x.name for x in kernel.matmuls]
    if any(distance % PIECE for distance in kernel.distances):
        raise ScheduleError(f"the epilogue mixes columns within the {PIECE} that leave TMEM together.")
    capacity, tmem_columns = s.target.shared_bytes, COLUMNS
    if s.target.supports("oversized memory") and s.choose("oversized memory", [False, True]):
        capacity, tmem_columns = s.target.most_shared_bytes, s.target.tmem_columns

    # A pair is two blocks of 128 rows. It halves each matmul's second operand, so those that share theirs do without.
    can_pair = len(operands.tiles_of(kernel, kernel.mmas, 1)) == len(names) and kernel.stream is None
    can_pair &= kernel.size(kernel.rows) > LANES and not _kind(kernel).lookup
    pair = s.choose("pair", [True, False] if can_pair else [False])
    rows = s.choose("rows", _heights(s, kernel, pair))
    columns = s.choose("columns", menus.widths(kernel, _widths(kernel, rows, pair)))
    row_bytes = (
        menus.step_bytes(kernel, rows, columns // (1 + pair)) + bool(kernel.fused) * rows * kernel.bits(first) // 8
    )
    options = _depths(s, kernel, columns)
    depth = s.choose("depth", [d for d in options if 2.25 * d * row_bytes <= capacity] or options[-1:])
    shapes = [(2, 1), (2, 2)] if pair else [(1, 1), (2, 1), (1, 2), (2, 2)]
    large = menus.clusters(
        s, kernel, rows, columns, [x for x in LARGE_CLUSTERS if x[0] * x[1] <= s.target.largest_cluster]
    )
    cluster = s.choose("cluster", menus.clusters(s, kernel, rows, columns, shapes) + ([] if pair else large))

    loads = operands.main_loop(s, nest := menus.tile_mainloop(s, kernel, rows, columns, cluster, pair), depth)
    is_fixed = depth == LONG_STEP or _kind(kernel).sparse or _kind(kernel).pads or _kind(kernel).lookup
    s.swizzle(loads, s.choose("swizzle", menus.swizzles(kernel, depth)[: 1 if is_fixed else None]))
    operands.tensorize_loads(s, kernel, loads, "tma", gathers=is_grouped(kernel.op(first.name), kernel.program))
    beside, in_tmem = stage_in_tmem(s, kernel)
    if fused := [kernel.fused] if kernel.fused else []:
        s.set_memory(fused, "shared")
    streamed, held = operands.stage_inputs(s, nest, "tma")
    held += operands.stage_short_operands(s, nest, "tma")
    s.set_memory(names, "tmem")
    s.tensorize([*names, *in_tmem], "tcgen05", first.swapped)
    if (forms := _forms(s, kernel))[1:]:
        s.tensorize([x.name for x in kernel.mmas], s.choose("instruction", forms), first.swapped)
    around = (kernel.extents[label] for x in kernel.mmas for label in kernel.reduced(x.result) if label != x.k)
    is_filled = any(extent.low < 1 for extent in around)  # a tile may have no MMA to overwrite its accumulator
    if not is_filled and s.tmem_columns([*names, *names, *in_tmem]) <= tmem_columns:
        s.pipeline(names, 2)
    for x in kernel.mmas if first.total and columns % PIECE == 0 else ():
        s.split(nest.kernel.axis(x.result, x.n), PIECE)

    ring = [*loads, *beside, *streamed, *fused]
    room = capacity - 3 * BARRIER_ROOM - s.shared_bytes(held) - menus.scratch_bytes(kernel, columns)
    staged = stage_results(s, nest, room - 2 * s.shared_bytes(ring), widest=PIECE if kernel.blocks else 64)
    room -= s.shared_bytes(staged) + BARRIER_ROOM * bool(beside)
    s.pipeline(ring, max(min(room // s.shared_bytes(ring), MOST_STAGES), 2))
    gathered = [x for x in (*loads, *beside) if instruction_of(x.operation(s.program)).feature != "tma"]
    tail, others = GATHERING_REGISTERS if gathered and not (beside or fused) else (None, None)
    s.specialize([*staged, *nest.kernel.results, *nest.kernel.reductions], "tail", 4, tail)
    s.specialize([x for x in (*loads, *beside, *streamed, *held) if x not in gathered], "loader", 1, others)
    s.specialize([*names, *in_tmem], "issuer", 1, others)
    if gathered:
        s.specialize(gathered, "scales" if beside else "gather", 4, others)
    if fused:
        s.specialize(fused, "operand", 4)
    return nest


def _kind(kernel: Kernel) -> Kind:
    kind = kernel.mmas[0].instruction.kind
    assert kind
    return kind


def _heights(s: Schedule, kernel: Kernel, pair: bool) -> list[int]:
    """The rows of a block's tile: one for each lane of TMEM, or half as many, or twice, where a collector holds B."""
    m, kind = kernel.size(kernel.rows), _kind(kernel)
    if pair or kernel.reductions or kernel.blocks or kernel.mmas[0].total:
        return [LANES]
    own = [form for form in FORMS if form.kind == kind and s.target.supports(form.needs or "tcgen05")]
    half = [HALF_LANES] if any(form.rows == HALF_LANES for form in own) else []
    double = [2 * LANES] if any(form.collects for form in own) and m > LANES and len(kernel.matmuls) == 1 else []
    return [*half, LANES] if m <= HALF_LANES else [LANES, *half, *double]


def _widths(kernel: Kernel, rows: int, pair: bool) -> list[int]:
    first, n = kernel.mmas[0], kernel.size(kernel.columns)
    if _kind(kernel).lookup:
        return [LOOKUP_N]
    is_coarse = pair and (_kind(kernel).result == "int32" or (kernel.bits(first) == 8 and not _is_k_major(kernel)))
    step = 32 if is_coarse or kernel.blocks or kernel.coarse else 16
    is_narrow = kernel.scales(first) or _kind(kernel).sparse or rows > LANES
    widest = WIDEST_IN_REGISTERS if first.total or kernel.reductions else 256 if is_narrow else COLUMNS
    widest //= len(kernel.matmuls) * (2 if kernel.sums_columns else 1)
    return [c for c in WIDTHS if c % step == 0 and c - step < max(n, 1) and c <= widest]


def _depths(s: Schedule, kernel: Kernel, columns: int) -> list[int]:
    first, kind = kernel.mmas[0], _kind(kernel)
    if kind.sparse:
        return [PADDED_COLUMNS if kind.pads else METADATA_DEPTH]
    if not (kernel.scales(first) or kind.pads or kind.lookup):
        return menus.depths(kernel, (128, 256, 64, 32))
    # A step takes whole words of scales, whole runs of padded elements, or whole rows of tables.
    options = list(dict.fromkeys(max(depth, 128) for depth in menus.depths(kernel, (128, 256))))
    is_long = kernel.bits(first) == 4 and kernel.size(first.k) >= LONG_STEP and columns <= 256
    options = [d for d in options if not kind.lookup or kernel.size(first.k) % d == 0]
    return [*options, LONG_STEP] if is_long and s.target.supports("tcgen05 k96") else options


def _forms(s: Schedule, kernel: Kernel) -> list[str]:
    """The forms of the instruction that can do the mainloop, those with the longest K first."""
    found = []
    for form in sorted((form for form in FORMS if form.kind == _kind(kernel)), key=lambda form: -form.step):
        with suppress(ScheduleError):
            if form.rows == LANES:
                s.copy().tensorize(
                    [x.name for x in kernel.mmas], name := f"tcgen05.mma {form.name}", kernel.mmas[0].swapped
                )
                found.append(name)
    return found


def _is_k_major(kernel: Kernel) -> bool:
    first = kernel.mmas[0]
    b = kernel.operands(first)[1]
    return any(x.var in b.indices[-1].variables for x in kernel.op(first.name).reduced)


def _offload_exponentials(s: Schedule, nest: Nest) -> None:
    """These tensor cores outrun the units for `ex2`, so FlashAttention-4 gives part of its work to the FMA units."""
    stages = [name for name, labels in nest.kernel.labels.items() if nest.kernel.stream in labels]
    for name in stages:
        with suppress(ScheduleError):  # it has no exponential
            s.copy().polynomial_exp(name, 1)
            if count := s.choose("polynomial exponentials", [0, 2, 4, 6]):
                s.polynomial_exp(name, count)


def chain(s: Schedule, kernel: Kernel) -> Nest:
    """As in FlashAttention-4. A softmax warpgroup reads the scores, and writes the chained operand in their place.

    Two such warpgroups have 128 rows each, in ping-pong, so that the tensor cores work for one while the other
    computes. A further warpgroup rescales the accumulator where a row's maximum needs that, and does the epilogue.
    """
    footprint = menus.Footprint.of(kernel, WIDEST_ROW, 16)
    (m, n, _, _), columns = footprint.extents, footprint.columns
    firsts, seconds = ([x.name for x in own] for own in (kernel.mmas, kernel.chained))
    weights = list({kernel.operands(x)[0].buffer: None for x in kernel.chained})
    is_simple = len(kernel.matmuls) == 2 and not footprint.has_terms
    reduces_rows = not set(kernel.reductions).isdisjoint(menus.epilogue_of(s, kernel))
    if any(x.swapped for x in kernel.mmas) or (reduces_rows and columns > WIDEST_IN_REGISTERS):
        raise ScheduleError("the scores must have the result's rows, and a row that is reduced must fit in registers.")

    def steps_for(replicas: int) -> list[int]:
        """A simple chain has two tiles of scores either way: one for each replica, or two stages."""
        held = replicas * LANES * (footprint.row_bytes() + ROW_VALUES * len(seconds)) + 2 * BARRIER_ROOM
        return [
            step
            for step in (128, 96, 64, 48, 32, 16)
            if (len(firsts) + 1) * step + replicas * len(seconds) * columns <= COLUMNS
            and len(firsts) * step <= WIDEST_IN_REGISTERS
            and held + 2 * step * footprint.key_bytes() <= s.target.shared_bytes
            and footprint.is_worthwhile(step, footprint.has_terms)
        ]

    options = [
        r
        for r in ((2, 1) if is_simple and not kernel.converted else (1,))
        if (r - 1) * LANES < max(m, 1) and steps_for(r)
    ]
    replicas = s.choose("replicas", options)
    rows, step = replicas * LANES, s.choose("step", steps_for(replicas))
    looks_up = any(x.buffer not in kernel.labels for x in loads_in(*menus.masks(kernel)))
    alone = looks_up or kernel.is_ragged or footprint.shared or m <= rows or n % 64 or n > WIDEST_ROW
    pair = s.choose("pair", [False] if alone or len(kernel.matmuls) > 2 else [False, True])
    nest = footprint.tile(s, rows, step, 1 + pair, pair)
    kernel = nest.kernel
    if menus.is_online(s, kernel):
        menus.relax(s, kernel)
        _offload_exponentials(s, nest)

    held, streams = stage_chain_operands(s, nest, "tma", footprint.shared)
    if pair and n < 128:
        s.swizzle(streams[1], n)  # each block holds half of its columns
    s.set_memory([*firsts, *weights, *seconds], "tmem")
    scores = [s.cache_read(name, "register") for name in firsts]
    # A matmul that shares its stage with the scores' cannot be delayed. A second issuer lets the scores run ahead.
    can_overlap = is_simple and footprint.shared and replicas == 1 and columns + 3 * step <= COLUMNS
    overlaps = can_overlap and s.choose("second issuer", [True, False])
    if is_simple and not overlaps:
        s.store_in(weights[0], firsts[0])
    s.tensorize([*firsts, *seconds], "tcgen05")
    passed, epilogue = menus.passed_on(s, kernel), menus.epilogue_of(s, kernel)
    s.pipeline([*streams, *kernel.converted], 2)
    converted = menus.with_scale_copies(s, kernel, menus.SCALE_STAGES)

    def room(*more: Stage) -> int:
        tiles = [*held, *streams, *converted, *passed, *more]
        return s.target.shared_bytes - 2 * BARRIER_ROOM - s.shared_bytes(tiles)

    staged = [] if m <= FEW_ROWS else stage_results(s, nest, room(), widest=PIECE)
    s.pipeline(streams, footprint.most_stages(s, streams, room(*staged)))

    own, rescaling, small = s.choose("registers", _CONVERTING if kernel.converted else REGISTERS[replicas])
    menus.specialize_converters(s, kernel, 1, _CONVERTER_REGISTERS, small)
    s.specialize(scores, "rows", 4, own, replicas)
    s.specialize([*staged, *epilogue], "rescale", 4, rescaling)
    s.specialize([*held, *streams], "loader", 1, small)
    s.specialize([*firsts, *seconds], "issuer", 1, small)
    if overlaps:
        s.specialize(seconds, "second issuer", 1, small)
        s.pipeline([*firsts, *weights], 2)
    elif replicas > 1:
        s.take_turns([*firsts, *seconds])
    elif is_simple and not footprint.shared:  # a stage that both matmuls read cannot wait for the next step
        s.pipeline(firsts, 2)
        s.delay(seconds[0], after=firsts[0])
    return nest
