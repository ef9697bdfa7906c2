"""The models, as functions of (device, dtype, tiny). On "meta", `prefill` and `train` run only when traced.

Weights and inputs are random, but the same in every process on one kind of device. They are rounded to bfloat16 in any
dtype, so a case in float32 is the reference for the same case in bfloat16.
"""

import inspect
from collections.abc import Callable
from dataclasses import dataclass
from functools import wraps
from typing import Any

import torch

MOST_STEPS = 64
"""The steps that may follow one `Case.reset`."""
_NOISE = 0.05  # on biases and norms' weights, whose initial zeros and ones would hide a kernel that ignores them
_BRANCH_GAIN = 0.3  # of a residual block's last batch norm, so that the activations do not double in each block


@dataclass(frozen=True)
class Case:
    module: Any
    """The module to compile. It takes `inputs` by position, and returns a tuple of tensors."""
    inputs: tuple[Any, ...]
    backward: bool = False
    """Whether the first output is a loss, which a step differentiates."""
    reset: Callable[[], None] = lambda: None
    """Restores the state that steps advance."""

    def step(self, forward: Callable[..., Any]) -> Any:
        """Run one step through `forward`, which is `module` or its compiled form, and return the outputs."""
        if self.backward:
            self.module.zero_grad()
        with torch.set_grad_enabled(self.backward):
            outputs = forward(*self.inputs)
        if self.backward:
            outputs[0].backward()
        return outputs

    def results(self, forward: Callable[..., Any]) -> dict[str, dict[str, Any]]:
        """The "outputs" and any "gradients" of a first step, by name. The next step may overwrite them."""
        self.reset()
        found = {"outputs": {str(number): x.detach() for number, x in enumerate(self.step(forward))}}
        if self.backward:
            found["gradients"] = {name: x.grad for name, x in self.module.named_parameters()}
        return found


Builder = Callable[[Any, Any, bool], Case]
CASES: dict[str, Builder] = {}


def _case(build: Builder) -> Builder:
    @wraps(build)
    def seeded(device: Any, dtype: Any, tiny: bool) -> Case:
        torch.manual_seed(0)
        with torch.device(device), torch.no_grad():
            return build(device, dtype, tiny)

    CASES[build.__name__] = seeded
    return seeded


class _Call(torch.nn.Module):  # type: ignore[misc]
    """Calls `model` with its inputs as the keywords `names`, and returns the `fields` of its result."""

    def __init__(self, model: Any, names: tuple[str, ...], fields: tuple[str, ...], **constants: Any) -> None:
        super().__init__()
        self.model, self.names, self.fields, self.constants = model, names, fields, constants

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        result = self.model(**dict(zip(self.names, inputs, strict=True)), **self.constants)
        return tuple(getattr(result, field) for field in self.fields) if self.fields else (result,)


def _rounded(tensor: Any, dtype: Any) -> Any:
    return tensor.bfloat16().to(dtype)


def _cast(model: Any, dtype: Any) -> Any:
    """`model` for inference in `dtype`. Rotary frequencies stay in float32, as `from_pretrained` leaves them."""
    for parameter in model.parameters():
        if parameter.ndim == 1:
            parameter += _NOISE * torch.randn_like(parameter)
        parameter.data = _rounded(parameter, dtype)
    return model.eval()


def _llama(dtype: Any, tiny: bool, layers: int) -> Any:
    """Llama 3.2 1B's shape, with `layers` layers."""
    from transformers import LlamaConfig, LlamaForCausalLM

    width, mlp, heads, kv_heads, vocabulary = (128, 256, 4, 2, 512) if tiny else (2048, 8192, 32, 8, 128256)
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=width,
        intermediate_size=mlp,
        num_hidden_layers=2 if tiny else layers,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        tie_word_embeddings=True,
    )
    return _cast(LlamaForCausalLM(config), dtype)


def _tokens(model: Any, *shape: int) -> Any:
    return torch.randint(model.config.vocab_size, shape)


def _images(dtype: Any, tiny: bool) -> Any:
    """Noise on a colour of each image's own, since pooling makes all images of noise alone look alike."""
    batch, size = (2, 64) if tiny else (128, 224)
    return _rounded(torch.randn(batch, 3, size, size) + torch.randn(batch, 3, 1, 1), dtype)


