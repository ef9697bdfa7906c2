"""Make a scheduled program right where an output lives in an input's memory, and record where else one may."""

from dataclasses import replace

from tilesched.frontend.stages import whole_axis
from tilesched.ir.expr import ZERO, Load
from tilesched.ir.program import Buffer, Operation, Program, Statement, chunk_variable, operations
from tilesched.ir.rewrite import rewrite_loads
from tilesched.ir.signature import Signature
from tilesched.ir.text import unique
from tilesched.lower.hazards import Hazards, Launch
from tilesched.lower.launches import spread_over_blocks


def with_safe_updates(program: Program) -> Program:
    """Make each declared update safe in place: by a later launch, or else by a copy of the input for all to read."""
    if not _pairs(program.signature):
        return program
    found = Hazards(program)
    for output, source in program.signature.updates:
        if (later := _after_its_readers(program, found, output, source)) and _unsafe(trial := Hazards(later)) < _unsafe(
            found
        ):
            program, found = later, trial
    for output, source in program.signature.updates:
        if why := found.verdict(output, source).hazard:
            found = Hazards(program := _reading_a_copy(program, program.by_name[source], why))
    marked = {source for output, source in _pairs(program.signature) if found.verdict(output, source).needs_barrier}
    buffers = tuple(replace(x, overwritten=True) if x.name in marked else x for x in program.buffers)
    return replace(program, buffers=buffers) if marked else program


def hazards(program: Program) -> tuple[tuple[str, str, str], ...]:
    """`Variant.hazards`, of a result of `with_safe_updates`."""
    if not (pairs := _pairs(program.signature)):
        return ()
    found = Hazards(program)
    return tuple((output, source, found.verdict(output, source).hazard) for output, source in pairs)


def _pairs(signature: Signature) -> list[tuple[str, str]]:
    """The outputs and inputs that one array could stand for."""
    pairs = ((output, source) for output in signature.outputs for source in signature.inputs)
    return [(a.name, b.name) for a, b in pairs if (a.shape, a.dtype) == (b.shape, b.dtype)]


def _unsafe(found: Hazards) -> set[tuple[str, str]]:
    return {pair for pair in found.program.signature.updates if found.verdict(*pair).hazard}


def _after_its_readers(program: Program, found: Hazards, output: str, source: str) -> Program | None:
    """The program with the launch of `output` after the last that reads `source`, if none between needs it."""
    own, *later = found.launches[found.launch_of[output] :]
    while later and not later[-1].reads(source):
        later.pop()
    if not later or chunk_variable(program.body) or any(x.reads(op.name) for x in later for op in own.ops):
        return None

    def statements(launch: Launch) -> list[Statement]:
        names = {op.name for op in launch.ops}
        return [node for node in program.body if any(op.name in names for op, _ in operations([node]))]

    moved, last = statements(own), statements(later[-1])[-1]
    body = [node for node in program.body if not any(node is x for x in moved)]
    end = next(n for n, node in enumerate(body) if node is last) + 1
    return replace(program, body=(*body[:end], *moved, *body[end:]))


def _reading_a_copy(program: Program, source: Buffer, why: str) -> Program:
    name = unique(f"{source.name}_old", program.by_name)
    copy = Buffer(name, source.shape, source.dtype, why=f"{source.name} is updated in place, and {why}")

    def redirect(x: Load) -> Load | None:
        return Load(name, x.indices, x.dtype) if x.buffer == source.name else None

    def redirected(own: Program) -> Program:
        body = tuple(node.changed(lambda e: rewrite_loads(e, redirect)) for node in own.body)
        return replace(own, body=body, buffers=(*own.buffers, copy), fallback=own.fallback and redirected(own.fallback))

    axes = tuple(whole_axis(f"i{d}", ZERO, extent) for d, extent in enumerate(source.shape))
    op = Operation(name, axes, Load(source.name, tuple(axis.var for axis in axes), source.dtype))
    program = redirected(program)
    return spread_over_blocks(replace(program, body=(op, *program.body)), name)
