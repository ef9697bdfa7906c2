"""Race one pass of a layer. The end of a suite's name says which gradients it asks for, if any."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F

import tilesched as ts
from benchmarks.backward.peers import backward_of
from benchmarks.layers.peers import function_of
from benchmarks.peers import copy_peers
from benchmarks.race import Arguments, Peer, as_tuple, new_arguments, race_on, require_agreement
from benchmarks.support.counts import bytes_of
from tilesched.autotune.validate.harness import copies_to_rotate
from tilesched.autotune.workloads import Workload

DEVICE = "cuda"
_WEIGHTS = ("router", "gate", "up", "down")


def gradients_wanted(workload: Workload) -> list[str]:
    names = [tensor.name for tensor in workload.declare().signature.inputs]
    return {"dgrad": ["X"], "wgrad": ["W"], "backward": names}.get(workload.suite.rpartition("-")[2], [])


def plausible(name: str, x: Any) -> Any:
    """From normal values: a mild log decay, or weights that keep the size of what they multiply."""
    return F.logsigmoid(x) / 16 if name == "g" else x * x.shape[-1] ** -0.5 if name in _WEIGHTS else x


def _arguments(kernels: Sequence[ts.Kernel]) -> Arguments:
    signature = kernels[0].plan.signature
    inputs, out = new_arguments(signature, {}, DEVICE)
    inputs = [plausible(tensor.name, x) for tensor, x in zip(signature.inputs, inputs, strict=True)]
    if len(kernels) == 1:
        return inputs, out
    arguments = [*inputs, *as_tuple(kernels[0](*inputs)), out]
    return arguments, kernels[1](*arguments)


def measure(workload: Workload, kernels: Sequence[ts.Kernel], rounds: int) -> dict[str, Any]:
    torch.backends.cudnn.benchmark = True
    torch._dynamo.config.recompile_limit = 64  # beyond it, a compiled peer would run eagerly
    torch.backends.cuda.matmul.allow_tf32 = True  # exact for a router's bfloat16 operands
    kernel, (name, function), report = kernels[-1], function_of(workload), kernels[-1].report()
    sets = [_arguments(kernels) for _ in range(copies_to_rotate(bytes_of(kernel.plan.signature)))]
    names = [tensor.name for tensor in kernels[0].plan.signature.inputs]
    peers = {name: Peer(lambda inputs, out: function(*inputs))}
    if wanted := gradients_wanted(workload):
        peers = {name: backward_of(function, len(names), [names.index(x) for x in wanted])}
    elif workload.operator == "cumsum":
        require_agreement(kernel(*sets[0][0]), function(*sets[0][0]), "the sums differ from PyTorch's")
        peers = copy_peers(bytes_of(kernel.plan.signature)) | {name: Peer(peers[name].call, second=True)}
    times = race_on(kernel, peers, sets, rounds)
    return {
        "launches": len(report.launches),
        "workspace_bytes": report.workspace_bytes,
        "origin": kernel.origin,
        "seconds": times.ours,
        "peer": min((x for x in times.peers if not peers[x].second), key=times.peers.__getitem__),
        "peers": times.peers,
        "skipped": times.skipped,
        "tflops": 0.0,
    }
