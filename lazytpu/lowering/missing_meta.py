"""Meta kernels for the aten ops that have a rule here and none in PyTorch."""

from collections.abc import Callable
from typing import Any

import torch

from lazytpu.lowering.registry import F, Selector, overloads
from lazytpu.patching import changes
from lazytpu.patching.table import When, patch


def meta_kernel(*targets: Selector) -> Callable[[F], F]:
    """Registers a function that gives the ops' result types, where PyTorch has no such kernel."""

    def register(fn: F) -> F:
        missing = [op for op in overloads(targets) if not _has_meta_kernel(op)]
        _PATCH.changes.append(changes.kernels("Meta", dict.fromkeys(missing, fn)))
        _PATCH.apply()
        return fn

    return register


def _has_meta_kernel(op: Any) -> bool:
    return torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "Meta")


_PATCH = patch(
    When.FIRST_OP,
    "Meta kernels for aten ops that have a rule here and no such kernel",
    why="They give result types",
    test="device/kernels/test_overrides.py::test_ctc_loss_takes_targets_and_lengths_from_the_cpu",
)
