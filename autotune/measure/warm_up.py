"""Pay a process's one-time costs of compiling before its first operator arrives."""

import importlib
import sys

from tilesched.codegen import nvrtc
from tilesched.codegen.collection import rare_collections


def warm_up(target: str | None = None) -> None:
    """Load TVM and NVRTC and, with a `target`, the search and its cost model.

    Call it first in a worker process, and never in a user's: TVM then takes PyTorch not to be installed.
    """
    with rare_collections():
        _import_tvm_without_torch()
        nvrtc.version()
        if target:
            from tilesched.autotune.cost_model.boosted import prior_of
            from tilesched.schedule.targets import resolve_target

            importlib.import_module("tilesched.autotune.api.compile")
            prior_of(resolve_target(target))


def _import_tvm_without_torch() -> None:
    """TVM imports PyTorch if it can, only to exchange tensors with it. That doubles the time of its own import."""
    if is_hidden := "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        importlib.import_module("tilesched.codegen.tirx")
    finally:
        if is_hidden:
            del sys.modules["torch"]
