"""Lay out shared memory, and check the roles' register budgets."""

from dataclasses import replace

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.common.signals import BARRIER_BYTES
from tilesched.arch.target import REGISTER_FILE, THREAD_REGISTERS, WARPGROUP, WORKING_REGISTERS
from tilesched.errors import ScheduleError
from tilesched.ir.layout import WARP_SIZE
from tilesched.ir.sync import Channel
from tilesched.ir.text import listing
from tilesched.lower.unit import Unit


def allocate(unit: Unit) -> Unit:
    offsets: dict[str | Channel, int] = {}
    layouts = {name: unit.storage.shared(name) for channel in unit.channels for name in channel.buffers}
    sizes = {name: layout.bytes * unit.storage.buffers[name].stages for name, layout in layouts.items()}
    end = 0
    for name in sorted(layouts, key=lambda name: -layouts[name].alignment):  # so that none needs padding
        offsets[name], end = end, end + sizes[name]
    for channel in unit.channels:
        if channel.full_arrivals:
            offsets[channel], end = end, end + 2 * channel.stages * BARRIER_BYTES
    if end > unit.target.shared_bytes:
        parts = listing([f"{name} ({size:,})" for name, size in sizes.items()])
        raise ScheduleError(
            f"build: {parts} need {end:,} bytes of shared memory with their barriers; {unit.target} has "
            f"{unit.target.shared_bytes:,}. Use fewer stages or smaller tiles, or compute them in an inner loop."
        )
    return replace(unit, offsets=offsets, shared_bytes=end, budgets=_budgets(unit))


def launch_registers(warps: int) -> int:
    """What each thread of a block starts with. A quarter of the register file serves every fourth warp."""
    share = REGISTER_FILE // (-(-warps // WARPGROUP) * WARPGROUP * WARP_SIZE)
    return min(share // 8 * 8, THREAD_REGISTERS)


def _budgets(unit: Unit) -> dict[str, int]:
    start = launch_registers(unit.warps)
    budgets = {name: role.registers for name, role in unit.roles.items() if role.registers and role.registers != start}
    if start == THREAD_REGISTERS or not unit.target.supports("setmaxnreg"):
        budgets = {}
    asked = sum(budgets.get(name, start) * role.warps for name, role in unit.roles.items()) * WARP_SIZE
    if asked > (pool := start * unit.warps * WARP_SIZE):
        parts = listing(
            [f"{name} ({role.warps} warps of {budgets.get(name, start)})" for name, role in unit.roles.items()]
        )
        raise ScheduleError(
            f"build: {parts} need {asked:,} registers; their block has {pool:,}. Lower a budget in specialize."
        )
    if budgets and unit.warps % WARPGROUP:
        raise ScheduleError(f"build: with register budgets, every role must be whole warpgroups of {WARPGROUP} warps.")
    for name in unit.roles:
        own = [task for task in unit.tasks if task.role == name]
        operands = {x for t in own if instruction_of(t).issuer == "warpgroup" for x in (t.name, *t.sources)}
        held = [[x for x in sorted(operands) if x in unit.storage.registers]]
        for names in held + [[task.name] for task in own if task.name in unit.storage.registers]:
            needed = sum(map(unit.storage.words, names)) + WORKING_REGISTERS
            if names and needed > budgets.get(name, start):
                raise ScheduleError(
                    f"build: with {listing(names)}, the role {name} needs {needed} registers in each thread, and has "
                    f"{budgets.get(name, start)}. Use a smaller tile, or give it more warps or registers in specialize."
                )
    return budgets
