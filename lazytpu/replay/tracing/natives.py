"""Guards all that C code could read from the objects that it is given."""

from __future__ import annotations

import _thread
import contextvars
import functools
import gc
import json.scanner
import operator
import types
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
import torch

from lazytpu.replay import origins
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.builder import Node
from lazytpu.replay.guards.guard_set import describe
from lazytpu.replay.observing.python_state import MOST_BYTES, too_large
from lazytpu.replay.observing.variables import Tracked
from lazytpu.replay.refusal import NotReplayableError
from lazytpu.replay.tracing import purity
from lazytpu.replay.tracing.purity import Kwargs

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder

#: How to get the objects that a built-in object holds.
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("{0}.func", "{0}.args", "{0}.keywords"),
    slice: ("{0}.start", "{0}.stop", "{0}.step"),
    staticmethod: ("{0}.__func__",),
    weakref.ref: ("dereference({0})",),
    types.MappingProxyType: ("referents({0})[0]",),
    types.SimpleNamespace: ("{0}.__dict__",),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), ("referents({0})[0]",)),
    **dict.fromkeys(
        (operator.attrgetter, operator.itemgetter, operator.methodcaller), ("{0}.__reduce__()[1]",)
    ),
}
#: C code finds nothing in these that is not guarded already, or that a result could depend on.
_INERT = (
    *(object, types.FunctionType, types.MethodType, types.CellType, property, classmethod),
    *(_thread._local, _thread.LockType, _thread.RLock, torch._C.Generator),  # type: ignore[attr-defined]
    *(contextvars.ContextVar, torch._C._ImperativeEngine, json.scanner.make_scanner),
)
_NATIVE_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType)


class Natives:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder, self._guards = recorder, recorder.guards
        #: The code of the functions and generators whose results C code takes.
        self.consumed: set[types.CodeType] = set()
        #: Each array that has been read, and its contents then.
        self._arrays: dict[int, tuple[Any, str, bytes]] = {}

    def behind_proxy(self, value: Any) -> Any:
        if type(value) not in weakref.ProxyTypes:
            return value
        referent = value.__repr__.__self__
        if node := self._guards.objects.get(id(value)):
            self._guards.read(node, "{0}.__repr__.__self__", referent, "")
        return referent

    def move(self, value: Any) -> Any:
        """For code that takes items out of `value`, or keeps it, and looks no further."""
        value = self.behind_proxy(self._recorder.variables.release(value))
        if type(value) not in kinds.PLAIN:
            parts = self._parts(value)
            for part in parts if not places.base_of(value) and hasattr(value, "__len__") else ():
                self.move(part)  # the dictionary behind a view
        return value

    def inspect(self, value: Any, reads_tensors: bool = True, reflects: bool = False) -> None:
        """For code that looks into all that `value` holds, and if it `reflects`, at attributes."""
        waiting, seen, recorder = [value], {}, self._recorder
        while waiting:
            value = self.behind_proxy(waiting.pop())
            if type(value) is Tracked or type(value) in kinds.PLAIN:
                waiting += [recorder.variables.pin(value)] * bool(getattr(value, "parts", None))
            elif id(value) not in seen:
                seen[id(value)] = value
                if reads_tensors and kinds.is_host_tensor(value):
                    recorder.host.pin_contents(value)
                waiting += self._parts(value) or self._parts_of_new(value)
                if reflects and not kinds.is_constant(value):
                    waiting += self._attributes(value)

    def inspect_call(self, args: Iterable[Any], kwargs: Kwargs, reflects: bool = False) -> None:
        """`inspect`, of the arguments and of what Python functions return to the C code."""
        self._recorder.frame.inspects = True
        self.inspect([*args, *kwargs.values()], reflects=reflects)

    def _parts(self, value: Any) -> list[Any]:
        """Guards what `value` holds, if it was there before the call."""
        node, base = self._guards.objects.get(id(value)), places.base_of(value)
        if base is not None:
            self._recorder.state.guard_whole(value)
            return places.contents_of(value)
        if node is None or kinds.is_constant(value) or kinds.is_value(value):
            return []
        native = kinds.native_base(type(value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._guard_array(node)
        elif sources := next((x for kind, x in _PARTS.items() if native is kind), None):
            return [self._guards.follow(node, source) for source in sources]
        elif not (native in _INERT or isinstance(value, (torch.Tensor, *_NATIVE_FUNCTIONS))):
            raise not_understood(node)
        return []

    def _parts_of_new(self, value: Any) -> list[Any]:
        """Those of an iterator, a view or a function, which C code may go on to use."""
        kind: Any = type(value)
        if kind in (types.FunctionType, types.GeneratorType):
            self.consumed.add(getattr(value, "__code__", None) or value.gi_code)
        elif kind is types.MethodType:
            return [value.__func__]
        elif (callable(value) and kinds.is_constant(value)) or kind in _NATIVE_FUNCTIONS:
            return self._callback(value)
        elif kind is operator.attrgetter or kind is operator.methodcaller:
            raise NotReplayableError(f"it gives an `{kind.__name__}` to a function written in C")
        elif kinds.native_base(kind) is not object and not kinds.is_constant(value):
            if kind is np.ndarray:
                return [*value.flat] if value.dtype.hasobject else []
            return [] if isinstance(value, torch.Tensor) else gc.get_referents(value)
        return []

    def _callback(self, function: Any) -> list[Any]:
        """C code would call it unseen."""
        if isinstance(function, type):
            self._guards.guard_class(function)
            function = kinds.native_base(function)
        name = purity.name_of(function if kinds.is_constant(function) else purity.unbound(function))
        is_data = isinstance(function, type) and name.startswith(("builtins.", "torch."))
        if not (is_data or purity.is_op(function, name)):
            purity.require(function, name)
        return [] if kinds.is_constant(function) else [function.__self__]

    def _attributes(self, value: Any) -> list[Any]:
        attributes, state = self._recorder.attributes, self._recorder.state
        if origins.is_runtime_class(type(value)) or isinstance(value, torch.Tensor):
            return []
        namespace = attributes.namespace(value)
        fields = [state.read(places.FIELD, value, x) for x in kinds.fields_of(type(value))]
        return fields if namespace is None else [namespace, *fields]

    def _guard_array(self, node: Node) -> None:
        if node.value.nbytes > MOST_BYTES:
            raise too_large(node)
        if id(node.value) not in self._arrays:
            self._guards.check(node, "form_of({0}) != {1}", kinds.form_of(node.value))
            self._guards.check(node, "packed({0}) != {1}", kinds.packed(node.value))
            self.keep_as_it_is(node.value, describe(node.path))

    def keep_as_it_is(self, array: np.ndarray, label: str) -> None:
        self._arrays.setdefault(id(array), (array, label, array.tobytes()))

    def check_arrays(self) -> None:
        for array, label, contents in self._arrays.values():
            if array.tobytes() != contents:
                raise NotReplayableError(
                    f"it changes {label}, which a replay cannot do",
                    "Do that outside the function, and pass the result as a tensor.",
                )


def not_understood(node: Node) -> NotReplayableError:
    if hasattr(type(node.value), "__next__") and not hasattr(node.value, "write"):
        return NotReplayableError(
            f"it takes from the iterator {describe(node.path)}", "Pass the item as an argument."
        )
    kind = purity.name_of(kinds.native_base(type(node.value)))
    return NotReplayableError(
        f"it uses {describe(node.path)}, a `{kind}`, whose state no guard can see",
        "Use that outside the function, and pass the result as a number or a tensor.",
    )
