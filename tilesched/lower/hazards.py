"""Whether a scheduled program may write an output over an input: a write-after-read analysis.

An earlier launch may read the input anywhere, and a later one nowhere. In the launch that writes the output, the store
of an element must depend on every load of that element whose value is used.
"""

from collections.abc import Iterable
from dataclasses import dataclass

from tilesched.ir.expr import ONE, ZERO, Expr, Load, at_most, counter
from tilesched.ir.program import Axis, For, Operation, Path, Program, common_path, descend, operations
from tilesched.ir.regions import read_window, written_exactly
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.scans.folds import scan_of
from tilesched.ir.signature import Tensor
from tilesched.ir.storage import place
from tilesched.ir.text import show
from tilesched.lower.launches import launch_bodies

# They stand for a reduced axis: one that runs over all of what it indexes, and any other.
_ALL, _SOME = (counter(name, "axis", 2**31) for name in ("#all", "#some"))
Point = tuple[Expr, ...]


@dataclass(frozen=True)
class Verdict:
    hazard: str = ""
    """Why the two cannot be one array. Empty if they can."""
    needs_barrier: bool = False
    """It is safe only if threads that load the same element wait for one another."""


@dataclass(frozen=True)
class Launch:
    ops: tuple[Operation, ...]
    extents: frozenset[str]
    """The buffers that the bounds of its loops read."""
    is_repeated: bool

    def reads(self, name: str) -> bool:
        return name in self.extents or any(name in op.sources for op in self.ops)


class Hazards:
    """The verdicts on one scheduled program."""

    def __init__(self, program: Program) -> None:
        self.program, self.launches = program, list[Launch]()
        for body in launch_bodies(program, place(program)):
            loops = [node for node, _ in descend(body) if isinstance(node, For)]
            names = {op.name for op, _ in operations(body)}
            self.launches.append(
                Launch(
                    tuple(program.operations[name] for name in sorted(names, key=program.positions.__getitem__)),
                    frozenset(x.buffer for loop in loops for x in loads(loop.start, loop.stop)),
                    any(loop.kind in ("launch", "scan") for loop in loops),
                )
            )
        self.launch_of = {op.name: n for n, launch in enumerate(self.launches) for op in launch.ops}

    def verdict(self, output: str, source: str) -> Verdict:
        program, writer, number = self.program, self.program.operations[output], self.launch_of[output]
        if writer.is_remote:
            return Verdict(f"other GPUs write {output}")
        if program.fallback and program.fallback.readers(source):
            return Verdict(f"the launches for negative scales read {source} after {output} is written")
        if any(later.reads(source) for later in self.launches[number + 1 :]):
            return Verdict(f"a later launch reads {source} after {output} is written")
        if not (launch := self.launches[number]).reads(source):
            return Verdict()
        is_carried = any(map(writer.is_carried_by, program.paths[output]))
        if launch.is_repeated or writer.is_atomic or is_carried or scan_of(writer):
            return Verdict(f"{output} is written in several steps, between which {source} is read")
        return _within_launch(program, launch, writer, program.by_name[source])


def _within_launch(program: Program, launch: Launch, writer: Operation, source: Tensor) -> Verdict:
    needs_barrier = False
    for reader in (op for op in launch.ops if source.name in op.sources):
        users = [writer] if reader is writer else _users(program, launch, reader, writer)
        if not launch.extents.isdisjoint(op.name for op in users):
            return Verdict(f"a loop's extent depends on {source.name}")
        points = _points_needed(program, users, writer).get(reader.name, set())
        others = [op for op in users if op is not writer and program.by_name[op.name].memory == "global"]
        for access in (x for x in reader.reads if x.buffer == source.name):
            elements = [_at(reader, point, access, source).indices for point in points]
            if elements and not others and all(_is_stored_element(writer, source, x) for x in elements):
                continue
            if not elements:
                return Verdict(f"{(others or users)[0].name} may read {source.name} after {writer.name} is written")
            is_awaited = any(_is_stored_element(writer, source, x, or_row=True) for x in elements)
            if reader is writer or not is_awaited or not _stays_in_its_tile(program, users, access, writer):
                return Verdict(f"{reader.name} reads {show(access)}, which another thread or block may have written")
            needs_barrier = True
    if source.name in launch.extents:
        return Verdict(f"a loop's extent depends on {source.name}")
    return Verdict(needs_barrier=needs_barrier)


