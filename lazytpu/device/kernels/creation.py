"""Kernels for the calls that name the device but have no device tensor to dispatch on."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload
from torch.nn.parameter import is_lazy

from lazytpu.device import factories
from lazytpu.device.api import torch_module
from lazytpu.lowering.registry import aten, overloads
from lazytpu.patching import When, changes, patch
from lazytpu.record.dispatch import dispatch
from lazytpu.record.tensor import LazyTPUTensor
from lazytpu.untraced import untraced

_COPIES = "_copy_from _local_scalar_dense set_.source_Storage"


@untraced
def _kernel(func: OpOverload, /, *args: Any, **kwargs: Any) -> Any:
    """The first tensor on the device is made here."""
    if not torch_module._initialized:
        torch_module.init()
    return dispatch(LazyTPUTensor, func, (), args, kwargs)


@untraced
def _to_copy(x: torch.Tensor, **options: Any) -> torch.Tensor:
    # The parameters of a lazy module refuse to tell their shape.
    return _kernel(aten._to_copy.default, x.data if is_lazy(x) else x, **options)


def _kernels(names: str) -> changes.Change:
    ops = overloads(tuple(changes.find(f"torch:ops.aten.{name}") for name in names.split()))
    return changes.kernels("PrivateUse1", {op: functools.partial(_kernel, op) for op in ops})  # type: ignore[arg-type]


patch(
    When.IMPORT,
    "Kernels for the device: factories, copies, `set_`, and a fallback",
    _kernels(" ".join([*factories.overloads(), _COPIES])),
    changes.kernels("PrivateUse1", {"_to_copy": _to_copy}),
    changes.fallback("PrivateUse1", _kernel),
    why="A factory has no device tensor to dispatch on",
    test="record/test_tensor.py::test_every_way_onto_the_device_gives_the_subclass",
)
patch(
    When.IMPORT,
    "Kernels for the device: `one_hot`, and `matmul` with `out=`",
    _kernels("one_hot matmul.out"),
    why="For a tensor subclass, the composite `one_hot` skips its range check, and that of "
    "`matmul` fails for a batch",
    test="device/kernels/test_overrides.py::test_one_hot_checks_its_range_and_matmul_writes_a_batch",
)
