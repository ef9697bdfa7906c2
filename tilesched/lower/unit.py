"""`Unit`: the state of one kernel launch during lowering."""

import itertools
import math
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.instruction import Unfit
from tilesched.arch.site import Storage
from tilesched.arch.target import Target
from tilesched.errors import ScheduleError
from tilesched.ir.expr import ONE, Expr, Var
from tilesched.ir.lowered.sync import Channel
from tilesched.ir.lowered.task import Task
from tilesched.ir.printer import show_body
from tilesched.ir.program import Alloc, Body, Operation, Role, Statement, descend


@dataclass(frozen=True)
class Unit:
    name: str
    target: Target
    storage: Storage
    roles: dict[str, Role]
    """The roles by name, in the order of their warps."""
    body: Body
    """The statements of all roles, until `split_roles` moves them into `streams`."""
    chunk: Var | None = None
    """The launch is repeated, with its neighbours, for each value of this scalar."""
    is_chained: bool = False
    """The launch is one of several of an operator, which overlap one another's ends."""
    sections: tuple[int, ...] = ()
    """If it is several launches fused horizontally, how many statements of `body` each has."""

    cluster: dict[Var, int] = field(default_factory=dict)
    clusters: Expr = ONE
    persistent: bool = False
    """Only as many clusters are launched as can be resident."""
    steals: bool = False
    """Clusters take over those that have not started, through the ring `responses`."""
    counter: str | None = None
    """Or else persistent blocks take their tiles from this atomic counter, and pass them on through that ring."""
    responses: Channel | None = None
    tickets: str | None = None
    """Tiles wait for earlier ones, so blocks take their numbers from a counter, at the end of this buffer."""
    paired: bool = False
    """Whether the last cluster loop forms CTA pairs for 2-CTA MMA."""

    channels: tuple[Channel, ...] = ()
    offsets: dict[str | Channel, int] = field(default_factory=dict)
    """The shared-memory offset of each buffer's first stage, and of each channel's barriers."""
    shared_bytes: int = 0
    columns: dict[str, int] = field(default_factory=dict)
    """The TMEM column of each buffer's first stage."""
    tmem_columns: int = 0
    budgets: dict[str, int] = field(default_factory=dict)
    """Registers per thread, for the roles that change theirs with `setmaxnreg`."""

    prologue: Body = ()
    streams: dict[str, Body] = field(default_factory=dict)
    epilogue: Body = ()

    @property
    def warps(self) -> int:
        return sum(role.warps for role in self.roles.values())

    @property
    def cluster_size(self) -> int:
        return math.prod(self.cluster.values())

    @property
    def signals_peers(self) -> bool:
        """Whether the blocks of a cluster signal one another's barriers."""
        return self.paired or (self.steals and self.cluster_size > 1) or any(x.clustered for x in self.channels)

    @property
    def tasks(self) -> list[Task]:
        return [task for body in (self.body, *self.streams.values()) for task in tasks_in(body)]

    def is_single_thread(self, role: str) -> bool:
        """Whether one thread does all of a role's work. A tcgen05 warp stays converged instead, so that ptxas keeps
        the many descriptors in uniform registers."""
        return all(
            instruction_of(task).issuer == "thread" and not instruction_of(task).commits
            for task in self.tasks
            if task.role == role
        )

    def peers(self, rank: int, along: tuple[Var, ...]) -> list[int]:
        """The blocks of the cluster that differ from the block `rank` only in the loops `along`."""
        blocks = list(itertools.product(*map(range, self.cluster.values())))
        fixed = [n for n, var in enumerate(self.cluster) if var not in along]
        return [other for other, block in enumerate(blocks) if all(block[n] == blocks[rank][n] for n in fixed)]

    def leads(self, role: str) -> bool:
        """Whether a role runs only in the first block of each pair."""
        return self.paired and any(instruction_of(task).commits for task in self.tasks if task.role == role)

    def __str__(self) -> str:
        lines = [*show_body(self.prologue + self.body, self.storage.buffers)]
        for name, stream in self.streams.items():
            lines += [f"role {name}, {self.roles[name].warps} warps:", *show_body(stream, self.storage.buffers, 1)]
        return "\n".join([*lines, *show_body(self.epilogue, self.storage.buffers)])


def tasks_in(body: Iterable[Statement]) -> list[Task]:
    return [node for node, _ in descend(body) if isinstance(node, Task)]


def end_of_tile(body: Body, start: int) -> int:
    """Where the tile allocated at `start` gives way to the buffer's next one, or else the end of `body`."""
    alloc = body[start]
    assert isinstance(alloc, Alloc)
    later = (n for n, node in enumerate(body) if n > start and isinstance(node, Alloc) and node.name == alloc.name)
    return next(later, len(body))


def role_of(op: Operation) -> str:
    assert op.role is not None
    return op.role


@contextmanager
def blaming(op: Operation) -> Iterator[None]:
    try:
        yield
    except Unfit as reason:
        raise ScheduleError(f"build: {op.name} cannot use {instruction_of(op).feature}: {reason}") from None
