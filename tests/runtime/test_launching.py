"""The arguments that reach the driver: they follow the plan, and are the same on the fast and slow paths."""

import copy
import ctypes
import random
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import by_rule
from tests.support.recording_driver import SMS, Launched, Map
from tilesched.ir.dtypes import INDEX
from tilesched.ir.evaluate import evaluate
from tilesched.ir.expr import Var, call, wrap
from tilesched.runtime import arrays
from tilesched.runtime.arrays import View
from tilesched.runtime.binding import dense_view, locate
from tilesched.runtime.formulas import formulas
from tilesched.runtime.plan import Scalar, TensorMap
from tilesched.schedules import attention, conv, gemm

pytestmark = pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")

TARGET = "sm_90a"
# From cuda.h: CUtensorMapDataType by the element's bytes, CUtensorMapSwizzle, and CU_TENSOR_MAP_L2_PROMOTION_L2_128B.
ELEMENTS, SWIZZLES, PROMOTION = {1: 0, 2: 1, 4: 2, 8: 4}, {0: 0, 32: 1, 64: 2, 128: 3}, 2


def built(operator):
    return ts.build(by_rule(operator, target=TARGET))


@pytest.fixture(scope="module")
def matmul():
    return built(gemm("m", 128, 64, "float16"))


@pytest.fixture(scope="module")
def decoding():
    return built(attention("batch", 4, 1, 64, kv_heads=2, kv_length="kv_length", dtype="float16"))


@pytest.fixture(scope="module")
def staged():
    """Three launches, two workspaces, a scalar and two outputs."""
    X, factor = te.placeholder((te.var("n"), 8), "float16", "X"), te.var("factor", "float32")
    A = te.compute(X.shape, lambda i, j: X[i, j].astype("float32") * factor, "A")
    B = te.compute(X.shape, lambda i, j: A[i, 7 - j] + 1, "B")
    Y, Z = (te.compute(X.shape, lambda i, j: A[i, j] * B[i, 7 - j], name) for name in "YZ")
    return ts.build(ts.Schedule(ts.Operator([X], [Y, Z]), TARGET))


