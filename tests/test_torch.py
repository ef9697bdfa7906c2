"""Custom operators, finding and swapping. Without a GPU, stand-ins with real signatures take the kernels' place."""

import copy
import inspect
from types import SimpleNamespace

import pytest
from tvm import te

import tilesched as ts
from tests.test_package import ROOT, python
from tilesched.autotune.workloads import read_workloads
from tilesched.schedules import attention, gemm
from tilesched.schedules.gemm import ACTIVATIONS

torch = pytest.importorskip("torch")

from tilesched.autotune.models import forwards, layers  # noqa: E402
from tilesched.torch import custom_op, find, swap  # noqa: E402

F = torch.nn.functional
sdpa = F.scaled_dot_product_attention
HALF = torch.float16
BACKENDS = ["eager", "aot_eager"]


class Interpreted:
    """Computes its declaration with `ts.interpret`, on tensors that NumPy can hold."""

    def __init__(self, operator):
        self.operator, self.calls = operator, []
        self.plan = SimpleNamespace(name=operator.name, signature=operator.signature, target="sm_90a")
        self.repeats = SimpleNamespace(repeater=lambda *_: None)

    def __call__(self, *inputs, out=None, **scalars):
        self.calls.append((*inputs, out))
        result = ts.interpret(self.operator, *(x.detach().numpy() for x in inputs), **scalars)
        if isinstance(result, tuple):
            return tuple(torch.from_numpy(array).contiguous() for array in result)
        return torch.from_numpy(result).contiguous() if out is None else out.copy_(torch.from_numpy(result))


