"""Operator declarations, and the rules that write schedules for any declaration."""

from tilesched.schedules.attention import attention
from tilesched.schedules.gemm import gemm
from tilesched.schedules.rules import default_rule

OPERATORS = {"attention": attention, "gemm": gemm}
"""The declarations that the command line and workload lists know by name."""

__all__ = ["OPERATORS", "attention", "default_rule", "gemm"]
