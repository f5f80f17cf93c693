"""Warns of an autocast that is left over from another accelerator, and does nothing here."""

from typing import Any

import torch

from lazytpu.device.api import torch_module
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUWarning
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE

_warned: set[str] = set()


def _remember_request(
    init: Any,
    self: Any,
    device_type: str,
    dtype: Any = None,
    enabled: bool = True,
    *args: Any,
    **kwargs: Any,
) -> None:
    init(self, device_type, dtype, enabled, *args, **kwargs)
    # Not by `_enabled`, which PyTorch clears where there is no CUDA.
    if enabled and device_type not in ("cpu", DEVICE_TYPE):
        self._is_foreign = True


def _warn_and_enter(enter: Any, self: Any) -> Any:
    if getattr(self, "_is_foreign", False) and self.device not in _warned:
        _warn_if_in_use(self.device)
    return enter(self)


def _warn_if_in_use(device_type: str) -> None:
    if torch_module.is_available() and not torch.is_autocast_enabled(DEVICE_TYPE):
        _warned.add(device_type)
        journal.warn(
            f'torch.autocast("{device_type}") does not apply to {DEVICE_TYPE} tensors, so their '
            f'float32 ops stay in float32. Use torch.autocast("{DEVICE_TYPE}").',
            LazyTPUWarning,
        )


# At import, because a decorator is made before the device is first used.
patch(
    When.IMPORT,
    changes.wrap("torch:autocast.__init__", _remember_request),
    changes.wrap("torch:autocast.__enter__", _warn_and_enter),
    why="They warn of one that is left over from another accelerator. Without CUDA, PyTorch "
    "forgets that it was asked for",
    test="device/autocast/test_autocast.py::test_autocast_for_another_accelerator_warns_once",
)
