"""A CUDA or XLA device that reaches C++, as through TorchScript, means this device too."""

import functools
from typing import Any

import torch
from torch.utils._pytree import tree_any_only, tree_map_only

from lazytpu.device import factories
from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE
from lazytpu.runner import devices
from lazytpu.untraced import untraced


def _with_our_device(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if tree_any_only(torch.device, lambda device: device.type in devices.ALIASES, (args, kwargs)):
        args, kwargs = tree_map_only(torch.device, devices.translated, (args, kwargs))
    return original(*args, **kwargs)


def _call(original: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """TorchScript also takes a string where it expects a device."""
    if any(isinstance(x, str) for x in (*args, *kwargs.values())):
        expected = function.schema.arguments[isinstance(function, torch.ScriptMethod) :]
        names = [x.name for x in expected if "Device" in str(x.type)]
        places = [i for i, x in enumerate(expected) if x.name in names]
        args = tuple(devices.translated(x) if i in places else x for i, x in enumerate(args))
        kwargs |= {name: devices.translated(kwargs[name]) for name in names if name in kwargs}
    return _with_our_device(original, function, *args, **kwargs)


@untraced
def _make(op: Any, /, *args: Any, **kwargs: Any) -> torch.Tensor:
    return op(*args, **kwargs | {"device": DEVICE})


def _kernels() -> changes.Kernels:
    ops = (changes.find(f"torch:ops.aten.{name}") for name in factories.overloads())
    return {op: functools.partial(_make, op) for op in ops}


patch(
    When.RUN,
    "The arguments and attributes of TorchScript code, and CUDA's and XLA's kernels for factories",
    changes.wrap("torch:_C.ScriptFunction.__call__", _call),
    changes.wrap("torch:_C.ScriptMethod.__call__", _call),
    changes.wrap("torch:_C.ScriptModule.setattr", _with_our_device),
    *(changes.kernels(alias.upper(), _kernels, overrides=True) for alias in devices.ALIASES),
    why="`x.device` is CUDA or XLA to the script, and TorchScript calls no function of Python's",
    test="runner/test_scripts.py::test_cuda_means_this_device",
)
