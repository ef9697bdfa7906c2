"""The serving benchmark's inputs, counts and formulas, and the optional peers against stand-ins of their libraries."""

import sys
from itertools import pairwise
from types import SimpleNamespace

import numpy as np
import pytest

import tilesched as ts
from benchmarks.speed_table import speed_table
from benchmarks.support.counts import is_memory_bound, is_unaligned, operations_of, traffic_of
from benchmarks.support.data import fixed_inputs
from tests.support.checkout import ROOT
from tilesched.autotune.workloads import Workload, read_workloads
from tilesched.ir.dtypes import numpy_type

torch = pytest.importorskip("torch")
peers = pytest.importorskip("benchmarks.peers")
race = pytest.importorskip("benchmarks.race")
F = torch.nn.functional

SERVING = {workload.name: workload for workload in read_workloads(ROOT / "benchmarks" / "serving.csv")}
FP8 = "float8_e4m3fn"
_ATTENTION, _MATMUL = {"batch": 2, "heads": 4, "dim": 16}, {"m": 8, "n": 16, "k": 128}


def small(operator, suite="", **options):
    if operator in ("rms_norm", "softmax"):
        return Workload(suite, "", operator, {"m": 4, "n": 32} | options)
    size = {"attention": {"length": 24}, "decode": {"length": 150}, "varlen_attention": {"total": 24}}.get(operator)
    return Workload(suite, "", operator, (_ATTENTION | size if size else _MATMUL) | options)


def arguments(workload):
    torch.manual_seed(0)
    return race.new_arguments(workload.declare().signature, fixed_inputs(workload), "cpu")


def interpreted(workload):
    """Stands in for our kernel, in NumPy."""
    operator = workload.declare()

    def kernel(*inputs, out=None):
        pairs = zip(inputs, operator.signature.inputs, strict=True)
        arrays = [x.double().numpy().astype(numpy_type(tensor.dtype)) for x, tensor in pairs]
        return torch.from_numpy(ts.interpret(operator, *arrays).astype("float32"))

    return kernel


def gap(found, right):
    assert found.shape == right.shape
    return float((found.float() - right.float()).norm() / right.float().norm())


