"""`explain`: what the backend makes of a model, without a GPU."""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.fx import GraphModule

from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.capture import capture
from tilesched.autotune.backend.entry import compiled
from tilesched.autotune.backend.options import Options
from tilesched.autotune.backend.program import Fallback
from tilesched.autotune.backend.running import schedule_of
from tilesched.errors import ArgumentError
from tilesched.runtime.kernel import Kernel


@dataclass
class Explanation:
    kernels: dict[str, Kernel] = field(default_factory=dict)
    """By name, as `ts.export` takes them."""
    calls: Counter[str] = field(default_factory=Counter)
    """How often the graphs call each kernel."""
    fallbacks: list[Fallback] = field(default_factory=list)
    """The ATen calls that PyTorch runs, but for views."""
    graphs: int = 0

    def __str__(self) -> str:
        launches = {name: len(kernel.plan.variants[0].launches) for name, kernel in self.kernels.items()}
        total = sum(count * launches[name] for name, count in self.calls.items())
        lines = [f"Graphs: {self.graphs}. Launches: {total}. Calls left to PyTorch: {len(self.fallbacks)}."]
        for name, count in self.calls.items():
            outputs = ", ".join(str(x).partition(": ")[2] for x in self.kernels[name].plan.signature.outputs)
            lines.append(
                f"{count:4} x {name} -> {outputs}" + (f", in {launches[name]} launches" if launches[name] > 1 else "")
            )
        return "\n".join([*lines, *(f"{count:4} x PyTorch's {x}" for x, count in Counter(self.fallbacks).items())])


def explain(
    model: Callable[..., Any],
    /,
    *inputs: Any,
    target: Any = None,
    backward: bool = False,
    log: Any = None,
    dynamic: bool | None = None,
    **keywords: Any,
) -> Explanation:
    """Capture `model(*inputs, **keywords)` as `torch.compile` would, and build its kernels for `target`.

    PyTorch runs the forward pass once, on whichever device. Like `torch._dynamo.explain`, it resets Dynamo's caches.
    """
    if not callable(model):
        raise ArgumentError(f"explain takes a module or a function, not {type(model).__name__}.")
    found, options, switches = Explanation(), Options(log=log, target=target), Switches.now()

    def record(module: GraphModule) -> None:
        program, kernels = compiled(module, switches, options)
        for launch in (x for x in program.launches if x.kernel_name not in found.kernels):
            built = kernels[launch.kernel_name]
            found.kernels[launch.kernel_name] = Kernel(built.plan, schedule_of(launch.operator, built), built.origin)
        found.calls.update(launch.kernel_name for launch in program.launches)
        found.fallbacks += program.fallbacks
        found.graphs += 1

    torch._dynamo.reset()
    try:
        with torch.set_grad_enabled(backward), torch._functorch.config.patch(force_non_lazy_backward_lowering=True):
            torch.compile(model, backend=partial(capture, compiler=record), dynamic=dynamic)(*inputs, **keywords)
    finally:
        torch._dynamo.reset()
    return found
