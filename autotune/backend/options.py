"""What `mode` and `options` of `torch.compile` mean to this backend."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any

from tilesched.errors import ArgumentError
from tilesched.ir.text import listing

_MODES: dict[str | None, dict[str, Any]] = {None: {}, "default": {}, "reduce-overhead": {"cuda_graphs": True}}


@dataclass(frozen=True)
class Options:
    log: Any = None
    trials: int = 0
    seconds: float | None = None
    target: Any = None
    interpret: bool = False
    cuda_graphs: bool = False
    export: Any = None
    bundle: Any = None

    @classmethod
    def of(cls, mode: str | None, given: Mapping[str, Any] | None) -> "Options":
        if mode not in _MODES:
            raise ArgumentError(
                f"The tilesched backend has the modes 'default' and 'reduce-overhead', and not {mode!r}. "
                "To tune, give options={'trials': 32, 'log': 'model.jsonl', 'cuda_graphs': True}."
            )
        known = [x.name for x in fields(cls)]
        for name in sorted(map(str, (given or {}).keys() - known)):
            raise ArgumentError(f"The tilesched backend has no option {name!r}. It has {listing(known)}.")
        return cls(**_MODES[mode], **given or {})

    def __post_init__(self) -> None:
        if type(self.trials) is not int or self.trials < 0:
            raise ArgumentError(f"The option trials must be a whole number from 0, not {self.trials!r}.")
        for name in ("interpret", "cuda_graphs"):
            if getattr(self, name) not in (True, False):
                raise ArgumentError(f"The option {name} must be True or False, not {getattr(self, name)!r}.")
        for name in ("log", "export", "bundle"):
            if not isinstance(getattr(self, name), str | os.PathLike | None):
                raise ArgumentError(f"The option {name} must be a path, not {getattr(self, name)!r:.80}.")
        if self.trials and self.log is None:
            raise ArgumentError("The option trials needs the option log, which keeps what they measure.")
        if self.bundle is not None and (self.trials or self.log is not None or self.export is not None):
            raise ArgumentError("With the option bundle nothing is built, so leave out log, trials and export.")
