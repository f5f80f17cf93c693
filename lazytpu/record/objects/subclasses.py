"""Subclasses of `Tensor` and `Parameter` on the device, such as those of lazy modules.

Every tensor on the device must be a `LazyTPUTensor`, so each such class, the *host class*, gets a
*twin* that is both, and that equals it and is pickled as it. Whichever of the two a caller names, a
tensor gets the one for its device.
"""

import copyreg
import functools
import operator
import types
from typing import Any

import torch
from torch import nn

from lazytpu.record.tensor import (
    DeviceParameter,
    LazyTPUTensor,
    equal_to,
    swap_impls,
)
from lazytpu.untraced import untraced

_make_host_subclass = torch.Tensor._make_subclass


def host_of(cls: Any) -> Any:
    """The host class of a twin. Anything else is returned as it is."""
    if not isinstance(cls, type):
        return cls
    if cls is DeviceParameter:
        return nn.Parameter
    return torch.Tensor if cls is LazyTPUTensor else vars(cls).get("_host_class", cls)


def host_class(tensor: torch.Tensor) -> Any:
    """The class that the tensor would have on the CPU."""
    return host_of(type(tensor))


def _device_class(host: Any) -> type:
    if host is torch.Tensor or host is nn.Parameter:
        return LazyTPUTensor if host is torch.Tensor else DeviceParameter
    return host if issubclass(host, LazyTPUTensor) else _twin(host)


@functools.cache
def _twin(host: Any) -> type:
    def new(twin: type, /, *args: Any, **kwargs: Any) -> Any:
        made = host.__new__(host, *args, **kwargs)
        if isinstance(made, host) and not isinstance(made, twin):  # Python would skip `__init__`
            type(made).__init__(made, *args, **kwargs)
        return made

    @untraced
    def torch_function(_: type, func: Any, kinds: Any, args: Any = (), kwargs: Any = None) -> Any:
        return host.__torch_function__(func, tuple(map(host_of, kinds)), args, kwargs or {})

    members = {
        "_host_class": host,
        "__module__": host.__module__,
        "__new__": new,
        "__dict__": vars(LazyTPUTensor)["__dict__"],  # a mixin of the host's would come first
    }
    if isinstance(host.__torch_function__, types.MethodType):
        members["__torch_function__"] = classmethod(torch_function)
    if hasattr(host, "cls_to_become"):  # what a lazy module's tensor turns into
        members["cls_to_become"] = _device_class(host.cls_to_become)
    metaclass = equal_to(host)
    copyreg.pickle(metaclass, lambda _: (operator.getitem, ((host,), 0)))
    return metaclass(host.__name__, (host, LazyTPUTensor), members)


def recast(tensor: torch.Tensor, cls: type) -> Any:
    """Gives a tensor that nobody else holds the class `cls`, or its twin."""
    host = host_of(cls)
    wanted = _device_class(host) if isinstance(tensor, LazyTPUTensor) else host
    made = tensor
    if host.__basicsize__ != type(tensor).__basicsize__:  # `__slots__` need another object
        made = _make_host_subclass(host, torch.empty(0, device="cpu"))
        swap_impls(made, tensor)
        tensor.__class__ = host_class(tensor)
    object.__setattr__(made, "__class__", wanted)
    return made
