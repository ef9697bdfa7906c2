"""Pay a process's one-time costs of compiling before its first operator arrives.

This is for processes of our own, and never a user's: TVM afterwards takes PyTorch not to be installed.
"""

import importlib
import sys

from tilesched.codegen import nvrtc
from tilesched.codegen.cache import compiler_digest
from tilesched.codegen.collection import rare_collections


def warm_up(target: str | None = None) -> None:
    """Load TVM, NVRTC and the compiler and, with a `target`, the search and its cost model."""
    with rare_collections():
        import_tvm_without_torch()
        for module in ("codegen.tirx", "autotune.measure.build_pool", "schedules.ops.difference"):
            importlib.import_module(f"tilesched.{module}")
        nvrtc.version()
        compiler_digest()
        if target:
            from tilesched.autotune.cost_model.boosted import prior_of
            from tilesched.schedule.targets import resolve_target

            importlib.import_module("tilesched.autotune.api.compile")
            prior_of(resolve_target(target))


def import_tvm_without_torch() -> None:
    """TVM imports PyTorch if it can, only to exchange tensors with it. That doubles the time of its own import."""
    if is_hidden := "torch" not in sys.modules:
        sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        with rare_collections():
            importlib.import_module("tvm")
    finally:
        if is_hidden:
            del sys.modules["torch"]
