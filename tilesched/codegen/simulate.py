"""`simulate`: a kernel's generated code on the CPU, in a simulator that shares nothing with the compiler."""

import numbers
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tilesched.arch.catalogue import instruction_of
from tilesched.arch.sm90.multimem import MULTIMEM
from tilesched.arch.sm100.fabric import FABRIC
from tilesched.arch.sm120.mma import MMA_SCALED
from tilesched.codegen import numsim, toolchain
from tilesched.codegen.build import completed
from tilesched.codegen.simulated import Simulated
from tilesched.errors import ArgumentError, TargetError, TileschedWarning
from tilesched.ir.dtypes import is_packed, numpy_type
from tilesched.ir.evaluate import evaluate
from tilesched.ir.program import Program
from tilesched.ir.signature import Signature, Tensor, Values
from tilesched.lower.expand import Lowered, global_buffers
from tilesched.lower.passes import lower
from tilesched.runtime.binding import bind_inputs, dense_view, locate
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.memory import pack, packed_shape, unpack
from tilesched.runtime.plan import TensorMap
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedule.schedule import Schedule

RESIDENT_CLUSTERS = 2  # so few that the blocks of a persistent launch take several tiles
_KEYWORDS = ("check", "clusters")
_ALIGNMENT = 256  # of the driver's allocations
_POISON = 0xFF  # NaN in every float type that has one


def simulate(
    kernel: Kernel | Schedule, /, *inputs: Any, check: bool = True, clusters: int = RESIDENT_CLUSTERS, **scalars: Any
) -> Any:
    """The output of a kernel, or a tuple of several, from running its TIRx in NumSim. A schedule needs no NVRTC.

    With `check`, a race, a fault of synchronisation or a read of unwritten memory raises `CheckError`.
    A persistent launch gets at most `clusters` clusters (or blocks, if it has none).
    """
    schedule = kernel.schedule if isinstance(kernel, Kernel) else kernel
    if not isinstance(schedule, Schedule):
        given = "a Kernel without its schedule" if isinstance(kernel, Kernel) else type(kernel).__name__
        raise ArgumentError(f"simulate takes a Kernel or a Schedule, not {given}. Call ts.compile or ts.build first.")
    for variable in schedule.operator.signature.variables:
        if variable.name in _KEYWORDS:
            raise ArgumentError(f"simulate has a keyword {variable.name!r} of its own. Give that te.var another name.")
    if not isinstance(clusters, numbers.Integral) or clusters < 1:
        raise ArgumentError(f"clusters must be a positive integer, not {clusters!r}.")
    values = bind(schedule.program.signature, inputs, scalars)
    program, launches = _lowered(schedule)
    if unmet := _unmet(program, launches, values):
        schedule_plainly(plain := Schedule(schedule.operator, schedule.target))
        program, launches = _lowered(plain)
        if still := _unmet(program, launches, values):
            raise ArgumentError(f"{schedule.operator.name} runs only where {still}.")
        if all(array.size for array in inputs):
            message = f"{schedule.operator.name} takes its plain schedule: its fast one runs only where {unmet}."
            warnings.warn(message, TileschedWarning, stacklevel=2)
    return run(program, launches, inputs, values, check, int(clusters))


def bind(signature: Signature, inputs: Sequence[Any], scalars: Mapping[str, Any]) -> Values:
    signature.check_count(len(inputs))
    for tensor, array in zip(signature.inputs, inputs, strict=True):
        if not isinstance(array, np.ndarray | np.generic):
            raise ArgumentError(f"simulate takes NumPy arrays, but {tensor.name} is of type {type(array).__name__}.")
    return bind_inputs(signature, [(array.shape, array.dtype.name) for array in inputs], scalars, on_host=True)


