"""Training that saves when it gets SIGTERM. Started again, it has the losses of an unbroken run.

python examples/preemptible.py checkpoint [STEPS]
torchrun --nproc-per-node 2 --master-addr 127.0.0.1 examples/preemptible.py checkpoint
"""

import contextlib
import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.parallel import load_checkpoint, save_checkpoint

# A resumed run would begin in pieces again, and those round differently from one program.
os.environ.setdefault("LAZYTPU_COMPILE", "whole")
folder, steps = sys.argv[1], int(sys.argv[2]) if sys.argv[2:] else 2000
rank = int(os.environ.get("RANK", 0))
if "RANK" in os.environ:
    dist.init_process_group("lazytpu")

torch.manual_seed(rank)
model = nn.Sequential(nn.Linear(16, 64), nn.BatchNorm1d(64), nn.Dropout(0.1), nn.Linear(64, 16))
model.to("lazytpu")
if dist.is_initialized():
    model = nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, steps)
state = {"model": model, "optimizer": optimizer, "schedule": schedule, "step": 0}


def save(wait):
    state["random"] = torch.get_rng_state(), torch.lazytpu.get_rng_state()
    save_checkpoint(state, folder, wait=wait)


def save_and_exit(number, frame):
    save(wait=True)
    sys.exit(128 + number)


with contextlib.suppress(FileNotFoundError):
    on_cpu, on_device = load_checkpoint(state, folder)["random"]
    torch.set_rng_state(on_cpu)
    torch.lazytpu.set_rng_state(on_device)
signal.signal(signal.SIGTERM, save_and_exit)

while state["step"] < steps:
    x = torch.randn(32, 16).to("lazytpu")
    loss = F.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    lazytpu.mark_step()
    schedule.step()
    state["step"] += 1
    if rank == 0:
        print(f"step {state['step']}: loss {loss.item()}", flush=True)
    if state["step"] % 100 == 0:  # in case the machine goes with no warning
        save(wait=False)

if dist.is_initialized():
    dist.destroy_process_group()
