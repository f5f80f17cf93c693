"""Pinned memory: ordinary memory that counts as pinned. XLA stages uploads in buffers of its own.

PyTorch would ask the device for an allocator, which cannot be written in Python.
"""

from typing import Any

import torch

from lazytpu.device import factories
from lazytpu.patching import When, changes, patch


def count_as_pinned(tensor: torch.Tensor) -> torch.Tensor:
    if not (tensor.is_cpu or tensor.is_meta):
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}, only one on the CPU")
    if tensor.layout == torch.strided:
        tensor.untyped_storage()._counts_as_pinned = True  # type: ignore[attr-defined]
    return tensor


def is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    has_storage = tensor.is_cpu and tensor.layout == torch.strided
    return has_storage and hasattr(tensor.untyped_storage(), "_counts_as_pinned")


def _pin_memory(_: Any, tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    return tensor if is_pinned(tensor) else count_as_pinned(tensor.clone())


def call_factory(factory: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not kwargs.get("pin_memory"):
        return factory(*args, **kwargs)
    return count_as_pinned(factory(*args, **kwargs | {"pin_memory": False}))


patch(
    When.FIRST_USE,
    changes.wrap("torch:Tensor.pin_memory", _pin_memory),
    changes.wrap("torch:Tensor.is_pinned", lambda _, tensor, device=None: is_pinned(tensor)),
    why="There is no pinned allocator, and `DataLoader(pin_memory=True)` would raise",
    test="device/api/test_torch_module.py::test_pinned_batches",
)
patch(
    When.FIRST_USE,
    "Factories, such as `torch.empty`. Each is wrapped in an object that equals it",
    *(
        changes.wrap_builtin(f"torch:{name}", call_factory)
        for name in (*factories.functions("pin_memory"), "tensor")
    ),
    why="With `pin_memory=True` they would raise",
    test="device/api/test_torch_module.py::test_factories_pin",
)
