"""The two ops behind `torch.amp.GradScaler`."""

from collections.abc import Sequence

import torch

from lazytpu.frontend.plans import handler
from lazytpu.lowering.registry import aten


@handler(aten._amp_foreach_non_finite_check_and_unscale_.default)
def unscale(
    grads: Sequence[torch.Tensor], found_inf: torch.Tensor, inverse_scale: torch.Tensor
) -> None:
    for grad in grads:
        found_inf.masked_fill_(~grad.isfinite().all(), 1.0)
        wide = torch.promote_types(grad.dtype, torch.float32)
        grad.copy_(grad.to(wide) * inverse_scale.reshape(()))


@handler(aten._amp_update_scale_.default)
def update_scale(
    scale: torch.Tensor,
    good_steps: torch.Tensor,
    found_inf: torch.Tensor,
    growth: float,
    backoff: float,
    interval: int,
) -> torch.Tensor:
    overflowed = found_inf.reshape(()) != 0
    count = good_steps.reshape(()) + 1
    is_due, grown = count == interval, scale * growth
    kept = torch.where(is_due & grown.isfinite(), grown, scale)
    good_steps.copy_(count.masked_fill(overflowed | is_due, 0))
    return scale.copy_(torch.where(overflowed, scale * backoff, kept))
