"""Guards all that C code could read from the objects that it is given."""

import _thread
import contextvars
import functools
import gc
import json.scanner
import types
import weakref
from operator import attrgetter, itemgetter, methodcaller
from typing import Any

import numpy as np
import torch

from lazytpu.replay import origins
from lazytpu.replay.guards import kinds, places
from lazytpu.replay.guards.builder import Node
from lazytpu.replay.observing.part import Part
from lazytpu.replay.observing.variables import Tracked
from lazytpu.replay.refusal import MOVE_OUT, NotReplayableError
from lazytpu.replay.tracing import purity

#: How to get the objects that a built-in object holds.
_PARTS: dict[type, tuple[str, ...]] = {
    functools.partial: ("{0}.func", "{0}.args", "{0}.keywords"),
    slice: ("{0}.start", "{0}.stop", "{0}.step"),
    staticmethod: ("{0}.__func__",),
    weakref.ref: ("dereference({0})",),
    types.MappingProxyType: ("referents({0})[0]",),
    types.SimpleNamespace: ("{0}.__dict__",),
    **dict.fromkeys(map(type, ({}.keys(), {}.values(), {}.items())), ("referents({0})[0]",)),
    **dict.fromkeys((attrgetter, itemgetter, methodcaller), ("{0}.__reduce__()[1]",)),
}
#: C code finds nothing in these that is not guarded already, or that a result could depend on.
_INERT = (
    *(object, types.FunctionType, types.MethodType, types.CellType, property, classmethod),
    *(_thread._local, _thread.LockType, _thread.RLock, torch._C.Generator),  # type: ignore[attr-defined]
    *(contextvars.ContextVar, torch._C._ImperativeEngine, json.scanner.make_scanner),
)
_NATIVE_FUNCTIONS = (types.BuiltinFunctionType, types.MethodDescriptorType, types.MethodWrapperType)


class Natives(Part):
    def __init__(self) -> None:
        #: The code of the functions and generators whose results C code takes.
        self.consumed: set[types.CodeType] = set()
        #: Each array that has been read, and its contents then.
        self._arrays: dict[int, tuple[Any, str, bytes]] = {}

    def resolve(self, value: Any) -> Any:
        """The object that an instruction works on."""
        return self.behind_proxy(self.variables.pin(value))

    def behind_proxy(self, value: Any) -> Any:
        if type(value) not in weakref.ProxyTypes:
            return value
        node = self.guards.node(value)
        return (
            self.guards.follow(node, "{0}.__repr__.__self__") if node else value.__repr__.__self__
        )

    def move(self, value: Any) -> Any:
        """For code that takes items out of `value`, or keeps it, and looks no further."""
        value = self.behind_proxy(self.variables.release(value))
        if type(value) not in kinds.PLAIN:
            parts = self._parts(value)
            for part in parts if not places.base_of(value) and hasattr(value, "__len__") else ():
                self.move(part)  # the dictionary behind a view
        return value

    def inspect(self, value: Any, reads_tensors: bool = True, reflects: bool = False) -> None:
        """For code that looks into all that `value` holds, and if it `reflects`, at attributes."""
        waiting, seen = [value], {}
        while waiting:
            value = self.behind_proxy(waiting.pop())
            if type(value) is Tracked or type(value) in kinds.PLAIN:
                waiting += [self.variables.pin(value)] * bool(getattr(value, "parts", None))
            elif id(value) not in seen:
                seen[id(value)] = value
                if reads_tensors and kinds.is_host_tensor(value):
                    self.host.pin_contents(value)
                waiting += self._parts(value) or self._parts_of_new(value)
                if reflects and not kinds.is_constant(value):
                    waiting += self._attributes(value)

    def inspect_call(self, args: list[Any], reflects: bool = False) -> None:
        """`inspect`, of the arguments and of what Python functions return to the C code."""
        self.recorder.frame.inspects = True
        self.inspect(args, reflects=reflects)

    def _parts(self, value: Any) -> list[Any]:
        """Guards what `value` holds, if it was there before the call."""
        node, base = self.guards.node(value), places.base_of(value)
        if base is not None:
            self.state.guard_whole(value)
            return places.contents_of(value)
        if node is None or kinds.is_constant(value) or kinds.is_value(value):
            return []
        native = kinds.native_base(type(value))
        if isinstance(value, np.ndarray) and not value.dtype.hasobject:
            self._guard_array(node)
        elif native in _PARTS:
            return [self.guards.follow(node, source) for source in _PARTS[native]]
        elif not (native in _INERT or isinstance(value, (torch.Tensor, *_NATIVE_FUNCTIONS))):
            raise _not_understood(node)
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
        elif kind is attrgetter or kind is methodcaller:
            raise NotReplayableError(f"it gives an `{kind.__name__}` to a function written in C")
        elif kinds.native_base(kind) is not object and not kinds.is_constant(value):
            if kind is np.ndarray:
                return [*value.flat] if value.dtype.hasobject else []
            return [] if isinstance(value, torch.Tensor) else gc.get_referents(value)
        return []

    def _callback(self, function: Any) -> list[Any]:
        """C code would call it unseen."""
        if isinstance(function, type):
            self.guards.guard_class(function)
            function = kinds.native_base(function)
        name = purity.name_of(function if kinds.is_constant(function) else purity.unbound(function))
        is_data = isinstance(function, type) and name.startswith(("builtins.", "torch."))
        if not (is_data or purity.is_op(function, name)):
            purity.require(function, name)
        return [] if kinds.is_constant(function) else [function.__self__]

    def _attributes(self, value: Any) -> list[Any]:
        if origins.is_runtime_class(type(value)) or isinstance(value, torch.Tensor):
            return []
        namespace = self.attributes.namespace(value)
        fields = [self.state.read(places.FIELD, value, x) for x in kinds.fields_of(type(value))]
        return fields if namespace is None else [namespace, *fields]

    def _guard_array(self, node: Node) -> None:
        if id(node.value) not in self._arrays:
            self.guards.check(node, "form_of({0}) != {1}", kinds.form_of(node.value))
            self.state.guard_bytes(node, "packed({0}) != {1}", node.value)
            self.keep_as_it_is(node.value, str(node))

    def keep_as_it_is(self, array: np.ndarray, label: str) -> None:
        self._arrays.setdefault(id(array), (array, label, array.tobytes()))

    def check_arrays(self) -> None:
        for array, label, contents in self._arrays.values():
            if array.tobytes() != contents:
                raise NotReplayableError(f"it changes {label}, which a replay cannot do", MOVE_OUT)


def _not_understood(node: Node) -> NotReplayableError:
    if hasattr(type(node.value), "__next__") and not hasattr(node.value, "write"):
        return NotReplayableError(f"it takes from the iterator {node}", MOVE_OUT)
    kind = purity.name_of(kinds.native_base(type(node.value)))
    return NotReplayableError(f"it uses {node}, a `{kind}`, whose state no guard sees", MOVE_OUT)
