"""The peers of the matmuls. Each setting is a peer of its own, and the fastest counts."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from benchmarks.race import Peer
from benchmarks.support.data import group_sizes, kept_of_sparse
from tilesched import TileschedError
from tilesched.autotune.workloads import Workload
from tilesched.schedules.ops.formats import Block, format_of, scale_blocks
from tilesched.schedules.ops.int4_layouts import LAYOUTS, TO_A_WORD, ZERO_POINT, layout_of

_DENSE_SIDE = 4096
_PADDED_TO = 64  # elements: rows of 128 bytes
_E2M1 = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
_TRITON_ONLY = {
    "max_autotune": True,
    "max_autotune_gemm_backends": "TRITON",
    "triton.enable_persistent_tma_matmul": True,
}
_ACTIVATIONS: dict[str, Callable[..., Any]] = {
    "relu": functional.relu,
    "gelu": functional.gelu,
    "gelu_tanh": partial(functional.gelu, approximate="tanh"),
    "silu": functional.silu,
}


def _through_both(name: str, peer: Peer, tf32: bool = False) -> dict[str, Peer]:
    """`peer` through cuBLAS and through cuBLASLt. The library's name fills the braces in `name`."""

    def through(library: str) -> Peer:
        def call(operands: Sequence[Any], out: Any) -> Any:
            torch.backends.cuda.preferred_blas_library(library.lower())
            torch.backends.cuda.matmul.allow_tf32 = tf32
            return peer.call(operands, out)

        return replace(peer, call=call)

    return {name.format(library): through(library) for library in ("cuBLAS", "cuBLASLt")}


def _linear(operands: Sequence[Any], out: Any) -> Any:
    a, b = operands
    return torch.matmul(a, b.mT, out=out if out.dtype == a.dtype else None)


def _compiled(function: Callable[..., Any], options: dict[str, Any] | None = None) -> Peer:
    """`function` under `torch.compile`. It compiles on its first call, once for all operand sets and both libraries."""
    compiled = torch.compile(function, dynamic=False, fullgraph=True, options=options)
    return Peer(lambda operands, out: compiled(*operands))


def _uncompiled(function: Callable[..., Any], tf32: bool = False) -> dict[str, Peer]:
    return _through_both("eager PyTorch ({})", Peer(lambda operands, out: function(*operands), baseline=True), tf32)


def at_dense_rate(operations: float) -> dict[str, Peer]:
    """The time of `operations` at cuBLAS's rate on a large square bfloat16 matmul."""

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        return [torch.randn(_DENSE_SIDE, _DENSE_SIDE, device=inputs[0].device).bfloat16() for _ in "ABC"]

    peer = Peer(
        lambda x, out: _linear(x[:2], x[2]),
        prepare,
        expected=lambda x: x[0].float() @ x[1].float().mT,
        share=operations / (2 * _DENSE_SIDE**3),
    )
    return _through_both(f"{{}}'s rate at {_DENSE_SIDE}^3", peer)


def padded(workload: Workload) -> dict[str, Peer]:
    """A plain GEMM on operands that were padded with zeros beforehand, into a padded result."""
    p = workload.parameters

    def prepare(inputs: Sequence[Any]) -> list[Any]:
        wide = [functional.pad(x, (0, -x.shape[-1] % _PADDED_TO, 0, -x.shape[-2] % _PADDED_TO)) for x in inputs]
        a, b = _oriented(p.get("layout", "nt"), wide)
        return [a, b, a.new_empty(*a.shape[:-1], b.shape[-1])]

    peer = Peer(lambda x, out: torch.matmul(x[0], x[1], out=x[2])[..., : p["m"], : p["n"]], prepare, second=True)
    return _through_both("{}, padded beforehand", peer, p.get("dtype") == "tf32")


def _oriented(layout: str, operands: Sequence[Any]) -> list[Any]:
    return [x.mT if letter == "t" else x for x, letter in zip(operands, layout, strict=False)]


def _formula(steps: list[str], oriented: Callable[[Sequence[Any]], list[Any]]) -> Callable[..., Any]:
    def formula(*operands: Any) -> Any:
        x, addends = torch.matmul(*oriented(operands)), list(operands[2:])
        for step in steps:
            x = _ACTIVATIONS[step](x) if step in _ACTIVATIONS else x + addends.pop(0)
        return x

    return formula


def _gated(workload: Workload) -> Callable[..., Any]:
    activation = _ACTIVATIONS[workload.parameters.get("activation", "silu")]
    return lambda a, gate, up: activation(a @ gate.mT) * (a @ up.mT)


