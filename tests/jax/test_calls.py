"""Kernels under JAX's transformations, against NumPy."""

import re
import time
from dataclasses import replace

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.jax.conftest import STREAM, Compiled, Interpreted
from tests.runtime.test_launching import prescribed
from tests.support import assert_matches, axis, by_rule, f32, inputs_for, small_integers, widened
from tests.support.checkout import BUNDLE, ROOT, python
from tilesched.ir.expr import call, wrap
from tilesched.runtime import dlpack
from tilesched.runtime.binding import dense_view, locate
from tilesched.runtime.memory import pack, unpack
from tilesched.schedules import gemm

WIDTH = 64
LINEAR = gemm("m", WIDTH, WIDTH, "bfloat16", out_dtype="float32")


def accumulate():
    """Adds `factor` times G, upside down, to X in place. It also returns the sums of X's new rows."""
    G = te.placeholder((te.var("n"), WIDTH), "float32", "G")
    X, factor, k = te.placeholder(G.shape, "float32", "X"), te.var("factor", "float32"), axis(WIDTH)
    Y = te.compute(X.shape, lambda i, j: X[i, j] + factor * G[X.shape[0] - 1 - i, j], "Y")
    S = te.compute(X.shape[:1], lambda i: te.sum(Y[i, k], k), "S")
    return ts.Operator([te.placeholder((3,), "float32", "unread"), G, X], [S, Y], updates={Y: X})


def cast(source, target):
    X = te.placeholder((te.var("n"), WIDTH), source, "X")
    return ts.Operator([X], [te.compute(X.shape, lambda i, j: f32(X[i, j]).astype(target), "Y")])


def product(a, b):
    return np.matmul(*widened([np.asarray(a), np.asarray(b).T]))


def test_eagerly_and_under_jit_at_several_sizes(jax, backend):
    linear = backend.call(LINEAR)
    jitted = jax.jit(lambda a, b: linear(a * 2, b) + 1)
    for seed, rows in enumerate((5, 5, 130, 0)):
        a, b = inputs_for(LINEAR, seed, m=rows)
        result = linear(a, b)
        assert isinstance(result, jax.Array)
        assert_matches(np.asarray(result), product(a, b))
        assert_matches(np.asarray(jitted(a, b)), 2 * product(a, b) + 1)


def test_under_scan_and_vmap(jax, backend):
    linear, (rows, b) = backend.call(LINEAR), inputs_for(LINEAR, m=12)
    stack, expected = rows.reshape(3, 4, WIDTH), product(rows, b).reshape(3, 4, WIDTH)
    total, _ = jax.lax.scan(lambda total, a: (total + linear(a, b), None), np.zeros((4, WIDTH), "float32"), stack)
    assert_matches(np.asarray(total), expected.sum(0))
    assert_matches(np.asarray(jax.vmap(linear, (1, None), 1)(stack, b)), expected)


def test_an_update_leaves_its_argument_alone_unless_that_is_donated(jax, backend):
    step, (_, g, start) = backend.call(accumulate()), inputs_for(accumulate(), n=6)
    x = jax.numpy.array(start)
    for factor, unread in ((2.0, None), (-3, np.ones(3, "float32"))):
        expected = start + factor * g[::-1]
        assert_matches(tuple(map(np.asarray, step(unread, g, x, factor=factor))), (expected.sum(1), expected))
        assert_matches(np.asarray(x), start)
    twice = jax.jit(lambda x: step(None, x, x, factor=1)[1], donate_argnums=0)
    assert_matches(np.asarray(twice(x + 0)), start + start[::-1])
    loop = jax.jit(lambda x: jax.lax.fori_loop(0, 3, lambda _, x: step(None, g, x, factor=1)[1], x), donate_argnums=0)
    address = (x := x + 0).unsafe_buffer_pointer()
    assert_matches(np.array(y := loop(x)), start + 3 * g[::-1])
    assert y.unsafe_buffer_pointer() == address


