"""Exported C sends the driver what the Python runtime does, and refuses what it refuses."""

import ctypes
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import tilesched as ts
from tests.runtime.c_export.calling import WORKSPACE, At, Refused, views_of
from tests.runtime.c_export.compiling import CPP, run
from tests.runtime.c_export.made_up import NAMES

SCALARS = {"float32": 0.1, "float64": -1e300, "int32": -7, "int64": -(2**63)}
SMALL = {"m": 4, "n": 8}

# The tests are few and loop over their cases, since each xdist worker that gets one builds the kernels.
CALLS = [
    *((90, "gemm", {"m": m}) for m in (0, 1, 300, 100_000)),
    (90, "gemm", {"m": 9, "A": At(strides=(8192, 1)), "C": At(16, (260, 1))}),
    (90, "gemm", {"m": 1, "A": At(strides=(3, 1))}),
    (90, "gemm", {"m": 9, "A": At(2)}),
    (90, "gemm", {"m": 9, "A": At(strides=(0, 1)), "B": At(strides=(1, 256))}),
    (90, "gemm", {"m": 9, "C": At(1 << 20, (-256, 1))}),
    *((90, "attention", {"batch": b, "keys": k}) for b, k in ((1, 1), (3, 777), (200, 40_000), (2, 0), (0, 5))),
    (90, "attention", {"batch": 2, "keys": 50, "K": At(strides=(6400, 64, 128, 1))}),
    (90, "attention", {"batch": 2, "keys": 50, "V": At(6)}),
    *((90, "conv", {"batch": batch}) for batch in (1, 37)),
    (90, "conv", {"batch": 2, "X": At(2)}),
    *((90, "staged", {"n": n, **SCALARS}) for n in (0, 1, 1001)),
    *((gpu, "proj", {}) for gpu in (90, 100, 103)),
    *((gpu, "double", {"m": m}) for gpu in (90, 100) for m in (1, 255, 256, 257, 5000)),
    *((90, "tuned", {"m": m, "n": n}) for m in (1, 5, 6, 7, 191, 192, 193) for n in (7, 8)),
    *((107, "grids", {"m": m, "n": 1}) for m in (1, 9, 1000)),
    *((100, "packed", {"m": m, "n": 256}) for m in (1, 127, 128, 682, 683, 1023, 1024)),  # each map around 128 KiB
    (103, "packed", {"m": 3, "n": 4, "A": At(1, (48, 1)), "B": At(strides=(96, 2)), "unread": None}),
    (90, "updating", SMALL),
    (90, "updating", SMALL | {"X": At(strides=(1, 4)), "Y": At(within="W")}),
    (90, "updating", SMALL | {"Y": At(128, within="W")}),
    (90, NAMES[0], {name: n % 9 for n, name in enumerate(NAMES)}),
    *((90, name, SMALL) for name in NAMES[1:]),
]
REFUSALS = [
    (90, "gemm", {"m": 9, "A": At(1)}, "INVALID_ARGUMENT gemm: A is not aligned to its elements of 2 bytes"),
    (90, "gemm", {"m": 9, "B": None}, "INVALID_ARGUMENT gemm: B is NULL"),
    (90, "gemm", {"m": 2**31}, "INVALID_ARGUMENT gemm: m is 2147483648, outside 0 to"),
    (90, "gemm", {"m": 9, "C": At(strides=(255, 1))}, "OVERLAP .* elements of the output C overlap"),
    (90, "gemm", {"m": 9, "C": At(9 * 4096 - 4, within="A")}, "OVERLAP .* output C overlaps A"),
    (90, "gemm", {"m": 9, "C": At(-4, (-256, 1), "B")}, "OVERLAP .* output C overlaps B"),
    (90, "staged", {"n": 4, **SCALARS, "Z": At(within="Y")}, "OVERLAP .* output Z overlaps Y"),
    (90, "staged", {"n": 4, **SCALARS, "int32": 2**31}, "INVALID_ARGUMENT .* int32 is 2147483648"),
    (90, "tuned", {"m": 4, "n": 1000}, "NOT_SUPPORTED tuned runs only where n is below 1,000"),
    (90, "tuned", SMALL | {"Y": At(within="X")}, "OVERLAP .* not built to write it in place"),
    (90, "updating", SMALL | {"Y": At(within="X")}, "OVERLAP .* output Z overlaps Y"),
    (90, "updating", SMALL | {"W": At(within="X")}, "OVERLAP .* Z overlaps W in memory, and other blocks read it"),
    (90, "updating", SMALL | {"Y": At(0, (1, 4), "W")}, "OVERLAP .* output Y overlaps W"),
    (100, "packed", {"m": 10**6, "n": 4}, "INVALID_ARGUMENT .* an index is out of bounds"),
    (100, "packed", SMALL | {"B": At(strides=(16, 1))}, "INVALID_ARGUMENT .* strides of B must be multiples of 3"),
    (80, "gemm", {"m": 1}, "NO_KERNEL gemm was exported for sm_90a, but not for this GPU, of compute capability 8.0"),
    (86, "roomy", SMALL, "NO_KERNEL roomy needs 150000 bytes of shared memory, .* has 101376"),
    (90, NAMES[0], dict.fromkeys(NAMES, 1) | {"%s%n": 9}, "NOT_SUPPORTED a b runs only where %s%n.$"),
    (90, NAMES[0], dict.fromkeys(NAMES, 1) | {NAMES[7]: 10}, f"INVALID_ARGUMENT a b: {NAMES[7]} is 10"),
    (90, NAMES[0], dict.fromkeys(NAMES, 1) | {"what??/": 10}, r"INVALID_ARGUMENT a b: what\?\?/ is 10"),
]


