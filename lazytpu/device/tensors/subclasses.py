"""Makes PyTorch's constructors of subclasses give a device tensor the twin of the class named."""

from typing import Any

import torch

from lazytpu.patching import When, changes, patch
from lazytpu.record.objects.subclasses import host_of, recast
from lazytpu.record.tensor import PLAIN_CLASSES, LazyTPUTensor
from lazytpu.untraced import untraced


@untraced
def _as_subclass(original: Any, tensor: torch.Tensor, cls: type) -> Any:
    if not (isinstance(tensor, LazyTPUTensor) and _is_tensor_class(cls)):
        return original(tensor, host_of(cls))
    with torch._C.DisableTorchFunction():
        return recast(torch.ops.aten.alias.default(tensor), cls)


def _is_tensor_class(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, torch.Tensor)


@untraced
def _make_subclass(
    original: Any, cls: type, data: Any, require_grad: bool = False, **options: Any
) -> Any:
    if not (isinstance(data, LazyTPUTensor) and _is_tensor_class(cls)):
        return original(host_of(cls), data, require_grad, **options)
    with torch._C.DisableTorchFunction():
        return recast(data.detach().requires_grad_(require_grad), cls)


@untraced
def _new_tensor(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`Subclass(x)` is an alias of `x`."""
    if cls is not torch.Tensor and len(args) == 1 and isinstance(args[0], LazyTPUTensor):
        return _as_subclass(None, args[0], cls)
    return original(host_of(cls), *args, **kwargs)


@untraced
def _new_parameter(original: Any, cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    if type(data) in PLAIN_CLASSES:
        return _make_subclass(None, cls, data, requires_grad)
    return original(cls, data, requires_grad)


patch(
    When.FIRST_USE,
    changes.wrap("torch:Tensor.__new__", _new_tensor),
    changes.wrap("torch:Tensor.as_subclass", _as_subclass),
    changes.wrap("torch:Tensor._make_subclass", _make_subclass),
    changes.wrap("torch.nn:Parameter.__new__", _new_parameter),
    why="On the device, a parameter or a subclass needs a class that is also a `LazyTPUTensor`",
    test="device/tensors/test_subclasses.py::test_parameter_subclass",
)
