"""Registers the device with PyTorch."""

from typing import Any

import torch
from torch.utils import backend_registration

from lazytpu.device import (
    accelerator,
    adam,
    attention,
    autocast,
    backward,
    compiling,
    ctc,
    foreign_autocast,
    fx_tracing,
    kernels,
    libraries,
    linear,
    moving,
    optimizers,
    randomness,
    refusals,
    saving,
    sparse_gradients,
    storages,
    subclasses,
    torch_module,
    torchscript,
    transformer_encoder,
)
from lazytpu.record.tensor import DEVICE_TYPE, on_first_use


class _Hooks(torch._C._acc.PrivateUse1Hooks):
    def is_available(self) -> bool:
        return torch_module.is_available()

    def has_primary_context(self, device_index: int) -> bool:
        return True

    def is_built(self) -> bool:
        return True


#: C++ holds these by pointer only.
_registered: list[Any] = []


def register() -> None:
    backward.start_engine_without_threads()
    _registered.extend([_Hooks(), backward.DeviceGuard()])
    backend_registration._setup_privateuseone_for_python_backend(
        DEVICE_TYPE, torch_module, *_registered
    )
    backward.register()
    kernels.register()
    attention.register()
    linear.register()
    ctc.register()
    refusals.register()
    sparse_gradients.register()
    libraries.register()
    foreign_autocast.register()
    torchscript.register()
    parts = (accelerator, autocast, moving, randomness, saving, storages, subclasses)
    for part in parts:
        part.register()
    # Patches wait for the first device tensor, so that the import alone changes nothing.
    on_first_use.append(torch_module.init)
    patched = (*parts, adam, backward, compiling, fx_tracing, optimizers, transformer_encoder)
    on_first_use.extend(part.patch for part in patched)
