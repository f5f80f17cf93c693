"""Greedy `generate()`: compiles and tokens per second, beside eager CPU."""

import argparse
import copy
import os
import time

import transformers

import lazytpu

PROMPTS = [
    "A compiler is",
    "The quickest way to learn a new language is to",
    "In the spring of that year, the town council met to decide what should become of the",
    "She opened the letter, read it twice, and put it in the drawer with all the others that had "
    "come since the winter, and then she",
]
TOKENS, ROUNDS = 48, 3


def generate(model, prompts, cache):
    start, lengths = time.perf_counter(), {"min_new_tokens": TOKENS, "max_new_tokens": TOKENS}
    options = {"do_sample": False, "cache_implementation": cache, **lengths}
    tokens = [model.generate(**copy.copy(x).to(model.device), **options).tolist() for x in prompts]
    return tokens, time.perf_counter() - start


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="distilbert/distilgpt2")
    parser.add_argument("--cache", choices=["static"], help="by default, the cache grows")
    options = parser.parse_args()
    os.environ.setdefault("LAZYTPU_CACHE_MB", "0")  # to count every compile
    transformers.logging.set_verbosity_error()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    work = [tokenizer(prompt, return_tensors="pt") for prompt in PROMPTS], options.cache
    eager = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    models = {"eager CPU": eager, "lazytpu": copy.deepcopy(eager).to("lazytpu")}

    (expected, _), (actual, cold) = (generate(model, *work) for model in models.values())
    counts = lazytpu.metrics()
    if actual != expected:
        raise SystemExit(f"the tokens differ:\n{actual}\n{expected}")
    print(
        f"{TOKENS} tokens for each of {len(PROMPTS)} prompts equal CPU's. That took {cold:.1f} s: "
        f"{counts.compiles} compiles, {counts.executions} executions, fallbacks {counts.fallbacks}."
    )
    rounds = [[generate(model, *work)[1] for model in models.values()] for _ in range(ROUNDS)]
    rates = [TOKENS * len(PROMPTS) / min(seconds) for seconds in zip(*rounds, strict=True)]
    print(*(f"{name}: {rate:.1f} tokens/s." for name, rate in zip(models, rates, strict=True)))
    print(f"Ratio: {rates[1] / rates[0]:.2f}")
    print(f"Compiles after the first round: {lazytpu.metrics().compiles - counts.compiles}")


if __name__ == "__main__":
    main()
