"""`tensor.data = other`, within the device and across it. `Module.to` is built on this."""

from typing import Any

import torch

from lazytpu.patching import When, changes, patch
from lazytpu.record.handlers.storages import can_assign_data
from lazytpu.record.objects import subclasses
from lazytpu.record.tensor import LazyTPUTensor, ref_of, set_ref, swap_impls
from lazytpu.record.transactions import assignments

_data: Any = torch._C.TensorBase.__dict__["data"]
_HOOKS = ("_backward_hooks", "_post_accumulate_grad_hooks")


def _set_data(tensor: torch.Tensor, source: Any) -> None:
    ours = isinstance(tensor, LazyTPUTensor)
    if isinstance(source, torch.Tensor) and ours != isinstance(source, LazyTPUTensor):
        with torch._C.DisableTorchFunctionSubclass():
            _move(tensor, source)
        return
    if isinstance(tensor, LazyTPUTensor) and isinstance(source, LazyTPUTensor):
        assignments.note(tensor, source)
    _data.__set__(tensor, source)
    if isinstance(tensor, LazyTPUTensor):
        set_ref(tensor, ref_of(source))


def _move(tensor: Any, source: torch.Tensor) -> None:
    """C++ cannot give a tensor `__torch_dispatch__`, so the object gets another `TensorImpl`."""
    if not tensor.is_leaf:
        raise RuntimeError("cannot move a tensor that is not a leaf by assigning to its .data")
    with torch.inference_mode(False):
        replacement = subclasses.recast(source.detach(), subclasses.host_class(tensor))
        replacement.requires_grad_(tensor.requires_grad)
    if tensor.grad is not None and tensor.grad.shape == source.shape:
        replacement.grad = tensor.grad.to(source.device, source.dtype)
    hooks = {name: getattr(tensor, name) for name in _HOOKS}

    # A live autograd graph may still hold the old impl, which stays whole under `replacement`.
    swap_impls(tensor, replacement)
    tensor.__class__, replacement.__class__ = type(replacement), type(tensor)
    for name, registered in hooks.items():
        if registered is not None:
            setattr(tensor, name, registered)


patch(
    When.IMPORT,
    "`_has_compatible_shallow_copy_type` for the device",
    changes.kernels("AutogradPrivateUse1", {"_has_compatible_shallow_copy_type": can_assign_data}),
    why="`Module.to` then keeps parameters' identity and ties",
    test="device/tensors/test_modules.py::test_round_trip_keeps_identity_ties_hooks_and_grads",
)
patch(
    When.FIRST_USE,
    "The setter of `Tensor.data`",
    changes.replace("torch:Tensor.data", property(_data.__get__, _set_data)),
    why="C++ cannot move a tensor object to or from a subclass",
    test="device/tensors/test_modules.py::test_round_trip_keeps_identity_ties_hooks_and_grads",
)
