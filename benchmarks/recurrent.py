"""How a recurrent layer's compile time grows with the length, and its step beside eager CPU's."""

import copy
import os

import torch
from torch import nn

import lazytpu
from benchmarks.runtimes import eager, lazy
from benchmarks.worker import timed

BATCH, FEATURES, HIDDEN, CLASSES = 32, 64, 128, 10
SHORT, LONG = 20, 200
MOST_COMPILE_RATIO = 1.5
ROUNDS, STEPS = 3, 5


class Classifier(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.layer, self.head = kind(FEATURES, HIDDEN, batch_first=True), nn.Linear(HIDDEN, CLASSES)

    def forward(self, x):
        return self.head(self.layer(x)[0].mean(1))


def build(kind, length):
    torch.manual_seed(0)
    return Classifier(kind), torch.randn(BATCH, length, FEATURES), torch.randint(CLASSES, (BATCH,))


def first_step_seconds(kind, length):
    """Recording, lowering and compiling a training step."""
    step, wait = lazy(kind.__name__, *build(kind, length))
    lazytpu.reset_metrics()
    timed(step, wait, 1)
    metrics = lazytpu.metrics()
    assert metrics.compiles
    return sum(metrics.seconds[phase] for phase in ("recording", "lowering", "compiling"))


def step_milliseconds(kind):
    workload = build(kind, LONG)
    runs = [runtime(kind.__name__, *copy.deepcopy(workload)) for runtime in (lazy, eager)]
    losses = [[loss.item() for loss in timed(*run, 3)[1]] for run in runs]
    torch.testing.assert_close(*losses, atol=1e-4, rtol=0)
    rounds = [[timed(*run, STEPS)[0] for run in runs] for _ in range(ROUNDS)]
    return [1000 * min(seconds) / STEPS for seconds in zip(*rounds, strict=True)]


def main():
    first_step_seconds(nn.RNN, 2)  # starts XLA
    print(f"| | Compile, {SHORT} steps | {LONG} steps | Ratio | Step | Eager CPU | Ratio |")
    print("| --- " * 7 + "|")
    for kind in (nn.LSTM, nn.GRU, nn.RNN):
        # A program compiles only once, so each round takes a length of its own.
        rounds = [[first_step_seconds(kind, n + i) for n in (SHORT, LONG)] for i in range(ROUNDS)]
        short, long = map(min, zip(*rounds, strict=True))
        ours, theirs = step_milliseconds(kind)
        over = f", over {MOST_COMPILE_RATIO}" * (long / short > MOST_COMPILE_RATIO)
        print(
            f"| {kind.__name__} | {short:.2f} s | {long:.2f} s | {long / short:.2f}{over} "
            f"| {ours:.0f} ms | {theirs:.0f} ms | {ours / theirs:.2f} |"
        )


if __name__ == "__main__":
    os.environ["LAZYTPU_CACHE_MB"] = "0"
    os.environ["LAZYTPU_PADDING"] = "off"  # or one length's program would serve the others
    main()
