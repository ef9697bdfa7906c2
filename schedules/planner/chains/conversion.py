"""Operands of a chain that memory holds in fewer bits, as a quantized KV cache does. They are dequantized on chip.

A copy brings each step's tile into shared memory as it is stored, and threads convert it there for the tensor cores.
"""

import math
from contextlib import suppress

from tilesched.arch.common.matrices import F8
from tilesched.errors import ScheduleError
from tilesched.ir.dtypes import BITS
from tilesched.ir.expr import Load
from tilesched.ir.matmul.contraction import contraction, factors, is_matmul, unwidened
from tilesched.ir.program import Operation, Program
from tilesched.ir.regions import is_gathered
from tilesched.ir.rewrite import loads
from tilesched.schedule.placement import expanded
from tilesched.schedule.schedule import Schedule
from tilesched.schedule.widening import as_float

_FEWEST_FP8_ROWS, _WIDEST_FP8 = 128, 256


def widen_operands(s: Schedule, name: str, both: bool = False) -> None:
    """Give 16 bits to a matmul's operand of 8 whose partner has more; with `both`, whatever its partner has."""
    parts = factors(s.program.operations[name].value)
    narrow = [x for x in map(as_float, parts) if x]
    types = {unwidened(part).dtype for part in parts if not as_float(part)}
    if len(parts) == 2 and (both or any(BITS[dtype] > 8 for dtype in types)):
        for source in dict.fromkeys(x.buffer for x in narrow):
            with suppress(ScheduleError):  # 16 bits do not hold its values
                s.widen(source, name, "float16" if "float16" in types else "bfloat16")


def widen_chain(s: Schedule, matmuls: list[str]) -> None:
    """Give 16 bits to all operands of a chain, unless `wgmma` can take them as 8-bit floats and gains by that.

    It takes V only transposed, and so a copy, which neither few queries nor a cache of any length would repay.
    """
    ops = [s.program.operations[name] for name in matmuls]
    rows = [x.size.high for x in matmul.m] if (matmul := contraction(ops[0])) else []
    looks_up = any(loads(*x.indices) for op in ops for x in op.reads) or any(loads(op.reduced[-1].size) for op in ops)
    is_fp8 = bool(matmul) and all(x.dtype in F8.elements for x in ops[0].reads) and len(ops) == 2
    is_fp8 &= any(x.dtype in F8.elements for x in ops[-1].reads) and ops[-1].spatial[-1].size.high <= _WIDEST_FP8
    if looks_up or not (is_fp8 and s.target.supports("wgmma") and max(rows, default=0) > _FEWEST_FP8_ROWS):
        for name in matmuls:
            widen_operands(s, name, both=True)


def quantized_source(program: Program, name: str) -> Load | None:
    """The elements of under 16 bits from which an elementwise stage of 16 is computed, one for each of its own."""
    op = program.operations.get(name)
    if op is None or op.combiner or op.store or BITS[op.value.dtype] != 16 or program.is_output(name):
        return None
    value = expanded(program, op.value, _private_stages(program, op))
    indices = loads(*(index for x in loads(value) for index in x.indices))
    data = [x for x in loads(value) if x not in indices and x.indices and x.indices[-1].variables >= {op.axes[-1].var}]
    main = max(data, key=lambda x: math.prod(n.high for n in program.by_name[x.buffer].shape), default=None)
    return main if main and BITS[main.dtype] == 8 and main.indices[-1] is op.axes[-1].var else None


def _private_stages(program: Program, op: Operation) -> list[str]:
    """The elementwise stages of 16 bits or more that only lead to `op`, the latest first."""
    found = [op.name]
    for other in reversed(program.operations.values()):
        is_private = (readers := program.readers(other.name)) and all(x.name in found for x in readers)
        is_elementwise = not (other.combiner or other.store or program.is_output(other.name))
        if is_private and is_elementwise and BITS[other.value.dtype] >= 16 and not program.by_name[other.name].why:
            found.append(other.name)
    return found[1:]


def expose_conversion(s: Schedule, name: str) -> None:
    """Make a dequantized operand one stage, whose quantized elements come from a matrix, gathered if it is paged."""
    if all(map(is_matmul, s.program.readers(name))) and (source := quantized_source(s.program, name)):
        for stage in _private_stages(s.program, s.program.operations[name]):
            s.compute_inline(stage)
        if is_gathered(source):
            s.gather(source.buffer, name)
