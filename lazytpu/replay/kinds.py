"""The kinds of object that a guard tells apart, and the kinds of place that hold a value."""

import datetime
import enum
import functools
import marshal
import operator
import re
import threading
import types
from collections import OrderedDict, deque
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, ParamSpec, TypeVar

import numpy as np
import torch

from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.record.objects import dtensors
from lazytpu.record.sparse import entries
from lazytpu.record.tensor import ref_of
from lazytpu.replay import frames

#: What an empty place holds.
MISSING: Any = enum.Enum("Missing", "MISSING").MISSING  # type: ignore[attr-defined]
#: A replay can take these from where the function found them, or compute them.
VARIABLE = (float, int, str, bool, np.float64)
PLAIN = {*VARIABLE, type(None), bytes, complex, torch.dtype, torch.device, torch.Size}
_VALUES: Any = (
    *(int, float, complex, str, bytes, range, np.number, np.bool_, re.Pattern),
    *(datetime.date, datetime.timedelta, torch.device, torch.Size, Sharding, *dtensors.PLACEMENTS),
)
_CONSTANTS: Any = (
    *(type(None), bool, type(...), type(NotImplemented), type, types.ModuleType),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType, enum.Enum),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(types.UnionType, types.GenericAlias, TypeVar, ParamSpec),
    *(np.dtype, np.ufunc, type(np.sum), Layout),
    *(torch.dtype, torch.layout, torch.memory_format, torch.finfo, torch.iinfo),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket, torch._C.DispatchKeySet),
    *(*dtensors.GROUPS, type(vars(torch._C.DispatchKeySet)["has"])),  # any method of pybind11's
)
_BASES = (OrderedDict, dict, list, tuple, set, frozenset, deque)
_HEAP_TYPE, IMMUTABLE_TYPE = 1 << 9, 1 << 8
_cached: Callable[[Callable[[type], Any]], Any] = functools.lru_cache(maxsize=4096)
_base_of_class = _cached(lambda cls: next((x for x in _BASES if issubclass(cls, x)), None))


def is_constant(value: Any) -> bool:
    """Whether it stands for itself. What a class or a module holds is guarded as it is read."""
    if type(value) is types.BuiltinFunctionType:
        owner = type(value.__self__)
        is_pybind = owner.__name__.startswith(("PyCapsule", "pybind11"))
        return is_pybind or issubclass(owner, type | types.ModuleType | None)
    return _is_constant_class(type(value))


@_cached
def _is_constant_class(kind: type) -> bool:
    """JAX's arrays and functions never change. Nor do the members of an enum of pybind11's."""
    is_jax = kind.__module__.partition(".")[0] in frames.JAX
    return issubclass(kind, _CONSTANTS) or is_jax or "__entries" in vars(kind)


def is_value(value: Any) -> bool:
    """Whether any equal object of its class can stand for it."""
    return issubclass(type(value), _VALUES) and not issubclass(type(value), enum.Enum)


def is_host_tensor(value: Any) -> bool:
    """A subclass that wraps tensors on the device is none."""
    is_tensor = issubclass(type(value), torch.Tensor) and not entries.is_ours(value)
    return is_tensor and not torch._C._dispatch_keys(value).has(torch._C.DispatchKey.PrivateUse1)


def is_zero_or_nan(value: Any) -> bool:
    """`==` cannot compare these: it takes 0.0 for -0.0, and NaN for nothing."""
    return isinstance(value, float | complex) and (not value or value != value)


@_cached
def native_base(cls: type) -> Any:
    """The nearest class that no `class` statement made."""
    if is_pybind(cls):
        is_native = type(vars(cls).get("__init__")) not in (types.FunctionType, type(None))
    else:
        natives = (types.BuiltinFunctionType, types.WrapperDescriptorType)
        makers = [x for x in map(vars(cls).get, ("__new__", "__init__")) if isinstance(x, natives)]
        owners = [getattr(x, "__objclass__", getattr(x, "__self__", None)) for x in makers]
        is_closed = cls.__flags__ & (_HEAP_TYPE | IMMUTABLE_TYPE) != _HEAP_TYPE
        is_native = is_closed or any(owner is cls for owner in owners)
    return cls if is_native else next(x for x in cls.__mro__[1:] if native_base(x) is x)


