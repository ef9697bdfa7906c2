"""Kernels as a C source and header. The source is tables that describe the plans, and the runtime in `parts`."""
