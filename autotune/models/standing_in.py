"""A stand-in for `torch.nn.functional.scaled_dot_product_attention`, which is in its place only while it is wanted."""

import threading
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch.nn import functional

from tilesched.autotune.models.layers import SDPA, AttentionCall

Serve = Callable[[AttentionCall], Any]
"""Gives None for a call that it leaves to PyTorch."""


class _Thread(threading.local):
    serve: Serve | None = None


class _Claim:
    """Counts the threads that are inside. The stand-in is in place while it is wanted and not barred."""

    count = 0

    def __enter__(self) -> None:
        self._add(1)

    def __exit__(self, *_: object) -> None:
        self._add(-1)

    def _add(self, change: int) -> None:
        with _LOCK:
            self.count += change
            if is_available():
                functional.scaled_dot_product_attention = _stand_in if _WANTED.count and not _BARRED.count else SDPA


_THREAD, _LOCK, _WANTED, _BARRED = _Thread(), threading.Lock(), _Claim(), _Claim()


def is_available() -> bool:
    """False if another library has put its own function there."""
    return functional.scaled_dot_product_attention in (SDPA, _stand_in)


def with_stand_in(serve: Serve, run: Callable[[], Any]) -> Any:
    """Offer `serve` this thread's calls of the attribute during `run`."""
    _list_overridable()
    outer, _THREAD.serve = _THREAD.serve, serve
    try:
        with _WANTED:
            return run()
    finally:
        _THREAD.serve = outer


def offer(serve: Serve | None, args: Any, kwargs: Any) -> Any:
    """The result of a call, from `serve` or else from PyTorch."""
    try:
        call = AttentionCall(*args, **kwargs)
    except TypeError:  # PyTorch knows the argument, or has the better message
        return SDPA(*args, **kwargs)
    if serve is not None and (result := serve(call)) is not None:
        return result
    if not torch.compiler.is_compiling() and torch.overrides.has_torch_function(call):
        with _BARRED:  # a handler may know the function by comparing it with the attribute, as CausalBias does
            return SDPA(*args, **kwargs)
    return SDPA(*args, **kwargs)


def _stand_in(*args: Any, **kwargs: Any) -> Any:
    return offer(_THREAD.serve, args, kwargs)


@cache
def _list_overridable() -> None:
    """PyTorch makes this list once, and `torch.compile` shows a mode only what is on it. So it must come first."""
    torch.overrides.get_overridable_functions()
