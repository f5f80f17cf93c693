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

from lazytpu.patching import When, changes, patch
from lazytpu.record.tensor import (
    PLAIN_CLASSES,
    DeviceParameter,
    LazyTPUTensor,
    equal_to,
    swap_impls,
)
from lazytpu.untraced import untraced

_make_host_subclass = torch.Tensor._make_subclass


def _host_of(cls: type) -> Any:
    if cls is DeviceParameter:
        return nn.Parameter
    return torch.Tensor if cls is LazyTPUTensor else vars(cls).get("_host_class", cls)


def host_class(tensor: torch.Tensor) -> Any:
    """The class that the tensor would have on the CPU."""
    return _host_of(type(tensor))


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
        return host.__torch_function__(func, tuple(map(_host_of, kinds)), args, kwargs or {})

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
    """A tensor that nobody else holds, as an instance of `cls` or of its twin."""
    host = _host_of(cls)
    wanted = _device_class(host) if isinstance(tensor, LazyTPUTensor) else host
    made = tensor
    if host.__basicsize__ != type(tensor).__basicsize__:  # `__slots__` need another object
        made = _make_host_subclass(host, torch.empty(0, device="cpu"))
        swap_impls(made, tensor)
        tensor.__class__ = host_class(tensor)
    object.__setattr__(made, "__class__", wanted)
    return made


@untraced
def _as_subclass(original: Any, tensor: torch.Tensor, cls: type) -> Any:
    if not (isinstance(tensor, LazyTPUTensor) and _is_tensor_class(cls)):
        return original(tensor, _host_of(cls) if isinstance(cls, type) else cls)
    with torch._C.DisableTorchFunction():
        return recast(torch.ops.aten.alias.default(tensor), cls)


def _is_tensor_class(cls: Any) -> bool:
    return isinstance(cls, type) and issubclass(cls, torch.Tensor)


@untraced
def _make_subclass(
    original: Any, cls: type, data: Any, require_grad: bool = False, **options: Any
) -> Any:
    if not (isinstance(data, LazyTPUTensor) and _is_tensor_class(cls)):
        cls = _host_of(cls) if isinstance(cls, type) else cls
        return original(cls, data, require_grad, **options)
    with torch._C.DisableTorchFunction():
        return recast(data.detach().requires_grad_(require_grad), cls)


@untraced
def _new_tensor(original: Any, cls: type, /, *args: Any, **kwargs: Any) -> Any:
    """`Subclass(x)` is an alias of `x`."""
    if cls is not torch.Tensor and len(args) == 1 and isinstance(args[0], LazyTPUTensor):
        return _as_subclass(None, args[0], cls)
    return original(_host_of(cls), *args, **kwargs)


@untraced
def _new_parameter(original: Any, cls: Any, data: Any = None, requires_grad: bool = True) -> Any:
    if type(data) in PLAIN_CLASSES:
        return _make_subclass(None, cls, data, requires_grad)
    return original(cls, data, requires_grad)


patch(
    When.FIRST_USE,
    "`Tensor.__new__`, `as_subclass`, `_make_subclass` and `Parameter.__new__`",
    changes.wrap("torch:Tensor.__new__", _new_tensor),
    changes.wrap("torch:Tensor.as_subclass", _as_subclass),
    changes.wrap("torch:Tensor._make_subclass", _make_subclass),
    changes.wrap("torch.nn:Parameter.__new__", _new_parameter),
    why="On the device, a parameter or a subclass needs a class that is also a `LazyTPUTensor`",
    test="device/tensors/test_subclasses.py::test_parameter_subclass",
)
