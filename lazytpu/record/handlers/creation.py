"""Factories that are recorded as another op."""

from typing import Any

import torch

from lazytpu.lowering import private_ops
from lazytpu.lowering.registry import aten
from lazytpu.record.dispatch import call
from lazytpu.record.routes import handler
from lazytpu.record.tensor import DEVICE


@handler(aten.arange)
def arange(*bounds: Any, dtype: torch.dtype | None = None, **_: Any) -> torch.Tensor:
    start, end, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    like = torch.arange(start, end, step, dtype=dtype, device="meta")
    return call(private_ops.ramp, like.numel(), start, step, dtype=like.dtype, device=DEVICE)


@handler(aten.full.default)
def full(size: list[int], fill: Any, *, dtype: torch.dtype | None = None, **options: Any) -> Any:
    """A bool would be part of the signature, and a flag that flips would then cost a compile."""
    if type(fill) is not bool:
        return NotImplemented
    return call(aten.full.default, size, int(fill), dtype=dtype or torch.bool, **options)


@handler(aten._efficientzerotensor)
def zero_tensor(size: list[int], **options: Any) -> torch.Tensor:
    return call(aten.zeros.default, size, **options)
