"""The tile program: loops around whole-tile operations, with plain sequential meaning.

An operation's indices are always those of the declaration. Scheduling never rewrites them: it narrows
the *window* of each axis and puts loops around the operation. Each buffer is written by one operation,
which goes by the buffer's name.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import Literal, Self

from tilesched.ir.dtypes import arithmetic_type, integer_range, is_float
from tilesched.ir.expr import ONE, TRUE, ZERO, Expr, Load, Var, all_of, at_most, const, less
from tilesched.ir.reducer import Combiner, Reducer
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.signature import Signature, Tensor

Memory = Literal["global", "shared", "register", "tmem"]
Change = Callable[[Expr], Expr]
FOLDS = ("fold", "fold backward")
"""The combiners of recurrences, which take their steps in order. See `ir/scans/folds.py`."""


@dataclass(frozen=True)
class Buffer(Tensor):
    memory: Memory = "global"
    swizzle: int | None = None
    """The swizzle width in bytes, 0 for none. None leaves it to the compiler."""
    stages: int = 1
    host: str | None = None
    """The buffer whose TMEM this one reuses, once that buffer has been read."""
    declared: str | None = None
    """The narrow float that the declaration gives a reduction, which accumulates in float32 all the same."""
    near: str | None = None
    """For the shift of an online softmax, the running maximum that it follows."""
    cancels: bool = False
    """Whether this buffer is the final rescale factor of online sums, which cancels in their quotients."""
    why: str | None = None
    """Why an intermediate goes through global memory, for the kernel's report."""
    overwritten: bool = False
    """An output may overwrite this input, so all threads that load one element must do so before any goes on."""
    constant: bool = False
    """No kernel that may still be running writes this input, so it can be read before they end."""


@dataclass(frozen=True)
class Axis:
    """`size` indices from `start`. Of these, the ones from 0 to below every limit are valid."""

    var: Var
    start: Expr
    size: Expr
    limits: tuple[Expr, ...]
    reduced: bool = False

    @property
    def edges(self) -> tuple[Expr, ...]:
        """The limits that the window may cross."""
        return tuple(limit for limit in self.limits if not at_most(self.start + self.size, limit))

    def is_valid(self, index: Expr) -> Expr:
        floor = less(-1, index) if self.start.low < 0 and not self.reduced else TRUE
        return all_of([floor, *(less(index, limit) for limit in self.edges)])

    def changed(self, change: Change) -> Axis:
        return replace(self, start=change(self.start), size=change(self.size), limits=tuple(map(change, self.limits)))


@dataclass(frozen=True)
class Remote:
    """Where a store goes in other GPUs' memory: so many bytes from its own address, or into a fabric endpoint."""

    endpoint: Expr
    offset: Expr
    multicast: bool


@dataclass(frozen=True)
class Store:
    """Where an operation writes its global buffer, if not at its own spatial axes."""

    indices: tuple[Expr, ...]
    when: Expr
    """Other points are not stored. Where this holds, the indices are inside the buffer."""
    extents: tuple[Expr, ...]
    """Of the operation's spatial axes, before any tiling."""
    combiner: str | None = None
    """For a scatter: the buffer starts as this combiner's identity, and an atomic combines each point into it."""
    chunk: Var | None = None
    """The launch is repeated for each value of this scalar, and the buffer keeps what the earlier ones stored."""
    remote: Remote | None = None
    """The caller then fills the buffer. For one GPU alone, the meaning is the same as without."""
    partial: bool = False
    """The buffer is an output that updates an input, and keeps that input's elements wherever nothing is stored."""

    @property
    def expressions(self) -> tuple[Expr, ...]:
        return *self.indices, self.when, *((self.remote.endpoint, self.remote.offset) if self.remote else ())

    def changed(self, change: Change) -> Store:
        remote = self.remote and Remote(change(self.remote.endpoint), change(self.remote.offset), self.remote.multicast)
        return replace(self, indices=tuple(map(change, self.indices)), when=change(self.when), remote=remote)


class Statement:
    def changed(self, change: Change) -> Self:
        """This statement with `change` applied to each of its expressions."""
        return self


Body = tuple[Statement, ...]


