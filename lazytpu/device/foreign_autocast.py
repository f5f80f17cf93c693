"""Warns of an autocast that is left over from another accelerator, and does nothing here."""

import functools
from typing import Any

import torch

from lazytpu.device import torch_module
from lazytpu.diagnostics import journal
from lazytpu.errors import LazyTPUWarning
from lazytpu.record.tensor import DEVICE_TYPE

_warned: set[str] = set()


def register() -> None:
    """At import, because a decorator is made before the device is first used."""
    autocast: Any = torch.autocast
    init, enter = autocast.__init__, autocast.__enter__

    @functools.wraps(init)
    def remember_request(
        self: Any, device_type: str, dtype: Any = None, enabled: bool = True, *args: Any, **kw: Any
    ) -> None:
        init(self, device_type, dtype, enabled, *args, **kw)
        # Not by `_enabled`, which PyTorch clears where there is no CUDA.
        self._is_foreign = enabled and device_type not in ("cpu", DEVICE_TYPE)

    @functools.wraps(enter)
    def warn_and_enter(self: Any) -> Any:
        if getattr(self, "_is_foreign", False) and self.device not in _warned:
            _warn_if_in_use(self.device)
        return enter(self)

    autocast.__init__, autocast.__enter__ = remember_request, warn_and_enter


def _warn_if_in_use(device_type: str) -> None:
    if torch_module.is_available() and not torch.is_autocast_enabled(DEVICE_TYPE):
        _warned.add(device_type)
        journal.warn(
            f'torch.autocast("{device_type}") does not apply to {DEVICE_TYPE} tensors, so their '
            f'float32 ops stay in float32. Use torch.autocast("{DEVICE_TYPE}").',
            LazyTPUWarning,
        )
