"""Every instruction that an operation can become."""

from tilesched.arch.common.atomics import RED
from tilesched.arch.common.look_back import LOOK_BACK, PUBLISH
from tilesched.arch.common.scans import WARP_SCAN
from tilesched.arch.common.threads import THREADS
from tilesched.arch.instruction import Instruction, Unfit
from tilesched.arch.sm80.cp_async import CP_ASYNC
from tilesched.arch.sm80.mma import MMA_SYNC
from tilesched.arch.sm80.sparse_mma import MMA_SP
from tilesched.arch.sm90.im2col import TMA_IM2COL
from tilesched.arch.sm90.multimem import MULTIMEM
from tilesched.arch.sm90.scales import TMA_SCALES
from tilesched.arch.sm90.stmatrix import STMATRIX
from tilesched.arch.sm90.tma import TMA_LOAD, TMA_REDUCE, TMA_STORE
from tilesched.arch.sm90.wgmma import WGMMA
from tilesched.arch.sm100.compression import COMPRESSION
from tilesched.arch.sm100.copy import TMEM_COPY
from tilesched.arch.sm100.fabric import FABRIC
from tilesched.arch.sm100.mma import TCGEN05_MMA
from tilesched.arch.sm100.rows import TMEM_LOAD, TMEM_LOAD_MAXIMUM, TMEM_STORE
from tilesched.arch.sm120.mma import MMA_SCALED
from tilesched.arch.target import TARGETS, Target
from tilesched.ir.dtypes import is_tuple
from tilesched.ir.matmul.contraction import Contraction, scaled_contraction
from tilesched.ir.program import Operation, Program
from tilesched.ir.text import listing

CATALOGUE = {
    entry.name: entry
    for entry in (
        *TCGEN05_MMA,
        *WGMMA,
        *MMA_SYNC,
        *MMA_SCALED,
        *MMA_SP,
        TMEM_COPY,
        TMEM_LOAD,
        TMEM_LOAD_MAXIMUM,
        TMEM_STORE,
        *COMPRESSION,
        TMA_SCALES,
        TMA_IM2COL,
        TMA_LOAD,
        TMA_STORE,
        TMA_REDUCE,
        CP_ASYNC,
        STMATRIX,
        MULTIMEM,
        FABRIC,
        WARP_SCAN,
        PUBLISH,
        LOOK_BACK,
        RED,
        THREADS,
    )
}
"""Where several can do an operation, the first is preferred."""
QUEUES = {entry.queue.name: entry.queue for entry in CATALOGUE.values() if entry.queue}


def instruction_of(op: Operation) -> Instruction:
    return CATALOGUE[op.instruction or (MULTIMEM if op.is_remote else RED if op.is_atomic else THREADS).name]


def offered(target: Target) -> list[Instruction]:
    return [entry for entry in CATALOGUE.values() if target.supports(entry.requirement)]


def select_instruction(name: str, op: Operation, program: Program, target: Target) -> Instruction:
    """The entry that does `op`, among those with the given name or feature."""
    named = [e for e in CATALOGUE.values() if name in (e.name, e.feature) and e.suits is None]
    if not (here := [entry for entry in named if target.supports(entry.requirement)]):
        features = ", ".join(dict.fromkeys(e.feature for e in offered(target) if e.suits is None))
        raise Unfit(f"{target} has no instruction {name!r} to choose{_elsewhere(named)}. It has: {features}.")
    if op.is_remote != (here[0] in (MULTIMEM, FABRIC)):
        raise Unfit("only multimem and fabric store to other GPUs, and only after store_across.")
    if not (here := [entry for entry in here if op.is_remote or (entry is TMA_REDUCE) == op.is_atomic]):
        raise Unfit("it is a scatter, which only atomics can do." if op.is_atomic else "it is no scatter.")
    if THREADS not in here and (is_tuple(op.value.dtype) or any(is_tuple(x.dtype) for x in op.reads)):
        raise Unfit("only threads can move the tuples of a custom reducer.")
    matmul = scaled_contraction(op)
    if matmul and any(entry.kind for entry in named):
        named = mma_candidates(named, matmul, program)
        if not (here := [entry for entry in named if entry in here]):
            raise Unfit(f"{target} has no {min((entry.name for entry in named), key=len)}{_elsewhere(named)}.")
    elif not op.combiner:
        here = [entry for entry in here if not entry.kind] or here
    reasons = []
    for entry in here:
        try:
            entry.accepts(op, program)
            return entry
        except Unfit as reason:
            reasons.append(str(reason))
    # A feature's entries differ in copy direction. Prefer a reason other than the wrong direction ("it must ...").
    # Of a matmul's forms, the default's reason says most.
    raise Unfit(min(reasons if here[0].kind else reasons[::-1], key=lambda reason: reason.startswith("it must")))


def mma_candidates(entries: list[Instruction], matmul: Contraction, program: Program) -> list[Instruction]:
    """The MMA instructions among `entries` that take the types of `matmul`. Raises `Unfit` if none does."""
    if found := [entry for entry in entries if entry.kind and entry.kind.takes(matmul, program)]:
        if program.signature.fast_accum:
            found.sort(key=lambda entry: bool(entry.kind and entry.kind.longest_sum))
        return found
    kinds = listing(list(dict.fromkeys(entry.kind.name for entry in entries if entry.kind)))
    scales = "".join(f", with scales of {x.dtype} for each {matmul.block}" for x in matmul.scales[:1])
    permission = " Float32 needs Operator(..., tf32=True)." if matmul.a.dtype == matmul.b.dtype == "float32" else ""
    a = f"2:4 sparse {matmul.a.dtype}" if matmul.sparsity else matmul.a.dtype
    raise Unfit(f"it multiplies {a} by {matmul.b.dtype}{scales}; the choice is {kinds}.{permission}")


def _elsewhere(entries: list[Instruction]) -> str:
    names = [t.name for t in TARGETS if any(t.supports(entry.requirement) for entry in entries)]
    return f" (that is for {listing(names)})" if names else ""
