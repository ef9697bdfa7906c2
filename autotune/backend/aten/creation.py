"""Tensors that depend on no other: constants and ranges."""

from typing import Any

from tilesched.autotune.backend.aten.table import Context, lowers, number, rounded
from tilesched.autotune.backend.graph.values import Value
from tilesched.ir.dtypes import is_float


def _filled(c: Context, fill: Any) -> Value:
    return c.compute(lambda _: rounded(c.dtype, number(fill, c.dtype)))


@lowers("full", "full_like")
def _full(c: Context, _: Any, fill: Any, *__: Any) -> Value:
    return _filled(c, fill)


@lowers("scalar_tensor")
def _scalar(c: Context, fill: Any, *_: Any) -> Value:
    return _filled(c, fill)


@lowers("empty.memory_format", "empty_strided", "empty_permuted")
def _empty(c: Context, *_: Any) -> Value:
    return _filled(c, 0)


@lowers("arange.start_step")
def _arange(c: Context, start: Any, _: Any, step: Any, *__: Any) -> Value:
    is_whole = not any(isinstance(x, float) or is_float(getattr(x, "dtype", "int64")) for x in (start, step))
    wide = "int64" if is_whole or not is_float(c.dtype) else "float64" if c.dtype == "float64" else "float32"
    return c.compute(lambda i: rounded(c.dtype, number(start, wide) + number(i[0], wide) * number(step, wide)))


@lowers("prims::iota")
def _iota(c: Context, _: Any, start: Any, step: Any, *__: Any) -> Value:
    return _arange(c, start, None, step)
