"""The checker's happens-before model: each access has a bit, and each warp a mask of those known to be complete."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field
from fractions import Fraction

from tilesched.arch.catalogue import instruction_of
from tilesched.errors import ScheduleError
from tilesched.ir.expr import TRUE
from tilesched.ir.lowered.task import Task


def fault(text: str) -> ScheduleError:
    return ScheduleError(f"build: the schedule cannot be synchronised: {text}.")


@dataclass(frozen=True)
class Access:
    bit: int
    fenced: int
    """The bit that means the access is also visible to the async proxy."""
    task: Task
    buffer: str
    writes: bool
    generation: int
    """Counts the tiles written. Where two buffers share TMEM, the first has the even numbers and the second the odd."""
    instance: tuple[int, str, int]
    band: int | None
    """The accessing warp, if it touches only its own rows."""


@dataclass
class Barrier:
    expected: int
    arrived: int = 0
    bytes: Fraction = Fraction(0)
    known: int = 0
    phases: list[int] = field(default_factory=list)

    def signal(self, known: int, arrivals: int = 0, transferred: Fraction | int = 0) -> None:
        self.known, self.arrived, self.bytes = self.known | known, self.arrived + arrivals, self.bytes + transferred
        if self.arrived > self.expected:
            raise fault("a barrier gets more arrivals than it counts")
        if self.arrived == self.expected and not self.bytes:
            self.phases.append(self.known)
            self.arrived = 0


class History:
    """The recent accesses to each stage of each block's tiles."""

    def __init__(self) -> None:
        self.stages: dict[object, dict[tuple[int, bool, bool], list[Access]]] = defaultdict(dict)
        """Grouped by generation, by whether they write, and by whether their instruction commits."""

    def add(self, stage: object, new: Access, known: int, unfenced: int, depth: int) -> None:
        """`new` must come after all that conflicts with it. With a `tcgen05` fence, it would know of `unfenced`."""
        task, name, earlier = new.task, new.buffer, self.stages[stage]
        own = (new.generation, new.writes, instruction_of(task).commits)
        # Fresh writes of one group are to different pieces of a tile, of which there may be thousands.
        is_piece = new.writes and task.fresh is TRUE
        others = (old for key, group in earlier.items() if not (is_piece and key == own) for old in group)
        overlapping = [old for old in others if None in (new.band, old.band) or new.band == old.band]
        if not new.writes and not any(old.writes and old.generation == new.generation for old in overlapping):
            raise fault(f"{task.name} may read {name} before it is written")
        for old in overlapping:
            if not (new.writes or old.writes) or _are_one_write(old, new):
                continue
            if old.bit & unfenced & ~known:
                raise fault(f"{task.name} uses {name} without a fence after its wait for {old.task.name}")
            if not old.bit & known or old.generation > new.generation:
                verb = "overwrite" if new.writes else "read"
                raise fault(f"{task.name} may {verb} {name} before {old.task.name} has finished with it")
            is_proxied = instruction_of(task).is_asynchronous and not new.writes
            if is_proxied and old.generation == new.generation and old.fenced & ~known:
                raise fault(f"{task.name} reads {name} without a proxy fence after its writes")
        if new.writes:
            self.stages[stage] = {key: group for key, group in earlier.items() if key[0] >= new.generation - depth}
        self.stages[stage].setdefault(own, []).append(new)


def _are_one_write(old: Access, new: Access) -> bool:
    """Whether two accesses are the shares of different warps in one task's write."""
    return old.writes and new.writes and old.generation == new.generation and old.instance == new.instance
