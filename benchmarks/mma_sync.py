"""Tune kernels for `sm_80`, and time them on the current GPU against cuBLAS and PyTorch's FlashAttention-2."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import tilesched as ts
from benchmarks.export import HERE
from benchmarks.race import Peer, race
from benchmarks.support.counts import operations_of
from tilesched.autotune.workloads import Workload, read_workloads

NAMES, TRIALS = ("square-4k", "d128-4k", "d64-4k-causal"), 24


def _flash_attention(causal: bool, inputs: Sequence[Any], out: Any) -> Any:
    with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
        return torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=causal)


def peer_of(workload: Workload) -> tuple[str, Peer]:
    if workload.operator == "gemm":
        return "cuBLAS", Peer(lambda inputs, out: torch.mm(inputs[0], inputs[1].T, out=out))
    return "FlashAttention-2", Peer(partial(_flash_attention, bool(workload.parameters.get("causal"))))


if __name__ == "__main__":
    print("| Workload | Ours, TFLOP/s | Peer, TFLOP/s | Peer |")
    for workload in (x for x in read_workloads(HERE / "workloads.csv") if x.name in NAMES):
        name, peer = peer_of(workload)
        times = race(ts.build(ts.tune(workload.declare(), "sm_80", TRIALS, None).schedule), {name: peer})
        ours, theirs = (operations_of(workload) / seconds / 1e12 for seconds in (times.ours, times.peers[name]))
        print(f"| {workload.name} | {ours:.0f} | {theirs:.0f} | {name} |", flush=True)
