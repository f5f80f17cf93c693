"""Trains a feed-forward block on a two-axis mesh: rows over "data", features over "model".

JAX_NUM_CPU_DEVICES=4 python examples/tensor_parallel.py
"""

import torch
import torch.nn.functional as F
from torch import nn

import lazytpu
from lazytpu.parallel import fully_shard, shard_batch, spec_of


class FeedForward(nn.Module):
    def __init__(self, width, mesh):
        super().__init__()
        self.mesh = mesh
        self.norm = nn.LayerNorm(width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        # Each device computes its own hidden features, so only the output needs a sum.
        lazytpu.shard(self.up.weight, mesh, ("model", None))
        lazytpu.shard(self.up.bias, mesh, ("model",))
        lazytpu.shard(self.down.weight, mesh, (None, "model"))

    def forward(self, x):
        hidden = lazytpu.shard(F.gelu(self.up(self.norm(x))), self.mesh, ("data", "model"))
        return x + self.down(hidden)


def main(steps=30):
    torch.manual_seed(0)
    mesh = lazytpu.Mesh({"data": -1, "model": 2})
    with torch.device("lazytpu"):
        model = FeedForward(32, mesh)
    fully_shard(model, mesh)  # splits over "data" what the lines above left whole
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    losses = []
    for _ in range(steps):
        x = shard_batch(torch.randn(64, 32), mesh)
        loss = F.mse_loss(model(x), x.abs())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        losses.append(loss.item())
    print(f"{mesh}: the loss fell from {losses[0]:.3f} to {losses[-1]:.3f}")
    print(f"up.weight is split as {spec_of(model.up.weight)}")
    return losses


if __name__ == "__main__":
    main()
