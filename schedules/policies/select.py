"""Give a kernel to the policy of the instruction that its matmuls use."""

from itertools import product

from tilesched.errors import ScheduleError
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.planner.combine import split_reduction
from tilesched.schedules.planner.emit import launch, with_accumulators
from tilesched.schedules.planner.kernel import Kernel
from tilesched.schedules.planner.stores import offer
from tilesched.schedules.policies import merge, sm80, sm90, sm100, sparse, stencil, threads

_POLICIES = {"mma.sync": sm80, "wgmma": sm90, "tcgen05": sm100}
_ELEMENTWISE = ("spcompress", "spdecompress")


def schedule_kernel(s: Schedule, kernel: Kernel) -> None:
    """Schedule a kernel's stages, unless its reductions are split across blocks. Then all is left to plan again."""
    if stencil.split_sum(s, kernel, kernel.stencil) if kernel.stencil else split_reduction(s, kernel):
        return
    before = set(s.program.operations) - set(kernel.labels)
    _schedule_by_policy(s, kernel)
    for name, instruction in product([x for x in s.program.operations if x not in before], _ELEMENTWISE):
        if s.program.operations[name].instruction is None:
            offer(s, [name], instruction)


def _schedule_by_policy(s: Schedule, kernel: Kernel) -> None:
    if not kernel.matmuls and kernel.is_ragged:
        launch(s, merge.schedule(s, kernel))
        return
    if not kernel.matmuls:
        launch(s, stencil.schedule(s, kernel, kernel.stencil) if kernel.stencil else threads.schedule(s, kernel))
        return
    kernel = with_accumulators(s, kernel)
    first = kernel.mmas[0]
    kind = first.instruction.kind
    assert kind
    if (kind.sparse or kind.lookup) and (len(kernel.matmuls) > 1 or kernel.reductions or kernel.blocks):
        raise ScheduleError("a sparse matmul, or one with a codebook, takes only an elementwise epilogue.")
    if kind.sparse and not first.instruction.commits:
        launch(s, sparse.schedule(s, kernel))
        return
    # A sum over several axes cannot be promoted in runs, so it takes the instruction that loses no bits.
    loses_bits = kind.longest_sum and len(kernel.reduced(first.name)) > 1
    policy = _POLICIES["mma.sync" if loses_bits else first.instruction.feature]
    if kernel.crossed and policy is not sm90:
        raise ScheduleError(f"{kernel.crossed[0].name} would sum across the blocks of a chain, which needs wgmma.")
    launch(s, (policy.chain if kernel.chained else policy.mainloop)(s, kernel))
