"""Peak memory with padding, against that without, for each way in which shapes change.

Each side of a case has a process of its own. XLA's figure is the most that is on the device at
a launch, with the step's temporaries and results.
"""

import argparse
import json
import math
import os
import random
import resource
import subprocess
import sys

import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from benchmarks.changing_shapes import AnyLength
from lazytpu.runtime import executables, memory

DEVICE, TOKENS, VOCABULARY = "lazytpu", 8192, 512


def trainer(model):
    optimizer = torch.optim.AdamW(model.to(DEVICE).parameters(), lr=1e-4)

    def step(x, y):
        F.cross_entropy(model(x.to(DEVICE)), y.to(DEVICE)).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def on_tokens(shapes, attends=True):
    layers = nn.Embedding(VOCABULARY, 128), nn.Linear(128, 512), nn.GELU()
    plain = nn.Sequential(*layers, nn.Linear(512, VOCABULARY), nn.Flatten(0, 1))
    step = trainer(AnyLength(VOCABULARY, 64, 2, 1, 2048) if attends else plain)
    for shape in shapes:
        yield step(torch.randint(VOCABULARY, shape), torch.randint(VOCABULARY, (math.prod(shape),)))


def within_budget(draw, steps):
    lengths = [round(8 * 128 ** draw.random()) for _ in range(steps)]
    return [(TOKENS // length, length) for length in lengths]


def budget(draw, steps):
    """From 1,024 x 8 tokens to 8 x 1,024, with no attention, so that all take the same memory."""
    return on_tokens(within_budget(draw, steps), attends=False)


def budget_sorted(draw, steps):
    return on_tokens(sorted(within_budget(draw, steps)), attends=False)


def budget_attention(draw, steps):
    return on_tokens(within_budget(draw, steps))


def attention(draw, steps):
    """The longest is just past a round bound."""
    return on_tokens((8, draw.randint(100, 530)) for _ in range(steps))


def outlier(draw, steps):
    shapes = [(draw.randint(24, 32), draw.randint(40, 100)) for _ in range(steps)]
    return on_tokens([*shapes[:5], (2, 1030), *shapes[6:]])


def images(draw, steps):
    """Of one area, and aspects from 1:4 to 4:1."""
    layers = nn.Conv2d(3, 32, 3, padding=1), nn.BatchNorm2d(32), nn.ReLU(), nn.Conv2d(32, 32, 3, 2)
    step = trainer(nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten()))
    for _ in range(steps):
        height = round(64 * 4 ** draw.random())
        yield step(torch.randn(8, 3, height, 128**2 // height), torch.randint(32, (8,)))


def kept_results(draw, steps):
    """Inference whose results all stay on the device."""
    model, kept = nn.Linear(16, 1024).to(DEVICE).requires_grad_(False), []
    for _ in range(10 * steps):
        yield kept.append(model(torch.randn(draw.randint(20, 60), 16).to(DEVICE)))


def measure(case, steps):
    peak, launch = 0, executables.launch

    def watched(executable, *rest):
        nonlocal peak
        peak = max(peak, memory.in_use_and_peak()[0] + sum(memory.Footprint.of(executable)))
        return launch(executable, *rest)

    executables.launch = watched
    for _ in case(random.Random(0), steps):
        lazytpu.mark_step(wait=True)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    return peak / 2**20, resident, lazytpu.metrics().compiles


def main():
    cases = budget, budget_sorted, budget_attention, attention, outlier, images, kept_results
    by_name = {case.__name__: case for case in cases}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="case", help=", ".join(by_name))
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--here", action="store_true", help="run one side, in this process")
    options = parser.parse_args()
    if unknown := set(options.cases) - by_name.keys():
        parser.error(f"there is no case {min(unknown)!r}")
    for name in options.cases or by_name:
        if options.here:
            print(json.dumps(measure(by_name[name], options.steps)))
            continue
        command = [sys.executable, "-m", __spec__.name, name, "--here", f"--steps={options.steps}"]
        sides = [{"LAZYTPU_PADDING": x, "LAZYTPU_CACHE_MB": "0"} for x in ("auto", "off")]
        on, off = (json.loads(subprocess.check_output(command, env=os.environ | x)) for x in sides)
        print(
            f"{name}: XLA {on[0]:.0f} MiB against {off[0]:.0f} ({on[0] / off[0]:.2f}), resident "
            f"{on[1]:.0f} against {off[1]:.0f}, {on[2]} compiles against {off[2]}",
            flush=True,
        )


if __name__ == "__main__":
    main()
