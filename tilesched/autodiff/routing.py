"""Gradients of rows that indices route: through grouped GEMMs, the gathers before them and the scatters after them."""

from tilesched.autodiff.derivatives import Guarded
from tilesched.autodiff.precision import operand_type
from tilesched.ir.dataflow import gathers_rows
from tilesched.ir.dtypes import is_integer
from tilesched.ir.expr import TRUE, Call, Const, Expr, Load, Var, all_of, inside, select
from tilesched.ir.matmul.contraction import is_matmul, unwidened
from tilesched.ir.matmul.sequences import same_sequence, sequence_numbers
from tilesched.ir.program import Operation, Program
from tilesched.ir.rewrite import loads, substitute
from tilesched.ir.runs import grouped_axis, index_stages
from tilesched.schedule.narrowing import Narrowing
from tilesched.schedule.restricting import inverse_of
from tilesched.schedule.scattering import find_scatter


def routing_stages(program: Program) -> set[str]:
    """The indices that are never saved, since `segment` and `restrict` need their definitions in the backward pass."""
    inverses = {name for name in program.operations if inverse_of(program, name)}
    groups = (index_stages(program, name) for name in program.operations)
    return inverses.union(sequence_numbers(program), _key_bounds(program), *groups)


def _key_bounds(program: Program) -> set[str]:
    """What rows look up in a list of offsets, such as `cu_seqlens`. It is cheap, and valid only with that list."""
    lists = {x.name for x in program.signature.inputs if len(x.shape) == 1 and is_integer(x.dtype)}
    searches = (op for op in program.operations.values() if op.combiner in ("min", "max") and len(op.axes) == 2)
    return {op.name for op in searches if is_integer(op.value.dtype) and lists.issuperset(op.sources)}


def without_row_mask(program: Program, op: Operation, gradient: Expr) -> Guarded:
    """Take a mask off a matmul's gradient: of a grouped GEMM's whole rows, or of the rows of other packed sequences.

    Such rows then reach no sum, even if they hold NaN.
    """
    match gradient:
        case Call("select", (test, kept, Const(0.0) as zero)) if is_matmul(op) and (x := same_sequence(program, test)):
            if x.numbers[0].buffer in sequence_numbers(program):  # or dV would lack the range of dK, and its kernel
                return all_of(x.tests), select(all_of(x.rest), kept, zero)
        case Call("select", (test, kept, Const(0.0))) if row := grouped_axis(op, program):
            if all(var is row.var or var.kind != "axis" for var in test.variables):
                return test, kept
    return TRUE, gradient


def routed_tensors(narrowing: Narrowing) -> set[str]:
    """The 16-bit stages that gather rows for grouped GEMMs alone, and the tensors from which they do.

    Their gradients go through memory, the first with several rows for each of its source's, and so keep their type.
    """
    program, found = narrowing.program, set[str]()
    for op in filter(gathers_rows, program.operations.values()):
        types = {operand_type(narrowing, x) if grouped_axis(x, program) else None for x in program.readers(op.name)}
        found |= {op.name, loads(op.value)[-1].buffer} if types == {op.value.dtype} else set()
    return found


def at_keys(program: Program, op: Operation, access: Load, share: Guarded) -> tuple[dict[Var, Expr], Guarded]:
    """A scatter's gradient is a gather: each term's `share` is taken at the one element that its indices name."""
    found = find_scatter(program, op) if op.combiner == "add" else None
    if found is None or not loads(*found.keys.values()) or not access.variables.isdisjoint(found.keys):
        return {}, share
    test, value = (substitute(e, found.keys) for e in share)
    is_copy = test is TRUE and isinstance(x := unwidened(share[1]), Load) and x.indices == op.written_at
    if is_copy and all(map(loads, found.keys.values())):
        return found.keys, (TRUE, value)  # a gather reads zero out of range
    in_range = (inside([found.keys[x.var]], [x.size]) for x in op.spatial if x.var in found.keys)
    return found.keys, (all_of([*in_range, test]), value)
