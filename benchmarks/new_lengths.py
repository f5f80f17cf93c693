"""What a step costs at a length never seen, against one at a length seen before.

The models are tiny, so that the host's work shows. Both kinds of step run in the same padded
program, in turn. A step that compiles is left out, and counted.
"""

import argparse
import os
import random
import statistics
import time

import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from benchmarks.changing_shapes import AnyLength

VOCAB, WIDTH, HEADS, LAYERS, BATCH = 256, 32, 2, 2, 4
LENGTHS, WARM_STEPS = range(65, 129), 12


def tokens(length):
    return torch.randint(VOCAB, (BATCH, length)).to("lazytpu")


def trainer(model, loss_at):
    optimizer = torch.optim.AdamW(model.to("lazytpu").parameters(), lr=1e-4)

    def step(length):
        loss_at(length).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def gpt():
    model = AnyLength(VOCAB, WIDTH, HEADS, LAYERS, max(LENGTHS))
    return trainer(model, lambda n: F.cross_entropy(model(tokens(n)), tokens(n).flatten()))


def encoder():
    layer = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, batch_first=True)
    layers = nn.TransformerEncoder(layer, LAYERS)
    model = nn.Sequential(nn.Embedding(VOCAB, WIDTH), layers, nn.Linear(WIDTH, VOCAB))
    return trainer(model, lambda n: F.cross_entropy(model(tokens(n)).mT, tokens(n)))


def convnet():
    blocks = [[nn.Conv2d(n, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU()] for n in (3, 8)]
    model = nn.Sequential(*blocks[0], nn.MaxPool2d(2), *blocks[1], nn.AdaptiveAvgPool2d(1))
    return trainer(model, lambda n: model(torch.randn(2, 3, 48, n).to("lazytpu")).square().mean())


def _from_transformers(kind, auto_class):
    import transformers

    sizes = {"hidden_size": WIDTH, "intermediate_size": 4 * WIDTH, "vocab_size": VOCAB}
    counts = {"num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    config = transformers.AutoConfig.for_model(kind, **sizes, **counts)
    return getattr(transformers, auto_class).from_config(config)


def llama():
    model = _from_transformers("llama", "AutoModelForCausalLM")
    return trainer(model, lambda n: model(x := tokens(n), labels=x).loss)


def bert():
    model = _from_transformers("bert", "AutoModelForMaskedLM")
    return trainer(model, lambda n: model(x := tokens(n), labels=x).loss)


def decoding():
    """One token of a Llama, after a cache of this length."""
    import transformers

    model = _from_transformers("llama", "AutoModelForCausalLM").to("lazytpu").eval()

    @torch.no_grad()
    def step(length):
        cache = transformers.DynamicCache()
        for layer in range(LAYERS):
            pair = torch.randn(2, BATCH, HEADS, length, WIDTH // HEADS)
            cache.update(*(x.to("lazytpu") for x in pair), layer)
        return model(tokens(1), past_key_values=cache).logits, cache

    return step


def measure(step, clock):
    """The seconds of the new and of the seen steps, and how many compiled."""

    def timed(length):
        compiles, start = lazytpu.metrics().compiles, clock()
        _held = step(length)
        lazytpu.mark_step(wait=True)
        return clock() - start, lazytpu.metrics().compiles - compiles

    lengths = random.Random(0).sample(LENGTHS, len(LENGTHS))
    warm, fresh = lengths[:WARM_STEPS], lengths[WARM_STEPS:]
    for length in warm:
        timed(length)
    padded = warm[WARM_STEPS // 2 :]
    pairs = [(timed(n), timed(padded[i % len(padded)])) for i, n in enumerate(fresh)]
    kept = [(new, seen) for (new, first), (seen, second) in pairs if not first + second]
    return *zip(*kept, strict=True), len(pairs) - len(kept)


if __name__ == "__main__":
    os.environ.setdefault("LAZYTPU_CACHE_MB", "0")  # a load from disk would pass for a step
    cases = {case.__name__: case for case in (gpt, encoder, convnet, llama, bert, decoding)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help=f"some of {', '.join(cases)}")
    parser.add_argument("--cpu-time", action="store_true", help="for a machine that is busy")
    options = parser.parse_args()
    for name in options.cases or cases:
        torch.manual_seed(0)
        clock = time.process_time if options.cpu_time else time.perf_counter
        new, seen, compiled = measure(cases[name](), clock)
        medians = statistics.median(new), statistics.median(seen)
        print(
            f"{name}: {1e3 * medians[0]:.1f} ms new, {1e3 * medians[1]:.1f} ms seen. Ratio of "
            f"medians {medians[0] / medians[1]:.2f}, of means {sum(new) / sum(seen):.2f}. "
            f"{compiled} of {len(new) + compiled} lengths compiled."
        )
