"""Decides what a call, or an operator, means for a replay.

A Python function is followed. Of a function in C, a replay either leaves it out and guards its
arguments, or makes the call again. One that is of neither kind ends the trace.
"""

from __future__ import annotations

import collections
import functools
import inspect
import math
import operator
import types
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.places import ITEM, MISSING
from lazytpu.replay.observing.variables import After, Tracked, leaves_of
from lazytpu.replay.tracing import models, purity
from lazytpu.replay.tracing.purity import Args, Kwargs

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TAKE_SEQUENCES = (sum, min, max, math.fsum, math.prod, operator.contains)
_JOINING = (operator.add, operator.iadd, operator.mul)
#: What a Python subclass makes of one of these, it makes by calls that are followed.
_EMPTY_AT_FIRST = (dict, list, set, tuple, collections.deque, BaseException, torch.Tensor)


class Calls:
    """A method gives the result's `Tracked`, an `After`, or anything else for neither."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._natives, self._tensors = recorder, recorder.natives, recorder.tensors
        self._state, self._variables = recorder.state, recorder.variables

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        function = self._natives.behind_proxy(self._variables.pin(function))
        kind: Any = type(function)
        if kind is types.FunctionType:
            return self._python(function, args, kwargs)
        if kind is types.MethodType:
            return self.call(function.__func__, [function.__self__, *args], kwargs)
        if isinstance(function, purity.OPERATORS):
            return self._tensors.call_operator(function, args, kwargs)
        if type(hook := kinds.member_of(kind, "__call__")) is types.FunctionType:
            return self._python(hook, [function, *args], kwargs)
        if isinstance(function, type):
            return self._construct(function, args, kwargs)
        if kinds.is_constant(function) or hasattr(function, "__code__"):  # as Cython's have
            return self._native(function, args, kwargs)
        if kind in (types.BuiltinMethodType, types.MethodWrapperType):
            return self._native(purity.unbound(function), [function.__self__, *args], kwargs)
        if kind is models.CACHED:
            return models.call_cached(self._recorder, function, args, kwargs)
        self._natives.move(function)
        if isinstance(function, functools.partial):
            first, named = self.spread(function.args, function.keywords)
            return self.call(function.func, [*first, *args], named | kwargs)
        if isinstance(function, staticmethod):
            return self.call(function.__func__, args, kwargs)
        if (
            kind is operator.attrgetter
            and (name := ".".join(function.__reduce__()[1])).isidentifier()
        ):
            return self._recorder.attributes.get(args[0], name)
        return self._native(kind.__call__, args, kwargs)

    def call_with_unknown(self, function: Any, args: Any, kwargs: Kwargs) -> None:
        """For `f(*args)` with an iterator, whose items show only if `f` is Python's."""
        self._natives.move(args)
        self._variables.release_all(kwargs.values())
        if not isinstance(getattr(function, "__func__", function), types.FunctionType):
            self._natives.inspect_call([function, args], kwargs)

    def spread(self, args: Any, kwargs: Any) -> tuple[Args, Kwargs]:
        """For `f(*args, **kwargs)`, where they are a tuple or a list, and a dictionary."""
        state, find = self._state, self._variables.find
        if type(args) is list and (size := state.length(args)):
            listed = [state.read(ITEM, args, i) for i in range(self._variables.pin(size))]
        else:
            listed = places.contents_of(self._natives.move(args))
        state.guard_keys(kwargs)
        return list(map(find, listed)), {x: find(state.read(ITEM, kwargs, x)) for x in kwargs}

    def _python(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> Any:
        """A variable that becomes a plain parameter is followed into the new frame."""
        if (outcome := self._tensors.call_python(function, args, kwargs)) is not NotImplemented:
            return outcome
        code, tags = function.__code__, {}
        names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
        slots = [*range(code.co_argcount), *[None] * len(args)][: len(args)]
        slots += [names.index(x) if x in names[code.co_posonlyargcount :] else None for x in kwargs]
        for slot, value in zip(slots, (*args, *kwargs.values()), strict=True):
            if slot is None or code.co_flags & _RESUMABLE or names[slot] in code.co_cellvars:
                self._variables.release(value)
            elif type(value) is Tracked:
                tags[slot] = value
        self._recorder.frame.callee, self._recorder.frame.passing = function, tags
        return None

    def _construct(self, cls: type, args: Args, kwargs: Kwargs) -> Any:
        self._recorder.guards.guard_class(cls)
        native, hooks = (
            kinds.native_base(cls),
            (kinds.member_of(cls, x) for x in ("__new__", "__init__")),
        )
        is_python = any(isinstance(hook, types.FunctionType | staticmethod) for hook in hooks)
        if native is object or (is_python and issubclass(native, _EMPTY_AT_FIRST)):
            return self._variables.release_all((*args, *kwargs.values()))
        return self._native(
            native, [*map(self._variables.release, args)] if is_python else args, kwargs
        )

    def _native(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        name = purity.name_of(function, args)
        model = models.MODELS.get(name)
        if model and (outcome := model(self._recorder, *args, **kwargs)) is not NotImplemented:
            return outcome
        if name.startswith("torch."):
            return self._tensors.call_native(function, name, args, kwargs)
        if function in purity.ARITHMETIC or purity.is_numpys(function):
            return self.arithmetic(function, args, kwargs)
        if name.startswith("io.") and name.endswith((".write", ".flush")):
            return models.write_text(self._recorder, function, *args)
        if purity.is_moving(name):
            return [*map(self._natives.move, (*args, *kwargs.values()))]
        purity.require(function, name)
        return self._natives.inspect_call(args, kwargs, purity.is_reflecting(name, args))

    def arithmetic(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """An operator, or a function of numbers."""
        name, is_numpys = function.__name__.strip("_"), purity.is_numpys(function)
        takes_any = is_numpys or function in (*_TAKE_SEQUENCES, format, repr, str)
        if not takes_any and any(isinstance(x, torch.Tensor) for x in args):
            return self._tensors.call(function, f"__{name}__", args, kwargs)
        if (
            function in _JOINING
            and type(args[0]) in (list, tuple)
            and type(args[1]) in (list, tuple, int)
        ):
            if function is operator.iadd and type(args[0]) is list and type(args[1]) is not int:
                return self._recorder.items.extend(*args)
            return [*map(self._natives.move, args)]
        operands = [self._operand(x, is_numpys or function in _TAKE_SEQUENCES) for x in args]
        if kwargs or any(x is MISSING for x in operands):
            return self._natives.inspect_call(args, kwargs)
        tracked = [x for x in leaves_of(operands) if type(x) is Tracked]
        if function is float and tracked and type(tracked[0].value) is float:
            return tracked[0]
        self._recorder.frame.mutes, pin_all = (
            True,
            functools.partial(self._natives.inspect, tracked),
        )

        def compute(result: Any) -> Tracked | None:
            is_variable = type(result) in kinds.VARIABLE
            return self._variables.compute(function, operands, result) if is_variable else pin_all()

        return tracked and After(compute, pin_all)

    def _operand(self, value: Any, takes_sequences: bool) -> Any:
        """A plain value, a `Tracked` or a tuple of those, or else `MISSING`."""
        if type(value) is tuple or (takes_sequences and type(value) in purity.SEQUENCES):
            value = tuple(map(self._variables.find, self._natives.move(value)))
        is_plain = all(type(x) is Tracked or type(x) in kinds.PLAIN for x in leaves_of([value]))
        return value if is_plain else MISSING

    def truth(self, value: Any) -> None:
        """For a branch on it."""
        if type(value) is Tracked and type(value.value) is not bool:
            value = self._variables.compute(bool, [value], bool(value.value))
        value = self._natives.behind_proxy(self._variables.pin(value))
        if places.base_of(value):
            self._recorder.frame.inspects = True
            self._state.test_truth(value)
        elif hasattr(type(value), "__bool__") or hasattr(type(value), "__len__"):
            self._natives.inspect_call([value], {})