def outcome(call, *arguments):
    try:
        return call(*arguments)
    except (Refused, ts.TileschedError):
        return "refused"


def check_calls(exported, reference):
    seen = []
    for gpu, name, arguments in CALLS:
        with exported.loaded(gpu) as module:
            seen.append(found := exported.call(module, name, arguments))
        assert found == reference.call(gpu, name, arguments), (gpu, name, arguments)
    launches = [launch for found in seen for launch in found.launches]
    maps = [bytes.fromhex(x) for launch in launches for x in launch["parameters"] if len(x) == 256]
    assert {(x[101], x[10] >> 5 & 1) for x in maps} == {(0, 0), (0, 1), (1, 1)}  # tiled, patched or not, and im2col
    assert {(bool(x.workspace_bytes), bool(x.unmet)) for x in seen} >= {(False, False), (True, False), (True, True)}


def check_refusals(exported, reference):
    for gpu, name, arguments, message in REFUSALS:
        with exported.loaded(gpu) as module, pytest.raises(Refused, match=message):
            exported.call(module, name, arguments)
        assert exported.take() == [] and outcome(reference.call, gpu, name, arguments) == "refused", message


def check_random_layouts(exported, reference):
    rng, refused = random.Random(0), []

    def somewhere(within):
        strides = tuple(rng.choice((-8, -1, 0, 1, 1, 2, 3, 4, 8)) for _ in range(2))
        return At(rng.choice((0, 0, 0, 2, 4, -12, 32)), rng.choice((None, strides)), rng.choice((None, within)))

    with exported.loaded() as module:
        for _ in range(400):
            arguments = {"m": rng.randrange(4), "n": rng.randrange(1, 4)} | {x: somewhere("W") for x in "XY"}
            found = outcome(exported.call, module, "updating", arguments)
            assert found == outcome(reference.call, 90, "updating", arguments), arguments
            refused.append(found == "refused")
    assert 100 < sum(refused) < 300


def check_choice_of_target(exported, reference):
    for cuda, reference.version in ((12080, "12.8"), (13000, "13.0"), (13990, "13.99")):
        exported.variable("mock_version").value = cuda
        for gpu in (75, 80, 86, 87, 89, 90, 100, 103, 107, 110, 120, 121, 130):
            with exported.loaded(gpu) as module:
                for name in ("fleet", "roomy", "fp4"):
                    found = outcome(exported.call, module, name, SMALL)
                    assert found == outcome(reference.call, gpu, name, SMALL), (cuda, gpu, name)


