"""The benchmark's kernels: tuned, built and checked, all before the first is timed."""

import warnings
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor, wait
from functools import partial
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import tilesched as ts
from benchmarks.export import BUILDERS
from benchmarks.support.data import CACHED, fixed_inputs
from tilesched.autotune.log import of_workload, open_log
from tilesched.autotune.measure.runner import Runner
from tilesched.autotune.workloads import Workload

Checked = tuple[ts.Kernel, str]
"""A kernel and the evidence of its check."""


def _index_inputs(workload: Workload) -> dict[str, Any]:
    """The inputs that decide which work is done, so that tuning and checking must have them too."""
    if workload.operator in CACHED:
        return {}  # the tuner's own lengths are full for timing too, and uneven for checking
    return {name: array for name, array in fixed_inputs(workload).items() if array.dtype.kind != "f"}


def tune(workload: Workload, runner: Runner, log: Path, trials: int, more: bool) -> None:
    operator = workload.declare()
    logged = [r for r in of_workload(open_log(log), operator) if r.device == runner.device.name]
    if more or not any(record.final for record in logged):
        ts.tune(operator, trials=trials, log=log, runner=runner, inputs=_index_inputs(workload) or None)


def compiled(workload: Workload, log: Path) -> ts.Kernel:
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*The cost model chooses instead")
        return ts.compile(workload.declare(), log=log if log.exists() else None)


def _checked(workload: Workload, log: Path, check: bool) -> Checked:
    kernel = compiled(workload, log)
    if not check:
        return kernel, "not checked"
    index_inputs = _index_inputs(workload)
    return kernel, ts.check(
        kernel, *(index_inputs.get(tensor.name) for tensor in kernel.plan.signature.inputs)
    ).evidence


def checked_kernels(
    workloads: Sequence[Workload], log: Path, check: bool = True, meanwhile: Callable[[], object] = lambda: None
) -> list[Callable[[], Checked]]:
    """For each workload, a function that gives its kernel or raises. This process calls `meanwhile` while they build.

    Several processes share the GPU for this, so a check that the device failed, perhaps for memory, is made again.
    """
    pool = ProcessPoolExecutor(BUILDERS, get_context("spawn"))
    try:
        futures = [pool.submit(_checked, workload, log, check) for workload in workloads]
        meanwhile()
        wait(futures)
    finally:
        pool.shutdown(cancel_futures=True)
    return [
        partial(_checked, workload, log, check) if isinstance(future.exception(), ts.DeviceError) else future.result
        for workload, future in zip(workloads, futures, strict=True)
    ]
