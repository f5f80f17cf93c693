"""What `jit` saves the host on a deep, narrow Llama, what it costs where it cannot replay or meets
a new length, and whether replays leak memory."""

import argparse
import os
import resource
import statistics
import time

import torch
import transformers

import lazytpu

ROUNDS, STEPS_PER_ROUND = 5, 6


def llama_step(layers):
    torch.manual_seed(0)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
    config = transformers.LlamaConfig(**sizes, vocab_size=64, num_hidden_layers=layers)
    model = transformers.LlamaForCausalLM(config).to("lazytpu")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)

    def step(ids):
        loss = model(ids, labels=ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    return step, torch.randint(64, (2, 16)).to("lazytpu")


def host_seconds(step, ids):
    """The time of this thread alone, with the device idle before each step."""
    lazytpu.mark_step(wait=True)
    start = time.thread_time()
    loss = step(ids)
    lazytpu.mark_step()
    return time.thread_time() - start, loss


def host_time(layers):
    step, ids = llama_step(layers)
    steps = {"plain": step, "jit": lazytpu.jit(step)}
    for name, each in steps.items():
        first = ", ".join(f"{host_seconds(each, ids)[0]:.2f}" for _ in range(4))
        print(f"The first steps, {name}: {first} s")
    seconds = {name: [] for name in steps}
    for _ in range(ROUNDS):
        for name, each in steps.items():
            seconds[name] += [host_seconds(each, ids)[0] for _ in range(STEPS_PER_ROUND)]
    plain, replayed = (1000 * statistics.median(each) for each in seconds.values())
    print(f"Host time of a step: {plain:.1f} ms plain, {replayed:.1f} ms replayed")
    print(f"Ratio: {replayed / plain:.3f}")


def growing_step():
    """It reads a list that grows, so no replay fits the next call."""
    model = torch.nn.Linear(8, 8).to("lazytpu")
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    seen = []

    def step(x):
        seen.append(len(seen) % 7)
        optimizer.zero_grad()
        loss = (model(x) * (max(seen) + 0.5)).square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    return step


def cost_without_replays(calls, turn=50):
    x = torch.randn(4, 8).to("lazytpu")
    steps = {"plain": growing_step(), "jit": lazytpu.jit(growing_step())}
    warm_up = growing_step()
    for _ in range(10):
        host_seconds(warm_up, x)
    seconds = {name: [] for name in steps}
    for _ in range(calls // turn):
        for name, each in steps.items():
            seconds[name] += [host_seconds(each, x)[0] for _ in range(turn)]
    for label, start in ("All", 0), ("After the first 200", 200):
        plain, wrapped = (sum(each[start:]) for each in seconds.values())
        print(f"{label}, unreplayed: {plain:.2f} s plain, {wrapped / plain:.2f} times that in jit")


def cost_of_new_lengths(count):
    """A two-layer transformer with AdamW, at lengths within a bound that has been compiled."""
    step, _ = llama_step(2)
    step = lazytpu.jit(step)

    def median(lengths):
        batches = (torch.randint(64, (2, length)).to("lazytpu") for length in lengths)
        return 1000 * statistics.median(host_seconds(step, ids)[0] for ids in batches)

    median([*range(127, 117, -1), *[127] * 4])
    lengths = range(117, 117 - count, -1)
    new, again, replayed = median(lengths), median(lengths), median([127] * count)
    print(f"Under jit: {new:.1f} ms at a new length, {again:.1f} ms at one seen once before")
    print(f"Ratio: {new / again:.2f}. A length that replays takes {replayed:.1f} ms")


def resident_mib():
    with open("/proc/self/statm") as file:
        return int(file.read().split()[1]) * resource.getpagesize() / 2**20


def memory(steps):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Dropout()).to("lazytpu")
    optimizer = torch.optim.AdamW(model.parameters())

    @lazytpu.jit
    def step(x, scale):
        optimizer.zero_grad()
        loss = (model(x.to("lazytpu")) * scale).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    lazytpu.reset_metrics()
    for i in range(steps + 1):
        step(torch.randn(4, 8), 2 + i / steps)
        if i and i % (steps // 4) == 0:
            print(f"After {lazytpu.metrics().replays:,} replays: {resident_mib():.1f} MiB")


if __name__ == "__main__":
    os.environ.setdefault("LAZYTPU_COMPILE", "whole")  # the steady state, with no wait for it
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--steps", type=int, default=20_000)
    parser.add_argument("--calls", type=int, default=2_000)
    parser.add_argument("--lengths", type=int, default=20)
    options = parser.parse_args()
    if options.layers:
        host_time(options.layers)
    if options.calls:
        cost_without_replays(options.calls)
    if options.lengths:
        cost_of_new_lengths(options.lengths)
    if options.steps:
        memory(options.steps)