def check_mistakes_that_only_c_allows(exported):
    with exported.loaded() as module:
        args = exported.args("staged", {"n": 100, **SCALARS})
        size, _ = exported.query(module, "staged", args)
        for workspace, message in (
            ((WORKSPACE, size - 1), f"needs a workspace of {size} bytes for this call, and got {size - 1}"),
            ((0, size), "and got 0"),
            ((WORKSPACE + 128, size), "aligned to 256 bytes"),
            ((args.out_Y - 256, size), "overlaps Y"),
        ):
            with pytest.raises(Refused, match=f"BAD_WORKSPACE .*{message}"):
                exported.launch(module, "staged", args, *workspace)
        args.in_X = args.out_Y = args.out_Z = None
        assert exported.query(module, "staged", args) == (size, None)
        args.dim_n = -1
        with pytest.raises(Refused, match="INVALID_ARGUMENT staged: n is -1"):
            exported.query(module, "staged", args)
        with pytest.raises(Refused, match="INVALID_ARGUMENT staged: the module is NULL"):
            exported.launch(None, "staged", args)
        with pytest.raises(Refused, match="OVERFLOW gemm: A has a stride over"):
            exported.call(module, "gemm", {"m": 2, "A": At(strides=(-(2**63), 1))})
    with exported.loaded(107) as module:
        for sizes, message in (({"m": 8, "n": 2**30}, "exceeds 32 bits"), ({"m": 2**30, "n": 1}, "a grid cannot have")):
            with pytest.raises(Refused, match=f"OVERFLOW .*{message}"):
                exported.call(module, "grids", sizes)  # in its last launch
        args = exported.args("packed", SMALL)
        args.dim_n = 6
        with pytest.raises(Refused, match="INVALID_ARGUMENT packed: B is packed"):
            exported.launch(module, "packed", args)
    assert exported.take() == []


def check_failures_to_load(exported):
    def fails(message, *arguments):
        with pytest.raises(Refused, match=message), exported.loaded(*arguments):
            pass
        assert exported.variable("mock_modules").value == 0

    fails("NO_CONTEXT", 0)
    fails("NO_KERNEL fp4 was exported for sm_100f", 90, "lib_load")
    for function in ("cuModuleLoadData", "cuModuleGetFunction", "cuFuncSetAttribute", "cuOccupancyMaxActiveClusters"):
        exported.c.mock_fail(function.encode(), 1)
        fails(f"DRIVER_ERROR .*{function} failed with CUDA_ERROR_LAUNCH_FAILED")
    exported.variable("mock_version").value = 12080
    fails("OLD_DRIVER proj needs a driver for CUDA 13.0 or later, and this one is for CUDA 12.8", 90, "lib_load")
    exported.variable("mock_version").value = 13990


def check_threads_and_contexts(exported, reference):
    """Each thread has another context current, or none, and keeps it. Its error is its own."""
    with exported.loaded(90) as hopper, exported.loaded(100) as blackwell:
        modules = {90: hopper, 100: blackwell}

        def work(m):
            exported.c.mock_set_context(ctypes.c_long(context := (0, 90, 100)[m % 3]))
            args = exported.args("double", {"m": m})
            with pytest.raises(Refused):
                exported.launch(hopper, "double", exported.args("double", {"m": -m}, views))
            for gpu in [90, 100] * 20:
                exported.launch(modules[gpu], "double", args)
            assert exported.c.mock_context() == context and f"m is -{m},".encode() in exported.c.lib_last_error()

        views = views_of(exported.bundle.every_target("double")[0].plan.signature, {"m": 1})
        with ThreadPoolExecutor(4) as threads:
            list(threads.map(work, sizes := range(100, 1100, 125)))
        expected = [x for m in sizes for gpu in modules for x in reference.call(gpu, "double", {"m": m}).launches] * 20
        assert sorted(map(str, exported.take())) == sorted(map(str, expected))
        for function in ("cuTensorMapEncodeTiled", "cuLaunchKernelEx"):
            exported.c.mock_fail(function.encode(), 0)
            with pytest.raises(Refused, match=f"DRIVER_ERROR proj: {function} failed"):
                exported.call(hopper, "proj", {})
            assert exported.c.mock_context() == 100
    assert exported.variable("mock_modules").value == 0


def test_c_behaves_as_the_python_runtime(exported, reference):
    check_calls(exported, reference)
    check_refusals(exported, reference)
    check_random_layouts(exported, reference)
    check_choice_of_target(exported, reference)
    check_mistakes_that_only_c_allows(exported)
    check_failures_to_load(exported)
    check_threads_and_contexts(exported, reference)
    run(*CPP, "-fsyntax-only", "-x", "c++", "lib.c", cwd=exported.folder)
