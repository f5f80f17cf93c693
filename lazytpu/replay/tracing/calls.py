"""Decides what a call, or an operator, means for a replay.

A Python function is followed. Of a function in C, a replay either leaves it out and guards its
arguments, or makes the call again. One that is of neither kind ends the trace.
"""

import collections
import functools
import inspect
import math
import operator
import types
import warnings
from collections.abc import Callable
from typing import Any

import torch

from lazytpu.record import dispatch
from lazytpu.record.transactions.step_counts import count_step
from lazytpu.replay import frames, kinds, refuse
from lazytpu.replay.kinds import ITEM, MISSING
from lazytpu.replay.observing.live_calls import LiveCall, is_live_method
from lazytpu.replay.observing.registers import After, Part, Tracked, flattened, raw
from lazytpu.replay.tracing import natives
from lazytpu.replay.tracing.natives import Args, Kwargs
from lazytpu.tape.listener import Role
from lazytpu.tape.tape import state

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TAKE_SEQUENCES = (sum, min, max, math.fsum, math.prod, operator.contains)
_JOINING = (operator.add, operator.iadd, operator.mul)
_JOINED = [(first, second) for first in (list, tuple) for second in (list, tuple, int)]
#: What a Python subclass makes of one of these, it makes by calls that are followed.
_EMPTY_AT_FIRST = (dict, list, set, tuple, collections.deque, BaseException, torch.Tensor)
_CACHED = type(functools.cache(len))


