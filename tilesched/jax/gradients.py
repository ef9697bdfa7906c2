"""The two kernels of `ts.vjp` as one differentiable JAX function."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import MICROSCALING, is_float, numpy_type
from tilesched.ir.signature import Signature
from tilesched.ir.text import listing
from tilesched.jax.calls import Static, by_name, check_kernel, traced
from tilesched.runtime.kernel import Kernel

Inputs = Sequence[str | int] | str | int | None


def custom_vjp(
    forward: Kernel, backward: Kernel, wrt: Inputs = None, *, command_buffer: bool = False
) -> Callable[..., Any]:
    """As `custom_call`, but with a gradient, from kernels of the two operators that `ts.vjp(operator, wrt)` gives."""
    check_kernel(forward)
    check_kernel(backward)
    first, second = forward.plan.signature, backward.plan.signature
    taken = (*first.inputs, *first.outputs)
    seeds = second.inputs[len(taken) :]
    if not seeds or [*map(str, second.inputs[: len(taken)])] != [*map(str, taken)]:
        raise ArgumentError(
            f"{backward.name} is not the backward pass of {forward.name}. Compile both operators of one ts.vjp call."
        )
    positions = _positions(first, second, wrt)

    def results_of(scalars: Static, inputs: Sequence[Any]) -> Sequence[Any]:
        return traced(forward, command_buffer, scalars, inputs)

    def primal(scalars: Static, *inputs: Any) -> Sequence[Any]:
        return results_of(scalars, inputs)[: len(seeds)]

    def save(scalars: Static, *primals: Any) -> tuple[Sequence[Any], Sequence[Any]]:
        for n, (tensor, x) in enumerate(zip(first.inputs, primals, strict=True)):
            if x is not None and x.perturbed and n not in positions and is_float(x.value.dtype.name):
                raise ArgumentError(
                    f"{backward.name} gives no gradient of {tensor.name}. Add it to wrt, or apply "
                    "jax.lax.stop_gradient to it."
                )
        results = results_of(scalars, inputs := [None if x is None else x.value for x in primals])
        return results[: len(seeds)], [*inputs, *results]  # under jit, JAX drops those that `backward` does not read

    def pull_back(scalars: Static, saved: Sequence[Any], cotangents: Sequence[Any]) -> tuple[Any, ...]:
        given = [
            x if isinstance(x, jax.Array) and is_float(seed.dtype) else jax.numpy.zeros(x.shape, numpy_type(seed.dtype))
            for x, seed in zip(cotangents, seeds, strict=True)
        ]
        own = tuple(scalar for scalar in scalars if any(scalar[0] == variable.name for variable in second.variables))
        gradients = dict(zip(positions, traced(backward, command_buffer, own, [*saved, *given]), strict=True))
        return tuple(map(gradients.get, range(len(first.inputs))))

    function = jax.custom_vjp(primal, nondiff_argnums=(0,))
    function.defvjp(save, pull_back, symbolic_zeros=True)
    return by_name(forward, lambda scalars, inputs: function(scalars, *inputs))


def _positions(forward: Signature, backward: Signature, wrt: Inputs) -> list[int]:
    """For each output of the backward pass, the input whose gradient it is."""
    inputs = forward.inputs
    by_key: dict[object, int] = {key: n for n, t in enumerate(inputs) for key in (t.name, n, n - len(inputs))}
    if wrt is None:
        wrt = [t.name for t in inputs if is_float(t.dtype) and t.dtype not in MICROSCALING]
    keys = [wrt] if isinstance(wrt, str | int) else [*wrt]
    if len(keys) != len(backward.outputs) or not all(
        key in by_key
        and gradient.name.startswith(f"d{inputs[by_key[key]].name}")
        and str(replace(inputs[by_key[key]], name=gradient.name)) == str(gradient)
        for key, gradient in zip(keys, backward.outputs, strict=True)
    ):
        raise ArgumentError(
            f"The backward pass returns {listing([tensor.name for tensor in backward.outputs])}, which does not fit "
            f"wrt={keys}. Give custom_vjp the wrt that ts.vjp was given."
        )
    return [by_key[key] for key in keys]
