"""Hopper: TMA, `wgmma` and `stmatrix`."""