class Calls(Part):
    """A method gives the result's `Tracked`, an `After`, or anything else for neither."""

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        function = self.natives.resolve(function)
        kind: Any = type(function)
        if function is dispatch.call or isinstance(function, natives.OPERATORS):
            op, *args = args if function is dispatch.call else [function, *args]
            return self.tensors.call_operator(op, args, kwargs)
        if function is count_step:  # it is like an op on CPU tensors
            return self.tensors.call(function, function.__name__, args, kwargs)
        if kind is types.FunctionType:
            return self._python(function, args, kwargs)
        if kind is types.MethodType:
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if hook := kinds.python_hook(kind, "__call__"):
            return self._python(hook, [function, *args], kwargs)
        if isinstance(function, type):
            return self._construct(function, args, kwargs)
        if kinds.is_constant(function) or hasattr(function, "__code__"):  # as Cython's have
            return self._native(function, args, kwargs)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            return self._native(natives.unbound(function), [function.__self__, *args], kwargs)
        if kind is _CACHED:
            return self._cached(function, args, kwargs)
        self.natives.move(function)
        if isinstance(function, functools.partial):
            first, named = self.spread(function.args, function.keywords)
            return self.call(function.func, [*first, *args], named | kwargs)
        if isinstance(function, staticmethod):
            return self.call(function.__func__, args, kwargs)
        name = ".".join(function.__reduce__()[1]) if kind is operator.attrgetter else ""
        if name.isidentifier():
            return self.access.get(args[0], name)
        return self._native(kind.__call__, args, kwargs)

    def spread(self, args: Any, kwargs: Any) -> tuple[Args, Kwargs]:
        """For `f(*args, **kwargs)`, where they are a tuple or a list, and a dictionary."""
        read, find = functools.partial(self.state.read, ITEM), self.variables.find
        if type(args) is list and (size := self.state.length(args)):
            listed = [read(args, i) for i in range(self.variables.pin(size))]
        else:
            listed = kinds.contents_of(self.natives.move(args))
        self.state.guard_keys(kwargs)
        return list(map(find, listed)), {x: find(read(kwargs, x)) for x in kwargs}

    def _python(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> Any:
        """A variable that becomes a plain parameter is followed into the new frame."""
        code, frame, recorder = function.__code__, self.recorder.frame, self.recorder
        may_be_live = args and type(args[0]) not in recorder.opened and not state.tape.tracing
        is_live = may_be_live and is_live_method(function.__name__, args[0])
        if is_live and self.guards.node(function):
            self.guards.hold(function)
            live = LiveCall(self, Role.UPDATE, (function, args, kwargs))
            return live.after(live.end_function)
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        slots = [*range(code.co_argcount), *[None] * len(args)][: len(args)]
        slots += [names.index(x) if x in names[code.co_posonlyargcount :] else None for x in kwargs]
        frame.callee, frame.passing = function, {}
        for slot, value in zip(slots, (*args, *kwargs.values()), strict=True):
            if slot is None or code.co_flags & _RESUMABLE or names[slot] in code.co_cellvars:
                self.variables.release(value)
            elif type(value) is Tracked:
                frame.passing[slot] = value

    def _construct(self, cls: type, args: Args, kwargs: Kwargs) -> Any:
        self.guards.guard_class(cls)
        native = kinds.native_base(cls)
        hooks = (kinds.member_of(cls, name) for name in ("__new__", "__init__"))
        is_python = any(isinstance(hook, types.FunctionType | staticmethod) for hook in hooks)
        if native is object or (is_python and issubclass(native, _EMPTY_AT_FIRST)):
            return self.variables.release_all((*args, *kwargs.values()))
        given = [*map(self.variables.release, args)] if is_python else args
        return self._native(native, given, kwargs)

    def _native(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        name, given = natives.name_of(function, args), [*args, *kwargs.values()]
        model = MODELS.get(name)
        if model and (outcome := model(self, *args, **kwargs)) is not NotImplemented:
            return outcome
        if name.startswith("torch."):
            return self.tensors.call_native(function, name, args, kwargs)
        if function in natives.ARITHMETIC or isinstance(function, natives.NUMPYS):
            return self.arithmetic(function, args, kwargs)
        if name.startswith("io.") and name.endswith((".write", ".flush")):
            return self._write_text(function, *args)
        if name in natives.MOVING:
            return [*map(self.natives.move, given)]
        natives.require(function, name)
        return self.natives.inspect_call(given, natives.is_reflecting(name, args))

    def arithmetic(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """An operator, or a function of numbers."""
        takes_sequences = isinstance(function, natives.NUMPYS) or function in _TAKE_SEQUENCES
        takes_any = takes_sequences or function in (format, repr, str)
        if not takes_any and any(isinstance(x, torch.Tensor) for x in args):
            return self.tensors.call(function, f"__{function.__name__.strip('_')}__", args, kwargs)
        if function in _JOINING and tuple(map(type, args)) in _JOINED:
            if function is operator.iadd and type(args[0]) is list and type(args[1]) is not int:
                return self.access.extend(*args)
            return [*map(self.natives.move, args)]
        operands = [self._operand(x, takes_sequences) for x in args]
        if kwargs or any(x is MISSING for x in operands):
            return self.natives.inspect_call([*args, *kwargs.values()])
        tracked = [x for x in flattened(operands) if type(x) is Tracked]
        if function is float and tracked and type(tracked[0].value) is float:
            return tracked[0]
        self.recorder.frame.mutes, pin_all = True, functools.partial(self.natives.inspect, tracked)

        def compute(result: Any) -> Tracked | None:
            is_variable = type(result) in kinds.VARIABLE
            return self.variables.compute(function, operands, result) if is_variable else pin_all()

        return tracked and After(compute, pin_all)

    def _operand(self, value: Any, takes_sequences: bool) -> Any:
        """A plain value, a `Tracked` or a tuple of those, or else `MISSING`."""
        if type(value) is tuple or (takes_sequences and type(value) in natives.SEQUENCES):
            value = tuple(map(self.variables.find, self.natives.move(value)))
        is_plain = all(type(x) is Tracked or type(x) in kinds.PLAIN for x in flattened([value]))
        return value if is_plain else MISSING

    def truth(self, value: Any) -> None:
        """For a branch on it."""
        if type(value) is Tracked and type(value.value) is not bool:
            value = self.variables.compute(bool, [value], bool(value.value))
        if kinds.base_of(value := self.natives.resolve(value)):
            self.recorder.frame.inspects = True
            self.state.test_truth(value)
        elif hasattr(type(value), "__bool__") or hasattr(type(value), "__len__"):
            self.natives.inspect_call([value])

    def _cached(self, function: Any, args: Args, kwargs: Kwargs) -> After | None:
        """A guard asks an `lru_cache` for the same entry, if it has had no miss since."""
        args = [*map(self.variables.pin, args)]
        kwargs = {name: self.variables.pin(value) for name, value in kwargs.items()}
        if (node := self.guards.node(function)) is None:
            return None
        info, self.recorder.frame.mutes = function.cache_info(), True

        def guard(result: Any) -> None:
            if function.cache_info().misses != info.misses:
                refuse(f"it adds to the cache of `{function.__qualname__}`")
            if function.__module__ != "typing":  # any import adds to its caches, harmlessly
                self.guards.check(node, "{0}.cache_info()[1:] != {1}", info[1:])
            self.guards.hold((*args, *kwargs.values()))
            found = self.guards.read(node, "{1}({0})", result, "()", lambda f: f(*args, **kwargs))
            self.guards.check_value(found) if type(result) in kinds.VARIABLE else None

        return After(guard)

    def _write_text(self, function: Any, /, *args: Any, **kwargs: Any) -> After:
        """For a call on which nothing in the run depends."""
        file = args[0] if hasattr(function, "__objclass__") else kwargs.get("file")
        for value in (x for x in (*args, *kwargs.values()) if type(raw(x)) not in kinds.PLAIN):
            if not (value is file and self.registry.find(file)):
                advice = "Format the numbers that you want, or do that outside the function."
                refuse(f"it prints or writes a {type(value).__name__}", advice)
        call = LiveCall(self, Role.OUTPUT, (function, args, kwargs), is_direct=False)

        def finish(result: Any) -> Tracked | None:
            self.recorder.live_call = None
            self.recorder.add(call.statement, is_in_order=True)
            return self.variables.compute(len, args[1:], result) if type(result) is int else None

        return call.after(finish)

    def _warn(self, message: Any, category: Any = None, stacklevel: Any = 1) -> After:
        """A replay gives the warning at the line that its `stacklevel` stood for."""
        frame = self.recorder.frame.frame()
        for _ in range(1, self.variables.pin(stacklevel)):
            frame = frame.f_back or frame
        place = category or UserWarning, frame.f_code.co_filename, frame.f_lineno
        return self._write_text(functools.partial(_warn_at, frame.f_globals, *place), message)

    def _is_instance(self, value: Any, classes: Any) -> None:
        """The guards cover every type. A metaclass's Python is followed, and gets a plain value."""
        self.natives.inspect(classes)
        for cls in classes if type(classes) is tuple else (classes,):
            hook = kinds.python_hook(type(cls), "__instancecheck__")
            origin = hook and frames.origin_of_file(hook.__code__.co_filename)
            if origin in frames.FOLLOWED_ANYWHERE:
                self.variables.pin(value)

    def _address(self, value: Any) -> None:
        """A library only tells objects apart by address, but the user may keep one."""
        node = self.guards.node(self.variables.pin(value))
        if node and self.recorder.frame.origin is frames.USER:
            self.guards.check(node, "id({0}) != {1}", id(value))

    def _in_context(self, variable: Any, *values: Any) -> None:
        self.variables.release_all(values)
        self.state.read(kinds.IN_CONTEXT, variable, None, ".get()")

    def _map(self, function: Any, *iterables: Any) -> Any:
        is_followed = type(function) is types.FunctionType or function is type
        return [*map(self.natives.move, iterables)] if is_followed else NotImplemented

    def _make_wrapper(self, cls: type, *args: Any, **kwargs: Any) -> Any:
        """A wrapper subclass has no data, and its class's Python is followed, unless PyTorch's."""
        if self.recorder.frame.origin not in frames.FOLLOWED_ANYWHERE:
            return NotImplemented
        self.guards.guard_class(cls)
        return self.natives.inspect([*args, *kwargs.values()])

    def _in_support(self, *args: Any) -> Any:
        """PyTorch and Python take frames for their messages, and contexts for their threads."""
        return None if self.recorder.frame.origin is frames.SUPPORT else NotImplemented


def _warn_at(namespace: Any, category: Any, file: str, line: int, message: str) -> None:
    module = namespace.get("__name__", "<string>")
    shown = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, module, shown)


def _method(name: str, **options: bool) -> Callable[..., Any]:
    return lambda r, *args, **kwargs: getattr(r.access, name)(*args, **kwargs, **options)


_MAPPINGS = ("builtins.dict", "collections.OrderedDict")
_OWNERS = (*_MAPPINGS, "builtins.object", "builtins.type", "builtins.module", "thread._local")
#: The methods of `Access` that stand for those classes' special methods, and for other functions.
_HOOKS = {"getitem": "load", "setitem": "store", "contains": "contains", "getattribute": "get"}
_HOOKS |= {"setattr": "set", "delattr": "set"}
_ACCESSES = {
    **{f"{x}.{name}": name for x in _MAPPINGS for name in ("pop", "setdefault")},
    **{f"{x}.get": "get_item" for x in _MAPPINGS},
    **{"builtins.getattr": "get", "builtins.hasattr": "has", "builtins.len": "length"},
    **{"builtins.setattr": "set", "builtins.delattr": "set", "builtins.set.add": "add"},
    **{"operator.getitem": "load", "operator.setitem": "store", "builtins.list.extend": "extend"},
}
#: These look only at types.
_OF_TYPES = ("abc._abc_instancecheck", "builtins.callable", "builtins.type.__instancecheck__")
#: The functions in C whose reads and effects are known one by one. A model gives what `Calls.call`
#: does, or `NotImplemented` if it does not apply.
MODELS: dict[str, Callable[..., Any]] = {
    **{f"{x}.__{y}__": _method(_HOOKS[y], is_native=True) for x in _OWNERS for y in _HOOKS},
    **{name: _method(method) for name, method in _ACCESSES.items()},
    "builtins.list.append": lambda r, holder, value: r.state.append(holder, value),
    "collections.deque.append": lambda r, holder, value: r.state.append(holder, value),
    "builtins.globals": lambda r: r.recorder.frame.namespace(),
    **dict.fromkeys(_OF_TYPES, lambda r, *args: None),
    **{f"contextvars.ContextVar.{name}": Calls._in_context for name in ("get", "set", "reset")},
    "builtins._make_wrapper_subclass": Calls._make_wrapper,
    "builtins.bool": lambda r, x=None: r.calls.truth(x) if kinds.base_of(x) else NotImplemented,
    "builtins.id": Calls._address,
    "builtins.isinstance": Calls._is_instance,
    "builtins.iter": lambda r, *args: r.natives.inspect(args) if args[1:] else NotImplemented,
    "builtins.map": Calls._map,
    "builtins.print": lambda r, *args, **kwargs: r._write_text(print, *args, **kwargs),
    "builtins.type": lambda r, *args: NotImplemented if args[1:] else None,
    "builtins.vars": lambda r, *x: r.access.get(*x, "__dict__") if x else NotImplemented,
    "collections.defaultdict": lambda r, *x, **named: r.natives.inspect_call([x, named]),
    "contextvars.copy_context": Calls._in_support,
    "sys._getframe": Calls._in_support,
    "warnings.warn": Calls._warn,
}
