"""Tables of measured schedules, such as the one that ships with the cost model, as gzipped CSV files."""

import csv
import gzip
import io
import json
from collections.abc import Iterable
from dataclasses import astuple, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

from tilesched.autotune.cost_model.features import Profile
from tilesched.runtime.atomic import write_atomically

SHIPPED = Path(__file__).with_name("measurements.csv.gz")
_COUNTS = [entry.name for entry in fields(Profile)]
_HEADER = ["workload", "target", "device", "choices", "batch", "flawed", "seconds"]


@dataclass(frozen=True)
class Measurement:
    workload: str
    target: str
    device: str
    choices: str
    """The default rule's choices, as JSON. The profile can be recomputed from them."""
    seconds: float | None
    """None if the schedule did not work."""
    profile: Profile | None = None
    """The features of the slowest launch."""
    beside: float = 0
    """The estimated seconds of the other launches."""
    batch: int = 0
    """The number of the batch in which it was measured, among its kernel's."""
    flawed: bool = False
    """Whether it spills registers or has a ptxas warning, so that it is never an untuned choice."""

    @property
    def preferred(self) -> dict[str, Any]:
        return {name: tuple(x) if isinstance(x, list) else x for name, x in json.loads(self.choices).items()}


def read_table(path: Path) -> list[Measurement]:
    """Read a table of measurements. A row that lacks any feature column has no profile."""
    if not path.exists():
        return []
    with gzip.open(path, "rt", encoding="utf-8-sig", newline="") as stream:
        return [
            Measurement(
                row["workload"],
                row["target"],
                row["device"],
                row["choices"],
                float(row["seconds"]) if row["seconds"] else None,
                Profile(*(float(row[name]) for name in _COUNTS)) if all(map(row.get, _COUNTS)) else None,
                float(row.get("beside") or 0),
                int(row.get("batch") or 0),
                bool(row.get("flawed")),
            )
            for row in csv.DictReader(stream)
        ]


def write_table(path: Path, rows: Iterable[Measurement], with_profiles: bool) -> None:
    writer = csv.writer(text := io.StringIO(), lineterminator="\n")
    writer.writerow([*_HEADER, *_COUNTS, "beside"] if with_profiles else _HEADER)
    for row in rows:
        counts = [*astuple(row.profile), row.beside] if with_profiles and row.profile else []
        numbers = [row.seconds and f"{row.seconds:.5g}", *(f"{float(x):.6g}" for x in counts)]
        writer.writerow([row.workload, row.target, row.device, row.choices, row.batch, "1" * row.flawed, *numbers])
    write_atomically(path, gzip.compress(text.getvalue().encode(), mtime=0))


@cache
def shipped(target: str) -> list[Measurement]:
    return [row for row in read_table(SHIPPED) if row.target == target and row.seconds and row.profile]
