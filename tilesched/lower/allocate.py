"""Lay out shared memory and TMEM."""

from dataclasses import replace

from tilesched.arch.common.look_back import TICKET_BYTES
from tilesched.arch.frame import BARRIER_BYTES, TMEM_ADDRESS_BYTES
from tilesched.arch.sm100.launch_control import RESPONSE_BYTES, STAGES
from tilesched.errors import ScheduleError
from tilesched.ir.lowered.sync import Channel
from tilesched.ir.lowered.tmem import FEWEST_COLUMNS
from tilesched.ir.text import listing, unique
from tilesched.lower.unit import Unit


def allocate(unit: Unit) -> Unit:
    offsets: dict[str | Channel, int] = {}
    names = [name for channel in unit.channels for name in channel.buffers]
    unit = _in_tmem(unit, [name for name in names if unit.storage.memory(name) == "tmem"])
    layouts = {name: unit.storage.shared(name) for name in names if unit.storage.memory(name) == "shared"}
    sizes = {name: layout.bytes * unit.storage.buffers[name].stages for name, layout in layouts.items()}
    end = 0
    for name in sorted(layouts, key=lambda name: -layouts[name].alignment):  # so that none needs padding
        offsets[name], end = end, end + sizes[name]
    responses = _responses(unit) if unit.steals or unit.counter else None
    if responses:
        offsets[responses.name], end = end, end + responses.stages * RESPONSE_BYTES
    for channel in (*unit.channels, *filter(None, [responses])):
        if channel.full_arrivals:
            offsets[channel], end = end, end + 2 * channel.stages * BARRIER_BYTES
    if unit.tickets:
        offsets[unit.tickets], end = end, end + TICKET_BYTES
    end += TMEM_ADDRESS_BYTES if unit.tmem_columns else 0
    if end > unit.target.most_shared_bytes:
        parts = listing([f"{name} ({size:,})" for name, size in sizes.items()])
        raise ScheduleError(
            f"build: {parts} need {end:,} bytes of shared memory with their barriers; {unit.target} has "
            f"{unit.target.most_shared_bytes:,}. Use fewer stages or smaller tiles, or compute them in an inner loop."
        )
    return replace(unit, offsets=offsets, shared_bytes=end, responses=responses)


def _responses(unit: Unit) -> Channel:
    """The ring of a dynamic tile scheduler. Every warp of the cluster that runs a role releases each response."""
    readers = (
        (1 if unit.is_single_thread(name) else role.warps) * unit.cluster_size // (2 if unit.leads(name) else 1)
        for name, role in unit.roles.items()
    )
    return Channel((unique("responses", unit.storage.buffers),), STAGES, 1, sum(readers))


def _in_tmem(unit: Unit, names: list[str]) -> Unit:
    storage, columns, end = unit.storage, {}, 0
    own = sorted((name for name in names if storage.place_of(name) == name), key=lambda name: name in storage.formats)
    sizes = {name: storage.tmem(name).columns * storage.buffers[name].stages for name in own}
    for name, size in sizes.items():
        columns[name], end = end, end + size
    if end > (most := unit.target.tmem_columns):
        raise ScheduleError(
            f"build: {listing([f'{name} ({size})' for name, size in sizes.items()])} need {end} columns of TMEM; "
            f"there are {most}. Use fewer stages or smaller tiles, or let one reuse another's columns with store_in."
        )
    reserved = min(max(1 << (end - 1).bit_length(), FEWEST_COLUMNS), most) if end else 0
    return replace(unit, columns={name: columns[storage.place_of(name)] for name in names}, tmem_columns=reserved)
