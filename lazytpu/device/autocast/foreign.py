"""Warns of an autocast that is left over from another accelerator, and does nothing here."""

from typing import Any

import torch

from lazytpu.device.api import torch_module
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUWarning
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.untraced import untraced

_warned: set[str] = set()


def _remember_request(init: Any, self: Any, *args: Any, **kwargs: Any) -> None:
    init(self, *args, **kwargs)
    enabled = args[2] if len(args) > 2 else kwargs.get("enabled", True)
    # `self._enabled` does not tell, since PyTorch clears it where there is no CUDA.
    if enabled and self.device not in ("cpu", DEVICE_TYPE):
        self._is_foreign = True


@untraced  # Dynamo would compile it again for each `autocast` object
def _warn_and_enter(enter: Any, self: Any) -> Any:
    is_new = getattr(self, "_is_foreign", False) and self.device not in _warned
    if is_new and torch_module.is_available() and not torch.is_autocast_enabled(DEVICE_TYPE):
        _warned.add(self.device)
        journal.warn(
            f'torch.autocast("{self.device}") does not apply to {DEVICE_TYPE} tensors, so their '
            f'float32 ops stay in float32. Use torch.autocast("{DEVICE_TYPE}").',
            LazyTPUWarning,
        )
    return enter(self)


# At import, because a decorator is made before the device is first used.
patch(
    When.IMPORT,
    changes.wrap("torch:autocast.__init__", _remember_request),
    changes.wrap("torch:autocast.__enter__", _warn_and_enter),
    why="They warn of one that is left over from another accelerator. Without CUDA, PyTorch "
    "forgets that it was asked for",
    test="device/autocast/test_autocast.py::test_autocast_for_another_accelerator_warns_once",
)
