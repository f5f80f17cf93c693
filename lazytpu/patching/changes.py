"""The kinds of change that a patch is made of. Each knows how to undo itself.

A target is written `"module:attribute.path"`, and is looked up only when the change is made.
"""

import functools
import inspect
import operator
import threading
import warnings
from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from importlib import import_module
from types import ClassMethodDescriptorType
from typing import Any, Self

import torch

from lazytpu.errors import LazyTPUWarning
from lazytpu.patching import versions

AnyFunc = Callable[..., Any]
Kernels = Mapping[Any, AnyFunc]
"""By aten overload, or by its name."""

_ABSENT = object()
_lock = threading.RLock()


class MissingTargetError(ImportError):
    def __init__(self, target: str) -> None:
        package = target.partition(":")[0].partition(".")[0]
        version = versions.imported(package)
        release = f"{package} {version}" if version else f"this version of {package}"
        super().__init__(
            f"lazytpu needs {target.replace(':', '.')}, which {release} does not have. "
            "lazytpu's README lists the versions tested."
        )


def find(target: str) -> Any:
    module, _, path = target.partition(":")
    try:
        found: Any = import_module(module)
    except ModuleNotFoundError as error:
        if not f"{module}.".startswith(f"{error.name}."):
            raise  # the module is there, and something that it imports is not
        raise MissingTargetError(target) from None
    for name in filter(None, path.split(".")):
        if (found := getattr(found, name, _ABSENT)) is _ABSENT:
            raise MissingTargetError(target)
    return found


@dataclass(eq=False)
class Change:
    target: str
    undone_by: str
    """In words, for the docs."""
    make: Callable[..., None]
    """Gets a stack for what undoes it, the target's owner and name, and the patch's context."""
    is_new: bool = False
    """Whether the change creates its target."""
    is_dispensable: bool = False
    """Whether results stay right without it. See `report_missing`."""
    added_in: str = ""
    removed_in: str = ""
    _undo: ExitStack | None = None

    def since(self, version: str) -> Self:
        """Says that older releases of the target's package lack the target."""
        self.added_in = version
        return self

    def before(self, version: str) -> Self:
        """Says that this release and later ones lack the target."""
        self.removed_in = version
        return self

    @property
    def module(self) -> str:
        return self.target.partition(":")[0]

    @property
    def package(self) -> str:
        return self.module.partition(".")[0]

    @property
    def is_made(self) -> bool:
        return self._undo is not None

    def apply(self, *context: Any) -> None:
        """Makes the change once. A failure undoes it, and the next call tries again."""
        path, _, name = self.target.partition(":")[2].rpartition(".")
        owner = f"{self.module}:{path}"
        try:  # before the lock is taken, since an import may wait for a thread that wants it
            find(owner if self.is_new else self.target)
        except MissingTargetError:
            return self.report_missing()
        with _lock:
            if self.is_made:
                return
            try:
                self._undo = ExitStack()
                self.make(self._undo, find(owner), name, *context)
            except BaseException:
                self.undo()
                raise

    def report_missing(self) -> None:
        """A missing target is an error, except in the releases that are known to lack it.

        In a release that has not been tested, a dispensable change only warns.
        """
        found = versions.parsed(versions.imported(self.package))
        is_too_new = self.removed_in and found >= versions.parsed(self.removed_in)
        if found < versions.parsed(self.added_in) or is_too_new:
            return
        error = MissingTargetError(self.target)
        if not self.is_dispensable or versions.is_tested(self.package):
            raise error from None
        warnings.warn(f"{error} It goes on without that patch.", LazyTPUWarning, stacklevel=1)

    def undo(self) -> None:
        with _lock:
            stack, self._undo = self._undo, None
            if stack is not None:
                stack.close()