def prescribed(launch, values, stream=0):
    """The launch as the plan has it, by the interpreter of expressions."""
    blocks = int(evaluate(launch.clusters, values))
    blocks = launch.cluster * (min(blocks, SMS // launch.cluster) if launch.persistent else blocks)

    def argument(parameter):
        match parameter:
            case Scalar(value, dtype):
                return np.array(evaluate(value, values), dtype).tobytes()
            case TensorMap(tensor, element, extents, strides, box, swizzle):
                (address,) = (x for v, x in values.items() if (v.name, v.kind) == (tensor, "address"))
                numbers = ([evaluate(e, values) for e in reversed(es)] for es in (extents, strides))
                modes = ELEMENTS[element], 0, SWIZZLES[swizzle], PROMOTION, 0
                return Map(address, *numbers, box[::-1], [1] * len(box), *modes).pack()
        return np.int32(blocks).tobytes()

    arguments = [*map(argument, launch.parameters)]
    return Launched(launch.symbol, blocks, launch.threads, launch.shared_bytes, stream, arguments)


def test_formulas_agree_with_the_interpreter():
    rng, leaves = random.Random(0), [Var(name, "size", INDEX, -50, 50) for name in "abc"]

    def condition(depth):
        if depth and (op := rng.choice(["and", "or", "not", None, None])):
            return call(op, *(condition(depth - 1) for _ in range(1 if op == "not" else 2)))
        return call(rng.choice(["lt", "le", "eq", "ne"]), number(depth), number(depth))

    def number(depth):
        if not depth:
            return rng.choice([*leaves, wrap(rng.randrange(1, 9), leaves[0])])
        op = rng.choice(["add", "sub", "mul", "floordiv", "mod", "min", "max", "select"])
        return call(op, *[condition(depth - 1)] * (op == "select"), number(depth - 1), number(depth - 1))

    compute = formulas(expressions := [make(2) for make in (number, condition) for _ in range(100)])
    for _ in range(10):
        values = {leaf: rng.randrange(-4, 5) for leaf in leaves}
        assert compute(values) == [evaluate(e, values) for e in expressions]


def test_no_text_of_a_plan_becomes_code():
    variable = Var("x]; 1 / 0; [", "size", INDEX, 0, 9)
    assert formulas([variable * 3 + 1])({variable: 2}) == [7]


@pytest.mark.parametrize("name", ["matmul", "decoding", "staged"])
def test_arguments_are_as_the_plan_prescribes(name, request, recording):
    kernel = recording.know(copy.copy(request.getfixturevalue(name)))
    signature = kernel.plan.signature
    for size, variant in [(size, variant) for size in (1, 77, 20_000) for variant in kernel.plan.variants]:
        values = {
            v: 0.3 if v.kind == "scalar" else min(size, 3 if v.name == "batch" else size) for v in signature.variables
        }
        for n, tensor in enumerate((*signature.inputs, *signature.outputs, *variant.workspaces)):
            view = dense_view(tensor, values, n << 40)
            locate(values, tensor, view._replace(strides=tuple(s if s == 1 else s << 20 for s in view.strides)))
        recording.launched.clear()
        for launch in kernel._prepare(variant, values, 0, 5):
            launch()
        assert recording.launched == [prescribed(launch, values, 5) for launch in variant.launches] != []


def test_the_driver_gets_an_im2col_map_with_the_width_first(recording):
    """As CUTLASS passes it, though the driver's manual lists the height first."""
    kernel = recording.know(built(conv(2, 64, 64, "9x12", kernel="3x5", stride="1x2", padding="0x2")))
    (variant, *_), values, calls = kernel.plan.variants, {}, []

    def encode(element, rank, address, extents, strides, lower, upper, channels, pixels, steps, *modes):
        calls.append(([*map(int, extents)], lower, upper, channels, [*map(int, steps)], len(modes)))
        return 0, recording.CUtensorMap()

    recording.cuTensorMapEncodeIm2col = encode
    for n, tensor in enumerate((*kernel.plan.signature.inputs, *kernel.plan.signature.outputs)):
        locate(values, tensor, dense_view(tensor, values, n << 40))
    kernel._prepare(variant, values, 0, 0)
    assert calls == [([64, 12, 9, 2], [-2, 0], [-3, -2], 64, [1, 2, 1, 1], 4)]


def test_an_argument_that_does_not_fit_its_type_is_refused(matmul, recording):
    (size,), variant = matmul.plan.signature.variables, matmul.plan.variants[0]
    variant = replace(variant, launches=(replace(variant.launches[0], parameters=(Scalar(size * 2, "int32"),)),))
    kernel = recording.know(ts.Kernel(replace(matmul.plan, variants=(variant,))))
    with pytest.raises(OverflowError):
        kernel._prepare(variant, {size: 2**30}, 0, 0)


def check_fast_path(kernel, recording, monkeypatch, *inputs, out=None, **scalars):
    """Makes a call that must not take the slow path, and compares its launches with the plan's."""
    recording.launched.clear()
    with monkeypatch.context() as patch:
        patch.setattr(kernel, "_call_on_device", lambda *_, **__: pytest.fail("It took the slow path."))
        results = kernel(*inputs, out=out, **scalars)
    signature, variant = kernel.plan.signature, kernel.plan.variants[0]
    values = signature.bind([tuple(x.shape) for x in inputs], scalars)
    arrays = (*inputs, *(results if isinstance(results, tuple) else [results]))
    for tensor, x in zip((*signature.inputs, *signature.outputs), arrays, strict=True):
        assert (x.shape, str(x.dtype)) == (tensor.shape_at(values), f"torch.{tensor.dtype}")
        locate(values, tensor, View(x.data_ptr(), tuple(x.shape), x.stride(), tensor.dtype))
    for tensor, offset in zip(variant.workspaces, variant.arena.offsets, strict=True):  # in the last allocation
        locate(values, tensor, dense_view(tensor, values, recording.allocated.start + int(evaluate(offset, values))))
        assert evaluate(offset, values) + tensor.bytes_at(values) <= len(recording.allocated)
    assert recording.launched == [prescribed(launch, values, recording.stream) for launch in variant.launches]


def test_each_step_of_decoding_takes_the_fast_path(decoding, recording, torch, monkeypatch):
    kernel = recording.know(copy.copy(decoding))

    def tensors(batch, keys, room):
        q = torch.empty(batch, 1, 4, 64).half().transpose(1, 2)
        return q, *(torch.empty(batch, 2, room or keys, 64).half()[:, :, :keys] for _ in "KV")

    kernel(*(first := tensors(1, 5, None)))
    kernel(*first, out=torch.empty_like(first[0]))
    for batch, keys, room in [(1, 6, None), (1, 1, None), (3, 129, None), (3, 130, 256), (40, 700, None), (1, 6, None)]:
        for recording.stream in (0, 0, 0, 9):
            check_fast_path(kernel, recording, monkeypatch, *tensors(batch, keys, room))
        check_fast_path(kernel, recording, monkeypatch, *(x := tensors(batch, keys, room)), out=torch.empty_like(x[0]))


def test_workspaces_and_outputs_follow_the_size(staged, recording, torch, monkeypatch):
    kernel = recording.know(copy.copy(staged))
    assert len(kernel.plan.variants[0].workspaces) == 2
    for factor in (0.5, 3.0):
        kernel(torch.empty(4, 8).half(), factor=factor)
    for rows in (4, 1, 1000, 17, 17):
        for factor in (0.5, 3.0):
            check_fast_path(kernel, recording, monkeypatch, torch.empty(rows, 8).half(), factor=factor)


def test_a_new_size_gets_the_nearest_schedule(matmul, recording, torch):
    small = matmul.plan.variants[0]
    small = replace(small, launches=(replace(small.launches[0], symbol="small", cubin="AA=="),))
    variants = replace(matmul.plan.variants[0], sizes=(("m", 1024),)), replace(small, sizes=(("m", 1),))
    kernel = recording.know(ts.Kernel(replace(matmul.plan, variants=variants)))
    for rows in (sizes := (1000, 900, 2, 3, 33, 31, 1)):
        kernel(torch.empty(rows, 64).half(), torch.empty(128, 64).half())
    assert [launch.symbol == "small" for launch in recording.launched] == [rows < 32 for rows in sizes]


def test_a_new_size_is_still_checked(matmul, recording, torch):
    kernel, b, pool = recording.know(copy.copy(matmul)), torch.empty(128, 64).half(), torch.empty(2**14).half()
    kernel(pool[:256].view(4, 64), b)
    kernel(pool[:256].view(4, 64), b, out=torch.empty(4, 128).half())
    recording.launched.clear()
    a = pool[:320].view(5, 64)
    wrong = {
        r"shape \(5, 32\)": (a[:, :32], b, None),
        r"shape \(127, 64\)": (a, b[1:], None),
        "array of bfloat16": (a.bfloat16(), b, None),
        r"with m = 5.*shape \(6, 128\)": (a, b, torch.empty(6, 128).half()),
        "C overlaps A": (a, b, pool[256:896].view(5, 128)),
        r"C overlaps A in": (pool[:448].view(7, 64), b, pool[:896].view(7, 128)),
        "overlap one another": (a, b, torch.empty(128).half().expand(5, 128)),
    }
    for message, (*inputs, out) in wrong.items():
        with pytest.raises(ts.ArgumentError, match=message):
            kernel(*inputs, out=out)
    assert kernel(a[:0], b).shape == (0, 128) and not recording.launched
    for awkward in (pool[1:385].view(6, 64), pool[:448].view(64, 7).T, pool[:520].view(8, 65)[:, :64]):
        with pytest.warns(ts.TileschedWarning, match="a copy of A"):
            kernel(awkward, b)


@pytest.mark.filterwarnings("ignore:.*(nested tensors|Sparse CSR)")
def test_a_repeated_call_refuses_tensors_without_strides(matmul, recording, torch):
    """PyTorch's guards would abort the process on some of these."""
    kernel, a, b = recording.know(copy.copy(matmul)), torch.zeros(4, 64).half(), torch.zeros(128, 64).half()
    odd = [b.to_sparse(), b.to_sparse_csr(), torch.nested.nested_tensor([b]), b._neg_view(), b.to("meta")]
    for other in [*odd, b.float().to_mkldnn()] if torch.backends.mkldnn.is_available() else odd:
        for _ in range(3):
            kernel(a, b)
        with pytest.raises(ts.ArgumentError, match=r"B must be dense|no memory of its own"):
            kernel(a, other)


def test_a_repeated_call_allocates_on_its_own_gpu(staged, recording, torch, monkeypatch):
    kernel, x, devices, empty = recording.know(copy.copy(staged)), torch.empty(4, 8).half(), [], torch.empty_strided
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch._C, "_cuda_getDevice", lambda: 1)
    monkeypatch.setattr(
        torch, "empty_strided", lambda *a, dtype, device: devices.append(device) or empty(*a, dtype=dtype)
    )
    for _ in range(3):
        kernel(x, factor=2.0)
    assert devices == [0] * 6


def test_a_repeated_call_reports_a_failed_launch(matmul, recording, torch):
    kernel, a, b = recording.know(copy.copy(matmul)), torch.empty(4, 64).half(), torch.empty(128, 64).half()
    recording.cuLaunchKernelEx = lambda *_: (status,)
    status = 0
    for _ in range(3):
        kernel(a, b)
    status = recording.CUresult.CUDA_ERROR_LAUNCH_FAILED
    with ThreadPoolExecutor(1) as thread:
        for attempt in (lambda: kernel(a, b), thread.submit(kernel, a, b).result):
            with pytest.raises(ts.DeviceError, match="cuLaunchKernelEx failed with CUDA_ERROR_LAUNCH_FAILED"):
                attempt()


def test_an_extent_that_must_be_solved_for_takes_the_slow_path(recording, torch):
    X = te.placeholder(((n := te.var("n")) + 1, 8), "float16", "X")
    kernel = recording.interpreting(ts.Operator([X], [te.compute((n, 8), lambda i, j: X[i + 1, j], "Y")]))
    for rows in (4, 9, 2, 4):
        assert torch.equal(kernel(x := torch.randn(rows, 8).half()), x[1:])


def test_a_new_thread_needs_no_context_of_its_own(matmul, recording, torch, monkeypatch):
    kernel, b = recording.know(copy.copy(matmul)), torch.empty(128, 64).half()
    with ThreadPoolExecutor(1) as thread:
        thread.submit(kernel, torch.empty(4, 64).half(), b).result()
        for rows in (4, 9, 9, 300):
            thread.submit(check_fast_path, kernel, recording, monkeypatch, torch.empty(rows, 64).half(), b).result()
        assert thread.submit(recording.cuCtxGetCurrent).result() == (0, 0)


@pytest.mark.parametrize("stream", [None, 0])
def test_workspaces_come_from_pytorchs_allocator_on_the_slow_path_too(staged, recording, torch, monkeypatch, stream):
    kernel, taken, empty = recording.know(copy.copy(staged)), [], arrays._Torch.empty
    recording.cuMemAllocAsync = lambda *_: (recording.CUresult.CUDA_ERROR_OUT_OF_MEMORY,)
    monkeypatch.setattr(arrays._Torch, "empty", lambda *args: taken.append(empty(*args)) or taken[-1])
    kernel(x := torch.empty(4, 8).half(), factor=2, stream=stream)
    given = {argument for launch in recording.launched for argument in launch.arguments}
    assert len(taken) == 3 and {np.uint64(array.data_ptr()).tobytes() for array in taken} <= given

    def full(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(arrays._Torch, "empty", full)
    with pytest.raises(torch.OutOfMemoryError, match=r"needs 640 bytes for its intermediates \(the largest is A"):
        kernel(x, factor=3, out=taken[:2])


@pytest.mark.parametrize("capability", [(9, 0), (10, 0), (10, 3), (10, 7), (11, 0), (12, 0), (12, 1)])
def test_tensor_maps_of_under_128_kib_lose_bit_85_on_blackwell(matmul, recording, torch, capability):
    """The stand-in driver sets the bit whenever it encodes a map or replaces its address."""
    encode, replace_address = recording.cuTensorMapEncodeTiled, recording.cuTensorMapReplaceAddress

    def faulty(encoded):
        (ctypes.c_uint64 * 2).from_address(encoded.getPtr())[1] |= 1 << 21
        return 0, encoded

    recording.cuTensorMapEncodeTiled = lambda *args: faulty(encode(*args)[1])
    recording.cuTensorMapReplaceAddress = lambda encoded, address: faulty(encoded) and replace_address(encoded, address)
    recording.capability, b = capability, torch.empty(128, 64).half()
    variant = matmul.plan.variants[0]
    variant = replace(variant, launches=(replace(variant.launches[0], shared_bytes=0),))
    kernel = recording.know(ts.Kernel(replace(matmul.plan, target="sm_{}{}".format(*capability), variants=(variant,))))
    # Rows, their stride, and whether the first byte to the last span less than 128 KiB.
    views = [
        (5, 4096, True),
        (1024, 64, False),
        (1023, 64, True),
        (2, 65464, True),
        (2, 65472, False),
        (1, 2**20, True),
    ]
    for rows, stride, is_small in views:
        tensors = [torch.empty_strided((rows, 64), (stride, 1), dtype=torch.float16) for _ in range(3)]
        for a, stream in zip(tensors, (None, None, 0), strict=True):
            kernel(a, b, stream=stream)
            words = [np.frombuffer(x, "uint64") for x in recording.launched[-1].arguments if len(x) == 128]
            (word,) = (int(x[1]) for x in words if x[0] == a.data_ptr())
            assert word == 64 + (0 if is_small and capability != (9, 0) else 1 << 21)


def test_a_kernel_is_not_launched_with_too_little_shared_memory(matmul, recording, torch, monkeypatch):
    from tilesched.autotune.models.forwards import devices_of

    variant, inputs = matmul.plan.variants[0], (torch.empty(4, 64).half(), torch.empty(128, 64).half())
    variant = replace(variant, launches=(replace(variant.launches[0], shared_bytes=147_456),))
    kernel = recording.know(ts.Kernel(replace(matmul.plan, target="sm_80", variants=(variant,))))
    recording.capability = 8, 9
    with pytest.raises(ts.DeviceError, match=r"needs 147,456 bytes of shared memory.* has 101,376"):
        kernel(*inputs)
    recording.capability = 8, 0
    kernel(*inputs)
    assert len(recording.launched) == 1
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "get_device_capability", [(8, 0), (8, 9), (9, 0), (12, 0)].__getitem__)
    assert [device.index for device in devices_of(kernel)] == [0, 2]
