"""The parts of a training step: mixed precision, checkpoints, and the optimizer's step."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.utils.checkpoint

from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.runner.xla import collectives, runtime, steps


class autocast(torch.autocast):
    def __init__(
        self, device: Any, enabled: bool = True, dtype: Any = None, cache_enabled: bool = True
    ) -> None:
        super().__init__(torch.device(device).type, dtype, enabled, cache_enabled)


class GradScaler(torch.amp.GradScaler):
    def __init__(self, *args: Any, use_zero_grad: bool = False, **options: Any) -> None:
        super().__init__("xla", *args, **options)


def checkpoint(
    function: Callable[..., Any], *args: Any, use_reentrant: bool = True, **kwargs: Any
) -> Any:
    return torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)


def checkpoint_module(module: torch.nn.Module) -> torch.nn.Module:
    module.forward = functools.partial(checkpoint, module.forward)
    return module


def reduce_gradients(
    optimizer: torch.optim.Optimizer, groups: collectives.Groups = None, pin_layout: bool = True
) -> None:
    """FSDP has reduced its own, which are DTensors."""
    if (count := runtime.world_size()) > 1:
        parameters = (each for group in optimizer.param_groups for each in group["params"])
        gradients = [each.grad for each in parameters if isinstance(each.grad, LazyTPUTensor)]
        collectives.all_reduce(collectives.REDUCE_SUM, gradients, 1 / count, groups)


def optimizer_step(
    optimizer: torch.optim.Optimizer,
    barrier: bool = False,
    optimizer_args: Mapping[str, Any] | None = None,
    groups: collectives.Groups = None,
    pin_layout: bool = True,
) -> Any:
    reduce_gradients(optimizer, groups)
    loss = optimizer.step(**optimizer_args or {})
    if barrier:
        steps.sync()
    return loss


def broadcast_master_param(model: torch.nn.Module) -> None:
    if runtime.world_size() > 1:
        collectives.collective_broadcast([*model.parameters(), *model.buffers()])
    steps.sync()
