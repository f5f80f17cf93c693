"""Lets `ctc_loss` take its targets and lengths from the CPU, as it does on CUDA.

PyTorch moves them only for plain tensors, and not for a subclass such as ours.
"""

from typing import Any

import torch

from lazytpu.lowering.registry import aten
from lazytpu.patching import When, changes, patch


def _ctc_loss(log_probs: torch.Tensor, *rest: Any) -> torch.Tensor:
    moved = [tensor.to(log_probs.device) for tensor in rest[:3]]
    composite = torch._C.DispatchKey.CompositeImplicitAutograd
    return aten.ctc_loss.Tensor._op_dk(composite, log_probs, *moved, *rest[3:])


patch(
    When.IMPORT,
    "An autograd kernel for the device: `ctc_loss`",
    changes.kernels("AutogradPrivateUse1", {"ctc_loss.Tensor": _ctc_loss}),
    why="It takes lengths and targets on the CPU, as CUDA does",
    test="device/kernels/test_overrides.py::test_ctc_loss_takes_targets_and_lengths_from_the_cpu",
)