@dataclass(frozen=True)
class Operation(Statement):
    """`name[spatial axes] = value`, or with a combiner, the reduction of `value` over the reduced axes."""

    name: str
    axes: tuple[Axis, ...]
    value: Expr
    combiner: Combiner | None = None
    fresh: Expr = TRUE
    """Whether a reduction starts from its identity, or else from what the buffer holds."""
    instruction: str | None = None
    role: str | None = None
    rescale: Expr | None = None
    """The factor that multiplies a running sum before each step of the loop that computes it."""
    initial: Expr | None = None
    """What a reduction that a loop carries starts from, if not its identity."""
    lazy: bool = False
    """Lazy rescale: the rescale factor is usually 1, or this maximum rarely grows, so warps may skip the update."""
    delayed_after: str | None = None
    """Issue this operation an iteration late, after the one named. Like `ping_pong`, this changes no result."""
    ping_pong: bool = False
    swapped: bool = False
    """Swap A and B: the matmul's columns become the instruction's M."""
    store: Store | None = None
    polynomial: int = 0
    """Of each 16 columns, so many take their exponentials from a polynomial, in place of `ex2`."""

    @cached_property
    def spatial(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if not axis.reduced)

    @cached_property
    def reduced(self) -> tuple[Axis, ...]:
        return tuple(axis for axis in self.axes if axis.reduced)

    @cached_property
    def expressions(self) -> tuple[Expr, ...]:
        bounds = (e for axis in self.axes for e in (axis.start, axis.size, *axis.limits))
        store = self.store.expressions if self.store else ()
        parameters = self.combiner.parameters if isinstance(self.combiner, Reducer) else ()
        return self.value, *bounds, self.rescale or ZERO, self.initial or ZERO, *store, *parameters

    @cached_property
    def reads(self) -> list[Load]:
        return loads(*self.expressions)

    @property
    def written_at(self) -> tuple[Expr, ...]:
        return self.store.indices if self.store else tuple(axis.var for axis in self.spatial)

    @property
    def is_stored(self) -> Expr:
        return self.store.when if self.store else TRUE

    @property
    def is_atomic(self) -> bool:
        return bool(self.store and self.store.combiner)

    @property
    def is_remote(self) -> bool:
        return bool(self.store and self.store.remote)

    @property
    def is_partial(self) -> bool:
        return bool(self.store and self.store.partial)

    @cached_property
    def sources(self) -> tuple[str, ...]:
        return tuple(dict.fromkeys(load.buffer for load in self.reads))

    def is_carried_by(self, loop: For) -> bool:
        """Whether the iterations of `loop` are steps of this operation's reduction."""
        moved = [axis.reduced for axis in self.axes if loop.var in axis.start.variables]
        return bool(moved) and all(moved)

    def changed(self, change: Change) -> Self:
        axes = tuple(axis.changed(change) for axis in self.axes)
        rescale, store = self.rescale and change(self.rescale), self.store and self.store.changed(change)
        value, fresh, initial = change(self.value), change(self.fresh), self.initial and change(self.initial)
        return replace(self, axes=axes, value=value, fresh=fresh, rescale=rescale, initial=initial, store=store)


@dataclass(frozen=True)
class Nest(Statement):
    body: Body

    @cached_property
    def _index(self) -> _Index:
        """The index of this nest as a top-level statement, reused by later programs that leave it unchanged."""
        return _Index((self,))

    def __getstate__(self) -> dict[str, object]:
        """Drop the cached index: it holds object ids, which are wrong in a copy."""
        return {name: value for name, value in vars(self).items() if name != "_index"}


@dataclass(frozen=True)
class For(Nest):
    var: Var
    stop: Expr
    start: Expr = ZERO
    step: Expr = ONE
    kind: Literal["serial", "unroll", "block", "cluster", "launch", "scan"] = "serial"
    persistent: bool = False
    dynamic: bool = False
    """A persistent block takes whichever tile is free next, by cluster launch control or from an atomic counter."""
    band: int = 0
    """Rasterization: blocks visit this many iterations of this loop for each iteration of the next block loop."""
    paired: bool = False
    """The two blocks of this cluster loop are a CTA pair, and run one 2-CTA MMA."""
    typical: Expr | None = None
    """For estimates of time, the mean extent of a loop that takes it from a table."""

    def changed(self, change: Change) -> Self:
        body = tuple(statement.changed(change) for statement in self.body)
        return replace(self, body=body, start=change(self.start), stop=change(self.stop), step=change(self.step))


@dataclass(frozen=True)
class If(Nest):
    condition: Expr

    def changed(self, change: Change) -> Self:
        body = tuple(statement.changed(change) for statement in self.body)
        return replace(self, body=body, condition=change(self.condition))


@dataclass(frozen=True)
class Let(Statement):
    var: Var
    value: Expr

    def changed(self, change: Change) -> Self:
        return replace(self, value=change(self.value))


