"""Calling kernels. What is refused before the launch needs no GPU."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest
from tvm import te, topi

import tilesched as ts
from tests.support import RULE_TARGET, instructions
from tilesched.runtime import dlpack, driver, fast_path
from tilesched.runtime.arrays import View
from tilesched.runtime.binding import check_memory
from tilesched.runtime.memory import DeviceArray
from tilesched.schedules import default_rule, gemm

N, K = 136, 72


def by_rule(operator):
    default_rule(schedule := ts.Schedule(operator, RULE_TARGET))
    return ts.build(schedule)


@pytest.fixture(scope="module")
def kernel():
    return by_rule(gemm("m", N, K, "float16", epilogue="residual"))


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def arrays(m=200, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(-3, 4, shape).astype("float16") for shape in ((m, K), (N, K), (m, N))]


def expected(a, b, residual):
    return a.astype("float64") @ b.astype("float64").T + residual


def on_gpu(torch, host):
    return [torch.from_numpy(array).cuda() for array in host]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda a, b, r: (a, b), "takes 3 tensors"),
        (lambda a, b, r: (a, b[:-1], r), r"B: float16\[136, 72\].*shape \(135, 72\)"),
        (lambda a, b, r: (a, b, r[:7]), r"with m = 200.*shape \(7, 136\)"),
        (lambda a, b, r: (a[0], b, r), r"shape \(72,\)"),
        (lambda a, b, r: (a.astype("float32"), b, r), "array of float32"),
        (lambda a, b, r: (a.tolist(), b, r), "A must be a PyTorch, CuPy, JAX or NumPy array, not list"),
    ],
)
def test_wrong_arguments_are_named_before_any_launch(kernel, change, message):
    with pytest.raises(ts.ArgumentError, match=message):
        kernel(*change(*arrays()))


def test_wrong_keywords_and_outputs_are_named(kernel):
    with pytest.raises(ts.ArgumentError, match="no variable 'scale'"):
        kernel(*arrays(), scale=2)
    with pytest.raises(ts.ArgumentError, match=r"C: float16.*shape \(3, 3\)"):
        kernel(*arrays(), out=np.zeros((3, 3), "float16"))


@pytest.mark.parametrize("name", ["float8_e4m3", "float8_e4m3fn", "torch.float8_e4m3fn"])
def test_both_e4m3_names_mean_one_format_but_an_array_of_the_other_is_refused(name):
    operator = gemm(2, 2, 2, name)
    assert operator.signature.inputs[0].dtype == "float8_e4m3fn"
    other = np.ones((2, 2), ml_dtypes.float8_e4m3)
    default_rule(schedule := ts.Schedule(operator, "sm_90a"))
    assert "wgmma f8" in instructions(schedule)
    built = ts.build(schedule)
    for call in (built, lambda *inputs: ts.interpret(operator, *inputs)):
        with pytest.raises(ts.ArgumentError, match="another format"):
            call(other, other)


@pytest.mark.parametrize(
    "name", ["bf16", "torch.bfloat16", "BFloat16", ml_dtypes.bfloat16, np.dtype(ml_dtypes.bfloat16)]
)
def test_names_of_bfloat16(name):
    assert gemm(8, 8, 8, name).key == gemm(8, 8, 8, "bfloat16").key


def test_overlap_is_judged_by_bytes_reached(kernel):
    signature = replace(kernel.plan.signature, inputs=kernel.plan.signature.inputs[:1])
    backwards = View(1000 + 2 * 56, (8, 8), (-8, 1), "float16")  # bytes 1000 to 1128
    check_memory(signature, [backwards, View(1128, (8, 8), (8, 1), "float16")])
    with pytest.raises(ts.ArgumentError, match="C overlaps A"):
        check_memory(signature, [backwards, View(874, (8, 8), (8, 1), "float16")])
    with pytest.raises(ts.ArgumentError, match="overlap one another"):
        check_memory(signature, [backwards, View(4096, (8, 8), (0, 1), "float16")])


def test_dlpack_gives_address_shape_strides_and_dtype():
    view = np.zeros((6, 10), "int16")[1:, ::2]
    assert dlpack.read(view.__dlpack__()) == (view.ctypes.data, (5, 5), (10, 2), "int16")


@pytest.mark.skipif(driver.has_gpu(), reason="there is a GPU")
def test_without_a_gpu_a_call_says_so(kernel):
    with pytest.raises(ts.DeviceError, match="needs a GPU"):
        kernel(*arrays())


@pytest.mark.gpu
@pytest.mark.parametrize("m", [0, 1, 200, 5000])
def test_numpy_arrays_are_copied(kernel, m):
    host = arrays(m)
    np.testing.assert_array_equal(kernel(*host), expected(*host))
    out = np.empty((N, m), "float16").T
    assert kernel(*host, out=out) is out
    np.testing.assert_array_equal(out, expected(*host))


@pytest.mark.gpu
def test_torch_in_place_and_strided(kernel, torch):
    host = arrays()
    a, b, r = on_gpu(torch, host)
    wide = torch.full((200, 2 * N), 7, dtype=torch.float16, device="cuda")
    kernel(torch.cat([a, a], 1)[:, K:], b, r, out=wide[:, N:])
    np.testing.assert_array_equal(wide[:, N:].cpu(), expected(*host))
    assert (wide[:, :N] == 7).all()
    for awkward in (a.T.contiguous().T, torch.cat([a[:, :1], a], 1)[:, 1:]):
        with pytest.warns(ts.TileschedWarning, match="a copy of A: .* of A"):
            np.testing.assert_array_equal(kernel(awkward, b, r).cpu(), expected(*host))
        with pytest.warns(ts.TileschedWarning, match="plain schedule.* of A"):
            np.testing.assert_array_equal(kernel(awkward, b, r, stream=0).cpu(), expected(*host))
    with pytest.warns(ts.TileschedWarning, match="a copy of C"):
        kernel(a, b, r, out=wide[:, ::2])
    np.testing.assert_array_equal(wide[:, ::2].cpu(), expected(*host))


@pytest.mark.gpu
def test_torch_on_the_wrong_device_or_overlapping_is_refused(kernel, torch):
    a, b, r = on_gpu(torch, arrays())
    for stray in (b.cpu(), b.cpu().numpy()):
        with pytest.raises(ts.ArgumentError, match="B is on the CPU"):
            kernel(a, stray, r)
    rows = torch.cat([r, r[:1]])
    with pytest.raises(ts.ArgumentError, match="C overlaps residual"):
        kernel(a, b, rows[:-1], out=rows[1:])


@pytest.mark.gpu
@pytest.mark.parametrize("explicit", [False, True])
def test_the_launch_is_ordered_on_the_callers_stream(kernel, torch, explicit):
    host = arrays()
    a, b, r = on_gpu(torch, host)
    late, stream = torch.zeros_like(a), torch.cuda.Stream()
    kernel(a, b, r)
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(100_000_000)
        late.copy_(a)
        result = None if explicit else kernel(late, b, r)
    result = kernel(late, b, r, stream=stream) if explicit else result
    stream.synchronize()
    np.testing.assert_array_equal(result.cpu(), expected(*host))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")
@pytest.mark.parametrize("with_workspace", [False, True])
def test_a_graph_captured_on_another_stream_holds_the_launch(kernel, torch, with_workspace):
    kernel = ts.build(ts.Schedule(kernel.schedule.operator)) if with_workspace else kernel
    tensors, graph = on_gpu(torch, arrays()), torch.cuda.CUDAGraph()
    kernel(*tensors)
    with torch.cuda.graph(graph):
        result = kernel(*tensors)
    for seed in (1, 2):
        for tensor, new in zip(tensors, host := arrays(seed=seed), strict=True):
            tensor.copy_(torch.from_numpy(new))
        graph.replay()
        np.testing.assert_array_equal(result.cpu(), expected(*host))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")
@pytest.mark.parametrize("with_workspace", [False, True])
def test_repeated_calls_follow_their_addresses_on_any_thread_and_stream(kernel, torch, with_workspace):
    kernel = ts.build(ts.Schedule(kernel.schedule.operator)) if with_workspace else kernel

    def work(seed):
        hosts = [arrays(200 + n % 2, 100 * seed + n) for n in range(20)]
        with torch.cuda.stream(torch.cuda.Stream()):
            tensors = [on_gpu(torch, host) for host in hosts]
            results = [kernel(*t, out=torch.empty_like(t[2]) if n % 3 else None) for n, t in enumerate(tensors * 2)]
            return all((r.cpu().numpy() == expected(*host)).all() for r, host in zip(results, hosts * 2, strict=True))

    with ThreadPoolExecutor(4) as threads:
        assert all(threads.map(work, range(4)))


@pytest.mark.gpu
def test_a_repeated_call_is_still_checked_for_overlap_and_alignment(kernel, torch):
    a, b, r = on_gpu(torch, host := arrays())
    kernel(a, b, r, out=torch.empty_like(r))
    rows = torch.cat([r, r[:8]])  # which keep the alignment
    with pytest.raises(ts.ArgumentError, match="C overlaps residual"):
        kernel(a, b, rows[:-8], out=rows[8:])
    np.testing.assert_array_equal(kernel(a, b, rows[:-8], out=rows[:-8]).cpu(), expected(*host))
    shifted = torch.cat([a.flatten()[:3], a.flatten()])[3:].view_as(a)
    with pytest.warns(ts.TileschedWarning, match="a copy of A"):
        np.testing.assert_array_equal(kernel(shifted, b, r, out=torch.empty_like(r)).cpu(), expected(*host))


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:.*nested tensors")
@pytest.mark.parametrize("shortcuts", [True, False])
def test_a_much_repeated_call_still_tells_tensors_apart(kernel, torch, monkeypatch, shortcuts):
    if not shortcuts:
        monkeypatch.setattr(fast_path, "_shortcut", lambda *_: None)
    kernel, (a, b, r) = copy.copy(kernel), on_gpu(torch, host := arrays())
    odd = (b._neg_view(), b.to_sparse(), torch.nested.nested_tensor([b]), b.bfloat16(), b[1:], b.cpu())
    for n, other in enumerate(odd):
        with torch.inference_mode(n % 2 == 1):
            for _ in range(4):
                np.testing.assert_array_equal(kernel(a, b, r).cpu(), expected(*host))
            with pytest.raises(ts.ArgumentError):
                kernel(a, other, r)
    np.testing.assert_array_equal(kernel(a, torch.cat([b, b], 1)[:, K:], r).cpu(), expected(*host))


@pytest.mark.gpu
def test_back_to_back_launches_see_each_others_results(torch):
    """Each launch may start before the one before it has ended."""
    step = by_rule(gemm(4096, 256, 256, "float16"))
    start = torch.randn(4096, 256, device="cuda").half()
    shift, x = torch.eye(256, device="cuda").half().roll(1, 0), [start.clone(), torch.empty_like(start)]
    step(x[0], shift, out=x[1])
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for n in range(100):
            step(x[n % 2], shift, out=x[1 - n % 2])
    graph.replay()
    assert torch.equal(x[0], start.roll(100, 1))


@pytest.mark.gpu
def test_cupy(kernel):
    cupy, host = pytest.importorskip("cupy"), arrays()
    with cupy.cuda.Stream(non_blocking=True):
        result = kernel(*map(cupy.asarray, host))
        assert isinstance(result, cupy.ndarray)
        np.testing.assert_array_equal(result.get(), expected(*host))


@pytest.mark.gpu
def test_jax(kernel, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    jax, host = pytest.importorskip("jax"), arrays()
    inputs = [jax.numpy.asarray(array) * 1 for array in host]
    results = [kernel(*inputs), kernel(inputs[0] * 0, *inputs[1:])]
    assert isinstance(results[0], jax.Array)
    np.testing.assert_array_equal(results[0] + 0, expected(*host))
    np.testing.assert_array_equal(results[1], host[2])
    with pytest.raises(ts.ArgumentError, match="immutable"):
        kernel(*inputs, out=results[0])
    with pytest.raises(ts.ArgumentError, match=r"jax\.jit"):
        jax.jit(kernel)(*inputs)


@pytest.mark.gpu
def test_a_thread_without_a_context(kernel):
    host, results = arrays(), []
    (thread := threading.Thread(target=lambda: results.append(kernel(*map(DeviceArray.of, host)).numpy()))).start()
    thread.join()
    np.testing.assert_array_equal(results[0], expected(*host))


@pytest.mark.gpu
def test_tensors_beyond_two_to_the_31_are_right_at_their_far_end(torch):
    m = 2**31 // 1024 + 200
    a, b = (
        torch.randint(-2, 3, (m, 1024), device="cuda", dtype=torch.int8).half(),
        torch.eye(1024, device="cuda").half(),
    )
    c = by_rule(gemm(m, 1024, 1024, "float16"))(a, b)
    assert torch.equal(c[-4096:], a[-4096:]) and torch.equal(c[:4096], a[:4096])
    for shape, view in (((m, 1024), a), ((te.var("n", "int64"),), a.view(-1))):
        X = te.placeholder(shape, "float16", "X")
        by_rule(ts.Operator([X], [topi.add(X, X)]))(view, out=c.view(view.shape))
        assert torch.equal(c[-4096:], 2 * a[-4096:])
        c.zero_()


@pytest.mark.gpu
def test_a_profiler_shows_the_operators_name(kernel, torch):
    tensors = on_gpu(torch, arrays())
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        kernel(*tensors)
        torch.cuda.synchronize()
    assert any("gemm" in event.name for event in profile.events())
