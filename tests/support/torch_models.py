"""Small PyTorch models, and stand-ins for kernels. Without PyTorch, importing this skips a file's tests."""

from types import SimpleNamespace

import pytest

import tilesched as ts

torch = pytest.importorskip("torch")

F = torch.nn.functional
sdpa = F.scaled_dot_product_attention
HALF = torch.float16
BACKENDS = ["eager", "aot_eager"]


class Interpreted:
    """Computes its declaration with `ts.interpret`, on tensors that NumPy can hold."""

    def __init__(self, operator):
        self.operator, self.calls = operator, []
        self.plan = SimpleNamespace(name=operator.name, signature=operator.signature, target="sm_90a", shared_bytes=0)
        self.fast_path = SimpleNamespace(launcher=lambda *_: None)

    def __call__(self, *inputs, out=None, **scalars):
        self.calls.append((*inputs, out))
        result = ts.interpret(self.operator, *(x.detach().numpy() for x in inputs), **scalars)
        if isinstance(result, tuple):
            return tuple(torch.from_numpy(array).contiguous() for array in result)
        return torch.from_numpy(result).contiguous() if out is None else out.copy_(torch.from_numpy(result))


class Attend(torch.nn.Module):
    def forward(self, *args, **kwargs):
        return sdpa(*args, **kwargs)


def stand_ins(found):
    return {row.name: Interpreted(row.declare()) for row in found.workloads}


def calls(kernels):
    return sum(len(kernel.calls) for kernel in kernels.values())


def close(actual, expected, tolerance=1e-2):
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(16, 24), torch.nn.ReLU(), torch.nn.Linear(24, 16, bias=False)).half()


def llama(dtype=HALF, hidden=32, wide=48, vocabulary=40, layers=2):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=hidden,
        intermediate_size=wide,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=hidden**-0.5,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype, attn_implementation="sdpa").eval()


def views(length=6, kv_length=6, kv_heads=2, value_dim=8, **options):
    """Q, K and V with their heads inside their positions, as projections leave them."""
    shapes = (length, 4, 8), (kv_length, kv_heads, 8), (kv_length, kv_heads, value_dim)
    return [torch.randn(2, *shape, **{"dtype": HALF} | options).transpose(1, 2) for shape in shapes]


def swiglu(self, x):
    return self.c(self.act(self.a(x)) * self.b(x))


def gated(forward=swiglu, act=None, bias=False):
    module = type("LlamaMLP", (torch.nn.Module,), {"forward": forward})()
    module.a, module.b, module.c = (torch.nn.Linear(*sizes, bias=bias) for sizes in [(16, 24), (16, 24), (24, 16)])
    module.act, module.drop, module.scale, module.seen = act or torch.nn.SiLU(), torch.nn.Dropout(), 1.0, []
    return module.half().eval()
