"""One trial, and the line of JSON that holds it. `docs/formats.md` has the format."""

from dataclasses import dataclass, field, fields
from datetime import UTC, datetime
from functools import cache
from typing import Any

import tilesched
from tilesched.autotune.log.declarations import declaration_of, line_of
from tilesched.codegen import nvrtc
from tilesched.frontend.operator import Operator
from tilesched.runtime import driver

LARGEST = 1e300
"""The bound on numbers in a log. Unlike infinity, it also excludes integers that no float can hold."""

_DEEPEST_TRACE = 32  # rules nest five deep; replaying recurses
_TEXT = ("target", "status", "time")
_OPTIONAL_TEXT = ("device", "error", "final")


@cache
def versions() -> dict[str, str]:
    found = {"tilesched": tilesched.__version__, "nvrtc": nvrtc.version()}
    return found | ({"driver": driver.version()} if driver.has_gpu() else {})


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds")


@dataclass(frozen=True)
class Record:
    operator: Operator
    target: str
    trace: list[Any]
    status: str
    device: str | None = None
    """The GPU that ran the trial; None for a prediction."""
    seconds: float | None = None
    predicted_seconds: float | None = None
    error: str | None = None
    final: str | None = None
    """For a finalist, the timestamp of the round in which the finalists were timed against each other."""
    time: str = field(default_factory=now)
    versions: dict[str, str] = field(default_factory=lambda: versions())
    profiles: list[dict[str, float]] | None = None
    """The cost model's features for each launch."""
    first_choice: bool = False
    """Whether the cost model ranked this schedule first, before the workload had any trial."""

    @property
    def origin(self) -> str:
        return "measured" if self.device else "predicted"

    @property
    def evidence(self) -> str | None:
        return None if self.status == "invalid" else "executed" if self.device else "assembled"

    @property
    def choices(self) -> dict[str, Any]:
        return _choices(self.trace)

    def to_line(self) -> str:
        """The record as a line of JSON, which refers to its operator by digest."""
        data: dict[str, Any] = {"workload": repr(self.operator), "origin": self.origin, "evidence": self.evidence}
        data |= {name: getattr(self, name) for name in _SCALAR_FIELDS} | {"trace": self.trace}
        if self.profiles is not None:
            data["profiles"] = self.profiles
        if self.first_choice:
            data["first_choice"] = True
        return line_of(data, declaration_of(self.operator).digest)


_OTHER_FIELDS = ("operator", "trace", "profiles", "first_choice")
_SCALAR_FIELDS = tuple(entry.name for entry in fields(Record) if entry.name not in _OTHER_FIELDS)


def record_fields(data: dict[str, Any]) -> dict[str, Any]:
    """The validated fields of a record's JSON, except for its operator."""
    if not _is_trace(trace := data["trace"]):
        raise ValueError("the trace is malformed")
    _choices(trace)  # raises on a choice without a name or a value
    optional = {"profiles": _profiles(data.get("profiles")), "first_choice": data.get("first_choice") is True}
    return scalar_fields(data) | {"trace": trace} | optional


def scalar_fields(data: dict[str, Any]) -> dict[str, Any]:
    """Those of `record_fields` that every record has, except for its trace."""
    found = {name: data[name] for name in _SCALAR_FIELDS}
    seconds, is_measured = found["seconds"], found["status"] == "ok" and found["device"]
    if not (
        isinstance(data["trace"], list)
        and all(isinstance(found[name], str) for name in _TEXT)
        and all(found[name] is None or isinstance(found[name], str) for name in _OPTIONAL_TEXT)
        and all(type(found[name]) in (int, float, type(None)) for name in ("seconds", "predicted_seconds"))
        and isinstance(found["versions"], dict)
        and all(isinstance(version, str) for version in found["versions"].values())
        and (not is_measured if seconds is None else 0 < seconds < LARGEST)
    ):
        raise ValueError("a field has the wrong type or value")
    for name in ("seconds", "predicted_seconds"):  # a failed estimate does not spoil a measurement
        found[name] = float(found[name]) if _is_number(found[name]) else None
    return found


def _choices(trace: list[Any]) -> dict[str, Any]:
    return {arguments[0]: _frozen(arguments[1][0]) for primitive, arguments, _ in trace if primitive == "choose"}


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < LARGEST


def _is_trace(trace: Any) -> bool:
    if not isinstance(trace, list) or any([*map(type, step)] != [str, list, dict] for step in trace):
        return False
    level = trace
    for _ in range(_DEEPEST_TRACE):
        items = (item for nest in level for item in (nest.values() if type(nest) is dict else nest))
        if not (level := [item for item in items if type(item) in (list, dict)]):
            return True
    return False


def _profiles(value: Any) -> list[dict[str, float]] | None:
    sound = isinstance(value, list) and all(
        isinstance(counts, dict) and all(map(_is_number, counts.values())) for counts in value
    )
    return value if sound else None


def _frozen(value: Any) -> Any:
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
