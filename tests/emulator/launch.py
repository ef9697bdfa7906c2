"""What the runtime does for a call: place the tensors, test the guards, and launch."""

import math
import random

import numpy as np

from tests.emulator.formats import packed, unpacked
from tests.emulator.machine import Cluster
from tests.emulator.memory import GlobalMemory, require
from tests.emulator.statements import compile_body
from tests.emulator.tma import Im2colMap, PaddingMap, TensorMap
from tilesched.codegen.build import completed
from tilesched.ir.dtypes import byte_count, is_float, is_packed, numpy_type
from tilesched.ir.evaluate import evaluate
from tilesched.lower.expand import global_buffers
from tilesched.lower.passes import lower
from tilesched.runtime.binding import bind_inputs, dense_view, locate
from tilesched.runtime.plan import Scalar
from tilesched.schedule.plain import schedule_plainly
from tilesched.schedule.schedule import Schedule

RESIDENT_CLUSTERS = 2  # so few that the blocks of a persistent launch take several tiles


class UnmetGuard(Exception):
    pass


LOWERED = {}
"""What the current test lowered last, by the program's identity. The entry keeps that program alive."""


def lower_once(schedule):
    """The completed program and its launches. A test that both inspects and runs a schedule lowers it once."""
    if (key := (id(schedule.program), schedule.target.name)) not in LOWERED:
        s = completed(schedule)
        launches = lower(s.program, s.target, s.operator.name)
        LOWERED.clear()
        LOWERED[key] = schedule.program, s.program, launches
    _, program, launches = LOWERED[key]
    return program, list(launches)


def emulate(schedule, /, *inputs, **scalars):
    """What `ts.build(schedule)(*inputs, **scalars)` returns, with the same fallback to the plain schedule."""
    try:
        return run(*lower_once(schedule), *inputs, **scalars)
    except UnmetGuard:
        schedule_plainly(plain := Schedule(schedule.operator, schedule.target))
        return run(*lower_once(plain), *inputs, **scalars)


def run(program, launches, /, *inputs, memory=None, located=(), aliases=(), **scalars):
    """Runs `launches`, the result of lowering `program`. Tensors may be `located` in a `memory` that exists.

    `aliases` are outputs that share an input's memory, as the declared updates do.
    """
    aliases = dict([*program.signature.updates, *aliases])
    signature, memory, regions = program.signature, memory or GlobalMemory(), {}
    values = bind_inputs(signature, [(array.shape, array.dtype.name) for array in inputs], scalars, on_host=True)
    for tensor in global_buffers(program, launches):
        size = byte_count(math.prod(tensor.shape_at(values)), tensor.dtype)
        regions[tensor.name] = regions.get(aliases.get(tensor.name)) or memory.allocate(tensor.name, size)
        locate(values, tensor, dense_view(tensor, values, regions[tensor.name].base))
    values.update(located)

    def contents(tensor):
        region = regions[tensor.name]
        if is_packed(tensor.dtype):
            return unpacked(region.bytes[: region.size], tensor.dtype).reshape(tensor.shape_at(values))
        return region.bytes[: region.size].view(numpy_type(tensor.dtype)).reshape(tensor.shape_at(values))

    for tensor, array in zip(signature.inputs, inputs, strict=True):
        region = regions[tensor.name]
        if is_packed(tensor.dtype):
            region.bytes[: region.size] = array.ravel() if array.dtype == "uint8" else packed(array)
        else:
            contents(tensor)[...] = array
        region.writable = tensor.name in aliases.values()
    if any(contents(tensor).size for tensor in signature.outputs):
        for guard, words in (pair for launch in launches for pair in launch.guards.items()):
            if not evaluate(guard, values):
                raise UnmetGuard(words)
        for launch in launches:
            _launch(launch, memory, regions, values)
    outputs = [contents(tensor) for tensor in signature.outputs]
    require(all((x.view("uint8") < 2).all() for x in outputs if x.dtype == bool), "a bool is neither 0 nor 1")
    return outputs[0] if len(outputs) == 1 else tuple(outputs)


def _launch(lowered, memory, regions, values):
    def argument(recipe):
        if isinstance(recipe, Scalar):
            value = np.array(evaluate(recipe.value, values), recipe.dtype)[()]
            return value if is_float(recipe.dtype) else int(value)
        extents, strides = ([int(evaluate(e, values)) for e in es] for es in (recipe.extents, recipe.strides))
        arguments = regions[recipe.tensor], recipe.element, extents, strides, recipe.box, recipe.swizzle
        if recipe.slides:
            return Im2colMap(*arguments, recipe.slides)
        return (
            PaddingMap(*arguments, recipe.padded_bits) if recipe.padded_bits else TensorMap(*arguments, recipe.floats)
        )

    clusters = int(evaluate(lowered.unit.clusters, values))
    if clusters := min(clusters, RESIDENT_CLUSTERS) if lowered.unit.persistent else clusters:
        parameters = {var: argument(recipe) for var, recipe in lowered.arguments.items()}
        body, order = compile_body(lowered.program.body), random.Random(0)
        capability = lowered.unit.target.capability
        waiting = order.sample(range(clusters), clusters)

        def cancel():
            return waiting.pop() if waiting and order.random() > 0.1 else None

        with np.errstate(all="ignore"):
            while waiting:
                Cluster(lowered.program, capability, memory, parameters, waiting.pop(0), clusters, cancel).run(
                    body, order
                )