def run(
    program: Program,
    launches: Sequence[Lowered],
    inputs: Sequence[Any],
    values: Values,
    check: bool = True,
    clusters: int = RESIDENT_CLUSTERS,
) -> Any:
    """Runs `launches`, the result of lowering `program`, whose guards must hold."""
    signature, values = program.signature, _located(program, launches, values)
    memory = {tensor.name: _allocate(tensor, values) for tensor in _in_global_memory(program, launches)}
    memory |= {output: memory[source] for output, source in signature.updates}

    def contents(tensor: Tensor) -> Any:
        shape = tensor.shape_at(values)
        if is_packed(tensor.dtype):
            return unpack(memory[tensor.name].reshape(packed_shape(shape, tensor.dtype)), tensor.dtype)
        return memory[tensor.name].view(numpy_type(tensor.dtype)).reshape(shape)

    for tensor, array in zip(signature.inputs, inputs, strict=True):
        if is_packed(tensor.dtype):
            memory[tensor.name][:] = (array if array.dtype == np.uint8 else pack(array)).ravel()
        else:
            contents(tensor)[...] = array
    for launch in launches if _has_output(signature, values) else ():
        if count := int(evaluate(launch.unit.clusters, values)):
            _launch(launch, count, min(count, clusters), memory, values, check)
    outputs = [contents(tensor) for tensor in signature.outputs]
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _launch(
    launch: Lowered, clusters: int, resident: int, memory: dict[str, numsim.Bytes], values: Values, check: bool
) -> None:
    built = Simulated(launch.program, launch.unit.target, resident if launch.unit.persistent else clusters)
    with toolchain.environment():
        arguments = {}
        for name, var in built.parameters.items():
            if isinstance(recipe := launch.arguments[var], TensorMap):
                arguments[name] = numsim.tensor_map(recipe, values, memory[recipe.tensor])
            elif var.kind == "address":
                arguments[name] = memory[var.name]
            else:
                arguments[name] = np.array(evaluate(recipe.value, values), recipe.dtype)[()]
        numsim.execute(launch.program.name, built.function, arguments, check, resident if launch.unit.steals else None)


def _lowered(schedule: Schedule) -> tuple[Program, list[Lowered]]:
    schedule = completed(schedule)
    launches = lower(schedule.program, schedule.target, schedule.operator.name)
    names = {instruction_of(task).name for launch in launches for task in launch.unit.tasks}
    if any(name.startswith("wgmma") for name in names):
        raise TargetError(
            f"{schedule.operator.name} uses wgmma, which the simulator lacks. "
            "Run its schedule with ts.interpret, or the kernel itself with ts.check on a Hopper GPU."
        )
    if lacking := names & {entry.name for entry in (*MMA_SCALED, MULTIMEM, FABRIC)}:
        raise TargetError(f"{schedule.operator.name} uses {min(lacking)}, which the simulator lacks.")
    return schedule.program, launches


def _in_global_memory(program: Program, launches: Sequence[Lowered]) -> list[Tensor]:
    return [Tensor(b.name, b.shape, b.dtype) for b in global_buffers(program, launches)]


def _has_output(signature: Signature, values: Values) -> bool:
    return any(0 not in tensor.shape_at(values) for tensor in signature.outputs)


def _located(program: Program, launches: Sequence[Lowered], values: Values) -> Values:
    """`values` with dense strides and null addresses: guards test only alignment, and the simulator allocates."""
    values = dict(values)
    for tensor in _in_global_memory(program, launches):
        locate(values, tensor, dense_view(tensor, values, 0))
    return values


def _unmet(program: Program, launches: Sequence[Lowered], values: Values) -> str | None:
    values = _located(program, launches, values)
    guards = (guard for launch in launches for guard in launch.guards.items() if _has_output(program.signature, values))
    return next((words for condition, words in guards if not evaluate(condition, values)), None)


def _allocate(tensor: Tensor, values: Values) -> numsim.Bytes:
    size = tensor.bytes_at(values)
    block = np.full(size + _ALIGNMENT, _POISON, np.uint8)
    return block[-block.ctypes.data % _ALIGNMENT :][:size]
