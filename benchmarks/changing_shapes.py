"""What padding costs: training on many lengths, a stock `Trainer`, and memory over many shapes."""

import argparse
import copy
import gc
import os
import random
import resource
import tempfile
import time

import torch
import torch.nn.functional as F

import lazytpu
from benchmarks.workloads import GPT, GPT_SIZES

SHORTEST, LONGEST, BATCH = 32, 512, 4
WARM_STEPS, TIMED_LENGTHS = 150, 16


class AnyLength(GPT):
    def forward(self, ids):
        x = self.tok(ids) + self.pos[: ids.shape[1]]
        return self.head(self.ln(self.blocks(x))).flatten(0, 1)


def training():
    """Each timed length is new to the padded side. The exact side has its program ready."""
    vocab, width, heads, layers, _, _ = GPT_SIZES["gpt"]
    model = AnyLength(vocab, width, heads, layers, LONGEST).to("lazytpu")
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)

    def step(length, padding):
        os.environ["LAZYTPU_PADDING"] = padding
        tokens = torch.randint(vocab, (BATCH, length + 1))
        compiles, start = lazytpu.metrics().compiles, time.perf_counter()
        x, y = tokens[:, :-1].to("lazytpu"), tokens[:, 1:].flatten().to("lazytpu")
        F.cross_entropy(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step(wait=True)
        return time.perf_counter() - start, lazytpu.metrics().compiles - compiles

    draw = random.Random(0)
    warm = [draw.randint(SHORTEST, LONGEST) for _ in range(WARM_STEPS)]
    print(f"{sum(step(n, 'auto')[1] for n in warm)} compiles in {WARM_STEPS} steps")
    timings = []
    for length in draw.sample(sorted({*range(SHORTEST, LONGEST + 1)} - {*warm}), TIMED_LENGTHS):
        (first_seen, compiles), _, (ready, _) = (step(length, x) for x in ("auto", "off", "off"))
        print(f"{length}: {first_seen:.3f} s padded, {ready:.3f} s exact", *["compiled"] * compiles)
        timings.append((first_seen, ready, compiles))
    for label, rows in (("all", timings), ("no compile", [x for x in timings if not x[2]])):
        padded, exact, _ = map(sum, zip(*rows, strict=True))
        print(f"Padded and first seen, over exact and ready ({label}): {padded / exact:.2f}")


def trainer():
    import transformers

    import lazytpu.integrations.transformers

    name = "distilbert/distilbert-base-uncased"
    tokenizer, draw = transformers.AutoTokenizer.from_pretrained(name), random.Random(0)
    sizes = {"n_layers": 2, "dim": 64, "hidden_dim": 128, "n_heads": 4}
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), 0.0)
    config = transformers.AutoConfig.from_pretrained(name, **sizes, **rates)
    model = transformers.AutoModelForSequenceClassification.from_config(config)
    words = [draw.choices(["good", "bad", "film"], k=draw.randint(3, 150)) for _ in range(640)]
    rows = [{**tokenizer(" ".join(row)), "label": int(row[0] == "good")} for row in words]
    for use_cpu in (True, False):
        with tempfile.TemporaryDirectory() as folder:
            options = {"save_strategy": "no", "report_to": [], "disable_tqdm": True}
            args = transformers.TrainingArguments(folder, max_steps=80, use_cpu=use_cpu, **options)
            run = transformers.Trainer(
                copy.deepcopy(model), args, train_dataset=rows, processing_class=tokenizer
            )
            loss = run.train().training_loss
        print(f"{run.model.device}: loss {loss:.6f}, {lazytpu.metrics().compiles} compiles")
        run.accelerator.state._reset_state(reset_partial_state=True)


def memory():
    """The caches fill up, and then memory is flat."""
    for i in range(1, 10_001):
        x = torch.randn(2 + i % 101, 2 + i // 101).to("lazytpu")
        (x[1:] * 2).t().amax(1).mean().item()
        if i % 2000 == 0:
            gc.collect()
            megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
            print(
                f"{i:,} shapes: {megabytes:.0f} MiB at most, {lazytpu.metrics().compiles} compiles"
            )


if __name__ == "__main__":
    os.environ.setdefault("LAZYTPU_CACHE_MB", "0")  # to count every compile
    cases = {case.__name__: case for case in (training, trainer, memory)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=cases)
    cases[parser.parse_args().case]()
