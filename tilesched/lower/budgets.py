"""Set each role's register budget (`setmaxnreg`), and check that its tiles fit."""

from dataclasses import replace
from itertools import groupby

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.target import REGISTER_FILE, THREAD_REGISTERS, WARPGROUP, WORKING_REGISTERS, launch_registers
from tilesched.errors import ScheduleError
from tilesched.ir.expr import TRUE
from tilesched.ir.lowered.layout import WARP_SIZE
from tilesched.ir.lowered.task import Task
from tilesched.ir.program import Role
from tilesched.ir.text import listing, unique
from tilesched.lower.unit import Unit

_BESIDE_TILES = 30  # the registers that a thread needs to scan its tiles and to poll
_GRANULE = 8  # a thread gets a multiple of so many registers
_MOST_RESIDENT = 8


def budget_registers(unit: Unit) -> Unit:
    unit = _padded(unit)
    return replace(unit, budgets=_budgets(unit))


def resident_blocks(unit: Unit) -> int:
    """The launch bound. Blocks that wait for others hide that only if several share an SM, and ptxas would not allow
    for that by itself."""
    if not unit.tickets or unit.budgets:
        return 1
    tasks, live = unit.tasks, 0
    for n in range(len(tasks)):
        names = {task.name for task in tasks[:n]} & {source for task in tasks[n:] for source in task.sources}
        live = max(live, sum(map(unit.storage.words, names & unit.storage.registers.keys())))
    needed = -(-(live + _BESIDE_TILES) // _GRANULE) * _GRANULE * unit.warps * WARP_SIZE
    return min(max(REGISTER_FILE // needed, 1), _MOST_RESIDENT)


def _padded(unit: Unit) -> Unit:
    """`setmaxnreg` applies to whole warpgroups, so pad the one that small roles share with idle warps."""
    if not _wanted(unit):
        return unit
    small = {role.name: role.registers for role in unit.roles.values() if role.warps % WARPGROUP}
    if len(set(small.values())) > 1:
        raise ScheduleError(f"build: {listing(list(small))} share a warpgroup, so they need the same register budget.")
    idle = Role(unique("idle", unit.roles), -unit.warps % WARPGROUP, next(iter(small.values()), None))
    return replace(unit, roles=unit.roles | {idle.name: idle}) if idle.warps else unit


def _wanted(unit: Unit) -> dict[str, int]:
    start = launch_registers(unit.warps)
    if start == THREAD_REGISTERS or not unit.target.supports("setmaxnreg"):
        return {}
    return {name: role.registers for name, role in unit.roles.items() if role.registers and role.registers != start}


def _budgets(unit: Unit) -> dict[str, int]:
    start, budgets = launch_registers(unit.warps), _wanted(unit)
    asked = sum(budgets.get(name, start) * role.warps for name, role in unit.roles.items()) * WARP_SIZE
    if asked > (pool := start * unit.warps * WARP_SIZE):
        parts = listing(
            [f"{name} ({role.warps} warps of {budgets.get(name, start)})" for name, role in unit.roles.items()]
        )
        raise ScheduleError(
            f"build: {parts} need {asked:,} registers; their block has {pool:,}. Lower a budget in specialize."
        )
    for name in unit.roles:
        own = [task for task in unit.tasks if task.role == name]
        held = [sorted(names & unit.storage.registers.keys()) for names in _held_together(own)]
        for names in held + [[task.name] for task in own if task.name in unit.storage.registers]:
            needed = sum(map(unit.storage.words, names)) + WORKING_REGISTERS
            if names and needed > budgets.get(name, start):
                raise ScheduleError(
                    f"build: with {listing(names)}, the role {name} needs {needed} registers in each thread, and has "
                    f"{budgets.get(name, start)}. Use a smaller tile, or give it more warps or registers in specialize."
                )
    return budgets


def _held_together(tasks: list[Task]) -> list[set[str]]:
    """The accumulators, with the tiles of each run of matmuls. A delay makes all runs overlap."""
    runs = [list(run) for is_mma, run in groupby(tasks, lambda task: bool(instruction_of(task).kind)) if is_mma]
    matmuls = [task for run in runs for task in run]
    accumulators = {task.name for task in matmuls if task.fresh is not TRUE}
    runs = [matmuls] if any(task.delayed_after for task in matmuls) else runs
    return [accumulators | {x for task in run for x in (task.name, *task.sources)} for run in runs]
