"""`torch.accelerator` and pinned memory, for which Python cannot supply PyTorch's C++ hooks."""

from typing import Any

import torch

from lazytpu.device import memory, torch_module
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record import rng
from lazytpu.record.tensor import DEVICE_TYPE


def _current_accelerator() -> torch.device | None:
    """C++ names a registered device even if it is never used, and hides the one built in."""
    if torch_module.is_available():
        return torch.device(DEVICE_TYPE)
    built = (name for name in ("cuda", "xpu", "mps") if getattr(torch._C, f"_has_{name}", False))
    return next(map(torch.device, built), None)


def _forget_answers(cached: Any) -> None:
    cached.cache_clear()


def _device_type_to_scatter_over() -> str | None:
    """With none, `nn.DataParallel` just calls its module, which suits a single device."""
    found = torch._utils._get_available_device_type()
    return None if found == DEVICE_TYPE else found


def _pin_memory(tensor: torch.Tensor, device: Any = None) -> torch.Tensor:
    """An ordinary copy that counts as pinned. XLA stages uploads in buffers of its own."""
    if not tensor.is_cpu:
        raise RuntimeError(f"cannot pin a tensor on {tensor.device}, only one on the CPU")
    if _is_pinned(tensor):
        return tensor
    pinned = tensor.clone()
    if pinned.layout == torch.strided:
        pinned.untyped_storage()._counts_as_pinned = True  # type: ignore[attr-defined]
    return pinned


def _is_pinned(tensor: torch.Tensor, device: Any = None) -> bool:
    has_storage = tensor.is_cpu and tensor.layout == torch.strided
    return has_storage and hasattr(tensor.untyped_storage(), "_counts_as_pinned")


_ANSWERS: dict[str, Any] = {
    "synchronizeDevice": torch_module.synchronize,
    "setDeviceIndex": torch_module.set_device,
    "getDefaultGenerator": lambda device: rng.stream,
    "isAllocatorInitialized": lambda: True,
    "emptyCache": memory.empty_cache,
    "emptyHostCache": memory.empty_cache,
    "getDeviceStats": memory.memory_stats,
    "getMemoryInfo": memory.mem_get_info,
    "resetPeakStats": memory.reset_peak_memory_stats,
    "resetAccumulatedStats": lambda device: None,
}

patch(
    When.IMPORT,
    "`torch._C._accelerator_getAccelerator`",
    changes.replace("torch:_C._accelerator_getAccelerator", _current_accelerator),
    why="It would name this device before it is chosen, and hide CUDA",
    test="device/test_import.py::test_cpu_answers_are_the_same",
)
patch(
    When.FIRST_USE,
    "The synchronize, device, generator and memory calls behind `torch.accelerator`",
    *(
        changes.replace(f"torch:_C._accelerator_{name}", answer, optional=True)
        for name, answer in _ANSWERS.items()
    ),
    changes.call("torch:get_device_module", _forget_answers, _forget_answers),
    why="Their C++ hooks cannot be written in Python",
    test="device/test_device_module.py::test_accelerator_answers",
)
patch(
    When.FIRST_USE,
    "`Tensor.pin_memory`, `Tensor.is_pinned`",
    changes.replace("torch:Tensor.pin_memory", _pin_memory),
    changes.replace("torch:Tensor.is_pinned", _is_pinned),
    why="There is no pinned allocator, and `DataLoader(pin_memory=True)` would raise",
    test="device/test_device_module.py::test_pinned_batches",
)
patch(
    When.FIRST_USE,
    "The choice of device in `nn.DataParallel`",
    changes.replace(
        "torch.nn.parallel.data_parallel:_get_available_device_type", _device_type_to_scatter_over
    ),
    why="It cannot scatter to this device, so it just calls its module, as on the CPU",
    test="device/test_torch_features.py::test_data_parallel_calls_its_module",
)
