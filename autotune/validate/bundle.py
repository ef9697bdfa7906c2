"""Check a bundle's kernels on the GPU against their declarations. It needs neither TVM nor NVRTC."""

import json
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.validate.inputs import random_inputs, size_points
from tilesched.autotune.validate.reference import Mismatch, Reference, box_from, roundoff
from tilesched.errors import ArgumentError, DeviceError, TileschedError
from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import MANTISSA_BITS, is_float
from tilesched.ir.evaluate import evaluate
from tilesched.ir.signature import Signature, Values
from tilesched.runtime import driver
from tilesched.runtime.binding import choose_variant, dense_view, locate
from tilesched.runtime.bundle import STANDBY, Bundle
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.memory import DeviceArray
from tilesched.runtime.plan import Plan, Variant
from tilesched.schedule.schedule import Schedule

_EXTENTS = (328, 512)  # for a symbolic extent: a multiple of no tile size, or else of every scale block size
_SCRATCH_SHARE = 8


@dataclass(frozen=True)
class Finding:
    status: str
    """One of "ok", "skipped" and "FAILED"."""
    name: str
    text: str

    def __str__(self) -> str:
        return f"{self.status:8} {self.name}: {self.text}"


def verify(bundle: Bundle) -> Iterator[Finding]:
    """A finding for each variant of the kernels that this GPU would be given. One that cannot be checked fails."""
    device = driver.current_device()
    for name in bundle:
        try:
            yield from _verify_kernel(bundle, name, device)
        except TileschedError as error:
            yield Finding("FAILED", name, str(error))


def _verify_kernel(bundle: Bundle, name: str, device: driver.Device) -> Iterator[Finding]:
    kernel = bundle.kernel(entry := bundle.choose(name))
    if kernel.declaration is None:
        raise ArgumentError("It was exported without a schedule, so there is no declaration to compare it with.")
    operator, checked = Operator.from_json(kernel.declaration), False
    for variant, (sizes, origin) in zip(kernel.plan.variants, entry.variants, strict=True):
        what = ", ".join(filter(None, [entry.target, sizes, origin]))
        alone = replace(kernel.plan, variants=(variant,))
        try:
            values = _values_for(alone)
        except ArgumentError as error:
            yield Finding("skipped", name, f"{what}: {error}")
            continue
        if origin == STANDBY and (scratch := excessive_scratch(variant, values, device)):
            yield Finding("skipped", name, f"{what}: its intermediates take {scratch:,} bytes.")
            continue
        checked = True
        try:
            fault: object = _first_mismatch(operator, alone, values)
        except DeviceError as error:
            fault = error
        yield Finding("FAILED" if fault else "ok", name, f"{what}: {fault or f'matches float64 on {device.name}'}")
    if not checked:
        raise ArgumentError("None of its schedules could be run.")


def excessive_scratch(variant: Variant, values: Values, device: driver.Device) -> int | None:
    """The bytes of the variant's workspaces, if that is more than a check should ask of the GPU."""
    needed = int(evaluate(variant.arena.size, values))
    return needed if needed > device.memory_bytes / _SCRATCH_SHARE else None


def _values_for(plan: Plan) -> Values:
    """Sizes at which the plan's one variant takes contiguous arrays."""
    for extent in _EXTENTS[:-1]:
        with suppress(ArgumentError):
            return _accepted(plan, extent)
    return _accepted(plan, _EXTENTS[-1])


def _accepted(plan: Plan, extent: int) -> Values:
    signature = plan.signature
    (point,) = size_points(signature, dict(plan.variants[0].sizes), extent)
    values = signature.bind([t.shape_at(signature.named(point)) for t in signature.inputs], point)
    located = dict(values)
    for tensor in (*signature.inputs, *signature.outputs):
        locate(located, tensor, dense_view(tensor, values, 0))
    choose_variant(plan, located)
    return values


def _first_mismatch(operator: Operator, plan: Plan, values: Values) -> Mismatch | None:
    """Compare with float64 in sample tiles, and in the tile of the first element that may never have been written."""
    reference = Reference(operator.program, random_inputs(operator.program, values, coarse=True), values)
    found = dict(zip(operator.signature.outputs, execute(plan, reference.inputs, values), strict=True))
    tiles = list(reference.tiles)
    for tensor, array in found.items():
        if is_float(tensor.dtype) and (unwritten := np.isnan(array)).any():
            corner = [int(i) for i in np.unravel_index(np.argmax(unwritten), array.shape)]
            tiles.append((tensor, box_from(corner, array.shape)))
    inner = allowed_roundoff(operator, replayed(operator, plan.target, plan.variants[0]))
    for tensor, box in tiles:
        tile = np.asarray(found[tensor][tuple(slice(span.start, span.stop) for span in box)])
        if mismatch := reference.compare(tensor, box, tile, inner):
            return mismatch
    return None


def replayed(operator: Operator, target: str, variant: Variant) -> Schedule | None:
    """The variant's schedule, or None if this version of tilesched cannot replay its trace."""
    try:
        return Schedule(operator, target).replay(json.loads(variant.trace))
    except (TileschedError, ValueError):
        return None


def allowed_roundoff(operator: Operator, schedule: Schedule | None) -> float:
    """The unit roundoff to tolerate. An unknown schedule is assumed to round operands as narrowly as it may."""
    if schedule is None:
        return max([roundoff(operator.program), *_half_roundoffs(operator.signature)])
    return roundoff(operator.program, schedule.program)


def _half_roundoffs(signature: Signature) -> list[float]:
    return [2.0 ** -(MANTISSA_BITS[t.dtype] + 1) for t in signature.inputs if t.dtype in ("float16", "bfloat16")]


def execute(plan: Plan, inputs: Sequence[NDArray[Any]], values: Values) -> list[NDArray[Any]]:
    """The outputs, which hold NaN wherever the kernel leaves them unwritten."""
    arrays = [DeviceArray.of(array) for array in inputs]
    outputs = [DeviceArray(tensor.shape_at(values), tensor.dtype) for tensor in plan.signature.outputs]
    for output in outputs:
        output.poison()
    for n, source in plan.signature.updated.items():
        outputs[n] = arrays[source]
    Kernel(plan)(*arrays, out=outputs, **{variable.name: value for variable, value in values.items()})
    driver.synchronize(driver.current_device().ordinal)
    return [output.numpy() for output in outputs]
