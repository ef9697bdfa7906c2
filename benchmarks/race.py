"""Time a kernel and its peers in interleaved rounds, on the same rotating sets of data.

As in a model, a small unrelated kernel (the spacer) follows each call, so that no call overlaps its own next one.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

import torch
from numpy.typing import NDArray

import tilesched as ts
from benchmarks.support.counts import bytes_of
from benchmarks.support.faults import PeerFault, has_crashed
from tilesched.autotune.validate.harness import copies_to_rotate
from tilesched.ir.dtypes import byte_count, is_packed
from tilesched.ir.signature import Signature, Tensor
from tilesched.runtime.timing import Stopwatch

ROUNDS, ROUND_SECONDS = 31, 0.015
AGREEMENT = 0.02  # in norm; ts.check has already compared with float64, so this shows that the peer does the same job
_REASON_LENGTH = 300
_SPACER_ELEMENTS = 1024

Arguments = tuple[Sequence[Any], Any]
"""Operands, and an output or a tuple of them."""


def as_tuple(results: Any) -> tuple[Any, ...]:
    return tuple(results) if isinstance(results, tuple | list) else (results,)


@dataclass(frozen=True)
class Peer:
    call: Callable[[Sequence[Any], Any], Any]
    """Takes its operands and an output that it may fill, and returns the result."""
    prepare: Callable[[Sequence[Any]], Sequence[Any]] = tuple
    """Makes the peer's operands from the operator's inputs. Called for each set of inputs, outside the timing."""
    baseline: bool = False
    """A last resort: the peer is timed only if no other can be."""
    second: bool = False
    """The peer is timed with the others, but reported separately."""
    expected: Callable[[Sequence[Any]], Any] | None = None
    """The right result for its operands, if that is not the kernel's."""
    share: float = 1.0
    """The kernel's work as a share of this peer's, by which the peer's time is multiplied."""


@dataclass(frozen=True)
class Times:
    """Seconds per call, less the spacer's."""

    ours: float
    peers: dict[str, float]
    skipped: dict[str, str]
    """The peers that could not race, and why."""
    spacer: float
    """A call of the spacer, in a graph of nothing else."""


def new_arguments(signature: Signature, fixed: Mapping[str, NDArray[Any]], device: str) -> Arguments:
    """Normal floats, uniform integers, and copies of the inputs that `fixed` names."""

    def new(tensor: Tensor) -> Any:
        shape = tensor.shape_at({})
        if is_packed(tensor.dtype):
            shape = (*shape[:-1], byte_count(shape[-1], tensor.dtype))
        dtype = torch.uint8 if is_packed(tensor.dtype) else getattr(torch, tensor.dtype)
        if tensor.name in fixed:
            return torch.from_numpy(fixed[tensor.name].copy()).to(dtype).to(device)
        if dtype.is_floating_point:
            return torch.randn(shape, device=device).to(dtype)
        return torch.randint(torch.iinfo(dtype).min, torch.iinfo(dtype).max, shape, dtype=dtype, device=device)

    return [new(tensor) for tensor in signature.inputs], new(signature.outputs[0])


@cache
def _stopwatch() -> Stopwatch:
    return Stopwatch()


@contextmanager
def on_race_stream() -> Iterator[None]:
    """Run PyTorch's work on the stream that the race will use, after all earlier work."""
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.ExternalStream(int(_stopwatch().stream))):
        yield


def _work(peer: Peer, sets: Sequence[Arguments]) -> Callable[[int, int], Any]:
    def enqueue(number: int, stream: int) -> Any:
        with torch.cuda.stream(torch.cuda.ExternalStream(stream)):
            return peer.call(*sets[number % len(sets)])

    return enqueue


def _spaced(peer: Peer, spacer: Peer) -> Peer:
    def call(operands: Sequence[Any], out: Any) -> Any:
        result = peer.call(operands, out)
        spacer.call(operands, out)
        return result

    return replace(peer, call=call)


