"""Cut a graph into kernels. Each stage starts as one, and kernels merge while that is legal and saves time.

The largest tensors get the first chance to stay on chip. A merge that does not pay by itself, such as the scores of
attention with their maximum alone, is tried together with the merges that would follow it.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Self

from tilesched.arch.target import Target
from tilesched.errors import ScheduleError
from tilesched.frontend.operator import Operator
from tilesched.ir.dataflow import is_any_matmul, is_unscheduled, stored_bytes
from tilesched.ir.matmul.windows import is_unfolded
from tilesched.ir.program import Program
from tilesched.ir.runs import index_stages
from tilesched.ir.scans.folds import scan_of
from tilesched.lower.passes import lower
from tilesched.schedule.kernels import subprogram
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.canonicalize import inline_elementwise
from tilesched.schedules.planner.cost import plain_seconds, seconds
from tilesched.schedules.planner.labels import Unfusable
from tilesched.schedules.planner.matmuls import canonicalize_matmul
from tilesched.schedules.planner.prepare import packable, prepare
from tilesched.schedules.planner.scans import describe_scan
from tilesched.schedules.policies import scans
from tilesched.schedules.policies.select import schedule_kernel

MOST_STAGES = 48
_LOOKAHEAD = 6
_SMALLER = 4  # a merge is extended over results that are up to so many times smaller than its own tensor
_SIBLINGS = 3

Stages = frozenset[str]


@dataclass(frozen=True)
class Estimate:
    seconds: float
    packed: bool = False
    plain: bool = False
    """Only the plain schedule suits it."""
    has_matmul: bool = False
    has_scan: bool = False
    sums_columns: bool = False
    """A matmul's epilogue reduces down its columns."""


@dataclass(frozen=True)
class Group:
    """The stages of one kernel, with any that only compute its operands."""

    stages: tuple[str, ...]
    recomputed: tuple[str, ...]
    estimate: Estimate
    operands: Stages
    """The elementwise stages among them that the estimate takes as done."""


@dataclass(frozen=True)
class Partition:
    groups: tuple[Group, ...]
    reasons: dict[str, str]
    """Why each tensor between them goes through memory."""


@lru_cache(64)  # a search asks for the same graph's with every candidate
def partition(program: Program, target: Target) -> Partition:
    """Of the stages that are not scheduled yet."""
    merging = _Merging(program, target).finished()
    # Column sums slow a mainloop, and the merge that took them cannot know if a later kernel would do them for free.
    for stages in [stages for stages, x in merging.kernels().items() if x.sums_columns]:
        apart = _Merging(program, target, merging.without_column_sums | stages).finished()
        merging = min(merging, apart, key=lambda option: sum(x.seconds for x in option.kernels().values()))
    return Partition(merging.groups(), merging.reasons)


@lru_cache(1 << 12)
def _estimate(program: Program, context: Stages, target: Target) -> Estimate | str:
    """Of a program as one kernel, or why it cannot be that. The stages `context` may stay outside it."""
    start, reason = Schedule(Operator._of(program, "kernel"), target), ""
    has_scan = any(map(scan_of, program.operations.values()))
    for packed in (True, False) if not has_scan and packable(start) else (False,):
        try:
            if has_scan:
                found = scans.schedule(s := start.copy(), scan := describe_scan(s))
                if scan.prefixes:  # only their inferred layouts tell whether the tiles fit a thread's registers
                    lower(s.program, target, "kernel")
                return Estimate(found, has_scan=True)
            kernel = prepare(s := start.copy(), packed)
            if early := [
                x
                for x in program.operations
                if x in s.program.operations.keys() - {*kernel.labels, *kernel.converted, *context}
            ]:
                raise Unfusable(f"{early[0]} would be computed again for every tile of the matmul after it")
            schedule_kernel(s, kernel)
            time = seconds(kernel, target.device)
            return Estimate(time, packed, has_matmul=bool(kernel.matmuls), sums_columns=kernel.sums_columns)
        except (Unfusable, ScheduleError) as refusal:
            reason = str(refusal).removesuffix(".")
    matmuls = [name for name, op in program.operations.items() if is_any_matmul(program, op)]
    if len(program.operations.keys() - context) > 1 and any(canonicalize_matmul(start.copy(), x) for x in matmuls):
        return reason  # no saving makes up for leaving the tensor cores
    inline_elementwise(start, context)
    if len(start.program.operations.keys() - context) > 1:
        return reason
    return Estimate(plain_seconds(start.program, target.device), plain=True)


