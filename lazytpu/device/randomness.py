"""`torch.Generator(device="lazytpu")`, and the random state of a checkpointed function."""

from typing import Any

import torch

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record import copying
from lazytpu.record.tensor import DEVICE, DEVICE_TYPE

_HostGenerator: Any = torch._C.Generator


class DeviceGenerator(_HostGenerator):
    """A CPU generator but for its `device`. A random op draws its key from it."""

    device = DEVICE

    def clone_state(self) -> "DeviceGenerator":
        return DeviceGenerator().set_state(self.get_state())

    def __reduce__(self) -> Any:
        return DeviceGenerator, (), super().__reduce__()[2]


class _StandsForGenerator(type(_HostGenerator)):  # type: ignore[misc]
    def __instancecheck__(cls, instance: Any) -> bool:
        return cls.__subclasscheck__(type(instance))

    def __subclasscheck__(cls, subclass: type) -> bool:
        return type.__subclasscheck__(_HostGenerator if cls is Generator else cls, subclass)


class Generator(_HostGenerator, metaclass=_StandsForGenerator):
    """Makes PyTorch's own generator, for every device but ours."""

    def __new__(cls, device: Any = "cpu") -> Any:
        if isinstance(device, str | torch.device) and copying.is_ours(torch.device(device)):
            return DeviceGenerator()
        if cls is Generator:
            return _HostGenerator(device)
        return _HostGenerator.__new__(cls, device)


def _get_device_states(get_states: Any, *args: Any) -> tuple[list[int], list[torch.Tensor]]:
    if torch.utils.checkpoint._infer_device_type(*args) != DEVICE_TYPE:
        return get_states(*args)
    return [0], [torch.get_device_module(DEVICE).get_rng_state()]


# At import, since a generator is often made before the first tensor.
patch(
    When.IMPORT,
    "`torch.Generator` is a subclass that returns PyTorch's own",
    changes.replace("torch:Generator", Generator),
    why="Python cannot supply a device's generator. `isinstance` is unchanged, but `type(g) "
    "is torch.Generator` is false",
    test="device/test_device_module.py::test_generator_has_its_own_stream",
)
patch(
    When.FIRST_USE,
    "`torch.utils.checkpoint`: its default device and `get_device_states`, where there is no CUDA",
    changes.replace("torch.utils.checkpoint:DefaultDeviceType._default_device_type", DEVICE_TYPE),
    changes.wrap("torch.utils.checkpoint:get_device_states", _get_device_states),
    why="It finds the device in a function's positional arguments. With no tensor there, it "
    "would recompute with other dropout masks and without autocast",
    test="device/test_device_module.py::test_checkpoint_recomputes_the_same_dropout",
    only_if=lambda: not torch.cuda.is_available(),
)
