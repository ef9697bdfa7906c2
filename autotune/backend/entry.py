"""The function that `torch.compile(backend="tilesched")` calls."""

import os
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import SerializableAOTDispatchCompiler
from torch._functorch.aot_autograd import make_boxed_func
from torch.fx import GraphModule

from tilesched.arch.target import Target, find_target, target_of
from tilesched.autotune.backend.aten.table import Switches
from tilesched.autotune.backend.caching import Compiled, Function, Lowered, caching
from tilesched.autotune.backend.capture import trace, unwatched
from tilesched.autotune.backend.constants import with_constants
from tilesched.autotune.backend.cuda_graphs import Replaying, ReplayPlan
from tilesched.autotune.backend.executor import Executor
from tilesched.autotune.backend.nodes import main_device
from tilesched.autotune.backend.options import Options
from tilesched.autotune.backend.ordering import program_of
from tilesched.autotune.backend.program import Program
from tilesched.autotune.backend.running import interpreting, launching, schedule_of
from tilesched.errors import BundleError, CompileError, TileschedWarning
from tilesched.runtime import container
from tilesched.runtime.bundle import Bundle, export, load
from tilesched.runtime.kernel import Kernel
from tilesched.schedule.targets import resolve_target

_REFUSED = "it does not compile"
_EXPORTED: dict[str, dict[str, Kernel]] = {}
"""The kernels that this process has written to each bundle. A model may be several graphs."""


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """Compile a graph that Dynamo captured. See `docs/compile.md` for `mode` and `options`."""
    chosen = Options.of(mode, options)
    if chosen.export is not None:
        container.check_destination(chosen.export)
    switches = Switches.now()
    compiler = SerializableAOTDispatchCompiler(Compiled, lambda graph, _: _compile(graph, switches, chosen))
    with caching((switches, chosen.target, chosen.interpret), partial(_load, chosen)):
        return trace(module, inputs, compiler)  # type: ignore[no-any-return]


def _compile(module: GraphModule, switches: Switches, options: Options) -> Compiled:
    device = main_device(module.graph)
    if device.type != "cuda" and not options.interpret:
        message = f"PyTorch runs a graph whose tensors are all on {device}. Use a GPU, or the option interpret."
        warnings.warn(message, TileschedWarning, stacklevel=2)
        return Compiled(make_boxed_func(module.forward), None)
    program, kernels = compiled(module, switches, options)
    lowered = Lowered(program, ReplayPlan.of(program))
    is_whole = not any(x.reason.startswith(_REFUSED) for x in program.fallbacks)  # else each process should warn
    return Compiled(_function(lowered, kernels, options), lowered if is_whole else None)


def _load(options: Options, lowered: Lowered) -> Function:
    built = _kernels(lowered.program, options)
    for name, reason in ((name, x) for name, x in built.items() if isinstance(x, str)):
        raise CompileError(f"{name} has compiled before, and now does not: {reason}")
    return _function(lowered, {name: x for name, x in built.items() if isinstance(x, Kernel)}, options)


def _function(lowered: Lowered, kernels: Mapping[str, Kernel], options: Options) -> Function:
    program = lowered.program
    if options.export is not None and kernels:
        (written := _EXPORTED.setdefault(os.path.realpath(options.export), {})).update(kernels)
        export(written, options.export)
    if options.interpret:
        operators = {launch.kernel_name: launch.operator for launch in program.launches}
        schedules = {name: schedule_of(operators[name], kernel) for name, kernel in kernels.items()}
        return unwatched(Executor(program, {name: interpreting(x) for name, x in schedules.items()}))
    executor = Executor(program, {name: launching(_overlapping(kernel)) for name, kernel in kernels.items()})
    return unwatched(Replaying(executor, lowered.replay) if options.cuda_graphs and lowered.replay else executor)


def _overlapping(kernel: Kernel) -> Kernel:
    """One with constant inputs waits for all earlier work, which the executor does once for the whole program."""
    (variant, *others), overlaps = kernel.plan.variants, find_target(kernel.plan.target).supports("dependent launch")
    launches = tuple(replace(launch, overlaps=overlaps) for launch in variant.launches)
    return Kernel(replace(kernel.plan, variants=(replace(variant, launches=launches), *others)), origin=kernel.origin)


def _kernels(program: Program, options: Options) -> Mapping[str, Kernel | str]:
    """By name, or why there is none."""
    if options.bundle is not None:
        return _from_bundle(program, options)
    from tilesched.autotune.backend.building import build_all

    return build_all(program.launches, _target(program.device, options), options) if program.launches else {}


def compiled(module: GraphModule, switches: Switches, options: Options) -> tuple[Program, dict[str, Kernel]]:
    """The nodes of an operator that does not compile go back to PyTorch, and the rest is lowered again."""
    refused: dict[int, str] = {}
    while True:
        program = with_constants(program_of(module, switches, refused))
        built = _kernels(program, options)
        failed = [(x, reason) for x in program.launches if isinstance(reason := built[x.kernel_name], str)]
        if not failed:
            return program, {name: x for name, x in built.items() if isinstance(x, Kernel)}
        for name, reason in {launch.operator.name: reason for launch, reason in failed}.items():
            warnings.warn(f"PyTorch runs {name}, which does not compile: {reason}", TileschedWarning, stacklevel=2)
        more = {position: f"{_REFUSED}: {reason}" for x, reason in failed for position in x.origins}
        if more.keys() <= refused.keys():
            more = dict.fromkeys(range(len(module.graph.nodes)), next(iter(more.values())))
        refused = more | refused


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
