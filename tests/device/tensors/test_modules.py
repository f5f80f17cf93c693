"""Moving modules to the device and back."""

import copy
import pickle

import pytest
import torch
from torch import nn

from lazytpu import LazyTPUTensor
from tests.support import DEVICE, assert_same


def test_round_trip_keeps_identity_ties_hooks_and_grads():
    model, calls = nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 2), nn.BatchNorm1d(2)), []
    weight = model[1].weight = model[0].weight
    weight.note = "kept"
    weight.register_hook(lambda grad: calls.append("grad"))
    weight.register_post_accumulate_grad_hook(lambda _: calls.append("accumulated"))
    x, grads = torch.randn(3, 2), []
    for device in ("cpu", DEVICE, "cpu"):
        model.to(device)
        assert model[0].weight is model[1].weight is weight and weight.note == "kept"
        assert all(t.device.type == device for t in model.state_dict().values())
        model[:2](x.to(device)).sum().backward()
        grads.append(weight.grad.to("cpu", copy=True))
    assert type(weight) is nn.Parameter and vars(weight) == {"note": "kept"}
    assert calls == ["grad", "accumulated"] * 3
    assert_same(grads[1:], [grads[0] * 2, grads[0] * 3])


@pytest.mark.parametrize("flag", ["swap", "overwrite"])
def test_conversion_flags(flag):
    switch = getattr(torch.__future__, f"set_{flag}_module_params_on_conversion")
    host = nn.Linear(2, 2)
    switch(True)
    try:
        model = copy.deepcopy(host).to(DEVICE)
        model.load_state_dict(host.state_dict())
    finally:
        switch(False)
    assert isinstance(model.weight, LazyTPUTensor) and isinstance(model.weight, nn.Parameter)
    assert_same(model.state_dict(), host.state_dict())


def test_from_meta_and_back():
    host, model = nn.Linear(2, 2), nn.Linear(2, 2, device="meta")
    with pytest.raises(NotImplementedError, match="meta tensor"):
        model.to(DEVICE)
    model.to_empty(device=DEVICE).load_state_dict(host.state_dict())
    assert_same(model(torch.ones(2, device=DEVICE)), host(torch.ones(2)))
    assert model.double().weight.dtype == torch.float64
    assert model.to("meta").weight.is_meta


@pytest.mark.parametrize("made_there", [False, True])
def test_lazy_modules(made_there):
    device = DEVICE if made_there else "cpu"
    model = nn.Sequential(nn.LazyLinear(3, device=device), nn.LazyBatchNorm1d(device=device))
    model = copy.deepcopy(model.to(DEVICE))
    assert model[0].has_uninitialized_params()
    x = torch.randn(4, 5)
    out = model(x.to(DEVICE))
    out.sum().backward()
    assert type(model[0]) is nn.Linear and model[0].weight.grad.shape == (3, 5)
    assert {type(t) for t in (*model.parameters(), *model.buffers())} == {LazyTPUTensor}
    assert_same(out, model.cpu()(x))


def test_default_device():
    torch.set_default_device(DEVICE)
    try:
        model, x = nn.Linear(2, 2), torch.tensor([[1.0, 2.0]])
        out = copy.deepcopy(model)(pickle.loads(pickle.dumps(x)))
        order = list(torch.utils.data.RandomSampler(range(4)))
        assert torch.get_default_device().type == DEVICE
        assert isinstance(out, LazyTPUTensor) and out.tolist() == model(x).tolist()
    finally:
        torch.set_default_device(None)
    assert sorted(order) == [0, 1, 2, 3]
    assert_same(out, model.cpu()(x.cpu()))
