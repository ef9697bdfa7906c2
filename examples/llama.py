"""Take a Llama with the 8B model's layers and random weights through find, tune, export, load and swap.

It compares the logits and the time of a prefill and of generate() with PyTorch's.
Needs a GPU, PyTorch and transformers. With --trials 0, the cost model chooses the schedules.
"""

import argparse
import copy
import statistics
import time
from contextlib import nullcontext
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
DEVICE = "cuda"
ROUNDS, CALLS = 12, 3


def llama(layers, positions):
    """A random Llama without an EOS token, so that generate() never stops early."""
    config = LlamaConfig(**LLAMA_8B, num_hidden_layers=layers, max_position_embeddings=positions, eos_token_id=None)
    return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16, attn_implementation="sdpa").eval()


def generate(model, prompt, steps, **options):
    """The prefill gives the first new token, and each step of decoding another."""
    mask = torch.ones_like(prompt)
    return model.generate(prompt, attention_mask=mask, max_new_tokens=steps + 1, do_sample=False, **options)


def decoded_logits(model, text, length, steps):
    """The logits of generate()'s steps after `length` tokens, teacher-forced with `text`."""
    tokens = text[0].tolist()
    forced = {"prefix_allowed_tokens_fn": lambda _, so_far: [tokens[len(so_far)]]}
    result = generate(model, text[:, :length], steps, output_logits=True, return_dict_in_generate=True, **forced)
    assert torch.equal(result.sequences, text[:, : length + steps + 1])
    return torch.stack(result.logits[1:])


def error(logits, reference):
    difference = logits.float() - reference.float()
    largest, mean_square = difference.abs().max().item(), difference.square().mean().item()
    return f"largest {largest:.4f}, root mean square {mean_square**0.5:.5f}"


def compare_logits(title, logits_of, model, kernels):
    exact, theirs = logits_of(copy.deepcopy(model).float()), logits_of(model)
    with swap(model, kernels) as swapped:
        ours = logits_of(model)
    print(f"Logits of {title}")
    print(f"  tilesched against float32  {error(ours, exact)}")
    print(f"  PyTorch against float32    {error(theirs, exact)}")
    print(f"  tilesched against PyTorch  {error(ours, theirs)}")
    print(*(f"  {count:4} x {name}" for name, count in swapped.served.items()), sep="\n")
    print(f"  {swapped.missed.total():4} x PyTorch", *swapped.missed, sep="\n         ", end="\n\n", flush=True)


def now():
    """The time in milliseconds, once the GPU is idle."""
    torch.cuda.synchronize()
    return time.perf_counter() * 1e3


def prefill_time(model, prompt):
    model(prompt)
    start = now()
    for _ in range(CALLS):
        model(prompt)
    return {"prefill": (now() - start) / CALLS}


def generate_times(model, prompt, steps, warm_up):
    prefilled = []

    def note(_, scores):
        if not prefilled:
            prefilled.append(now())
        return scores

    generate(model, warm_up, 1)
    start = now()
    generate(model, prompt, steps, logits_processor=[note])
    end = now()
    return {"generate()": end - start, "each step": (end - prefilled[0]) / steps}


def compare_times(title, times_in, model, kernels):
    """Medians over the rounds. The two sides alternate in going first, since the GPU's clock drifts."""
    times = {False: [], True: []}
    for number in range(ROUNDS):
        for swapped in (False, True) if number % 2 else (True, False):
            with swap(model, kernels) if swapped else nullcontext():
                times[swapped].append(times_in(number))
    print(title)
    for what in times[True][0]:
        ours, theirs = (statistics.median(each[what] for each in times[swapped]) for swapped in (True, False))
        print(f"  {what:10}  tilesched {ours:.3f} ms, PyTorch {theirs:.3f} ms, ratio {theirs / ours:.3f}", flush=True)


def tuned_kernels(found, trials, folder):
    log, bundle = folder / "llama.jsonl", folder / "llama.tsk"
    for row in ts.tune_all(found.workloads, trials=trials, log=log, sizes=found.sizes):
        if row.error:
            raise SystemExit(f"{row.name}: {row.error}")
    ts.export(found.compile(log=log), bundle)
    return ts.load(bundle)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=4096, help="the prompt's length")
    parser.add_argument("--steps", type=int, default=32, help="of decoding")
    parser.add_argument("--trials", type=int, default=32, help="for each workload and size")
    parser.add_argument("--folder", type=Path, default=Path(), help="for llama.csv, llama.jsonl and llama.tsk")
    options = parser.parse_args(arguments)
    length, steps = options.tokens, options.steps
    if min(options.layers, length, steps) < 1:
        parser.error("--layers, --tokens and --steps must be at least 1.")
    if not torch.cuda.is_available():
        parser.error("PyTorch sees no GPU.")
    options.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    longer = [length + (number + 1) * (steps + 1) for number in range(ROUNDS)]  # no two runs share a length
    with torch.device(DEVICE):
        model = llama(options.layers, longer[-1] + steps + 1)
        text = torch.randint(model.config.vocab_size, (1, longer[-1]))
    prompt = text[:, :length]

    with torch.inference_mode():  # as below, so that the swapped model reuses these graphs
        found = find(model, run=lambda: (model(prompt), generate(model, prompt, steps)))
    found.save(options.folder / "llama.csv")
    print(found, end="\n\n", flush=True)
    kernels = tuned_kernels(found, options.trials, options.folder)
    print(f"Schedules: {', '.join(sorted({kernel.origin for kernel in kernels.values()}))}", end="\n\n")

    with torch.inference_mode():
        compare_logits(f"a prefill of {length} tokens", lambda m: m(prompt).logits, model, kernels)
        compare_logits(f"{steps} steps of decoding", lambda m: decoded_logits(m, text, length, steps), model, kernels)
        races = {
            f"{options.layers} layers, with every token's logits": lambda _: prefill_time(model, prompt),
            "The same prompt in each round": lambda _: generate_times(model, prompt, steps, prompt),
            "Lengths never seen before": lambda n: generate_times(model, text[:, : longer[n]], steps, prompt),
        }
        for title, times_in in races.items():
            compare_times(title, times_in, model, kernels)


if __name__ == "__main__":
    main()
