"""Greedy generation with a static cache: tokens per second and compiles, beside eager CPU."""

import copy
import os
import time

import transformers

import lazytpu

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENS, ROUNDS = 48, 3


def generate(model, prompt):
    start = time.perf_counter()
    tokens = model.generate(
        **copy.copy(prompt).to(model.device),
        do_sample=False,
        min_new_tokens=TOKENS,
        max_new_tokens=TOKENS,
        cache_implementation="static",
    ).tolist()
    return tokens, time.perf_counter() - start


def main():
    os.environ["LAZYTPU_CACHE_MB"] = "0"  # to count every compile
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    chat = [{"role": "user", "content": "Explain how a compiler works."}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    eager = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype="float32")
    models = {"eager CPU": eager, "lazytpu": copy.deepcopy(eager).to("lazytpu")}

    (expected, _), (actual, cold) = (generate(model, prompt) for model in models.values())
    counts = lazytpu.metrics()
    if actual != expected:
        raise SystemExit(f"the tokens differ:\n{actual}\n{expected}")
    print(
        f"{TOKENS} tokens equal CPU's. The first call took {cold:.1f} s: "
        f"{counts.compiles} compiles, {counts.executions} executions, fallbacks {counts.fallbacks}."
    )
    rounds = [[generate(model, prompt)[1] for model in models.values()] for _ in range(ROUNDS)]
    for name, seconds in zip(models, zip(*rounds, strict=True), strict=True):
        print(f"{name}: {TOKENS / min(seconds):.1f} tokens/s")
    print(f"Compiles after the first call: {lazytpu.metrics().compiles - counts.compiles}")


if __name__ == "__main__":
    main()
