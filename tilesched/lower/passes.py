"""The compiler's passes, in order."""

from collections.abc import Callable

from tilesched.arch.target import Target
from tilesched.ir.program import Program
from tilesched.lower.allocate import allocate
from tilesched.lower.budgets import budget_registers
from tilesched.lower.caching import mark_single_reads
from tilesched.lower.channels import derive_channels
from tilesched.lower.check import check_synchronisation
from tilesched.lower.delays import expand_delays
from tilesched.lower.expand import Lowered, expand, expand_side_by_side
from tilesched.lower.exponents import fold_exponents
from tilesched.lower.extrema import reuse_extrema
from tilesched.lower.fences import insert_fences
from tilesched.lower.fills import fold_fills
from tilesched.lower.grid import map_to_grid
from tilesched.lower.horizontal import sections_of
from tilesched.lower.launches import in_launch_order, split_launches
from tilesched.lower.layouts import infer_layouts
from tilesched.lower.lazy_rescale import rescale_lazily
from tilesched.lower.localize import localize
from tilesched.lower.pairs import pair_blocks
from tilesched.lower.peeling import peel_rows
from tilesched.lower.ping_pong_issue import order_ping_pong
from tilesched.lower.ping_pong_tiles import ping_pong_tiles
from tilesched.lower.prefetch import prefetch
from tilesched.lower.prune import prune_tiles, prune_unwritten
from tilesched.lower.releases import postpone_releases
from tilesched.lower.replicas import replicate_roles
from tilesched.lower.rescales import cancel_rescales, skip_rescales
from tilesched.lower.roles import split_roles
from tilesched.lower.rotation import rotate_operands
from tilesched.lower.row_orders import order_rows
from tilesched.lower.scales import pad_scales
from tilesched.lower.selection import select_instructions
from tilesched.lower.shuffles import postpone_shuffles
from tilesched.lower.speculation import speculate_weights
from tilesched.lower.spills import spill_tiles, within_budget
from tilesched.lower.swapping import transpose_swapped
from tilesched.lower.tmem import stage_tmem
from tilesched.lower.unit import Unit
from tilesched.lower.unroll import unroll_loops
from tilesched.lower.waits import insert_waits

PASSES: tuple[Callable[[Unit], Unit], ...] = (
    fold_exponents,
    localize,
    transpose_swapped,
    pad_scales,
    pair_blocks,
    replicate_roles,
    fold_fills,
    spill_tiles,
    unroll_loops,
    rotate_operands,
    cancel_rescales,
    prune_tiles,
    mark_single_reads,
    map_to_grid,
    skip_rescales,
    stage_tmem,
    order_rows,
    infer_layouts,
    prune_unwritten,
    rescale_lazily,
    select_instructions,
    peel_rows,
    reuse_extrema,
    postpone_shuffles,
    speculate_weights,
    derive_channels,
    ping_pong_tiles,
    allocate,
    budget_registers,
    split_roles,
    expand_delays,
    prefetch,
    order_ping_pong,
    postpone_releases,
    insert_waits,
    insert_fences,
    check_synchronisation,
)

Observer = Callable[[str, Unit], None]


def lower(program: Program, target: Target, name: str, observe: Observer = lambda *_: None) -> list[Lowered]:
    """The launches of a scheduled program. `observe` sees each after every pass, also when it is lowered again."""
    units = split_launches(program, target, name)
    launches = in_launch_order(units, [lower_unit(unit, observe) for unit in units], Lowered.bound)
    if program.fallback:
        launches += lower(program.fallback, target, f"{name}_fallback", observe)
    return launches


def lower_unit(unit: Unit, observe: Observer = lambda *_: None) -> Lowered:
    """One launch. It depends on nothing but `unit`, which is therefore all that the compile cache's key needs."""
    if unit.sections:
        return expand_side_by_side([lower_unit(section, observe).unit for section in sections_of(unit)])
    observe(split_launches.__name__, unit)
    cut = PASSES.index(spill_tiles) + 1
    return within_budget(_run(PASSES[:cut], unit, observe), lambda x: expand(_run(PASSES[cut:], x, observe)))


def _run(passes: tuple[Callable[[Unit], Unit], ...], unit: Unit, observe: Observer) -> Unit:
    for step in passes:
        observe(step.__name__, unit := step(unit))
    return unit
