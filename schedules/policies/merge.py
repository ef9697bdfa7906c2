"""Short reductions whose lengths come from a table, as when the partial results of a balanced split-KV are merged.

Each thread loops over the terms of its own few results, so neighbouring threads read neighbouring elements.
"""

from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.emit import Nest, Tiling, emit_loops, on_chip
from tilesched.schedules.planner.kernel import Kernel, label_variable

_WARPS, _TILE = 4, 512  # a vector of four floats for each thread


def schedule(s: Schedule, kernel: Kernel) -> Nest:
    """A tile spans only labels along which all results have the same terms."""
    ranges = [kernel.in_labels(name, kernel.op(name).reduced[0].size) for name in kernel.reductions]
    room = max(_TILE // max(kernel.size(*set(kernel.spatial(name)) - set(kernel.grid)) for name in kernel.labels), 1)
    sizes = {}
    for label in reversed(kernel.grid):
        is_uniform = not any(label_variable(label) in e.variables for e in ranges)
        sizes[label] = max(min(room, kernel.size(label)), 1) if is_uniform else 1
        room //= sizes[label]
    held = [name for name in kernel.results if name in kernel.reductions or s.program.readers(name)]
    nest = emit_loops(s, on_chip(s, kernel, held), Tiling(sizes))
    s.specialize(list(nest.kernel.labels), "sweep", _WARPS)
    return nest
