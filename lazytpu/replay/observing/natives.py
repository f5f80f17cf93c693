"""Which functions written in C give the same for the same arguments, or only write output."""

import functools
import types
from typing import Any

_PURE_MODULES = {
    *("abc", "bisect", "builtins", "cmath", "collections", "contextvars", "functools", "gc"),
    *("heapq", "itertools", "json", "math", "numpy", "operator", "optree", "re", "sre", "string"),
    *("struct", "sys", "thread", "torch", "types", "typing", "warnings", "weakref"),
}
_IMPURE = {
    *("breakpoint", "from_file", "fromfile", "getrefcount", "globals", "input", "open", "seed"),
    *("start_joinable_thread", "start_new_thread", "__import__"),
}
_HARMLESS = frozenset({"io.flush", "io.write", "posix.fspath", "posix.getpid"})


def is_pure(function: Any) -> bool:
    return _is_pure(module_of(function), function.__name__)


@functools.lru_cache(maxsize=4096)
def _is_pure(module: str, name: str) -> bool:
    return f"{module}.{name}" in _HARMLESS or (module in _PURE_MODULES and name not in _IMPURE)


def module_of(function: Any) -> str:
    """The top-level module, without the underscore of one that stands behind another."""
    module, owner = getattr(function, "__module__", None), getattr(function, "__self__", None)
    if module is None and type(owner) is not types.ModuleType:
        cls: Any = owner if issubclass(type(owner), type) else type(owner)
        module = _home(cls, function.__name__)
    return str(module or getattr(owner, "__name__", "")).partition(".")[0].lstrip("_")


@functools.lru_cache(maxsize=4096)
def _home(cls: type, name: str) -> str:
    natives = (types.MethodDescriptorType, types.ClassMethodDescriptorType, types.BuiltinMethodType)
    owners = (base for base in cls.__mro__ if isinstance(vars(base).get(name), natives))
    return next(owners, object).__module__
