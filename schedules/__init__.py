"""Operator declarations, and the rules that write schedules for any declaration."""

from tilesched.schedules.attention import attention
from tilesched.schedules.gated_gemm import gated_gemm
from tilesched.schedules.gemm import gemm
from tilesched.schedules.int4_gemm import int4_gemm, pack_int4
from tilesched.schedules.rules import default_rule

OPERATORS = {"attention": attention, "gated_gemm": gated_gemm, "gemm": gemm, "int4_gemm": int4_gemm}
"""The declarations that the command line and workload lists know by name."""

__all__ = ["OPERATORS", "attention", "default_rule", "gated_gemm", "gemm", "int4_gemm", "pack_int4"]