class Attend(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return sdpa(*args, **kwargs)


@pytest.fixture(autouse=True)
def fresh():
    torch.manual_seed(0)
    torch.compiler.reset()


@pytest.fixture
def on_cpu(monkeypatch):
    monkeypatch.setattr(forwards, "devices_of", lambda kernel: (torch.device("cpu"),))


def stand_ins(found):
    return {row.name: Interpreted(row.declare()) for row in found.workloads}


def calls(kernels):
    return sum(len(kernel.calls) for kernel in kernels.values())


def close(actual, expected, tolerance=1e-2):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def scale_and_pair():
    """A scalar, two outputs, and extents that are expressions."""
    n, factor = te.var("n"), te.var("factor", "float32")
    X = te.placeholder((n + 1, 8), "float32", "X")
    Y = te.compute((n, 8), lambda i, j: X[i + 1, j] * factor, "Y")
    Z = te.compute(((n + 1) // 2, 8), lambda i, j: X[2 * i, j] + X[2 * i + 1, j], "Z")
    return ts.Operator([X], [Y, Z], "scale and pair")


def scaled_and_paired(x, factor):
    return x[1:] * factor, x[:-1:2] + x[1::2]


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.ReLU(), torch.nn.Linear(24, 16, bias=False)).half()


def llama(dtype=HALF, hidden=32, wide=48, vocabulary=40):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=wide,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=hidden**-0.5,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def views(length=6, kv_length=6, kv_heads=2, value_dim=8, **options):
    """Q, K and V with their heads inside their positions, as projections leave them."""
    shapes = (length, 4, 8), (kv_length, kv_heads, 8), (kv_length, kv_heads, value_dim)
    return [torch.randn(2, *shape, **{"dtype": HALF} | options).transpose(1, 2) for shape in shapes]


def test_serving_loads_no_compiler(tmp_path):
    script = """
import sys, tilesched as ts, torch
ts.torch.find(layer := torch.nn.Linear(8, 8).half(), torch.ones(8).half()).save("model.csv")
print({"tvm", "xgboost", "tilesched.lower"} & set(sys.modules))
"""
    assert python("-c", script, cwd=tmp_path, path=ROOT).strip() == "set()"


@pytest.mark.parametrize("backend", BACKENDS)
def test_one_compiled_graph_serves_every_size(backend):
    operator = custom_op(Interpreted(scale_and_pair()))
    compiled = torch.compile(
        lambda x: [y.flatten() for y in operator(x, factor=1.5)], fullgraph=True, dynamic=True, backend=backend
    )
    for rows in (10, 7, 33):
        with torch.compiler.set_stance("default" if rows == 10 else "fail_on_recompile"):
            x = torch.randn(rows, 8)
            close(compiled(x), [y.flatten() for y in scaled_and_paired(x, 1.5)], 1e-6)


def test_an_extent_given_by_name_may_be_symbolic():
    X = te.placeholder((4,), "float32", "X")
    operator = custom_op(Interpreted(ts.Operator([X], [te.compute((te.var("rows"), 4), lambda i, j: X[j], "Y")])))
    compiled = torch.compile(
        lambda x, y: operator(x, rows=y.shape[0]) + y, fullgraph=True, dynamic=True, backend="aot_eager"
    )
    for rows in (3, 9):
        x, y = torch.randn(4), torch.randn(rows, 4)
        close(compiled(x, y), x + y, 1e-6)


def test_wrong_arguments_are_refused_without_running():
    operator = custom_op(Interpreted(gemm("m", 8, 16, "float16")))
    a, b = torch.empty(5, 16, dtype=HALF, device="meta"), torch.empty(8, 16, dtype=HALF, device="meta")
    assert operator(a, b).shape == (5, 8)
    for arguments in [(a, a), (a.float(), b), (a[0], b), (a,)]:
        with pytest.raises(ts.ArgumentError, match=r"Expected|takes 2 tensors"):
            operator(*arguments)
    with pytest.raises(ts.ArgumentError, match="by name, nothing"):
        operator(a, b, alpha=2)


def test_a_gradient_is_refused(on_cpu):
    operator, x = custom_op(Interpreted(scale_and_pair())), torch.randn(4, 8, requires_grad=True)
    with pytest.raises(ts.ArgumentError, match="has no gradient"):
        operator(x, factor=2)
    with pytest.raises(Exception, match="has no gradient"):
        torch.compile(lambda x: operator(x, factor=2), fullgraph=True, backend="aot_eager")(x)
    with torch.no_grad():
        assert not operator(x, factor=2)[0].requires_grad
    for model, inputs in [(mlp(), [torch.randn(3, 16).half()]), (Attend(), views(kv_heads=4, requires_grad=True))]:
        with swap(model, stand_ins(find(model, *inputs))), pytest.raises(ts.ArgumentError, match="has no gradient"):
            model(*inputs)
        model(*inputs).sum().backward()


def test_find_lists_a_llama(tmp_path):
    model = llama()
    found = find(model, run=lambda: [model(torch.randint(40, shape)) for shape in [(2, 5), (2, 7), (1, 40)]])
    assert {row.name: row.count // 3 for row in found.workloads} == {
        "linear_float16_n32_k32": 4,
        "linear_float16_n16_k32": 4,
        "attention_float16_h4_kv2_d8_causal": 2,
        "gated_float16_n48_k32_silu": 2,
        "linear_float16_n32_k48": 2,
        "linear_float16_n40_k32": 1,
    }
    assert found.sizes == {"m": [14, 40], "batch": [1, 2], "length": [7, 40]} and not found.skipped
    found.save(tmp_path / "model.csv")
    assert read_workloads(tmp_path / "model.csv") == found.workloads
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_find_reports_what_it_cannot_serve():
    found = find(mlp().float(), torch.randn(3, 16))
    assert not found.workloads and "skipped 0: its weight is float32" in str(found)
    for reason, options in {"attn_mask": {"attn_mask": torch.ones(6, 6).bool()}, "dropout": {"dropout_p": 0.5}}.items():
        found = find(Attend(), *views(kv_heads=4), **options)
        assert not found.workloads and reason in str(found)
    x = torch.randn(3, 2, 16)
    assert "MultiheadAttention" in str(find(torch.nn.MultiheadAttention(16, 2), x, x, x))


@torch.no_grad()
def test_a_swapped_llama_is_right_at_other_sizes_and_can_be_undone(on_cpu):
    model, tokens = llama(), torch.randint(40, (3, 11))
    kernels = stand_ins(find(model, torch.randint(40, (1, 5))))
    expected, state, parameters = model(tokens).logits, model.state_dict(), inspect.signature(model.forward)
    with swap(model, kernels) as swapped:
        close(model(tokens).logits, expected, 2e-2)
        assert calls(kernels) == swapped.served.total() == 15
        assert len(swapped.linear) == 11 and len(swapped.gated) == 2
        assert not swapped.missed and not swapped.left
        assert {k: v.data_ptr() for k, v in model.state_dict().items()} == {k: v.data_ptr() for k, v in state.items()}
        assert inspect.signature(model.forward) == parameters
        model.generate(tokens[:1], max_new_tokens=2, min_new_tokens=2)
        assert "there is no kernel attention_float16_h4_kv2_d8_decode" in str(swapped)
        with pytest.raises(ts.ArgumentError, match="swapped already"):
            swap(model, kernels)
    before = calls(kernels)
    assert torch.equal(model(tokens).logits, expected) and calls(kernels) == before


@pytest.mark.parametrize(
    ("shapes", "options"),
    [
        ({"kv_heads": 4}, {}),
        ({}, {"is_causal": True, "enable_gqa": True, "scale": 0.125}),
        ({"kv_length": 9, "value_dim": 16}, {"is_causal": True, "enable_gqa": True, "scale": 1e-5}),
    ],
)
def test_attention_takes_views_and_writes_the_querys_layout(shapes, options, on_cpu, tmp_path):
    model, inputs = Attend(), views(**shapes)
    (found := find(model, *inputs, **options)).save(tmp_path / "model.csv")
    assert read_workloads(tmp_path / "model.csv") == found.workloads
    (kernel,) = (kernels := stand_ins(found)).values()
    swap(model, kernels)
    close(result := model(*inputs, **options), sdpa(*inputs, **options))
    assert result.transpose(1, 2).is_contiguous()
    assert all(seen is given for seen, given in zip(kernel.calls[0], (*inputs, result), strict=True))
    assert model(*(x.contiguous() for x in inputs), **options).is_contiguous() and len(kernel.calls) == 2


def test_other_attention_goes_to_pytorch(on_cpu):
    model, usual = Attend(), {"is_causal": True, "enable_gqa": True}
    kernels = stand_ins(find(model, *views(), **usual))
    swapped = swap(model, kernels)
    others = [
        (views(), {"is_causal": False}),
        (views(), {"scale": 0.3}),
        (views(), {"is_causal": False, "attn_mask": torch.randn(6, 6).half()}),
        (views(kv_length=9), {}),
        (views(kv_heads=4), {}),
        (views(dtype=torch.bfloat16), {}),
        ([x[0] for x in views()], {}),
    ]
    for inputs, options in others:
        assert torch.equal(model(*inputs, **usual | options), sdpa(*inputs, **usual | options))
    assert calls(kernels) == 0 and swapped.missed.total() == len(others)


@torch.no_grad()
def test_linear_layers_follow_their_parameters(on_cpu):
    model, x = mlp(), torch.randn(16, 3).half().T
    kernels, plain = stand_ins(find(model, x)), copy.deepcopy(model)
    swap(model, kernels)
    for inputs in (x, x[0], x.expand(2, 3, 16), x[:0]):
        close(model(inputs), plain(inputs))
    assert calls(kernels) == 6
    (twin := copy.deepcopy(model))[2].weight.zero_()
    assert not twin(x).any() and model(x).any()
    assert torch.equal(model.float()(x.float()), plain.float()(x.float()))


@torch.no_grad()
def test_tensors_on_the_cpu_go_to_pytorch():
    model, x = mlp(), torch.randn(3, 16).half()
    expected, swapped = model(x), swap(model, stand_ins(find(model, x)))
    assert torch.equal(model(x), expected) and not swapped.served and "not on a GPU" in str(swapped)


def test_name_and_signature_must_both_fit():
    name, wrong = "linear_float16_n24_k16_bias", gemm("m", 24, 16, "float16", epilogue="bias+relu")
    for kernels in ({"proj": Interpreted(wrong)}, {name: Interpreted(gemm("m", 24, 16, "float16"))}):
        with pytest.warns(ts.TileschedWarning, match="No kernel fits"):
            assert not swap(mlp(), kernels).linear
    name = "attention_float16_h4_kv4_d8"
    with pytest.warns(ts.TileschedWarning, match="takes the scalar s"):
        swap(Attend(), {name: Interpreted(attention("batch", 4, "length", 8, dtype="float16", scale="s"))})


class Block(torch.nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.dim, self.qkv = dim, torch.nn.Linear(4 * dim, 8 * dim)

    def forward(self, x):
        q, k, v = self.qkv(x).unflatten(-1, (8, self.dim)).transpose(1, 2).split([4, 2, 2], 1)
        return sdpa(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2).flatten(2)


@pytest.mark.parametrize("backend", BACKENDS)
@torch.no_grad()
def test_a_swapped_model_compiles_whole(backend, on_cpu):
    plain = copy.deepcopy(model := Block(8).half())
    swap(model, kernels := stand_ins(find(model, torch.randn(1, 4, 32).half())))
    compiled = torch.compile(model, fullgraph=True, dynamic=True, backend=backend)
    for batch, length in [(2, 5), (3, 9)]:
        with torch.compiler.set_stance("default" if batch == 2 else "fail_on_recompile"):
            close(compiled(x := torch.randn(batch, length, 32).half()), plain(x))
    assert calls(kernels) == 4


@torch.no_grad()
def test_a_swapped_llama_compiles_whole(on_cpu):
    model, tokens = llama(), torch.randint(40, (2, 7))
    expected = model(tokens).logits
    swap(model, kernels := stand_ins(find(model, tokens)))
    close(torch.compile(model, fullgraph=True, backend="aot_eager")(tokens).logits, expected, 2e-2)
    assert calls(kernels) >= 13  # while it is traced, transformers gives attention a mask
    assert len(kernels["gated_float16_n48_k32_silu"].calls) == 2


GATED, SEEN = "gated_float16_n24_k16_silu", []


def swiglu(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def gated(forward=swiglu, act=None, bias=False):
    module = type("LlamaMLP", (torch.nn.Module,), {"forward": forward})()
    module.a, module.b, module.c = (torch.nn.Linear(*sizes, bias=bias) for sizes in [(16, 24), (16, 24), (24, 16)])
    module.act, module.drop, module.scale, module.seen = act or torch.nn.SiLU(), torch.nn.Dropout(), 1.0, []
    return module.half().eval()


def gated_kernels():
    """For the product, and for each projection alone."""
    return stand_ins(find(model := gated(), run=lambda: (model(x := torch.ones(16).half()), model.a(x))))


def rows():
    return 3 * torch.randn(2, 5, 16).half()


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
def test_the_activations_of_transformers_are_told_apart(on_cpu):
    known = pytest.importorskip("transformers.activations").ACT2FN
    names = {"gelu": "gelu", "gelu_python": "gelu", "gelu_new": "gelu_tanh", "gelu_pytorch_tanh": "gelu_tanh"}
    for theirs, ours in (names | dict.fromkeys(["quick_gelu", "gelu_10", "relu6", "relu2", "mish"])).items():
        model, x = gated(act=known[theirs]), rows()
        expected, swapped = model(x), swap(model, stand_ins(find(model, x)))
        close(torch.compile(model, fullgraph=True, backend="eager")(x), expected)
        assert swapped.gated == ({"": f"gated_float16_n24_k16_{ours}"} if ours else {})
        torch.compiler.reset()
    assert layers.ACTIVATIONS.keys() == ACTIVATIONS.keys()


def remembering(self, x):
    self.last = self.a(x)
    return self.c(self.act(self.last) * self.b(x))


def forgiving(self, x):
    try:
        x = x.flip(-1)
    except Exception:
        return swiglu(self, x)
    return swiglu(self, x)


def hooked(part):
    (model := gated()).get_submodule(part).register_forward_hook(lambda module, args, y: -y)
    return model


LOOK_ALIKES = {
    "sum": lambda: gated(lambda self, x: self.c(self.act(self.a(x)) + self.b(x))),
    "residual": lambda: gated(lambda self, x: x + swiglu(self, x)),
    "scaled up": lambda: gated(lambda self, x: self.c(self.act(self.a(x)) * (1.001 * self.b(x)))),
    "one projection": lambda: gated(lambda self, x: self.c(self.act(self.a(x)) * self.a(x))),
    "distant clamp": lambda: gated(act=lambda x: F.silu(x) + -1 * F.relu(x + -1000)),
    "by size": lambda: gated(lambda self, x: swiglu(self, x) if x.shape[0] < 100 else x),
    "by mode": lambda: gated(lambda self, x: x if torch.is_grad_enabled() else swiglu(self, x)),
    "in place": lambda: gated(lambda self, x: (F.relu(u := self.b(x), inplace=True), self.act(self.a(x)) * u)[1]),
    "own list": lambda: gated(lambda self, x: self.seen.append(x) or swiglu(self, x)),
    "global list": lambda: gated(lambda self, x: SEEN.append(x) or swiglu(self, x)),
    "attribute": lambda: gated(remembering),
    "handler": lambda: gated(forgiving),
    "activation": lambda: gated(act=torch.nn.Tanh()),
    "bias": lambda: gated(bias=True),
    **{f"hook on {part or 'itself'}": lambda part=part: hooked(part) for part in ("", "a", "b", "c", "act")},
}


@pytest.mark.parametrize("kind", LOOK_ALIKES)
@torch.no_grad()
def test_a_look_alike_keeps_separate_kernels(kind, on_cpu):
    model, x = LOOK_ALIKES[kind](), rows()
    expected, kernels = model(x), stand_ins(find(model, x))
    assert all(name.startswith("linear") for name in kernels)
    swapped = swap(model, gated_kernels() | kernels)
    close(model(x), expected)
    assert not swapped.gated and {"a", "b"} <= swapped.linear.keys() and GATED not in swapped.served
    assert all(type(seen) is torch.Tensor for seen in model.seen + SEEN)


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


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_gated_mlp_follows_changes_after_the_swap(change, compiled, on_cpu):
    model = gated(lambda self, x: x if self.training else self.c(self.act(self.scale * self.a(x)) * self.b(x)))
    plain, x, kernels = copy.deepcopy(model), rows(), gated_kernels()
    swap(model, kernels)
    twin = copy.deepcopy(model)
    for module in (model, plain):
        CHANGES[change](module)
    close((torch.compile(model, fullgraph=True, backend="eager") if compiled else model)(x), plain(x))
    assert not kernels[GATED].calls
    assert not torch.allclose(twin(x), plain(x), atol=0.1) and len(kernels[GATED].calls) == 1


def test_a_gated_mlp_leaves_other_calls_alone_and_refuses_gradients(on_cpu):
    model, x, kernels = gated(), rows(), gated_kernels()
    expected = model(x)
    with swap(model, {GATED: kernels[GATED]}) as swapped:
        for call in (model, torch.compile(model, fullgraph=True, backend="aot_eager")):
            with pytest.raises(Exception, match="has no gradient"):
                call(x)
        with torch.no_grad():
            assert torch.equal(model(x=x), expected) and model(x[:0]).shape == (0, 5, 16)
            with torch.nn.modules.module.register_module_forward_hook(lambda *_: None):
                assert torch.equal(model(x), expected)
    assert not swapped.served and swapped.missed.total() == 3
    model(x).sum().backward()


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
    model, tokens = llama(), torch.randint(40, (2, 7))
    expected, kernels = model(tokens).logits, stand_ins(find(model, tokens))
    del kernels["gated_float16_n48_k32_silu"]
    swapped = swap(model, kernels | {"linear_float16_n48_k32": Interpreted(gemm("m", 48, 32, "float16"))})
    close(model(tokens).logits, expected, 2e-2)
    assert swapped.served.total() == 17 and len(swapped.linear) == 15
    assert not swapped.gated and not swapped.left and not swapped.missed


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore::tilesched.TileschedWarning")
def test_a_custom_operator_compiles_on_the_gpu():
    operator = custom_op(ts.compile(scale_and_pair()))
    compiled = torch.compile(lambda x: operator(x, factor=1.5), fullgraph=True, dynamic=True)
    for rows in (100, 37):
        x = torch.randn(rows, 8, device="cuda")
        close(tuple(compiled(x)), scaled_and_paired(x, 1.5), 1e-6)


@pytest.fixture(scope="module")
def gpu_llama():
    """Its sizes coincide, which leaves four kernels to build."""
    model = llama(torch.bfloat16, hidden=256, wide=256, vocabulary=256).cuda()
    return model, find(model, torch.randint(256, (2, 256), device="cuda")).compile()


@pytest.mark.gpu
def test_a_custom_operator_replays_in_a_cuda_graph(gpu_llama):
    operator = custom_op(gpu_llama[1]["linear_bfloat16_n256_k256"])
    a, b = (torch.randn(rows, 256, dtype=torch.bfloat16, device="cuda") for rows in (300, 256))
    operator(a, b)  # loads the code
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        c = operator(a, b)
    for _ in range(2):
        a.normal_()
        graph.replay()
        close(c.float(), a.float() @ b.float().T)


@pytest.mark.gpu
@torch.no_grad()
def test_a_gated_mlp_replays_in_a_cuda_graph(gpu_llama):
    module, x = gpu_llama[0].model.layers[0].mlp, torch.randn(300, 256, dtype=torch.bfloat16, device="cuda")
    wide = copy.deepcopy(module).float()
    with swap(module, gpu_llama[1]) as swapped:
        module(x)  # loads the code
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = module(x)
    assert swapped.served["gated_bfloat16_n256_k256_silu"] == 2
    for _ in range(2):
        x.normal_()
        graph.replay()
        close(y.float(), wide(x.float()), 2e-2)


@pytest.mark.gpu
@pytest.mark.filterwarnings("error::tilesched.TileschedWarning")
def test_a_swapped_llama_is_as_exact_as_pytorch(gpu_llama):
    model, kernels = gpu_llama
    wide = copy.deepcopy(model).float()
    for shape in [(2, 256), (3, 77), (1, 300)]:
        tokens = torch.randint(256, shape, device="cuda")
        with torch.inference_mode():
            exact, theirs = wide(tokens).logits, model(tokens).logits
            with swap(model, kernels) as swapped:
                ours = model(tokens).logits
        assert swapped.served.total() == 15 and not swapped.missed, str(swapped)
        assert swapped.served["gated_bfloat16_n256_k256_silu"] == 2
        assert (ours - exact).norm() < 1.25 * (theirs - exact).norm()
