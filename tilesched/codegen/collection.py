"""Keep Python's cycle collector out of the compiler's way."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ALLOCATIONS = 200_000  # between two collections of the youngest generation


@contextmanager
def rare_collections() -> Iterator[None]:
    """Building IR makes few cycles but many objects, and each full collection walks all of TVM's and PyTorch's too."""
    young, *older = gc.get_threshold()
    if is_raised := 0 < young < _ALLOCATIONS:  # or else collection is off, or another caller will restore it
        gc.set_threshold(_ALLOCATIONS, *older)
    try:
        yield
    finally:
        if is_raised:
            gc.set_threshold(young, *older)
