"""`flex_attention`: attention whose score and mask functions are subgraphs."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
import torch._higher_order_ops.flex_attention

from tilesched.autotune.backend.aten.attention import TOKENS_FIRST, attend, is_empty, operands
from tilesched.autotune.backend.aten.reductions import reduced
from tilesched.autotune.backend.aten.table import TABLE, Context, converted, number
from tilesched.autotune.backend.graph.gradients import Differentiated
from tilesched.autotune.backend.graph.values import Value, compute
from tilesched.ir.dtypes import arithmetic_type
from tilesched.ir.expr import FALSE, TRUE, Const, Expr, all_of, call, equal, less, select, wrap

_WHOLE = 2**30  # the block size of a call without a block mask


def _listed(c: Context, counts: Value | None, blocks: Value | None, columns: Expr) -> Value | None:
    """Whether a list of key blocks has each key block."""
    if not (counts and blocks):
        return None

    def has(i: list[Expr]) -> Expr:
        return all_of([less(i[4], counts.at(i[:3])), equal(blocks.at([*i[:3], i[4]]), i[3])])

    found = reduced(c, compute((*counts.shape, columns, blocks.shape[3]), "bool", has), [4], "max")
    return found.reshaped(found.shape[:4])


def _mask(c: Context, k: Value, block_mask: Sequence[Any], captured: Sequence[Any]) -> Callable[[list[Expr]], Expr]:
    """A pair counts if its block is listed as full, or if that is listed and the mask function keeps it."""
    rows, columns, function = block_mask[-3:]
    count = (k.shape[2] + columns - 1) // columns
    count = c.builder.sizes.variable_for(count) if count.children else count
    lists = [] if rows == columns == _WHOLE else [_listed(c, block_mask[n], block_mask[n + 1], count) for n in (2, 4)]

    def keeps(at: list[Expr]) -> Expr:
        kept = converted(c.inline(function, [*(Value((), x, "int32") for x in at), *captured]), "bool").expr
        block = [at[0], at[1], at[2] // rows, at[3] // columns]
        partial, full = [x.broadcast_at(block) if x else FALSE for x in lists] or (TRUE, FALSE)
        return call("and", kept, call("or", partial, full))

    return keeps


def _function(c: Context, score_function: Any, keeps: Any, scale: float, order: Sequence[int]) -> Callable[..., Any]:
    def forward(q: Value, k: Value, v: Value, *captured: Any) -> list[Value]:
        def score(x: Expr, at: list[Expr]) -> Expr:
            scaled = Value((), x * number(scale, x.dtype), x.dtype)
            logit = c.inline(score_function, [scaled, *(Value((), index, "int32") for index in at), *captured])
            return select(keeps(at), number(logit.expr, x.dtype), wrap(-math.inf, x))

        result, peak, total = attend(c.builder, q, k, v, score, order)
        lse = select(is_empty(peak), peak.expr, (peak.expr + call("log", total.expr)) * (1 / math.log(2)))
        return [result, c.builder.rigid(peak.axes, lse, peak.dtype), peak]

    return forward


def _flex(c: Context, q: Value, k: Value, v: Value, score: Any, block_mask: Any, scale: float, *rest: Any) -> Any:
    tensors, order = operands(c.builder, q, k, v), c.order if c.is_exposed else TOKENS_FIRST
    forward = _function(c, score, _mask(c, k, block_mask, rest[2]), scale, order)
    with c.builder.anchoring(c.switches.matmul_tf32 and q.dtype == "float32"):
        result, lse, peak = forward(*tensors, *rest[1])
    return result, lse, replace(peak, expr=peak.expr * (1 / math.log(2)))


def _flex_backward(c: Context, q: Value, k: Value, v: Value, result: Value, lse: Value, *rest: Any) -> Any:
    seed, lse_seed, score, _, block_mask, scale, _, captured, for_mask = rest
    wide, builder = arithmetic_type(q.dtype), c.builder
    seed = seed or replace(result, expr=number(0, q.dtype))
    seed, result, *tensors = operands(builder, seed, result, q, k, v)
    seeds = [seed] if not lse_seed or lse_seed.expr is Const(0.0, wide) else [seed, lse_seed]
    trained = [n for n, example in enumerate(c.example(3)) if example is not None]
    function = _function(c, score, _mask(c, k, block_mask, for_mask), scale, TOKENS_FIRST)

    def forward(q: Value, k: Value, v: Value, *own: Value) -> list[Value]:
        given = dict(zip(trained, own, strict=True))
        return list(function(q, k, v, *(given.get(n, x) for n, x in enumerate(captured)))[: len(seeds)])

    arguments = [*tensors, *(captured[n] for n in trained)]
    orders = [*[TOKENS_FIRST] * 3, *(range(x.rank) for x in arguments[3:])]
    passes = Differentiated(builder, forward, arguments, orders, range(len(arguments)), c.switches.deterministic)
    natural = select(is_empty(lse), wrap(math.inf, lse.expr), lse.expr * math.log(2))
    saved = {"lse": replace(lse, expr=natural), "lse_factor": replace(lse, expr=number(1, wide))}
    with builder.anchoring(c.switches.matmul_tf32 and q.dtype == "float32"):
        found = passes.backward(seeds, [result, lse], saved)
    others = dict(zip(trained, found[3:], strict=True))
    return *found[:3], tuple(others.get(n) for n in range(len(captured)))


TABLE[torch.ops.higher_order.flex_attention] = _flex
TABLE[torch.ops.higher_order.flex_attention_backward] = _flex_backward
