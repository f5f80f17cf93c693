"""A classifier, written for PyTorch/XLA with a process for each chip.

python -m lazytpu run examples/xla/classifier.py
"""

import argparse

import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.distributed.parallel_loader as pl
import torch_xla.runtime as xr
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH = 64


def points(count):
    """Each is labelled with its largest coordinate."""
    x = torch.randn(count, 4, generator=torch.Generator().manual_seed(0))
    return TensorDataset(x, x.argmax(1))


def report(step, loss):
    mean = xm.mesh_reduce("loss", loss.item(), lambda losses: sum(losses) / len(losses))
    xm.master_print(f"step {step} loss {mean:.4f}")


def train(index, options):
    device = torch_xla.device()
    torch.manual_seed(index)
    model = nn.Sequential(nn.Linear(4, 32), nn.ReLU(), nn.Linear(32, 4)).to(device)
    xm.broadcast_master_param(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    data = points(options.steps * BATCH)
    sampler = DistributedSampler(data, xr.world_size(), xr.global_ordinal(), shuffle=False)
    loader = DataLoader(data, BATCH // xr.world_size(), sampler=sampler)

    for step, (x, y) in enumerate(pl.MpDeviceLoader(loader, device)):
        optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        xm.optimizer_step(optimizer)
        if step % 10 == 0:
            xm.add_step_closure(report, args=(step, loss))
    if options.save:
        xm.save(model.state_dict(), options.save)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--save", metavar="FILE")
    torch_xla.launch(train, args=(parser.parse_args(),))
