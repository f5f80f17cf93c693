"""`torch.Generator(device="lazytpu")`, and the random state of a checkpointed function."""

from importlib import import_module
from typing import Any

import torch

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


def register() -> None:
    """At import, since a generator is often made before the first tensor."""
    torch.Generator = Generator  # type: ignore[assignment, misc]


def patch() -> None:
    """Checkpointing finds the device in a function's positional arguments, and there may be none.

    It would then recompute with other dropout masks and without autocast, and say nothing.
    """
    if torch.cuda.is_available():
        return
    checkpoint: Any = import_module("torch.utils.checkpoint")
    checkpoint.DefaultDeviceType.set_device_type(DEVICE_TYPE)
    get_states = checkpoint.get_device_states

    def get_device_states(*args: Any) -> tuple[list[int], list[torch.Tensor]]:
        if checkpoint._infer_device_type(*args) != DEVICE_TYPE:
            return get_states(*args)
        return [0], [torch.get_device_module(DEVICE).get_rng_state()]

    checkpoint.get_device_states = get_device_states
