"""Operator declarations, and the rules that write schedules for any declaration."""

from collections.abc import Callable

from tilesched.frontend.operator import Operator
from tilesched.schedules.ops.attention.decode import decode, mla_decode
from tilesched.schedules.ops.attention.dense import attention
from tilesched.schedules.ops.attention.varlen import varlen_attention, varlen_decode
from tilesched.schedules.ops.codebook_gemm import codebook_gemm, pack_codes
from tilesched.schedules.ops.conv import conv
from tilesched.schedules.ops.cross_entropy import linear_cross_entropy
from tilesched.schedules.ops.gated_gemm import gated_gemm
from tilesched.schedules.ops.gemm import gemm
from tilesched.schedules.ops.grouped_gemm import grouped_gemm
from tilesched.schedules.ops.int4_gemm import int4_gemm
from tilesched.schedules.ops.int4_layouts import pack_int4, repack_int4
from tilesched.schedules.ops.moe import moe
from tilesched.schedules.ops.prune import expand_2to4, prune_2to4
from tilesched.schedules.ops.quantize import quantize, swizzle_scales
from tilesched.schedules.ops.rowwise import gated_activation, layer_norm, rms_norm, softmax
from tilesched.schedules.ops.scans import cumsum, cumulative, linear_attention
from tilesched.schedules.ops.scatter import scatter, scatter_add
from tilesched.schedules.ops.sparse_gemm import compress_2to4, sparse_gemm
from tilesched.schedules.ops.topk import largest, topk
from tilesched.schedules.planner.rule import cut, default_rule

OPERATORS: dict[str, Callable[..., Operator]] = {
    "attention": attention,
    "codebook_gemm": codebook_gemm,
    "conv": conv,
    "cumsum": cumsum,
    "decode": decode,
    "gated_activation": gated_activation,
    "gated_gemm": gated_gemm,
    "gemm": gemm,
    "grouped_gemm": grouped_gemm,
    "int4_gemm": int4_gemm,
    "layer_norm": layer_norm,
    "linear_attention": linear_attention,
    "linear_cross_entropy": linear_cross_entropy,
    "mla_decode": mla_decode,
    "moe": moe,
    "rms_norm": rms_norm,
    "softmax": softmax,
    "sparse_gemm": sparse_gemm,
    "topk": topk,
    "varlen_attention": varlen_attention,
    "varlen_decode": varlen_decode,
}
"""The declarations that the command line and workload lists know by name."""

__all__ = [
    "OPERATORS",
    "attention",
    "codebook_gemm",
    "compress_2to4",
    "conv",
    "cumsum",
    "cumulative",
    "cut",
    "decode",
    "default_rule",
    "expand_2to4",
    "gated_activation",
    "gated_gemm",
    "gemm",
    "grouped_gemm",
    "int4_gemm",
    "largest",
    "layer_norm",
    "linear_attention",
    "linear_cross_entropy",
    "mla_decode",
    "moe",
    "pack_codes",
    "pack_int4",
    "prune_2to4",
    "quantize",
    "repack_int4",
    "rms_norm",
    "scatter",
    "scatter_add",
    "softmax",
    "sparse_gemm",
    "swizzle_scales",
    "topk",
    "varlen_attention",
    "varlen_decode",
]
