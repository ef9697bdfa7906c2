"""The local variables that keep expression trees small must hold the values that they stand for."""

import pytest

from tilesched.codegen.trees import with_small_trees
from tilesched.ir.dtypes import INDEX
from tilesched.ir.expr import Load, Var, const, less
from tilesched.ir.lowered.thread import Assign
from tilesched.ir.program import If, Let, descend

X = Var("x", "temporary", INDEX, 0, 1000)
REGISTER = Load("r", (const(0),), INDEX)


def stores(source):
    """Many statements that repeat one sum over `source`."""
    repeated = sum(source // divisor for divisor in (3, 5, 7, 11, 13))
    return tuple(Assign(REGISTER, repeated % (n + 2)) for n in range(20))


@pytest.mark.parametrize(
    ("body", "variables"),
    [
        pytest.param((*stores(X), If(stores(X), less(X, 5))), 1, id="shared with an inner block"),
        pytest.param((If(stores(X), less(X, 5)), *stores(X)), 2, id="not beyond its block"),
        pytest.param((Let(X, const(1)), *stores(X), Let(X, const(2)), *stores(X)), 2, id="not after a new value"),
        pytest.param(stores(REGISTER % 1000), 0, id="not if it reads a register"),
    ],
)
def test_a_repeated_index_is_computed_once(body, variables):
    result = with_small_trees(body, lambda _: False)
    assert sum(isinstance(node, Let) and node.var is not X for node, _ in descend(result)) == variables
