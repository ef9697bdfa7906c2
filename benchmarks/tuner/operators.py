"""The operators of `workloads.csv` that the library has no name for."""

from typing import Any

import tilesched as ts
from tilesched.schedules import OPERATORS


def backward(of: str, wrt: str | None = None, **options: Any) -> ts.Operator:
    """The backward pass of the library's operator `of`, for one input or for all."""
    declare: Any = OPERATORS[of]
    return ts.vjp(declare(**options), [wrt] if wrt else None)[1]


def graph(of: str, **sizes: int) -> ts.Operator:
    """One of the named graphs of `benchmarks.graphs`, at other sizes."""
    from benchmarks.graphs.named import named_graph  # it needs PyTorch

    return named_graph(of, False, **sizes).operator
