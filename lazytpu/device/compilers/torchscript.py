"""Moves TorchScript modules to the device. Their tensors are held, and loaded, by C++."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import DEVICE_TYPE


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


def _load_through_host(
    load: Any, f: Any, map_location: Any = None, *args: Any, **kwargs: Any
) -> Any:
    """C++ would set the loaded tensors' sizes without going through the dispatcher."""
    if str(map_location).partition(":")[0] != DEVICE_TYPE:
        return load(f, map_location, *args, **kwargs)
    return load(f, "cpu", *args, **kwargs).to(map_location)


# Not on first use, which may be in the middle of one of these calls.
patch(
    When.IMPORT,
    changes.replace("torch.jit:ScriptModule._apply", _apply),
    changes.wrap("torch.jit:load", _load_through_host),
    why="C++ holds a TorchScript module's parameters, and would keep the old ones after a move",
    test="device/test_torch_features.py::test_a_torchscript_module_moves_with_its_ties",
)
