"""Find the iterations of a program that a region of its result depends on."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Expr, const
from tilesched.ir.program import Axis, Body, For, Operation, Program, Statement, operations
from tilesched.ir.regions import Span, cover, spans_of, written_window
from tilesched.ir.rewrite import loads
from tilesched.ir.signature import Values

Box = tuple[range, ...]
Piece = tuple[Body, Values]


def demand(
    program: Program, body: Body, values: Values, wanted: Mapping[str, Box]
) -> tuple[list[Piece], dict[str, Box]]:
    """The pieces of `body` to run, in order, and the box of each global buffer that they need."""
    boxes = dict(wanted)
    pieces: list[Piece] = []
    for node in reversed(body):
        found = list(_pieces(program, node, values, boxes))
        for inner, bound in found:
            _add_reads(program, inner, bound, boxes)
        pieces[:0] = found
    return pieces, boxes


def _pieces(program: Program, node: Statement, values: Values, boxes: dict[str, Box]) -> Iterator[Piece]:
    writers = [(op, path) for op, path in operations([node]) if program.by_name[op.name].memory == "global"]
    if writers and not any(op.name in boxes for op, _ in writers):
        return
    for op, _ in writers:
        boxes.setdefault(op.name, (range(0),) * len(op.written_at))
    if isinstance(node, For) and node.kind in ("launch", "scan"):
        boxes.update((op.name, tuple(map(range, program.by_name[op.name].shape_at(values)))) for op, _ in writers)
        yield (node,), values
    elif isinstance(node, Operation) and writers and not node.store:
        narrowed = [_narrowed(axis, span, values) for axis, span in zip(node.spatial, boxes[node.name], strict=True)]
        yield (replace(node, axes=(*narrowed, *node.reduced)),), values
    elif isinstance(node, For) and writers and not loads(node.start, node.stop):
        iterations = np.arange(evaluate(node.start, values), evaluate(node.stop, values))
        needed = np.zeros(len(iterations), bool)
        for op, path in writers:
            window = written_window(op, program.by_name[op.name], path[1:])
            needed |= _overlaps(window, boxes[op.name], {**values, node.var: iterations})
        if any(_looks_back(op, node) for op, _ in operations(node.body)):
            needed = np.logical_or.accumulate(needed[::-1])[::-1]
        for i in iterations[needed].tolist():
            if len(node.body) == 1:
                yield from _pieces(program, node.body[0], {**values, node.var: i}, boxes)
            else:
                yield node.body, {**values, node.var: i}
    else:
        yield (node,), values


def _looks_back(op: Operation, loop: For) -> bool:
    """Whether `op` reduces what the earlier iterations of `loop` have written."""
    is_over_iterations = any(axis.size is loop.var for axis in op.reduced)
    return is_over_iterations and any(x.name in op.sources for x, _ in operations(loop.body))


def _narrowed(axis: Axis, span: range, values: Values) -> Axis:
    start = int(evaluate(axis.start, values))
    first, stop = max(start, span.start), min(start + int(evaluate(axis.size, values)), span.stop)
    return replace(axis, start=const(first), size=const(max(stop - first, 0)))


def _overlaps(window: tuple[Axis, ...], box: Box, values: Values) -> Any:
    overlaps = np.True_
    for axis, span in zip(window, box, strict=True):
        start = evaluate(axis.start, values)
        overlaps = overlaps & (start < span.stop) & (start + evaluate(axis.size, values) > span.start)
    return overlaps


def _add_reads(program: Program, body: Body, values: Values, boxes: dict[str, Box]) -> None:
    for op, path in operations(body):
        for load in (*op.reads, *loads(*(loop.stop for loop in path))):
            buffer = program.by_name[load.buffer]
            if buffer.memory != "global" or load.buffer not in program.operations:
                continue
            spans = [cover(index, spans_of(op, path)) for index in load.indices]
            box = tuple(_clipped(span, extent, values) for span, extent in zip(spans, buffer.shape, strict=True))
            if all(old := boxes.get(load.buffer, box)):
                box = tuple(range(min(a.start, b.start), max(a.stop, b.stop)) for a, b in zip(old, box, strict=True))
            boxes[load.buffer] = box


def _clipped(span: Span | None, extent: Expr, values: Values) -> range:
    size = int(evaluate(extent, values))
    if span is None or loads(span.start, span.size):
        return range(size)
    start = int(evaluate(span.start, values))
    first = min(max(start, 0), size)
    return range(first, max(min(start + int(evaluate(span.size, values)), size), first))
