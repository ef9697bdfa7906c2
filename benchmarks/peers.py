"""What each workload is timed against, through PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from benchmarks import attention_peers, product_peers
from benchmarks.counts import MEMORY_BOUND, bytes_of
from benchmarks.race import Peer
from tilesched import TileschedError
from tilesched.autotune.workloads import Workload


def _copy(workload: Workload) -> dict[str, Peer]:
    """It reads and writes as many bytes in all as the workload, so the ratio is a share of the copy bandwidth."""
    words = bytes_of(workload.declare().signature) // 2 // 4

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        return [torch.randn(words, device=inputs[0].device) for _ in ("source", "destination")]

    ways = {
        "copy (memcpy)": lambda pair, out: pair[1].copy_(pair[0]),
        "copy (kernel)": lambda pair, out: torch.mul(pair[0], 1, out=pair[1]),
    }
    return {name: Peer(way, prepare, expected=lambda pair: pair[0]) for name, way in ways.items()}


_MAKERS: dict[str, Callable[[Workload], dict[str, Peer]]] = {
    "attention": attention_peers.attention,
    "gated_gemm": product_peers.gated_gemm,
    "gemm": product_peers.gemm,
    "grouped_gemm": product_peers.grouped_gemm,
    "int4_gemm": product_peers.int4_gemm,
    "sparse_gemm": product_peers.sparse_gemm,
    **dict.fromkeys(MEMORY_BOUND, _copy),
}


def peers_of(workload: Workload) -> dict[str, Peer]:
    if workload.operator not in _MAKERS:
        raise TileschedError(f"the benchmark has no peer for {workload.operator}.")
    return _MAKERS[workload.operator](workload)
