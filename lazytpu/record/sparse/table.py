"""The kernels for sparse tensors that lazytpu writes itself."""

from collections.abc import Callable
from typing import Any

from torch._ops import OpOverload

from lazytpu.lowering.registry import F, Selector, overloads

kernels: dict[OpOverload | str, Callable[..., Any]] = {}


def kernel(*targets: Selector) -> Callable[[F], F]:
    """Registers the kernel of functional ops, which also serves their in-place and `out=` forms.

    It may raise `Unsupported`, and the call then runs on the CPU.
    """

    def register(fn: F) -> F:
        kernels.update(dict.fromkeys(overloads(targets), fn))
        return fn

    return register


def require(good: bool, message: str) -> None:
    if not good:
        raise RuntimeError(message)
