"""What happens before and after each step of an optimizer."""

import sys
from typing import Any

import torch

from lazytpu import interrupts
from lazytpu.device.training import sparse_gradients
from lazytpu.diagnostics import journal
from lazytpu.execute import preemption
from lazytpu.record import barrier_policy
from lazytpu.record.tensor import DEVICE_TYPE
from lazytpu.record.transactions import optimizer_steps


def before_step(optimizer: torch.optim.Optimizer, *call: Any) -> Any:
    """Ctrl-C waits until every group's parameters, state and step counts have moved together."""
    if _steps_on_device(optimizer):
        interrupts.defer(sys._getframe(1))
        optimizer_steps.begin(optimizer)
        return sparse_gradients.before_step(optimizer, *call)
    return None


def after_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    if torch.compiler.is_compiling():
        preemption.note_compiled_update()
        return
    optimizer_steps.end(optimizer)
    is_on_device = _steps_on_device(optimizer)
    preemption.note_update(is_on_device)
    interrupts.resume(sys._getframe(1))
    journal.optimizers.add(optimizer)
    barrier_policy.after_optimizer_step(optimizer, is_on_device)


def _steps_on_device(optimizer: torch.optim.Optimizer) -> bool:
    firsts = (parameter for group in optimizer.param_groups for parameter in group["params"][:1])
    return not torch.compiler.is_compiling() and any(p.device.type == DEVICE_TYPE for p in firsts)
