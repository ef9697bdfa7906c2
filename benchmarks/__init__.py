"""Measurements behind `docs/performance.md`. Run them from the checkout, as `python -m benchmarks.NAME`."""
