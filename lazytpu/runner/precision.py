"""Autocast and loss scaling, as they are set for CUDA or XLA."""

from typing import Any

import torch

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runner.devices import ALIASES, translated_type


def _autocast(init: Any, self: Any, device_type: str, dtype: Any = None, *a: Any, **k: Any) -> None:
    if device_type in ALIASES and dtype is None:
        dtype = torch.get_autocast_dtype(device_type)
    init(self, translated_type(device_type), dtype, *a, **k)


def _scaler(init: Any, self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    init(self, translated_type(device), *args, **kwargs)


def _decorator(original: Any, *args: Any, device_type: str, **kwargs: Any) -> Any:
    return original(*args, device_type=translated_type(device_type), **kwargs)


def _ask(original: Any, device_type: str = "cuda") -> Any:
    return original(translated_type(device_type))


def _set(original: Any, *args: Any) -> None:
    device_type, value = args if len(args) == 2 else ("cuda", *args)
    if device_type in ALIASES and value and not torch.is_autocast_enabled(DEVICE_TYPE):
        torch.set_autocast_dtype(DEVICE_TYPE, torch.get_autocast_dtype(device_type))
    original(translated_type(device_type), value)


def _dtype(original: Any, device_type: str = "cuda") -> Any:
    """Outside an autocast, the answer is CUDA's or XLA's default dtype, and not this device's."""
    is_inside = torch.is_autocast_enabled(DEVICE_TYPE)
    return original(translated_type(device_type) if is_inside else device_type)


def _set_dtype(original: Any, device_type: str, dtype: torch.dtype) -> None:
    original(device_type, dtype)
    if torch.is_autocast_enabled(DEVICE_TYPE):
        original(translated_type(device_type), dtype)


patch(
    When.RUN,
    '`torch.autocast("cuda")` and `"xla"`, the functions that ask about them, and `GradScaler`',
    changes.wrap("torch:autocast.__init__", _autocast),
    changes.wrap("torch:amp.GradScaler.__init__", _scaler),
    changes.wrap("torch:amp.custom_fwd", _decorator),
    changes.wrap("torch:amp.custom_bwd", _decorator),
    changes.wrap_builtin("torch:is_autocast_enabled", _ask),
    changes.wrap_builtin("torch:get_autocast_dtype", _dtype),
    changes.wrap_builtin(
        "torch:get_autocast_gpu_dtype", lambda _: torch.get_autocast_dtype("cuda")
    ),
    changes.wrap_builtin("torch:set_autocast_enabled", _set),
    changes.wrap_builtin("torch:set_autocast_dtype", _set_dtype),
    why="They apply to this device, and the default is CUDA's float16 or XLA's bfloat16",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
