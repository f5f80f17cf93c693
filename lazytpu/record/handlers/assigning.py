"""Which tensors can be assigned to each other's `.data`."""

import torch

from lazytpu.lowering.registry import aten
from lazytpu.record.routes import handler
from lazytpu.record.tensor import LazyTPUTensor


@handler(aten._has_compatible_shallow_copy_type)
def can_assign_data(*tensors: torch.Tensor) -> bool:
    """Makes `Module.to` assign `.data`, which keeps parameters' identity and so their ties."""
    return all(
        isinstance(tensor, LazyTPUTensor) or (tensor.is_cpu and tensor.layout == torch.strided)
        for tensor in tensors
    )
