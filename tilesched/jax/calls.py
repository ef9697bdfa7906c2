"""A kernel as a custom call of XLA, made by JAX's `buffer_callback`."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from tilesched.errors import ArgumentError
from tilesched.ir.dtypes import is_float, is_packed, numpy_type
from tilesched.ir.signature import Signature
from tilesched.jax.callback import Callback
from tilesched.runtime.kernel import Kernel

Static = tuple[tuple[str, str, Any], ...]
"""Named values as a key of JAX's caches: each name, the value as text, which tells -0.0 from 0.0, and the value."""


def custom_call(kernel: Kernel, *, command_buffer: bool = False) -> Callable[..., Any]:
    """A function that JAX can trace, called like `kernel` but without `out=` and `stream=`. It has no gradient.

    With `command_buffer`, XLA may capture its launches in a CUDA graph.
    """
    check_kernel(kernel)
    return by_name(kernel, partial(traced, kernel, command_buffer))


def check_kernel(kernel: object) -> None:
    if not isinstance(kernel, Kernel):
        raise ArgumentError(f"Expected a Kernel, as from ts.compile or a bundle, not {type(kernel).__name__}.")


def by_name(kernel: Kernel, trace: Callable[[Static, Sequence[Any]], Sequence[Any]]) -> Callable[..., Any]:
    """`trace` as a function with the arguments of `kernel`. It is jitted, so an eager call too is traced only once."""
    signature = kernel.plan.signature

    def whole(scalars: Static, *inputs: Any) -> Any:
        for tensor, array in zip(signature.inputs, inputs, strict=True):
            if array is not None and not hasattr(array, "dtype"):
                raise ArgumentError(f"{tensor.name} must be a JAX or NumPy array, not {type(array).__name__}.")
        results = trace(scalars, _varying(inputs, inputs))
        return results[0] if len(results) == 1 else tuple(results)

    whole.__name__ = kernel.name
    jitted = jax.jit(whole, static_argnums=0)

    def call(*inputs: Any, **scalars: Any) -> Any:
        signature.check_count(len(inputs))
        return jitted(_static(signature, scalars) if scalars else (), *inputs)

    return call


def traced(kernel: Kernel, command_buffer: bool, scalars: Static, inputs: Sequence[Any]) -> Sequence[Any]:
    """The outputs of a custom call that refuses to be differentiated."""
    if any(array is None for array in inputs):
        kernel, inputs = kernel.without(inputs), [array for array in inputs if array is not None]
    signature = kernel.plan.signature
    for tensor in (*signature.inputs, *signature.outputs):
        if not is_packed(tensor.dtype) and jax.dtypes.canonicalize_dtype(numpy_type(tensor.dtype)).name != tensor.dtype:
            raise ArgumentError(f"{tensor} needs JAX's 64-bit types. Set the option jax_enable_x64.")
    callback = Callback(kernel, [(x.shape, x.dtype.name) for x in inputs], {name: x for name, _, x in scalars})
    results = [jax.ShapeDtypeStruct(shape, numpy_type(dtype)) for shape, dtype in callback.results]
    if callback.is_empty:
        return [jax.numpy.zeros(result.shape, result.dtype) for result in results]
    launch = buffer_callback(
        callback,
        results,
        vmap_method="sequential",
        input_output_aliases=callback.aliases,
        command_buffer_compatible=command_buffer,
    )

    def outputs(*operands: Any) -> list[Any]:
        return _varying(launch(*operands)[: len(signature.outputs)], operands)

    def refuse(primals: Any, tangents: Any) -> None:
        raise ArgumentError(
            f"{kernel.name} has no gradient. Give tilesched.jax.custom_vjp the kernels of ts.vjp for a first "
            "derivative in reverse mode, or apply jax.lax.stop_gradient to its inputs."
        )

    operands = [inputs[n] for n in callback.operands]
    if not any(is_float(tensor.dtype) for tensor in signature.outputs):
        return outputs(*jax.lax.stop_gradient(operands))
    guarded = jax.custom_jvp(outputs)
    guarded.defjvp(refuse)
    found: list[Any] = guarded(*operands)
    return found


def _static(signature: Signature, scalars: Mapping[str, Any]) -> Static:
    for name, value in scalars.items():
        if isinstance(value, jax.Array):
            raise ArgumentError(
                f"{name} must be a Python number, not a JAX array: the host needs its value for the launch. "
                "Name it in static_argnames of jax.jit, or declare it as a tensor."
            )
    return tuple(sorted((variable.name, repr(x), x) for variable, x in signature.named(scalars).items()))


def _varying(arrays: Sequence[Any], like: Sequence[Any]) -> list[Any]:
    """Under `shard_map`, mark `arrays` as differing along each mesh axis along which one of `like` does."""

    def axes(array: Any) -> set[Any]:
        return set() if array is None else set(jax.typeof(array).manual_axis_type.varying)

    wanted = set().union(*map(axes, like))
    return [
        jax.lax.pcast(x, tuple(missing), to="varying") if x is not None and (missing := wanted - axes(x)) else x
        for x in arrays
    ]