@dataclass(frozen=True)
class Alloc(Statement):
    """New storage for a window of an on-chip buffer, until its last use in the same body."""

    name: str
    origin: tuple[Expr, ...]
    shape: tuple[Expr, ...]

    def changed(self, change: Change) -> Self:
        return replace(self, origin=tuple(map(change, self.origin)), shape=tuple(map(change, self.shape)))


@dataclass(frozen=True)
class Role:
    name: str
    warps: int
    registers: int | None = None
    replicas: int = 1
    """Copies of the role, each with `warps` warps and an equal share of the rows."""


Path = tuple[For, ...]


class _Index:
    """The operations and loops in some statements, by name and in program order."""

    def __init__(self, body: Body) -> None:
        self.operations: dict[str, Operation] = {}
        self.paths: dict[str, Path] = {}
        self.loops: dict[str, For] = {}
        self.inner: set[int] = set()  # by identity
        for node, path in descend(body):
            self.inner.add(id(node))
            if isinstance(node, Operation):
                self.operations[node.name], self.paths[node.name] = node, path
            elif isinstance(node, For):
                self.loops[node.var.name] = node


@dataclass(frozen=True)
class Program:
    signature: Signature
    buffers: tuple[Buffer, ...]
    body: Body
    roles: tuple[Role, ...] = ()
    fallback: Program | None = None
    """Extra launches that recompute the outputs when the data does not suit the instructions (see `signs.py`). They
    share the program's global buffers, and do not change its meaning."""

    @cached_property
    def by_name(self) -> dict[str, Buffer]:
        return {buffer.name: buffer for buffer in self.buffers}

    @cached_property
    def in_tmem(self) -> tuple[Buffer, ...]:
        return tuple(buffer for buffer in self.buffers if buffer.memory == "tmem")

    @cached_property
    def operations(self) -> dict[str, Operation]:
        found: dict[str, Operation] = {}
        for node in self.body:
            if isinstance(node, Operation):
                found[node.name] = node
            elif isinstance(node, Nest):
                found |= node._index.operations
        return found

    @cached_property
    def positions(self) -> dict[str, int]:
        """Each operation's position in program order."""
        return dict(zip(self.operations, count(), strict=False))

    @cached_property
    def paths(self) -> dict[str, Path]:
        """The loops around each operation, outermost first."""
        found: dict[str, Path] = dict.fromkeys(self.operations, ())
        for nest in self._nests:
            found |= nest._index.paths
        return found

    @cached_property
    def loops(self) -> dict[str, For]:
        found: dict[str, For] = {}
        for nest in self._nests:
            found |= nest._index.loops
        return found

    @cached_property
    def _nests(self) -> list[Nest]:
        return [node for node in self.body if isinstance(node, Nest)]

    def _around(self, statement: Statement) -> list[int]:
        """The positions of the top-level statements that are `statement`, or hold it."""
        key = id(statement)
        return [n for n, x in enumerate(self.body) if x is statement or (isinstance(x, Nest) and key in x._index.inner)]

    def path_to(self, loop: For) -> Path:
        """The loops around `loop`, then itself."""
        return next((*path, loop) for node, path in descend(self.body[n] for n in self._around(loop)) if node is loop)

    def readers(self, name: str) -> list[Operation]:
        """The operations that read `name`, in program order."""
        names = self._readers.get(name, ())
        ordered = sorted(names, key=self.positions.__getitem__) if len(names) > 1 else names
        return [self.operations[reader] for reader in ordered]

    @cached_property
    def _readers(self) -> dict[str, set[str]]:
        found: dict[str, set[str]] = {}
        for op in self.operations.values():
            for source in op.sources:
                found.setdefault(source, set()).add(op.name)
        return found

    def _readers_in(self, later: Program, changed: Iterable[str]) -> dict[str, set[str]]:
        """The `_readers` of a program that differs only in the operations `changed`."""
        found = self._readers
        for name in changed:
            old, new = self.operations.get(name), later.operations.get(name)
            for source in set(old.sources if old else ()) ^ set(new.sources if new else ()):
                found = dict(found) if found is self._readers else found
                found[source] = found.get(source, set()) ^ {name}
        return found

    def is_running(self, name: str, readers: Iterable[Operation] | None = None) -> bool:
        """Whether a reduction is read inside its own loop, before it is complete: by `readers`, or by any."""
        op = self.operations.get(name)
        inside = {x.var for r in readers or self.readers(name) for x in self.paths[r.name]}
        return op is not None and any(op.is_carried_by(loop) and loop.var in inside for loop in self.paths[name])

    def is_padded(self, name: str) -> bool:
        """Whether a stage holds values beyond its edge, on which its readers rely."""
        axes = self.operations[name].spatial if name in self.operations else ()
        return not all(
            any(at_most(limit, extent) for limit in axis.limits)
            for axis, extent in zip(axes, self.extents(name), strict=False)
        )

    def extents(self, name: str) -> tuple[Expr, ...]:
        """Those of a stage's spatial axes, before any tiling."""
        op = self.operations.get(name)
        return op.store.extents if op and op.store else self.by_name[name].shape

    def outlives(self, op: Operation, loop: For) -> bool:
        """Whether `op` writes a piece in each iteration of `loop`, and the pieces are needed after it."""
        paths = (self.paths[reader.name] for reader in self.readers(op.name))
        read_later = any(loop.var not in [outer.var for outer in path] for path in paths)
        return not op.is_carried_by(loop) and (read_later or self.by_name[op.name].memory == "global")

    def is_output(self, name: str) -> bool:
        return any(tensor.name == name for tensor in self.signature.outputs)

    def replaced(self, old: Statement, *new: Statement) -> Program:
        """This program with `old` replaced by `new`. Only the top-level statement around `old` is rebuilt."""
        body = list(self.body)
        for n in reversed(self._around(old)):
            body[n : n + 1] = transform((body[n],), lambda node: new if node is old else None)
        program = Program(self.signature, self.buffers, tuple(body), self.roles)
        if "_readers" in vars(self):
            vars(program)["_readers"] = self._readers_in(program, {op.name for op, _ in operations((old, *new))})
        return program._with_caches_of(self, "by_name", "in_tmem")

    def with_buffer(self, buffer: Buffer) -> Program:
        by_name = self.by_name | {buffer.name: buffer}
        program = Program(self.signature, tuple(by_name.values()), self.body, self.roles)
        vars(program)["by_name"] = by_name
        return program._with_caches_of(self, "operations", "positions", "paths", "loops", "_readers")

    def _with_caches_of(self, other: Program, *tables: str) -> Program:
        """Reuse the cached properties `tables` that `other` has computed. They must be valid for both programs."""
        vars(self).update((name, vars(other)[name]) for name in tables if name in vars(other))
        return self


