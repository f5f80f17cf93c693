"""Python's rules for getting and setting an attribute, with a guard for each place they look in."""

from __future__ import annotations

import types
from typing import TYPE_CHECKING, Any

import torch

from lazytpu.record.tensor import REF_ATTRIBUTE, LazyTPUTensor, instance_dict
from lazytpu.replay import origins
from lazytpu.replay.guards import kinds
from lazytpu.replay.guards.guard_set import describe
from lazytpu.replay.guards.places import FIELD, IN_CLASS, ITEM, MISSING
from lazytpu.replay.observing.python_state import GRAD, REQUIRES_GRAD
from lazytpu.replay.observing.variables import raw
from lazytpu.replay.refusal import NotReplayableError

if TYPE_CHECKING:
    from lazytpu.replay.observing.recorder import Recorder

#: A tensor's guards cover these.
_OF_THE_FORM = {
    *("device", "dtype", "is_cpu", "is_cuda", "is_leaf", "is_meta", "is_mkldnn", "is_mps"),
    *("is_nested", "is_quantized", "is_sparse", "is_xla", "is_xpu", "itemsize", "layout", "nbytes"),
    *("ndim", "requires_grad", "shape"),
}
_VIEWS = {"H", "T", "data", "imag", "mH", "mT", "real"}
_NATIVE_FIELDS = (types.GetSetDescriptorType, types.MemberDescriptorType)


