"""Run an attention schedule, and compare it with float64."""

from collections import Counter

import numpy as np

from tests.support import RULE_TARGET, by_rule, tensor_cores
from tests.support.attention_reference import attend
from tilesched.codegen.build import completed
from tilesched.ir.dtypes import MANTISSA_BITS, numpy_type
from tilesched.ir.matmul.contraction import is_matmul
from tilesched.ir.program import operations
from tilesched.lower.launches import split_launches
from tilesched.schedules import attention

SHAPING_OPTIONS = ("kv_heads", "kv_length", "value_dim", "alibi", "bias", "sinks", "documents", "lse")
"""The reference sees these in its arrays."""


def assert_fused(s, queries, keys, sizes=None):
    """Both matmuls are on the tensor cores in one launch, and the scores never reach global memory.

    Workspaces are told by their extents, so the lengths should differ from the head sizes.
    """

    def uses_tensor_cores(op):
        return (op.instruction or "").split(" f8")[0] == tensor_cores(s.target)

    program = completed(s).program
    launches = [[op for op, _ in operations(x.body)] for x in split_launches(program, s.target, s.operator.name)]
    last = next((ops for ops in reversed(launches) if any(op.instruction for op in ops)), [])
    assert len({op.name for op in last if uses_tensor_cores(op)}) >= 2
    assert all(uses_tensor_cores(op) for op in last if is_matmul(op))
    tensors = {tensor.name for tensor in (*program.signature.inputs, *program.signature.outputs)}
    for buffer in program.buffers:
        if buffer.memory == "global" and buffer.name not in tensors:
            shape = buffer.shape_at(program.signature.named(sizes or {}))
            assert not Counter([queries, keys]) <= Counter(shape), f"{buffer.name} is a workspace of shape {shape}"


def assert_close(found, expected, magnitude):
    """To within one rounding of each weight and one of the result, with a little room for float32."""
    assert found.shape == expected.shape
    error, bound = abs(found.astype("float64") - expected), 1.25 * 2.0 ** -MANTISSA_BITS[found.dtype.name] * magnitude
    wrong = ~(error <= bound + 1e-6)
    assert not wrong.any(), f"{wrong.sum()} wrong, the first at {np.argwhere(wrong)[0]}, by up to {error.max():.3g}"
    assert not found.astype("float64")[magnitude == 0].any()


def normal_inputs(operator, sizes=None):
    rng, values = np.random.default_rng(0), operator.signature.named(sizes or {})

    def draw(name, shape):
        if name == "slopes":
            return 0.25 ** np.arange(2, shape[0] + 2)
        if name == "documents":
            return np.sort(rng.choice(4, shape, p=[0.55, 0.02, 0.13, 0.3]))
        return rng.standard_normal(shape)

    return {t.name: draw(t.name, t.shape_at(values)).astype(numpy_type(t.dtype)) for t in operator.signature.inputs}


def check(execute, s, inputs, sizes=None, scalars=None, **options):
    """`inputs` are Q, K and V, and then arrays by the names that the reference knows them by."""
    (_, q), (_, k), (_, v), *others = inputs.items()
    expected = attend(q, k, v, **dict(others), **options)
    found = execute(s, *inputs.values(), **scalars or {})
    if isinstance(found, tuple):
        found, lse = found
        assert lse.dtype == "float32"
        np.testing.assert_allclose(lse, expected.lse, 1e-5, 2.0 ** -MANTISSA_BITS[found.dtype.name] / 2)
    assert found.dtype == q.dtype
    assert_close(found, expected.output, expected.magnitude)
    position = 1 if options.get("layout") == "blhd" else 2
    assert_fused(s, q.shape[position], k.shape[position], sizes)


def check_library(
    execute, *extents, dtype="float16", prepare=lambda inputs: None, target=RULE_TARGET, chooser=None, **options
):
    """`prepare` may change the inputs. A score or mask function must suit both TE and NumPy."""
    operator = attention(*extents, dtype=dtype, **options)
    prepare(inputs := normal_inputs(operator))
    s = by_rule(operator, chooser=chooser, target=target)
    check(execute, s, inputs, **{k: v for k, v in options.items() if k not in SHAPING_OPTIONS})
    return s
