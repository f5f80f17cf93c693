"""Ops that must tell the host something: a truth value, or the size of their result.

Each does its work on the device, and makes one host read.
"""

import torch

from lazytpu.frontend.dispatch import call
from lazytpu.frontend.plans import handler
from lazytpu.lowering.registry import aten


@handler(aten.equal.default)
def equal(a: torch.Tensor, b: torch.Tensor) -> bool:
    return a.shape == b.shape and bool((a == b).all())


@handler(aten.allclose.default)
def allclose(a: torch.Tensor, b: torch.Tensor, *tolerances: float) -> bool:
    return bool(aten.isclose.default(a, b, *tolerances).all())


@handler(aten.nonzero.default)
def nonzero(x: torch.Tensor) -> torch.Tensor:
    count = int(x.bool().sum()) if x.numel() else 0
    return call(aten.nonzero_static.default, x, size=count)


@handler(aten.masked_select.default)
def masked_select(x: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    if mask.dtype != torch.bool:
        raise RuntimeError("masked_select: expected BoolTensor for mask")
    x, mask = torch.broadcast_tensors(x, mask)
    return call(aten.take.default, x, nonzero(mask.reshape(-1)).view(-1))
