"""QuACK as a peer. It is imported in a peer's first call, so the race skips it where it is missing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from benchmarks.race import Peer
from benchmarks.support.counts import is_unaligned
from tilesched.autotune.workloads import Workload

NAME = "QuACK"
# Its GELU is the tanh form, which is cheaper than the exact one.
_ACTIVATIONS = {"relu": "relu", "silu": "silu", "gelu": "gelu_tanh_approx", "gelu_tanh": "gelu_tanh_approx"}
_GATES = {"relu": "reglu", "silu": "swiglu", "gelu": "geglu", "gelu_tanh": "geglu"}


def rowwise(workload: Workload) -> dict[str, Peer]:
    def call(inputs: Sequence[Any], out: Any) -> Any:
        from quack import rmsnorm, softmax

        if workload.operator == "softmax":
            return softmax(*inputs)
        return rmsnorm(*inputs, eps=workload.parameters.get("eps", 1e-6))

    return {NAME: Peer(call)} if workload.operator in ("rms_norm", "softmax") else {}


def _gemm(p: dict[str, Any]) -> Peer | None:
    steps = p["epilogue"].split("+") if p.get("epilogue") else []
    activation = _ACTIVATIONS[steps.pop()] if steps and steps[-1] in _ACTIVATIONS else None
    if not set(steps) <= {"bias", "residual"}:
        return None

    def call(inputs: Sequence[Any], out: Any, tuned: bool = False) -> Any:
        from quack.gemm_interface import gemm, gemm_act, gemm_add

        a, b = (x.mT if letter == "t" else x for x, letter in zip(inputs, p.get("layout", "nt"), strict=False))
        addends = dict(zip(steps, inputs[2:], strict=True))
        options, residual = {"bias": addends.get("bias"), "tuned": tuned}, addends.get("residual")
        if activation:
            return gemm_act(a, b, residual, activation=activation, postact_out=out, store_preact=False, **options)[1]
        if residual is not None:
            return gemm_add(a, b, residual, out=out, **options)
        return gemm(a, b, out=out, split_k=None if tuned else 1, **options)  # None: its autotuner chooses

    return Peer(call)


def _gated_gemm(p: dict[str, Any]) -> Peer:
    """The gate's and the up projection's weights alternate."""

    def call(operands: Sequence[Any], out: Any, tuned: bool = False) -> Any:
        from quack.gemm_interface import gemm_act

        gate = _GATES[p.get("activation", "silu")]
        return gemm_act(*operands, activation=gate, postact_out=out, store_preact=False, tuned=tuned)[1]

    return Peer(call, lambda inputs: [inputs[0], torch.stack(list(inputs[1:]), 1).flatten(0, 1).mT])


def _grouped_gemm(p: dict[str, Any]) -> Peer:
    def prepare(inputs: Sequence[Any]) -> list[Any]:
        return [inputs[0], inputs[1].mT, torch.nn.functional.pad(inputs[2].cumsum(0, dtype=torch.int32), (1, 0))]

    def call(operands: Sequence[Any], out: Any, tuned: bool = False) -> Any:
        from quack.gemm_interface import gemm

        return gemm(*operands[:2], out=out, cu_seqlens_m=operands[2], tuned=tuned)

    return Peer(call, prepare)


_MATMULS: dict[str, Callable[[dict[str, Any]], Peer | None]] = {
    "gemm": _gemm,
    "gated_gemm": _gated_gemm,
    "grouped_gemm": _grouped_gemm,
}


def matmul(workload: Workload, tuned: bool) -> dict[str, Peer]:
    """Aligned matmuls of 16-bit floats, with its default tiles and, if `tuned`, with those that its autotuner finds."""
    p = workload.parameters
    if workload.operator not in _MATMULS or p.get("dtype", "bfloat16") not in ("bfloat16", "float16"):
        return {}
    if is_unaligned(workload) or (peer := _MATMULS[workload.operator](p)) is None:
        return {}
    call: Callable[..., Any] = peer.call
    peers = {f"{NAME}, default tiles": peer}
    return peers | {f"{NAME}, tuned": Peer(partial(call, tuned=True), peer.prepare)} if tuned else peers


def four_bit_gemm(workload: Workload) -> dict[str, Peer]:
    """Its W4A16 kernel, on bfloat16 activations and on random weights in its own layout of the same format."""
    p, tensors = workload.parameters, workload.declare().signature.inputs
    group, has_zeros = p.get("group", 128), any(tensor.name.endswith("zeros") for tensor in tensors)
    if group != 128 and (has_zeros or group not in (32, 64)):
        return {}
    name = p.get("b_dtype") or ("int4awq" if has_zeros else "int4" if group == 128 else f"int4_g{group}")

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        from quack.operand_transform.formats import decode_format

        a, own = inputs[0].bfloat16(), decode_format(name)
        weights = own.quantize_reference(torch.randn(p["n"], p["k"], device=a.device))
        return [a, *own.prepare(*weights), partial(own.dequant_reference, *weights)]

    def call(operands: Sequence[Any], out: Any) -> Any:
        from quack.gemm_w4 import gemm_w4a16

        return gemm_w4a16(*operands[:3], n_out=p["n"], wformat=name)

    return {NAME: Peer(call, prepare, expected=lambda x: x[0].float() @ x[3]().mT)}
