import pickle
import signal
from importlib import import_module
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import lazytpu
import lazytpu.integrations.lightning
from lazytpu import LazyTPUTensor
from lazytpu.execute import preemption
from tests.forked import output_of
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*")

QUIET = dict(
    logger=False, enable_checkpointing=False, enable_progress_bar=False, enable_model_summary=False
)
#: The dtypes of weights and outputs, and how close the losses must be.
PRECISIONS = {
    "32-true": (torch.float32, torch.float32, 1e-5),
    "bf16-mixed": (torch.float32, torch.bfloat16, 2e-2),
    "bf16-true": (torch.bfloat16, torch.bfloat16, 5e-2),
}


def batches(rows=32):
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(rows, 6, generator=generator)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size=8)


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 3))


def classifier(package="lightning.pytorch"):
    class Classifier(import_module(package).LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses, self.kinds, self.counts = network(), [], set(), []

        def loss(self, batch, name):
            out, weight = self.net(batch[0]), self.net[0].weight
            self.kinds.add((type(weight), weight.dtype, type(out), out.dtype))
            loss = F.cross_entropy(out, batch[1])
            self.log(name, loss, on_epoch=True)
            return loss

        def training_step(self, batch):
            self.counts.append(lazytpu.metrics())
            loss = self.loss(batch, "train")
            self.losses.append(loss.detach().float())
            return loss

        def validation_step(self, batch):
            self.loss(batch, "val")

        def test_step(self, batch):
            self.loss(batch, "test")

        def predict_step(self, batch):
            return self.net(batch[0])

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    return Classifier()


def trainer(package="lightning.pytorch", **options):
    defaults = dict(accelerator=DEVICE, devices=1, max_epochs=3)
    return import_module(package).Trainer(**(QUIET | defaults | options))


@pytest.mark.parametrize(
    "package, precision, options",
    [
        ("lightning.pytorch", "bf16-true", {}),
        ("pytorch_lightning", "bf16-mixed", {}),
        ("lightning.pytorch", "32-true", dict(accumulate_grad_batches=2, gradient_clip_val=0.1)),
    ],
)
def test_trainer_matches_cpu(package, precision, options):
    def run(accelerator):
        model = classifier(package)
        runner = trainer(package, accelerator=accelerator, precision=precision, **options)
        runner.fit(model, batches(), batches())
        scores = [
            stage(model, batches(), verbose=False) for stage in (runner.validate, runner.test)
        ]
        return model, [model.losses, scores, runner.predict(model, batches())]

    weights, outputs, tolerance = PRECISIONS[precision]
    model, results = run(DEVICE)
    assert model.kinds == {(LazyTPUTensor, weights, LazyTPUTensor, outputs)}
    assert_same(results, run("cpu")[1], rtol=tolerance, atol=tolerance)
    assert lazytpu.metrics().fallbacks == {}
    start, end = model.counts[8], model.counts[11]  # the last epoch
    assert end.compiles == model.counts[6].compiles
    assert (end.executions - start.executions, end.host_reads - start.host_reads) == (3, 0)


def test_float16_is_scaled():
    model, runner = classifier(), trainer(precision="16-mixed", max_epochs=1)
    runner.fit(model, batches())
    assert {kind[3] for kind in model.kinds} == {torch.float16}
    assert runner.precision_plugin.scaler.is_enabled() and lazytpu.metrics().fallbacks == {}


def test_logs_resumes_and_opens_without_lazytpu(tmp_path):
    whole, first, second, file = classifier(), classifier(), classifier(), tmp_path / "a.ckpt"
    trainer().fit(whole, batches())
    logger = import_module("lightning.pytorch.loggers").CSVLogger(tmp_path, name="", version="")
    runner = trainer(max_epochs=1, logger=logger, log_every_n_steps=1, enable_progress_bar=True)
    saver = import_module("lightning.pytorch.callbacks").LambdaCallback(
        on_train_end=lambda *_: runner.save_checkpoint(file)
    )
    runner.callbacks.append(saver)
    runner.fit(first, batches())
    trainer().fit(second, batches(), ckpt_path=file)
    assert_same(first.losses + second.losses, whole.losses, rtol=0, atol=0)
    assert str(first.losses[2].item()) in (tmp_path / "metrics.csv").read_text()
    code = """
        import sys, torch
        weight = torch.load(sys.argv[1], weights_only=True)["state_dict"]["net.0.weight"]
        print(weight[0, 0].item(), "lazytpu" in sys.modules)
    """
    assert output_of(code, file).split() == [str(first.net[0].weight[0, 0].item()), "False"]


@pytest.mark.parametrize(
    "package, precision, wraps_loader",
    [("lightning.fabric", "bf16-mixed", True), ("lightning_fabric", "32-true", False)],
)
def test_fabric_matches_cpu(package, precision, wraps_loader, tmp_path):
    def run(accelerator):
        fabric = import_module(package).Fabric(
            accelerator=accelerator, devices=1, precision=precision
        )
        net, kinds, losses, counts = network(), set(), [], []
        net[0].register_forward_hook(lambda _, __, out: kinds.add((type(out), out.dtype)))
        model, optimizer = fabric.setup(net, torch.optim.SGD(net.parameters(), lr=0.1))
        loader = batches(64)
        loader = fabric.setup_dataloaders(loader) if wraps_loader else map(fabric.to_device, loader)
        for x, y in loader:
            counts.append(lazytpu.metrics())
            losses.append(F.cross_entropy(model(x), y))
            fabric.backward(losses[-1])
            fabric.clip_gradients(model, optimizer, max_norm=0.5, error_if_nonfinite=False)
            optimizer.step()
            optimizer.zero_grad()
        fabric.save(tmp_path / "f.pt", {"model": model})
        fabric.load(tmp_path / "f.pt", {"model": model})
        return kinds, counts, [losses, dict(net.state_dict())]

    _, outputs, tolerance = PRECISIONS[precision]
    kinds, counts, results = run(DEVICE)
    assert kinds == {(LazyTPUTensor, outputs)} and lazytpu.metrics().fallbacks == {}
    assert_same(results, run("cpu")[2], rtol=tolerance, atol=tolerance)
    start, end = counts[3], counts[7]
    assert (end.compiles, end.host_reads) == (start.compiles, start.host_reads)
    assert end.executions - start.executions == 4


def test_settings_that_would_leave_the_device_are_refused():
    plugins = import_module("lightning.pytorch.plugins")
    for options, message in [
        (dict(strategy="single_device"), "leave `strategy` out"),
        (dict(strategy=DEVICE, num_nodes=2), "one host"),
        (dict(devices=[1]), "number of chips"),
        (dict(plugins=plugins.MixedPrecision("bf16-mixed", "cuda")), "needs device="),
    ]:
        with pytest.raises(ValueError, match=message):
            trainer(**options)


def test_it_is_the_default_and_can_be_pickled():
    runner = pickle.loads(pickle.dumps(trainer(accelerator="auto")))
    assert runner.strategy.root_device.type == DEVICE


def test_libtpus_profiling_signal_is_harmless_after_a_run():
    trainer(max_epochs=1).fit(classifier(), batches())
    assert signal.getsignal(signal.SIGPROF) == signal.SIG_IGN


def test_fabrics_loader_ends_each_step():
    fabric = import_module("lightning.fabric").Fabric(accelerator=DEVICE, devices=1)
    sums = [x.sum() for x, _ in fabric.setup_dataloaders(batches())]
    assert lazytpu.metrics().executions == len(sums)


def test_its_other_strategy_replays_the_step():
    import lightning

    class Classifier(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.losses = nn.Sequential(nn.Dropout(0.2), network()), []

        def training_step(self, batch, batch_idx):
            loss = F.cross_entropy(self.net(batch[0]), batch[1])
            self.log("loss", loss, on_epoch=True)
            self.losses.append(loss.detach())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.02)
            schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    def run(strategy):
        model, options = Classifier(), dict(accumulate_grad_batches=2, gradient_clip_val=0.5)
        trainer = lightning.Trainer(strategy=strategy, devices=1, max_epochs=2, **options, **QUIET)
        trainer.fit(model, batches(160))
        return model.losses, model.state_dict(), trainer.callback_metrics

    assert_same(run("lazytpu_jit"), run("lazytpu"))
    assert lazytpu.metrics().replays >= 28, lazytpu.explain()


def test_ranks_stop_at_sigterm_with_no_broadcast(monkeypatch):
    """The other rank is a fake, which always comes to the meeting."""
    fitter, model, loaded = trainer(), classifier(), iter([*batches()])
    peers = mock.Mock(**{"have_told.return_value": False, "rendezvous.failure": None})
    monkeypatch.setattr(preemption, "peers", peers)
    monkeypatch.setattr(type(fitter), "world_size", 2)
    monkeypatch.setattr(torch.distributed, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.distributed, "broadcast", broadcast := mock.Mock())
    model.on_after_backward = lambda: (
        fitter.global_step == 1 and signal.raise_signal(signal.SIGTERM)
    )
    with pytest.raises(SystemExit):
        fitter.fit(model, loaded)
    last = 2 if hasattr(fitter.fit_loop.epoch_loop, "_broadcast_sigterm_tensor") else 3
    assert (fitter.global_step, broadcast.call_count) == (last, 0)
    assert peers.tell.call_count == peers.meet.call_count == 1
