"""Classifies images with mixed precision, and resumes from its checkpoint. Written for a GPU.

python -m lazytpu run examples/cuda/classifier.py checkpoint.pt --epochs 3
"""

import argparse
import os

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("checkpoint")
parser.add_argument("--epochs", type=int, default=3)
args = parser.parse_args()

assert torch.cuda.is_available(), "this script needs a GPU"
gpu = torch.cuda.get_device_properties(0)
print(f"training on {gpu.name}, with {gpu.total_memory / 2**30:.0f} GiB")
torch.backends.cudnn.benchmark = True
torch.manual_seed(0)

patterns, labels = torch.randn(4, 3, 8, 8), torch.randint(4, (96,))
data = TensorDataset(patterns[labels] + torch.randn(96, 3, 8, 8), labels)
loader = DataLoader(data, batch_size=16, pin_memory=True)

model = nn.Sequential(
    *(nn.Conv2d(3, 8, 3, bias=False), nn.BatchNorm2d(8), nn.ReLU(inplace=True), nn.MaxPool2d(2)),
    *(nn.Flatten(), nn.Dropout(0.1), nn.Linear(72, 4)),
)
model = model.cuda().to(memory_format=torch.channels_last)
optimizer = torch.optim.SGD(model.parameters(), lr=0.03, momentum=0.9, weight_decay=1e-4)
scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = torch.amp.GradScaler("cuda", init_scale=1024)
parts = {"model": model, "optimizer": optimizer, "scheduler": scheduler, "scaler": scaler}

first_epoch = 0
if os.path.exists(args.checkpoint):
    saved = torch.load(args.checkpoint, map_location="cuda:0")
    for name, part in parts.items():
        part.load_state_dict(saved[name])
    torch.cuda.set_rng_state(saved["rng"].cpu())
    first_epoch = saved["epoch"] + 1

for epoch in range(first_epoch, args.epochs):
    model.train()
    total = torch.zeros((), device="cuda")
    for images, targets in loader:
        images, targets = images.cuda(non_blocking=True), targets.cuda(non_blocking=True)
        optimizer.zero_grad()
        with torch.autocast("cuda"):
            loss = F.cross_entropy(model(images), targets)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        total += loss.detach()
    scheduler.step()

    model.eval()
    with torch.inference_mode():
        right = sum((model(x.cuda()).argmax(1) == y.cuda()).sum() for x, y in loader)
    print(f"epoch {epoch} loss {total.item() / len(loader):.5f} accuracy {right / len(data):.2f}")
    state = {name: part.state_dict() for name, part in parts.items()}
    torch.save({**state, "epoch": epoch, "rng": torch.cuda.get_rng_state()}, args.checkpoint)
print(f"at most {torch.cuda.max_memory_allocated() / 2**20:.1f} MiB")
