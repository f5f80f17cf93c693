"""Compiles each workload's first AdamW step for TPUs, and prints the table of docs/tpu.md."""

import sys

import torch
import torch.nn.functional as F

import lazytpu
from benchmarks import workloads
from lazytpu.inspection import units

TOPOLOGIES = ("v5e:2x2", "v6e:2x2")


def first_step(name):
    model, x, y = (part.to("lazytpu") for part in workloads.build(name))
    optimizer = torch.optim.AdamW(model.parameters())
    loss = F.cross_entropy(model(x), y)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    return lazytpu.graph(loss, *model.state_dict().values())


if __name__ == "__main__":
    print("| Workload | Slice | Fits | Peak memory | Arithmetic | Step time, at least |")
    print("| --- " * 6 + "|")
    for name in sys.argv[1:] or ("mlp", "cnn", "gpt", "deep"):
        graph = first_step(name)
        for topology in TOPOLOGIES:
            report = graph.compile_for(topology)
            cells = [f"`{name}`", topology, "yes" if report.fits else "no"]
            cells += [units.size(report.peak_bytes), units.flops(report.flops)]
            print("|", " | ".join([*cells, units.duration(report.min_step_seconds)]), "|")
