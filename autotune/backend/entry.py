"""The function that `torch.compile(backend="tilesched")` calls."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch.fx import GraphModule

from tilesched.arch.target import Target, target_of
from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.capture import capture
from tilesched.autotune.backend.cuda_graphs import Replaying, can_be_captured
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.nodes import main_device
from tilesched.autotune.backend.options import Options
from tilesched.autotune.backend.ordering import program_of
from tilesched.autotune.backend.program import Program
from tilesched.autotune.backend.running import interpreting, launching, schedule_of
from tilesched.errors import BundleError, TileschedWarning
from tilesched.runtime import container
from tilesched.runtime.bundle import Bundle, export, load
from tilesched.runtime.kernel import Kernel
from tilesched.schedule.targets import resolve_target

_EXPORTED: dict[str, dict[str, Kernel]] = {}
"""The kernels that this process has written to each bundle. A model may be several graphs."""


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured. See `docs/compile.md` for `mode` and `options`."""
    chosen = Options.of(mode, options)
    if chosen.export is not None:
        container.check_destination(chosen.export)
    return capture(module, inputs, partial(_compile, chosen, Switches.now()))  # type: ignore[no-any-return]


def _compile(options: Options, switches: Switches, module: GraphModule) -> Callable[..., Any] | None:
    device = main_device(module.graph)
    if device.type != "cuda" and not options.interpret:
        message = f"PyTorch runs a graph whose tensors are all on {device}. Use a GPU, or the option interpret."
        warnings.warn(message, TileschedWarning, stacklevel=2)
        return None
    program, kernels = compiled(module, switches, options)
    if options.export is not None and kernels:
        (written := _EXPORTED.setdefault(os.path.realpath(options.export), {})).update(kernels)
        export(written, options.export)
    if options.interpret:
        operators = {launch.kernel_name: launch.operator for launch in program.launches}
        return Executor(program, {name: interpreting(schedule_of(operators[name], x)) for name, x in kernels.items()})
    executor = Executor(program, {name: launching(kernel) for name, kernel in kernels.items()})
    return Replaying(executor, _static_inputs(module)) if options.cuda_graphs and can_be_captured(program) else executor


def compiled(module: GraphModule, switches: Switches, options: Options) -> tuple[Program, dict[str, Kernel]]:
    """The nodes of an operator that does not compile go back to PyTorch, and the rest is lowered again."""
    refused: dict[int, str] = {}
    while True:
        program = program_of(module, switches, refused)
        if options.bundle is not None:
            return program, _from_bundle(program, options)
        from tilesched.autotune.backend.building import build_all

        built = build_all(program.launches, _target(program.device, options), options) if program.launches else {}
        failed = [(x, reason) for x in program.launches if isinstance(reason := built[x.kernel_name], str)]
        if not failed:
            return program, {name: x for name, x in built.items() if isinstance(x, Kernel)}
        for name, reason in {launch.operator.name: reason for launch, reason in failed}.items():
            warnings.warn(f"PyTorch runs {name}, which does not compile: {reason}", TileschedWarning, stacklevel=2)
        more = {position: f"it does not compile: {reason}" for x, reason in failed for position in x.origins}
        refused = (
            more | refused
            if more.keys() - refused.keys()
            else dict.fromkeys(range(len(module.graph.nodes)), failed[0][1])
        )


def _target(device: torch.device, options: Options) -> Target:
    if options.target is None and device.type == "cuda":
        return target_of(torch.cuda.get_device_capability(device), torch.cuda.get_device_name(device))
    return resolve_target(options.target)


@cache
def _opened(path: str, target: str | None, _version: int) -> Bundle:
    return load(path, target)


def _from_bundle(program: Program, options: Options) -> dict[str, Kernel]:
    path = os.path.expanduser(options.bundle)
    bundle = _opened(path, options.target, os.stat(path).st_mtime_ns if os.path.exists(path) else 0)
    if missing := sorted({x.kernel_name for x in program.launches} - bundle.keys()):
        raise BundleError(
            f"{options.bundle} lacks {len(missing)} of the model's kernels, such as {missing[0]}. Export it again from "
            "the same calls, with the same shapes, dtypes, PyTorch switches and version of tilesched as here."
        )
    with torch.cuda.device(program.device if program.device.type == "cuda" else -1):
        return {launch.kernel_name: bundle[launch.kernel_name] for launch in program.launches}


def _static_inputs(module: GraphModule) -> set[int]:
    """Parameters, buffers and what `mark_static_address` names. A backward pass gets those under their forward names."""
    context = torch._guards.TracingContext.try_get()
    static = set(context.fw_metadata.static_input_indices) if context and context.fw_metadata else set()
    names = [node.name for node in module.graph.find_nodes(op="placeholder")]
    if not any(name.startswith("tangents") for name in names):
        return static
    return {n for n, name in enumerate(names) if name in {f"primals_{index + 1}" for index in static}}
