"""Compile the models' sides with empty caches. Then compile them again, and time each while the others are idle."""

import argparse
import random
import shutil
import statistics
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.models.accuracy import Errors, summary
from benchmarks.models.process import Process, SideFailed
from benchmarks.models.sides import BACKGROUND, EAGER, PROFILED, Settings

Row = dict[str, Any]
_TIMING_DEADLINE = 60
_REFERENCE = "float32"


@dataclass
class _Entrant:
    model: str
    side: str
    caches: Path
    process: Process
    row: Row = field(default_factory=lambda: {"failure": None})
    errors: Errors | None = None

    @contextmanager
    def recording_failure(self) -> Iterator[None]:
        try:
            yield
        except SideFailed as failure:
            self.row["failure"] = str(failure)
            self.tell(f"failed in {failure}")

    def tell(self, news: str) -> None:
        print(f"{self.model}, {self.side}: {news}", file=sys.stderr, flush=True)


def _enter(model: str, side: str, options: argparse.Namespace) -> _Entrant:
    caches = options.caches / f"{model}{'.tiny' if options.tiny else ''}.{side}"
    return _Entrant(model, side, caches, Process(caches, options.deadline))


def _build(entrant: _Entrant, options: argparse.Namespace) -> None:
    settings = Settings(options.device, options.tiny, options.trials, options.log, options.target)
    dtype = _REFERENCE if entrant.side == _REFERENCE else "bfloat16"
    entrant.row["device"] = entrant.process.call("build", entrant.model, dtype, settings)


def _compile(entrant: _Entrant, figure: str) -> None:
    entrant.row[figure] = entrant.process.call("compile", entrant.side)
    entrant.tell(f"{figure} = {entrant.row[figure]:.1f}")


def _for_each(entrants: Sequence[_Entrant], step: Callable[[_Entrant], None], jobs: int | None = None) -> None:
    """Take a step with each entrant that has not failed, `jobs` at a time or else all at once."""

    def attempt(entrant: _Entrant) -> None:
        with entrant.recording_failure():
            step(entrant)

    pool = ThreadPoolExecutor(jobs or len(entrants) or 1)
    try:
        list(pool.map(attempt, [x for x in entrants if not x.row["failure"]]))
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def compile_cold(models: Sequence[str], options: argparse.Namespace) -> dict[tuple[str, str], Row]:
    """Fill the empty caches. Returns the start of a row for each model and side that had one."""

    def fill(entrant: _Entrant) -> None:
        if entrant.side in BACKGROUND:
            entrant.process.call("give_way")
        _build(entrant, options)
        _compile(entrant, "cold_seconds")
        entrant.process.close()

    entrants = [_enter(model, side, options) for model in models for side in options.sides if side != EAGER]
    for entrant in (x for x in entrants if x.side in options.cold):
        shutil.rmtree(entrant.caches, ignore_errors=True)
    entrants = [x for x in entrants if not any(path.is_file() for path in x.caches.rglob("*"))]
    with ThreadPoolExecutor(1) as pool:
        try:
            background = pool.submit(_for_each, [x for x in entrants if x.side in BACKGROUND], fill)
            _for_each([x for x in entrants if x.side not in BACKGROUND], fill, options.jobs)
            background.result()
        finally:
            for entrant in entrants:
                entrant.process.close()
    return {(x.model, x.side): x.row for x in entrants}


def _race(entrants: Sequence[_Entrant], rounds: int, profiles: Path | None) -> None:
    def running() -> list[_Entrant]:
        return [x for x in entrants if not x.row["failure"]]

    for entrant in running():
        entrant.process.allow(_TIMING_DEADLINE + rounds)
        with entrant.recording_failure():
            entrant.row |= entrant.process.call("prepare") | {"rounds": []}
    rng = random.Random(0)
    for _ in range(rounds):
        for entrant in rng.sample(running(), len(running())):
            with entrant.recording_failure():
                entrant.row["rounds"].append(entrant.process.call("round"))
    for entrant in running():
        entrant.row["seconds"] = statistics.median(entrant.row["rounds"])
        if profiles and entrant.side in PROFILED:
            try:
                entrant.process.call("profile", profiles / f"{entrant.model}.{entrant.side}.tsv")
            except SideFailed as failure:  # the times stand
                entrant.tell(f"failed in {failure}")


def measure(
    models: Sequence[str], cold: Mapping[tuple[str, str], Row], options: argparse.Namespace, scratch: Path
) -> Iterator[Row]:
    """A row for each of `models`, all of whose sides must fit in the GPU's memory together."""

    def start(entrant: _Entrant) -> None:
        _build(entrant, options)
        if entrant.side == _REFERENCE:
            entrant.process.call("save_reference", scratch / f"{entrant.model}.pt")
            entrant.process.close()

    def warm_up(entrant: _Entrant) -> None:
        # An earlier run's cache may be partial or stale, so its time is neither cold nor cached.
        figure = "cached_seconds" if "cold_seconds" in entrant.row else "reused_seconds"
        _compile(entrant, "warm_up_seconds" if entrant.side == EAGER else figure)
        if not references[entrant.model].row["failure"]:
            entrant.errors = entrant.process.call("errors", scratch / f"{entrant.model}.pt")

    references = {model: _enter(model, _REFERENCE, options) for model in models}
    entrants = [_enter(model, side, options) for model in models for side in options.sides]
    for entrant in entrants:
        entrant.row |= cold.get((entrant.model, entrant.side), {})
    try:
        _for_each([*references.values(), *entrants], start)
        _for_each(entrants, warm_up, options.jobs)
        for model in models:
            own = {x.side: x for x in entrants if x.model == model}
            _race(list(own.values()), options.rounds, options.profile)
            for entrant in own.values():
                entrant.process.close()
                if entrant.errors:
                    entrant.row["errors"] = summary(entrant.errors, own[EAGER].errors)
            sides = {side: own[side].row for side in options.sides}
            devices = [row.pop("device") for row in sides.values() if "device" in row]
            row: Row = {"name": model, "device": devices[0] if devices else None, "tiny": options.tiny}
            row |= {"jobs": options.jobs, "trials": options.trials}
            yield row | {"reference_failure": references[model].row["failure"], "sides": sides}
    finally:
        for entrant in (*references.values(), *entrants):
            entrant.process.close()
