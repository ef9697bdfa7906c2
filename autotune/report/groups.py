"""The records of tuning logs by workload, target and device, under the names that the logs give them."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from tilesched.autotune.files import PathLike
from tilesched.autotune.log import Record, Use, current, ranked, read_all
from tilesched.autotune.report.page import text
from tilesched.errors import LogError

_NAMES_SHOWN = 4
_MOST_ALIKE = 500  # records of one moment that are compared in the search for copies


@dataclass(frozen=True)
class Group:
    """The records of one workload, target and device, in log order."""

    number: int
    records: list[Record]
    has_twin: bool
    """Whether another workload has the same signature, as attention has with and without a mask."""
    uses: list[Use]
    """Those of the last list that named the workload."""

    @property
    def first(self) -> Record:
        return self.records[0]

    @cached_property
    def ranking(self) -> list[Record]:
        return ranked(self.records)

    @cached_property
    def trials(self) -> list[Record]:
        return [record for record in self.records if record.device and not record.final]

    @cached_property
    def failures(self) -> list[Record]:
        return [record for record in self.records if record.status != "ok"]

    @property
    def first_choice(self) -> Record | None:
        """The first trial of the cost model's first choice."""
        return min(
            (r for r in self.records if r.first_choice and r.device),
            key=lambda r: (bool(r.final), r.time),
            default=None,
        )

    @property
    def workload(self) -> str:
        return self.first.operator.workload_key

    @property
    def is_composed(self) -> bool:
        """Whether its schedule consists of those of other workloads, its kernels."""
        return any(primitive == "begin_kernel" for primitive, _, _ in self.first.trace)

    @property
    def name(self) -> str:
        return f"{self.number}. {joined_names(self.uses) or text(self.first.operator.name, 80)}"

    def link(self, name: str, sections: int) -> str:
        """The markup `name`, which leads to the group's section if that is among the first `sections`."""
        return f'<a href="#w{self.number}"><b>{name}</b></a>' if self.number <= sections else f"<b>{name}</b>"

    @property
    def signature(self) -> str:
        operator = self.first.operator
        tensors = text(repr(operator).removeprefix(operator.name), 400)
        tensors = re.sub(r"(?<=:) | (?=[^][]*\])|(?<=&gt;) ", "\u00a0", tensors)  # lines break between tensors only
        return tensors.replace("-&gt;", "→") + (f", structure {operator.key[:6]}" if self.has_twin else "")


def joined_names(uses: Iterable[Use]) -> str:
    """The markup for the names of one workload."""
    names = list(dict.fromkeys(use.name for use in uses))
    more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(text(name, 160) for name in names[:_NAMES_SHOWN]) + more


def read_groups(paths: Sequence[PathLike]) -> tuple[list[Group], list[Use]]:
    """The groups, and the current uses."""
    uses: list[Use] = []
    groups: dict[tuple[str, str, str | None], list[Record]] = {}
    earlier: dict[tuple[object, ...], list[tuple[int, Record]]] = {}
    for index, path in enumerate(paths):
        items = read_all(path)
        uses += (item for item in items if isinstance(item, Use))
        if not (records := [item for item in items if isinstance(item, Record)]):
            raise LogError(f"The tuning log {path} has no records. Tune something first, or leave it out.")
        for record in map(_with_sound_times, records):
            key = record.operator.workload_key, record.target, record.device or None
            # A log of winners repeats records of the log that it came from.
            alike = earlier.setdefault((key, record.time, record.status, record.seconds), [])
            if not any(source < index and other.trace == record.trace for source, other in alike[:_MOST_ALIKE]):
                alike.append((index, record))
                groups.setdefault(key, []).append(record)
    signatures = {key: repr(records[0].operator) for (key, _, _), records in groups.items()}
    twins, named = Counter(signatures.values()), dict[str, list[Use]]()
    for use in uses:
        named.setdefault(use.operator.workload_key, []).append(use)
    found = [
        Group(n, records, twins[signatures[key]] > 1, current(named.get(key, ())))
        for n, ((key, _, _), records) in enumerate(groups.items(), 1)
    ]
    return found, current(uses)


def _with_sound_times(record: Record) -> Record:
    """`seconds` only where a device measured a working kernel, and both times None or fit for a logarithmic axis."""

    def sound(value: object) -> float | None:
        return min(max(value, 1e-12), 1e12) if isinstance(value, int | float) and value > 0 else None

    seconds = sound(record.seconds) if record.device and record.status == "ok" else None
    return replace(record, seconds=seconds, predicted_seconds=sound(record.predicted_seconds))
