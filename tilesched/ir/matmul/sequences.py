"""Recognise packed sequences: a mask that keeps the pairs of rows whose ascending sequence numbers are equal."""

from dataclasses import dataclass

from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Call, Expr, Load, Var, linear
from tilesched.ir.predicates import conjuncts
from tilesched.ir.program import Operation, Program, identity
from tilesched.ir.runs import trend


@dataclass(frozen=True)
class SameSequence:
    """A mask, split into what only concerns the sequences and the rest."""

    numbers: tuple[Load, Load]
    """The two sequence numbers that must be equal, each looked up by one axis."""
    tests: tuple[Expr, ...]
    """Their equality, and the conditions on only one of the two axes."""
    rest: tuple[Expr, ...]


def row_of(number: Load) -> Var:
    (row,) = number.indices
    assert isinstance(row, Var)
    return row


def same_sequence(program: Program, mask: Expr) -> SameSequence | None:
    tests = conjuncts(mask)
    for test in tests:
        if numbers := _equated(program, test):
            rows = set(map(row_of, numbers))
            own = [x for x in tests if x is test or any(_axes_in(x) == {row} for row in rows)]
            return SameSequence(numbers, tuple(own), tuple(x for x in tests if x not in own))
    return None


def within_sequence(program: Program, op: Operation) -> tuple[SameSequence, Expr] | None:
    """The mask and the term of a reduction that counts only the terms of each row's own sequence."""
    match op.value:
        case Call("select", (mask, term, other)) if op.combiner and (found := same_sequence(program, mask)):
            is_across = sum(axis.var in map(row_of, found.numbers) for axis in op.reduced) == 1
            if is_across and other is identity(op.combiner, program.by_name[op.name].dtype):
                return found, term
    return None


def sequence_numbers(program: Program) -> set[str]:
    """The stages that number the rows of packed sequences."""
    masks = filter(None, (within_sequence(program, op) for op in program.operations.values()))
    return {x.buffer for mask, _ in masks for x in mask.numbers}


def term_of(program: Program, op: Operation) -> Expr:
    """What a stage reduces, without any mask of other sequences."""
    return found[1] if (found := within_sequence(program, op)) else op.value


def _axes_in(e: Expr) -> set[Var]:
    return {var for var in e.variables if var.kind == "axis"}


def _equated(program: Program, test: Expr) -> tuple[Load, Load] | None:
    if not (isinstance(test, Call) and test.op == "eq" and test.args[0].dtype == INDEX):
        return None
    terms, offset = linear(test.args[0] - test.args[1])
    match list(terms):
        case Call("cast", (Load(_, (Var() as i,)) as a,)), Call("cast", (Load(_, (Var() as j,)) as b,)):
            is_equality = not offset and not sum(terms.values()) and a.dtype == b.dtype
            if is_equality and i is not j and trend(program, a, i) == trend(program, b, j) == 1:
                return a, b
    return None