def _replayed(work: Callable[[int, int], Any]) -> Any:
    """The result of replaying a CUDA graph of one call, which is zero if the work escapes the capture."""
    results = []
    torch.cuda.synchronize()
    work(0, int(_stopwatch().stream))  # compiles, searches and allocates
    torch.cuda.synchronize()
    replay = _stopwatch().replay(lambda number, stream: results.append(work(number, stream)), 1)
    for output in as_tuple(results[0]):
        output.zero_()
    torch.cuda.synchronize()
    replay()
    return results[0]


def _reason(error: BaseException) -> str:
    if isinstance(error, ts.DeviceError):  # the end of a capture fails too, after what broke it
        return f"it cannot be captured in a graph: {error.__context__ or error}"
    return f"{type(error).__name__}: {error}"


def require_agreement(found: Any, right: Any, what: str, tolerance: float = AGREEMENT) -> None:
    for x, y in zip(as_tuple(found), as_tuple(right), strict=True):
        if not (gap := float((x.float() - y.float()).norm() / y.float().norm())) < tolerance:
            raise ts.CheckError(f"{what} by {gap:.3g} in norm.")


def race(
    kernel: ts.Kernel,
    peers: Mapping[str, Peer],
    fixed: Mapping[str, NDArray[Any]] | None = None,
    formula: Callable[[Sequence[Any]], Any] | None = None,
    tolerance: float = AGREEMENT,
) -> Times:
    """Time `kernel` against `peers`, skipping those that fail, cannot be captured or disagree. One must remain.

    The kernel's own result must agree with what `formula` makes of its inputs, within `tolerance` in norm.
    """
    torch.cuda.empty_cache()  # PyTorch cannot lend its cached memory to the kernel's own allocations
    signature = kernel.plan.signature
    sets = [new_arguments(signature, fixed or {}, "cuda") for _ in range(copies_to_rotate(bytes_of(signature)))]
    if formula:
        inputs = sets[0][0]
        require_agreement(kernel(*inputs), formula(inputs), "the kernel's result differs from PyTorch's", tolerance)
    return race_on(kernel, peers, sets)


def race_on(kernel: ts.Kernel, peers: Mapping[str, Peer], sets: Sequence[Arguments], rounds: int = ROUNDS) -> Times:
    """As `race`, with the calls rotating through `sets`."""
    ours, works, skipped = kernel(*sets[0][0]), {}, {}
    unrelated = as_tuple(ours)[0].new_zeros(_SPACER_ELEMENTS, dtype=torch.float32)
    spacer = Peer(lambda operands, out: unrelated.add_(1))

    @cache
    def prepared(prepare: Callable[[Sequence[Any]], Sequence[Any]]) -> list[Arguments]:
        return [(prepare(inputs), out) for inputs, out in sets]

    def enter(name: str, peer: Peer) -> None:
        try:
            work = _work(_spaced(peer, spacer), own := prepared(peer.prepare))
            right = peer.expected(own[0][0]) if peer.expected else ours
            require_agreement(_replayed(work), right, "its result differs")
            works[name] = work
        except Exception as error:  # the libraries refuse with errors of many classes
            skipped[name] = " ".join(_reason(error).split())[:_REASON_LENGTH]
            with suppress(RuntimeError):  # PyTorch's next launch reports, and so clears, what a failed capture left
                unrelated.new_ones(1)
            if unrelated.is_cuda and has_crashed():
                raise PeerFault(name, skipped[name]) from error

    for baseline in (False, True):
        for name in [] if works else [x for x, peer in peers.items() if peer.baseline == baseline and not peer.second]:
            enter(name, peers[name])
    if not works:
        raise ts.TileschedError("no peer can race. " + " ".join(f"{name}: {why}" for name, why in skipped.items()))
    for name in (name for name, peer in peers.items() if peer.second):
        enter(name, peers[name])
    own = _work(_spaced(Peer(lambda inputs, out: kernel(*inputs, out=out)), spacer), sets)
    alone, first, *others = _stopwatch().compare([_work(spacer, sets), own, *works.values()], rounds, ROUND_SECONDS)
    theirs = {name: (time - alone) * peers[name].share for name, time in zip(works, others, strict=True)}
    return Times(first - alone, theirs, skipped, alone)