def _users(program: Program, launch: Launch, reader: Operation, writer: Operation) -> list[Operation]:
    """`reader`, and then in program order the operations of its launch that depend on it."""
    found, count = {reader.name}, 0
    while count < (count := len(found)):  # an online reduction reads stages that come after it
        found |= {op.name for op in launch.ops if not (found - {writer.name}).isdisjoint(op.sources)}
    return [reader, *(op for op in launch.ops if op.name in found and op is not reader)]


def _points_needed(program: Program, users: list[Operation], writer: Operation) -> dict[str, set[Point]]:
    """For each of `users`, the elements that one point of `writer` depends on, in terms of the writer's axes."""
    needed: dict[str, set[Point]] = {op.name: set() for op in users}
    if writer.name in needed:
        needed[writer.name].add(tuple(axis.var for axis in writer.spatial))
    position = program.positions
    for op in users:  # what a loop carries from one iteration to the next is not followed
        if any(position[op.name] >= position[x.name] for x in program.readers(op.name) if x.name in needed):
            needed[op.name].add((_SOME,) * len(op.spatial))
    for op in reversed(users):
        for x in (x for x in op.reads if x.buffer in needed and position[x.buffer] < position[op.name]):
            needed[x.buffer] |= {_at(op, point, x, program.by_name[x.buffer]).indices for point in needed[op.name]}
    return needed


def _at(op: Operation, point: Point, access: Load, tensor: Tensor) -> Load:
    """What `access` reads for one element of `op`."""
    values = {axis.var: index for axis, index in zip(op.spatial, point, strict=True)}
    for axis in op.reduced:
        extents = [extent for index, extent in zip(access.indices, tensor.shape, strict=True) if index is axis.var]
        first = substitute(axis.start, {var: ZERO for var in axis.start.variables if var.kind == "loop"})
        is_whole = len(extents) == 1 and first is ZERO and all(at_most(extents[0], end) for end in axis.limits)
        values[axis.var] = _ALL if is_whole and not op.instruction else _SOME
    return Load(access.buffer, tuple(substitute(index, values) for index in access.indices), access.dtype)


def _is_stored_element(writer: Operation, source: Tensor, element: Point, or_row: bool = False) -> bool:
    """Whether `element` is the one that the writer stores or, with `or_row`, all of a row that holds it."""
    triples = zip(element, writer.written_at, source.shape, strict=True)
    return all((a - b).bounds == (0, 0) or extent is ONE or (or_row and a is _ALL) for a, b, extent in triples)


def _stays_in_its_tile(program: Program, users: list[Operation], access: Load, writer: Operation) -> bool:
    """Whether the first of `users` loads each element once, in the iteration of their common loops that stores it."""
    reader, source = users[0], program.by_name[access.buffer]
    scope = common_path(program.paths[op.name] for op in (reader, writer))
    ours, theirs = (program.paths[op.name][len(scope) :] for op in (reader, writer))
    if writer.store or any(loop.kind in ("block", "cluster") for loop in (*ours, *theirs)):
        return False
    if any(scan_of(op) or any(map(op.is_carried_by, scope)) for op in users):
        return False
    if any(role.replicas > 1 for role in program.roles) and any(len(x.spatial) > len(writer.spatial) for x in users):
        return False  # each replica would load a tile that lacks the rows
    is_once = all(axis.size is ONE or access.indices.count(axis.var) == 1 for axis in reader.axes)
    indexing = [axis for axis in reader.axes if axis.var in access.indices]
    if not (is_once and _all_move(ours, indexing) and _all_move(scope, writer.spatial)):
        return False
    kept, written = written_exactly(writer, theirs)
    read = read_window(writer.spatial, source, [(reader, ours)])
    return all(
        not _moves(scope, outer) or (not _moves(kept, outer) and _holds(outer, inner, extent))
        for outer, inner, extent in zip(written, read, source.shape, strict=True)
    )


def _moves(loops: Path, axis: Axis) -> bool:
    variables = {var for e in (axis.start, axis.size, *axis.limits) for var in e.variables}
    return any(loop.var.high > 0 and loop.var in variables for loop in loops)


def _all_move(loops: Path, axes: Iterable[Axis]) -> bool:
    starts = {var for axis in axes for var in axis.start.variables}
    return all(loop.var.high == 0 or loop.var in starts for loop in loops)


def _holds(outer: Axis, inner: Axis, extent: Expr) -> bool:
    """Whether every valid index of `inner` is one of `outer`."""
    ends = (inner.start + inner.size, extent, *inner.limits)
    stops = (outer.start + outer.size, *outer.limits)
    return at_most(outer.start, inner.start) and all(any(at_most(end, stop) for end in ends) for stop in stops)
