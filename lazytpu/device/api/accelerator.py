"""`torch.accelerator`, for which Python cannot supply PyTorch's C++ hooks."""

from typing import Any

import torch

from lazytpu.device.api import memory, torch_module
from lazytpu.patching import When, changes, patch
from lazytpu.record import rng
from lazytpu.record.tensor import DEVICE_TYPE


def _current_accelerator() -> torch.device | None:
    """C++ would name this device even if it is never used, and so hide a GPU."""
    if torch_module.is_available():
        return torch.device(DEVICE_TYPE)
    built = (name for name in ("cuda", "xpu", "mps") if getattr(torch._C, f"_has_{name}", False))
    return next(map(torch.device, built), None)


def _device_type_to_scatter_over() -> str | None:
    """With no device type, `nn.DataParallel` just calls its module, which suits a single device."""
    found = torch._utils._get_available_device_type()
    return None if found == DEVICE_TYPE else found


_CALLS = "torch:_C._accelerator_"
_ANSWERS: dict[str, Any] = {
    "synchronizeDevice": torch_module.synchronize,
    "setDeviceIndex": torch_module.set_device,
    "isAllocatorInitialized": lambda: True,
    "emptyCache": memory.empty_cache,
    "getDeviceStats": memory.memory_stats,
    "getMemoryInfo": memory.mem_get_info,
    "resetPeakStats": memory.reset_peak_memory_stats,
    "resetAccumulatedStats": lambda device: None,
}

patch(
    When.IMPORT,
    changes.replace("torch:_C._accelerator_getAccelerator", _current_accelerator),
    why="It would name this device before it is chosen, and hide CUDA",
    test="device/test_import.py::test_cpu_answers_are_the_same",
)
patch(
    When.FIRST_USE,
    "The synchronize, device, generator and memory calls behind `torch.accelerator`",
    *(changes.replace(f"{_CALLS}{name}", answer) for name, answer in _ANSWERS.items()),
    changes.replace(f"{_CALLS}emptyHostCache", memory.empty_cache).since("2.12"),
    changes.replace(f"{_CALLS}getDefaultGenerator", lambda device: rng.stream).since("2.14"),
    changes.clear_cache("torch:get_device_module"),
    why="Their C++ hooks cannot be written in Python",
    test="device/api/test_torch_module.py::test_accelerator_answers",
    dispensable=True,
)
patch(
    When.FIRST_USE,
    changes.replace(
        "torch.nn.parallel.data_parallel:_get_available_device_type", _device_type_to_scatter_over
    ),
    why="`nn.DataParallel` cannot scatter to this device, so it just calls its module",
    test="device/test_torch_features.py::test_data_parallel_calls_its_module",
)
