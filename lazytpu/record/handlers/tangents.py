"""How forward-mode autograd gives a tangent its primal's layout, and so its device."""

from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.routes import handler


@handler(aten._has_same_storage_numel.default)
def has_same_storage_numel(x: torch.Tensor, other: torch.Tensor) -> bool:
    """After `copy_` across devices, False has the tangent copied across too."""
    first, second = (t.untyped_storage().nbytes() // t.itemsize for t in (x, other))
    return x.device == other.device and first == second


@handler(aten._new_zeros_with_same_feature_meta.default)
def new_zeros_like_primal(*args: Any, **kwargs: Any) -> torch.Tensor:
    """PyTorch's kernel reads only metadata, among it the size of the primal's whole storage."""
    kernel = torch._C.DispatchKey.CompositeExplicitAutograd
    return aten._new_zeros_with_same_feature_meta.default._op_dk(kernel, *args, **kwargs)