def test_uneven_sequences_have_pages_of_their_own_and_count_by_their_lengths():
    workload = SERVING["llama8b-uneven-paged"]
    lengths, table = fixed_inputs(workload).values()
    assert (len(lengths), lengths.min(), lengths.max()) == (64, 100, 32000) and (np.diff(lengths) < 0).any()
    pages = [page for row, length in zip(table, lengths, strict=True) for page in row[: -(-length // 64)]]
    assert len(set(pages)) == len(pages) and table.min() >= 0 and table.max() < workload.parameters["pages"]
    assert traffic_of(workload) == 2 * 2 * (8 * int(lengths.sum()) + 64 * 32) * 128
    assert operations_of(workload) == 4 * 32 * int(lengths.sum()) * 128
    assert all(1 - 64 / lengths.mean() < peer.share <= 1 for peer in peers.peers_of(workload).values())


def test_quantized_tensors_count_as_stored_with_their_scales():
    cache, queries = 2 * 16 * 8 * 8192 * 128, 2 * 2 * 16 * 32 * 128
    assert traffic_of(SERVING["fp8-paged"]) == cache + queries + 2 * 8 * 4
    assert traffic_of(SERVING["int8-token-paged"]) == cache + queries + cache // 128 * 4
    weights, activations = 14336 * 4096, 2 * (14336 + 4096)
    assert traffic_of(SERVING["llama8b-up-1-awq"]) == weights / 2 + weights / 128 * 2.5 + activations
    assert traffic_of(SERVING["llama8b-up-1-mxfp4"]) == weights / 2 + weights / 32 + activations
    assert all(is_memory_bound(w) == (w.suite in ("cache", "uneven", "weights")) for w in SERVING.values())


def test_packed_sequences_fill_their_rows_and_count_their_own_pairs():
    workload = SERVING["llama8b-8-sequences"]
    sizes = np.diff(offsets := fixed_inputs(workload)["cu_seqlens"])
    assert (offsets[0], offsets[-1], offsets.dtype) == (0, 16384, "int32") and 0 < 2 * sizes.min() < sizes.max()
    assert operations_of(workload) == 4 * 32 * 128 * sum(n * (n + 1) // 2 for n in sizes.tolist())


@pytest.mark.parametrize(
    "workload",
    [
        small("attention", dtype=FP8, scales="head", kv_heads=2, causal=True),
        small("attention", dtype=FP8, scales=16, layout="blhd"),
        small("decode", cache_dtype=FP8, scales="head", kv_heads=2, page=16),
        small("decode", cache_dtype="int8", scales="token"),
        small("decode", "uneven", cache_dtype="int8", scales="token", page=16, layout="blhd"),
        small("varlen_attention", kv_heads=2, kv_total=12, causal=True, window=4),
        small("int4_gemm", layout="gptq"),
    ],
    ids=lambda workload: workload.operator,
)
def test_the_formula_is_the_declaration_within_the_tolerance_of_its_type(workload):
    assert all((x > 0).all() for x in fixed_inputs(workload).values() if x.dtype.kind == "f")
    inputs, tolerance = arguments(workload)[0], peers.tolerance_of(workload)
    assert tolerance == (0.05 if workload.operator == "attention" else 0.02)
    assert gap(interpreted(workload)(*inputs), peers.formula_of(workload)(inputs)) < tolerance / 2


def test_only_fp8_attention_has_a_wider_tolerance():
    tolerances = {w.suite: round(peers.tolerance_of(w), 2) for w in SERVING.values()}
    assert {suite: x for suite, x in tolerances.items() if x != 0.02} == {"fp8": 0.05, "fp8-fast": 0.08}


@pytest.mark.parametrize("scales", ["tensor", "head", 16])
def test_the_error_of_fp8_attention_is_against_the_inputs_before_they_were_quantized(scales):
    from benchmarks.fp8_error import fp8_errors

    workload = small("attention", dtype=FP8, scales=scales, kv_heads=2)
    errors = fp8_errors(workload, interpreted(workload), "cpu")
    assert 0.02 < errors["input_error"] < errors["error"] < 0.07


@pytest.mark.parametrize(
    "workload", [small("attention", dtype=FP8, scales="head", fast_accum=True), small("decode", "uneven", page=16)]
)
def test_our_own_kernels_are_the_first_peers_of_fp8_and_of_uneven_lengths(workload):
    inputs, out = arguments(workload)
    first = [peer for peer in peers.peers_of(workload, build=interpreted).values() if not peer.second]
    assert len(first) == (2 if workload.suite else 1)
    for peer in first:
        operands = peer.prepare(inputs)
        assert operands[0].dtype == torch.bfloat16 and gap(peer.call(operands, out), peer.expected(operands)) < 0.01
        assert not workload.suite or operands[3].tolist() == [128, 128]  # the mean of 100 and 150, in whole pages


# The leading parameters of FlashAttention-4 4.0.0b36 and QuACK 0.6.5 in their order, and the others by their names.


def flash_attn_func(q, k, v, *, softmax_scale, causal, window_size, softcap, pack_gqa, score_mod=None):
    k, v = (x.float().repeat_interleave(q.shape[2] // x.shape[2], 2) for x in (k, v))
    x = torch.einsum("bihd,bjhd->bhij", q.float(), k) * (softmax_scale or q.shape[3] ** -0.5)
    h, i, j = torch.meshgrid(*map(torch.arange, x.shape[1:]), indexing="ij")
    x = softcap * torch.tanh(x / softcap) if softcap else x
    x = score_mod(x, 0, h, q_idx=i, kv_idx=j, seqlen_info=None, aux_tensors=()) if score_mod else x
    ahead, sides = j - i - (k.shape[1] - q.shape[1]), (window_size[0], 0 if causal else window_size[1])
    left, right = (torch.inf if side is None else side for side in sides)
    weights = x.masked_fill((ahead < -left) | (ahead > right), -torch.inf).softmax(-1)
    return torch.einsum("bhij,bjhd->bihd", weights, v), None


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
    assert cu_seqlens_q.dtype == cu_seqlens_k.dtype == torch.int32
    assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
    spans = zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True)
    parts = [flash_attn_func(q[None, a:b], k[None, c:d], v[None, c:d], **options)[0][0] for (a, b), (c, d) in spans]
    return torch.cat(parts), None


def gemm(A, B, out=None, bias=None, *, tuned, cu_seqlens_m=None, split_k=1):
    if cu_seqlens_m is None:
        return out.copy_(A.float() @ B.float() + (0 if bias is None else bias))
    assert cu_seqlens_m.dtype == torch.int32
    return out.copy_(torch.cat([A[a:b] @ w for (a, b), w in zip(pairwise(cu_seqlens_m), B, strict=True)]))


def gemm_add(A, B, C, out=None, bias=None, *, tuned):
    return gemm(A, B, out, bias, tuned=tuned).add_(C)


def gemm_act(A, B, C=None, bias=None, activation=None, *, postact_out, store_preact, tuned):
    x = A.float() @ B.float() + sum(addend.float() for addend in (C, bias) if addend is not None)
    results = {"swiglu": F.silu(x[:, ::2]) * x[:, 1::2], "gelu_tanh_approx": F.gelu(x, approximate="tanh")}
    return x if store_preact else None, postact_out.copy_(results[activation])


def gemm_w4a16(act, blob, sf=None, *, n_out, wformat):
    assert act.dtype == torch.bfloat16 and sf == wformat
    return act.float() @ blob[:, :n_out]


def decode_format(fmt):
    """Its scales are the format's name."""
    return SimpleNamespace(
        quantize_reference=lambda w: (w.round(), fmt),
        prepare=lambda q, sf: (q.mT, sf),
        dequant_reference=lambda q, _: q,
    )


@pytest.fixture
def libraries(monkeypatch):
    modules = {
        "cutlass": {"Float32": torch.float32, "cute": SimpleNamespace(jit=lambda function: function, math=torch)},
        "flash_attn.cute": {"flash_attn_func": flash_attn_func, "flash_attn_varlen_func": flash_attn_varlen_func},
        "quack": {
            "rmsnorm": lambda x, weight, *, eps: F.rms_norm(x, weight.shape, weight, eps),
            "softmax": lambda x: x.softmax(-1),
        },
        "quack.gemm_interface": {"gemm": gemm, "gemm_act": gemm_act, "gemm_add": gemm_add},
        "quack.gemm_w4": {"gemm_w4a16": gemm_w4a16},
        "quack.operand_transform.formats": {"decode_format": decode_format},
    }
    for name, members in modules.items():
        monkeypatch.setitem(sys.modules, name, SimpleNamespace(**members))
    monkeypatch.setattr("benchmarks.peers.attention.attention", lambda _: {})  # FlexAttention needs a GPU
    monkeypatch.setattr("benchmarks.peers.matmul._with_epilogue", lambda *_: {})  # torch.compile is slow to import
    monkeypatch.setitem(peers._MAKERS, "gated_gemm", lambda _: {})
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda _: None)
    monkeypatch.setattr(torch.backends.cuda, "matmul", SimpleNamespace())


@pytest.mark.parametrize(
    ("workload", "library", "settings"),
    [
        (small("attention", kv_heads=2, causal=True, window=5, softcap=2), "Flash", 4),
        (small("attention", window=5, layout="blhd", scale=0.5), "Flash", 2),
        (small("attention", causal=True, alibi=True, kv_length=30), "Flash", 2),
        (small("attention", causal=True, documents=3), "Flash", 1),
        (small("decode", kv_heads=2, page=16), "Flash", 2),
        (small("decode", "uneven", kv_heads=2, page=16), "Flash", 1),
        (small("varlen_attention", kv_heads=2, causal=True), ("Flash", "PyTorch"), 3),
        (small("rms_norm", eps=0.5), "QuACK", 1),
        (small("softmax"), "QuACK", 1),
        (small("gemm", layout="tn"), "QuACK", 2),
        (small("gemm", epilogue="bias+gelu"), "QuACK", 2),
        (small("gemm", epilogue="residual"), "QuACK", 2),
        (small("gated_gemm"), "QuACK", 2),
        (small("grouped_gemm", groups=3), "QuACK", 2),
        (small("gemm", m=7, n=17, k=67), ("QuACK", "cuBLAS, padded", "cuBLASLt, padded"), 2),
    ],
    ids=lambda x: getattr(x, "operator", ""),
)
def test_an_optional_peer_computes_what_is_declared(workload, library, settings, libraries):
    inputs, out = arguments(workload)
    right = interpreted(workload)(*inputs)
    own = [peer for name, peer in peers.peers_of(workload, tune_quack=True).items() if name.startswith(library)]
    assert len(own) == settings
    for peer in own:
        assert gap(peer.call(peer.prepare(inputs), out.zero_()), right) < 0.01
        assert peer.second == bool(workload.suite or ("gemm" in workload.operator and is_unaligned(workload)))


@pytest.mark.parametrize(
    ("workload", "name"),
    [
        (small("int4_gemm", group=64), "int4_g64"),
        (small("int4_gemm", layout="gptq", dtype="float16"), "int4awq"),
        (small("gemm", b_dtype="mxfp4"), "mxfp4"),
    ],
)
def test_quack_gets_weights_of_the_same_format(workload, name, libraries):
    (inputs, out), peer = arguments(workload), peers.peers_of(workload)["QuACK"]
    operands = peer.prepare(inputs)
    assert operands[2] == name and gap(peer.call(operands, out), peer.expected(operands)) < 1e-6


def test_the_speed_table_names_an_optional_peer_only_where_it_raced():
    rows = [
        {"suite": "attention", "name": "a", "peer": "cuDNN", "ratio": 1, "settings": {"FlashAttention-4": 2}},
        {"suite": "dense", "name": "a", "peer": "cuBLAS", "ratio": 1, "skipped": {"QuACK": "missing"}},
    ]
    captions = [line.split(" | ")[2] for line in speed_table(rows).splitlines()[2:]]
    assert captions == ["cuDNN, or FlashAttention-4 where faster", "cuBLAS"]
