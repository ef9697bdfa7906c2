"""What a run compares. The parent process imports this, so it imports no PyTorch."""

import os
from dataclasses import dataclass
from pathlib import Path

EAGER = "eager"
PEERS = (EAGER, "inductor", "max-autotune", "aot-eager")
"""`aot-eager` traces a model but generates no code, which tests the harness cheaply."""
OURS = ("ours", "tuned")
BACKGROUND = ("max-autotune",)
"""Their cold compiles take minutes, so all run at once, at the lowest priority."""
PROFILED = ("inductor", "max-autotune", "ours")
GIB = {"bert": 2, "vit": 2, "resnet": 3, "prefill": 5, "decode": 4, "train": 14}
"""The GPU memory to allow for a side of each model, estimated from its tensors' sizes."""


@dataclass(frozen=True)
class Settings:
    device: str
    tiny: bool
    trials: int
    log: Path | None
    target: str | None


def use_caches(folder: Path) -> int:
    """Keep every compiler's cache under `folder`, and return this process's id. Call it before importing PyTorch."""
    for name in ("TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "TILESCHED_CACHE_DIR", "CUDA_CACHE_PATH"):
        os.environ[name] = str(folder / name.partition("_")[0].lower())
    return os.getpid()
