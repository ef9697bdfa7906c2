"""Kernels inside PyTorch: for whole models (`docs/compile.md`), and as single operators (`docs/pytorch.md`)."""

import importlib
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tilesched.errors import ArgumentError
from tilesched.torch.operators import by_name, register

if TYPE_CHECKING:
    from tilesched.autotune.backend.entry import backend
    from tilesched.autotune.backend.explain import Explanation, explain
    from tilesched.autotune.models.find import Found, find
    from tilesched.autotune.models.parallel import TensorParallel
    from tilesched.autotune.models.swap import Swap, swap

__all__ = ["Explanation", "Found", "Swap", "TensorParallel", "backend", "custom_op", "explain", "find", "swap"]

_HOMES = {
    "Explanation": "backend.explain",
    "Found": "models.find",
    "Swap": "models.swap",
    "TensorParallel": "models.parallel",
    "backend": "backend.entry",
    "explain": "backend.explain",
    "find": "models.find",
    "swap": "models.swap",
}


def custom_op(kernel: Any, *, log: Any = None, interpret: bool = False) -> Callable[..., Any]:
    """A function that `torch.compile` can trace, called like a kernel but without `out=` and `stream=`.

    Of an `Operator`, it is differentiable. Each pass is then compiled on first use, from the tuning `log` if there is
    one, or with `interpret`, computed in NumPy.
    """
    if hasattr(kernel, "plan") and log is None and not interpret:
        return by_name(kernel.plan.name, kernel.plan.signature, register(kernel))
    if not hasattr(kernel, "workload_key"):
        raise ArgumentError(
            f"custom_op takes a Kernel, or an Operator with any log= and interpret=, not {type(kernel).__name__}."
        )
    from tilesched.autotune.models.training import differentiable

    return differentiable(kernel, log, interpret)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"tilesched.autotune.{_HOMES[name]}"), name)
