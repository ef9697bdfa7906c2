"""Kernels as JAX functions, which work under `jax.jit` (`docs/jax.md`). Needs only the runtime."""

from tilesched.jax.calls import custom_call
from tilesched.jax.gradients import custom_vjp

__all__ = ["custom_call", "custom_vjp"]
