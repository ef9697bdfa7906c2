"""Seven models of `transformers` on padded batches, tiny or with their published weights.

`python -m tests.backend.models [NAME ...]` downloads those weights, and compares `interpret=True` with eager PyTorch.
"""

import sys
import time

import pytest
import torch

from tests.backend.support import tensors_in
from tilesched.torch import backend, explain

HEAVY = ("mm", "matmul", "conv", "attention", "norm", "softmax", "var_mean")
"""What the name of no fallback may contain."""
_ENCODER = {"hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 96}
_WHISPER = {
    f"{side}_{name}": value
    for side in ("encoder", "decoder")
    for name, value in {"layers": 1, "attention_heads": 2, "ffn_dim": 96}.items()
}
_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "vocab_size": 120}


def _text(length=12, side="right", prefix=""):
    ids, mask = torch.randint(3, 100, (2, length)), torch.ones(2, length, dtype=torch.int64)
    mask[1, slice(None, 5) if side == "left" else slice(-5, None)] = 0
    return {f"{prefix}input_ids": ids * mask, f"{prefix}attention_mask": mask}


def _speech(config):
    features = torch.randn(2, config.num_mel_bins, 2 * config.max_source_positions)
    return {"input_features": features, **_text(48, prefix="decoder_")}


def _images(config):
    return {"pixel_values": torch.randn(2, 3, *[getattr(config, "image_size", 224)] * 2)}


MODELS = {
    "gpt2": (
        "GPT2LMHeadModel",
        "openai-community/gpt2",
        {"n_embd": 64, "n_layer": 1, "n_head": 2, **_TOKENS},
        lambda _: _text(),
    ),
    "bert": ("BertForMaskedLM", "google-bert/bert-base-uncased", _ENCODER | _TOKENS, lambda _: _text()),
    "t5": (
        "T5ForConditionalGeneration",
        "google-t5/t5-small",
        {"d_model": 64, "d_kv": 32, "d_ff": 96, "num_layers": 1, "num_heads": 2, **_TOKENS},
        lambda _: _text() | _text(9, prefix="decoder_"),
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        "openai/whisper-tiny",
        {"d_model": 64, "max_source_positions": 24, "num_mel_bins": 16, **_WHISPER, **_TOKENS},
        _speech,
    ),
    "vit": (
        "ViTForImageClassification",
        "google/vit-base-patch16-224",
        _ENCODER | {"image_size": 48, "num_labels": 200},
        _images,
    ),
    "resnet": (
        "ResNetForImageClassification",
        "microsoft/resnet-50",
        {"embedding_size": 16, "hidden_sizes": [64], "depths": [1], "image_size": 32, "num_labels": 200},
        _images,
    ),
    "smollm2": (
        "LlamaForCausalLM",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
        _ENCODER | _TOKENS | {"num_key_value_heads": 1},
        lambda _: _text(side="left"),
    ),
}
"""Each has its class, its published weights, a tiny configuration, and a function from a configuration to inputs."""


def load(name, pretrained=False):
    """The model in float32, and its inputs."""
    torch.manual_seed(0)
    kind, weights, tiny, inputs = MODELS[name]
    kind = getattr(pytest.importorskip("transformers"), kind)
    model = kind.from_pretrained(weights, dtype=torch.float32) if pretrained else kind(kind.config_class(**tiny))
    return model.eval(), inputs(model.config)


def narrowed(model, inputs):
    """In bfloat16. The model is changed in place."""
    for parameter in model.parameters():
        parameter.data = parameter.data.bfloat16()
    for module in (x for x in model.modules() if isinstance(x, torch.nn.BatchNorm2d)):
        module.bfloat16()
    return model, {name: x.bfloat16() if x.is_floating_point() else x for name, x in inputs.items()}


def logits(model, inputs):
    """Those of real tokens: eager PyTorch's attention backends disagree among themselves on padding."""
    with torch.no_grad():
        found = tensors_in(model(**inputs).logits)[0].float()
    mask = inputs.get("decoder_attention_mask", inputs.get("attention_mask"))
    return found if mask is None else found[mask.bool()]


def errors(model, inputs, **compiling):
    """The relative errors against float32, of the compiled model and of eager, both in bfloat16."""
    exact = logits(model, inputs)
    model, inputs = narrowed(model, inputs)
    found = logits(torch.compile(model, dynamic=False, **compiling), inputs), logits(model, inputs)
    return [((x - exact).norm() / exact.norm()).item() for x in found]


def heavy(fallbacks):
    return [x for x in fallbacks if any(word in x.target for word in HEAVY)]


if __name__ == "__main__":
    failures = 0
    for name in sys.argv[1:] or MODELS:
        start, (model, inputs) = time.monotonic(), load(name, pretrained=True)
        ours, eager = errors(model, inputs, backend=backend, options={"interpret": True, "target": "h100"})
        report = explain(model, **narrowed(model, inputs)[1], target="h100")
        failures += not ours <= 1.5 * eager or bool(heavy(report.fallbacks))
        left = sorted({x.target for x in report.fallbacks})
        print(
            f"{name}: error {ours:.4f}, eager's {eager:.4f}; {report.graphs} graphs, {len(report.kernels)} kernels, ",
            end="",
        )
        print(f"fallbacks {left}; {time.monotonic() - start:.0f} s", flush=True)
    sys.exit(failures)
