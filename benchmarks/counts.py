"""The work in a workload: operations on the tensor cores, and bytes to and from memory."""

import math
from typing import Any

import numpy as np

from benchmarks.data import document_ids, positions
from tilesched.autotune.workloads import Workload
from tilesched.ir.dtypes import byte_count
from tilesched.ir.signature import Signature

MEMORY_BOUND = ("gated_activation", "rms_norm", "softmax")


def _unmasked_pairs(p: dict[str, Any]) -> int:
    """Of a query and a key, in one head over the whole batch. Each query keeps the keys `first` to `last`."""
    queries, keys, shift = positions(p)
    at, reach = np.tile(np.arange(queries) + shift, (p["batch"], 1)), p.get("window") or queries + keys
    first, last = np.maximum(at - reach + 1, 0), np.minimum(at if p.get("causal") else at + reach - 1, keys - 1)
    if p.get("documents"):
        ids = document_ids(p)
        first = np.maximum(first, [np.searchsorted(row, row, "left") for row in ids])
        last = np.minimum(last, [np.searchsorted(row, row, "right") - 1 for row in ids])
    return int(np.maximum(last - first + 1, 0).sum())


def operations_of(workload: Workload) -> float:
    """Those of the products, by the usual count. It leaves out masked pairs, but not the zeros of a sparse matrix."""
    p = workload.parameters
    if workload.operator in MEMORY_BOUND:
        return 0.0
    if workload.operator == "attention":
        return float(2 * p["heads"] * _unmasked_pairs(p) * (p["dim"] + (p.get("value_dim") or p["dim"])))
    products = 2 if workload.operator == "gated_gemm" else p.get("batch", 1)
    return float(2 * products * p["m"] * p["n"] * p["k"])


def bytes_of(signature: Signature) -> int:
    """Each input read once, and each output written once."""
    return sum(byte_count(math.prod(t.shape_at({})), t.dtype) for t in (*signature.inputs, *signature.outputs))
