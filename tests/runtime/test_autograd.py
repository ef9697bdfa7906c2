"""PyTorch's autograd, tracers and transforms get the right answer from a kernel, or an error that names it."""

import copy

import pytest
from tvm import te

import tilesched as ts
from tests.support.recording_driver import Recording
from tests.support.torch_models import Attend, close, gated, mlp, torch, views
from tilesched.runtime import fast_path
from tilesched.schedules import gemm
from tilesched.torch import custom_op, find, swap

pytestmark = [
    pytest.mark.usefixtures("fresh_torch"),
    pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning", "ignore:.*torch.jit.*deprecated"),
]

WIDTH = 64
forward_ad = torch.autograd.forward_ad


@pytest.fixture
def recording(monkeypatch, on_cpu):
    (recording := Recording(monkeypatch)).take_torch(monkeypatch, torch)
    return recording


@pytest.fixture(scope="module")
def compiled():
    return ts.compile(gemm("m", WIDTH, WIDTH, "float16"))


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def case(request):
    """A kernel for `x @ w.T`, and its arguments."""
    if request.param == "cpu":
        kernel = request.getfixturevalue("recording").interpreting(gemm("m", WIDTH, WIDTH, "float16"))
    else:
        kernel = copy.copy(request.getfixturevalue("compiled"))
    return kernel, *(torch.randint(-2, 3, (rows, WIDTH), device=request.param).half() for rows in (5, WIDTH))


@pytest.fixture(params=[0, 3], ids=["first", "repeated"])
def warm(request):
    """Runs a function often enough for the launch fast path to take over, or not at all."""

    def warm(function, mode=torch.no_grad):
        with mode():
            for _ in range(request.param):
                function()

    return warm


def make_fx(function, **options):
    return torch.fx.experimental.proxy_tensor.make_fx(function, **options)


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


class Counting(torch.utils._python_dispatch.TorchDispatchMode):
    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        return function(*args, **(kwargs or {}))


def under_a_mode(function, inputs):
    def run(*inputs):
        with Counting():
            return function(*inputs)

    return run


TRACERS = {
    "jit.trace": lambda f, inputs: torch.jit.trace(Calling(f), inputs, check_trace=False),
    "make_fx": lambda f, inputs: make_fx(Calling(f))(*inputs),
    "make_fx before dispatch": lambda f, inputs: make_fx(Calling(f), pre_dispatch=True)(*inputs),
    "export": lambda f, inputs: torch.export.export(Calling(f), inputs, strict=False).module(),
    "dispatch mode": under_a_mode,
    "functionalize": lambda f, _: torch.func.functionalize(f),
    "vmap": lambda f, _: lambda *inputs: torch.vmap(f)(*(torch.stack([-x, x]) for x in inputs))[1],
}


def tangent(function, x, direction):
    with torch.no_grad(), forward_ad.dual_level():
        return forward_ad.unpack_dual(function(forward_ad.make_dual(x, direction))).tangent


DERIVATIVES = {
    "dual": lambda f, x: tangent(f, x, torch.ones_like(x)),
    "jvp": lambda f, x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1],
    "grad": lambda f, x: torch.func.grad(lambda x: f(x).sum())(x),
}


# Direct calls


@pytest.mark.parametrize("which", [0, 1])
def test_a_backward_pass_through_a_result_is_refused(case, warm, which):
    kernel, *inputs = case
    x, w = inputs
    leaf = inputs[which].requires_grad_()
    warm(lambda: kernel(x, w))
    for rows in (5, 5, 3):
        y = kernel(x[:rows], w)
        assert torch.equal(y, x[:rows] @ w.T)
        with pytest.raises(ts.ArgumentError, match="gemm has no gradient"):
            (y.relu_().sum() + leaf.sum()).backward()
    with pytest.raises(ts.ArgumentError, match="gemm has no gradient"):
        torch.autograd.grad(kernel(x, w).sum() + leaf.sum(), leaf)
    with torch.no_grad():
        assert not kernel(x, w).requires_grad
    assert not kernel(x.detach(), w.detach()).requires_grad


def test_a_kernel_serves_in_a_function_with_a_gradient_of_its_own(case):
    kernel, x, w = case

    class Product(torch.autograd.Function):
        forward = staticmethod(lambda x: kernel(x, w))
        setup_context = staticmethod(lambda *_: None)
        backward = staticmethod(lambda _, gradient: gradient @ w)
        jvp = staticmethod(lambda _, direction: direction @ w.T)

    for derivative in DERIVATIVES.values():
        assert torch.equal(derivative(Product.apply, x), derivative(lambda x: x @ w.T, x))


def test_an_integer_result_needs_no_gradient(recording):
    X = te.placeholder((4, 8), "float32", "X")
    kernel = recording.interpreting(ts.Operator([X], [te.compute(X.shape, lambda i, j: X[i, j].astype("int32"), "Y")]))
    x = torch.full((4, 8), 2.0, requires_grad=True)
    for out in (None, None, torch.zeros(4, 8, dtype=torch.int32)):
        assert torch.equal(kernel(x, out=out), x.int())


@pytest.mark.parametrize("layout", ["dense", "view"])
def test_out_invalidates_what_autograd_has_saved(case, warm, layout):
    kernel, x, w = case
    base, scale = x.new_ones(10, 2 * WIDTH), x.new_ones((), requires_grad=True)
    out = torch.ones_like(x) if layout == "dense" else base[5:, WIDTH:]
    warm(lambda: kernel(x, w, out=out))
    loss = (scale * (out if layout == "dense" else base)).sum()
    assert kernel(x, w, out=out) is out and torch.equal(out, x @ w.T)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@pytest.mark.parametrize("which", range(3))
