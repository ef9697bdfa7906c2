"""Which target a call means."""

import warnings

from tilesched.arch.target import DEFAULT, Target, find_target, target_of
from tilesched.errors import TileschedWarning
from tilesched.runtime.driver import current_device, has_gpu


def resolve_target(target: str | Target | None) -> Target:
    """None means the current GPU's."""
    if target is not None:
        return find_target(target)
    if has_gpu():
        return target_of(current_device().capability, current_device().name)
    warnings.warn(f"No GPU was found, so the target is {DEFAULT}.", TileschedWarning, stacklevel=3)
    return DEFAULT
