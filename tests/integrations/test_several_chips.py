import lightning
import pytest

import lazytpu
from lazytpu.parallel import spec_of
from tests.integrations.test_lightning import batches, classifier, network, trainer
from tests.support import DEVICE, assert_same

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:.*lightning.*")


def test_trainer_splits_batches():
    model, on_cpu, specs = classifier(), classifier(), []
    model.net.register_forward_pre_hook(lambda _, args: specs.append(spec_of(args[0])))
    # The last batch has three rows, which four chips cannot share.
    trainer(devices=4).fit(model, batches(19))
    trainer(accelerator="cpu").fit(on_cpu, batches(19))
    assert specs[:3] == [("data", None), ("data", None), (None, None)]
    assert_same([model.losses, model.state_dict()], [on_cpu.losses, on_cpu.state_dict()])
    assert model.counts[6].compiles == model.counts[8].compiles and not model._forward_pre_hooks
    assert lazytpu.metrics().fallbacks == {}
    with pytest.raises(ValueError, match="needs 64 devices"):
        trainer(devices=64)


def test_fabric_splits_batches():
    fabric = lightning.Fabric(accelerator=DEVICE, devices=4)
    x, _ = next(iter(fabric.setup_dataloaders(batches())))
    assert_same(fabric.setup(network())(x), network()(x.cpu()))
    assert spec_of(x) == ("data", None) and lazytpu.metrics().fallbacks == {}


def test_loader_splits_batches():
    mesh = lazytpu.Mesh({"data": 4})
    moved = list(lazytpu.DeviceLoader(batches(19), mesh=mesh))
    assert [spec_of(y) for _, y in moved] == [("data",), ("data",), (None,)]
    assert_same(moved, list(batches(19)))
    with pytest.raises(ValueError, match="does not divide"):
        list(lazytpu.DeviceLoader(batches(3), mesh=mesh))