def test_out_refuses_gradients_as_pytorch_does(case, warm, which):
    kernel, x, w = case
    (x, w, out := torch.zeros_like(x))[which].requires_grad_()
    warm(lambda: kernel(x, w, out=out))
    with pytest.raises(RuntimeError, match="out="):
        torch.mm(x, w.T, out=out)
    version = out._version
    with pytest.raises(ts.ArgumentError, match="gemm with out="):
        kernel(x, w, out=out)
    assert out._version == version


def test_out_refuses_an_inference_tensor_outside_inference_mode(case, warm):
    kernel, x, w = case
    with torch.inference_mode():
        frozen = [x.clone(), w.clone(), torch.zeros_like(x)]
    out = torch.zeros_like(x)
    warm(lambda: kernel(x, w, out=out), torch.inference_mode)
    with pytest.raises(ts.ArgumentError, match="C is an inference tensor"):
        kernel(*frozen[:2], out=frozen[2])
    with torch.inference_mode():
        assert torch.equal(kernel(x, w, out=frozen[2]), x @ w.T)


@pytest.mark.parametrize("tracer", TRACERS)
def test_a_direct_call_under_a_tracer_is_refused(case, warm, tracer):
    kernel, x, w = case
    warm(lambda: kernel(x, w))
    with pytest.raises(ts.ArgumentError, match=r"gemm was called directly under .*custom_op"):
        TRACERS[tracer](kernel, (x, w))(x, w)


@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("way", ["direct", "out", "custom_op", "traced custom_op"])
def test_a_derivative_is_never_lost(case, warm, way, derivative):
    kernel, x, w = case
    out = torch.empty_like(x)
    function = {"direct": kernel, "out": lambda x, w: kernel(x, w, out=out)}.get(way) or custom_op(kernel)
    if way == "traced custom_op":
        function = TRACERS["make_fx"](function, (x, w))
    warm(lambda: function(x, w))
    with pytest.raises(ts.ArgumentError, match=r"gemm (has no gradient|was called directly under a torch\.func)"):
        DERIVATIVES[derivative](lambda x: function(x, w) + x, x)


def test_a_call_without_tangents_runs_during_forward_mode_ad(case):
    kernel, x, w = case
    assert torch.equal(tangent(lambda y: y * kernel(x, w), x, torch.ones_like(x)), x @ w.T)


def test_a_direct_call_in_compiled_code_runs_outside_the_graph(case):
    kernel, x, w = case
    function = torch.compile(lambda x: kernel(x + 1, w) * 2, backend="aot_eager")
    for y in (x, -x, x + 2):
        assert torch.equal(function(y), (y + 1) @ w.T * 2)
    with pytest.raises(ts.ArgumentError, match="gemm has no gradient"):
        function(x.requires_grad_()).sum().backward()


def test_the_fast_path_takes_parameters_and_out(case, monkeypatch):
    kernel, x, w = case
    w, out = torch.nn.Parameter(w), torch.empty_like(x)
    calls = [lambda: kernel(x, w), torch.no_grad()(lambda: kernel(x, w, out=out))]
    for call in calls:
        call()
    monkeypatch.setattr(kernel, "_call_on_device", lambda *_, **__: pytest.fail("It took the slow path."))
    for call in calls:
        for _ in range(2):
            call()
        with monkeypatch.context() as patch:
            patch.setattr(fast_path, "observer", lambda: pytest.fail("It looked its layout up."))
            with torch.no_grad():
                assert torch.equal(call(), x @ w.T)


# Custom operators and swapped models


@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("tracer", TRACERS)
def test_a_custom_operator_is_traced(case, warm, tracer):
    kernel, x, w = case
    operator = custom_op(kernel)
    warm(lambda: operator(x, w))
    assert torch.equal(TRACERS[tracer](operator, (x, w))(1 - x, w), (1 - x) @ w.T)


def test_an_operators_name_tells_kernels_of_one_signature_apart(recording):
    """A saved graph holds only the name, and another process may register its kernels in another order."""
    names = []
    for epilogue in (None, "relu"):
        operator = custom_op(recording.interpreting(gemm(8, 8, 8, "float16", epilogue=epilogue)))
        graph = TRACERS["make_fx"](operator, (torch.ones(8, 8).half(), torch.ones(8, 8).half())).graph
        names += [node.target.name().rpartition("_")[0] for node in graph.nodes if node.op == "call_function"]
    assert len(set(names)) == 2


class SelfAttention(Attend):
    def forward(self, x):
        return super().forward(x, 2 * x, 3 * x)


@pytest.fixture(params=[mlp, gated, SelfAttention])
def swapped(request, recording, warm):
    """A swapped model, its plain twin and an input."""
    plain = copy.deepcopy(model := request.param().requires_grad_(False))
    x = views()[0] if request.param is SelfAttention else torch.randn(3, 16).half()
    swap(model, {row.name: recording.interpreting(row.declare()) for row in find(model, x).workloads})
    warm(lambda: model(x))
    yield model, plain, x
    recording.launched.clear()
    model(x)
    assert recording.launched


@pytest.mark.first_case_quick
@pytest.mark.filterwarnings("ignore:There is a performance drop")
@pytest.mark.parametrize("tracer", TRACERS)
@torch.no_grad()
def test_a_swapped_model_is_traced(swapped, tracer):
    model, plain, x = swapped
    close(TRACERS[tracer](model, (x,))(y := torch.randn_like(x)), plain(y))


@pytest.mark.first_case_quick
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_a_swapped_model_has_pytorchs_derivatives(swapped, derivative):
    model, plain, x = swapped
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # which has a forward derivative
        close(DERIVATIVES[derivative](model, x), DERIVATIVES[derivative](plain, x))
