"""A small GPT, written for GPUs. It knows nothing of lazytpu.

python -m lazytpu run examples/cuda/gpt.py
torchrun --nproc-per-node 2 -m lazytpu run examples/cuda/gpt.py [--fsdp]
"""

import argparse
import os

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

VOCABULARY, CONTEXT, HEADS = 64, 16, 2


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.ln1, self.ln2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.qkv, self.proj = nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.up, self.down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = self.qkv(self.ln1(x)).unflatten(2, (3, HEADS, -1)).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        x = x + self.proj(y.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.ln2(x))))


class GPT(nn.Module):
    def __init__(self, width, layers):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(VOCABULARY, width), nn.Embedding(CONTEXT, width)
        self.blocks = nn.Sequential(*[Block(width) for _ in range(layers)])
        self.ln, self.head = nn.LayerNorm(width), nn.Linear(width, VOCABULARY, bias=False)

    def forward(self, ids):
        x = self.tokens(ids) + self.positions(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.ln(self.blocks(x)))


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("--fsdp", action="store_true")
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--layers", type=int, default=2)
    args = parser.parse_args()

    has_gpu, world = torch.cuda.is_available(), int(os.environ.get("WORLD_SIZE", 1))
    rank, local_rank = (int(os.environ.get(name, 0)) for name in ("RANK", "LOCAL_RANK"))
    device = torch.device(f"cuda:{local_rank}" if has_gpu else "cpu")
    if has_gpu:
        torch.cuda.set_device(device)
        torch.backends.cuda.matmul.allow_tf32 = True
    if world > 1:
        dist.init_process_group("nccl" if has_gpu else "gloo")

    torch.manual_seed(0)
    starts, strides = torch.randint(1, 9, (2, 4 * world * args.steps, 1))
    text = (starts + strides * torch.arange(CONTEXT + 1)) % VOCABULARY
    data = TensorDataset(text[:, :-1], text[:, 1:])
    sampler = DistributedSampler(data, world, rank)
    loader = DataLoader(data, batch_size=4, sampler=sampler, num_workers=1, pin_memory=has_gpu)

    model = GPT(32, args.layers).to(device)
    if args.fsdp:
        from torch.distributed.fsdp import fully_shard

        mesh = dist.device_mesh.init_device_mesh(device.type, (world,))
        for module in (*model.blocks, model):
            fully_shard(module, mesh=mesh)
    elif world > 1:
        model = DistributedDataParallel(model, device_ids=[local_rank] if has_gpu else None)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3, fused=has_gpu)

    for step, (x, y) in enumerate(loader):
        if has_gpu:
            start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
            start.record()
        x, y = x.to(device, non_blocking=True), y.to(device, non_blocking=True)
        loss = F.cross_entropy(model(x).flatten(0, 1), y.flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad(set_to_none=True)
        timing = ""
        if has_gpu:
            end.record()
            torch.cuda.synchronize()
            timing = f" in {start.elapsed_time(end):.1f} ms"
        if rank == 0:
            print(f"step {step} loss {loss.item():.5f}{timing}")

    if world > 1:
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