class Attributes:
    def __init__(self, recorder: Recorder) -> None:
        self._calls, self._guards, self._state = recorder.calls, recorder.guards, recorder.state
        self._recorder, self._natives, self._variables = (
            recorder,
            recorder.natives,
            recorder.variables,
        )

    def get(self, holder: Any, name: Any, default: Any = None, is_native: bool = False) -> Any:
        """`is_native` is for `object.__getattribute__`, which asks no hook of the class."""
        self._variables.release(default)
        holder, name = (
            self._natives.behind_proxy(self._variables.pin(holder)),
            self._variables.pin(name),
        )
        cls: Any = type(holder)
        if cls is super:
            mro = holder.__self_class__.__mro__
            member = self._member(mro[mro.index(holder.__thisclass__) + 1 :], name)
            return self._through(member, holder.__self__, name)
        if origins.is_runtime_class(cls) or (name == REF_ATTRIBUTE and cls is not type):
            return None
        self._guards.guard_class(cls)
        hook = kinds.member_of(cls, "__getattribute__")
        if type(hook) is types.FunctionType and not is_native:
            return self._calls.call(hook, [holder, name], {})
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
        self._recorder.frame.callee = None  # the result is not that function's

    def _member(self, classes: tuple[type, ...], name: str) -> Any:
        for cls in classes:
            if name in vars(cls):
                if cls.__flags__ & kinds.IMMUTABLE_TYPE:
                    return vars(cls)[name]
                self._guards.root(cls, cls.__name__)
                return self._state.read(IN_CLASS, cls, name, f".{name}")
        return MISSING

    def _own(self, holder: Any, name: str) -> Any:
        if isinstance(holder, type):
            self._guards.guard_class(holder)
            return self._bound(self._member(holder.__mro__, name))
        if isinstance(holder, types.ModuleType) and origins.is_runtime_module(holder.__name__):
            return None
        namespace = self.namespace(holder)
        return MISSING if namespace is None else self._state.read(ITEM, namespace, name, f".{name}")

    def namespace(self, holder: Any, is_shown: bool = False) -> Any:
        """Its `__dict__`, which is guarded from here on if `holder` is."""
        guards, is_tensor = self._guards, isinstance(holder, LazyTPUTensor)
        # A device tensor hides its window when Python asks for the dictionary, which takes time.
        namespace = instance_dict(holder) if is_tensor else kinds.namespace_of(holder)
        if isinstance(holder, types.ModuleType):
            guards.root(namespace, holder.__name__)
        elif namespace is not None and (node := self.node_of(holder)):
            if is_tensor and not is_shown:
                guards.read(node, "{1}({0})", namespace, "", instance_dict)
            else:
                is_python = type(type(holder).__getattribute__) is types.FunctionType
                guards.read(
                    node, "namespace_of({0})" if is_python else "{0}.__dict__", namespace, ""
                )
        return namespace

    def node_of(self, value: Any) -> Any:
        if (node := self._guards.objects.get(id(value))) is None and kinds.is_constant(value):
            return self._guards.root(value, getattr(value, "__name__", type(value).__name__))
        return node

    def _bound(self, member: Any) -> Any:
        """C code takes the function out of these."""
        node = self._guards.objects.get(id(member))
        if node is not None and isinstance(member, classmethod | staticmethod):
            self._guards.read(node, "{0}.__func__", member.__func__, "")
        return member

    def _through(self, member: Any, holder: Any, name: str) -> Any:
        """For what the class has under that name."""
        kind = type(member)
        if issubclass(kind, property) and type(kind.__get__) is not types.FunctionType:
            return self._accessor(member, "fget", holder, name, [holder])
        if kind in _NATIVE_FIELDS:
            return self._field(member, holder, name)
        if kind.__name__ == "_tuplegetter":
            return self._state.guard_whole(holder)
        return self._bound(member)

    def _accessor(self, member: Any, which: str, holder: Any, name: str, args: list[Any]) -> Any:
        function = getattr(member, which)
        if node := self._guards.objects.get(id(member)):
            self._guards.read(node, f"{{0}}.{which}", function, "")
        if isinstance(holder, torch.Tensor) and name == "data" and which == "fget":
            return self._field(None, holder, name)
        if which == "fget" and kinds.is_constant(function):  # pybind11's
            return self._field(None, holder, name)
        return self._calls.call(function, args, {})

    def _field(self, descriptor: Any, holder: Any, name: str) -> Any:
        node = self._guards.objects.get(id(holder))
        if isinstance(holder, torch.Tensor) and type(descriptor) is not types.MemberDescriptorType:
            if name in _VIEWS or (descriptor is GRAD and kinds.is_host_tensor(holder)):
                return self._recorder.tensors.call(getattr, name, [holder, name], {})
            if name in _OF_THE_FORM or node is None or (descriptor is GRAD and not holder.is_leaf):
                return None
            if name == "_version":
                return self._guards.check_version(node)
        if node is None or name in ("__class__", "__weakref__") or isinstance(holder, type):
            return None
        if descriptor in kinds.fields_of(type(holder)) or isinstance(holder, _WRITABLE):
            return self._state.read(FIELD, holder, descriptor)
        try:
            value = getattr(holder, name) if descriptor is None else descriptor.__get__(holder)
        except AttributeError:
            return self._guards.check(node, "hasattr({0}, {1})", name)
        found = self._guards.read(node, "getattr({0}, {1})", value, f".{name}", name)
        if type(value) in kinds.VARIABLE:
            self._variables.pin(self._variables.of(found))
        elif getattr(holder, name) is not value:  # the run gets another object than the guard's
            self._natives.inspect(value)
        return None

    def set(self, holder: Any, name: Any, value: Any = MISSING, is_native: bool = False) -> Any:
        """With `MISSING` for a deletion."""
        holder, name = self._natives.behind_proxy(holder), self._variables.pin(name)
        cls, values = type(holder), [value] * (value is not MISSING)
        self._guards.guard_class(cls)
        hook = kinds.member_of(cls, "__setattr__" if values else "__delattr__")
        if type(hook) is types.FunctionType and not is_native:
            return self._calls.call(hook, [holder, name, *values], {})
        member, node = raw(self._member(cls.__mro__, name)), self.node_of(holder)
        if isinstance(holder, torch.Tensor) and name == "data":
            return self._recorder.tensors.assign_data(holder, value)
        if isinstance(member, property):
            return self._accessor(
                member, "fset" if values else "fdel", holder, name, [holder, *values]
            )
        if type(member) in _NATIVE_FIELDS:
            is_slot = member in kinds.fields_of(cls) or isinstance(holder, types.CellType)
            is_gradient = member in (GRAD, REQUIRES_GRAD) and isinstance(holder, LazyTPUTensor)
            if node is not None and not (is_slot or is_gradient):
                raise NotReplayableError(f"it sets {describe(f'{node.path}.{name}')}")
            return self._state.write(FIELD, holder, member, value)
        if hasattr(type(member), "__set__"):
            return self._variables.release(value) and None
        if isinstance(holder, type):
            self._guards.guard_class(holder)
            return self._state.write(IN_CLASS, holder, name, value)
        if node is not None and type(hook) is not types.FunctionType and not _sets_plainly(hook):
            raise NotReplayableError(f"it sets {describe(f'{node.path}.{name}')}")
        return self._state.write(ITEM, self.namespace(holder), name, value)


def _sets_plainly(hook: Any) -> bool:
    owner = hook.__objclass__
    return owner.__module__ in ("builtins", "types", "_thread", "collections", "functools")


_WRITABLE = (torch.Tensor, types.CellType)