class _Merging:
    def __init__(self, program: Program, target: Target, without_column_sums: Stages = frozenset()) -> None:
        self.program, self.target, self.without_column_sums = program, target, without_column_sums
        names = [name for name, op in program.operations.items() if is_unscheduled(program, op)]
        self.context = {name: index_stages(program, name) for name in names}
        self.frozen = {x for stages in self.context.values() for x in stages}
        self.kernel_of = {name: frozenset([name]) for name in names}
        self.tensors = sorted(self.kernel_of.keys() - self.frozen, key=self.priority)
        self.reasons: dict[str, str] = {}
        self.tried: dict[Stages, Estimate | str] = {}

    def finished(self) -> Self:
        largest_first = sorted(self.program.by_name, key=lambda name: -stored_bytes(self.program, name))
        # A merge may make an earlier one pay. Those that only save a read wait until no tensor can vanish.
        while sum(map(self.keep_on_chip, self.tensors)) or sum(map(self.share_reads, largest_first)):
            pass
        return self

    def kernels(self) -> dict[Stages, Estimate]:
        return {x: self.own_estimate(x) for x in dict.fromkeys(self.kernel_of.values())}

    def priority(self, name: str) -> tuple[float, int]:
        return -stored_bytes(self.program, name), self.program.positions[name]

    def estimate(self, stages: Stages) -> Estimate | str:
        if stages not in self.tried:
            context = frozenset(x for name in stages for x in self.context[name])
            self.tried[stages] = _estimate(subprogram(self.program, stages, context), context, self.target)
        return self.tried[stages]

    def own_estimate(self, stages: Stages) -> Estimate:
        estimate = self.estimate(stages)
        assert isinstance(estimate, Estimate)
        return estimate

    def readers(self, name: str) -> list[str]:
        return [op.name for op in self.program.readers(name)]

    def closure(self, names: Iterable[str]) -> Stages:
        """The kernels of these stages, and all stages that both depend on them and are needed by them."""
        own = frozenset(x for name in names for x in self.kernel_of.get(name, [name]))
        after = self.reach(own, self.readers, None)
        return own | self.reach(own, lambda name: self.program.operations[name].sources, after)

    def reach(self, start: Stages, neighbours: Callable[[str], Iterable[str]], within: set[str] | None) -> set[str]:
        found, waiting = set(start), list(start)
        while waiting:
            for other in neighbours(waiting.pop()):
                if other not in found and (within is None or other in within):
                    found.update(kernel := self.kernel_of.get(other, [other]))
                    waiting += kernel
        return found

    def gain(self, stages: Stages) -> float | str:
        """The seconds that merging saves, or why it cannot be done."""
        if len(stages) > MOST_STAGES:
            return f"a kernel has at most {MOST_STAGES} stages"
        if any(name in self.frozen or name not in self.kernel_of for name in stages):
            return "a stage that is scheduled apart reads it, or stands between"
        for name in stages:
            if is_unfolded(self.program.operations[name], self.program.by_name):
                return "a convolution reads each of its elements for several results"
            # What a kernel stores for others may still stay on chip for its own stages.
            is_result = self.program.is_output(name) and not self.program.operations[name].store
            if (why := self.program.by_name[name].why) and not (is_result or stages.isdisjoint(self.readers(name))):
                return why
        if isinstance(estimate := self.estimate(stages), str):
            return estimate
        if estimate.sums_columns and not stages.isdisjoint(self.without_column_sums):
            return "its column sums cost less in a later kernel than in the matmul's epilogue"
        gain = sum(self.own_estimate(x).seconds for x in {self.kernel_of[name] for name in stages}) - estimate.seconds
        return gain if gain > 0 else "fusing would repeat more work, or leave more of the GPU idle, than it saves"

    def merge(self, stages: Stages) -> None:
        self.kernel_of.update(dict.fromkeys(stages, stages))

    def attempts(self, name: str, outside: list[str]) -> Iterator[Stages]:
        """With all the tensor's readers, and then also with those of the large results that this leaves."""
        stages, least = self.closure([name, *outside]), stored_bytes(self.program, name) / _SMALLER
        for _ in range(_LOOKAHEAD):
            yield stages
            results = [x for x in stages if not stages.issuperset(self.readers(x))]
            largest = min(results, key=self.priority, default=None)
            if largest is None or len(stages) > MOST_STAGES:
                break
            if stored_bytes(self.program, largest) < least:
                # Blocks that share out a chain's columns cannot store its row sums, so it needs its epilogue.
                if sum(is_any_matmul(self.program, self.program.operations[x]) for x in stages) > 1:
                    yield self.closure([*stages, *self.readers(largest)])
                break
            stages = self.closure([*stages, *self.readers(largest)])

    def keep_on_chip(self, name: str) -> bool:
        """Try to merge a tensor's kernel with its readers'. Returns whether anything has changed."""
        if not (outside := [x for x in self.readers(name) if x not in self.kernel_of[name]]):
            return False
        for n, stages in enumerate(self.attempts(name, outside)):
            if not isinstance(gain := self.gain(stages), str):
                self.merge(stages)
                return True
            if n == 0:
                self.reasons[name] = gain
        return False

    def share_reads(self, name: str) -> bool:
        """Try to merge two of the kernels that write or read a tensor. Returns whether anything has changed."""
        users, merged = [x for x in (name, *self.readers(name)) if x in self.kernel_of], False
        for n, user in enumerate(users):
            for other in users[max(n - _SIBLINGS, 0) : n]:
                both = self.kernel_of[user] | self.kernel_of[other]
                is_new = user not in self.kernel_of[other]
                if is_new and self.closure(both) == both and not isinstance(self.gain(both), str):
                    self.merge(both)
                    merged = True
        return merged

    def groups(self) -> tuple[Group, ...]:
        """An elementwise kernel that only makes another's operands goes with it, where the tuner may fuse the two."""
        kernels = self.kernels()
        members = {x: set(x) for x in kernels}
        for kernel in sorted(kernels, key=lambda x: -max(map(self.program.positions.__getitem__, x))):
            outside = {x for name in kernel for x in self.readers(name)} - kernel
            users = [x for x in members if not outside.isdisjoint(members[x].union(*map(self.context.__getitem__, x)))]
            is_context = kernel <= self.frozen or outside <= self.frozen
            is_private = all(x in self.kernel_of for x in outside) and not any(map(self.program.is_output, kernel))
            if not (is_private and users and all(kernels[x].has_matmul for x in users)):
                continue
            if len(users) == 1 and (is_context or not any(self.program.operations[x].combiner for x in kernel)):
                members[users[0]] |= members.pop(kernel)
            elif is_context and all(any(kernel <= set(self.context[x]) for x in user) for user in users):
                del members[kernel]
        groups = []
        for kernel, stages in members.items():
            context = {x for name in kernel for x in self.context[name] if kernels[kernel].has_matmul} - stages
            operands = frozenset(stages - kernel - self.frozen)
            groups.append(Group(self.in_order(stages), self.in_order(context), kernels[kernel], operands))
        return tuple(sorted(groups, key=lambda x: (not x.recomputed, self.program.positions[x.stages[-1]])))

    def in_order(self, names: Iterable[str]) -> tuple[str, ...]:
        return tuple(sorted(names, key=self.program.positions.__getitem__))
