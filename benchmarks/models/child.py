"""One side of one model, in a process of its own. The parent calls the methods of `Side` through `perform`."""

import gc
import os
import time
import traceback
from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch

from benchmarks.models.accuracy import Errors, distances
from benchmarks.models.cases import CASES, MOST_STEPS
from benchmarks.models.sides import EAGER, Settings

_WARM_UP_STEPS = 3  # Inductor runs a graph once, records it in the second step, and replays it from the third
_ROUND_SECONDS = 0.1
_PROFILED_STEPS = 3
_MODES = {"inductor": "reduce-overhead", "max-autotune": "max-autotune"}


def _compiled(module: Any, side: str, settings: Settings) -> Any:
    if side == EAGER:
        return module
    if side in _MODES:
        return torch.compile(module, mode=_MODES[side])
    if side == "aot-eager":
        return torch.compile(module, backend="aot_eager")
    on_gpu = settings.device == "cuda"
    options: dict[str, Any] = {"cuda_graphs": on_gpu, "interpret": not on_gpu, "target": settings.target}
    if side == "tuned":
        options |= {"trials": settings.trials, "log": str(settings.log)}
    return torch.compile(module, backend=import_module("tilesched.autotune.backend.entry").backend, options=options)


class Side:
    def give_way(self) -> None:
        """Give this process, and the compile workers that it starts, the lowest priority."""
        os.nice(19)

    def build(self, model: str, dtype: str, settings: Settings) -> str:
        """Make the model, and return the name of its device."""
        self._settings, self._on_gpu = settings, settings.device == "cuda"
        torch.backends.cudnn.benchmark = dtype != "float32"
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = False
        self._case = CASES[model](settings.device, getattr(torch, dtype), settings.tiny)
        self._release()
        return str(torch.cuda.get_device_name()) if self._on_gpu else settings.device

    def save_reference(self, path: Path) -> None:
        results = self._case.results(self._case.module)
        torch.save({group: {name: x.cpu() for name, x in found.items()} for group, found in results.items()}, path)

    def compile(self, side: str) -> float:
        """The seconds from `torch.compile` to the end of the warm-up steps, which capture the CUDA graphs."""
        start = time.perf_counter()
        self._forward = _compiled(self._case.module, side, self._settings)
        self._time(_WARM_UP_STEPS)
        seconds = time.perf_counter() - start
        self._release()
        return seconds

    def errors(self, reference: Path) -> Errors:
        """Of a step after the warm-up, so of the code that is timed."""
        torch.compiler.cudagraph_mark_step_begin()
        found = self._case.results(self._forward)
        errors = {
            group: {name: distances(found[group][name], x.to(self._settings.device)) for name, x in right.items()}
            for group, right in torch.load(reference, mmap=True).items()
        }
        self._release()
        return errors

    def prepare(self) -> dict[str, Any]:
        """Size the rounds, and return what may explain a slow side."""
        torch.compiler.set_stance("fail_on_recompile")
        gc.collect()
        gc.freeze()  # a full collection of what compiling leaves behind takes longer than a round
        self._time(1)
        self._steps = max(1, min(MOST_STEPS, round(_ROUND_SECONDS / self._time(2))))
        counters = import_module("torch._dynamo.utils").counters
        return {
            "steps_per_round": self._steps,
            "graphs": counters["stats"]["unique_graphs"],
            "cuda_graph_skips": counters["inductor"]["cudagraph_skips"],
            "reserved_gib": torch.cuda.memory_reserved() / 2**30 if self._on_gpu else None,
        }

    def round(self) -> float:
        """Seconds per step."""
        self._time(1)  # the GPU changes to this process's context
        return self._time(self._steps)

    def profile(self, path: Path) -> None:
        """Write each step's kernels, or on a CPU its operators, in the order of their starts."""
        kind = "CUDA" if self._on_gpu else "CPU"
        lines = ["step\tstart_us\tduration_us\tname"]
        for step in range(_PROFILED_STEPS):
            self._case.reset()
            self._synchronize()
            with torch.profiler.profile(activities=[getattr(torch.profiler.ProfilerActivity, kind)]) as profiler:
                self._step()
                self._synchronize()
            events = [x for x in profiler.events() if x.device_type.name == kind]
            spans = sorted((x.time_range.start, x.time_range.elapsed_us(), x.name) for x in events)
            lines += [f"{step}\t{start - spans[0][0]:.2f}\t{length:.2f}\t{name}" for start, length, name in spans]
        path.write_text("\n".join(lines) + "\n", "utf-8")

    def _step(self) -> None:
        torch.compiler.cudagraph_mark_step_begin()
        self._case.step(self._forward)

    def _time(self, steps: int) -> float:
        self._case.reset()
        self._synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self._step()
        self._synchronize()
        return (time.perf_counter() - start) / steps

    def _synchronize(self) -> None:
        if self._on_gpu:
            torch.cuda.synchronize()

    def _release(self) -> None:
        """Leave the memory that this process does not need to the others."""
        if self._on_gpu:
            torch.cuda.empty_cache()


@cache
def _side() -> Side:
    return Side()


def perform(method: str, *arguments: Any) -> Any:
    try:
        return getattr(_side(), method)(*arguments)
    except Exception as error:  # PyTorch's errors cannot all be pickled
        traceback.print_exc()
        raise RuntimeError(f"{type(error).__name__}: {error}") from None
