"""Peers: the reference implementations, called through PyTorch, that each workload is timed against."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import torch

import tilesched as ts
from benchmarks.export import bundle_name
from benchmarks.peers import attention as attention_peers
from benchmarks.peers import decode as decode_peers
from benchmarks.peers import flash, formulas, ours, quack
from benchmarks.peers import matmul as matmul_peers
from benchmarks.race import AGREEMENT, Peer
from benchmarks.support.counts import MEMORY_BOUND, is_memory_bound, is_unaligned, operations_of, traffic_of
from benchmarks.support.data import CACHED, has_4_bit_weights, is_scaled_attention, is_uneven
from tilesched.autotune.workloads import Workload
from tilesched.runtime.bundle import Bundle

_FP8_AGREEMENT = {"float8_e4m3fn": 0.05, "float8_e5m2": 0.1}
"""About twice the error in norm of rounding the softmax weights to the type, which the formula does not do."""
_UNPROMOTED = 0.03
"""Allowed besides for `fast_accum`: 256 steps of 32 keys, each of which may truncate the sum by 2^-13."""


def copy_peers(traffic: int) -> dict[str, Peer]:
    """A copy that reads and writes so many bytes in all, so that the ratio is a share of the copy bandwidth."""
    words = traffic // 2 // 4

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        return [torch.randn(words, device=inputs[0].device) for _ in ("source", "destination")]

    ways = {
        "copy (memcpy)": lambda pair, out: pair[1].copy_(pair[0]),
        "copy (kernel)": lambda pair, out: torch.mul(pair[0], 1, out=pair[1]),
    }
    return {name: Peer(way, prepare, expected=lambda pair: pair[0]) for name, way in ways.items()}


def _copy(workload: Workload) -> dict[str, Peer]:
    return copy_peers(traffic_of(workload))


def _latent(workload: Workload) -> dict[str, Peer]:
    """PyTorch has no MLA decode kernel, so its peer is a roofline: copy bandwidth or cuBLAS's dense rate."""
    return _copy(workload) if is_memory_bound(workload) else matmul_peers.at_dense_rate(operations_of(workload))


def _gemm(workload: Workload) -> dict[str, Peer]:
    p = workload.parameters
    is_plain = not p.get("epilogue") and p.get("dtype", "bfloat16") in ("bfloat16", "float16", "tf32")
    return matmul_peers.gemm(workload) | (matmul_peers.padded(workload) if is_plain and is_unaligned(workload) else {})


def _on_dequantized(workload: Workload) -> dict[str, Peer]:
    return matmul_peers.gemm(workload) if workload.operator == "gemm" else matmul_peers.int4_gemm(workload)


def _decode(workload: Workload) -> dict[str, Peer]:
    """No library here reads an 8-bit cache on Hopper."""
    if workload.parameters.get("cache_dtype"):
        return _copy(workload)
    return flash.decode(workload) | (_copy(workload) if is_uneven(workload) else decode_peers.decode(workload))


_MAKERS: dict[str, Callable[[Workload], dict[str, Peer]]] = {
    "attention": lambda workload: attention_peers.attention(workload) | flash.attention(workload),
    "decode": _decode,
    "gated_gemm": matmul_peers.gated_gemm,
    "gemm": _gemm,
    "grouped_gemm": matmul_peers.grouped_gemm,
    "mla_decode": _latent,
    "sparse_gemm": matmul_peers.sparse_gemm,
    "varlen_attention": lambda workload: flash.varlen_attention(workload) | attention_peers.varlen_attention(workload),
    **dict.fromkeys(MEMORY_BOUND, lambda workload: _copy(workload) | quack.rowwise(workload)),
}


def peers_of(
    workload: Workload,
    triton: bool = False,
    tune_quack: bool = False,
    build: ours.Build = lambda workload: ts.compile(workload.declare()),
) -> dict[str, Peer]:
    """`build` gives our kernel of another workload, where that is the peer."""
    if is_scaled_attention(workload):
        return ours.in_bfloat16(workload, build)
    if has_4_bit_weights(workload):
        return _on_dequantized(workload) | quack.four_bit_gemm(workload)
    if workload.operator not in _MAKERS:
        raise ts.TileschedError(f"the benchmark has no peer for {workload.operator}.")
    peers = _MAKERS[workload.operator](workload) | quack.matmul(workload, tune_quack)
    if is_uneven(workload):
        return ours.at_equal_lengths(workload, build) | {name: replace(x, second=True) for name, x in peers.items()}
    return peers | (matmul_peers.triton(workload) if triton else {})


def bundled_peer(workload: Workload, bundle: Bundle, second: bool) -> dict[str, Peer]:
    """The workload's kernel in a bundle from `benchmarks.export`, named for the bundle's file."""
    kernel = cache(lambda: bundle[bundle_name(workload)])  # looked up in the race, which reports a missing one
    return {Path(bundle.path).name: Peer(lambda inputs, out: kernel()(*inputs, out=out), second=second)}


def formula_of(workload: Workload) -> Callable[[Sequence[Any]], Any] | None:
    """A PyTorch reference for the result, for operators whose peers may compute something else."""
    if is_scaled_attention(workload):
        return formulas.scaled_attention(workload)
    if has_4_bit_weights(workload):
        dequantized = next(iter(_on_dequantized(workload).values())).prepare
        return lambda inputs: torch.nn.functional.linear(*(x.float() for x in dequantized(inputs)))
    if workload.operator == "varlen_attention":
        return formulas.varlen_attention(workload)
    return decode_peers.formula(workload) if workload.operator in CACHED else None


def tolerance_of(workload: Workload) -> float:
    """How far, in norm, the kernel's result may be from the formula's."""
    if not is_scaled_attention(workload):
        return AGREEMENT
    rounding = _FP8_AGREEMENT.get(workload.declare().signature.inputs[0].dtype, AGREEMENT)
    return rounding + (_UNPROMOTED if workload.parameters.get("fast_accum") else 0)
