"""Moves TorchScript modules to the device. Their tensors are held, and loaded, by C++."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazytpu.record.tensor import DEVICE_TYPE

_load: Any = torch.jit.load


def register() -> None:
    """Not on first use, which may be in the middle of one of these calls."""
    torch.jit.ScriptModule._apply = _apply  # type: ignore[assignment, method-assign]
    torch.jit.load = _load_through_host


def _apply(module: Any, fn: Callable[[torch.Tensor], torch.Tensor], recurse: bool = True) -> Any:
    """A parameter that moves to or from the device gets a new `TensorImpl`, which C++ needs."""
    slots = [
        (part._parameters, name, parameter, type(parameter))
        for part in (module.modules() if recurse else [module])
        for name, parameter in part._parameters.items()
    ]
    nn.Module._apply(module, fn, recurse)
    for parameters, name, parameter, kind in slots:
        if type(parameter) is not kind:
            parameters[name] = parameter
    return module


@functools.wraps(_load)
def _load_through_host(f: Any, map_location: Any = None, *args: Any, **kwargs: Any) -> Any:
    """C++ would set the loaded tensors' sizes without going through the dispatcher."""
    if str(map_location).partition(":")[0] != DEVICE_TYPE:
        return _load(f, map_location, *args, **kwargs)
    return _load(f, "cpu", *args, **kwargs).to(map_location)
