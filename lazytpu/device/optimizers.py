"""Has optimizers and gradient clipping take their foreach paths, and watches for their steps."""

import sys
from importlib import import_module
from typing import Any

import torch

from lazytpu import interrupts
from lazytpu.record import missing_barrier, optimizer_steps
from lazytpu.record.tensor import DEVICE_TYPE, LazyTPUTensor


def patch() -> None:
    optimizer = import_module("torch.optim.optimizer")
    for module in (optimizer, import_module("torch.utils._foreach_utils")):
        module._foreach_supported_types.append(LazyTPUTensor)
    optimizer.register_optimizer_step_pre_hook(_before_step)
    optimizer.register_optimizer_step_post_hook(_after_step)
    _load_step_counts_to_host(optimizer.Optimizer)
    _average_weights_as_on_cpu(import_module("torch.optim.swa_utils"))


def _before_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """Ctrl-C waits until every group's parameters, state and step counts have moved together."""
    if _steps_on_device(optimizer):
        interrupts.defer(sys._getframe(1))
        optimizer_steps.begin(optimizer)


def _after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        return
    optimizer_steps.end(optimizer)
    interrupts.resume(sys._getframe(1))
    if _steps_on_device(optimizer):
        missing_barrier.after_optimizer_step(optimizer)


def _steps_on_device(optimizer: torch.optim.Optimizer) -> bool:
    firsts = (parameter for group in optimizer.param_groups for parameter in group["params"][:1])
    return not torch.compiler.is_compiling() and any(isinstance(p, LazyTPUTensor) for p in firsts)


def _average_weights_as_on_cpu(swa_utils: Any) -> None:
    """The foreach path of `AveragedModel` fails on integer buffers, such as batch norm's count."""
    devices = swa_utils._get_foreach_kernels_supported_devices
    swa_utils._get_foreach_kernels_supported_devices = lambda: [
        device for device in devices() if device != DEVICE_TYPE
    ]


def _load_step_counts_to_host(optimizer: Any) -> None:
    """`map_location` brings them to the device, from which each step would read each of them."""
    place = optimizer._process_value_according_to_param_policy

    def placed(param: Any, value: Any, param_id: int, groups: Any, key: Any = None) -> Any:
        if key == "step" and isinstance(value, LazyTPUTensor):
            value = value.cpu()  # `place` moves it back for a fused or capturable optimizer
        return place(param, value, param_id, groups, key)

    optimizer._process_value_according_to_param_policy = staticmethod(placed)
