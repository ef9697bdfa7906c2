"""Take a Llama with the 8B model's layers and random weights through find, tune, export, load and swap.

Each MLP's gate and up projections, activation and product become one kernel.
Needs a GPU, PyTorch and transformers. With --trials 0, the cost model chooses the schedules.
"""

import argparse
import copy
import statistics
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, LlamaConfig

import tilesched as ts
from tilesched.torch import find, swap

LLAMA_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
}
ROUNDS, CALLS = 12, 3


def llama(layers, tokens):
    config = LlamaConfig(**LLAMA_8B, num_hidden_layers=layers, max_position_embeddings=tokens)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


def error(logits, exact):
    difference = logits.float() - exact
    largest, mean_square = difference.abs().max().item(), difference.square().mean().item()
    return f"largest {largest:.4f}, root mean square {mean_square**0.5:.5f}"


def milliseconds(model, tokens):
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    model(tokens)
    start.record()
    for _ in range(CALLS):
        model(tokens)
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / CALLS


def prefill_times(model, kernels, tokens):
    """Medians without and with the kernels. The two take turns to go first, since the GPU's clock drifts."""
    plain, swapped = [], []
    for number in range(ROUNDS):
        for ours in (False, True) if number % 2 else (True, False):
            if ours:
                with swap(model, kernels):
                    swapped.append(milliseconds(model, tokens))
            else:
                plain.append(milliseconds(model, tokens))
    return statistics.median(plain), statistics.median(swapped)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096, help="the prompt's length")
    parser.add_argument("--trials", type=int, default=32, help="for each workload")
    parser.add_argument("--folder", type=Path, default=Path(), help="for llama.csv, llama.jsonl and llama.tsk")
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    options.folder.mkdir(parents=True, exist_ok=True)
    log, bundle = options.folder / "llama.jsonl", options.folder / "llama.tsk"

    torch.manual_seed(0)
    with torch.device("cuda"):
        model = llama(options.layers, options.tokens)
        tokens = torch.randint(model.config.vocab_size, (1, options.tokens))

    found = find(model, tokens)
    found.save(options.folder / "llama.csv")
    print(found, end="\n\n", flush=True)

    for row in ts.tune_all(found.workloads, trials=options.trials, log=log, sizes=found.sizes):
        if row.error:
            raise SystemExit(f"{row.name}: {row.error}")
    ts.export(found.compile(log=log), bundle)
    kernels = ts.load(bundle)

    with torch.inference_mode():
        exact = copy.deepcopy(model).float()(tokens).logits
        with swap(model, kernels) as swapped:
            ours = error(model(tokens).logits, exact)
        print(swapped, end="\n\n")
        print(f"Calls: {', '.join(f'{count} x {name}' for name, count in swapped.served.items())}")
        print(f"Schedules: {', '.join(sorted({kernel.origin for kernel in kernels.values()}))}")
        print("Error of the logits against PyTorch's float32")
        print(f"  tilesched  {ours}")
        print(f"  PyTorch    {error(model(tokens).logits, exact)}", flush=True)
        plain, fast = prefill_times(model, kernels, tokens)
    print(f"Prefill of {options.tokens} tokens through {options.layers} layers, with every token's logits")
    print(f"  tilesched  {fast:.2f} ms\n  PyTorch    {plain:.2f} ms\n  ratio      {plain / fast:.3f}")


if __name__ == "__main__":
    main()
