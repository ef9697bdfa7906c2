"""Gated MLPs: which modules are known as such, and when their kernel may serve them."""

import copy

import pytest

from tests.support.torch_models import BACKENDS, F, Interpreted, close, gated, stand_ins, swiglu, torch
from tilesched.autotune.models import patterns
from tilesched.schedules import gated_gemm, gemm
from tilesched.schedules.ops.epilogue import ACTIVATIONS
from tilesched.torch import find, swap

pytestmark = pytest.mark.usefixtures("fresh_torch")


GATED = "gated_float16_n24_k16_silu"


def gated_kernels():
    """Kernels for the fused gated matmul, for each projection alone, and for the down projection."""
    return {
        GATED: Interpreted(gated_gemm("m", 24, 16, dtype="float16", activation="silu")),
        "linear_float16_n24_k16": Interpreted(gemm("m", 24, 16, "float16")),
        "linear_float16_n16_k24": Interpreted(gemm("m", 16, 24, "float16")),
    }


def rows():
    return 3 * torch.randn(2, 5, 16).half()


@pytest.mark.first_case_quick
@pytest.mark.parametrize(
    ("forward", "act", "activation"),
    [
        (swiglu, torch.nn.SiLU(inplace=True), "silu"),
        (swiglu, torch.nn.GELU(), "gelu"),
        (swiglu, torch.nn.GELU("tanh"), "gelu_tanh"),
        (swiglu, torch.relu, "relu"),
        (swiglu, lambda x: x * x.sigmoid(), "silu"),
        (lambda self, x: self.a(x) * F.silu(self.b(x)), None, "silu"),
        (lambda self, x: self.c(self.drop(torch.mul(F.gelu(self.a(x)), self.b(x)))), None, "gelu"),
        (lambda self, x: x + swiglu(self, x.flip(-1)), None, "silu"),
    ],
)
@torch.no_grad()
def test_a_gated_mlp_is_known_by_what_it_computes(forward, act, activation, on_cpu):
    model, x, name = gated(forward, act), rows(), f"gated_float16_n24_k16_{activation}"
    expected, kernels = model(x), stand_ins(find(model, x))
    assert kernels.keys() - {"linear_float16_n16_k24"} == {name}
    with swap(model, kernels) as swapped:
        close(model(x), expected)
    assert swapped.gated == {"": name} and len(kernels[name].calls) == 1
    assert torch.equal(model(x), expected) and "forward" not in vars(model)


@torch.no_grad()
@pytest.mark.slow
def test_the_activations_of_transformers_are_told_apart(on_cpu):
    known = pytest.importorskip("transformers.activations").ACT2FN
    names = {"gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
    for theirs, ours in (names | dict.fromkeys(["quick_gelu", "gelu_10", "relu6", "relu2", "mish"])).items():
        model, x = gated(act=known[theirs]), rows()
        expected, swapped = model(x), swap(model, stand_ins(find(model, x)))
        close(model(x), expected)
        close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)
        assert swapped.gated == ({"": f"gated_float16_n24_k16_{ours}"} if ours else {})
        torch.compiler.reset()
    assert patterns.ACTIVATIONS.keys() == ACTIVATIONS.keys()


def remembering(self, x):
    self.last = self.a(x)
    return self.c(self.act(self.last) * self.b(x))


def overwriting(self, x):
    activated = self.act(self.a(x := x.clone()))
    return activated * self.b(x.mul_(2))


def hooked(part):
    (model := gated()).get_submodule(part).register_forward_hook(lambda module, args, y: -y)
    return model


LOOK_ALIKES = {
    "sum": lambda: gated(lambda self, x: self.c(self.act(self.a(x)) + self.b(x))),
    "scaled up": lambda: gated(lambda self, x: self.c(self.act(self.a(x)) * (1.001 * self.b(x)))),
    "one projection": lambda: gated(lambda self, x: self.c(self.act(self.a(x)) * self.a(x))),
    "distant clamp": lambda: gated(act=lambda x: F.silu(x) + -1 * F.relu(x + -1000)),
    "in place": lambda: gated(lambda self, x: (F.relu(u := self.b(x), inplace=True), self.act(self.a(x)) * u)[1]),
    "attribute": lambda: gated(remembering),
    "changed input": lambda: gated(overwriting),
    "two inputs": lambda: gated(lambda self, x: (y := -x, self.act(self.a(x)) * self.b(y))[1]),
    "tensor factor": lambda: gated(lambda self, x: self.act(self.a(x) * self.c.weight[0]) * self.b(x)),
    "activation": lambda: gated(act=torch.nn.Tanh()),
    "bias": lambda: gated(bias=True),
    **{f"hook on {part}": lambda part=part: hooked(part) for part in ("a", "b", "act")},
}


