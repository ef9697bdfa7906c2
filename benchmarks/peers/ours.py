"""Our own kernels as peers: of fp8 attention in bfloat16, and of uneven sequences at equal lengths."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache
from typing import Any

from numpy.typing import NDArray

from benchmarks.peers import decode
from benchmarks.peers.formulas import Formula, attend_batch, heads_first
from benchmarks.race import Peer, new_arguments
from benchmarks.support.counts import traffic_of
from benchmarks.support.data import cache_indices, fixed_inputs
from tilesched.autotune.workloads import Workload

Build = Callable[[Workload], Callable[..., Any]]


def _peer(workload: Workload, build: Build, fixed: Mapping[str, NDArray[Any]], formula: Formula) -> Peer:
    """The kernel of `workload`, on inputs of its own."""
    kernel, signature = cache(lambda: build(workload)), workload.declare().signature  # the race reports a failed build

    def prepare(inputs: Sequence[Any]) -> Sequence[Any]:
        return new_arguments(signature, fixed, inputs[0].device)[0]

    return Peer(lambda inputs, out: kernel()(*inputs, out=out), prepare, expected=formula)


def in_bfloat16(workload: Workload, build: Build) -> dict[str, Peer]:
    p = {name: x for name, x in workload.parameters.items() if name not in ("dtype", "scales", "fast_accum")}
    wide = replace(workload, parameters=p)
    return {"ours in bfloat16": _peer(wide, build, {}, lambda qkv: attend_batch(p, [heads_first(p, x) for x in qkv]))}


def at_equal_lengths(workload: Workload, build: Build) -> dict[str, Peer]:
    """Every sequence at the mean length: in the same kernel, and in one whose cache has room for no more."""
    p = workload.parameters
    even = replace(workload, suite="", parameters=p | {"length": int(fixed_inputs(workload)["lengths"].mean())})
    fixed, formula = fixed_inputs(even), decode.formula(workload)
    roomy = fixed_inputs(workload) | cache_indices(p, fixed["lengths"])
    peers = {
        "ours at equal lengths": _peer(workload, build, roomy, formula),
        "ours at equal lengths, in a full cache": _peer(even, build, fixed, formula),
    }
    return {name: replace(peer, share=traffic_of(workload) / traffic_of(even)) for name, peer in peers.items()}
