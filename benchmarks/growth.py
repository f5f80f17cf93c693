"""How memory and time grow with the length of a run and with the size of a graph."""

import os
import resource
import time
import warnings
from pathlib import Path

import torch
import torch.nn.functional as F

import lazytpu
from benchmarks.runtimes import lazy, torch_step
from benchmarks.worker import timed
from benchmarks.workloads import GPT, GPT_SIZES, build


def resident_mb():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def memory_over_a_long_run():
    step, wait = lazy("mlp", *build("mlp"))
    timed(step, wait, 20)
    before = resident_mb()
    for _ in range(2000):
        loss = step()
    wait(loss)
    print(f"Resident memory over 2,000 steps of mlp: {resident_mb() - before:+.1f} MiB")


def memory_of_uploads_with_no_barrier():
    total = torch.zeros(2**20).to("lazytpu")
    with warnings.catch_warnings(action="ignore"):
        for _ in range(1200):
            total += torch.ones(2**20).to("lazytpu")
    assert total[0].item() == 1200
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**10
    print(f"Peak resident memory over 1,200 uploads of 4 MiB with no mark_step(): {peak:,.0f} MiB")


def time_with_no_barrier():
    def seconds(steps):
        step = torch_step(*build("mlp"), "lazytpu")
        return timed(step, lambda loss: loss.item(), steps)[0]

    with warnings.catch_warnings(action="ignore"):
        cold, short, long = seconds(50), seconds(50), seconds(500)
    print(
        f"With no mark_step(), 50 steps of mlp take {short:.2f} s ({cold:.2f} s with compiling) "
        f"and 500 take {long:.2f} s: {long / short:.1f} times as long"
    )


def record_and_lower(layers):
    vocab, width, heads, _, context, batch = GPT_SIZES["deep"]
    model = GPT(vocab, width, heads, layers, context).to("lazytpu")
    tokens = torch.randint(vocab, (batch, context)).to("lazytpu")
    optimizer = torch.optim.AdamW(model.parameters())
    start = time.perf_counter()
    F.cross_entropy(model(tokens), tokens.flatten()).backward()
    optimizer.step()
    recorded = time.perf_counter()
    lazytpu.graph(*model.parameters()).stablehlo()
    return recorded - start, time.perf_counter() - recorded


def time_by_graph_size():
    layers = GPT_SIZES["deep"][3]
    best = {}
    for count in (layers, 10 * layers) * 3:
        times = record_and_lower(count)
        best[count] = list(map(min, times, best.get(count, times)))
    for phase, small, large in zip(("Recording", "Lowering"), *best.values(), strict=True):
        print(
            f"{phase} a first step of deep: {1000 * small:.0f} ms, and {1000 * large:.0f} ms with "
            f"ten times the layers: {large / small:.1f} times as long"
        )


if __name__ == "__main__":
    os.environ.setdefault("LAZYTPU_COMPILE", "whole")  # the steady state, with no wait for it
    os.environ["LAZYTPU_CACHE_MB"] = "0"
    memory_of_uploads_with_no_barrier()  # first, because the peak is the whole process's
    memory_over_a_long_run()
    time_with_no_barrier()
    time_by_graph_size()
