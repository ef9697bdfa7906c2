"""Attention, as the stages of the library's declaration. Its backward pass comes from `vjp`."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from tilesched.autotune.backend import attention_op  # noqa: F401
from tilesched.autotune.backend.aten.table import Context, lowers, number, rounded
from tilesched.autotune.backend.graph.builder import Builder
from tilesched.autotune.backend.graph.gradients import Differentiated
from tilesched.autotune.backend.graph.indices import axis
from tilesched.autotune.backend.graph.values import Unsupported, Value, compute
from tilesched.ir.dtypes import arithmetic_type, is_float
from tilesched.ir.expr import ONE, ZERO, Call, Const, Expr, call, cast, less, select, wrap

Score = Callable[[Expr, list[Expr]], Expr]
"""The logit of a score `q . k`, given its batch, head, query and key."""
TOKENS_FIRST = (0, 2, 1, 3)


def operands(builder: Builder, *tensors: Value) -> list[Value]:
    if not all(is_float(x.dtype) for x in tensors):
        raise Unsupported("it attends to integers")
    return [builder.operand(x, (2, 3), TOKENS_FIRST) for x in tensors]


def attend(builder: Builder, q: Value, k: Value, v: Value, score: Score, order: Sequence[int]) -> list[Value]:
    """The result, laid out in `order`, each row's maximum, and its sum. A row without keys gives zeros."""
    dtype, wide = q.dtype, arithmetic_type(q.dtype)
    b, h, i, j, d, e = map(axis, (*q.shape[:3], k.shape[2], q.shape[3], v.shape[3]))
    rows, pairs = [b, h, i], [b, h, i, j]

    def shared(x: Value) -> list[Expr]:
        batch = ZERO if x.shape[0] is ONE and q.shape[0] is not ONE else b
        return [batch, h if x.shape[1] is q.shape[1] else h // (q.shape[1] // x.shape[1])]

    scores = builder.rigid(pairs, q.at([*rows, d]) * k.at([*shared(k), j, d]), wide, "add", [d])
    logits = builder.rigid(pairs, score(scores.expr, [*pairs]), wide)
    peak = builder.rigid(rows, logits.expr, wide, "max", [j])
    weights = builder.rigid(pairs, call("exp", logits.expr - peak.expr), wide)
    total = builder.rigid(rows, weights.expr, wide, "add", [j])
    weighted = builder.rigid([*rows, e], rounded(dtype, weights.expr) * v.at([*shared(v), j, e]), wide, "add", [j])
    result = select(is_empty(peak), number(0, wide), weighted.expr / total.expr)
    return [replace(builder.rigid([[*rows, e][n] for n in order], result, dtype), axes=(*rows, e)), peak, total]


def is_empty(peak: Value) -> Expr:
    return call("eq", peak.expr, wrap(-math.inf, peak.expr))


def _biased(x: Expr, bias: Expr) -> Expr:
    """A bias of 0 or minus infinity becomes a mask, whose blocks can be skipped."""
    match bias:
        case Const(0.0):
            return x
        case Const(value) if value == -math.inf:
            return wrap(value, x)
        case Call("select", (condition, then, otherwise)) if isinstance(then, Const) or isinstance(otherwise, Const):
            return select(condition, _biased(x, then), _biased(x, otherwise))
    return x + cast(x.dtype, bias)


def _score(bias: Value | None, keep: Value | None, fill: float, causal: bool, scale: Any) -> Score:
    def score(x: Expr, at: list[Expr]) -> Expr:
        x = x * number(scale, x.dtype)
        x = _biased(x, bias.broadcast_at(at)) if bias else x
        x = select(keep.broadcast_at(at), x, wrap(fill, x)) if keep else x
        return select(less(at[3], at[2] + 1), x, wrap(-math.inf, x)) if causal else x

    return score


def _passes(
    c: Context, tensors: Sequence[Value], order: Sequence[int], options: Sequence[Any], wrt: Sequence[int]
) -> Differentiated:
    """`tensors` are Q, K and V, and the bias if it has a gradient."""

    def forward(q: Value, k: Value, v: Value, bias: Value | None = options[0]) -> list[Value]:
        return attend(c.builder, q, k, v, _score(bias, *options[1:]), order)[:1]

    orders = [*[TOKENS_FIRST] * 3, *(range(x.rank) for x in tensors[3:])]
    return Differentiated(c.builder, forward, tensors, orders, wrt, c.switches.deterministic)


@lowers("tilesched::attention")
def _attention(c: Context, q: Value, k: Value, v: Value, *options: Any) -> list[Value | None]:
    builder, tensors = c.builder, operands(c.builder, q, k, v)
    order, is_training = c.order if c.is_exposed else TOKENS_FIRST, c.is_used(1) or c.is_used(2)
    passes = _passes(c, tensors, order, options[:5], range(3)) if is_training else None
    with builder.anchoring(c.switches.matmul_tf32 and q.dtype == "float32"):
        if passes is None:
            return [attend(builder, tensors[0], tensors[1], tensors[2], _score(*options[:5]), order)[0], None, None]
        (result,), saved = passes.forward()
    unused = compute(q.shape[:3], wide := arithmetic_type(q.dtype), lambda _: number(0, wide))
    return [result, saved.get("lse", unused), saved.get("lse_factor", unused)]


@lowers("tilesched::attention_backward")
def _attention_backward(c: Context, seed: Value, result: Value, lse: Value, factor: Value, *rest: Any) -> list[Any]:
    builder, options, wrt = c.builder, rest[3:8], [n for n, is_wanted in enumerate(rest[8]) if is_wanted]
    seed, result, *tensors = operands(builder, seed, result, *rest[:3])
    passes = _passes(c, [*tensors, options[0]] if 3 in wrt else tensors, TOKENS_FIRST, options, wrt)
    with builder.anchoring(c.switches.matmul_tf32 and seed.dtype == "float32"):
        found = dict(zip(wrt, passes.backward([seed], [result], {"lse": lse, "lse_factor": factor}), strict=True))
    return [found.get(n) for n in range(4)]
