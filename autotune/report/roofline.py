"""The least time that a kernel's matmuls and memory traffic allow, by the cost model's figures for its GPU."""

import warnings
from dataclasses import dataclass

from tilesched.arch.devices import DeviceSpec
from tilesched.autotune.cost_model.candidate import Candidate
from tilesched.autotune.log import Record
from tilesched.errors import TileschedError, TileschedWarning
from tilesched.ir.dataflow import stored_bytes
from tilesched.schedule.schedule import Schedule


@dataclass(frozen=True)
class Roofline:
    tensor_seconds: float
    memory_seconds: float
    device: DeviceSpec

    @property
    def seconds(self) -> float:
        return max(self.tensor_seconds, self.memory_seconds)

    @property
    def bound(self) -> str:
        return "compute" if self.tensor_seconds > self.memory_seconds else "memory"


def flop_rate(device: DeviceSpec) -> float:
    """Of 16-bit matmuls."""
    return 2 * device.tensor_rate * device.sms * device.clock


def roofline(record: Record) -> Roofline | None:
    """None if the schedule does not replay.

    The schedule gives the counts, since a declaration does not show which tiles a mask skips or which rows a gather
    leaves out. However often it reads an input or writes an output, that counts at most once.
    """
    try:
        with warnings.catch_warnings(action="ignore", category=TileschedWarning):
            schedule = Schedule(record.operator, record.target).replay(record.trace)
            launches = Candidate.of(schedule).profiles
    except TileschedError:
        return None
    program, device = record.operator.program, schedule.target.device
    inputs, outputs = (
        sum(stored_bytes(program, tensor.name) for tensor in tensors)
        for tensors in (program.signature.inputs, program.signature.outputs)
    )
    read = min(inputs, sum(p.tiles * p.loaded_bytes for p in launches))
    written = min(outputs, sum(p.tiles * p.stored_bytes for p in launches))
    flops = 2 * sum(p.tiles * p.multiply_adds for p in launches)
    return Roofline(flops / flop_rate(device), (read + written) / device.memory_bandwidth, device)
