"""Lets `ctc_loss` take its targets and lengths from the CPU, as it does on CUDA.

PyTorch moves them only for plain tensors, and not for a subclass such as ours.
"""

from typing import Any

import torch

from lazytpu.lowering.registry import aten

_library = torch.library.Library("aten", "IMPL")


def register() -> None:
    _library.impl("ctc_loss.Tensor", _ctc_loss, "AutogradPrivateUse1")


def _ctc_loss(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    moved = [tensor.to(log_probs.device) for tensor in rest[:3]]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return aten.ctc_loss.Tensor._op_dk(composite, log_probs, *moved, *rest[3:])
