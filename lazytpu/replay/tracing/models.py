"""The functions in C whose reads and effects are known one by one.

A model gets the recorder and the call's arguments. It gives what `Calls.call` does, or
`NotImplemented` if it does not apply.
"""

from __future__ import annotations

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from lazytpu.replay import origins
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.live import Invocation, Role
from lazytpu.replay.observing.live_calls import LiveCall
from lazytpu.replay.observing.variables import After, Tracked, raw
from lazytpu.replay.origins import Origin
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing.purity import Args, Kwargs

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder

CACHED = type(functools.cache(len))


def call_cached(r: Recorder, function: Any, args: Args, kwargs: Kwargs) -> After | None:
    """A guard asks an `lru_cache` for the same entry, if it has had no miss since."""
    args, kwargs = [*map(r.variables.pin, args)], {k: r.variables.pin(v) for k, v in kwargs.items()}
    if (node := r.guards.objects.get(id(function))) is None:
        return None
    info, r.frame.mutes = function.cache_info(), True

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


def write_text(r: Recorder, function: Any, /, *args: Any, **kwargs: Any) -> After:
    """For a call on which nothing in the run depends."""
    file = args[0] if hasattr(function, "__objclass__") else kwargs.get("file")
    for value in (*args, *kwargs.values()):
        if type(raw(value)) not in kinds.PLAIN and not (value is file and r.registry.find(file)):
            raise NotReplayableError(
                f"it prints or writes a {type(value).__name__}",
                "Format the numbers that you want, or do that outside the function.",
            )
    call = LiveCall(r, Invocation(function, args, kwargs, Role.OUTPUT), is_direct=False)

    def finish(result: Any) -> Tracked | None:
        call.end_output()
        return r.variables.compute(len, args[1:], result) if type(result) is int else None

    return After(finish, lambda: r.refuse(NotReplayableError("its output raised an error")))


@dataclasses.dataclass
class _Warner:
    """`warnings.warn`, with the place that its `stacklevel` stood for."""

    category: type[Warning]
    file: str
    line: int
    namespace: dict[str, Any] = dataclasses.field(compare=False)

    def __call__(self, message: str) -> None:
        module = self.namespace.get("__name__", "<string>")
        shown = self.namespace.setdefault("__warningregistry__", {})
        warnings.warn_explicit(message, self.category, self.file, self.line, module, shown)


def _warn(r: Recorder, message: Any, category: Any = None, stacklevel: Any = 1) -> After:
    frame = r.frame.frame()
    for _ in range(1, r.variables.pin(stacklevel)):
        frame = frame.f_back or frame
    place = frame.f_code.co_filename, frame.f_lineno, frame.f_globals
    return write_text(r, _Warner(category or UserWarning, *place), message)


def _is_instance(r: Recorder, value: Any, classes: Any) -> None:
    """The guards cover every type. A metaclass's Python is followed, and gets a plain value."""
    r.natives.inspect(classes)
    for cls in classes if type(classes) is tuple else (classes,):
        code = getattr(kinds.member_of(type(cls), "__instancecheck__"), "__code__", None)
        if code and origins.of_file(code.co_filename) in origins.FOLLOWED_ANYWHERE:
            r.variables.pin(value)


def _address(r: Recorder, value: Any) -> None:
    """A library only tells objects apart by address, but the user may keep one."""
    node = r.guards.objects.get(id(r.variables.pin(value)))
    if node is not None and r.frame.origin is Origin.USER:
        r.guards.check(node, "id({0}) != {1}", id(value))


def _in_context(r: Recorder, variable: Any, *values: Any) -> None:
    r.variables.release_all(values)
    r.state.read(places.IN_CONTEXT, variable, None, ".get()", may_change=True)


def _map(r: Recorder, function: Any, *iterables: Any) -> Any:
    is_followed = type(function) is types.FunctionType or function is type
    return [*map(r.natives.move, iterables)] if is_followed else NotImplemented


def _in_support(r: Recorder, *args: Any) -> Any:
    """PyTorch and Python take frames for their messages, and contexts for their threads."""
    return None if r.frame.origin is Origin.SUPPORT else NotImplemented


def _nothing(r: Recorder, *args: Any) -> None:
    """It looks only at types."""


def _method(part: str, name: str, **options: bool) -> Callable[..., Any]:
    def model(r: Recorder, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(r, part), name)(*args, **kwargs, **options)

    return model


_MAPPINGS = ("builtins.dict", "collections.OrderedDict")
_OBJECTS = ("builtins.object", "builtins.type", "builtins.module", "builtins.dict", "thread._local")
MODELS: dict[str, Callable[..., Any]] = {
    **{f"{x}.{name}": _method("items", name) for x in _MAPPINGS for name in ("get", "pop")},
    **{f"{x}.setdefault": _method("items", "setdefault") for x in _MAPPINGS},
    **{f"{x}.__getitem__": _method("items", "load", is_native=True) for x in _MAPPINGS},
    **{f"{x}.__setitem__": _method("items", "store", is_native=True) for x in _MAPPINGS},
    **{f"{x}.__contains__": _method("items", "contains", is_native=True) for x in _MAPPINGS},
    **{f"{x}.__getattribute__": _method("attributes", "get", is_native=True) for x in _OBJECTS},
    **{f"{x}.__setattr__": _method("attributes", "set", is_native=True) for x in _OBJECTS},
    **{f"{x}.__delattr__": _method("attributes", "set", is_native=True) for x in _OBJECTS},
    **{f"contextvars.ContextVar.{name}": _in_context for name in ("get", "set", "reset")},
    "abc._abc_instancecheck": _nothing,
    "builtins.bool": lambda r, x=None: r.calls.truth(x) if places.base_of(x) else NotImplemented,
    "builtins.callable": _nothing,
    "builtins.delattr": _method("attributes", "set"),
    "builtins.getattr": _method("attributes", "get"),
    "builtins.globals": lambda r: r.frame.namespace(),
    "builtins.hasattr": _method("attributes", "has"),
    "builtins.id": _address,
    "builtins.isinstance": _is_instance,
    "builtins.iter": lambda r, *args: r.natives.inspect(args) if args[1:] else NotImplemented,
    "builtins.len": _method("items", "length"),
    "builtins.list.append": lambda r, holder, value: r.state.append(holder, [value]),
    "builtins.list.extend": _method("items", "extend"),
    "builtins.map": _map,
    "builtins.print": lambda r, *args, **kwargs: write_text(r, print, *args, **kwargs),
    "builtins.set.add": _method("items", "add"),
    "builtins.setattr": _method("attributes", "set"),
    "builtins.type": lambda r, *args: NotImplemented if args[1:] else None,
    "builtins.type.__instancecheck__": _nothing,
    "builtins.vars": lambda r, *args: (
        r.attributes.get(*args, "__dict__") if args else NotImplemented
    ),
    "collections.defaultdict": lambda r, *args, **kwargs: r.natives.inspect_call(args, kwargs),
    "collections.deque.append": lambda r, holder, value: r.state.append(holder, [value]),
    "contextvars.copy_context": _in_support,
    "operator.getitem": _method("items", "load"),
    "operator.setitem": _method("items", "store"),
    "sys._getframe": _in_support,
    "warnings.warn": _warn,
}
