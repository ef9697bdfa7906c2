"""Recognise a reduction as a matmul."""

from dataclasses import dataclass, replace

from tilesched.ir.dtypes import arithmetic_type, is_integer
from tilesched.ir.expr import Call, Const, Expr, Load, Var
from tilesched.ir.matmul.codes import Lookup, lookup, sign_magnitude_in
from tilesched.ir.matmul.sparsity import Sparsity, sparsity
from tilesched.ir.program import Axis, Operation
from tilesched.ir.rewrite import loads


@dataclass(frozen=True)
class Contraction:
    """`sum over k of a[batch, m, k] * b[batch, n, k]`. `a` is the operand that the instruction's rows index."""

    a: Load
    b: Load
    batch: tuple[Axis, ...]
    m: tuple[Axis, ...]
    n: tuple[Axis, ...]
    k: tuple[Axis, ...]
    scales: tuple[Load, ...] = ()
    """Block scales of `a` and `b`, or empty. Each scale covers `block` consecutive elements along K."""
    block: int = 1
    sparsity: Sparsity | None = None
    """If set, `a` holds the values of a 2:4 sparse matrix, and `b` runs along an axis twice as long."""
    lookup: Lookup | None = None
    """If set, `b` holds codes, and the elements come from tables."""
    sign_magnitude: bool = False
    """Both operands are integers that are stored so."""

    @property
    def summed(self) -> set[Var]:
        """The variables that index K in either operand."""
        return {axis.var for axis in self.k} | ({self.sparsity.dense_k.var} if self.sparsity else set())


def unwidened(e: Expr) -> Expr:
    """`e` without the cast that brought a stored element into arithmetic."""
    if isinstance(e, Call) and e.op == "cast" and e.dtype == arithmetic_type(e.args[0].dtype):
        return e.args[0]
    return e


def factors(e: Expr) -> list[Expr]:
    return [part for side in e.args for part in factors(side)] if isinstance(e, Call) and e.op == "mul" else [e]


def contraction(op: Operation) -> Contraction | None:
    """`op` as a matmul of its operands as they are stored, or None."""
    matmul = scaled_contraction(op)
    is_encoded = matmul and (matmul.scales or matmul.sparsity or matmul.lookup or matmul.sign_magnitude)
    return None if is_encoded else matmul


def scaled_contraction(op: Operation) -> Contraction | None:
    """`op` as a matmul, which may be block-scaled, 2:4 sparse or encoded, or None."""
    if op.combiner != "add":
        return None
    # Cached on the operation, and not by value, since callers compare the result's axes with its own by identity.
    cached: dict[str, Contraction | None] = vars(op)
    if "_contraction" not in cached:
        cached["_contraction"] = _recognised(op)
    return cached["_contraction"]


def _recognised(op: Operation) -> Contraction | None:
    value = op.value
    if isinstance(value, Call) and value.op == "cast" and is_integer(value.dtype) and is_integer(value.args[0].dtype):
        value = value.args[0]  # sums of integers wrap, so their terms need not
    parts = [unwidened(factor) for factor in factors(value)]
    found = [part for part in parts if isinstance(part, Load)]
    if len(found) < len(parts):
        a, b = map(sign_magnitude_in, parts) if len(parts) == 2 else (None, None)
        return replace(_dense(op, a, b), sign_magnitude=True) if a and b else None
    blocks = {x: block for x in found if len(found) == 4 and (block := _block_of(x, op))}
    data = [x for x in found if x not in blocks]
    if len(data) != 2 or len(set(blocks.values())) > 1:
        return None
    matmul = _sparse(op, *data) or _sparse(op, *data[::-1]) or _dense(op, *data)
    if not blocks:
        return _looked_up(op, *data) or _looked_up(op, *data[::-1]) or matmul
    spatial = {axis.var for axis in op.spatial}
    scales = [x for y in (matmul.a, matmul.b) for x in blocks if x.variables & spatial == y.variables & spatial]
    return replace(matmul, scales=tuple(scales), block=max(blocks.values())) if len(scales) == 2 else None


def _block_of(load: Load, op: Operation) -> int | None:
    """The `n` of an access that ends in `k // n`."""
    match load.indices[-1:]:
        case (Call("floordiv", (index, Const(block))),) if any(index is axis.var for axis in op.reduced):
            return int(block)
    return None


def _own_axes(op: Operation, operand: Load, other: Load) -> tuple[Axis, ...]:
    return tuple(axis for axis in op.spatial if axis.var in operand.variables - other.variables)


def _sparse(op: Operation, values: Load, gathered: Load) -> Contraction | None:
    """`op` as a 2:4 sparse matmul. The sparse operand is always A, whatever the order of the result's axes."""
    if (found := sparsity(op, gathered)) is None or _own_axes(op, found.metadata, values):
        return None
    m, n = _own_axes(op, values, found.matrix), _own_axes(op, found.matrix, values)
    batch = tuple(axis for axis in op.spatial if axis not in m + n)
    return Contraction(values, found.matrix, batch, m, n, op.reduced, sparsity=found)


def _looked_up(op: Operation, a: Load, table: Load) -> Contraction | None:
    """`op` as a matmul with a codebook, whose operand is always B."""
    if len(op.reduced) != 1 or (found := lookup(table, op.reduced[0].var)) is None:
        return None
    m, n = _own_axes(op, a, table), _own_axes(op, table, a)
    batch = tuple(axis for axis in op.spatial if axis not in m + n)
    return Contraction(a, found.codes, batch, m, n, op.reduced, lookup=found)


def gathering_matmul(op: Operation) -> Contraction | None:
    """`op` as a matmul, if some of its indices come from a tensor."""
    return scaled_contraction(op) if op.combiner and any(loads(*load.indices) for load in op.reads) else None


def sparsity_of(op: Operation) -> Sparsity | None:
    matmul = gathering_matmul(op)
    return matmul.sparsity if matmul else None


def _dense(op: Operation, a: Load, b: Load) -> Contraction:
    m, n = _own_axes(op, a, b), _own_axes(op, b, a)

    def position(axes: tuple[Axis, ...]) -> int:
        """Of the longest. In a tile, that is the only one with more than one index."""
        return op.axes.index(max(reversed(axes), key=lambda axis: axis.size.high))

    if m and n and (position(m) > position(n)) != op.swapped:
        a, b, m, n = b, a, n, m
    return Contraction(a, b, tuple(axis for axis in op.spatial if axis not in m + n), m, n, op.reduced)


def kind_of(op: Operation) -> str:
    """One of "copy", "map", "reduce" and "mma"."""
    if op.combiner is None:
        return "copy" if isinstance(op.value, Load) else "map"
    matmul = scaled_contraction(op)
    return "mma" if matmul and matmul.m and matmul.n else "reduce"


def is_matmul(op: Operation) -> bool:
    """Whether a sum reuses its operands as a matmul does, even if it computes them inline."""
    summed, spatial = ({axis.var for axis in axes} for axes in (op.reduced, op.spatial))
    spans = [load.variables & spatial for load in op.reads if load.variables & summed]
    if sparsity_of(op):
        return kind_of(op) == "mma"
    pairs = ((a, b) for a in spans for b in spans if a - b and b - a)
    return op.combiner == "add" and any(not any(a | b <= span for span in spans) for a, b in pairs)
