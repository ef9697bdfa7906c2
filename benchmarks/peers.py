"""What each workload is timed against, through PyTorch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch

from tilesched import TileschedError
from tilesched.autotune.workloads import Workload

Peer = Callable[[Sequence[Any], Any], Any]
"""Takes the operator's inputs and an output that it may fill, and returns the result."""


def _gemm(workload: Workload) -> dict[str, Peer]:
    """Both of PyTorch's routes into the vendor's library; the faster one counts."""
    if workload.parameters.get("epilogue"):
        raise TileschedError("the benchmark has no peer for a GEMM with an epilogue.")
    layout = workload.parameters.get("layout", "nt")

    def through(library: str) -> Peer:
        def multiply(inputs: Sequence[Any], out: Any) -> Any:
            torch.backends.cuda.preferred_blas_library(library)
            a, b = (x.mT if letter == "t" else x for x, letter in zip(inputs, layout, strict=True))
            return torch.matmul(a, b, out=out)

        return multiply

    return {"cuBLAS": through("cublas"), "cuBLASLt": through("cublaslt")}


def peers_of(workload: Workload) -> dict[str, Peer]:
    makers = {"gemm": _gemm}
    if workload.operator not in makers:
        raise TileschedError(f"the benchmark has no peer for {workload.operator}.")
    return makers[workload.operator](workload)


def operations_of(workload: Workload) -> float:
    """Floating-point operations, by the usual count."""
    p = workload.parameters
    return float(2 * p.get("batch", 1) * p["m"] * p["n"] * p["k"])
