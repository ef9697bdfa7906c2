"""Check and time kernels on the GPU, in buffers that the harness owns."""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.validate.bundle import excessive_scratch
from tilesched.autotune.validate.helpers import Helpers
from tilesched.autotune.validate.inputs import Repeated, drawn_inputs, on_host
from tilesched.autotune.validate.reference import Mismatch, Reference, box_from
from tilesched.autotune.validate.spacer import spaced_times
from tilesched.frontend.operator import Operator
from tilesched.ir.signature import Tensor, Values
from tilesched.runtime import driver
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.memory import DeviceArray
from tilesched.runtime.timing import Work

_USUAL_COPIES, _MEMORY_SHARE = 16, 40
_MOST_COPIES = 32
_MOST_FALSE_MISMATCHES = 16


def _on_device(drawn: NDArray[Any] | Repeated) -> DeviceArray:
    return DeviceArray.repeating(drawn.pool, drawn.shape) if isinstance(drawn, Repeated) else DeviceArray.of(drawn)


def copies_to_rotate(total_bytes: int) -> int:
    """How many copies of the arguments to rotate among, so that every call finds the L2 cache cold."""
    device, size = driver.current_device(), max(total_bytes, 1)
    # A kernel can have a large operand evicted first. Its small ones would then stay, however large the set.
    affordable = min(_USUAL_COPIES, device.memory_bytes // _MEMORY_SHARE // size)
    return min(max(math.ceil(2 * device.cache_bytes / size), affordable), _MOST_COPIES)


class Harness:
    """Checks and times kernels of one operator at one size, on copies of `inputs`, and random ones for the rest.

    With `checked_inputs`, it checks with those instead. Checking needs a call of `equip` first.
    """

    def __init__(
        self,
        operator: Operator,
        values: Values,
        inputs: Sequence[NDArray[Any] | None] | None = None,
        checked_inputs: Sequence[NDArray[Any] | None] = (),
    ) -> None:
        self.operator, self.values, self.given = operator, values, inputs
        self.given_for_checking = checked_inputs or inputs
        self.scalars = {variable.name: value for variable, value in values.items()}
        self.device = driver.current_device()
        self.baseline: list[DeviceArray] | None = None
        """The whole result by the plain schedule, unless that costs too much."""
        self._comparers: dict[str, Kernel] = {}
        self.partly_compared = False
        """Whether comparison with the baseline kernel stopped after too many false mismatches."""

    def _outputs(self, inputs: list[DeviceArray]) -> list[DeviceArray]:
        """New arrays, except for the outputs that update one of `inputs`."""
        signature = self.operator.signature
        return [
            inputs[signature.updated[n]] if n in signature.updated else DeviceArray(t.shape_at(self.values), t.dtype)
            for n, t in enumerate(signature.outputs)
        ]

    def _call(self, kernel: Kernel, inputs: list[DeviceArray], outputs: list[DeviceArray]) -> list[DeviceArray]:
        """The results. The kernel updates copies, so that every kernel gets the same `inputs`."""
        inputs, outputs, updated = [*inputs], [*outputs], self.operator.signature.updated
        for n, output in enumerate(outputs):
            if n in updated:
                outputs[n] = inputs[updated[n]] = inputs[updated[n]].copy()
            else:
                output.poison()
        kernel(*inputs, out=outputs, **self.scalars)
        driver.synchronize(self.device.ordinal)
        return outputs

    def prepare(self) -> None:
        """Do now what needs no compiled kernel, so that a deadline measures the kernel alone."""
        for tensor in self.operator.signature.outputs:
            self.reference.tolerance(tensor, 0)
        _ = self._checked, self._timed

    # Checking

    @cached_property
    def _drawn(self) -> list[NDArray[Any] | Repeated]:
        return drawn_inputs(self.operator.program, self.values, True, given=self.given_for_checking)

    @cached_property
    def reference(self) -> Reference:
        return Reference(self.operator.program, [*map(on_host, self._drawn)], self.values)

    @cached_property
    def _checked(self) -> tuple[list[DeviceArray], list[DeviceArray]]:
        inputs = [*map(_on_device, self._drawn)]
        return inputs, self._outputs(inputs)

    def equip(self, helpers: Helpers) -> None:
        """Take the kernels that a check needs, and compute the baseline."""
        self._comparers = {dtype: Kernel(plan) for dtype, plan in helpers.comparers.items()}
        if helpers.baseline and not excessive_scratch(helpers.baseline.variants[0], self.values, self.device):
            self.baseline = self._call(Kernel(helpers.baseline), self._checked[0], self._outputs(self._checked[0]))

    def verify(self, kernel: Kernel, inner_roundoff: float) -> Mismatch | None:
        """The first wrong element: in tiles against float64, and everywhere against the baseline."""
        outputs = self._call(kernel, *self._checked)
        results = dict(zip(self.operator.signature.outputs, outputs, strict=True))
        for n, (tensor, found) in enumerate(results.items()):
            if mismatch := self._scan(tensor, found, self.baseline[n] if self.baseline else None, inner_roundoff):
                return mismatch
        return self.reference.first_mismatch(lambda tensor, box: results[tensor].numpy(box), inner_roundoff)

    def _scan(
        self, tensor: Tensor, found: DeviceArray, baseline: DeviceArray | None, inner_roundoff: float
    ) -> Mismatch | None:
        """Recheck each mismatch with the baseline in float64. Without a baseline, look only for unwritten elements."""
        relative, absolute = self.reference.tolerance(tensor, inner_roundoff)
        if baseline is None and not relative:
            return None
        if baseline is None:
            baseline, absolute = DeviceArray(found.shape, found.dtype), math.inf
            baseline.fill(0)
        start = 0
        for _ in range(_MOST_FALSE_MISMATCHES):
            scalars = {"relative": 2 * relative, "absolute": absolute} if relative else {}
            firsts = self._comparers[tensor.dtype](found.flat(), baseline.flat(), start=start, **scalars)
            if (first := int(firsts.numpy().min())) >= math.prod(found.shape):
                return None
            box = box_from([int(i) for i in np.unravel_index(first, found.shape)], found.shape)
            if mismatch := self.reference.compare(tensor, box, found.numpy(box), inner_roundoff):
                return mismatch
            start = first + (len(box[-1]) if box else 1)
        self.partly_compared = True
        return None

    # Timing

    @cached_property
    def _timed(self) -> list[tuple[list[DeviceArray], list[DeviceArray]]]:
        inputs = [*map(_on_device, drawn_inputs(self.operator.program, self.values, False, given=self.given))]
        outputs = self._outputs(inputs)
        count = copies_to_rotate(sum({id(array): array.nbytes for array in (*inputs, *outputs)}.values()))
        copies = ([array.copy() for array in inputs] for _ in range(count - 1))
        return [(inputs, outputs), *((own, self._outputs(own)) for own in copies)]

    def time(self, kernels: Sequence[Kernel], rounds: int, seconds: float) -> list[float]:
        """Each kernel's time per call, in seconds, with another kernel between the calls."""
        sets = self._timed

        def work(kernel: Kernel) -> Work:
            def enqueue(number: int, stream: int) -> None:
                inputs, outputs = sets[number % len(sets)]
                kernel(*inputs, out=outputs, stream=stream, **self.scalars)

            return enqueue

        return spaced_times([*map(work, kernels)], self.device.ordinal, rounds, seconds)
