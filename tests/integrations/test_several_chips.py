from tests.support import ROOT, output_of

CODE = """
    import sys
    sys.path.insert(0, sys.argv[1])
    import lightning, pytest, torch
    import lazytpu
    from lazytpu.parallel import spec_of
    from tests.integrations.test_lightning import batches, classifier, network, trainer
    from tests.support import assert_same

    # The last batch has three rows, which four chips cannot share.
    model, on_cpu, specs = classifier(), classifier(), []
    model.net.register_forward_pre_hook(lambda _, args: specs.append(spec_of(args[0])))
    trainer(devices=4).fit(model, batches(19))
    trainer(accelerator="cpu").fit(on_cpu, batches(19))
    assert specs[:3] == [("data", None), ("data", None), (None, None)]
    assert_same([model.losses, model.state_dict()], [on_cpu.losses, on_cpu.state_dict()])
    assert model.counts[6].compiles == model.counts[8].compiles and not model._forward_pre_hooks
    with pytest.raises(ValueError, match="needs 8 devices"):
        trainer(devices=8)

    fabric = lightning.Fabric(accelerator="lazytpu", devices=4)
    x, _ = next(iter(fabric.setup_dataloaders(batches())))
    assert_same(fabric.setup(network())(x), network()(x.cpu()))
    assert spec_of(x) == ("data", None)

    mesh = lazytpu.Mesh({"data": 4})
    moved = list(lazytpu.DeviceLoader(batches(19), mesh=mesh))
    assert [spec_of(y) for _, y in moved] == [("data",), ("data",), (None,)]
    assert_same(moved, list(batches(19)))
    with pytest.raises(ValueError, match="does not divide"):
        list(lazytpu.DeviceLoader(batches(3), mesh=mesh))
    print(lazytpu.metrics().fallbacks)
"""


def test_lightning_and_the_loader_split_batches():
    output = output_of(CODE, ROOT, JAX_NUM_CPU_DEVICES=4, LAZYTPU_PLATFORM="cpu")
    assert output.endswith("{}\n")
