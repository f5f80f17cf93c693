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
from typing import Any

import torch

from lazytpu.record import dispatch
from lazytpu.record.transactions.step_counts import count_step
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.places import ITEM, MISSING
from lazytpu.replay.observing.live_calls import LiveCall, is_live_method
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import After, Tracked, flattened
from lazytpu.replay.tracing import models, purity
from lazytpu.replay.tracing.purity import Args, Kwargs
from lazytpu.tape.listener import Role
from lazytpu.tape.tape import state

_RESUMABLE = inspect.CO_GENERATOR | inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_TAKE_SEQUENCES = (sum, min, max, math.fsum, math.prod, operator.contains)
_JOINING = (operator.add, operator.iadd, operator.mul)
#: What a Python subclass makes of one of these, it makes by calls that are followed.
_EMPTY_AT_FIRST = (dict, list, set, tuple, collections.deque, BaseException, torch.Tensor)


class Calls(Part):
    """A method gives the result's `Tracked`, an `After`, or anything else for neither."""

    def call(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        function = self.natives.resolve(function)
        kind: Any = type(function)
        if function is dispatch.call or isinstance(function, purity.OPERATORS):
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
            return self._native(purity.unbound(function), [function.__self__, *args], kwargs)
        if kind is models.CACHED:
            return models.call_cached(self, function, args, kwargs)
        self.natives.move(function)
        if isinstance(function, functools.partial):
            first, named = self.spread(function.args, function.keywords)
            return self.call(function.func, [*first, *args], named | kwargs)
        if isinstance(function, staticmethod):
            return self.call(function.__func__, args, kwargs)
        name = ".".join(function.__reduce__()[1]) if kind is operator.attrgetter else ""
        if name.isidentifier():
            return self.attributes.get(args[0], name)
        return self._native(kind.__call__, args, kwargs)

    def call_with_unknown(self, function: Any, args: Any, kwargs: Kwargs) -> None:
        """For `f(*args)` with an iterator, whose items show only if `f` is Python's."""
        self.natives.move(args)
        self.variables.release_all(kwargs.values())
        if not isinstance(getattr(function, "__func__", function), types.FunctionType):
            self.natives.inspect_call([function, args, *kwargs.values()])

    def spread(self, args: Any, kwargs: Any) -> tuple[Args, Kwargs]:
        """For `f(*args, **kwargs)`, where they are a tuple or a list, and a dictionary."""
        read, find = functools.partial(self.state.read, ITEM), self.variables.find
        if type(args) is list and (size := self.state.length(args)):
            listed = [read(args, i) for i in range(self.variables.pin(size))]
        else:
            listed = places.contents_of(self.natives.move(args))
        self.state.guard_keys(kwargs)
        return list(map(find, listed)), {x: find(read(kwargs, x)) for x in kwargs}

    def _python(self, function: types.FunctionType, args: Args, kwargs: Kwargs) -> Any:
        """A variable that becomes a plain parameter is followed into the new frame."""
        code, frame, recorder = function.__code__, self.recorder.frame, self.recorder
        may_be_live = args and type(args[0]) not in recorder.opened and not state.tape.tracing
        if (
            may_be_live
            and is_live_method(function.__name__, args[0])
            and self.guards.node(function)
        ):
            self.guards.hold(function)
            live = LiveCall(self, function, args, kwargs, Role.UPDATE)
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
        native, hooks = (
            kinds.native_base(cls),
            [kinds.member_of(cls, x) for x in ("__new__", "__init__")],
        )
        is_python = any(isinstance(hook, types.FunctionType | staticmethod) for hook in hooks)
        if native is object or (is_python and issubclass(native, _EMPTY_AT_FIRST)):
            return self.variables.release_all((*args, *kwargs.values()))
        return self._native(
            native, [*map(self.variables.release, args)] if is_python else args, kwargs
        )

    def _native(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        name, given = purity.name_of(function, args), [*args, *kwargs.values()]
        if (outcome := models.apply(self, name, args, kwargs)) is not NotImplemented:
            return outcome
        if name.startswith("torch."):
            return self.tensors.call_native(function, name, args, kwargs)
        if function in purity.ARITHMETIC or purity.is_numpys(function):
            return self.arithmetic(function, args, kwargs)
        if name.startswith("io.") and name.endswith((".write", ".flush")):
            return models.write_text(self, function, *args)
        if name in purity.MOVING:
            return [*map(self.natives.move, given)]
        purity.require(function, name)
        return self.natives.inspect_call(given, purity.is_reflecting(name, args))

    def arithmetic(self, function: Any, args: Args, kwargs: Kwargs) -> Any:
        """An operator, or a function of numbers."""
        takes_sequences = purity.is_numpys(function) or function in _TAKE_SEQUENCES
        takes_any = takes_sequences or function in (format, repr, str)
        if not takes_any and any(isinstance(x, torch.Tensor) for x in args):
            return self.tensors.call(function, f"__{function.__name__.strip('_')}__", args, kwargs)
        if (
            function in _JOINING
            and type(args[0]) in (list, tuple)
            and type(args[1]) in (list, tuple, int)
        ):
            extends = (
                function is operator.iadd and type(args[0]) is list and type(args[1]) is not int
            )
            return self.items.extend(*args) if extends else [*map(self.natives.move, args)]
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
        if type(value) is tuple or (takes_sequences and type(value) in purity.SEQUENCES):
            value = tuple(map(self.variables.find, self.natives.move(value)))
        is_plain = all(type(x) is Tracked or type(x) in kinds.PLAIN for x in flattened([value]))
        return value if is_plain else MISSING

    def truth(self, value: Any) -> None:
        """For a branch on it."""
        if type(value) is Tracked and type(value.value) is not bool:
            value = self.variables.compute(bool, [value], bool(value.value))
        if places.base_of(value := self.natives.resolve(value)):
            self.recorder.frame.inspects = True
            self.state.test_truth(value)
        elif hasattr(type(value), "__bool__") or hasattr(type(value), "__len__"):
            self.natives.inspect_call([value])
