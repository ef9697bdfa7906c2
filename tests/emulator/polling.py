"""Relaxed accesses, by which the blocks of one launch talk to one another (PTX ISA, "Memory Consistency Model")."""

import numpy as np

from tests.emulator.memory import require
from tests.emulator.scalars import lanes, reader, writer
from tests.emulator.table import instruction

_MOST_POLLS = 100  # blocks run one after another, so only the block's own warps can end a wait


@instruction(r"atom\.relaxed\.gpu\.global\.add\.u32")
def _fetch_and_add(operands):
    put, address, amount = writer(operands[0]), *map(reader, operands[1:])

    def step(warp, mask):
        found = np.zeros(32, "int64")
        for lane in np.flatnonzero(mask):
            place = lanes(address(warp.values))[[lane]]
            region = warp.cluster.memory.at(place[0])
            (found[lane],) = region.read(place, 4)
            region.write(place, 4, (found[lane] + lanes(amount(warp.values))[lane]) % 2**32)
        put(warp.values, found, mask)

    return step


@instruction(r"st\.relaxed\.gpu\.global\.b64")
def _store(operands):
    address, word = map(reader, operands)

    def step(warp, mask):
        memory, places = warp.cluster.memory, lanes(address(warp.values))[mask]
        region = memory.at(places[0])
        memory.overwritten.update(zip(places.tolist(), region.read(places, 8), strict=True))
        region.write(places, 8, lanes(word(warp.values))[mask])

    return step


@instruction(r"ld\.relaxed\.gpu\.global\.b64")
def _load(operands):
    """A warp's first few loads of an address miss the last store to it."""
    put, address = writer(operands[0]), reader(operands[1])

    def step(warp, mask):
        yield lambda: True, "another warp's turn"
        memory, places, found = warp.cluster.memory, lanes(address(warp.values))[mask], np.zeros(32, "int64")
        words = memory.at(places[0]).read(places, 8)
        for n, place in enumerate(places.tolist()):
            warp.polls[place] += 1
            require(warp.polls[place] < _MOST_POLLS, f"deadlock: {warp} waits for a block that has not started")
            if warp.polls[place] <= place // 8 % 3:
                words[n] = memory.overwritten.get(place, words[n])
        found[mask] = words
        put(warp.values, found, mask)

    return step
