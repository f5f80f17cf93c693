"""Registers the device with PyTorch."""

from typing import Any

import torch

from lazytpu.device.api import torch_module
from lazytpu.device.training import backward
from lazytpu.lowering.registry import import_all
from lazytpu.patching import When, changes, import_hook, patch, table
from lazytpu.record.tensor import DEVICE_TYPE

import_all("lazytpu.device")  # each module declares its patches


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return torch_module.is_available()

    def has_primary_context(self, device_index: int) -> bool:
        return True

    def is_built(self) -> bool:
        return True


#: The hooks and the device guard. C++ holds only pointers to them.
_registered: list[Any] = []
_finder = import_hook.Finder()


def _set_up(set_up_backend: Any) -> None:
    _registered.extend([_Hooks(), backward.DeviceGuard()])
    set_up_backend(DEVICE_TYPE, torch_module, *_registered)


_DEVICE = patch(
    When.IMPORT,
    "The PrivateUse1 device is named `lazytpu`",
    changes.call(
        "torch.utils.backend_registration:_setup_privateuseone_for_python_backend", _set_up
    ),
    why="It is PyTorch's one slot for an outside device, so no other such package can share "
    "the process",
    test="record/test_tensor.py::test_every_way_onto_the_device_gives_the_subclass",
)
patch(
    When.IMPORT,
    "An import hook",
    changes.call(
        "sys:meta_path",
        lambda finders: finders.insert(0, _finder),
        lambda finders: finders.remove(_finder),
    ),
    why="A module is then patched when it is imported, and lazytpu need not import it",
    test="patching/test_table.py::test_a_patch_can_wait_for_its_module",
)


def register() -> None:
    backward.ENGINE_START.apply()
    _DEVICE.apply()
    table.apply(When.IMPORT)
