"""Horizontal fusion: short launches that do not depend on one another become one, whose blocks are shared out."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from tilesched.ir.expr import Expr
from tilesched.ir.program import For, descend, operations
from tilesched.ir.rewrite import loads
from tilesched.ir.signature import Signature
from tilesched.lower.unit import Unit

_MOST_POINTS = 2**24  # a launch costs about as much as a tenth of this work
_MOST_SECTIONS = 8


def fuse_horizontally(units: Sequence[Unit], signature: Signature) -> list[Unit]:
    """Each short launch joins the earliest that it can pass."""
    groups, aliases = list[list[Unit]](), _aliases(signature)
    for unit in units:
        host = None
        for group in reversed(groups) if _is_short(unit) else ():
            if any(other.chunk or _conflict(unit, other, aliases) for other in group):
                break
            if _is_short(group[0]) and len(group) < _MOST_SECTIONS:
                host = group
        if host is None:
            groups.append([unit])
        else:
            host.append(unit)
    return [_fused(group) if group[1:] else group[0] for group in groups]


def sections_of(unit: Unit) -> Iterator[Unit]:
    """The launches that a fused one was made of."""
    first = 0
    for count in unit.sections:
        body, first = unit.body[first : first + count], first + count
        roles = {op.role for op, _ in operations(body)}
        yield replace(unit, body=body, sections=(), roles={x: y for x, y in unit.roles.items() if x in roles})


def _fused(group: Sequence[Unit]) -> Unit:
    return replace(
        group[-1],
        storage=replace(group[-1].storage, buffers={x: y for unit in group for x, y in unit.storage.buffers.items()}),
        roles={name: role for unit in group for name, role in unit.roles.items()},
        body=tuple(node for unit in group for node in unit.body),
        sections=tuple(len(unit.body) for unit in group),
    )


def _loops(unit: Unit) -> list[For]:
    return [node for node, _ in descend(unit.body) if isinstance(node, For)]


def _is_short(unit: Unit) -> bool:
    """Whether it is brief, and only threads work in it, each block on one tile."""
    points = 0
    for op, path in operations(unit.body):
        if op.instruction or op.is_remote:
            return False
        points = max(points, math.prod(x.stop.high for x in path) * math.prod(x.size.high for x in op.axes))
    is_plain = not any(x.persistent or x.kind in ("cluster", "scan") or loads(x.stop) for x in _loops(unit))
    return is_plain and not unit.chunk and len(unit.roles) == 1 and 0 < points <= _MOST_POINTS


def _aliases(signature: Signature) -> dict[str, list[str]]:
    """For each output, the inputs whose memory it may have: by a declared update, or else by `out=`."""
    updates = dict(signature.updates)
    free = [x for x in signature.inputs if x.name not in updates.values()]
    alike = {x.name: [y.name for y in free if (x.shape, x.dtype) == (y.shape, y.dtype)] for x in signature.outputs}
    return alike | {output: [source] for output, source in updates.items()}


def _conflict(a: Unit, b: Unit, aliases: Mapping[str, list[str]]) -> bool:
    def written(unit: Unit) -> set[str]:
        return {name for op, _ in operations(unit.body) for name in (op.name, *aliases.get(op.name, ()))}

    def used(unit: Unit) -> set[str]:
        bounds: list[Expr] = [e for loop in _loops(unit) for e in (loop.start, loop.stop)]
        read = [*(x for op, _ in operations(unit.body) for x in op.sources), *(x.buffer for x in loads(*bounds))]
        return {*read, *(op.name for op, _ in operations(unit.body))}

    return not (written(a).isdisjoint(used(b)) and written(b).isdisjoint(used(a)))
