"""Kernels for the calls that name the device but have no device tensor to dispatch on."""

import functools
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from lazytpu.lowering.registry import aten, overloads
from lazytpu.record.dispatch import call
from lazytpu.untraced import untraced

_FACTORIES = (
    "empty.memory_format empty_strided _efficientzerotensor zeros.default ones.default "
    "full.default scalar_tensor arange eye linspace.default logspace.default rand.default "
    "rand.generator randn.default randn.generator randint randperm normal.float_float"
)
_COPIES = "_copy_from _local_scalar_dense set_.source_Storage"
#: For a tensor subclass, the composite kernels skip a range check, and fail for a batch.
_WHOLE = "one_hot matmul.out"

_libraries = [torch.library.Library("aten", "IMPL"), torch.library.Library("_", "IMPL")]


def _target(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), aten)


@untraced
def _to_copy(x: torch.Tensor, **options: Any) -> torch.Tensor:
    # The parameters of a lazy module refuse to tell their shape.
    return call(aten._to_copy.default, x.data if is_lazy(x) else x, **options)


def register() -> None:
    specific, general = _libraries
    for func in overloads(tuple(map(_target, f"{_FACTORIES} {_COPIES} {_WHOLE}".split()))):
        assert not isinstance(func, str)
        specific.impl(func, functools.partial(call, func), "PrivateUse1")
    specific.impl("_to_copy", _to_copy, "PrivateUse1")
    general.fallback(call, "PrivateUse1")