def _assign(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    before = vars(owner).get(name, _ABSENT)

    @undo.callback
    def restore() -> None:
        if vars(owner).get(name, _ABSENT) is not value:
            return  # another library has replaced ours since, or the module was reloaded
        if before is _ABSENT:
            delattr(owner, name)
        else:
            setattr(owner, name, before)

    setattr(owner, name, value)


def assigned(owner: Any, name: str, value: Any) -> ExitStack:
    """Sets an attribute of one object until the `with` block ends."""
    _assign(undo := ExitStack(), owner, name, value)
    return undo


def derive(target: str, make: Callable[[Any], Any]) -> Change:
    """Replaces an attribute with `make(original)`."""

    def change(undo: ExitStack, owner: Any, name: str) -> None:
        _assign(undo, owner, name, make(getattr(owner, name)))

    return Change(target, "restoring the original", change)


def replace(target: str, value: Any) -> Change:
    return derive(target, lambda _: value)


def add(target: str, value: Any) -> Change:
    """Gives a class or module an attribute that it does not have."""
    assign = functools.partial(_assign, value=value)
    return Change(target, "deleting the attribute", assign, is_new=True)


def wrap(target: str, wrapper: AnyFunc) -> Change:
    """Sends the calls of a function or method to `wrapper(*context, original, *args, **kwargs)`."""

    def change(undo: ExitStack, owner: Any, name: str, *context: Any) -> None:
        defined, original = inspect.getattr_static(owner, name, None), getattr(owner, name)
        kind = type(defined)
        if kind is classmethod:
            original = original.__func__
        elif kind is ClassMethodDescriptorType:  # one written in C
            kind, original = classmethod, defined

        @functools.wraps(original, updated=() if isinstance(original, type) else ("__dict__",))
        def patched(*args: Any, **kwargs: Any) -> Any:
            return wrapper(*context, original, *args, **kwargs)

        # Pickle looks a function up by these, and the original may have had another home.
        if isinstance(owner, type):
            patched.__module__ = owner.__module__
            patched.__qualname__ = f"{owner.__qualname__}.{name}"
        elif inspect.ismodule(owner):
            patched.__module__, patched.__qualname__ = owner.__name__, name
        # Dynamo keeps its cache, and its limit on recompiles, for each code object.
        patched.__code__ = patched.__code__.replace()  # type: ignore[attr-defined]
        is_bound_otherwise = kind in (classmethod, staticmethod)
        _assign(undo, owner, name, kind(patched) if is_bound_otherwise else patched)

    return Change(target, "restoring the original", change)


class _Builtin:
    """A wrapper that equals its original, because PyTorch keeps tables by function. Some are made
    before the patch and some after, and `__torch_function__` is given the original."""

    def __init__(self, original: AnyFunc, wrapper: AnyFunc) -> None:
        functools.update_wrapper(self, original)
        self._original, self._wrapper = original, wrapper

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._wrapper(self._original, *args, **kwargs)

    def __eq__(self, other: object) -> bool:
        return self._original == (other._original if isinstance(other, _Builtin) else other)

    def __hash__(self) -> int:
        return hash(self._original)

    def __reduce__(self) -> Any:
        recipe = self._original.__reduce__()
        # Pickling by name would find this wrapper, and not the original.
        return (operator.getitem, ((self._original,), 0)) if isinstance(recipe, str) else recipe

    def __repr__(self) -> str:
        return repr(self._original)


def wrap_builtin(target: str, wrapper: AnyFunc) -> Change:
    """`wrap`, for one of PyTorch's C functions."""

    def change(undo: ExitStack, owner: Any, name: str) -> None:
        patched = _Builtin(original := getattr(owner, name), wrapper)
        scriptable = torch.jit._builtins._get_builtin_table()
        if id(original) in scriptable:
            scriptable[id(patched)] = scriptable[id(original)]
            undo.callback(scriptable.pop, id(patched))
        _assign(undo, owner, name, patched)

    return Change(target, "restoring the original", change)


def append(target: str, item: Any) -> Change:
    """Adds an item to a list."""

    def change(undo: ExitStack, owner: Any, name: str) -> None:
        items = getattr(owner, name)
        items.append(item)
        undo.callback(items.remove, item)

    return Change(target, "removing the entry", change)


def put(target: str, key: Any, value: Any) -> Change:
    """Sets an entry of a mapping."""

    def change(undo: ExitStack, owner: Any, name: str) -> None:
        entries = getattr(owner, name)
        if key in entries:
            undo.callback(entries.update, {key: entries[key]})
        else:
            undo.callback(entries.pop, key, None)
        entries[key] = value

    return Change(target, "restoring the entry", change)


def hook(target: str, callback: AnyFunc) -> Change:
    """Passes a callback to one of PyTorch's functions that return a removable handle."""

    def change(undo: ExitStack, owner: Any, name: str, *context: Any) -> None:
        bound = functools.partial(callback, *context) if context else callback
        undo.callback(getattr(owner, name)(bound).remove)

    return Change(target, "removing the hook", change)


def call(target: str, do: Callable[[Any], Any], undo: Callable[[Any], Any] | None = None) -> Change:
    """For a change of no other kind. Both functions get the target."""

    def change(stack: ExitStack, owner: Any, name: str) -> None:
        do(found := getattr(owner, name))
        if undo is not None:
            stack.callback(undo, found)

    return Change(target, "a call that reverses it" if undo else "", change)


def clear_cache(target: str) -> Change:
    """Makes a `functools.cache` forget the answers that it gave before the patch, or during it."""
    return call(target, clear := operator.methodcaller("cache_clear"), clear)


def kernels(key: str, table: Kernels | Callable[[], Kernels], overrides: bool = False) -> Change:
    """Registers aten kernels for a dispatch key. A table that is slow to make can be a function."""

    def register(library: Any) -> None:
        for op, kernel in (table() if callable(table) else table).items():
            # PyTorch takes a kernel for any name, in case such an op is defined later.
            if isinstance(op, str) and not torch._C._dispatch_has_kernel(f"aten::{op}"):
                raise MissingTargetError(f"torch:ops.aten.{op}")
            with warnings.catch_warnings(action="ignore") if overrides else nullcontext():
                library.impl(op, kernel, key)

    return _in_library("aten", register)


def fallback(key: str, kernel: AnyFunc) -> Change:
    """Registers the kernel of all the ops that have none for a dispatch key."""
    return _in_library("_", lambda library: library.fallback(kernel, key))


@functools.cache
def late_kernels(namespace: str) -> torch.library.Library:
    """Takes the kernels of ops that are found after their patch was applied. They stay."""
    return torch.library.Library(namespace, "IMPL")


def _in_library(namespace: str, register: Callable[[Any], None]) -> Change:
    def change(undo: ExitStack, owner: Any, name: str) -> None:
        library = getattr(owner, name)(namespace, "IMPL")
        undo.callback(library._destroy)
        register(library)

    return Change("torch.library:Library", "unregistering the kernels", change)
