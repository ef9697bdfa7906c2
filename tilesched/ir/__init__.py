"""Expressions, tile programs, layouts, and the interpreter that gives them their meaning."""
