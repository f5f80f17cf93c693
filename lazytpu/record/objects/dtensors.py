"""What PyTorch's C++ reads from a `DTensor`. Importing that class would be slow."""

from typing import Any

import torch

#: The classes of placements and of process groups, if this build of PyTorch has them.
PLACEMENTS = [torch._C._distributed.Placement] if hasattr(torch._C, "_distributed") else []
GROUPS = [torch.distributed.ProcessGroup] if torch.distributed.is_available() else []


def is_dtensor(value: Any) -> bool:
    return type(value).__name__ == "DTensor" and type(value).__module__.startswith("torch.")


def form_of(tensor: Any) -> tuple[Any, ...]:
    """Equal meshes may have different process groups, so the mesh counts by its identity."""
    spec = tensor._spec
    return id(spec.mesh), spec.mesh, spec.placements, spec.tensor_meta, spec.shard_order


def state_of(tensor: Any) -> tuple[Any, ...]:
    """All that an op in place may change, but for the values."""
    return id(tensor._local_tensor), id(tensor.grad_fn), form_of(tensor)
