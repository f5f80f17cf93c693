"""What a limit on memory does to unedited steps.

python -m benchmarks.memory_limit resident | speed | longest [--target h100] [--tokens N ...]
"""

import argparse
import copy
import multiprocessing
import os
import statistics
import time
from pathlib import Path
from unittest import mock

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import lazytpu
from benchmarks.workloads import Block
from lazytpu.execute import fitting
from lazytpu.memory import planning

MIB, LIMIT, DEVICE = 2**20, "LAZYTPU_MEMORY_MB", "lazytpu"


def blocks():
    model = nn.Sequential(*(Block(128, 4) for _ in range(24)))
    return model, torch.randn(8, 256, 128), lambda model, x: model(x).square().mean()


def convolutions():
    def stage():
        return nn.Sequential(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.SiLU())

    model = nn.Sequential(*(stage() for _ in range(16)))
    return model, torch.randn(32, 16, 64, 64), lambda model, x: model(x).square().mean()


def llama():
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4}
    model = LlamaForCausalLM(LlamaConfig(vocab_size=64000, num_hidden_layers=2, **sizes))
    tokens = torch.randint(64000, (8, 256))
    return model, tokens, lambda model, x: model(input_ids=x, labels=x, use_cache=False).loss


def step(model, x, loss_of):
    """Gives its seconds."""
    start = time.perf_counter()
    model.zero_grad()
    loss_of(model, x).backward()
    lazytpu.mark_step(wait=True)
    return time.perf_counter() - start


def _resident(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1024


def _resident_growth(make, limit):
    if limit:
        os.environ[LIMIT] = str(limit)
    torch.manual_seed(0)
    model, x, loss_of = make()
    moved = copy.deepcopy(model).to(DEVICE), x.to(DEVICE)
    (torch.ones(3, device=DEVICE) * 2).cpu()  # starts the compiler
    Path("/proc/self/clear_refs").write_text("5")  # starts the peak anew
    before, planning_times, plan = _resident("VmRSS"), [], planning.plan

    def timed_plan(*args):
        start = time.perf_counter()
        found = plan(*args)
        planning_times.append(time.perf_counter() - start)
        return found

    with mock.patch.object(planning, "plan", timed_plan):
        first, _, _ = (step(*moved, loss_of) for _ in range(3))
    growth = _resident("VmHWM") - before
    loss_of(model, x).backward()
    pairs = zip(model.parameters(), moved[0].parameters(), strict=True)
    error = max(((a.grad - b.grad.cpu()).abs().max() / a.grad.abs().max()).item() for a, b in pairs)
    print(
        f"{make.__name__}, limit {limit}: resident memory grows by {growth:.0f} MiB; gradients "
        f"differ by {error:.0e}; planning is {sum(planning_times) / first:.1%} of the first step"
    )


def resident(options):
    """Three steps, with the compiles. Each case has a process of its own."""
    for make in (blocks, llama):
        for limit in (None, 400):
            process = multiprocessing.get_context("spawn").Process(
                target=_resident_growth, args=(make, limit)
            )
            process.start()
            process.join()


def _with_checkpoints(model, x):
    for block in model:
        x = checkpoint(block, x, use_reentrant=False)
    return x.square().mean()


def speed(options):
    """A step at half its natural memory, in turn with the same step unlimited and checkpointed."""
    os.environ["LAZYTPU_COMPILE"] = "whole"
    for make in (blocks, convolutions):
        model, x, loss_of = make()
        model, x = model.to(DEVICE), x.to(DEVICE)
        os.environ.pop(LIMIT, None)
        torch.lazytpu.reset_peak_memory_stats()
        step(model, x, loss_of)
        natural = torch.lazytpu.max_memory_allocated() / MIB
        ways = {
            "unlimited": (loss_of, 100 * natural),
            "limited": (loss_of, natural / 2),
            "checkpoints": (_with_checkpoints, 100 * natural),
        }
        times = {name: [] for name in ways}
        for _ in range(1 + options.rounds):
            for name, (way, limit) in ways.items():
                os.environ[LIMIT] = str(limit)
                times[name].append(step(model, x, way))
        plain, limited, by_hand = (statistics.median(x[1:]) for x in times.values())
        print(
            f"{make.__name__}: at half of {natural:.0f} MiB a step takes {limited / plain:.2f} "
            f"times as long, and with checkpoints {by_hand / plain:.2f} times"
        )


class LoRA(nn.Module):
    def __init__(self, base, rank=16):
        super().__init__()
        self.base = base
        self.down = nn.Linear(base.in_features, rank, False, dtype=base.weight.dtype)
        self.up = nn.Linear(rank, base.out_features, False, dtype=base.weight.dtype)

    def forward(self, x):
        return self.base(x) + 2 * self.up(self.down(x))


def _llama_with_lora(layers):
    from transformers import AutoModelForCausalLM, LlamaConfig

    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "vocab_size": 128256}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = LlamaConfig(num_hidden_layers=layers, use_cache=False, **sizes, **heads)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for parent in [*model.model.layers.modules()]:
        for name, child in [*parent.named_children()]:
            if isinstance(child, nn.Linear):
                setattr(parent, name, LoRA(child))
    return model


def _preflight(options, tokens):
    with lazytpu.preflight(options.target) as report, torch.device(DEVICE):
        model = _llama_with_lora(options.layers).to_empty(device=DEVICE)
        optimizer = torch.optim.AdamW(p for p in model.parameters() if p.requires_grad)
        ids = torch.empty(1, tokens, dtype=torch.long)
        lazytpu.mark_step()
        output = model(input_ids=ids, labels=ids)
        output.loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
    return report


def longest(options):
    """An 8B Llama with LoRA on every projection. It needs the target's compiler; nothing runs."""
    unplanned = mock.patch.object(fitting._Planner, "_plan", return_value=None)
    if options.as_recorded:
        unplanned.start()
    for tokens in options.tokens:
        report = _preflight(options, tokens)
        print(f"{tokens:,} tokens:", report if options.verbose else "", flush=True)
        print(
            f"  {report.peak_bytes / 2**30:.1f} GiB of {report.hbm_bytes / 2**30:.1f}", flush=True
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (resident, speed, longest)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("part", choices=parts)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--target", default="h100")
    parser.add_argument("--tokens", type=int, nargs="+", default=[32768])
    parser.add_argument("--layers", type=int, default=32)
    parser.add_argument("--as-recorded", action="store_true", help="with no plan")
    parser.add_argument("--verbose", action="store_true", help="print each report")
    arguments = parser.parse_args()
    os.environ.update(LAZYTPU_CACHE_MB="0")
    parts[arguments.part](arguments)
