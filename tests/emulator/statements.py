"""Statements as steps: functions of a warp and its active lanes. A step that may wait returns a generator."""

import numpy as np

from tests.emulator import (  # noqa: F401 (each adds to the table)
    barriers,
    compression,
    cp_async,
    instructions,
    launch_control,
    mma_sync,
    polling,
    ranks,
    tcgen05,
    tcgen05_mma,
    tma,
    wgmma,
)
from tests.emulator.memory import Fault
from tests.emulator.scalars import RegisterArray, define, is_vector, poison, reader, writer
from tests.emulator.table import step_of
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Var
from tilesched.ir.lowered.thread import Assign, Branch, Pin, Ptx, Registers, While
from tilesched.ir.program import For, If, Let


def compile_body(body):
    steps = [_compile(node) for node in body if not isinstance(node, Pin)]

    def run(warp, mask):
        for step in steps:
            if waits := step(warp, mask):
                yield from waits

    return run


def _compile(node):
    match node:
        case Ptx(opcode, operands):
            return step_of(opcode, operands)
        case Registers(name, dtype, count):
            return _declare(name, [poison(dtype)] * count)
        case Assign(target, value):
            put, get = writer(target), reader(value)
            return lambda warp, mask: put(warp.values, get(warp.values), mask)
        case Let(var, value):
            get = reader(value)
            return lambda warp, mask: _define(warp, var, get(warp.values), mask)
        case If(body, condition):
            get, run = reader(condition), compile_body(body)
            return lambda warp, mask: (taken := _narrowed(mask, get(warp.values))) is not None and run(warp, taken)
        case Branch(arms):
            return _branch([(reader(condition), compile_body(arm)) for condition, arm in arms])
        case While(body, condition):
            return _while(reader(condition), compile_body(body))
        case For(body, var, stop, start, step):
            return _for(var, reader(start), reader(stop), reader(step), compile_body(body))
    raise NotImplementedError(type(node).__name__)


def _declare(name, poisoned):
    def step(warp, mask):
        # In place, so that an instruction still in flight meets the array's next use.
        array = warp.values.setdefault(name, RegisterArray())
        array[:], array.mask = poisoned, mask

    return step


def _define(warp, var: Var, value, mask):
    if var.dtype == INDEX:
        active = value[mask].tolist() if is_vector(value) else [int(value)]
        least, greatest = min(active), max(active)
        if least < var.least or greatest > var.greatest:
            raise Fault(f"{var.name} is {least} to {greatest}, outside its range of {var.least} to {var.greatest}")
        value = least if least == greatest else value
    define(warp.values, var, value)


def _narrowed(mask, condition):
    """The lanes of `mask` in which `condition` holds: None for none, and `mask` itself for all."""
    if not is_vector(condition):
        return mask if condition else None
    taken = mask & condition
    count = np.count_nonzero(taken)
    return None if not count else mask if count == np.count_nonzero(mask) else taken


def _branch(arms):
    def step(warp, mask):
        for condition, run in arms[:-1]:
            if (taken := _narrowed(mask, condition(warp.values))) is not None:
                assert taken is mask, "a warp is split between roles"
                return run(warp, mask)
        return arms[-1][1](warp, mask)

    return step


def _while(condition, run):
    def step(warp, mask):
        while (mask := _narrowed(mask, condition(warp.values))) is not None:
            yield from run(warp, mask)

    return step


def _for(var, start, stop, stride, run):
    def step(warp, mask):
        index = start(warp.values)
        while (mask := _narrowed(mask, index < stop(warp.values))) is not None:
            _define(warp, var, index, mask)
            yield from run(warp, mask)
            index = index + stride(warp.values)

    return step