def is_pybind(cls: type) -> bool:
    return any(base.__name__ == "pybind11_object" for base in cls.__mro__)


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
    if dtensors.is_dtensor(value):
        return dtensors.form_of(value)
    if entries.is_sparse(value):
        is_coalesced = value.is_sparse and value.is_coalesced()
        return value.shape, value.layout, is_coalesced, *map(form_of, members_of(value))
    return value.device, value.dtype, value.shape, value.layout == torch.strided and value.stride()


def members_of(sparse: torch.Tensor) -> list[torch.Tensor]:
    with torch.no_grad():
        return [member.detach() for member in entries.members(sparse)]


def state_of(holder: Any) -> Any:
    """What no replay changes of a `DTensor` or a sparse tensor, which hold other tensors."""
    if dtensors.is_dtensor(holder):
        return dtensors.state_of(holder)
    windows = [(id(ref[0]), *ref[1:]) for ref in map(ref_of, members_of(holder))]
    return form_of(holder), windows, holder.grad_fn


def version_of(tensor: torch.Tensor) -> int | None:
    return None if tensor.is_inference() else tensor._version


def packed(value: Any) -> bytes:
    """The contents of an array, of a tensor on the CPU, or of a list of plain values."""
    if isinstance(value, torch.Tensor):
        flat = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        value = flat.view(-1).view(torch.uint8).numpy()
    # Later versions of marshal's format depend on reference counts.
    return value.tobytes() if isinstance(value, np.ndarray) else marshal.dumps(value, 2)


def base_of(container: Any) -> Any:
    """The built-in class that keeps its contents."""
    return _base_of_class(type(container))


def contents_of(container: Any) -> list[Any]:
    """A dictionary's are its keys and values in turn."""
    if issubclass(base := base_of(container), dict):
        return [part for item in base.items(container) for part in item]
    return list(base.__iter__(container))


def are_identical(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


class Place(NamedTuple):
    """Its functions take a holder and a key, and run none of a class's own Python."""

    read: Callable[[Any, Any], Any]
    write: Callable[[Any, Any, Any], None]

    def undoing(self, holder: Any, key: Any) -> Callable[[], None]:
        if self is TAIL and isinstance(holder, list):  # a deque may drop items from its other end
            return functools.partial(list.__delitem__, holder, slice(list.__len__(holder), None))
        write = fill if self is TAIL else self.write
        return functools.partial(write, holder, key, self.read(holder, key))


def fill(container: Any, _: Any, contents: Sequence[Any]) -> Any:
    (base := base_of(container)).clear(container)
    if not issubclass(base, dict):
        return (set.update if base is set else base.extend)(container, contents)
    for key, value in zip(contents[::2], contents[1::2], strict=True):
        base.__setitem__(container, key, value)


def _read_item(holder: Any, key: Any) -> Any:
    if issubclass(type(holder), dict):
        return dict.get(holder, key, MISSING)
    return list.__getitem__(holder, key) if key < list.__len__(holder) else MISSING


def _write_item(holder: Any, key: Any, value: Any) -> None:
    if value is not MISSING:
        base_of(holder).__setitem__(holder, key, value)
    elif dict.__contains__(holder, key):
        base_of(holder).__delitem__(holder, key)


def _read_field(holder: Any, descriptor: Any) -> Any:
    try:
        return descriptor.__get__(holder)
    except (AttributeError, ValueError):  # an empty slot, or an empty cell
        return MISSING


def _write_field(holder: Any, descriptor: Any, value: Any) -> None:
    if value is not MISSING:
        descriptor.__set__(holder, value)
    elif _read_field(holder, descriptor) is not MISSING:
        descriptor.__delete__(holder)


def _write_in_class(cls: type, name: str, value: Any) -> None:
    type.__delattr__(cls, name) if value is MISSING else type.__setattr__(cls, name, value)


#: Of a dictionary or a list.
ITEM = Place(_read_item, _write_item)
#: A slot, a cell's contents, or a tensor's `grad`. The key is its descriptor.
FIELD = Place(_read_field, _write_field)
IN_CLASS = Place(lambda cls, name: vars(cls).get(name, MISSING), _write_in_class)
IN_CONTEXT = Place(lambda holder, _: holder.get(MISSING), lambda holder, _, new: holder.set(new))
CONTENTS = Place(lambda holder, _: contents_of(holder), fill)
#: The end of a list or a deque.
TAIL = Place(CONTENTS.read, lambda holder, _, new: base_of(holder).extend(holder, new))
#: The window that a device tensor has on a storage.
DATA = Place(lambda tensor, _: tensor.detach(), lambda tensor, _, new: setattr(tensor, "data", new))
