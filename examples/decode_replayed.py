"""Greedy decoding with a replayed step, beside the same loop on eager CPU."""

import argparse
import copy
import statistics
import time

import torch
import transformers

import lazytpu


def decoder(model, length, wrap):
    """Gives `decode(prompt, count)`, for up to `length` tokens in all."""
    cache = transformers.StaticCache(config=model.config, max_cache_len=length)

    @torch.no_grad()
    def next_token(tokens, positions):
        out = model(tokens, position_ids=positions, past_key_values=cache, logits_to_keep=1)
        return out.logits.argmax(-1), positions[:, -1:] + 1

    # The token, its position and the cache's length are tensors, so each call is the same step.
    step = wrap(next_token)

    def decode(prompt, count):
        cache.reset()
        token, position = prompt, torch.arange(prompt.shape[1])[None].to(prompt.device)
        tokens = []
        for _ in range(count):
            token, position = step(token, position)
            tokens.append(token)
        return [token.item() for token in tokens]

    return decode


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=48)
    parser.add_argument("--rounds", type=int, default=8)
    options = parser.parse_args()

    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    chat = [{"role": "user", "content": "Explain how a compiler works."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    prompt, count = inputs["input_ids"], options.tokens
    model = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype="float32")
    length = prompt.shape[1] + count
    runs = {
        "eager CPU": (decoder(model, length, lambda fn: fn), prompt),
        "lazytpu.jit": (
            decoder(copy.deepcopy(model).to("lazytpu"), length, lazytpu.jit),
            prompt.to("lazytpu"),
        ),
    }

    expected, actual = (decode(tokens, count) for decode, tokens in runs.values())
    if actual != expected:
        raise SystemExit(f"the tokens differ:\n{actual}\n{expected}")
    print(tokenizer.decode(actual))
    rates = {name: [] for name in runs}  # the first rounds record the prompt's step
    for _ in range(options.rounds):
        for name, (decode, tokens) in runs.items():
            start = time.perf_counter()
            decode(tokens, count)
            rates[name].append(count / (time.perf_counter() - start))
    for name, each in rates.items():
        rounds = ", ".join(f"{rate:.1f}" for rate in each)
        print(f"{name}: {statistics.harmonic_mean(each):.1f} tokens/s over all rounds ({rounds})")
    print(lazytpu.explain())


if __name__ == "__main__":
    main()
