"""Elementwise operators, with PyTorch's broadcasting and type promotion."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilesched.autotune.backend.aten.table import Context, converted, exact, lowers, number, rounded
from tilesched.autotune.backend.graph.values import Unsupported, Value, indices_of
from tilesched.ir.dtypes import BITS, INDEX, is_float, is_integer
from tilesched.ir.expr import FALSE, Const, Expr, call, cast, const, select, wrap
from tilesched.torch.shapes import dtype_name

_BROADCAST = 4  # an operand is worth a buffer if each of its elements is used so often
_LARGEST_UNROLLED_POWER = 8
_SMALL_EXPONENT = 0.25  # below this, exp(x) - 1 would lose bits


def elementwise(
    c: Context, function: Callable[..., Expr], operands: Sequence[Any], dtype: str | None = None, jumps: bool = False
) -> Value:
    """`function` of the operands in `dtype`, by default the result's. With `jumps`, those are rounded to it first."""
    dtype, builder = dtype or c.dtype, c.builder
    whole = [x for x in operands if isinstance(x, Value) and x.shape == c.shape]
    like = whole[0] if whole else c.compute(lambda _: FALSE)
    indices, points = indices_of(like.axes), builder.points(like.axes)

    def element(x: Any) -> Expr | None:
        if x is None:
            return None
        if not isinstance(x, Value):
            return rounded(dtype, number(x, dtype)) if jumps else number(x, dtype)
        if x.rank and builder.points(x.axes) * _BROADCAST <= points:
            x = builder.before_broadcast(x)
        if not x.rank and not jumps and is_float(dtype) and BITS[dtype] < 32:  # as a number, it is not rounded
            return cast("float32", x.expr)
        return (exact(converted(x, dtype)) if jumps else converted(x, dtype)).broadcast_at(indices)

    result = function(*map(element, operands))
    return Value(like.axes, rounded(c.dtype, result) if is_integer(c.dtype) else result, c.dtype)


def _enter(names: str, function: Callable[..., Expr], jumps: bool = False) -> None:
    lowers(*names.split())(lambda c, *operands: elementwise(c, function, operands, jumps=jumps))


def _add(a: Expr, b: Expr, alpha: Expr) -> Expr:
    return call("or", a, call("and", b, alpha)) if a.dtype == "bool" else a + b * alpha


def _on_booleans(boolean: str, other: str) -> Callable[[Expr, Expr], Expr]:
    return lambda a, b: call(boolean if a.dtype == "bool" else other, a, b)


def _ignoring_nan(extreme: Callable[[Expr, Expr], Expr], a: Expr, b: Expr) -> Expr:
    if not is_float(a.dtype):
        return extreme(a, b)
    return select(call("isnan", a), b, select(call("isnan", b), a, extreme(a, b)))


def _less(a: Expr, b: Any) -> Expr:
    return call("lt", a, wrap(b, a))


def _abs(x: Expr) -> Expr:
    return call("abs", x) if is_float(x.dtype) else x if x.dtype == "bool" else call("max", x, -x)


def _sign(x: Expr) -> Expr:
    zero, one = wrap(0, x), wrap(1, x)
    return x if x.dtype == "bool" else select(_less(zero, x), one, select(_less(x, 0), -one, zero))


def divided(a: Expr, b: Expr) -> Expr:
    is_invertible = isinstance(b, Const) and b.dtype == "float32" and 2**-120 < abs(b.value) < 2**120
    return a * (1 / b.value) if isinstance(b, Const) and is_invertible else a / b  # as PyTorch does on a GPU


def _truncated_remainder(a: Expr, b: Expr) -> Expr:
    if is_float(a.dtype):
        return call("fmod", a, b)
    return a % b - select(call("and", call("ne", a % b, const(0)), call("ne", _less(a, 0), _less(b, 0))), b, const(0))


def _remainder(a: Expr, b: Expr) -> Expr:
    if not is_float(a.dtype):
        return a % b
    rest = call("fmod", a, b)
    differs = call("and", call("ne", rest, wrap(0, a)), call("ne", _less(rest, 0), _less(b, 0)))
    return select(differs, rest + b, rest)


