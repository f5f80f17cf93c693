"""What a survey can learn of objects whose state is not in a `__dict__`."""

import contextvars
import enum
import functools
import gc
import io
import marshal
import operator
import pickle
import sys
import threading
import types
import weakref
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch

from lazytpu.ir import Layout
from lazytpu.ir.sharding import Sharding
from lazytpu.replay import origins
from lazytpu.replay.guards.checks import Check, describe
from lazytpu.replay.guards.places import CONTAINERS, MISSING, base_of
from lazytpu.replay.refusal import NotReplayableError

Reader = Callable[[Any], Any]

#: More than this would take longer to compare than most steps take to record.
MOST_BYTES = 2**22
_HEAP_TYPE, _IMMUTABLE_TYPE = 1 << 9, 1 << 8
_VALUES = (int, float, complex, str, bytes, range, np.generic, torch.device, torch.Size, Sharding)
_CONSTANTS = (
    *(type(None), bool, type(...), type(NotImplemented), type(MISSING), enum.Enum, Layout),
    *(types.CodeType, types.GetSetDescriptorType, types.MemberDescriptorType),
    *(types.MethodDescriptorType, types.WrapperDescriptorType, types.ClassMethodDescriptorType),
    *(torch.dtype, torch.layout, torch.memory_format, np.dtype, np.ufunc, io.IOBase),
    *(torch._ops.OperatorBase, torch._ops.OpOverloadPacket),
)
_CACHED = type(functools.cache(len))
_PARTS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    types.BuiltinMethodType: ("__name__", "__self__"),
    types.MethodWrapperType: ("__name__", "__self__"),
    functools.partial: ("func", "args", "keywords"),
    property: ("fget", "fset"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    slice: ("start", "stop", "step"),
}
_PROXIES: tuple[type, ...] = (
    *weakref.ProxyTypes,
    types.MappingProxyType,
    type({}.keys()),
    type({}.values()),
)
_getter = functools.cache(operator.attrgetter)


def is_constant(value: Any) -> bool:
    """Whether it stands for itself, and nothing in it changes."""
    kind = type(value)
    if kind is types.BuiltinFunctionType:
        owner = value.__self__
        is_pybind = type(owner).__name__.startswith(("PyCapsule", "pybind11"))
        return owner is None or is_pybind or type(owner) is types.ModuleType
    return kind is object or issubclass(kind, _CONSTANTS) or hasattr(kind, "__entries")


def is_value(value: Any) -> bool:
    """Whether any equal object of its class can stand for it."""
    return issubclass(type(value), _VALUES) and not issubclass(type(value), enum.Enum)


def is_plain_function(value: Any) -> bool:
    """Whether it is an installed one that holds nothing but its code and its defaults."""
    is_bare = type(value) is types.FunctionType and not (value.__closure__ or vars(value))
    return is_bare and origins.of_file(value.__code__.co_filename) is not origins.Origin.USER


def is_transient(value: Any) -> bool:
    """Whether it is chance if two paths lead to the same object."""
    return type(value) in (tuple, frozenset, slice, types.MethodType, types.BuiltinMethodType)


def is_stock(container: Any) -> bool:
    """Whether taking one item looks at no other."""
    return type(container) in (dict, list, OrderedDict, defaultdict, Counter)


def is_users(cls: type) -> bool:
    file = getattr(sys.modules.get(cls.__module__), "__file__", None)
    return origins.of_file(file or "") is origins.Origin.USER


def may_call(value: Any) -> bool:
    return callable(value) or hasattr(type(value), "__get__")


def fields_of(cls: type) -> list[Any]:
    """The descriptors of its `__slots__`."""
    members = (x for base in cls.__mro__ if "__slots__" in vars(base) for x in vars(base).values())
    return [member for member in members if type(member) is types.MemberDescriptorType]


def namespace_reader(value: Any) -> Reader | None:
    """What gives its `__dict__`, if it has one."""
    kind = type(value)
    if not kind.__dictoffset__ and not issubclass(kind, threading.local):
        return None
    is_python = type(kind.__getattribute__) is types.FunctionType
    return _namespace_behind_hooks if is_python else vars


def _namespace_behind_hooks(value: Any) -> Any:
    return object.__getattribute__(value, "__dict__")


