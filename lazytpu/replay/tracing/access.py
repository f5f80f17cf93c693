"""Python's rules for attributes and items, with a guard for each place that they look in."""

import collections
import operator
import types
from typing import Any

import torch

from lazytpu.record.tensor import REF_ATTRIBUTE, LazyTPUTensor, instance_dict
from lazytpu.replay import frames, kinds, refuse
from lazytpu.replay.kinds import FIELD, IN_CLASS, ITEM, MISSING
from lazytpu.replay.observing.python_state import CELL
from lazytpu.replay.observing.registers import GRAD, REQUIRES_GRAD, Part, Tracked, raw
from lazytpu.replay.tracing import natives

#: A tensor's guards cover these.
_OF_THE_FORM = {
    *("device", "dtype", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_mkldnn", "is_mps", "shape"),
    *("is_nested", "is_quantized", "is_sparse", "is_xla", "is_xpu", "itemsize", "layout", "nbytes"),
    *("ndim", "requires_grad"),
}
_VIEWS = {"H", "T", "data", "imag", "mH", "mT", "real"}
_NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)
#: The `__setattr__` of these modules' classes only stores the value.
_PLAIN_SETTERS = ("builtins", "types", "_thread", "collections", "functools")


class Access(Part):
    """`is_native` is for a built-in class's own special method, which asks no subclass."""

    def get(self, holder: Any, name: Any, default: Any = None, is_native: bool = False) -> Any:
        self.variables.release(default)
        holder, name = self.natives.resolve(holder), self.variables.pin(name)
        cls: Any = type(holder)
        if cls is super:
            mro = holder.__self_class__.__mro__
            member = self._member(mro[mro.index(holder.__thisclass__) + 1 :], name)
            return self._through(member, holder.__self__, name)
        if frames.is_runtime_class(cls) or (name == REF_ATTRIBUTE and cls is not type):
            return None
        self.guards.guard_class(cls)
        if not is_native and (hook := kinds.python_hook(cls, "__getattribute__")):
            return self.calls.call(hook, [holder, name], {})
        if name == "__dict__" and not issubclass(cls, type):
            return self.namespace(holder, is_shown=True) and None
        member = self._member(cls.__mro__, name)
        if not hasattr(type(raw(member)), "__set__"):
            if (own := self._own(holder, name)) is not MISSING:
                return own
            if member is MISSING and cls is types.MethodType:
                return self.get(holder.__func__, name)
        return self._through(member, holder, name)

    def has(self, holder: Any, name: str) -> None:
        self.get(holder, name)
        self.recorder.frame.callee = None  # the result is not that function's

    def _member(self, classes: tuple[type, ...], name: str) -> Any:
        for cls in classes:
            if name in vars(cls):
                if not cls.__flags__ & kinds.IMMUTABLE_TYPE:
                    self.guards.root(cls, cls.__name__)
                    return self.state.read(IN_CLASS, cls, name, f".{name}")
                return vars(cls)[name]
        return MISSING

    def _own(self, holder: Any, name: str) -> Any:
        if isinstance(holder, type):
            self.guards.guard_class(holder)
            return self._bound(self._member(holder.__mro__, name))
        if isinstance(holder, types.ModuleType) and frames.is_runtime_module(holder.__name__):
            return None
        namespace = self.namespace(holder)
        return MISSING if namespace is None else self.state.read(ITEM, namespace, name, f".{name}")

    def namespace(self, holder: Any, is_shown: bool = False) -> Any:
        """Its `__dict__`, which is guarded from here on if `holder` is."""
        # A device tensor hides its window when Python asks for the dictionary, which takes time.
        is_tensor = isinstance(holder, LazyTPUTensor)
        namespace = instance_dict(holder) if is_tensor else kinds.namespace_of(holder)
        if isinstance(holder, types.ModuleType):
            self.guards.root(namespace, holder.__name__)
        elif namespace is not None and (node := self._node_of(holder)):
            is_python = kinds.python_hook(type(holder), "__getattribute__")
            source = "namespace_of({0})" if is_python else "{0}.__dict__"
            source = "{1}({0})" if is_tensor and not is_shown else source
            self.guards.read(node, source, namespace, "", instance_dict)
        return namespace

    def _node_of(self, value: Any) -> Any:
        if (node := self.guards.node(value)) is None and kinds.is_constant(value):
            return self.guards.root(value, getattr(value, "__name__", type(value).__name__))
        return node

    def _bound(self, member: Any) -> Any:
        """C code takes the function out of these."""
        if (node := self.guards.node(member)) and isinstance(member, classmethod | staticmethod):
            self.guards.read(node, "{0}.__func__", member.__func__)
        return member

    def _through(self, member: Any, holder: Any, name: str) -> Any:
        """For what the class has under that name."""
        kind = type(member)
        if issubclass(kind, property) and type(kind.__get__) is not types.FunctionType:
            getter = self._accessor(member, "fget")
            if kinds.is_constant(getter) or (isinstance(holder, torch.Tensor) and name == "data"):
                return self._field(None, holder, name)  # pybind11's, or lazytpu's
            return self.calls.call(getter, [holder], {})
        if kind in _NATIVE_FIELDS:
            return self._field(member, holder, name)
        if kind.__name__ == "_tuplegetter":
            return self.state.guard_whole(holder)
        return self._bound(member)

    def _accessor(self, member: Any, which: str) -> Any:
        if node := self.guards.node(member):
            self.guards.read(node, f"{{0}}.{which}", getattr(member, which))
        return getattr(member, which)

    def _field(self, descriptor: Any, holder: Any, name: str) -> Any:
        node, is_tensor = self.guards.node(holder), isinstance(holder, torch.Tensor)
        if is_tensor and type(descriptor) is not types.MemberDescriptorType:
            if name in _VIEWS or (descriptor is GRAD and kinds.is_host_tensor(holder)):
                return self.tensors.call(getattr, name, [holder, name], {})
            if name in _OF_THE_FORM or node is None or (descriptor is GRAD and not holder.is_leaf):
                return None
            if name == "_version":
                first = self.guards.tensors.get(node.register, (node, None, holder._version))[2]
                return self.guards.check(node, "{0}._version != {1}", first)
        if node is None or name in ("__class__", "__weakref__") or isinstance(holder, type):
            return None
        if is_tensor or descriptor is CELL or descriptor in kinds.fields_of(type(holder)):
            return self.state.read(FIELD, holder, descriptor)
        try:
            value = getattr(holder, name) if descriptor is None else descriptor.__get__(holder)
        except AttributeError:
            return self.guards.check(node, "hasattr({0}, {1})", name)
        found = self.guards.read(node, "getattr({0}, {1})", value, f".{name}", name)
        if type(value) in kinds.VARIABLE:
            self.variables.pin(self.variables.of(found))
        elif getattr(holder, name) is not value:  # the run gets another object than the guard's
            self.natives.inspect(value)

    def set(self, holder: Any, name: Any, value: Any = MISSING, is_native: bool = False) -> Any:
        """With `MISSING` for a deletion."""
        holder, name = self.natives.resolve(holder), self.variables.pin(name)
        cls, values = type(holder), [value] * (value is not MISSING)
        self.guards.guard_class(cls)
        hook = kinds.member_of(cls, "__setattr__" if values else "__delattr__")
        if (is_python := type(hook) is types.FunctionType) and not is_native:
            return self.calls.call(hook, [holder, name, *values], {})
        member, node = raw(self._member(cls.__mro__, name)), self._node_of(holder)
        if isinstance(holder, torch.Tensor) and name == "data":
            if not (isinstance(holder, LazyTPUTensor) and isinstance(value, LazyTPUTensor)):
                refuse("it assigns to the `data` of a tensor on the CPU")
            self.recorder.frame.mutes = True
        elif isinstance(member, property):
            setter = self._accessor(member, "fset" if values else "fdel")
            if node is None and kinds.is_pybind(cls) and kinds.is_constant(setter):
                return [self.natives.move(value)]  # into a field of an object that the run made
            return self.calls.call(setter, [holder, *values], {})
        elif type(member) in _NATIVE_FIELDS:
            is_gradient = member in (GRAD, REQUIRES_GRAD) and not kinds.is_host_tensor(holder)
            if node and not (is_gradient or member in (CELL, *kinds.fields_of(cls))):
                refuse(f"it sets `{name}` of {node}")
            self.state.write(FIELD, holder, member, value)
        elif hasattr(type(member), "__set__"):
            self.variables.release(value)
        elif isinstance(holder, type):
            self.guards.guard_class(holder)
            self.state.write(IN_CLASS, holder, name, value)
        elif node is None or is_python or hook.__objclass__.__module__ in _PLAIN_SETTERS:
            self.state.write(ITEM, self.namespace(holder), name, value)
        else:
            refuse(f"it sets `{name}` of {node}")

    def load(self, holder: Any, key: Any, is_native: bool = False) -> Any:
        holder = self.natives.resolve(holder)
        if not is_native and (hook := _item_hook(holder, "__getitem__")):
            return self.calls.call(hook, [holder, key], {})
        if (key := self._key(holder, key)) is MISSING:
            return None
        value = self.state.read(ITEM, holder, key)
        if value is MISSING and isinstance(holder, collections.defaultdict):
            self.get(holder, "default_factory")
            self.natives.inspect(holder.default_factory)
            self.state.write(ITEM, holder, key, None)
        return value

    def store(self, holder: Any, key: Any, value: Any, is_native: bool = False) -> Any:
        """With `MISSING` for a deletion."""
        holder, values = self.natives.resolve(holder), [value] * (value is not MISSING)
        name = "__setitem__" if values else "__delitem__"
        if not is_native and (hook := _item_hook(holder, name)):
            return self.calls.call(hook, [holder, key, *values], {})
        if (plain := self._key(holder, key)) is not MISSING:
            return self.state.write(ITEM, holder, plain, value)
        if not kinds.base_of(holder):
            return self.natives.inspect_call(values)
        return (self.natives.move if type(key) is slice else self.variables.release)(value)

    def contains(self, holder: Any, key: Any, is_native: bool = False) -> Any:
        holder = self.natives.resolve(holder)
        if not is_native and (hook := _item_hook(holder, "__contains__")):
            return self.calls.call(hook, [holder, key], {})
        if type(key) is Tracked and type(key.value) is int and type(holder) in natives.SEQUENCES:
            return self.calls.arithmetic(operator.contains, [holder, key], {})
        if isinstance(holder, set | frozenset):
            return self.add(holder, key)
        if not isinstance(holder, dict):
            return self.natives.inspect_call([holder, key])
        if (key := self._key(holder, key)) is not MISSING:
            self.state.contains(holder, key)
        return None

    def length(self, holder: Any) -> Any:
        if hook := kinds.python_hook(type(holder), "__len__"):
            return self.calls.call(hook, [holder], {})
        return self.state.length(holder) if kinds.base_of(holder) else NotImplemented

    def add(self, holder: Any, key: Any) -> None:
        """To a set. A tensor's hash is its address."""
        self.natives.inspect([key, holder if self.state.watch(holder) else 0], reads_tensors=False)

    def get_item(self, holder: Any, key: Any, default: Any = None) -> Any:
        self.variables.release(default)
        return (key := self._key(holder, key)) is MISSING or self.state.read(ITEM, holder, key)

    def setdefault(self, holder: Any, key: Any, default: Any = None) -> Any:
        if (outcome := self.get_item(holder, key, default)) is MISSING:
            self.state.write(ITEM, holder, raw(key), raw(default))
        return outcome

    def pop(self, holder: Any, key: Any, default: Any = None) -> None:
        if self.get_item(holder, key, default) is not MISSING:
            self.state.guard_whole(holder)

    def extend(self, holder: Any, values: Any) -> Any:
        if type(values) not in (list, tuple):
            return NotImplemented
        self.state.append(holder, *self.natives.move(values))

    def _key(self, holder: Any, key: Any) -> Any:
        """The key by which the item is guarded, or `MISSING` if all of `holder` is."""
        key, is_mapping = self.variables.pin(key), isinstance(holder, dict)
        if type(key) not in kinds.PLAIN:
            self.natives.inspect(key, reads_tensors=not is_mapping)
        if is_mapping:
            return key if self.state.watch(holder) else MISSING
        if type(holder) is list and type(key) is int and self.state.watch(holder):
            if key < 0:
                self.variables.pin(self.state.length(holder))
            if -len(holder) <= key < len(holder):
                return key % len(holder)
        (self.natives.move if kinds.base_of(holder) else self.natives.inspect)(holder)
        return MISSING


def _item_hook(holder: Any, name: str) -> Any:
    """The special method of that name, unless it is a built-in container's."""
    return (kinds.member_of if torch.is_tensor(holder) else kinds.python_hook)(type(holder), name)
