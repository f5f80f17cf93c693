"""`torch.lazytpu.amp`: PyTorch's mixed precision, with this device filled in."""

import functools
from typing import Any

import torch

from lazytpu.record.tensor import DEVICE_TYPE

custom_fwd = functools.partial(torch.amp.custom_fwd, device_type=DEVICE_TYPE)
custom_bwd = functools.partial(torch.amp.custom_bwd, device_type=DEVICE_TYPE)


class autocast(torch.amp.autocast):
    def __init__(
        self,
        enabled: bool = True,
        dtype: torch.dtype = torch.bfloat16,
        cache_enabled: bool | None = None,
    ) -> None:
        super().__init__(DEVICE_TYPE, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(DEVICE_TYPE, *args, **kwargs)
