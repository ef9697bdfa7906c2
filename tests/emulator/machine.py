"""The warps of one cluster, and the order in which they run."""

from collections import defaultdict

from tests.emulator.memory import Fault, Region, require
from tests.emulator.scalars import ALL, DEPENDENTS, LANES
from tests.emulator.tmem import TensorMemory
from tilesched.ir.lowered.thread import BLOCK, BLOCKS, ELECTED, SHARED, THREAD

RANK_SHIFT = 24  # a shared address names its block in the bits from here up
_RESERVED = 1024  # the system's own shared memory comes first


class Block:
    def __init__(self, rank, shared_bytes, warps, capability):
        self.rank, self.running, self.saw_failure = rank, warps, False
        self.shared = Region("shared memory", (rank << RANK_SHIFT) + _RESERVED, shared_bytes)
        self.mbarriers, self.barriers, self.tmem = {}, {}, TensorMemory(capability)


class Warp:
    def __init__(self, cluster, block, number, values):
        self.cluster, self.block, self.number = cluster, block, number
        self.values = values | {THREAD: LANES + 32 * number, SHARED: block.shared.base, ELECTED: LANES == 0}
        self.values[DEPENDENTS] = defaultdict(list)
        self.uncommitted, self.groups = defaultdict(list), defaultdict(list)
        self.cluster_phase, self.collected, self.polls = None, {}, defaultdict(int)

    def commit(self, queue):
        self.groups[queue].append(self.uncommitted.pop(queue, []))

    def drain(self, queue, pending):
        while len(self.groups[queue]) > pending:
            for effect in self.groups[queue].pop(0):
                effect()

    def leave(self):
        self.block.running -= 1
        unfinished = [queue for queue in (*self.groups, *self.uncommitted) if any(self.groups[queue])]
        require(not unfinished and not self.uncommitted, f"{self} ends with asynchronous work in flight")
        require(self.block.running or not self.block.tmem.allocations, "a block ends without freeing its TMEM")

    def __str__(self):
        return f"warp {self.number} of block {self.values[BLOCK]}"


class Cluster:
    def __init__(self, program, capability, memory, parameters, number, clusters, cancel):
        self.cancel = cancel
        """Takes a cluster that has not started off the grid, and gives its number; or gives None."""
        self.capability, self.memory, self.barriers, self.cta_group = capability, memory, {}, None
        self.transfers = []
        """The TMA loads and commits in flight: a key, and a function that lands it. Those of one key land together."""
        warps = program.threads // 32
        self.blocks = [Block(rank, program.shared_bytes, warps, capability) for rank in range(program.cluster)]
        first, parameters = number * program.cluster, parameters | {BLOCKS: clusters * program.cluster}
        self.warps = [
            Warp(self, block, n, parameters | {BLOCK: first + block.rank})
            for block in self.blocks
            for n in range(warps)
        ]

    def block_of(self, address):
        rank = address >> RANK_SHIFT
        require(rank < len(self.blocks), f"the cluster has no block {rank}")
        require(self.blocks[rank].running, f"block {rank} of the cluster is reached after it has left")
        return self.blocks[rank]

    def run(self, body, random):
        """A warp runs until it yields a condition to wait for. Transfers land only when no warp can go on."""
        waiting = [(warp, body(warp, ALL), lambda: True, "") for warp in self.warps]
        while waiting:
            first = random.randrange(len(waiting))
            ready = next((n for n in range(first - len(waiting), first) if waiting[n][2]()), None)
            if ready is None:
                self._land(waiting)
                continue
            warp, steps, *_ = waiting.pop(ready)
            if wait := next(steps, None):
                waiting.append((warp, steps, *wait))
            else:
                warp.leave()
        require(not self.transfers, "the cluster ends while a TMA load or a tcgen05.commit is in flight")
        for warp in self.warps:  # they are in a cycle with the cluster, so their registers would wait for the GC
            warp.values.clear()

    def _land(self, waiting):
        if not self.transfers:
            raise Fault("deadlock: " + "; ".join(f"{warp} waits for {what}" for warp, _, _, what in waiting))
        key = self.transfers[0][0]
        for _, land in [transfer for transfer in self.transfers if transfer[0] is key]:
            land()
        self.transfers = [transfer for transfer in self.transfers if transfer[0] is not key]
