"""Factories whose kernels PyTorch does not write in terms of other ops."""

from typing import Any

import torch

from lazytpu.lowering.registry import aten, decomposition


@decomposition(aten.kaiser_window)
def kaiser_window(
    length: int, periodic: bool = True, beta: float = 12.0, **options: Any
) -> torch.Tensor:
    dtype, device = options.get("dtype") or torch.get_default_dtype(), options["device"]
    if length <= 1:
        return torch.ones(length, dtype=dtype, device=device)
    wide = torch.promote_types(dtype, torch.float32)
    middle = (length - (not periodic)) / 2
    distance = (torch.arange(length, dtype=wide, device=device) - middle) / middle
    peak = torch.full((), beta, dtype=wide, device=device)
    return (peak * (1 - distance * distance).abs().sqrt()).i0() / peak.i0()


@decomposition(aten.range)
def inclusive_range(start: float, end: float, step: float = 1, **options: Any) -> torch.Tensor:
    dtype, device = options.get("dtype") or torch.get_default_dtype(), options["device"]
    if not dtype.is_floating_point:
        start, end, step = int(start), int(end), int(step)
    wide = torch.promote_types(dtype, torch.float32 if dtype.is_floating_point else torch.int64)
    return torch.arange(int((end - start) / step + 1), dtype=wide, device=device) * step + start