def descend(body: Iterable[Statement], path: Path = ()) -> Iterator[tuple[Statement, Path]]:
    """Every statement in program order, with the loops around it."""
    for node in body:
        yield node, path
        if isinstance(node, Nest):
            yield from descend(node.body, (*path, node) if isinstance(node, For) else path)


def operations(body: Iterable[Statement]) -> Iterator[tuple[Operation, Path]]:
    return ((node, path) for node, path in descend(body) if isinstance(node, Operation))


def chunk_variable(body: Iterable[Statement]) -> Var | None:
    """The scalar that numbers the chunks, if some launches are repeated."""
    return next((op.store.chunk for op, _ in operations(body) if op.store and op.store.chunk), None)


def transform(body: Body, change: Callable[[Statement], Iterable[Statement] | None]) -> Body:
    """Replace each statement for which `change` returns some, and look inside the others."""
    result: list[Statement] = []
    for node in body:
        new = change(node)
        if new is None and isinstance(node, Nest):
            inner = transform(node.body, change)
            same = len(inner) == len(node.body) and all(a is b for a, b in zip(inner, node.body, strict=True))
            new = [node if same else replace(node, body=inner)]
        result.extend([node] if new is None else new)
    return tuple(result)


def transform_bodies(
    body: Body, change: Callable[[Body, Nest | None], Iterable[Statement]], owner: Nest | None = None
) -> Body:
    """Apply `change` to every body with the statement that owns it, innermost first."""
    inner = [replace(n, body=transform_bodies(n.body, change, n)) if isinstance(n, Nest) else n for n in body]
    return tuple(change(tuple(inner), owner))


def assign(body: Body, values: Mapping[Var, Expr]) -> Body:
    return tuple(node.changed(lambda e: substitute(e, values)) for node in body)


def common_path(paths: Iterable[Path]) -> Path:
    levels = list(zip(*paths, strict=False))
    shared = next((i for i, loops in enumerate(levels) if len({loop.var for loop in loops}) > 1), len(levels))
    return tuple(loops[0] for loops in levels[:shared])


def identity(combiner: Combiner, dtype: str) -> Expr:
    """What a reduction into a buffer of `dtype` starts from."""
    if isinstance(combiner, Reducer):
        return combiner.identity
    least, greatest = (-math.inf, math.inf) if is_float(dtype) else integer_range(dtype)
    value = {"add": 0, "mul": 1, "max": least, "min": greatest, "and": True, "or": False}[combiner]
    return const(value, arithmetic_type(dtype))
