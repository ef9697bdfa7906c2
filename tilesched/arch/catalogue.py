"""Every instruction that an operation can become."""

from tilesched.arch.common.threads import THREADS
from tilesched.arch.instruction import Instruction, Unfit
from tilesched.arch.sm90 import feeding
from tilesched.arch.sm90.stmatrix import STMATRIX
from tilesched.arch.sm90.tma import TMA_LOAD, TMA_STORE
from tilesched.arch.sm90.wgmma import WGMMA
from tilesched.arch.target import Target
from tilesched.ir.program import Operation, Program

CATALOGUE = {entry.name: entry for entry in (WGMMA, TMA_LOAD, TMA_STORE, STMATRIX, THREADS)}
QUEUES = {entry.queue.name: entry.queue for entry in CATALOGUE.values() if entry.queue}


def instruction_of(op: Operation) -> Instruction:
    return CATALOGUE[op.instruction or THREADS.name]


def select_instruction(name: str, op: Operation, program: Program, target: Target) -> Instruction:
    """The entry that does `op`, among those with the given name or feature."""
    offered = [entry for entry in CATALOGUE.values() if target.supports(entry.feature) and entry.suits is None]
    named = [entry for entry in offered if name in (entry.name, entry.feature)]
    if not named:
        features = ", ".join(dict.fromkeys(entry.feature for entry in offered))
        raise Unfit(f"{target} has no instruction {name!r} to choose. It has: {features}.")
    reasons = []
    for entry in named:
        try:
            entry.accepts(op, program)
            return entry
        except Unfit as reason:
            reasons.append(str(reason))
    # Entries of one feature differ in direction, and all but one give the same reason for that.
    raise Unfit(min(reasons, key=lambda reason: reason.startswith("it must")))


def obstacle(op: Operation, program: Program, target: Target) -> str | None:
    """Why the tensor cores cannot be fed a matrix product straight from its operands' tensors, if they cannot."""
    if not target.supports(WGMMA.feature):
        return f"{target} has none."
    try:
        feeding.matrix_axes(op, program)
    except Unfit as reason:
        return str(reason)
    return None
