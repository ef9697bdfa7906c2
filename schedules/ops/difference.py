"""Where two arrays first differ, declared like any operator so that checking a large result needs no copy."""

from typing import Any

from tvm import te

from tilesched.frontend.operator import Operator
from tilesched.ir.dtypes import is_float

NOWHERE = 2**62
_PIECES = 1 << 15


def first_difference(dtype: str) -> Operator:
    """Compare the flat arrays `found` and `expected` from `start` on.

    The output's minimum is the index of the first mismatch, or `NOWHERE`, which is past the end of any array.
    """
    count, start = te.var("count", "int64"), te.var("start", "int64")
    relative, absolute = te.var("relative", "float32"), te.var("absolute", "float32")
    found, expected = (te.placeholder((count,), dtype, name) for name in ("found", "expected"))
    length = (count + _PIECES - 1) // _PIECES
    step = te.reduce_axis((0, length), "step")
    nowhere = te.const(NOWHERE, "int64")

    def first(piece: Any) -> Any:
        at = piece.astype("int64") * length + step
        a, b = (x[at].astype("float32" if is_float(dtype) else "int64") for x in (found, expected))
        same = a.equal(b)
        if is_float(dtype):
            same = te.any(same, te.abs(a - b) <= absolute + relative * te.abs(b), te.all(te.isnan(a), te.isnan(b)))
        return te.min(
            te.if_then_else(te.all(at >= start, at < count), te.if_then_else(same, nowhere, at), nowhere), step
        )

    return Operator([found, expected], [te.compute((_PIECES,), first, "first")], "first_difference")
