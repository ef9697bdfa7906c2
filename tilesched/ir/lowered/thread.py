"""The program of one thread: scalar statements and PTX instructions, and a builder for them."""

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace

from tilesched.ir.dtypes import INDEX, is_integer
from tilesched.ir.expr import FALSE, ONE, TRUE, ZERO, Const, Expr, Load, Value, Var, cast, const, wrap
from tilesched.ir.program import Body, For, If, Let, Nest, Statement, descend
from tilesched.ir.text import unique


@dataclass(frozen=True)
class Registers(Statement):
    """Declares `count` registers, which `Load(name, ...)` reads. Narrow floats are held as their bits."""

    name: str
    dtype: str
    count: int


@dataclass(frozen=True)
class Assign(Statement):
    target: Load
    value: Expr


@dataclass(frozen=True)
class Ptx(Statement):
    """Operands are in PTX order; an `int` is an immediate."""

    opcode: str
    operands: tuple[Expr | int, ...]


@dataclass(frozen=True)
class Pin(Statement):
    """Keeps the C++ compiler from moving uses of some registers across this point. No instruction."""

    registers: Registers


@dataclass(frozen=True)
class While(Nest):
    condition: Expr


@dataclass(frozen=True)
class Branch(Statement):
    """If, else if, ..., else. `setmaxnreg` works only where roles are the arms of one such chain."""

    arms: tuple[tuple[Expr, Body], ...]


@dataclass(frozen=True)
class ThreadProgram:
    name: str
    parameters: tuple[Var, ...]
    """The kernel's parameters: tensor maps, and scalars of their dtype."""
    threads: int
    cluster: int
    shared_bytes: int
    exclusive: bool
    """The kernel uses `setmaxnreg`, so it must launch with all the registers that one block per SM can have."""
    body: Body
    resident: int = 1
    """So many blocks must fit an SM's registers."""


BLOCK = Var("block", "hardware", INDEX, 0, 2**31 - 1)
BLOCKS = Var("blocks", "hardware", INDEX, 1, 2**31 - 1)
TICKET = Var("ticket", "hardware", INDEX, 0, 2**31 - 1)
"""How many blocks of the launch have started before this one."""
THREAD = Var("thread", "hardware", INDEX, 0, 1023)
SHARED = Var("shared", "hardware", INDEX, 0, 2**29)
"""The address of the block's shared memory, aligned to 1024 bytes."""
TMEM = Var("tmem", "hardware", INDEX, 0, 2**16 - 1)
"""The first column of the block's tensor memory."""
ELECTED = Var("elected", "hardware", "bool", 0, 1)
"""True in one thread of each warp, always the same. The whole warp must evaluate it together."""


def u32(value: Value) -> Expr:
    return const(value, "uint32") if isinstance(value, int) else cast("uint32", wrap(value))


class Code:
    """Appends statements to the innermost open block."""

    def __init__(self, reserved: Container[str], features: Container[str]) -> None:
        self.statements: list[Statement] = []
        self._reserved, self._features, self._count = reserved, features, 0

    def supports(self, feature: str) -> bool:
        return feature in self._features

    def add(self, statement: Statement) -> None:
        self.statements.append(statement)

    def _name(self, hint: str) -> str:
        self._count += 1
        return unique(f"{hint}#{self._count}", self._reserved)

    def ptx(self, opcode: str, *operands: Expr | int) -> None:
        self.add(Ptx(opcode, operands))

    def array(self, hint: str, dtype: str, count: int) -> Registers:
        self.add(declared := Registers(self._name(hint), dtype, count))
        return declared

    def register(self, hint: str, dtype: str, value: Expr | None = None) -> Load:
        register = element(self.array(hint, dtype, 1), 0)
        if value is not None:
            self.assign(register, value)
        return register

    def assign(self, target: Load, value: Expr) -> None:
        self.add(Assign(target, cast(target.dtype, value)))

    def let(self, hint: str, value: Expr, bounds: tuple[int, int] | None = None) -> Expr:
        """Evaluate `value` here, once. `bounds` may say more about its range than it shows."""
        if isinstance(value, Const | Var) and bounds is None:
            return value
        known = value.bounds if is_integer(value.dtype) else (0, 1)
        var = Var(self._name(hint), "temporary", value.dtype, *(bounds or known))
        self.add(Let(var, value))
        return var

    def counter(self, hint: str, stop: Expr) -> Var:
        return Var(self._name(hint), "temporary", INDEX, 0, max(stop.high - 1, 0))

    @contextmanager
    def block(self) -> Iterator[list[Statement]]:
        """Collects statements without adding them."""
        outer, self.statements = self.statements, []
        try:
            yield self.statements
        finally:
            self.statements = outer

    @contextmanager
    def inside(self, nest: Nest) -> Iterator[None]:
        with self.block() as body:
            yield
        self.add(replace(nest, body=tuple(body)))

    @contextmanager
    def when(self, condition: Expr) -> Iterator[None]:
        with self.block() as body:
            yield
        if condition is not FALSE and body:
            self.statements += body if condition is TRUE else [If(tuple(body), condition)]

    @contextmanager
    def loop(self, hint: str, stop: Expr, start: Expr = ZERO, step: Expr = ONE) -> Iterator[Var]:
        var = self.counter(hint, stop)
        with self.inside(For((), var, stop, start, step)):
            yield var


def element(array: Registers, index: int) -> Load:
    return Load(array.name, (const(index),), array.dtype)


def variables_of(body: Body) -> list[Var]:
    """Every variable that the statements read, in an order that does not vary."""
    found: set[Var] = set()
    for node, _ in descend(body):
        expressions: list[Expr | int] = []
        match node:
            case Assign(value=value) | Let(value=value) | If(condition=value) | While(condition=value):
                expressions = [value]
            case For(_, _, stop, start, step):
                expressions = [stop, start, step]
            case Ptx(_, operands):
                expressions = [*operands]
            case Branch(arms):
                expressions = [e for condition, arm in arms for e in (condition, *variables_of(arm))]
        found.update(var for e in expressions if isinstance(e, Expr) for var in e.variables)
    return sorted(found, key=lambda var: (var.kind, var.name))