def triton(workload: Workload) -> dict[str, Peer]:
    """What `torch.compile` finds among its Triton templates in max-autotune mode, for matmuls of 16-bit floats."""
    p = workload.parameters
    if workload.operator not in ("gemm", "gated_gemm") or p.get("dtype", "bfloat16") not in ("bfloat16", "float16"):
        return {}
    if p.get("b_dtype"):
        return {}
    steps = p["epilogue"].split("+") if p.get("epilogue") else []
    plain = _formula(steps, partial(_oriented, p.get("layout", "nt")))
    torch.compiler.reset()
    return {
        "Triton": replace(
            _compiled(plain if workload.operator == "gemm" else _gated(workload), _TRITON_ONLY), second=True
        )
    }


def gemm(workload: Workload) -> dict[str, Peer]:
    p = workload.parameters
    own, layout = format_of(p.get("dtype", "bfloat16")), p.get("layout", "nt")
    blocks, is_narrow = scale_blocks(p.get("scales"), own), getattr(torch, own.element, torch.uint8).itemsize == 1
    weight_only = own.dequantizes(format_of(p.get("b_dtype") or own.element))
    if weight_only and p["b_dtype"] == "mxfp4" and p.keys() <= {"m", "n", "k", "dtype", "b_dtype"}:
        return _mxfp4_weights()
    if own.scale or weight_only or (blocks and not is_narrow) or (is_narrow and (p.get("epilogue") or layout != "nt")):
        raise TileschedError(f"the benchmark has no peer for a GEMM with {p}.")
    if is_narrow:
        return _narrow(own.element, blocks)
    oriented = partial(_oriented, layout)
    if p.get("epilogue"):
        return _with_epilogue(p["epilogue"].split("+"), oriented, own.tf32)
    name = "torch.bmm ({})" if p.get("batch") else "{}"
    peers = _through_both(name, Peer(lambda operands, out: torch.matmul(*oriented(operands), out=out)), own.tf32)
    if p["m"] == 1 and not p.get("batch"):
        peers["cuBLAS gemv"] = Peer(lambda x, out: torch.mv(oriented(x)[1].mT, x[0].view(-1), out=out[0])[None])
    return peers


def _with_epilogue(steps: list[str], oriented: Callable[[Sequence[Any]], list[Any]], tf32: bool) -> dict[str, Peer]:
    formula = _formula(steps, oriented)

    def activated(x: Sequence[Any], out: Any) -> Any:
        """cuBLASLt's fused epilogue. Its GELU is the tanh form, which is cheaper than the exact one."""
        return torch._addmm_activation(x[2], *oriented(x), use_gelu=steps[1] != "relu", out=out)

    torch.compiler.reset()  # or many workloads would exhaust the recompilations of one formula
    peers = _through_both("torch.compile ({})", _compiled(formula), tf32)
    if steps in (["bias"], ["residual"]):
        peers |= _through_both("torch.addmm ({})", Peer(lambda x, out: torch.addmm(x[2], *oriented(x), out=out)), tf32)
    if steps in (["bias", "gelu"], ["bias", "gelu_tanh"], ["bias", "relu"]):
        peers["cuBLASLt epilogue"] = Peer(activated)
    return peers | _uncompiled(formula, tf32)


def _spread(scales: Any, block: Block, like: Any) -> Any:
    """Block scales expanded to one for each element."""
    for dimension, size in zip((-2, -1), block, strict=True):
        scales = scales.repeat_interleave(size or 1, dimension)
    return scales[..., : like.shape[-2], : like.shape[-1]]


def _narrow(element: str, blocks: list[Block]) -> dict[str, Peer]:
    def widened(inputs: Sequence[Any]) -> list[Any]:
        factors = [_spread(s, block, x) for x, s, block in zip(inputs, inputs[2:], blocks, strict=False)] or [1, 1]
        return [(x.float() * factor).bfloat16() for x, factor in zip(inputs, factors, strict=False)]

    def laid_out(inputs: Sequence[Any]) -> list[Any]:
        """PyTorch wants the scales of 1x128 blocks in column-major order, and others as they come."""
        a, b, *scales = inputs
        scales = [s.mT.contiguous().mT if block == (1, 128) else s for s, block in zip(scales, blocks, strict=True)]
        a_scales, b_scales = scales or [torch.ones(1, 1, device=a.device)] * 2
        return [a, b.mT, a_scales, b_scales.mT]

    def scaled(operands: Sequence[Any], out: Any) -> Any:
        """Without fast accumulation, since our kernels promote to float32 every 128 terms too."""
        return torch._scaled_mm(*operands, out_dtype=out.dtype, use_fast_accum=False, out=out)

    baseline = _through_both("{} in bf16", Peer(_linear, widened, baseline=True))
    if element.startswith("float"):
        return {"torch._scaled_mm": Peer(scaled, laid_out), **baseline}
    return {"torch._int_mm": Peer(lambda x, out: torch._int_mm(x[0], x[1].mT, out=out)), **baseline}