@lowers("div.Tensor_mode", "div.Scalar_mode")
def _divide(c: Context, x: Any, y: Any, mode: str | None) -> Value:
    def whole(a: Expr, b: Expr) -> Expr:
        if not is_float(a.dtype):
            return a // b if mode == "floor" or min(a.low, b.low) >= 0 else (a - _truncated_remainder(a, b)) // b
        if mode == "trunc":
            return call("trunc", rounded(c.dtype, a / b))
        return select(call("eq", b, wrap(0, b)), a / b, call("round", (a - _remainder(a, b)) / b))

    return elementwise(c, divided if mode is None else whole, [x, y], jumps=mode is not None)


def _expm1(x: Expr) -> Expr:
    series = wrap(1, x)
    for n in range(13 if x.dtype == "float64" else 7, 1, -1):
        series = 1 + x * (1 / n) * series
    return select(_less(call("abs", x), _SMALL_EXPONENT), x * series, call("exp", x) - 1)


def _sigmoid(x: Expr) -> Expr:
    return wrap(1, x) / (1 + call("exp", -x))


def _clamp(x: Expr, low: Expr | None, high: Expr | None) -> Expr:
    x = x if low is None else _on_booleans("or", "max")(x, low)
    return x if high is None else _on_booleans("and", "min")(x, high)


def _elu(x: Expr, alpha: Expr, scale: Expr, input_scale: Expr) -> Expr:
    return select(_less(wrap(0, x), x), x * scale, _expm1(x * input_scale) * (alpha * scale))


def _whole(name: str, x: Expr) -> Expr:
    return call(name, x) if is_float(x.dtype) else x


_enter("add.Tensor add.Scalar", _add)
_enter("sub.Tensor sub.Scalar", lambda a, b, alpha: a - b * alpha)
_enter("mul.Tensor mul.Scalar", _on_booleans("and", "mul"))
_enter("div.Tensor div.Scalar true_divide.Tensor", divided)
_enter("remainder.Tensor remainder.Scalar remainder.Scalar_Tensor", _remainder, jumps=True)
_enter("fmod.Tensor fmod.Scalar", _truncated_remainder, jumps=True)
_enter("neg", lambda x: -x)
_enter("abs", _abs)
_enter("sign", _sign)
_enter("reciprocal", lambda x: wrap(1, x) / x)
_enter("maximum", _on_booleans("or", "max"))
_enter("minimum", _on_booleans("and", "min"))
_enter("fmax", partial(_ignoring_nan, _on_booleans("or", "max")))
_enter("fmin", partial(_ignoring_nan, _on_booleans("and", "min")))
_enter("clamp clamp.Tensor hardtanh", _clamp)
_enter("relu", lambda x: call("max", x, wrap(0, x)))
_enter("leaky_relu", lambda x, slope: select(_less(wrap(0, x), x), x, x * slope))
_enter("elu", _elu)
_enter("sigmoid", _sigmoid)
_enter("silu", lambda x: x / (1 + call("exp", -x)))
_enter("expm1", _expm1)
_enter("bitwise_and.Tensor bitwise_and.Scalar", _on_booleans("and", "bitand"))
_enter("bitwise_or.Tensor bitwise_or.Scalar", _on_booleans("or", "bitor"))
_enter("bitwise_xor.Tensor bitwise_xor.Scalar", _on_booleans("ne", "bitxor"))
_enter("bitwise_not", lambda x: call("not", x) if x.dtype == "bool" else -1 - x)
_enter("bitwise_left_shift.Tensor bitwise_left_shift.Tensor_Scalar __lshift__.Scalar", partial(call, "shl"))
_enter("bitwise_right_shift.Tensor bitwise_right_shift.Tensor_Scalar __rshift__.Scalar", partial(call, "shr"))
_enter("copysign.Tensor copysign.Scalar", partial(call, "copysign"))
for _name in "exp exp2 log log2 log10 log1p sqrt rsqrt erf sin cos tan sinh cosh tanh hypot".split():
    _enter(_name, partial(call, _name))
