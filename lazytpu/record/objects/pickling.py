"""How a device tensor is pickled and deep-copied.

`torch.save` writes the file that the same tensors would give on the CPU, so it opens anywhere.
Plain pickle brings tensors back on the device.
"""

import copy
import copyreg
from collections import OrderedDict
from typing import Any

import torch
from torch import nn

from lazytpu.record.objects import subclasses
from lazytpu.record.tensor import LazyTPUTensor, ref_of, whole, wrap


class _TypedStorage(torch.TypedStorage):
    """`torch.save` sees a storage. Pickle keeps the untyped one, and so preserves sharing."""

    def __reduce__(self) -> Any:
        return _typed, (self._untyped_storage, self.dtype)


def _typed(untyped: torch.UntypedStorage, dtype: torch.dtype) -> _TypedStorage:
    storage = object.__new__(_TypedStorage)
    storage._untyped_storage, storage.dtype = untyped, dtype
    return storage


_typed.__module__ = "lazytpu.device.saving"  # as pickles name it


def _recipe(tensor: LazyTPUTensor) -> tuple[Any, tuple[Any, ...]]:
    """The function and arguments that PyTorch saves for a plain CPU tensor."""
    torch.utils.hooks.warn_if_has_hooks(tensor)
    _, layout, offset = ref_of(tensor)
    is_new = layout.dtype in torch.storage._new_dtypes()  # these have no typed storage
    storage = _typed(tensor.untyped_storage(), torch.uint8 if is_new else layout.dtype)
    args = [storage, offset, layout.shape, layout.strides, tensor.requires_grad, OrderedDict()]
    if is_new:
        args.append(layout.dtype)
    if flags := torch._utils.get_tensor_metadata(tensor):
        args.append(flags)
    return torch._utils._rebuild_tensor_v3 if is_new else torch._utils._rebuild_tensor_v2, (*args,)


def reduce(tensor: LazyTPUTensor, protocol: int) -> Any:
    host_class = subclasses.host_class(tensor)
    if issubclass(host_class, nn.Parameter):
        return nn.Parameter.__reduce_ex__(tensor, protocol)  # type: ignore[arg-type]
    attributes = torch._utils._get_obj_state(tensor)
    with torch._C.DisableTorchFunctionSubclass():
        rebuild, plain = _recipe(tensor)
    if not attributes and host_class is torch.Tensor:
        return rebuild, plain
    return torch._tensor._rebuild_from_type_v2, (rebuild, host_class, plain, attributes)


def deepcopy(tensor: LazyTPUTensor, memo: dict[Any, Any]) -> torch.Tensor:
    host_class = subclasses.host_class(tensor)
    if issubclass(host_class, nn.Parameter):
        return nn.Parameter.__deepcopy__(tensor, memo)  # type: ignore[arg-type]
    if not tensor.is_leaf:
        return torch.Tensor.__deepcopy__(tensor, memo)  # raises
    if id(tensor) in memo:
        return memo[id(tensor)]
    storage, layout, offset = ref_of(tensor)
    if storage not in memo:
        memo[storage] = ref_of(whole(storage).clone())[0]
    result = wrap((memo[storage], layout, offset)).requires_grad_(tensor.requires_grad)
    if tensor.grad is not None:
        result.grad = copy.deepcopy(tensor.grad, memo)
    result = memo[id(tensor)] = subclasses.recast(result, host_class)
    for name in copyreg._slotnames(host_class):  # type: ignore[attr-defined]
        if hasattr(tensor, name):
            setattr(result, name, copy.deepcopy(getattr(tensor, name), memo))
    result.__dict__ = copy.deepcopy(vars(tensor), memo)
    return result
