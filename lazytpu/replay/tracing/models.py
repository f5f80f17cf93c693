"""The functions in C whose reads and effects are known one by one.

A model takes a part of the recorder and the call's arguments. It gives what `Calls.call` does, or
`NotImplemented` if it does not apply.
"""

import functools
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

from lazytpu.replay import origins
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import After, Tracked, raw
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing.purity import Args, Kwargs
from lazytpu.tape.listener import Role

CACHED = type(functools.cache(len))


def apply(r: Part, name: str, args: Args, kwargs: Kwargs) -> Any:
    owner, _, method = name.rpartition(".")
    if owner in _NATIVE_OWNERS and method in _HOOKS:
        return operator.attrgetter(_HOOKS[method])(r)(*args, is_native=True)
    if name in _METHODS:
        return operator.attrgetter(_METHODS[name])(r)(*args, **kwargs)
    return _MODELS[name](r, *args, **kwargs) if name in _MODELS else NotImplemented


def call_cached(r: Part, function: Any, args: Args, kwargs: Kwargs) -> After | None:
    """A guard asks an `lru_cache` for the same entry, if it has had no miss since."""
    args, kwargs = [*map(r.variables.pin, args)], {k: r.variables.pin(v) for k, v in kwargs.items()}
    if (node := r.guards.node(function)) is None:
        return None
    info, r.recorder.frame.mutes = function.cache_info(), True

    def guard(result: Any) -> None:
        if function.cache_info().misses != info.misses:
            raise NotReplayableError(f"it adds to the cache of `{function.__qualname__}`")
        if function.__module__ != "typing":  # any import adds to its caches, and a miss is harmless
            r.guards.check(node, "{0}.cache_info()[1:] != {1}", info[1:])
        r.guards.hold((*args, *kwargs.values()))
        found = r.guards.read(node, "{1}({0})", result, "()", lambda f: f(*args, **kwargs))
        if type(result) in kinds.VARIABLE:
            r.guards.check_value(found)

    return After(guard)


def write_text(r: Part, function: Any, /, *args: Any, **kwargs: Any) -> After:
    """For a call on which nothing in the run depends."""
    file = args[0] if hasattr(function, "__objclass__") else kwargs.get("file")
    for value in (*args, *kwargs.values()):
        if type(raw(value)) not in kinds.PLAIN and not (value is file and r.registry.find(file)):
            advice = "Format the numbers that you want, or do that outside the function."
            raise NotReplayableError(f"it prints or writes a {type(value).__name__}", advice)
    call = LiveCall(r, function, args, kwargs, Role.OUTPUT, is_direct=False)

    def finish(result: Any) -> Tracked | None:
        call.end_output()
        return r.variables.compute(len, args[1:], result) if type(result) is int else None

    return call.after(finish)


class _Warner(tuple[Any, ...]):
    """`warnings.warn`, as its category and the file and line that its `stacklevel` stood for."""

    namespace: dict[str, Any]

    def __call__(self, message: str) -> None:
        shown = self.namespace.setdefault("__warningregistry__", {})
        (category, file, line), module = self, self.namespace.get("__name__", "<string>")
        warnings.warn_explicit(message, category, file, line, module, shown)


def _warn(r: Part, message: Any, category: Any = None, stacklevel: Any = 1) -> After:
    frame = r.recorder.frame.frame()
    for _ in range(1, r.variables.pin(stacklevel)):
        frame = frame.f_back or frame
    warner = _Warner((category or UserWarning, frame.f_code.co_filename, frame.f_lineno))
    warner.namespace = frame.f_globals
    return write_text(r, warner, message)


def _is_instance(r: Part, value: Any, classes: Any) -> None:
    """The guards cover every type. A metaclass's Python is followed, and gets a plain value."""
    r.natives.inspect(classes)
    for cls in classes if type(classes) is tuple else (classes,):
        hook = kinds.python_hook(type(cls), "__instancecheck__")
        if hook and origins.of_file(hook.__code__.co_filename) in origins.FOLLOWED_ANYWHERE:
            r.variables.pin(value)


def _address(r: Part, value: Any) -> None:
    """A library only tells objects apart by address, but the user may keep one."""
    node = r.guards.node(r.variables.pin(value))
    if node and r.recorder.frame.origin is origins.Origin.USER:
        r.guards.check(node, "id({0}) != {1}", id(value))


def _in_context(r: Part, variable: Any, *values: Any) -> None:
    r.variables.release_all(values)
    r.state.read(places.IN_CONTEXT, variable, None, ".get()", may_change=True)


def _map(r: Part, function: Any, *iterables: Any) -> Any:
    is_followed = type(function) is types.FunctionType or function is type
    return [*map(r.natives.move, iterables)] if is_followed else NotImplemented


def _in_support(r: Part, *args: Any) -> Any:
    """PyTorch and Python take frames for their messages, and contexts for their threads."""
    return None if r.recorder.frame.origin is origins.Origin.SUPPORT else NotImplemented


_MAPPINGS = ("builtins.dict", "collections.OrderedDict")
_NATIVE_OWNERS = (
    *_MAPPINGS,
    "builtins.object",
    "builtins.type",
    "builtins.module",
    "thread._local",
)
#: The part's method for each special method of those classes.
_HOOKS = {
    **{"__getitem__": "items.load", "__setitem__": "items.store", "__contains__": "items.contains"},
    **{"__getattribute__": "attributes.get"},
    **{"__setattr__": "attributes.set", "__delattr__": "attributes.set"},
}
#: The functions that do just what a part's method is for.
_METHODS = {
    **{f"{x}.{name}": f"items.{name}" for x in _MAPPINGS for name in ("get", "pop", "setdefault")},
    **{"builtins.getattr": "attributes.get", "builtins.hasattr": "attributes.has"},
    **{"builtins.setattr": "attributes.set", "builtins.delattr": "attributes.set"},
    **{"operator.getitem": "items.load", "operator.setitem": "items.store"},
    **{"builtins.list.append": "state.append", "collections.deque.append": "state.append"},
    **{"builtins.list.extend": "items.extend", "builtins.set.add": "items.add"},
    **{"builtins.len": "items.length", "builtins.globals": "recorder.frame.namespace"},
}
#: These look only at types.
_OF_TYPES = ("abc._abc_instancecheck", "builtins.callable", "builtins.type.__instancecheck__")
_MODELS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(_OF_TYPES, lambda r, *args: None),
    **{f"contextvars.ContextVar.{name}": _in_context for name in ("get", "set", "reset")},
    "builtins.bool": lambda r, x=None: r.calls.truth(x) if places.base_of(x) else NotImplemented,
    "builtins.id": _address,
    "builtins.isinstance": _is_instance,
    "builtins.iter": lambda r, *args: r.natives.inspect(args) if args[1:] else NotImplemented,
    "builtins.map": _map,
    "builtins.print": lambda r, *args, **kwargs: write_text(r, print, *args, **kwargs),
    "builtins.type": lambda r, *args: NotImplemented if args[1:] else None,
    "builtins.vars": lambda r, *x: r.attributes.get(*x, "__dict__") if x else NotImplemented,
    "collections.defaultdict": lambda r, *x, **named: r.natives.inspect_call([x, named]),
    "contextvars.copy_context": _in_support,
    "sys._getframe": _in_support,
    "warnings.warn": _warn,
}
