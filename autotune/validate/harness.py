"""Check and time kernels on the GPU, in buffers that the harness owns."""

import math
from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tilesched.autotune.validate.bundle import excessive_scratch
from tilesched.autotune.validate.inputs import random_inputs
from tilesched.autotune.validate.reference import Mismatch, Reference, box_from
from tilesched.codegen.build import make_plan
from tilesched.frontend.operator import Operator
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import product
from tilesched.ir.rewrite import loads
from tilesched.ir.signature import Tensor, Values
from tilesched.runtime import driver
from tilesched.runtime.kernel import Kernel
from tilesched.runtime.memory import DeviceArray
from tilesched.runtime.timing import Stopwatch, Work
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedule.schedule import Schedule
from tilesched.schedules.ops.difference import NOWHERE, first_difference

_MOST_PLAIN_POINTS = 1e12  # about a second of the plain schedule
_USUAL_COPIES, _MEMORY_SHARE = 16, 40
_MOST_COPIES = 32
_MOST_FALSE_MISMATCHES = 16


def _plain_kernel(operator: Operator, target: str) -> Kernel:
    schedule_plainly(schedule := Schedule(operator, target))
    return Kernel(make_plan(schedule))


@cache
def _comparer(dtype: str, target: str) -> Kernel:
    return _plain_kernel(first_difference(dtype), target)


@cache
def _stopwatch(device: int) -> Stopwatch:
    return Stopwatch()


def copies_to_rotate(total_bytes: int) -> int:
    """How many copies of the arguments to rotate among, so that every call finds the L2 cache cold."""
    device, size = driver.current_device(), max(total_bytes, 1)
    # A kernel can have a large operand evicted first. Its small ones would then stay, however large the set.
    affordable = min(_USUAL_COPIES, device.memory_bytes // _MEMORY_SHARE // size)
    return min(max(math.ceil(2 * device.cache_bytes / size), affordable), _MOST_COPIES)


class Harness:
    """Checks and times kernels of one operator at one size, on copies of `inputs`, and random ones for the rest.

    With `checked_inputs`, it checks with those instead.
    """

    def __init__(
        self,
        operator: Operator,
        target: str,
        values: Values,
        inputs: Sequence[NDArray[Any] | None] | None = None,
        checked_inputs: Sequence[NDArray[Any] | None] = (),
    ) -> None:
        self.operator, self.target, self.values, self.given = operator, target, values, inputs
        self.given_for_checking = checked_inputs or inputs
        self.scalars = {variable.name: value for variable, value in values.items()}
        self.device = driver.current_device()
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
        """Do now all that does not depend on the kernel, so that a deadline measures the kernel alone."""
        for tensor in self.operator.signature.outputs:
            self.reference.tolerance(tensor, 0)
            _comparer(tensor.dtype, self.target)
        _ = self.baseline, self._timed

    # Checking

    @cached_property
    def reference(self) -> Reference:
        program = self.operator.program
        return Reference(program, random_inputs(program, self.values, True, given=self.given_for_checking), self.values)

    @cached_property
    def _checked(self) -> tuple[list[DeviceArray], list[DeviceArray]]:
        inputs = [DeviceArray.of(array) for array in self.reference.inputs]
        return inputs, self._outputs(inputs)

    @cached_property
    def baseline(self) -> list[DeviceArray] | None:
        """The whole result by the plain schedule, which shares no tile, pipeline or instruction with a fast one."""
        extents = [product(axis.size for axis in op.axes) for op in self.operator.program.operations.values()]
        if any(loads(e) or not e.variables <= self.values.keys() for e in extents):
            extents = []  # they depend on the data
        if sum(evaluate(e, self.values) for e in extents) > _MOST_PLAIN_POINTS:
            return None
        kernel = _plain_kernel(self.operator, self.target)
        if excessive_scratch(kernel.plan.variants[0], self.values, self.device):
            return None
        return self._call(kernel, self._checked[0], self._outputs(self._checked[0]))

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
            first = int(
                _comparer(tensor.dtype, self.target)(found.flat(), baseline.flat(), start=start, **scalars)
                .numpy()
                .min()
            )
            if first == NOWHERE:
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
        host = random_inputs(self.operator.program, self.values, False, given=self.given)
        outputs = self._outputs(inputs := [DeviceArray.of(array) for array in host])
        count = copies_to_rotate(sum({id(array): array.nbytes for array in (*inputs, *outputs)}.values()))
        copies = ([array.copy() for array in inputs] for _ in range(count - 1))
        return [(inputs, outputs), *((own, self._outputs(own)) for own in copies)]

    def time(self, kernels: Sequence[Kernel], rounds: int, seconds: float) -> list[float]:
        """Each kernel's time per call, in seconds."""
        sets = self._timed

        def work(kernel: Kernel) -> Work:
            def enqueue(number: int, stream: int) -> None:
                inputs, outputs = sets[number % len(sets)]
                kernel(*inputs, out=outputs, stream=stream, **self.scalars)

            return enqueue

        with driver.using(self.device.ordinal):
            return _stopwatch(self.device.ordinal).compare([work(kernel) for kernel in kernels], rounds, seconds)
