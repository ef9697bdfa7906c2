"""Hopper: TMA, `wgmma`, `stmatrix`, clusters, and dependent launch."""
