"""`torch.Generator(device="lazytpu")`, and the random state of a checkpointed function."""

from typing import Any

import torch

from lazytpu.patching import When, changes, patch
from lazytpu.patching.stand_ins import stand_in
from lazytpu.record import copying
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE, reported_device
from lazytpu.untraced import untraced

_HostGenerator: Any = torch._C.Generator


class DeviceGenerator(_HostGenerator):
    """A CPU generator but for its `device`. A random op draws its key from it."""

    device = reported_device

    def clone_state(self) -> "DeviceGenerator":
        return DeviceGenerator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        return DeviceGenerator, (), super().__reduce__()[2]


@untraced
def _new_generator(cls: type, device: Any = "cpu") -> Any:
    """Makes PyTorch's own generator, for every device but ours."""
    if isinstance(device, str | int | torch.device) and copying.is_ours(torch.device(device)):
        return DeviceGenerator()
    return _HostGenerator.__new__(_HostGenerator if cls is Generator else cls, device)


def _reduce(generator: Any) -> Any:
    """PyTorch's own `__reduce__` names whichever class `torch.Generator` is."""
    return _HostGenerator, *_HostGenerator.__reduce__(generator)[1:]


Generator = stand_in(_HostGenerator, _new_generator)
Generator.__reduce__ = _reduce


def _get_device_states(get_states: Any, *args: Any) -> tuple[list[int], list[torch.Tensor]]:
    if torch.utils.checkpoint._infer_device_type(*args) != DEVICE_TYPE:
        return get_states(*args)
    return [0], [torch.get_device_module(DEVICE).get_rng_state()]


# At import, since a generator is often made before the first tensor.
patch(
    When.IMPORT,
    "`torch.Generator` is a stand-in class, and is pickled as PyTorch's own",
    changes.replace("torch:Generator", Generator),
    changes.put("copyreg:dispatch_table", _HostGenerator, _reduce),
    why="PyTorch cannot make a generator for a device written in Python",
    test="device/api/test_torch_module.py::test_generator_has_its_own_stream",
)
patch(
    When.FIRST_USE,
    "`torch.utils.checkpoint`: its default device and `get_device_states`, where there is no CUDA",
    changes.replace("torch.utils.checkpoint:DefaultDeviceType._default_device_type", DEVICE_TYPE),
    changes.wrap("torch.utils.checkpoint:get_device_states", _get_device_states),
    why="It finds the device in a function's positional arguments. With no tensor there, it "
    "would recompute with other dropout masks and without autocast",
    test="device/api/test_torch_module.py::test_checkpoint_recomputes_the_same_dropout",
    only_if=lambda: not torch.cuda.is_available(),
)
