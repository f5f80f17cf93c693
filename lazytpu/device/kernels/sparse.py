"""Kernels for the calls whose only tensors on the device are sparse, or that make the first."""

import functools
from typing import Any

import torch
from torch._ops import OpOverload

from lazytpu.device.api import torch_module
from lazytpu.patching import AnyFunc, When, changes, patch
from lazytpu.record.handlers.sparse import validate_coo
from lazytpu.record.sparse import calls
from lazytpu.untraced import untraced

#: The CPU lacks these for sparse tensors. With them, sparse gradients can be clipped.
_FOR_CLIPPING = ("linalg_vector_norm", "clamp_", "clamp_min_", "clamp_max_")


@functools.cache
def _op(name: str) -> OpOverload:
    packet, _, overload = name.partition(".")
    return getattr(getattr(torch.ops.aten, packet), overload or "default")


@untraced
def _kernel(name: str, /, *args: Any, **kwargs: Any) -> Any:
    if not torch_module._initialized:
        torch_module.init()
    return calls.run(_op(name), *args, **kwargs)


def _kernels(layout: str) -> changes.Change:
    """For each op that the CPU has in that layout."""

    def table() -> dict[str, AnyFunc]:
        listed = torch._C._dispatch_get_registrations_for_dispatch_key(f"{layout}CPU")
        names = [name.removeprefix("aten::") for name in listed if name.startswith("aten::")]
        return {name: functools.partial(_kernel, name) for name in {*names, *_FOR_CLIPPING}}

    return changes.kernels(f"{layout}PrivateUse1", table)


@untraced
def _values(x: torch.Tensor) -> torch.Tensor:
    with torch.autograd._force_original_view_tracking(True):
        return torch.ops.aten.values.default._op_dk(torch._C.DispatchKey.Autograd, x)


patch(
    When.IMPORT,
    "A kernel for the device: `_validate_sparse_coo_tensor_args`",
    changes.kernels("AutogradPrivateUse1", {"_validate_sparse_coo_tensor_args": validate_coo}),
    why="Its check of a coalesced tensor needs a kernel in C++. From torch 2.14 `torch.load` "
    "calls it",
    test="record/sparse/test_tensors.py::test_indices_are_validated",
)
patch(
    When.IMPORT,
    "An autograd kernel for the device: `values`",
    changes.kernels("AutogradPrivateUse1", {"values": _values}),
    why="A view of a CSR tensor's values would ask that tensor for strides, which it lacks",
    test="record/sparse/test_tensors.py::test_views_of_the_values_write_through",
)
patch(
    When.IMPORT,
    "Kernels for sparse tensors on the device",
    _kernels("Sparse"),
    _kernels("SparseCsr"),
    why="A sparse tensor is no subclass of ours, so it has no `__torch_dispatch__`",
    test="record/sparse/test_tensors.py::test_round_trip",
)