def keys_reader(mapping: Any) -> Reader:
    return tuple if is_stock(mapping) else _keys_behind_hooks


def _keys_behind_hooks(mapping: Any) -> tuple[Any, ...]:
    return tuple(base_of(mapping).keys(mapping))


def parts(value: Any) -> Iterator[tuple[Reader, str]]:
    """How to get the Python objects that a built-in object holds."""
    kind = type(value)
    for known, names in _PARTS.items():
        if issubclass(kind, known):
            yield from ((_getter(name), "" if "__" in name else f".{name}") for name in names)
    if issubclass(kind, weakref.ref):
        yield weakref.ref.__call__, "()"
    elif kind is contextvars.ContextVar:
        yield _in_context, ".get()"
    elif kind in weakref.ProxyTypes:
        yield _behind_proxy, ""
    elif kind in _PROXIES:
        yield gc.get_referents, ""
    elif kind is _CACHED:
        yield _cached_tensors, "()"


def _in_context(variable: Any) -> Any:
    return variable.get(MISSING)


def _behind_proxy(proxy: Any) -> Any:
    return proxy.__repr__.__self__


def _cached_tensors(function: Any) -> tuple[Any, ...]:
    """What else a cache holds depends only on its arguments."""
    held = [x for each in gc.get_referents(function) for x in (each, *_values(each))]
    return tuple(sorted((x for x in held if issubclass(type(x), torch.Tensor)), key=id))


def _values(held: Any) -> list[Any]:
    items = held.values() if type(held) is dict else held if type(held) is tuple else ()
    return [x for item in items for x in (item, *_values(item if type(item) is tuple else None))]


def probes(value: Any, path: str) -> Iterator[tuple[Reader, Check]]:
    """How to tell that the state which it keeps outside Python is as it was."""
    kind: Any = type(value)
    native = native_base(kind)
    if native is torch._C.Generator:
        return  # a replay draws from it
    if issubclass(native, (*_PARTS, *_PROXIES, *CONTAINERS, weakref.ref, threading.local)):
        return
    if native in (object, types.SimpleNamespace, contextvars.ContextVar, _CACHED):
        return
    if getattr(value, "nbytes", 0) > MOST_BYTES if native is np.ndarray else False:
        raise NotReplayableError(
            f"{describe(path)} is an array too large to compare on each call",
            "Make it a tensor, or pass the part that the step uses as one.",
        )
    if hasattr(native, "__next__"):
        raise NotReplayableError(
            f"it may take from the iterator {describe(path)}", "Pass the item as an argument."
        )
    # With a `__dict__`, its pickle could be of the whole program. An annotation cannot change.
    is_small = native is np.ndarray or not kind.__dictoffset__
    if is_small and native not in (types.UnionType, types.GenericAlias) and _pickled(value):
        yield _pickled, Check.EQUAL
    else:
        yield _itself, Check.SAME


@functools.lru_cache(maxsize=1024)
def native_base(cls: type) -> type:
    """The nearest class that no `class` statement made."""

    def is_python(base: type) -> bool:
        is_open = base.__flags__ & _HEAP_TYPE and not base.__flags__ & _IMMUTABLE_TYPE
        natives = (types.BuiltinFunctionType, types.WrapperDescriptorType)
        return bool(is_open) and not any(
            isinstance(member := vars(base).get(name), natives)
            and getattr(member, "__objclass__", getattr(member, "__self__", None)) is base
            for name in ("__new__", "__init__")
        )

    return next(base for base in cls.__mro__ if not is_python(base))


def _itself(value: Any) -> Any:
    return value


def _pickled(value: Any) -> bytes | None:
    # pybind11 aborts the process if a class of its own that has no state is asked for it.
    is_pybind = type(type(value)).__name__ == "pybind11_type"
    try:
        return None if is_pybind else pickle.dumps(value)
    except Exception:
        return None


def packed(container: Any) -> bytes | None:
    """If it holds only plain values."""
    try:
        return marshal.dumps(container, 2)  # later versions depend on reference counts
    except ValueError:
        return None


def form_of(tensor: torch.Tensor) -> tuple[Any, ...]:
    strides = tensor.stride() if tensor.layout == torch.strided else None
    return tensor.device, tensor.dtype, tensor.shape, strides


def mark_of(storage: Any) -> Any:
    return getattr(storage, "mark", None)
