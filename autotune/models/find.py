"""`find`: run a model, and list its linear layers, gated MLPs and attention as workloads."""

from __future__ import annotations

import csv
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch

import tilesched as ts
from tilesched.autotune.files import PathLike, accessing
from tilesched.autotune.models.calls import AttentionCall, Call, GatedCall
from tilesched.autotune.models.capture import capture
from tilesched.autotune.models.layers import Attention, Layer, layer_of
from tilesched.errors import ArgumentError
from tilesched.runtime.kernel import Kernel

if TYPE_CHECKING:
    from tilesched.autotune.workloads import Workload

Point = dict[str, int]


@dataclass
class Found:
    """The layers that a model called, as `find` saw them."""

    calls: dict[Layer, list[Point]] = field(default_factory=dict)
    """The symbolic extents of each call."""
    skipped: Counter[str] = field(default_factory=Counter)
    """The calls that no kernel can serve, counted by place and reason."""

    @property
    def workloads(self) -> list[Workload]:
        """The rows that `ts.tune_all` takes."""
        from tilesched.autotune.workloads import Workload  # imports TVM

        return [Workload("", x.name, x.operator, x.parameters, len(points)) for x, points in self.calls.items()]

    @property
    def sizes(self) -> dict[str, list[int]]:
        """The values seen for each symbolic extent, as `ts.tune_all` takes them."""
        return _sizes([point for points in self.calls.values() for point in points])

    def save(self, path: PathLike) -> None:
        """Write the list that `tilesched tune --workloads` reads. Its notes have each row's `--size` flags."""
        with accessing(path, "workload list", "written") as file, file.open("w", encoding="utf-8", newline="") as out:
            writer = csv.writer(out)
            writer.writerow(["name", "operator", "parameters", "count", "notes"])
            for layer, points in self.calls.items():
                options = " ".join(f"{name}={value}" for name, value in layer.parameters.items())
                writer.writerow([layer.name, layer.operator, options, len(points), _flags(points)])

    def compile(self, target: str | None = None, log: PathLike | None = None) -> dict[str, Kernel]:
        """`ts.compile` of each workload at its sizes, by name, as `ts.export` and `swap` take them."""
        return {
            row.name: ts.compile(row.declare(), target, log, sizes=_sizes(points))
            for row, points in zip(self.workloads, self.calls.values(), strict=True)
        }

    def __str__(self) -> str:
        lines = [f"{len(points):4} x {layer.name}  {_flags(points)}" for layer, points in self.calls.items()]
        lines += [f"{count:4} x skipped {reason}" for reason, count in self.skipped.items()]
        return "\n".join(lines) or "The model called no linear layer and no attention."


def find(model: torch.nn.Module, /, *inputs: Any, run: Callable[..., Any] | None = None, **keywords: Any) -> Found:
    """Call `model(*inputs, **keywords)` without gradients, on any device, and note what kernels could serve.

    `run` is called in the model's place: its `generate`, say, or a function that calls it at several sizes.
    """
    if not isinstance(model, torch.nn.Module):
        raise ArgumentError(f"find takes a torch.nn.Module, not {type(model).__name__}. Give a function as run=.")
    recorder = _Recorder(model)
    with capture(model, recorder), torch.no_grad():
        (model if run is None else run)(*inputs, **keywords)
    return recorder.found


class _Recorder:
    def __init__(self, model: torch.nn.Module) -> None:
        self.found = Found()
        self._owners = {id(x): path for path, module in model.named_modules() for x in module.parameters(False)}

    def serve(self, call: Call) -> torch.Tensor | None:
        if reason := call.obstacle():
            if isinstance(call, AttentionCall):
                self.miss(f"attention: {reason}")
            elif not isinstance(call, GatedCall):  # whose projections are offered next
                self.miss(f"{self._owners.get(id(call.weight), 'linear') or 'the model'}: {reason}")
            return None
        if isinstance(call, AttentionCall):
            self.found.calls.setdefault(layer := Attention.of(call), []).append(layer.point(call))
        else:
            self.found.calls.setdefault(layer_of(call), []).append({"m": call.input.shape[:-1].numel()})
        return call.in_pytorch()

    def miss(self, reason: str) -> None:
        self.found.skipped[reason] += 1


def _sizes(points: list[Point]) -> dict[str, list[int]]:
    """The largest value in each octave, since generating text meets a new length at every step."""
    octaves: dict[str, dict[int, int]] = {}
    for name, value in sorted({pair for point in points for pair in point.items()}):
        octaves.setdefault(name, {})[(value - 1).bit_length()] = value
    return {name: list(values.values()) for name, values in octaves.items()}


def _flags(points: list[Point]) -> str:
    return " ".join(f"--size {name}={','.join(map(str, values))}" for name, values in _sizes(points).items())
