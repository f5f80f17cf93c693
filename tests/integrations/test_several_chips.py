from importlib import import_module

import lightning
import numpy as np
import pytest
import torch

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


def test_trainer_shards_parameters():
    model, on_cpu, specs = classifier(), classifier(), []
    model.net.register_forward_pre_hook(lambda net, _: specs.append(spec_of(net[0].weight)))
    trainer(devices=4, strategy="fsdp").fit(model, batches(16))
    trainer(accelerator="cpu").fit(on_cpu, batches(16))
    assert set(specs) == {("data", None)}
    assert_same([model.losses, model.state_dict()], [on_cpu.losses, on_cpu.state_dict()])


def test_accelerate_splits_batches():
    import_module("lazytpu.integrations.accelerate")
    accelerate = import_module("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model, loader = accelerate.Accelerator().prepare(network(), batches(11))
    outputs = [(spec_of(x), model(x)) for x, _ in loader]
    assert [spec for spec, _ in outputs] == [("data", None), (None, None)]
    assert_same(torch.cat([out for _, out in outputs]), network()(batches(11).dataset.tensors[0]))


@pytest.mark.parametrize(
    ("axes", "rows"), [({"data": 2, "model": 2}, "data"), ({"model": 2}, None)]
)
def test_batches_join_the_mesh_of_the_users_weights(axes, rows):
    import_module("lazytpu.integrations.accelerate")
    accelerate = import_module("accelerate")
    accelerate.state.AcceleratorState._reset_state(reset_partial_state=True)
    model, loader = accelerate.Accelerator().prepare(network(), batches(8))
    lazytpu.shard(model[0].weight, lazytpu.Mesh(axes), ("model", None))
    [(x, _)] = loader
    assert spec_of(x) == (rows, None)
    assert_same(model(x), network()(x.cpu()))


def test_keras_splits_batches():
    import_module("lazytpu.integrations.keras")
    keras, specs = import_module("keras"), []

    class Noting(keras.layers.Layer):
        def call(self, x):
            specs.append(spec_of(x))
            return x

    def losses():
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input([2]), Noting(), keras.layers.Dense(2)])
        model.compile("sgd", "mse")
        x = np.arange(32, dtype="float32").reshape(16, 2) / 32
        return model.fit(x, x, batch_size=8, epochs=2, shuffle=False, verbose=0).history["loss"]

    found = losses()
    assert specs[-4:] == [("data", None)] * 4
    with keras.device("cpu"):
        assert found == pytest.approx(losses(), abs=1e-5)
