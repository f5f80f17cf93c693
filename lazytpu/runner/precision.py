"""Autocast, loss scaling and TF32, as they are set for CUDA."""

from typing import Any

import torch

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.runner.devices import translated_type
from lazytpu.tape import precision


def _autocast(init: Any, self: Any, device_type: str, dtype: Any = None, *a: Any, **k: Any) -> None:
    if device_type == "cuda" and dtype is None and not torch.is_autocast_enabled(DEVICE_TYPE):
        dtype = torch.float16
    init(self, translated_type(device_type), dtype, *a, **k)


def _scaler(init: Any, self: Any, device: Any = "cuda", *args: Any, **kwargs: Any) -> None:
    init(self, translated_type(device), *args, **kwargs)


def _decorator(original: Any, *args: Any, device_type: str, **kwargs: Any) -> Any:
    return original(*args, device_type=translated_type(device_type), **kwargs)


def _ask(original: Any, device_type: str = "cuda") -> Any:
    return original(translated_type(device_type))


def _set(original: Any, *args: Any) -> None:
    device_type, value = args if len(args) == 2 else ("cuda", *args)
    original(translated_type(device_type), value)


patch(
    When.RUN,
    '`torch.autocast("cuda")`, the functions that ask about it, and `GradScaler`',
    changes.wrap("torch:autocast.__init__", _autocast),
    changes.wrap("torch:amp.GradScaler.__init__", _scaler),
    changes.wrap("torch:amp.custom_fwd", _decorator),
    changes.wrap("torch:amp.custom_bwd", _decorator),
    changes.wrap_builtin("torch:is_autocast_enabled", _ask),
    changes.wrap_builtin("torch:get_autocast_dtype", _ask),
    changes.wrap_builtin(
        "torch:get_autocast_gpu_dtype", lambda _: torch.get_autocast_dtype("cuda")
    ),
    changes.wrap_builtin("torch:set_autocast_enabled", _set),
    changes.wrap_builtin("torch:set_autocast_dtype", _set),
    why="They apply to this device, and the default is CUDA's float16",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
patch(
    When.RUN,
    "The precision of convolutions",
    changes.replace(f"{precision.__name__}:follows_cudnn", True),
    why="It follows `torch.backends.cudnn`, which allows TF32 by default",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
