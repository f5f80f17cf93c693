"""Checks that sharded training of the benchmark models gives one device's losses.

JAX_NUM_CPU_DEVICES=4 python -m benchmarks.sharding [deep] [gpt]
"""

import os
import sys
from collections import Counter
from dataclasses import dataclass

import torch
import torch.nn.functional as F

import lazytpu
from benchmarks import workloads
from lazytpu.parallel import data_parallel, fully_shard, shard_batch


def two_axes(model, mesh):
    model.to("lazytpu")
    for block in model.blocks:
        for layer in (block.qkv, block.up):
            lazytpu.shard(layer.weight, mesh, ("model", None))
        for layer in (block.proj, block.down):
            lazytpu.shard(layer.weight, mesh, (None, "model"))
    return data_parallel(model, mesh)


PLANS = {
    "data parallel": ({"data": 4}, data_parallel),
    "fully sharded": ({"data": 4}, fully_shard),
    "two axes": ({"data": 2, "model": 2}, two_axes),
}


@dataclass
class Run:
    losses: list[float]
    late_compiles: int
    """After the third step."""
    share: float
    """Of the bytes of parameters and optimizer state, on the device that holds the most."""


def fullest_share(tensors):
    held = Counter()
    for tensor in tensors:
        buffer = tensor._ref[0].buffer
        for part in getattr(buffer, "parts", [buffer]):
            held[part.device] += part.nbytes
    return max(held.values()) / sum(tensor.nbytes for tensor in tensors)


def train(model, inputs, targets, plan=None, steps=5):
    """With AdamW, on one device if there is no plan."""
    if plan is None:
        model, inputs, targets = (x.to("lazytpu") for x in (model, inputs, targets))
    else:
        axes, spread = PLANS[plan]
        mesh = lazytpu.Mesh(axes)
        spread(model, mesh)
        inputs, targets = shard_batch((inputs, targets), mesh)
    optimizer, losses, compiles = torch.optim.AdamW(model.parameters(), 1e-3), [], []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = F.cross_entropy(model(inputs), targets)
        loss.backward()
        optimizer.step()
        lazytpu.mark_step()
        losses.append(loss.item())
        compiles.append(lazytpu.metrics().compiles + lazytpu.metrics().disk_hits)
    moments = [x for entry in optimizer.state.values() for x in entry.values() if not x.is_cpu]
    return Run(losses, compiles[-1] - compiles[2], fullest_share([*model.parameters(), *moments]))


def build(name):
    model, inputs, targets = workloads.build(name)
    if len(inputs) % 4:  # `deep` has two rows, and four devices need four
        inputs, targets = torch.cat([inputs, inputs.flip(1)]), torch.cat([targets, targets.flip(0)])
    return model, inputs, targets


def main(names):
    print("| Model | Sharding | Largest loss difference | Compiles after step 3 | Fullest device |")
    print("| --- | --- | --- | --- | --- |")
    good = True
    for name in names:
        expected = train(*build(name)).losses
        for plan in PLANS:
            run = train(*build(name), plan)
            gap = max(abs(a - b) for a, b in zip(run.losses, expected, strict=True))
            cells = (f"`{name}`", plan, f"{gap:.0e}", str(run.late_compiles), f"{run.share:.1%}")
            print(f"| {' | '.join(cells)} |", flush=True)
            good &= gap < 1e-3 and not run.late_compiles
            good &= plan != "fully sharded" or run.share <= 0.3
    return 0 if good else 1


if __name__ == "__main__":
    os.environ.setdefault("LAZYTPU_COMPILE", "whole")  # the steady state, with no wait for it
    sys.exit(main(sys.argv[1:] or ["deep", "gpt"]))
