"""The table from ATen calls to tensor expressions. An entry takes its call's arguments in the order of the schema."""

from tilesched.autotune.backend.aten import (  # noqa: F401
    attention,
    convolution,
    creation,
    flex,
    grouped,
    indexing,
    matmul,
    norms,
    pointwise,
    pooling,
    reductions,
    scaled,
    views,
)
from tilesched.autotune.backend.aten.table import TABLE

__all__ = ["TABLE"]