@pytest.mark.first_case_quick
@pytest.mark.parametrize("kind", LOOK_ALIKES)
@torch.no_grad()
def test_a_look_alike_keeps_separate_kernels(kind, on_cpu):
    model, x = LOOK_ALIKES[kind](), rows()
    expected, kernels = model(x), stand_ins(find(model, x))
    assert all(name.startswith("linear") for name in kernels)
    swapped = swap(model, gated_kernels() | kernels)
    close(model(x), expected)
    assert not swapped.gated and {"a", "b"} <= swapped.linear.keys() and GATED not in swapped.served


CHANGES = {
    "hook": lambda model: model.a.register_forward_hook(lambda module, args, y: -y),
    "pre-hook": lambda model: model.act.register_forward_pre_hook(lambda module, args: -args[0]),
    "activation": lambda model: setattr(model, "act", torch.nn.Tanh()),
    "forward": lambda model: setattr(model.act, "forward", torch.tanh),
    "wrapped": lambda model: setattr(model, "b", torch.nn.Sequential(model.b, torch.nn.ReLU())),
    "bias": lambda model: setattr(model.b, "bias", torch.nn.Parameter(torch.ones(24).half())),
    "number": lambda model: setattr(model, "scale", 2.0),
    "training": lambda model: model.train(),
}


@pytest.mark.first_case_quick
@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_gated_mlp_follows_changes_after_the_swap(change, compiled, on_cpu):
    model = gated(lambda self, x: x if self.training else self.c(self.act(self.scale * self.a(x)) * self.b(x)))
    plain, x, kernels = copy.deepcopy(model), rows(), gated_kernels()
    swap(model, kernels)
    twin = copy.deepcopy(model)
    model(x)
    kernels[GATED].calls.clear()
    for module in (model, plain):
        CHANGES[change](module)
    close((torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(x), plain(x))
    assert not kernels[GATED].calls
    assert not torch.allclose(twin(x), plain(x), atol=0.1) and len(kernels[GATED].calls) == 1


def test_a_gated_mlp_refuses_gradients(on_cpu):
    model, x = gated(), rows()
    with swap(model, {GATED: gated_kernels()[GATED]}):
        for call in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            with pytest.raises(Exception, match="has no gradient"):
                call(x)
    model(x).sum().backward()


@torch.no_grad()
def test_a_gated_mlp_leaves_empty_tensors_and_global_hooks_to_pytorch(on_cpu):
    plain, x = copy.deepcopy(model := gated()), rows()
    swapped = swap(model, {GATED: gated_kernels()[GATED]})
    close(model(x=x), plain(x))
    assert swapped.left.keys() == {"c"} and model(x[:0]).shape == (0, 5, 16)
    with torch.nn.modules.module.register_module_forward_hook(lambda module, args, y: y + 1):
        assert torch.equal(model(x), plain(x))
    assert swapped.served == {GATED: 1} and swapped.missed.total() == 2


@pytest.mark.first_case_quick
@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_one_compiled_gated_mlp_serves_every_size(backend, on_cpu):
    plain = copy.deepcopy(model := gated())
    swap(model, kernels := gated_kernels())
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for length in (5, 9):
        with torch.compiler.set_stance("default" if length == 5 else "fail_on_recompile"):
            close(compiled(x := torch.randn(2, length, 16).half()), plain(x))
    assert len(kernels[GATED].calls) == 2


@torch.no_grad()
def test_kernels_without_a_gated_one_serve_each_projection(on_cpu):
    model, x, kernels = gated(), rows(), gated_kernels()
    del kernels[GATED]
    expected, swapped = model(x), swap(model, kernels)
    close(model(x), expected)
    assert swapped.served.total() == len(swapped.linear) == 3
    assert not swapped.gated and not swapped.left and not swapped.missed
