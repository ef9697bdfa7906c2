"""PyTorch's symbolic integers as expressions of size variables."""

from functools import reduce
from typing import Any

import sympy
import torch
from torch.fx.experimental.symbolic_shapes import statically_known_true

from tilesched.autotune.backend.graph.indices import Shape, times, volume
from tilesched.autotune.backend.graph.values import Unsupported
from tilesched.ir.dtypes import INDEX, integer_range
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Expr, Var, const, maximum, minimum
from tilesched.ir.rewrite import substitute

LARGEST_EXTENT = 2**31 - 2**16
_UNKNOWN_SIZE = 1024  # what kernels are chosen for where a size depends on data


class Sizes:
    def __init__(self) -> None:
        self.symbols: dict[Any, Var] = {}
        self.hints: dict[Var, int] = {}
        """The symbols' values in the call that was captured."""
        self._derived: dict[Expr, Var] = {}

    def bind(self, size: Any) -> Var | None:
        """A variable for `size`, unless it is a formula in those so far. One that may be negative is a scalar."""
        if not isinstance(size, torch.SymInt) or self.knows(size):
            return None
        var, symbol = self._variable(), size.node.expr
        if size.node.shape_env.bound_sympy(symbol).lower < 0:
            var = Var(var.name, "scalar", INDEX, *integer_range(INDEX))
        self.symbols[symbol] = var
        self.hints[var] = _UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)
        return var

    def knows(self, n: Any) -> bool:
        try:
            self.integer(n)
        except Unsupported:
            return False
        return True

    def _variable(self) -> Var:
        return Var(f"s{len(self.symbols) + len(self._derived)}", "size", INDEX, 0, LARGEST_EXTENT)

    def integer(self, n: Any) -> Expr:
        return self._read(n.node.expr) if isinstance(n, torch.SymInt) else const(n)

    def extent(self, n: Any) -> Expr:
        """A constant times size variables. A factor such as `s + 1` gets a variable of its own."""
        if not isinstance(n, torch.SymInt):
            return const(n)
        if n.node.hint == 1 and statically_known_true(n == 1):  # by a guard, on which a broadcast may rest
            return const(1)
        return volume(map(self._factor, sympy.Mul.make_args(sympy.factor(n.node.expr, deep=False))))

    def shape(self, extents: Any) -> Shape:
        return tuple(map(self.extent, extents))

    def _factor(self, e: Any) -> Expr:
        if e.is_Pow and e.exp.is_Integer and e.exp > 0:
            return volume([self._factor(e.base)] * int(e.exp))
        if e.is_Integer and e < 0:
            raise Unsupported(f"a size has the factor {e}")
        value = self._read(e)
        return value if e.is_Integer or (e in self.symbols and value.low >= 0) else self.variable_for(value)

    def variable_for(self, size: Expr) -> Var:
        if (size := self.formula(size)) not in self._derived:
            self._derived[size] = self._variable()
        return self._derived[size]

    def formula(self, e: Expr) -> Expr:
        """`e` in terms of the symbols alone."""
        return substitute(e, {var: size for size, var in self._derived.items()}) if e.variables else e

    def hint(self, e: Expr) -> int:
        return int(evaluate(self.formula(e), self.hints))

    def _read(self, e: Any) -> Expr:
        if e.is_Integer:
            return const(int(e))
        if e in self.symbols:
            return self.symbols[e]
        match type(e).__name__, [self._read(x) for x in e.args]:
            case "Add", terms:
                return reduce(lambda a, b: a + b, terms)
            case "Mul", factors:
                return reduce(times, factors)
            case "Pow" | "PowByNatural", [base, power] if not power.variables and power.low >= 0:
                return volume([base] * power.low)
            case "FloorDiv" | "CleanDiv", [a, b]:
                return a // b
            case "Mod" | "PythonMod", [a, b]:
                return a % b
            case "Max", values:
                return maximum(*values)
            case "Min", values:
                return minimum(*values)
        raise Unsupported(f"a size is {e}, which only PyTorch can compute")
