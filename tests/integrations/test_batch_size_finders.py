"""The libraries that look for a batch that fits recognize the error, and can go on after it."""

import copy
import inspect

import lightning
import pytest
import torch
from accelerate.utils import find_executable_batch_size
from lightning.pytorch.tuner import Tuner
from torch.utils.data import DataLoader

import lazytpu
import lazytpu.integrations.lightning
from tests.integrations.test_lightning import trainer
from tests.support import DEVICE, Hungry, assert_same, leave_room

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*")


def test_accelerate(monkeypatch):
    def train(rows, model, optimizer):
        model(Hungry.batch(rows).to(model.linear.weight.device)).backward()
        optimizer.step()
        optimizer.zero_grad()
        lazytpu.mark_step()
        return rows

    models = (host := Hungry()), copy.deepcopy(host).to(DEVICE)
    theirs, ours = ((x, torch.optim.Adam(x.parameters(), eps=1e-3)) for x in models)
    leave_room(monkeypatch, 2**23)
    smaller = iter([2048, 8]).__next__
    if "reduce_batch_size_fn" not in inspect.signature(find_executable_batch_size).parameters:
        pytest.skip("this release of accelerate can only halve the batch")
    assert find_executable_batch_size(train, 4096, smaller)(*ours) == train(8, *theirs)
    assert_same(*(x.state_dict() for x in models), atol=1e-5, rtol=1e-4)
    assert_same(ours[1].state_dict(), theirs[1].state_dict(), atol=1e-5, rtol=1e-4)


class Module(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net, self.batch_size = Hungry(), 512

    def training_step(self, batch):
        self.log("loss", loss := self.net(batch), on_epoch=True, batch_size=len(batch))
        return loss

    def train_dataloader(self):
        return DataLoader(Hungry.batch(2048), self.batch_size)

    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())


def test_lightning(monkeypatch, tmp_path):
    module, fitter = Module(), trainer(default_root_dir=tmp_path, max_epochs=1, max_steps=2)
    before = copy.deepcopy(module.state_dict())
    leave_room(monkeypatch, 2**21)
    failures = torch.lazytpu.memory_stats()["num_ooms"]
    assert Tuner(fitter).scale_batch_size(module, steps_per_trial=1, init_val=512) == 512
    assert torch.lazytpu.memory_stats()["num_ooms"] == failures + 1
    assert_same(module.state_dict(), before)
    fitter.fit(module)
    assert module.net.norm.num_batches_tracked == 2 and fitter.callback_metrics["loss"].isfinite()
