"""What the compiler knows about an instruction. The passes read these records and name no architecture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from tilesched.arch.site import Site, Storage
from tilesched.ir.layout import RegisterLayout
from tilesched.ir.program import Operation, Program
from tilesched.ir.task import Task


class Unfit(Exception):
    """Why an instruction cannot do an operation; whoever catches it adds which and where."""


@dataclass(frozen=True)
class Queue:
    """Asynchronous instructions that complete in the order of their commit groups."""

    name: str
    wait: str
    fence: str | None = None
    """Must come between ordinary uses of registers and the instructions that take them."""


def _anything(*_: object) -> None:
    return None


@dataclass(frozen=True)
class Instruction:
    name: str
    feature: str
    """What a target must support, and what a schedule asks for in `tensorize`."""
    issuer: Literal["thread", "warpgroup", "each"]
    """One thread for the whole tile, warpgroups together, or each thread for its own elements."""
    emit: Callable[[Task, Site], None]
    completion: Literal["at once", "barrier"] | Queue = "at once"
    """All but "at once" reach shared memory through the asynchronous proxy."""
    accepts: Callable[[Operation, Program], None] = _anything
    """Raises `Unfit`. Asked when the schedule names the instruction, and again before lowering."""
    suits: Callable[[Task, Storage], bool] | None = None
    """For instructions that the compiler picks by itself."""
    layouts: Callable[[Task, Storage, int], tuple[RegisterLayout, dict[str, RegisterLayout]]] | None = None
    """The layouts that it dictates in a role of so many warps: its own, and its register operands'."""
    transferred: Callable[[Task, Storage], int] | None = None
    """The bytes that it reports to its barrier."""
    multicasts: bool = False

    @property
    def queue(self) -> Queue | None:
        return self.completion if isinstance(self.completion, Queue) else None

    @property
    def is_asynchronous(self) -> bool:
        return self.completion != "at once"
