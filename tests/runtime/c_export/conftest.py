"""One export of many kernels, compiled once."""

import pytest
from tvm import te

import tilesched as ts
from examples.cpp.export import PROJ
from tests.runtime.c_export import made_up
from tests.runtime.c_export.calling import Exported, Reference
from tests.runtime.c_export.compiling import mock_object
from tests.support import build_quietly, by_rule
from tests.support.checkout import BUNDLE
from tilesched.schedules import attention, conv


def built(operator):
    return build_quietly(by_rule(operator, target="sm_90a"))


def staged():
    """Three launches, two workspaces, two outputs, and a scalar of each type."""
    X = te.placeholder((te.var("n"), 8), "float16", "X")
    single, double, small, large = (te.var(dtype, dtype) for dtype in ("float32", "float64", "int32", "int64"))
    A = te.compute(X.shape, lambda i, j: X[i, j].astype("float32") * single + small, "A")
    B = te.compute(X.shape, lambda i, j: A[i, 7 - j].astype("float64") * double + large, "B")
    Y, Z = (te.compute(X.shape, lambda i, j: A[i, j] * B[i, 7 - j], name) for name in "YZ")
    return build_quietly(ts.Schedule(ts.Operator([X], [Y, Z]), "sm_90a"))


@pytest.fixture(scope="session")
def matmul():
    return built(PROJ)


@pytest.fixture(scope="session")
def mock(tmp_path_factory):
    return mock_object(tmp_path_factory.mktemp("mock"))


@pytest.fixture(scope="session")
def exported(tmp_path_factory, mock, matmul):
    fixture, folder = ts.load(BUNDLE), tmp_path_factory.mktemp("exported")
    kernels = {name: fixture.every_target(name) for name in fixture} | {
        "gemm": matmul,
        "attention": built(attention("batch", 4, 1, 64, kv_heads=2, kv_length="keys", dtype="float16")),
        "conv": built(conv("batch", 64, 64, "9x14", stride="1x2", padding="1x0")),
        "staged": staged(),
        "fleet": made_up.for_targets("fleet", "sm_80", "sm_86", "sm_100", "sm_103", "sm_100f", "sm_100a", "sm_90a"),
        "roomy": made_up.for_targets("roomy", "sm_80", shared=150_000),
        "fp4": made_up.for_targets("fp4", "sm_100f", instructions=("tcgen05.mma.fp4",)),
        "tuned": made_up.tuned(),
        "grids": made_up.grids(),
        "packed": made_up.packed(),
        "updating": made_up.updating(),
        **made_up.named(),
    }
    ts.export(kernels, folder / "all.tsk")
    return Exported(folder, mock, ts.load(folder / "all.tsk"))


@pytest.fixture
def reference(monkeypatch, exported):
    return Reference(monkeypatch, exported)