def test_an_update_is_launched_on_one_array(jax, recording):
    step = Interpreted(recording, None).call(accumulate())
    jax.block_until_ready(step(*inputs_for(accumulate(), n=2), factor=1))
    (_, _, _, x, *_), (_, _, _, y, *_) = (launch.arguments for launch in recording.launched)
    assert x == y


def test_the_sign_of_a_zero_scalar_is_kept(jax, backend):
    factor = te.var("factor", "float32")
    fill = backend.call(ts.Operator([], [te.compute((te.var("n"),), lambda i: factor, "Y")]))
    assert [np.signbit(fill(n=2, factor=x)).tolist() for x in (0.0, -0.0)] == [[False] * 2, [True] * 2]


@pytest.mark.parametrize("types", [("float8_e4m3fn", "float8_e5m2"), ("float4_e2m1fn", "bfloat16"), ("bool", "int8")])
def test_narrow_types(jax, backend, types):
    x = small_integers((3, WIDTH), types[0], np.random.default_rng(0))
    y = backend.call(cast(*types))(pack(x) if types[0] == "float4_e2m1fn" else x)
    assert y.dtype.name == types[1]
    assert_matches(np.asarray(y), x.astype("float64"))


def test_a_packed_output_is_bytes(jax, backend):
    x = small_integers((3, WIDTH), "float32", np.random.default_rng(0))
    assert_matches(unpack(np.asarray(backend.call(cast("float32", "float4_e2m1fn"))(x)), "float4_e2m1fn"), x)


def test_mistakes_are_refused_when_tracing(jax, backend):
    from tilesched.jax import custom_call

    linear, step, (a, b) = backend.call(LINEAR), backend.call(accumulate()), inputs_for(LINEAR, m=4)
    arrays = inputs_for(accumulate(), n=4)
    wrong = {
        r"Expected B: bfloat16\[64, 64\], but got an array of shape \(63, 64\)": lambda: linear(a, b[1:]),
        "Expected A.* but got an array of float32": lambda: linear(f32(a), b),
        "takes 2 tensors": lambda: linear(a),
        "A must be a JAX or NumPy array, not list": lambda: linear([a], b),
        "A is None, but the operator reads it": lambda: linear(None, b),
        "no variable 'out'": lambda: linear(a, b, out=1),
        r"Pass factor=\.\.\. by name": lambda: step(*arrays),
        "factor must be a Python number.*static_argnames": lambda: jax.jit(lambda x: step(*arrays, factor=x))(2.0),
        "Y: int64.*jax_enable_x64": lambda: backend.call(cast("bfloat16", "int64"))(a),
        "Expected a Kernel.*not Operator": lambda: custom_call(LINEAR),
        r"tilesched\.jax\.custom_call\(kernel\)": lambda: jax.jit(backend.kernel(LINEAR))(a, b),
    }
    for message, attempt in wrong.items():
        with pytest.raises(ts.ArgumentError, match=message):
            jax.eval_shape(attempt)


@pytest.fixture(scope="module")
def matmul():
    return ts.build(by_rule(gemm("m", 128, 64, "float16"), target="sm_90a"))


def test_a_compiled_kernel_gets_xlas_buffers_and_stream(jax, recording, matmul, monkeypatch):
    from tilesched.jax import custom_call

    linear, signature = custom_call(recording.know(ts.Kernel(matmul.plan))), matmul.plan.signature
    monkeypatch.setattr(
        "tilesched.runtime.launch._ALIGNMENT", 16
    )  # so that all later calls patch the first's arguments
    calls = [[jax.numpy.zeros((rows, 64), "float16") for rows in (300, 128)] for _ in range(3)]
    for inputs in calls:
        values = signature.named({"m": 300})
        for tensor, x in zip((*signature.inputs, *signature.outputs), (*inputs, linear(*inputs)), strict=True):
            locate(values, tensor, dense_view(tensor, values, x.block_until_ready().unsafe_buffer_pointer()))
        assert recording.launched.pop() == prescribed(*matmul.plan.variants[0].launches, values, STREAM)


