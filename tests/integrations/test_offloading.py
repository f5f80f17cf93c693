"""accelerate's ways of keeping a model's weights off the device."""

import accelerate
import pytest
import safetensors.torch
import torch
from accelerate.utils import set_module_tensor_to_device
from torch import nn

import lazytpu
from tests.support import DEVICE, assert_same

PLACES = {"0": DEVICE, "1": "cpu", "2": "disk", "3": DEVICE}


def build():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3), nn.Linear(3, 3))
    model[1].running_mean.fill_(0.5)
    model[3].weight = model[0].weight
    return model.eval()


def empty(**options):
    with accelerate.init_empty_weights(**options), torch.device(DEVICE):
        model = build()
    assert all(p.is_meta and type(p) is nn.Parameter for p in model.parameters())
    return model


def state(device="cpu"):
    return {name: x.to(device, copy=True) for name, x in build().state_dict().items()}


def from_safetensors(folder):
    safetensors.torch.save_file(state(), path := str(folder / "m.safetensors"), {"format": "pt"})
    return accelerate.load_checkpoint_and_dispatch(
        empty(), path, PLACES, offload_folder=folder / "off", offload_buffers=True
    )


def from_torch_file(folder):
    torch.save(state(DEVICE), path := str(folder / "m.pt"))
    return accelerate.load_checkpoint_and_dispatch(empty(), path, {"": DEVICE})


def dispatched(folder):
    # accelerate knows a tied weight by its address on the CPU, even once that memory is freed. A
    # weight that it reads from disk could get the address, and would be taken for the tied one.
    model = build()
    model.held = model[0].weight.data
    return accelerate.dispatch_model(model, PLACES, offload_dir=folder)


def assigned(_):
    model = empty(include_buffers=False)
    model.load_state_dict(state(DEVICE), assign=True)
    return model


def filled(_):
    model = build().to(DEVICE).to("meta").to_empty(device=DEVICE)
    model.load_state_dict(state())
    return model


def set_one_by_one(_):
    model = build().to(DEVICE)
    for name, value in state().items():
        for place in ("cpu", DEVICE, "meta"):
            set_module_tensor_to_device(model, name, place)
        set_module_tensor_to_device(model, name, DEVICE, value * 0)
        set_module_tensor_to_device(model, name, DEVICE, value)
    return model


WAYS = {
    "cpu_offload": lambda _: accelerate.cpu_offload(build(), torch.device(DEVICE)),
    "cpu_offload from the device": lambda _: accelerate.cpu_offload(
        build().to(DEVICE), offload_buffers=True
    ),
    "cpu_offload_with_hook": lambda _: accelerate.cpu_offload_with_hook(build(), DEVICE)[0],
    "disk_offload": lambda folder: accelerate.disk_offload(build().to(DEVICE), folder, DEVICE),
    "dispatch_model": dispatched,
    **{
        f.__name__: f for f in (from_safetensors, from_torch_file, assigned, filled, set_one_by_one)
    },
}


@pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)
def test_it_gives_the_plain_models_result(way, tmp_path):
    model = way(tmp_path)
    assert all(isinstance(p, nn.Parameter) for p in model.parameters())
    with torch.no_grad():
        for x in torch.arange(12.0).view(2, 2, 3):
            result = model(x.to(DEVICE))
            assert result.device.type == DEVICE
            assert_same(result, build()(x))
    assert lazytpu.metrics().fallbacks == {}
