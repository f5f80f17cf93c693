"""Sorts objects by how a guard can tell that they are as they were."""

import datetime
import enum
import marshal
import re
import threading
import types
from typing import Any

import numpy as np
import torch

from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.replay import origins
from lazytpu.replay.guards.places import MISSING, for_each_class

#: A replay can take these from where the function found them, or compute them.
VARIABLE = (float, int, str, bool, np.float64)
PLAIN = {*VARIABLE, type(None), bytes, complex, torch.dtype, torch.device, torch.Size}

_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8
_VALUES = (
    *(int, float, complex, str, bytes, range, np.number, np.bool_, re.Pattern),
    *(datetime.date, datetime.timedelta, torch.device, torch.Size, Sharding),
)
_CONSTANTS = (
    *(type(None), bool, type(...), type(NotImplemented), type(MISSING), type, types.ModuleType),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, enum.Enum),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.UnionType, types.GenericAlias, np.dtype, np.ufunc, type(np.sum), Layout),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch._C.DispatchKeySet),
)


def is_constant(value: Any) -> bool:
    """Whether it stands for itself. What a class or a module holds is guarded as it is read."""
    if type(value) is types.BuiltinFunctionType:
        owner = type(value.__self__)
        is_pybind = owner.__name__.startswith(("PyCapsule", "pybind11"))
        return is_pybind or issubclass(owner, type | types.ModuleType | None)
    return _is_constant_class(type(value))


@for_each_class
def _is_constant_class(kind: type) -> bool:
    """JAX's arrays and functions never change. Nor do the members of an enum of pybind11's."""
    is_jax = kind.__module__.partition(".")[0] in origins.JAX
    return issubclass(kind, _CONSTANTS) or is_jax or "__entries" in vars(kind)


def is_value(value: Any) -> bool:
    """Whether any equal object of its class can stand for it."""
    return issubclass(type(value), _VALUES) and not issubclass(type(value), enum.Enum)


def is_host_tensor(value: Any) -> bool:
    """A subclass that wraps tensors on the device is none."""
    is_tensor = issubclass(type(value), torch.Tensor)
    return is_tensor and not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.PrivateUse1)


def is_zero_or_nan(value: Any) -> bool:
    """`==` cannot compare these: it takes 0.0 for -0.0, and NaN for nothing."""
    return isinstance(value, float | complex) and (not value or value != value)


@for_each_class
def native_base(cls: type) -> Any:
    """The nearest class that no `class` statement made."""
    return next(base for base in cls.__mro__ if not _is_python(base))


def _is_python(cls: type) -> bool:
    if is_pybind(cls):
        return type(vars(cls).get("__init__")) in (types.FunctionType, type(None))
    natives = (types.BuiltinFunctionType, types.WrapperDescriptorType)
    makers = [x for x in map(vars(cls).get, ("__new__", "__init__")) if isinstance(x, natives)]
    is_own = any(getattr(x, "__objclass__", getattr(x, "__self__", None)) is cls for x in makers)
    return cls.__flags__ & (_HEAP_TYPE | IMMUTABLE_TYPE) == _HEAP_TYPE and not is_own


def is_pybind(cls: type) -> bool:
    return any(meta.__name__ == "pybind11_type" for meta in type(cls).__mro__)


def member_of(cls: type, name: str) -> Any:
    return next((vars(base)[name] for base in cls.__mro__ if name in vars(base)), MISSING)


def python_hook(cls: type, name: str) -> Any:
    """The special method of that name, if it is written in Python."""
    return member if type(member := member_of(cls, name)) is types.FunctionType else None


def fields_of(cls: type) -> list[Any]:
    """The descriptors of its `__slots__`."""
    members = (x for base in cls.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def namespace_of(value: Any) -> Any:
    """Its `__dict__`, if it has one."""
    if issubclass(type(value), threading.local):
        return vars(value)
    return object.__getattribute__(value, "__dict__") if type(value).__dictoffset__ else None


def form_of(value: Any) -> tuple[Any, ...]:
    """Of an array or a tensor."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape, value.strides
    strides = value.stride() if value.layout == torch.strided else None
    return value.device, value.dtype, value.shape, strides


def packed(value: Any) -> bytes:
    """The contents of an array, of a tensor on the CPU, or of a list of plain values."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        value = flat.view(-1).view(torch.uint8).numpy()
    # Later versions of marshal's format depend on reference counts.
    return value.tobytes() if isinstance(value, np.ndarray) else marshal.dumps(value, 2)
