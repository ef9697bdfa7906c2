"""`check` and `benchmark`: the tuner's own test and timer, for any kernel."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from tilesched.autotune.validate.bundle import allowed_roundoff, replayed
from tilesched.autotune.validate.harness import Harness
from tilesched.autotune.validate.helpers import Helpers
from tilesched.autotune.validate.inputs import Sizes, check_array, given_inputs, random_inputs, size_points
from tilesched.autotune.validate.reference import Mismatch, Reference, box_from
from tilesched.errors import ArgumentError, CheckError, DeviceError
from tilesched.frontend.operator import Operator
from tilesched.ir.demand import Box
from tilesched.ir.signature import Values
from tilesched.runtime import driver
from tilesched.runtime.architecture import architecture
from tilesched.runtime.binding import by_nearness
from tilesched.runtime.bundle import LoadedKernel
from tilesched.runtime.kernel import Kernel
from tilesched.schedule.scans.recurrences import CHUNK
from tilesched.schedule.schedule import Schedule

_RAGGED_EXTENT = 328  # for a symbolic extent: aligned for TMA, and a multiple of no tile
_KERNELS = "Kernels come from build, compile, tune and load."
_HOW_TO_GET_A_KERNEL = {
    "Operator": "Call tilesched.compile(operator) first.",
    "Schedule": "Call tilesched.build(schedule) first.",
    "TuneResult": "Give its .kernel.",
    "Bundle": "Give one of its kernels, as in bundle['name'].",
}


@dataclass(frozen=True)
class Verdict:
    """A passed check."""

    evidence: str
    """Either "executed" or "assembled"."""
    summary: str

    def __str__(self) -> str:
        return self.summary


def _operator_of(kernel: Kernel) -> Operator:
    if isinstance(kernel, LoadedKernel):
        if kernel.declaration is None:
            raise ArgumentError(f"{kernel.name} was exported without a schedule, so its bundle has no declaration.")
        return Operator.from_json(kernel.declaration)
    if not isinstance(kernel, Kernel) or not isinstance(kernel.schedule, Schedule):
        kind = type(kernel).__name__
        raise ArgumentError(f"Expected a kernel, not {kind}. {_HOW_TO_GET_A_KERNEL.get(kind, _KERNELS)}")
    return kernel.schedule.operator


def _points(kernel: Kernel, inputs: Sequence[Any], sizes: Sizes | None, default: int | None) -> list[Values]:
    signature = kernel.plan.signature
    if not inputs or any(array is None for array in inputs):
        points = [signature.named(point) for point in size_points(signature, sizes, default)]
        for values in points:
            given_inputs(signature, inputs or None, values)
        return points
    signature.check_count(len(inputs))
    for tensor, array in zip(signature.inputs, inputs, strict=True):
        check_array(tensor, array)
    return [signature.bind([array.shape for array in inputs], sizes or {})]


def runs_here(target: str) -> bool:
    return driver.has_gpu() and architecture(target).runs_on(driver.current_device().capability)


def check(kernel: Kernel, *inputs: Any, sizes: Sizes | None = None) -> Verdict:
    """Compare a kernel with its declaration, on the NumPy arrays given, and random ones for None or for all.

    Raises `CheckError`, which names the first wrong element and says whether the schedule or the generated
    code is at fault. Without a GPU of the kernel's target it can check only the schedule, and says so.
    """
    operator, target, everywhere = _operator_of(kernel), kernel.plan.target, True
    declaration = operator.program
    points = _points(kernel, inputs, sizes, _RAGGED_EXTENT)
    for variant in () if inputs or sizes else kernel.plan.variants:
        points += _points(kernel, (), dict(variant.sizes), None) if variant.sizes else []
    for values in points:
        variant = by_nearness(kernel.plan, values)[0]
        schedule = kernel.schedule if kernel.schedule and not variant.sizes else replayed(operator, target, variant)
        inner = allowed_roundoff(operator, schedule)
        if runs_here(target):
            (harness := Harness(operator, values, inputs)).equip(Helpers.of(operator, target, values))
            reference, mismatch = harness.reference, harness.verify(kernel, inner)
            everywhere &= harness.baseline is not None and not harness.partly_compared
        elif schedule is None:
            raise DeviceError(
                f"{kernel.name} can be checked only on a {target} GPU: "
                "its schedule does not replay in this version of tilesched, so the interpreter cannot stand in."
            )
        else:
            reference = Reference(declaration, random_inputs(declaration, values, True, given=inputs), values)
            if any(op.initial for op in schedule.program.operations.values()):
                reference.tiles = [(tensor, _few_heads(box)) for tensor, box in reference.tiles]
            mismatch = reference.first_mismatch(partial(reference.interpreted, schedule.program), inner)
        if mismatch:
            raise CheckError(f"{kernel.name} is wrong: {mismatch}. {_blame(schedule, reference, mismatch, inner)}")
    if not runs_here(target):
        return Verdict(
            "assembled",
            f"{kernel.name} was assembled but not run, since there is no {target} GPU here. "
            "In the interpreter, its schedule matches float64 on sample tiles of each output.",
        )
    rest = "and the plain schedule on every element" if everywhere else "of each output"
    return Verdict(
        "executed", f"{kernel.name} ran on {driver.current_device().name}. It matches float64 on sample tiles {rest}."
    )


def _few_heads(box: Box) -> Box:
    """A tile across the heads of one token would have the interpreter take all the steps of every head's scan."""
    return (*box[:-2], box[-2][-1:], box[-1]) if len(box) > 2 and len(box[-2]) < CHUNK else box


def _blame(schedule: Schedule | None, reference: Reference, mismatch: Mismatch, inner: float) -> str:
    if schedule is None:
        return "Its schedule does not replay in this version of tilesched, so the fault cannot be placed."
    output = mismatch.output
    box = tuple(span[:1] for span in box_from(mismatch.index, output.shape_at(reference.values)))
    if reference.compare(output, box, reference.interpreted(schedule.program, output, box), inner, mismatch.largest):
        return "The schedule is at fault: the interpreter gets that element wrong too."
    return "The generated code is at fault: the schedule gives the right value in the interpreter."


def benchmark(kernel: Kernel, *inputs: Any, sizes: Sizes | None = None) -> float:
    """The seconds that one call takes on the GPU, after another kernel and with a cold L2 cache.

    It is the median of CUDA-graph replays.
    """
    operator = _operator_of(kernel)
    values, *others = _points(kernel, inputs, sizes, None)
    if others:
        raise ArgumentError("benchmark times one size at a time. Give one value for each extent.")
    return Harness(operator, values, inputs).time([kernel], rounds=9, seconds=0.02)[0]