@_case
def bert(device: Any, dtype: Any, tiny: bool) -> Case:
    """BERT-base on 32 sequences of 512."""
    from transformers import BertConfig, BertModel

    small = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 2, "num_hidden_layers": 2}
    model = _cast(BertModel(BertConfig(vocab_size=512, **small) if tiny else BertConfig()), dtype)
    tokens = _tokens(model, 2, 32) if tiny else _tokens(model, 32, 512)
    return Case(_Call(model, ("input_ids",), ("last_hidden_state", "pooler_output")), (tokens,))


@_case
def vit(device: Any, dtype: Any, tiny: bool) -> Case:
    """ViT-B/16 on 128 images."""
    import timm

    small = {"img_size": 64, "embed_dim": 128, "depth": 2, "num_heads": 2} if tiny else {}
    model = _cast(timm.create_model("vit_base_patch16_224", **small), dtype)
    return Case(_Call(model, ("x",), ()), (_images(dtype, tiny),))


@_case
def resnet(device: Any, dtype: Any, tiny: bool) -> Case:
    """ResNet-50 on 128 images, channels last."""
    import timm

    small = {"layers": (1, 1, 1, 1), "channels": (16, 16, 32, 32)} if tiny else {}
    model = timm.create_model("resnet50", zero_init_last=False, **small)
    for name, layer in model.named_modules():
        if isinstance(layer, torch.nn.Conv2d):
            torch.nn.init.kaiming_normal_(layer.weight)  # by fan-in; by timm's fan-out, the image fades from the logits
        elif isinstance(layer, torch.nn.BatchNorm2d):
            layer.running_mean = _rounded(0.1 * torch.randn(layer.num_features), dtype)
            layer.running_var = _rounded(0.5 + torch.rand(layer.num_features), dtype)
            layer.weight.fill_(_BRANCH_GAIN if name.endswith("bn3") else 1)
    model = _cast(model, dtype).to(memory_format=torch.channels_last)
    return Case(_Call(model, ("x",), ()), (_images(dtype, tiny).to(memory_format=torch.channels_last),))


@_case
def prefill(device: Any, dtype: Any, tiny: bool) -> Case:
    """The 1B Llama on 2 sequences of 2,048, with the last logits only."""
    model = _llama(dtype, tiny, 16)
    module = _Call(model, ("input_ids",), ("logits",), use_cache=False, logits_to_keep=1)
    return Case(module, (_tokens(model, 2, 32 if tiny else 2048),))


@_case
def train(device: Any, dtype: Any, tiny: bool) -> Case:
    """Four layers of the 1B Llama on 4 sequences of 2,048: the loss and its backward pass."""
    model = _llama(dtype, tiny, 4).train()
    tokens = _tokens(model, 2, 32) if tiny else _tokens(model, 4, 2048)
    module = _Call(model, ("input_ids", "labels"), ("loss",), use_cache=False)
    return Case(module, (tokens, tokens.clone()), backward=True)


@_case
def decode(device: Any, dtype: Any, tiny: bool) -> Case:
    """One token of one sequence through the 1B Llama, with a static cache of 1,024 that is half full."""
    from transformers import StaticCache

    model, length = _llama(dtype, tiny, 16), 2 * MOST_STEPS if tiny else 1024
    config, filled = model.config, length // 2
    cache = StaticCache(config=config, max_cache_len=length)
    for layer in range(config.num_hidden_layers):
        keys, values = _rounded(torch.randn(2, 1, config.num_key_value_heads, filled, config.head_dim), dtype)
        cache.update(keys, values, layer, {"cache_position": torch.arange(filled)})
    inputs = {"input_ids": _tokens(model, 1, 1)}
    # Early releases of transformers 5 take the position as an argument. In later ones each layer's cache counts it.
    if "cache_position" in inspect.signature(model.forward).parameters:
        inputs["cache_position"] = torch.tensor([filled])

    def reset() -> None:
        for layer in cache.layers:
            if torch.is_tensor(getattr(layer, "cumulative_length", None)):
                layer.cumulative_length.fill_(filled)

    module = _Call(model, tuple(inputs), ("logits",), past_key_values=cache, use_cache=True)
    return Case(module, tuple(inputs.values()), reset=reset)
