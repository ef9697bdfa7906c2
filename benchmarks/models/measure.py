"""Compile some models' sides at the same time, then time them one at a time while the others are idle."""

import argparse
import random
import shutil
import statistics
import sys
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.models.accuracy import Errors, summary
from benchmarks.models.process import Process, SideFailed
from benchmarks.models.sides import EAGER, PROFILED, RESTARTED, Settings

Row = dict[str, Any]
_TIMING_DEADLINE = 60
_SLOWEST_FIRST = ("max-autotune", "tuned", "ours", "inductor", "aot-eager", EAGER)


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


def _reference(entrant: _Entrant, settings: Settings, path: Path) -> Path | None:
    with entrant.recording_failure():
        entrant.process.call("build", entrant.model, "float32", settings)
        entrant.process.call("save_reference", path)
    entrant.process.close()
    return None if entrant.row["failure"] else path


def _compile(entrant: _Entrant, reference: Future[Path | None], settings: Settings, restart: bool) -> None:
    """Leave the entrant's process ready for timing. If its compile is timed twice, the second process is that one."""
    process, row = entrant.process, entrant.row
    if entrant.side == EAGER:
        figures = ["warm_up_seconds"]
    elif any(path.is_file() for path in entrant.caches.rglob("*")):
        figures = ["reused_seconds"]  # an earlier run's cache may be partial or stale, so this is neither of the others
    else:
        figures = ["cold_seconds", "cached_seconds"] if restart and entrant.side in RESTARTED else ["cold_seconds"]
    with entrant.recording_failure():
        for figure in figures:
            process.restart()
            row["device"] = process.call("build", entrant.model, "bfloat16", settings)
            reference.result()  # its memory is free from here on
            row[figure] = process.call("compile", entrant.side)
            entrant.tell(f"{figure} = {row[figure]:.1f}")
        if path := reference.result():
            entrant.errors = process.call("errors", path)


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


def measure(models: Sequence[str], options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """A row for each of `models`, all of whose sides must fit in the GPU's memory together."""
    settings = Settings(options.device, options.tiny, options.trials, options.log, options.target)

    def enter(model: str, side: str) -> _Entrant:
        size = ".tiny" if options.tiny else ""
        caches = (options.caches or scratch) / f"{model}{size}.{side}"
        if side in options.cold:
            shutil.rmtree(caches, ignore_errors=True)
        return _Entrant(model, side, caches, Process(caches, options.deadline))

    references = {model: enter(model, "float32") for model in models}
    entrants = [enter(model, side) for side in _SLOWEST_FIRST if side in options.sides for model in models]
    pool = ThreadPoolExecutor(options.jobs)
    try:
        paths = {name: pool.submit(_reference, x, settings, scratch / f"{name}.pt") for name, x in references.items()}
        for job in [pool.submit(_compile, x, paths[x.model], settings, not options.no_cached) for x in entrants]:
            job.result()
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
            row |= {"jobs": options.jobs, "compiled_with": list(models), "trials": options.trials}
            yield row | {"reference_failure": references[model].row["failure"], "sides": sides}
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        for entrant in (*references.values(), *entrants):
            entrant.process.close()
