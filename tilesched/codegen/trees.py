"""Keep the expression trees that TVM sees small.

Expressions here share their subexpressions. TVM walks them as trees, and its analyzer also looks through every `let`,
so a chain in which each value is used twice would take exponential time. A local variable stops both, and costs
nothing once NVRTC has put it in a register. Index arithmetic that many statements repeat, as a tile's elements do its
origin, is likewise written once.
"""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain

from tilesched.ir.dtypes import INDEX, is_integer
from tilesched.ir.expr import Call, Expr, Load, Sum, Var
from tilesched.ir.lowered.thread import ELECTED, Assign, Branch, Ptx, While
from tilesched.ir.program import Body, For, If, Let, Statement
from tilesched.ir.rewrite import walk
from tilesched.ir.wide import fits_64_bits

OPAQUE = "opaque"
"""The kind of the variables that become local variables, in place of a `let`."""
_LARGEST_TREE, _LARGEST_REPEATED_TREE = 128, 12  # nodes
_MANY_STATEMENTS = 16


def with_small_trees(body: Body, needs_variable: Callable[[Expr], bool]) -> Body:
    """`body` with a local variable for each large subexpression, and for each that `needs_variable` however small."""
    return _Splitter(needs_variable).body(body)


def _expressions(body: Body) -> Iterator[tuple[Expr, ...]]:
    """The expressions of each statement, at any depth."""
    for node in body:
        match node:
            case Let(value=value) | Assign(value=value):
                yield (value,)
            case Ptx(_, operands):
                yield tuple(x for x in operands if isinstance(x, Expr))
            case If(inner, condition):
                yield from [(condition,), *_expressions(inner)]
            case For(inner) | While(inner):
                yield from _expressions(inner)
            case Branch(arms):
                for _, arm in arms:
                    yield from _expressions(arm)


class _Splitter:
    def __init__(self, needs_variable: Callable[[Expr], bool]) -> None:
        self._needs_variable = needs_variable
        self._sizes: dict[Expr, int] = {}
        """The tree size of each `let` variable."""
        self._held: dict[Expr, Var] = {}
        """The variables in scope whose expressions read no register, and so keep their values."""
        self._mutable: set[Expr] = {ELECTED}
        """The expressions that must be evaluated where they stand."""
        self._defined: set[Var] = set()
        self._uses: Counter[Expr] = Counter()
        """How many statements of the current block use each index expression."""
        self._indices: dict[tuple[Expr, ...], list[Expr]] = {}
        self._count = 0

    def body(self, body: Body) -> Body:
        result: list[Statement] = []
        outer_uses, outer_held = self._uses, set(self._held.values())
        self._uses = Counter(chain.from_iterable(map(self._indices_in, _expressions(body))))
        for node in body:
            result.append(self._statement(node, result))
        self._uses, self._held = outer_uses, {e: var for e, var in self._held.items() if var in outer_held}
        return tuple(result)

    def _indices_in(self, roots: tuple[Expr, ...]) -> list[Expr]:
        """The index expressions of a statement. Each block around a statement counts them again."""
        if roots not in self._indices:
            self._indices[roots] = [e for e in walk(*roots) if e.dtype == INDEX]
        return self._indices[roots]

    def _define(self, var: Var) -> None:
        if var in self._defined:  # as in each role, and each copy of an unrolled loop
            self._held = {e: held for e, held in self._held.items() if var not in e.variables}
        self._defined.add(var)

    def _statement(self, node: Statement, before: list[Statement]) -> Statement:
        """`node` with small trees. The variables that it then needs are defined at the end of `before`."""
        done: dict[Expr, tuple[Expr, int]] = {}

        def small(root: Expr) -> Expr:
            for e in walk(root):
                if isinstance(e, Load) or not self._mutable.isdisjoint(e.children):
                    self._mutable.add(e)
                if e in self._held:
                    done[e] = self._held[e], 1
                elif e not in done:
                    done[e] = self._node(e, [done[child] for child in e.children], before)
            return done[root][0]

        match node:
            case Let(var, value):
                node = Let(var, small(value))
                self._sizes[var] = done[value][1]
                self._define(var)
            case Assign(target, value):
                return Assign(target, small(value))
            case Ptx(opcode, operands):
                return Ptx(opcode, tuple(small(x) if isinstance(x, Expr) else x for x in operands))
            case If(inner, condition):
                return If(condition=small(condition), body=self.body(inner))
            case For(inner, var, stop, start):
                start, stop = small(start), small(stop)
                self._define(var)
                return replace(node, start=start, stop=stop, body=self.body(inner))
            case While(inner):  # its condition is evaluated anew in each iteration
                return replace(node, body=self.body(inner))
            case Branch(arms):
                return Branch(tuple((small(condition), self.body(arm)) for condition, arm in arms))
        return node

    def _node(self, e: Expr, children: list[tuple[Expr, int]], before: list[Statement]) -> tuple[Expr, int]:
        if not isinstance(e, Call | Sum):
            return e, self._sizes.get(e, 1)
        args, size = tuple(child for child, _ in children), 1 + sum(size for _, size in children)
        value: Expr
        if isinstance(e, Call):
            value = Call(e.op, args, e.dtype)
        else:
            value = Sum(tuple((arg, factor) for arg, (_, factor) in zip(args, e.terms, strict=True)), e.offset)
        # A sum may exceed 64 bits, and then only the operation that reads it knows how to evaluate it.
        is_too_wide = is_integer(e.dtype) and not fits_64_bits(value)
        # NVRTC holds a `bool` variable as a byte, and would combine masks in integer registers.
        is_repeated = e.dtype == INDEX and e not in self._mutable and self._uses[e] >= _MANY_STATEMENTS
        largest = _LARGEST_REPEATED_TREE if is_repeated else _LARGEST_TREE
        if is_too_wide or (size <= largest and not self._needs_variable(value)):
            return value, size
        self._count += 1
        var = Var(f"t#{self._count}", OPAQUE, e.dtype, *(value.bounds if is_integer(e.dtype) else (0, 1)))
        before.append(Let(var, value))
        if e not in self._mutable:
            self._held[e] = var
        return var, 1