for _name in "asin acos atan atan2 asinh acosh atanh".split():
    _enter(_name, partial(call, _name))
for _name in ("floor", "ceil", "trunc", "round"):
    _enter(_name, partial(_whole, _name), jumps=True)


@lowers("gelu")
def _gelu(c: Context, x: Value, approximate: str) -> Value:
    def gelu(x: Expr) -> Expr:
        if approximate == "tanh":
            return 0.5 * x * (1 + call("tanh", math.sqrt(2 / math.pi) * (x + 0.044715 * x * x * x)))
        return 0.5 * x * (1 + call("erf", x * math.sqrt(0.5)))

    return elementwise(c, gelu, [x])


@lowers("pow.Tensor_Scalar", "pow.Tensor_Tensor", "pow.Scalar")
def _power(c: Context, x: Any, exponent: Any) -> Value:
    def power(a: Expr, b: Expr) -> Expr:
        n = b.value if isinstance(b, Const) and a.dtype != "bool" else math.nan
        if n in range(-_LARGEST_UNROLLED_POWER if is_float(a.dtype) else 0, _LARGEST_UNROLLED_POWER + 1):
            product = wrap(1, a)
            for _ in range(abs(int(n))):
                product = product * a if is_float(a.dtype) else rounded(c.dtype, product * a)
            return product if n >= 0 else wrap(1, a) / product
        if not is_float(a.dtype):
            raise Unsupported("it raises integers to a power that is large or not constant")
        return call("sqrt" if n > 0 else "rsqrt", a) if abs(n) == 0.5 else call("pow", a, b)

    if isinstance(exponent, bool):
        raise Unsupported("its exponent is a boolean, for which PyTorch traces another dtype than it gives")
    return elementwise(c, power, [x, exponent])


@lowers("where.self")
def _where(c: Context, condition: Value, a: Value, b: Value) -> Value:
    a, b = converted(a, c.dtype), converted(b, c.dtype)
    return c.compute(lambda i: select(*(x.broadcast_at(i) for x in (converted(condition, "bool"), a, b))))


def _compare(op: str, mirrored: bool, c: Context, a: Value, b: Any) -> Value:
    def example(x: Any) -> Any:
        x = x.meta["val"] if isinstance(x, torch.fx.Node) else x
        return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x)

    def compared(x: Expr, y: Expr) -> Expr:
        x, y = (cast(INDEX, e) if e.dtype == "bool" else e for e in (x, y))
        return call(op, y, x) if mirrored else call(op, x, y)

    dtype = dtype_name(torch.result_type(*map(example, c.node.args[:2])))
    return elementwise(c, compared, [a, b], dtype, jumps=True)


for _name, _op in {"lt": "lt", "le": "le", "eq": "eq", "ne": "ne", "gt": "lt", "ge": "le"}.items():
    lowers(f"{_name}.Tensor", f"{_name}.Scalar")(partial(_compare, _op, _name != _op))
for _name, _op in {"logical_and": "and", "logical_or": "or", "logical_xor": "ne", "logical_not": "not"}.items():
    lowers(_name)(partial(lambda op, c, *operands: elementwise(c, partial(call, op), operands, "bool"), _op))


@lowers("isnan")
def _isnan(c: Context, x: Value) -> Value:
    return Value(x.axes, call("isnan", x.expr) if is_float(x.dtype) else FALSE, "bool")


@lowers("signbit")
def _signbit(c: Context, x: Value) -> Value:
    sign = call("copysign", wrap(1, x.expr), x.expr) if is_float(x.dtype) else x.expr
    return Value(x.axes, FALSE if x.dtype == "bool" else _less(sign, 0), "bool")


@lowers("isinf")
def _isinf(c: Context, x: Value) -> Value:
    e = exact(x).expr
    return Value(x.axes, call("eq", call("abs", e), wrap(math.inf, e)) if is_float(x.dtype) else FALSE, "bool")
