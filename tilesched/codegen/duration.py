"""A rough estimate of how long one block of a launch works, for the warning about a launch that underfills the GPU."""

from tilesched.arch.catalogue import instruction_of
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import ONE, ZERO, Expr, const, maximum, product
from tilesched.ir.program import operations
from tilesched.ir.rewrite import loads
from tilesched.lower.unit import Unit

_LANES = 128  # of an SM
_LONGEST_BOUND = 2**24  # a greater bound comes from a type, and says nothing of the data


def block_nanoseconds(unit: Unit) -> Expr:
    """The longer of a block's arithmetic and its global memory traffic, at one SM's peak rates, before lowering."""
    device, buffers = unit.target.device, unit.storage.buffers
    tensor: Expr = ZERO
    scalar: Expr = ZERO
    bits: Expr = ZERO
    for op, path in operations(unit.body):
        trips = product(_count(x.typical or x.stop - x.start) for x in path if x.kind not in ("block", "cluster"))
        points = product(_count(axis.size) for axis in op.axes) * trips
        if instruction_of(op).kind:
            tensor += points
        elif instruction_of(op).issuer == "each":
            scalar += points
        accesses = [(x.buffer, x.variables) for x in op.reads] + [(op.name, frozenset(x.var for x in op.spatial))]
        for name, used in accesses:
            if buffers[name].memory == "global":
                bits += product(_count(x.size) for x in op.axes if x.var in used) * trips * BITS[buffers[name].dtype]
    cycles = maximum(tensor // device.tensor_rate + scalar // _LANES, bits // (8 * device.fetch_rate))
    return cycles * 1000 // round(device.clock / 1e6)


def _count(extent: Expr) -> Expr:
    """An extent in the call's sizes alone: its bound if it depends on the tile or on data, and 1 if it has none."""
    if not loads(extent) and all(var.kind in ("size", "scalar") for var in extent.variables):
        return extent
    return const(extent.high) if extent.high < _LONGEST_BOUND else ONE
