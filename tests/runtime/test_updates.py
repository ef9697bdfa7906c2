"""Calls whose outputs are inputs: what reaches the driver, on the slow path and the fast one."""

import numpy as np
import pytest
from tvm import te

import tilesched as ts
from tests.support import build_quietly, by_rule
from tilesched.runtime.plan import Scalar, address_of

pytestmark = pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")


def declared(updates, target="sm_90a"):
    """`Y = X + G` may be written over X, but not over G, which is read upside down. `Z` has another dtype."""
    X = te.placeholder((te.var("n"), 64), "float32", "X")
    G = te.placeholder(X.shape, "float32", "G")
    Y = te.compute(X.shape, lambda i, j: X[i, j] + G[X.shape[0] - 1 - i, j], "Y")
    Z = te.compute(X.shape, lambda i, j: Y[i, j].astype("float16"), "Z")
    return build_quietly(by_rule(ts.Operator([X, G], [Z, Y], updates={Y: X} if updates else {}), target=target))


@pytest.fixture(scope="module")
def plans():
    return declared(True).plan, declared(False).plan


@pytest.fixture
def updating(plans, recording):
    return recording.know(ts.Kernel(plans[0]))


@pytest.fixture
def pure(plans, recording):
    return recording.know(ts.Kernel(plans[1]))


def address(kernel, recording, name):
    """The pointer that the last launch got for a tensor."""
    parameters = kernel.plan.variants[0].launches[-1].parameters
    position = parameters.index(Scalar(address_of(name), "int64"))
    return int.from_bytes(recording.launched[-1].arguments[position], "little")


@pytest.mark.parametrize("given", [None, "itself", "a view"])
def test_a_call_updates_the_input(updating, recording, torch, given):
    for n, rows in enumerate((8, 8, 8, 24, 8)):
        x, g = torch.zeros(rows, 128)[:, :64], torch.zeros(rows, 64)
        out = given and [torch.empty(rows, 64, dtype=torch.float16), x if given == "itself" else x.data]
        z, y = updating(x, g, out=out)
        assert y is (out[1] if out else x) and z.shape == x.shape and (x._version, g._version) == (1, 0)
        assert address(updating, recording, "Y") == address(updating, recording, "X") == x.data_ptr()
        if n == 0:
            first, updating._call_on_device = recording.launched[-1], None  # the rest take the fast path
    assert sum(a != b for a, b in zip(first.arguments, recording.launched[-1].arguments, strict=True)) <= 4


def test_mistaken_calls_of_an_update(updating, torch):
    x, g, z = torch.zeros(64, 64), torch.zeros(64, 64), torch.zeros(64, 64, dtype=torch.float16)
    for _ in range(2):  # the second time, the fast path knows these layouts
        for other in (x.clone(), x.T):
            with pytest.raises(ts.ArgumentError, match="Y updates X in place"):
                updating(x, g, out=[z, other])
        with pytest.raises(ts.ArgumentError, match=r"Y overlaps G .* Give X, which it updates"):
            updating(x, x)
        with pytest.raises(ts.ArgumentError, match="overlap one another"):
            updating(x[:1].expand(64, 64), g)
        with pytest.raises(ts.ArgumentError, match="that updates an input"):
            updating(x.clone().requires_grad_(), g)
        with torch.inference_mode():
            frozen = x.clone()
        with pytest.raises(ts.ArgumentError, match="inference tensor"):
            updating(frozen, g)
        updating(x, g), updating(x, g, out=[z, x])


def test_a_strided_input_is_updated_through_one_copy(updating, recording, torch):
    x = torch.ones(64, 8).T
    assert updating(x, torch.zeros(8, 64))[1] is x and (x == 1).all()
    assert address(updating, recording, "Y") == address(updating, recording, "X") != x.data_ptr()


def test_out_may_be_an_input_where_that_is_safe(pure, recording, torch):
    x, g, z = torch.zeros(9, 64)[:8], torch.zeros(8, 64), torch.zeros(8, 64, dtype=torch.float16)
    for calls in range(1, 4):
        assert pure(x, g, out=[z, x])[1] is x and x._version == calls
        assert address(pure, recording, "Y") == x.data_ptr()
        with pytest.raises(ts.ArgumentError, match=r"Y overlaps G in memory, and .*another thread.*updates=\{Y: G\}"):
            pure(x, g, out=[z, g])
        with pytest.raises(ts.ArgumentError, match="Y overlaps G"):
            pure(x, x, out=[z, x])
        with pytest.raises(ts.ArgumentError, match="Y overlaps X"):
            pure(x, g, out=[z, x._base[1:]])
    pure._call_on_device = None
    pure(x, g, out=[z, x]), pure(x, g, out=[z, x.clone()])


def test_a_bundle_keeps_both(plans, tmp_path):
    ts.export({"updating": ts.Kernel(plans[0]), "pure": ts.Kernel(plans[1])}, tmp_path / "kernels.tsk")
    bundle = ts.load(tmp_path / "kernels.tsk", "sm_90a")
    assert bundle["updating"].plan.signature.updates == (("Y", "X"),)
    assert bundle["pure"].plan.variants[0].in_place == {("Y", "X")}


@pytest.mark.gpu
def test_on_the_gpu():
    torch = pytest.importorskip("torch")
    updating, pure = declared(True, None), declared(False, None)
    x, g = (torch.randint(9, (300, 64), device="cuda").float() for _ in range(2))
    expected, z = x + 6 * g.flip(0), torch.empty_like(x, dtype=torch.float16)
    for _ in range(2):
        updating(x, g), updating(x, g, out=[z, x]), pure(x, g, out=[z, x])
    assert torch.equal(x, expected) and torch.equal(z, expected.half())
    host = np.ones((5, 64), "float32")
    assert updating(host, host.copy())[1] is host and (host == 2).all()
