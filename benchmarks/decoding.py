"""Warm beam search and assisted decoding on tiny models: processor time, beside eager CPU."""

import argparse
import copy
import os
import statistics
import time

import torch
import transformers

import lazytpu

WARM_UP = 2


def decoder(kind, layers, seed):
    torch.manual_seed(seed)
    sizes = {"vocab_size": 256, "hidden_size": 64, "num_attention_heads": 4}
    if kind == "llama":
        sizes |= {"intermediate_size": 128, "num_key_value_heads": 2}
    tokens = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = transformers.AutoConfig.for_model(kind, num_hidden_layers=layers, **sizes, **tokens)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


def generate(models, method, prompt, count):
    model, assistant = models
    options = {"num_beams": 3} if method == "beam search" else {"assistant_model": assistant}
    options |= {"min_new_tokens": count, "max_new_tokens": count}
    start = time.process_time()
    tokens = model.generate(prompt.to(model.device), **options).tolist()
    return tokens, time.process_time() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=["llama", "gpt2"], choices=["llama", "gpt2"])
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    os.environ.setdefault("LAZYTPU_CACHE_MB", "0")  # to count every compile
    transformers.logging.set_verbosity_error()
    print("| Model | Method | Eager, ms | lazytpu, ms | Ratio | In all | Compiles | Later |")
    print("| --- " * 8 + "|")
    for kind in options.models:
        eager = decoder(kind, 2, 0), decoder(kind, 1, 1)
        sides = eager, [copy.deepcopy(model).to("lazytpu") for model in eager]
        for method in ("beam search", "assisted"):
            lazytpu.reset_metrics()
            rounds, compiles = [], []
            for _ in range(WARM_UP + options.rounds):
                work = method, torch.randint(3, 256, (1, 9)), options.tokens
                (expected, theirs), (actual, ours) = (generate(side, *work) for side in sides)
                if actual != expected:
                    raise SystemExit(f"the tokens differ:\n{actual}\n{expected}")
                rounds.append((1e3 * theirs, 1e3 * ours, ours / theirs))
                compiles.append(lazytpu.metrics().compiles)
            columns = [*zip(*rounds[WARM_UP:], strict=True)]
            theirs, ours, ratio = map(statistics.median, columns)
            in_all, first = sum(columns[1]) / sum(columns[0]), compiles[WARM_UP - 1]
            figures = f"{theirs:.0f} | {ours:.0f} | {ratio:.2f} | {in_all:.2f}"
            print(
                f"| {kind} | {method} | {figures} | {first} | {compiles[-1] - first} |", flush=True
            )


if __name__ == "__main__":
    main()
