"""Schedule TVM tensor expressions into tensor-core kernels.

Names are imported on first use, so that running a kernel loads neither TVM nor XGBoost.
"""

import importlib
import importlib.util
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tilesched.errors import (
    ArgumentError,
    BundleError,
    CheckError,
    CompileError,
    DeclarationError,
    DeviceError,
    LogError,
    ScheduleError,
    TargetError,
    TileschedError,
    TileschedWarning,
    TuningError,
)

if TYPE_CHECKING:
    from tilesched.autodiff.vjp import vjp
    from tilesched.autotune.api.compile import compile
    from tilesched.autotune.api.tune import tune, tune_all
    from tilesched.autotune.validate.check import benchmark, check
    from tilesched.codegen.build import build
    from tilesched.codegen.simulate import simulate
    from tilesched.frontend.operator import Operator
    from tilesched.runtime.bundle import export, load
    from tilesched.runtime.c_export.export import export_c
    from tilesched.runtime.kernel import Kernel
    from tilesched.schedule.interpret import interpret
    from tilesched.schedule.schedule import Schedule

__version__ = "0.1.0"
__all__ = [
    "ArgumentError",
    "BundleError",
    "CheckError",
    "CompileError",
    "DeclarationError",
    "DeviceError",
    "Kernel",
    "LogError",
    "Operator",
    "Schedule",
    "ScheduleError",
    "TargetError",
    "TileschedError",
    "TileschedWarning",
    "TuningError",
    "benchmark",
    "build",
    "check",
    "compile",
    "export",
    "export_c",
    "interpret",
    "load",
    "simulate",
    "tune",
    "tune_all",
    "vjp",
]

_HOMES = {
    "Kernel": "runtime.kernel",
    "Operator": "frontend.operator",
    "Schedule": "schedule.schedule",
    "benchmark": "autotune.validate.check",
    "build": "codegen.build",
    "check": "autotune.validate.check",
    "compile": "autotune.api.compile",
    "export": "runtime.bundle",
    "export_c": "runtime.c_export.export",
    "interpret": "schedule.interpret",
    "load": "runtime.bundle",
    "main": "autotune.cli.main",
    "simulate": "codegen.simulate",
    "tune": "autotune.api.tune",
    "tune_all": "autotune.api.tune",
    "vjp": "autodiff.vjp",
}
_BESIDE = ("schedules", "autotune")


def __getattr__(name: str) -> Any:
    if name in (*_BESIDE, "torch"):
        return importlib.import_module(f"{__name__}.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return globals()[name]


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__, *_BESIDE})


class _CheckoutFinder:
    """In a checkout, `schedules/` and `autotune/` lie beside this package; installed, they are inside it."""

    @staticmethod
    def find_spec(name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        package, _, folder = name.partition(".")
        if package != __name__ or folder not in _BESIDE:
            return None
        return importlib.util.spec_from_file_location(name, Path(__file__).parent.parent / folder / "__init__.py")


if not (Path(__file__).parent / _BESIDE[0]).is_dir():
    sys.meta_path.insert(0, _CheckoutFinder)
