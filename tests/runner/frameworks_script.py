"""Trains on two hosts with `Trainer`, and then with each of Lightning's strategies.

It takes a GPU on each if there is one. One script does it all, because the imports are slow.
"""

import runpy
from pathlib import Path

import lightning
import torch
from torch import nn
from torch.utils.data import DataLoader

runpy.run_path(str(Path(__file__).parents[2] / "examples/cuda/finetune.py"))

has_gpu = torch.cuda.is_available()
place = {"accelerator": "gpu" if has_gpu else "cpu", "devices": 1, "num_nodes": 2}
rows = torch.randn(32, 4, generator=torch.Generator().manual_seed(0))


class Regressor(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 4))

    def forward(self, x):
        return (self.net(x) - x).square().mean()

    def training_step(self, x):
        self.log("loss", loss := self(x), sync_dist=True)
        return loss

    def on_train_batch_end(self, *_):
        self.print(f"loss {self.trainer.callback_metrics['loss']:.5f}")

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=0.05)


for strategy in ("auto", "fsdp" if has_gpu else "ddp", "fabric"):
    if strategy == "fabric":
        fabric = lightning.Fabric(**place)
        fabric.launch()
        model = Regressor()
        model, optimizer = fabric.setup(model, model.configure_optimizers())
        for x in fabric.setup_dataloaders(DataLoader(rows, batch_size=4)):
            fabric.backward(loss := model(x))
            optimizer.step()
            optimizer.zero_grad()
            fabric.print(f"loss {fabric.all_reduce(loss.detach()):.5f}")
    else:
        quiet = dict.fromkeys(["logger", "enable_checkpointing", "enable_progress_bar"], False)
        trainer = lightning.Trainer(**place, **quiet, strategy=strategy, max_epochs=1)
        trainer.fit(Regressor(), DataLoader(rows, batch_size=4))
