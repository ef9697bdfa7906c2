"""The synchronisation that lowering derives. Schedules never contain these statements."""

from dataclasses import dataclass, replace
from typing import Literal, Self

from tilesched.ir.expr import TRUE, Expr
from tilesched.ir.program import Change, Statement
from tilesched.ir.text import show

Side = Literal["full", "empty"]
Cursor = Literal["write", "read", "release"]
Scope = Literal["warp", "role", "block", "cluster"]


@dataclass(frozen=True)
class Channel:
    """A ring of stages that passes shared buffers from their writer to their readers.

    Each role counts the stages that it has written, read and released, in cursors of its own. A channel
    with arrivals has a "full" and an "empty" mbarrier for each stage; one without stays inside a role.
    """

    buffers: tuple[str, ...]
    stages: int
    full_arrivals: int = 0
    empty_arrivals: int = 0
    clustered: bool = False
    """Other blocks write into this block's stages, so every block of the cluster hears of each release."""

    @property
    def name(self) -> str:
        return "+".join(self.buffers)


@dataclass(frozen=True)
class Signal(Statement):
    role: str


@dataclass(frozen=True)
class Wait(Signal):
    """Until the stage at the read cursor is full, or the one at the write cursor is empty."""

    channel: Channel
    side: Side
    alone: bool = False
    """Only the thread that issues the copies waits."""

    def __str__(self) -> str:
        return f"wait until {self.channel.name} is {self.side}"


@dataclass(frozen=True)
class Arrive(Signal):
    """Each warp marks the stage at the write cursor full, or marks the one at the release cursor empty and moves on."""

    channel: Channel
    side: Side
    bytes: int = 0
    """If not 0, one thread arrives, and the stage is full once asynchronous copies have brought this much."""
    when: Expr = TRUE
    lanes: int = 1
    """All lanes of a warp arrive if each has touched the stage by itself; else one does."""

    def changed(self, change: Change) -> Self:
        return replace(self, when=change(self.when))

    def __str__(self) -> str:
        action = (
            f"expect {self.bytes} bytes in {self.channel.name}"
            if self.bytes
            else f"mark {self.channel.name} {self.side}"
        )
        return action + (f" if {show(self.when)}" if self.when is not TRUE else "")


@dataclass(frozen=True)
class Advance(Signal):
    channel: Channel
    cursor: Cursor

    def __str__(self) -> str:
        return f"advance the {self.cursor} cursor of {self.channel.name}"


@dataclass(frozen=True)
class Complete(Signal):
    """Asynchronous reads of the stages `age` or more behind the read cursor must be over. Becomes `Drain`."""

    channel: Channel
    age: int

    def __str__(self) -> str:
        return f"complete reads of {self.channel.name} from {self.age} back"


@dataclass(frozen=True)
class Release(Signal):
    """Hand a stage back once its reads are over. Becomes `Drain`, `Sync` and `Arrive`."""

    channel: Channel
    age: int
    """How far the stage is behind the read cursor; 0 if its reads are synchronous."""
    gathers: bool
    """The lanes of a warp read separately, so they must meet first."""
    lanes: int
    when: Expr = TRUE

    def changed(self, change: Change) -> Self:
        return replace(self, when=change(self.when))

    def __str__(self) -> str:
        lag = f", {self.age - 1} behind" * (self.age > 1)
        return f"release {self.channel.name}{lag}" + (f" if {show(self.when)}" if self.when is not TRUE else "")


@dataclass(frozen=True)
class Drain(Signal):
    """Until at most `pending` of the role's commit groups of one queue are in flight."""

    queue: str
    pending: int
    registers: tuple[str, ...] = ()
    """The register buffers that this hands back to ordinary instructions."""

    def __str__(self) -> str:
        return f"drain {self.queue} to {self.pending}" + f", freeing {', '.join(self.registers)}" * bool(self.registers)


@dataclass(frozen=True)
class Fence(Signal):
    """`kind` is "proxy", "init", or the name of a queue whose instructions are about to take `registers`."""

    kind: str
    registers: tuple[str, ...] = ()

    def __str__(self) -> str:
        return f"fence {self.kind}" + f" on {', '.join(self.registers)}" * bool(self.registers)


@dataclass(frozen=True)
class Turn(Signal):
    """One token goes round a role's warpgroups. "open" gives it to the first, and "close" takes it back."""

    action: Literal["open", "take", "pass", "close"]

    def __str__(self) -> str:
        return f"{self.action} the turn"


@dataclass(frozen=True)
class Sync(Signal):
    scope: Scope

    def __str__(self) -> str:
        return f"sync {self.scope}"
