"""The models' results, as Markdown."""

import statistics
from collections.abc import Sequence

from benchmarks.models.measure import Row
from benchmarks.models.sides import PEERS

_HEAD = [
    "| Model | Side | Step, ms | Fastest peer over it | Cold, s | Cached, s | Errors over eager's: rms, largest |",
    "|---|---|--:|--:|--:|--:|---|",
]


def _ratios(row: Row) -> dict[str, float]:
    times = {name: side["seconds"] for name, side in row["sides"].items() if "seconds" in side}
    peers = [time for name, time in times.items() if name in PEERS]
    return {name: min(peers) / time for name, time in times.items()} if peers else {}


def _line(row: Row, name: str) -> str:
    def figure(value: float | None, form: str, scale: float = 1) -> str:
        return "" if value is None else format(value * scale, form)

    side = row["sides"][name]
    errors = {group: x for group, x in side.get("errors", {}).items() if "rms_ratio" in x}
    notes = [f"{group} {x['rms_ratio']:.2f}, {x['largest_ratio']:.2f}" for group, x in errors.items()]
    if failure := side["failure"] or (row["reference_failure"] and f"float32's {row['reference_failure']}"):
        notes.append(f"**failed** in {failure}")
    cached = f"{side['reused_seconds']:.1f} (reused)" if "reused_seconds" in side else ""
    cells = [row["name"], name, figure(side.get("seconds"), ".3f", 1e3), figure(_ratios(row).get(name), ".3f")]
    cells += [figure(side.get("cold_seconds"), ".1f"), cached or figure(side.get("cached_seconds"), ".1f")]
    return f"| {' | '.join(cells)} | {'; '.join(notes)} |"


def lines(row: Row) -> list[str]:
    return [_line(row, name) for name in row["sides"]]


def table(rows: Sequence[Row]) -> str:
    means = []
    for name in rows[0]["sides"]:
        if ratios := [_ratios(row)[name] for row in rows if name in _ratios(row)]:
            mean = statistics.geometric_mean(ratios)
            means.append(f"| Geometric mean of {len(ratios)} | {name} | | **{mean:.3f}** | | | |")
    return "\n".join([*_HEAD, *(line for row in rows for line in lines(row)), *means])