def test_a_misaligned_buffer_is_refused(jax, recording, matmul, monkeypatch):
    from tilesched.jax import custom_call

    linear, address = custom_call(recording.know(ts.Kernel(matmul.plan))), dlpack.address
    a, b = (np.zeros((rows, 64), "float16") for rows in (4, 128))
    linear(a, b).block_until_ready()
    monkeypatch.setattr(dlpack, "address", lambda capsule: address(capsule) + 2)
    with pytest.raises(Exception, match="not aligned as XLA's own are"):
        linear(a, b).block_until_ready()
    assert len(recording.launched) == 1


def test_the_plain_schedule_warns_when_tracing(jax, matmul):
    from tilesched.jax import custom_call

    (fast, *others), (m,) = matmul.plan.variants, matmul.plan.signature.variables
    fast = replace(fast, guards=((call("lt", m, wrap(9, m)), "m is under 9"),))
    linear = custom_call(ts.Kernel(replace(matmul.plan, variants=(fast, *others))))
    with pytest.warns(ts.TileschedWarning, match="plain schedule.*only where m is under 9"):
        jax.eval_shape(linear, *(np.zeros((rows, 64), "float16") for rows in (9, 128)))


def test_the_cpu_backend_is_refused(jax, matmul):
    from tilesched.jax import custom_call

    inputs = [jax.device_put(np.zeros((rows, 64), "float16"), jax.devices("cpu")[0]) for rows in (4, 128)]
    with pytest.raises(Exception, match="gemm needs a GPU, but JAX runs it on the CPU"):
        custom_call(matmul)(*inputs).block_until_ready()


_SERVING = """
import sys; sys.modules["tvm"] = None
import jax, tilesched as ts
from tilesched.jax import custom_call
for kernel in ts.load(sys.argv[1], "sm_90a").values():
    values = dict.fromkeys(kernel.plan.signature.variables, 8)
    inputs = [jax.ShapeDtypeStruct(t.shape_at(values), t.dtype) for t in kernel.plan.signature.inputs]
    print("custom_call" in jax.jit(custom_call(kernel)).trace(*inputs).lower(lowering_platforms=("cuda",)).as_text())
"""


def test_a_bundles_kernels_are_lowered_for_cuda_without_tvm(jax, tmp_path):
    assert set(python("-c", _SERVING, BUNDLE, cwd=tmp_path, path=ROOT).split()) == {"True"}


@pytest.fixture
def gpu(jax):
    if jax.default_backend() != "gpu":
        pytest.skip("needs JAX's CUDA plugin")


@pytest.mark.gpu
@pytest.mark.parametrize("command_buffer", [False, True])
def test_launches_are_ordered_with_xlas_own_and_the_host_does_not_wait(jax, gpu, command_buffer):
    """Each step permutes the columns and adds 1. The second and later runs have other addresses."""
    size, steps = 8192, 40
    linear = Compiled(command_buffer, None).call(gemm(size, size, size, "float16"))

    @jax.jit
    def chain(x, shift):
        for _ in range(steps):
            x = linear(x, shift) + 1
        return x

    start = np.random.default_rng(0).integers(-9, 9, (size, size), "int8").astype("float16")
    shift, kept = jax.numpy.roll(jax.numpy.eye(size, dtype="float16"), 1, 0), []
    for n in range(4):
        x = jax.numpy.asarray(start + n).block_until_ready()
        began = time.perf_counter()
        y = chain(x, shift)
        returned = time.perf_counter() - began
        y.block_until_ready()
        total = time.perf_counter() - began
        kept += x, y
        assert np.array_equal(np.asarray(y), np.roll(start, steps, 1) + n + steps)
    assert returned < total / 2


@pytest.mark.gpu
def test_the_manuals_examples(jax, gpu):
    namespace = {}
    for block in re.findall(r"```py\n(.*?)```", (ROOT / "docs/jax.md").read_text("utf-8"), re.S):
        exec(block, namespace)
    a, b, c = (np.asarray(namespace[name], "float64") for name in "abc")
    np.testing.assert_allclose(c, np.tanh(a @ b.T), atol=0.02)
    assert np.isfinite(np.asarray(namespace["dq"], "float32")).all()