def gated_gemm(workload: Workload) -> dict[str, Peer]:
    """The gated MLP as two matmuls, and as one with the weights concatenated beforehand."""
    activation, apart = _ACTIVATIONS[workload.parameters.get("activation", "silu")], _gated(workload)

    def joined(a: Any, weights: Any) -> Any:
        gate, up = (a @ weights.mT).chunk(2, -1)
        return activation(gate) * up

    torch.compiler.reset()
    as_one = replace(_compiled(joined), prepare=lambda inputs: [inputs[0], torch.cat(list(inputs[1:]))])
    peers = _through_both("torch.compile ({})", _compiled(apart))
    return peers | _through_both("torch.compile, joined weights ({})", as_one) | _uncompiled(apart)


def int4_gemm(workload: Workload) -> dict[str, Peer]:
    p = workload.parameters
    layout, group = layout_of(p.get("layout", "plain")), p.get("group", 128)
    if p.get("act_order"):
        raise TileschedError("the benchmark has no peer for act-order.")

    def unpacked(words: Any) -> Any:
        index = torch.arange(words.shape[1] * TO_A_WORD, dtype=torch.int32, device=words.device)
        return layout.packing.field(words[:, layout.packing.word(index)], index)

    def dequantized(inputs: Sequence[Any]) -> list[Any]:
        a, words, scales, *zeros = inputs
        stored = unpacked(words).mT if layout.along_n else unpacked(words.mT if layout.is_checkpoint else words)
        stored = stored[: p["n"], : p["k"]]

        def spread(x: Any) -> Any:
            return _spread(x if layout is LAYOUTS["plain"] else x.mT, (1, group if group > 0 else p["k"]), stored)

        zeros = [unpacked(x + layout.zeros_offset) if layout.is_checkpoint else x & 15 for x in zeros]
        weights = (stored - (spread(zeros[0]) if zeros else ZERO_POINT)) * spread(scales.float())
        return [a, weights.to(a.dtype).contiguous()]

    return _through_both("{} on dequantized weights", Peer(_linear, dequantized))


def _mxfp4_weights() -> dict[str, Peer]:
    def dequantized(inputs: Sequence[Any]) -> list[Any]:
        a, pairs, scales = inputs
        values = torch.tensor([*_E2M1, *(-x for x in _E2M1)], device=a.device)
        weights = values[torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).int()]
        return [a, (weights * _spread(scales.float(), (1, format_of("mxfp4").block), weights)).to(a.dtype)]

    return _through_both("{} on dequantized weights", Peer(_linear, dequantized))


def sparse_gemm(workload: Workload) -> dict[str, Peer]:
    kept, found = kept_of_sparse(workload.parameters["m"], workload.parameters["k"]), dict[str, int]()

    def dense(inputs: Sequence[Any]) -> list[Any]:
        values, _, b = inputs
        return [values.new_zeros(kept.shape).masked_scatter_(torch.from_numpy(kept).to(b.device), values), b]

    def compressed(inputs: Sequence[Any]) -> list[Any]:
        a, b = dense(inputs)
        return [torch._cslt_compress(a), b.mT]

    def searched(operands: Sequence[Any], out: Any) -> Any:
        if not found:
            best = torch._C._cusparselt.mm_search(*operands, None, None, None, False)
            found.update(zip(("alg_id", "split_k", "split_k_mode"), map(int, best), strict=False))
        return torch._cslt_sparse_mm(*operands, **found)

    return {
        "cuSPARSELt": Peer(lambda operands, out: torch._cslt_sparse_mm(*operands), compressed),
        "cuSPARSELt, searched": Peer(searched, compressed),
        **_through_both("{} on the dense matrix", Peer(_linear, dense, baseline=True)),
    }


def grouped_gemm(workload: Workload) -> dict[str, Peer]:
    sizes = group_sizes(workload.parameters).tolist()

    def with_ends(inputs: Sequence[Any]) -> list[Any]:
        return [inputs[0], inputs[1].mT, inputs[2].cumsum(0, dtype=torch.int32)]

    def one_by_one(inputs: Sequence[Any], out: Any) -> Any:
        """One `torch.mm` for each group. The sizes are known on the host, so there is no device sync."""
        for rows, weights, result in zip(inputs[0].split(sizes), inputs[1], out.split(sizes), strict=True):
            torch.mm(rows, weights.mT, out=result)
        return out

    return {
        "torch._grouped_mm": Peer(lambda operands, out: torch._grouped_mm(*operands), with_ends),
        **_through_both("{} for each group", Peer(one_by_one, baseline=True)),
    }
