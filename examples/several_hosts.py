"""Fully sharded training over several processes. It resumes from its checkpoint, on any mesh.

JAX_NUM_CPU_DEVICES=2 torchrun --nproc-per-node 2 --master-addr 127.0.0.1 \
    examples/several_hosts.py checkpoint
"""

import contextlib
import sys

import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.parallel import (
    data_group,
    fully_shard,
    join_hosts,
    load_checkpoint,
    save_checkpoint,
    shard_batch,
)

rank, _ = join_hosts()
mesh = lazytpu.Mesh({"data": -1})
group, groups = data_group(mesh)
torch.manual_seed(0)  # the same on every host
with torch.device("lazytpu"):
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 16))
fully_shard(model, mesh)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)

state = {"model": model, "optimizer": optimizer, "step": 0}
with contextlib.suppress(FileNotFoundError):
    load_checkpoint(state, sys.argv[1])

for step in range(state["step"], state["step"] + 20):
    everyone = torch.randn(64, 16, generator=torch.Generator().manual_seed(step))
    x = shard_batch(everyone.chunk(groups)[group], mesh)
    loss = F.mse_loss(model(x), x.sin())
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    lazytpu.mark_step()
    if step % 10 == 9:
        save_checkpoint(state | {"step": step + 1}, sys.argv[1])
        if rank == 0:
            print(f"step {step + 1}: loss {loss.item():.4f}")
