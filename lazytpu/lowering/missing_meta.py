"""Meta kernels for the aten ops that have a rule here and none in PyTorch."""

from collections.abc import Callable

import torch

from lazytpu.lowering.registry import F, Selector, overloads

_library = torch.library.Library("aten", "IMPL")


def meta_kernel(*targets: Selector) -> Callable[[F], F]:
    """Registers a function that gives the ops' result types, where PyTorch has no such kernel."""

    def register(fn: F) -> F:
        for target in overloads(targets):
            assert not isinstance(target, str)
            if not torch._C._dispatch_has_kernel_for_dispatch_key(target.name(), "Meta"):
                _library.impl(target, fn, "Meta")
        return fn

    return register
