"""Subclasses of `Tensor` and `Parameter` on the device, such as those of lazy modules.

Every tensor on the device must be a `LazyTPUTensor`, so each such class gets a twin that is both.
"""

import functools
from typing import Any

import torch
from torch import nn

from lazytpu.patching import changes
from lazytpu.patching.table import When, patch
from lazytpu.record.tensor import REF_ATTRIBUTE, LazyTPUTensor

#: The attributes that a tensor has only while it is on the device.
PRIVATE = (REF_ATTRIBUTE, "_is_param")
_convert_results = vars(torch.Tensor)["__torch_function__"].__func__


class _Subclassed(LazyTPUTensor):
    """Ops on a subclass return that subclass, as they do on the CPU."""

    _host_class: Any

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        # With the host's class, which suits results on any device.
        hosts = [getattr(kind, "_host_class", kind) for kind in types]
        return _convert_results(cls._host_class, func, hosts, args, kwargs)


@functools.cache
def device_class(host: type) -> type:
    if issubclass(host, LazyTPUTensor):
        return host
    if host in (torch.Tensor, nn.Parameter):
        return LazyTPUTensor
    members = {"_host_class": host, "__module__": host.__module__}
    for name in ("__deepcopy__", "__reduce_ex__"):
        if getattr(host, name) is getattr(nn.Parameter, name):
            members[name] = getattr(LazyTPUTensor, name)
    if hasattr(host, "cls_to_become"):  # what a lazy module's tensor turns into
        members["cls_to_become"] = device_class(host.cls_to_become)
    return type(host.__name__, (host, _Subclassed), members)


def host_class(tensor: LazyTPUTensor) -> Any:
    """The class that the tensor would have on the CPU."""
    plain = nn.Parameter if isinstance(tensor, nn.Parameter) else torch.Tensor
    return getattr(type(tensor), "_host_class", plain)


def become(tensor: Any, cls: type) -> Any:
    tensor.__class__ = device_class(cls)
    if issubclass(cls, nn.Parameter):
        tensor._is_param = True
    return tensor


def _as_subclass(tensor: LazyTPUTensor, cls: type) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return become(torch.ops.aten.alias.default(tensor), cls)


def _make_subclass(
    original: Any, cls: type, data: Any, require_grad: bool = False, **options: Any
) -> Any:
    if not isinstance(data, LazyTPUTensor):
        return original(getattr(cls, "_host_class", cls), data, require_grad, **options)
    with torch._C.DisableTorchFunctionSubclass():
        return become(data.detach().requires_grad_(require_grad), cls)


def _new_parameter(original: Any, cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    if isinstance(data, LazyTPUTensor) and cls is not nn.Parameter:
        return torch.Tensor._make_subclass(cls, data, requires_grad)
    return original(cls, data, requires_grad)


patch(
    When.IMPORT,
    "`as_subclass`, for device tensors",
    changes.replace("lazytpu.record.tensor:LazyTPUTensor.as_subclass", _as_subclass),
    why="The result needs a class that is also a `LazyTPUTensor`",
    test="device/test_modules.py::test_tensor_subclass",
)
patch(
    When.FIRST_USE,
    "`Tensor._make_subclass`, `Parameter.__new__`",
    changes.wrap("torch:Tensor._make_subclass", _make_subclass),
    changes.wrap("torch.nn:Parameter.__new__", _new_parameter),
    why="Subclasses, such as lazy modules' parameters, need a class that is also a `LazyTPUTensor`",
    test="device/test_modules.py::test_parameter_subclass",
)
