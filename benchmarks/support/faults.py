"""Faults in a kernel, after which every later call in this process fails."""

import tilesched as ts
from tilesched.runtime import driver


class PeerFault(ts.TileschedError):
    """The GPU's context was lost in a peer's first calls."""

    def __init__(self, peer: str, reason: str) -> None:
        super().__init__(f"{peer} lost the GPU's context: {reason}")
        self.peer = peer


def has_crashed() -> bool:
    try:
        driver.synchronize(driver.current_device().ordinal)
    except ts.DeviceError:
        return True
    return False
